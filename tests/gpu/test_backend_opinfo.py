"""PyTorch's own OpInfo samples under torch.compile(backend="kcd"), beside eager.

A few run by default. KCD_TEST_OPINFO=all runs every sample of every operation, in four dtypes.
"""

import random

import kcd.torch
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.gpu.backend_support import compiled, kernels
from tests.gpu.opinfo_support import EVERYTHING, NAMES
from tests.gpu.torch_support import DEVICE

pytest_plugins = ["tests.gpu.backend_support", "tests.gpu.opinfo_support"]
pytestmark = pytest.mark.usefixtures("backend")

QUICK = {
    "float32": "add div clamp var argmax nn.functional.layer_norm",
    "bfloat16": "lt softmax nn.functional.gelu",
    "int64": "remainder sum",
    "bool": "where any",
}
CASES = [
    (name, dtype)
    for dtype, names in QUICK.items()
    for name in (NAMES if EVERYTHING else names.split())
]


def assert_agrees(actual, expected, precise, where):
    """A 16-bit result may instead agree with float64's, since kcd rounds less often than eager."""
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda m: f"{where}: {m}")
    except AssertionError:
        if expected.dtype != torch.bfloat16:
            raise
        assert actual.dtype == expected.dtype, where
        torch.testing.assert_close(
            actual, precise.bfloat16(), equal_nan=True, msg=lambda m: f"{where}: {m}"
        )


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_samples_agree_with_eager(op_db, name, dtype):
    dtype = getattr(torch, dtype)
    named = [op for op in op_db if op.name == name]
    assert named
    calls = [
        (op.op, (sample.input, *sample.args), sample.kwargs)
        for op in named
        if op.supports_dtype(dtype, DEVICE)
        for sample in op.sample_inputs(DEVICE, dtype)
    ]
    if not calls:
        pytest.skip("PyTorch has no such samples")
    if not EVERYTHING:
        calls = random.Random(0).sample(calls, min(len(calls), 5))

    # One graph for them all, so that their kernels compile side by side.
    def run(calls):
        return [function(*args, **kwargs) for function, args, kwargs in calls]

    fast = compiled(run, dynamic=False)
    wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.dtype == dtype else x, calls)
    expected = run(calls)
    precise = run(wide) if dtype == torch.bfloat16 else expected
    for (_, args, kwargs), *results in zip(calls, fast(calls), expected, precise, strict=True):
        where = tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (args, kwargs))
        for each in zip(*map(tree_leaves, results), strict=True):
            assert_agrees(*each, where)
    if dtype == torch.float32 and name != "float":
        assert kernels(kcd.torch.explain(fast, calls))
