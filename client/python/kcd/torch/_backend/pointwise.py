"""The rules of arithmetic, comparisons and activations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import SymFloat, SymInt
from torch.fx.node import map_arg

from .refusals import is_exactly, require_eager_takes, require_fit
from .rules import Rules
from .values import Builder, Unsupported, View, cast_text, is_number

RULES = Rules()

# The language has these under ATen's names, with ATen's parameters.
_SAME = """
    remainder fmod pow reciprocal lerp sqrt rsqrt hypot exp exp2 expm1 log log2 log10 log1p
    logaddexp erf erfc sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh sigmoid
    silu gelu mish leaky_relu elu celu softplus hardsigmoid hardswish bitwise_and bitwise_or
    bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift
"""
# So it has these, whose results fit any dtype that their arguments fit.
_EXACT = "neg abs sign copysign minimum maximum floor ceil trunc round.default frac relu"
# And these, whose numbers eager converts to the tensor's dtype.
_BOUNDED = "clamp clamp_min clamp_max hardtanh"
# These give a bool, from arguments of any dtypes.
_TESTS = "eq ne lt le gt ge isnan isinf signbit logical_and logical_or logical_xor logical_not"
_FORMULAS = {
    "__lshift__": "{0} << {1}",
    "__rshift__": "{0} >> {1}",
    "_prelu_kernel": "prelu({0}, {1})",
}
# Each is one operation of several steps.
_GRADIENTS = {
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "silu_backward": "{0} * sigmoid({1}) * (1 + {1} * (1 - sigmoid({1})))",
    "native_dropout_backward": "{0} * {1} * {2}",
}


def _call(name: str, args: Sequence[Any]) -> str:
    return f"{name}({', '.join(f'{{{at}}}' for at in range(len(args)))})"


def _formula(text: str, b: Builder, *args: Any, exact: bool = False) -> View:
    require_eager_takes(b.origin)
    if not b.dtype.is_floating_point and float in map(type, args):
        raise Unsupported("it gives integers, but takes a float")
    exact = exact and all(type(arg) is View and not is_number(arg) for arg in args)
    return (b.exact if exact else b.result)(text, *(b.cast(arg, b.dtype) for arg in args))


def _gradient(text: str, b: Builder, *args: Any) -> View:
    require_eager_takes(b.origin)
    return b.result(text, *(b.cast(arg, b.wide) for arg in args))


def _same(name: str, b: Builder, *args: Any) -> View:
    if name in ("remainder", "fmod"):
        # Eager rounds a number to 16 bits too, and the quotient multiplies that difference.
        args = tuple(_rounded(b, arg) for arg in args)
    return _formula(_call(name, args), b, *args)


def _exact(name: str, b: Builder, *args: Any) -> View:
    text = "{0}" if name == "abs" and b.dtype == torch.bool else _call(name, args)
    return _formula(text, b, *args, exact=True)


def _bounded(name: str, b: Builder, x: View, *bounds: Any) -> View:
    for bound in bounds:
        if is_number(bound):
            require_fit(bound, b.dtype)
    return _same(name, b, x, *bounds)


def _cut_off(name: str, b: Builder, x: View, limit: Any, *rest: Any) -> View:
    """Whether eager rounds the limit to 16 bits depends on its device and its version."""
    if b.dtype != b.wide and not is_exactly(limit, b.dtype):
        raise Unsupported("its limit lies between two numbers of the dtype")
    return _bounded(name, b, x, limit, *rest)


def _rounded(b: Builder, x: Any) -> Any:
    """An operand in the result's dtype, even if it is a number."""
    if is_number(x) and b.dtype != b.wide:
        return b.compute(cast_text("{0}", b.dtype), x, dtype=b.dtype)
    return b.cast(x, b.dtype)


def _is_cpu_scalar(b: Builder, x: Any) -> bool:
    """Whether it is a number, or a 0-d tensor on the CPU that a GPU's kernel takes as one."""
    return is_number(x) or (x.value.origin is b.origin and not x.sizes)


def _is_single(x: Any) -> bool:
    return is_number(x) or all(size == 1 for size in x.sizes)


def _operands(b: Builder, x: Any, y: Any, unrounded: tuple[bool, bool]) -> list[Any]:
    """Those of a 16-bit operator, which eager rounds to the result's dtype unless told here.

    So a float16 tensor can be multiplied by 65536.0 without that becoming infinite.
    """
    pairs = [
        (each, keep and (is_number(each) or each.dtype != b.dtype))
        for each, keep in zip((x, y), unrounded, strict=True)
    ]
    operands = [each if keep else _rounded(b, each) for each, keep in pairs]
    # The language may round whatever meets a 16-bit tensor.
    widen = any(keep for _, keep in pairs)
    return [b.cast(each, b.wide) for each in operands] if widen else operands


def _add(name: str, b: Builder, x: Any, y: Any, alpha: Any) -> View:
    require_eager_takes(b.origin)
    if name == "rsub":
        name, x, y = "sub", y, x
    on_gpu = b.device.type == "cuda"
    x, y = _operands(b, x, y, (on_gpu and _is_cpu_scalar(b, x), on_gpu and _is_cpu_scalar(b, y)))
    if type(alpha) is int and alpha == 1:
        return b.result(f"{name}({{0}}, {{1}})", x, y)
    if not b.dtype.is_floating_point:
        require_fit(alpha, b.dtype)
        return b.result(f"{name}({{0}}, {{1}}, {{2}})", x, y, alpha)
    return _sum_with_product(b, x, alpha if on_gpu else _rounded(b, alpha), y, name)


