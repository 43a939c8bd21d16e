"""Host kernels beside eager PyTorch and Inductor on the same threads. It needs no GPU:

KCD_LIBRARY=build/lib/libkcd.so PYTHONPATH=client/python python -m tests.bench.host [PATTERN...]

With no pattern it runs the requests. 'layer-*' and 'drawn-layer-*' are layers.py's, made smaller,
in the dtype that --dtype names.
"""

import argparse
import fnmatch
import itertools
import math
import statistics
import timeit
from functools import partial

import kcd
import torch
from torch.nn import functional

from tests.bench import fused, layers
from tests.bench.measure import Report, require_close
from tests.gpu.attention_case import operands_of

COLUMNS = 2048
# Of the inputs of a layer.
MOST_ELEMENTS = 1 << 21
# The shapes of each workload's inputs, where None stands for the rows.
SHAPES = {
    "swiglu": {"x": (None, COLUMNS), "y": (None, COLUMNS)},
    "rmsnorm": {"x": (None, COLUMNS), "w": (COLUMNS,)},
    "bias-gelu": {"x": (None, COLUMNS), "w": (COLUMNS,)},
    "add-transposed": {"x": (None, COLUMNS), "y": (COLUMNS, None)},
    "softmax": {"x": (None, COLUMNS)},
    "column-sum": {"x": (None, COLUMNS)},
}


def race(contenders, launches, rounds=24):
    """The median milliseconds of each function. They take turns in every order, since each finds
    the caches and the heap as the one before left them."""
    times = {name: [] for name in contenders}
    for order in itertools.islice(itertools.cycle(itertools.permutations(contenders)), rounds):
        for name in order:
            times[name].append(timeit.timeit(contenders[name], number=launches) / launches * 1e3)
    return {name: statistics.median(each) for name, each in times.items()}


def run(name, rows):
    request, function, _ = fused.WORKLOADS[name]
    inputs = {n: torch.randn([size or rows for size in shape]) for n, shape in SHAPES[name].items()}
    if name == "add-transposed":
        inputs["y"] = inputs["y"].T
    kernel = kcd.compile(operands_of(inputs) | request | {"target": "host"})
    functions = {
        "kcd": partial(kernel, **inputs),
        "inductor": partial(torch.compile(function, dynamic=False), **inputs),
        "eager": partial(function, **inputs),
    }
    if name == "rmsnorm":
        functions["eager"] = partial(functional.rms_norm, inputs["x"], [COLUMNS], inputs["w"], 1e-6)
    exact = function(**{name: x.double() for name, x in inputs.items()})
    require_close(name, functions["kcd"](), exact, 1e-6)
    functions["inductor"]()
    moved = sum(x.nbytes for x in (*inputs.values(), exact.float()))
    times = race(functions, launches=max(2048 // rows, 1))
    Report(None).add(f"{name} x {rows}", times, moved / 1e6, "GB/s")


def smaller(layer):
    """Halves the sizes that only repeat the work first, and the others if it must."""
    sizes = {**layer.sizes}

    def elements():
        given = layer.inputs(layers.Tensors("meta"), **sizes)
        return max(
            sum(x.numel() for x in given), math.prod(sizes.values()) // sizes.get("width", 1)
        )

    for key, least in (("batch", 2), ("tokens", 16), ("length", 64), ("classes", 1), ("width", 32)):
        while sizes.get(key, 0) >= 2 * least and elements() > MOST_ELEMENTS:
            sizes[key] //= 2
    return sizes


def run_layer(name, dtype):
    """Gives the ratios to the faster peer, of the backend and of kcd.fuse, for each pass."""
    torch.compiler.reset()
    layer, args, description = layers.prepared(name, smaller, dtype)
    line, ratios = f"{name:29}", {}
    with layers.checked_sides(layer, args, "inductor") as sides:
        for which in ("forward", "both")[: 1 + layer.trains]:
            times = race({who: getattr(each, which) for who, each in sides.items()}, launches=2)
            peer = min(("inductor", "eager"), key=times.get)
            ratios |= {(who, which): times[peer] / times[who] for who in ("kcd", "fuse")}
            line += f" | {which} {times['kcd']:7.3f} ms to {peer:8}"
            line += f" {ratios['kcd', which]:.2f}x/{ratios['fuse', which]:.2f}x"
    print(line + description, flush=True)
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=SHAPES)
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    options = parser.parse_args()
    print(f"{torch.get_num_threads()} threads, PyTorch {torch.__version__}")
    found = []
    for name in (*SHAPES, *layers.WORKLOADS):
        if not any(fnmatch.fnmatch(name, each) for each in options.patterns):
            continue
        if name in SHAPES:
            # Within the caches, and far past them.
            for rows in (128, 8192):
                run(name, rows)
        else:
            found.append(run_layer(name, getattr(torch, options.dtype)))
    for key in dict.fromkeys(key for each in found for key in each):
        mean = statistics.geometric_mean(each[key] for each in found if key in each)
        print(f"geometric mean of {' '.join(key)}: {mean:.2f}x")


if __name__ == "__main__":
    main()
