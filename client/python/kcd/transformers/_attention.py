"""The attention function. Each keyword is honoured, known to be harmless, or refused."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._library import Error, warn_user
from ..torch import BlockMask, create_block_mask, flex_attention
from ..torch._mods import causal
from ._layers import read_layer
from ._mask import pattern_of
from ._moving import move_blocks
from ._packing import keep_documents_apart

MAX_HEAD_DIM = 512
USE_EAGER = 'load the model with attn_implementation="eager"'

_HARMLESS = frozenset(
    {
        # These only size or order FlashAttention's work.
        *("max_length_q", "max_length_k", "deterministic"),
        # These are meant for other parts of the model.
        *("use_cache", "position_ids", "cache_position", "seq_idx"),
        *("logits_to_keep", "return_dict"),
        *("labels", "shift_labels", "num_items_in_batch"),
        *("output_hidden_states", "output_router_logits"),
    }
)


def unknown_keyword(layer: type, name: str) -> str:
    return f"{layer.__name__} gives its attention `{name}`, which kcd does not implement"


def wide_head(layer: type, width: int) -> str:
    return f"{layer.__name__} has a head dim of {width}, and kcd's largest is {MAX_HEAD_DIM}"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_callers_own(layer: type, name: str) -> bool:
    own = read_layer(layer)
    # `cache` is the paged cache of continuous batching, which the attention function must fill.
    return own is not None and name not in own.passed | own.taken and name != "cache"


def refuse_unknown(layer: type, keywords: Mapping[str, Any]) -> None:
    for name, given in keywords.items():
        if given is not None and name not in _HARMLESS and not _is_callers_own(layer, name):
            raise Error(f"{unknown_keyword(layer, name)}; {USE_EAGER}")


def _selection(indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Whether each key is among its query's `indices`, in which one out of range is a filler."""
    indices = indices.unsqueeze(1) if indices.ndim == 3 else indices
    keys = shape[3]
    columns = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    chosen = indices.new_zeros((*indices.shape[:3], keys + 1), dtype=torch.bool)
    chosen = chosen.scatter(3, columns, True)
    heads = chosen.shape[1]
    return chosen if heads == 1 else chosen.repeat_interleave(shape[1] // heads, 1)


def _alike(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Eager's products broadcast the batch, and some layers keep query and key in float32."""
    if query.dtype == key.dtype == value.dtype and query.shape[0] == key.shape[0] == value.shape[0]:
        return [query, key, value]
    batch = key.shape[0] if query.shape[0] == 1 else query.shape[0]
    dtype = torch.promote_types(torch.promote_types(query.dtype, key.dtype), value.dtype)
    cast = [x if x.dtype == dtype else x.to(dtype) for x in (query, key, value)]
    return [x if x.shape[0] == batch else x.expand(batch, -1, -1, -1) for x in cast]


def _implied_mask(shape: tuple[int, ...], window: int | None, device: torch.device) -> BlockMask:
    """As with "sdpa", a causal layer may leave its mask out."""

    def recent(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (q_idx >= kv_idx) & (q_idx - kv_idx < window)

    return create_block_mask(recent if window else causal, None, None, shape[2], shape[3], device)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | BlockMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    kernel_options: dict[str, Any] | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """`s_aux` is an attention sink for each head, and `sinks` is [batch, heads, queries, 1].

    `indices` lists the only keys that each query may see: [batch, perhaps heads, queries, count].
    `sliding_window` counts only where there is no mask, since a mask has the window in it.
    """
    layer = type(module)
    refuse_unknown(layer, rest)
    if output_attentions and not torch.compiler.is_compiling():
        warn_user(f"kcd forms no attention weights for output_attentions=True; {USE_EAGER}")
    if (width := max(query.shape[3], value.shape[3])) > MAX_HEAD_DIM:
        raise Error(f"{wide_head(layer, width)}; {USE_EAGER}")

    narrow = value.dtype if value.dtype != query.dtype else None
    query, key, value = _alike(query, key, value)
    shape, device = (*query.shape[:3], key.shape[2]), query.device
    is_causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    masks = [] if indices is None else [_selection(indices, shape)]
    pattern = blocks = None
    if isinstance(attention_mask, Tensor):
        pattern = pattern_of(attention_mask, shape, device)
        if pattern is None:
            masks.append(attention_mask)
        else:
            blocks = pattern.blocks
    elif isinstance(attention_mask, BlockMask):
        if cu_seq_lens_q is not None:
            # Its lists may hide more than its mod does, so they cannot be built again.
            raise Error("kcd takes a BlockMask or cu_seq_lens; put the documents in the mask_mod")
        is_compiling = torch.compiler.is_compiling()
        blocks = attention_mask if is_compiling else move_blocks(attention_mask, device)
    elif attention_mask is not None:
        raise Error(
            f"{layer.__name__} gives its attention a {type(attention_mask).__name__} as the mask, "
            f"and kcd takes a tensor or a BlockMask; {USE_EAGER}"
        )
    elif is_causal and shape[2] > 1 and not getattr(module, "kcd_distrusts_is_causal", False):
        blocks = _implied_mask(shape, sliding_window, device)

    def spread(table: Tensor) -> Tensor:
        return table[..., : shape[3]].to(device).expand(shape)

    masks = [spread(each) for each in masks]
    blocks = keep_documents_apart(
        blocks, pattern, masks, shape, device, is_causal, cu_seq_lens_q, cu_seq_lens_k
    )
    tables = masks if position_bias is None else [spread(position_bias), *masks]

    def score_mod(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        for table in tables:
            entry = table[b, h, q_idx, kv_idx]
            is_mask = table.dtype is torch.bool
            score = torch.where(entry, score, float("-inf")) if is_mask else score + entry
        return score

    out = flex_attention(
        query,
        key,
        value,
        score_mod if tables or softcap is not None else None,
        blocks,
        scaling,
        enable_gqa=True,
        return_lse=sinks is not None,
        kernel_options=kernel_options,
        # Eager attention drops nothing outside training, whatever the layer passes.
        dropout_p=dropout if getattr(module, "training", True) else 0.0,
        sinks=None if s_aux is None else s_aux.flatten().expand(shape[1]),
    )
    if sinks is not None:
        out, lse = out
        out = (out * torch.sigmoid(lse.unsqueeze(3) - sinks)).to(out.dtype)
    if narrow is not None:
        out = out.to(narrow)
    return out.transpose(1, 2).contiguous(), None


KNOWN_KEYWORDS = _HARMLESS.union(inspect.signature(attention).parameters) - {"rest"}
