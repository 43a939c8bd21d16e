"""Records, as terms of the expression language, what a Python function does to its arguments.

Tensors, numbers and lines are named by their slots, so functions with the same meaning give the
same terms.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .._attachments import is_watched
from . import sources as _sources
from .sources import Sources, refusal
from .terms import (
    ALWAYS,
    ASSIGN,
    FLOATS,
    INTEGERS,
    LOOK_UP,
    PASSED,
    TENSORS,
    VALUES,
    VARIABLES,
    Name,
    Term,
    Text,
    text_from,
)
from .values import Value, Vector, as_row, untraceable

_MAX_OPERATIONS = 10_000
_AS_IS = contextlib.nullcontext()
OWN_GRADIENT = (
    "kcd differentiates a mod itself, so it cannot honour torch.no_grad() or an autograd.Function "
    "here; use plain operations"
)


class Kind(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...] = ()


_INDEX = Kind(torch.int64)
_VARIABLES = dict.fromkeys(VARIABLES.values(), _INDEX) | {VARIABLES["score"]: Kind(torch.float32)}


class Traced(NamedTuple):
    """All that a kernel needs of some functions, at one call."""

    texts: tuple[Text, ...]
    tensors: Sequence[torch.Tensor]
    numbers: Sequence[Any]
    # Slow, so it is called only for new texts.
    sources: Callable[[], Sources]
    are_mods: bool = True
    # Shared by calls whose texts and numbers are the same, as are their tensors' layouts and need
    # of gradients. Callers keep there what follows from those. None if no other call is known.
    memo: dict[Any, Any] | None = None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def broadcast_shapes(shapes: Iterable[Sequence[int]]) -> tuple[int, ...]:
    """Sizes that do not match are left for the daemon to report."""
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in each if size != 1), 1) for each in columns)[::-1]


class Trace:
    """One run of a mod, whose values are all 0-d as far as it can tell."""

    # Whether a value with dimensions is a Vector of 0-d ones.
    has_rows = True
    # PyTorch's flex_attention turns autocast off for its mods.
    follows_autocast = False
    # Whether a size may be a SymPy expression, which a torch.Size cannot hold.
    has_symbols = False

    def __init__(self, device: torch.device, sources: Sources | None = None) -> None:
        self.device = device
        # Each is a term that assigns one of VALUES, or is a mod's result.
        self.lines: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []
        # Filled in, slowly, if there is one.
        self.sources = sources
        # Whether the result will be differentiated.
        self.differentiable = False
        # How many autograd.Functions it has met whose gradient is the one that kcd would take.
        self.known_functions = 0
        self._slots: dict[int, Name] = {}
        # For each line, its Kind or a call that would give one in PyTorch. None once it has ended.
        self._origins: list[Any] | None = []
        self._kinds: dict[Name, Kind] = _VARIABLES.copy()

    def close(self) -> None:
        """Also breaks the cycles that would keep captured tensors alive."""
        self._origins = None

    def emit(self, term: Term, origin: Any) -> Value:
        """`origin` is the result's Kind, what gives it, or a PyTorch function with its arguments
        and its keywords. The language's name for that and its operands' terms may follow.
        """
        origins = self._origins
        if origins is None:
            raise _outlived()
        if len(origins) == _MAX_OPERATIONS:
            raise refusal(f"this takes over {_MAX_OPERATIONS} operations; look up a table instead")
        name = VALUES[len(origins)]
        self.lines.append((ASSIGN, name, term))
        origins.append(origin)
        if self.sources is not None:
            self.sources.places.append(_sources.place())
        value = Value(self, name)
        if self.differentiable and not torch.is_grad_enabled() and value.dtype.is_floating_point:
            raise refusal(OWN_GRADIENT)
        return value

    def copy(self, value: Value) -> Value:
        """Another tensor with the same elements, which needs no line."""
        if self.differentiable and not torch.is_grad_enabled() and value.dtype.is_floating_point:
            raise refusal(OWN_GRADIENT)
        return Value(self, value.name)

    def switched_gradients(self) -> bool:
        """Whether a fused function has turned gradients off or on, for now."""
        return False

    def term(self, operand: Any) -> Name | str | None:
        """What stands for a scalar in the code, or None for anything with dimensions."""
        kind = type(operand)
        if kind is Value:
            if operand.trace is not self:
                raise _outlived()
            return operand.name  # type: ignore[no-any-return]
        if kind is int or kind is torch.SymInt:
            self.numbers.append(operand)
            return INTEGERS[len(self.numbers) - 1]
        if kind is float:
            # These do not compare as their bits do, so a change in them could go unseen.
            if not math.isfinite(operand) or (operand == 0 and math.copysign(1, operand) < 0):
                return f"({operand})"
            self.numbers.append(operand)
            return FLOATS[len(self.numbers) - 1]
        if isinstance(operand, torch.Tensor):
            return self.whole_tensor(operand)
        if kind.__name__ in ("bool", "bool_", "SymBool"):
            return str(bool(operand))
        if isinstance(operand, numbers.Integral):
            return self.term(int(operand))
        if isinstance(operand, numbers.Real | torch.SymFloat):
            return self.term(float(operand))
        if kind.__module__.startswith("kcd."):
            return None
        raise refusal(f"a traced value meets a {kind.__name__}; use a tensor or a number")

    def whole_tensor(self, tensor: torch.Tensor) -> Name | None:
        if tensor.ndim:
            return None
        if tensor.is_cpu and self.device.type != "cpu" and not tensor.requires_grad:
            # PyTorch lets such a scalar mix with any device's tensors.
            if type(tensor) is torch.Tensor and not is_watched():
                return self.constant(tensor.item(), tensor.dtype).name
            tensor = tensor.to(self.device)
        return self.promoted(self.slot(tensor), tensor.dtype).name

    def constant(self, number: Any, dtype: torch.dtype) -> Value:
        return self.promoted(("cast", self.term(number), dtype_name(dtype)), dtype)

    def promoted(self, term: Term, dtype: torch.dtype) -> Value:
        """A 0-d tensor. In a mod its dtype counts as much as that of a look-up, as in PyTorch."""
        if dtype is not torch.bool:
            term = "where", ALWAYS, term, term
        return self.emit(term, Kind(dtype))

    def slot(self, tensor: torch.Tensor) -> Name:
        """The name of a captured tensor."""
        name = self._slots.get(id(tensor))
        if name is None:
            if tensor.device != self.device:
                raise _sources.wrong_device(tensor, self.device)
            name = self._slots[id(tensor)] = TENSORS[len(self.tensors)]
            self.tensors.append(tensor)
            if self.sources is not None:
                self.sources.names.append(_sources.variable_of(tensor))
        return name

    def look_up(self, tensor: torch.Tensor, indices: Sequence[Term]) -> Value:
        return self.emit((LOOK_UP, self.slot(tensor), *indices), Kind(tensor.dtype))

    def subscript(self, tensor: torch.Tensor, index: Any) -> Any:
        if type(index) is Value and index.trace is self and tensor.ndim == 1:
            return self.look_up(tensor, (index.name,))
        return as_row(self, tensor)[index]

    def index(self, value: Value, index: Any) -> Any:
        given = index if type(index) is tuple else (index,)
        if not all(each is None or each is ... for each in given):
            raise untraceable("[]")
        result: Any = value
        for _ in range(given.count(None)):
            result = Vector(self, [result])
        return result

    def unsqueeze(self, value: Value, dim: int) -> Any:
        return Vector(self, [value])

    def reduce(self, name: str, value: Value, dim: Any, keepdim: bool, correction: Any) -> Value:
        raise refusal(f"`{name}` of a single score or index has no meaning; a mod sees no others")

    def attribute(self, value: Value, name: str) -> Any:
        """One that tensors have, and the table of operations lacks."""
        raise untraceable(name)

    def in_place(self, symbol: str) -> None:
        """Before `x += y` and the like."""

    def move(self, device: torch.device) -> None:
        """Before `x.to(device)`, which changes nothing, since all of a kernel runs on one."""

    def kind(self, value: Value) -> Kind:
        """Few functions ask, so it is worked out only then, by PyTorch on tiny tensors."""
        if value.name not in self._kinds:
            if self._origins is None:
                raise _outlived()
            for line in range(len(self._kinds) - len(_VARIABLES), value.name.slot + 1):
                self._kinds[VALUES[line]] = self._kind_from(self._origins[line])
        return self._kinds[value.name]

    def _kind_from(self, origin: Any) -> Kind:
        kind = self.infer(*origin[:3]) if type(origin) is tuple else origin
        return kind() if callable(kind) else kind

    def origin(self, name: Name) -> Any:
        """What `emit` was given for the line that assigns `name`."""
        assert self._origins is not None
        return self._origins[name.slot]

    def example(self, operand: Any) -> Any:
        """What PyTorch can take in place of an operand that is not a tensor."""
        return operand

    def dtype_of(self, name: Name) -> torch.dtype:
        return self.kind(Value(self, name)).dtype

    def infer(self, function: Callable[..., Any], args: Any, kwargs: Any = None) -> Kind:
        shapes: list[Sequence[int]] = []

        def example(operand: Any) -> Any:
            if not isinstance(operand, Value | torch.Tensor):
                return self.example(operand)
            shapes.append(operand.shape)
            return torch.ones((1,) * operand.ndim, dtype=operand.dtype, device="cpu")

        named = {name: example(operand) for name, operand in (kwargs or {}).items()}
        # The trace has autocast's casts in it already.
        with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else _AS_IS:
            result = function(*map(example, args), **named)
        return Kind(result.dtype, broadcast_shapes(shapes))

    def run(self, function: Callable[..., Any], what: str, *args: Value) -> Text:
        """The text of a function that returns one value."""
        first = len(self.lines)
        try:
            result = function(*args)
        except TypeError as error:
            if (misfit := _sources.misfit(function, error, len(args))) is not None:
                raise _sources.wrong_call(misfit, what, [x.name.text for x in args]) from None
            raise
        if result is None or isinstance(result, (tuple, list)):
            raise refusal(f"{what} returns {result!r}; it must return one value", function)
        while (term := self.term(result)) is None:
            if result.shape[0] != 1:
                shape = list(result.shape)
                raise refusal(
                    f"{what} returns shape {shape}; index or sum it to one value", function
                )
            result = result[0]
        if self.sources is not None:
            self.sources.places.append(_sources.place(function))
        # A line of its own keeps `places` in step with the lines.
        self.lines.append(term)
        assert self._origins is not None
        self._origins.append(_INDEX)
        return text_from((*self.lines[first:],))


def at_launch(index: Any, number: int) -> Any:
    """In a mod, stands for an integer that is sure to change, so that no kernel has it compiled in.

    `index` is any of the mod's indices. It is a tensor while Dynamo runs the mod.
    """
    if type(index) is not Value:
        return torch.full_like(index, number)
    trace = index.trace
    trace.numbers.append(number)
    return trace.emit(("cast", PASSED[len(trace.numbers) - 1], "int64"), _INDEX)


def _outlived() -> Exception:
    return refusal("a traced value was kept from another call; compute it again in this one")
