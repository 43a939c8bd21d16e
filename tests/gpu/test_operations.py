"""Every operation on every dtype, against eager PyTorch on the CPU."""

import math
import re
from functools import cache, partial

import pytest

from tests.gpu.fused_case import DTYPES, INTEGERS, eager

# Beside ATen's core operators.
UNARY = """square frac exp2 erfc signbit isfinite relu6 hardtanh silu gelu leaky_relu elu celu selu
softplus mish logsigmoid softsign hardsigmoid hardswish hardshrink softshrink tanhshrink"""
EXPRESSIONS = [
    *(f"{name}(x)" for name in UNARY.split()),
    *(f"{name}(x, y)" for name in ("hypot", "copysign", "logaddexp")),
    *(f"x {operator} y" for operator in ("//", "%", "**", "<<", ">>")),
    *(f"x ** {power}" for power in (0, 2, 5, 0.5, -0.5, -1.0, -2.0)),
    "x // 7",
    "x // 8",
    "x % 8",
    # 16 bits do not hold these numbers.
    *(f"x {operator} 2.1" for operator in ("//", "%")),
    # But float32 holds this one, since some of eager's loops keep an exponent in float64.
    "x ** 2.099853515625",
    *(f"100.1 {operator} x" for operator in ("//", "%", "**")),
    "fmod(x, 0.1)",
    "x ** 257",
    "x == 3.14",
    "x + 2.5",
    "clamp(x, max=y)",
    "where(x > y, x, 1.5)",
    "leaky_relu(x, 0.25)",
    "threshold(x, 2, 7)",
    # For an integer x, eager truncates these parameters.
    "threshold(x, 2.5, 7.5)",
    "threshold(x, -1.5, -7.5)",
    "hardtanh(x, 0.5, 7.5)",
    "hardtanh(x, -2.5, 3.0)",
    "softplus(x, beta=2, threshold=5)",
]
# For the parameters that are not the two operands.
ARGUMENTS = {
    "Tensor condition": "x != y",
    "Optional[Tensor] min": "y",
    "Optional[Tensor] max": "clone(y)",
    "Optional[number] min": "1",
    "Optional[number] max": "5",
    "number min_val": "0",
    "number max_val": "5",
    "number alpha": "2",
    "number scale": "1.5",
    "number input_scale": "0.5",
    "Optional[str] rounding_mode": "rounding_mode='trunc'",
    "str approximate": "approximate='tanh'",
}
# In 16 bits, eager rounds the tanh first, and on the CPU it does not take these for square roots.
AS_IN_FLOAT32 = ("tanhshrink(x)", "x ** 0.5", "x ** -0.5")
# Which of two zeros is the larger differs between eager's own kernels.
EITHER_ZERO = re.compile("minimum|maximum|clamp|relu|hardtanh|hardswish|softshrink")


@cache
def core_operators(torch):
    """A call of each overload that PyTorch tags core and pointwise, with that overload."""
    calls = {}
    for full_name in sorted(torch._C._dispatch_get_all_op_names()):
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        if not full_name.startswith("aten::") or overload == "out":
            continue
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        if not {torch.Tag.core, torch.Tag.pointwise} <= set(operator.tags):
            continue
        tensors, arguments = iter("xy"), []
        for each in operator._schema.arguments:
            if given := ARGUMENTS.get(f"{each.type} {each.name}"):
                arguments.append(f"alpha={given}" if each.kwarg_only and given == "2" else given)
            elif not each.kwarg_only:
                arguments.append(next(tensors) if str(each.type) == "Tensor" else "3")
        calls[f"{name}({', '.join(arguments)})"] = {name: operator}
    return calls


def samples(torch, dtype):
    dtype = getattr(torch, dtype)
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        small = torch.tensor([0, 1, 2, 3, 7, 8, 31, 37, 64, 100, -1, -2, -3, -8, -100]).to(dtype)
        return torch.cat([small, torch.tensor([limits.max, limits.min + 1], dtype=dtype)])
    limits = torch.finfo(dtype)
    values = [0, 1e-3, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 3.14, 7, 20.5, 37, 80, 148, 1e4, math.inf]
    values += [limits.max / 4, limits.tiny, limits.tiny / 4]
    positive = torch.tensor(values, dtype=torch.float64).to(dtype)
    return torch.cat([positive, -positive, torch.tensor([math.nan], dtype=dtype)])


def complaint(torch, expression, got, want):
    try:
        torch.testing.assert_close(got, want, equal_nan=True)
    except AssertionError as error:
        return f"{expression}: {error}"
    zeros = (got == 0) & (want == 0) & (not EITHER_ZERO.search(expression))
    if want.is_floating_point() and (got.signbit() != want.signbit())[zeros].any():
        return f"{expression}: a zero has the wrong sign"
    return None


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_operation_agrees_with_eager(torch, runner, dtype):
    # A stride of 2 keeps eager from its vectorised loops, which stray further at the extremes.
    pairs = torch.cartesian_prod(samples(torch, dtype), samples(torch, dtype))
    if dtype in INTEGERS:
        pairs = pairs[pairs[:, 1] != 0]
    x, y = pairs.unbind(1)

    expected = {}
    for expression, names in (core_operators(torch) | {each: {} for each in EXPRESSIONS}).items():
        evaluate = partial(eager, torch, expression, **names)
        try:
            expected[expression] = evaluate(x=x, y=y)
        except (RuntimeError, TypeError):
            continue
    # These have a negative bound. PyTorch refuses that too, or ignores it, by its version.
    for expression in ("hardtanh(x)", "hardtanh(x, -2.5, 3.0)") if dtype == "uint8" else ():
        expected.pop(expression, None)
        with pytest.raises(runner.kcd.Error, match="does not fit uint8"):
            runner.run([expression], x=x)
    assert len(expected) > 70

    wrong = []
    # A kernel may have 128 tensors.
    batches = [*expected][:100], [*expected][100:]
    results = [each for batch in batches if batch for each in runner.run(batch, x=x, y=y)]
    for (expression, want), got in zip(expected.items(), results, strict=True):
        if expression == "gelu(x)":  # Only eager's CPU kernel makes gelu(inf) NaN.
            want = torch.where(x == math.inf, x, want)
        if expression in AS_IN_FLOAT32 and dtype in ("float16", "bfloat16"):
            want = eager(torch, expression, x=x.float()).to(want.dtype)
        wrong += filter(None, [complaint(torch, expression, got, want)])
    assert not wrong, "\n".join(wrong)
