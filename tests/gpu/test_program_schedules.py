"""Programs at the sizes that take each of a GPU's schedules, against eager in float64.

tests/host runs these on the CPU.
"""

import math

import pytest

from tests.gpu.fused_case import described


def layer_norm(f, x, w, b):
    return f.layer_norm(x, x.shape[-1:]) * w + b


def smoothed(f, x, t):
    return f.cross_entropy(x, t, reduction="none", label_smoothing=0.1)


NORM = "layer_norm(x, size(x, -1)) * w + b"
LOSS = "cross_entropy(x, t, reduction='none', label_smoothing=0.1)"
# The code of y, what it means, and the inputs' shapes. `t` holds indices below 70.
CASES = {
    "column sums of short rows": (NORM, layer_norm, {"x": (3001, 96), "w": (96,), "b": (96,)}),
    "column sums of long rows": (NORM, layer_norm, {"x": (301, 5128), "w": (5128,), "b": (5128,)}),
    "column sums for each sample": (
        NORM,
        layer_norm,
        {"x": (5, 203, 768), "w": (5, 1, 768), "b": (5, 1, 768)},
    ),
    "moments of split columns": (
        "batch_norm(x + 100, w)",
        lambda f, x, w: f.batch_norm(x + 100, None, None, w, training=True),
        {"x": (20001, 40), "w": (40,)},
    ),
    "moments of long rows": (
        "group_norm(x, 2, w)",
        lambda f, x, w: f.group_norm(x, 2, w),
        {"x": (3, 10, 64, 160), "w": (10,)},
    ),
    "odd rows in the cache": (LOSS, smoothed, {"x": (7, 25003), "t": (7,)}),
    "odd rows in a cluster": (LOSS, smoothed, {"x": (3, 100003), "t": (3,)}),
    "odd rows that are split": (LOSS, smoothed, {"x": (2, 300001), "t": (2,)}),
    "operands along the rows and across them": (
        "contiguous(layer_norm(transpose(x, 0, 1) + w, size(x, 0)))",
        lambda f, x, w: f.layer_norm(x.T + w, x.shape[:1]),
        {"x": (904, 200), "w": (200, 904)},
    ),
    "strays": ("x * w", lambda f, x, w: x * w, {"x": (37, 1001), "w": (37, 1)}),
    "flattened rows": ("x * w", lambda f, x, w: x * w, {"x": (9, 33, 7, 7), "w": (33, 1, 1)}),
    "rows of three": (
        "softmax(x * w, 1)",
        lambda f, x, w: (x * w).softmax(1),
        {"x": (1001, 3), "w": (3,)},
    ),
    "gathered rows": ("x[t] * 2", lambda f, x, t: x[t] * 2, {"x": (70, 136), "t": (9, 33)}),
    "scattered elements": (
        "scatter_add(x, 1, t, w)",
        lambda f, x, t, w: x.scatter_add(1, t, w[:4, :333]),
        {"x": (5, 90), "t": (4, 333), "w": (5, 340)},
    ),
    "scans from both ends": (
        "sin(cumsum(x / 32, 1))",
        lambda f, x: (x / 32).cumsum(1).sin(),
        {"x": (37, 2050)},
    ),
    "a split scan": ("cumsum(x, 0)", lambda f, x: x.cumsum(0), {"x": (300001,)}),
    "scans of columns": ("cumsum(x, 0)", lambda f, x: x.cumsum(0), {"x": (5003, 24)}),
    "maxima with ties": (
        "max_pool(round(x) + x * 0, [3, 3], [2, 2], [1, 1], ceil_mode=True)"
        " + max_pool(x, [3, 3], [2, 2], [1, 1], ceil_mode=True)",
        lambda f, x: (
            f.max_pool2d(x.round(), 3, 2, 1, ceil_mode=True)
            + f.max_pool2d(x, 3, 2, 1, ceil_mode=True)
        ),
        {"x": (2, 3, 14, 17)},
    ),
    "large, dilated windows": (
        "max_pool(x, [5, 4], [1, 2], [2, 1], [2, 3]) ** 2",
        lambda f, x: f.max_pool2d(x, (5, 4), (1, 2), (2, 1), (2, 3)) ** 2,
        {"x": (2, 3, 14, 17)},
    ),
    "means at the edges": (
        "avg_pool(x, [3, 6], [2, 1], [1, 2], True, False)",
        lambda f, x: f.avg_pool2d(x, (3, 6), (2, 1), (1, 2), True, False),
        {"x": (2, 3, 14, 17)},
    ),
    "many parts in one launch": (
        "roll(pad(x, [0, 0, 0, 3, 0, 3]), -2, 1) * 2",
        lambda f, x: f.pad(x, (0, 0, 0, 3, 0, 3)).roll(-2, 1) * 2,
        {"x": (3, 11, 11, 20)},
    ),
}


def compiled(runner, code, outputs, tensors, **more):
    program = {"code": code, "outputs": outputs} | more
    return runner.load({"tensors": described(tensors), "program": program})


