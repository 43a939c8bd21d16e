"""ATen's operators as values.

A rule takes a Builder and every argument of the operator's schema, in order, with views for
tensors. It gives a view for each result, which is then cast and laid out as PyTorch's would be.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._tracing.trace import dtype_name
from .sizes import Size, Sizes, contiguous, quotient
from .values import Builder, Kind, Unsupported, View, cast_text, literal

Rule = Callable[..., Any]

# By an operator's name, or by its name and overload.
RULES: dict[str, Rule] = {}

# The language has these under ATen's names, with ATen's parameters.
_SAME = """
    add sub mul div true_divide floor_divide remainder fmod pow neg abs sign copysign reciprocal
    lerp minimum maximum clamp clamp_min clamp_max floor ceil trunc round.default frac sqrt rsqrt
    hypot exp exp2 expm1 log log2 log10 log1p logaddexp erf erfc sin cos tan asin acos atan atan2
    sinh cosh tanh asinh acosh atanh sigmoid silu gelu mish relu leaky_relu elu celu softplus
    hardtanh hardsigmoid hardswish threshold hardshrink softshrink bitwise_and bitwise_or
    bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift
"""
# These give a bool, from arguments of any dtypes.
_TESTS = "isnan isinf signbit logical_and logical_or logical_xor logical_not"
_FORMULAS = {
    "rsub": "sub({1}, {0}, {2})",
    "sgn": "sign({0})",
    "max.other": "maximum({0}, {1})",
    "min.other": "minimum({0}, {1})",
    "__lshift__": "{0} << {1}",
    "__rshift__": "{0} >> {1}",
    "_prelu_kernel": "prelu({0}, {1})",
    "addcmul": "{0} + {3} * {1} * {2}",
    "addcdiv": "{0} + {3} * ({1} / {2})",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "silu_backward": "{0} * sigmoid({1}) * (1 + {1} * (1 - sigmoid({1})))",
    "native_dropout_backward": "{0} * {1} * {2}",
}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _call(name: str, args: Sequence[Any]) -> str:
    return f"{name}({', '.join(f'{{{at}}}' for at in range(len(args)))})"


def _formula(text: str, b: Builder, *args: Any) -> View:
    if not b.dtype.is_floating_point and float in map(type, args):
        raise Unsupported("it gives integers, but takes a float")
    return b.result(text, *(b.cast(arg, b.dtype) for arg in args))


def _same(name: str, b: Builder, *args: Any) -> View:
    if name == "abs" and b.dtype == torch.bool:
        return b.result("{0}", *args)
    if name in ("remainder", "fmod") and b.dtype != b.wide:
        # Eager rounds a number to 16 bits too, and the quotient multiplies that difference.
        return b.result(f"{name}({cast_text('{0}', b.dtype)}, {cast_text('{1}', b.dtype)})", *args)
    if name in ("add", "sub") and type(args[2]) is int and args[2] == 1:
        args = args[:2]
    if name in ("add", "sub", "mul", "div") and len(args) == 2:
        # Eager multiplies a float16 tensor by a 0-d 65536.0 without rounding that to infinity.
        args = tuple(b.cast(x, b.wide if _is_scalar_beside(b, x) else b.dtype) for x in args)
        return b.result(_call(name, args), *args)
    return _formula(_call(name, args), b, *args)


def _is_scalar_beside(b: Builder, x: Any) -> bool:
    return type(x) is View and not x.sizes and x.dtype != b.dtype


def _test(name: str, b: Builder, *args: Any) -> View:
    return b.result(_call(name, args), *args)


def _compare(name: str, b: Builder, left: View, right: Any) -> View:
    common = left.dtype
    if type(right) is View and right.dtype != common and right.value.kind is not Kind.NUMBER:
        examples: Any = b.origin.args
        common = torch.result_type(*(each.meta["val"] for each in examples))
    return b.result(f"{name}({{0}}, {{1}})", b.cast(left, common), b.cast(right, common))


@_rule("where.self")
def _where(b: Builder, condition: View, chosen: Any, other: Any) -> View:
    text = f"where({{0}}, {cast_text('{1}', b.dtype)}, {cast_text('{2}', b.dtype)})"
    if all(type(x) is View and x.dtype == b.dtype and x.sizes for x in (chosen, other)):
        text = "where({0}, {1}, {2})"
    return b.result(text, condition, chosen, other)


@_rule("masked_fill")
def _masked_fill(b: Builder, x: View, mask: View, fill: Any) -> View:
    return b.result(f"where({{0}}, {cast_text('{1}', b.dtype)}, {{2}})", mask, _fits(b, fill), x)


@_rule("log_sigmoid_forward")
def _log_sigmoid(b: Builder, x: View) -> Any:
    """The second result is what PyTorch's gradient wants on a CPU."""
    return b.result("logsigmoid({0})", x), b.result("exp(-abs({0}))", x)


