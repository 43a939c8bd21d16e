"""Whatever PyTorch attaches to a call or a tensor is honoured or refused, and never dropped."""

import kcd
import pytest
import torch
from kcd.torch import BlockMask, create_block_mask, flex_attention
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.gpu.torch_support import (
    DEVICE,
    assert_right,
    causal,
    inputs,
    needs_gpu,
    randn,
)

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")

TRACERS = {
    "make_fx": lambda function, *args: make_fx(function)(*args),
    "make_fx, before dispatch": lambda function, *args: make_fx(function, pre_dispatch=True)(*args),
    "make_fx, fake": lambda function, *args: make_fx(function, tracing_mode="fake")(*args),
}
each_tracer = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)


def second_half(x):
    return x.chunk(2, -1)[1] * 2


@pytest.fixture
def fused():
    """It has run, so that each test meets the path of a warm call too."""
    function = kcd.fuse(second_half)
    function(randn(4, 16))
    return function


@pytest.fixture
def kernel():
    made = kcd.compile(
        {
            "target": "host" if DEVICE == "cpu" else "",
            "tensors": [{"name": "x", "dtype": "float32", "shape": [4, 8]}],
            "pointwise": {"code": "out = x * 2", "outputs": ["out"]},
        }
    )
    made(x=randn(4, 16)[:, 8:])
    return made


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return -result if function.__name__ == "mul" else result


def test_a_fused_function_carries_a_tangent(fused):
    x, tangent = randn(2, 4, 16)
    with forward_ad.dual_level():
        out = forward_ad.unpack_dual(fused(forward_ad.make_dual(x, tangent)))
        scaled = kcd.fuse(lambda y: y * scale)
        scale = forward_ad.make_dual(torch.tensor(2.0), torch.tensor(1.0))
        assert torch.equal(forward_ad.unpack_dual(scaled(x)).tangent, x)
    assert torch.equal(out.tangent, second_half(tangent))
    assert torch.equal(torch.func.jvp(fused, (x,), (tangent,))[1], second_half(tangent))


def test_a_fused_function_follows_a_transform(fused):
    x = randn(3, 4, 16)
    assert torch.equal(torch.vmap(fused)(x), second_half(x))
    assert torch.equal(torch.func.functionalize(fused)(x), second_half(x))
    assert torch.func.grad(lambda x: fused(x).sum())(x)[0, 0].tolist() == [0] * 8 + [2] * 8


@each_tracer
def test_a_traced_fused_function_takes_other_inputs(fused, trace):
    graph = trace(lambda x: fused(x) + 0, randn(4, 16))
    other = randn(4, 16)
    assert torch.equal(graph(other), second_half(other))


def test_a_fused_function_follows_a_subclass_and_a_function_mode(fused, requests):
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ == "mul":
                raise ZeroDivisionError
            return function(*args, **kwargs or {})

    x, y = randn(4, 16), randn(4, 16)
    assert torch.equal(fused(TwoTensor(x, y)).b, second_half(y))
    assert torch.equal(fused(x.as_subclass(Negating)), -second_half(x))
    with FakeTensorMode() as mode:
        fake = mode.from_tensor(x)
    assert fused(fake).shape == (4, 8)
    with Refusing(), pytest.raises(ZeroDivisionError):
        fused(x)
    # These two change no operator, and so still get a kernel.
    before = len(requests)
    with torch.device(DEVICE):
        kcd.fuse(lambda x: x + 7)(torch.nn.Parameter(x, requires_grad=False))
    assert len(requests) == before + 1


def test_a_fused_function_takes_a_distributed_tensor(fused, tmp_path):
    from torch import distributed
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        x = torch.randn(4, 16)
        sharded = distribute_tensor(x, init_device_mesh("cpu", (1,)), [Shard(0)])
        assert torch.equal(fused(sharded).to_local(), second_half(x))
        with pytest.raises(kcd.Error, match="is a DTensor"):
            kcd.fuse(lambda x: x + sharded)(x)
    finally:
        distributed.destroy_process_group()


def resized(size):
    view = randn(4, 16)[:, 8:]
    view.untyped_storage().resize_(size)
    return view


def fake():
    with FakeTensorMode():
        return torch.empty(4, 16, device=DEVICE)[:, 8:]


