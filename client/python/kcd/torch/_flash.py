"""FlashAttention 2's function, with its arguments and checks. Dynamo traces through it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._tracing.trace import at_launch
from ._attention import Options
from ._dispatch import BadArgument, check_operands, dispatch
from ._mods import Mod, both, from_diagonal, in_turn, up_to_diagonal

# No sequence is longer. Bounding a window or a diagonal by this keeps the kernel's sums in 32 bits.
_LONGEST = 10**9


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    if (
        not q.ndim == k.ndim == v.ndim == 4
        or k.shape[:3] != v.shape[:3]
        or k.shape[0] != q.shape[0]
        or k.shape[2] == 0
        or q.shape[2] % k.shape[2] != 0
    ):
        raise BadArgument(
            f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}; make "
            "each [batch, length, heads, head dim] with one batch, give k and v the same length "
            "and heads, and q a multiple of those heads"
        )


def _window(window_size: Sequence[int], causal: bool, diagonal: int) -> Mod | None:
    if len(window_size) != 2:
        raise BadArgument(f"window_size is {window_size}; give (left, right), with -1 for no limit")
    left, right = window_size[0], 0 if causal else window_size[1]
    return both(
        from_diagonal(diagonal - min(left, _LONGEST)) if left >= 0 else None,
        up_to_diagonal(diagonal + min(right, _LONGEST)) if right >= 0 else None,
    )


def _soft_cap(cap: float) -> Mod:
    return lambda score, b, h, q_idx, kv_idx: cap * torch.tanh(score / cap)


def _alibi(alibi_slopes: Tensor, batch: int, heads: int, diagonal: int) -> Mod:
    if alibi_slopes.shape != ((heads,) if alibi_slopes.ndim == 1 else (batch, heads)):
        raise BadArgument(
            f"alibi_slopes has shape {list(alibi_slopes.shape)}; make it [{heads}] or "
            f"[{batch}, {heads}], with one slope for each of q's heads"
        )
    if alibi_slopes.dtype != torch.float32:
        raise BadArgument(f"alibi_slopes is {alibi_slopes.dtype}; convert it with .float()")

    def alibi(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        slope = alibi_slopes[h] if alibi_slopes.ndim == 1 else alibi_slopes[b, h]
        shift = torch.clamp(at_launch(b, diagonal), -_LONGEST, _LONGEST)
        return score - slope * torch.abs(kv_idx - q_idx - shift)

    return alibi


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
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Tensor:
    """As flash_attn.flash_attn_func, on tensors of [batch, length, heads, head dim].

    The causal mask, the window and ALiBi align the last query with the last key. The mods see
    positions from 0 on both sides. `score_mod` comes before the soft cap, and that before ALiBi.
    """
    if return_attn_probs:
        raise BadArgument(
            "kcd forms no attention weights for return_attn_probs=True; for the log-sum-exp, call "
            "kcd.torch.flex_attention with return_lse=True"
        )
    _check_shapes(q, k, v)
    check_operands(q, k, v)
    diagonal = k.shape[1] - q.shape[1]
    mask_mod = both(_window(window_size, causal, diagonal), mask_mod)
    if softcap > 0:
        score_mod = in_turn(score_mod, _soft_cap(float(softcap)))
    if alibi_slopes is not None:
        score_mod = in_turn(score_mod, _alibi(alibi_slopes, q.shape[0], q.shape[2], diagonal))
    options = Options(
        scale=None if softmax_scale is None else float(softmax_scale),
        dropout=float(dropout_p),
        deterministic=bool(deterministic),
    )
    tensors = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return dispatch(tensors, mask_mod, score_mod, options)[0].transpose(1, 2)
