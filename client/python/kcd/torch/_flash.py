"""FlashAttention 2's functions for training, with their arguments. Dynamo traces through them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._dispatch import BadArgument
from ._flash_call import Arguments, Call, call_for, check_heads, checked_table, misfit, run
from ._mods import Mod


def _refuse_weights(return_attn_probs: bool) -> None:
    if return_attn_probs:
        raise BadArgument(
            "kcd forms no attention weights for return_attn_probs=True; for the log-sum-exp, pass "
            "return_softmax_lse=True"
        )


def _with_lengths(
    named: dict[str, Tensor], q: Tensor, batch: int, used_q: Tensor | None, used_k: Tensor | None
) -> dict[str, Tensor]:
    if used_q is not None:
        named["query_lengths"] = checked_table("seqused_q", used_q, q, batch)
    if used_k is not None:
        named["key_lengths"] = checked_table("seqused_k", used_k, q, batch)
    return named


def batched_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    given: Arguments,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Call:
    layouts = "each [batch, length, heads, head dim] with one batch"
    if k.shape[:1] != q.shape[:1]:
        raise misfit(q, k, v, layouts)
    check_heads(q, k, v, (4, 4), layouts)
    return call_for(q, k, v, given, _with_lengths({}, q, q.shape[0], seqused_q, seqused_k))


def packed_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    given: Arguments,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    most: tuple[int, int],
    block_table: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Call:
    if block_table is None:
        check_heads(q, k, v, (3, 3), "each [all positions, heads, head dim]")
    else:
        layouts = "q [all positions, heads, head dim] and the others [pages, page size, heads, ...]"
        check_heads(q, k, v, (3, 4), layouts)
    named = {"query_starts": checked_table("cu_seqlens_q", cu_seqlens_q, q, None)}
    batch = cu_seqlens_q.shape[0] - 1
    if cu_seqlens_k is not None:
        checked_table("cu_seqlens_k", cu_seqlens_k, q, batch + 1)
        if block_table is None:
            named["key_starts"] = cu_seqlens_k
        elif seqused_k is None:
            seqused_k = cu_seqlens_k.diff()
    elif block_table is None or seqused_k is None:
        raise BadArgument("cu_seqlens_k is None; pass it, or else block_table and seqused_k")
    if block_table is not None:
        named["page_table"] = checked_table("block_table", block_table, q, batch, 2)
    return call_for(q, k, v, given, _with_lengths(named, q, batch, seqused_q, seqused_k), most)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    sinks: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_softmax_lse: bool = False,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Any:
    """As flash_attn.flash_attn_func, on tensors of [batch, length, heads, head dim].

    The causal mask, the window and ALiBi align the last query with the last key. The mods see
    positions from 0 on both sides. `score_mod` comes before the soft cap, and that before ALiBi.
    `seqused_q` and `seqused_k` say how many of each entry's rows count. The other rows give zeros.
    """
    _refuse_weights(return_attn_probs)
    given = Arguments(
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_softmax_lse=return_softmax_lse,
        sinks=sinks,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        score_mod=score_mod,
        mask_mod=mask_mod,
    )
    return run(q, batched_call(q, k, v, given, seqused_q, seqused_k))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    sinks: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_softmax_lse: bool = False,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Any:
    """As flash_attn.flash_attn_varlen_func, on tensors of [all positions, heads, head dim].

    To the mods, `b` is the sequence, and positions count from its start. With `block_table`, `k`
    and `v` are [pages, page size, heads, head dim], and there is no gradient.
    """
    _refuse_weights(return_attn_probs)
    given = Arguments(
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_softmax_lse=return_softmax_lse,
        sinks=sinks,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        score_mod=score_mod,
        mask_mod=mask_mod,
    )
    tables = cu_seqlens_q, cu_seqlens_k
    most = int(max_seqlen_q), int(max_seqlen_k)
    return run(q, packed_call(q, k, v, given, *tables, most, block_table, seqused_q, seqused_k))
