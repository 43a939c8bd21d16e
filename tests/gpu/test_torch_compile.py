"""kcd.torch inside torch.compile(fullgraph=True)."""

import kcd
import pytest
import torch
from kcd.torch import AuxRequest, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from tests.gpu.torch_support import DEVICE, assert_right, causal, compiled, inputs, needs_gpu, randn

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")


def test_views_of_one_tensor_train_through_lse_and_a_captured_tensor():
    packed = randn(2, 150, 8, 64, dtype=torch.bfloat16, grad=True)
    slopes = randn(4, grad=True)
    document = torch.arange(150, device=DEVICE) // 60

    def same_document(b, h, q, kv):
        return (document[q] == document[kv]) & (q >= kv)

    def bias(score, b, h, q, kv):
        return 20 * torch.tanh(score / 20) + slopes[h] * (kv - q) / 100

    def layer(q, k, v, mask):
        out, aux = flex_attention(
            q, k, v, bias, mask, enable_gqa=True, return_aux=AuxRequest(lse=True, max_scores=True)
        )
        return (out * 2).transpose(1, 2).contiguous(), aux.lse

    q, k, v = packed.transpose(1, 2).split([4, 2, 2], 1)
    mask = create_block_mask(same_document, None, None, 150, 150, DEVICE)
    out, lse = compiled(layer)(q, k, v, mask)
    assert_right((out.transpose(1, 2) / 2, lse), q, k, v, bias, same_document, learned=[slopes])


def test_lengths_and_captures_may_change_and_masks_be_built_inside():
    def window(size):
        return lambda b, h, q, kv: (q - kv).abs() < size

    def scaled(table, gain):
        return lambda score, b, h, q, kv: score * gain + table[b][kv]

    @compiled
    def layer(q, k, v, size, table, gain):
        mask = create_block_mask(window(size), None, None, q.shape[2], k.shape[2], q.device)
        return flex_attention(q, k, v, scaled(table, gain), mask, scale=gain / 4)

    for step in range(12):
        (q, k, v), table = inputs(130 + 9 * step, grad=False), randn(2, 130 + 9 * step)
        gain = 0.5 if step < 6 else 0.75
        out = layer(q, k, v, 10 + step, table, gain)
        assert_right(out, q, k, v, scaled(table, gain), window(10 + step), gain / 4)


def test_the_functions_themselves_may_be_compiled_as_flexattention_users_do():
    q, k, v = inputs()
    mask = compiled(create_block_mask)(causal, None, None, 150, 150, device=DEVICE)
    assert_right(compiled(flex_attention)(q, k, v, block_mask=mask), q, k, v, None, causal)
    assert_right(compiled(flex_attention, dynamic=True)(q, k, v), q, k, v)


def test_checkpointing_and_autocast_work_inside():
    q, k, v = inputs(dtype=torch.float32)
    mask = create_block_mask(causal, None, None, 150, 150, DEVICE)

    def layer(q, k, v):
        with torch.autocast(DEVICE, torch.bfloat16):
            return checkpoint(flex_attention, q, k, v, None, mask, use_reentrant=False)

    results = [run(q, k, v) for run in (compiled(layer), layer)]
    gradients = [torch.autograd.grad(out, (k, v), q.detach().bfloat16()) for out in results]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@needs_gpu
def test_it_replays_in_inductors_cuda_graphs():
    table = randn(150)

    def mod(score, b, h, q, kv):
        return score + table[kv]

    layer = compiled(lambda q, k, v: flex_attention(q, k, v, mod) * 2, mode="reduce-overhead")
    for _ in range(4):
        q, k, v = inputs(grad=False)
        table.normal_()
        assert_right(layer(q, k, v) / 2, q, k, v, mod)


@pytest.mark.filterwarnings("error:Dynamo")
def test_where_dynamo_gives_up_on_a_mod_kcd_traces_it_or_names_the_fault():
    q, k, v = inputs()

    def opaque(score, b, h, q, kv):
        torch._dynamo.graph_break()
        return score * 2

    torch.compiler.reset()
    attend = torch.compile(flex_attention, backend="aot_eager")
    assert_right(attend(q, k, v, opaque), q, k, v, opaque)
    with pytest.raises(kcd.Error, match=r"test_torch_compile.py, line \d+: Python cannot branch"):
        attend(q, k, v, lambda score, b, h, q, kv: score if q > kv else -score)
