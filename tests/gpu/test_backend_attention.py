"""PyTorch's own flex_attention under torch.compile(backend="kcd")."""

import kcd.torch
import pytest
import torch
from kcd.torch._attention import Kernels
from torch.autograd import forward_ad
from torch.nn.attention import flex_attention as pytorch

from tests.gpu.backend_support import compiled, left
from tests.gpu.torch_support import (
    DEVICE,
    assert_right,
    causal,
    inputs,
    randn,
    reference,
    with_gradients,
)

pytest_plugins = ["tests.gpu.backend_support", "tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("backend", "requests")


@pytest.fixture(autouse=True)
def gradients_on_the_cpu(monkeypatch):
    """PyTorch refuses them, and the stand-in for kcd's kernels needs them."""
    if DEVICE == "cpu":
        monkeypatch.setattr(pytorch, "_validate_device", lambda *_: None)


def test_both_passes_run_on_kcds_attention(requests):
    slopes, (q, k, v) = randn(4, grad=True), inputs(heads=(4, 2))
    mask = pytorch.create_block_mask(causal, None, None, 150, 150, DEVICE)

    def bias(score, b, h, q_idx, kv_idx):
        return score + slopes[h] * (kv_idx - q_idx) / 100

    def layer(q, k, v):
        wanted = pytorch.AuxRequest(lse=True)
        out, aux = pytorch.flex_attention(q, k, v, bias, mask, enable_gqa=True, return_aux=wanted)
        return out, aux.lse

    fast = compiled(layer)
    assert_right(fast(q, k, v), q, k, v, bias, causal, learned=[slopes])
    assert sorted(bool(each["attention"].get("backward")) for each in requests) == [False, True]
    assert left(kcd.torch.explain(fast, q, k, v)) == set()


@pytest.mark.parametrize("attention", [pytorch.flex_attention, kcd.torch.flex_attention])
def test_max_autotune_asks_for_tuning_and_changes_no_other_option(attention, monkeypatch):
    asked, real = [], Kernels.__init__

    def untuned(self, traced, options):
        asked.append(options)
        real(self, traced, options._replace(tune=False))

    monkeypatch.setattr(Kernels, "__init__", untuned)
    for mode in (None, "max-autotune"):
        torch.compiler.reset()
        fast = torch.compile(lambda *qkv: attention(*qkv, scale=0.5), backend="kcd", mode=mode)
        fast(*inputs(grad=False))
    assert not asked[0].tune
    assert asked[-1] == asked[0]._replace(tune=True)


def test_it_needs_no_mask_and_lengths_may_change(requests):
    fast = compiled(pytorch.flex_attention)
    for length in (40, 90, 130):
        q, k, v = inputs(length, grad=False)
        assert_right(fast(q, k, v, scale=0.2), q, k, v, scale=0.2)
    assert len(requests) == 1


def test_autocast_reaches_it():
    q, k, v = inputs(40, grad=False)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = compiled(pytorch.flex_attention)(q.float(), k.float(), v.float())
    assert out.dtype == torch.bfloat16
    assert_right(out, q, k, v)


def test_a_mod_that_kcd_cannot_trace_runs_in_pytorch_with_a_warning(requests):
    def odd(score, b, h, q_idx, kv_idx):
        return torch.special.i0(score / 8)

    q, k, v = inputs(20, grad=False, dtype=torch.float32)
    fast = compiled(pytorch.flex_attention, options=None)
    with pytest.warns(UserWarning, match="cannot compile flex_attention.*i0"):
        assert_right(fast(q, k, v, odd), q, k, v, odd)
    assert "flex_attention" in left(kcd.torch.explain(fast, q, k, v, odd))
    assert not requests


def test_autocast_leaves_float64_as_it_is():
    q, k, v = inputs(20, grad=False, dtype=torch.float64)
    with (
        torch.autocast(DEVICE, torch.bfloat16),
        pytest.warns(UserWarning, match="not torch.float64"),
    ):
        out = compiled(pytorch.flex_attention, options=None)(q, k, v)
    torch.testing.assert_close(out, reference(q, k, v)[0])


def test_a_gradient_may_be_lazily_zero():
    q, k, v = inputs(20)
    compiled(pytorch.flex_attention)(q, k, v).sgn().sum().backward()
    assert not any(each.grad.any() for each in (q, k, v))


@pytest.mark.parametrize("module", [pytorch, kcd.torch], ids=["PyTorch's", "kcd's"])
def test_a_forward_mode_tangent_is_refused(module):
    fast = compiled(lambda q, k, v: module.flex_attention(q * 2, k, v) + q, options=None)
    q, k, v = inputs(20, grad=False)
    expected = fast(q, k, v)
    with forward_ad.dual_level():
        assert torch.equal(fast(q, k, v), expected)
        with pytest.raises(kcd.Error, match="forward-mode tangent"):
            fast(forward_ad.make_dual(q, v), k, v)


@pytest.fixture
def refuse(monkeypatch):
    """Makes a pass's kernel fail, as it may when it is compiled, bound or launched."""

    def arrange(name, lengths=None):
        real = getattr(Kernels, name)

        def run(kernels, inputs, *args, **outputs):
            if lengths is None or inputs[0].shape[2] in lengths:
                raise kcd.Error("no room for it", "RESOURCE_EXHAUSTED")
            return real(kernels, inputs, *args, **outputs)

        monkeypatch.setattr(Kernels, name, run)

    return arrange


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_a_pass_that_is_refused_as_the_graph_runs_is_left_to_pytorch(refuse, name):
    slopes, (q, k, v) = randn(4, grad=True), inputs(heads=(4, 2))
    starts = torch.tensor([0, 20], device=DEVICE)

    def padded(b, h, q_idx, kv_idx):
        return (q_idx >= kv_idx) & (kv_idx >= starts[b])

    def bias(score, b, h, q_idx, kv_idx):
        return score + slopes[h] * (kv_idx - q_idx) / 100

    def layer(q, k, v):
        wanted = pytorch.AuxRequest(lse=True)
        out, aux = pytorch.flex_attention(q, k, v, bias, mask, enable_gqa=True, return_aux=wanted)
        return out, aux.lse

    mask = pytorch.create_block_mask(padded, 2, None, 150, 150, DEVICE)
    refuse(name)
    fast = compiled(layer, options=None)
    with pytest.warns(UserWarning, match="cannot compile flex_attention.*no room for it"):
        assert_right(fast(q, k, v), q, k, v, bias, padded, learned=[slopes])
    assert left(kcd.torch.explain(fast, q, k, v)) == {"flex_attention"}
    with pytest.raises(kcd.Error, match=r"cannot compile flex_attention.*no room for it"):
        compiled(layer)(q, k, v)[0].sum().backward()


def test_only_the_lengths_that_are_refused_are_left_to_pytorch(refuse):
    def layer(q, k, v):
        return pytorch.flex_attention(q, k, v, lambda s, b, h, i, j: s * j / q.shape[2])

    refuse("forward", lengths=[90])
    fast = compiled(layer, options=None, dynamic=True)
    with pytest.warns(UserWarning, match="no room for it"):
        for length in (40, 90, 130):
            q, k, v = inputs(length, grad=False)
            assert_right(fast(q, k, v), q, k, v, lambda s, b, h, i, j, n=length: s * j / n)
            assert left(kcd.torch.explain(fast, q, k, v)) == (
                {"flex_attention"} if length == 90 else set()
            )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["late", "early"])
