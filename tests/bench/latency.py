"""Time to a result from Python, beside torch.compile. Each side runs in processes of its own."""

from tests.bench.solitary import one_at_a_time, own_caches

# The steps of latency_steps.py. They run one after another, on caches that start empty.
WORKLOADS = {
    "latency-forward": ("cold_forward", "warm_cache"),
    "latency-training": ("cold_training",),
    "latency-pool": ("many_kernels",),
}


def run(name, _tuned, report):
    steps = WORKLOADS[name]
    with own_caches() as ours, own_caches() as theirs:
        sides = {"kcd": ours, "inductor": theirs}
        jobs = [(sides[side], side, step) for step in steps for side in sides]
        results = one_at_a_time("tests.bench.latency_steps", jobs)
        for mine, peer in zip(results, results, strict=True):
            for row, (figure, unit) in mine.items():
                report.add_costs(row, {"kcd": figure, "inductor": peer[row][0]}, unit)
