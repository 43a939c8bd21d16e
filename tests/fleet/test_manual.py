"""The commands for many hosts in docs/daemon.md, with their addresses changed to loopback ones."""

import re

from tests.fleet.servers import Balancer, Process, find_server, free_port
from tests.fleet.test_remote_cache import publish
from tests.support import manual
from tests.support.daemon import kernel, wait_for
from tests.support.stock_client import served_from

CACHE = manual.example("daemon.md", "redis-server")
HOST = manual.example("daemon.md", "KCD_REMOTE_CACHE")
CERTIFICATES = manual.example("daemon.md", "openssl req")
DAEMON = manual.example("daemon.md", "--tls-cert")
CLIENT = manual.example("daemon.md", "KCD_ADDRESS")


def changed(script, old, new):
    assert script.count(old) == 1
    return script.replace(old, new)


class Served(Process):
    """A script whose last line starts a server."""

    def __init__(self, user, script, ready):
        *steps, server = script.strip().splitlines()
        script = "\n".join([*steps, f"exec {server}"])
        variables = {name: str(value) for name, value in user.env.items()}
        log = user.folder / "server.log"
        self.run(log, "bash", "-e", "-c", script, cwd=user.folder, env=variables)
        self.wait_until_it_says(ready)


def test_its_commands_make_a_cluster(user):
    port = free_port()
    server = f"{find_server('redis-server')} --bind 127.0.0.1 --port {port} "
    with Served(user, changed(CACHE, "redis-server ", server), "accept connections"):
        user.shell(
            re.search(r"`(openssl [^`]*>signing.key)`", manual.PAGES["daemon.md"].read_text())[1]
        )
        user.env["KCD_REMOTE_TIMEOUT"] = "30s"
        report = user.shell(changed(HOST, "cache.example:6379", f"127.0.0.1:{port}"))
        assert f"ok    remote   redis://kcd:...@127.0.0.1:{port}, signed" in report
        assert user.status()["remote_cache"]["writes"] == 1


def test_its_acl_refuses_no_command_of_a_daemon(start_host, redis, stand_in):
    rights = re.search(r'user kcd on .* (~.*)"', CACHE)[1].split()
    redis("ACL", "SETUSER", "kcd", "on", ">secret", *rights)
    redis("ACL", "SETUSER", "reader", "on", ">secret", rights[0], "+get")
    host = start_host(redis.url.replace("//", "//kcd:secret@"), "--remote-lease=300ms")
    stand_in.order("wait")
    call = host.client.submit(kernel(0))
    wait_for(lambda: b"cmdstat_pexpire" in redis("INFO", "commandstats"))
    stand_in.order("succeed")
    call.result()
    publish(host, kernel(1))

    reader = start_host(redis.url.replace("//", "//reader:secret@"), "--remote-read-only")
    assert [served_from(reader.compile(kernel(n))) for n in (1, 2)] == ["remote", "compiled"]
    assert redis("ACL", "LOG") == []


def test_its_commands_make_a_farm(user):
    user.shell(changed(CERTIFICATES, "DNS:farm.example", "DNS:localhost"))
    daemon = f"127.0.0.1:{free_port()}"
    with (
        Served(user, changed(DAEMON, "0.0.0.0:7433", daemon), " listens on "),
        Balancer(user.folder, user.folder, [daemon] * 3) as balancer,
    ):
        address = balancer.address.replace("127.0.0.1", "localhost")
        assert "compiled a kernel" in user.shell(changed(CLIENT, "farm.example:7433", address))
        user.env["KCD_ADDRESS"] = "unix:kcd.sock"
        assert user.status()["compiles"] == 1
