"""kcd.fuse where only eager's rounding to 16 bits keeps a value in range."""

import math

import kcd
import pytest
import torch
from torch.nn import functional

from tests.gpu.torch_support import DEVICE

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")
narrow = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])

SELECTIONS = {
    "clamp": lambda x: x.clamp(min=0.3),
    "clip": lambda x: x.clip(0.3, 0.9),
    "clamp_max": lambda x: (x + 2).clamp_max(0.3),
    "where": lambda x: torch.where(x > 0, x, 0.3),
    "hardtanh": lambda x: functional.hardtanh(x, 0.3, 0.9),
    "threshold": lambda x: functional.threshold(x, 0.5, 0.3),
    "masked_fill": lambda x: x.masked_fill(x <= 0, 0.3),
}


def on_device(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def check(function, *args):
    torch.testing.assert_close(kcd.fuse(function)(*args), function(*args))


def assert_zero(function, *args):
    assert kcd.fuse(function)(*args).count_nonzero() == 0


@narrow
@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selected_number_is_eagers(name, dtype):
    select, x = SELECTIONS[name], on_device([0, -1], dtype)
    check(lambda x: (select(x) - 0.3) * 1024, x)
    check(lambda x: ((select(x) - 0.3).sqrt(), ((select(x) - 0.3) * 10).floor()), x)


@narrow
def test_a_converted_operand_divides_itself_exactly(dtype):
    x, n, s = on_device([3000], dtype), on_device([2051]), on_device(0.3)
    for finish in (torch.sqrt, torch.neg):
        assert_zero(lambda x, n, f=finish: f(1 - x.minimum(n) / n), x, n)
        assert_zero(lambda x, n, f=finish: f(1 - x.clamp(max=n) / n), x, n)
        assert_zero(lambda x, s, f=finish: f(1 - x.minimum(s) / s), x, s)
        assert_zero(lambda n, f=finish: f(1 - n.to(dtype) / n), n)
        assert_zero(lambda y, f=finish: f(1 - y.to(dtype) / y.amax()), on_device([0.3, 0.3]))


@narrow
def test_a_difference_under_a_root_is_rounded_as_in_eager(dtype):
    assert_zero(lambda x: (1 - x / 0.3).sqrt(), on_device([0.3], dtype))
    generator = torch.Generator().manual_seed(0)
    a = torch.randn(2000, 1, generator=generator).to(DEVICE, dtype).repeat(1, 7)
    assert_zero(lambda a: ((a * 0.3).amax(-1) - (a * 0.3).mean(-1)).sqrt(), a)

    def sine(a, b):
        cosine = (a * b).sum(-1) / ((a * a).sum(-1).sqrt() * (b * b).sum(-1).sqrt())
        return (1 - cosine**2).sqrt()

    # The sum of two squares is the same in any order.
    a = (torch.rand(2000, 2, generator=generator) + 0.5).to(DEVICE, dtype)
    finite = sine(a, a).isfinite()
    assert finite.any() and kcd.fuse(sine)(a, a.clone())[finite].isfinite().all()


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, eager takes these powers for roots")
def test_a_float16_power_of_minus_infinity_is_eagers():
    x = on_device([-math.inf, 4], torch.float16)
    results = kcd.fuse(lambda x: (x**-0.5, x.pow(0.5)))(x)
    assert [each.tolist() for each in results] == [[0, 0.5], [math.inf, 2]]


def test_a_product_with_alpha_may_overflow_against_an_infinity():
    x, y = on_device([torch.finfo(torch.float32).max]), on_device([math.inf])
    assert kcd.fuse(lambda x, y: torch.rsub(x, y, alpha=2))(x, y).item() == math.inf


def test_a_negative_alpha_or_fill_wraps_in_uint8():
    i, j = on_device([0, 1, 200], torch.uint8), on_device([1, 1, 7], torch.uint8)
    assert kcd.fuse(lambda i, j: torch.add(i, j, alpha=-1))(i, j).tolist() == [255, 0, 193]
    assert kcd.fuse(lambda i: i.masked_fill(i > 0, -1))(i).tolist() == [0, 255, 255]
