"""Daemons, workers and clients that are stopped by a signal, alone or as a whole job.

The limits are the real ones, so each test runs several trials side by side.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import kcd
import pytest

from tests.client.user import User, finish
from tests.support.daemon import is_running, kernel, source, wait_for
from tests.support.stand_in import StandInNvrtc
from tests.support.stock_client import failure_kind, refusal, served_from

# Well under the 10 s for which a client first waits.
NO_LONG_WAIT = 7


@contextlib.contextmanager
def stopped(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def within(seconds):
    began = time.monotonic()
    yield
    assert time.monotonic() - began < seconds


@pytest.fixture
def new_user(short_dir, stand_in):
    """Makes users, each with a runtime folder of their own."""
    users = []

    def make(**variables):
        folder = short_dir / f"user-{len(users)}"
        folder.mkdir()
        users.append(User(folder))
        users[-1].env.update(KCD_NVRTC=stand_in.library, **variables)
        users[-1].write("k.json", kernel())
        return users[-1]

    yield make
    for user in users:
        user.clean_up()


def compile_while_it_is_stopped(pid, named):
    kcd.compile(kernel(1))
    # More than a socket holds, so that the call is left half sent.
    large = source("kernel" + " " * (16 << 20))
    with stopped(pid):
        for request, seconds in ((large, 30), (kernel(2), NO_LONG_WAIT)):
            with within(seconds), pytest.raises(kcd.Error, match=named) as error:
                kcd.compile(request)
            assert error.value.code == "NO_DAEMON"
    kcd.compile(kernel(2))


def compile_elsewhere_while_it_is_stopped(pid):
    kcd.compile(kernel(1))
    with stopped(pid):
        for number, seconds in ((2, 30), (3, NO_LONG_WAIT), (4, NO_LONG_WAIT)):
            with within(seconds):
                kcd.compile(kernel(number))


def test_a_connected_client_notices_a_frozen_daemon_and_tells_it_from_a_slow_one(
    new_user, start_daemon, stand_in, short_dir, pki
):
    def address_of(daemon):
        return daemon.log.split(" listens on ")[1].split()[0]

    slow_nvrtc = StandInNvrtc(short_dir / "slow")
    slow_nvrtc.order("wait")
    slow = start_daemon(*slow_nvrtc.flags, "--cache-dir", short_dir / "slow-cache")
    patient = new_user(KCD_ADDRESS=slow.address).start_kcdctl("compile", "k.json")
    slow_nvrtc.wait_for_compile(1)

    tcp = ("--listen", "127.0.0.1:0")
    tls = (*tcp, "--tls-cert", pki.server, "--tls-client-ca", pki.clients_ca)
    clients = []
    for flags, scheme in (((), ""), (tcp, ""), (tls, "tls:")):
        daemon = start_daemon(*stand_in.flags, *flags)
        address = scheme + address_of(daemon)
        user = new_user(KCD_ADDRESS=address, KCD_SERVER_CA=pki.farm_ca, KCD_CLIENT_CERT=pki.client)
        pid = daemon.process.pid
        named = f"{address} does not answer" if scheme else f"kill -CONT {pid}"
        clients.append(user.start_python(compile_while_it_is_stopped, pid, named))

    member = new_user()
    system = start_daemon(*stand_in.flags, socket=member.env["KCD_SYSTEM_SOCKET"])
    clients.append(member.start_python(compile_elsewhere_while_it_is_stopped, system.process.pid))
    loner = new_user()
    loner.kcdctl("compile", "k.json")
    (first,) = loner.own_daemons()
    clients.append(loner.start_python(compile_elsewhere_while_it_is_stopped, first))

    for client in clients:
        finish(client)
    assert len(member.own_daemons()) == 1
    wait_for(lambda: not is_running(first))
    assert loner.status()["compiles"] == 3
    slow_nvrtc.order("succeed")
    assert "compiled" in finish(patient)


def test_new_processes_wait_once_for_a_frozen_daemon_and_kcdctl_names_it(
    new_user, start_daemon, stand_in
):
    member, loner = new_user(), new_user()
    system = start_daemon(*stand_in.flags, socket=member.env["KCD_SYSTEM_SOCKET"])
    loner.kcdctl("compile", "k.json")
    (own,) = loner.own_daemons()
    with stopped(system.process.pid, own):
        first, status = member.start_kcdctl("compile", "k.json"), loner.start_kcdctl("status")
        assert "compiled" in finish(first)
        assert f"with pid {own}, does not answer" in finish(status, 3)
        for _ in range(2):
            with within(NO_LONG_WAIT):
                member.kcdctl("compile", "k.json")
        with within(NO_LONG_WAIT):
            assert f"kill -CONT {own}" in loner.refusal("stop", status=3)
        for user, pid in ((member, system.process.pid), (loner, own)):
            doctor = user.start_kcdctl("doctor")
            (failure,) = [line for line in doctor.stdout if line.startswith("FAIL")]
            assert (f"kill -CONT {pid}" in failure, doctor.wait()) == (True, 1)
        with within(NO_LONG_WAIT):
            assert "from disk" in loner.kcdctl("compile", "k.json")
    assert member.status()["pid"] == system.process.pid
    wait_for(lambda: not is_running(own))
    assert loner.status()["pid"] != own


def compile_across_a_restart():
    kcd.compile(kernel(1))
    print(flush=True)
    wait_for(Path("restarting").exists)
    kcd.compile(kernel(2))


def test_a_connected_client_waits_for_a_daemon_that_is_slow_to_restart(
    new_user, start_daemon, stand_in, short_dir, bin_dir
):
    first = start_daemon(*stand_in.flags)
    user = new_user(KCD_ADDRESS=first.address)
    client = user.start_python(compile_across_a_restart)
    client.stdout.readline()
    first.stop()
    worker = short_dir / "kcd-worker"
    worker.write_text(f'#!/bin/sh\nsleep 12\nexec {bin_dir}/kcd-worker "$@"\n')
    worker.chmod(0o755)
    slow = shutil.copy(bin_dir / "kcd", short_dir)
    start_daemon(*stand_in.flags, socket=first.socket, program=slow, wait=False)
    wait_for(first.socket.exists)
    (user.folder / "restarting").touch()
    finish(client)


def test_a_client_that_is_suspended_as_it_starts_the_daemon_loses_its_turn(new_user):
    user = new_user()
    user.kcdctl("compile", "k.json")
    user.kill_own_daemons()
    (turn,) = user.folder.glob("kcd-*/*.start")
    with turn.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "from disk" in user.kcdctl("compile", "k.json")


def test_a_job_that_is_suspended_for_longer_than_every_limit_gets_its_result(
    new_user, start_daemon, stand_in
):
    daemon = start_daemon(*stand_in.flags, "--compile-timeout=10s")
    workers = daemon.wait_until_idle(2)
    stand_in.order("wait")
    client = new_user(KCD_ADDRESS=daemon.address).start_kcdctl("compile", "k.json")
    stand_in.wait_for_compile(1)
    # The client runs again first, and so must not take the silence for the daemon's.
    with stopped(daemon.process.pid, *workers):
        with stopped(client.pid):
            time.sleep(21)
        time.sleep(0.5)
    time.sleep(0.5)
    stand_in.order("succeed")
    assert "compiled" in finish(client)
    assert (daemon.status().compiles, daemon.status().workers_lost) == (1, 0)


def test_workers_that_are_stopped_alone_are_reported_and_replaced(new_user, start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--workers=3", "--compile-timeout=1s")
    workers = daemon.wait_until_idle(3)
    with stopped(*workers):
        report = new_user(KCD_ADDRESS=daemon.address).kcdctl("doctor")
        assert all(f"worker {pid} is stopped" in report for pid in workers)
        assert "compiled a kernel" in report
    assert not set(daemon.wait_until_idle(3)) & set(workers)


def test_a_compile_that_is_stopped_each_time_fails_and_says_so(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags)
    stand_in.order("wait")
    call = daemon.client.submit(kernel())
    for attempt in (1, 2):
        os.kill(stand_in.wait_for_compile(attempt), signal.SIGSTOP)
    assert failure_kind(call.result()) == "crashed"
    assert "stopped by a signal" in call.result().failure.message


def test_time_without_a_cpu_does_not_count_towards_the_limit(start_with, short_dir):
    daemon = start_with(f"until [ -e {short_dir}/go ]; do :; done; exit 1", "--compile-timeout=2s")
    (worker,) = daemon.wait_until_idle(1)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            threads = [int(name) for name in os.listdir(f"/proc/{worker}/task")]
            for task in (hog.pid, *threads):
                os.sched_setaffinity(task, [min(os.sched_getaffinity(0))])
            for task in threads:
                os.setpriority(os.PRIO_PROCESS, task, 12)
            call = daemon.client.submit(kernel(target="host"))
            time.sleep(4)
        finally:
            hog.kill()
    (short_dir / "go").touch()
    assert failure_kind(call.result()) == "rejected"


def test_a_host_compiler_that_hangs_on_a_question_holds_up_no_call_for_ever(
    start_daemon, stand_in, short_dir
):
    compiler = short_dir / "c++"
    compiler.write_text("#!/bin/sh\nexec sleep 600\n")
    compiler.chmod(0o755)
    daemon = start_daemon(*stand_in.flags, "--cxx", compiler)
    message = refusal("FAILED_PRECONDITION", daemon.compile, kernel(target="host"))
    assert f"{compiler} does not end" in message
    assert served_from(daemon.compile(kernel())) == "compiled"
