"""Under torch.compile. Importing this imports Dynamo, so it waits until Dynamo is tracing.

Dynamo treats the two higher-order operators here as it does FlexAttention's own: it turns each mod
into a graph, and lifts out what that captures. Called with those, they trace the graphs as any mods
and call ordinary custom operators, which are all that AOTAutograd and Inductor see.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import higher_order_ops
from torch._ops import HigherOrderOperator
from torch.nn.attention.flex_attention import noop_mask

from .._tracing import operations
from .._tracing.trace import trace_mods
from ._attention import Options, attend
from ._operators import Operators, build_lists_as_operator


def _bound(graph: Any, captured: Sequence[Any]) -> Any:
    """Dynamo gives a graph its captures as further arguments."""
    return lambda *variables: graph(*variables, *captured)


def _same_score(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return score


class _Attention(HigherOrderOperator):
    # After a graph break Python calls this with the user's own mods, and Dynamo must keep out.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any,
        mask: Sequence[Any],
        scale: Any,
        options: Sequence[Any],
        score_captures: Sequence[Any] = (),
        mask_captures: Sequence[Any] = (),
    ) -> Any:
        mods = _bound(mask[-1], mask_captures), _bound(score_mod, score_captures)
        block_size = options[0] and tuple(options[0])
        chosen = Options(None if scale is None else float(scale), block_size, *options[1:])
        tensors = (query, key, value, *mask[:-1])
        return tuple(attend(Operators, tensors, trace_mods(*mods, query.device), chosen))


class _BlockLists(HigherOrderOperator):
    """Has the parameters of _Attention, for Dynamo's sake. `mask` is the shape and the mod."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, anchor: Tensor, *args: Any) -> Any:
        _, _, _, mask, _, block, *captures = args
        traced = trace_mods(_bound(mask[-1], captures[1] if captures else ()), None, anchor.device)
        return tuple(build_lists_as_operator(traced, mask[:-1], block, anchor))


_attention: Any = _Attention("kcd_attention")  # type: ignore[no-untyped-call]
_block_lists: Any = _BlockLists("kcd_block_lists")  # type: ignore[no-untyped-call]
for _each in (_attention, _block_lists):
    # Generated code then finds it as it does PyTorch's own.
    _each.__module__ = "torch.ops.higher_order"
    higher_order_ops._hop_name_to_variable_class[_each.__name__] = (
        higher_order_ops.FlexAttentionHigherOrderVariable
    )


def attend_in_graph(
    tensors: Sequence[Tensor], mask_mod: Any, score_mod: Any, options: Options
) -> Any:
    mask = (*tensors[3:], noop_mask if mask_mod is None else mask_mod)
    score_mod = _same_score if score_mod is None else score_mod
    return _attention(*tensors[:3], score_mod, mask, options.scale, tuple(options)[1:])


def ask_for_tuning(graph: torch.fx.Graph) -> None:
    """Of every attention in one of Dynamo's graphs, PyTorch's or kcd's."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
        node.update_arg(6, {**node.args[6], "tune": True})
    for node in graph.find_nodes(op="call_function", target=_attention):
        node.update_arg(6, (*node.args[6][:-1], True))


def build_lists_in_graph(anchor: Tensor, mask_mod: Any, shape: Any, block: Any) -> Any:
    return _block_lists(anchor, anchor, anchor, _same_score, (*shape, mask_mod), None, block)


def _apply_function(forward: Any, backward: Any, *args: Any, **_: Any) -> Any:
    """What Dynamo makes of an autograd.Function in a mod."""
    with torch.no_grad():
        return forward(*args)[0]


operations.register(torch.ops.higher_order.autograd_function_apply, _apply_function)
