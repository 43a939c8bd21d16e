"""What a graph's operators are lowered to: values, and strided views of them."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._tracing.trace import dtype_name
from .sizes import Size, Sizes, contiguous, dense_order, layout_of

# In the meta of a node that kcd added, whose matrix may have gaps between its rows.
PADDED = "kcd_padded"


class Unsupported(Exception):
    """Why an operator is left to PyTorch."""


class Kind(enum.Enum):
    # A tensor that PyTorch makes, or an input.
    TENSOR = enum.auto()
    # A Python number of the running graph, or a CPU scalar that a GPU's kernel takes as one.
    NUMBER = enum.auto()
    # An endless int64 tensor that holds its own offsets.
    POSITION = enum.auto()
    POINTWISE = enum.auto()
    FOLD = enum.auto()


@dataclasses.dataclass(eq=False)
class Value:
    """One that kcd computes is dense or PADDED. It has strides even if it never reaches memory.

    A 16-bit value's text gives a number that its dtype holds. So a kernel that computes the value
    and one that loads it see the same number.
    """

    kind: Kind
    dtype: torch.dtype
    device: torch.device
    sizes: Sizes = ()
    strides: Sizes = ()
    # In the expression language, with {0} for the first of `args`.
    text: str = ""
    # Views, or symbolic sizes. A pointwise value's views have its own sizes.
    args: tuple[Any, ...] = ()
    # Those that a fold runs over, and where its size is 1.
    dims: tuple[int, ...] = ()
    # The node that stands for just this value, if any.
    node: Node | None = None
    # The operator that it is a part of.
    origin: Node | None = None

    def __post_init__(self) -> None:
        self.computed = self.kind in (Kind.POINTWISE, Kind.FOLD)
        order = dense_order(self.sizes, self.strides) if self.computed else ()
        if order is None and not (self.origin and PADDED in self.origin.meta):
            raise Unsupported("its result is not dense")
        self.order = (0, 1) if order is None else order
        self.views = [arg for arg in self.args if type(arg) is View]
        # The first value of its epoch that is computed in the same way from the same sources.
        self.original = self

    def recipe(self) -> Hashable:
        """Equal for values that are one computation, written twice."""
        args = (
            arg._replace(value=arg.value.original) if type(arg) is View else arg
            for arg in self.args
        )
        made = self.text, self.dims, *args
        return self.kind, self.dtype, self.device, self.sizes, self.strides, made

    def whole(self) -> View:
        return View(self, self.sizes, self.strides, 0)


class View(NamedTuple):
    value: Value
    sizes: Sizes
    strides: Sizes
    offset: Size

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    def expand(self, sizes: Sizes) -> View:
        if sizes == self.sizes:
            return self
        new = len(sizes) - len(self.sizes)
        if new < 0 or any(a not in (1, b) for a, b in zip(self.sizes, sizes[new:], strict=True)):
            raise Unsupported("its sizes cannot be shown to broadcast")
        kept = (0 if size == 1 else s for size, s in zip(self.sizes, self.strides, strict=True))
        return View(self.value, sizes, (*[0] * new, *kept), self.offset)

    def unsqueeze(self, dim: int) -> View:
        sizes, strides = ((*x[:dim], n, *x[dim:]) for x, n in ((self.sizes, 1), (self.strides, 0)))
        return View(self.value, sizes, strides, self.offset)

    def squeeze(self, dims: Sequence[int]) -> View:
        sizes, strides = (tuple(n for dim, n in enumerate(x) if dim not in dims) for x in self[1:3])
        return View(self.value, sizes, strides, self.offset)


def is_number(given: Any) -> bool:
    """Whether an operator's argument is a literal, a symbolic size or a number of the graph."""
    return given.value.kind is Kind.NUMBER if type(given) is View else given is not None


def literal(given: Any) -> str:
    if type(given) is int and not -(2**63) < given < 2**63:
        if given != -(2**63):
            raise Unsupported("a number is too large for int64")
        return f"({given + 1} - 1)"
    if type(given) in (int, float):
        return f"({given!r})" if math.copysign(1, given) < 0 else repr(given)
    if given is None or type(given) is bool or (type(given) is str and given.isidentifier()):
        return repr(given)
    raise Unsupported(f"it takes a {type(given).__name__}")


