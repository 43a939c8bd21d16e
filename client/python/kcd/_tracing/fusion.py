"""Traces a function of whole tensors, as the code of a program (docs/programs.md)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._attachments import may_run_again
from .._library import Error
from .._linear_loss import is_worth_chunks
from . import indexing, postponed, views
from .casts import cast
from .custom_gradients import under_backward_hooks
from .product_cost import INSTRUCTIONS, Product, obstacle
from .sources import Sources, place, refusal, user_frame, variable_of
from .terms import TENSORS, Name, Term
from .trace import Kind, Trace
from .values import Value
from .whole import WholeTrace

STATISTIC_IN_USE = (
    "a fused function cannot both update a running statistic and use it otherwise; apply the norm "
    "outside it"
)


class Fusion(WholeTrace):
    """One run of a function under kcd.fuse."""

    follows_autocast = True

    def __init__(self, device: torch.device, *, views_early: bool = False) -> None:
        super().__init__(device)
        # Whether PyTorch takes the views of inputs that need no gradient. That is quicker than to
        # trace them, and keeps their bounds out of the text, but the call cannot be replayed.
        self._views_early = views_early
        # Whether it did something whose gradient only PyTorch can get right.
        self.needs_autograd = False
        self._records = torch.is_grad_enabled()
        self._inputs: dict[Name, Kind] = {}
        # For each view of an input, the name of what it views, and how PyTorch would take it.
        self._views: dict[Name, tuple[Name, Callable[[Tensor], Any]]] = {}
        # Running the function again to find its lines would repeat its effects, so they are noted,
        # and so is the frame that first uses each captured tensor.
        self._places: list[tuple[int, CodeType, int]] = []
        self._users: dict[Name, FrameType] = {}
        # The function and its arguments, once it runs.
        self._call: tuple[Any, Any, Mapping[str, Any]] | None = None
        # The next value of each running statistic, by its name.
        self.updates: dict[Name, Value] = {}
        # For each slot, its tensor's version when it was first used.
        self._versions: list[int | None] = []
        self.postponed: dict[Name, postponed.Layer] = {}

    def close(self) -> None:
        super().close()
        self._views.clear()
        self._users.clear()
        self.postponed.clear()
        self.updates = {}
        self._call = None

    def find_sources(self) -> Sources:
        """Only while it is open. An argument has the function's own name, and not its caller's."""
        assert self._call
        function, args, kwargs = self._call
        code = getattr(function, "__code__", None)
        parameters = code.co_varnames[: code.co_argcount] if code else ()
        given = {id(x): name for name, x in (*zip(parameters, args, strict=False), *kwargs.items())}
        names = [
            variable_of(x, user) if (user := self._users.get(TENSORS[at])) else given.get(id(x), "")
            for at, x in enumerate(self.tensors)
        ]
        noted = {at: f"{code.co_filename}, line {line}" for at, code, line in self._places}
        return Sources(names, [noted.get(at) or place(function) for at in range(len(self.lines))])

    def emit(self, term: Term, origin: Any) -> Value:
        frame = user_frame(1)
        self._places.append((len(self.lines), frame.f_code, frame.f_lineno))
        if self._records and self._call and under_backward_hooks(Fusion.call.__code__):
            self.needs_autograd = True
        value = Trace.emit(self, term, origin)
        return self._detached(value) if torch.is_grad_enabled() != self._records else value

    def copy(self, value: Value) -> Value:
        return self._detached(value) if self.switched_gradients() else super().copy(value)

    def switched_gradients(self) -> bool:
        return torch.is_grad_enabled() != self._records

    def _detached(self, value: Value) -> Value:
        self.needs_autograd |= not self._records
        return Trace.emit(self, ("detach", value.name), lambda: self.kind(value))

    def slot(self, tensor: Tensor) -> Name:
        name = Trace.slot(self, tensor)
        if len(self._versions) < len(self.tensors):
            self._versions.append(None if tensor.is_inference() else tensor._version)
            if self._call:
                self._users[name] = user_frame(1)
        return name

    def wrap(self, given: Any) -> Any:
        if isinstance(given, Tensor):
            name = self.whole_tensor(given)
            assert name
            return Value(self, name)
        return type(given)(map(self.wrap, given)) if type(given) in (list, tuple) else given

    def whole_tensor(self, tensor: Tensor) -> Name | None:
        if tensor.ndim:
            return self.slot(tensor)
        name = super().whole_tensor(tensor)
        if name and tensor.device != self.device:
            self.from_cpu.add(name)
        return name

    def input_of(self, value: Any) -> Tensor | None:
        if type(value) is not Value:
            return value if isinstance(value, Tensor) else None
        name, steps = value.name, []
        while name in self._views:
            name, step = self._views[name]
            steps.append(step)
        if name.family is not TENSORS:
            return None
        return functools.reduce(lambda x, step: step(x), steps[::-1], self.tensors[name.slot])

    def multiplies(self, product: Product | None) -> bool:
        """Not if it is to be differentiated, since a gradient computes again all that it needs."""
        if product is None or (self._records and any(x.requires_grad for x in self.tensors)):
            return False
        # What follows is not traced yet. It is taken for a GELU, which gains the least.
        count = product.rows * product.columns
        moved = 2 * count * product.dtype.itemsize
        return not obstacle(product, moved, count * INSTRUCTIONS["gelu"])

    def postpone(self, product: Product | None, name: str, *operands: Value) -> Value | None:
        """Not under a checkpoint, whose first run must not work out gradients."""
        if product is None or not is_worth_chunks(*product[:4]):
            return None
        is_plain = all(bias.shape == (product.columns,) for bias in operands[2:])
        if not is_plain or self.switched_gradients() or may_run_again():
            return None
        x, weight, *biases = map(self.tensor_of, operands)
        term: Term = name, operands[0].name, operands[1].name
        term = ("+", term, operands[2].name) if biases else term
        value = self.emit(term, Kind(x.dtype, (*x.shape[:-1], product.columns)))
        weight, bias = weight if name == "linear" else weight.T, biases[0] if biases else None
        self.postponed[value.name] = postponed.Layer(
            x, weight, bias, self.multiplies(product), self._records, postponed.precisions()
        )
        return value

    def in_pytorch(self, function: Callable[..., Tensor], operands: Sequence[Value]) -> Any:
        return self.wrap(function(*map(self.tensor_of, operands)))

    def tensor_of(self, value: Value) -> Tensor:
        """Runs as much of the function as that takes."""
        from .plan import plan_of

        if (tensor := self.input_of(value)) is not None:
            return tensor
        if self.postponed:
            postponed.settle(self, [value.name], are_results=False)
            term = self.lines[value.name.slot][2]
            if type(term) is Name and term.family is TENSORS:
                return self.tensors[term.slot]
        self._result(None, value)
        # Running statistics are left for the end, and the others are not needed there.
        updates, self.updates = self.updates, {}
        plan = plan_of(self, 1)
        self.updates, self.statistics = updates, []
        return plan.run([*self.tensors], [*self.numbers], self.device.type == "cpu")[0]  # type: ignore[no-any-return]

    def view(
        self,
        value: Value,
        traced: Callable[[], Any],
        step: Callable[[Any], Any],
        copies: bool = False,
    ) -> Any:
        if value.name.family is not TENSORS and value.name not in self._views:
            return traced()
        if self._views_early and not copies and value.name.family is TENSORS:
            tensor = self.tensors[value.name.slot]
            if not (self._records and tensor.requires_grad):
                return self.wrap(step(tensor))
        if value.ndim > views.MOST_DIMENSIONS:
            return self.wrap(step(self.input_of(value)))
        result = traced()
        if self.switched_gradients():
            return result
        if type(result) is not Value:
            for at, each in enumerate(result):
                self._note_view(each, value, functools.partial(lambda at, x: step(x)[at], at))
        else:
            self._note_view(result, value, step)
        return result

    def _note_view(self, view: Value, of: Value, step: Callable[[Any], Any]) -> None:
        if view.name.family is not TENSORS and view.name != of.name:
            self._views[view.name] = of.name, step

    def kind(self, value: Value) -> Kind:
        if value.name.family is not TENSORS:
            return super().kind(value)
        if (kind := self._inputs.get(value.name)) is None:
            tensor = self.tensors[value.name.slot]
            kind = self._inputs[value.name] = Kind(tensor.dtype, tuple(tensor.shape))
        return kind

    def in_place(self, symbol: str) -> NoReturn:
        raise refusal(f"a fused function changes no tensor in place; write x = x {symbol} y")

    def update(self, statistic: Any, new: Callable[[Value], Value]) -> None:
        old = statistic if type(statistic) is Value else self.wrap(statistic)
        if old.name.family is not TENSORS or old.name in self.updates:
            raise refusal(
                "a fused function updates a running statistic only once, and only if it is an "
                "argument or a captured tensor; apply this norm outside it"
            )
        # No other line may read it, which its plan checks.
        self.updates[old.name] = views.detach(cast(new(views.detach(old)), old.dtype))

    def subscript(self, tensor: Tensor, index: Any) -> Any:
        return indexing.subscript(self, self.wrap(tensor), index)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        """The results are the last lines. Gives them as the function did."""
        named = {name: self.wrap(each) for name, each in kwargs.items()} if kwargs else kwargs
        wrapped = [*map(self.wrap, args)]
        self._call = function, args, kwargs
        returned = function(*wrapped, **named)
        for tensor, version in zip(self.tensors, self._versions, strict=True):
            if version is not None and tensor._version != version:
                raise refusal(
                    "this changes a tensor in place after it has used it, and a fused function "
                    "reads its tensors only at the end; change a copy",
                    function,
                )
        if self.updates:
            self._refuse_views_of_statistics(function)
        results = [returned] if type(returned) is Value else returned
        if type(results) not in (tuple, list) or not results:
            raise _wrong_result(function, returned)
        if self.postponed:
            roots = [x.name for x in (*results, *self.updates.values()) if type(x) is Value]
            postponed.settle(self, roots, are_results=True)
        if type(returned) is Value:
            return self._result(function, returned)
        return type(returned)([self._result(function, each) for each in returned])

    def _refuse_views_of_statistics(self, function: Any) -> None:
        memory = {TENSORS[at]: x.untyped_storage()._cdata for at, x in enumerate(self.tensors)}
        if {memory.pop(name) for name in self.updates}.intersection(memory.values()):
            raise refusal(STATISTIC_IN_USE, function)

    def _result(self, function: Any, value: Any) -> Value:
        if type(value) is not Value:
            raise _wrong_result(function, value)
        return Trace.emit(self, self.term(value) or "", lambda: self.kind(value))


def _wrong_result(function: Any, returned: Any) -> Error:
    return refusal(
        "a fused function must return tensors that it computes from its arguments, alone or in a "
        f"tuple, and this gives a {type(returned).__name__}",
        function,
    )
