"""Checks and times one piece of work under kcd and under its peers, with the host's time apart."""

import statistics
import time

import torch
from torch.utils._pytree import tree_leaves

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Of a result's norm. Eager rounds each 16-bit step, and kcd.fuse does not.
TOLERANCE = 0.03
# More than any GPU's caches hold.
FLUSH_BYTES = 256 << 20
CYCLES_PER_MS = 2e6


class Side:
    """`forward` gives a tensor or several. The gradients are those of the first, for `leaves`."""

    def __init__(self, forward, leaves):
        self.forward, self.leaves, self.seed = forward, leaves, None

    def both(self):
        return torch.autograd.grad(tree_leaves(self.forward())[0], self.leaves, self.seed)

    def draw_seed(self, result):
        torch.manual_seed(1)
        self.seed = torch.randn(result.shape, device=DEVICE).to(result.dtype)

    def outcome(self):
        """The results and then the gradients. The first call compiles."""
        torch.manual_seed(2)
        results = tree_leaves(self.forward())
        if not self.leaves:
            return results
        self.draw_seed(results[0])
        gradients = torch.autograd.grad(results[0], self.leaves, self.seed)
        return [*(x.detach() for x in results), *gradients]


def error_of(actual, expected):
    """Where the reference is not finite, as a distance's gradient at 0, nothing counts."""
    error = size = 0
    for mine, theirs in zip(actual, expected, strict=True):
        counts = (theirs := theirs.float()).isfinite()
        error += (mine.float() - theirs).where(counts, 0).norm().item() ** 2
        size += theirs.where(counts, 0).norm().item() ** 2
    return (error / size) ** 0.5 if size else error


def require_right(name, actual, eager, precise):
    """It is near eager's, or about as near `precise()`, in float32, as that is. All are lists."""
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in eager], name
    if not (error := error_of(actual, eager)) <= TOLERANCE:
        reference = precise()
        if not error_of(actual, reference) <= 1.5 * error_of(eager, reference):
            raise AssertionError(f"{name} is off by {error:.3g} of eager's norm")


def _host_ms(job):
    getattr(torch, DEVICE).synchronize()
    start = time.perf_counter()
    job()
    return (time.perf_counter() - start) * 1e3


def _gpu_ms(job, host_ms, flush):
    """The GPU waits until the host has queued all the work, and starts with cold caches."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    torch.cuda._sleep(int((1.5 * host_ms + 0.3) * CYCLES_PER_MS))
    flush.zero_()
    start.record()
    job()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def race_apart(jobs, turns=5):
    """Each job's milliseconds on the device and on the host: the better median of two rounds.

    The second round is in reverse, since a card slows down after drawing much power.
    """
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=DEVICE)
    device, host = {}, {}
    for name in [*jobs, *reversed(jobs)]:
        on_host = on_device = statistics.median(_host_ms(jobs[name]) for _ in range(5))
        if DEVICE == "cuda":
            on_device = statistics.median(_gpu_ms(jobs[name], on_host, flush) for _ in range(turns))
        device[name] = min(on_device, device.get(name, on_device))
        host[name] = min(on_host, host.get(name, on_host))
    return device, host


def peak_megabytes(job):
    """Beyond what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    job()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def give_memory_back():
    """Other workloads get ready on the same card."""
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
