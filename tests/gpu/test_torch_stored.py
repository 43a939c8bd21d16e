"""Exported programs of earlier versions load in a new process, and have eager's gradients."""

import kcd.torch  # noqa: F401
import pytest
import torch
from torch.export.passes import move_to_device_pass

from tests.gpu.torch_support import (
    DEVICE,
    assert_right,
    randn,
    run_python,
    start_afresh,
    with_gradients,
)
from tests.support.stored import STORED


def loaded(name):
    program = torch.export.load(STORED / name)
    return move_to_device_pass(program, DEVICE).module()


def differentiate_the_samples():
    """Of kcd, nothing but `import kcd.torch` has run when they are loaded."""
    attention, fused = loaded("attention-1.pt2"), loaded("fused-1.pt2")
    start_afresh(pytest.MonkeyPatch())

    q, k, v = (randn(1, 2, 40, 32, grad=True) for _ in range(3))
    bias = randn(40, grad=True)
    mods = (lambda s, b, h, i, j: s * 0.5 + bias[j]), (lambda b, h, i, j: i + 3 >= j)
    assert_right(attention(q, k, v, bias), q, k, v, *mods, learned=[bias])

    x, weight = leaves = randn(4, 8, grad=True), randn(8, grad=True)
    results = fused(x, weight), (x * weight + 2).softmax(-1) * 1.5
    torch.testing.assert_close(*(with_gradients([each], leaves) for each in results))


def test_stored_programs_load_and_are_differentiated(package):
    run_python("-m", "tests.gpu.test_torch_stored")


if __name__ == "__main__":
    differentiate_the_samples()
