"""FlashAttention's functions for packed batches and caches, beside float64 on each sequence."""

import inspect
import random
import runpy
from itertools import accumulate, pairwise

import kcd
import pytest
import torch
from kcd.torch import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    flex_attention,
)

from tests.gpu.attention_case import assert_as_accurate
from tests.gpu.torch_support import (
    DEVICE,
    compiled,
    int32,
    needs_gpu,
    randn,
    reference,
    with_gradients,
)
from tests.support.daemon import SOURCE_DIR

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")

QUERIES, KEYS = [70, 1, 20], [150, 90, 20]


def starts(lengths):
    return int32(accumulate(lengths, initial=0))


def rows(*leading, grad=False):
    return randn(*leading, 64, dtype=torch.bfloat16, grad=grad)


def one_sequence(q, k, v, dtype, left=-1, right=-1, slopes=None, sinks=None, mask_mod=None):
    """On [length, heads, head dim], with FlashAttention's conventions."""
    shift = len(k) - len(q)

    def keep(b, h, i, j):
        kept = ((j >= i + shift - left) | (left < 0)) & ((j <= i + shift + right) | (right < 0))
        return kept & mask_mod(b, h, i, j) if mask_mod else kept

    def alibi(score, b, h, i, j):
        return score - slopes[h] * (i + shift - j).abs()

    tensors = (x.transpose(0, 1)[None] for x in (q, k, v))
    out, lse = reference(*tensors, None if slopes is None else alibi, keep, dtype=dtype)
    if sinks is not None:
        out = (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(dtype)
    return out[0].transpose(0, 1)


def assert_matches(out, sequences, leaves=(), **meaning):
    """`out` is packed, and `sequences` has q, k and v for each."""
    actual, exact, plain = (
        with_gradients([x], leaves)
        for x in (
            out,
            *(
                torch.cat([one_sequence(*each, dtype, **meaning) for each in sequences()])
                for dtype in (torch.float64, torch.bfloat16)
            ),
        )
    )
    for place, each in enumerate(zip(actual, exact, plain, strict=True)):
        # The exact gradients come rounded to their leaves' dtypes, which costs a second unit.
        magnitude = 2 * each[1].abs().max().item() * (place > 0)
        assert_as_accurate(
            f"result {place}", each[0].bfloat16(), *each[1:], times=3, magnitude=magnitude
        )


def check_packed(options, function=flash_attn_varlen_func, queries=QUERIES, keys=KEYS, **meaning):
    q, k, v = rows(sum(queries), 4, grad=True), *(rows(sum(keys), 2, grad=True) for _ in "kv")
    out = function(q, k, v, starts(queries), starts(keys), max(queries), max(keys), **options)
    leaves = [q, k, v, *([meaning["sinks"]] if "sinks" in meaning else [])]

    def sequences():
        return zip(q.split(queries), k.split(keys), v.split(keys), strict=True)

    assert_matches(out, sequences, leaves, **meaning)


def test_they_have_flash_attentions_parameters_in_their_order():
    def names(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(each.name for each in parameters if each.kind != each.KEYWORD_ONLY)

    assert names(flash_attn_varlen_func) == (
        "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p softmax_scale causal "
        "window_size softcap alibi_slopes deterministic return_attn_probs block_table"
    )
    assert names(flash_attn_with_kvcache) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
        "block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes "
        "num_splits return_softmax_lse"
    )


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({}, {}),
        ({"causal": True}, {"right": 0}),
        ({"window_size": (9, 3)}, {"left": 9, "right": 3}),
    ],
)
def test_each_packed_sequence_aligns_its_last_query_and_key(options, meaning):
    check_packed(options, **meaning)


def test_alibi_sinks_and_a_mod_go_with_packing():
    slopes, sinks = torch.rand(4, device=DEVICE) / 4, randn(4, grad=True)
    # A mod's tensor may have the name of one of kcd's own.
    key_starts = torch.arange(150, device=DEVICE) % 3 != 1

    def mask_mod(b, h, i, j):
        return key_starts[j]

    options = {"alibi_slopes": slopes, "sinks": sinks, "mask_mod": mask_mod, "causal": True}
    check_packed(options, slopes=slopes, sinks=sinks, mask_mod=mask_mod, right=0)


