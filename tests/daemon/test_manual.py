"""The examples of docs/daemon.md."""

import os

from tests.client.conftest import user  # noqa: F401
from tests.client.user import finish
from tests.support import manual
from tests.support.daemon import BUILD_DIR, SOURCE_DIR, wait_for


def test_a_daemon_started_by_hand_prefetches_and_is_found(user, stand_in):  # noqa: F811
    start, ask = manual.example("daemon.md", "kcdctl status").splitlines()
    (user.folder / "examples").symlink_to(SOURCE_DIR / "examples")
    user.env.update(PATH=f"{BUILD_DIR / 'bin'}:{os.environ['PATH']}", KCD_NVRTC=stand_in.library)
    daemon = user.start("sh", "-c", f"exec {start}")
    wait_for(user.own_daemons)
    assert "prefetch" in wait_for(
        lambda: user.status()["prefetch"]["finished"] and finish(user.start("sh", "-c", ask))
    )
    status = user.status()
    assert (status["pid"], status["prefetch"]["failed"]) == (daemon.pid, 0)
    assert status["compiles"] > 0


def test_its_config_file_is_read(start_daemon, short_dir, stand_in):
    config = short_dir / "kcd.conf"
    text = manual.example("daemon.md", "workers = 16")
    config.write_text(text.replace("/etc/kcd/prefetch", str(SOURCE_DIR / "examples/swiglu.json")))
    daemon = start_daemon(*stand_in.flags, "--config", config, env={"KCD_WORKERS": None})
    assert "16 workers" in daemon.log
    assert (daemon.wait_for_prefetch().done, daemon.status().compiles) == (2, 2)
