"""ready.py BUILD: compiles the commonest modules into BUILD/share/kcd/ready, where kcd finds them.

They serve only the NVRTC that made them, which is $KCD_NVRTC or the one that kcd finds. Each run
replaces what older builds made, and keeps what this build made with other versions.
"""

import hashlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Request = dict[str, Any]

TARGETS = ("sm_80", "sm_86", "sm_89", "sm_90a")
NARROW = ("bfloat16", "float16")
CAUSAL = "q_idx >= kv_idx"
LISTS = {"block_mask": {"block_size": [128, 128]}}
# Kernels are shared by all bands, and by all masks that are stored.
STORED = "(q_idx // 3) % 5 >= kv_idx % 7"
MASKS: tuple[Request, ...] = (
    {},
    {"mask_mod": CAUSAL},
    {"mask_mod": CAUSAL, **LISTS},
    {"mask_mod": STORED, **LISTS},
)
# Batch, heads, heads of keys, queries and keys, which between them choose the usual variants.
LONG = ((2, 16, 16, 4096, 4096), (8, 16, 16, 1024, 1024))
TRAINED = (*LONG, (64, 16, 16, 128, 128), (1, 8, 8, 2048, 2048))
SERVED = ((1, 32, 8, 32, 16384), (64, 32, 8, 32, 2048), (4, 32, 8, 1, 4096))
# A template's PTX differs by whether the slope is 1.
SCORE_MODS = ("score + q_idx", "tanh(score)")
FUNCTIONS = (
    *("abs", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "erf"),
    *("sigmoid", "sin", "cos", "floor", "round", "relu", "gelu", "silu", "1 / "),
)


def tensor(name: str, dtype: str, *shape: int) -> Request:
    return {"name": name, "dtype": dtype, "shape": shape}


def attention(dtype: str, dim: int, shape: tuple[int, ...], **fields: Any) -> Request:
    batch, heads, key_heads, queries, keys = shape
    tensors = [tensor("query", dtype, batch, heads, queries, dim)]
    tensors += [tensor(name, dtype, batch, key_heads, keys, dim) for name in ("key", "value")]
    return {"target": "sm_90a", "tensors": tensors, "attention": fields}


def whole_kernels() -> Iterator[Request]:
    for dtype, dim, mask in itertools.product(NARROW, (64, 128), MASKS):
        for shape in (*TRAINED, *SERVED):
            yield attention(dtype, dim, shape, **mask)
        for shape in TRAINED:
            yield attention(dtype, dim, shape, backward=True, **mask)


def with_parts() -> Iterator[Request]:
    """Only the parts of these are of use to other requests."""
    cases = itertools.product(NARROW, (64, 128), MASKS, LONG, SCORE_MODS, (False, True))
    for dtype, dim, mask, shape, score_mod, backward in cases:
        yield attention(dtype, dim, shape, score_mod=score_mod, backward=backward, **mask)
    for target, dtype in itertools.product(TARGETS, (*NARROW, "float32")):
        tensors = [tensor(name, dtype, 999, 1000) for name in "xy"]
        terms = [f"{function}(x)" for function in FUNCTIONS if function != "cos"]
        terms += ["cos(y)", "x / y", "maximum(x, y)", "minimum(x, y)"]
        # A factor of the result may take its approximate form, and what is compared not.
        for code in (" * ".join(terms), " + ".join(f"({term} > y)" for term in terms), "silu(x)"):
            pointwise = {"code": f"out = y * ({code})", "outputs": ["out"]}
            yield {"target": target, "tensors": tensors, "pointwise": pointwise}
        for code in (
            "softmax(x, 1) * y",
            "log_softmax(x, 0) * y",
            "layer_norm(x, size(x, -1)) * y",
        ):
            lines = f"out = {code}\nback = grad(out, x, y)"
            program = {"code": lines, "outputs": ["out", "back"]}
            yield {"target": target, "tensors": tensors, "program": program}


class Compiler:
    """A daemon of its own, with an empty cache."""

    def __init__(self, build: Path, folder: Path) -> None:
        self.kcdctl, self.folder = build / "bin/kcdctl", folder
        kept = {k: v for k, v in os.environ.items() if k == "KCD_NVRTC" or k[:4] != "KCD_"}
        self.environment = kept | {
            "XDG_RUNTIME_DIR": str(folder),
            "KCD_SYSTEM_SOCKET": "",
            "KCD_CACHE_DIR": str(folder / "cache"),
            "KCD_READY_DIR": str(folder / "none"),
        }

    def run(self, *arguments: str | Path) -> str:
        command = [self.kcdctl, *arguments]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(done.stderr)
        return done.stdout

    def compile(self, name: str, requests: Iterable[Request]) -> set[str]:
        """Gives the keys of their modules."""
        (folder := self.folder / name).mkdir()
        for number, request in enumerate(requests):
            (folder / f"{number}.json").write_text(json.dumps(request))
        self.run("compile", "-o", folder, *folder.glob("*.json"))
        artifacts = (json.loads(self.run("inspect", "--json", x)) for x in folder.glob("*.kcd"))
        return {module["key"] for artifact in artifacts for module in artifact["modules"]}


def fill(ready: Path, compiler: Compiler) -> None:
    builder = {"build_block_mask": {"mask_mod": CAUSAL, "shape": [1, 1, 999, 999]}}
    wanted = compiler.compile("builder", [{"target": "sm_90a"} | builder])
    status = json.loads(compiler.run("status", "--json"))
    if (done := ready / f"nvrtc-{status['compiler']['fingerprint']}").exists():
        return
    print(f"Compiling the common kernels with NVRTC {status['compiler']['version']}", flush=True)
    wanted |= compiler.compile("whole", whole_kernels())
    unwanted = compiler.compile("parts", with_parts()) - wanted
    for entry in (compiler.folder / "cache/modules-v1").glob("*/*"):
        if entry.parent.name + entry.name not in unwanted:
            (ready / entry.parent.name).mkdir(exist_ok=True)
            shutil.copyfile(entry, ready / entry.parent.name / entry.name)
    done.touch()


def main(build: Path) -> None:
    ready = build / "share/kcd/ready"
    programs = (build / "bin/kcd").read_bytes() + Path(__file__).read_bytes()
    if not (stamp := ready / f"kcd-{hashlib.sha256(programs).hexdigest()}").exists():
        shutil.rmtree(ready, ignore_errors=True)
        ready.mkdir(parents=True)
        stamp.touch()
    with tempfile.TemporaryDirectory(prefix="kcd-ready-", dir="/tmp") as folder:
        compiler = Compiler(build, Path(folder))
        try:
            fill(ready, compiler)
        finally:
            compiler.run("stop")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
