"""Attention's work for PyTorch's FLOP counter. As for PyTorch's own, masked positions count too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from ._operators import options_in


def _lengths(named: dict[str, Tensor], side: str, batch: int) -> list[int]:
    """Of each sequence's queries or keys. A fake table counts as the most allowed."""
    starts, lengths = named.get(f"{side}_starts"), named.get(f"{side}_lengths")
    table = starts if lengths is None else lengths
    if table is not None and not (table.is_meta or is_fake(table)):
        return (table.diff() if lengths is None else table).tolist()
    if "bounds" in named and table is not None:
        return [named["bounds"].shape[1 if side == "query" else 2]] * batch
    pages = named["page_table"].shape[1] if side == "key" and "page_table" in named else 1
    return [named[side].shape[2] * pages] * batch


def _scores(inputs: Sequence[Tensor], frozen: str) -> int:
    """How many there are, over all sequences and heads."""
    named = dict(zip(options_in(frozen).roles(), inputs, strict=False))
    batch, heads = named["query"].shape[:2]
    batch = named["query_starts"].shape[0] - 1 if "query_starts" in named else batch
    queries, keys = (_lengths(named, side, batch) for side in ("query", "key"))
    if "new_key" in named:
        is_counted = "query_starts" in named or "query_lengths" in named
        added = queries if is_counted else [named["new_key"].shape[2]] * batch
        keys = [old + new for old, new in zip(keys, added, strict=True)]
    return heads * sum(rows * columns for rows, columns in zip(queries, keys, strict=True))


@register_flop_formula(torch.ops.kcd.attention, get_raw=True)
def _forward(inputs: Sequence[Tensor], integers: Any, frozen: str, **_: Any) -> int:
    return 2 * _scores(inputs, frozen) * (inputs[0].shape[3] + inputs[2].shape[3])


@register_flop_formula(torch.ops.kcd.attention_appending, get_raw=True)
def _forward_appending(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rest: Sequence[Tensor],
    outputs: Any,
    integers: Any,
    frozen: str,
    **_: Any,
) -> int:
    return _forward([query, key, value, *rest], integers, frozen)


@register_flop_formula(torch.ops.kcd.attention_backward, get_raw=True)
def _backward(inputs: Sequence[Tensor], results: Any, integers: Any, frozen: str, **_: Any) -> int:
    """It computes the scores again, and then the gradients of both products."""
    return 2 * _scores(inputs, frozen) * (3 * inputs[0].shape[3] + 2 * inputs[2].shape[3])
