"""PyTorch's own OpInfo samples through kcd.fuse, on the CPU if there is no GPU.

Each sample agrees with eager, or is refused for a reason that this file lists. Every operation runs
in float16 and in one other dtype. On a GPU, or with KCD_TEST_OPINFO=wide, it runs in five. Each
takes a few samples, unless KCD_TEST_OPINFO=all.
"""

import os
import random

import kcd
import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.gpu.opinfo_support import EVERYTHING, NAMES, assert_agrees, samples_of
from tests.gpu.torch_support import DEVICE

pytest_plugins = ["tests.gpu.torch_support", "tests.gpu.opinfo_support"]
pytestmark = pytest.mark.usefixtures("requests")

WIDE = EVERYTHING or DEVICE == "cuda" or os.environ.get("KCD_TEST_OPINFO") == "wide"
OTHER_DTYPES = [torch.bfloat16, torch.float32, torch.int64, torch.bool]
# Beside those that the backend has too.
MORE = """
    __radd__ __rsub__ __rmul__ __rdiv__ __rmod__ __rpow__ __rand__ __ror__ __rxor__ positive dot
    half bfloat16 double byte int zeros_like ones_like unsqueeze
"""
# kcd.fuse lacks these, and must refuse every sample.
LACKING = """
    addcdiv cat var_mean std_mean nn.functional.prelu nn.functional.nll_loss
    nn.functional.cross_entropy
"""
# Only these others may refuse a sample, and only for this reason.
REFUSALS = {
    "round": "has no parameter `decimals`",
    "max": "along a dimension; use `amax`",
    "min": "along a dimension; use `amin`",
    "any": "over no dimensions reduces nothing",
    "all": "over no dimensions reduces nothing",
} | dict.fromkeys(("full_like", "zeros_like", "ones_like"), "alone; move its result to cpu")
# Eager takes a bool for these on a GPU alone, and kcd nowhere.
NO_BOOLS = ("abs", "nn.functional.softsign")


def fused(name, sample):
    """An operator's unbound method would take nothing but a tensor."""
    function = sample.function
    if name.startswith("__"):
        function = lambda x, y: getattr(x, name.replace("div", "truediv"))(y)  # noqa: E731
    return sample._replace(function=kcd.fuse(function))


def assert_drops_no_gradient(name, sample):
    """A call may go through only if eager's result has no gradient either."""
    sample = sample.mapped(lambda x: x.detach().requires_grad_(x.is_floating_point()))
    try:
        fused(name, sample)()
    except kcd.Error as error:
        # A 0-d tensor on the CPU serves a GPU's kernel only as a number, which has no gradient.
        is_elsewhere = any(x.device.type != DEVICE for x in sample.tensors())
        assert ("is on the CPU" if is_elsewhere else "requires a gradient") in str(error), sample
    else:
        assert not any(each.requires_grad for each in tree_leaves(sample())), sample


def runs_and_agrees(name, sample):
    try:
        actual = tree_leaves(fused(name, sample)())
    except kcd.Error as error:
        reason = "cannot trace" if name in LACKING.split() else REFUSALS.get(name)
        assert reason and reason in str(error), f"{sample}: {error}"
        return False
    expected = tree_leaves(sample())
    is_16_bit = any(each.dtype in (torch.float16, torch.bfloat16) for each in expected)
    precise = tree_leaves(sample.in_float64()()) if is_16_bit else expected
    for at, each in enumerate(zip(actual, expected, precise, strict=True)):
        assert_agrees(*each, f"result {at} of {sample}")
    assert_drops_no_gradient(name, sample)
    return True


@pytest.mark.parametrize("name", NAMES + MORE.split())
def test_samples_agree_with_eager_or_are_refused(op_db, name):
    # A refusal compiles nothing, but may leave too few samples of the rest.
    most = 30 if name in REFUSALS else 2
    found = {x: samples_of(op_db, name, x, most) for x in (torch.float16, *OTHER_DTYPES)}
    if name in NO_BOOLS:
        found[torch.bool] = []
    if name == "__rmod__":
        # An integer's remainder by zero is a fault, and any number at all in eager.
        for dtype in (torch.int64, torch.bool):
            found[dtype] = [
                each.mapped(lambda x: x.masked_fill(x == 0, 1)) for each in found[dtype]
            ]
    others = [dtype for dtype in OTHER_DTYPES if found[dtype]]
    assert others
    chosen = others if WIDE else [random.Random(name).choice(others)]
    agreed = refused = 0
    for dtype in [torch.float16] * bool(found[torch.float16]) + chosen:
        ran = 0
        for sample in found[dtype]:
            is_right = runs_and_agrees(name, sample)
            ran, refused = ran + is_right, refused + (not is_right)
            if ran == 2 and not EVERYTHING:
                break
        assert (ran == 0) == (name in LACKING.split()), dtype
        agreed += ran
    print(f"{name}: {agreed} agree, {refused} refused")
