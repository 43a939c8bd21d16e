"""The table of trust in docs/daemon.md, and what a daemon keeps from Redis when that changes."""

import contextlib
import os
import re
import urllib.request

import grpc
import pytest

from tests.fleet.servers import Redis
from tests.fleet.test_remote_cache import publish, write_key
from tests.support import manual
from tests.support.daemon import WITHOUT_LANDLOCK, kernel, source, wait_for, with_umask
from tests.support.stock_client import Client, served_from
from tests.support.users import OTHER_UID, as_other_user, needs_root
from tests.tuning.test_service import Service, record

TABLE = manual.table("daemon.md", "Who")
REACHED_BY = {
    "--listen 127.0.0.1:PORT": "listens on ",
    "--allow-insecure-tcp": "listens on ",
    "--tls-cert": "listens on ",
    "--metrics": "metrics are on port ",
}


def succeeds(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except grpc.RpcError as error:
        assert error.code().name in ("PERMISSION_DENIED", "UNAVAILABLE"), error
        return False
    return True


def try_everything(client):
    def agree(*answers, words=("no", "yes")):
        (answer,) = set(answers)
        return words[answer]

    def calls(service, *methods):
        return [succeeds(client.call, f"kcd.v1.{service}Service/{name}") for name in methods]

    return {
        "Compile": agree(succeeds(client.compile, kernel())),
        "Send source without Landlock": agree(succeeds(client.compile, source("kernel"))),
        "Look": agree(*calls("Daemon", "GetStatus", "GetTrace", "ListCache")),
        "Prune": agree(*calls("Daemon", "PruneCache", "VerifyCache")),
        "Choose its code": agree(
            *calls("Bundle", "ImportArtifacts", "ListCachedRequests"),
            succeeds(Service(client).store, record("a"), publish=True),
            words=("none", "any"),
        ),
        "Stop": agree(succeeds(client.stop)),
    }


class Trials:
    """Has a method for each kind of row, which gives what its actor could do."""

    def __init__(self, request):
        self.fixture = request.getfixturevalue
        self.folder = self.fixture("short_dir")

    def start(self, *flags):
        launcher = [*with_umask("000"), *WITHOUT_LANDLOCK]
        return self.fixture("start_daemon")(
            *self.fixture("stand_in").flags, *flags, launcher=launcher
        )

    def owner(self, flags):
        return try_everything(self.start(*flags.split()).client)

    def other_user(self, flags):
        daemon = self.start(*flags.split())
        self.folder.chmod(0o755)
        with as_other_user():
            return try_everything(daemon.connect())

    def folders_owner(self, _):
        first = self.start()
        first.compile(kernel())
        first.stop()
        os.chown(first.cache_dir, OTHER_UID, OTHER_UID)
        taken = served_from(self.start().compile(kernel())) == "disk"
        return {"Choose its code": "any" if taken else "none"}

    def network(self, flag, certified=False):
        pki = self.fixture("pki")
        anywhere = ("--listen", "127.0.0.1:0")
        daemon = self.start(
            *{
                "--listen 127.0.0.1:PORT": anywhere,
                "--allow-insecure-tcp": (*anywhere, flag),
                "--tls-cert": (*anywhere, flag, pki.server, "--tls-client-ca", pki.clients_ca),
                "--metrics": (flag, "127.0.0.1:0"),
            }[flag]
        )
        port = re.search(REACHED_BY[flag] + r"(?:127\.0\.0\.1:)?(\d+)", daemon.log)[1]
        credentials = None
        if flag == "--tls-cert":
            own = pki.client.read_bytes() if certified else None
            credentials = grpc.ssl_channel_credentials(pki.farm_ca.read_bytes(), own, own)
        client = Client(daemon.schema, f"127.0.0.1:{port}", credentials)
        with client.channel:
            found = try_everything(client)
        if flag == "--metrics":
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"http://127.0.0.1:{port}/metrics") as page:
                found["Look"] = "counts" if b"kcd_" in page.read() else "no"
        return found

    def certificates_holder(self, flag):
        return self.network(flag, certified=True)

    def writer(self, flag, has_key=False):
        url, start = self.fixture("redis").url, self.fixture("start_host")
        key = write_key(self.folder / "key", "k")
        requests = [kernel(), kernel(target="host")]
        writer = start(url, *(key if has_key else ["--remote-trust-host-code"]), trusting=False)
        for request in requests:
            publish(writer, request)
        reader = start(url, *(key if flag == key[0] else [flag]), trusting=False)
        taken = tuple(served_from(reader.compile(request)) == "remote" for request in requests)
        words = {(False, False): "none", (True, False): "GPU", (True, True): "any"}
        return {"Choose its code": words[taken]}

    def keys_holder(self, flag):
        return self.writer(flag, has_key=True)


