"""The examples of docs/daemon.md."""

import os
import re

from tests.client.conftest import user  # noqa: F401
from tests.client.user import finish
from tests.support import manual
from tests.support.daemon import BUILD_DIR, SOURCE_DIR, example, kernel, wait_for
from tests.support.stock_client import served_from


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
    assert daemon.wait_for_prefetch().done == 2
    for target in ("sm_90a", "sm_80"):
        assert served_from(daemon.compile(example("swiglu.json", target=target))) == "memory"


def test_top_shows_its_jobs_as_the_manual_does(user, start_daemon, stand_in):  # noqa: F811
    def steady(picture):
        """Without the times, pids and keys, or the padding that follows their widths."""
        return re.sub(r"[\d.]+ m?s +(\d+|-)|\b[0-9a-f]{8}\b", "", picture).split()

    daemon = start_daemon(*stand_in.flags, "--workers=1")
    user.env["KCD_ADDRESS"] = daemon.address
    stand_in.order("wait")
    calls = [daemon.client.submit(example("causal.json", attention={})) for _ in range(8)]
    stand_in.wait_for_compile(1)
    calls.append(daemon.client.submit(kernel(target="sm_80", call={"background": True})))
    wait_for(lambda: sum(job.callers for job in daemon.status().jobs) >= len(calls))
    jobs = user.kcdctl("top").partition("\n\n")[2]
    assert steady(jobs) == steady(manual.output("daemon.md", "PHASE"))