@_rule("threshold_backward")
def _threshold_backward(b: Builder, grad: View, x: View, threshold: Any) -> View:
    if type(threshold) not in (int, float) or threshold != 0:
        raise Unsupported("its threshold is not 0")
    return _formula("where({1} <= 0, 0, {0})", b, grad, x)


@_rule("gelu_backward")
def _gelu_backward(b: Builder, grad: View, x: View, approximate: str) -> View:
    grad, x = b.cast(grad, b.wide), b.cast(x, b.wide)
    if approximate == "none":
        slope = "0.5 * (1 + erf({1} * {2})) + {1} * exp(-0.5 * {1} * {1}) * {3}"
        return b.compute(f"{{0}} * ({slope})", grad, x, 0.5**0.5, (2 * math.pi) ** -0.5)
    # This form of gelu is x * sigmoid(u), for a cubic u.
    scale = 2 * (2 / math.pi) ** 0.5
    gate = b.compute("sigmoid({1} * {0} * (1 + 0.044715 * {0} * {0}))", x, scale)
    slope = "{2} + {1} * {2} * (1 - {2}) * {3} * (1 + 0.134145 * {1} * {1})"
    return b.compute(f"{{0}} * ({slope})", grad, x, gate, scale)


@_rule("convert_element_type")
def _convert(b: Builder, x: View, _: Any) -> View:
    """Only PyTorch's and kcd's rewrites have this. What it narrows is a result, not a cast."""
    if x.dtype == b.wide != b.dtype:
        return b.result(f'cast({{0}}, {dtype_name(b.dtype)}, rounding="late")', x)
    copy: View = _copy(b, x)
    return copy


@_rule("clone _to_copy lift_fresh_copy")
def _copy(b: Builder, x: View, *_: Any) -> View:
    return b.result("{0}" if x.dtype == b.dtype else cast_text("{0}", b.dtype), x)


@_rule("copy")
def _copy_from(b: Builder, _: View, source: View, non_blocking: bool) -> View:
    return b.result(cast_text("{0}", b.dtype), source)


def _fits(b: Builder, number: Any) -> Any:
    """PyTorch raises an error for most of these, where a cast would wrap or overflow."""
    if type(number) in (int, float) and b.dtype != torch.bool:
        real = b.dtype.is_floating_point
        limits: Any = torch.finfo(b.dtype) if real else torch.iinfo(b.dtype)
        if not limits.min <= number <= limits.max and (not real or math.isfinite(number)):
            raise Unsupported("its number does not fit the dtype")
    return number


def _fill(position: int | None, constant: int, b: Builder, *args: Any) -> View:
    number = constant if position is None else args[position]
    return b.result(cast_text("{0}", b.dtype), _fits(b, number))


@_rule("arange")
def _arange(b: Builder, *args: Any) -> View:
    bounds = args[:-4]
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if any(type(each) in (float, View) for each in bounds):
        raise Unsupported("its bounds are not integers")
    return b.result(cast_text("{0} + {1} * {2}", b.dtype), start, step, b.coordinate(b.sizes, 0))


