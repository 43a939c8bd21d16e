"""Timing, checking and reporting, for all the benchmarks."""

import json
import statistics
import time

import torch
from triton.testing import do_bench


def race(contenders, rounds=6):
    """The median milliseconds of each function. A card slows down after drawing much power, so they
    take turns, and every other round is in reverse."""
    times = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in reversed(contenders) if turn % 2 else contenders:
            times[name].append(do_bench(contenders[name], warmup=10, rep=50, return_mode="median"))
    return {name: statistics.median(each) for name, each in times.items()}


def timed(function):
    """The result of one call, and its milliseconds until the GPU is done."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = function()
    torch.cuda.synchronize()
    return result, (time.perf_counter() - start) * 1e3


def require_close(name, actual, expected, tolerance):
    """Nothing is timed unless its relative error is within `tolerance`."""
    error = ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
    if not error <= tolerance:
        raise AssertionError(f"{name} is off by {error:.3g} of the reference's norm")


class Report:
    """Prints each row as it comes, and appends it to a file of JSON lines if there is one."""

    def __init__(self, path):
        self.path = path

    def add(self, name, times, work=None, unit=""):
        """`times` has the milliseconds of "kcd" and its peers. `work` is the rate at 1 ms."""

        def figure(who):
            return f"{work / times[who]:.0f}" if work else f"{times[who]:.3g}"

        peers = "".join(
            f"  {peer} {figure(peer)} ({times[peer] / times['kcd']:.2f}x)"
            for peer in times
            if peer != "kcd"
        )
        print(
            f"{name:26}{times['kcd']:8.3f} ms {figure('kcd'):>5} {unit or 'ms'}{peers}", flush=True
        )
        self._record({"name": name, "ms": times, "work": work, "unit": unit})

    def add_costs(self, name, costs, unit):
        """As `add`, for any figure of which less is better."""
        mine = costs["kcd"]
        peers = (f"  {who} {x:.1f} ({x / mine:.2f}x)" for who, x in costs.items() if who != "kcd")
        print(f"{name:26}{mine:8.1f} {unit}{''.join(peers)}", flush=True)
        self.record(name, costs, unit)

    def record(self, name, costs, unit):
        """As `add_costs`, but prints nothing."""
        self._record({"name": name, "costs": costs, "unit": unit})

    def _record(self, row):
        if self.path:
            with open(self.path, "a") as file:
                gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
                print(json.dumps(row | {"gpu": gpu}), file=file)
