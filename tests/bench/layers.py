"""Ordinary layers under the backend and kcd.fuse, beside Inductor and eager PyTorch.

The named rows have fixed sizes. Each drawn row has a layer or a chain of operators, sizes and
layouts that follow from its number and $KCD_BENCH_SEED.
"""

import contextlib
import dataclasses
import math
import os
import random
from functools import partial

import kcd
import torch

from tests.bench import targets
from tests.bench.layer_kinds import ANY_SIZE, LAYERS, RANGES, STEPS, chain
from tests.bench.sides import DEVICE, Side, give_memory_back, race_apart, require_right
from tests.bench.turns import alone
from tests.support.backend import register

SEED = "KCD_BENCH_SEED"
WORKLOADS = (*targets.LAYERS, *targets.DRAWN)
# Of a drawn row's inputs. A product's result is held to the same.
FEWEST_ELEMENTS, MOST_ELEMENTS = 1 << 16, 1 << 28
TINY = {"channels": 32, "head": 8, "width": 16}


class Tensors:
    """Makes a layer's inputs. With `rng`, those that learn have any layout."""

    def __init__(self, device, rng=None, dtype=torch.bfloat16):
        self.device, self.rng, self.dtype, self.layouts = device, rng, dtype, []

    def normal(self, *shape):
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def fixed(self, *shape, dtype=None):
        return (torch.rand(shape, device=self.device) + 0.5).to(dtype or self.dtype)

    def ids(self, count, *shape):
        return torch.randint(count, shape, device=self.device)

    def pair(self, *shape):
        return self.learned(*shape), self.learned(*shape)

    def learned(self, *shape, channels_last=False):
        layout = "channels-last" if channels_last else "dense"
        if self.rng and len(shape) > 1:
            others = ["transposed", "sliced", *["channels-last"] * (len(shape) == 4)]
            self.layouts.append(layout := self.rng.choice([layout, layout, layout, *others]))
        if layout == "transposed":
            x = self.normal(shape[1], shape[0], *shape[2:]).transpose(0, 1)
        elif layout == "sliced":
            # As one of the parts of a merged projection.
            x = self.normal(*shape[:-1], 2 * shape[-1])[..., shape[-1] :]
        else:
            memory_format = torch.channels_last if layout != "dense" else torch.contiguous_format
            x = self.normal(*shape).contiguous(memory_format=memory_format)
        return x.requires_grad_()


def drawn(rng):
    """A layer with new sizes, and its name."""
    steps = rng.choices([*STEPS], k=rng.randint(2, 5))
    name = rng.choice([*LAYERS]) if rng.random() < 0.7 else "+".join(steps)
    layer = LAYERS.get(name) or chain(steps)
    while True:
        sizes = {key: rng.choice(RANGES[key]) for key in layer.sizes}
        sizes |= {key: sizes[key] + rng.choice([0, 0, 1, 3]) for key in ANY_SIZE if key in sizes}
        inputs = layer.inputs(Tensors("meta"), **sizes)
        counts = sum(x.numel() for x in inputs), math.prod(sizes.values()) // sizes.get("width", 1)
        if max(counts) <= MOST_ELEMENTS and counts[0] >= min(FEWEST_ELEMENTS, counts[1]):
            return dataclasses.replace(layer, sizes=sizes), name


def tiny_sizes(layer):
    return {key: min(size, TINY.get(key, 5)) for key, size in layer.sizes.items()}


def prepared(name, resize=None, dtype=torch.bfloat16):
    """The layer, its arguments, and what a drawn one is."""
    rng, kind = None, ""
    if name in targets.DRAWN:
        layer, kind = drawn(rng := random.Random(f"{os.environ.get(SEED, 0)} {name}"))
    else:
        layer = LAYERS[name.removeprefix("layer-")]
    sizes = resize(layer) if resize else layer.sizes
    tensors = Tensors(DEVICE, rng, dtype)
    args = layer.inputs(tensors, **sizes)
    return layer, args, kind and f"  {kind} {[*sizes.values()]} {' '.join(tensors.layouts)}"


@contextlib.contextmanager
def checked_sides(layer, args, peer):
    """Compiles each, waits for its turn alone, and holds kcd's results to eager's."""
    register()
    fused = kcd.fuse(layer.function)
    functions = {
        "kcd": torch.compile(layer.whole, backend="kcd", dynamic=False, options={"strict": True}),
        "fuse": lambda *args: fused(*layer.before(*args)),
        "inductor": torch.compile(layer.whole, backend=peer, dynamic=False),
        "eager": layer.whole,
    }

    def side(function, args):
        return Side(partial(function, *args), [x for x in args if x.requires_grad])

    def precise(at):
        wide = [x.detach().float() if x.is_floating_point() else x for x in args]
        wide = [x.requires_grad_(y.requires_grad) for x, y in zip(wide, args, strict=True)]
        return side(layer.whole, wide).outcome()[at : at + 1]

    sides = {who: side(function, args) for who, function in functions.items()}
    for who in ("kcd", "inductor", "fuse"):
        sides[who].outcome()
        give_memory_back()
    with alone():
        expected = sides["eager"].outcome()
        for who in ("kcd", "fuse"):
            for at, pair in enumerate(zip(sides[who].outcome(), expected, strict=True)):
                require_right(f"result {at} of {who}", pair[:1], pair[1:], partial(precise, at))
        yield sides


def run(name, _tuned, report, tiny=False, peer="inductor"):
    layer, args, description = prepared(name, tiny_sizes if tiny else None)
    with checked_sides(layer, args, peer) as sides:
        line = f"{name:29}"
        for which in ("forward", "both")[: 1 + layer.trains]:
            device, host = race_apart({who: getattr(each, which) for who, each in sides.items()})
            for suffix, times in (("", device), (" host", host)):
                peers = {who: times[who] for who in targets.PYTORCH}
                report.record(f"{name} {which}{suffix}", {"kcd": times["kcd"]} | peers, "ms")
                report.record(f"{name} fuse {which}{suffix}", {"kcd": times["fuse"]} | peers, "ms")
                ratios = (min(peers.values()) / times[who] for who in ("kcd", "fuse"))
                line += suffix or f" | {which} {times['kcd']:.3f} ms"
                line += " {:.2f}x/{:.2f}x".format(*ratios)
        print(line + description, flush=True)
