"""Attention is an operator to PyTorch's tracers, checkpoints, counters and profiler."""

import functools
import json

import kcd
import pytest
import torch
from kcd.torch import (
    create_block_mask,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    flex_attention,
    scaled_dot_product_attention,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from tests.gpu.torch_support import (
    DEVICE,
    assert_right,
    causal,
    compiled,
    exported,
    inputs,
    int32,
    profiled_names,
    randn,
    saving,
    with_gradients,
)

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")

floats = functools.partial(inputs, dtype=torch.float32)


def layer(q, k, v, bias, sinks):
    mask = create_block_mask(causal, None, None, q.shape[2], k.shape[2], DEVICE)
    return flex_attention(
        q, k, v, lambda s, b, h, i, j: s + bias[h, j], mask, enable_gqa=True, sinks=sinks
    )


def layer_inputs(length=150, grad=True):
    return (
        *floats(length, heads=(4, 2), grad=grad),
        randn(4, length, grad=grad),
        randn(4, grad=grad),
    )


def assert_same(function, expected, arguments):
    leaves = [x for x in arguments if x.requires_grad]
    results = (with_gradients([each(*arguments)], leaves) for each in (function, expected))
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("grad", "strict"), [(False, False), (True, False), (False, True)])
def test_an_exported_program_is_saved_and_has_eagers_gradients(grad, strict):
    program = exported(layer, layer_inputs(grad=grad), strict=strict)
    assert_same(program, layer, layer_inputs())
    # Only the captured tensor learns, and then only the sinks.
    for learner in (3, 4):
        arguments = layer_inputs(grad=False)
        arguments[learner].requires_grad_()
        assert_same(program, layer, arguments)


def test_an_exported_program_takes_other_sizes():
    def attend(q, k, v, bias):
        local = flash_attn_func(q, k, v, causal=True, window_size=(40, 0))
        heads_first = (x.transpose(1, 2) for x in (local, k, v))
        return scaled_dot_product_attention(*heads_first, attn_mask=bias)

    def arguments(batch, queries, keys, grad):
        shapes = [(batch, queries, 2, 64), *[(batch, keys, 2, 64)] * 2, (batch, 1, queries, keys)]
        return tuple(randn(*each, grad=grad) for each in shapes)

    b, q, k = Dim("b"), Dim("q", min=2), Dim("k", min=2)
    shapes = {0: b, 1: q}, {0: b, 1: k}, {0: b, 1: k}, {0: b, 2: q, 3: k}
    assert_same(
        exported(attend, arguments(2, 30, 70, False), shapes), attend, arguments(3, 50, 90, True)
    )

    length = {2: Dim.DYNAMIC}
    program = exported(layer, layer_inputs(200, False), (*[length] * 3, {1: Dim.DYNAMIC}, None))
    assert_same(program, layer, layer_inputs(300))


def test_a_program_exported_with_an_expanded_mask_reads_all_of_another():
    example = *floats(40, grad=False), randn(40).expand(40, 40)
    program = exported(scaled_dot_product_attention, example)
    assert_same(program, scaled_dot_product_attention, (*floats(40), randn(40, 40, grad=True)))


def test_an_exported_program_differentiates_lse_and_drops_anew(seeds):
    def attend(q, k, v):
        return flex_attention(q, k, v, return_lse=True, dropout_p=0.25)

    program, leaves = exported(attend, inputs(grad=False)), inputs()
    for _ in range(2):
        assert_right(program(*leaves), *leaves, dropout=(seeds[-1], 0.25))
    assert seeds[-1] != seeds[-2]


def test_an_exported_program_follows_transforms_and_refuses_a_tangent():
    program, (q, *rest) = exported(layer, layer_inputs(grad=False)), layer_inputs(grad=False)
    samples = torch.stack([q, -q])
    mine, eagers = (
        torch.vmap(torch.func.grad(lambda q, f=f: f(q, *rest).square().sum()))(samples)
        for f in (program, layer)
    )
    assert_close(mine, eagers, rtol=1e-4, atol=1e-4)
    with forward_ad.dual_level(), pytest.raises(kcd.Error, match="forward-mode tangent"):
        program(forward_ad.make_dual(q, q), *rest)


def test_an_exported_step_appends_to_its_cache_and_is_not_taken_for_a_constant():
    def step(q, k_cache, v_cache, k, v, cached):
        return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=cached)

    shapes = [(2, length, 2, 64) for length in (1, 32, 32, 1, 1)]
    mine = [*(randn(*each, dtype=torch.bfloat16) for each in shapes), int32([5, 9])]
    program, eagers = exported(step, [x.clone() for x in mine]), [x.clone() for x in mine]
    assert_close((program(*mine), mine), (step(*eagers), eagers))
    mine[0].requires_grad_()
    assert all(each(*mine).requires_grad for each in (program, step, compiled(step)))