def test_other_lengths_compile_nothing(requests):
    check_packed({"causal": True}, right=0)
    check_packed({"causal": True}, queries=[30, 200], keys=[31, 260], right=0)
    assert len(requests) == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_packed_call_compiles_with_no_break(dynamic):
    sinks, function = randn(4, grad=True), compiled(flash_attn_varlen_func, dynamic=dynamic)
    for queries, keys in ((QUERIES, KEYS), ([30, 40, 9], [31, 60, 80])):
        check_packed(
            {"causal": True, "sinks": sinks}, function, queries, keys, right=0, sinks=sinks
        )


def test_rows_past_the_used_lengths_give_zeros_and_get_no_gradient():
    q, k, v = rows(3, 80, 4, grad=True), rows(3, 160, 2, grad=True), rows(3, 160, 2, grad=True)
    out = flash_attn_func(q, k, v, causal=True, seqused_q=int32(QUERIES), seqused_k=int32(KEYS))
    used = torch.arange(80, device=DEVICE) < int32(QUERIES)[:, None]
    assert not out[~used].any()

    def sequences():
        pairs = enumerate(zip(QUERIES, KEYS, strict=True))
        return [(q[b, :m], k[b, :n], v[b, :n]) for b, (m, n) in pairs]

    assert_matches(out[used], sequences, [q, k, v], right=0)


def test_the_lse_is_laid_out_as_flash_attentions_and_counts_the_sinks():
    q, k, v, sinks = rows(30, 4), rows(30, 2), rows(30, 2), randn(4)
    ends = starts([30])
    out, lse = flash_attn_varlen_func(
        q, k, v, ends, ends, 30, 30, sinks=sinks, return_softmax_lse=True
    )
    tensors = [x.transpose(0, 1)[None] for x in (q, k, v)]
    expected = torch.logaddexp(reference(*tensors)[1][0], sinks[:, None])
    torch.testing.assert_close(lse, expected.float(), atol=1e-4, rtol=0)
    same = flex_attention(*tensors, enable_gqa=True, sinks=sinks)[0].transpose(0, 1)
    torch.testing.assert_close(out, same)


class Cache:
    """Three sequences' keys and values, in pages of 16 or else in entries of their own."""

    def __init__(self, form, dtype=torch.bfloat16):
        shape = (40, 16) if form == "paged" else (5, 192)
        self.k, self.v = rows(*shape, 2).to(dtype), rows(*shape, 2).to(dtype)
        order = torch.randperm(shape[0], device=DEVICE).int()
        self.table = order[:36].view(3, 12) if form == "paged" else order[:3, None]
        self.options = {"block_table": self.table}
        if form == "entries":
            self.options = {"cache_batch_idx": order[:3]}
        elif form == "plain":
            self.table, self.options = int32(range(3))[:, None], {}

    def of(self, b, length):
        return [x.bfloat16()[self.table[b]].flatten(0, 1)[:length] for x in (self.k, self.v)]


@pytest.mark.parametrize("form", ["plain", "entries", "paged"])
@pytest.mark.parametrize(("queries", "new"), [(1, 1), (30, 30), (4, 0), (2, 5)])
def test_new_keys_join_the_cache_and_are_attended_to(form, queries, new):
    cache, q, k, v = Cache(form), rows(3, queries, 4), rows(3, new, 2), rows(3, new, 2)
    before, lengths = [cache.of(b, n) for b, n in enumerate(KEYS)], int32(KEYS)
    appended = (k, v) if new else ()
    out = flash_attn_with_kvcache(
        q, cache.k, cache.v, *appended, cache_seqlens=lengths, causal=True, **cache.options
    )
    after = [cache.of(b, n + new) for b, n in enumerate(KEYS)]
    for b in range(3):
        for old, added, now in zip(before[b], (k[b], v[b]), after[b], strict=True):
            assert torch.equal(now, torch.cat([old, added]))
    assert lengths.tolist() == KEYS
    assert_matches(out.flatten(0, 1), lambda: [(q[b], *after[b]) for b in range(3)], right=0)


def mixed_step(cache, q, k, v, cached, ends, **options):
    return flash_attn_with_kvcache(
        q, cache.k, cache.v, k, v, cache_seqlens=cached, causal=True, cu_seqlens_q=ends,
        **cache.options, **options,
    )  # fmt: skip


