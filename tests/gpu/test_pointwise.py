"""Pointwise kernels, against eager PyTorch on the CPU."""

import math
import random

import pytest

from tests.gpu.fused_case import DTYPES, FLOATS, described, eager, example, random_view


@pytest.mark.parametrize("rank", [0, 1])
def test_dtypes_promote_as_in_eager(torch, runner, rank):
    tensors = {f"x_{name}": torch.arange(5).to(getattr(torch, name)) for name in DTYPES}
    tensors |= {f"y_{name}": torch.full([1] * rank, 3).to(getattr(torch, name)) for name in DTYPES}
    expressions = [f"x_{a} * y_{b}" for a in DTYPES for b in DTYPES]
    for expression, got in zip(expressions, runner.run(expressions, **tensors), strict=True):
        torch.testing.assert_close(got, eager(torch, expression, **tensors), msg=expression)


def test_clamp_promotes_its_three_arguments_together(torch, runner):
    tensors = {f"x_{name}": torch.tensor([0, 5, 100]).to(getattr(torch, name)) for name in DTYPES}
    tensors |= {"low": torch.tensor(-200), "half": torch.tensor(0.5).double()}
    tensors |= {f"high_{name}": torch.full([3], 9).to(getattr(torch, name)) for name in FLOATS}
    expressions = [
        f"clamp(x_{a}, {low}, high_{b})" for a in DTYPES for b in FLOATS for low in ("low", "half")
    ]
    expressions += [f"clamp(x_{a}, -1, 2.5)" for a in DTYPES]
    for expression, got in zip(expressions, runner.run(expressions, **tensors), strict=True):
        torch.testing.assert_close(got, eager(torch, expression, **tensors), msg=expression)


@pytest.mark.parametrize("symbol", ["+=", "*="])
def test_an_augmented_assignment_keeps_its_tensors_dtype(torch, runner, symbol):
    tensors = {f"x_{name}": torch.tensor([100, 3]).to(getattr(torch, name)) for name in DTYPES}
    pairs = [(a, b) for a in DTYPES for b in DTYPES]
    pairs = [(a, b) for a, b in pairs if torch.can_cast(getattr(torch, b), getattr(torch, a))]
    lines = [f"t = clone(x_{a}); t {symbol} x_{b}; {a}_{b} = t / 2" for a, b in pairs]
    # A Python number has no dtype to keep.
    lines.append(f"t = 2; t {symbol} x_int8; number = t")
    names = [*(f"{a}_{b}" for a, b in pairs), "number"]
    expected = {"clone": torch.clone} | tensors
    exec(code := "\n".join(lines), expected)
    tensors = {name: runner.place(x) for name, x in tensors.items()}
    for name, got in zip(names, runner.compile(code, tensors, names)(**tensors), strict=True):
        torch.testing.assert_close(got.cpu(), expected[name], msg=name)


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_an_integer_is_rounded_to_16_bits_where_that_moves_the_result_far(torch, runner, narrow):
    i = torch.arange(2049, 2449)
    tensors = {"i": i, "y": (i % 17 + 12).to(getattr(torch, narrow)), "z": torch.tensor(2049)}
    expressions = ["i % y", "fmod(i, y)", "i // y", "z % y", "(-y / y) ** i", "(y * 128) % z"]
    for expression, got in zip(expressions, runner.run(expressions, **tensors), strict=True):
        torch.testing.assert_close(got, eager(torch, expression, **tensors), msg=expression)


def narrowed(torch, x, narrow):
    """float8_e4m3fn saturates, which it does not in every version of PyTorch."""
    x = x.clamp(-448, 448) if narrow == "float8_e4m3fn" else x
    return x.to(getattr(torch, narrow)).float()


