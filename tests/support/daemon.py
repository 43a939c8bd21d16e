"""A kcd process under a test's control, and requests to send it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

SOURCE_DIR = Path(__file__).resolve().parents[2]
BUILD_DIR = Path(os.environ.get("KCD_BUILD_DIR", SOURCE_DIR / "build")).resolve()

# Only a broken daemon makes a test wait this long.
PATIENCE = 60

# 10 gives the fault suite its full counts.
FAULT_SCALE = int(os.environ.get("KCD_TEST_FAULT_SCALE", "1"))

# Runs a command as on a kernel that has no Landlock.
WITHOUT_LANDLOCK = [
    sys.executable,
    "-c",
    """
import ctypes, errno, os, sys
seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(seccomp.seccomp_init(0x7FFF0000))
call = seccomp.seccomp_syscall_resolve_name(b"landlock_create_ruleset")
assert seccomp.seccomp_rule_add(rules, 0x50000 | errno.ENOSYS, call, 0) == 0
assert seccomp.seccomp_load(rules) == 0
os.execv(sys.argv[1], sys.argv[1:])
""",
]


def with_umask(mask):
    """Goes before a command."""
    return ["sh", "-c", f'umask {mask}; exec "$@"', "sh"]


def wait_for(condition):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def kernel(number=0, **fields):
    """A request that is quick to compile. Each number gives another module."""
    return {
        "target": "sm_90a",
        "tensors": [{"name": "x", "dtype": "float32", "shape": [1024]}],
        "pointwise": {"code": f"out = x * {number + 2}.5", "outputs": ["out"]},
        **fields,
    }


def source(code, **fields):
    return {"target": "sm_90a", "source": {"code": code, **fields}}


def example(name, **fields):
    return {
        "target": "sm_90a",
        **json.loads((SOURCE_DIR / "examples" / name).read_text()),
        **fields,
    }


class Daemon:
    """Its socket, cache and two workers are set by variables, which `flags` override.

    A variable that is None in `env` is unset. `launcher` goes before the command.
    """

    def __init__(
        self, schema, folder, number, flags, *, env=None, socket=None, launcher=(), program=None
    ):
        self.schema = schema
        self.socket = socket or folder / f"{number}.sock"
        self.address = f"unix:{self.socket}"
        self.cache_dir = folder / "cache"
        self._log = folder / f"{number}.log"
        self._clients = []

        variables = {
            **{k: v for k, v in os.environ.items() if k == "KCD_NVRTC" or k[:4] != "KCD_"},
            "KCD_LISTEN": self.address,
            "KCD_CACHE_DIR": self.cache_dir,
            "KCD_READY_DIR": folder / "ready",
            "KCD_WORKERS": 2,
            "NOTIFY_SOCKET": None,
            "CACHE_DIRECTORY": None,
            "XDG_CACHE_HOME": None,
            "XDG_RUNTIME_DIR": folder,
            "HOME": folder,
            **(env or {}),
        }
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in (*launcher, program or BUILD_DIR / "bin/kcd", *flags)],
                env={k: str(v) for k, v in variables.items() if v is not None},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.client = self.connect()

    @property
    def log(self):
        return self._log.read_text()

    def connect(self, address=None):
        """A client with a connection of its own."""
        self._clients.append(self.schema.connect(address or self.address))
        return self._clients[-1]

    def wait_until_serving(self):
        wait_for(lambda: " listens on " in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    def wait_until_idle(self, workers):
        """Returns the pids of that many warm workers."""

        def pids():
            pool = self.status().workers
            return [w.state for w in pool] == ["idle"] * workers and [w.pid for w in pool]

        return wait_for(pids)

    def wait_for_prefetch(self):
        wait_for(lambda: self.status().prefetch.finished)
        return self.status().prefetch

    def compile(self, request):
        return self.client.compile(request)

    def status(self):
        return self.client.status()

    def compiled_kernels(self):
        """The count of compiles, without those of routines."""
        trace = self.client.call("kcd.v1.DaemonService/GetTrace")
        spans = self.schema.GetTraceResponse.FromString(trace).spans
        return sum(x.detail.endswith(" compiled") and "kcd_routine_" not in x.name for x in spans)

    def module_files(self):
        return sorted(self.cache_dir.glob("modules-v1/*/*"))

    def exit_code(self):
        return self.process.wait(PATIENCE)

    def stop(self):
        self.process.terminate()
        assert self.exit_code() == 0

    def kill(self):
        self.process.kill()
        self.process.wait()
        for client in self._clients:
            client.channel.close()
