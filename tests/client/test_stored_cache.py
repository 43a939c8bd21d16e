"""Today's daemon over the cache and the settings that an earlier version had.

Each test takes only the parts of the cache that it is about, since the daemon can make some parts
again from the others.
"""

import json
import os

import pytest

from tests.support.daemon import kernel
from tests.support.stock_client import served_from
from tests.support.stored import STORED, copy_cache


@pytest.fixture
def serve(start_daemon, short_dir, user):
    """Starts the user's daemon on those parts of the cache."""

    def start(*parts):
        copy_cache(short_dir / "cache", *parts)
        daemon = start_daemon()
        user.env["KCD_ADDRESS"] = daemon.address
        return daemon

    return start


def test_every_entry_of_a_stored_cache_is_sound_and_its_modules_are_listed(serve, user):
    serve("modules-v1")
    verified = json.loads(user.kcdctl("cache", "verify", "--json"))
    assert (verified["sound"], verified["damaged"]) == (3, 0)
    entries = json.loads(user.kcdctl("cache", "list", "--json"))["entries"]
    kernels = {entry["key"][:4]: entry["kernels"] for entry in entries}
    assert kernels["bbf3"] == kernels["6fb1"] == ["kcd_pointwise"]


def test_the_noted_and_the_imported_request_of_a_stored_cache_are_exported(serve, user):
    serve("modules-v1", "requests-v1")
    user.kcdctl("bundle", "export", "all.kcdb")
    entries = json.loads(user.kcdctl("inspect", "--json", "all.kcdb"))["entries"]
    requests = [entry["artifact"]["provenance"]["request"] for entry in entries]
    assert sorted(each["pointwise"]["code"] for each in requests) == ["out = x * 5", "out = x + 41"]


def test_the_most_used_requests_of_a_stored_cache_are_compiled_at_the_start(serve):
    daemon = serve("state-v1")
    prefetch = daemon.wait_for_prefetch()
    assert (prefetch.done, prefetch.failed, daemon.status().compiles) == (1, 0, 1)
    most_used = kernel(pointwise={"code": "out = x + 41", "outputs": ["out"]})
    assert served_from(daemon.compile(most_used)) in ("memory", "disk")


def test_the_tuning_records_of_a_stored_cache_are_listed(serve, user):
    serve("tuning-v1")
    records = map(json.loads, user.kcdctl("tune", "--list", "--json").splitlines())
    # The table that is not published is root's.
    published = [False, True] if os.getuid() == 0 else [True]
    assert [(each["configuration"], each["published"]) for each in records] == [
        ("runs_per_thread=4", each) for each in published
    ]


def test_a_stored_config_file_gives_each_of_its_settings(start_daemon):
    # The file names its request by a relative path.
    daemon = start_daemon(
        "--config", "settings-1.conf", env={"KCD_WORKERS": None}, launcher=("env", "-C", STORED)
    )
    prefetch = daemon.wait_for_prefetch()
    assert (prefetch.done, prefetch.failed) == (2, 0)
    status = daemon.status()
    assert status.disk_cache.capacity_bytes == 1536 << 20
    assert status.memory_cache.capacity_bytes == 32 << 20
    settings = {(each.name, each.value) for each in status.settings}
    assert settings >= {("workers", "1"), ("compile-timeout", "1m30s"), ("target", "sm_80")}
