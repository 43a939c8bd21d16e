"""FlashAttention 2's function for inference, with its arguments. Dynamo traces through it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._dispatch import BadArgument
from ._flash_call import Arguments, call_for, check_heads, checked_table, heads_first, run
from ._mods import Mod, both


def _check_new_rows(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    leading = (q.shape[0],) if q.ndim == 3 else (q.shape[0], k.shape[1] if k.ndim == 4 else 1)
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        shape = (*leading, *cache.shape[2:])
        if new.shape != shape or new.dtype != q.dtype:
            raise BadArgument(
                f"{name} is {new.dtype} {list(new.shape)}; to append it to {name}_cache, make it "
                f"{q.dtype} {list(shape)}"
            )


def _positions(x: Tensor, cached: Tensor, starts: Tensor | None, advance: bool) -> Tensor:
    """Of each row of `x`. Unless they `advance`, all of a sequence's are that of its first."""
    steps = torch.arange(x.shape[-3], dtype=torch.int32, device=x.device)
    if starts is None:
        return cached[:, None] + steps * int(advance)
    owners = torch.bucketize(steps, starts[1:-1].contiguous(), right=True)
    return cached[owners] + (steps - starts[owners]) * int(advance)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    # A row outside the sequences may have any position, and the kernel reports a wrong length.
    positions = positions.clamp(0, cos.shape[0] - 1)
    cos, sin = cos[positions].unsqueeze(-2).float(), sin[positions].unsqueeze(-2).float()
    half, axis = cos.shape[-1], -1 if interleaved else -2
    pairs = torch.unflatten(x[..., : 2 * half], -1, (half, 2) if interleaved else (2, half))
    first, second = pairs.unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)


def _check_rotary(cos: Tensor, sin: Tensor, head_dim: int, longest: int) -> None:
    if (
        cos.ndim != 2
        or cos.shape != sin.shape
        or cos.shape[0] < longest
        or 2 * cos.shape[1] > head_dim
    ):
        raise BadArgument(
            f"rotary_cos and rotary_sin have shapes {list(cos.shape)} and {list(sin.shape)}; make "
            f"both [at least {longest} positions, at most {head_dim // 2}]"
        )


def _past_padding(leftpad: Tensor) -> Mod:
    return lambda b, h, q_idx, kv_idx: kv_idx >= leftpad[b]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    sinks: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Any:
    """As flash_attn.flash_attn_with_kvcache. It appends `k` and `v` to the caches, in place.

    With `cu_seqlens_q`, `q`, `k` and `v` are [all positions, heads, head dim], so that one call can
    mix prefill and decoding. To the mods, `kv_idx` counts from the start of a sequence's cache, and
    `q_idx` from its first query in this call.
    """
    packed = cu_seqlens_q is not None
    layouts = (
        f"q [{'all positions' if packed else 'batch, length'}, heads, head dim] and the caches"
    )
    ranks = 3 if packed else 4, 4
    check_heads(q, k_cache, v_cache, ranks, f"{layouts} [batch or pages, length, heads, head dim]")
    named, batch, longest = {}, q.shape[0], k_cache.shape[1]
    if cu_seqlens_q is not None:
        named["query_starts"] = checked_table("cu_seqlens_q", cu_seqlens_q, q, None)
        batch = cu_seqlens_q.shape[0] - 1
    elif max_seqlen_q is not None:
        raise BadArgument("max_seqlen_q is for a packed q; pass cu_seqlens_q too, or drop it")

    if block_table is not None:
        if cache_batch_idx is not None:
            raise BadArgument("pass block_table or cache_batch_idx, but not both")
        named["page_table"] = checked_table("block_table", block_table, q, batch, 2)
        longest *= block_table.shape[1]
    elif cache_batch_idx is not None:
        named["key_entries"] = checked_table("cache_batch_idx", cache_batch_idx, q, batch)
    elif k_cache.shape[0] < batch:
        raise BadArgument(
            f"k_cache has a batch of {k_cache.shape[0]} for {batch} sequences; give it an entry "
            "for each, or pass cache_batch_idx or block_table"
        )
    elif k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    if isinstance(cache_seqlens, Tensor):
        named["key_lengths"] = checked_table("cache_seqlens", cache_seqlens, q, batch)
    elif cache_seqlens is not None:
        named["key_lengths"] = q.new_full((batch,), cache_seqlens, dtype=torch.int32)
    if cache_leftpad is not None:
        leftpad = checked_table("cache_leftpad", cache_leftpad, q, batch)
        mask_mod = both(_past_padding(leftpad), mask_mod)

    rotates = rotary_cos is not None or rotary_sin is not None
    if k is not None and v is not None and cache_seqlens is not None:
        _check_new_rows(q, k, v, k_cache, v_cache)
        if rotary_cos is not None and rotary_sin is not None:
            _check_rotary(rotary_cos, rotary_sin, q.shape[-1], longest)
            is_ordered = causal or window_size[0] >= 0 or window_size[1] >= 0
            of_q = _positions(q, named["key_lengths"], cu_seqlens_q, is_ordered)
            of_k = _positions(k, named["key_lengths"], cu_seqlens_q, True)
            q = _rotated(q, rotary_cos, rotary_sin, of_q, rotary_interleaved)
            k = _rotated(k, rotary_cos, rotary_sin, of_k, rotary_interleaved)
        elif rotates:
            raise BadArgument("only one of rotary_cos and rotary_sin is given; pass both")
        named["new_key"], named["new_value"] = heads_first(k), heads_first(v)
    elif k is not None or v is not None or rotates:
        raise BadArgument("to append or to rotate, pass all of k, v and cache_seqlens")

    given = Arguments(
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        return_softmax_lse=return_softmax_lse,
        num_splits=num_splits,
        sinks=sinks,
        k_descale=k_descale,
        v_descale=v_descale,
        score_mod=score_mod,
        mask_mod=mask_mod,
    )
    most = None if max_seqlen_q is None else (int(max_seqlen_q), longest)
    return run(q, call_for(q, k_cache, v_cache, given, named, most))
