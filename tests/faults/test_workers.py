"""Workers and daemons that die, hang or grow."""

import os
import random
import signal
import time
from pathlib import Path

import pytest

from tests.support.daemon import FAULT_SCALE, is_running, kernel, source, wait_for, with_umask
from tests.support.stock_client import failure_kind, served_from
from tests.support.users import OTHER_UID, as_other_user, needs_root


def test_when_a_worker_dies_only_its_job_is_retried(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--workers=3")
    stand_in.order("wait")
    calls = [daemon.client.submit(kernel(number)) for number in range(3)]
    victim = stand_in.wait_for_compile(3)
    os.kill(victim, signal.SIGKILL)
    stand_in.wait_for_compile(4)
    stand_in.order("succeed")
    assert {served_from(call.result()) for call in calls} == {"compiled"}
    assert set(daemon.wait_until_idle(3)) == set(stand_in.compiles()) - {victim}
    assert (daemon.status().compiles, daemon.status().workers_lost) == (4, 1)


def test_killing_workers_under_load_fails_no_job(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--workers=5")
    daemon.wait_until_idle(5)
    descriptors = Path(f"/proc/{daemon.process.pid}/fd")
    open_before = len(list(descriptors.iterdir()))
    rounds = 25 * FAULT_SCALE
    longest = 0
    for turn in range(rounds):
        stand_in.order("wait")
        begun = len(stand_in.compiles())
        calls = [daemon.client.submit(kernel(8 * turn + number)) for number in range(8)]
        stand_in.wait_for_compile(begun + 5)
        for victim in random.Random(turn).sample(stand_in.compiles()[begun:], 2):
            os.kill(victim, signal.SIGKILL)
        killed = time.monotonic()
        stand_in.order("succeed")
        assert {served_from(call.result()) for call in calls} == {"compiled"}
        daemon.wait_until_idle(5)
        longest = max(longest, time.monotonic() - killed)
    print(f"the longest time to a whole pool: {longest:.3f} s")
    assert daemon.status().workers_lost == 2 * rounds
    assert len(list(descriptors.iterdir())) == open_before


def test_a_job_is_not_blamed_for_workers_that_died_before_they_began_it(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--workers=3")
    pids = daemon.wait_until_idle(3)
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    call = daemon.client.submit(kernel())
    for pid in pids:
        wait_for(lambda: daemon.status().workers[0].state == "busy")
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda pid=pid: daemon.status().workers[0].pid != pid)
    assert served_from(call.result()) == "compiled"


def test_a_kernel_that_kills_two_workers_is_refused_and_others_are_served(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags)
    stand_in.order("crash")
    response = daemon.compile(kernel(1))
    assert failure_kind(response) == "crashed"
    assert "SIGSEGV" in response.failure.message

    stand_in.order("succeed")
    response = daemon.compile(kernel(1))
    assert failure_kind(response) == "crashed"
    assert "is refused for" in response.failure.message
    assert len(stand_in.compiles()) == 2
    assert served_from(daemon.compile(kernel(2))) == "compiled"


@pytest.mark.parametrize(
    ("action", "flag", "kind"),
    [
        ("wait", "--compile-timeout=1s", "timed_out"),
        ("eat", "--worker-memory=200M", "out_of_memory"),
    ],
)
def test_an_endless_or_hungry_compile_ends_at_its_limit(action, flag, kind, start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--workers=1", flag)
    (worker,) = daemon.wait_until_idle(1)
    stand_in.order(action)
    response = daemon.compile(kernel())
    assert failure_kind(response) == kind
    for part in flag.split("="):
        assert part in response.failure.message
    wait_for(lambda: not is_running(worker))
    stand_in.order("succeed")
    assert served_from(daemon.compile(kernel())) == "compiled"


@needs_root
def test_no_worker_that_has_compiled_one_users_source_compiles_for_another(
    start_daemon, stand_in, short_dir
):
    daemon = start_daemon(*stand_in.flags, "--workers=1", "--shared", launcher=with_umask("000"))
    short_dir.chmod(0o755)
    clients = {"owner": daemon.client}
    for uid in (OTHER_UID, OTHER_UID + 1):
        with as_other_user(uid):
            clients[uid] = daemon.connect()
            clients[uid].status()

    random_ = random.Random(1)
    turns = [("owner", True)] * 3
    turns += [(random_.choice(list(clients)), random_.random() < 0.5) for _ in range(30)]
    exposed_to = {}
    for number, (who, is_source) in enumerate(turns):
        request = source(f"kernel {number}") if is_source else kernel(number)
        assert served_from(clients[who].compile(request)) == "compiled"
        worker = stand_in.compiles()[-1]
        # What a worker makes is served to everyone, so only the owner's source may come before.
        assert worker not in exposed_to or exposed_to[worker] == who == "owner"
        if is_source:
            exposed_to[worker] = who
    assert len(set(stand_in.compiles()[:3])) == 1
    assert daemon.status().workers_lost == 0


def test_a_complaint_comes_with_its_whole_log_and_is_not_cached(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags)
    stand_in.order("reject")
    response = daemon.compile(kernel())
    assert failure_kind(response) == "rejected"
    assert response.failure.message.endswith(r"k.cu(1): error: no \xff such thing")
    assert response.failure.log == b"k.cu(1): error: no \xff such thing\n" + b"." * 100_000
    stand_in.order("succeed")
    assert served_from(daemon.compile(kernel())) == "compiled"
    assert daemon.status().workers_lost == 0


def test_spills_are_a_warning_on_a_hit_too(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags)
    stand_in.order("spill")
    for request in (kernel(), kernel(), kernel(target="9.0")):
        (warning,) = daemon.compile(request).warnings
        assert "spills 240 bytes" in warning


def test_a_killed_daemon_leaves_no_orphan_and_its_successor_takes_over(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--workers=3")
    pids = daemon.wait_until_idle(3)
    stand_in.order("wait")
    call = daemon.client.submit(kernel())
    busy = stand_in.wait_for_compile(1)
    os.kill(next(pid for pid in pids if pid != busy), signal.SIGSTOP)
    daemon.process.kill()
    assert call.exception().code().name == "UNAVAILABLE"
    wait_for(lambda: not any(map(is_running, pids)))

    stand_in.order("succeed")
    start_daemon(*stand_in.flags, socket=daemon.socket)
    assert served_from(daemon.client.submit(kernel(), wait_for_ready=True).result()) == "compiled"
