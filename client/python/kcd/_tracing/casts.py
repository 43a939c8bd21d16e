"""Casts of traced values: those that a function asks for, and those that PyTorch would add."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .sources import refusal
from .terms import KEYWORD
from .trace import Kind, Trace, dtype_name
from .values import Symbolic, Value, Vector, as_row

NARROW = (torch.float16, torch.bfloat16)
# The argument of a late cast.
LATE = KEYWORD, "rounding", "'late'"


def trace_of(operands: Any) -> Any:
    for each in operands:
        if isinstance(each, Symbolic):
            return each.trace
        if isinstance(each, tuple | list) and (trace := trace_of(each)):
            return trace
    return None


def symbolic(trace: Trace, operand: Any) -> Any:
    """A captured tensor as a Value or a Vector."""
    if not isinstance(operand, torch.Tensor):
        return operand
    name = trace.whole_tensor(operand)
    return as_row(trace, operand) if name is None else Value(trace, name)


def clone(value: Any, *_: Any, **__: Any) -> Any:
    if isinstance(value, Vector):
        return Vector(value.trace, [clone(each) for each in value.items])
    return value.trace.copy(value)


def as_dtype(given: Any) -> torch.dtype:
    """PyTorch takes Python's types too."""
    dtype = {bool: torch.bool, int: torch.int64, float: torch.float64}.get(given, given)
    if not isinstance(dtype, torch.dtype):
        raise refusal(f"kcd cannot trace a cast to {given!r}; use a dtype, such as torch.float32")
    return dtype


@functools.cache
def _float8_saturates() -> bool:
    """The language's float8_e4m3fn does, where that of older versions of PyTorch gives NaN."""
    with _disable_current_modes():
        return not torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan()


def cast(value: Any, dtype: Any, *, late: bool = False) -> Any:
    """A late cast leaves the rounding to 16 bits to the kernel, as an operator does."""
    dtype = as_dtype(dtype)
    if isinstance(value, Vector):
        return Vector(value.trace, [cast(each, dtype, late=late) for each in value.items])
    if value.trace.switched_gradients() and value.dtype is dtype:
        # PyTorch gives the tensor itself, which keeps its gradient.
        return value
    rounding = (LATE,) if late and dtype in NARROW else ()
    source = value.trace.term(value)
    if dtype is torch.float8_e4m3fn and not _float8_saturates():
        # Up to 464, a number still rounds to the largest, which is 448.
        wide = "cast", source, "float32"
        source = "where", (">", ("abs", wide), "464"), "nan", wide
    term = "cast", source, dtype_name(dtype), *rounding
    return value.trace.emit(term, (torch.Tensor.to, (value, dtype), None))


def widened(value: Any) -> Any:
    """For a formula that is one operator in PyTorch, and so rounds only its result."""
    if value.dtype not in NARROW:
        return value
    return value.float() if isinstance(value, torch.Tensor) else cast(value, torch.float32)


def narrowed(result: Any, dtype: torch.dtype) -> Any:
    """Undoes `widened`."""
    return result if result.dtype == dtype else cast(result, dtype, late=True)


def as_number(value: Any) -> Value:
    """A 0-d tensor, where PyTorch takes it for a number and checks that it fits."""
    if value.ndim:
        raise refusal(f"a number is needed here, and this has shape {list(value.shape)}")
    trace: Trace = value.trace
    return trace.emit(("item", value.name), Kind(value.dtype))


def to(value: Any, *args: Any, **kwargs: Any) -> Any:
    value = symbolic(trace_of((value, *args, *kwargs.values())), value)
    for each in (*args, *kwargs.values()):
        if isinstance(each, str | torch.device) or type(each) is int:
            value.trace.move(torch.device(each))
    if kwargs.get("copy"):
        value = clone(value)
    for each in (*args, *kwargs.values()):
        if isinstance(each, torch.Tensor | Symbolic):
            value.trace.move(each.device)
            return cast(value, each.dtype)
        if isinstance(each, torch.dtype | type):
            return cast(value, each)
    return value


def needs_promoting() -> bool:
    """Whether PyTorch may promote otherwise than the language. It is slow to find out more."""
    return torch.get_default_dtype() is not torch.float32


def promoted(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Any]:
    """All the operands, with the tensors cast as PyTorch would cast them."""
    operands = [*args, *kwargs.values()]
    trace = trace_of(operands)
    names = [*range(len(args)), *kwargs]
    passive = ("alpha", "condition", 0) if function is torch.where else ("alpha",)
    tensors = [
        at
        for at, each in enumerate(operands)
        if isinstance(each, Symbolic | torch.Tensor) and names[at] not in passive
    ]
    # The elements of a row come here one by one.
    if trace.has_rows and any(each.ndim for each in operands if hasattr(each, "ndim")):
        return operands

    def result() -> torch.dtype:
        return trace.infer(function, args, kwargs).dtype  # type: ignore[no-any-return]

    _apply_default_dtype(trace, operands, tensors, result)
    return operands


def _apply_default_dtype(
    trace: Trace, operands: list[Any], tensors: list[int], result: Callable[[], torch.dtype]
) -> None:
    """Where integers become floats, the language would make them float32."""
    if any(operands[at].dtype.is_floating_point for at in tensors):
        return
    examples = map(trace.example, operands)
    floats = [at for at, each in enumerate(examples) if isinstance(each, float | torch.SymFloat)]
    if not (result().is_floating_point or (floats and result() is torch.bool)):
        return
    dtype = torch.get_default_dtype()
    for at in [at for at in tensors if operands[at].ndim] or tensors:
        operands[at] = cast(symbolic(trace, operands[at]), dtype)
    for at in () if tensors else floats:
        operands[at] = trace.constant(operands[at], dtype)
