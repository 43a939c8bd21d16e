"""One process of latency.py. Clocks run from after imports and CUDA's start-up to a result."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional
from torch.nn.attention import flex_attention as pytorch

from tests.bench.measure import require_close, timed
from tests.bench.solitary import wait_for_turn
from tests.support.daemon import BUILD_DIR

SHAPE = (2, 16, 4096, 128)
KERNELS = 256
BATCHES = 5
# Five of each kind, whose median is the kind's figure.
FUNCTIONS = {
    "pointwise": {
        "swiglu": lambda x, y: functional.silu(x) * y,
        "geglu": lambda x, y: functional.gelu(x, approximate="tanh") * y,
        "squared-relu": lambda x, y: x.relu().square() + y,
        "gated-tanh": lambda x, y: x.tanh() * y.sigmoid(),
        "clipped-exp": lambda x, y: (x - y).clamp(-1, 1).exp(),
    },
    "softmax": {
        "biased-softmax": lambda x, y: (x * 0.125 + y).softmax(-1),
        "masked-softmax": lambda x, y: x.masked_fill(y > 1, -torch.inf).softmax(-1),
        "capped-softmax": lambda x, y: (x * 0.25).tanh().softmax(-1),
        "weighted-softmax": lambda x, y: x.softmax(-1) * y,
        "log-softmax": lambda x, y: (x - y).log_softmax(-1),
    },
}


def with_median(kind, figures):
    return figures | {kind: (statistics.median(time for time, _ in figures.values()), "ms")}


def pool_megabytes(pids):
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(re.search(r"^Pss: +(\d+)", text, re.MULTILINE)[1]) for text in texts) / 1000


def parents():
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            found[int(path.parent.name)] = int(path.read_text().rpartition(") ")[2].split()[1])
        except OSError:
            continue
    return found


class Kcd:
    def __init__(self):
        import kcd.torch

        self.kcd = kcd
        self.fuse = kcd.fuse
        self.attention = kcd.torch.flex_attention

    def request(self, expression, **tensors):
        described = [{"name": n, "dtype": x.dtype, "shape": x.shape} for n, x in tensors.items()]
        return {"tensors": described, "pointwise": {"code": f"z = {expression}", "outputs": ["z"]}}

    def status(self):
        (socket,) = Path(os.environ["XDG_RUNTIME_DIR"]).glob("kcd-*/*.sock")
        command = [BUILD_DIR / "bin/kcdctl", "--address", f"unix:{socket}", "status", "--json"]
        return json.loads(subprocess.check_output(command))

    def prepare_many(self, x):
        self.kcd.compile(self.request("sin(x) * 0.5 + x", x=x))
        while any(worker["state"] != "idle" for worker in self.status()["workers"]):
            time.sleep(0.05)

    def compile_many(self, factors, x):
        requests = (self.request(f"sin(x) * {factor} + x", x=x) for factor in factors)
        return [future.result() for future in [*map(self.kcd.compile_async, requests)]]

    def run_one(self, kernel, x):
        return kernel(x=x)

    def pool(self):
        status = self.status()
        assert status["compiles"] > KERNELS
        workers = [worker["pid"] for worker in status["workers"]]
        return [parents()[workers[0]], *workers]


class Inductor:
    def __init__(self):
        import torch._inductor.compile_fx
        from torch._inductor.async_compile import AsyncCompile

        AsyncCompile.warm_pool()
        AsyncCompile.wait_pool_ready()
        self.compiler = AsyncCompile()
        self.fuse = partial(torch.compile, dynamic=False)
        self.attention = self.fuse(pytorch.flex_attention)

    def prepare_many(self, x):
        """Takes the Triton source that Inductor writes, so that only its pool is timed."""
        from torch._inductor.utils import run_and_get_code

        _, (code,) = run_and_get_code(self.fuse(lambda x: x.sin() * 12345.5 + x), x)
        found = re.search(r"async_compile\.triton\('(\w+)', '''(.*?)'''", code, re.DOTALL)
        self.name, self.source = found.groups()

    def compile_many(self, factors, _x):
        sources = (self.source.replace("12345.5", str(factor)) for factor in factors)
        futures = [self.compiler.triton(self.name, text, device_str="cuda") for text in sources]
        return [future.result() for future in futures]

    def run_one(self, kernel, x):
        out = torch.empty_like(x)
        kernel.run(x, out, x.numel(), stream=torch.cuda.current_stream().cuda_stream)
        return out

    def pool(self):
        parent_of, family = parents(), [os.getpid()]
        for member in family:
            family += [pid for pid, parent in parent_of.items() if parent == member]
        return family[1:]


class Attention:
    """Both sides get PyTorch's own mask, so kcd's daemon is not started before the clock."""

    def __init__(self, side, training=False):
        self.side = side
        options = {"device": "cuda", "dtype": torch.bfloat16}
        self.inputs = [torch.randn(SHAPE, requires_grad=training, **options) for _ in range(3)]
        self.seed = torch.randn(SHAPE, **options) if training else None
        self.use_mask(lambda b, h, q, kv: q >= kv)
        slopes = torch.exp2(-torch.arange(1, SHAPE[1] + 1, device="cuda") / 2)
        self.variants = {
            "alibi": lambda score, b, h, q, kv: score + slopes[h] * (kv - q),
            "softcap": lambda score, b, h, q, kv: 30 * torch.tanh(score / 30),
            "distance": lambda score, b, h, q, kv: score - 0.01 * (q - kv).abs(),
            "temperature": lambda score, b, h, q, kv: score * torch.log2(q + 2.0) / 12,
            "decay": lambda score, b, h, q, kv: score * torch.exp((kv - q).clamp(max=0) / 999),
        }

    def use_mask(self, mask_mod):
        self.mask = pytorch.create_block_mask(mask_mod, None, None, SHAPE[2], SHAPE[2], "cuda")

    def call(self, score_mod=None):
        out = self.side.attention(*self.inputs, score_mod, self.mask)
        return (
            [out] if self.seed is None else [out, *torch.autograd.grad(out, self.inputs, self.seed)]
        )

    def first(self, score_mod=None):
        """The time of a call, if the last head of its results is right."""
        results, milliseconds = timed(lambda: self.call(score_mod))
        q, k, v = leaves = [x[-1, -1].detach().float().requires_grad_() for x in self.inputs]
        index = torch.arange(SHAPE[2], device="cuda")
        scores = q @ k.T * SHAPE[3] ** -0.5
        if score_mod:
            scores = score_mod(scores, SHAPE[0] - 1, SHAPE[1] - 1, index[:, None], index)
        kept = self.mask.mask_mod(SHAPE[0] - 1, SHAPE[1] - 1, index[:, None], index)
        expected = [scores.masked_fill(~kept, -torch.inf).softmax(1) @ v]
        if self.seed is not None:
            expected += torch.autograd.grad(expected[0], leaves, self.seed[-1, -1].float())
        for actual, exact in zip(results, expected, strict=True):
            require_close("attention", actual[-1, -1], exact, 0.01)
        return milliseconds, "ms"


def cold_forward(side):
    return {"first-forward-cold": Attention(side).first()}


def warm_cache(side):
    return {"first-forward-warm-cache": Attention(side).first()}


def new_score_mods(attention, work):
    figures = {f"new-{name}-{work}": attention.first(x) for name, x in attention.variants.items()}
    return with_median(f"new-score-mod-{work}", figures)


def new_masks(attention):
    documents = torch.arange(SHAPE[2], device="cuda") // 700
    masks = {
        "window": lambda b, h, q, kv: (q >= kv) & (q - kv < 1000),
        "prefix": lambda b, h, q, kv: (q >= kv) | (kv < 1000),
        "documents": lambda b, h, q, kv: (q >= kv) & (documents[q] == documents[kv]),
        "chunks": lambda b, h, q, kv: q // 600 == kv // 600,
        "sinks": lambda b, h, q, kv: (q >= kv) & ((q - kv < 500) | (kv < 4)),
    }
    figures = {}
    for name, mod in masks.items():
        attention.use_mask(mod)
        figures[f"new-{name}-mask"] = attention.first()
    return with_median("new-mask", figures)


def new_functions(side, kind):
    x, y = torch.randn(2, 1024, 1024, device="cuda", dtype=torch.bfloat16)
    side.fuse(lambda x, y: x + y)(x, y)
    figures = {}
    for name, function in FUNCTIONS[kind].items():
        out, milliseconds = timed(lambda function=function: side.fuse(function)(x, y))
        require_close(name, out, function(x.double(), y.double()), 2**-7)
        figures[f"new-{name}"] = milliseconds, "ms"
    return with_median(f"new-{kind}", figures)


def new_forward(side):
    attention = Attention(side)
    attention.first()
    figures = new_score_mods(attention, "forward") | new_masks(attention)
    return figures | new_functions(side, "pointwise") | new_functions(side, "softmax")


def cold_training(side):
    attention = Attention(side, training=True)
    return {"first-training-cold": attention.first()} | new_score_mods(attention, "training")


def many_kernels(side):
    x = torch.randn(1 << 20, device="cuda")
    side.prepare_many(x)
    times, memory = [], None
    for batch in range(BATCHES):
        factors = [batch * KERNELS + number + 1.25 for number in range(KERNELS)]
        kernels, milliseconds = timed(partial(side.compile_many, factors, x))
        times.append(milliseconds)
        memory = memory or pool_megabytes(side.pool())
        for kernel, factor in list(zip(kernels, factors, strict=True))[:: KERNELS - 1]:
            require_close("pointwise", side.run_one(kernel, x), x.sin() * factor + x, 1e-5)
    return {f"{KERNELS}-kernels": (statistics.median(times), "ms"), "pool-memory": (memory, "MB")}


if __name__ == "__main__":
    torch.manual_seed(0)
    chosen = {"kcd": Kcd, "inductor": Inductor}[sys.argv[1]]()
    torch.zeros(1, device="cuda")
    wait_for_turn()
    print(json.dumps(globals()[sys.argv[2]](chosen)))
