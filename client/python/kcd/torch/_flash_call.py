"""What FlashAttention's functions share: checks of their arguments, and the call that they make."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._attention import Options
from ._dispatch import BadArgument, check_operands, checked_sinks, dispatch
from ._flash_mods import alibi, diagonal_of, soft_cap, window
from ._mods import Mod, both, in_turn


class Arguments(NamedTuple):
    """Those that mean the same in every function."""

    dropout_p: float = 0.0
    softmax_scale: float | None = None
    causal: bool = False
    window_size: Sequence[int] = (-1, -1)
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    deterministic: bool = False
    return_softmax_lse: bool = False
    num_splits: int = 0
    sinks: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    score_mod: Mod | None = None
    mask_mod: Mod | None = None


class Call(NamedTuple):
    """The arguments of `dispatch`."""

    tensors: Sequence[Tensor]
    mask_mod: Mod | None
    score_mod: Mod | None
    options: Options


def checked_table(
    name: str, table: Tensor, like: Tensor, rows: int | None, rank: int = 1
) -> Tensor:
    """`rows` is its first size, or None for any but 0."""
    fits = table.ndim == rank and (table.shape[0] != 0 if rows is None else table.shape[0] == rows)
    if table.dtype != torch.int32 or not fits or table.device != like.device:
        shape = f"[{'batch + 1' if rows is None else rows}{', pages' * (rank - 1)}]"
        raise BadArgument(
            f"{name} is {table.dtype} {list(table.shape)} on {table.device}; make it int32 {shape} "
            f"on {like.device}"
        )
    return table


def check_heads(q: Tensor, k: Tensor, v: Tensor, ranks: tuple[int, int], layouts: str) -> None:
    if (
        (q.ndim, k.ndim) != ranks
        or k.shape[:-1] != v.shape[:-1]
        or k.shape[-2] == 0
        or q.shape[-2] % k.shape[-2] != 0
    ):
        raise misfit(q, k, v, layouts)
    check_operands(q, k, v)


def misfit(q: Tensor, k: Tensor, v: Tensor, layouts: str) -> BadArgument:
    return BadArgument(
        f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}; make "
        f"{layouts}, give k and v the same length and heads, and q a multiple of those heads"
    )


def heads_first(tensor: Tensor) -> Tensor:
    """From FlashAttention's layout, packed or not, to the kernels'."""
    return (tensor.unsqueeze(0) if tensor.ndim == 3 else tensor).transpose(1, 2)


def _checked_descale(name: str, descale: Tensor, scaled: Tensor, batch: int, heads: int) -> Tensor:
    shape = (1, 1, *descale.shape)[-2:]
    if scaled.dtype != torch.float8_e4m3fn:
        raise BadArgument(f"{name} is for float8_e4m3fn, but {name[0]} is {scaled.dtype}; drop it")
    if descale.ndim > 2 or shape[0] not in (1, batch) or shape[1] not in (1, heads):
        raise BadArgument(
            f"{name} has shape {list(descale.shape)}; make it broadcast to [{batch}, {heads}], for "
            "the batch and the keys' heads"
        )
    return descale.float().reshape(shape)


def call_for(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    given: Arguments,
    named: dict[str, Tensor],
    most: tuple[int, int] | None = None,
) -> Call:
    """`named` has the tensors of the request's `sequences`, and `most` bounds their lengths."""
    query, key, value = heads_first(q), heads_first(k), heads_first(v)
    batch = named["query_starts"].shape[0] - 1 if "query_starts" in named else query.shape[0]
    heads, queries, keys = query.shape[1], query.shape[2], key.shape[2]
    if "page_table" in named:
        if keys % 16 != 0:
            raise BadArgument(f"the cache has pages of {keys} keys; make that a multiple of 16")
        keys *= named["page_table"].shape[1]
    if given.num_splits not in (0, 1):
        raise BadArgument(
            f"num_splits is {given.num_splits}; pass 0 for kcd to choose, or 1 for no splits"
        )
    if most is not None:
        if most[0] < 0 or most[1] < 0:
            raise BadArgument(f"max_seqlen_q and max_seqlen_k are {most}; neither may be negative")
        named = {**named, "bounds": query.new_empty((0, *most))}

    diagonal = diagonal_of(named, queries, keys)
    longest = queries if most is None else most[0]
    mask_mod = both(window(given.window_size, given.causal, diagonal, longest), given.mask_mod)
    score_mod = given.score_mod
    if given.softcap > 0:
        score_mod = in_turn(score_mod, soft_cap(float(given.softcap)))
    if given.alibi_slopes is not None:
        score_mod = in_turn(score_mod, alibi(given.alibi_slopes, batch, heads, diagonal))

    if given.sinks is not None:
        named = {**named, "sinks": checked_sinks(given.sinks, heads)}
    for name, field, descale, scaled in (
        ("q_descale", "key_scale", given.q_descale, query),
        ("k_descale", "key_scale", given.k_descale, key),
        ("v_descale", "value_scale", given.v_descale, value),
    ):
        if descale is not None:
            descale = _checked_descale(name, descale, scaled, batch, key.shape[1])
            named = {**named, field: named[field] * descale if field in named else descale}
    options = Options(
        scale=None if given.softmax_scale is None else float(given.softmax_scale),
        lse=bool(given.return_softmax_lse),
        batch_invariant=given.num_splits == 1,
        dropout=float(given.dropout_p),
        deterministic=bool(given.deterministic),
        named=tuple(named),
    )
    return Call((query, key, value, *named.values()), mask_mod, score_mod, options)


def in_layout_of(q: Tensor, results: Sequence[Tensor]) -> list[Tensor]:
    """The kernels' out, and any lse, as FlashAttention gives them."""
    found = [results[0].transpose(1, 2), *results[1:]]
    return [each.squeeze(0) for each in found] if q.ndim == 3 else found


def run(q: Tensor, call: Call) -> Tensor | tuple[Tensor, Tensor]:
    results = in_layout_of(q, dispatch(call.tensors, call.mask_mod, call.score_mod, call.options))
    return (results[0], results[1]) if call.options.lse else results[0]
