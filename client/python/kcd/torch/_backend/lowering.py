"""Sorts a graph's nodes into those that kcd computes, views, and what PyTorch runs."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..._tracing.aten import operation_for
from .nodes import (
    PADDED,
    Unsupported,
    arguments_of,
    device_of,
    is_view,
    may_write,
    name_of,
    value_inputs,
)
from .products import PRODUCTS, refused_products
from .refusals import require_as_in_eager
from .sizes import Size, evaluate, is_dense, layout_of, symbols_in, tidy
from .tracing import RegionTrace

aten = torch.ops.aten

_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
_FLOAT8 = {torch.float8_e4m3fn, torch.float8_e5m2}
# Beside views, only these take float8. The last three may not come from another device.
_COPIES = ("cat", "clone", "convert_element_type", "lift_fresh_copy", "copy", "_to_copy")


class Lowering:
    """It is made once for a graph, in which it leaves one of each set of equal folds."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # Where the running graph finds each symbol: a number, or a tensor and its dimension.
        self.symbols: dict[Any, tuple[Node, int | None]] = {}
        self.hints: tuple[tuple[Any, int], ...] = ()
        # The nodes that a program can compute, and the views that it can take.
        self.computed: set[Node] = set()
        self.views: set[Node] = set()
        # Those of `computed` that must not be computed twice, since two kernels may add up a row in
        # different orders. They include all operators with several results, and those results.
        self.folds: set[Node] = set()
        # The sizes that the graph asks of tensors, which then need not exist.
        self.sizes: dict[Node, Size] = {}
        self.reasons: dict[Node, str] = {}
        # For each node of `computed` or `views`, the first that has the same value.
        self.originals: dict[Node, Node] = {}
        self._has_gpu = any(device_of(node).type == "cuda" for node in graph.nodes)
        recipes: dict[str, Node] = {}
        for node in graph.nodes:
            if may_write(node):
                recipes.clear()
            if node.op == "placeholder":
                self._find_symbols(node)
            elif node.op == "call_function":
                try:
                    self._sort(node)
                except Unsupported as reason:
                    if not is_view(node):
                        self.reasons[node] = str(reason)
                if node in self.computed or node in self.views:
                    self._find_original(node, recipes)
        left = self.with_equals(refused_products(self))
        self.reasons |= left
        self.computed -= left.keys()
        self.folds -= left.keys()

    def count(self, tensor: Tensor) -> int:
        """How many elements it had when it was traced, or 0 if that depends on data."""
        sizes = [*map(tidy, tensor.shape)]
        return math.prod(evaluate(x, self.hints) for x in sizes) if self._knows(*sizes) else 0

    def is_size(self, node: Node) -> bool:
        """Whether it is an integer that follows from the symbols."""
        example = node.meta.get("val")
        return isinstance(example, torch.SymInt) and self._knows(tidy(example))

    def trace(self, device: torch.device, views: Any = ()) -> RegionTrace:
        return RegionTrace(device, self.symbols.keys(), views)

    def with_equals(self, refused: Mapping[Node, str]) -> dict[Node, str]:
        """PyTorch's last bits can differ from kcd's, so it must take over all equals or none."""
        reasons = {self.originals[x]: why for x, why in refused.items() if x in self.originals}
        return {x: why for x in self.computed if (why := reasons.get(self.originals[x]))}

    def _find_symbols(self, node: Node) -> None:
        example = node.meta.get("val")
        dense = isinstance(example, Tensor) and not example.is_nested
        for dim, size in enumerate(example.shape) if dense else [(None, example)]:  # type: ignore[union-attr]
            if isinstance(size, torch.SymInt) and size.node.hint is not None:
                symbol = size.node.expr
                if symbol.is_Symbol and symbol not in self.symbols:
                    self.symbols[symbol] = node, dim
                    self.hints += ((symbol, int(size.node.hint)),)

    def _find_original(self, node: Node, recipes: dict[str, Node]) -> None:
        arguments: Any = {"": node.args} if node.target is operator.getitem else arguments_of(node)
        keeps = arguments.pop("keepdim", None) if node in self.folds else None
        # Unlike the numbers themselves, their texts tell 1 from 1.0, and 0.0 from -0.0.
        recipe = repr((node.target, map_arg(arguments, lambda x: self.originals.get(x, x))))
        is_one = isinstance(node.meta["val"], Tensor)
        source = recipes.setdefault(recipe if is_one else f"{recipe}{keeps}", node)
        self.originals[node] = source
        if (
            source is node
            or name_of(node) in PRODUCTS
            or node not in self.folds
            or not is_one
            or node.target is operator.getitem
        ):
            return
        if source.meta["val"].ndim != node.meta["val"].ndim:
            rank, dims = arguments["self"].meta["val"].ndim, arguments["dim"]
            dims = sorted(x % rank for x in ([dims] if type(dims) is int else dims or range(rank)))
            view = aten.unsqueeze.default if keeps else aten.squeeze.dim
            for dim in dims if keeps else dims[::-1]:
                example = view(source.meta["val"], dim)
                with self.graph.inserting_before(node):
                    source = self.graph.call_function(view, (source, dim))
                source.meta["val"], self.originals[source] = example, source
                self.views.add(source)
        node.target, node.args, node.kwargs = aten.clone.default, (source,), {}
        self.folds.remove(node)

    def _knows(self, *sizes: Size) -> bool:
        return symbols_in(sizes) <= self.symbols.keys()

    def _sort(self, node: Any) -> None:
        name, example = name_of(node), node.meta.get("val")
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            if name in ("sym_size", "sym_stride", "sym_numel") and self.is_size(node):
                self.sizes[node] = tidy(example)
        elif node.target is operator.getitem:
            for kind in (self.computed, self.views, self.folds):
                if isinstance(node.args[0], Node) and node.args[0] in kind:
                    kind.add(node)
        elif name != "empty_strided":
            if not name or not operation_for(node.target):
                raise Unsupported("it is not an operator that kcd fuses")
            self._try(node)

    def _try(self, node: Node) -> None:
        if may_write(node) or node.kwargs.get("pin_memory"):
            raise Unsupported("it writes in place, or to pinned memory")
        several = isinstance(node.meta.get("val"), tuple | list)
        if several and any(user.target is not operator.getitem for user in node.users):
            raise Unsupported("its results are used as a tuple")
        results, device = [*node.users] if several else [node], device_of(node)
        for each in results:
            self._check(node, example := each.meta.get("val"))
            sizes, strides = layout_of(example)  # type: ignore[arg-type]
            if 0 in sizes:
                raise Unsupported("its result is empty")
            starts = tidy(example.storage_offset()) == 0  # type: ignore[union-attr]
            if not (is_view(node) or PADDED in node.meta or (starts and is_dense(sizes, strides))):
                raise Unsupported("its result is not dense")
            if self._has_gpu and device.type == "cpu" and not sizes:
                raise Unsupported("it gives a GPU's kernel a number")
        for each in value_inputs(node):
            if isinstance(example := each.meta.get("val"), Tensor):
                self._check(node, example)
                if 0 in layout_of(example)[0] and name_of(node) != "cat":
                    raise Unsupported("an argument is empty")
                if example.device != device and name_of(node) in _COPIES[-3:]:
                    raise Unsupported("its tensors are on different devices")
        trace = self.trace(device)
        trace.add([node, *node.users] if several else [node])
        if is_view(node):
            self.views.add(node)
            return
        require_as_in_eager(node)
        self.computed.add(node)
        if trace.folds or several:
            self.folds.add(node)

    def _check(self, node: Node, tensor: Any) -> None:
        if not isinstance(tensor, Tensor):
            raise Unsupported("it works on something other than tensors")
        if tensor.device.type not in ("cpu", "cuda"):
            raise Unsupported(f"kcd has no kernels for {tensor.device.type}")
        only_moves = is_view(node) or name_of(node) in _COPIES
        if tensor.dtype not in _DTYPES and not (only_moves and tensor.dtype in _FLOAT8):
            raise Unsupported(f"kcd does not fuse {tensor.dtype}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise Unsupported("a tensor is sparse or nested")
        if tensor.is_neg() or tensor._is_zerotensor():
            raise Unsupported("a tensor is lazily negated or zero")
        if not self._knows(*sum(layout_of(tensor), ())):
            raise Unsupported("a size does not follow from those of the inputs")
