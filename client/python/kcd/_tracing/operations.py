"""PyTorch's functions, methods and operators on traced values, by name."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from . import elementwise, foreach, indexing, layers, products, reductions, views, windows
from .autocast import honouring_autocast
from .casts import cast, clone, symbolic, to, trace_of
from .elementwise import Operation
from .trace import Kind
from .values import Symbolic, Value, untraceable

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
# Autocast never changes what these do, so they are spared the check, which every mod would pay for.
_NEVER_CAST_NAMES = """
    to type type_as _to_copy clone contiguous cuda unsqueeze index __getitem__ full_like zeros_like
    ones_like new_full new_zeros new_ones new_tensor masked_fill __add__ __radd__ __sub__ __rsub__
    __mul__ __rmul__ __truediv__ __floordiv__ __mod__ __and__ __or__ __eq__ __ne__ __lt__ __le__
    __gt__ __ge__ view view_as reshape reshape_as flatten unflatten ravel squeeze permute transpose
    t swapaxes swapdims movedim moveaxis expand expand_as broadcast_to select narrow chunk split
    unbind unfold detach gather index_select embedding
"""

_NEVER_CAST = frozenset(_NEVER_CAST_NAMES.split())

# PyTorch's other functions of these names have other parameters.
_FUNCTIONAL_ALONE = """
    embedding batch_norm instance_norm nll_loss mse_loss l1_loss binary_cross_entropy_with_logits
    huber_loss smooth_l1_loss kl_div dropout
"""

_ALSO_ON_ROWS = ("softmax", "log_softmax", "logsumexp")

_TABLE: dict[Any, Operation] = {}


def _pairs(words: str, separator: str) -> list[list[str]]:
    return [word.split(separator, 1) for word in words.split()]


def _reflected(operation: Operation) -> Operation:
    return lambda right, left: operation(left, right)


def _divided_into(value: Any, other: Any) -> Any:
    """Eager's `other / value`, which rounds twice: its `41 / x` is below 1 where `x` is 41."""
    return _TABLE["__mul__"](_TABLE["reciprocal"](value), other)


def _trace_tanh(value: Value) -> Value:
    """attention-gym's approximate tanh, inside an autograd.Function whose backward is tanh's."""
    value.trace.known_functions += 1
    with torch.enable_grad():
        return value.trace.emit(("tanh", value.name), Kind(value.dtype))


def _converter(dtype: torch.dtype, value: Any, **_: Any) -> Any:
    return cast(value, dtype)


def _new_filled(fill: int, like: Any, *sizes: Any, size: Any = None, **options: Any) -> Any:
    shape = size if size is not None else sizes[0] if len(sizes) == 1 else sizes
    return elementwise.new_full(like, shape, fill, **options)


def _cuda(value: Any, device: Any = None, *_: Any, **__: Any) -> Any:
    value.trace.move(torch.device("cuda" if device is None else device))
    return value