@pytest.mark.parametrize("narrow", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_casts_round_as_in_eager(torch, runner, narrow):
    dtype = getattr(torch, narrow)
    # Every bfloat16 and float16, and the floats on, just below and just above each tie.
    codes = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12
    x = torch.cat([codes - 1, codes, codes + 1]).view(torch.float32)
    got, back = runner.run([f"cast(x, {narrow})", "cast(y, float32)"], x=x, y=x.to(dtype))
    want = narrowed(torch, x, narrow), x.to(dtype).float()
    torch.testing.assert_close((got.float(), back), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("narrow", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float8_e5m2"])
def test_every_byte_is_cast_to_float8_as_in_eager(torch, runner, dtype, narrow):
    x = torch.arange(256 + 15).to(torch.uint8).view(getattr(torch, dtype))
    (got,) = runner.run([f"cast(x, {narrow})"], x=x)
    want = narrowed(torch, x.float(), narrow)
    torch.testing.assert_close(got.float(), want, rtol=0, atol=0, equal_nan=True)


def test_sine_and_cosine_are_accurate_at_every_magnitude(torch, runner):
    x = torch.arange(0, 0x7F800000, 1021, dtype=torch.int32).view(torch.float32)
    x = torch.cat([x, -x])
    sine, cosine = runner.run(["sin(x)", "cos(x)"], x=x)
    torch.testing.assert_close(sine.double(), x.double().sin(), rtol=2**-22, atol=0)
    torch.testing.assert_close(cosine.double(), x.double().cos(), rtol=2**-22, atol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_fast_sigmoid_is_within_one_unit_for_every_input(torch, runner, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(getattr(torch, dtype))
    x = x[x.isfinite() & (x > -88)]
    limits = torch.finfo(x.dtype)
    (got,) = runner.run(["silu(x)"], x=x)
    want = torch.nn.functional.silu(x.double())
    torch.testing.assert_close(got.double(), want, rtol=limits.eps, atol=limits.tiny * limits.eps)


def test_a_quotient_that_is_whole_is_not_truncated_to_less(torch, runner):
    (got,) = runner.run(["trunc(x / y)"], x=torch.tensor([148.0]), y=torch.tensor([37.0]))
    assert got.item() == 4


@pytest.mark.parametrize("shape", [(1, 1), (7, 1023), (129, 8192), (0, 5)])
def test_the_swiglu_example_serves_other_sizes(torch, runner, shape):
    kernel = runner.load(example("swiglu"))
    x, y = torch.randn(2, *shape).bfloat16()
    want = (torch.nn.functional.silu(x.double()) * y.double()).bfloat16()
    got = kernel(x=x.to(runner.device), y=y.to(runner.device)).cpu()
    torch.testing.assert_close(got, want, rtol=2**-7, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_ragged_end_of_any_length_is_moved_and_nothing_after_it(torch, runner, dtype):
    size, generator = 4096 + 32, torch.Generator().manual_seed(0)
    bits = torch.randint(0, 2 if dtype == "bool" else 256, [3, size * 8], generator=generator)
    x, y, before = bits.to(torch.uint8).view(getattr(torch, dtype))[:, :size].nan_to_num()
    inputs = {"x": runner.place(x), "y": runner.place(y)}
    kernel = runner.compile("out = where(x < y, x, y)", inputs)
    for length in [*range(1, 33), *range(4096, size)]:
        out = runner.place(before)
        kernel(**{name: each[:length] for name, each in inputs.items()}, out=out[:length])
        want = torch.cat([torch.where(x < y, x, y)[:length], before[length:]])
        assert torch.equal(out.cpu(), want), length


@pytest.mark.parametrize("alignment", [4, 16])
def test_a_kernel_follows_its_data_off_alignment(torch, runner, alignment):
    request = example("unaligned")
    request["tensors"][0]["alignment"] = alignment
    kernel = runner.load(request)
    for skip in (0, 1, 2, 3, 0):
        x = torch.randn(63 * 65 + skip)[skip:].view(63, 65)
        want = (x.double().sin() + x.double().cos()).float()
        torch.testing.assert_close(kernel(x=runner.place(x)).cpu(), want)


@pytest.mark.parametrize("seed", range(40))
def test_any_layouts_broadcast_as_in_eager(torch, runner, seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 5, 16, 24, 67, 128]) for _ in range(rng.randint(0, 3))]
    part = [rng.choice([size, size, size, 1]) for size in shape[rng.choice([0, 0, 1]) :]]
    x = random_view(torch, rng, shape, getattr(torch, rng.choice(DTYPES[1:])))
    y = random_view(torch, rng, part, getattr(torch, rng.choice(DTYPES)))
    total, less = runner.run(["x + y", "x < y"], x=x, y=y)
    torch.testing.assert_close(total, x + y, rtol=0, atol=0)
    assert torch.equal(less, x < y)

    out = runner.place(random_view(torch, rng, shape, total.dtype))
    tensors = {"x": runner.place(x), "y": runner.place(y)}
    runner.compile("out = x + y", tensors)(**tensors, out=out)
    assert torch.equal(out.cpu(), total)


def test_an_output_may_be_an_input(torch, runner):
    x, y = torch.randn(100, 70), torch.randn(70, 100).t()
    tensors = {"x": runner.place(x), "y": runner.place(y)}
    runner.compile("out = x + y", tensors)(**tensors, out=tensors["x"])
    assert torch.equal(tensors["x"].cpu(), x + y)
    runner.compile("x -= y", tensors, ["x"])(**tensors)
    assert torch.equal(tensors["x"].cpu(), x + y - y)


def test_a_look_up_wraps_once_and_then_is_reported(torch, kcd, runner):
    table, ids = torch.randn(10, 33), torch.tensor([[3], [-1], [-10]])
    tensors = {
        "table": runner.place(table),
        "ids": runner.place(ids),
        "x": runner.place(torch.ones(33)),
    }
    code = "out = x * table[ids, index(-1)]"
    kernel = runner.compile(code, tensors)
    assert torch.equal(kernel(**tensors).cpu(), table[ids[:, 0]])

    tensors["ids"] = runner.place(torch.tensor([[10], [-11], [2**40]]))
    with pytest.raises(kcd.Error, match="out of range for dimension 0 of `table`"):
        kernel(**tensors)
        kcd.check()
    clamped = runner.compile(code, tensors, clamp_indices=True)(**tensors)
    kcd.check()
    assert torch.equal(clamped.cpu(), table[[9, 0, 9]])


def test_division_by_zero_is_reported_only_where_it_counts(torch, kcd, runner):
    x, y = torch.tensor([7, 7]), torch.tensor([2, 0])
    assert runner.run(["x // y if y else -1"], x=x, y=y)[0].tolist() == [3, -1]
    with pytest.raises(kcd.Error, match="divided by zero"):
        runner.run(["x // y"], x=x, y=y)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_a_product_may_overflow_by_what_its_sum_takes_back(torch, runner, dtype):
    dtype = getattr(torch, dtype)
    unit = 2.0 ** (math.frexp(torch.finfo(dtype).max)[1] - 2)
    x, y, w = torch.tensor([[3 * unit], [2 * unit], [6]], dtype=dtype)
    results = runner.run(
        ["sub(x, y, alpha=2)", "add(x, y, alpha=-2)", "lerp(x, y, w)"], x=x, y=y, w=w
    )
    assert [each.item() / unit for each in results] == [-1, -1, -3]


def test_an_operand_may_have_any_name_that_generated_code_uses(torch, runner):
    words = "t0 t1 v1 v5 c0 c2 f0 r3 b4 o0 i params walk lane slot faults count exp"
    names = words.split()
    tensors = {name: runner.place(torch.full([3], 2.0**at)) for at, name in enumerate(names)}
    code = f"t2 = {' + '.join(names)} + v2 * exp(0); v3 = t2 - t0"
    scalars = [{"name": "v2", "dtype": "float32", "value": 0.5}]
    total, rest = runner.compile(code, tensors, ["t2", "v3"], scalars=scalars)(**tensors)
    assert total.tolist() == (rest + 1).tolist() == [2 ** len(names) - 0.5] * 3


def test_scalars_are_passed_at_each_launch(torch, runner):
    x = torch.randn(100)
    scalars = [{"name": "a", "dtype": "float32", "value": 2}, {"name": "n", "dtype": "int64"}]
    kernel = runner.compile("out = x * a + n", {"x": runner.place(x)}, scalars=scalars)
    assert torch.equal(kernel(x=runner.place(x), n=3).cpu(), x * 2 + 3)
    assert torch.equal(kernel(x=runner.place(x), a=0.3, n=-1).cpu(), x * 0.3 - 1)


def test_more_than_two_to_the_31_elements(torch, runner):
    row = torch.randint(0, 100, [2**20 + 16], dtype=torch.uint8, device=runner.device)
    column = torch.randint(0, 100, [2**12 + 1, 1], dtype=torch.uint8, device=runner.device)
    kernel = runner.compile("out = x + y", {"x": row, "y": column[:2]})
    total = kernel(x=row, y=column)
    assert torch.equal(total, row + column)
    assert torch.equal(kernel(x=row, y=total), total + row)
    ragged = total.view(1, -1)[:, :-1]
    assert torch.equal(kernel(x=ragged[0], y=ragged), ragged + ragged)


def test_a_call_just_like_the_last_is_told_from_one_that_differs_in_anything(torch, kcd, runner):
    memory = torch.arange(200.0, device=runner.device)
    x, y = memory[:64].view(8, 8), memory[64:128].view(8, 8)
    request = {
        "tensors": described({"x": x, "y": y}),
        "scalars": [{"name": "a", "dtype": "float32"}],
        "pointwise": {"code": "out = a * x - y", "outputs": ["out"]},
    }
    kernel = runner.load(request)
    usual = {"x": x, "y": y, "a": 2.0}
    others = [x.T, x[:1], memory[1:65].view(8, 8), memory[4:68].view(8, 8), y]
    calls = [usual | {"x": other} for other in others]
    for call in [*calls, {"y": x, "x": y, "a": 2.0}, usual | {"a": 3}, usual | {"a": 0.5}]:
        for each in (usual, usual, call, call):
            assert torch.equal(kernel(**each), each["a"] * each["x"] - each["y"])
    for bad, reason in [(x.int(), "int32"), (x._neg_view(), "negated"), (x.to("meta"), "meta")]:
        kernel(**usual)
        with pytest.raises(kcd.Error, match=reason):
            kernel(**usual | {"x": bad})


def test_a_very_long_expression_keeps_its_values_from_start_to_end(torch, runner):
    """Each of the first half's values is used again in the second, and so is a long constant."""
    steps = range(1, 800)
    code = "s = a\n" + "".join(f"s = (s ^ {i}) + a\n" for i in steps) + "t0 = x\n"
    code += "".join(f"t{i} = (t{i - 1} ^ {i}) + y\n" for i in steps) + "out = t0 + s\n"
    code += "".join(f"out = (out ^ t{i}) - x\n" for i in reversed(steps))
    torch.manual_seed(0)
    tensors = dict(zip("xy", torch.randint(-99, 99, (2, 7, 45), dtype=torch.int32), strict=True))
    names = tensors | {"a": 3}
    exec(code, names)
    placed = {name: runner.place(tensor) for name, tensor in tensors.items()}
    kernel = runner.compile(code, placed, scalars=[{"name": "a", "dtype": "int32"}])
    assert torch.equal(kernel(**placed, a=3).cpu(), names["out"])
