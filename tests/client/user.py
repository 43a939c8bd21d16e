"""Someone who runs kcd's clients, with sockets, a cache and a home in a scratch folder."""

import contextlib
import hashlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

from google.protobuf import text_format

from tests.support.daemon import BUILD_DIR, PATIENCE, SOURCE_DIR, is_running, wait_for


class User:
    def __init__(self, folder):
        self.folder = folder
        self._processes = []
        self.env = {
            **{k: v for k, v in os.environ.items() if k == "KCD_NVRTC" or k[:4] != "KCD_"},
            "HOME": folder,
            "XDG_RUNTIME_DIR": folder,
            "KCD_SYSTEM_SOCKET": folder / "system.sock",
            "KCD_CACHE_DIR": folder / "own-cache",
            "KCD_WORKERS": 2,
            "KCD_LIBRARY": BUILD_DIR / "lib/libkcd.so",
            "PYTHONPATH": f"{SOURCE_DIR / 'client/python'}:{SOURCE_DIR}",
            "CUDA_VISIBLE_DEVICES": "",
        }

    def plug_in_gpus(self):
        """Those that stand_in_cuda.h describes."""
        folders = [BUILD_DIR / "tests/stand_in_cuda", os.environ.get("LD_LIBRARY_PATH")]
        self.env["LD_LIBRARY_PATH"] = ":".join(str(folder) for folder in folders if folder)

    def start(self, *command, **options):
        process = subprocess.Popen(
            [str(word) for word in command],
            env={name: str(value) for name, value in self.env.items()},
            cwd=self.folder,
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        )
        self._processes.append(process)
        return process

    def shell(self, script, status=0):
        """As `finish`, with the build's programs and this Python on the path."""
        self.env["PATH"] = f"{BUILD_DIR / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"
        return finish(self.start("bash", "-e", "-c", script), status)

    def start_kcdctl(self, *arguments, **options):
        return self.start(BUILD_DIR / "bin/kcdctl", *arguments, **options)

    def start_python(self, function, *arguments):
        """Calls a test module's function in a new interpreter, where warnings are errors."""
        module = ".".join(Path(function.__code__.co_filename).with_suffix("").parts[-3:])
        name = function.__name__
        code = f"from {module} import {name}; {name}(*{arguments!r})"
        return self.start(sys.executable, "-W", "error", "-c", code)

    def kcdctl(self, *arguments):
        return finish(self.start_kcdctl(*arguments))

    def refusal(self, *arguments, status=1):
        """What a kcdctl that fails prints on stderr."""
        return finish(self.start_kcdctl(*arguments), status)

    def python(self, function, *arguments):
        return finish(self.start_python(function, *arguments))

    def status(self):
        return json.loads(self.kcdctl("status", "--json"))

    def write(self, name, request):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(request))
        return name

    def write_artifact(self, name, artifact):
        message = artifact.SerializeToString()
        checksum = hashlib.sha256(message).digest()
        header = struct.pack("<8sIQ32s", b"\x89KCD\r\n\x1a\n", 1, len(message), checksum)
        (self.folder / name).write_bytes(header + message)
        return name

    def own_daemons(self):
        """The pids of the daemons that clients have started in this folder."""
        pids = []
        for path in self.folder.glob("kcd-*/*.sock"):
            with socket.socket(socket.AF_UNIX) as peer, contextlib.suppress(OSError):
                peer.connect(str(path))
                credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                pids.append(struct.unpack("3i", credentials)[0])
        return pids

    def kill_own_daemons(self):
        pids = self.own_daemons()
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not any(map(is_running, pids)))

    def clean_up(self):
        for process in self._processes:
            with process:
                process.kill()
        self.kill_own_daemons()


def finish(process, status=0):
    """The stdout of a process that succeeds, or the stderr of one that fails as expected."""
    out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, err
    return err if status else out


def read_artifact(schema, name):
    text = (Path(__file__).parent / f"{name}.textproto").read_text()
    return text_format.Parse(text, schema.Artifact())
