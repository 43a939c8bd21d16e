"""A trace of whole tensors, as the code of a program (docs/programs.md)."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import indexing, views
from .product_cost import Product
from .sources import refusal
from .terms import Name, Term
from .trace import Kind, Trace
from .values import Value, untraceable


class WholeTrace(Trace):
    """What kcd.fuse and the torch.compile backend share. Its values have shapes."""

    has_rows = False
    # Whether each 16-bit operator rounds its operands and its result just as eager's does.
    rounds_as_eager = False

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # The 0-d tensors that are on the CPU, though the kernel is not.
        self.from_cpu: set[Name] = set()
        # Whether it has a result that many elements go into, as a sum or a scan has.
        self.folds = False
        # Whether it or its gradient adds at indices, in an order that is fixed only on request.
        self.scatters = False
        # A few numbers for each row, which spare a gradient a pass over a layer's input. Each is
        # the name of that input, and an expression.
        self.statistics: list[tuple[Name, Term]] = []

    def integer(self, size: Any) -> Term:
        """The term of a size, a dimension or a bound."""
        return str(operator.index(size))

    def promoted(self, term: Term, dtype: torch.dtype) -> Value:
        return self.emit(term, Kind(dtype))

    def input_of(self, value: Any) -> Tensor | None:
        """The tensor that an operand is, if it is an input with dimensions or a view of one."""
        return None

    def multiplies(self, product: Product | None) -> bool:
        """Whether the program is to compute a matrix product that a function asks for."""
        return False

    def postpone(self, product: Product | None, name: str, *operands: Value) -> Value | None:
        """The result of a "matmul" or a "linear", if it is not to be computed before it is used."""
        return None

    def in_pytorch(self, function: Callable[..., Tensor], operands: Sequence[Value]) -> Any:
        """Has PyTorch apply a function now, and gives its result as an input."""
        raise untraceable(function.__name__)

    def view(
        self,
        value: Value,
        traced: Callable[[], Any],
        step: Callable[[Any], Any],
        copies: bool = False,
    ) -> Any:
        """What `traced` gives, which is one view or several.

        `step` is the same in PyTorch, where with `copies` it may take a kernel.
        """
        return traced()

    def attribute(self, value: Value, name: str) -> Any:
        if name not in ("T", "mT"):
            raise untraceable(name)
        step = operator.attrgetter(name)
        return self.view(value, lambda: views.permuted(value, step), step)

    def move(self, device: torch.device) -> None:
        if device.type != self.device.type or device.index not in (None, self.device.index):
            raise refusal(
                f"a fused function runs on {self.device} alone; move its result to {device}"
            )

    def index(self, value: Value, index: Any) -> Any:
        return indexing.subscript(self, value, index)

    def update(self, statistic: Any, new: Callable[[Value], Value]) -> None:
        """Has a running statistic overwritten afterwards, with a function of its old value."""
        raise untraceable("batch_norm_")

    def unsqueeze(self, value: Value, dim: int) -> Any:
        return self.view(value, lambda: views.unsqueeze(value, dim), lambda x: x.unsqueeze(dim))

    def reduce(self, name: str, value: Value, dim: Any, keepdim: bool, correction: Any) -> Value:
        dims = [] if dim is None else [dim] if isinstance(dim, numbers.Integral) else dim
        dims = [*map(int, dims)]

        # These always keep their dimensions.
        is_statistic = name in ("norm_mean", "norm_var")

        def kind() -> Kind:
            dtype, shape = self.kind(value)
            if name != "logsumexp" and not is_statistic:
                example = torch.ones(2, dtype=dtype, device="cpu")
                dtype = self.infer(getattr(example, name), ()).dtype
            among = range(max(len(shape), 1))
            reduced = {among[each] for each in dims} or among
            kept = [1 if at in reduced else n for at, n in enumerate(shape)]
            return Kind(dtype, (*(n for at, n in enumerate(kept) if keepdim or at not in reduced),))

        self.folds = True
        more = [self.term(correction)] if name in ("var", "std") else []
        rest = [] if is_statistic else [str(bool(keepdim)), *more]
        return self.emit((name, self.term(value), str(dims), *rest), kind)
