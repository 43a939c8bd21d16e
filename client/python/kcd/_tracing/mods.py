"""Traces attention's two mods, or finds that they would give the same texts again."""

from __future__ import annotations

import functools
import weakref
from types import FunctionType
from typing import Any

import torch

from .._attachments import is_watched, under_function_mode, unwatched
from .custom_gradients import count_functions, nodes_so_far
from .replays import Replays, root_of
from .sources import Sources, no_sources, refusal
from .terms import VARIABLES, Text, text_from
from .trace import OWN_GRADIENT, Trace, Traced
from .values import Value

_MOST_REMEMBERED = 256
# It is more than a model has layers.
_MOST_PATIENCE = 256
_B, _H, _Q_IDX, _KV_IDX = (VARIABLES[each] for each in ("b", "h", "q_idx", "kv_idx"))
_NO_MOD = text_from(())

# The code and text of score mods that make nodes of autograd's, but apply no unknown Function.
_vetted: set[tuple[Any, str]] = set()
# By the ids of the two mods' code, which only spares a search through all mods' structures.
_replays: dict[tuple[int, int], Replays[Traced]] = {}
# The traces of each mask mod that is held steady, by device.
_steady: weakref.WeakKeyDictionary[Any, dict[torch.device, Traced]] = weakref.WeakKeyDictionary()


def _indices(trace: Trace) -> tuple[Value, ...]:
    """New ones for each mod, which may change them in place."""
    return Value(trace, _B), Value(trace, _H), Value(trace, _Q_IDX), Value(trace, _KV_IDX)


def _run_mods(trace: Trace, mask_mod: Any, score_mod: Any) -> tuple[Text, Text]:
    try:
        mask = _NO_MOD if mask_mod is None else trace.run(mask_mod, "mask_mod", *_indices(trace))
        if score_mod is None:
            return mask, _NO_MOD
        trace.differentiable = torch.is_grad_enabled()
        score = Value(trace, VARIABLES["score"])
        return mask, trace.run(score_mod, "score_mod", score, *_indices(trace))
    finally:
        trace.close()


def _refuse_functions(first: Trace, score_mod: Any, text: str) -> None:
    key = (getattr(score_mod, "__code__", type(score_mod)), text)
    if key in _vetted:
        return
    found = count_functions(lambda: _run_mods(Trace(first.device), None, score_mod), first.device)
    if found > first.known_functions:
        raise refusal(OWN_GRADIENT, score_mod)
    _vetted.add(key)


def _sources(mask_mod: Any, score_mod: Any, device: torch.device, texts: Any) -> Sources:
    found = Sources([], [])
    with unwatched(keep_fake=True):
        same = _run_mods(Trace(device, found), mask_mod, score_mod) == texts
    return found if same else no_sources()


def _trace(mask_mod: Any, score_mod: Any, device: torch.device) -> Traced:
    trace, before = Trace(device), nodes_so_far()
    texts = _run_mods(trace, mask_mod, score_mod)
    if trace.differentiable and nodes_so_far() - before > trace.known_functions:
        _refuse_functions(trace, score_mod, texts[1])
    sources = functools.partial(_sources, mask_mod, score_mod, device, texts)
    return Traced(texts, trace.tensors, trace.numbers, sources)


def hold_steady(mask_mod: Any) -> None:
    """Promises that it captures the same numbers and tensors for as long as it lives.

    That spares the layers of one pass their traces, though the next pass has other numbers.
    """
    _steady[mask_mod] = {}


def trace_mods(mask_mod: Any, score_mod: Any, device: torch.device) -> Traced:
    """The texts are the mask mod's and the score mod's. That of None is empty."""
    if is_watched() or under_function_mode():
        return _trace(mask_mod, score_mod, device)
    codes = id(getattr(mask_mod, "__code__", None)), id(getattr(score_mod, "__code__", None))
    if (replays := _replays.get(codes)) is None:
        if len(_replays) >= _MOST_REMEMBERED:
            _replays.clear()
        replays = _replays[codes] = Replays(_MOST_PATIENCE)
    may_be_steady = score_mod is None and type(mask_mod) is FunctionType
    steady = _steady.get(mask_mod) if may_be_steady else None
    if steady and (kept := steady.get(device)):
        return _revived(kept, kept.tensors, mask_mod, score_mod, device)
    root = root_of(mask_mod, score_mod, device)
    if found := replays.find(root):
        return _revived(*found, mask_mod, score_mod, device)
    traced, keep = replays.trace(root, lambda: _trace(mask_mod, score_mod, device))
    # What is kept must not hold on to the mods, nor to tensors that outlive them.
    keep(traced._replace(tensors=(), sources=no_sources, memo={}), traced.tensors)
    if steady is not None:
        steady[device] = traced._replace(sources=no_sources, memo={})
    return traced


def _revived(kept: Traced, tensors: Any, mask_mod: Any, score_mod: Any, device: Any) -> Traced:
    sources = functools.partial(_sources, mask_mod, score_mod, device, kept.texts)
    return Traced(kept.texts, tensors, kept.numbers, sources, True, kept.memo)
