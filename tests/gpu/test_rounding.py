"""Where kernels round 16-bit values, against eager PyTorch on the CPU."""

import re

import pytest

from tests.gpu.fused_case import eager

pytestmark = pytest.mark.parametrize("narrow", ["float16", "bfloat16"])


def rows(torch, narrow, scale=1):
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(64, 40, generator=generator) * scale).to(getattr(torch, narrow))


def expected(torch, expression, dims=None, **tensors):
    names = {"cast": torch.Tensor.to}
    if dims:
        # These keep the dimension, and so does the kernel.
        names |= {"amax": lambda x: x.amax(1, True), "amin": lambda x: x.amin(1, True)}
    return eager(torch, expression, **names, **tensors)


def read_by(expression, **tensors):
    return {name: each for name, each in tensors.items() if re.search(rf"\b{name}\b", expression)}


def assert_same_bits(torch, runner, expressions, dims=None, **tensors):
    results = runner.run(expressions, dims, keepdim=True, **tensors)
    for expression, got in zip(expressions, results, strict=True):
        want = expected(torch, expression, dims, **tensors)
        torch.testing.assert_close(
            got, want, rtol=0, atol=0, msg=lambda m, e=expression: f"{e}: {m}"
        )


def test_a_tensor_of_another_dtype_is_rounded_before_it_is_used(torch, runner, narrow):
    dtype = getattr(torch, narrow)
    i = torch.arange(2049, 2449)
    tensors = {"i": i, "y": torch.full([400], 2048, dtype=dtype), "w": (i % 7 + 0.3).to(dtype)}
    tensors |= {"x": torch.full([400], 0.1, dtype=dtype), "z": torch.tensor(-0.1).double()}
    expressions = ["i - y", "y - i", "x + z", "-z - x", "add(y, i, alpha=-1)", "sub(i, y, alpha=1)"]
    expressions += ["i * w", "i / w", "maximum(i, y) - y", "where(w > 1, i, y) - y"]
    expressions += ["clamp(y, min=i) - y", "copysign(i, w) - y", "where(w > 1, -z, x) - x"]
    assert_same_bits(torch, runner, expressions, **tensors)
    assert runner.run(["x + z"], x=tensors["x"], z=tensors["z"])[0].count_nonzero() == 0


def test_a_0_d_factor_or_divisor_may_be_too_large_for_the_dtype(torch, runner, narrow):
    tensors = {"x": rows(torch, narrow, 1e-2), "z": torch.tensor(70001.0)}
    assert_same_bits(torch, runner, ["x * z", "x / z"], **tensors)


@pytest.mark.parametrize(
    "expression",
    [
        "cast(amax(x * 0.3), float32) - cast(x * 0.3, float32)",
        "cast(amax(x * 0.3), float32) - x * 0.3",
        "cast(amax(x), float32) * 0 + (amax(cast(x * 0.3, float32)) - -(-(x * 0.3)))",
        "cast(amax(x) * 0.7 * 1.3, float32) - x * 0.7 * 1.3",
        "cast(-amin(-x * 0.7), float32) - x * 0.7",
        "cast(amax(cast(x, float32) * 0.7), {0}) - x * 0.7",
        "where(x * 0.3 >= amax(x * 0.3), 0, x * 0.3 - amax(x * 0.3))",
    ],
)
def test_two_paths_of_which_one_rounds_both_round_as_in_eager(torch, runner, narrow, expression):
    assert_same_bits(torch, runner, [expression.format(narrow)], [1], x=rows(torch, narrow))


def test_the_other_uses_of_an_output_see_what_is_stored(torch, runner, narrow):
    x = rows(torch, narrow)
    assert_same_bits(torch, runner, ["x * 0.3", "x * 0.3 - amax(x * 0.3)"], [1], x=x)
    assert_same_bits(torch, runner, ["amax(x * 0.3)", "amax(x * 0.3) - x * 0.3"], [1], x=x)


def test_a_value_that_is_written_again_from_a_copy_is_the_same_value(torch, runner, narrow):
    copy = f"cast(cast(x * 0.3, float32), {narrow})"
    expressions = [f"{copy} * 0.7 > 0", "x * 0.3 * 0.7 - 0.25"]
    assert_same_bits(torch, runner, expressions, x=rows(torch, narrow))


def test_no_element_passes_its_rows_maximum(torch, runner, narrow):
    dtype = getattr(torch, narrow)
    x = torch.tensor([[3, 3]], dtype=dtype)
    assert runner.run(["acos(x * 0.3 / amax(abs(x * 0.3)))"], [1], x=x)[0].tolist() == [[0, 0]]
    x = torch.tensor([[16128, 0]], dtype=dtype)
    power = "exp(x / 0.3 - amax(x / 0.3))"
    got, _ = runner.run([f"{power} / sum({power})", "amax(x / 0.3)"], [1], x=x)
    assert got.tolist() == [[1, 0]]
    for largest in (16128, 20224):
        x = torch.tensor([[largest, 0]], dtype=dtype)
        assert runner.run([f"{power} / sum({power})"], [1], x=x)[0].tolist() == [[1, 0]]


