"""Attention under torch.func, beside a loop over the samples and torch.autograd."""

import functools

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
from torch.func import grad, jacrev, vjp

from tests.gpu.torch_support import DEVICE, assert_right, inputs, int32, randn, with_gradients

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
SHAPES = {
    "q": (2, 4, 40, 32),
    "k": (2, 2, 40, 32),
    "v": (2, 2, 40, 32),
    "bias": (2, 4, 40),
    "gain": (),
    "sinks": (4,),
    "limit": (2,),
}
LEARNED = (*range(6),)


def layer(q, k, v, bias, gain, sinks, limit):
    """Every index and every tensor counts, in the lists too."""

    def keep(b, h, i, j):
        return j <= i + 8 * h + 16 * limit[b]

    def score_mod(score, b, h, i, j):
        return score * gain + bias[b, h, j] + (b - h) * j / 40

    mask = create_block_mask(keep, 2, 4, 40, 40, DEVICE, 16)
    out, lse = flex_attention(q, k, v, score_mod, mask, None, True, True, sinks=sinks)
    return out + lse[..., None]


def loss(*arguments):
    return layer(*arguments).sin().sum()


def samples_of(mapped, grad=False):
    """Arguments that are mapped over their last dimension, and `in_dims`."""
    dims = (*(-1 if name in mapped else None for name in SHAPES),)
    pairs = zip(SHAPES.values(), dims, strict=True)
    return [randn(*shape, *[3] * bool(dim), grad=grad) for shape, dim in pairs], dims


def looped(function, arguments, dims):
    def sample(at):
        pairs = zip(arguments, dims, strict=True)
        return [x if dim is None else x.select(dim, at).contiguous() for x, dim in pairs]

    found = [function(*sample(at)) for at in range(3)]
    return torch.utils._pytree.tree_map(lambda *each: torch.stack(each), *found)


def by_autograd(function, argnums):
    def gradients(*arguments):
        given = [x.detach().requires_grad_(at in argnums) for at, x in enumerate(arguments)]
        return torch.autograd.grad(function(*given), [given[at] for at in argnums])

    return gradients


each_mapping = pytest.mark.parametrize(
    "mapped", [SHAPES, ["q"], ["k", "sinks"], ["bias", "gain"], ["limit"]], ids="+".join
)


@each_mapping
def test_vmap_takes_one_launch_and_autograd_follows_it(mapped, monkeypatch):
    from kcd.torch._attention import Kernels

    arguments, dims = samples_of(mapped, grad=True)
    expected = with_gradients([looped(layer, arguments, dims)], arguments[:6])
    calls, real = [], Kernels.forward
    monkeypatch.setattr(Kernels, "forward", lambda *x, **y: calls.append(1) or real(*x, **y))
    assert_close(with_gradients([torch.vmap(layer, dims)(*arguments)], arguments[:6]), expected)
    assert len(calls) == 1


@each_mapping
def test_each_sample_gets_its_own_gradients(mapped):
    arguments, dims = samples_of(mapped)
    expected = looped(by_autograd(loss, LEARNED), arguments, dims)
    assert_close(torch.vmap(grad(loss, LEARNED), dims)(*arguments), expected)


def test_vmaps_nest_and_grad_may_be_outside():
    (q, k, v, bias, gain, sinks, limit), _ = samples_of(["q", "bias"])

    def both(map_over, q, bias):
        def for_one(q):
            return map_over(lambda bias: layer(q, k, v, bias, gain, sinks, limit), bias)

        return map_over(for_one, q).sin().sum()

    mapped = functools.partial(both, lambda f, x: torch.vmap(f, -1)(x))
    in_turn = functools.partial(both, lambda f, x: looped(f, [x], [-1]))
    assert_close(grad(mapped, (0, 1))(q, bias), by_autograd(in_turn, (0, 1))(q, bias))


