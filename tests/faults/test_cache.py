"""A cache that is damaged, gone or unwritable, and a compiler that changes."""

import os
import resource
import shutil

import pytest

from tests.support.daemon import kernel, wait_for
from tests.support.stock_client import served_from


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]],
    ids=["empty", "cut", "flipped"],
)
def test_a_damaged_file_is_a_miss_and_then_a_good_entry(damage, start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags)
    good = daemon.compile(kernel()).artifact
    daemon.stop()
    for file in daemon.cache_dir.glob("*/*/*"):
        file.write_bytes(damage(file.read_bytes()))
    for expected in ("compiled", "disk"):
        response = start_daemon(*stand_in.flags).compile(kernel())
        assert (served_from(response), response.artifact) == (expected, good)


def test_a_hit_in_memory_counts_as_a_use_of_the_file(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags)
    daemon.compile(kernel())
    (file,) = wait_for(daemon.module_files)
    os.utime(file, (0, 0))
    assert served_from(daemon.compile(kernel(target="9.0"))) == "memory"
    assert file.stat().st_mtime > 0


def test_a_folder_deleted_under_the_daemon_is_a_miss_and_then_a_good_entry(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--memory-cache-size=0")
    daemon.compile(kernel())
    shutil.rmtree(daemon.cache_dir)
    assert [served_from(daemon.compile(kernel())) for _ in range(2)] == ["compiled", "disk"]


def assert_serves_from_memory_with_one_warning(daemon, cause):
    for number in (1, 2):
        sources = [served_from(daemon.compile(kernel(number))) for _ in range(2)]
        assert sources == ["compiled", "memory"]
    assert daemon.log.count("warning") == 1
    assert cause in daemon.log
    assert cause in daemon.status().disk_cache.problem
    assert daemon.module_files() == []


def assert_stores_again(daemon):
    daemon.compile(kernel(3))
    assert len(daemon.module_files()) == 1
    assert daemon.status().disk_cache.problem == ""


def test_with_a_full_disk_compiles_go_on_and_storing_resumes(start_daemon):
    daemon = start_daemon()
    # Writes stop part way, as on a full disk. The log stays below this.
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (700, usual[1]))
    assert_serves_from_memory_with_one_warning(daemon, "File too large")
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, usual)
    assert_stores_again(daemon)


def test_with_a_read_only_folder_compiles_go_on_and_storing_resumes(
    start_daemon, stand_in, short_dir
):
    (short_dir / "cache").mkdir(0o500)
    # Root writes anywhere, unless it gives that up.
    launcher = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if launcher and os.spawnvp(os.P_WAIT, launcher[0], [*launcher, "true"]) != 0:
        pytest.skip("root cannot give up CAP_DAC_OVERRIDE here")
    daemon = start_daemon(*stand_in.flags, launcher=launcher)
    assert_serves_from_memory_with_one_warning(daemon, "Permission denied")
    daemon.cache_dir.chmod(0o700)
    assert_stores_again(daemon)


def test_without_a_home_folder_compiles_go_on(start_daemon):
    daemon = start_daemon(env={"HOME": None, "KCD_CACHE_DIR": None})
    assert_serves_from_memory_with_one_warning(daemon, "no folder")


def test_both_caches_keep_to_their_size(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--cache-size=256K", "--memory-cache-size=200K")
    for number in range(60):
        daemon.compile(kernel(number))
    wait_for(lambda: 0 < daemon.status().disk_cache.bytes <= 256 * 1024)
    assert 0 < daemon.status().memory_cache.bytes <= 200 * 1024
    assert served_from(daemon.compile(kernel(59))) == "memory"
    assert served_from(daemon.compile(kernel(0))) == "compiled"
    daemon.stop()
    assert 0 < len(daemon.module_files()) < 30


@pytest.mark.parametrize("file", ["library", "builtins"])
def test_a_patched_nvrtc_never_gets_an_old_binary(file, start_daemon, stand_in, schema):
    daemon = start_daemon(*stand_in.flags)
    old = schema.artifact(daemon.compile(kernel()))
    stand_in.upgrade(getattr(stand_in, file))
    assert daemon.exit_code() == 75
    assert "was replaced" in daemon.log

    response = start_daemon(*stand_in.flags).compile(kernel())
    assert served_from(response) == "compiled"
    assert schema.artifact(response).modules[0].key != old.modules[0].key


def test_a_new_worker_with_another_nvrtc_compiles_nothing(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--workers=1")
    stand_in.order("wait")
    call = daemon.client.submit(kernel())
    worker = stand_in.wait_for_compile(1)
    stand_in.upgrade()
    stand_in.order("crash", worker)
    assert call.exception().code().name == "UNAVAILABLE"
    assert daemon.exit_code() == 75
    assert stand_in.compiles() == [worker]


def test_nvrtc_that_is_only_touched_or_linked_is_the_same_compiler(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--workers=1", "--worker-compiles=1")
    daemon.wait_until_idle(1)
    os.link(stand_in.library, stand_in.folder / "link")
    stand_in.builtins.touch()
    assert [served_from(daemon.compile(kernel(number))) for number in (1, 2)] == ["compiled"] * 2
    assert served_from(start_daemon(*stand_in.flags).compile(kernel(2))) == "disk"