def _pieces(b: Builder, dim: int, length: Size, pieces: dict[int, View]) -> View:
    """The result cut along `dim` into equal pieces, of which those that are not given are 0.

    Every piece is read for each of them. That costs only cache hits, and needs no masked loads.
    """
    count = quotient(b.sizes[dim], length)
    if count is None:
        raise Unsupported("its pieces differ in size")
    sizes = (*b.sizes[:dim], count, length, *b.sizes[dim + 1 :])
    text = "0"
    for at, number in enumerate(pieces, 1):
        first_of_all = at == 1 and len(pieces) == count
        text = f"{{{at}}}" if first_of_all else f"where({{0}} == {number}, {{{at}}}, {text})"
    views = [b.cast(piece, b.dtype).unsqueeze(dim) for piece in pieces.values()]
    if b.dtype == torch.bool:
        text = cast_text(text, b.dtype)
    layout = sizes, contiguous(sizes)
    joined = b.compute(text, b.coordinate(sizes, dim), *views, dtype=b.dtype, layout=layout)
    return View(joined.value, b.sizes, contiguous(b.sizes), 0)


@_rule("cat.default")
def _cat(b: Builder, pieces: list[View], dim: int) -> View:
    pieces = [piece for piece in pieces if 0 not in piece.sizes]
    if len(pieces) > 4:
        raise Unsupported("it has more than 4 pieces")
    if any(piece.sizes != pieces[0].sizes for piece in pieces):
        raise Unsupported("its pieces differ in size")
    dim %= len(b.sizes)
    return _pieces(b, dim, pieces[0].sizes[dim], dict(enumerate(pieces)))


@_rule("slice_backward")
def _slice_backward(
    b: Builder, grad: View, _: Any, dim: int, start: Any, end: Any, step: Any
) -> View:
    dim %= len(b.sizes)
    length = grad.sizes[dim]
    aligned = type(start) is int and start >= 0 and step == 1
    number = (start and quotient(start, length)) if aligned else None
    if type(number) is not int:
        raise Unsupported("its pieces differ in size")
    return _pieces(b, dim, length, {number: grad})


def _dims(x: View, dims: Any) -> list[int]:
    """None or no dimensions means all."""
    rank = len(x.sizes)
    dims = [dims] if type(dims) is int else dims or range(rank)
    return sorted(dim % rank for dim in dims) if rank else []


def _shaped(view: View, dims: Sequence[int], keepdim: bool) -> View:
    return view if keepdim else view.squeeze(dims)


def _accumulate(name: str, b: Builder, x: View, *args: Any) -> View:
    dims, keepdim = (_dims(x, args[0]), args[1]) if len(args) > 1 else (_dims(x, None), False)
    x = b.cast(b.cast(x, b.dtype), b.wide if b.dtype.is_floating_point else torch.int64)
    return _shaped(b.fold(f"{name}({{0}})", x, dims), dims, keepdim)


def _extreme(name: str, b: Builder, x: View, dims: Any = None, keepdim: bool = False) -> View:
    dims = _dims(x, dims)
    return _shaped(b.fold(f"{name}({{0}})", x, dims, b.dtype), dims, keepdim)


def _truth(name: str, b: Builder, x: View, dims: Any = None, keepdim: bool = False) -> View:
    dims = [] if dims == [] else _dims(x, dims)
    return _shaped(b.fold(f"{name}({{0}})", b.cast(x, torch.bool), dims), dims, keepdim)


def _spread(name: str, b: Builder, x: View, dims: Any, correction: Any, keepdim: bool) -> Any:
    x, dims = b.cast(x, b.wide), _dims(x, dims)
    text = f"var({{0}}, correction={literal(1 if correction is None else correction)})"
    spread = b.fold(text, x, dims)
    spread = _shaped(b.compute("sqrt({0})", spread) if "std" in name else spread, dims, keepdim)
    return (spread, _shaped(b.fold("mean({0})", x, dims), dims, keepdim)) if "_" in name else spread