def check_schedule(torch, runner, name, dtype):
    code, meaning, shapes = CASES[name]
    torch.manual_seed(0)
    tensors = {
        key: torch.randint(70, shape) if key == "t" else torch.randn(shape).to(dtype)
        for key, shape in shapes.items()
    }
    exact = {key: x if key == "t" else x.double().requires_grad_() for key, x in tensors.items()}
    leaves = [key for key in tensors if key != "t"]
    y = meaning(torch.nn.functional, **exact)
    tensors["g"] = torch.randn(y.shape).to(dtype)
    expected = y, *torch.autograd.grad(y, [exact[key] for key in leaves], tensors["g"].double())

    # The results are of the inputs' dtype, but nothing on the way is rounded to it.
    lines = [f"{key}0 = {key}; {key} = cast({key}, float32)" for key in leaves]
    lines += [f"wide = {code}", f"y = cast(wide, {str(dtype).removeprefix('torch.')})"]
    lines += [f"d{key} = grad(wide, {key}0, g)" for key in leaves]
    tensors = {key: x.to(runner.device) for key, x in tensors.items()}
    kernel = compiled(runner, "\n".join(lines), ["y", *(f"d{key}" for key in leaves)], tensors)
    for actual, wanted in zip(kernel(**tensors), expected, strict=True):
        size = wanted.square().mean().sqrt().item()
        error = (actual.cpu().double() - wanted).abs() - torch.finfo(dtype).eps * wanted.abs()
        assert error.max().item() <= 2e-4 * size


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", CASES)
def test_a_value_and_its_gradients_are_eagers(torch, runner, name, dtype):
    check_schedule(torch, runner, name, getattr(torch, dtype))


@pytest.mark.parametrize("length", [40, 70001])
def test_statistics_in_one_pass_keep_what_is_special_about_a_row(torch, runner, length):
    x = torch.randn(8, length).to(runner.device)
    x[1], x[2], x[3, :-1] = 1e30, -math.inf, -math.inf
    x[4, 7], x[5, -1], x[6] = math.inf, math.nan, torch.linspace(-80, 80, length)
    x[7, ::2] = math.inf
    code = "a = logsumexp(x, 1); b = log_softmax(x, 1); m = norm_mean(x, 1); v = norm_var(x, 1)"
    a, b, m, v = compiled(runner, code, ["a", "b", "m", "v"], {"x": x})(x=x)
    torch.testing.assert_close((a, b), (x.logsumexp(1), x.log_softmax(1)), equal_nan=True)
    assert (m[1].item(), v[1].item()) == (x[1, 0].item(), 0)
    torch.testing.assert_close(v[:, 0], x.double().var(1, correction=0).float(), equal_nan=True)


def test_sums_about_another_centre_than_the_mean_are_right_in_long_rows(torch, runner):
    x = (torch.arange(3 * 70001).view(3, -1) % 61 + 1e7).to(runner.device)
    x[1, 5], x[2, 5] = -math.inf, math.inf
    code = "d = x - amax(x, 1, True); a = sum(d * d, 1); b = sum(exp(x - amin(x, 1, True)), 1)"
    a, b = compiled(runner, code, ["a", "b"], {"x": x})(x=x)
    d = x.double() - x.amax(1, True)
    expected = (d * d).sum(1), (x.double() - x.amin(1, True)).exp().sum(1)
    torch.testing.assert_close((a, b), [each.float() for each in expected], equal_nan=True)


def test_a_known_value_is_read_with_its_own_layout(torch, runner):
    x = torch.randn(5, 7, device=runner.device).bfloat16()
    tensors = {"x": x, "s": x.float().T.contiguous().T}
    code = "f = known(cast(x, float32), s); y = reshape(f, [-1])"
    assert torch.equal(compiled(runner, code, ["y"], tensors)(**tensors), x.float().flatten())


def test_a_deterministic_scatter_repeats_and_is_as_accurate(torch, runner):
    torch.manual_seed(0)
    t = torch.randint(100, (20000,), device=runner.device)
    w = torch.randn(20000, 24, device=runner.device) * 2.0 ** (t[:, None] - 50)
    tensors = {"x": torch.zeros(100, 24, device=runner.device), "t": t, "w": w}
    kernel = compiled(runner, "y = index_add(x, 0, t, w)", ["y"], tensors, deterministic=True)
    y = kernel(**tensors)
    assert all(torch.equal(y, kernel(**tensors)) for _ in range(5))
    exact, size = (tensors["x"].double().index_add(0, t, each.double()) for each in (w, w.abs()))
    assert ((y - exact).abs() / size).max() < 1e-6


def test_a_bad_index_of_a_scatter_is_a_fault_that_reaches_all_of_it(torch, kcd, runner):
    t = torch.arange(100, device=runner.device)
    t[17] = 100
    tensors = {"x": torch.zeros(100, device=runner.device), "t": t}
    kernel = compiled(runner, "y = index_add(x, 0, t, x + 1)", ["y"], tensors)
    y = torch.zeros_like(tensors["x"])
    with pytest.raises(kcd.Error, match="out of range for dimension 0 of `index_add`'s tensor"):
        kernel(**tensors, y=y)
        kcd.check()
    assert y.isnan().all()


@pytest.mark.parametrize("name", ["silu", "gelu", "mish"])
def test_an_activations_gradient_is_finite_for_a_huge_input_and_gradient(torch, runner, name):
    x = torch.tensor([3e38, -3e38, 1e20, -1e20], device=runner.device)
    dx = compiled(runner, f"dx = grad({name}(x), x, x)", ["dx"], {"x": x})(x=x)
    assert torch.equal(dx, x.relu())


def test_a_program_takes_hundreds_of_tensors_in_a_few_launches(torch, runner):
    tensors = {f"x{n}": torch.randn(5 + 37 * n, device=runner.device) for n in range(150)}
    code = "\n".join(f"y{n} = x{n} * 2" for n in range(150))
    results = compiled(runner, code, [f"y{n}" for n in range(150)], tensors)(**tensors)
    assert all(torch.equal(y, x * 2) for x, y in zip(tensors.values(), results, strict=True))
