"""Real daemons for the tests, from the build in $KCD_BUILD_DIR (default: ./build)."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from concurrent import futures
from pathlib import Path

import pytest

from tests.support.daemon import BUILD_DIR, Daemon
from tests.support.stand_in import StandInNvrtc


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the clients that tests send it to.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def bin_dir():
    return BUILD_DIR / "bin"


@pytest.fixture(scope="session")
def schema(tmp_path_factory):
    """The messages of kcd.v1, made from the .proto files alone."""
    # Not at the top, so that tests which need no stock client run without grpcio-tools.
    from tests.support.stock_client import Schema

    return Schema(tmp_path_factory.mktemp("schema"))


@pytest.fixture(scope="session")
def package():
    """The Python package, with a daemon of its own unless $KCD_ADDRESS names one."""
    with (
        tempfile.TemporaryDirectory(prefix="kcd-test-", dir="/tmp") as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("KCD_LIBRARY", str(BUILD_DIR / "lib/libkcd.so"))
        patch.setenv("KCD_SYSTEM_SOCKET", "")
        patch.setenv("XDG_RUNTIME_DIR", folder)
        patch.setenv("KCD_CACHE_DIR", folder + "/cache")
        import kcd

        yield kcd
        # A compile that was started ahead of need would start the daemon again.
        futures.wait(kcd._background._pool.unfinished.copy())
        if "KCD_ADDRESS" not in os.environ:
            subprocess.run([BUILD_DIR / "bin/kcdctl", "stop"], capture_output=True, check=False)


@pytest.fixture
def short_dir():
    """A folder whose path leaves room for a socket's name, as tmp_path may not."""
    folder = Path(tempfile.mkdtemp(prefix="kcd-test-", dir="/tmp"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def start_daemon(schema, short_dir):
    """Starts daemons, which share a cache unless told otherwise, and kills them at the end."""
    daemons = []

    def start(*flags, wait=True, **options):
        daemon = Daemon(schema, short_dir, len(daemons), flags, **options)
        daemons.append(daemon)
        if wait:
            daemon.wait_until_serving()
        return daemon

    yield start
    for daemon in daemons:
        daemon.kill()
        print(daemon.log)
    assert not any(re.search("Sanitizer|: runtime error: ", daemon.log) for daemon in daemons)


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def stand_in(short_dir):
    return StandInNvrtc(short_dir / "nvrtc")


@pytest.fixture(scope="session")
def old_nvrtc():
    folder = Path(os.environ.get("KCD_TEST_OLD_NVRTC", BUILD_DIR / "nvrtc-12.4"))
    if not any(folder.rglob("libnvrtc.so.12*")):
        pytest.skip(f"there is no NVRTC 12.4 in {folder}; scripts/test fetches it")
    return folder.resolve()
