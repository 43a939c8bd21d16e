"""The reductions of traced values, and the layers that are made of them."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

import torch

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


def logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Any:
    if not input.dtype.is_floating_point:
        input = cast(input, torch.get_default_dtype())
    value = widened(input)

    def shift(keep: bool) -> Any:
        # An empty row has no maximum, and needs none.
        if not input.numel():
            return 0
        most = value.amax(dim, keep)
        return where(most.isinf(), 0, most)

    total = (value - shift(True)).exp().sum(dim, keepdim)
    return narrowed(total.log() + shift(keepdim), input.dtype)


def softmax(
    input: Any, dim: Any = None, dtype: Any = None, *, log: bool = False, _stacklevel: int = 0
) -> Any:
    if dim is None:
        # PyTorch's old rule.
        dim = 0 if input.ndim in (0, 1, 3) else 1
    input = input if dtype is None else cast(input, dtype)
    _require_floats("softmax", input)
    if not input.numel():
        return clone(input)
    value = widened(input)
    shifted = value - value.amax(dim, keepdim=True)
    total = (powers := shifted.exp()).sum(dim, keepdim=True)
    return narrowed(shifted - total.log() if log else powers / total, input.dtype)


def _require_floats(name: str, value: Any) -> None:
    if not value.dtype.is_floating_point:
        raise refusal(f"`{name}` needs floats, not {value.dtype}; call .float() first")


def _normalize(input: Any, shape: Any, weight: Any, bias: Any, eps: Any, centre: bool) -> Any:
    shape = (shape,) if isinstance(shape, int) else shape
    if tuple(input.shape[-len(shape) :]) != tuple(shape):
        raise refusal(f"shape {list(input.shape)} does not end in {list(shape)}")
    _require_floats("layer_norm" if centre else "rms_norm", input)
    dims = tuple(range(-len(shape), 0))
    value = widened(symbolic(trace_of((input, weight, bias)), input))
    if centre and input.numel():
        # Eager finds the mean without a sum, so that of equal elements is exact, however large.
        value = value - value.mean(dims, True).clamp(value.amin(dims, True), value.amax(dims, True))
    if eps is None:
        eps = torch.finfo(value.dtype).eps
    if centre or input.dtype is torch.float16 or not (isinstance(eps, float) and eps > 0):
        mean_square = value.square().mean(dims, True)
    else:
        # On a GPU, eager's mean can be finite where the sum is not. `eps` hides what underflows.
        mean_square = (value * (value * (1 / max(math.prod(shape), 1)))).sum(dims, True)
    value = value * (mean_square + eps).rsqrt()
    value = value if weight is None else value * weight
    return narrowed(value if bias is None else value + bias, input.dtype)


def layer_norm(
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    *_: Any,
) -> Any:
    return _normalize(input, normalized_shape, weight, bias, eps, centre=True)


def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    return _normalize(input, normalized_shape, weight, None, eps, centre=False)
