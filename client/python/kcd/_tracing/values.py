"""What a traced function sees in place of tensors. operations.py gives them their methods."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from .sources import refusal

if TYPE_CHECKING:
    from .terms import Name
    from .trace import Trace

# A row is unrolled, element by element.
_LONGEST_ROW = 1024


class Symbolic:
    """It has no __len__, or PyTorch would read `table[row]` as `table[row[0], row[1]]`."""

    __slots__ = ("trace",)
    trace: Trace
    # NumPy's scalars then leave their operators to ours.
    __array_ufunc__ = None
    __hash__ = object.__hash__

    @property
    def shape(self) -> torch.Size:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.trace.device

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __bool__(self) -> NoReturn:
        raise refusal(
            "Python cannot branch on a traced value (`if`, `and`, `or`, `not`, min, max, "
            "a < b < c); use torch.where, &, |, ~, torch.minimum or torch.maximum"
        )

    def item(self) -> NoReturn:
        raise refusal(
            "a traced value cannot become a Python number; use torch's functions instead of "
            "math's, and index a tensor instead of a list"
        )

    __int__ = __float__ = __index__ = tolist = item

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def untraceable(name: str) -> Exception:
    cure = "use elementwise operations and look-ups, or compute it beforehand into a tensor"
    if name.endswith("_") and not name.endswith("__"):
        cure = f"use `{name[:-1]}`, which is not in place"
    return refusal(f"kcd cannot trace `{name}`; {cure}")


class Value(Symbolic):
    """One name in the trace."""

    __slots__ = ("name",)

    def __init__(self, trace: Trace, name: Name) -> None:
        self.trace = trace
        self.name = name

    def __repr__(self) -> str:
        return f"<traced {self.name.text}>"

    @property
    def dtype(self) -> torch.dtype:
        return self.trace.kind(self).dtype

    @property
    def shape(self) -> torch.Size:
        shape: Any = self.trace.kind(self).shape
        return shape if self.trace.has_symbols else torch.Size(shape)

    def __iter__(self) -> NoReturn:
        raise untraceable("for")

    def __getitem__(self, index: Any) -> Any:
        return self.trace.index(self, index)


class Vector(Symbolic):
    """A few values, or a few Vectors of one shape."""

    __slots__ = ("_items",)

    def __init__(self, trace: Trace, items: Sequence[Any]) -> None:
        self.trace = trace
        self._items = items

    @property
    def items(self) -> Sequence[Any]:
        return self._items

    @property
    def dtype(self) -> torch.dtype:
        return self.items[0].dtype  # type: ignore[no-any-return]

    @property
    def shape(self) -> torch.Size:
        inner = self.items[0]
        return torch.Size((len(self.items), *(() if type(inner) is Value else inner.shape)))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int):
            return self.items[index]
        if isinstance(index, slice) and self.items[index]:
            return Vector(self.trace, self.items[index])
        raise refusal("only a captured tensor can be indexed like this; index it before computing")


class Row(Vector):
    """Part of a captured tensor. Each of its dimensions has an index's term, or is a range."""

    __slots__ = ("_indices", "_tensor")

    def __init__(self, trace: Trace, tensor: torch.Tensor, indices: list[Any]) -> None:
        self.trace = trace
        self._items = ()
        self._tensor = tensor
        self._indices = indices

    @property
    def dtype(self) -> torch.dtype:
        return self._tensor.dtype

    def _positions(self, dim: int) -> range:
        return range(self._tensor.shape[dim])[self._indices[dim]]  # type: ignore[no-any-return]

    def _open_dims(self) -> list[int]:
        return [dim for dim, index in enumerate(self._indices) if type(index) is slice]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(len(self._positions(dim)) for dim in self._open_dims())

    @property
    def items(self) -> Sequence[Any]:
        if not self._items:
            if not 0 < self.shape.numel() <= _LONGEST_ROW:
                raise refusal(
                    f"this computes with a tensor of shape {list(self.shape)}; index it down to "
                    f"one value, or to a row of 1 to {_LONGEST_ROW}"
                )
            dim = self._open_dims()[0]
            before, after = self._indices[:dim], self._indices[dim + 1 :]
            self._items = [self._at([*before, str(at), *after]) for at in self._positions(dim)]
        return self._items

    def _at(self, indices: list[Any]) -> Any:
        if slice in map(type, indices):
            return Row(self.trace, self._tensor, indices)
        return self.trace.look_up(self._tensor, indices)

    def __getitem__(self, index: Any) -> Any:
        given = list(index) if type(index) is tuple else [index]
        dims = self._open_dims()
        for position, each in enumerate(given):
            if each is ...:
                given[position : position + 1] = [_ALL] * (len(dims) - len(given) + 1)
                break
        if len(given) > len(dims):
            raise refusal(f"{len(given)} indices are too many for {len(dims)} dimensions")
        indices = self._indices.copy()
        for dim, each in zip(dims, given, strict=False):
            indices[dim] = self._narrowed(dim, each)
        return self._at(indices)

    def _narrowed(self, dim: int, index: Any) -> Any:
        if type(index) is slice:
            kept = self._positions(dim)[index]
            return self._indices[dim] if index == _ALL else slice(kept.start, kept.stop, kept.step)
        if self._indices[dim] is not _ALL:
            if type(index) is not int:
                raise refusal("a slice cannot be indexed by a traced value; add its start instead")
            index = self._positions(dim)[index]
        term = None if index is None else self.trace.term(index)
        if term is None:
            raise refusal("kcd cannot trace this index; use one integer or slice for a dimension")
        return term


_ALL = slice(None)


def as_row(trace: Trace, tensor: torch.Tensor) -> Row:
    return Row(trace, tensor, [_ALL] * tensor.ndim)


def broadcast(trace: Trace, function: Callable[..., Any], operands: Sequence[Any]) -> Vector:
    """Applies `function` along the first dimension of operands, of which some have one."""
    operands = [
        as_row(trace, each) if isinstance(each, torch.Tensor) and each.ndim else each
        for each in operands
    ]
    ranks = [each.ndim if isinstance(each, Vector) else 0 for each in operands]
    columns = [
        each.items if rank == max(ranks) else [each]
        for each, rank in zip(operands, ranks, strict=True)
    ]
    length = max(map(len, columns))
    if any(len(column) not in (1, length) for column in columns):
        lengths = " and ".join(str(len(column)) for column in columns if len(column) != 1)
        raise refusal(f"rows of {lengths} elements do not broadcast")
    picked = ([column[at % len(column)] for column in columns] for at in range(length))
    return Vector(trace, [function(*each) for each in picked])
