"""Parts a training graph into its two passes."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._prims_common import clone_preserve_strides
from torch.fx import Graph, GraphModule, Node

from .rounding import pin_bounded_values

_WRITES = (torch.ops.aten.copy_.default, torch.ops.aten.set_.source_Tensor)


def partition(
    joint: GraphModule, *args: Any, num_fwd_outputs: int, **kwargs: Any
) -> tuple[GraphModule, GraphModule]:
    """PyTorch's min-cut, but an input that the forward pass overwrites is saved as a copy.

    To save memory the min-cut keeps `x`, and has the backward pass compute `x - 1` again. It does
    so even if `x` has changed by then, as a running mean has, and autograd need not notice.
    """
    pin_bounded_values(joint.graph)
    forward, backward = min_cut_rematerialization_partition(
        joint, *args, num_fwd_outputs=num_fwd_outputs, **kwargs
    )
    graph, writes = forward.graph, _writes(forward.graph)
    # What the backward pass writes too must be the input itself.
    stale = writes.keys() - _writes(backward.graph).keys()
    output: Any = graph.output_node()
    results = list(output.args[0])
    for at, saved in enumerate(results[num_fwd_outputs:], num_fwd_outputs):
        if (name := _base(saved).name) in stale:
            with graph.inserting_before(writes[name]):
                results[at] = graph.call_function(clone_preserve_strides, (saved,))
            results[at].meta = {"val": saved.meta["val"]}
    output.args = (tuple(results),)
    forward.recompile()
    return forward, backward


def _writes(graph: Graph) -> dict[str, Node]:
    """The node that overwrites each input, by its name; the last, if AOTAutograd does it after."""
    output = graph.output_node()
    results = output.meta.get("desc", ())
    later = [each.mutated_input for each in results if isinstance(each, InputMutationAOTOutput)]
    inputs = graph.find_nodes(op="placeholder")
    copies = [node for node in graph.nodes if node.target in _WRITES]
    return {node.name: output for node in inputs if node.meta.get("desc") in later} | {
        _base(node.args[0]).name: node for node in reversed(copies)
    }


def _base(node: Any) -> Any:
    while node.target is operator.getitem or getattr(node.target, "is_view", False):
        node = node.args[0]
    return node
