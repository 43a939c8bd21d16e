"""What a CUDA graph must know of a pass, and what in a pass rules one out."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from .nodes import arguments_of, base_of, is_view, name_of, results_of
from .report import operator_name

_GPU = "cuda"
# These only call the operator that is their first argument. Others branch, or have effects.
_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2", "graphsafe_run_with_rng_state")
# These change where a tensor's memory is, which a replay would not do again.
_MOVERS = ("set_", "resize_", "resize_as_", "resize_storage_bytes_")
# These return their seed on the GPU if they are captured, and otherwise on the CPU. Their gradients
# read it from the one or the other by whether they are captured themselves.
_SEEDED_BY_CAPTURE = ("_scaled_dot_product_efficient_attention", "_efficient_attention_forward")


def _tensors_of(node: Node) -> list[Tensor]:
    """But for those on "meta", which is where PyTorch traces a seed that may be on either side."""
    return [x for x in results_of(node) if isinstance(x, Tensor) and x.device.type != "meta"]


def gpus_of(graph: Graph) -> set[torch.device]:
    return {x.device for node in graph.nodes for x in _tensors_of(node) if x.device.type == _GPU}


def views_of(graph: Graph, inputs: Container[int]) -> set[str]:
    """The names of the tensors that show the memory of the inputs at these positions."""
    bases = {x for at, x in enumerate(graph.find_nodes(op="placeholder")) if at in inputs}
    return {node.name for node in graph.nodes if base_of(node) in bases and _tensors_of(node)}


def mutated_inputs(graph: Graph) -> tuple[int, ...]:
    def written(node: Any) -> Iterator[Any]:
        given = arguments_of(node)
        for each in node.target._schema.arguments:
            if each.alias_info and each.alias_info.is_write:
                yield from tree_leaves(given[each.name])

    calls = [node for node in graph.nodes if isinstance(node.target, OpOverload)]
    bases = {base_of(x) for node in calls for x in written(node) if isinstance(x, Node)}
    return tuple(at for at, x in enumerate(graph.find_nodes(op="placeholder")) if x in bases)


def obstacle_in(module: GraphModule, static: Container[str], has_backward: bool) -> str | None:
    """Why the pass cannot be captured. `static` has the names of the inputs that are not copied."""
    graph = module.graph
    if len(gpus := gpus_of(graph)) != 1:
        return "it uses several GPUs" if gpus else "it uses no GPU"
    outputs = [each for each in tree_leaves(graph.output_node().args) if each is not None]
    for end in (*graph.find_nodes(op="placeholder"), *outputs):
        example = end.meta.get("val") if isinstance(end, Node) else end
        if not isinstance(example, Tensor | torch.SymInt | int | torch.Generator):
            return f"it takes or gives a {type(example).__name__}"
    if unsafe := get_first_incompatible_cudagraph_node(module):
        return f"{operator_name(unsafe)} waits for the GPU, or is marked as unsafe to capture"
    calls = [node for node in graph.nodes if node.op == "call_function"]
    for node in graph.nodes:
        for device in {x.device for x in _tensors_of(node)} - gpus:
            if not _is_literal(node, gpus):
                what = operator_name(node) if node.op == "call_function" else "an input"
                return f"it has a tensor on {device}, from {what}"
    for node in calls:
        if reason := _obstacle_at(node, static, has_backward):
            return f"{operator_name(node)} {reason}"
    if all(is_view(node) or not _tensors_of(node) for node in calls):
        return "it launches nothing"
    return None


def _is_literal(node: Any, gpus: Container[torch.device]) -> bool:
    """Whether it is a 0-d tensor that no input decides, and which kernels take as a number."""

    def is_on_gpu(each: Node) -> bool:
        return any(x.device in gpus for x in _tensors_of(each))

    is_fixed = node.op == "get_attr" or (
        name_of(node) and torch.Tag.nondeterministic_seeded not in node.target.tags
    )
    return (
        bool(is_fixed)
        and not any(x.ndim for x in _tensors_of(node))
        and not any(map(is_on_gpu, node.all_input_nodes))
        and all(
            name_of(user) and (torch.Tag.pointwise in user.target.tags or not is_on_gpu(user))
            for user in node.users
        )
    )


def _obstacle_at(node: Any, static: Container[str], has_backward: bool) -> str | None:
    target, name = node.target, name_of(node)
    if isinstance(target, HigherOrderOperator):
        if target.__name__ not in _WRAPPERS or not isinstance(node.args[0], OpOverload):
            return "may decide on the host what to launch"
        if torch.Tag.cudagraph_unsafe in node.args[0].tags:
            return f"calls {node.args[0]}, which is marked as unsafe to capture"
    elif isinstance(target, OpOverload) and target._opname in _MOVERS:
        return "gives a tensor other memory"
    elif name.startswith("as_strided"):
        base = base_of(node.args[0])
        if base.op == "placeholder" and base.name not in static:
            return "reads the memory around an input, which the graph's copy of that would lack"
    elif has_backward and name in _SEEDED_BY_CAPTURE and arguments_of(node)["dropout_p"]:
        return "has dropout, whose gradient is wrong unless every call captures both passes"
    return None
