"""Matrix products beside cuBLAS, and linear layers with the work after them beside Inductor.

Each drawn row has a layout and sizes that follow from its number and $KCD_BENCH_SEED.
"""

import os
import random
from functools import partial

import kcd
import torch
from torch.nn import functional

from tests.bench import targets
from tests.bench.layer_kinds import LAYERS, Layer
from tests.bench.layers import SEED, Tensors, checked_sides
from tests.bench.sides import DEVICE, Side, peak_megabytes, race_apart, require_right
from tests.bench.turns import alone
from tests.gpu.fused_case import described
from tests.support.backend import register

WORKLOADS = (*targets.PRODUCTS, *targets.DRAWN_PRODUCTS, *targets.LINEARS, *targets.LINEAR_LOSSES)
TOKENS = 8192
WIDTHS = (768, 1024, 1536, 2048, 2560, 3584, 4096, 5120)


def random_matrix(*shape):
    return (torch.randn(shape, device="cuda") * shape[-1] ** -0.25).bfloat16()


def operands(which, tokens, width, hidden):
    """Those of a linear layer's product, or of its input's or its weight's gradient."""
    x, w, dy = (random_matrix(*s) for s in ((tokens, width), (hidden, width), (tokens, hidden)))
    return {"forward": (x, w.T), "input": (dy, w), "weight": (dy.T, x)}[which]


def plain(name, report):
    if name in targets.DRAWN_PRODUCTS:
        rng = random.Random(f"{os.environ.get(SEED, 0)} {name}")
        which, width = rng.choice(targets.LAYOUTS), rng.choice(WIDTHS)
        sizes = rng.choice([2048, 3000, 4096, 8192, 16384]), width, width * rng.choice([1, 3, 4])
    else:
        _, which, width = name.split("-")
        sizes = TOKENS, int(width), 4 * int(width)
    x, w = operands(which, *sizes)
    program = {"code": "y = matmul(x, w)", "outputs": ["y"]}
    kernel = kcd.compile({"tensors": described({"x": x, "w": w}), "program": program})
    jobs = {"kcd": partial(kernel, x=x, w=w), "cublas": partial(torch.mm, x, w)}
    with alone():
        require_right(name, [jobs["kcd"]()], [x @ w], lambda: [x.float() @ w.float()])
        times = race_apart(jobs)[0]
        report.record(f"{name} time", times, "ms")
        rate = 2 * x.numel() * w.shape[1] / times["kcd"] / 1e9
        print(
            f"{name:29} {rate:.0f} TFLOP/s {times['cublas'] / times['kcd']:.2f}x  {which} {sizes}"
        )


# Each has its function, and the shapes of its parameters for a width.
LINEARS = {
    "swiglu": (
        lambda x, w, v: functional.silu(functional.linear(x, w)) * functional.linear(x, v),
        lambda width: [(3 * width, width)] * 2,
    ),
    "gelu": (
        lambda x, w, b: functional.gelu(functional.linear(x, w, b)),
        lambda width: [(4 * width, width), (4 * width,)],
    ),
    "residual": (lambda x, w: x + functional.linear(x, w), lambda width: [(width, width)]),
}


def linear(name, report):
    register()
    _, kind, width = name.split("-")
    function, shapes = LINEARS[kind]
    shapes = [(TOKENS, int(width)), *shapes(int(width))]
    args = [random_matrix(*shape).requires_grad_() for shape in shapes]
    functions = {
        "kcd": torch.compile(function, backend="kcd", dynamic=False, options={"strict": True}),
        "inductor": torch.compile(function, dynamic=False),
        "eager": function,
    }
    sides = {who: Side(partial(each, *args), args) for who, each in functions.items()}
    for side in sides.values():
        side.outcome()
    with alone():
        wide = [x.detach().float().requires_grad_() for x in args]
        precise = Side(partial(function, *wide), wide).outcome
        require_right(name, sides["kcd"].outcome(), sides["eager"].outcome(), precise)
        line = f"{name:29}"
        for which in ("forward", "both"):
            times = race_apart({who: getattr(side, which) for who, side in sides.items()})[0]
            report.record(f"{name} {which}", times, "ms")
            line += f" | {which} {times['kcd']:.3f} ms {times['inductor'] / times['kcd']:.2f}x"
        print(line, flush=True)


LOSS_SIZES = {
    "linear-loss-llama": {"tokens": 8192, "width": 2048, "classes": 128256},
    "linear-loss-gpt2": {"tokens": 16384, "width": 768, "classes": 50257},
}


def linear_loss(name, report, sizes=None, peer="inductor"):
    """Unlike in the layer's own row, the product is part of the fused function."""
    layer = LAYERS["linear-cross-entropy"]
    args = layer.inputs(Tensors(DEVICE), **sizes or LOSS_SIZES[name])
    with checked_sides(Layer(layer.whole, layer.inputs, {}), args, peer) as sides:
        jobs = {who: side.both for who, side in sides.items()}
        measures = {("both", "ms"): race_apart(jobs)[0]}
        if DEVICE == "cuda":
            measures["peak", "MB"] = {who: peak_megabytes(job) for who, job in jobs.items()}
        for (measure, unit), costs in measures.items():
            for frontend, who in (("", "kcd"), ("fuse ", "fuse")):
                pair = {"kcd": costs[who], "inductor": costs["inductor"]}
                report.add_costs(f"{name} {frontend}{measure}", pair, unit)


def run(name, _tuned, report):
    if name in targets.LINEAR_LOSSES:
        return linear_loss(name, report)
    return (linear if name in targets.LINEARS else plain)(name, report)
