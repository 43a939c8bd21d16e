"""What can be told of one node of a graph of ATen's operators."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_arg

# In the meta of a node that kcd added, whose matrix may have gaps between its rows.
PADDED = "kcd_padded"
# The namespace of the operators that the backend adds to ATen's.
OWN = "kcd_fused"
_UNTAGGED = ("constant_pad_nd", "flip", "roll", "repeat", "gelu", "silu", "_to_copy")


class Unsupported(Exception):
    """Why an operator is left to PyTorch."""


def name_of(node: Node) -> str:
    """That of one of ATen's operators or the backend's, or else empty."""
    target = node.target
    # Other prims have ATen's names, but neither its parameters nor its meaning.
    own = isinstance(target, OpOverload) and (
        target.namespace in ("aten", OWN) or target is torch.ops.prims.convert_element_type.default
    )
    return target._opname if own else ""  # type: ignore[union-attr]


def is_view(node: Any) -> bool:
    """Whether its result shares the memory of its first argument."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    is_alias = isinstance(node.target, OpOverload) and node.target.is_view
    return is_alias or name_of(node) == "_unsafe_view"


def base_of(node: Any) -> Any:
    """The node whose memory it shows."""
    while is_view(node):
        node = node.args[0]
    return node


def is_cheap(node: Any) -> bool:
    """Whether it is one of ATen's operators that take each element of their result from a few."""
    name = name_of(node)
    return bool(name) and (torch.Tag.pointwise in node.target.tags or name in _UNTAGGED)


def may_write(node: Node) -> bool:
    """Whether it could change a tensor that exists already. No work is moved past such a node."""
    # An aligned product writes only to room of its own.
    if node.op != "call_function" or PADDED in node.meta:
        return False
    if isinstance(node.target, OpOverload):
        is_known = node.target.namespace in ("aten", "prims", "kcd", OWN)
        return not is_known or node.target._schema.is_mutable
    return getattr(node.target, "__module__", "") not in ("_operator", "math")


def arguments_of(node: Any) -> dict[str, Any]:
    """All those of one of ATen's operators, by name."""
    return {
        each.name: node.args[at]
        if at < len(node.args)
        else node.kwargs.get(each.name, each.default_value)
        for at, each in enumerate(node.target._schema.arguments)
    }


def takes_indices(node: Any) -> bool:
    parameters = node.target._schema.arguments if name_of(node) else ()
    return any(each.name in ("index", "indices", "target") for each in parameters)


def lends_first(node: Node) -> bool:
    """Whether its first argument only lends its shape and dtype."""
    name = name_of(node)
    return name in ("copy", "fill", "zero") or name.startswith("new_") or name.endswith("_like")


def value_inputs(node: Node) -> list[Node]:
    """Its inputs, less one that is only lent."""
    found: list[Node] = []
    map_arg((node.args[lends_first(node) :], node.kwargs), found.append)
    return found


def results_of(node: Node) -> list[Any]:
    """The fake tensors of an operator with one result or several."""
    example = node.meta.get("val")
    return [*example] if isinstance(example, tuple | list) else [example]


def device_of(node: Node) -> torch.device:
    tensors = (each for each in results_of(node) if isinstance(each, torch.Tensor))
    return next((each.device for each in tensors), torch.device("cpu"))
