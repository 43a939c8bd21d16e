"""Does one launch's work in PyTorch, in the middle of a pass that cannot be started again."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .lowering import Lowering, value_inputs
from .sizes import evaluate, layout_of, tidy
from .values import Value


class Detour:
    """`present` has the nodes that have run by the time of the launch."""

    def __init__(
        self, outputs: Sequence[Value], lowering: Lowering, present: Container[Any]
    ) -> None:
        self._outputs = outputs
        self._symbols = list(lowering.symbols)
        self._steps: set[Node] = set()
        sources: set[Node] = set()
        waiting = [value.node for value in outputs if value.node]
        while waiting:
            node = waiting.pop()
            if node in present:
                sources.add(node)
            elif node not in self._steps and lowering.can_repeat(node):
                self._steps.add(node)
                waiting += value_inputs(node)
        self.sources = sorted(sources)

    def run(self, args: Sequence[Any]) -> list[Any]:
        """Takes the results of `sources`, and then the value of each of the pass's symbols.

        An output that is only a part of an operator is None. The launch that reads it has to take
        its own detour, which runs the whole operator.
        """
        found = dict(zip(self.sources, args, strict=False))
        symbols = tuple(zip(self._symbols, args[len(found) :], strict=True))

        def result_of(node: Node) -> Any:
            if node in found:
                return found[node]
            # Only its size is wanted.
            example = node.meta["val"]
            if isinstance(example, torch.SymInt):
                return evaluate(tidy(example), symbols)
            sizes, strides = ([evaluate(x, symbols) for x in each] for each in layout_of(example))
            return torch.empty_strided(sizes, strides, dtype=example.dtype, device=example.device)

        for node in sorted(self._steps):
            given, named = map_arg((node.args, node.kwargs), result_of)
            found[node] = node.target(*given, **named)  # type: ignore[operator]
        return [value.node and found[value.node] for value in self._outputs]
