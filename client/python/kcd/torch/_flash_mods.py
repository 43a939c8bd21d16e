"""The mods that stand for FlashAttention's arguments, which align the last query and key."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._tracing.trace import at_launch
from ._dispatch import BadArgument
from ._mods import Mod, both

# No sequence is longer. Bounding a window or a diagonal by this keeps the kernel's sums in 32 bits.
_LONGEST = 10**9

# In a mod, gives from `b` how many more keys than queries the sequence has, plus a number.
Diagonal = Callable[[Any, int], Any]


def _length(b: Any, starts: Tensor | None, lengths: Tensor | None, rows: int) -> Any:
    if lengths is not None:
        return lengths[b]
    return at_launch(b, rows) if starts is None else starts[b + 1] - starts[b]


def diagonal_of(named: Mapping[str, Tensor], queries: int, keys: int) -> Diagonal:
    """`named` has a request's tables. The numbers are the lengths of a side that has none."""
    query_starts, query_lengths = named.get("query_starts"), named.get("query_lengths")
    key_starts, key_lengths = named.get("key_starts"), named.get("key_lengths")
    has_query_table = query_starts is not None or query_lengths is not None
    if not has_query_table and key_starts is None and key_lengths is None:
        return lambda b, shift: at_launch(b, keys - queries + shift)
    if "new_key" in named:
        # A sequence whose queries are counted by a table gets a new key for each.
        queries = 0 if has_query_table else queries - named["new_key"].shape[2]
        query_starts = query_lengths = None

    def diagonal(b: Any, shift: int) -> Any:
        ahead = _length(b, key_starts, key_lengths, keys)
        return (ahead - _length(b, query_starts, query_lengths, queries) + shift).int()

    return diagonal


def window(
    window_size: Sequence[int], causal: bool, diagonal: Diagonal, queries: int
) -> Mod | None:
    """No sequence has more than `queries`."""
    if len(window_size) != 2:
        raise BadArgument(f"window_size is {window_size}; give (left, right), with -1 for no limit")
    left, right = min(window_size[0], _LONGEST), 0 if causal else min(window_size[1], _LONGEST)

    def from_left(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return kv_idx - q_idx >= diagonal(b, -left)

    def up_to_right(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return kv_idx - q_idx <= diagonal(b, right)

    # A lone query has no key to its right, and a call without a mask is quicker.
    return both(
        from_left if left >= 0 else None, up_to_right if right >= 0 and queries > 1 else None
    )


def soft_cap(cap: float) -> Mod:
    return lambda score, b, h, q_idx, kv_idx: cap * torch.tanh(score / cap)


def alibi(alibi_slopes: Tensor, batch: int, heads: int, diagonal: Diagonal) -> Mod:
    if alibi_slopes.shape != ((heads,) if alibi_slopes.ndim == 1 else (batch, heads)):
        raise BadArgument(
            f"alibi_slopes has shape {list(alibi_slopes.shape)}; make it [{heads}] or "
            f"[{batch}, {heads}], with one slope for each of q's heads"
        )
    if alibi_slopes.dtype != torch.float32:
        raise BadArgument(f"alibi_slopes is {alibi_slopes.dtype}; convert it with .float()")

    def biased(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        slope = alibi_slopes[h] if alibi_slopes.ndim == 1 else alibi_slopes[b, h]
        shift = torch.clamp(diagonal(b, 0), -_LONGEST, _LONGEST)
        return score - slope * torch.abs(kv_idx - q_idx - shift)

    return biased