class Builder:
    """Makes the values of one operator."""

    def __init__(self, origin: Node, result: Any, known: Mapping[Hashable, Value]) -> None:
        self.origin = origin
        # By their recipes, the values that earlier operators made and those that this one adds.
        self.known: ChainMap[Hashable, Value] = ChainMap({}, known)  # type: ignore[arg-type]
        self.made: list[Value] = []
        # Of the operator's first result.
        self.dtype: torch.dtype = result.dtype
        self.device: torch.device = result.device
        self.sizes, self.strides = layout_of(result)
        # What its arithmetic is done in.
        self.wide = torch.float32 if self.dtype in (torch.float16, torch.bfloat16) else self.dtype

    def _add(self, kind: Kind, dtype: torch.dtype, *fields: Any) -> View:
        value = Value(kind, dtype, self.device, *fields, origin=self.origin)  # type: ignore[misc]
        copied = value.views[0].value if value.text == "{0}" and value.views else None
        if copied and value.views[0] == copied.whole() and value.strides == copied.strides:
            value.original = copied.original
        else:
            value.original = self.known.setdefault(value.recipe(), value)
        # Two kernels may add up a row in different orders, so a fold is computed only once.
        if kind is Kind.FOLD and value.original is not value:
            return value.original.whole()
        self.made.append(value)
        return value.whole()

    def compute(
        self,
        text: str,
        *args: Any,
        dtype: torch.dtype | None = None,
        layout: tuple[Sizes, Sizes] | None = None,
    ) -> View:
        """`text` must have the type `dtype` in the language, which by default is `wide`."""
        sizes = layout[0] if layout else _broadcast([x.sizes for x in args if type(x) is View])
        strides = layout[1] if layout else self.strides_for(sizes)
        words: list[str] = []
        kept: list[Any] = []
        for arg in args:
            if type(arg) is View or hasattr(arg, "free_symbols"):
                words.append(f"{{{len(kept)}}}")
                kept.append(arg.expand(sizes) if type(arg) is View else arg)
            else:
                words.append(literal(arg))
        dtype = dtype or self.wide
        return self._add(Kind.POINTWISE, dtype, sizes, strides, text.format(*words), tuple(kept))

    def strides_for(self, sizes: Sizes) -> Sizes:
        return self.strides if sizes == self.sizes else contiguous(sizes)

    def result(self, text: str, *args: Any) -> View:
        """The operator's result, rounded to 16 bits where eager's is."""
        return self.exact(text if self.dtype == self.wide else cast_text(text, self.dtype), *args)

    def exact(self, text: str, *args: Any) -> View:
        """The operator's result, from a text that needs no rounding."""
        return self.compute(text, *args, dtype=self.dtype, layout=(self.sizes, self.strides))

    def cast(self, given: Any, dtype: torch.dtype) -> Any:
        """Python's numbers stay as they are, since the language promotes them as PyTorch does."""
        if type(given) is not View or given.dtype == dtype:
            return given
        if given.value.kind is Kind.NUMBER:
            return given
        return self.compute(cast_text("{0}", dtype), given, dtype=dtype)

    def fold(
        self, text: str, view: View, dims: Sequence[int], dtype: torch.dtype | None = None
    ) -> View:
        """The result keeps `dims`, with size 1."""
        name = text.partition("(")[0]
        if name in ("sum", "prod", "var", "std", "argmax", "argmin"):
            # The graph may well fold an expanded tensor, which the language takes for a slip.
            text = f"{text[:-1]}, broadcast=True)"
        if all(view.sizes[dim] == 1 for dim in dims):
            if name not in ("sum", "mean", "prod", "amax", "amin", "any", "all"):
                raise Unsupported("it reduces a single element")
            return view
        sizes = tuple(1 if dim in dims else size for dim, size in enumerate(view.sizes))
        dtype = dtype or view.dtype
        return self._add(Kind.FOLD, dtype, sizes, contiguous(sizes), text, (view,), tuple(dims))

    def coordinate(self, sizes: Sizes, dim: int) -> View:
        strides = tuple(int(each == dim) for each in range(len(sizes)))
        position = Value(Kind.POSITION, torch.int64, self.device)
        return View(self.known.setdefault(position.recipe(), position), sizes, strides, 0)


def cast_text(text: str, dtype: torch.dtype) -> str:
    return f"cast({text}, {dtype_name(dtype)})"


def _broadcast(shapes: Sequence[Sizes]) -> Sizes:
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)
