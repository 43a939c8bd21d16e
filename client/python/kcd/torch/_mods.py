"""Mods that stand for the arguments of SDPA and FlashAttention. None is a mod that does nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._tracing.trace import at_launch

Mod = Callable[..., Any]


def causal(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return q_idx >= kv_idx


def up_to_diagonal(diagonal: int) -> Mod:
    """Keeps what `torch.tril` keeps. One kernel serves every diagonal."""
    return lambda b, h, q_idx, kv_idx: kv_idx - q_idx <= at_launch(b, diagonal)


def both(first: Mod | None, second: Mod | None) -> Mod | None:
    """The mask mod that keeps what both keep."""
    if first is None or second is None:
        return second if first is None else first
    return lambda b, h, q_idx, kv_idx: first(b, h, q_idx, kv_idx) & second(b, h, q_idx, kv_idx)


def in_turn(first: Mod | None, second: Mod) -> Mod:
    """The score mod that gives `second` the result of `first`."""
    if first is None:
        return second
    return lambda score, b, h, q_idx, kv_idx: second(
        first(score, b, h, q_idx, kv_idx), b, h, q_idx, kv_idx
    )
