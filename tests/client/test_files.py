"""Whose the files are that kcd keeps, how much room they take, and what their paths may be."""

import fcntl
import json
import os
import random
import re
import stat
import subprocess

import pytest

from tests.support.daemon import BUILD_DIR, kernel, source, wait_for, with_umask
from tests.support.stock_client import served_from
from tests.support.users import OTHER_UID, needs_root
from tests.tuning.test_service import Service, record


def open_to_others(*folders):
    paths = [path for folder in folders for path in (folder, *folder.rglob("*"))]
    return [path for path in paths if not path.is_symlink() and path.stat().st_mode & 0o077]


def test_all_that_a_daemon_makes_is_private_whatever_the_umask(start_daemon, short_dir):
    cache = short_dir / "cache"
    cache.mkdir()
    cache.chmod(0o775)
    # As an earlier version left it.
    (cache / "tuning-v1").mkdir()
    (cache / "tuning-v1").chmod(0o775)
    socket = short_dir / "a/b/kcd.sock"
    daemon = start_daemon(socket=socket, launcher=with_umask("000"))
    for request in (kernel(), kernel(target="host")):
        daemon.compile(request)
    for publish in (False, True):
        Service(daemon.client).store(record("a"), publish=publish)
    assert len(list(cache.iterdir())) == 4
    assert open_to_others(*cache.iterdir(), short_dir / "a", *short_dir.glob("kcd-*")) == []
    assert stat.S_IMODE(cache.stat().st_mode) == 0o775


def test_repros_and_logs_are_private_and_a_named_output_follows_the_umask(user):
    user.write("bad.json", source("not a kernel"))
    user.write("k.json", kernel())
    (user.folder / "private.kcd").touch(0o600)
    user.shell(
        "umask 000; kcdctl compile k.json -o open.kcd; kcdctl compile k.json -o private.kcd;"
        "kcdctl compile bad.json || kcdctl minify .local/state/kcd/repros/latest.repro -o small.cu"
    )
    kept = [user.folder / name for name in (".local", "own-cache", "small.cu", "private.kcd")]
    assert open_to_others(*kept, *user.folder.glob("kcd-*")) == []
    assert stat.S_IMODE((user.folder / "open.kcd").stat().st_mode) == 0o666


def test_a_repro_does_not_wait_for_ever_for_a_folder_that_another_has_locked(user):
    folder = user.env["KCD_REPRO_DIR"] = user.folder / "repros"
    folder.mkdir()
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "repro was written" in user.refusal("compile", user.write("k.json", source("bad")))
    finally:
        os.close(lock)


@needs_root
@pytest.mark.parametrize("pattern", ["", "modules-v1", "modules-v1/*/*"])
def test_a_cache_or_an_entry_of_another_user_is_not_used(pattern, user, start_daemon, stand_in):
    first = start_daemon(*stand_in.flags)
    first.compile(kernel())
    first.stop()
    (theirs,) = first.cache_dir.glob(pattern) if pattern else [first.cache_dir]
    os.chown(theirs, OTHER_UID, OTHER_UID)
    theirs.chmod(0o777)
    files = set(first.module_files())

    daemon = start_daemon(*stand_in.flags)
    assert served_from(daemon.compile(kernel())) == "compiled"
    if theirs.is_file():
        assert theirs.stat().st_uid == 0
        return
    doctor = user.start_kcdctl("--address", daemon.address, "doctor")
    assert re.search(f"FAIL +cache +{theirs} belongs to another user", doctor.communicate()[0])
    assert f"{theirs} belongs to another user" in daemon.log
    assert set(daemon.module_files()) == files
    prefetch = ("--address", daemon.address, "prefetch", user.write("k.json", kernel(1)))
    assert "in memory only" in user.refusal(*prefetch)


def test_the_cache_size_bounds_what_du_shows(start_daemon, stand_in):
    def used():
        shown = subprocess.run(["du", "-s", "-B1", daemon.cache_dir], capture_output=True).stdout
        return int(shown.split()[0]) - daemon.cache_dir.stat().st_blocks * 512

    daemon = start_daemon(*stand_in.flags, "--cache-size=2M")
    for call in [daemon.client.submit(source(f"kernel {number}")) for number in range(600)]:
        call.result()
    wait_for(lambda: used() <= 2 << 20)
    assert used() > 1 << 20
    daemon.client.call("kcd.v1.DaemonService/VerifyCache")
    assert daemon.status().disk_cache.bytes == used()


def test_the_most_used_requests_cannot_crowd_out_the_modules(start_daemon, stand_in):
    flags = (*stand_in.flags, "--cache-size=1M")
    daemon = start_daemon(*flags)
    for number in range(150):
        daemon.compile(source(random.Random(number).randbytes(7500).hex()))
    daemon.stop()
    daemon = start_daemon(*flags)
    daemon.compile(kernel())
    daemon.client.call("kcd.v1.DaemonService/VerifyCache")
    assert daemon.status().disk_cache.bytes <= 1 << 20
    assert served_from(start_daemon(*flags).compile(kernel())) == "disk"


@pytest.mark.parametrize(
    "name", ["a,b;c", "%41?#&=@", "[x,y]", 'it\'s "$HOME" `*`\\ ', "a\nb\t", "-:é\udcff", "link/.."]
)
def test_any_legal_path_serves_for_a_socket_a_cache_and_a_repro(name, user):
    (user.folder / "far/away").mkdir(parents=True)
    (user.folder / "link").symlink_to("far/away")
    folder = user.folder / name
    folder.mkdir(exist_ok=True)
    user.env.update(XDG_RUNTIME_DIR=folder, KCD_CACHE_DIR=folder, KCD_REPRO_DIR=folder)
    user.write("bad.json", source("not a kernel"))
    try:
        assert "compiled" in user.kcdctl("compile", user.write("k.json", kernel(target="host")))
        assert user.status()["disk_cache"]["problem"] == ""
        command = user.refusal("compile", "bad.json").partition("Run: ")[2]
        user.kcdctl("doctor")
    finally:
        user.kcdctl("stop")
    assert len(list(folder.glob("modules-v1/*/*"))) == 2
    assert len(list(folder.glob("kcd-*/*.log"))) == 1

    socket = folder / name.replace("/", "")
    with user.start(BUILD_DIR / "bin/kcd", "--listen", socket, f"--cache-dir={name}") as daemon:
        try:
            wait_for(socket.is_socket)
            user.env["KCD_ADDRESS"] = f"unix:{socket}"
            assert json.loads(user.kcdctl("compile", "--json", "k.json"))["served_from"] == "disk"
            assert "the compiler refused" in user.shell(command, status=1)
        finally:
            daemon.terminate()
