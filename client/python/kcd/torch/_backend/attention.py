"""Sends PyTorch's own flex_attention to kcd's kernels, before autograd has seen it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..._library import Error
from ..._tracing.mods import trace_mods
from .. import _dispatch, _flex
from .._attention import Options, attend
from .attention_fallback import Mod, Passes, within_lists
from .report import Report

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LARGEST_HEAD = 512


def redirect_attention(module: GraphModule, report: Report) -> None:
    target = torch.ops.higher_order.flex_attention
    for node in module.graph.find_nodes(op="call_function", target=target):
        node.target = _replacement(report, lse=_is_used(node, 1), max_scores=_is_used(node, 2))


def _is_used(node: Node, result: int) -> bool:
    return any(
        user.target is not operator.getitem or (user.args[1] == result and user.users)
        for user in node.users
    )


def _check(query: Tensor, value: Tensor) -> None:
    """What the daemon is sure to refuse. PyTorch's operator is then traced in its place."""
    if query.dtype not in _DTYPES:
        raise Error(f"attention takes float16, bfloat16 or float32, not {query.dtype}")
    if query.shape[3] > _LARGEST_HEAD or value.shape[3] > _LARGEST_HEAD:
        raise Error(f"attention takes head dims of up to {_LARGEST_HEAD}")


def _replacement(report: Report, *, lse: bool, max_scores: bool) -> Callable[..., Any]:
    def on_kcd(
        tensors: list[Tensor], mask: Mod, score: Mod, block: Any, scale: Any, kernel_options: Any
    ) -> Any:
        device = tensors[0].device
        if torch.is_autocast_enabled(device.type):
            tensors = [*map(_dispatch.autocast, tensors)]
        _check(tensors[0], tensors[2])
        options = Options(
            scale=float(scale),
            block_size=block and _flex._block_size(block),
            lists=len(tensors) - 3,
            lse=lse,
            max_scores=max_scores,
            **_flex.read_kernel_options(kernel_options),
        )
        passes = functools.partial(Passes, report, mask, score)
        out, *rows = attend(passes, tensors, trace_mods(mask, score, device), options)
        # PyTorch's operator gives these in base 2.
        rows = [each / math.log(2) for each in rows]
        return out, rows[0] if lse else None, rows[-1] if max_scores else None

    def flex_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any,
        block_mask: Any,
        scale: Any,
        kernel_options: Any,
        score_captures: Any = (),
        mask_captures: Any = (),
    ) -> Any:
        """`block_mask` is what BlockMask.as_tuple gives."""
        score, mask = Mod(score_mod, score_captures), Mod(block_mask[-1], mask_captures)
        block, lists = None, []
        if tuple(block_mask[-3:-1]) != (_flex._WHOLE, _flex._WHOLE):
            block = tuple(block_mask[-3:-1])
            lists = [each.int() for each in block_mask[2:6] if each is not None]
        if _dispatch.runs_kernels(query):
            try:
                return on_kcd(
                    [query, key, value, *lists], mask, score, block, scale, kernel_options
                )
            except Error as error:
                report.failed("flex_attention", error)
        mask = within_lists(mask, lists, block, query, key.shape[2])
        rest = (*block_mask[:-1], mask.function), scale, kernel_options, score_captures
        return torch.ops.higher_order.flex_attention(
            query, key, value, score_mod, *rest, mask.captures
        )

    return flex_attention