def test_a_graph_of_a_later_format_is_refused():
    graph = make_fx(lambda *tensors: flex_attention(*tensors))(*inputs(grad=False))
    (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.kcd.attention.default)
    later = json.dumps(json.loads(node.args[2]) | {"format": 2})
    with pytest.raises(kcd.Error, match=r"saved by a later kcd.*upgrade kcd"):
        node.target(inputs(), [], later)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_records_both_passes(mode):
    def step(*leaves):
        out = layer(*leaves)
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    graph, other = make_fx(step, tracing_mode=mode)(*layer_inputs()), layer_inputs()
    assert graph.code.count("ops.kcd.attention") == 2
    assert_close(graph(*other), step(*other), rtol=1e-4, atol=1e-4)


def test_fake_tensors_train_and_compile_nothing(requests):
    real = layer_inputs()
    with FakeTensorMode() as mode:
        leaves = [*map(mode.from_tensor, real)]
        out = layer(*leaves)
        fake = out, *torch.autograd.grad(out.sum(), leaves)
    assert not requests
    out = layer(*real)
    for mine, eagers in zip(fake, (out, *torch.autograd.grad(out.sum(), real)), strict=True):
        assert (mine.shape, mine.dtype, mine.stride()) == (
            eagers.shape,
            eagers.dtype,
            eagers.stride(),
        )


def test_a_second_derivative_is_refused_and_never_left_out():
    q, k, v = floats()
    out = flex_attention(q, k, v)
    (gradient,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    assert_close(gradient, torch.autograd.grad(out.sum(), q, retain_graph=True)[0])
    with pytest.raises(kcd.Error, match="no second derivative"):
        (out.sum() + gradient.square().sum()).backward()


@pytest.mark.parametrize(("saved", "runs"), [([torch.ops.kcd.attention.default], 1), ([], 2)])
def test_a_selective_checkpoint_may_save_attention(saved, runs, seeds):
    def block(q, k, v):
        return flex_attention(q * 2, k, v, dropout_p=0.25) * 2

    q, k, v = inputs()
    out = saving(saved, block)(q, k, v)
    mine = with_gradients([out], (k, v))
    assert len(seeds) == runs and seeds[0] == seeds[-1]
    torch.manual_seed(0)
    q, k, v = inputs()
    assert_close(mine, with_gradients([block(q, k, v)], (k, v)))


def test_a_mods_first_trace_does_not_shift_what_a_selective_checkpoint_saved():
    def block(q, k, v, left, right):
        out = flex_attention(q, k, v, lambda s, b, h, i, j: s + (left @ right)[h, j % 64])
        return (out[0, 0, :2] @ right).sin()

    arguments = *floats(), randn(2, 64, grad=True), (randn(64, 64) / 8).requires_grad_()
    assert_same(saving([torch.ops.aten.mm.default], block), block, arguments)


def flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        out = function(*arguments)
        forward = counter.get_total_flops()
        if out.requires_grad:
            out.sum().backward()
    return forward, counter.get_total_flops() - forward


def test_the_flop_counter_counts_both_passes_as_for_pytorchs_attention():
    q, k, _ = floats(150, 70, heads=(4, 2))
    v = randn(2, 2, 70, 32, grad=True)
    theirs = functools.partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    with sdpa_kernel(SDPBackend.MATH):
        forward, backward = flops(theirs, q, k, v)
    # Like PyTorch's fused kernels, the backward pass computes the scores again.
    again = 2 * 2 * 4 * 150 * 70 * 64
    for mine in (flex_attention, scaled_dot_product_attention):
        assert flops(functools.partial(mine, enable_gqa=True), q, k, v) == (
            forward,
            backward + again,
        )


def test_the_flop_counter_follows_the_lengths_of_sequences():
    q, k, v = (randn(100, 2, 64, dtype=torch.bfloat16, grad=True) for _ in range(3))
    starts, each = int32([0, 70, 100]), 2 * 2 * 64
    scores = 70 * 70 + 30 * 30
    packed = flops(flash_attn_varlen_func, q, k, v, starts, starts, 70, 70)
    assert packed == (2 * each * scores, 5 * each * scores)
    with FakeTensorMode() as mode:
        fakes = map(mode.from_tensor, (q, k, v, starts, starts))
        assert flops(flash_attn_varlen_func, *fakes, 70, 70)[0] == 2 * each * 2 * 70 * 70

    tensors = (randn(2, length, 2, 64, dtype=torch.bfloat16) for length in (1, 32, 32, 1, 1))
    step = functools.partial(flash_attn_with_kvcache, cache_seqlens=int32([5, 9]))
    assert flops(step, *tensors) == (2 * each * (6 + 10), 0)


def test_the_profiler_names_each_pass_once():
    def step(run):
        return with_gradients([run(*leaves)], leaves)

    leaves = layer_inputs()
    expected = step(layer)
    for run in (layer, exported(layer, leaves)):
        results, names = profiled_names(functools.partial(step, run))
        assert_close(results, expected, rtol=1e-4, atol=1e-4)
        assert names == ["kcd::block_lists", "kcd::attention", "kcd::attention_backward"]