def test_a_function_that_jumps_or_ends_takes_a_rounded_argument(torch, runner, narrow):
    x = torch.arange(2**15, dtype=torch.int16).view(getattr(torch, narrow))
    x = x[(x > 0.5) & (x < 100)]
    for expression in ["floor(x * 0.3)", "round(x * 1.1)", "x * 0.3 % 1", "frac(x * 0.3)"]:
        assert_same_bits(torch, runner, [expression], x=x)
    x = x[x * 0.2999 <= 1]
    torch.testing.assert_close(runner.run(["acos(x * 0.2999)"], x=x)[0], (x * 0.2999).acos())


def test_a_norm_keeps_its_squares_wide_whatever_else_is_rounded(torch, runner, narrow):
    x, y = rows(torch, narrow, 1000), rows(torch, narrow, 10).flip(0)
    scale = "rsqrt(mean((x + y) * (x + y)) + 1e-6)"
    total, factor, out = runner.run(["x + y", scale, f"(x + y) * {scale}"], [1], True, x=x, y=y)
    assert torch.equal(total, x + y)
    assert torch.equal(out, total * factor)
    want = total.double().square().mean(1, True).rsqrt()
    torch.testing.assert_close(factor.double(), want, rtol=torch.finfo(x.dtype).eps, atol=0)


def test_a_value_that_is_cast_has_the_same_bits_in_every_kernel(torch, runner, narrow):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(getattr(torch, narrow))
    x = x.nan_to_num(0, 0, 0).clamp(-50, 50).view(-1, 64)
    for formula in ["silu(x)", "x / (amax(abs(x)) + 0.3)", "log10(abs(x) + 1.5) + 0.1"]:
        value = f"cast({formula}, {narrow})"
        (stored,) = runner.run([value], [1], x=x)
        (difference,) = runner.run([f"{value} - y"], [1], x=x, y=stored)
        assert difference.count_nonzero() == 0, formula


def test_a_number_that_is_selected_is_rounded(torch, runner, narrow):
    x = torch.tensor([0, -1], dtype=getattr(torch, narrow))
    selections = ["clamp(x, min=0.3)", "clip(x, 0.3, 1)", "clamp_min(x, 0.3)", "maximum(x, 0.3)"]
    selections += ["-minimum(-0.3, -x)", "where(x > 0, x, 0.3)", "(0.3 if x <= 0 else x)"]
    selections += ["hardtanh(x, 0.3, 1)", "threshold(x, 0, 0.3)", "abs(copysign(0.3, x))"]
    for got in runner.run([f"{each} - y" for each in selections], x=x, y=torch.full_like(x, 0.3)):
        assert got.tolist() == [0, 0]


@pytest.mark.parametrize(
    "expression",
    [
        "minimum(x, n) / n - 1",
        "clamp(x * 1.5, max=n) / n - 1",
        "cast(n, {0}) / n - 1",
        "(x * 0 + n) / n - 1",
        "where(x >= n, cast(m, {0}) / n - 1, 0)",
        "sum(cast(n, {0}) / n - 1)",
        "minimum(x, s) / s - 1",
    ],
)
def test_an_operand_that_one_use_converts_is_the_same_in_a_quotient(
    torch, runner, narrow, expression
):
    n = torch.arange(2049, 2449).view(4, 100)
    x = torch.full(n.shape, 3000, dtype=getattr(torch, narrow))
    tensors = read_by(expression, x=x, n=n, m=n, s=torch.tensor(0.3))
    (got,) = runner.run([expression.format(narrow)], [1], **tensors)
    assert got.count_nonzero() == 0


@pytest.mark.parametrize(
    "function", ["sqrt({})", "({}) ** 1.5", "log({} + 1e-6)", "acos(1 - ({}))"]
)
def test_a_difference_before_a_restricted_domain_is_eagers(torch, runner, narrow, function):
    angle = torch.linspace(0.1, 1.5, 400)
    x, y = (each.to(getattr(torch, narrow)) for each in (angle.sin(), angle.cos()))
    for difference in ["1 - x * x - y * y", "(x * y - p) * 4", "-(x * x) + -(y * y) + 1"]:
        written, tensors = f"({difference})", read_by(difference, x=x, y=y, p=x * y)
        (got,) = runner.run([function.format(written)], **tensors)
        argument = expected(torch, written, **tensors)
        (want,) = runner.run([function.format("d")], d=argument)
        torch.testing.assert_close(got, want, equal_nan=True)
        assert got[argument == 0].isfinite().all() and (argument == 0).any()


@pytest.mark.parametrize(
    "scale",
    [
        "rsqrt(mean(x ** 2) + z)",
        "1 / sqrt(sum(square(x)) / 40 + 1e-6)",
        "(mean(x * x) + z) ** -0.5",
    ],
)
def test_a_sum_that_cannot_cancel_stays_wide_before_a_root(torch, runner, narrow, scale):
    x = rows(torch, narrow, 1000)
    (got,) = runner.run([f"x * {scale}"], [1], **read_by(scale, x=x, z=torch.tensor(1e-6)))
    want = x.double() * x.double().square().mean(1, True).rsqrt()
    torch.testing.assert_close(got, want.to(x.dtype))


def test_an_exponent_is_rounded(torch, runner, narrow):
    x = torch.tensor([0.3, 7, 37, 148], dtype=getattr(torch, narrow))
    exponent = torch.tensor(2.1, dtype=x.dtype).item()
    (got,) = runner.run(["x ** 2.1"], x=x)
    torch.testing.assert_close(got, (x.double() ** exponent).to(x.dtype))
    torch.testing.assert_close(got, x**2.1)
