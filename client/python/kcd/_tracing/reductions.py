"""The reductions of traced values."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch

from . import norms, views
from .casts import NARROW, cast, clone, narrowed, symbolic, trace_of, widened
from .elementwise import FUNCTIONS, Operation, where
from .sources import refusal
from .values import Value, Vector, untraceable


def _along(vector: Vector, dim: int, function: Operation) -> Any:
    """Applies `function` to each Vector whose first dimension is `dim`."""
    if dim == 0:
        return function(vector)
    return Vector(vector.trace, [_along(each, dim - 1, function) for each in vector.items])


def unsqueeze(value: Any, dim: int) -> Any:
    if type(value) is Value:
        return value.trace.unsqueeze(value, dim)
    return _along(value, dim % (value.ndim + 1), lambda each: Vector(value.trace, [each]))


def _fold(name: str, vector: Vector, dim: Any, keepdim: bool) -> Any:
    """A reduction of a short row, unrolled."""
    steps = {"any": "logical_or", "all": "logical_and", "amax": "maximum", "amin": "minimum"}
    step = (steps | {"sum": "add", "mean": "add", "prod": "mul"}).get(name)
    if step is None:
        raise untraceable(name)
    result = widened(vector)
    if name in ("any", "all") and vector.dtype != torch.bool:
        result = cast(vector, torch.bool)
    elif step in ("add", "mul") and not vector.dtype.is_floating_point:
        result = cast(vector, torch.int64)

    def combine(row: Vector) -> Any:
        total = clone(functools.reduce(FUNCTIONS[step], row.items))
        total = total / len(row.items) if name == "mean" else total
        return Vector(row.trace, [total]) if keepdim else total

    dims = range(vector.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    for each in sorted((range(vector.ndim)[each] for each in dims), reverse=True):
        result = _along(result, each, combine)
    return narrowed(result, vector.dtype) if result.dtype.is_floating_point else result


def reduce(
    name: str, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, **more: Any
) -> Any:
    dim, keepdim = more.pop("axis", dim), more.pop("keepdims", keepdim)
    if isinstance(dim, numbers.Integral):
        dim = int(dim)
    elif dim is not None and len(dim) == 0 and name in ("any", "all"):
        raise refusal(f"`{name}` over no dimensions reduces nothing; name some, or leave `dim` out")
    correction = more.pop("correction", 1)
    if more.get("out", True) is None:
        del more["out"]
    if more:
        raise untraceable(f"{name}({next(iter(more))}=...)")
    if name == "mean" and dtype in NARROW and input.device.type == "cpu":
        # Only here does eager skip rounding the terms to a narrower dtype.
        value = cast(input, torch.float32)
    else:
        value = input if dtype is None else cast(input, dtype)
    if isinstance(value, Vector):
        total = _fold(name, value, dim, keepdim)
    else:
        total = value.trace.reduce(name, value, dim, keepdim, correction)
    return total if dtype is None else cast(total, dtype)


def spread(
    name: str, input: Any, dim: Any = None, unbiased: Any = None, keepdim: bool = False, **more: Any
) -> Any:
    """`var` or `std`."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if more.get("correction") is None:
        more["correction"] = 1 if unbiased is None else int(unbiased)
    return reduce(name, input, dim, keepdim, **more)


def spread_and_mean(name: str, input: Any, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`var_mean` or `std_mean`. That of a norm, with no correction, reads its input once."""
    x, dims = widened(input), () if dim is None or isinstance(dim, bool) else dim
    dims = [*map(int, dims)] if isinstance(dims, Sequence) else [int(dims)]

    def statistic(function: str) -> Any:
        found = x.trace.reduce(function, x, dims, True, None)
        return narrowed(found, input.dtype)

    if name == "var" and kwargs == {"correction": 0, "keepdim": True} and not args:
        return statistic("norm_var"), statistic("norm_mean")
    result = spread(name, input, dim, *args, **kwargs)
    return result, statistic("norm_mean").reshape(result.shape)


def cumsum(input: Any, dim: int, *, dtype: Any = None) -> Any:
    x = cast(input, dtype or (input.dtype if input.dtype.is_floating_point else torch.int64))
    x.trace.folds = True
    if not x.ndim:
        return x
    return cast(views.moved(x, "cumsum", [str(views.dim_of(x, dim))], x.shape), x.dtype, late=True)


def vector_norm(
    x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    x = x if dtype is None else cast(x, dtype)
    if ord not in (1, 2, math.inf) or not x.dtype.is_floating_point:
        raise untraceable(f"vector_norm(ord={ord}) of {x.dtype}")
    if ord != 2:
        return reduce("sum" if ord == 1 else "amax", x.abs(), dim, keepdim)
    squares = widened(x).square().sum(dim, keepdim)
    # As in eager, a norm of 0 passes no gradient on.
    return narrowed(squares.where(squares != 0, 0).sqrt(), x.dtype)


def extreme(name: str, input: Any, *args: Any, **kwargs: Any) -> Any:
    """torch.max and torch.min, of two tensors or of all of one."""
    if not args and not kwargs:
        return reduce(f"a{name}", input)
    if "dim" in kwargs or (args and isinstance(args[0], numbers.Integral)):
        raise refusal(f"kcd cannot trace `{name}` along a dimension; use `a{name}`")
    return FUNCTIONS[f"{name}imum"](input, *args, **kwargs)


def dot(left: Any, right: Any) -> Any:
    if left.ndim != 1 or left.shape != right.shape:
        raise refusal("kcd can trace a dot product only of two rows of one length")
    trace = trace_of((left, right))
    terms = widened(symbolic(trace, left)) * widened(symbolic(trace, right))
    return narrowed(terms.sum(), torch.promote_types(left.dtype, right.dtype))


def unrolled_softmax(name: str, row: Vector, dim: Any, keepdim: bool = False) -> Any:
    """`softmax`, `log_softmax` or `logsumexp` in a mod, whose kernel has no folds."""
    if name != "logsumexp":
        return narrowed(getattr(norms, name)(row, dim), row.dtype)
    value = widened(row)
    most = value.amax(dim, True)
    most = where(most.isinf(), 0, most)
    total = (value - most).exp().sum(dim, True)
    return narrowed((total.log() + most).sum(dim, keepdim), row.dtype)
