"""Arithmetic on sizes that may be symbolic. It adds no guard: what cannot be proved is refused."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

# An int, or a SymPy expression of the graph's symbols.
Size = Any
Sizes = tuple[Size, ...]


def tidy(size: Size) -> Size:
    """One form for equal polynomials, so that == compares them."""
    if type(size) is int:
        return size
    return _expanded(size.node.expr if isinstance(size, torch.SymInt) else size)


@functools.lru_cache(4096)
def _expanded(size: Size) -> Size:
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def layout_of(tensor: torch.Tensor) -> tuple[Sizes, Sizes]:
    """Sizes and strides. A stride's max(1, size) is dropped, as it counts only in an empty one."""
    sizes, strides = tuple(map(tidy, tensor.shape)), tuple(map(tidy, tensor.stride()))
    return sizes, tuple(each if type(each) is int else _unclamped(each, sizes) for each in strides)


@functools.lru_cache(4096)
def _unclamped(stride: Size, sizes: Sizes) -> Size:
    def is_clamp(part: Any) -> bool:
        is_max = type(part).__name__ == "Max" and len(part.args) == 2
        return is_max and part.args[0] == 1 and tidy(part.args[1]) in sizes

    return tidy(stride.replace(is_clamp, lambda part: part.args[1]))


def is_dense(sizes: Sizes, strides: Sizes) -> bool:
    """Whether the elements are sure to have neither gaps nor overlaps."""
    left = {stride: size for size, stride in zip(sizes, strides, strict=True) if size != 1}
    count, extent = len(sizes) - sizes.count(1), 1
    while extent in left:
        count, extent = count - 1, tidy(extent * left.pop(extent))
    return count == 0


def symbols_in(sizes: Iterable[Size]) -> set[Any]:
    return {symbol for size in sizes if type(size) is not int for symbol in size.free_symbols}


def evaluate(size: Size, symbols: tuple[tuple[Any, int], ...]) -> int:
    return size if type(size) is int else _evaluate(size, symbols)


@functools.lru_cache(4096)
def _evaluate(size: Size, symbols: tuple[tuple[Any, int], ...]) -> int:
    return int(size.xreplace({symbol: sympy.Integer(number) for symbol, number in symbols}))
