"""PyTorch's own OpInfo samples under torch.compile(backend="kcd"), beside eager.

Every operation runs in float16, with its gradients, and some run in other dtypes. On a GPU, or with
KCD_TEST_OPINFO=wide, every operation runs in five dtypes. Each takes a few samples, unless
KCD_TEST_OPINFO=all.
"""

import os

import kcd.torch
import pytest
import torch

from tests.gpu.backend_support import compiled
from tests.gpu.opinfo_support import (
    EVERYTHING,
    NAMES,
    assert_outcomes_agree,
    outcomes,
    run,
    samples_of,
)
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
# A view does for the first few. The last two have an operator that kcd does not fuse.
NO_BACKWARD_KERNEL = "float frac cat stack sum sgn threshold max_pool3d"


def compare(samples):
    """Gives what the samples have put to the test."""
    fast = compiled(run, dynamic=False)
    actual = outcomes(fast, samples)
    assert_outcomes_agree(actual, samples)
    explanation = kcd.torch.explain(fast, [tuple(each) for each in samples])
    print(*explanation["left_to_pytorch"], sep="\n")
    tested = {f"a {kernel['pass']} kernel" for kernel in explanation["kernels"]}
    return tested | {"a gradient" for _, gradients in actual if gradients}


def floor_for(name, dtype):
    if not dtype.is_floating_point or (name, dtype) == ("float", torch.float32):
        return set()
    # A view of an input takes no kernel in either pass, and PyTorch is left a plain copy.
    if name in ("unfold", "clone"):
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
            assert not dtype.is_floating_point or name in NOT_FOR_FLOATS or "pool3d" in name
            pytest.skip("PyTorch has no such samples")
        tested |= compare(samples)
        if floor <= tested:
            return
    pytest.fail(f"no sample had {' or '.join(floor - tested)}")
