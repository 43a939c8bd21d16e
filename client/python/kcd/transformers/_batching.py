"""Continuous batching, as in `generate_batch`.

While it runs, a model that asked for kcd has an attention function of its own, for which
transformers builds no mask. Each step packs its requests' new tokens into one row. transformers'
cache gives each layer the keys of those requests, packed likewise.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager

from .._library import Error
from ..torch import flash_attn_varlen_func
from ._attention import attention, refuse_unknown
from ._loading import takes_lengths
from ._mask import NAME, has_kcd

_BATCHING = f"{NAME}_batching"
# The keywords with which transformers describes a step. It gives a block table only to
# FlashAttention.
_OF_THE_STEP = frozenset(
    {
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_seqlen_q", "max_seqlen_k"),
        *("read_index", "write_index", "logits_indices", "logits_processor_args"),
    }
)
_USE_GENERATE = "so kcd cannot batch it continuously; use generate()"


def _window(module: Any) -> int | None:
    """As transformers' cache finds it, since not every layer passes its window on."""
    config = module.config
    types = getattr(config, "layer_types", None)
    slides = not types or types[module.layer_idx] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None


def _through_cache(
    cache: Any, key: Tensor, value: Tensor, module: Any, step: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Does for transformers 5.17 what later layers do before they call their attention.

    It stores the new keys and values, gives all of them, and leaves the layer's lengths in `step`.
    """
    step["max_length_q"], step["max_length_k"] = step["max_seqlen_q"], step["max_seqlen_k"]
    for name in ("cu_seq_lens_k", "max_length_k"):
        if isinstance(step[name], dict):
            step[name] = step[name]["sliding_attention" if _window(module) else "full_attention"]
    found = cache.update(key, value, module.layer_idx, step["read_index"], step["write_index"])
    return found[0].transpose(0, 1)[None], found[1].transpose(0, 1)[None]


def _attention(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    cache: Any = None,
    **step: Any,
) -> tuple[Tensor, None]:
    layer = type(module)
    refuse_unknown(layer, {name: x for name, x in step.items() if name not in _OF_THE_STEP})
    if attention_mask is not None or is_causal is False:
        raise Error(f"{layer.__name__} has a mask of its own, {_USE_GENERATE}")
    window = sliding_window or _window(module)
    if "cu_seq_lens_q" not in step:
        # transformers first runs the model on one short prompt, to learn the keys' shapes.
        if query.shape[2] != key.shape[2]:
            raise Error(f"{layer.__name__} drops cu_seq_lens, {_USE_GENERATE}")
        return attention(
            module, query, key, value, None, dropout, scaling, softcap, s_aux, sliding_window=window
        )
    if cache is not None:
        key, value = _through_cache(cache, key, value, module, step)
    out = flash_attn_varlen_func(
        query[0].transpose(0, 1),
        key[0].transpose(0, 1),
        value[0].transpose(0, 1),
        step["cu_seq_lens_q"].int(),
        step["cu_seq_lens_k"].int(),
        step["max_length_q"],
        step["max_length_k"],
        dropout_p=dropout if module.training else 0.0,
        softmax_scale=scaling,
        causal=True,
        window_size=(window - 1 if window else -1, 0),
        softcap=softcap or 0.0,
        sinks=s_aux,
    )
    return out.unsqueeze(0).contiguous(), None


def batch_continuously() -> None:
    """transformers would refuse kcd, or put another implementation in its place."""
    AttentionInterface.register(_BATCHING, _attention)
    original: Any = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(original)
    def switch(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if has_kcd(model.config):
            if not takes_lengths(model):
                raise Error(f"{type(model).__name__} drops cu_seq_lens, {_USE_GENERATE}")
            model.set_attn_implementation(_BATCHING)
            # The manager restores it when it stops.
            manager._original_attn_impl = NAME
        elif model.config._attn_implementation != _BATCHING:
            original(manager, model, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch  # type: ignore[method-assign,assignment]
