"""Finds the 16-bit values that must be the same wherever they are used.

kcd rounds such a value only where it is stored, so two computations of it can differ by a unit in
the last place. Mostly that is harmless. But a softmax, or anything like one, relies on no element
passing its row's maximum, and an exponential makes much of the difference.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from .values import PINNED

aten = torch.ops.aten

_BOUNDS = (
    *(aten.amax, aten.amin, aten.aminmax, aten.max, aten.min),
    *(aten.logsumexp, aten._softmax, aten._log_softmax),
)
_COPIES = (aten.clone, aten._unsafe_view, aten._to_copy, torch.ops.prims.convert_element_type)


def pin_bounded_values(graph: Graph) -> None:
    """Each is then computed once, in one pass, and rounded at once."""
    for node in graph.nodes:
        source = _original(node.args[0]) if _is_call_of(node, _BOUNDS) else None
        if source and source.op == "call_function":
            source.meta[PINNED] = True
            source.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _is_call_of(node: Node, operators: tuple[Any, ...]) -> bool:
    return getattr(node.target, "overloadpacket", None) in operators


def _original(node: Any) -> Node | None:
    """The first 16-bit tensor of which it is a view or a copy."""
    found = None
    while True:
        if getattr(node.meta.get("val"), "dtype", None) in (torch.float16, torch.bfloat16):
            found = node
        maker = node.args[0] if node.target is operator.getitem else node
        if not (_is_call_of(maker, _COPIES) or getattr(maker.target, "is_view", False)):
            return found
        node = maker.args[0]
