"""Compiling before anyone asks."""

import json
import shutil

import pytest

from tests.support.daemon import kernel, source, wait_for
from tests.support.stock_client import served_from


@pytest.fixture
def requests(tmp_path):
    """A folder of 20 requests."""
    for number in range(20):
        (tmp_path / f"{number:02}.json").write_text(json.dumps(kernel(number)))
    return tmp_path


def test_files_and_folders_are_compiled_for_each_target(start_daemon, stand_in, tmp_path):
    folder = tmp_path / "my kernels"
    (folder / "inner").mkdir(parents=True)
    (folder / "inner/any.JSON").write_text(json.dumps(kernel(1, target="")), "utf-16")
    (folder / "README.md").write_text("Not a request.")
    (folder / ".#any.json").write_text("An editor's.")
    (tmp_path / "named").write_text(json.dumps(kernel(2, call={"no_cache": True})))
    daemon = start_daemon(
        *stand_in.flags,
        *("--prefetch", folder, "--prefetch", tmp_path / "named"),
        *("--target", "8.0", "--target", "sm_90"),
    )
    prefetch = daemon.wait_for_prefetch()
    assert (prefetch.total, prefetch.done, prefetch.failed) == (3, 3, 0)
    for request in (kernel(1, target="sm_80"), kernel(1), kernel(2)):
        assert served_from(daemon.compile(request)) == "memory"
    assert daemon.status().compiles == 3


def test_the_default_targets_are_the_gpus_of_the_host(start_daemon, stand_in, tmp_path):
    shutil.copy(stand_in.library, tmp_path / "libnvidia-ml.so.1")
    (tmp_path / "any.json").write_text(json.dumps(kernel(target="")))
    daemon = start_daemon(
        *stand_in.flags, "--prefetch", tmp_path, env={"LD_LIBRARY_PATH": tmp_path}
    )
    assert daemon.wait_for_prefetch().total == 1
    assert served_from(daemon.compile(kernel(target="sm_80"))) == "memory"


def test_a_bad_file_is_named_and_spoils_no_other(start_daemon, stand_in, requests):
    (requests / "05.json").write_text("{")
    (requests / "06.json").write_text(json.dumps(kernel(target="sm_1")))
    daemon = start_daemon(*stand_in.flags, "--prefetch", requests, "--prefetch", requests / "gone")
    prefetch = daemon.wait_for_prefetch()
    assert (prefetch.total, prefetch.done, prefetch.failed) == (21, 21, 3)
    for name in ("05.json", "06.json", "gone"):
        assert f"cannot prefetch {requests / name}" in daemon.log
    assert daemon.status().compiles == 18


def test_a_live_miss_waits_for_one_prefetch_at_most(start_daemon, stand_in, requests):
    stand_in.order("wait")
    daemon = start_daemon(*stand_in.flags, "--workers=1", "--prefetch", requests)
    worker = stand_in.wait_for_compile(1)
    wait_for(lambda: daemon.status().queued == 1)
    live = daemon.client.submit(kernel(100))
    wait_for(lambda: daemon.status().queued == 2)

    stand_in.order("succeed", worker)
    stand_in.wait_for_compile(2)
    stand_in.order("succeed", worker)
    assert served_from(live.result()) == "compiled"
    assert not daemon.status().prefetch.finished
    daemon.stop()
    assert "cannot prefetch" not in daemon.log


@pytest.mark.parametrize("upgraded", ["nvrtc", "kcd"])
def test_the_most_used_requests_are_rebuilt_after_an_upgrade(
    upgraded, start_daemon, stand_in, bin_dir, tmp_path
):
    daemon = start_daemon(*stand_in.flags)
    for number in (1, 1, 1, 2):
        daemon.compile(kernel(number))
    daemon.stop()
    daemon = start_daemon(*stand_in.flags)
    assert daemon.wait_for_prefetch().total == 0
    daemon.stop()

    if upgraded == "nvrtc":
        stand_in.upgrade()
        daemon = start_daemon(*stand_in.flags)
    else:
        for name in ("kcd", "kcd-worker"):
            shutil.copy(bin_dir / name, tmp_path)
        shutil.rmtree(daemon.cache_dir / "modules-v1")  # As if every template had changed.
        daemon = start_daemon(*stand_in.flags, program=tmp_path / "kcd")
    assert daemon.wait_for_prefetch().done == 1
    assert served_from(daemon.compile(kernel(1))) == "memory"
    assert served_from(daemon.compile(kernel(2))) == "compiled"


def test_remembered_source_may_be_anyones_and_so_shares_no_worker(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags)
    for number in (1, 1, 2, 2):
        daemon.compile(source(f"kernel {number}"))
    daemon.stop()
    stand_in.upgrade()
    daemon = start_daemon(*stand_in.flags, "--workers=1", "--allow-unconfined-source")
    assert daemon.wait_for_prefetch().done == 2
    daemon.compile(kernel())
    assert len(set(stand_in.compiles()[-3:])) == 3
