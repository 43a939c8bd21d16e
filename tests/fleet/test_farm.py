"""Daemons on TCP with mutual TLS, alone and behind HAProxy."""

import contextlib
import json
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from tests.client.user import finish
from tests.fleet.servers import Balancer
from tests.support.daemon import PATIENCE, WITHOUT_LANDLOCK, kernel, source, wait_for
from tests.support.stock_client import Client, mock_daemon, served_from


@pytest.fixture
def start_member(start_daemon, short_dir, stand_in, pki):
    """Starts a daemon with a disk of its own, whose `tcp` is its address with TLS."""
    members = []

    def start(authority=pki.clients_ca, certificate=pki.server, port=0, **options):
        local = short_dir / f"member-{len(members)}.sock"
        daemon = start_daemon(
            *(*stand_in.flags, "--listen", f"127.0.0.1:{port}", "--listen", local),
            *("--tls-cert", certificate, "--tls-client-ca", authority),
            *("--cache-dir", local.with_suffix(".cache")),
            socket=local,
            **options,
        )
        daemon.tcp = daemon.log.split(" listens on ")[1].split(",")[0]
        members.append(daemon)
        return daemon

    return start


@pytest.fixture
def farm(start_member, short_dir, pki, user):
    """Three daemons, which only the balancer can reach. `user` is set to use it."""
    daemons = [start_member(pki.farm_ca) for _ in range(3)]
    with Balancer(short_dir, pki.folder, [daemon.tcp for daemon in daemons]) as balancer:
        balancer.daemons = daemons
        join(user, pki, balancer.address)
        yield balancer
        print(balancer.log)


def join(user, pki, address):
    user.env.update(
        KCD_ADDRESS=f"tls:{address}", KCD_SERVER_CA=pki.farm_ca, KCD_CLIENT_CERT=pki.client
    )


def write_kernels(user, numbers, **fields):
    return [user.write(f"k{number}.json", kernel(number, **fields)) for number in numbers]


def results(output, field):
    return {line["file"]: line[field] for line in map(json.loads, output.splitlines())}


def is_served(schema, address, pki, certificate):
    """Whether a stock client that trusts the farm gets an answer."""
    own = certificate and certificate.read_bytes()
    client = Client(
        schema, address, grpc.ssl_channel_credentials(pki.farm_ca.read_bytes(), own, own)
    )
    with client.channel:
        error = client.submit(kernel()).exception()
    assert not error or error.code().name == "UNAVAILABLE"
    return not error


def assert_only_a_valid_certificate_gets_in(schema, address, pki):
    for certificate in (None, pki.stranger, pki.expired):
        assert not is_served(schema, address, pki, certificate)
    plain = schema.connect(address)
    with plain.channel:
        assert plain.submit(kernel()).exception().code().name == "UNAVAILABLE"
    assert is_served(schema, address, pki, pki.client)


def test_a_daemon_refuses_a_client_without_a_valid_certificate(start_member, schema, pki):
    daemon = start_member()
    assert_only_a_valid_certificate_gets_in(schema, daemon.tcp, pki)
    assert daemon.status().requests == 1
    daemon.stop()


def test_handshakes_that_never_end_cost_no_descriptor_and_do_not_hold_up_a_stop(
    start_member, schema, pki
):
    daemon = start_member()
    daemon.wait_until_idle(2)
    descriptors = Path(f"/proc/{daemon.process.pid}/fd")
    before = len(list(descriptors.iterdir()))
    place = ("127.0.0.1", int(daemon.tcp.split(":")[1]))
    for number in range(200):
        with socket.create_connection(place) as link:
            # Half end with a reset, as HAProxy's checks do.
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("2i", number % 2, 0))
    with socket.create_connection(place):
        assert is_served(schema, daemon.tcp, pki, pki.client)
        wait_for(lambda: len(list(descriptors.iterdir())) < before + 10)
        daemon.stop()


def test_the_balancer_refuses_one_too_and_a_client_cannot_go_round_it(farm, schema, pki):
    assert_only_a_valid_certificate_gets_in(schema, farm.address, pki)
    assert not is_served(schema, farm.daemons[0].tcp, pki, pki.client)
    assert sum(daemon.status().requests for daemon in farm.daemons) == 1