WITHOUT_MEMORY = {
    "freed": (lambda: resized(0), "has no memory"),
    "shrunk": (lambda: resized(252), "needs 256 bytes, but its storage was resized to 252"),
    "lazy zero": (lambda: torch._efficientzerotensor(4, 16, device=DEVICE)[:, 8:], "lazy zero"),
    "nested": (lambda: torch.nested.nested_tensor([randn(8)] * 4), "sparse or nested"),
    "sparse": (lambda: randn(4, 8).to_sparse(), "sparse or nested"),
    "compressed": (lambda: randn(4, 8).to_sparse_csr(), "sparse or nested"),
    "fake": (fake, "is a FakeTensor"),
    "wrapper": (lambda: TwoTensor(randn(4, 16), randn(4, 16))[:, 8:], "is a TwoTensor"),
    "subclass": (lambda: randn(4, 16)[:, 8:].as_subclass(Negating), "is a Negating"),
    "functional": (lambda: torch._to_functional_tensor(randn(4, 16)[:, 8:]), "has no memory"),
}


@pytest.mark.parametrize(("make", "message"), WITHOUT_MEMORY.values(), ids=WITHOUT_MEMORY)
def test_a_tensor_that_is_not_its_memory_is_refused_even_after_a_warm_call(kernel, make, message):
    odd, plain = make(), randn(4, 16)[:, 8:]
    for _ in range(2):
        with pytest.raises(kcd.Error, match=f"`x` .*{message}"):
            kernel(x=odd)
        # The first was like the latest call. The second is like an earlier one.
        kernel(x=plain, out=randn(4, 16)[:, 8:])
    with pytest.raises(kcd.Error, match=f"`out` .*{message}"):
        kernel(x=plain, out=odd)
    # PyTorch itself refuses to give a nested tensor's shape.
    with pytest.raises((kcd.Error, RuntimeError), match="Nested" if odd.is_nested else message):
        kcd.fuse(lambda x: x + odd)(plain)


def test_a_kernel_takes_subclasses_that_change_no_operator(kernel):
    class Weight(torch.nn.Parameter):
        pass

    class Tagged(torch.Tensor):
        pass

    x = randn(4, 8)
    for each in (Weight(x), x.as_subclass(Tagged)):
        assert torch.equal(kernel(x=each), x * 2)


