"""Real file systems that fill up, turn read-only, hang and fail, each in a mount namespace."""

import errno
import fcntl
import itertools
import os
import struct
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import kernel, wait_for
from tests.support.stock_client import served_from

EXT4_IOC_SHUTDOWN = 0x8004587D
WITHOUT_FLUSHING = 2
FIFREEZE, FITHAW = 0xC0045877, 0xC0045878


class Disk:
    """Mounted on `folder` for whatever is started with `launcher`, and seen here as `view`."""

    def __init__(self, folder, holder):
        self.folder = folder
        self.launcher = ["nsenter", f"--mount=/proc/{holder}/ns/mnt"]
        self.view = Path(f"/proc/{holder}/root{folder}")

    def mount(self, *arguments):
        done = subprocess.run([*self.launcher, "mount", *arguments, self.folder], text=True)
        if done.returncode != 0:
            pytest.skip(f"mount {arguments} is refused here")


@pytest.fixture
def disk(short_dir):
    (short_dir / "cache").mkdir()
    command = ["unshare", "--mount", "sh", "-c", "echo ready; read forever"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("a mount namespace needs root")
        yield Disk(short_dir / "cache", holder.pid)


def assert_answers_all(daemon, cause):
    for number in range(1, 21):
        sources = [served_from(daemon.compile(kernel(number))) for _ in range(2)]
        assert sources == ["compiled", "memory"]
    assert cause in daemon.status().disk_cache.problem
    assert daemon.log.count("warning") == 1


def assert_stores_again(daemon, start_another):
    daemon.compile(kernel(100))
    assert daemon.status().disk_cache.problem == ""
    assert served_from(start_another().compile(kernel(100))) == "disk"


@pytest.fixture
def start(start_daemon, stand_in, disk):
    return lambda: start_daemon(*stand_in.flags, launcher=disk.launcher)


def test_on_a_full_disk_every_request_is_answered_and_storing_resumes(disk, start):
    disk.mount("-t", "tmpfs", "-o", "size=1m", "tmpfs")
    with pytest.raises(OSError, match="No space"):
        (disk.view / "filler").write_bytes(bytes(2 << 20))
    daemon = start()
    assert_answers_all(daemon, "No space left on device")
    assert list(disk.view.glob("modules-v1/*/*")) == []
    (disk.view / "filler").unlink()
    assert_stores_again(daemon, start)


def test_a_read_only_disk_still_serves_what_it_holds_and_storing_resumes(disk, start):
    disk.mount("-t", "tmpfs", "tmpfs")
    first = start()
    first.compile(kernel(0))
    first.stop()
    disk.mount("-o", "remount,ro")
    daemon = start()
    assert served_from(daemon.compile(kernel(0))) == "disk"
    assert_answers_all(daemon, "Read-only file system")
    disk.mount("-o", "remount,rw")
    assert_stores_again(daemon, start)


@pytest.fixture
def ext4(disk, short_dir):
    """Mounts a small ext4 on the disk, and gives what sends it an ioctl."""
    image = short_dir / "image"
    image.write_bytes(bytes(8 << 20))
    subprocess.run(["mkfs.ext4", "-q", image], check=True)
    disk.mount("-o", "loop", image)
    folder = os.open(disk.view, os.O_RDONLY)
    # Which leaves no doubt about whose file system is stopped.
    assert os.fstat(folder).st_dev != short_dir.stat().st_dev
    yield lambda request, argument=0: fcntl.ioctl(folder, request, struct.pack("I", argument))
    os.close(folder)


def test_on_a_disk_that_hangs_every_request_is_answered_and_storing_resumes(ext4, start):
    daemon = start()
    daemon.compile(kernel(0))
    ext4(FIFREEZE)
    try:
        assert_answers_all(daemon, "a disk that does not answer")
    finally:
        ext4(FITHAW)
    numbers = itertools.count(200)
    wait_for(
        lambda: daemon.compile(kernel(next(numbers))) and not daemon.status().disk_cache.problem
    )
    assert_stores_again(daemon, start)


def test_on_a_disk_that_fails_every_request_is_answered(ext4, start):
    first = start()
    first.compile(kernel(1))
    first.stop()
    daemon = start()
    ext4(EXT4_IOC_SHUTDOWN, WITHOUT_FLUSHING)
    assert_answers_all(daemon, os.strerror(errno.EIO))
    daemon.stop()