def test_requests_that_share_modules_meet_on_one_daemon(farm, user):
    files = write_kernels(user, range(30))
    first = results(user.kcdctl("compile", "--json", *files), "served_from")
    assert set(first.values()) == {"compiled"}
    write_kernels(user, range(30), tensors=[{"name": "x", "dtype": "float32", "shape": [4096]}])
    again = results(user.kcdctl("compile", "--json", *reversed(files)), "served_from")
    assert set(again.values()) == {"memory"}
    compiles = [daemon.status().compiles for daemon in farm.daemons]
    assert sum(compiles) == 30 and min(compiles) > 0


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_no_request_fails_when_one_of_three_daemons_goes_under_load(
    end, farm, user, stand_in, start_member, pki
):
    files = write_kernels(user, range(90))
    stand_in.order("wait")
    clients = [user.start_kcdctl("compile", "--json", *files[start:]) for start in (0, 20, 40, 60)]
    # Not just any: on a busy machine, one may fail its check and lose its share.
    victim = wait_for(lambda: [each for each in farm.daemons if len(each.status().jobs) > 2])[0]
    victim.process.send_signal(end)
    stand_in.order("succeed")
    answers = [results(finish(client), "sha256") for client in clients]
    assert [len(answer) for answer in answers] == [90, 70, 50, 30]
    assert all(answer.items() <= answers[0].items() for answer in answers)

    # Its successor gets its share back.
    victim.kill()
    successor = start_member(pki.farm_ca, port=victim.tcp.split(":")[1])
    again = wait_for(
        lambda: (
            (out := user.kcdctl("compile", "--json", *files))
            and successor.status().requests
            and out
        )
    )
    assert results(again, "sha256") == answers[0]


def test_a_client_waits_quietly_for_a_farm_that_has_no_daemon(farm, user, start_member, pki):
    for daemon in farm.daemons:
        daemon.kill()
    client = user.start_kcdctl("compile", "--json", *write_kernels(user, range(40)))
    wait_for(lambda: "no server available" in farm.log)
    assert "no daemon of the farm answers" in user.refusal("status", status=3)
    start_member(pki.farm_ca, port=farm.daemons[0].tcp.split(":")[1])
    out, err = client.communicate(timeout=PATIENCE)
    assert (len(results(out, "sha256")), err) == (40, "")


def test_the_threads_of_a_client_share_one_connection(start_member, user, pki, stand_in):
    daemon = start_member()
    join(user, pki, daemon.tcp)
    stand_in.order("wait")
    client = user.start_kcdctl("compile", *write_kernels(user, range(20)))
    wait_for(lambda: len(daemon.status().jobs) == 20)
    port = f":{int(daemon.tcp.split(':')[1]):04X}"
    sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    assert sum(row[1].endswith(port) and row[3] == "01" for row in sockets) == 1
    stand_in.order("succeed")
    finish(client)


def test_an_answer_that_breaks_off_is_asked_for_again_but_not_for_ever(user, daemon):
    answer = daemon.compile(kernel()).SerializeToString()
    routes = []

    def third_time(_, context):
        routes.append(dict(context.invocation_metadata())["kcd-route"])
        if len(routes) != 3:
            context.abort(grpc.StatusCode.INTERNAL, "the stream was reset")
        return answer

    with mock_daemon(third_time) as address:
        command = ("--address", address, "compile", user.write("k.json", kernel()))
        user.kcdctl(*command)
        assert "the stream was reset" in user.refusal(*command)
    assert routes == routes[:1] * 8


def test_a_client_with_a_certificate_gets_native_code_but_is_no_operator(start_member, user, pki):
    daemon = start_member(launcher=WITHOUT_LANDLOCK)
    join(user, pki, f"//{daemon.tcp}")
    assert "out: float32" in user.kcdctl("run", user.write("host.json", kernel(target="host")))
    assert "only the daemon's own user" in user.refusal("stop")
    assert "only the daemon's own user" in user.refusal("cache", "prune", "--max-size=0")
    assert "only the daemon's own user" in user.refusal("cache", "verify")
    own_source = user.write("source.json", source("__global__ void k() {}"))
    assert "no Landlock" in user.refusal("compile", own_source)
    assert served_from(daemon.compile(source("__global__ void k() {}"))) == "compiled"
    daemon.client.stop()
    assert daemon.exit_code() == 0


