"""A user who collects repros, and a C++ compiler that miscompiles a few operations."""

import codecs
import contextlib
import hashlib
import os
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

from tests.client.user import User, finish

# What the compiler does to the generated source, as sed's commands.
FAULTS = (
    r"s/bulk::Erf(/bulk::Tanh(/",
    r"s/host::bulk::Sinh(/__builtin_trap(); &/",
    r"s/bulk::Cosh(/bulk::Coshh(/",
    r"s/op::Floor(/[](float v) { return v > 500 ? v : op::Floor(v); }(/",
    r's/op::Ceil(/[](float v) { return v > 500 ? __builtin_nanf("") : op::Ceil(v); }(/',
    r'1i extern "C" char* getenv(const char*) noexcept;',
    r's/op::Trunc(/[](float v) { return getenv("OMP_NUM_THREADS") ? v : op::Trunc(v); }(/',
)


class Debugger(User):
    def __init__(self, folder):
        super().__init__(folder)
        self.repros = folder / ".local/state/kcd/repros"
        self.env.pop("XDG_STATE_HOME", None)
        self.env.pop("KCD_REPRO_DIR", None)

    def break_the_compiler(self):
        compiler = self.folder / "toolchain/bin/c++"
        compiler.parent.mkdir(parents=True)
        edits = shlex.join(word for fault in FAULTS for word in ("-e", fault))
        compiler.write_text(
            f'#!/bin/bash\nif [[ $* == *" -o "* ]]; then text=$(sed {edits} "$1")\n'
            'echo "$text" >"$1"; fi\nexec /usr/bin/c++ "$@"\n'
        )
        compiler.chmod(0o755)
        self.env["KCD_CXX"] = compiler

    def move_to_another_machine(self):
        """Where no variable is set, no daemon runs and nothing is cached."""
        self.kill_own_daemons()
        self.env = {**Debugger(self.folder).env, "KCD_CACHE_DIR": self.folder / "other-cache"}

    def python(self, function, *arguments, status=0):
        module = Path(function.__code__.co_filename).stem
        name = function.__name__
        code = f"from tests.repro.{module} import {name}; {name}(*{arguments!r})"
        return finish(self.start(sys.executable, "-c", code), status)

    def stored(self, occasion=""):
        return sorted(self.repros.glob(f"{occasion}*-*.repro"))


def files_in(message):
    """The repros that an error names, as its commands give them to a shell."""
    commands = re.findall(r"Run: (kcdctl replay .*)", message)
    return [Path(shlex.split(command)[2]) for command in commands]


def code_in(repro, field="code"):
    strings = re.search(rf'\b{field}: ((?:\s*"(?:[^"\\]|\\.)*")+)', repro.read_text())[1]
    return "".join(codecs.decode(s, "unicode_escape") for s in re.findall(r'"(.*)"', strings))


def edited(text):
    return re.sub(r"# checksum: \w+", "# checksum: edited", text)


def fused(code, outputs=("out",), dims=None, shape=(6, 50), dtype="float32", names="x"):
    kernel = {"code": code, "outputs": list(outputs)}
    return {
        "target": "host",
        "tensors": [{"name": name, "dtype": dtype, "shape": list(shape)} for name in names],
        **({"pointwise": kernel} if dims is None else {"reduction": {**kernel, "dims": dims}}),
    }


def long_source(bad_line, chained=False):
    """200 lines of CUDA C++, of which the 121st is the given one."""
    lines = ["/* Helpers", "   for the kernel. */", "#ifndef SCALE", "#define SCALE 2", "#endif"]
    for n in range(10):
        lines += [f"__device__ float helper{n}(float v)", "{", f"  return v * SCALE + {n};", "}"]
    lines += ["__global__ void kernel(const float* x,", "    float* out, int n) {"]
    lines += ["  int i = threadIdx.x;", "  float v0 = x[i];"]
    while len(lines) < 118:
        n = len(lines) - 48
        lines.append(f"  float v{n} = helper{n % 10}(v{n - 1 if chained else 0}) + x[{n}];")
    lines += ["  for (int k = 0; k < n; ++k) {", "    if (x[k] > 0) {", bad_line]
    lines += ["    } else {", "      out[k] = 0;", "    }", "  }"]
    lines += [f"  out[{n}] += v{n % 70};" for n in range(199 - len(lines))]
    assert len(lines) == 199
    return "\n".join([*lines, "}\n"])


def relabelled(artifact, old, new):
    """An artifact that computes `old`, but whose request says `new`, which is as long."""
    assert len(old) == len(new) and old.encode() in artifact
    message = artifact[52:].replace(old.encode(), new.encode())
    return artifact[:20] + hashlib.sha256(message).digest() + message


@contextlib.contextmanager
def checking(folder):
    """In it, the kernels that this process makes are at level 4, with no shrinking."""
    from kcd import _library

    settings = {"KCD_REPRO_LEVEL": "4", "KCD_REPRO_SHRINK_TIME": "0", "KCD_REPRO_DIR": str(folder)}
    with mock.patch.dict(os.environ, settings):
        _library._client_for.cache_clear()
        try:
            yield folder
        finally:
            _library._client_for.cache_clear()