def test_vjp_and_jacrev_give_autograds_gradients():
    arguments, _ = samples_of([])

    def few(*learned):
        return layer(*learned, arguments[6])[1, :, 20, 0]

    expected = torch.autograd.functional.jacobian(few, (*arguments[:6],))
    assert_close(jacrev(few, LEARNED)(*arguments[:6]), expected)
    row = torch.eye(4, device=DEVICE)[2]
    assert_close(vjp(few, *arguments[:6])[1](row), tuple(each[2] for each in expected))


def test_a_plain_call_takes_mapped_gradients():
    q, k, v = inputs(40, dtype=torch.float32)
    out = flex_attention(q, k, v)
    seeds = randn(3, *out.shape)

    def pull(seed):
        return torch.autograd.grad(out, (q, k, v), seed, retain_graph=True)

    assert_close(torch.vmap(pull)(seeds), looped(pull, [seeds], [0]))


def packed(q, k, v, starts):
    return flash_attn_varlen_func(q, k, v, starts, starts, 40, 40, causal=True)


@pytest.mark.parametrize(
    ("function", "shape", "last", "dim"),
    [
        (scaled_dot_product_attention, (2, 40, 32), lambda: randn(3, 40, 40), 0),
        (scaled_dot_product_attention, (2, 2, 40, 32), lambda: randn(3, 2, 1, 1, 40) > 0, 0),
        (
            lambda *x: flash_attn_func(*x[:3], alibi_slopes=x[3]),
            (2, 40, 2, 32),
            lambda: randn(2),
            None,
        ),
        (packed, (40, 2, 32), lambda: int32([0, 25, 40]), None),
        (packed, (40, 2, 32), lambda: int32([[0, at, 40] for at in (5, 20, 33)]), 0),
    ],
    ids=["float mask", "bool mask", "alibi", "packed", "mapped starts"],
)
def test_sdpa_and_flash_attention_give_gradients_for_each_sample(function, shape, last, dim):
    def total(*arguments):
        return function(*arguments).sin().sum()

    arguments, dims = [*(randn(3, *shape) for _ in range(3)), last()], (0, 0, 0, dim)
    expected = looped(by_autograd(total, (0, 1, 2)), arguments, dims)
    assert_close(torch.vmap(grad(total, (0, 1, 2)), dims)(*arguments), expected)


@pytest.mark.parametrize(("randomness", "distinct"), [("same", 1), ("different", 3)])
def test_dropout_follows_randomness_in_both_passes(randomness, distinct, seeds):
    def attend(q):
        return flex_attention(q, k, v, dropout_p=0.5)

    q, k, v = inputs(40)
    outs = torch.vmap(attend, randomness=randomness)(q.expand(3, *q.shape))
    assert len(outs.float().unique(dim=0)) == distinct
    drawn = [*seeds]
    for out, seed in zip(outs, drawn, strict=True):
        gradient = torch.autograd.grad(out.float().sum(), v, retain_graph=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kcd.torch._attention, "draw_seeds", lambda device, seed=seed: seed)
            alone = attend(q)
        assert_close(
            (out, gradient), (alone, torch.autograd.grad(alone.float().sum(), v, None, True))
        )
    assert_right(alone, q, k, v, dropout=(drawn[-1], 0.5))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(attend)(q[None])


def test_what_has_no_rule_is_refused():
    q, k, v = inputs(40, dtype=torch.float32, grad=False)

    def total(q):
        return flex_attention(q, k, v).sum()

    with pytest.raises(kcd.Error, match="no second derivative"):
        grad(lambda q: grad(total)(q).sum() + q.sum())(q)
    for function, x in [(total, q), (torch.vmap(total), q[None])]:
        with pytest.raises(kcd.Error, match="forward-mode tangent"):
            torch.func.jvp(function, (x,), (x,))
    new, cache = randn(3, 2, 1, 2, 32), randn(2, 32, 2, 32)
    with pytest.raises(kcd.Error, match="appends to a cache cannot run under vmap"):
        torch.vmap(lambda x: flash_attn_with_kvcache(x, cache, cache, x, x, cache_seqlens=3))(new)
