"""PyTorch's own OpInfo samples under torch.compile(backend="kcd"), beside eager.

Every operation runs in float16, with its gradients, and some run in other dtypes. On a GPU, or with
KCD_TEST_OPINFO=wide, every operation runs in five dtypes. Each takes a few samples, unless
KCD_TEST_OPINFO=all.
"""

import os

import kcd.torch
import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.gpu.backend_support import compiled
from tests.gpu.opinfo_support import EVERYTHING, NAMES, assert_agrees, samples_of
from tests.gpu.torch_support import DEVICE

pytest_plugins = ["tests.gpu.backend_support", "tests.gpu.opinfo_support"]
pytestmark = pytest.mark.usefixtures("backend")

CHOSEN = {
    "float16": " ".join(NAMES),
    "float32": "add div clamp var argmax nn.functional.layer_norm",
    "bfloat16": "lt softmax nn.functional.gelu",
    "int64": "remainder sum",
    "bool": "where any",
}
WIDE = EVERYTHING or DEVICE == "cuda" or os.environ.get("KCD_TEST_OPINFO") == "wide"
CASES = [(x, dtype) for dtype, names in CHOSEN.items() for x in (NAMES if WIDE else names.split())]

# These lists are floors: every other operation of floats must have a kernel in that pass.
NOT_FOR_FLOATS = {name for name in NAMES if name.startswith("bitwise_")}
NO_GRADIENT = """
    floor_divide eq ne lt le gt ge isnan isinf isfinite signbit logical_and logical_or logical_xor
    logical_not long bool argmax argmin any all full_like
"""
# A view does for the first few, and PyTorch has an operator that kcd does not fuse for the rest.
NO_BACKWARD_KERNEL = """
    clone float frac cat sum sgn logsigmoid mish relu6 leaky_relu elu celu selu softplus hardtanh
    hardsigmoid hardswish threshold hardshrink softshrink
"""


def run(samples):
    """One graph for them all, so that their kernels compile side by side."""
    return [function(*args, **kwargs) for function, args, kwargs in samples]


def outcomes(function, samples):
    """For each sample, its results and the gradients of its inputs."""
    results = [tree_leaves(each) for each in function([tuple(each) for each in samples])]
    leaves = [[x for x in each.tensors() if x.requires_grad] for each in samples]
    ends = [x for each in results for x in each if x.requires_grad]
    if not ends:
        return [(each, []) for each in results]
    # Sixteenths are the same numbers in every dtype.
    seeds = [
        (torch.arange(x.numel(), device=x.device) % 7 / 8 - 0.3125).view(x.shape).to(x.dtype)
        for x in ends
    ]
    found = iter(torch.autograd.grad(ends, tree_leaves(leaves), seeds, materialize_grads=True))
    return [(each, [next(found) for _ in its]) for each, its in zip(results, leaves, strict=True)]


def assert_gradient_agrees(actual, expected, precise, where):
    """It may instead be about as near float64's as eager's is, over the whole tensor.

    A gradient's formula can magnify the last bit of a result, in which kcd and eager may differ,
    and the sum that undoes a broadcast can cancel.
    """
    if actual.numel() and (actual.dtype, actual.shape) == (expected.dtype, expected.shape):
        mine, theirs = ((each - precise).abs().max() for each in (actual, expected))
        # The second term counts only in float32, and is PyTorch's own tolerance for it.
        if theirs.isfinite() and mine <= max(2 * theirs, 1.3e-6 * precise.abs().max()):
            return
    assert_agrees(actual, expected, precise, where)


def compare(samples):
    """Gives what the samples have put to the test."""
    fast = compiled(run, dynamic=False)
    actual, expected = (outcomes(each, samples) for each in (fast, run))
    precise = outcomes(run, [each.in_float64() for each in samples])
    for sample, *found in zip(samples, actual, expected, precise, strict=True):
        for at, each in enumerate(zip(*(results for results, _ in found), strict=True)):
            assert_agrees(*each, f"result {at} of {sample}")
        for at, each in enumerate(zip(*(gradients for _, gradients in found), strict=True)):
            assert_gradient_agrees(*each, f"gradient {at} of {sample}")
    explanation = kcd.torch.explain(fast, [tuple(each) for each in samples])
    tested = {f"a {kernel['pass']} kernel" for kernel in explanation["kernels"]}
    return tested | {"a gradient" for _, gradients in actual if gradients}


def floor_for(name, dtype):
    if not dtype.is_floating_point or (name, dtype) == ("float", torch.float32):
        return set()
    # There its second result is empty, so PyTorch runs it.
    if (name, DEVICE) == ("nn.functional.logsigmoid", "cuda"):
        return {"a gradient"}
    if name in NO_GRADIENT.split():
        return {"a forward kernel"}
    if name.rpartition(".")[2] in NO_BACKWARD_KERNEL.split():
        return {"a forward kernel", "a gradient"}
    return {"a forward kernel", "a gradient", "a backward kernel"}


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_samples_and_their_gradients_agree_with_eager(op_db, name, dtype):
    few = 5 if name in CHOSEN[dtype].split() and dtype != "float16" else 2
    dtype = getattr(torch, dtype)
    floor, tested = floor_for(name, dtype), set()
    # The first few may all have what kcd does not fuse, such as class weights.
    for most in (few, 6, 18):
        samples = samples_of(op_db, name, dtype, most, grad=dtype.is_floating_point)
        if not samples:
            assert not dtype.is_floating_point or name in NOT_FOR_FLOATS
            pytest.skip("PyTorch has no such samples")
        tested |= compare(samples)
        if floor <= tested:
            return
    pytest.fail(f"no sample had {' or '.join(floor - tested)}")
