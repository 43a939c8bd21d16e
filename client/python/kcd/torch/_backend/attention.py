"""Sends PyTorch's own flex_attention to kcd's kernels, before autograd has seen it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..._library import Error
from .. import _compiled, _flex
from .report import Report

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LARGEST_HEAD = 256


def redirect_attention(module: GraphModule, report: Report) -> None:
    target = torch.ops.higher_order.flex_attention
    for node in module.graph.find_nodes(op="call_function", target=target):
        node.target = _replacement(report, _is_used(node, 1), _is_used(node, 2))


def _is_used(node: Node, result: int) -> bool:
    return any(
        user.target is not operator.getitem or (user.args[1] == result and user.users)
        for user in node.users
    )


def _check(query: Tensor, value: Tensor) -> None:
    """What the daemon would refuse only once the graph runs, when it is too late to fall back."""
    if query.dtype not in _DTYPES:
        raise Error(f"attention takes float16, bfloat16 or float32, not {query.dtype}")
    if query.shape[3] > _LARGEST_HEAD or value.shape[3] > _LARGEST_HEAD:
        raise Error(f"attention takes head dims of up to {_LARGEST_HEAD}")


def _replacement(report: Report, lse: bool, max_scores: bool) -> Callable[..., Any]:
    def on_kcd(*args: Any) -> Any:
        query, key, value, score_mod, mask, scale, kernel_options, *captures = args
        if torch.is_autocast_enabled(query.device.type) and query.dtype in _DTYPES:
            dtype = torch.get_autocast_dtype(query.device.type)
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        _check(query, value)
        block, lists = None, []
        if tuple(mask[-3:-1]) != (_flex._WHOLE, _flex._WHOLE):
            block = _flex._block_size(mask[-3:-1])
            lists = [each.int() for each in mask[2:6] if each is not None]
        options = (
            block,
            len(lists),
            lse,
            max_scores,
            _flex._is_pinned(kernel_options),
            None,
            _flex._wants_tuning(kernel_options),
        )
        out, *rows = _compiled._attention(
            query, key, value, score_mod, (*lists, mask[-1]), scale, options, *captures
        )
        # PyTorch's operator gives these in base 2.
        rows = [each / math.log(2) for each in rows]
        return out, rows[0] if lse else None, rows[-1] if max_scores else None

    def flex_attention(*args: Any) -> Any:
        if _flex.runs_kernels(args[0]):
            try:
                results = on_kcd(*args)
            except Error as error:
                report.failed("flex_attention", error)
            else:
                return results
        return torch.ops.higher_order.flex_attention(*args)

    return flex_attention
