"""Starts each row of a large 16-bit matrix product's operands and result on 16 bytes.

cuBLAS has only slow kernels for other rows, such as those of GPT-2's 50,257 logits. The copies
that this takes mostly vanish into the kernels before and after the product.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .nodes import PADDED, may_write
from .report import KNOWN_AS

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default)
_DEVICES = ("cuda",)
_ELEMENTS = 8
# With a shorter side, a product costs little more than a copy of its operands.
_SHORTEST_SIDE = 512


def align_products(graph: Graph) -> None:
    copies: dict[Node, Node] = {}
    for node in list(graph.nodes):
        if may_write(node):
            copies.clear()
        if node.target not in _PRODUCTS or node.kwargs:
            continue
        operands: Any = node.args[-2:]
        if not all(_is_large(each.meta.get("val")) for each in (node, *operands)):
            continue
        with graph.inserting_before(node):
            aligned = tuple(_aligned(each, copies) for each in operands)
            if aligned == operands and not _is_odd(node):
                continue
            room = _room_for(node)
            result = _add(graph, aligned_product, room, room, *aligned, *node.args[:-2])
        result.meta[KNOWN_AS] = node.target.overloadpacket.out if _is_odd(node) else node.target
        if _is_odd(node):
            node.target, node.args = aten.clone.default, (result,)
            node.kwargs = {"memory_format": torch.contiguous_format}
        else:
            node.replace_all_uses_with(result)
            graph.erase_node(node)


def aligned_product(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """cuBLAS also wants each row to end on 16 bytes, so the odd ends are a product of their own."""
    bias = None if bias is None else bias.expand_as(out)
    # A sum in two parts rounds the first to 16 bits, as PyTorch lets cuBLAS do by default.
    name = "fp16" if out.dtype == torch.float16 else "bf16"
    in_parts = getattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction")
    for rows in _parts(a.shape[0], a.stride(0) == 1):
        for columns in _parts(b.shape[1], True):
            part = out[rows, columns]
            start = None if bias is None else bias[rows, columns]
            # The short sum comes first, since it alone is rounded twice.
            for terms in _parts(a.shape[1], in_parts):
                if start is None:
                    torch.mm(a[rows, terms], b[terms, columns], out=part)
                else:
                    torch.addmm(start, a[rows, terms], b[terms, columns], out=part)
                start = part
    return out


def _parts(size: int, must_align: bool) -> list[slice]:
    end = size - size % _ELEMENTS
    return [slice(end, size), slice(end)] if must_align and end < size else [slice(size)]


def _is_large(matrix: Any) -> bool:
    return (
        isinstance(matrix, Tensor)
        and matrix.device.type in _DEVICES
        and matrix.layout == torch.strided
        and matrix.dtype in (torch.float16, torch.bfloat16)
        and all(type(each) is int for each in (*matrix.shape, *matrix.stride()))
        and min(matrix.shape) >= _SHORTEST_SIDE
    )


def _is_odd(node: Node) -> bool:
    least, most = sorted(node.meta["val"].stride())
    return bool(least == 1 and most % _ELEMENTS)


def _add(graph: Graph, target: Any, like: Node, /, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(target, args, kwargs)
    node.meta = {"val": like.meta["val"], PADDED: True}
    return node


def _room_for(node: Node) -> Node:
    matrix = node.meta["val"]
    padded = [-(-size // _ELEMENTS) * _ELEMENTS for size in matrix.shape]
    layout = [*matrix.shape], [1, padded[0]] if matrix.stride(0) == 1 else [padded[1], 1]
    settings = {"dtype": matrix.dtype, "device": matrix.device}
    room = _add(node.graph, aten.empty_strided.default, node, *layout, **settings)
    room.meta["val"] = matrix.new_empty_strided(*layout)
    return room


def _aligned(node: Node, copies: dict[Node, Node]) -> Node:
    """A matrix and its transpose share one copy, as a layer's two gradients need."""
    source: Any = node.args[0] if node.target is aten.t.default else node
    if not _is_odd(source):
        return node
    if source not in copies:
        room = _room_for(source)
        copies[source] = _add(node.graph, aten.copy.default, room, room, source)
    if source is node:
        return copies[source]
    turned = _add(node.graph, aten.t.default, node, copies[source])
    turned.meta["val"] = copies[source].meta["val"].t()
    return turned
