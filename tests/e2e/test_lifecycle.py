"""Starting, listening and stopping."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import PATIENCE, is_running, kernel, wait_for
from tests.support.stock_client import refusal, served_from


def listed_addresses(daemon):
    return re.search(r"listens on (.*)", daemon.log)[1].split(", ")


def test_health_and_reflection_are_served(daemon):
    assert daemon.client.is_healthy()
    reflect = daemon.client.channel.stream_stream(
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    )
    list_services, file_of_symbol = b"\x3a\x00", b"\x22\x15kcd.v1.CompileService"
    services, file = reflect(iter([list_services, file_of_symbol]), timeout=PATIENCE)
    assert b"kcd.v1.DaemonService" in services
    assert b"CompileKernelResponse" in file


def test_status_shows_warm_workers_that_are_processes_of_their_own(start_daemon, bin_dir):
    daemon = start_daemon("--workers=3")
    pids = daemon.wait_until_idle(3)
    assert {os.readlink(f"/proc/{pid}/exe") for pid in pids} == {str(bin_dir / "kcd-worker")}
    for pid in pids:
        assert sorted(os.listdir(f"/proc/{pid}/fd")) == ["0", "1", "2"]
    status = daemon.status()
    assert (status.pid, status.compiles) == (daemon.process.pid, 0)
    assert "sm_90a" in status.targets
    with open(f"/proc/{status.pid}/maps") as maps:
        assert "libnvrtc" not in maps.read()


def test_an_affinity_of_one_cpu_gives_one_worker(start_daemon, stand_in):
    launcher = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    daemon = start_daemon(*stand_in.flags, launcher=launcher, env={"KCD_WORKERS": None})
    assert " 1 worker " in daemon.log
    daemon.wait_until_idle(1)


def test_a_cgroup_quota_of_one_cpu_gives_one_worker(start_daemon, stand_in):
    groups = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    old = [path for controllers, path in groups if "cpu" in controllers.split(",")]
    parent = f"/sys/fs/cgroup/cpu{old[0]}" if old else f"/sys/fs/cgroup{groups[-1][1]}"
    group = Path(parent, f"kcd-test-{os.getpid()}")
    quota = group / ("cpu.cfs_quota_us" if old else "cpu.max")
    with contextlib.ExitStack() as undo:
        try:
            group.mkdir()
            undo.callback(group.rmdir)
            quota.write_text("100000")
        except OSError as error:
            pytest.skip(f"no cgroup with a quota can be made here: {error}")
        undo.callback(wait_for, lambda: not (group / "cgroup.procs").read_text())
        enter = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', group / "cgroup.procs"]
        daemon = start_daemon(*stand_in.flags, env={"KCD_WORKERS": None}, launcher=enter)
        undo.callback(daemon.kill)
        assert " and 1 worker listens" in daemon.log


def test_it_serves_several_addresses_and_a_second_daemon_gets_none(start_daemon, short_dir):
    path = short_dir / "new folder/kcd.sock"
    first = start_daemon("--listen", f"unix:{path}", "--listen", "127.0.0.1:0")
    addresses = listed_addresses(first)
    assert len(addresses) == 2
    for address in addresses:
        second = start_daemon("--listen", address, wait=False)
        assert second.exit_code() == 1
        assert f"{address}: the address is already in use" in second.log
        assert first.connect(address).status().pid == first.process.pid


def test_of_daemons_that_race_for_a_socket_one_wins(start_daemon, stand_in, short_dir):
    path = short_dir / "raced.sock"
    racers = [start_daemon(*stand_in.flags, socket=path, wait=False) for _ in range(6)]
    wait_for(lambda: [racer.process.poll() for racer in racers].count(1) == 5)
    (winner,) = (racer for racer in racers if racer.process.poll() is None)
    assert winner.status().pid == winner.process.pid


def test_a_file_or_a_stranger_at_the_socket_path_is_left_alone(start_daemon, short_dir):
    (short_dir / "notes").write_text("mine")
    daemon = start_daemon(socket=short_dir / "notes", wait=False)
    assert daemon.exit_code() == 1
    assert "not a socket" in daemon.log
    assert (short_dir / "notes").read_text() == "mine"

    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.bind(str(short_dir / "theirs"))
        stranger.listen()
        assert start_daemon(socket=short_dir / "theirs", wait=False).exit_code() == 1
        assert (short_dir / "theirs").is_socket()


def test_a_socket_path_may_fill_its_limit_and_past_it_the_limit_is_stated(start_daemon, short_dir):
    longest = str(short_dir / "s").ljust(107, "s")
    assert start_daemon(socket=longest).client.is_healthy()
    daemon = start_daemon(socket=longest + "s", wait=False)
    assert daemon.exit_code() == 2
    assert "has 108 bytes, and for a unix socket the limit is 107" in daemon.log


def test_the_default_socket_avoids_a_folder_that_is_too_deep(start_daemon, short_dir):
    deep = short_dir / ("deep" * 30)
    deep.mkdir()
    daemon = start_daemon(env={"KCD_LISTEN": None, "XDG_RUNTIME_DIR": deep, "TMPDIR": short_dir})
    (address,) = listed_addresses(daemon)
    assert address.startswith(f"unix:{short_dir}/kcd-")
    assert daemon.connect(address).is_healthy()


@pytest.mark.parametrize("how", ["signal", "call"])
def test_stopping_finishes_the_calls_in_flight_and_frees_the_socket(how, start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--workers=1")
    stand_in.order("wait")
    running = daemon.client.submit(kernel(1))
    worker = stand_in.wait_for_compile(1)
    queued = daemon.client.submit(kernel(2))
    background = daemon.client.submit(kernel(3, call={"background": True}))
    wait_for(lambda: daemon.status().queued == 2)

    daemon.process.terminate() if how == "signal" else daemon.client.stop()
    assert "stopping" in refusal("UNAVAILABLE", background.result)
    assert "stopping" in refusal("UNAVAILABLE", daemon.compile, kernel(4))
    assert not daemon.client.is_healthy()
    successor = start_daemon(*stand_in.flags, socket=daemon.socket)

    stand_in.order("succeed")
    assert [served_from(call.result()) for call in (running, queued)] == ["compiled"] * 2
    assert daemon.exit_code() == 0
    assert not is_running(worker)
    assert served_from(successor.compile(kernel(2))) == "disk"


def test_once_the_socket_has_closed_an_idle_daemon_writes_no_more(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags)
    daemon.compile(kernel())
    daemon.process.terminate()
    wait_for(lambda: not daemon.socket.exists())
    shutil.rmtree(daemon.cache_dir)
    assert daemon.exit_code() == 0
    assert not daemon.cache_dir.exists()


def test_a_second_signal_ends_the_drain(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags)
    stand_in.order("wait")
    call = daemon.client.submit(kernel())
    stand_in.wait_for_compile(1)
    daemon.process.send_signal(signal.SIGINT)
    wait_for(lambda: "stopping" in daemon.log)
    daemon.stop()
    refusal("UNAVAILABLE", call.result)


def test_a_shared_daemon_does_not_stop_for_a_client(start_daemon):
    daemon = start_daemon("--shared")
    assert "systemctl" in refusal("PERMISSION_DENIED", daemon.client.stop)
    assert served_from(daemon.compile(kernel())) == "compiled"


def test_an_idle_daemon_exits_but_not_during_a_compile(start_daemon, stand_in, short_dir):
    stand_in.order("wait")
    daemon = start_daemon(*stand_in.flags, "--idle-exit=1s")
    call = daemon.client.submit(kernel())
    with pytest.raises(subprocess.TimeoutExpired):
        daemon.process.wait(2)
    assert daemon.client.is_healthy()
    stand_in.order("succeed")
    assert served_from(call.result()) == "compiled"
    assert daemon.exit_code() == 0
    assert list(short_dir.glob("*.sock*")) == []


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda nvrtc: nvrtc.library.unlink(), "there is no NVRTC at"),
        (lambda nvrtc: nvrtc.library.write_text("not a library"), "cannot load NVRTC"),
        (lambda nvrtc: nvrtc.builtins.unlink(), "libnvrtc-builtins.so.13.0"),
    ],
)
def test_a_broken_nvrtc_stops_the_start_with_its_cause(damage, cause, start_daemon, stand_in):
    damage(stand_in)
    daemon = start_daemon(*stand_in.flags, wait=False)
    assert daemon.exit_code() == 1
    assert cause in daemon.log
    assert not daemon.socket.exists()
