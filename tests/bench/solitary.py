"""Processes that time compiles. They import side by side, and then work one at a time."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.bench.turns import alone
from tests.support.daemon import BUILD_DIR

READY = "ready\n"


def environment_in(folder):
    inherited = {name: value for name, value in os.environ.items() if name != "KCD_ADDRESS"}
    workers = str(min(16, len(os.sched_getaffinity(0))))
    return inherited | {
        "XDG_RUNTIME_DIR": folder,
        "KCD_SYSTEM_SOCKET": "",
        "KCD_CACHE_DIR": f"{folder}/kcd",
        "KCD_WORKERS": workers,
        "CUDA_CACHE_PATH": f"{folder}/cuda",
        "TRITON_CACHE_DIR": f"{folder}/triton",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        "TORCHINDUCTOR_COMPILE_THREADS": workers,
        # Or else its pool would go to sleep while it waits for its turn.
        "TORCHINDUCTOR_QUIESCE_ASYNC_COMPILE_POOL": "0",
    }


@contextlib.contextmanager
def own_caches():
    """An environment whose caches are all empty, and in which no daemon runs yet."""
    with tempfile.TemporaryDirectory(prefix="kcd-bench-", dir="/tmp") as folder:
        try:
            yield environment_in(folder)
        finally:
            for socket in Path(folder).glob("kcd-*/*.sock"):
                stop = [BUILD_DIR / "bin/kcdctl", "--address", f"unix:{socket}", "stop"]
                subprocess.run(stop, capture_output=True, check=False)


def one_at_a_time(module, jobs):
    """Yields what each process prints last, as JSON. A job is its environment and arguments."""
    with contextlib.ExitStack() as stack:
        children = []
        for environment, *arguments in jobs:
            errors = stack.enter_context(tempfile.TemporaryFile("w+"))
            child = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
            stack.enter_context(child)
            stack.callback(child.kill)
            children.append((child, errors))
        for child, _ in children:
            while child.stdout.readline() not in (READY, ""):
                pass
        stack.enter_context(alone())
        for child, errors in children:
            printed = child.communicate("\n")[0]
            if child.returncode:
                errors.seek(0)
                raise RuntimeError(f"{' '.join(child.args[3:])}: {errors.read()[-1200:]}")
            yield json.loads(printed.splitlines()[-1])


def wait_for_turn():
    print(READY, end="", flush=True)
    sys.stdin.readline()
