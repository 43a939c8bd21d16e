"""Does one launch's work in PyTorch, in the middle of a pass that cannot be started again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .launch import Symbols
from .nodes import value_inputs
from .sizes import evaluate, layout_of, tidy


def run_in_pytorch(outputs: Sequence[Node], found: dict[Node, Any], symbols: Symbols) -> list[Any]:
    """`found` has the launch's inputs. All that lies between is free of effects."""
    steps, waiting = set(), [*outputs]
    while waiting:
        node = waiting.pop()
        is_size = isinstance(node.meta["val"], torch.SymInt)
        if node not in found and node not in steps and not is_size:
            steps.add(node)
            waiting += value_inputs(node)

    def result_of(node: Node) -> Any:
        if node in found:
            return found[node]
        # Only its size is wanted.
        example = node.meta["val"]
        if isinstance(example, torch.SymInt):
            return evaluate(tidy(example), symbols)
        sizes, strides = ([evaluate(x, symbols) for x in each] for each in layout_of(example))
        return torch.empty_strided(sizes, strides, dtype=example.dtype, device=example.device)

    for node in sorted(steps):
        given, named = map_arg((node.args, node.kwargs), result_of)
        found[node] = node.target(*given, **named)  # type: ignore[operator]
    return [found[node] for node in outputs]
