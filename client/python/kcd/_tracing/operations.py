"""PyTorch's functions, methods and operators on traced values, by name."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .sources import refusal
from .trace import Kind, Trace, dtype_name
from .values import Symbolic, Value, Vector, as_row, broadcast, untraceable

Operation = Callable[..., Any]

# The language has these under PyTorch's names, with PyTorch's parameters.
_ELEMENTWISE = """
    add sub mul div true_divide floor_divide remainder fmod pow neg abs sign copysign square
    reciprocal lerp minimum maximum clamp clamp_min clamp_max floor ceil trunc round frac sqrt rsqrt
    hypot exp exp2 expm1 log log2 log10 log1p logaddexp erf erfc sin cos tan asin acos atan atan2
    sinh cosh tanh asinh acosh atanh sigmoid logsigmoid silu gelu mish relu relu6 leaky_relu elu
    celu selu softplus softsign hardtanh hardsigmoid hardswish eq ne lt le gt ge isnan isinf
    isfinite signbit where logical_and logical_or logical_xor logical_not bitwise_and bitwise_or
    bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift hardshrink softshrink tanhshrink
    threshold
"""
_ALIASES = """
    absolute=abs negative=neg subtract=sub multiply=mul divide=div clip=clamp fix=trunc sgn=sign
    arcsin=asin arccos=acos arctan=atan arctan2=atan2 arcsinh=asinh arccosh=acosh arctanh=atanh
    not_equal=ne less=lt less_equal=le greater=gt greater_equal=ge log_sigmoid=logsigmoid
    special_expit=sigmoid special_erf=erf special_erfc=erfc special_exp2=exp2 special_expm1=expm1
    special_log1p=log1p vdot=dot inner=dot _threshold=threshold
"""
_OPERATORS = """
    add:+ sub:- mul:* truediv:/ floordiv:// mod:% pow:** and:& or:| xor:^ lshift:<< rshift:>>
"""
_COMPARISONS = "eq:== ne:!= lt:< le:<= gt:> ge:>="
_CASTS = """
    bool=bool byte=uint8 char=int8 short=int16 int=int32 long=int64 half=float16 bfloat16=bfloat16
    float=float32 double=float64
"""
_REDUCTIONS = "sum mean amax amin prod any all argmax argmin"

_TABLE: dict[Any, Operation] = {}


def _pairs(words: str, separator: str) -> list[list[str]]:
    return [word.split(separator, 1) for word in words.split()]


def _trace_of(operands: Any) -> Any:
    for each in operands:
        if isinstance(each, Symbolic):
            return each.trace
        if isinstance(each, tuple | list) and (trace := _trace_of(each)):
            return trace
    return None


def _symbolic(trace: Trace, operand: Any) -> Any:
    """A captured tensor as a Value or a Vector."""
    if not isinstance(operand, torch.Tensor):
        return operand
    text = trace.text(operand)
    return as_row(trace, operand) if text is None else Value(trace, text)


def _promoted(function: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """All the operands, with the tensors cast as PyTorch would cast them.

    A 0-d tensor counts for less in promotion, and the language cannot tell that a value has become
    one, or stopped being one.
    """
    operands = [*args, *kwargs.values()]
    trace = _trace_of(operands)
    tensors = {
        at: each
        for at, each in enumerate(operands)
        if isinstance(each, Value | torch.Tensor) and each.dtype is not torch.bool
    }
    if len({each.dtype for each in tensors.values()}) < 2:
        return operands
    if function in (torch.threshold, torch.nn.functional.hardtanh):
        # Their other arguments are numbers to PyTorch, which never promote the input.
        common = (args[0] if args else kwargs["input"]).dtype
    else:
        common = trace.infer(lambda *all: functools.reduce(torch.add, all), tensors.values()).dtype
    # True division and the like go straight to a float.
    if common.is_floating_point or not trace.infer(function, args, kwargs).dtype.is_floating_point:
        for at, each in tensors.items():
            if each.dtype != common:
                operands[at] = _cast(_symbolic(trace, each), common)
    return operands


def _operator(symbol: str, function: Operation) -> Operation:
    def apply(left: Any, right: Any) -> Any:
        if type(left) is type(right) is Value and left.trace is right.trace:
            if left.trace.rank_changed:
                left, right = _promoted(function, (left, right), {})
            return left.trace.emit(f"{left.name} {symbol} {right.name}", (function, (left, right)))
        trace = left.trace if isinstance(left, Symbolic) else right.trace
        if trace.rank_changed:
            left, right = _promoted(function, (left, right), {})
        first, second = trace.text(left), trace.text(right)
        if first is None or second is None:
            return broadcast(trace, apply, (left, right))
        return trace.emit(f"{first} {symbol} {second}", (function, (left, right)))

    return apply


def _reflected(operation: Operation) -> Operation:
    return lambda right, left: operation(left, right)


def _in_place(symbol: str, operation: Operation) -> Operation:
    def apply(left: Any, right: Any) -> Any:
        trace = left.trace
        trace.in_place(symbol)
        if type(left) is not Value:
            return operation(left, right)
        result = operation(_clone(left), right)
        if type(result) is not Value:
            return result
        # Asking for these also settles the kinds of all lines that read the old value.
        if result.dtype != left.dtype:
            result = _cast(result, left.dtype)
            trace.kind(result)
        # Every variable that holds it sees the change.
        left.name = result.name
        return left

    return apply


def _clone(value: Any, *_: Any, **__: Any) -> Any:
    if isinstance(value, Vector):
        return Vector(value.trace, [_clone(each) for each in value.items])
    return Value(value.trace, value.name)


def _elementwise(name: str) -> Operation:
    function = getattr(torch, name, None) or getattr(torch.nn.functional, name)

    def apply(*args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("inplace", False) or kwargs.pop("out", None) is not None:
            raise untraceable(name + "_")
        operands = (*args, *kwargs.values())
        trace = _trace_of(operands)
        if trace.rank_changed:
            operands = (*_promoted(function, args, kwargs),)
        texts = [repr(x) if x is None or type(x) is str else trace.text(x) for x in operands]
        if None in texts:

            def again(*each: Any) -> Any:
                return apply(
                    *each[: len(args)], **dict(zip(kwargs, each[len(args) :], strict=True))
                )

            return broadcast(trace, again, operands)
        for position, keyword in enumerate(kwargs, len(args)):
            texts[position] = f"{keyword}={texts[position]}"
        return trace.emit(f"{name}({', '.join(texts)})", (function, args, kwargs))

    return apply


def _dtype(given: Any) -> torch.dtype:
    """PyTorch takes Python's types too."""
    dtype = {bool: torch.bool, int: torch.int64, float: torch.float64}.get(given, given)
    if not isinstance(dtype, torch.dtype):
        raise refusal(f"kcd cannot trace a cast to {given!r}; use a dtype, such as torch.float32")
    return dtype


