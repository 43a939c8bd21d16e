"""Parts a training graph into its two passes."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch._functorch import partitioners
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTInput
from torch._ops import OpOverload
from torch._prims_common import clone_preserve_strides
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from ..._tracing.aten import operation_for
from .nodes import base_of, is_cheap, is_view, name_of
from .own import compare_for_scatter, keep_offsets, sum_from_the_end
from .saving import copy_parts, forget_unread_statistics, repeat_dropouts, shrink_relu_gradients

aten = torch.ops.aten

# Their last bits depend on the order of their terms, which another kernel may choose otherwise.
_SUMS = (aten.sum, aten.mean, aten.var, aten.std)
_BOUNDS = (aten.amax, aten.amin, aten.max, aten.min)


def partition(
    parameters: Container[int], joint: GraphModule, *args: Any, num_fwd_outputs: int, **kwargs: Any
) -> tuple[GraphModule, GraphModule]:
    """PyTorch's min-cut, but an input that the forward pass overwrites is saved as a copy.

    To save memory the min-cut keeps `x`, and has the backward pass compute `x - 1` again. It does
    so even if `x` has changed by then, as a running mean has, and autograd need not notice.

    Any other input is saved as an alias, which keeps its data even after `x.data = y`. Those at the
    positions in `parameters` are not, since sharding swaps a parameter's data to free it.
    """
    shrink_relu_gradients(joint.graph)
    forget_unread_statistics(joint.graph)
    repeat_dropouts(joint.graph)
    keep_offsets(joint.graph)
    sum_from_the_end(joint.graph)
    compare_for_scatter(joint.graph)
    _save_what_may_not_repeat(joint.graph)
    _save_seeds(joint.graph)
    # Read here, since a pass's output loses its descriptions if a random draw is recomputed.
    outputs = tree_leaves(joint.graph.output_node().meta["desc"])[:num_fwd_outputs]
    later = [each.mutated_input for each in outputs if isinstance(each, InputMutationAOTOutput)]
    with _knowing_what_is_fused(joint.graph):
        forward, backward = partitioners.min_cut_rematerialization_partition(
            joint, *args, num_fwd_outputs=num_fwd_outputs, **kwargs
        )
    graph, writes = forward.graph, _writes(forward.graph, later)
    # What the backward pass writes too must be the input itself.
    stale = writes.keys() - _writes(backward.graph, ()).keys()
    output: Any = graph.output_node()
    results = list(output.args[0])
    for at, saved in enumerate(results[num_fwd_outputs:], num_fwd_outputs):
        if (name := base_of(saved).name) in stale:
            with graph.inserting_before(writes[name]):
                results[at] = graph.call_function(clone_preserve_strides, (saved,))
        elif name not in writes and _is_plain_input(saved, parameters):
            with graph.inserting_before(output):
                results[at] = graph.call_function(aten.alias.default, (saved,))
        else:
            continue
        results[at].meta = {"val": saved.meta["val"]}
    output.args = (tuple(results),)
    forward.recompile()
    copy_parts(backward.graph)
    backward.recompile()
    return forward, backward


@contextlib.contextmanager
def _knowing_what_is_fused(graph: Graph) -> Iterator[None]:
    """The min-cut's own lists are of the small operators that Inductor takes all others apart into.

    It would save every argument of any other, and it takes no lists of a caller's. Dynamo's lock
    keeps other compiles out meanwhile.
    """
    own = partitioners.get_default_op_list
    lists, nodes = own(), [x for x in graph.nodes if name_of(x) and not is_view(x)]
    fused = [node for node in nodes if operation_for(node.target)]
    packets: Any = {node: node.target.overloadpacket for node in fused}
    cheap = (packet for node, packet in packets.items() if is_cheap(node))
    ours = dataclasses.replace(
        lists,
        fusible_ops=lists.fusible_ops.union(packets.values()),
        recomputable_ops=lists.recomputable_ops.union(cheap).difference([aten.var_mean]),
    )
    partitioners.get_default_op_list = lambda: ours
    try:
        yield
    finally:
        partitioners.get_default_op_list = own


def _is_plain_input(node: Node, parameters: Container[int]) -> bool:
    source = node.meta.get("desc") if node.op == "placeholder" else None
    is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
    return is_tensor and isinstance(source, PlainAOTInput) and source.idx not in parameters


def _save_what_may_not_repeat(graph: Graph) -> None:
    """Sums, and whatever is searched for its own bound, as the gradient of `amax` searches.

    One pass may run in PyTorch and the other in kcd, whose `sin` has other last bits.
    """
    saved = [node for node in graph.nodes if _is_call_of(node, _SUMS)]
    for node in graph.find_nodes(op="call_function", target=aten.eq.Tensor):
        sources = [*map(base_of, node.all_input_nodes)]
        sources = [x.args[0] if x.target is operator.getitem else x for x in sources]
        saved += [base_of(each.args[0]) for each in sources if _is_call_of(each, _BOUNDS)]
    for node in saved:
        if node.op == "call_function":
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _save_seeds(graph: Graph) -> None:
    """Even inside a checkpoint. To draw attention's seed again on a GPU, PyTorch would give it a
    generator of its own, which a later torch.manual_seed does not reach."""
    for node in graph.nodes:
        if _is_call_of(node, (aten.randint,)) and statically_known_true(
            node.meta["val"].numel() == 1
        ):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _is_call_of(node: Node, operators: tuple[Any, ...]) -> bool:
    return isinstance(node.target, OpOverload) and node.target.overloadpacket in operators


def _writes(graph: Graph, later: Container[Any]) -> dict[str, Node]:
    """By its name, the first node that changes each tensor or lends its memory to an input.

    That node is the output for the inputs in `later`, which AOTAutograd changes after the pass.
    """
    output = graph.output_node()
    inputs = graph.find_nodes(op="placeholder")
    writes = {node.name: output for node in inputs if node.meta.get("desc") in later}
    for node in reversed(graph.nodes):
        if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            # After `m.data = y`, a write to `m` changes `y` too, and autograd cannot notice.
            changed = node.args[:1] if node.target is aten.copy_.default else node.all_input_nodes
            writes |= {base_of(each).name: node for each in changed}
    return writes
