"""Seeing inside the daemon: top, trace, cache, doctor and the metrics."""

import http.client
import itertools
import json
import os
import pty
import re
import time

import pytest

from tests.client.user import finish
from tests.support.daemon import kernel, wait_for
from tests.support.stock_client import refusal, served_from


@pytest.fixture
def watched(user, start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--workers=1", "--metrics=127.0.0.1:0")
    user.env["KCD_ADDRESS"] = daemon.address
    return daemon


def metrics_port(daemon):
    return int(re.search(r"metrics are on port (\d+)", daemon.log)[1])


def scrape(daemon):
    connection = http.client.HTTPConnection("127.0.0.1", metrics_port(daemon))
    connection.request("GET", "/metrics")
    lines = connection.getresponse().read().decode().splitlines()
    connection.close()
    return {line.rsplit(" ", 1)[0]: float(line.split()[-1]) for line in lines if line[0] != "#"}


def hold_three_jobs(daemon, stand_in):
    """One compiles for two callers. A background job waits, and before it a live one."""
    stand_in.order("wait")
    calls = [daemon.client.submit(kernel(1)) for _ in range(2)]
    stand_in.wait_for_compile(1)
    calls.append(daemon.client.submit(kernel(2, call={"background": True})))
    calls.append(daemon.client.submit(kernel(3, target="sm_80")))
    wait_for(lambda: sum(job.callers for job in daemon.status().jobs) == 4)
    return calls


def test_top_shows_each_job_in_its_phase_and_in_the_order_of_the_queue(user, watched, stand_in):
    calls = hold_three_jobs(watched, stand_in)
    picture = user.kcdctl("top")
    assert "1 of 1 workers busy" in picture
    rows = [line.split() for line in picture.partition("MODULE\n")[2].splitlines()]
    assert [[row[0], *row[3:7]] for row in rows] == [
        ["compiling", str(stand_in.compiles()[0]), "2", "live", "sm_90a"],
        ["queued", "-", "1", "live", "sm_80"],
        ["queued", "-", "1", "background", "sm_90a"],
    ]

    screen, terminal = pty.openpty()
    user.start_kcdctl("top", stdout=terminal)
    shown = bytearray()
    wait_for(lambda: shown.extend(os.read(screen, 4096)) or b"compiling" in shown)
    stand_in.order("succeed")
    assert [served_from(call.result()) for call in calls].count("joined") == 1
    wait_for(lambda: shown.extend(os.read(screen, 4096)) or b"0 of 1 workers busy" in shown)
    assert list(watched.status().jobs) == []
    os.close(screen)
    os.close(terminal)


def test_a_trace_has_every_phase_in_order_and_no_overlap_on_a_thread(user, watched, stand_in):
    calls = hold_three_jobs(watched, stand_in)
    time.sleep(0.05)
    stand_in.order("succeed")
    artifacts = [watched.schema.artifact(call.result()) for call in calls]
    key = artifacts[0].modules[0].key[:12]
    user.kcdctl("trace", "-o", "trace.json")
    events = json.loads((user.folder / "trace.json").read_text())["traceEvents"]
    tracks = {e["pid"]: e["args"]["name"].split()[0] for e in events if e["ph"] == "M"}
    spans = sorted((e for e in events if e["ph"] == "X"), key=lambda e: e["ts"])

    first_job = [span for span in spans if key in span["args"]["detail"]]
    assert [tracks[span["pid"]] for span in first_job] == ["queue", "worker", "storing"]
    assert first_job[1]["dur"] >= 50_000
    results = [span["args"]["detail"] for span in spans if tracks[span["pid"]] == "calls"]
    assert sorted(results) == ["compiled"] * 3 + ["joined"]
    for a, b in itertools.combinations(spans, 2):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"]


def test_metrics_count_what_happened(watched, stand_in, start_daemon):
    for number in (1, 1, 1, 2):
        watched.compile(kernel(number))
    refusal("INVALID_ARGUMENT", watched.compile, kernel(target="sm_1"))
    stand_in.order("crash")
    watched.compile(kernel(3))
    watched.wait_until_idle(1)
    expected = {
        'kcd_calls_total{result="compiled"}': 2,
        'kcd_calls_total{result="memory"}': 2,
        'kcd_calls_total{result="refused"}': 1,
        'kcd_calls_total{result="failed"}': 1,
        'kcd_calls_total{result="disk"}': 0,
        'kcd_compiles_total{result="crashed"}': 2,
        "kcd_compile_seconds_count": 4,
        "kcd_workers_lost_total": 2,
        'kcd_workers{state="idle"}': 1,
        'kcd_cache_entries{tier="disk"}': 2,
        'kcd_cache_failing{tier="disk"}': 0,
    }
    found = scrape(watched)
    assert {name: found[name] for name in expected} == expected

    second = start_daemon(f"--metrics=127.0.0.1:{metrics_port(watched)}", wait=False)
    assert second.exit_code() == 1
    assert "not in use" in second.log
    watched.stop()


def test_the_cache_is_listed_verified_and_pruned(user, watched, stand_in):
    def cache(*arguments):
        return json.loads(user.kcdctl("cache", *arguments, "--json"))

    stand_in.order("spill")
    keys = [watched.schema.artifact(watched.compile(kernel(n))).modules[0].key for n in range(5)]
    files = [watched.cache_dir / "modules-v1" / key[:2] / key[2:] for key in keys]
    os.utime(files[0], (0, time.time() - 7200))
    listed = cache("list", "--limit=4")
    assert [entry["key"] for entry in listed["entries"]] == keys[:0:-1]
    assert listed["entries"][0]["kernels"] == ["k"]
    assert listed["total_bytes"] == 512 * sum(file.stat().st_blocks for file in files)
    assert "5 entries" in user.kcdctl("cache", "list")

    files[2].write_bytes(files[2].read_bytes()[:-1])
    verify = user.start_kcdctl("cache", "verify")
    assert (verify.communicate()[0], verify.returncode) == ("4 sound, 1 damaged, 1 removed\n", 1)
    assert cache("verify") == {"sound": 4, "damaged": 0, "removed": 0}

    # Neither listing nor verifying has counted as a use.
    assert cache("prune", "--unused-for=1h")["removed_entries"] == 1
    cache("prune", f"--max-size={512 * (files[3].stat().st_blocks + files[4].stat().st_blocks)}")
    assert watched.module_files() == sorted(files[3:])
    assert watched.status().disk_cache.entries == 2
    assert "is not a size" in user.refusal("cache", "prune", "--max-size=lots")
    user.refusal("cache", "prune", status=2)
    cache("prune", "--max-size=0")
    assert served_from(watched.compile(kernel(4))) == "compiled"


def verdicts(user, status):
    doctor = user.start_kcdctl("doctor")
    printed = doctor.communicate()[0]
    assert doctor.returncode == status, printed
    return {line[6:14].strip(): line[:4].strip() + line[14:] for line in printed.splitlines()}


def test_the_doctor_passes_a_sound_machine_with_or_without_a_gpu(user):
    found = verdicts(user, 0)
    assert [found[part][:2] for part in ("socket", "daemon", "nvrtc", "cache")] == ["ok"] * 4
    assert found["driver"].startswith("note")
    user.plug_in_gpus()
    assert verdicts(user, 0)["driver"].startswith("ok")


def test_the_doctor_names_what_is_broken_and_its_cure(user, stand_in):
    user.env["KCD_NVRTC"] = user.folder / "nowhere"
    assert re.match("FAIL there is no NVRTC.*KCD_NVRTC", verdicts(user, 1)["nvrtc"])

    user.env["KCD_NVRTC"] = stand_in.library
    user.env["KCD_CACHE_DIR"] = stand_in.library / "cache"
    user.env["KCD_SYSTEM_SOCKET"].touch()
    found = verdicts(user, 1)
    assert re.match("FAIL .*Not a directory.*KCD_CACHE_DIR", found["cache"])
    assert "systemctl status kcd" in found["socket"]
    stand_in.order("reject")
    assert re.match("FAIL .*install it again", verdicts(user, 1)["nvrtc"])

    user.env["KCD_ADDRESS"] = f"unix:{user.folder}/none.sock"
    assert re.match("FAIL no daemon answers.*start kcd there", verdicts(user, 1)["daemon"])
    finish(user.start_kcdctl("top"), 3)
