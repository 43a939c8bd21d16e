"""Prints the figures of docs/performance.md: python -m tests.e2e.measure"""

import contextlib
import itertools
import os
import shutil
import signal
import statistics
import tempfile
import time
from pathlib import Path

from google.protobuf import json_format

from tests.support.daemon import Daemon, example, is_running, kernel, wait_for
from tests.support.stock_client import Schema, served_from


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self.schema = Schema(folder)
        self.numbers = itertools.count()

    @contextlib.contextmanager
    def daemon(self, *flags):
        daemon = Daemon(self.schema, self.folder, next(self.numbers), flags)
        try:
            while not daemon.socket.exists():
                assert daemon.process.poll() is None, daemon.log
                time.sleep(0.001)
            yield daemon
        finally:
            daemon.kill()

    def encode(self, request):
        message = json_format.ParseDict(request, self.schema.CompileKernelRequest())
        return message.SerializeToString()

    def first_result(self, expected, *flags):
        start = time.perf_counter()
        with self.daemon(*flags) as daemon:
            response = daemon.client.submit(example("swiglu.json"), wait_for_ready=True).result()
            assert served_from(response) == expected
            return time.perf_counter() - start

    def empty_cache(self):
        shutil.rmtree(self.folder / "cache", ignore_errors=True)

    def fill_cache(self, entries):
        """With empty ones, which are listed and never read."""
        for number in range(entries):
            shard = self.folder / f"cache/modules-v1/{number % 256:02x}"
            shard.mkdir(exist_ok=True)
            (shard / f"{number:062x}").touch()


def seconds(action, *args):
    start = time.perf_counter()
    action(*args)
    return time.perf_counter() - start


def show(name, samples):
    print(f"{name:52} {1e3 * statistics.median(samples):8.2f} ms  max {1e3 * max(samples):.2f}")


def starts(bench):
    for workers in (2, 16):
        cold = []
        for _ in range(7):
            bench.empty_cache()
            cold.append(bench.first_result("compiled", f"--workers={workers}"))
        show(f"start to first result, empty cache, {workers} workers", cold)
    show("start to first result, from disk", [bench.first_result("disk") for _ in range(7)])
    bench.empty_cache()


def hits(bench):
    request = bench.encode(example("swiglu.json"))
    with bench.daemon() as daemon:
        daemon.client.submit(request, wait_for_ready=True).result()
        daemon.wait_until_idle(2)
        hit = (daemon.client.call, "kcd.v1.CompileService/CompileKernel", request)
        huge = kernel(pointwise={"code": "#\n" * 30_000_000 + "out = y", "outputs": ["out"]})
        huge = bench.encode(huge)
        calls = [daemon.connect().submit(huge) for _ in range(4)]
        beside = []
        while not all(call.done() for call in calls):
            beside.append(seconds(*hit))
        show("hit beside four requests of 60 MB", beside)


def recovery(bench):
    with bench.daemon("--workers=16") as daemon:
        daemon.wait_until_serving()
        times = []
        for turn in range(1, 21):
            os.kill(daemon.wait_until_idle(16)[0], signal.SIGKILL)
            start = time.perf_counter()
            wait_for(lambda turn=turn: daemon.status().workers_lost == turn)
            pids = daemon.wait_until_idle(16)
            times.append(time.perf_counter() - start)
        show("killed worker to whole pool", times)
        daemon.process.kill()
        show(
            "killed daemon to no worker",
            [seconds(wait_for, lambda: not any(map(is_running, pids)))],
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="kcd-", dir="/tmp") as scratch:
        shared = Bench(Path(scratch))
        for part in (starts, hits, recovery):
            part(shared)