def _cast(value: Any, dtype: Any) -> Any:
    dtype = _dtype(dtype)
    if isinstance(value, Vector):
        return Vector(value.trace, [_cast(each, dtype) for each in value.items])
    text = f"cast({value.trace.text(value)}, {dtype_name(dtype)})"
    return value.trace.emit(text, (torch.Tensor.to, (value, dtype)))


def _to(value: Any, *args: Any, **kwargs: Any) -> Any:
    value = _symbolic(_trace_of((value, *args, *kwargs.values())), value)
    for each in (*args, *kwargs.values()):
        if isinstance(each, str | torch.device):
            value.trace.move(torch.device(each))
    if kwargs.get("copy"):
        value = _clone(value)
    for each in (*args, *kwargs.values()):
        if isinstance(each, torch.Tensor | Symbolic):
            return _cast(value, each.dtype)
        if isinstance(each, torch.dtype | type):
            return _cast(value, each)
    return value


def _full_like(like: Any, fill_value: Any, *, dtype: Any = None, **_: Any) -> Any:
    if isinstance(like, Vector):
        return Vector(like.trace, [_full_like(each, fill_value, dtype=dtype) for each in like])
    filled = _new_full(like, (), fill_value, dtype=dtype)
    if like.ndim == 0:
        return filled
    return _TABLE["where"](like == like, filled, filled)


def _new_full(like: Any, size: Any, fill_value: Any, dtype: Any = None, **_: Any) -> Any:
    value = like.trace.constant(fill_value, _dtype(dtype or like.dtype))
    for length in reversed([size] if isinstance(size, int) else size):
        if not like.trace.has_rows:
            raise refusal("kcd cannot trace a new tensor of this size; use a number, or full_like")
        value = Vector(like.trace, [value] * length)
    return value


def _along(vector: Vector, dim: int, function: Operation) -> Any:
    """Applies `function` to each Vector whose first dimension is `dim`."""
    if dim == 0:
        return function(vector)
    return Vector(vector.trace, [_along(each, dim - 1, function) for each in vector.items])


def _unsqueeze(value: Any, dim: int) -> Any:
    if type(value) is Value:
        return value.trace.unsqueeze(value, dim)
    return _along(value, dim % (value.ndim + 1), lambda each: Vector(value.trace, [each]))


