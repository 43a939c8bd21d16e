"""Writes a pass again, as a graph that calls its programs between PyTorch's operators."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.graph import _BoxedCodeGen
from torch.fx.node import map_arg

from ... import _attachments
from .lowering import Lowering
from .report import operator_name
from .sizes import evaluate

aten = torch.ops.aten

# The commonest operators take half the host's time when they are called as methods.
_METHODS: dict[Any, str] = {
    getattr(aten, name).default: name
    for name in ("view", "t", "permute", "unsqueeze", "expand", "mm", "bmm", "addmm")
} | {aten.transpose.int: "transpose"}


def _refuse_tangents(inputs: Sequence[torch.Tensor]) -> None:
    """A custom operator drops them in silence, and cannot see them from inside."""
    if _attachments.may_have_tangents():
        for each in inputs:
            _attachments.refuse_tangent("an input of flex_attention", each)


class Writer:
    """FX then drops each tensor after its last use. A view or a size is taken when it is wanted."""

    def __init__(self, lowering: Lowering) -> None:
        self.graph = Graph()
        self.graph.set_codegen(_BoxedCodeGen())  # type: ignore[no-untyped-call]
        self._lowering = lowering
        self._nodes: dict[Node, Node] = {}
        self._outputs: set[Node] = set()
        # Results on their way into inputs, as an optimiser's step ends.
        self._stores: list[Node] = []
        for node in lowering.graph.find_nodes(op="placeholder"):
            self._copy(node)
        # At the start, so that no input is kept alive for the sake of its size.
        self._symbols = tuple(
            self._nodes[x] if dim is None else self.graph.call_method("size", (self._nodes[x], dim))
            for x, dim in lowering.symbols.values()
        )

    def run(self, node: Any) -> None:
        if node.op == "placeholder":
            return
        if node.target is aten.copy_.default and self._can_wait(node):
            self._stores.append(node)
            return
        self._store()
        if operator_name(node).startswith("kcd.attention"):
            self.graph.call_function(_refuse_tangents, (map_arg(node.args[0], self._get),))
        self._copy(node)

    def launch(
        self,
        function: Callable[..., Any],
        tensors: Sequence[Node],
        numbers: Sequence[Node],
        outputs: Sequence[Node],
    ) -> None:
        self._store()
        given = ((*map(self._get, each),) for each in (tensors, numbers))
        call = self.graph.call_function(function, (*given, self._symbols))
        for at, node in enumerate(outputs):
            self._nodes[node] = self.graph.call_function(operator.getitem, (call, at))
        self._outputs.update(outputs)

    def _can_wait(self, store: Any) -> bool:
        target, source = store.args[:2]
        if len(store.args) > 2 or source not in self._outputs or target.op != "placeholder":
            return False
        before, after = target.meta["val"], source.meta["val"]
        is_new = all(each.args[0] is not target for each in self._stores)
        return is_new and (before.dtype, before.device) == (after.dtype, after.device)

    def _store(self) -> None:
        """One launch for all the copies of each dtype and device."""
        groups: dict[Any, list[Any]] = {}
        for node in self._stores:
            groups.setdefault((node.meta["val"].dtype, node.meta["val"].device), []).append(node)
        self._stores = []
        for group in groups.values():
            if len(group) == 1:
                self._copy(group[0])
                continue
            lists = tuple([self._get(node.args[at]) for node in group] for at in (0, 1))
            self.graph.call_function(aten._foreach_copy_.default, lists)
            self._nodes.update(zip(group, lists[0], strict=True))

    def _get(self, node: Node) -> Node:
        if node not in self._nodes:
            if node in self._lowering.sizes:
                self._nodes[node] = self._size(self._lowering.sizes[node])
            else:
                self._copy(node)
        return self._nodes[node]

    def _copy(self, node: Node) -> None:
        source: Any = node.args[0] if node.args else None
        inner = getattr(source, "target", None)
        is_returned = any(user.op == "output" for user in node.users)
        if node.target is inner is aten.t.default and source not in self._nodes and not is_returned:
            self._nodes[node] = self._get(source.args[0])
        elif node.target in _METHODS and not node.kwargs:
            is_twice = node.target is inner is aten.view.default and source not in self._nodes
            args = (source.args[0] if is_twice else source, *node.args[1:])
            self._nodes[node] = self.graph.call_method(
                _METHODS[node.target], map_arg(args, self._get)
            )
        else:
            self._nodes[node] = self.graph.node_copy(node, self._get)
            self._nodes[node].meta = {}

    def _size(self, size: Any) -> Node:
        symbols = self._lowering.symbols

        @functools.lru_cache(256)
        def symbolic_size(*numbers: int) -> int:
            return evaluate(size, tuple(zip(symbols, numbers, strict=True)))

        return self.graph.call_function(symbolic_size, self._symbols)
