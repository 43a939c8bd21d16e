import itertools
from types import SimpleNamespace

import pytest

from tests.client.conftest import user  # noqa: F401
from tests.fleet.servers import Authority, BadNetwork, Redis


@pytest.fixture
def redis(short_dir):
    with Redis(short_dir) as server:
        yield server


@pytest.fixture
def network(redis):
    with BadNetwork(redis) as proxy:
        yield proxy


@pytest.fixture
def start_host(start_daemon, short_dir, stand_in):
    """Starts a daemon that has a disk of its own, and is patient with a busy machine's Redis."""
    numbers = itertools.count()

    def start(url, *flags, real=False, trusting=True):
        disk = short_dir / f"disk-{next(numbers)}"
        settings = {"KCD_REMOTE_CACHE": url, "KCD_REMOTE_TIMEOUT": "30s", "KCD_CACHE_DIR": disk}
        settings["KCD_REMOTE_TRUST_WRITERS"] = int(trusting)
        daemon = start_daemon(*(() if real else stand_in.flags), *flags, env=settings)
        daemon.cache_dir = disk
        return daemon

    return start


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    """Certificates, under the names that the configuration for HAProxy uses."""
    folder = tmp_path_factory.mktemp("pki")
    farm, clients = Authority(folder, "farm-ca"), Authority(folder, "clients-ca")
    client = clients.issue("client")
    return SimpleNamespace(
        folder=folder,
        farm_ca=farm.file,
        clients_ca=clients.file,
        server=farm.issue("farm"),
        balancer=farm.issue("balancer"),
        misnamed=farm.issue("misnamed", "DNS:elsewhere.invalid"),
        client=client,
        expired=clients.expire(client),
        stranger=Authority(folder, "other-ca").issue("stranger"),
    )
