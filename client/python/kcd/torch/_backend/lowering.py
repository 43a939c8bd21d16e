"""Sorts a graph's nodes into values that kcd computes, views, and what PyTorch runs."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from . import copies, pointwise, reductions
from .sizes import Size, evaluate, layout_of, symbols_in, tidy
from .values import Builder, Kind, Unsupported, Value, View, cast_text

_RULES = pointwise.RULES | copies.RULES | reductions.RULES
_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
# Each shows only elements of its argument. as_strided need not, so it is not here.
_VIEWS = {
    *("view", "_unsafe_view", "expand", "permute", "transpose", "t", "squeeze", "unsqueeze"),
    *("slice", "select", "split", "split_with_sizes", "unbind", "alias", "detach"),
}
_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64}


def _name(node: Node) -> str:
    """That of one of PyTorch's own operators, or else empty."""
    target = node.target
    # Other prims have ATen's names, but neither its parameters nor its meaning.
    own = isinstance(target, OpOverload) and (
        target.namespace == "aten" or target is torch.ops.prims.convert_element_type.default
    )
    return target._opname if own else ""  # type: ignore[union-attr]


def may_write(node: Node) -> bool:
    """Whether it could change a tensor that exists already. No kernel is moved past such a node."""
    if node.op != "call_function":
        return False
    if isinstance(node.target, OpOverload):
        return node.target.namespace not in ("aten", "prims") or node.target._schema.is_mutable
    return getattr(node.target, "__module__", "") not in ("_operator", "math")


def value_inputs(node: Node) -> list[Node]:
    """Its inputs, less one that only lends its shape and dtype."""
    name = _name(node)
    lends = name in ("copy", "fill", "zero") or name.startswith("new_") or name.endswith("_like")
    found: list[Node] = []
    map_arg((node.args[lends:], node.kwargs), found.append)
    return found