def _of_whole_tensors(name: str, operation: Operation) -> Operation:
    """For one that a mod can use at most on a row. A tensor that comes first becomes a Value."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        trace = trace_of((*args, *kwargs.values()))
        if trace.has_rows and not (name in _ALSO_ON_ROWS and args and type(args[0]) is not Value):
            raise untraceable(name)
        if kwargs.pop("out", None) is not None:
            raise untraceable(f"{name}_")
        if args:
            return operation(symbolic(trace, args[0]), *args[1:], **kwargs)
        return operation(**{key: symbolic(trace, each) for key, each in kwargs.items()})

    return apply


def _call_operations() -> dict[str, Operation]:
    table = elementwise.FUNCTIONS.copy()
    whole = views.FUNCTIONS | indexing.FUNCTIONS | layers.FUNCTIONS | windows.FUNCTIONS
    whole |= {"cumsum": reductions.cumsum, "linalg_vector_norm": reductions.vector_norm}
    whole["linear"] = products.linear
    for name, operation in whole.items():
        table[name] = _of_whole_tensors(name, operation)
    table |= {name: functools.partial(reductions.reduce, name) for name in _REDUCTIONS.split()}
    table |= {name: functools.partial(reductions.spread, name) for name in ("var", "std")}
    table |= {name: functools.partial(reductions.extreme, name) for name in ("max", "min")}
    for name in ("var", "std"):
        with_mean = functools.partial(reductions.spread_and_mean, name)
        table[f"{name}_mean"] = _of_whole_tensors(f"{name}_mean", with_mean)
    table |= {x: functools.partial(elementwise.add_scaled, x) for x in ("addcmul", "addcdiv")}
    table |= {f"_foreach_{name}": operation for name, operation in foreach.FUNCTIONS.items()}
    for name, dtype in _pairs(_CASTS, "="):
        table[name] = functools.partial(_converter, getattr(torch, dtype))
    for name, fill in (("zeros", 0), ("ones", 1)):
        table[f"{name}_like"] = functools.partial(elementwise.full_like, fill_value=fill)
        table[f"new_{name}"] = functools.partial(_new_filled, fill)
    for name in ("positive", "__pos__"):
        table[name] = lambda value, *_, **__: value
    table |= dict.fromkeys(("to", "type_as", "_to_copy"), to)
    table |= dict.fromkeys(("matmul", "__matmul__"), products.matmul)
    table |= {"dot": reductions.dot, "__rmatmul__": _reflected(products.matmul)}
    return table | {
        "type": lambda value, dtype=None, **_: cast(value, dtype),
        "clone": clone,
        "contiguous": views.contiguous,
        "cuda": _cuda,
        "full_like": elementwise.full_like,
        "new_full": elementwise.new_full,
        "new_tensor": lambda like, data, **kwargs: elementwise.new_full(like, (), data, **kwargs),
        "unsqueeze": reductions.unsqueeze,
        "round": elementwise.round,
        "prelu": _of_whole_tensors("prelu", elementwise.prelu),
        "rsub": elementwise.rsub,
        "masked_fill": elementwise.masked_fill,
        "__getitem__": lambda tensor, index: trace_of((index,)).subscript(tensor, index),
        "index": lambda tensor, indices: trace_of(indices).subscript(tensor, tuple(indices)),
        "__neg__": table["neg"],
        "__abs__": table["abs"],
        "__invert__": table["bitwise_not"],
    }


def _where(value: Any, condition: Any, other: Any) -> Any:
    return elementwise.where(condition, value, other)


_where_method = honouring_autocast(torch.Tensor.where, _where)


def _as_called(name: str, function: Any) -> Operation:
    """The operation, where it stands for this spelling of it in PyTorch."""
    operation = _TABLE[name]
    if name not in _NEVER_CAST:
        return honouring_autocast(function, operation)
    if isinstance(operation, functools.partial):
        # Only a plain function binds as a method.
        return lambda *args, **kwargs: operation(*args, **kwargs)
    return operation


def _find(function: Any) -> Operation:
    name = function.__name__
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        name = ".".join(str(function).split(".")[:2]).removeprefix("aten.")
    elif function is torch.Tensor.where:
        return _where_method
    elif not (getattr(function, "__module__", None) or "torch").startswith("torch"):
        raise untraceable(name)
    is_functional = getattr(function, "__module__", None) == "torch.nn.functional"
    is_other = name in _FUNCTIONAL_ALONE.split() and not is_functional
    # The method `unfold` is not the function, which gathers an image's patches.
    if name not in _TABLE or is_other or (name == "unfold" and is_functional):
        raise untraceable(name)
    return _as_called(name, function)


def _torch_function(
    _: type, function: Any, types: Any, args: Sequence[Any], kwargs: Any = None
) -> Any:
    operation = _TABLE.get(function)
    if operation is None:
        operation = _TABLE[function] = _find(function)
    return operation(*args, **kwargs) if kwargs else operation(*args)


def _missing(name: str) -> property:
    """One for each name, because a __getattr__ would slow the access to every attribute."""

    def get(value: Symbolic) -> Any:
        if type(value) is not Value:
            raise untraceable(name)
        return value.trace.attribute(value, name)

    return property(get)


def named(name: str) -> Operation | None:
    """What traces PyTorch's public function or method of this name."""
    return _TABLE.get(name)


def names() -> list[str]:
    return [name for name in _TABLE if isinstance(name, str)]


def register(function: Any, operation: Operation) -> None:
    """Says what `function` does when it is given a traced value."""
    _TABLE[function] = operation


def _install() -> None:
    _TABLE.update(_call_operations())
    _TABLE.update({alias: _TABLE[name] for alias, name in _pairs(_ALIASES, "=")})
    for name, symbol in _pairs(_OPERATORS + _COMPARISONS, ":"):
        operation = elementwise.infix(symbol, getattr(operator, f"__{name}__"))
        _TABLE[f"__{name}__"], _TABLE[f"__r{name}__"] = operation, _reflected(operation)
        if f"{name}:{symbol}" in _OPERATORS:
            setattr(Symbolic, f"__i{name}__", elementwise.in_place(symbol, operation))
    _TABLE["__rtruediv__"] = _divided_into
    for name in _TABLE:
        if hasattr(torch.Tensor, name) and name not in ("__getitem__", "index"):
            setattr(Symbolic, name, _as_called(name, getattr(torch.Tensor, name)))
    Symbolic.where = _where_method  # type: ignore[attr-defined]
    Symbolic.__torch_function__ = classmethod(_torch_function)  # type: ignore[attr-defined]
    for name in dir(torch.Tensor):
        if not name.startswith("_") and not hasattr(Symbolic, name):
            setattr(Symbolic, name, _missing(name))
    _TABLE["approx.tanh"] = _trace_tanh


_install()
