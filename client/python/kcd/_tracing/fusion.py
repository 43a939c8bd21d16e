"""Traces a function of whole tensors, as the code of a program (docs/programs.md)."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._library import Error
from . import indexing, views
from .sources import Sources, refusal
from .trace import Kind, Trace
from .values import Value, untraceable


class Fusion(Trace):
    """One run of a function whose values have shapes."""

    has_rows = False
    follows_autocast = True

    def __init__(
        self, device: torch.device, sources: Sources | None = None, *, slices_early: bool = False
    ) -> None:
        super().__init__(device, sources)
        # Whether PyTorch slices the inputs that need no gradient, so that no bound is in the text.
        self.slices_early = slices_early
        # The 0-d tensors that are on the CPU, though the kernel is not.
        self.from_cpu: set[str] = set()
        self._records = torch.is_grad_enabled()

    def emit(self, text: str, origin: Any) -> Value:
        value = super().emit(text, origin)
        if torch.is_grad_enabled() == self._records:
            return value
        if not self._records:
            raise refusal("gradients cannot be turned on inside a fused function; do it outside")
        return super().emit(f"detach({value.name})", lambda: self.kind(value))

    def wrap(self, given: Any) -> Any:
        if isinstance(given, Tensor):
            return Value(self, self.whole_tensor(given) or "")
        return type(given)(map(self.wrap, given)) if type(given) in (list, tuple) else given

    def whole_tensor(self, tensor: Tensor) -> str | None:
        if tensor.ndim:
            return self.slot(tensor)
        name = super().whole_tensor(tensor)
        if name and tensor.device != self.device:
            self.from_cpu.add(name)
        return name

    def promoted(self, text: str, dtype: torch.dtype) -> Value:
        return self.emit(text, Kind(dtype))

    def input_of(self, value: Any) -> Tensor | None:
        """The tensor that an operand is, unless it is computed or 0-d."""
        if type(value) is not Value:
            return value if isinstance(value, Tensor) else None
        return self.tensors[int(value.name[1:])] if value.name[0] == "t" else None

    def kind(self, value: Value) -> Kind:
        tensor = self.input_of(value)
        return super().kind(value) if tensor is None else Kind(tensor.dtype, tuple(tensor.shape))

    def attribute(self, value: Value, name: str) -> Any:
        if name not in ("T", "mT"):
            raise untraceable(name)
        return views.permuted(value, operator.attrgetter(name))

    def in_place(self, symbol: str) -> NoReturn:
        raise refusal(f"a fused function changes no tensor in place; write x = x {symbol} y")

    def move(self, device: torch.device) -> None:
        if device.type != self.device.type or device.index not in (None, self.device.index):
            raise refusal(
                f"a fused function runs on {self.device} alone; move its result to {device}"
            )

    def index(self, value: Value, index: Any) -> Any:
        return indexing.subscript(self, value, index)

    def subscript(self, tensor: Tensor, index: Any) -> Any:
        return indexing.subscript(self, self.wrap(tensor), index)

    def unsqueeze(self, value: Value, dim: int) -> Any:
        return views.unsqueeze(value, dim)

    def reduce(self, name: str, value: Value, dim: Any, keepdim: bool, correction: Any) -> Value:
        dims = [] if dim is None else [dim] if isinstance(dim, numbers.Integral) else dim
        dims = [*map(int, dims)]

        def kind() -> Kind:
            dtype, shape = self.kind(value)
            if name != "logsumexp":
                example = torch.ones(2, dtype=dtype, device="cpu")
                dtype = self.infer(getattr(example, name), ()).dtype
            among = range(max(len(shape), 1))
            reduced = {among[each] for each in dims} or among
            kept = [1 if at in reduced else n for at, n in enumerate(shape)]
            return Kind(dtype, (*(n for at, n in enumerate(kept) if keepdim or at not in reduced),))

        more = f", {self.text(correction)}" if name in ("var", "std") else ""
        return self.emit(f"{name}({self.text(value)}, {dims}, {bool(keepdim)}{more})", kind)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        """The results are the last lines. Gives them as the function did."""
        named = {name: self.wrap(each) for name, each in kwargs.items()} if kwargs else kwargs
        wrapped = [*map(self.wrap, args)]
        if self.sources is not None:
            self._name_arguments(function, args, kwargs, self.sources.names)
        returned = function(*wrapped, **named)
        if type(returned) is Value:
            return self._result(function, returned)
        if type(returned) not in (tuple, list) or not returned:
            raise _wrong_result(function, returned)
        # A 0-d tensor takes a line of its own to become a Value.
        results = [self.wrap(each) for each in returned]
        return type(returned)([self._result(function, each) for each in results])

    def _name_arguments(
        self, function: Any, args: Any, kwargs: Mapping[str, Any], names: list[str]
    ) -> None:
        """So that messages have the function's own names, and not its caller's."""
        code = getattr(function, "__code__", None)
        parameters = code.co_varnames[: code.co_argcount] if code else ()
        for name, given in (*zip(parameters, args, strict=False), *kwargs.items()):
            if slot := self._slots.get(id(given)):
                names[int(slot[1:])] = name

    def _result(self, function: Any, value: Any) -> Value:
        if type(value) is not Value:
            raise _wrong_result(function, value)
        return self.emit(self.text(value) or "", lambda: self.kind(value))


def _wrong_result(function: Any, returned: Any) -> Error:
    return refusal(
        "a fused function must return tensors that it computes from its arguments, alone or in a "
        f"tuple, and this gives a {type(returned).__name__}",
        function,
    )
