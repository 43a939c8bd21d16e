"""torch.compile(backend="kcd") honours or refuses whatever PyTorch attaches to a call."""

import kcd.torch
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.backend_support import assert_same, compiled, kernels
from tests.gpu.torch_support import DEVICE, randn

pytest_plugins = ["tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("backend")


def second_half(x):
    return x.chunk(2, -1)[1] * 2


def test_a_gradient_may_be_lazily_zero_or_negated():
    x = randn(1, grad=True)
    fast = compiled(lambda x: x * 2)
    assert torch.autograd.grad(fast(x).sgn(), x)[0].item() == 0
    assert torch.autograd.grad(torch.complex(x.detach(), fast(x)).conj().imag, x)[0].item() == -2
    negated = torch.full([1], 1j, device=DEVICE).conj().imag
    assert torch.autograd.grad(fast(x), x, negated)[0].item() == -2


LAZY = {
    "zero": lambda x: torch._efficientzerotensor(x.shape, device=DEVICE),
    "negated": lambda x: x._neg_view(),
}


@pytest.mark.parametrize("kind", LAZY)
@pytest.mark.parametrize("first", [False, True])
def test_an_input_may_be_lazily_zero_or_negated(kind, first):
    def function(x, y):
        return second_half(x) + y[:, :3], x.exp().sum(1)

    fast, (x, y) = compiled(function), randn(2, 4, 6)
    for each in (LAZY[kind](x), x)[:: 1 if first else -1]:
        assert_same(fast(each, y), function(each, y))


@torch.library.custom_op("kcd_tests::lazily", mutates_args=())
def lazily(x: torch.Tensor, kind: str) -> torch.Tensor:
    return LAZY[kind](x.clone()).expand(3, -1)


lazily.register_fake(lambda x, kind: torch.empty_like(x).expand(3, -1))


@pytest.mark.parametrize("kind", LAZY)
def test_an_operator_may_give_a_lazy_broadcast_unannounced(kind):
    x = randn(5)
    expected = (0 * x if kind == "zero" else -x).expand(3, -1) + 1
    torch.testing.assert_close(compiled(lambda x: lazily(x, kind) + 1)(x), expected)


@pytest.mark.parametrize("size", [0, 64])
@pytest.mark.parametrize("options", [None, {"strict": True}])
def test_an_input_whose_storage_was_shrunk_is_an_error(size, options):
    fast, x = compiled(second_half, options=options), randn(64, 1024)
    assert_same(fast(x), second_half(x))
    x.untyped_storage().resize_(size)
    with pytest.raises(kcd.Error, match="storage"):
        fast(x)


def test_a_saved_tensor_that_was_freed_before_the_backward_pass_is_an_error():
    x = randn(64, 1024, grad=True)
    loss = compiled(lambda x: x.sin().sum())(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(kcd.Error, match="storage"):
        loss.backward()


def test_a_gradient_with_no_memory_is_an_error():
    x = randn(4, 6, grad=True)
    result = compiled(lambda x: x.flip(0) * 2)(x)
    with FakeTensorMode():
        fake = torch.empty(4, 6, device=DEVICE)
    with pytest.raises((kcd.Error, RuntimeError), match="Fake"):
        torch.autograd.grad(result, x, fake, retain_graph=True)
    with pytest.raises(kcd.Error, match="memory"):
        torch.autograd.grad(result, x, randn(3, 4, 6), is_grads_batched=True)


def test_a_wrapper_subclass_is_taken_apart():
    fast, a, b = compiled(second_half), randn(4, 6), randn(4, 6)
    result = fast(TwoTensor(a, b))
    assert_same((result.a, result.b), (second_half(a), second_half(b)))
    assert kernels(kcd.torch.explain(fast, TwoTensor(a, b)))


def test_a_fake_tensor_gives_a_fake_result():
    fast = compiled(second_half, fullgraph=False)
    fast(randn(4, 6))
    with FakeTensorMode():
        x = torch.empty(5, 6, device=DEVICE)[1:]
        result = fast(x)
    assert (type(result), result.shape) == (type(x), (4, 3))


def test_a_forward_mode_tangent_is_carried_through():
    fast, (x, tangent) = compiled(lambda x: x.sin() * 2), randn(2, 5)
    assert kernels(kcd.torch.explain(fast, x))
    with forward_ad.dual_level():
        result = fast(forward_ad.make_dual(x, tangent))
        torch.testing.assert_close(forward_ad.unpack_dual(result).tangent, x.cos() * tangent * 2)
    assert kernels(kcd.torch.explain(fast, x))


def test_a_dispatch_mode_sees_every_operator_of_a_backward_pass():
    class Doubled(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            return result * 2 if operator is torch.ops.aten.cos.default else result

    x = randn(5, grad=True)
    loss = compiled(lambda x: x.sin().sum())(x)
    with Doubled():
        loss.backward()
    torch.testing.assert_close(x.grad, x.cos() * 2)


def test_a_trace_of_a_backward_pass_serves_other_gradients():
    x, (first, second) = randn(5, grad=True), randn(2, 5)
    result = compiled(lambda x: x.sin())(x)
    traced = make_fx(lambda seed: torch.autograd.grad(result, x, seed)[0])(first)
    torch.testing.assert_close(traced(second), x.cos() * second)
