"""Traces a function of whole tensors, and runs it as one pointwise or reduction kernel."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._library import Error
from . import devices, operations
from .autocast import autocast_state
from .axes import Frame, Reduce, Shape, Unfusable, Unsqueeze
from .program import program_of
from .purity import globals_if_pure, key_of
from .sources import Sources, place, refusal
from .trace import Kind, Trace, Traced, dtype_name
from .values import Value, untraceable

_MOST_REMEMBERED = 1024
_NARROWING = re.compile(r"^(v\d+ = cast\([tv]\d+, b?float16)\)$")
# On an argument, these cost no kernel.
_VIEWS = {
    *("chunk", "split", "unbind", "narrow", "select", "squeeze", "view", "reshape", "flatten"),
    *("unflatten", "expand", "permute", "transpose", "t", "T", "mT", "detach"),
}


class Fusion(Trace):
    """One run of a function whose values have shapes."""

    has_rows = False
    follows_autocast = True

    def __init__(self, device: torch.device, sources: Sources | None = None) -> None:
        super().__init__(device, sources)
        self.steps: dict[int, Reduce | Unsqueeze] = {}
        # The 0-d tensors that are on the CPU, though the kernel is not.
        self.from_cpu: set[str] = set()
        self._has_0_d = False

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
        self._has_0_d = True
        return self.emit(text, Kind(dtype))

    def _input(self, value: Value) -> Tensor | None:
        return self.tensors[int(value.name[1:])] if value.name[0] == "t" else None

    def kind(self, value: Value) -> Kind:
        tensor = self._input(value)
        return super().kind(value) if tensor is None else Kind(tensor.dtype, tuple(tensor.shape))

    def attribute(self, value: Value, name: str) -> Any:
        tensor = self._input(value)
        if tensor is None or name not in _VIEWS:
            raise untraceable(name)
        found = getattr(tensor, name)
        if not callable(found):
            return self.wrap(found)
        return lambda *args, **kwargs: self.wrap(found(*args, **kwargs))

    def in_place(self, symbol: str) -> NoReturn:
        raise refusal(f"a fused function changes no tensor in place; write x = x {symbol} y")

    def move(self, device: torch.device) -> None:
        if device.type != self.device.type or device.index not in (None, self.device.index):
            raise refusal(
                f"a fused function runs on {self.device} alone; move its result to {device}"
            )

    def index(self, value: Value, index: Any) -> Any:
        if (tensor := self._input(value)) is not None:
            return self.subscript(tensor, index)
        given = list(index) if type(index) is tuple else [index]
        if sum(each is None for each in given) == 1 and all(
            each is None or each is ... or (type(each) is slice and each == slice(None))
            for each in given
        ):
            at = given.index(None)
            return self.unsqueeze(value, at - len(given) if ... in given[:at] else at)
        raise refusal("only an argument or a captured tensor can be indexed; index it first")

    def subscript(self, tensor: Tensor, index: Any) -> Any:
        given = index if type(index) is tuple else (index,)
        if not any(type(each) is Value for each in given):
            return self.wrap(tensor[index])
        if len(given) != tensor.ndim or not all(isinstance(x, Value | Tensor | int) for x in given):
            raise refusal(
                f"a look-up needs an integer or a tensor for each of the {tensor.ndim} dimensions; "
                "for whole rows write table[ids[:, None], torch.arange(width, device=ids.device)]"
            )
        if any(getattr(each, "dtype", None) is torch.uint8 for each in given):
            raise refusal("PyTorch takes a uint8 index for a mask; look up with index.long()")
        text = f"{self.slot(tensor)}[{', '.join(str(self.text(each)) for each in given)}]"
        return self.emit(text, (lambda *_: tensor, given))

    def unsqueeze(self, value: Value, dim: int) -> Any:
        if (tensor := self._input(value)) is not None:
            return self.wrap(tensor.unsqueeze(dim))
        dtype, shape = self.kind(value)
        self.rank_changed |= not shape
        dim = range(len(shape) + 1)[dim]
        self.steps[len(self.lines)] = Unsqueeze(dim)
        return self.emit(value.name, Kind(dtype, (*shape[:dim], 1, *shape[dim:])))

    def reduce(self, name: str, value: Value, dim: Any, keepdim: bool, correction: Any) -> Value:
        step = Reduce((dim,) if isinstance(dim, int) else dim and tuple(dim), bool(keepdim))
        self.steps[len(self.lines)] = step
        if not keepdim:
            self.rank_changed |= len(step.among(value.ndim)) == value.ndim
        elif self._has_0_d:
            self.rank_changed |= value.ndim == 0

        def kind() -> Kind:
            dtype, shape = self.kind(value)
            dims = step.among(len(shape))
            kept = [
                1 if at in dims else n for at, n in enumerate(shape) if keepdim or at not in dims
            ]
            example = torch.ones(2, dtype=dtype, device="cpu")
            return Kind(self.infer(getattr(example, name), ()).dtype, (*kept,))

        more = f", correction={self.text(correction)}" if name in ("var", "std") else ""
        # Frame checks the shapes. The daemon would judge them after it has simplified the code.
        return self.emit(f"{name}({self.text(value)}{more}, broadcast=True)", kind)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        """The results are the last lines. Gives them as the function did."""
        named = {name: self.wrap(each) for name, each in kwargs.items()} if kwargs else kwargs
        returned = function(*map(self.wrap, args), **named)
        if type(returned) is Value:
            return self._result(function, returned)
        if type(returned) not in (tuple, list) or not returned:
            raise _wrong_result(function, returned)
        return type(returned)([self._result(function, each) for each in returned])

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


def _lines_for_device(trace: Fusion) -> list[str]:
    lines: list[str] = []
    for name, _, text in (line.partition(" = ") for line in trace.lines):
        try:
            if trace.device.type == "cpu":
                text = devices.as_on_the_cpu(trace, name, text)
            else:
                text = devices.as_on_a_gpu(trace, name, text, trace.from_cpu)
        except (RuntimeError, TypeError, ValueError, OverflowError) as error:
            raise Unfusable(len(lines), f"eager PyTorch refuses this: {error}") from None
        lines.append(f"{name} = {text}")
    return lines


class _Plan:
    """How to run one text on tensors of given shapes and dtypes."""

    def __init__(self, trace: Fusion, results: Sequence[Value], sources: Callable[[], Sources]):
        try:
            frame = Frame(trace.lines, trace.steps, [tuple(each.shape) for each in trace.tensors])
            lines = _lines_for_device(trace)
        except Unfusable as reason:
            places = sources().places
            raise Error(f"{places[reason.line] if places else place()}: {reason}") from None
        first = len(lines) - len(results)
        self._outputs = [f"out{number}" for number in range(len(results))]
        # A whole tensor's sum is 0-d in PyTorch, and so counts for less in promotion.
        recast = trace.rank_changed
        for line, (name, value) in enumerate(zip(self._outputs, results, strict=True), first):
            text = lines[line].partition(" = ")[2]
            text = f"cast({text}, {dtype_name(value.dtype)})" if recast else text
            if text[0] == "v":
                # The store rounds it, which leaves a kernel free to use its quicker forms.
                at = int(text[1:])
                lines[at] = _NARROWING.sub(r"\1, rounding='late')", lines[at])
            lines[line] = f"{name} = {text}"
        code = "\n".join(lines)
        self._program = program_of(Traced((code,), trace.tensors, trace.numbers, sources))
        slots = sorted({int(slot) for slot in re.findall(r"\bt(\d+)", code)})
        self._inputs = [(self._program.names[slot], slot) for slot in slots]
        self._dims = None if frame.dims is None else tuple(frame.dims)
        self._target: dict[str, Any] = {"target": "host"} if trace.device.type == "cpu" else {}
        self._key = (self._dims, trace.device.type)
        self._shape = frame.shape
        self._shapes = [frame.shapes_of(line) for line in range(first, len(lines))]

    def _family(self, texts: Sequence[str], _: Sequence[str]) -> dict[str, Any]:
        fields = {"code": texts[0], "outputs": self._outputs}
        if self._dims is None:
            return self._target | {"pointwise": fields}
        return self._target | {"reduction": fields | {"dims": self._dims, "keepdim": True}}

    def run(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        variant, scalars = self._program.variant(numbers)
        operands = {name: tensors[slot] for name, slot in self._inputs}
        if torch.is_grad_enabled():
            for name, tensor in operands.items():
                if tensor.requires_grad:
                    raise refusal(
                        f"tensor `{name}` requires a gradient, and a fused function records none; "
                        "call it under torch.no_grad(), or detach the tensor"
                    )
        key = self._key
        kernel = variant.kernels.get(key) or variant.compile(key, self._family, operands)
        results = kernel(**operands, **scalars)
        if type(results) is not tuple:
            return [self._shaped(results, *self._shapes[0])]
        return [self._shaped(x, *shapes) for x, shapes in zip(results, self._shapes, strict=True)]

    def _shaped(self, result: Tensor, kept: Shape, shape: Shape) -> Tensor:
        if result.shape == shape:
            return result
        if result.shape != kept:
            # The kernel broadcasts each result that is not simply reduced.
            result = result.expand(self._shape)[tuple(map(slice, kept))].clone()
        return result.view(shape)


_plans: dict[Hashable, _Plan] = {}


def _device_among(arguments: Sequence[Any]) -> torch.device | None:
    """That of the first tensor with dimensions, since a 0-d one may be on the CPU."""
    device = None
    for each in arguments:
        if isinstance(each, Tensor):
            if each.ndim or not each.is_cpu:
                return each.device
            device = each.device
        elif type(each) in (list, tuple) and (inner := _device_among(each)):
            return inner
    return device


def _sources(function: Any, args: Any, kwargs: Any, first: Fusion) -> Sources:
    found = Sources([], [])
    again = Fusion(first.device, found)
    try:
        again.call(function, args, kwargs)
    finally:
        again.close()
    return found if again.lines == first.lines else Sources([], [])


def _plan_for(function: Any, args: Any, kwargs: Any, trace: Fusion) -> tuple[_Plan, type | None]:
    """Also gives the type that holds the results, unless there is only one."""
    try:
        returned = trace.call(function, args, kwargs)
        results = [returned] if type(returned) is Value else returned
        kinds = [(each.dtype, each.shape) for each in trace.tensors]
        steps = (*trace.lines, *trace.steps.items(), *trace.from_cpu)
        key = (trace.device, len(results), *steps, *kinds)
        plan = _plans.get(key)
        if plan is None:
            if len(_plans) >= _MOST_REMEMBERED:
                _plans.clear()
            sources = functools.partial(_sources, function, args, kwargs, trace)
            plan = _plans[key] = _Plan(trace, results, sources)
        return plan, None if type(returned) is Value else type(returned)
    finally:
        trace.close()


class _Replay(NamedTuple):
    plan: _Plan
    holder: type | None
    # Which argument is in each slot.
    positions: list[int]
    numbers: list[Any]


class Fused:
    """A function is traced at every call, unless it is pure and has had such arguments before."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._code = getattr(function, "__code__", None)
        self._globals = globals_if_pure(function, _safe_attributes())
        self._replays: dict[Hashable, _Replay] = {}

    def run(self, args: Any, kwargs: Mapping[str, Any]) -> Any:
        function = self._function
        given = (*args, *kwargs.values()) if kwargs else args
        key = None
        if self._globals is not None and function.__code__ is self._code:
            parts = key_of(function, self._globals, given)
            if parts is not None:
                key = (autocast_state(), torch.get_default_dtype(), *kwargs, *parts)
        if replay := self._replays.get(key):
            plan, holder, positions, numbers = replay
            results = plan.run([given[at] for at in positions], numbers)
        elif Value in map(type, given):
            # It is called from another function that is being traced.
            return function(*args, **kwargs)
        else:
            device = _device_among(given)
            if device is None:
                raise refusal("a fused function needs a PyTorch tensor among its arguments")
            trace = Fusion(device)
            plan, holder = _plan_for(function, args, kwargs, trace)
            results = plan.run(trace.tensors, trace.numbers)
            positions = [at for at, each in enumerate(given) if isinstance(each, Tensor)]
            # Not if it took views, met one tensor twice, or read a scalar from the CPU.
            if key and sorted(map(id, trace.tensors)) == sorted(id(given[at]) for at in positions):
                if len(self._replays) >= _MOST_REMEMBERED:
                    self._replays.clear()
                where = {id(given[at]): at for at in positions}
                positions = [where[id(each)] for each in trace.tensors]
                self._replays[key] = _Replay(plan, holder, positions, trace.numbers)
        return holder(results) if holder else results[0]


@functools.cache
def _safe_attributes() -> set[str]:
    dtypes = (name for name, thing in vars(torch).items() if isinstance(thing, torch.dtype))
    others = ("nn", "functional", "dtype", "shape", "ndim", "size", "dim", "numel")
    return {*operations.names(), *dtypes, *dir(math), *others}
