"""Keeps in float32 the inner steps of the 16-bit operators that Dynamo takes apart.

Dynamo rewrites `x.addcmul_(a, b, value=v)`, `addcdiv` and `x.add_(a, alpha=v)` as several
operators before a backend sees them. Each would then round, and `a * b` could overflow, where
eager's one kernel does neither. Only their line of source tells them from a user's own operators.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

_16_BITS = (torch.float16, torch.bfloat16)


def widen_fragments(graph: Graph) -> None:
    for last in list(graph.nodes):
        first = _first_fragment(last)
        if first is None or _dtype(last) not in _16_BITS:
            continue
        with graph.inserting_before(first):
            first.args = tuple(
                graph.call_method("float", (arg,)) if _dtype(arg) in _16_BITS else arg
                for arg in first.args
            )
        # The others end by writing in place, which rounds.
        if last.target is torch.add:
            with graph.inserting_before(last):
                wide = graph.call_function(torch.add, last.args)
            last.op, last.target, last.args = "call_method", "to", (wide, _dtype(last))


def _dtype(arg: Any) -> torch.dtype | None:
    example = arg.meta.get("example_value") if isinstance(arg, Node) else None
    return example.dtype if isinstance(example, torch.Tensor) else None


def _first_fragment(last: Node) -> Node | None:
    """Of the operator that ends in `last`, if Dynamo made it so."""
    # The innermost frame, which is the user's.
    line = (last.stack_trace or "").rpartition('File "')[2].partition("\n")[2]
    # With no source to tell by, a user's own steps would only gain accuracy.
    is_named = not line.strip() or "addcmul_(" in line or "addcdiv" in line
    if str(last.target) == "prims.fma.default":
        scaled: Node | None = last
    elif last.target not in ("add_", torch.add) or last.kwargs:
        return None
    elif is_named:
        scaled = _fragment(last, 1, torch.mul, operator.mul)
    else:
        # A call of torch.mul that the line does not show.
        scaled = _fragment(last, 1, torch.mul) if "mul(" not in line else None
    if scaled and (is_named or last.target is torch.add):
        inner = _fragment(scaled, 0, torch.div, *[torch.mul, operator.mul] * is_named)
        # With no source, this may also be an `add_` with `alpha`, which has no inner step.
        return inner if line.strip() else inner or scaled
    return scaled


def _fragment(user: Node, position: int, *targets: Any) -> Node | None:
    """An argument that the same line made for this user alone."""
    arg = user.args[position] if position < len(user.args) else None
    if isinstance(arg, Node) and arg.target in targets and len(arg.users) == 1:
        return arg if arg.stack_trace == user.stack_trace else None
    return None
