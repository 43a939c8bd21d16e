"""The rules of operators that compute nothing: copies, casts, fills and joins."""

from __future__ import annotations

from typing import Any

import torch

from .refusals import require_fit
from .rules import Rules
from .sizes import Size, contiguous, quotient
from .values import Builder, Unsupported, View, cast_text, is_number

RULES = Rules()


@RULES.of("clone _to_copy lift_fresh_copy convert_element_type")
def _copy(b: Builder, x: View, *_: Any) -> View:
    return b.exact("{0}" if x.dtype == b.dtype else cast_text("{0}", b.dtype), x)


@RULES.of("copy")
def _copy_from(b: Builder, _: View, source: View, non_blocking: bool) -> Any:
    return _copy(b, source)


def _fill(position: int | None, constant: int, b: Builder, *args: Any) -> View:
    number = constant if position is None else args[position]
    # A tensor's element is copied, without a check.
    if is_number(number):
        require_fit(number, b.dtype)
    return b.exact(cast_text("{0}", b.dtype), number)


@RULES.of("arange")
def _arange(b: Builder, *args: Any) -> View:
    bounds = args[:-4]
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if any(type(each) in (float, View) for each in bounds):
        raise Unsupported("its bounds are not integers")
    return b.exact(cast_text("{0} + {1} * {2}", b.dtype), start, step, b.coordinate(b.sizes, 0))


def _pieces(b: Builder, dim: int, length: Size, pieces: dict[int, View]) -> View:
    """The result cut along `dim` into equal pieces, of which those that are not given are 0.

    Every piece is read for each of them. That costs only cache hits, and needs no masked loads.
    """
    count = quotient(b.sizes[dim], length)
    if count is None:
        raise Unsupported("its pieces differ in size")
    sizes = (*b.sizes[:dim], count, length, *b.sizes[dim + 1 :])
    text = "0"
    for at, number in enumerate(pieces, 1):
        first_of_all = at == 1 and len(pieces) == count
        text = f"{{{at}}}" if first_of_all else f"where({{0}} == {number}, {{{at}}}, {text})"
    views = [b.cast(piece, b.dtype).unsqueeze(dim) for piece in pieces.values()]
    if b.dtype == torch.bool:
        text = cast_text(text, b.dtype)
    layout = sizes, contiguous(sizes)
    joined = b.compute(text, b.coordinate(sizes, dim), *views, dtype=b.dtype, layout=layout)
    return View(joined.value, b.sizes, contiguous(b.sizes), 0)


@RULES.of("cat.default")
def _cat(b: Builder, pieces: list[View], dim: int) -> View:
    pieces = [piece for piece in pieces if 0 not in piece.sizes]
    if len(pieces) > 4:
        raise Unsupported("it has more than 4 pieces")
    if any(piece.sizes != pieces[0].sizes for piece in pieces):
        raise Unsupported("its pieces differ in size")
    dim %= len(b.sizes)
    return _pieces(b, dim, pieces[0].sizes[dim], dict(enumerate(pieces)))


@RULES.of("slice_backward")
def _slice_backward(
    b: Builder, grad: View, _: Any, dim: int, start: Any, end: Any, step: Any
) -> View:
    dim %= len(b.sizes)
    length = grad.sizes[dim]
    aligned = type(start) is int and start >= 0 and step == 1
    number = (start and quotient(start, length)) if aligned else None
    if type(number) is not int:
        raise Unsupported("its pieces differ in size")
    return _pieces(b, dim, length, {number: grad})


RULES.add("zeros zeros_like new_zeros zero", _fill, None, 0)
RULES.add("ones ones_like new_ones", _fill, None, 1)
RULES.add("scalar_tensor", _fill, 0, 0)
RULES.add("full full_like fill", _fill, 1, 0)
RULES.add("new_full", _fill, 2, 0)