def _sum_with_product(b: Builder, x: Any, left: Any, right: Any, name: str = "add") -> View:
    """As one operation, whose product may overflow by as much as the sum takes back."""
    first, factor, second = (cast_text(f"{{{at}}}", b.wide) for at in range(3))
    return b.result(f"{name}({first}, {second}, {factor})", x, left, right)


def _keeps_factor(b: Builder, y: Any) -> bool:
    """Whether eager leaves the second operand of a product or a quotient unrounded."""
    return _is_cpu_scalar(b, y) if b.device.type == "cuda" else _is_single(y)


@RULES.of("mul")
def _mul(b: Builder, x: Any, y: Any) -> View:
    require_eager_takes(b.origin)
    keeps_x = b.device.type == "cuda" and _is_cpu_scalar(b, x)
    return b.result("mul({0}, {1})", *_operands(b, x, y, (keeps_x, _keeps_factor(b, y))))


@RULES.of("div true_divide")
def _div(b: Builder, x: Any, y: Any, mode: str | None = None) -> View:
    require_eager_takes(b.origin)
    keeps_y = _keeps_factor(b, y)
    x, y = _operands(b, x, y, (False, keeps_y))
    if mode == "trunc" and b.dtype != b.wide:
        # Eager rounds the quotient of two tensors first, which can carry it to the next integer.
        return b.result(f"trunc({cast_text('{0} / {1}', b.wide if keeps_y else b.dtype)})", x, y)
    return b.result("div({0}, {1}, {2})", x, y, mode) if mode else b.result("div({0}, {1})", x, y)


@RULES.of("floor_divide")
def _floor_divide(b: Builder, x: Any, y: Any) -> Any:
    return _div(b, x, y, "floor")


@RULES.of("addcmul")
def _addcmul(b: Builder, x: View, left: View, right: View, factor: Any) -> View:
    if not b.dtype.is_floating_point:
        require_fit(factor, b.dtype)
        return _formula("{0} + {3} * {1} * {2}", b, x, left, right, factor)
    x, left, right = _widened(b, x, left, right)
    if type(factor) in (int, float) and factor == 1:
        return _sum_with_product(b, x, left, right)
    # Each device multiplies in its own order, and so overflows for other arguments.
    if b.device.type == "cuda":
        return _sum_with_product(b, x, factor, b.compute("{0} * {1}", left, right))
    return _sum_with_product(b, x, b.compute("{0} * {1}", factor, left), right)


@RULES.of("addcdiv")
def _addcdiv(b: Builder, x: View, left: View, right: View, factor: Any) -> View:
    x, left, right = _widened(b, x, left, right)
    if b.device.type == "cuda":
        return _sum_with_product(b, x, factor, b.compute("{0} / {1}", left, right))
    return b.result("{0} + {3} * {1} / {2}", x, left, right, factor)


def _widened(b: Builder, *tensors: View) -> list[View]:
    require_eager_takes(b.origin)
    return [b.cast(x if _is_cpu_scalar(b, x) else b.cast(x, b.dtype), b.wide) for x in tensors]


def _test(name: str, b: Builder, *args: Any) -> View:
    """Eager converts two arguments to their common dtype, which may be the default one."""
    require_eager_takes(b.origin)
    if len(args) == 2:
        examples: Any = map_arg(b.origin.args, lambda node: node.meta["val"])
        plain = ({SymInt: 1, SymFloat: 1.0}.get(type(each), each) for each in examples)
        common = torch.result_type(*plain)
        args = tuple(b.cast(arg, common) for arg in args)
    return b.result(_call(name, args), *args)


@RULES.of("where.self")
def _where(b: Builder, condition: View, chosen: Any, other: Any) -> View:
    text = f"where({{0}}, {cast_text('{1}', b.dtype)}, {cast_text('{2}', b.dtype)})"
    if all(type(x) is View and x.dtype == b.dtype and x.sizes for x in (chosen, other)):
        text = "where({0}, {1}, {2})"
    return b.exact(text, condition, chosen, other)


@RULES.of("masked_fill")
def _masked_fill(b: Builder, x: View, mask: View, fill: Any) -> View:
    require_fit(fill, b.dtype)
    return b.exact(f"where({{0}}, {cast_text('{1}', b.dtype)}, {{2}})", mask, fill, x)


@RULES.of("log_sigmoid_forward")
def _log_sigmoid(b: Builder, x: View) -> Any:
    """The second result is what PyTorch's gradient wants on a CPU."""
    return b.result("logsigmoid({0})", x), b.result("exp(-abs({0}))", x)


@RULES.of("threshold_backward")
def _threshold_backward(b: Builder, grad: View, x: View, threshold: Any) -> View:
    if type(threshold) not in (int, float) or threshold != 0:
        raise Unsupported("its threshold is not 0")
    return _formula("where({1} <= 0, 0, {0})", b, grad, x, exact=True)


@RULES.of("gelu_backward")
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


RULES.add(_SAME, _same)
RULES.add(_EXACT, _exact)
RULES.add("sgn", _exact, "sign")
RULES.add("max.other", _exact, "maximum")
RULES.add("min.other", _exact, "minimum")
RULES.add(_BOUNDED, _bounded)
RULES.add("threshold hardshrink softshrink", _cut_off)
RULES.add("add sub rsub", _add)
RULES.add(_TESTS, _test)
for _name, _text in _FORMULAS.items():
    RULES.add(_name, _formula, _text)
for _name, _text in _GRADIENTS.items():
    RULES.add(_name, _gradient, _text)
