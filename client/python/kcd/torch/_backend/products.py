"""Chooses the matrix products that kcd computes, which are those that hide pointwise work."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.fx import Node

from ..._tracing.product_cost import INSTRUCTIONS, Product, obstacle
from .nodes import base_of, is_cheap, name_of
from .sizes import evaluate, layout_of

if TYPE_CHECKING:
    from .lowering import Lowering

PRODUCTS = ("mm", "addmm")
# These take each element of their result from the same row, as a rotary embedding does.
_WITHIN_ROWS = ("cat", "clone", "convert_element_type")
# The daemon takes no longer an epilogue.
_MOST_OPERATORS = 24


def refused_products(lowering: Lowering) -> dict[Node, str]:
    """Those of the products that a program can compute which cuBLAS should, and why."""
    products = [
        x for x in lowering.graph.nodes if x in lowering.computed and name_of(x) in PRODUCTS
    ]
    epilogues = {node: _Epilogue(lowering, node) for node in products}
    reasons = {node: epilogue.obstacle(epilogues) for node, epilogue in epilogues.items()}
    return {node: reason for node, reason in reasons.items() if reason}


class _Epilogue:
    """The pointwise work that follows a product."""

    def __init__(self, lowering: Lowering, product: Any) -> None:
        self._lowering, self._product = lowering, product
        self.left = product.args[-2]
        self.nodes: set[Node] = set()
        # Those whose values must reach memory, which may include the product.
        self._stored: set[Node] = set()
        self._is_folded = False
        waiting = [product]
        while waiting and len(self.nodes) <= _MOST_OPERATORS:
            node = waiting.pop()
            for user in self._users(node):
                if user not in lowering.computed or name_of(user) in PRODUCTS:
                    self._stored.add(node)
                elif user in lowering.folds or not self._is_pointwise(user):
                    self._is_folded = True
                elif user not in self.nodes:
                    self.nodes.add(user)
                    waiting.append(user)

    def _users(self, node: Node) -> Iterator[Node]:
        for user in node.users:
            if user in self._lowering.views:
                yield from self._users(user)
            elif user not in self._lowering.sizes:
                yield user

    def _is_pointwise(self, node: Node) -> bool:
        if not (is_cheap(node) or name_of(node) in _WITHIN_ROWS):
            return False
        whole, count = (self._lowering.count(x.meta["val"]) for x in (self._product, node))
        return count in (whole, whole // 2)

    def _bytes(self, node: Node) -> int:
        tensor = node.meta.get("val")
        return self._lowering.count(tensor) * tensor.itemsize if isinstance(tensor, Tensor) else 0

    def obstacle(self, epilogues: dict[Node, _Epilogue]) -> str:
        product, hints = self._product, self._lowering.hints
        if not self.nodes or len(self.nodes) > _MOST_OPERATORS or self._is_folded:
            return "no short pointwise work follows it that a norm's or a sum's kernel does not do"
        partners = [node for node, other in epilogues.items() if other.nodes & self.nodes]
        if len(partners) > 2 or len({self._matrix(epilogues[x].left) for x in partners}) > 1:
            return "the work after it also follows a product of another left operand"
        operands = [
            [evaluate(n, hints) for n in layout_of(x.meta["val"])[1]] for x in product.args[-2:]
        ]
        if not all(min(strides) == 1 and max(strides) % 8 == 0 for strides in operands):
            return "an operand's rows are not aligned to 16 bytes"
        nodes = self.nodes.union(*(epilogues[x].nodes for x in partners))
        stored = self._stored.union(*(epilogues[x]._stored for x in partners)) - {*partners}
        read = {base_of(x) for node in nodes for x in node.all_input_nodes} - nodes
        (rows, terms), (_, columns) = (
            [evaluate(n, hints) for n in layout_of(x.meta["val"])[0]] for x in product.args[-2:]
        )
        tensor = product.meta["val"]
        whole = Product(rows, columns * len(partners), terms, tensor.dtype, tensor.device)
        moved = sum(map(self._bytes, stored | read))
        return obstacle(whole, moved, sum(map(self._instructions, nodes)))

    def _instructions(self, node: Node) -> int:
        # The tanh form of GELU is a sigmoid. Any operator also rounds its result.
        name = name_of(node)
        if node.kwargs.get("approximate") == "tanh":
            name = name.replace("gelu", "silu")
        return (INSTRUCTIONS.get(name, 1) + 1) * self._lowering.count(node.meta["val"])

    def _matrix(self, node: Node) -> Node:
        return self._lowering.originals.get(node, node)
