"""How the daemon's costs grow with its work. It needs no GPU: python -m tests.bench.scale"""

import contextlib
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

from tests.bench.measure import Report
from tests.bench.turns import alone
from tests.e2e.measure import Bench, seconds
from tests.support.daemon import example, kernel
from tests.support.stock_client import served_from

COMPILE = "kcd.v1.CompileService/CompileKernel"


def peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def warm_daemon(bench, workers):
    bench.empty_cache()
    with bench.daemon(f"--workers={workers}") as daemon:
        daemon.wait_until_serving()
        daemon.wait_until_idle(workers)
        yield daemon


def compile_all(daemon, requests):
    for call in [daemon.client.submit(each) for each in requests]:
        assert served_from(call.result()) == "compiled"


def workers(bench, report):
    """More workers than CPUs would show nothing."""
    for count in (n for n in (1, 2, 4, 8, 16) if n <= len(os.sched_getaffinity(0))):
        requests = [bench.encode(kernel(number)) for number in range(32 * count)]
        with warm_daemon(bench, count) as daemon:
            each = seconds(compile_all, daemon, requests) / len(requests)
        report.add(f"workers {count}", {"kcd": each * 1e3}, 1e3, "kernels/s")


def expressions(bench, report):
    for operations in (30, 300, 3000):
        times = []
        with warm_daemon(bench, 1) as daemon:
            for turn in range(3):
                steps = (f"t = maximum(t * {turn}.{i + 1} + x, x)" for i in range(operations // 3))
                code = "\n".join(["t = x", *steps, "out = t"])
                request = kernel(pointwise={"code": code, "outputs": ["out"]})
                times.append(seconds(compile_all, daemon, [request]))
            memory = peak_megabytes(daemon.status().workers[0].pid)
        name = f"{operations} operations"
        report.add_costs(f"{name}: compile", {"kcd": statistics.median(times) * 1e3}, "ms")
        report.add_costs(f"{name}: worker", {"kcd": memory}, "MB")


def clients(bench, report):
    """Each has a connection, and one call under way. The time is the daemon's, not Python's."""
    request, hits = bench.encode(example("swiglu.json")), 16_000
    for count in (16, 160):
        with warm_daemon(bench, 1) as daemon:
            compile_all(daemon, [request])
            connections = [daemon.connect() for _ in range(count)]
            before = cpu_seconds(daemon.process.pid)
            for _ in range(hits // count):
                for call in [each.submit(request) for each in connections]:
                    assert served_from(call.result()) == "memory"
            spent = cpu_seconds(daemon.process.pid) - before
            memory = peak_megabytes(daemon.process.pid)
        report.add_costs(f"{count} clients: CPU a hit", {"kcd": spent / hits * 1e6}, "us")
        report.add_costs(f"{count} clients: daemon", {"kcd": memory}, "MB")


def entries(bench, report):
    bench.empty_cache()
    bench.first_result("compiled")
    for count in (10_000, 100_000):
        bench.fill_cache(count)
        start = statistics.median(bench.first_result("disk") for _ in range(7))
        with bench.daemon() as daemon:
            daemon.wait_until_serving()
            while daemon.status().disk_cache.entries <= count:
                time.sleep(0.01)
            memory = peak_megabytes(daemon.process.pid)
        report.add_costs(f"{count} entries: start", {"kcd": start * 1e3}, "ms")
        report.add_costs(f"{count} entries: daemon", {"kcd": memory}, "MB")


def memory_hit(bench, report):
    request = bench.encode(example("swiglu.json"))
    with warm_daemon(bench, 1) as daemon:
        compile_all(daemon, [request])
        client = daemon.client
        turns = [
            (seconds(client.call, COMPILE, request), seconds(client.is_healthy))
            for _ in range(5000)
        ]
    hit, health = (statistics.median(each) * 1e6 for each in zip(*turns, strict=True))
    report.add_costs("memory-hit", {"kcd": hit, "health": health}, "us")


WORKLOADS = {
    "scale-workers": workers,
    "scale-expressions": expressions,
    "scale-clients": clients,
    "scale-entries": entries,
    "memory-hit": memory_hit,
}


def run(name, _tuned, report):
    with alone(), tempfile.TemporaryDirectory(prefix="kcd-bench-", dir="/tmp") as folder:
        WORKLOADS[name](Bench(Path(folder)), report)


if __name__ == "__main__":
    for workload in WORKLOADS:
        run(workload, False, Report(None))
