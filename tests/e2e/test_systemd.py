"""The daemon's side of systemd's protocols, and the unit files."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import BUILD_DIR, PATIENCE, SOURCE_DIR, kernel, wait_for
from tests.support.stock_client import served_from


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def test_it_reports_readiness_before_prefetch_ends_then_life_then_its_stop(
    start_daemon, stand_in, short_dir
):
    stand_in.order("wait")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(short_dir / "notify"))
        manager.settimeout(PATIENCE)
        daemon = start_daemon(
            *stand_in.flags,
            *("--prefetch", SOURCE_DIR / "examples/swiglu.json", "--target=sm_90a"),
            env={"NOTIFY_SOCKET": short_dir / "notify", "WATCHDOG_USEC": 300_000},
        )
        assert manager.recv(4096).startswith(b"READY=1\nSTATUS=kcd ")
        assert [manager.recv(4096) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        environment = Path(f"/proc/{stand_in.wait_for_compile(1)}/environ").read_bytes()
        assert b"NOTIFY_SOCKET" not in environment
        assert b"WATCHDOG" not in environment

        daemon.process.terminate()
        wait_for(lambda: manager.recv(4096) == b"STOPPING=1")
        assert daemon.exit_code() == 0


@needs("systemd-socket-activate")
def test_a_first_connection_starts_it_and_the_socket_outlives_it(start_daemon, stand_in, short_dir):
    path = short_dir / "activated.sock"
    daemon = start_daemon(
        *(*stand_in.flags, "--cache-dir", short_dir / "cache"),
        launcher=["systemd-socket-activate", "--listen", path],
        socket=path,
        env={"KCD_LISTEN": None},
        wait=False,
    )
    wait_for(path.is_socket)
    assert served_from(daemon.client.submit(kernel(), wait_for_ready=True).result()) == "compiled"
    assert f"listens on unix:{path}\n" in daemon.log
    daemon.stop()
    assert path.is_socket()


def test_lines_for_the_journal_carry_a_priority_and_no_time(start_daemon, short_dir):
    # The daemon's stderr stands for the journal.
    script = 'export JOURNAL_STREAM=$(stat -L -c %d:%i /proc/$$/fd/2); exec "$@"'
    daemon = start_daemon("--prefetch", short_dir / "a\nb", launcher=["sh", "-c", script, "sh"])
    daemon.wait_for_prefetch()
    assert sorted(line[:3] for line in daemon.log.splitlines()) == ["<4>", "<6>", "<6>"]


def test_the_packaged_config_file_shows_only_settings_that_work(start_daemon, short_dir):
    text = (SOURCE_DIR / "daemon/packaging/kcd.conf").read_text()
    lines = [line[1:] for line in text.splitlines() if line[:1] == "#" and line[1:2].isalpha()]
    assert len(lines) > 5
    (short_dir / "kcd.conf").write_text("\n".join(lines))
    # Flags take the place of the paths.
    flags = ["--prefetch", short_dir / "none", "--nvrtc", short_dir / "none"]
    (short_dir / "key").write_text("k" * 32)
    flags += ["--remote-signing-key-file", short_dir / "key"]
    daemon = start_daemon("--config", short_dir / "kcd.conf", *flags, wait=False)
    assert daemon.exit_code() == 1
    assert "there is no NVRTC at" in daemon.log


@needs("systemd-analyze")
def test_systemd_accepts_the_units_and_finds_the_service_hardened(tmp_path, bin_dir):
    for name in ("kcd.service", "kcd.socket"):
        text = (SOURCE_DIR / "daemon/packaging" / name).read_text()
        (tmp_path / name).write_text(text.replace("/usr/bin/kcd", f'"{bin_dir}/kcd"'))

    def analyze(*words):
        done = subprocess.run(["systemd-analyze", *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stderr

    assert "kcd." not in analyze("verify", "--man=no", *tmp_path.iterdir())
    analyze("security", "--offline=yes", "--threshold=20", tmp_path / "kcd.service")


@needs("dpkg-shlibdeps")
def test_the_package_holds_the_units_and_programs_that_run(tmp_path):
    def output(*command, **options):
        return subprocess.check_output(command, text=True, **options).strip()

    package = output(SOURCE_DIR / "scripts/package", env=os.environ | {"KCD_BUILD_DIR": BUILD_DIR})
    assert "libgrpc" in output("dpkg-deb", "--field", package, "Depends")
    output("dpkg-deb", "--extract", package, tmp_path)
    for name in (
        "lib/systemd/system/kcd.service",
        "lib/systemd/system/kcd.socket",
        "etc/kcd/kcd.conf",
    ):
        original = SOURCE_DIR / "daemon/packaging" / Path(name).name
        assert (tmp_path / name).read_text() == original.read_text()
    assert os.access(tmp_path / "usr/bin/kcd-worker", os.X_OK)
    for program in ("kcd", "kcdctl"):
        packaged = output(tmp_path / "usr/bin" / program, "--version")
        assert packaged == output(BUILD_DIR / "bin" / program, "--version")
