"""FlexAttention's two functions, with its arguments and checks. Dynamo traces through them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask, noop_mask

from .._attachments import is_profiling, profiled, refuse_jit_trace
from .._tracing.mods import trace_mods
from . import _dispatch
from ._attention import Options, build_lists
from ._dispatch import BadArgument, autocast, checked_sinks, dispatch, is_autocasting
from ._sharding import build_whole_lists

# PyTorch's stand-in for no lists at all is a single block of this size.
_WHOLE = 1 << 30
_PINNING_OPTIONS = ("BLOCK_M", "BLOCK_N", "FORCE_USE_FLEX_ATTENTION")


def _block_size(size: Any) -> tuple[int, int]:
    queries, keys = size if isinstance(size, (tuple, list)) else (size, size)
    if queries % 16 or keys % 16 or not (0 < queries <= 8192 and 0 < keys <= 8192):
        raise BadArgument(
            f"BLOCK_SIZE is {size}; kcd takes multiples of 16 from 16 to 8192, such as 128"
        )
    return operator.index(queries), operator.index(keys)


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    """The kernel checks the rest."""
    if query.ndim != 4 or key.ndim != 4 or value.ndim != 4:
        raise BadArgument(
            f"query, key and value have {query.ndim}, {key.ndim} and {value.ndim} dimensions; each "
            "needs four: [batch, heads, length, head dim]"
        )
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise BadArgument(
            f"query has {query.shape[1]} heads and key has {key.shape[1]}; pass enable_gqa=True"
        )


def _read_mask(mask: BlockMask, query: Tensor, key: Tensor) -> tuple[Any, list[Tensor]]:
    """The block size and the lists."""
    if not isinstance(mask, BlockMask):
        raise BadArgument(f"block_mask is a {type(mask).__name__}; use create_block_mask")
    if mask.BLOCK_SIZE == (_WHOLE, _WHOLE):
        return None, []
    queries, keys = mask.seq_lengths
    if queries != query.shape[2] or keys != key.shape[2]:
        raise BadArgument(
            f"block_mask was built for {queries} queries and {keys} keys, but there are "
            f"{query.shape[2]} and {key.shape[2]}; create one for these lengths"
        )
    lists = [mask.kv_num_blocks, mask.kv_indices]
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        lists += [mask.full_kv_num_blocks, mask.full_kv_indices]
    return _block_size(mask.BLOCK_SIZE), [x if x.dtype is torch.int32 else x.int() for x in lists]


def read_kernel_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The fields of Options that they set."""
    if not options:
        return {}
    pins = (options.get(name) or options.get("fwd_" + name) for name in _PINNING_OPTIONS)
    return {
        "batch_invariant": any(pins) or options.get("BACKEND") == "TRITON",
        "tune": bool(options.get("tune") or options.get("TUNE")),
    }


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
    dropout_p: float = 0.0,
    sinks: Tensor | None = None,
) -> Any:
    """As torch.nn.attention.flex_attention.flex_attention, but always one fused kernel.

    Gives out, or (out, lse) with `return_lse`, or (out, AuxOutput) with `return_aux`. With
    `kernel_options={"tune": True}`, each pass is tuned at its first call on a class of shape.
    `dropout_p` drops weights after the softmax, and so changes neither lse nor max_scores.
    `sinks` has a score for each head, which joins every row's softmax and has no value.
    """
    _check_shapes(query, key, value, enable_gqa)
    if return_lse and return_aux is not None:
        raise BadArgument("pass return_aux=AuxRequest(lse=True) or return_lse, but not both")
    if is_autocasting(query):
        query, key, value = autocast(query), autocast(key), autocast(value)

    lists: list[Tensor] = []
    block_size = mask_mod = None
    if block_mask is not None:
        block_size, lists = _read_mask(block_mask, query, key)
        mask_mod = None if block_mask.mask_mod is noop_mask else block_mask.mask_mod
    lse = return_lse if return_aux is None else return_aux.lse
    max_scores = return_aux is not None and return_aux.max_scores
    options = Options(
        scale=None if scale is None else float(scale),
        block_size=block_size,
        lists=len(lists),
        lse=bool(lse),
        max_scores=bool(max_scores),
        dropout=float(dropout_p),
        named=() if sinks is None else ("sinks",),
        **read_kernel_options(kernel_options),
    )
    named = () if sinks is None else (checked_sinks(sinks, query.shape[1]),)
    results = dispatch((query, key, value, *lists, *named), mask_mod, score_mod, options)

    if return_aux is not None:
        return results[0], AuxOutput(
            lse=results[1] if lse else None, max_scores=results[-1] if max_scores else None
        )
    return (results[0], results[1]) if return_lse else results[0]


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """As PyTorch's, but in memory linear in the number of blocks.

    `_compile` and the two options for dQ's order change nothing. A mask for the CPU, as a
    DataLoader's worker might make, is left to PyTorch.
    """
    block = _block_size(BLOCK_SIZE)
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    # An empty tensor turns "cuda" into the current device, in a way that Dynamo can follow.
    anchor = torch.empty(0, device=device)
    shape = (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN)
    lists: Any
    if not _dispatch.runs_kernels(anchor):
        lists = pytorch.create_block_mask(mask_mod, *shape, device, block).as_tuple()[2:10]
    elif torch.compiler.is_dynamo_compiling():
        from . import _compiled

        lists = _compiled.build_lists_in_graph(anchor, mask_mod, shape, block)
    elif mask_mod is None:
        raise BadArgument("mask_mod is None; pass noop_mask to mask nothing")
    else:
        refuse_jit_trace("kcd's create_block_mask")
        traced = trace_mods(mask_mod, None, anchor.device)
        if _dispatch.must_be_operator(traced.tensors):
            lists = build_whole_lists(traced, shape, block, anchor)
        elif is_profiling():
            with profiled("kcd::block_lists", traced.tensors):
                lists = build_lists(traced, shape, block, anchor.device)
        else:
            lists = build_lists(traced, shape, block, anchor.device)
    if not separate_full_blocks:
        lists = (*_merged(*lists[:4]), *_merged(*lists[4:]))
    return BlockMask((Q_LEN, KV_LEN), *lists, block, mask_mod)  # type: ignore[call-arg]


def _merged(
    counts: Tensor, indices: Tensor, full_counts: Tensor, full_indices: Tensor
) -> tuple[Tensor, Tensor, None, None]:
    """One side's lists, with the full blocks among the partial ones."""
    columns = torch.arange(indices.shape[3], device=indices.device)
    listed = torch.zeros_like(indices)
    for number, blocks in ((counts, indices), (full_counts, full_indices)):
        listed = listed.scatter_add(3, blocks.long(), (columns < number[..., None]).int())
    return (
        counts + full_counts,
        listed.argsort(dim=3, descending=True, stable=True).int(),
        None,
        None,
    )
