"""Requests of the kind `program`, as any frontend sends them. tests/host runs these on the CPU."""

import math

import pytest

from tests.gpu.fused_case import described, example


@pytest.fixture
def program(runner):
    def compiled(code, outputs=("out",), more=(), scalars=(), **tensors):
        return runner.load(
            {
                "tensors": [*described(tensors), *more],
                "scalars": list(scalars),
                "program": {"code": code, "outputs": list(outputs)},
            }
        )

    return compiled


@pytest.fixture
def randn(torch, runner):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, dtype=torch.float64, device=runner.device)


def test_the_example_gives_a_layer_norm_and_its_gradients_at_any_size(torch, runner, randn):
    kernel = runner.load(example("layer_norm"))
    for rows, width in ((300, 768), (1, 768), (7, 33), (0, 8), (5, 1)):
        shapes = (rows, width), (width,), (width,), (rows, width)
        given = [randn(*shape).bfloat16() for shape in shapes]
        x, w, b, dy = (each.double().requires_grad_() for each in given)
        y = torch.nn.functional.layer_norm(x, [width], w, b)
        expected = y, *torch.autograd.grad(y, [x, w, b], dy)
        actual = kernel(**dict(zip(("x", "w", "b", "dy"), given, strict=True)))
        torch.testing.assert_close(actual, [each.bfloat16() for each in expected])


