"""The operators and the functions that work element by element, on traced values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .casts import (
    as_dtype,
    as_number,
    cast,
    clone,
    narrowed,
    needs_promoting,
    promoted,
    symbolic,
    to,
    trace_of,
    widened,
)
from .sources import refusal
from .terms import KEYWORD
from .values import Symbolic, Value, Vector, broadcast, untraceable

Operation = Callable[..., Any]

# The language has these under PyTorch's names, with PyTorch's parameters.
_NAMES = """
    add sub mul div true_divide floor_divide remainder fmod pow neg abs sign copysign square
    reciprocal lerp minimum maximum clamp clamp_min clamp_max floor ceil trunc round frac sqrt rsqrt
    hypot exp exp2 expm1 log log2 log10 log1p logaddexp erf erfc sin cos tan asin acos atan atan2
    sinh cosh tanh asinh acosh atanh sigmoid logsigmoid silu gelu mish relu relu6 leaky_relu elu
    celu selu softplus softsign hardtanh hardsigmoid hardswish eq ne lt le gt ge isnan isinf
    isfinite signbit where logical_and logical_or logical_xor logical_not bitwise_and bitwise_or
    bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift hardshrink softshrink tanhshrink
    threshold prelu
"""
# To PyTorch, all their arguments after the input are numbers.
_WITH_PARAMETERS = "celu elu hardshrink hardtanh leaky_relu softplus softshrink threshold"


def infix(symbol: str, function: Operation) -> Operation:
    name = function.__name__.replace("truediv", "div")

    def apply(left: Any, right: Any) -> Any:
        if type(left) is type(right) is Value and left.trace is right.trace:
            if needs_promoting():
                left, right = promoted(function, (left, right), {})
            trace, first, second = left.trace, left.name, right.name
        else:
            trace = left.trace if isinstance(left, Symbolic) else right.trace
            if needs_promoting():
                left, right = promoted(function, (left, right), {})
            first, second = trace.term(left), trace.term(right)
            if first is None or second is None:
                return broadcast(trace, apply, (left, right))
        origin = (function, (left, right), None, name, (first, second))
        return trace.emit((symbol, first, second), origin)

    return apply


def in_place(symbol: str, operation: Operation) -> Operation:
    def apply(left: Any, right: Any) -> Any:
        trace = left.trace
        trace.in_place(symbol)
        if type(left) is not Value:
            return operation(left, right)
        result = operation(clone(left), right)
        if type(result) is not Value:
            return result
        # Asking for these also settles the kinds of all lines that read the old value.
        if result.dtype != left.dtype:
            result = cast(result, left.dtype)
            trace.kind(result)
        # Every variable that holds it sees the change.
        left.name = result.name
        return left

    return apply


def _like_input(input: Any, *_: Any, **__: Any) -> Any:
    return input


def _elementwise(name: str) -> Operation:
    function = getattr(torch, name, None) or getattr(torch.nn.functional, name)
    function = torch.mul if name == "prelu" else function
    has_parameters = name in _WITH_PARAMETERS.split()

    def is_number(key: int | str) -> bool:
        return key not in (0, "input") if has_parameters else key == "alpha"

    def apply(*args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("inplace", False) or kwargs.pop("out", None) is not None:
            raise untraceable(name + "_")
        operands = [*args, *kwargs.values()]
        trace = trace_of(operands)
        if not has_parameters and needs_promoting():
            operands = promoted(function, args, kwargs)
        origin = (function, args, kwargs)
        if has_parameters or "alpha" in kwargs:
            for at, key in enumerate([*range(len(args)), *kwargs]):
                if is_number(key) and isinstance(operands[at], Symbolic | torch.Tensor):
                    operands[at] = as_number(symbolic(trace, operands[at]))
                    if has_parameters:
                        # PyTorch would check an example's value against the other parameters.
                        origin = (_like_input, args, kwargs)
        terms = [repr(x) if x is None or type(x) is str else trace.term(x) for x in operands]
        if None in terms:

            def again(*each: Any) -> Any:
                return apply(
                    *each[: len(args)], **dict(zip(kwargs, each[len(args) :], strict=True))
                )

            return broadcast(trace, again, operands)
        written = terms.copy() if kwargs else terms
        for position, keyword in enumerate(kwargs, len(args)):
            written[position] = KEYWORD, keyword, terms[position]
        return trace.emit((name, *written), (*origin, name, terms))

    return apply


FUNCTIONS = {name: _elementwise(name) for name in _NAMES.split()}
where = FUNCTIONS["where"]


def round(input: Any, **more: Any) -> Any:
    if more.pop("decimals", 0):
        raise untraceable("round(decimals=...)")
    return FUNCTIONS["round"](input, **more)


def prelu(input: Any, weight: Any) -> Any:
    """The language's broadcasts its weight as any operand, and PyTorch's along the channels."""
    weight = symbolic(trace_of((input, weight)), weight)
    shape = [weight.numel(), *[1] * (input.ndim - 2)] if input.ndim > 1 else []
    return FUNCTIONS["prelu"](input, weight.reshape(shape))


def rsub(input: Any, other: Any, *alpha: Any, **more: Any) -> Any:
    return FUNCTIONS["sub"](other, input, **({"alpha": alpha[0]} if alpha else more))


def add_scaled(name: str, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    """`addcmul` or `addcdiv`."""
    trace = trace_of((input, tensor1, tensor2, value))
    operands = [symbolic(trace, each) for each in (input, tensor1, tensor2)]
    if any(isinstance(each, Vector) for each in operands):
        return broadcast(trace, functools.partial(add_scaled, name, value=value), operands)
    dtype = trace.infer(getattr(torch, name), operands).dtype
    x, left, right = (widened(cast(each, dtype)) for each in operands)
    if not dtype.is_floating_point:
        return FUNCTIONS["add"](x, left * right, alpha=value)
    if isinstance(value, Symbolic | torch.Tensor):
        value = as_number(symbolic(trace, value))
    # Each device multiplies in its own order, and so overflows for other arguments.
    if name == "addcdiv" and trace.device.type == "cpu":
        return narrowed(x + left * value / right, dtype)
    if name == "addcdiv":
        left, right = left / right, trace.constant(value, x.dtype)
    elif trace.device.type == "cpu" or (type(value) in (int, float) and value == 1):
        left = left * value
    else:
        left, right = left * right, trace.constant(value, x.dtype)
    term = "add", x.name, right.name, (KEYWORD, "alpha", left.name)
    return narrowed(trace.emit(term, (torch.addcmul, (x, left, right), None)), dtype)


def masked_fill(input: Any, mask: Any, value: Any) -> Any:
    # A float would take the other elements through float32.
    if not input.dtype.is_floating_point:
        whole = torch.bool if input.dtype is torch.bool else torch.int64
        if isinstance(value, torch.Tensor | Symbolic):
            value = as_number(cast(symbolic(trace_of((input, mask, value)), value), whole))
        else:
            value = bool(value) if whole is torch.bool else int(value)
            # Eager lets a negative number wrap.
            if input.dtype is torch.uint8 and -256 < value < 0:
                value += 256
    return to(where(mask, value, input), input.dtype)


def full_like(input: Any, fill_value: Any, **options: Any) -> Any:
    if isinstance(input, Vector):
        return Vector(input.trace, [full_like(each, fill_value, **options) for each in input])
    filled = new_full(input, (), fill_value, **options)
    if input.ndim == 0:
        return filled
    return where(input == input, filled, filled)


def new_full(
    like: Any,
    size: Any,
    fill_value: Any,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    **_: Any,
) -> Any:
    if requires_grad:
        raise refusal("a tensor that is made while tracing gets no gradient; make it beforehand")
    if device is not None:
        like.trace.move(torch.device(device))
    dtype = as_dtype(dtype or like.dtype)
    if type(fill_value) in (int, float) and not dtype.is_floating_point:
        try:
            torch.full((2,), fill_value, dtype=dtype, device="cpu")
        except (RuntimeError, OverflowError):
            raise refusal(f"{fill_value} does not fit {dtype}; use a wider dtype") from None
    value = like.trace.constant(fill_value, dtype)
    shape = [size] if isinstance(size, int) else size
    if shape and not like.trace.has_rows:
        return value.expand(shape)
    for length in reversed(shape):
        value = Vector(like.trace, [value] * length)
    return value