class Lowering:
    def __init__(self, graph: Graph, refused: Mapping[Node, str]) -> None:
        # Where the running graph finds each symbol: a number, or a tensor and its dimension.
        self.symbols: dict[Any, tuple[Node, int | None]] = {}
        self.hints: tuple[tuple[Any, int], ...] = ()
        # The nodes that kcd computes, with the values that each adds.
        self.computed: dict[Node, list[Value]] = {}
        # The sizes that the graph asks of tensors, which then need not exist.
        self.sizes: dict[Node, Size] = {}
        self.reasons: dict[Node, str] = {}
        self._views: dict[Node, View] = {}
        self._optional: set[Node] = set()
        self._numbers: dict[tuple[Node, torch.device], Value] = {}
        # The values since the last write, by their recipes.
        self._known: dict[Hashable, Value] = {}
        for node in graph.nodes:
            if may_write(node):
                self._known.clear()
            if node.op == "placeholder":
                self._find_symbols(node)
            elif node.op == "call_function" and node not in self.computed:
                try:
                    if node in refused:
                        raise Unsupported(refused[node])
                    self._lower(node)
                except Unsupported as reason:
                    self.reasons[node] = str(reason)
        # The nodes whose results must exist while the graph runs.
        self.needed: set[Node] = set()
        for node in reversed(graph.nodes):
            if node in self.computed:
                views = (view for value in self.computed[node] for view in value.views)
                self.needed.update(
                    x.value.node for x in views if x.value.node and not x.value.computed
                )
            elif node in self.needed or node not in self._optional:
                self.needed.add(node)
                self.needed.update(() if node in self.sizes else node.all_input_nodes)

    def can_repeat(self, node: Node) -> bool:
        """Whether it is a view or an operator that kcd computes, which no one sees run twice."""
        return node in self.computed or node in self._optional

    def hint(self, size: Size) -> int:
        return evaluate(size, self.hints)

    def _find_symbols(self, node: Node) -> None:
        example = node.meta.get("val")
        dense = isinstance(example, Tensor) and not example.is_nested
        for dim, size in enumerate(example.shape) if dense else [(None, example)]:  # type: ignore[union-attr]
            if isinstance(size, torch.SymInt) and size.node.hint is not None:
                symbol = size.node.expr
                if symbol.is_Symbol and symbol not in self.symbols:
                    self.symbols[symbol] = node, dim
                    self.hints += ((symbol, int(size.node.hint)),)

    def _knows(self, *sizes: Size) -> bool:
        return symbols_in(sizes) <= self.symbols.keys()

    def _check(self, tensor: Any) -> None:
        if not isinstance(tensor, Tensor):
            raise Unsupported("it works on something other than tensors")
        if tensor.device.type not in ("cpu", "cuda"):
            raise Unsupported(f"kcd has no kernels for {tensor.device.type}")
        if tensor.dtype not in _DTYPES:
            raise Unsupported(f"kcd does not fuse {tensor.dtype}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise Unsupported("a tensor is sparse or nested")
        if tensor.is_neg() or tensor._is_zerotensor():
            raise Unsupported("a tensor is lazily negated or zero")
        if not self._knows(*sum(layout_of(tensor), ())):
            raise Unsupported("a size does not follow from those of the inputs")

    def _view_of(self, node: Node) -> View:
        if node not in self._views:
            tensor: Any = node.meta.get("val")
            self._check(tensor)
            value = Value(Kind.TENSOR, tensor.dtype, tensor.device, *layout_of(tensor), node=node)
            self._views[node] = value.whole()
        return self._views[node]

    def _lower(self, node: Node) -> None:
        name, example = _name(node), node.meta.get("val")
        if name in _VIEWS or node.target is operator.getitem:
            self._follow_view(node)
        elif name == "empty_strided":
            self._optional.add(node)
        elif isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            if name in ("sym_size", "sym_stride", "sym_numel") and self._knows(tidy(example)):
                self.sizes[node] = tidy(example)
        elif rule := name and (_RULES.get(node.target.__name__) or _RULES.get(name)):  # type: ignore[union-attr]
            if may_write(node) or node.kwargs.get("pin_memory"):
                raise Unsupported("it writes in place, or to pinned memory")
            self._apply(rule, node)
        else:
            raise Unsupported("it is not an operator that kcd fuses")

    def _follow_view(self, node: Node) -> None:
        """PyTorch has worked out every view's strides already, so no kind needs a rule."""
        source: Any = node.args[0]
        if node.target is operator.getitem:
            if not isinstance(source, Node) or _name(source) not in _VIEWS:
                return
            source = source.args[0]
        self._optional.add(node)
        example: Any = node.meta.get("val")
        try:
            self._check(example)
            base = self._view_of(source)
        except Unsupported:
            return
        moved = tidy(example.storage_offset()) - tidy(source.meta["val"].storage_offset())
        offset = tidy(base.offset + moved)
        if example.dtype == base.dtype and self._knows(offset):
            self._views[node] = View(base.value, *layout_of(example), offset)

    def _argument(self, given: Any, builder: Builder) -> Any:
        if isinstance(given, list | tuple):
            return [self._argument(each, builder) for each in given]
        if not isinstance(given, Node):
            return given
        example = given.meta.get("val")
        if isinstance(example, torch.SymInt) and self._knows(tidy(example)):
            return tidy(example)
        if type(example) in _NUMBERS:
            return self._number(given, _NUMBERS[type(example)], builder.device)
        view = self._view_of(given)
        if view.value.device == builder.device:
            return view
        if view.sizes or view.value.device.type != "cpu" or "copy" in _name(builder.origin):
            raise Unsupported("its tensors are on different devices")
        wide = torch.float64 if view.dtype.is_floating_point else torch.int64
        number = self._number(given, wide, builder.device)
        return builder.compute(cast_text("{0}", view.dtype), number, dtype=view.dtype)

    def _number(self, node: Node, dtype: torch.dtype, device: torch.device) -> View:
        number = Value(Kind.NUMBER, dtype, device, node=node)
        return self._numbers.setdefault((node, device), number).whole()

    def _apply(self, rule: Any, node: Node) -> None:
        example = node.meta.get("val")
        several = isinstance(example, tuple | list)
        if several and any(user.target is not operator.getitem for user in node.users):
            raise Unsupported("its results are used as a tuple")
        tensors: Any = [example]
        if isinstance(example, tuple | list):
            first = next((each for each in example if each is not None), None)
            tensors = [first, *(user.meta.get("val") for user in node.users)]
        for tensor in tensors:
            self._check(tensor)
            if 0 in layout_of(tensor)[0] or tidy(tensor.storage_offset()) != 0:
                raise Unsupported("its result is empty, or starts inside its storage")
        builder = Builder(node, tensors[0], self._known)
        args = [
            self._argument(node.args[at] if at < len(node.args) else default, builder)
            for at, each in enumerate(node.target._schema.arguments)  # type: ignore[union-attr]
            for default in [node.kwargs.get(each.name, each.default_value)]
        ]
        if any(type(arg) is View and 0 in arg.sizes for arg in args):
            raise Unsupported("an argument is empty")
        given = rule(builder, *args)
        results = {user: given[user.args[1]] for user in node.users} if several else {node: given}
        views = {user: self._finish(builder, user, view) for user, view in results.items()}
        self._views |= views
        self._known |= builder.known.maps[0]
        self.computed |= {user: [] for user in views} | {node: builder.made}

    def _finish(self, builder: Builder, node: Node, view: View) -> View:
        """A value of the node's own, with the dtype and strides that PyTorch would give it."""
        example, value = node.meta.get("val"), view.value
        self._check(example)
        dtype, layout = example.dtype, layout_of(example)  # type: ignore[union-attr,arg-type]
        fresh = value.origin is builder.origin and value.node is None
        if not (fresh and view == value.whole() and (view.dtype, *view[1:3]) == (dtype, *layout)):
            text = "{0}" if view.dtype == dtype else cast_text("{0}", dtype)
            view = builder.compute(text, view, dtype=dtype, layout=layout)
        view.value.node = node
        return view