# Of x and y, which have one shape. Each is a text and what it means.
SIZED = {
    "halves": (
        "h = size(x, 1) // 2; out = cat([slice(x, 1, h), slice(y, 1, 0, h)], 1)",
        lambda torch, x, y: torch.cat([x[:, x.shape[1] // 2 :], y[:, : x.shape[1] // 2]], 1),
    ),
    "padding to a multiple": (
        "out = pad(x + y, [0, 8 + -1 * (size(x, 1) % 8)])",
        lambda torch, x, y: torch.nn.functional.pad(x + y, [0, 8 - x.shape[1] % 8]),
    ),
    "fixed bounds": (
        "out = slice(cat([x, y * 2], 0), 0, 3, -2, 2)",
        lambda torch, x, y: torch.cat([x, y * 2])[3:-2:2],
    ),
    "swapped sizes": (
        "out = reshape(x + y, [size(x, 1), size(x, 0)]) * transpose(y, 0, 1)",
        lambda _, x, y: (x + y).reshape(x.shape[::-1]) * y.T,
    ),
    "folds that are alike only if it is square": (
        "a = sum(x, 0); b = sum(transpose(y, 0, 1), 0); out = unsqueeze(b, 1) * a",
        lambda _, x, y: y.sum(1)[:, None] * x.sum(0),
    ),
    "a roll and a ramp": (
        "out = roll(x, 5, 1) * arange(size(x, 1)) + flip(y, [0, 1]) / size(y, 0)",
        lambda torch, x, y: (
            x.roll(5, 1) * torch.arange(x.shape[1], device=x.device) + y.flip(0, 1) / len(y)
        ),
    ),
    "a strided slice's gradient": (
        "part = slice(x, 1, 1, None, 3); out = grad(sum(part * part) * sum(y), x)",
        lambda torch, x, y: 2 * x * (torch.arange(x.shape[1], device=x.device) % 3 == 1) * y.sum(),
    ),
}


@pytest.mark.parametrize("name", SIZED)
def test_a_kernel_is_right_at_sizes_that_break_what_held_for_its_example(
    name, torch, program, randn
):
    code, meaning = SIZED[name]
    kernel = program(code, x=randn(8, 8), y=randn(8, 8))
    for shape in (
        (8, 8),
        (6, 8),
        (8, 6),
        (4, 12),
        (5, 5),
        (2, 3),
        (3, 2),
        (1, 7),
        (7, 1),
        (0, 4),
        (9, 16),
    ):
        x, y = randn(*shape), randn(*shape[::-1]).T
        torch.testing.assert_close(kernel(x=x, y=y), meaning(torch, x, y), msg=str(shape))


def test_a_result_is_laid_out_like_its_input_unless_it_is_described(torch, program, randn):
    x = randn(2, 6, 4, 4).to(memory_format=torch.channels_last)
    code = "out = relu(group_norm(x, 3)); dx = grad(sum(out), x)"
    for each in program(code, ("out", "dx"), x=x)(x=x):
        assert each.stride() == x.stride()

    wanted = {"name": "out", "dtype": "float32", "shape": [1, 5], "strides": [1, 1]}
    kernel = program("out = flip(x, 0)", more=[wanted], x=randn(1, 5))
    x = randn(3, 5)
    torch.testing.assert_close(kernel(x=x), x.flip(0).float())


def test_scalars_are_read_at_each_launch(torch, program, randn):
    x = randn(4, 6)
    scalars = [{"name": "eps", "dtype": "float64"}, {"name": "fill", "dtype": "int32"}]
    kernel = program("out = pad(rms_norm(x, 6, eps=eps), [1, 0], fill)", scalars=scalars, x=x)
    for eps, fill in ((0.5, 3), (0.0, -7)):
        expected = torch.nn.functional.pad(torch.rms_norm(x, [6], eps=eps), (1, 0), value=fill)
        torch.testing.assert_close(kernel(x=x, eps=eps, fill=fill), expected)


@pytest.mark.parametrize(
    ("code", "reached"),
    [
        ("out = gather(x, 1, unsqueeze(t, 1))", [1]),
        ("out = slice(cat([sum(x, 1), x[arange(3), t]], 0), 0, 2)", [2]),
        ("out = softmax(x * unsqueeze(x[0, t], 1), 1)", [1]),
        ("out = cross_entropy(x, t, reduction='none')", [1]),
        ("out = unsqueeze(cross_entropy(x, t), 0)", [0]),
        ("out = grad(cross_entropy(x, t), x)", [0, 1, 2]),
    ],
)
def test_a_bad_index_makes_nan_of_the_rows_that_it_reaches(
    code, reached, kcd, torch, program, randn
):
    x = randn(3, 5)
    t = torch.tensor([0, 5, 4], device=x.device)
    kernel = program(code, x=x, t=t)
    out = torch.empty_like(kernel(x=x, t=t.clamp(max=4)))
    with pytest.raises(
        kcd.Error, match=r"program.code, line 1, column \d+: an index is out of range"
    ):
        kernel(x=x, t=t, out=out)
        kcd.check()
    rows = out.isnan().reshape(len(out), -1)
    assert rows.all(1).nonzero().flatten().tolist() == reached
    assert rows.sum() == len(reached) * math.prod(out.shape[1:])


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("x + slice(x, 1, 1)", "`+` is given the shapes [4, 6] and [4, 5], which do not broadcast"),
        ("reshape(x, [5, -1])", "cannot make the shape [5, -1] of [4, 6], which has 24 elements"),
        ("reshape(x, [-1, -1])", "has a negative size"),
        ("reshape(x, [n, 6])", "needs an integer of at most 2^52 for `shape`, made of literals"),
        ("reshape(x, [2.0, 12])", "needs an integer"),
        ("expand(x, [8, 6])", "only a size of 1 can grow"),
        ("expand(x, [2 ** 40, 2 ** 40, 4, 6])", "past the limit of 2^52 elements"),
        ("repeat(x, [2 ** 50, 2 ** 50])", "past the limit of 2^52 elements"),
        ("pad(x, [2 ** 40, 0, 2 ** 40, 0])", "past the limit of 2^52 elements"),
        ("pad(x, [-4, -4])", "cuts more off dimension 1 than its 6"),
        ("sum(x, 2)", "is given dimension 2, but its tensor has 2"),
        ("sum(x, [0, -2])", "is given dimension 0 twice"),
        ("sum(x, broadcast=True)", "call it as sum(input, dim, keepdim)"),
        ("amax(slice(x, 0, 0, 0), 0)", "has nothing to choose from"),
        ("permute(x, [0])", "needs each of its tensor's 2 dimensions once"),
        ("squeeze(x, 0)", "needs size 1 in dimension 0 of [4, 6]"),
        ("slice(x, 0, step=-1)", "to go backwards, use flip"),
        ("select(x, 0, 4)", "is given index 4 for a dimension of size 4"),
        ("cat([x, transpose(x, 0, 1)])", "cannot join the shapes [4, 6] and [6, 4]"),
        ("cat([])", "needs at least one tensor"),
        ("cat([x, [x]])", "a number is needed here, not a list"),
        ("exp([x])", "needs a number here, not a list"),
        ("x[x]", "is given an index that is float64"),
        ("x[0, 0, 0]", "has 2 dimensions, but is given 3 indices"),
        ("index(0)", "use arange(size(x, d))"),
        ("layer_nrom(x, 6)", "did you mean `layer_norm`?"),
        ("layer_norm(x, 4)", "does not end in [4]"),
        ("layer_norm(x, 6, x)", "needs a `weight` of shape [6], not [4, 6]"),
        ("softmax(x > 0, 1)", "needs floats"),
        ("softmax(x, None)", "needs its `dim`, not None"),
        ("group_norm(x, 4)", "cannot part dimension 1 of [4, 6] into 4 groups"),
        ("cross_entropy(x, arange(3))", "needs integers of shape [4] for `target`"),
        ("cross_entropy(x, arange(4), reduction='avg')", 'takes "none", "sum" or "mean"'),
        ("grad(x * 2, x)", "needs a gradient of shape [4, 6] among `grad_outputs`"),
        ("grad(sum(x), x * 2)", "needs one of the request's float tensors"),
        ("cumsum(x, [0, 1])", "needs one dimension"),
        ("unfold(x, 1, 7, 1)", "a `size` from 0 to 6"),
        ("max_pool(x, [5, 2])", "has a window of 5, which does not fit dimension 0 of [4, 6]"),
        ("max_pool(x, [2, 2], 1)", "needs 2 items in `stride`"),
        ("max_pool(x, 2, 1, 2)", "a `padding` from 0 to half the window"),
        ("avg_pool(x, 2, 0)", "needs a positive size, stride and dilation"),
        ("avg_pool(x, [1, 1, 1])", "for from 1 to 2 last dimensions"),
        ("index_add(x, 0, arange(3), x)", "needs a `source` of shape [3, 6], not [4, 6]"),
        ("index_add(x, 0, arange(4), x > 0)", "needs numbers of one dtype"),
        ("scatter_add(x, 0, argmax(x, 0, True), slice(x, 1, 2))", "for a `src` of shape [4, 4]"),
        ("known(sum(x, 0), x)", "with the value's shape [6]"),
        ("grad(argmax(x), x)", "cannot differentiate int64"),
    ],
)
def test_a_mistake_is_refused_with_its_place(expression, words, kcd, program, randn):
    with pytest.raises(kcd.Error, match=r"^program.code, line 2, column \d+: ") as caught:
        program(f"\nout = {expression}", scalars=[{"name": "n", "dtype": "int64"}], x=randn(4, 6))
    assert words in str(caught.value)


def test_an_output_cannot_be_an_input_or_have_over_8_dimensions(kcd, program, randn):
    with pytest.raises(kcd.Error, match="`x` is also an input, and a program changes nothing"):
        program("x = x + 1", ["x"], x=randn(4))
    with pytest.raises(kcd.Error, match="`out` has 9 dimensions, past the limit of 8"):
        program(f"out = reshape(x, {[1] * 8 + [4]})", x=randn(4))