@_rule("logsumexp.default")
def _logsumexp(b: Builder, x: View, dims: Any, keepdim: bool) -> View:
    x, dims = b.cast(x, b.wide), _dims(x, dims)
    shift = b.compute("where(isinf({0}), 0, {0})", b.fold("amax({0})", x, dims))
    total = b.fold("sum({0})", b.compute("exp({0} - {1})", x, shift), dims)
    return _shaped(b.compute("log({0}) + {1}", total, shift), dims, keepdim)


def _softmax(text: str, b: Builder, x: View, dim: int, _: Any) -> View:
    x, dims = b.cast(x, b.wide), _dims(x, dim)
    most = b.fold("amax({0})", x, dims)
    shifted = b.compute("{0} - {1}", x, most)
    total = b.fold("sum({0})", b.compute("exp({0})", shifted), dims)
    return b.compute(text, shifted, total, most)


@_rule("_softmax_backward_data")
def _softmax_backward(b: Builder, grad: View, out: View, dim: int, _: Any) -> View:
    grad, out = b.cast(grad, b.wide), b.cast(out, b.wide)
    total = b.fold("sum({0})", b.compute("{0} * {1}", grad, out), _dims(out, dim))
    return b.compute("{1} * ({0} - {2})", grad, out, total)


@_rule("_log_softmax_backward_data")
def _log_softmax_backward(b: Builder, grad: View, out: View, dim: int, _: Any) -> View:
    grad, out = b.cast(grad, b.wide), b.cast(out, b.wide)
    return b.compute("{0} - exp({1}) * {2}", grad, out, b.fold("sum({0})", grad, _dims(out, dim)))


def _affine(b: Builder, x: View, weight: View | None, bias: View | None = None) -> View:
    x = x if weight is None else b.compute("{0} * {1}", x, b.cast(weight, b.wide))
    return x if bias is None else b.compute("{0} + {1}", x, b.cast(bias, b.wide))


def _last(x: View, shape: Sizes) -> range:
    return range(len(x.sizes) - len(shape), len(x.sizes))


@_rule("native_layer_norm")
def _layer_norm(b: Builder, x: View, shape: Any, weight: Any, bias: Any, eps: Any) -> Any:
    x, dims = b.cast(x, b.wide), _last(x, shape)
    mean = b.fold("mean({0})", x, dims)
    scale = b.compute("rsqrt({0} + {1})", b.fold("var({0}, correction=0)", x, dims), eps)
    return _affine(b, b.compute("({0} - {1}) * {2}", x, mean, scale), weight, bias), mean, scale


@_rule("_fused_rms_norm")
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


@_rule("native_layer_norm_backward")
def _layer_norm_backward(b: Builder, *args: Any) -> Any:
    return _norm_gradients(b, *args[:6])


@_rule("_fused_rms_norm_backward")
def _rms_norm_backward(b: Builder, grad: View, x: View, shape: Any, *args: Any) -> Any:
    return _norm_gradients(b, grad, x, shape, None, *args[:2])[:2]


def _install() -> None:
    def add(names: str, rule: Rule, *bound: Any) -> None:
        for name in names.split():
            RULES[name] = functools.partial(rule, *bound or [name.partition(".")[0]])

    add(_SAME, _same)
    add(_TESTS, _test)
    add("eq ne lt le gt ge", _compare)
    for name, text in _FORMULAS.items():
        add(name, _formula, text)
    add("zeros zeros_like new_zeros zero", _fill, None, 0)
    add("ones ones_like new_ones", _fill, None, 1)
    add("scalar_tensor", _fill, 0, 0)
    add("full full_like fill", _fill, 1, 0)
    add("new_full", _fill, 2, 0)
    add("sum mean prod", _accumulate)
    add("amax amin argmax argmin", _extreme)
    add("max.default", _extreme, "amax")
    add("min.default", _extreme, "amin")
    add("any all", _truth)
    add("var.correction std.correction var_mean.correction std_mean.correction", _spread)
    add("_softmax", _softmax, "exp({0}) / {1}")
    add("_safe_softmax", _softmax, "where({2} == -inf, 0, exp({0}) / {1})")
    add("_log_softmax", _softmax, "{0} - log({1})")


_install()
