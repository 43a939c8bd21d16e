"""Under torch.compile. Importing this imports Dynamo, so it waits until Dynamo is tracing.

Dynamo treats the two higher-order operators here as it does FlexAttention's own: it turns each mod
into a graph, and lifts out what that captures. Called with those, they trace the graphs as any mods
and call ordinary custom operators, which are all that AOTAutograd and Inductor see.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import higher_order_ops
from torch._ops import HigherOrderOperator
from torch.nn.attention.flex_attention import noop_mask

from .._tracing import operations
from .._tracing.mods import trace_mods
from .._tracing.trace import at_launch
from ._attention import Options, options_from
from ._sharding import attend_as_operator, build_whole_lists

# Where Dynamo puts `kernel_options` among the arguments of FlexAttention's operator, and of these.
_KERNEL_OPTIONS = 6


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
        options: Mapping[str, Any],
        score_captures: Sequence[Any] = (),
        mask_captures: Sequence[Any] = (),
    ) -> Any:
        mods = _bound(mask[-1], mask_captures), _bound(score_mod, score_captures)
        # Either may be symbolic, and `float` has the graph guard on its value.
        scale, dropout = None if scale is None else float(scale), float(options["dropout"])
        chosen = options_from({**options, "scale": scale, "dropout": dropout})
        tensors = (query, key, value, *mask[:-1])
        return tuple(attend_as_operator(tensors, trace_mods(*mods, query.device), chosen))


class _BlockLists(HigherOrderOperator):
    """Has the parameters of _Attention, for Dynamo's sake. `mask` is the shape and the mod."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self,
        anchor: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any,
        mask: Sequence[Any],
        scale: Any,
        options: Mapping[str, Any],
        score_captures: Sequence[Any] = (),
        mask_captures: Sequence[Any] = (),
    ) -> Any:
        *shape, mask_mod = mask
        traced = trace_mods(_bound(mask_mod, mask_captures), None, anchor.device)
        return tuple(build_whole_lists(traced, shape, options["block_size"], anchor))


_attention: Any = _Attention("kcd_attention")  # type: ignore[no-untyped-call]
_block_lists: Any = _BlockLists("kcd_block_lists")  # type: ignore[no-untyped-call]
for _each in (_attention, _block_lists):
    # Generated code then finds it as it does PyTorch's own.
    _each.__module__ = "torch.ops.higher_order"
    higher_order_ops._hop_name_to_variable_class[_each.__name__] = (
        higher_order_ops.FlexAttentionHigherOrderVariable
    )

# A mod's graph must keep the call, which only means something once kcd traces that graph.
torch.compiler.allow_in_graph(at_launch)  # type: ignore[no-untyped-call]


def attend_in_graph(
    tensors: Sequence[Tensor], mask_mod: Any, score_mod: Any, options: Options
) -> Any:
    mask = (*tensors[3:], noop_mask if mask_mod is None else mask_mod)
    score_mod = _same_score if score_mod is None else score_mod
    fields = options._asdict()
    # The scale may be symbolic, so it goes where Dynamo expects one.
    scale = fields.pop("scale")
    return _attention(*tensors[:3], score_mod, mask, scale, fields)


def ask_for_tuning(graph: torch.fx.Graph) -> None:
    """Of every attention in one of Dynamo's graphs, PyTorch's or kcd's."""
    for target in (torch.ops.higher_order.flex_attention, _attention):
        for node in graph.find_nodes(op="call_function", target=target):
            node.update_arg(_KERNEL_OPTIONS, {**node.args[_KERNEL_OPTIONS], "tune": True})


def build_lists_in_graph(anchor: Tensor, mask_mod: Any, shape: Any, block: Any) -> Any:
    mask, options = (*shape, mask_mod), {"block_size": block}
    return _block_lists(anchor, anchor, anchor, _same_score, mask, None, options)


def _apply_function(forward: Any, backward: Any, *args: Any, **_: Any) -> Any:
    """What Dynamo makes of an autograd.Function in a mod."""
    with torch.no_grad():
        return forward(*args)[0]


operations.register(torch.ops.higher_order.autograd_function_apply, _apply_function)
