"""PyTorch's own OpInfo samples through kcd.fuse, on the CPU if there is no GPU.

Each sample and its gradients agree with eager, or it is refused for a reason that this file lists.
Every operation runs in float16 and in one other dtype. On a GPU, or with KCD_TEST_OPINFO=wide, it
runs in five. Each takes a few samples, unless KCD_TEST_OPINFO=all.
"""

import os
import random

import kcd
import pytest
import torch

from tests.gpu.opinfo_support import EVERYTHING, NAMES, assert_outcomes_agree, outcomes, samples_of
from tests.gpu.torch_support import DEVICE

pytest_plugins = ["tests.gpu.torch_support", "tests.gpu.opinfo_support"]
pytestmark = pytest.mark.usefixtures("requests")

WIDE = EVERYTHING or DEVICE == "cuda" or os.environ.get("KCD_TEST_OPINFO") == "wide"
OTHER_DTYPES = [torch.bfloat16, torch.float32, torch.int64, torch.bool]
# Beside those that the backend has too.
MORE = """
    __radd__ __rsub__ __rmul__ __rdiv__ __rmod__ __rpow__ __rand__ __ror__ __rxor__ positive dot
    half bfloat16 double byte int zeros_like ones_like unsqueeze view view_as reshape reshape_as
    flatten unflatten ravel squeeze permute transpose t T mT movedim expand expand_as broadcast_to
    select narrow chunk split unbind tile repeat_interleave __getitem__
"""
# Only these may refuse a sample, and only for this reason.
REFUSALS = {
    "round": "cannot trace `round(decimals=",
    "max": "along a dimension; use `amax`",
    "min": "along a dimension; use `amin`",
    "any": "over no dimensions reduces nothing",
    "all": "over no dimensions reduces nothing",
    "repeat_interleave": "only with one number",
    "gather": "for a mask",
    "__getitem__": "for a mask",
    "nn.functional.pad": "cannot trace `pad(mode=",
    "nn.functional.embedding": "cannot trace `embedding(",
    "narrow": "cannot become a Python number",
    "linalg.vector_norm": "cannot trace `vector_norm(ord=",
    "nn.functional.adaptive_avg_pool2d": "sizes that do not divide",
    "nn.functional.normalize": "cannot trace `normalize(p=",
} | dict.fromkeys(("full_like", "zeros_like", "ones_like"), "alone; move its result to cpu")
# Eager takes a bool for these on a GPU alone, and kcd nowhere.
NO_BOOLS = ("abs", "nn.functional.softsign")


def fused(name, sample):
    """An operator's unbound method would take nothing but a tensor."""
    function = sample.function
    if name.startswith("__"):
        function = lambda x, y: getattr(x, name.replace("div", "truediv"))(y)  # noqa: E731
    return sample._replace(function=kcd.fuse(function))


def runs_and_agrees(name, sample):
    try:
        actual = outcomes(lambda _: [fused(name, sample)()], [sample])
    except kcd.Error as error:
        reason = REFUSALS.get(name)
        # A 0-d tensor on the CPU serves a GPU's kernel only as a number, which has no gradient.
        if any(x.requires_grad and x.device.type != DEVICE for x in sample.tensors()):
            reason = "is on the CPU"
        assert reason and reason in str(error), f"{sample}: {error}"
        return False
    assert_outcomes_agree(actual, [sample])
    return True


@pytest.mark.parametrize("name", NAMES + MORE.split())
def test_samples_agree_with_eager_or_are_refused(op_db, name):
    # A refusal compiles nothing, but may leave too few samples of the rest.
    most = 30 if name in REFUSALS else 2
    found = {
        dtype: samples_of(op_db, name, dtype, most, grad=dtype.is_floating_point)
        for dtype in (torch.float16, *OTHER_DTYPES)
    }
    if name in NO_BOOLS:
        found[torch.bool] = []
    if "avg_pool" in name:
        # Only a CPU averages integers, and kcd refuses to.
        found[torch.int64] = []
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
        assert ran, dtype
        agreed += ran
    print(f"{name}: {agreed} agree, {refused} refused")
