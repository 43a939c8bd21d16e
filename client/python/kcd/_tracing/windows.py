"""Pools and `unfold`, which slide a window over a tensor."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import views
from .sources import refusal
from .trace import Kind
from .values import Value, untraceable

# The most places in a window for which the language gives offsets as int8.
_SMALL_WINDOW = 127


class Window(NamedTuple):
    """Each list has an item for each of the last dimensions that are pooled."""

    size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]

    @staticmethod
    def of(rank: int, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> Window:
        """From PyTorch's arguments, where one number serves every dimension."""

        def each(given: Any) -> list[int]:
            items = [*map(operator.index, given if isinstance(given, Sequence) else [given])]
            if len(items) not in (1, rank):
                raise refusal(f"a pool over {rank} dimensions cannot take {items}")
            return items * (rank // len(items))

        stride = size if stride is None or stride in ([], ()) else stride
        return Window(*map(each, (size, stride, padding, dilation)))

    def offsets_dtype(self) -> torch.dtype:
        return torch.int8 if math.prod(self.size) <= _SMALL_WINDOW else torch.int32

    def starts(self, dim: int, places: Any) -> Any:
        """Where the windows at `places` begin along one of its dimensions, shaped to broadcast."""
        first = places * self.stride[dim] - self.padding[dim]
        return first.reshape([places.shape[0], *[1] * (len(self.size) - 1 - dim)])

    def indices(self, offsets: Any, sizes: Sequence[Any], places: Any) -> Any:
        """PyTorch's indices into a plane of `sizes`, for offsets within windows.

        `places` gives the `arange` of one of the offsets' dimensions.
        """
        total = 0
        for dim, size in enumerate(sizes):
            place = offsets.long() // math.prod(self.size[dim + 1 :]) % self.size[dim]
            total = (
                place * self.dilation[dim]
                + self.starts(dim, places(dim - len(sizes)))
                + total * size
            )
        return total


def pooled(name: str, x: Value, window: Window, ceil_mode: bool, *more: Any) -> Value:
    """A call of the language's `max_pool`, `max_pool_offsets` or `avg_pool`."""
    trace: Any = x.trace
    shape, rank = [*x.shape], len(window.size)
    if not rank < x.ndim <= rank + 2:
        raise refusal(f"a pool over {rank} dimensions cannot take the shape {shape}")
    for dim, (size, stride, padding, dilation) in enumerate(zip(*window, strict=True), -rank):
        if views.is_symbolic(length := shape[dim]):
            shape[dim] = trace.unknown_size()
            continue
        span = length + 2 * padding - dilation * (size - 1) - 1 + ceil_mode * (stride - 1)
        count = span // max(stride, 1) + 1
        shape[dim] = count - (ceil_mode and (count - 1) * stride >= length + padding)
    lists = window[:3] if name == "avg_pool" else window
    term = name, x.name, *map(str, (*lists, bool(ceil_mode), *more))
    dtype = window.offsets_dtype() if name == "max_pool_offsets" else x.dtype
    trace.folds = True
    return x.trace.emit(term, Kind(dtype, tuple(shape)))


def max_pool(
    rank: int,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    window = Window.of(rank, kernel_size, stride, padding, dilation)
    result = pooled("max_pool", input, window, ceil_mode)
    if not return_indices:
        return result
    offsets = pooled("max_pool_offsets", input, window, ceil_mode)

    def places(dim: int) -> Value:
        kind = Kind(torch.int64, (offsets.shape[dim],))
        return input.trace.emit(("arange", *views.sizes_of(offsets, [dim])), kind)

    return result, window.indices(offsets, input.shape[-rank:], places)


def _with_indices(*args: Any, **kwargs: Any) -> Any:
    kwargs["return_indices"] = True
    return max_pool(*args[:7], **kwargs)


def avg_pool(
    rank: int,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    if not input.dtype.is_floating_point:
        raise refusal(f"kcd averages only floats, not {input.dtype}; call .float() first")
    window = Window.of(rank, kernel_size, stride, padding)
    return pooled("avg_pool", input, window, ceil_mode, bool(count_include_pad), divisor_override)


def adaptive_avg_pool(rank: int, input: Value, output_size: Any) -> Value:
    old = input.shape[-rank:]
    given = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    pairs = [(size, size if new is None else new) for size, new in zip(old, given, strict=True)]
    if any(not new or size % new for size, new in pairs):
        raise untraceable("adaptive_avg_pool to sizes that do not divide the input's")
    return avg_pool(rank, input, [size // new for size, new in pairs])


def unfold(input: Value, dimension: int, size: int, step: int) -> Any:
    if not input.ndim:
        return unfold(input.reshape(1), 0, size, step)[0]
    dim, shape = views.dim_of(input, dimension), [*input.shape]
    size, step = operator.index(size), operator.index(step)
    shape[dim] = (shape[dim] - size) // max(step, 1) + 1
    return views.moved(input, "unfold", map(str, (dim, size, step)), (*shape, size))


_POOLS: dict[str, views.Operation] = {
    "max_pool{}d": max_pool,
    "max_pool{}d_with_indices": _with_indices,
    "avg_pool{}d": avg_pool,
    "adaptive_avg_pool{}d": adaptive_avg_pool,
}
FUNCTIONS: dict[str, views.Operation] = {
    name.format(rank): functools.partial(pool, rank)
    for name, pool in _POOLS.items()
    for rank in (1, 2, 3)
} | {"unfold": unfold}
