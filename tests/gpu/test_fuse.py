"""kcd.fuse beside the same function in eager PyTorch, on the CPU if there is no GPU."""

import math
import re

import kcd
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.gpu.torch_support import DEVICE, randn

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")


def check(function, *args, **kwargs):
    expected = function(*args, **kwargs)
    torch.testing.assert_close(kcd.fuse(function)(*args, **kwargs), expected, equal_nan=True)


# Of x [6, 6, 8], w [8], g [6, 1] and ids [6, 6]. Equal sizes would hide no misaligned dimension.
FUNCTIONS = {
    "chunks": lambda x, **_: functional.silu(x.chunk(2, -1)[0]) * x[..., 4:],
    "views": lambda g, w, **_: g.T.unsqueeze(2) * w[None, :] + g.view(6, 1, 1),
    "results of three shapes": lambda x, w, g, **_: (x + g > 0, (w * 2).half(), g),
    "rms_norm": lambda x, w, **_: functional.rms_norm(x, [8], w),
    "layer_norm": lambda x, w, **_: functional.layer_norm(x, [8], w, w),
    "softmax": lambda x, **_: [x.softmax(1), functional.log_softmax(x, dim=1)],
    "logsumexp": lambda x, **_: x.masked_fill(x[:, :, :1] > 0, -math.inf).logsumexp(-1),
    "leading dimension dropped": lambda x, **_: (x - x.mean(0)) / x.std(0, unbiased=False),
    "dropped and restored": lambda x, **_: x / x.amax(1)[:, None] + x.sum(1).unsqueeze(-2),
    "reduced and scaled": lambda x, g, **_: x.sum(-1, keepdim=True) * g,
    "two dimensions": lambda x, **_: (torch.var(x, (0, 2)), (x > 0).sum((2, 0), dtype=torch.int32)),
    "all dimensions": lambda x, ids, **_: (x.argmin(), x.half() * 0 + (x > 0).float().sum()),
    "dropped and broadcast": lambda x, **_: x[..., :6] - x.sum(2),
    "different dimensions": lambda x, **_: x.sum(0) + x.amax(2, keepdim=True) - x.mean(),
    "views of results": lambda x, w, **_: (x * w)[1:, ::2].mT.flatten(1)[:, 3],
    "whole rows": lambda x, ids, **_: ((x + 1)[ids], x[:, ids[0]], (x * 2)[ids, :, ids.T]),
    "upsampling": lambda x, **_: functional.interpolate(x[None] * 2, scale_factor=(2, 3)),
    "bits": lambda x, **_: x.view(torch.int32) >> 23,
    "new tensors": lambda x, **_: torch.cat([x, x.new_ones(6, 6, 2)], -1),
    "look-up": lambda x, ids, w, **_: w[ids.unsqueeze(2)] + x[0][ids[:, :, None] - 6, -1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_one_request_with_eagers_shapes_dtypes_and_values(name, requests):
    ids = torch.randint(6, (6, 6), device=DEVICE)
    check(FUNCTIONS[name], x=randn(6, 6, 8), w=randn(8), g=randn(6, 1), ids=ids)
    assert len(requests) == 1


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_a_view_of_an_argument_takes_all_that_the_argument_does():
    mask, two = on_device([True, False, False, True], torch.bool), torch.tensor(2)
    for function in (
        lambda x: (
            x[:, :4].view(torch.int32) + x.detach().T.mT.chunk(3, 1)[1].view(torch.int32)[0, 0]
        ),
        lambda x: x[:, :3].contiguous()[mask] * 2,
        lambda x: x.t()[np.array([0, 1])] + x[1:][[]].sum() + x[0][True][0, :4],
        lambda x: x[1:][[[0, 1], [1, 2]]] * 2,
        lambda x: x.select(0, two) + x.view(two, -1).unsqueeze(two),
    ):
        check(function, randn(4, 6))
    check(lambda x: x.view(-1) * 2, randn(*[2] * 9))


def test_a_result_is_contiguous_or_channels_last_where_eagers_is():
    x, image = randn(4, 6), randn(2, 6, 4, 4).to(memory_format=torch.channels_last)
    for function in (
        lambda x, _: x.t().reshape(3, 8) * 2,
        lambda x, _: x.t().reshape(3, 2, 4) * 2,
        lambda x, _: torch.cat([x.t(), x.t()]),
        lambda x, _: x.t().repeat(2, 1),
        lambda x, _: (x * 2).t().contiguous(),
        lambda _, image: torch.cat([image, -image], 1),
        lambda _, image: functional.interpolate(image, scale_factor=2),
        lambda _, image: image.flatten(2) * 2,
    ):
        assert_close(kcd.fuse(function)(x, image), function(x, image), check_stride=True)


def on_device(values, dtype):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def test_a_value_that_becomes_0_d_or_stops_being_so_promotes_as_in_eager():
    x, y = on_device([1, 0.5], torch.bfloat16), on_device([1.001, 0], torch.float32)
    check(lambda x, y: (x >= y.amax(), torch.ge(x, y.amax())), x, y)
    check(lambda x, s: (s * 2).unsqueeze(0) * x, x, y[0])
    check(lambda x, s: x.sum(0, keepdim=True) * s, x[0], y[0])
    small, large = on_device([200, 3], torch.uint8), on_device([250, 50], torch.int64)
    check(lambda x, y: ((x + y.sum()).float(), x / y.sum()), small, large)


@pytest.mark.filterwarnings("ignore:Implicit dimension")
def test_unusual_arguments_mean_what_they_do_in_eager():
    x = randn(4, 8)
    check(lambda x: (functional.softmax(x), functional.log_softmax(x)), x)
    check(lambda x: x.sum(np.int64(0)), x)
    shrinks = (functional.hardshrink, functional.softshrink, functional.tanhshrink)
    check(lambda x: [functional.threshold(x, 0.1, 2.0), *(each(x) for each in shrinks)], x)
    whole = on_device([16777217, 123456789, 5], torch.int64)
    check(lambda i: i.masked_fill(i == 5, -1e9), whole)
    for function, words in [
        (lambda x: (x > 0).any(dim=()), "reduces nothing"),
        (lambda x: x.max(np.int64(0)), "use `amax`"),
        (lambda x: torch.ones_like(x, device="meta"), "alone"),
        (lambda x: torch.ones_like(x, requires_grad=True), "gets no gradient"),
        (lambda x: x[0][(x[1] > 0).byte()], "for a mask"),
        (lambda x: (x + 1).to("meta"), "alone"),
    ]:
        with pytest.raises(kcd.Error, match=words):
            kcd.fuse(function)(x)


def test_an_activation_truncates_its_parameters_for_integers():
    def both(i, low, high):
        return functional.threshold(i, low, high), functional.hardtanh(i, low, high)

    i, x = on_device([-3, -1, 0, 2, 100], torch.int8), on_device([-1.5, 7.5], torch.float32)
    check(lambda i: functional.hardtanh(i), i)
    check(both, i, x[0], x[1])
    check(lambda i, x: both(i, x.amin(), x.amax()), i, x.repeat(3)[:5])
    check(lambda i, x: functional.hardtanh(i, 2, x.amax()), i, x.repeat(3)[:5])
    # A number that keeps changing becomes a scalar of the kernel.
    for step in range(4):
        check(both, i, -0.5 - step, 2.5 + step)
    with pytest.raises(kcd.Error, match="does not fit int8"):
        kcd.fuse(both)(i, 300.5, 301.5)
        kcd.check()


@pytest.mark.parametrize(
    "function",
    [
        lambda i, n: functional.hardtanh(i, n.amax(), n.sum()),
        lambda i, n: functional.hardtanh(i, n[0], n[0]),
        lambda i, n: functional.threshold(i, n.amax(), 1),
        lambda i, n: functional.threshold(i, 1, n.amax() + 0.5),
        lambda i, n: torch.add(i, i, alpha=n.amax()),
        lambda i, n: i.masked_fill(i > 0, n.amax()),
    ],
)
def test_a_computed_parameter_that_does_not_fit_is_an_error_as_in_eager(function):
    i = on_device([-3, 50], torch.int8)
    check(function, i, on_device([2, 1], torch.int64))
    for each in (function, kcd.fuse(function)):
        with pytest.raises((RuntimeError, kcd.Error), match=r"overflow|outside|does not fit int8"):
            each(i, on_device([300, 1], torch.int64))
            kcd.check()


@pytest.mark.parametrize(
    "function",
    [
        lambda i: functional.threshold(i, 300, 1),
        lambda i: functional.hardtanh(i, 300, 400),
        lambda i: torch.add(i, i, alpha=0.5),
        lambda i: torch.rsub(i, 1, alpha=2.0),
        lambda i: torch.full_like(i, 300),
        lambda i: i.softmax(0),
    ],
)
def test_what_eager_refuses_for_integers_is_refused(function):
    i = on_device([-3, 50], torch.int8)
    with pytest.raises(RuntimeError):
        function(i)
    with pytest.raises(kcd.Error, match=f"test_fuse.py, line {function.__code__.co_firstlineno}"):
        kcd.fuse(function)(i)


def test_a_captured_tensor_may_have_a_name_that_the_trace_uses():
    t1, t0, v0, f0, n0, i0, out0 = torch.arange(1.0, 8, device=DEVICE)[:, None].exp()
    fused = kcd.fuse(lambda x, n: x + n * t1 - 2 * t0 + v0 / f0 - n0 * i0 + out0)
    for number in (0.5, 1.5):
        x = randn(4)
        torch.testing.assert_close(fused(x, number), fused.__wrapped__(x, number))


def test_new_sizes_numbers_and_captures_stop_costing_compiles_and_are_never_stale(requests):
    state = {}

    def shifted(x, gain):
        return x * gain + state["bias"] - state["step"]

    for step in range(10):
        state.update(bias=randn(16), step=step)
        check(shifted, randn(3 + step, 16), gain=0.5 + step)
    assert len(requests) == 2


def test_a_function_that_reads_pytorchs_state_is_traced_at_every_call():
    fused = kcd.fuse(lambda x: x + torch.is_grad_enabled())
    for enabled in (True, False):
        with torch.set_grad_enabled(enabled):
            assert fused(torch.zeros(1, device=DEVICE)).item() == enabled


def test_methods_lists_and_nested_fused_functions_work(requests):
    double = kcd.fuse(lambda x: 2 * x)

    class Scale(torch.nn.Linear):
        @kcd.fuse
        def forward(self, parts):
            return sum(map(double, parts)) * self.bias

    layer, parts = Scale(1, 8, device=DEVICE), [randn(4, 8), randn(8)]
    with torch.no_grad():
        torch.testing.assert_close(layer(parts), 2 * sum(parts) * layer.bias)
        compiled = torch.compile(layer, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(parts), layer(parts))
    assert len(requests) == 1
    layer(parts).sum().backward()
    torch.testing.assert_close(layer.bias.grad, 2 * sum(parts).sum(0))


def in_place(x): x += 1; return x  # noqa: E702  # fmt: skip


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.dot(x), "dot product only of two rows"),
        (lambda x: x.cumprod(0), "cannot trace `cumprod`"),
        (lambda x: x.relu_(), "use `relu`, which is not in place"),
        (in_place, "write x = x + y"),
        (lambda x: x if x.sum() > 0 else -x, "use torch.where"),
        (lambda x: x - x[:3], "the shapes [4, 4] and [3, 4], which do not broadcast"),
        (lambda x: (x + 1)[x > 0], "for a mask"),
        (lambda x: (x + 1)[[[0], [1]]], "write a tuple, or a tensor"),
        (lambda x: x[x.argmax() :], "cannot become a Python number"),
        (lambda x: torch.embedding(x, x.long()), "cannot trace `embedding`"),
        (lambda x: (x + 1).view(torch.int32), "only an argument can be viewed as another dtype"),
        (lambda x: functional.pad(x, (4, 1), "reflect"), "cannot reflect 4 elements"),
        (lambda x: functional.interpolate(x[None], scale_factor=1.5), "by whole factors"),
        (lambda x: {"out": x}, "this gives a dict"),
    ],
)
def test_what_cannot_be_fused_is_refused_at_its_line(function, message):
    line = function.__code__.co_firstlineno
    with pytest.raises(kcd.Error, match=f"test_fuse.py, line {line}: .*{re.escape(message)}"):
        kcd.fuse(function)(randn(4, 4))
