"""scaled_dot_product_attention, with PyTorch's arguments and checks. Dynamo traces through it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._tracing.trace import at_launch
from ._attention import Options
from ._dispatch import BadArgument, autocast, check_operands, dispatch, is_autocasting
from ._mods import Mod, both, causal, in_turn, up_to_diagonal


def _misfit(tensors: Sequence[Tensor], cure: str) -> BadArgument:
    query, key, value = (list(each.shape) for each in tensors)
    return BadArgument(f"query, key and value have shapes {query}, {key} and {value}; {cure}")


def _broadcast(shapes: Sequence[Sequence[int]]) -> list[int] | None:
    """torch.broadcast_shapes imports SymPy, and Dynamo cannot catch its error."""
    result = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for dim in range(-len(shape), 0):
            if result[dim] == 1:
                result[dim] = shape[dim]
            elif shape[dim] != 1 and shape[dim] != result[dim]:
                return None
    return result


def _leading_shape(tensors: Sequence[Tensor], enable_gqa: bool) -> list[int]:
    """The result's sizes before its last two. The last of them counts the heads."""
    shapes = [[*each.shape[:-2]] for each in tensors]
    if enable_gqa:
        if not all(shapes):
            raise _misfit(tensors, "give each a dimension of heads, or drop enable_gqa")
        heads = shapes[0][-1]
        if any(shape[-1] == 0 or heads % shape[-1] != 0 for shape in shapes[1:]):
            raise _misfit(tensors, "make query's heads a multiple of key's and of value's")
        shapes = [[*shape[:-1], heads] for shape in shapes]
    leading = _broadcast(shapes)
    if leading is None:
        hint = "" if enable_gqa else ", or pass enable_gqa=True if key and value have fewer heads"
        raise _misfit(tensors, f"make all but their last two dimensions broadcast{hint}")
    return leading


def _with_one_batch(tensor: Tensor, batch: Sequence[int]) -> Tensor:
    """Broadcasts all before the last three dimensions to `batch`, and makes one of them."""
    last = (1, 1, 1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *last).reshape(math.prod(batch), *last)


