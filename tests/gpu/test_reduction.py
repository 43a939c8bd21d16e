"""Reductions, against eager PyTorch on the CPU."""

import math
import random

import pytest

from tests.gpu.fused_case import DTYPES, FLOATS, eager, example, random_view

SOFTMAX = "exp(x - amax(x)) / sum(exp(x - amax(x)))"

# The shape, the dimensions, and whether y is stored with its first two dimensions swapped.
FORMS = {
    "short rows": ((301, 5), [1], False),
    "a row in a warp": ((37, 300), [-1], False),
    "a row in a block": ((5, 4104), [1], False),
    "a row in a cluster": ((3, 40003), [1], False),
    "rows too long to keep": ((2, 300004), [1], False),
    "everything": ((301, 1000), [], False),
    "rows in two pieces": ((9, 7, 44), [0, 2], False),
    "short columns": ((3, 1001), [0], False),
    "narrow columns": ((700, 6), [0], False),
    "columns": ((2, 100, 260), [1], False),
    "split columns": ((3001, 132), [0], False),
    "tiles": ((70, 131, 3), [2], True),
    "split tiles": ((68, 72, 41), [2], True),
}


def check_exactly(torch, runner, expressions, dims, **tensors):
    results = runner.run(expressions, dims, keepdim=True, **tensors)
    for expression, got in zip(expressions, results, strict=True):
        want = eager(torch, expression, dims, **tensors)
        torch.testing.assert_close(
            got, want, rtol=0, atol=0, equal_nan=True, msg=lambda m, e=expression: f"{e}: {m}"
        )


