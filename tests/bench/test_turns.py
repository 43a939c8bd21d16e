"""Workloads are timed one at a time, and only once all are ready."""

import sys

from tests.bench.turns import run_in_turn
from tests.support.daemon import SOURCE_DIR

WORKLOAD = """
import sys, time
from tests.bench import turns
def note(word):
    with open(sys.argv[1], "a") as log:
        print(word, file=log)
turns.join(compiles_early=False)
time.sleep(float(sys.argv[2]))
note("ready")
with turns.alone():
    note("start")
    time.sleep(0.05)
    note("end")
    sys.exit(int(sys.argv[3]))
"""


def test_turns_do_not_overlap_and_a_failure_stops_no_other(tmp_path):
    log = tmp_path / "log"
    jobs = [("0", "1"), ("0.3", "0"), ("0", "0")]
    commands = [[sys.executable, "-c", WORKLOAD, log, *job] for job in jobs]
    assert not run_in_turn(commands, {"PYTHONPATH": str(SOURCE_DIR)})
    assert log.read_text().split() == ["ready"] * 3 + ["start", "end"] * 3
