"""kcd as the flash implementation "kcd" of PyTorch's registry, once that activates it.

It takes the place of the CUDA kernels behind PyTorch's flash operators. Those run below autograd,
which pairs each forward operator with its backward one.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from .._tracing.mods import trace_mods
from ._attention import Kernels, draw_seeds
from ._dispatch import BadArgument
from ._flash import batched_call, packed_call
from ._flash_call import Arguments, Call, heads_first, in_layout_of

_DISPATCH_KEY = "CUDA"


def _call(
    tensors: tuple[Tensor, Tensor, Tensor],
    starts: tuple[Tensor | None, Tensor | None],
    most: tuple[int, int],
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    lse: bool = True,
) -> Call:
    """The keywords but the last are the operators'."""
    given = Arguments(
        dropout_p=dropout_p,
        softmax_scale=scale,
        causal=is_causal,
        window_size=[
            -1 if each is None else each for each in (window_size_left, window_size_right)
        ],
        alibi_slopes=alibi_slopes,
        return_softmax_lse=lse,
        num_splits=num_splits or 0,
    )
    if starts[0] is not None:
        return packed_call(
            *tensors, given, starts[0], starts[1], most, block_table, None, seqused_k
        )
    if block_table is not None:
        raise BadArgument("block_table is for packed queries; pass cum_seq_q too")
    return batched_call(*tensors, given, None, seqused_k)


def _kernels(call: Call, rng_state: Tensor) -> tuple[Kernels, list[Tensor]]:
    """The passes, and their inputs."""
    traced = trace_mods(call.mask_mod, call.score_mod, call.tensors[0].device)
    seed = [rng_state.view(torch.int64)[:1]] if call.options.dropout else []
    return Kernels(traced, call.options), [*call.tensors, *traced.tensors, *seed]


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    out: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    if return_debug_mask:
        raise BadArgument("kcd forms no attention weights for return_debug_mask=True")
    for name in ("seqused_k", "alibi_slopes"):
        if keywords.get(name) is not None and torch._C._any_requires_grad(query, key, value):
            raise BadArgument(
                f"PyTorch does not give {name} to the backward pass; detach the inputs, or call "
                "kcd.torch.flash_attn_varlen_func"
            )
    tensors, starts = (query, key, value), (cum_seq_q, cum_seq_k)
    call = _call(tensors, starts, (max_q, max_k), dropout_p, is_causal, **keywords)
    state = draw_seeds(query.device, 2) if dropout_p else query.new_empty(2, dtype=torch.int64)
    kernels, inputs = _kernels(call, state)
    # The compilers expect each result to be laid out as PyTorch's kernels would have it.
    out = torch.empty_like(query) if out is None else out
    _, lse = in_layout_of(query, kernels.forward(inputs, out=heads_first(out)))
    unused = query.new_empty((), dtype=torch.uint64)
    return out, lse, state.view(torch.uint64), unused, query.new_empty(0)


def _forward_in_place(out: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    return _forward(*arguments, out=out, **keywords)[1]


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    grad_logsumexp: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    tensors = query, key, value
    starts = (cum_seq_q, cum_seq_k) if query.ndim == 3 else (None, None)
    has_grad_lse = grad_logsumexp is not None
    call = _call(
        tensors, starts, (max_q, max_k), dropout_p, is_causal, lse=has_grad_lse, **keywords
    )
    kernels, inputs = _kernels(call, rng_state)
    lse, *grad_lse = (
        each.unsqueeze(0) if query.ndim == 3 else each
        for each in (logsumexp, grad_logsumexp)
        if each is not None
    )
    gradients = tuple(map(torch.empty_like, tensors))
    outputs = zip(
        ("grad_query", "grad_key", "grad_value"), map(heads_first, gradients), strict=True
    )
    results = heads_first(out), lse, heads_first(grad_out), *grad_lse
    kernels.backward(inputs, results, **dict(outputs))
    return gradients


class _Activation:
    """SDPA's flash operators call the ones that this replaces."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL", _DISPATCH_KEY)  # type: ignore[no-untyped-call]
        kernels = {
            "_flash_attention_forward": _forward,
            "_flash_attention_forward_no_dropout_inplace": _forward_in_place,
            "_flash_attention_backward": _backward,
        }
        with warnings.catch_warnings():
            # PyTorch warns of any kernel that is replaced, even by this route.
            warnings.simplefilter("ignore")
            for name, kernel in kernels.items():
                if hasattr(torch.ops.aten, name):
                    self._library.impl(name, kernel)  # type: ignore[no-untyped-call]

    def remove(self) -> None:
        self._library._destroy()  # type: ignore[no-untyped-call]


def register() -> None:
    register_flash_attention_impl("kcd", register_fn=_Activation)
