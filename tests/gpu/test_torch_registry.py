"""PyTorch's flash operators, once its registry has activated kcd."""

import pytest
import torch
from kcd.torch import _registry
from torch.nn import attention

from tests.gpu.test_torch_sequences import check_packed
from tests.gpu.torch_support import DEVICE, assert_right, causal, compiled, inputs, needs_gpu

pytest_plugins = ["tests.gpu.torch_support"]


@pytest.fixture(autouse=True)
def activated(requests, monkeypatch):
    monkeypatch.setattr(_registry, "_DISPATCH_KEY", DEVICE.upper())
    attention.activate_flash_attention_impl("kcd")
    yield
    attention.restore_flash_attention_impl(_raise_warn=False)


def packed(q, k, v, *tables, **options):
    return torch.ops.aten._flash_attention_forward(q, k, v, *tables, 0.0, False, False, **options)[
        0
    ]


def sdpa(*tensors, **options):
    with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(*tensors, **options)


def test_both_passes_of_a_packed_batch_are_kcds(requests):
    check_packed({"window_size_left": 9, "window_size_right": 0}, packed, left=9, right=0)
    assert len(requests) == 2


def test_dropout_hands_its_seed_to_the_backward_pass(seeds):
    q, k, v = inputs()
    tensors = (x.transpose(1, 2) for x in (q, k, v))
    out = torch.ops.aten._flash_attention_forward(*tensors, None, None, 150, 150, 0.25, True, False)
    assert_right(out[0].transpose(1, 2), q, k, v, None, causal, dropout=(seeds[0], 0.25))


def test_an_argument_that_the_backward_pass_would_lack_is_refused():
    with pytest.raises(RuntimeError, match="does not give alibi_slopes to the backward pass"):
        check_packed({"alibi_slopes": torch.ones(4, device=DEVICE)}, packed)


@needs_gpu
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_sdpa_runs_kcd_until_the_default_is_restored(requests, wrap):
    q, k, v = inputs(heads=(4, 2))
    assert_right(wrap(sdpa)(q, k, v, is_causal=True, enable_gqa=True), q, k, v, None, causal)
    assert len(requests) == 2
    attention.restore_flash_attention_impl()
    sdpa(*inputs(dim=32))
    assert len(requests) == 2


@needs_gpu
def test_pytorchs_varlen_attn_runs_kcd(requests):
    from torch.nn.attention.varlen import varlen_attn

    def attend(q, k, v, *tables):
        return varlen_attn(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), *tables)

    check_packed({}, attend)
    assert len(requests) == 2