def check_form(torch, runner, name):
    """Small whole numbers, so that every order of summing gives the same."""
    torch.manual_seed(0)
    shape, dims, crossed = FORMS[name]
    x, y = torch.randint(-9, 10, (2, *shape)).float()
    # Rare extremes, or else each row's would lie near its start.
    for tensor, extreme in ((x, 40), (y, -25)):
        tensor.view(-1)[torch.randint(x.numel(), [max(x.numel() // 50_000, 8)])] = extreme
    x.view(-1)[-1] = 60
    if crossed:
        x = x.permute(2, 1, 0).contiguous().permute(2, 1, 0)
        y = y.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    expressions = ["sum(x * y)", "argmax(x + y)", "x - amin(y + sum(x))"]
    check_exactly(torch, runner, expressions, dims, x=x.clone(), y=y.clone())


@pytest.mark.parametrize("name", FORMS)
def test_each_form_folds_and_broadcasts_back(torch, runner, name):
    check_form(torch, runner, name)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [0, 1])
def test_every_reduction_agrees_with_eager(torch, runner, dtype, dim):
    torch.manual_seed(0)
    x = torch.randint(-2, 3, (70, 72)).to(getattr(torch, dtype))
    x[1], x[:, 1] = 1, 1
    x[2, 2:], x[2:, 2] = 0, 0
    names = ["sum", "prod", "amax", "amin", "any", "all"]
    names += ["argmax", "argmin"] if dtype != "bool" else []
    if dtype in FLOATS:
        x[3, 5], x[3, 9], x[9, 5] = math.nan, math.nan, math.nan
        x[4, 6], x[7, 6], x[8, 8] = math.inf, -math.inf, -math.inf
        names += ["mean", "var", "std"]
    results = runner.run([f"{name}(x)" for name in names], [dim], x=x)
    for name, got in zip(names, results, strict=True):
        want = getattr(torch, name)(x.double() if dtype in FLOATS else x, dim)
        want = want.to(getattr(torch, name)(x, dim).dtype)
        torch.testing.assert_close(got, want, equal_nan=True, msg=lambda m, n=name: f"{n}: {m}")


@pytest.mark.parametrize("seed", range(24))
def test_any_dimensions_of_any_layouts_reduce_as_in_eager(torch, runner, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.choice([1, 2, 5, 16, 24, 67, 128]) for _ in range(rng.randint(1, 3))]
    shape[rng.randrange(len(shape))] *= rng.choice([1, 1, 9])
    part = [rng.choice([size, size, size, 1]) for size in shape[rng.choice([0, 0, 1]) :]]
    x = random_view(torch, rng, shape, getattr(torch, rng.choice(DTYPES[1:])))
    y = random_view(torch, rng, part, getattr(torch, rng.choice(DTYPES)))
    dims = rng.sample(range(len(shape)), rng.randint(1, len(shape)))
    expressions = ["sum(x < y)", "argmin(x)", "x == amax(x)", "sum(x == amin(x))"]
    check_exactly(torch, runner, rng.sample(expressions, 3), dims, x=x, y=y)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("length", [1000, 50257, 128256])
def test_a_softmax_is_one_kernel_at_any_length(torch, runner, dtype, length):
    x = (torch.randn(5, length) * 4).to(getattr(torch, dtype))
    x[0, 1::2] = -math.inf
    (got,) = runner.run([SOFTMAX], [-1], x=x)
    rtol = max(torch.finfo(x.dtype).eps, 1e-5)
    torch.testing.assert_close(got.double(), x.double().softmax(-1), rtol=rtol, atol=0)


def test_a_row_is_divided_by_a_number_of_any_magnitude(torch, runner):
    x = torch.tensor([1e-39, 1e-35, 1, 1e35, 3e38, 0, math.inf])[:, None] * torch.rand(7, 64)
    x = x.bfloat16()
    (got,) = runner.run(["x / amax(x)"], [1], x=x)
    torch.testing.assert_close(got, x / x.amax(1, keepdim=True), equal_nan=True)


@pytest.mark.parametrize("shape", [(33, 8192), (3, 100), (0, 8)])
def test_the_rmsnorm_example_serves_other_sizes(torch, runner, shape):
    x, w = torch.randn(shape).bfloat16(), torch.randn(shape[1]).bfloat16()
    got = runner.load(example("rmsnorm"))(x=runner.place(x), w=runner.place(w)).cpu()
    want = torch.nn.functional.rms_norm(x.double(), shape[1:], w.double(), 1e-6)
    torch.testing.assert_close(got, want.bfloat16(), rtol=2**-7, atol=0)


def test_the_permuted_dot_example_serves_other_sizes(torch, runner):
    a, b = torch.randint(-9, 10, (2, 50, 96, 96)).float()
    a, b = a.permute(2, 1, 0), b.permute(1, 2, 0)
    got = runner.load(example("permuted_dot"))(a=runner.place(a), b=runner.place(b))
    assert torch.equal(got.cpu(), (a * b).sum(-1))


@pytest.mark.parametrize("dims", [[0], [1], []])
def test_a_variance_is_right_far_from_zero(torch, runner, dims):
    x = torch.randn(3000, 500) + 1e5
    sample, whole = runner.run(["var(x)", "var(x, correction=0)"], dims, x=x)
    torch.testing.assert_close(sample, x.double().var(dims or None).float())
    torch.testing.assert_close(whole, x.double().var(dims or None, correction=0).float())


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(("dtype", "power"), [("float32", 1), ("float64", 8)])
def test_a_variance_overflows_only_if_it_is_too_great(torch, runner, dim, dtype, power):
    dtype = getattr(torch, dtype)
    most, count = torch.finfo(dtype).max, 1000
    step = 2.0 ** (64 * power)
    rows = {
        (0.1, 0.1): 0,
        (1.1e30**power, 1.1e30**power): 0,
        (-most, -most): 0,
        (most, most): 0,
        (0, 4 * step): 4 * step / count * 4 * step,
        (step * 2**22, step * (2**22 + 4)): 4 * step / count * 4 * step,
        (most, -most): torch.inf,
        (1, torch.inf): torch.nan,
        (1, torch.nan): torch.nan,
    }
    x = torch.tensor([[usual] * (count - 1) + [last] for usual, last in rows], dtype=dtype)
    got = runner.run(["var(x)"], [dim], x=x if dim else x.T.contiguous())[0]
    expected = torch.tensor(list(rows.values()), dtype=dtype)
    torch.testing.assert_close(got, expected, equal_nan=True, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_standard_deviation_is_right_at_every_magnitude(torch, runner, dtype):
    limits = torch.finfo(getattr(torch, dtype))
    exponents = torch.arange(math.log2(limits.tiny), math.frexp(limits.max)[1] - 2)
    scale = torch.exp2(exponents.double())[:, None, None]
    rows = torch.tensor([[1, -1, 3], [2, 2, 2], [3, 3, 3 + 2 * limits.eps]], dtype=torch.float64)
    x = (scale * rows).to(getattr(torch, dtype))
    results = runner.run(["std(x)", "std(x, correction=0)"], [2], x=x)
    for got, correction in zip(results, (1, 0), strict=True):
        want = (rows - rows[:, :1]).std(1, correction=correction) * scale[:, 0]
        least = limits.tiny * limits.eps
        torch.testing.assert_close(got, want.to(x.dtype), rtol=2 * limits.eps, atol=least)


@pytest.mark.parametrize(
    ("shape", "dim"), [((9, 4), 1), ((3, 5000), 1), ((2, 300_000), 1), ((3000, 132), 0)]
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_leaves_its_range_only_if_its_result_does(torch, runner, dtype, shape, dim):
    dtype = getattr(torch, dtype)
    limits = torch.finfo(dtype)
    large = 1 / limits.tiny
    # Whatever the order, some kernel's lane or block meets only one of these.
    x = torch.tensor([large, 1 / large], dtype=dtype).repeat(shape[1 - dim], shape[dim] // 2)
    x[1] = x[1].sort().values
    x[:, 0] *= -1.5
    got = runner.run(["prod(x)"], [dim], x=x if dim else x.T.contiguous())[0]
    assert got.tolist() == [-1.5] * len(x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_has_the_special_values_of_plain_arithmetic(torch, runner, dtype):
    limits = torch.finfo(getattr(torch, dtype))
    values = [0, 1, 0.3, limits.max, limits.tiny, limits.tiny * limits.eps, math.inf, math.nan]
    values = torch.tensor(values, dtype=getattr(torch, dtype))
    x = torch.cartesian_prod(torch.cat([values, -values]), values)
    (got,) = runner.run(["prod(x)"], [1], x=x)
    want = x[:, 0] * x[:, 1]
    torch.testing.assert_close(got, want, rtol=0, atol=limits.tiny * limits.eps, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_value_has_the_same_bits_in_each_pass(torch, runner, dtype):
    x = torch.rand(64, 9000, dtype=getattr(torch, dtype)) + 0.1
    values = ["x * 0.3", "log10(x)", "log2(x)", "sinh(x)", "exp(x) + 1", "x / 0.3", "rsqrt(x)"]
    results = runner.run([f"amax({each} - amax({each}))" for each in values], [1], x=x)
    for value, got in zip(values, results, strict=True):
        assert got.count_nonzero() == 0, value


def test_a_long_sum_is_accurate_and_the_same_at_every_run(torch, runner):
    x = runner.place(torch.rand(2**25) + 1)
    kernel = runner.compile("out = sum(x)", {"x": x}, dims=[])
    sums = {kernel(x=x).item() for _ in range(10)}
    assert len(sums) == 1
    assert sums.pop() == pytest.approx(x.double().sum().item(), rel=1e-6)


def test_argmin_of_a_transposed_tensor_is_its_logical_index(torch, runner):
    x = torch.rand(50, 70).t()
    x[3, 40] = x[60, 2] = -1
    assert runner.run(["argmin(x)"], [], x=x)[0].item() == 3 * 50 + 40


def test_empty_rows_a_0d_tensor_and_a_stride_of_0_are_as_in_eager(torch, runner):
    expressions = ["sum(x)", "prod(x)", "mean(x)", "any(x)", "all(x)"]
    check_exactly(torch, runner, expressions, [1], x=torch.ones(5, 0))
    check_exactly(torch, runner, expressions, [0], x=torch.ones(0, 5))
    check_exactly(torch, runner, ["sum(x)", "argmax(x)"], [1], x=torch.ones(3, 1).expand(3, 900))
    total, first = runner.run(["sum(x)", "argmax(x)"], [0], x=torch.tensor(2.5))
    assert (total.shape, total.item(), first.item()) == ((), 2.5, 0)


def test_the_greatest_of_nothing_is_refused_at_a_launch(torch, kcd, runner):
    x = runner.place(torch.ones(4, 8))
    kernel = runner.compile("out = amax(x)", {"x": x}, dims=[1])
    with pytest.raises(kcd.Error, match="dimension 1 has size 0"):
        kernel(x=x[:, :0])


@pytest.mark.parametrize(
    ("code", "dims", "words"),
    [
        ("out = sum(x)", [2], "2 is out of range for inputs of rank 2; use -2 to 1"),
        ("out = sum(x)", [-3], "-3 is out of range"),
        ("out = sum(x)", [1, -1], "dimension 1 is listed twice"),
        ("out = mean(x)", [1], "needs a float, not int64"),
        ("out = var(x)", [1], "needs a float, not int64"),
    ],
)
def test_what_cannot_be_reduced_is_refused(torch, kcd, runner, code, dims, words):
    with pytest.raises(kcd.Error, match=words):
        runner.compile(code, {"x": torch.ones(3, 4).long()}, dims=dims)


def test_a_sum_of_a_broadcast_value_must_say_that_it_counts_each_place(torch, kcd, runner):
    tensors = {"x": torch.ones(3, 4), "w": torch.arange(4.0), "z": torch.tensor(2.0)}
    cures = r"along dimension 0; .* once, reduce it in a kernel of its own, .*broadcast=True\)"
    for fold in ["sum(w)", "prod(amax(x))", "std(w)", "argmax(w)", "sum(z)"]:
        with pytest.raises(kcd.Error, match=cures):
            runner.run([f"sum(x * w * z) + {fold}"], [], **tensors)
    for fold in ["sum(w[index(1)])", "argmax(w[3 - index(1)])", "sum(w[1])"]:
        with pytest.raises(kcd.Error, match=cures):
            runner.run([f"sum(x * w * z) + {fold}"], [], **tensors)
    looked_up = "sum(w[index(1)], broadcast=True) + sum(x * w[index(1)]) + z"
    assert runner.run([looked_up], [], **tensors)[0] == 18 + 18 + 2
    assert runner.run(["sum(x * w * z) + sum(w, broadcast=True)"], [], **tensors)[0] == 54
    assert runner.run(["sum(x * w * z) / sum(w)"], [1], **tensors)[0].tolist() == [2, 2, 2]
    harmless = "sum(x) + mean(w) + amax(w) + sum(1) + sum(w * index(0)) + z"
    assert runner.run([harmless], [], **tensors)[0] == 12 + 1.5 + 3 + 12 + 18 + 2


def test_a_value_that_is_broadcast_only_at_a_later_launch_is_refused_there(torch, kcd, runner):
    x = runner.place(torch.ones(3, 4))
    kernel = runner.compile("out = sum(x) + sum(w)", {"x": x, "w": x}, dims=[])
    assert kernel(x=x[:1], w=x[:1]) == 8
    with pytest.raises(kcd.Error, match="broadcast along dimension 0"):
        kernel(x=x, w=x[:1])


def test_a_norm_can_work_in_place_and_write_into_the_callers_tensors(torch, runner):
    start = torch.randint(9, (6, 20000)).float()
    x, totals = runner.place(start), runner.place(torch.zeros(6, 3))
    code = "total = sum(x); x -= total"
    runner.compile(code, {"x": x}, ["x", "total"], dims=[1])(x=x, total=totals[:, 1])
    assert torch.equal(x.cpu(), start - start.sum(1, keepdim=True))
    assert torch.equal(totals.cpu(), start.sum(1)[:, None] * torch.tensor([0, 1, 0]))


def test_a_row_can_look_up_its_own_element(torch, kcd, runner):
    x, target = torch.randn(9, 1000), torch.randint(1000, [9])
    loss = "log(sum(exp(x - amax(x)))) + amax(x) - x[index(0), target[index(0)]]"
    (got,) = runner.run([loss], [1], x=x, target=target)
    torch.testing.assert_close(got, torch.nn.functional.cross_entropy(x, target, reduction="none"))
    with pytest.raises(kcd.Error, match="out of range for dimension 1 of `x`"):
        runner.run([loss], [1], x=x, target=target + 1000)


def test_a_fault_inside_a_sum_is_reported_only_if_the_sum_is_used(torch, kcd, runner):
    x = torch.tensor([[1, 2, 3], [4, 0, 6]])
    assert runner.run(["sum(12 // x) if all(x) else -1"], [1], x=x)[0].tolist() == [22, -1]
    with pytest.raises(kcd.Error, match="divided by zero"):
        runner.run(["sum(12 // x)"], [1], x=x)


def test_more_than_two_to_the_31_elements(torch, runner):
    row, column = torch.zeros(2**20, dtype=torch.int8), torch.zeros(2**11 + 2, 1, dtype=torch.int8)
    row[77], column[-1] = 1, 2
    total, place = runner.run(["sum(x + y)", "argmax(x + y)"], [], x=row, y=column)
    assert (total.item(), place.item()) == (2**11 + 2 + 2**21, (2**11 + 1) * 2**20 + 77)


@pytest.mark.parametrize("seed", range(8))
def test_random_code_gives_what_eager_does(torch, runner, seed):
    """Whole numbers throughout, so that nothing is rounded."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    forms = ["({} + {})", "({} * {} % 11)", "maximum({}, {})", "({} // (abs({}) + 1))"]
    forms += ["where({} > 3, {}, -2)"]
    forms += ["(sum({}, broadcast=True) % 13 - {})", "(amax({}) + {})"] * (seed % 2)
    forms += ["({} + argmin({}, broadcast=True))"] * (seed % 2)

    def expression(depth):
        if depth == 0:
            return rng.choice("xy")
        return rng.choice(forms).format(expression(depth - 1), expression(rng.randrange(depth)))

    shape = [rng.choice([3, 16, 67]) for _ in range(3)]
    x = random_view(torch, rng, shape, rng.choice([torch.int32, torch.int64, torch.float64]))
    y = random_view(torch, rng, shape[1:], rng.choice([torch.int32, torch.int64]))
    dims = rng.sample(range(3), rng.randint(1, 2)) if seed % 2 else None
    expressions = [f"x + {expression(3)}" for _ in range(3)]
    check_exactly(torch, runner, expressions, dims, x=x, y=y)


@pytest.mark.parametrize(("shape", "dim"), [((5, 300), 1), ((3, 40003), 1), ((700, 6), 0)])
def test_a_very_long_expression_may_come_before_and_after_a_fold(torch, runner, shape, dim):
    def steps(name):
        return "".join(f"{name} = ({name} ^ {i}) + x\n" for i in range(1, 1100))

    code = f"t = x\n{steps('t')}out = t - amax(t)\n{steps('out')}"
    torch.manual_seed(0)
    x = torch.randint(-99, 99, shape, dtype=torch.int32)
    names = {"x": x, "amax": lambda t: t.amax(dim, True)}
    exec(code, names)
    placed = {"x": runner.place(x)}
    assert torch.equal(runner.compile(code, placed, dims=[dim])(**placed).cpu(), names["out"])