def test_a_kernel_refuses_what_would_not_see_it(kernel):
    def run(x):
        return kernel(x=x)

    x = randn(4, 16)[:, 8:]
    with forward_ad.dual_level():
        assert torch.equal(run(x), x * 2)
        with pytest.raises(kcd.Error, match="`x` has a forward-mode tangent"):
            run(forward_ad.make_dual(x, x))
    for trace in TRACERS.values():
        with pytest.raises(kcd.Error, match=r"dispatch mode .* torch.library.custom_op"):
            trace(run, x)
    with pytest.raises(kcd.Error, match="cannot run under vmap"):
        torch.vmap(run)(x[None])

    operator = torch.library.custom_op(
        "kcd_test::double", run, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    assert torch.equal(make_fx(operator)(x)(x + 1), (x + 1) * 2)


@each_tracer
def test_traced_attention_takes_other_inputs(trace):
    def attend(q, k, v, bias, limit):
        mask = create_block_mask(lambda b, h, q, kv: kv < limit, None, None, 150, 150, DEVICE)
        return flex_attention(q, k, v, lambda s, b, h, q, kv: s + bias[kv], mask) + 0

    def arguments(limit):
        return *inputs(grad=False), randn(150), torch.tensor(limit)

    graph = trace(attend, *arguments(150))
    q, k, v, bias, _ = other = arguments(70)
    mods = (lambda s, b, h, q, kv: s + bias[kv]), (lambda b, h, q, kv: kv < 70)
    assert_right(graph(*other), q, k, v, *mods)


def test_attention_trains_under_a_dispatch_mode_and_follows_a_subclass():
    q, k, v = inputs()
    with FlopCounterMode(display=False):
        out = flex_attention(q, k, v)
    assert_right(out, q, k, v)

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    seen, loss = [], flex_attention(q, k, v).float().square().sum()
    expected = torch.autograd.grad(loss, (k, v), retain_graph=True)
    with Listing():
        torch.testing.assert_close(torch.autograd.grad(loss, (k, v)), expected)
    assert "kcd.attention_backward.default" in seen

    first, second = inputs(grad=False), inputs(grad=False)
    both = flex_attention(*map(TwoTensor, first, second))
    assert_right(both.a, *first)
    assert_right(both.b, *second)
    with FakeTensorMode() as mode:
        assert flex_attention(*map(mode.from_tensor, first)).shape == q.shape


@pytest.mark.parametrize("dual", range(5))
def test_attention_refuses_a_tangent(dual):
    tensors = [*inputs(grad=False), randn(150), torch.tensor(0.5)]
    with forward_ad.dual_level():
        tensors[dual] = forward_ad.make_dual(tensors[dual], tensors[dual])
        q, k, v, bias, gain = tensors
        with pytest.raises(kcd.Error, match="has a forward-mode tangent"):
            flex_attention(q, k, v, lambda s, b, h, q, kv: s * gain + bias[kv])


def test_a_warm_backward_pass_refuses_a_tangent():
    q, k, v = inputs()
    out = flex_attention(q, k, v)
    given = torch.ones_like(out)
    torch.autograd.grad(out, q, given, retain_graph=True)
    with forward_ad.dual_level(), pytest.raises(kcd.Error, match="has a forward-mode tangent"):
        torch.autograd.grad(out, q, forward_ad.make_dual(given, given))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_jit_traces_a_fused_function_and_is_refused_the_rest(fused, kernel):
    x, other = randn(2, 4, 16)
    assert torch.equal(torch.jit.trace(lambda x: fused(x) + 0, x)(other), second_half(other))
    for function, example in [(lambda x: kernel(x=x), [x[:, 8:]]), (flex_attention, inputs())]:
        with pytest.raises(kcd.Error, match=r"torch.jit.trace cannot record"):
            torch.jit.trace(lambda *args, function=function: function(*args), example)


@needs_gpu
def test_attention_refuses_freed_memory_after_a_warm_call():
    q, k, v = (x[1:] for x in inputs(grad=False))
    flex_attention(q, k, v)
    v.untyped_storage().resize_(0)
    with pytest.raises(kcd.Error, match="`value` has no memory"):
        flex_attention(q, k, v)


def test_autocast_lowers_float32_and_not_float64(requests):
    with torch.autocast(DEVICE, torch.bfloat16):
        assert flex_attention(*inputs(dtype=torch.float32)).dtype is torch.bfloat16
        if DEVICE == "cpu":
            assert flex_attention(*inputs(dtype=torch.float64)).dtype is torch.float64
        else:
            with pytest.raises(kcd.Error, match="float64"):
                flex_attention(*inputs(dtype=torch.float64))


def test_a_gradient_that_is_zero_or_negated_lazily_is_taken():
    leaves = inputs()
    flex_attention(*leaves).sgn().sum().backward()
    assert not any(x.grad.any() for x in leaves)
    out, lse = flex_attention(*leaves, return_lse=True)
    seeds = torch.randn_like(out), torch.randn_like(lse)
    lazy = torch.autograd.grad((out, lse), leaves, [x._neg_view() for x in seeds], True)
    plain = torch.autograd.grad((out, lse), leaves, [-x for x in seeds])
    torch.testing.assert_close(lazy, plain)


def by_batch_and_head(b, h, q, kv):
    return q + 200 * b >= kv + 100 * h


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("mod", "built_for"),
    [(causal, (4, None)), (causal, (3, 2)), (causal, (2, 3)), (by_batch_and_head, (4, 8))],
)
def test_a_block_mask_may_be_for_another_batch_or_other_heads(mod, built_for, compiled):
    q, k, v = (randn(3, heads, 300, 32, dtype=torch.bfloat16, grad=True) for heads in (4, 2, 2))
    mask = create_block_mask(mod, *built_for, 300, 300, DEVICE)
    torch.compiler.reset()
    attend = torch.compile(flex_attention, backend="aot_eager") if compiled else flex_attention
    assert_right(attend(q, k, v, block_mask=mask, enable_gqa=True), q, k, v, None, mod)


@pytest.mark.parametrize(("built_for", "cure"), [((2, 4), "B=3"), ((3, 2), "H=4")])
def test_a_smaller_block_mask_is_refused_if_its_mod_tells_the_rest_apart(built_for, cure):
    q, k, v = (randn(3, heads, 300, 32) for heads in (4, 2, 2))
    mask = create_block_mask(by_batch_and_head, *built_for, 300, 300, DEVICE)
    with pytest.raises(kcd.Error, match=f"create one with {cure}"):
        flex_attention(q, k, v, block_mask=mask, enable_gqa=True)


def test_lists_for_the_keys_heads_go_to_the_queries_that_share_them():
    q, k, v = inputs(256, heads=(4, 2))
    counts = torch.ones(1, 2, 2, dtype=torch.int32, device=DEVICE)
    indices = torch.tensor([[0, 1], [1, 0]], dtype=torch.int32, device=DEVICE)
    mask = BlockMask.from_kv_blocks(counts, indices[None, :, None].repeat(1, 1, 2, 1))
    out = flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
    assert_right(out, q, k, v, None, lambda b, h, q, kv: kv // 128 == h // 2)
