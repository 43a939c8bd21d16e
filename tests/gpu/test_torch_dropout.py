"""Dropout through kcd.torch: where its seed comes from, and that both passes get the same one."""

import functools

import kcd
import pytest
import torch
from kcd.torch import create_block_mask, flex_attention
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.gpu.torch_support import (
    DEVICE,
    assert_right,
    causal,
    compiled,
    inputs,
    needs_gpu,
    randn,
)

pytest_plugins = ["tests.gpu.torch_support", "tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("requests")

P = 0.25
dropping = functools.partial(flex_attention, dropout_p=P)
COMPILERS = pytest.mark.parametrize("options", [{}, {"backend": "kcd"}], ids=["PyTorch's", "kcd"])


def generator_state():
    return torch.cuda.get_rng_state() if DEVICE == "cuda" else torch.get_rng_state()


def test_it_goes_with_lists_lse_shared_heads_and_a_learned_tensor(seeds):
    (q, k, v), slopes = inputs(heads=(4, 2)), randn(4, grad=True)
    mask = create_block_mask(causal, None, None, 150, 150, DEVICE)

    def bias(score, b, h, q_idx, kv_idx):
        return score + slopes[h] * (kv_idx - q_idx) / 100

    results = dropping(q, k, v, bias, mask, enable_gqa=True, return_lse=True)
    assert_right(results, q, k, v, bias, causal, learned=[slopes], dropout=(seeds[0], P))


def test_it_follows_manual_seed_and_each_call_draws_anew(requests):
    q, k, v = inputs(grad=False)
    runs = []
    for seed in (5, 5, 6):
        torch.manual_seed(seed)
        runs.append([dropping(q, k, v), dropping(q, k, v)])
    assert_close(runs[0], runs[1], rtol=0, atol=0)
    assert not torch.equal(*runs[0])
    assert not torch.equal(runs[0][0], runs[2][0])
    assert len(requests) == 1


def test_a_call_without_dropout_leaves_the_generator_alone():
    q, k, v = inputs()
    before = generator_state()
    flex_attention(q, k, v, dropout_p=0.0).sum().backward()
    assert torch.equal(generator_state(), before)
    dropping(q, k, v)
    assert not torch.equal(generator_state(), before)


def test_a_probability_of_one_drops_everything():
    q, k, v = inputs()
    out = flex_attention(q, k, v, dropout_p=1)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v))))


@pytest.mark.parametrize("probability", [-0.1, 1.5, float("nan")])
def test_what_is_no_probability_is_refused(probability):
    with pytest.raises(kcd.Error, match="give a probability from 0 to 1"):
        flex_attention(*inputs(), dropout_p=probability)


def test_a_captured_tensor_may_have_the_seeds_name(seeds):
    (q, k, v), dropout_seed = inputs(grad=False), randn(150)

    def bias(score, b, h, q_idx, kv_idx):
        return score + dropout_seed[kv_idx]

    assert_right(dropping(q, k, v, bias), q, k, v, bias, dropout=(seeds[0], P))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_draws(reentrant, seeds):
    q, k, v = inputs()
    grad_out = torch.randn_like(q)
    torch.manual_seed(3)
    expected = torch.autograd.grad(dropping(q, k, v), (k, v), grad_out)
    torch.manual_seed(3)
    out = checkpoint(dropping, q, k, v, use_reentrant=reentrant)
    randn(9)
    out.backward(grad_out)
    assert [int(each) for each in seeds] == [int(seeds[0])] * 3
    assert_close((k.grad, v.grad), expected, rtol=0, atol=0)


def test_a_graph_that_make_fx_records_draws_at_each_run(seeds):
    q, k, v = inputs(grad=False)
    graph = make_fx(lambda q, k, v: dropping(q, k, v))(q, k, v)
    for _ in range(2):
        assert_right(graph(q, k, v), q, k, v, dropout=(seeds[-1], P))
    assert int(seeds[-1]) != int(seeds[-2])


