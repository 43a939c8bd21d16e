"""Traces some nodes of a graph as one program, with the table that kcd.fuse and mods use."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Container, Iterable
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from ..._library import Error
from ..._tracing import devices
from ..._tracing.aten import operation_for
from ..._tracing.casts import cast
from ..._tracing.program import literal
from ..._tracing.terms import ASSIGN, INTEGERS, PASSED, TENSORS, Name, Term
from ..._tracing.trace import Kind
from ..._tracing.values import Value
from ..._tracing.views import is_symbolic
from ..._tracing.whole import WholeTrace
from .nodes import Unsupported, is_view, lends_first, results_of
from .sizes import Size, layout_of, symbols_in, tidy

_INFIX = {"Add": "+", "Mul": "*", "FloorDiv": "//", "Mod": "%", "PythonMod": "%"}


@dataclasses.dataclass(frozen=True)
class Number:
    """A Python number of the running graph. It has no operators, so no rule can branch on it."""

    node: Node
    dtype: torch.dtype


class RegionTrace(WholeTrace):
    """Each node's value is rounded to its dtype, so every program that computes it agrees.

    `symbols` are those whose values a pass knows from its start. Views in `traced` are followed
    back to what they view, and any other node that the work needs is an input.
    """

    rounds_as_eager = True
    has_symbols = True

    def __init__(self, device: torch.device, symbols: Any, traced: Container[Node]) -> None:
        super().__init__(device)
        self._symbols, self._traced = symbols, traced
        self._values: dict[Node, Any] = {}
        # The operands of the launch, by their names in the code.
        self.inputs: dict[str, Node] = {}
        self.passed_numbers: dict[Number, Name] = {}
        self.passed_sizes: dict[Size, Name] = {}
        # The lengths of tensors that are passed only so that the code can ask for them.
        self.rulers: dict[Size, str] = {}
        self._measured: dict[Size, Term] = {}
        # Those of the operator that is being traced.
        self.results: list[Any] = []

    def add(self, nodes: Iterable[Node]) -> None:
        """Raises Unsupported if the table has no rule for one of them."""
        with _disable_current_modes():
            for node in nodes:
                self._values[node] = self._apply(node)

    def name(self, node: Node) -> Name:
        return self._values[node].name  # type: ignore[no-any-return]

    def _apply(self, node: Any) -> Any:
        if node.target is operator.getitem:
            results = self._operand(node.args[0])
            if node.args[1] >= len(results):
                raise Unsupported("kcd does not compute one of its results")
            return self._finished(node, results[node.args[1]])
        operation = operation_for(node.target)
        if operation is None:
            raise Unsupported("it is not an operator that kcd fuses")
        lent = lends_first(node)
        args, kwargs = map_arg((node.args[lent:], node.kwargs), self._operand)
        self.results = [x if x is None else _kind_of(x) for x in results_of(node)]
        try:
            result = operation(self, *[None] * lent, *args, **kwargs)
        except (Error, TypeError, IndexError, RuntimeError) as error:
            raise Unsupported(f"kcd does not fuse this call of it: {error}") from None
        is_one = isinstance(node.meta["val"], torch.Tensor)
        return self._finished(node, result) if is_one else result

    def _finished(self, node: Node, value: Value) -> Value:
        kind = _kind_of(node.meta["val"])
        if not is_view(node):
            value = cast(value, kind.dtype)
        self._note_kind(value.name, kind)
        return value

    def _note_kind(self, name: Name, kind: Kind) -> None:
        self._kinds[name] = kind
        for dim, size in enumerate(kind.shape):
            self._measured.setdefault(size, ("size", name, str(dim)))

    def _operand(self, node: Node) -> Any:
        if node not in self._values:
            self._values[node] = self._apply(node) if node in self._traced else self._input(node)
        return self._values[node]

    def _input(self, node: Node) -> Any:
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt) and symbols_in([tidy(example)]) <= self._symbols:
            return tidy(example)
        if isinstance(example, torch.SymInt | torch.SymFloat):
            return Number(node, torch.int64 if isinstance(example, torch.SymInt) else torch.float64)
        if not isinstance(example, torch.Tensor):
            raise Unsupported("it works on something other than tensors")
        if example.device != self.device:
            if example.ndim or example.device.type != "cpu":
                raise Unsupported("its tensors are on different devices")
            wide = torch.float64 if example.dtype.is_floating_point else torch.int64
            value = self.constant(Number(node, wide), example.dtype)
            self.from_cpu.add(value.name)
            return value
        name = TENSORS[len(self.inputs)]
        self.inputs[name.text] = node
        self._note_kind(name, _kind_of(example))
        return Value(self, name)

    def emit(self, term: Term, origin: Any) -> Value:
        value = super().emit(term, origin)
        self.lines[-1] = ASSIGN, value.name, devices.as_on_its_device(self, value.name, term)
        return value

    def kind(self, value: Value) -> Kind:
        if value.name not in self._kinds:
            self._kinds[value.name] = self._kind_from(self.origin(value.name))
        return self._kinds[value.name]

    def example(self, operand: Any) -> Any:
        if isinstance(operand, Number):
            return 1.0 if operand.dtype.is_floating_point else 1
        return 1 if is_symbolic(operand) else operand

    def term(self, operand: Any) -> Name | str | None:
        if isinstance(operand, Number):
            return self.passed_numbers.setdefault(operand, PASSED[len(self.passed_numbers)])
        if is_symbolic(operand):
            self._require_known(operand)
            return self.passed_sizes.setdefault(operand, INTEGERS[len(self.passed_sizes)])
        if type(operand) is int and not -(2**63) <= operand < 2**63:
            raise Unsupported("a number is too large for int64")
        return literal(operand) if type(operand) in (int, float) else super().term(operand)

    def unknown_size(self) -> Size:
        """For a shape that a rule need not know. It cannot be written in the code."""
        return sympy.Dummy(integer=True)

    def _require_known(self, size: Size) -> None:
        if not symbols_in([size]) <= self._symbols:
            raise Unsupported("a size does not follow from those of the inputs")

    def integer(self, size: Size) -> Term:
        """The language takes no scalar here, only literals and the sizes of tensors."""
        if not is_symbolic(size):
            return literal(operator.index(size))
        self._require_known(size)
        if size.is_Integer:
            return literal(int(size))
        if term := self._measured.get(size):
            return term
        function, parts = type(size).__name__, size.args
        if function == "floor":
            function, parts = "FloorDiv", sympy.together(parts[0]).as_numer_denom()
        elif function == "Pow" and parts[1].is_Integer and parts[1] > 0:
            function, parts = "Mul", [parts[0]] * parts[1]
        if function in _INFIX and all(each.is_integer for each in parts):
            return _INFIX[function], *map(self.integer, parts)
        if function in ("Min", "Max"):
            return functools.reduce(
                lambda left, right: (function.lower(), left, right), map(self.integer, parts)
            )
        if not size.is_nonnegative:
            raise Unsupported("a dynamic size or bound may be negative")
        return "size", self.rulers.setdefault(size, f"ruler{len(self.rulers)}"), "0"


def _kind_of(tensor: torch.Tensor) -> Kind:
    return Kind(tensor.dtype, layout_of(tensor)[0])
