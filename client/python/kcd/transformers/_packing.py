"""Keeps documents apart that are packed into one row, by cu_seq_lens or by position_ids."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .._library import Error
from ..torch import BlockMask, create_block_mask
from ._mask import Pattern, has_kcd, is_readable

_MISFIT = (
    "cu_seq_lens_q and cu_seq_lens_k do not describe this call; they must count all the queries "
    "and all the keys, padding and cached ones included, row after row, and put each causal query "
    "in the same document as its own key"
)
# An additive mask hides a key with this or less.
_HIDDEN = -1e4
_CROWDED = (
    "the model chose each query's keys from the whole row, and not from its own document; pass "
    "position_ids that restart at each document and no attention_mask, or give each document a "
    "row of its own"
)


def _require(condition: Tensor, message: str) -> None:
    if not is_readable(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise Error(message)


def _documents(
    shape: tuple[int, ...], pattern: Pattern | None, is_causal: bool, q_ends: Tensor, k_ends: Tensor
) -> tuple[Tensor, Tensor]:
    """The document of each query and of each key."""
    batch, _, queries, keys = shape
    rows, q_idx, kv_idx = (torch.arange(n, device=q_ends.device) for n in (batch, queries, keys))
    # A static cache has slots beyond the keys seen, and a sliding one has dropped the first keys.
    dropped = pattern.kv_offset if pattern else 0
    seen = pattern.q_offset + queries if pattern and is_causal else dropped + keys

    def documents(ends: Tensor, length: int | Tensor, positions: Tensor) -> Tensor:
        return torch.bucketize(rows[:, None] * length + positions, ends, right=True)

    of_query = documents(q_ends, queries, q_idx)
    fits = (q_ends[-1] == batch * queries) & (k_ends[-1] == batch * seen)
    if is_causal:
        fits = fits & (of_query == documents(k_ends, seen, q_idx + seen - queries)).all()
    _require(fits & (len(q_ends) == len(k_ends)), _MISFIT)
    return of_query, documents(k_ends, seen, kv_idx + dropped)


def _check_choice(tables: list[Tensor], of_query: Tensor, of_key: Tensor) -> None:
    """A sparse model gives each query a budget of keys, and may have spent it on other documents.

    Hiding those would not bring back the keys of its own that they displaced.
    """
    shown = [x if x.dtype is torch.bool else x > _HIDDEN for x in tables]
    seen = shown[0] if len(shown) == 1 else shown[0] & shown[1]
    queries, keys = seen.shape[2:]
    own = of_query[:, None, :, None] == of_key[:, None, None, :]
    earlier = torch.ones(queries, keys, dtype=torch.bool, device=seen.device).tril(keys - queries)
    crowded = (seen & earlier & ~own).any(3) & (~seen & earlier & own).any(3)
    _require(~crowded.any(), _CROWDED)


def _once(pattern: Pattern | None, inputs: list[Tensor], key: Any, make: Callable[[], Any]) -> Any:
    """`make` waits for the GPU, so the layers that share a mask share its result."""
    if pattern is None or torch.compiler.is_compiling():
        return make()
    key = (key, *((id(each), each.is_inference() or each._version) for each in inputs))
    last = pattern.memo.get("documents")
    if last is None or last[0] != key:
        # The inputs are kept, so that their ids are not used again.
        last = pattern.memo["documents"] = key, inputs, make()
    return last[2]


def keep_documents_apart(
    blocks: BlockMask | None,
    pattern: Pattern | None,
    tables: list[Tensor],
    shape: tuple[int, ...],
    device: torch.device,
    is_causal: bool,
    q_ends: Tensor | None,
    k_ends: Tensor | None,
) -> BlockMask | None:
    """Narrows `blocks`, which are `pattern`'s if there is one, by cu_seq_lens.

    `tables` are the layer's dense masks, at most two. They have the scores' `shape`.
    """
    if q_ends is None and k_ends is None:
        return blocks
    if q_ends is None or k_ends is None:
        raise Error("only one of cu_seq_lens_q and cu_seq_lens_k is given; pass both")
    batch, _, queries, keys = shape

    def narrow() -> tuple[BlockMask, Tensor, Tensor]:
        ends = q_ends.to(device), k_ends.to(device)
        of_query, of_key = _documents(shape, pattern, is_causal, *ends)
        wider = None if blocks is None else blocks.mask_mod

        def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
            same = of_query[b, q_idx] == of_key[b, kv_idx]
            return same if wider is None else same & wider(b, h, q_idx, kv_idx)

        return create_block_mask(mask_mod, batch, None, queries, keys, device), of_query, of_key

    narrowed, of_query, of_key = _once(pattern, [q_ends, k_ends], is_causal, narrow)
    if tables:
        _check_choice(tables, of_query, of_key)
    return narrowed  # type: ignore[no-any-return]


def find_documents_despite_a_cache() -> None:
    """Reads documents from position_ids also when the model has just made an empty cache.

    Models make one by default, and transformers' masks then let documents see each other, where
    FlashAttention keeps them apart.
    """
    original: Any = masking_utils._preprocess_mask_arguments

    def preprocess(*args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        if len(args) < 5 or not has_kcd(args[0]):
            return found
        is_ready, padding, documents, queries, keys, first, dropped = found
        positions = args[4]
        if is_ready or padding is not None or documents is not None or args[3] is None:
            return found
        # With a key for each query and no more, nothing is cached.
        if positions is None or positions.ndim != 2 or not 1 < queries == keys or dropped != 0:
            return found
        starts = (positions.diff() < 0) | (positions[:, 1:] == 0)
        if is_readable(starts) and not starts.any():
            return found
        documents = torch.nn.functional.pad(starts.cumsum(1), (1, 0)).expand(len(args[1]), -1)
        return is_ready, padding, documents, queries, keys, first, dropped

    masking_utils._preprocess_mask_arguments = preprocess