def test_pytorch_is_made_to_follow_block_lists_that_have_no_mod(refuse, dtype):
    counts = torch.ones(1, 1, 3, dtype=torch.int32, device=DEVICE)
    indices = (torch.arange(3, device=DEVICE)[:, None] + torch.arange(3, device=DEVICE)) % 3
    mask = pytorch.BlockMask.from_kv_blocks(counts, indices.int()[None, None], BLOCK_SIZE=16)
    q, k, v = inputs(48, dtype=dtype)
    refuse("forward")
    with pytest.warns(UserWarning, match="cannot compile flex_attention"):
        out = compiled(pytorch.flex_attention, options=None)(q, k, v, block_mask=mask)
    expected = reference(q, k, v, mask_mod=lambda b, h, i, j: i // 16 == j // 16)[0].to(dtype)
    found = (with_gradients([each], [q, k, v]) for each in (out, expected))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [None, {"strict": True}])
def test_an_input_whose_storage_was_freed_never_reaches_pytorch(refuse, options):
    fast, (q, k, v) = compiled(pytorch.flex_attention, options=options), inputs(20, grad=False)
    fast(q, k, v)
    refuse("forward")
    k.untyped_storage().resize_(0)
    with pytest.raises(kcd.Error, match="has no memory"):
        fast(q, k, v)
