"""Times kcd beside its peers, in one run on one GPU. scripts/gpu sets this up."""

import argparse
import fnmatch
import logging
import os
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from tests.bench import (
    attention,
    calls,
    decode,
    fused,
    latency,
    layers,
    masks,
    models,
    products,
    scale,
    sequences,
    targets,
    tuning,
    turns,
)
from tests.bench.measure import Report

# These time compiles, so they compile nothing before their turn.
SOLITARY = (tuning, latency, masks, scale)
SUITES = {
    name: suite
    for suite in (attention, decode, sequences, fused, calls, layers, products, models, *SOLITARY)
    for name in suite.WORKLOADS
}
# Or else max-autotune's tables would bury the figures.
QUIET = {
    "TORCHINDUCTOR_AUTOTUNE_NUM_CHOICES_DISPLAYED": "0",
    "TORCHINDUCTOR_MAX_AUTOTUNE_REPORT_CHOICES_STATS": "0",
}


def run_one(name, arguments):
    # It prints a traceback for each of max-autotune's tiles that does not fit.
    logging.getLogger("torch._inductor.select_algorithm").disabled = True
    torch.manual_seed(0)
    try:
        SUITES[name].run(name, arguments.tuned, Report(arguments.json))
    except Exception:
        print(f"{name}: FAILED\n{traceback.format_exc(limit=-3)[-1500:]}", flush=True)
        return 1
    return 0


def batches(names, width):
    return [names[first : first + width] for first in range(0, len(names), width)]


def run_all(names, arguments):
    command = [sys.executable, "-W", "ignore", "-m", "tests.bench", "--child"]
    command += ["--tuned"] * arguments.tuned + ["--json", arguments.json]
    together = [name for name in names if SUITES[name] not in SOLITARY]
    cpus = len(os.sched_getaffinity(0))
    width = max(min(cpus, torch.cuda.mem_get_info()[0] // (5 << 30)), 1)
    passed = []
    # A model takes the memory of several other workloads.
    large = [name for name in together if SUITES[name] is models]
    small = [name for name in together if name not in large]
    for group in batches(small, width) + batches(large, max(width // 2, 1)):
        # A full pool of Inductor's in each would only crowd the others.
        settings = QUIET | {"TORCHINDUCTOR_COMPILE_THREADS": str(max(cpus // len(group), 1))}
        passed.append(turns.run_in_turn([[*command, name] for name in group], settings))
    for group in batches([name for name in names if name not in together], width):
        passed.append(turns.run_in_turn([[*command, name] for name in group], {}))
    return 0 if all(passed) else 1


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu bench", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"of: {', '.join(SUITES)}")
    parser.add_argument("--tuned", action="store_true", help="also FlexAttention's max-autotune")
    parser.add_argument("--seed", help="for the rows named drawn-*, which by default have seed 0")
    parser.add_argument("--json", metavar="FILE", help="append the figures to this file")
    parser.add_argument("--charts", metavar="DIR", help="draw that file's figures, or this run's")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names = [n for n in SUITES if any(fnmatch.fnmatch(n, each) for each in arguments.patterns)]
    if not names:
        parser.error("no workload has such a name")
    if arguments.child:
        turns.join(compiles_early=SUITES[names[0]] not in SOLITARY)
        return run_one(names[0], arguments)
    if arguments.seed:
        os.environ[layers.SEED] = arguments.seed
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    if any(SUITES[name] is layers for name in names):
        print(
            "A layer's ratios are to the best peer: the backend's, and then kcd.fuse's", flush=True
        )
    with tempfile.NamedTemporaryFile() as scratch:
        arguments.json = arguments.json or scratch.name
        Path(arguments.json).touch()
        status = run_all(names, arguments)
        costs = targets.read_costs([arguments.json])
    print(*targets.verdict(costs), sep="\n")
    if arguments.charts:
        # It alone needs matplotlib.
        from tests.bench import charts

        charts.draw(costs, arguments.charts)
    return status


if __name__ == "__main__":
    sys.exit(main())