def _in_four_dims(tensors: Sequence[Tensor], leading: Sequence[int]) -> list[Tensor]:
    """As the kernels take them: key and value have equal heads, which divide the query's."""
    heads = leading[-1] if leading else 1
    query, key, value = (_with_one_batch(each, leading[:-1]) for each in tensors)
    if key.shape[1] != value.shape[1]:
        key, value = _with_heads(key, heads), _with_heads(value, heads)
    return [_with_heads(query, heads), key, value]


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    own = tensor.shape[1]
    if own == 1 or own == heads:
        return tensor.expand(-1, heads, -1, -1)
    return tensor.repeat_interleave(heads // own, 1)


def _check_mask(mask: Tensor, query: Tensor, scores: list[int]) -> None:
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise BadArgument(
            f"attn_mask is {mask.dtype}; convert it to bool, float32 or query's {query.dtype}"
        )
    if mask.device != query.device:
        raise BadArgument(
            f'attn_mask is on {mask.device}; move it to query with .to("{query.device}")'
        )
    if _broadcast([scores, mask.shape]) != scores:
        raise BadArgument(
            f"attn_mask has shape {list(mask.shape)}; make it broadcast to the scores' {scores}"
        )


def _reader(mask: Tensor, batch: Sequence[int]) -> Mod:
    """Gives the mask's element at (b, h, q_idx, kv_idx).

    It reads no index that the mask is broadcast over, so that a bool mask is searched once for all
    heads, and a gradient is no larger than the mask. The batch is the exception, since a mask for a
    batch of one must not need a kernel of its own.
    """
    if mask.ndim > 3 and len(batch) > 1:
        is_shared = math.prod(mask.shape[:-3]) == 1
        mask = mask.flatten(0, -4) if is_shared else _with_one_batch(mask, batch)
    has_batch = mask.ndim == 4
    batch_step = 1 if has_batch and mask.shape[0] != 1 else 0
    # `read` counts from the end, so -1 is the keys.
    read, kept = [], [*mask.shape[:-3]]
    for dim in range(-min(mask.ndim, 3), 0):
        is_expanded = mask.shape[dim] > 1 and mask.stride(dim) == 0
        # An exported program does not check strides, and may be given a mask that is not expanded.
        if is_expanded and not mask.requires_grad and not torch.compiler.is_exporting():
            mask = mask.narrow(dim, 0, 1)
        if mask.shape[dim] != 1:
            read.append(dim)
            kept.append(mask.shape[dim])
    # A DTensor cannot squeeze several dimensions at once.
    table = mask if len(kept) == mask.ndim else mask.view(kept)

    def element(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        indices = [(h, q_idx, kv_idx)[dim] for dim in read]
        if has_batch:
            indices = [b * at_launch(b, batch_step), *indices]
        return table[tuple(indices)] if indices else table

    return element


def _adding(element: Mod) -> Mod:
    return lambda score, b, h, q_idx, kv_idx: score + element(b, h, q_idx, kv_idx)


def _causal_bias(bias: Any, queries: int, keys: int) -> Mod:
    if bias.seq_len_q != queries or bias.seq_len_kv != keys:
        raise BadArgument(
            f"attn_mask was made for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but "
            f"there are {queries} and {keys}; make one for these lengths"
        )
    return up_to_diagonal(keys - queries) if bias.variant.name == "LOWER_RIGHT" else causal


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Tensor:
    """As torch.nn.functional.scaled_dot_product_attention, but always one fused kernel.

    `score_mod` comes before `attn_mask` is added. To the mods, `h` is the third dimension from the
    end, and `b` counts through all that come before it.
    """
    if query.is_nested or key.is_nested or value.is_nested:
        raise BadArgument("kcd takes no nested tensor; pad it, and hide the padding with mask_mod")
    if is_casting := is_autocasting(query):
        query, key, value = autocast(query), autocast(key), autocast(value)
    tensors: Sequence[Tensor] = query, key, value
    shape, key_shape, value_shape = query.shape, key.shape, value.shape
    if len(shape) < 2 or len(key_shape) < 2 or len(value_shape) < 2:
        raise _misfit(tensors, "give each at least two dimensions: [..., length, head dim]")
    queries, keys = shape[-2], key_shape[-2]
    if value_shape[-2] != keys:
        raise _misfit(tensors, "give key and value the same length")
    check_operands(query, key, value)
    leading = [*shape][:-2]
    is_plain = len(shape) == len(key_shape) == len(value_shape) == 4 and (
        key_shape[0] == value_shape[0] == shape[0] and key_shape[1] == value_shape[1]
    )
    if not is_plain or key_shape[1] != shape[1]:
        leading = _leading_shape(tensors, enable_gqa)
        if not is_plain or leading[1] != shape[1]:
            tensors = _in_four_dims(tensors, leading)

    if attn_mask is None:
        mask_mod = both(causal, mask_mod) if is_causal else mask_mod
    elif is_causal:
        raise BadArgument(
            "attn_mask cannot go with is_causal=True; put the causal mask in attn_mask or mask_mod"
        )
    # Its elements mean nothing. It is known by name, since importing its module imports Dynamo.
    elif type(attn_mask).__name__ == "CausalBias":
        mask_mod = both(_causal_bias(attn_mask, queries, keys), mask_mod)
    else:
        attn_mask = autocast(attn_mask) if is_casting else attn_mask
        _check_mask(attn_mask, query, [*leading, queries, keys])
        element = _reader(attn_mask, leading[:-1])
        if attn_mask.dtype == torch.bool:
            mask_mod = both(element, mask_mod)
        else:
            score_mod = in_turn(score_mod, _adding(element))

    options = Options(scale=None if scale is None else float(scale), dropout=float(dropout_p))
    out = dispatch(tensors, mask_mod, score_mod, options)[0]
    return out if len(leading) == 2 else out.reshape(*leading, queries, value_shape[-1])
