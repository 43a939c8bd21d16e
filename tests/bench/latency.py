"""Time to a result from Python, beside torch.compile. Each side runs in processes of its own."""

import contextlib
import statistics
from collections import defaultdict

from tests.bench.solitary import one_at_a_time, own_caches

# The steps of latency_steps.py, which run one after another on caches that start empty, and how
# often that is done. A row's figure is its median.
WORKLOADS = {
    "latency-first": (("cold_forward", "warm_cache"), 5),
    "latency-forward": (("new_forward",), 1),
    "latency-training": (("cold_training",), 1),
    "latency-pool": (("many_kernels",), 1),
}
SIDES = ("kcd", "inductor")


def run(name, _tuned, report):
    steps, repeats = WORKLOADS[name]
    samples = defaultdict(lambda: {side: [] for side in SIDES})
    with contextlib.ExitStack() as stack:
        jobs = []
        for _ in range(repeats):
            caches = {side: stack.enter_context(own_caches()) for side in SIDES}
            jobs += [(caches[side], side, step) for step in steps for side in SIDES]
        results = one_at_a_time("tests.bench.latency_steps", jobs)
        for figures, (_, side, _) in zip(results, jobs, strict=True):
            for row, (figure, unit) in figures.items():
                samples[row, unit][side].append(figure)
    for (row, unit), sides in samples.items():
        report.add_costs(row, {side: statistics.median(x) for side, x in sides.items()}, unit)
