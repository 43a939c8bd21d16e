"""Runtime folders that are cleaned, and limits that a daemon has from whoever started it."""

import os
import re
import resource
import shutil
from pathlib import Path

import kcd
import pytest

from tests.support.daemon import BUILD_DIR, is_running, kernel, wait_for
from tests.support.stock_client import served_from
from tests.support.users import OTHER_UID, needs_root


def compile_across_a_cleaning(doomed):
    kcd.compile(kernel(1, target="host"))
    os.rename(doomed, doomed + ".gone")
    shutil.rmtree(doomed + ".gone")
    for number in (2, 3):
        kcd.compile(kernel(number, target="host"))


@pytest.mark.parametrize("doomed", ["run", f"run/kcd-{os.geteuid()}"])
def test_after_a_cleaning_compiles_go_on_and_kcdctl_reaches_the_daemon(doomed, user, stand_in):
    (user.folder / "run").mkdir()
    # The first is where the test looks for daemons to end.
    user.env.update(TMPDIR=user.folder, XDG_RUNTIME_DIR=user.folder / "run")
    user.env["KCD_NVRTC"] = stand_in.library
    user.kcdctl("compile", user.write("k.json", kernel()))
    pid = user.status()["pid"]
    try:
        user.python(compile_across_a_cleaning, str(user.folder / doomed))
        (socket,) = wait_for(lambda: list(user.folder.rglob("kcd-*/*.sock")))
        wait_for(lambda: "now listens" in log_of(socket))
        status = user.status()
        assert (status["pid"], status["workers_lost"]) == (pid, 0)
        assert ("which has gone" in user.kcdctl("doctor")) == (doomed == "run")
    finally:
        user.kcdctl("stop")


def log_of(socket):
    log = Path(f"{socket}.log")
    return log.read_text() if log.exists() else ""


def test_a_socket_that_cannot_be_made_again_is_reported_until_it_can(
    user, start_daemon, stand_in, short_dir
):
    kept, lost = short_dir / "kept.sock", short_dir / "folder/lost.sock"
    daemon = start_daemon(*stand_in.flags, "--listen", kept, "--listen", lost, socket=kept)
    (short_dir / "file").touch()
    (short_dir / "file").replace(lost)
    wait_for(lambda: daemon.status().findings)
    doctor = user.start_kcdctl("--address", kept, "doctor")
    assert re.search(r"FAIL +socket +the socket \S+lost.sock is lost", doctor.communicate()[0])
    lost.unlink()
    wait_for(lambda: not daemon.status().findings)
    assert served_from(daemon.connect(f"unix:{lost}").compile(kernel())) == "compiled"
    assert daemon.log.count("is lost") == 1


def test_a_daemon_keeps_none_of_its_starters_soft_limits_cpus_priority_or_folder(user):
    (user.folder / "mount").mkdir()
    user.write("k.json", kernel())
    del user.env["KCD_WORKERS"]
    user.env["KCD_CACHE_DIR"] = "../relative"
    cpus = os.sched_getaffinity(0)
    user.shell(
        "cd mount; ulimit -S -f 1 -t 100 -v 100000000 -s 512; umask 277;"
        f"nice taskset -c {min(cpus)} kcdctl compile ../k.json"
    )
    status = user.status()
    assert not re.search("ulimit -[ftvs]", str(status["findings"]))
    for pid in (status["pid"], status["workers"][0]["pid"]):
        for limit in (resource.RLIMIT_FSIZE, resource.RLIMIT_CPU, resource.RLIMIT_AS):
            assert resource.prlimit(pid, limit)[0] == resource.RLIM_INFINITY
        assert resource.prlimit(pid, resource.RLIMIT_STACK)[0] == 8 << 20
        assert os.sched_getaffinity(pid) >= cpus
        assert "mount" not in os.readlink(f"/proc/{pid}/cwd")
    if os.geteuid() == 0:
        assert os.getpriority(os.PRIO_PROCESS, status["pid"]) == 0
    by_hand = re.search(
        r"(\d+) workers? listens", user.shell("kcd --idle-exit 1ms --listen unix:other.sock 2>&1")
    )
    assert {"name": "workers", "value": by_hand[1]} in status["settings"]
    assert len(list(user.folder.glob("relative/modules-v1/*/*"))) == 1
    assert "compiled" in user.kcdctl("compile", user.write("h.json", kernel(target="host")))


@pytest.fixture
def commoner(user, stand_in):
    """Runs a script as a user who has no privileges, and no other process."""
    shutil.copytree(BUILD_DIR / "bin", user.folder / "bin")
    if (BUILD_DIR / "kcd.descriptors").exists():
        shutil.copytree(BUILD_DIR / "lib", user.folder / "lib")
    user.write("k.json", kernel())
    user.write("host.json", kernel(target="host"))
    uid = OTHER_UID + os.getpid()
    for path in (user.folder, *user.folder.rglob("*")):
        os.chown(path, uid, uid)
    user.env.update(KCD_NVRTC=stand_in.library, PATH=f"{user.folder}/bin:/usr/bin:/bin")

    def run(script):
        process = user.start("bash", "-c", script, user=uid, group=uid, extra_groups=[])
        return "".join(process.communicate(timeout=100)), process.returncode

    return run


@needs_root
@pytest.mark.parametrize("limit", ["ulimit -f 4", "ulimit -s 1024", "ulimit -n 64"])
def test_a_daemon_with_its_starters_hard_limits_gives_way_to_one_without(limit, commoner, user):
    report, _ = commoner(f"umask 277; {limit}; kcdctl compile k.json; kcdctl doctor")
    assert f"`{limit}` limits the" in report
    (limited,) = user.own_daemons()
    assert commoner("kcdctl compile host.json")[1] == 0
    wait_for(lambda: not is_running(limited))
    (free,) = user.own_daemons()
    assert commoner(f"{limit}; kcdctl compile host.json")[1] == 0
    assert user.own_daemons() == [free]


@needs_root
@pytest.mark.parametrize(
    "command", ["kcdctl compile k.json", "kcd --idle-exit 1s --prefetch k.json"]
)
def test_under_any_limit_on_processes_it_runs_or_names_the_limit(command, commoner, user):
    user.env["KCD_WORKERS"] = 16
    statuses = set()
    for limit in (2, 5, 10, 16, 24, 32, 40, 44, 48, 56, 64, 400):
        printed, status = commoner(f"ulimit -u {limit}; exec {command}")
        assert status == 0 or (status in (1, 3) and f"`ulimit -u {limit}`" in printed), printed
        statuses.add(status == 0)
        user.kill_own_daemons()
    assert statuses == {False, True}


@needs_root
def test_a_daemon_that_aborts_under_a_low_limit_on_processes_names_it(commoner):
    # As gRPC does when it cannot start a thread.
    printed, status = commoner(
        "ulimit -u 400; kcd 2>log & until grep -q listens log; do sleep 0.05; done;"
        "kill -ABRT $!; wait $!; status=$?; cat log; exit $status"
    )
    assert status == 1 and "`ulimit -u 400`" in printed, printed


@needs_root
def test_a_daemon_whose_room_for_threads_is_taken_later_names_the_limit(commoner):
    # It starts threads in order to stop.
    printed, status = commoner(
        "kcd 2>log & until grep -q listens log; do sleep 0.05; done;"
        "prlimit --pid $! --nproc=2; kill $!; wait $!; status=$?; cat log; exit $status"
    )
    assert status == 1 and "`ulimit -u 2`" in printed, printed
