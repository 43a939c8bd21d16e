"""Rewrites gradients, so that less is kept for them and less is written."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .nodes import arguments_of, base_of, is_cheap, is_view, name_of
from .sizes import layout_of

aten = torch.ops.aten


def forget_unread_statistics(graph: Graph) -> None:
    """A batch norm's gradient is given the running ones and the batch's, and reads one pair."""
    for node in graph.find_nodes(
        op="call_function", target=aten.native_batch_norm_backward.default
    ):
        given = arguments_of(node)
        # A GPU's kernel wants the batch's even when it does not train, and a CPU's are then empty.
        if given["train"] or _shape(given["save_mean"]) == (0,):
            for at in (3, 4) if given["train"] else (5, 6):
                node.update_arg(at, None)


def repeat_dropouts(graph: Graph) -> None:
    """A dropout's result need not be kept beside its mask, if its argument is kept anyway."""
    dropouts: Any = graph.find_nodes(op="call_function", target=aten.native_dropout.default)
    for node in dropouts:
        (x, p, trains), results = node.args, {user.args[1]: user for user in node.users}
        if len(results) < 2 or type(p) is not float or not 0 < p < 1 or trains is False:
            continue
        uses = _uses_in_gradients(results[0])
        if not (
            uses and all(is_cheap(user) for user, _ in uses) and _uses_in_gradients(base_of(x))
        ):
            continue
        with graph.inserting_before(min(user for user, _ in uses)):
            again = graph.call_function(
                aten.native_dropout_backward.default, (x, results[1], 1 / (1 - p))
            )
        again.meta = uses[0][0].meta | {"val": results[0].meta["val"]}
        for user, view in uses:
            with graph.inserting_before(user):
                user.replace_input_with(view, _same_view(view, again))


def _uses_in_gradients(node: Node) -> list[tuple[Node, Node]]:
    """Each is an operator of the backward pass, and the node or the view of it that it takes."""
    found = []
    for user in node.users:
        if is_view(user):
            found += _uses_in_gradients(user)
        elif "backward" in user.meta.get("partitioner_tag", ""):
            found.append((user, node))
    return found


def _same_view(view: Any, base: Node) -> Node:
    """Of `base`, which is laid out as that which `view` shows."""
    if not is_view(view):
        return base
    source = _same_view(view.args[0], base)
    copy = base.graph.call_function(view.target, (source, *view.args[1:]), view.kwargs)
    copy.meta = base.meta | {"val": view.meta["val"]}
    return copy


def copy_parts(graph: Graph) -> None:
    """In a backward pass. A gradient that is a slice would have the whole tensor written."""
    output = graph.output_node()
    for node in output.all_input_nodes:
        base = base_of(node)
        if base is node or not is_cheap(base) or base in output.all_input_nodes:
            continue
        part, whole = node.meta["val"], base.meta["val"]
        if statically_known_true(part.numel() < whole.numel()):
            with graph.inserting_before(node.next):
                copy = graph.call_function(aten.clone.default, (node,))
            copy.meta["val"] = part.clone()
            output.replace_input_with(node, copy)


def shrink_relu_gradients(graph: Graph) -> None:
    """Autograd's reads the whole result, of which it needs one bit for each element."""
    returned = {base_of(each) for each in graph.output_node().all_input_nodes}
    gradients: Any = graph.find_nodes(op="call_function", target=aten.threshold_backward.default)
    for node in gradients:
        grad, result, limit = node.args
        while result.target is aten.alias.default:
            result = result.args[0]
        if result.target is not aten.relu.default or limit != 0:
            continue
        if _follows_norm(result.args[0]):
            node.args = grad, result.args[0], limit
        elif result not in returned:
            with graph.inserting_before(node):
                mask = graph.call_function(aten.le.Scalar, (result, 0))
            mask.meta = node.meta | {"val": result.meta["val"] <= 0}
            node.target, node.args = aten.where.ScalarSelf, (mask, 0, grad)


def _follows_norm(node: Any) -> bool:
    """Whether it is cheap to compute from small tensors and one that a norm's gradient reads."""
    while not any(name_of(x).endswith("norm_backward") and x.args[1] is node for x in node.users):
        if not is_cheap(node) and not is_view(node):
            return False
        large = [x for x in node.all_input_nodes if _shape(x) == _shape(node)]
        if not is_view(node) and len(large) != 1:
            return False
        node = node.args[0] if is_view(node) else large[0]
    return True


def _shape(node: Node | None) -> Any:
    example = node and node.meta["val"]
    return layout_of(example)[0] if isinstance(example, torch.Tensor) else None
