"""Fixtures and references for kcd.torch. Without a GPU its tests run on torch_stand_in.py.

Tests import this before pytest loads it as a plugin, hence: PYTEST_DONT_REWRITE
"""

import functools
import io
import math
import os
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.gpu import torch_stand_in
from tests.gpu.conftest import has_gpu
from tests.gpu.dropout import factors
from tests.support.daemon import SOURCE_DIR

DEVICE = "cuda" if has_gpu() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="there is no GPU")
if DEVICE == "cpu":
    torch.set_num_threads(1)


def start_afresh(monkeypatch):
    """Readies kcd.torch as if newly imported, and lists what it asks to have compiled."""
    from kcd._tracing import fused_operator, mods, plan, program
    from kcd.torch import _dispatch

    asked, real = [], program.compiler_for

    def compiler_for(fields, warn):
        asked.append(fields)
        if DEVICE == "cuda" or "target" in fields:
            return real(fields, warn)
        return lambda: torch_stand_in.StandInKernel(fields)

    if DEVICE == "cpu":
        monkeypatch.setattr(_dispatch, "runs_kernels", lambda tensor: True)
    monkeypatch.setattr(program, "compiler_for", compiler_for)
    monkeypatch.setattr(program, "_programs", {})
    monkeypatch.setattr(plan, "_plans", {})
    monkeypatch.setattr(mods, "_replays", {})
    monkeypatch.setattr(fused_operator, "_plans", {})
    torch.manual_seed(0)
    return asked


@pytest.fixture
def requests(package, monkeypatch):
    yield start_afresh(monkeypatch)
    package.check()


@pytest.fixture
def seeds(monkeypatch):
    """Lists the seed that each forward kernel with dropout is given."""
    from kcd.torch._attention import Kernels

    found, real = [], Kernels.forward

    def forward(kernels, inputs, **outputs):
        if kernels.options.dropout:
            found.append(inputs[-1].clone())
        return real(kernels, inputs, **outputs)

    monkeypatch.setattr(Kernels, "forward", forward)
    return found


def compiled(function, **options):
    torch.compiler.reset()
    # On a CPU, Inductor would spend most of a minute in the C++ compiler.
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    return torch.compile(function, **{"fullgraph": True, "backend": backend} | options)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def exported(function, arguments, shapes=None, **options):
    """The function, once it has been exported, saved and loaded again."""
    shapes, file = shapes and (tuple(shapes),), io.BytesIO()
    program = torch.export.export(
        Calling(function), (*arguments,), dynamic_shapes=shapes, **options
    )
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


def saving(operators, function):
    """The function, under a selective checkpoint that saves these operators' results."""
    contexts = functools.partial(create_selective_checkpoint_contexts, operators)
    return functools.partial(checkpoint, function, use_reentrant=False, context_fn=contexts)


def profiled_names(function):
    """Its result, and kcd's events in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return result, [event.name for event in events if event.name.startswith("kcd::")]


def run_python(*arguments, **variables):
    """In a new process, which finds the package and the tests."""
    paths = {"PYTHONPATH": f"{SOURCE_DIR / 'client/python'}{os.pathsep}{SOURCE_DIR}"}
    subprocess.run([sys.executable, *arguments], env=os.environ | paths | variables, check=True)


def int32(numbers):
    return torch.tensor([*numbers], dtype=torch.int32, device=DEVICE)


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=grad)


def inputs(length=150, keys=None, *, dim=64, heads=(2, 2), dtype=torch.bfloat16, grad=True):
    shapes = [(heads[0], length), *[(heads[1], keys or length)] * 2]
    return [randn(2, *shape, dim, dtype=dtype, grad=grad) for shape in shapes]


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


class LookUps(torch.overrides.TorchFunctionMode):
    """Plain indexing turns a 0-d tensor into a Python number, which vmap cannot do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.__getitem__:
            indices = args[1] if type(args[1]) is tuple else args[1:]
            if all(isinstance(each, torch.Tensor) for each in indices):
                # A gradient is then summed in float64.
                table = args[0].double() if args[0].requires_grad else args[0]
                return torch.ops.aten.index(table, indices).to(args[0].dtype)
        return function(*args, **kwargs or {})


def on_grid(mod, shape, *scores):
    """The mod's value at every position, by PyTorch's own rules: each argument is 0-d."""
    for axis in (3, 2, 1, 0):
        dims = [0 if each == axis else None for each in range(4)]
        mod = torch.vmap(mod, (*[0] * len(scores), *dims))
    with LookUps():
        return mod(*scores, *(torch.arange(size, device=DEVICE) for size in shape))


def reference(
    q, k, v, score_mod=None, mask_mod=None, scale=None, dtype=torch.float64, dropout=None
):
    """Gives out and lse from the whole matrix of scores, with products in `dtype`.

    `dropout` is a seed and a probability.
    """
    k, v = (x.to(dtype).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    wide = torch.promote_types(dtype, torch.float32)
    scores = (q.to(dtype) @ k.mT).to(wide) * (q.shape[3] ** -0.5 if scale is None else scale)
    if score_mod:
        scores = on_grid(score_mod, scores.shape, scores).to(wide)
    if mask_mod:
        scores = scores.masked_fill(~on_grid(mask_mod, scores.shape), -math.inf)
    dead = (scores == -math.inf).all(-1, keepdim=True)
    alive = scores.masked_fill(dead, 0)
    weights = alive.softmax(-1).masked_fill(dead, 0)
    if dropout:
        weights = weights * factors(int(dropout[0]), dropout[1], scores.shape, DEVICE).to(wide)
    out = weights.to(dtype) @ v
    return out, alive.logsumexp(-1).masked_fill(dead[..., 0], -math.inf)


def with_gradients(results, leaves):
    """The results, and then the leaves' gradients for a loss that is the same at each call."""
    generator = torch.Generator(DEVICE).manual_seed(1)
    loss = sum(
        (
            x.nan_to_num(0, 0, 0)
            * torch.randn(x.shape, generator=generator, device=DEVICE).bfloat16()
        ).sum()
        for x in results
    )
    options = {"materialize_grads": True}
    return [*results, *(torch.autograd.grad(loss, leaves, **options) if leaves else ())]


def assert_right(
    results, q, k, v, score_mod=None, mask_mod=None, scale=None, learned=(), dropout=None
):
    """Holds out, perhaps lse, and their gradients to three times plain PyTorch's own error."""
    from tests.gpu.attention_case import assert_as_accurate, largest

    results = [results] if isinstance(results, torch.Tensor) else results
    leaves = [x for x in dict.fromkeys((q, k, v, *learned)) if x.requires_grad]
    actual = with_gradients(results, leaves)
    exact, plain = (
        with_gradients(
            reference(q, k, v, score_mod, mask_mod, scale, dtype, dropout)[: len(results)], leaves
        )
        for dtype in (torch.float64, q.dtype)
    )
    # The exact gradients come rounded to their leaves' dtypes, which costs a second unit.
    magnitude = 2 * max(map(largest, exact[len(results) :][:3]), default=0)
    for position, (mine, *references) in enumerate(zip(actual, exact, plain, strict=True)):
        if position < len(results):
            assert_as_accurate(f"result {position}", mine, *references, times=3)
        else:
            assert_as_accurate(
                f"gradient {position - len(results)}",
                mine.to(q.dtype),
                *references,
                times=3,
                magnitude=max(magnitude, 2 * largest(references[0])),
            )
    return actual