def _fold(name: str, vector: Vector, dim: Any, keepdim: bool) -> Any:
    """A reduction of a short row, unrolled."""
    steps = {"any": "logical_or", "all": "logical_and", "amax": "maximum", "amin": "minimum"}
    step = (steps | {"sum": "add", "mean": "add", "prod": "mul"}).get(name)
    if step is None:
        raise untraceable(name)
    result: Any = vector
    if name in ("any", "all") and vector.dtype != torch.bool:
        result = _cast(vector, torch.bool)
    elif step in ("add", "mul") and not vector.dtype.is_floating_point:
        result = _cast(vector, torch.int64)

    def combine(row: Vector) -> Any:
        total = _clone(functools.reduce(_TABLE[step], row.items))
        total = total / len(row.items) if name == "mean" else total
        return Vector(row.trace, [total]) if keepdim else total

    dims = range(vector.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    for each in sorted((range(vector.ndim)[each] for each in dims), reverse=True):
        result = _along(result, each, combine)
    return result


def _reduce(
    name: str, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, **more: Any
) -> Any:
    dim, keepdim = more.pop("axis", dim), more.pop("keepdims", keepdim)
    if isinstance(dim, numbers.Integral):
        dim = int(dim)
    elif dim is not None and len(dim) == 0 and name in ("any", "all"):
        raise refusal(f"`{name}` over no dimensions reduces nothing; name some, or leave `dim` out")
    correction = more.pop("correction", 1)
    if more:
        raise untraceable(f"{name}({next(iter(more))}=...)")
    value = input if dtype is None else _cast(input, dtype)
    if isinstance(value, Vector):
        total = _fold(name, value, dim, keepdim)
    else:
        total = value.trace.reduce(name, value, dim, keepdim, correction)
    return total if dtype is None else _cast(total, dtype)


def _var(
    input: Any, dim: Any = None, unbiased: Any = None, keepdim: bool = False, **more: Any
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if more.get("correction") is None:
        more["correction"] = 1 if unbiased is None else int(unbiased)
    return _reduce("var", input, dim, keepdim, **more)


def _logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Any:
    def shift(keep: bool) -> Any:
        most = input.amax(dim, keep)
        return _TABLE["where"](most.isinf(), 0, most)

    return (input - shift(True)).exp().sum(dim, keepdim).log() + shift(keepdim)


def _normalize(input: Any, shape: Any, weight: Any, bias: Any, eps: Any, centre: bool) -> Any:
    if tuple(input.shape[-len(shape) :]) != tuple(shape):
        raise refusal(f"shape {list(input.shape)} does not end in {list(shape)}")
    dims, dtype = tuple(range(-len(shape), 0)), input.dtype
    value = input - input.mean(dims, True) if centre else input
    if eps is None:
        eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    value = value * (value.square().mean(dims, True) + eps).rsqrt()
    value = value if weight is None else value * weight
    return _cast(value if bias is None else value + bias, dtype)


def _layer_norm(
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    *_: Any,
) -> Any:
    return _normalize(input, normalized_shape, weight, bias, eps, centre=True)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    return _normalize(input, normalized_shape, weight, None, eps, centre=False)


def _extreme(name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    """torch.max and torch.min, of two tensors or of all of one."""
    if not args and not kwargs:
        return _reduce(f"a{name}", value)
    if "dim" in kwargs or (args and isinstance(args[0], int)):
        raise refusal(f"kcd cannot trace `{name}` along a dimension; use `a{name}`")
    return _TABLE[f"{name}imum"](value, *args, **kwargs)


def _dot(left: Any, right: Any) -> Any:
    if left.ndim != 1 or left.shape != right.shape:
        raise refusal("kcd can trace a dot product only of two rows of one length")
    return (left * right).sum()


def _softmax(value: Any, dim: Any, dtype: Any = None, *, log: bool = False, **_: Any) -> Any:
    if dim is None:
        # PyTorch's old rule.
        dim = 0 if value.ndim in (0, 1, 3) else 1
    value = value if dtype is None else _cast(value, dtype)
    shifted = value - value.amax(dim, keepdim=True)
    total = (powers := shifted.exp()).sum(dim, keepdim=True)
    return shifted - total.log() if log else powers / total


def _masked_fill(input: Any, mask: Any, value: Any) -> Any:
    # A float would take the other elements through float32.
    if not input.dtype.is_floating_point:
        if isinstance(value, torch.Tensor | Symbolic):
            value = value.to(input.dtype)
        else:
            value = bool(value) if input.dtype is torch.bool else int(value)
    return _to(_TABLE["where"](mask, value, input), input)


def _trace_tanh(value: Value) -> Value:
    """attention-gym's approximate tanh, inside an autograd.Function whose backward is tanh's."""
    with torch.enable_grad():
        return value.trace.emit(f"tanh({value.name})", Kind(value.dtype))


def _call_operations() -> dict[str, Operation]:
    table = {name: _elementwise(name) for name in _ELEMENTWISE.split()}
    table |= {name: functools.partial(_reduce, name) for name in _REDUCTIONS.split()}
    for name, dtype in _pairs(_CASTS, "="):
        table[name] = functools.partial(_cast, dtype=getattr(torch, dtype))
    for name, fill in (("zeros", 0), ("ones", 1)):
        table[f"{name}_like"] = functools.partial(_full_like, fill_value=fill)
        table[f"new_{name}"] = functools.partial(_new_full, fill_value=fill)
    for name in ("contiguous", "cuda", "positive", "__pos__"):
        table[name] = lambda value, *_, **__: value
    table |= dict.fromkeys(("to", "type_as", "_to_copy"), _to)
    table |= dict.fromkeys(("dot", "matmul", "__matmul__"), _dot)
    return table | {
        "max": functools.partial(_extreme, "max"),
        "min": functools.partial(_extreme, "min"),
        "type": lambda value, dtype=None, **_: _cast(value, dtype),
        "clone": _clone,
        "var": _var,
        "std": lambda *args, **kwargs: _var(*args, **kwargs).sqrt(),
        "logsumexp": _logsumexp,
        "layer_norm": _layer_norm,
        "rms_norm": _rms_norm,
        "full_like": _full_like,
        "new_full": _new_full,
        "new_tensor": lambda like, data, **kwargs: _new_full(like, (), data, **kwargs),
        "unsqueeze": _unsqueeze,
        "softmax": _softmax,
        "log_softmax": functools.partial(_softmax, log=True),
        "rsub": _reflected(table["sub"]),
        "masked_fill": _masked_fill,
        "__getitem__": lambda tensor, index: _trace_of((index,)).subscript(tensor, index),
        "index": lambda tensor, indices: _trace_of(indices).subscript(tensor, tuple(indices)),
        "__neg__": table["neg"],
        "__abs__": table["abs"],
        "__invert__": table["bitwise_not"],
    }


def _where_method(value: Any, condition: Any, other: Any) -> Any:
    return _TABLE["where"](condition, value, other)


def _find(function: Any) -> Operation:
    name = function.__name__
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        name = ".".join(str(function).split(".")[:2]).removeprefix("aten.")
    elif function is torch.Tensor.where:
        return _where_method
    elif not (getattr(function, "__module__", None) or "torch").startswith("torch"):
        raise untraceable(name)
    if name not in _TABLE:
        raise untraceable(name)
    return _TABLE[name]


def _torch_function(
    _: type, function: Any, types: Any, args: Sequence[Any], kwargs: Any = None
) -> Any:
    operation = _TABLE.get(function)
    if operation is None:
        operation = _TABLE[function] = _find(function)
    return operation(*args, **kwargs) if kwargs else operation(*args)


def _method(operation: Operation) -> Operation:
    return lambda *args, **kwargs: operation(*args, **kwargs)


def _missing(name: str) -> property:
    """One for each name, because a __getattr__ would slow the access to every attribute."""

    def get(value: Symbolic) -> Any:
        if type(value) is not Value:
            raise untraceable(name)
        return value.trace.attribute(value, name)

    return property(get)


def names() -> list[str]:
    return [name for name in _TABLE if isinstance(name, str)]


def register(function: Any, operation: Operation) -> None:
    """Says what `function` does when it is given a traced value."""
    _TABLE[function] = operation


def _install() -> None:
    _TABLE.update(_call_operations())
    _TABLE.update({alias: _TABLE[name] for alias, name in _pairs(_ALIASES, "=")})
    for name, symbol in _pairs(_OPERATORS + _COMPARISONS, ":"):
        operation = _TABLE[f"__{name}__"] = _operator(symbol, getattr(operator, f"__{name}__"))
        _TABLE[f"__r{name}__"] = _reflected(operation)
        if f"{name}:{symbol}" in _OPERATORS:
            setattr(Symbolic, f"__i{name}__", _in_place(symbol, operation))
    for name, operation in _TABLE.items():
        if hasattr(torch.Tensor, name) and name not in ("__getitem__", "index"):
            is_partial = isinstance(operation, functools.partial)
            setattr(Symbolic, name, _method(operation) if is_partial else operation)
    Symbolic.where = _where_method  # type: ignore[attr-defined]
    Symbolic.__torch_function__ = classmethod(_torch_function)  # type: ignore[attr-defined]
    for name in dir(torch.Tensor):
        if not name.startswith("_") and not hasattr(Symbolic, name):
            setattr(Symbolic, name, _missing(name))
    _TABLE["approx.tanh"] = _trace_tanh


_install()
