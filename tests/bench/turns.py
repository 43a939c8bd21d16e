"""Lets workloads get ready side by side, each in its own process, and then be timed one at a time
with the machine otherwise idle."""

import contextlib
import fcntl
import os
import select
import socket
import subprocess
import tempfile
import time

VARIABLE = "KCD_BENCH_TURN"
PATIENCE = float(os.environ.get("KCD_BENCH_PATIENCE", 900))


def run_in_turn(commands, environment):
    """Whether all of them succeeded. One that takes PATIENCE seconds to get ready is ended."""
    with tempfile.NamedTemporaryFile() as lock:
        children = []
        for command in commands:
            ours, theirs = socket.socketpair()
            added = environment | {VARIABLE: f"{theirs.fileno()} {lock.name}"}
            with theirs:
                child = subprocess.Popen(
                    command, env=os.environ | added, pass_fds=[theirs.fileno()]
                )
            children.append((child, ours))
        deadline = time.monotonic() + PATIENCE
        for child, line in children:
            if not select.select([line], [], [], max(deadline - time.monotonic(), 0))[0]:
                print(f"{child.args[-1]}: FAILED to get ready in {PATIENCE:.0f} s", flush=True)
                child.kill()
        for _, line in children:
            with line, contextlib.suppress(OSError):
                line.sendall(b"!")
                # It closes the line when done. Its exit is slow, and disturbs nothing.
                while line.recv(1):
                    pass
        return not any([child.wait() for child, _ in children])


_line = None


def join(compiles_early):
    """`compiles_early` is for a workload that runs Inductor before its turn."""
    global _line
    descriptor, lock = os.environ.pop(VARIABLE).split(" ", 1)
    _line = socket.socket(fileno=int(descriptor))
    _line.set_inheritable(False)
    if compiles_early:
        time_candidates_under(lock)


def time_candidates_under(lock):
    """So that Inductor chooses among them as it would alone."""
    from torch._inductor.runtime.benchmarking import benchmarker

    unlocked = benchmarker.benchmark_gpu

    def locked(function, *arguments, **options):
        # The first call compiles.
        function()
        with open(lock) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return unlocked(function, *arguments, **options)

    benchmarker.benchmark_gpu = locked


@contextlib.contextmanager
def alone():
    """Once in a process, after all the slow work that is not to be timed."""
    if _line is None:
        yield
        return
    with _line:
        _line.sendall(b"?")
        _line.recv(1)
        yield