ACTORS = {
    "The owner": Trials.owner,
    "Another user": Trials.other_user,
    "The cache folder's owner": Trials.folders_owner,
    "Whoever reaches the port": Trials.network,
    "A client certificate's holder": Trials.certificates_holder,
    "A writer to Redis": Trials.writer,
    "The signing key's holder": Trials.keys_holder,
}


@needs_root
@pytest.mark.parametrize("row", TABLE, ids=lambda row: " ".join(list(row.values())[:2]))
def test_each_can_do_what_the_manual_says_and_no_more(row, request):
    (_, who), (_, flags), *cells = row.items()
    found = ACTORS[who](Trials(request), flags.strip("`"))
    assert found == {action: cell for action, cell in cells if cell}


def test_every_flag_that_grants_something_has_a_row(user):
    flags = set(re.findall(r"--[a-z-]+", user.shell("kcd --help")))
    granting = {flag for flag in flags if re.search("allow|trust|shared|signing|tls-cert", flag)}
    assert len(granting) >= 7
    assert granting <= {word for row in TABLE for word in re.findall(r"--[a-z-]+", str(row))}


def test_a_remote_cache_with_neither_a_key_nor_a_flag_is_refused(start_daemon, redis, user):
    daemon = start_daemon("--remote-cache", redis.url, wait=False)
    assert daemon.exit_code() == 2
    assert "--remote-signing-key-file" in daemon.log
    user.env["KCD_REMOTE_CACHE"] = redis.url
    refusal = user.refusal("compile", user.write("k.json", kernel()), status=3)
    assert "KCD_REMOTE_TRUST_WRITERS=1" in refusal
    assert redis.counter("total_commands_processed") <= 1


@pytest.mark.parametrize("change", ["a key", "another key", "another server", "no remote cache"])
def test_what_was_taken_under_one_trust_is_not_served_under_another(
    change, start_host, start_daemon, stand_in, redis, short_dir
):
    before = write_key(short_dir / "old", "a") if change == "another key" else ()
    writer = start_host(redis.url, *before)
    publish(writer, kernel(1))
    Service(writer.client).store(record("theirs"), publish=True)

    disk = ("--cache-dir", short_dir / "disk")
    host = start_host(redis.url, *before, *disk)
    artifact = host.compile(kernel(1))
    assert served_from(artifact) == "remote"
    publish(host, kernel(2))
    Service(host.client).store(record("ours"), publish=True)
    host.stop()
    redis("FLUSHALL")

    host = start_host(redis.url, *before, *disk)
    again = host.compile(kernel(1))
    assert (served_from(again), again.artifact) == ("disk", artifact.artifact)
    assert sorted(Service(host.client).listed()) == [("ours", True), ("theirs", True)]
    host.stop()

    with contextlib.ExitStack() as servers:
        if change == "no remote cache":
            host = start_daemon(*stand_in.flags, *disk)
        elif change == "another server":
            host = start_host(servers.enter_context(Redis(short_dir)).url, *disk)
        else:
            host = start_host(redis.url, *write_key(short_dir / "new", "b"), *disk)
        assert [served_from(host.compile(kernel(n))) for n in (1, 2)] == ["compiled", "disk"]
        assert Service(host.client).listed() == [("ours", True)]


@pytest.mark.parametrize("end", ["succeed", "reject"])
def test_a_lease_that_has_passed_to_another_host_is_neither_renewed_nor_removed(
    end, start_host, redis, stand_in
):
    host = start_host(redis.url, "--remote-lease=300ms")
    stand_in.order("wait")
    call = host.client.submit(kernel())
    stand_in.wait_for_compile(1)
    (lease,) = redis.keys("lease")
    # A renewal that has read the old holder may still land, so the new one is written twice.
    for _ in range(2):
        redis("SET", lease, "another host")
        reads = redis.counter("keyspace_hits")
        wait_for(lambda reads=reads: redis.counter("keyspace_hits") >= reads + 3)
    stand_in.order(end)
    call.result()
    host.stop()
    assert (redis("GET", lease), redis("PTTL", lease)) == (b"another host", -1)