def test_a_client_is_told_what_is_wrong_with_its_tls(start_member, user, pki):
    daemon = start_member()

    def refusal(status, address=daemon.tcp, **variables):
        join(user, pki, address)
        user.env.update(variables)
        return user.refusal("status", status=status)

    assert "needs KCD_SERVER_CA" in refusal(1, KCD_SERVER_CA="")
    assert "holds no certificate" in refusal(1, KCD_SERVER_CA=pki.client.with_suffix(".key"))
    assert "has expired" in refusal(1, KCD_CLIENT_CERT=pki.expired)
    assert "holds no private key" in refusal(1, KCD_CLIENT_CERT=pki.clients_ca)
    assert "authority of KCD_CLIENT_CERT" in refusal(3, KCD_CLIENT_CERT=pki.stranger)
    assert "from KCD_SERVER_CA" in refusal(3, KCD_SERVER_CA=pki.clients_ca)
    assert "for that name" in refusal(3, start_member(certificate=pki.misnamed).tcp)
    assert "write tls:HOST:PORT" in refusal(3, KCD_ADDRESS=daemon.tcp)
    assert "is not that of" in refusal(1, KCD_CLIENT_KEY=pki.stranger)

    windows = user.folder / "key.pem"
    windows.write_text(pki.client.with_suffix(".key").read_text(), "utf-16", newline="\r\n")
    user.env["KCD_CLIENT_KEY"] = windows
    assert user.status()["pid"] == daemon.process.pid


def test_half_of_the_settings_for_tls_is_refused(start_daemon, pki):
    for flags, message in [
        (("--tls-cert", pki.server), "both --tls-cert and --tls-client-ca"),
        (("--tls-cert", pki.expired, "--tls-client-ca", pki.farm_ca), "has expired"),
    ]:
        daemon = start_daemon(*flags, wait=False)
        assert daemon.exit_code() == 2
        assert message in daemon.log


@pytest.fixture
def cut_off():
    """A launcher that gives its command a network of its own, which leads nowhere."""
    launcher = ["unshare", "--map-root-user", "--net"]
    with contextlib.suppress(OSError):
        if subprocess.run([*launcher, "true"], capture_output=True).returncode == 0:
            return launcher
    pytest.skip("there are no network namespaces here")


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", "0:0", "[::ffff:0.0.0.0]:0"])
def test_it_refuses_to_listen_beyond_loopback_without_tls(address, start_daemon):
    daemon = start_daemon("--listen", address, wait=False)
    assert daemon.exit_code() == 2
    assert "--allow-insecure-tcp" in daemon.log


def test_all_of_loopback_needs_no_tls(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--listen=localhost:0", "--listen=127.0.0.2:0")
    assert "127.0.0.2:" in daemon.log


def test_it_listens_there_with_tls_or_if_told_to(start_daemon, stand_in, cut_off, pki):
    for flags in (
        ["--allow-insecure-tcp"],
        ["--tls-cert", pki.server, "--tls-client-ca", pki.farm_ca],
    ):
        daemon = start_daemon(*stand_in.flags, "--listen=0.0.0.0:0", *flags, launcher=cut_off)
        assert "listens on 0.0.0.0:" in daemon.log


def test_a_socket_from_systemd_is_held_to_the_same_rule(start_daemon, cut_off):
    activate = (
        "import os, socket, sys; listener = socket.create_server(('0.0.0.0', 0));"
        "os.set_inheritable(listener.fileno(), True); assert listener.fileno() == 3;"
        "os.environ.update(LISTEN_FDS='1', LISTEN_PID=str(os.getpid()));"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    daemon = start_daemon(launcher=[*cut_off, sys.executable, "-c", activate], wait=False)
    assert daemon.exit_code() == 2
    assert "a socket from systemd: other hosts" in daemon.log