def assert_step_matches(out, cache, q, k, cached, queries):
    ends = [*accumulate(queries, initial=0)]
    found = [
        (q[first:end], *cache.of(b, cached[b] + end - first))
        for b, (first, end) in enumerate(pairwise(ends))
    ]
    assert torch.equal(
        torch.cat([keys[len(keys) - len(q) :] for q, keys, _ in found]), k[: ends[-1]]
    )
    assert_matches(out[: ends[-1]], lambda: [each for each in found if len(each[0])], right=0)
    assert not out[ends[-1] :].any()


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_one_call_mixes_prefill_and_decoding(wrap):
    cache, cached, q, k, v = Cache("paged"), [100, 90, 0], rows(95, 4), rows(95, 2), rows(95, 2)
    out = wrap(mixed_step)(cache, q, k, v, int32(cached), starts(QUERIES), max_seqlen_q=70)
    assert_step_matches(out, cache, q, k, cached, QUERIES)


@needs_gpu
def test_a_cuda_graph_follows_changed_lengths():
    cache, q, k, v = Cache("paged"), rows(95, 4), rows(95, 2), rows(95, 2)
    lengths, ends = int32([0, 0, 0]), starts([1, 1, 1])
    mixed_step(cache, q, k, v, lengths, ends)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = mixed_step(cache, q, k, v, lengths, ends)
    for cached, queries in (([100, 90, 0], QUERIES), ([170, 91, 20], [1, 0, 60])):
        lengths.copy_(int32(cached))
        ends.copy_(starts(queries))
        graph.replay()
        assert_step_matches(out, cache, q, k, cached, queries)


@needs_gpu
@torch.no_grad()
def test_the_serving_example_gives_each_request_its_likeliest_tokens():
    example = runpy.run_path(str(SOURCE_DIR / "examples/serve.py"))
    random.seed(0)
    model, requests = example["Model"]().cuda(), example["random_requests"](60)
    prompts = [len(each.tokens) for each in requests]
    example["Server"](model).serve(requests)

    def attend(layer, q, k, v):
        return one_sequence(q, k, v, torch.float32, right=0)

    for request, prompt in zip(requests, prompts, strict=True):
        assert len(request.tokens) == request.length
        tokens = torch.tensor(request.tokens, device=DEVICE)
        logits = model(tokens, torch.arange(len(tokens), device=DEVICE), attend)[prompt - 1 : -1]
        assert (logits.amax(1) - logits.gather(1, tokens[prompt:, None])[:, 0]).max() < 1e-4


def test_packed_queries_take_a_block_table():
    cache, q = Cache("paged"), rows(sum(QUERIES), 4)
    out = flash_attn_varlen_func(
        q, cache.k, cache.v, starts(QUERIES), starts(KEYS), 70, 150, causal=True, **cache.options
    )
    found = [(each, *cache.of(b, KEYS[b])) for b, each in enumerate(q.split(QUERIES))]
    assert_matches(out, lambda: found, right=0)


def test_left_padding_is_hidden():
    cache, q, padding = Cache("plain"), rows(3, 2, 4), [0, 37, 5]
    out = flash_attn_with_kvcache(
        q, cache.k, cache.v, cache_seqlens=100, cache_leftpad=int32(padding), causal=True
    )
    found = [(q[b], *(x[first:] for x in cache.of(b, 100))) for b, first in enumerate(padding)]
    assert_matches(out.flatten(0, 1), lambda: found, right=0)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("packed", [False, True])
def test_queries_and_new_keys_are_rotated_by_their_positions(interleaved, causal, packed):
    angles = randn(192, 16)

    def rotated(x, positions):
        turned = x.double()
        first, second = (
            (slice(0, 32, 2), slice(1, 32, 2)) if interleaved else (slice(16), slice(16, 32))
        )
        z = (
            torch.complex(turned[..., first], turned[..., second])
            * (1j * angles[positions, None]).exp()
        )
        turned[..., first], turned[..., second] = z.real, z.imag
        return turned.bfloat16()

    cache, q, k, v = Cache("plain"), rows(3, 4, 4), rows(3, 4, 2), rows(3, 4, 2)
    tensors = [x.flatten(0, 1) if packed else x for x in (q, k, v)]
    out = flash_attn_with_kvcache(
        tensors[0], cache.k, cache.v, *tensors[1:], angles.cos(), angles.sin(), int32(KEYS),
        causal=causal, rotary_interleaved=interleaved,
        cu_seqlens_q=starts([4] * 3) if packed else None,
    )  # fmt: skip
    steps, found = torch.arange(4, device=DEVICE), []
    for b, length in enumerate(KEYS):
        found.append((rotated(q[b], length + steps * causal), *cache.of(b, length + 4)))
        torch.testing.assert_close(found[b][1][length:], rotated(k[b], length + steps))
    assert_matches(out.reshape(12, 4, 64), lambda: found, right=0 if causal else -1)


