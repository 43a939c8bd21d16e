"""The rules of reductions, and of the softmaxes and norms that are made of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .refusals import require_eager_takes
from .rules import Rules
from .sizes import Sizes
from .values import Builder, Unsupported, View, literal

RULES = Rules()


def _dims(x: View, dims: Any) -> list[int]:
    """None or no dimensions means all."""
    rank = len(x.sizes)
    dims = [dims] if type(dims) is int else dims or range(rank)
    return sorted(dim % rank for dim in dims) if rank else []


def _shaped(view: View, dims: Sequence[int], keepdim: bool) -> View:
    return view if keepdim else view.squeeze(dims)


def _accumulate(name: str, b: Builder, x: View, *args: Any) -> View:
    dims, keepdim = (_dims(x, args[0]), args[1]) if len(args) > 1 else (_dims(x, None), False)
    if not b.dtype.is_floating_point:
        x = b.cast(b.cast(x, b.dtype), torch.int64)
    elif name == "mean" and b.device.type == "cpu":
        # Only here does eager skip rounding the terms to a narrower `dtype`.
        x = b.cast(x, b.wide)
    else:
        x = b.cast(b.cast(x, b.dtype), b.wide)
    return _shaped(b.fold(f"{name}({{0}})", x, dims), dims, keepdim)


def _extreme(name: str, b: Builder, x: View, dims: Any = None, keepdim: bool = False) -> View:
    require_eager_takes(b.origin)
    dims = _dims(x, dims)
    return _shaped(b.fold(f"{name}({{0}})", x, dims, b.dtype), dims, keepdim)


def _truth(name: str, b: Builder, x: View, dims: Any = None, keepdim: bool = False) -> View:
    dims = [] if dims == [] else _dims(x, dims)
    return _shaped(b.fold(f"{name}({{0}})", b.cast(x, torch.bool), dims), dims, keepdim)


def _centre(b: Builder, x: View, dims: Sequence[int]) -> View:
    """The mean that comes with a variance, which eager finds without a sum.

    So it is finite for any finite elements, and is exact for equal ones. The variance's kernel has
    the plain sum and both bounds already.
    """
    safe = "where(isfinite(mean({0})), mean({0}), mean({0} * 2.0**-40) * 2.0**40)"
    return b.fold(f"clamp({safe}, amin({{0}}), amax({{0}}))", x, dims)


def _require_floats(x: View) -> None:
    if not x.dtype.is_floating_point:
        raise Unsupported("it takes only floats")


def _spread(name: str, b: Builder, x: View, dims: Any, correction: Any, keepdim: bool) -> Any:
    _require_floats(x)
    x, dims = b.cast(x, b.wide), _dims(x, dims)
    function, _, with_mean = name.partition("_")
    text = f"{function}({{0}}, correction={literal(1 if correction is None else correction)})"
    spread = _shaped(b.fold(text, x, dims), dims, keepdim)
    return (spread, _shaped(_centre(b, x, dims), dims, keepdim)) if with_mean else spread


@RULES.of("logsumexp.default")
def _logsumexp(b: Builder, x: View, dims: Any, keepdim: bool) -> View:
    x, dims = b.cast(b.cast(x, b.dtype), b.wide), _dims(x, dims)
    shift = b.compute("where(isinf({0}), 0, {0})", b.fold("amax({0})", x, dims))
    total = b.fold("sum({0})", b.compute("exp({0} - {1})", x, shift), dims)
    return _shaped(b.compute("log({0}) + {1}", total, shift), dims, keepdim)


def _softmax(text: str, b: Builder, x: View, dim: int, _: Any) -> View:
    _require_floats(x)
    x, dims = b.cast(x, b.wide), _dims(x, dim)
    most = b.fold("amax({0})", x, dims)
    shifted = b.compute("{0} - {1}", x, most)
    total = b.fold("sum({0})", b.compute("exp({0})", shifted), dims)
    return b.compute(text, shifted, total, most)


@RULES.of("_softmax_backward_data")
def _softmax_backward(b: Builder, grad: View, out: View, dim: int, _: Any) -> View:
    grad, out = b.cast(grad, b.wide), b.cast(out, b.wide)
    weighted = b.compute("{0} * {1}", grad, out)
    total = b.fold("sum({0})", weighted, _dims(out, dim))
    # The shorter out * (grad - total) can overflow where this does not.
    return b.compute("{0} - {1} * {2}", weighted, out, total)


@RULES.of("_log_softmax_backward_data")
def _log_softmax_backward(b: Builder, grad: View, out: View, dim: int, _: Any) -> View:
    grad, out = b.cast(grad, b.wide), b.cast(out, b.wide)
    return b.compute("{0} - exp({1}) * {2}", grad, out, b.fold("sum({0})", grad, _dims(out, dim)))


def _affine(b: Builder, x: View, weight: View | None, bias: View | None = None) -> View:
    x = x if weight is None else b.compute("{0} * {1}", x, b.cast(weight, b.wide))
    return x if bias is None else b.compute("{0} + {1}", x, b.cast(bias, b.wide))


def _last(x: View, shape: Sizes) -> range:
    return range(len(x.sizes) - len(shape), len(x.sizes))


@RULES.of("native_layer_norm")
def _layer_norm(b: Builder, x: View, shape: Any, weight: Any, bias: Any, eps: Any) -> Any:
    _require_floats(x)
    dtypes = {each.dtype for each in (weight, bias) if each is not None} or {x.dtype}
    if dtypes != {x.dtype} and (b.device.type, dtypes) != ("cpu", {b.wide}):
        raise Unsupported("its weight or bias has another dtype than its input")
    x, dims = b.cast(x, b.wide), _last(x, shape)
    mean = _centre(b, x, dims)
    scale = b.compute("rsqrt({0} + {1})", b.fold("var({0}, correction=0)", x, dims), eps)
    return _affine(b, b.compute("({0} - {1}) * {2}", x, mean, scale), weight, bias), mean, scale


@RULES.of("_fused_rms_norm")
def _rms_norm(b: Builder, x: View, shape: Any, weight: Any, eps: Any) -> Any:
    x, eps = b.cast(x, b.wide), torch.finfo(b.wide).eps if eps is None else eps
    mean = b.fold("mean({0})", b.compute("{0} * {0}", x), _last(x, shape))
    scale = b.compute("rsqrt({0} + {1})", mean, eps)
    return _affine(b, b.compute("{0} * {1}", x, scale), weight), scale


def _norm_gradients(
    b: Builder, grad: View, x: View, shape: Any, mean: Any, scale: View, weight: Any
) -> list[View]:
    """Those of the input, the weight and the bias. Without a mean, it is an RMS norm."""
    grad, x, scale, dims = *(b.cast(each, b.wide) for each in (grad, x, scale)), _last(x, shape)
    normal = b.compute("({0} - {1}) * {2}", x, 0 if mean is None else b.cast(mean, b.wide), scale)
    inner = _affine(b, grad, weight)
    along = b.fold("mean({0})", b.compute("{0} * {1}", inner, normal), dims)
    level = 0 if mean is None else b.fold("mean({0})", inner, dims)
    rows = range(dims.start)
    return [
        b.compute("({0} - {1} - {2} * {3}) * {4}", inner, level, normal, along, scale),
        b.fold("sum({0})", b.compute("{0} * {1}", grad, normal), rows).squeeze(rows),
        b.fold("sum({0})", grad, rows).squeeze(rows),
    ]


@RULES.of("native_layer_norm_backward")
def _layer_norm_backward(b: Builder, *args: Any) -> Any:
    return _norm_gradients(b, *args[:6])


@RULES.of("_fused_rms_norm_backward")
def _rms_norm_backward(b: Builder, grad: View, x: View, shape: Any, *args: Any) -> Any:
    return _norm_gradients(b, grad, x, shape, None, *args[:2])[:2]


RULES.add("sum mean prod", _accumulate)
RULES.add("amax amin argmax argmin", _extreme)
RULES.add("max.default", _extreme, "amax")
RULES.add("min.default", _extreme, "amin")
RULES.add("any all", _truth)
RULES.add("var.correction std.correction var_mean.correction std_mean.correction", _spread)
RULES.add("_softmax", _softmax, "exp({0}) / {1}")
RULES.add("_safe_softmax", _softmax, "where({2} == -inf, 0, exp({0}) / {1})")
RULES.add("_log_softmax", _softmax, "{0} - log({1})")
