"""The one way from each public attention function to the kernels, in eager or under Dynamo."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._attachments import (
    any_subclass,
    is_profiling,
    is_transforming,
    may_have_tangents,
    profiled,
    refuse_jit_trace,
    under_dispatch_mode,
    under_function_mode,
)
from .._library import Error
from .._tracing.mods import trace_mods
from .._tracing.sources import Sources, device_words
from .._tracing.trace import Traced
from ._attention import Kernels, Options, attend
from ._operators import Operators
from ._sharding import attend_as_operator


class BadArgument(Error, ValueError, RuntimeError):
    """Callers may catch FlexAttention's ValueError, or SDPA's and FlashAttention's RuntimeError."""


def runs_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda


def is_autocasting(tensor: Tensor) -> bool:
    # The first test is the quicker one, and usually the only one.
    return torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(tensor.device.type)


def autocast(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point() or tensor.dtype is torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    """What holds in every layout. The kernel checks it too, but its error is no RuntimeError."""
    if key.dtype != value.dtype or key.dtype not in (query.dtype, torch.float8_e4m3fn):
        raise BadArgument(
            f"query, key and value are {query.dtype}, {key.dtype} and {value.dtype}; convert them "
            "to one dtype"
        )
    if query.shape[-1] != key.shape[-1]:
        raise BadArgument(
            f"query has head dim {query.shape[-1]} but key has {key.shape[-1]}; make them equal"
        )


def checked_sinks(sinks: Tensor, heads: int) -> Tensor:
    if sinks.shape != (heads,) or not sinks.is_floating_point():
        raise BadArgument(
            f"sinks is {sinks.dtype} {list(sinks.shape)}; give one float for each of the query's "
            f"{heads} heads"
        )
    return sinks.float()


def must_be_operator(tensors: Sequence[Tensor]) -> bool:
    return (
        under_dispatch_mode() or under_function_mode() or is_transforming() or any_subclass(tensors)
    )


class _KernelsUntilWatched(Kernels):
    """For a forward pass that nothing has to see. Its backward pass may still be watched."""

    def __init__(self, traced: Traced, options: Options) -> None:
        super().__init__(traced, options)
        self._texts, self._numbers = traced.texts, traced.numbers

    def backward(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], **outputs: Tensor
    ) -> Any:
        # With gradients on, autograd watches, and must learn that there is no second derivative.
        if must_be_operator(results) or torch.is_grad_enabled() or may_have_tangents():
            traced = Traced(self._texts, (), self._numbers, lambda: Sources([], []))
            return Operators(traced, self.options).backward(inputs, results)
        if is_profiling():
            with profiled("kcd::attention_backward", inputs):
                return super().backward(inputs, results, **outputs)
        return super().backward(inputs, results, **outputs)


def dispatch(
    tensors: Sequence[Tensor], mask_mod: Any, score_mod: Any, options: Options
) -> Sequence[Tensor]:
    """`tensors` are the inputs up to the captured ones. Gives out, and any lse and max_scores."""
    query = tensors[0]
    if not runs_kernels(query):
        raise BadArgument(f'query is on {device_words(query.device)}; move it with .to("cuda")')
    if options.dropout and not 0 < options.dropout <= 1:
        raise BadArgument(f"dropout_p is {options.dropout}; give a probability from 0 to 1")
    if torch.compiler.is_dynamo_compiling():
        from . import _compiled

        return _compiled.attend_in_graph(tensors, mask_mod, score_mod, options)  # type: ignore[no-any-return]
    refuse_jit_trace("kcd's attention")
    traced = trace_mods(mask_mod, score_mod, query.device)
    if must_be_operator((*tensors, *traced.tensors)):
        return attend_as_operator(tensors, traced, options)
    if is_profiling():
        with profiled("kcd::attention", tensors):
            return attend(_KernelsUntilWatched, tensors, traced, options)
    return attend(_KernelsUntilWatched, tensors, traced, options)