def test_a_latent_cache_holds_its_values_once(requests):
    cache, q, k = (
        randn(*shape, 576, dtype=torch.bfloat16) for shape in ((3, 160, 1), (3, 1, 16), (3, 1, 1))
    )
    out = flash_attn_with_kvcache(
        q, cache, cache[..., :512], k, k[..., :512], cache_seqlens=int32(KEYS)
    )
    assert all(torch.equal(cache[b, n], k[b, 0]) for b, n in enumerate(KEYS))
    found = [(q[b], cache[b, : n + 1], cache[b, : n + 1, :, :512]) for b, n in enumerate(KEYS)]
    assert_matches(out.flatten(0, 1), lambda: found)
    assert requests[0]["attention"]["value_columns"] == 512


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_float8_queries_take_a_scale_and_give_bfloat16(wrap):
    tensors = [rows(2, 150, heads).to(torch.float8_e4m3fn) for heads in (4, 2, 2)]
    scales = {f"{name}_descale": 0.5 + torch.rand(2, 2, device=DEVICE) for name in "qkv"}
    out = wrap(flash_attn_func)(*tensors, **scales)
    wide = [
        x.double().transpose(1, 2) * scale.repeat_interleave(x.shape[2] // 2, 1)[..., None, None]
        for x, scale in zip(tensors, scales.values(), strict=True)
    ]
    exact = reference(*wide)[0].transpose(1, 2)
    assert out.dtype == torch.bfloat16 and (out - exact).norm() < 2**-7 * exact.norm()


def test_a_float8_cache_is_scaled_and_saturates():
    cache, q, k, v = (
        Cache("paged", torch.float8_e4m3fn),
        rows(3, 1, 4),
        rows(3, 1, 2),
        rows(3, 1, 2),
    )
    v[0, 0, 0, 0] = 1e4
    k_scale, v_scale = torch.tensor([0.5, 2], device=DEVICE), torch.tensor(0.25, device=DEVICE)
    out = flash_attn_with_kvcache(
        q, cache.k, cache.v, k, v, cache_seqlens=int32(KEYS), k_descale=k_scale, v_descale=v_scale,
        **cache.options,
    )  # fmt: skip
    stored = [cache.of(b, n + 1) for b, n in enumerate(KEYS)]
    assert stored[0][1][-1, 0, 0] == 448
    assert torch.equal(stored[1][0][-1], (k[1, 0] / k_scale[:, None]).to(cache.k.dtype).bfloat16())
    found = [(q[b], x * k_scale[:, None], y * v_scale) for b, (x, y) in enumerate(stored)]
    assert_matches(out.flatten(0, 1), lambda: found)


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"cache_seqlens": lambda: int32(KEYS).long()}, r"make it int32 \[3\]"),
        ({"cache_seqlens": lambda: int32([1, 2])}, r"make it int32 \[3\]"),
        ({"block_table": lambda: int32(KEYS)}, r"make it int32 \[3, pages\]"),
        ({"k": lambda: rows(3, 1, 2), "v": lambda: rows(3, 1, 2)}, "all of k, v and cache_seqlens"),
        (
            {"k": lambda: rows(3, 1, 4), "v": lambda: rows(3, 1, 4), "cache_seqlens": lambda: 1},
            "append",
        ),
        ({"rotary_cos": lambda: randn(192, 8)}, "all of k, v and cache_seqlens"),
        ({"num_splits": lambda: 4}, "pass 0 for kcd to choose"),
        ({"max_seqlen_q": lambda: 4}, "pass cu_seqlens_q too"),
        ({"sinks": lambda: randn(2)}, "each of the query's 4 heads"),
        ({"k_descale": lambda: randn(2)}, "is for float8_e4m3fn"),
    ],
)
def test_a_bad_argument_says_what_to_do(options, cure):
    cache = Cache("plain")
    with pytest.raises(RuntimeError, match=cure):
        flash_attn_with_kvcache(
            rows(3, 1, 4), cache.k, cache.v, **{name: make() for name, make in options.items()}
        )


@needs_gpu
def test_a_paged_cache_refuses_a_gradient():
    cache = Cache("paged")
    out = flash_attn_with_kvcache(rows(3, 1, 4, grad=True), cache.k, cache.v, **cache.options)
    with pytest.raises(kcd.Error, match="the backward pass takes no page_table"):
        out.sum().backward()