@COMPILERS
def test_equal_calls_in_a_compiled_function_draw_apart_and_follow_manual_seed(
    options, seeds, backend
):
    q, k, v = inputs()
    twice = compiled(lambda q, k, v: (dropping(q, k, v), dropping(q, k, v)), **options)
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        results = twice(q, k, v)
    drawn = [int(each) for each in seeds]
    assert len(set(drawn)) == 4 and drawn[4:] == drawn[:2]
    assert not torch.equal(*results)


@COMPILERS
@pytest.mark.parametrize("recomputes", [False, True], ids=["plain", "checkpointed"])
def test_a_compiled_backward_pass_gets_the_seed_of_its_forward_pass(
    options, recomputes, seeds, backend
):
    (q, k, v), table = inputs(), randn(150)

    def bias(score, b, h, q_idx, kv_idx):
        return score + table[kv_idx]

    def layer(q, k, v):
        return flex_attention(q, k, v, bias, dropout_p=P)

    def recomputed(q, k, v):
        return checkpoint(layer, q, k, v, use_reentrant=False)

    fast = compiled(recomputed if recomputes else layer, **options)
    for _ in range(2):
        seeds.clear()
        assert_right(fast(q, k, v), q, k, v, bias, dropout=(seeds[0], P))
        assert len({int(each) for each in seeds}) == 1


def test_kcds_backend_draws_eagers_seed_even_in_a_checkpoint(seeds, backend):
    def layer(q, k, v):
        return checkpoint(dropping, q, k, v, use_reentrant=False)

    tensors, fast = inputs(), compiled(layer, backend="kcd")
    for function in (fast, fast, layer):
        torch.manual_seed(4)
        function(*tensors)
    assert [int(each) for each in seeds] == [int(seeds[2])] * 3


def test_a_compiled_function_follows_a_probability_that_changes(seeds):
    fast = compiled(lambda q, k, v, p: flex_attention(q, k, v, dropout_p=p), dynamic=True)
    q, k, v = inputs(grad=False)
    for probability in (P, 0.5):
        assert_right(fast(q, k, v, probability), q, k, v, dropout=(seeds[-1], probability))
    assert_right(fast(q, k, v, 0.0), q, k, v)


@needs_gpu
def test_a_warm_call_never_waits_for_the_gpu():
    q, k, v = inputs()
    dropping(q, k, v).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        dropping(q, k, v).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_each_replay_of_a_cuda_graph_draws_anew_for_both_passes(seeds):
    q, k, v = inputs()
    grad_out = torch.randn_like(q)

    def step():
        out = dropping(q, k, v)
        return out.detach(), *torch.autograd.grad(out, (k, v), grad_out)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    # The graph holds the fixture's copy too, so this shows each replay's seed.
    seed, drawn = seeds[-1], []
    for _ in range(3):
        graph.replay()
        drawn.append(int(seed))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kcd.torch._attention, "draw_seeds", lambda device: seed.clone())
            assert_close(captured, step(), rtol=0, atol=0)
    assert len(set(drawn)) == 3
    assert_right(captured[0], q.detach(), k.detach(), v.detach(), dropout=(drawn[-1], P))


@needs_gpu
def test_inductors_cuda_graphs_draw_anew():
    # Equal scores, and values that make the output the weights themselves.
    q, k = (torch.zeros(2, 2, 64, 64, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))
    v = torch.eye(64, dtype=torch.bfloat16, device=DEVICE).repeat(2, 2, 1, 1)
    layer = compiled(lambda q, k, v: dropping(q, k, v) * 64, mode="reduce-overhead")
    kept = []
    for _ in range(5):
        weights = layer(q, k, v).float().cpu()
        kept.append(weights != 0)
        assert_close(weights, kept[-1] / (1 - P), rtol=0.02, atol=0)
        assert abs(kept[-1].float().mean().item() - (1 - P)) < 0.03
    assert not any(map(torch.equal, kept, kept[1:]))
