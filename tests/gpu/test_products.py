"""Matrix products in programs, against float64. tests/host runs the small ones on the CPU."""

import random

import pytest

from tests.gpu.fused_case import described

# Each has the code, the same in PyTorch, and a number that the columns must be a multiple of. `p`
# and `q` are products, `b` has a number for each column, and `r` one for each element.
EPILOGUES = {
    "none": ("y = p", lambda t, p, q, b, r: [p], 1),
    "bias and gelu": (
        "z = p + b; y = gelu(z)",
        lambda t, p, q, b, r: [t.nn.functional.gelu(p + b), p + b],
        1,
    ),
    "residual": ("y = p * 0.5 + r", lambda t, p, q, b, r: [p * 0.5 + r], 1),
    "wide result": ("y = cast(p, float32) * 3; z = p", lambda t, p, q, b, r: [p * 3, p], 1),
    "two products": (
        "y = silu(p) * q; z = q",
        lambda t, p, q, b, r: [t.nn.functional.silu(p) * q, q],
        1,
    ),
    "halves": (
        "h = size(p, -1) // 2; y = silu(slice(p, -1, 0, h)) * slice(p, -1, h); z = p",
        lambda t, p, q, b, r: [t.nn.functional.silu(p.chunk(2, -1)[0]) * p.chunk(2, -1)[1], p],
        2,
    ),
    **{
        f"heads of {2 * half} turned": (
            f"h = reshape(p, [-1, size(p, -1) // {2 * half}, {2 * half}]); y = h * 2 + "
            f"cat([-slice(h, 2, {half}), slice(h, 2, 0, {half})], 2)",
            lambda t, p, q, b, r, half=half: [
                (h := p.reshape(-1, p.shape[-1] // (2 * half), 2 * half)) * 2
                + t.cat([-h[..., half:], h[..., :half]], 2)
            ],
            2 * half,
        )
        for half in (4, 32, 128, 256)
    },
    "beside a fold": (
        "y = tanh(p); z = sum(p * r, -1)",
        lambda t, p, q, b, r: [p.tanh(), (p * r).sum(-1)],
        1,
    ),
    "transposed": ("y = transpose(p, -1, -2) * 2", lambda t, p, q, b, r: [p.mT * 2], 1),
}


def matrix(torch, rng, device, dtype, *shape):
    """It lies either way round, perhaps with gaps, and perhaps out of line."""
    turned = rng.random() < 0.4
    *batch, rows, columns = shape
    outer, inner = (columns, rows) if turned else (rows, columns)
    skip, room = rng.choice([(0, 0), (0, 0), (0, -inner % 8), (8, 8 + -inner % 8), (1, 3)])
    x = torch.randn(*batch, outer, inner + room + skip, device=device).to(dtype)
    x = x[..., skip : skip + inner]
    return x.mT if turned else x


def run(runner, code, outputs, configuration="", **tensors):
    request = {"tensors": described(tensors), "program": {"code": code, "outputs": outputs}}
    results = runner.load(request | {"configuration": configuration})(**tensors)
    return results if len(outputs) > 1 else [results]


def assert_as_close_as_eager(torch, actual, function, tensors):
    exact = function(**{name: x.double() for name, x in tensors.items()})
    for mine, plain, truth in zip(actual, function(**tensors), exact, strict=True):
        assert mine.shape == truth.shape
        error, allowed = ((x.double() - truth).abs() for x in (mine, plain))
        # An element that is wrong is off by about its size, which no norm may hide.
        eps = torch.finfo(tensors["x"].dtype).eps
        assert error.max() <= 2 * allowed.max() + eps * truth.abs().max()
        # The norm of a few errors is itself a matter of chance.
        chance = 8 * eps * truth.norm() / truth.numel() ** 0.5
        assert error.norm() <= 1.5 * allowed.norm() + chance


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", EPILOGUES)
def test_random_products_and_epilogues(torch, runner, name, seed):
    rng = random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    code, function, unit = EPILOGUES[name]
    if runner.device == "cpu" and (seed > 0 or unit > 8):
        pytest.skip("the host has one kernel for all of these")
    sides = [2, 7, 24] if runner.device == "cpu" else [[2, 77, 136], [264, 777], [2056, 4096]][seed]
    rows, columns = rng.choice(sides), -(-rng.choice(sides) // unit) * unit
    terms = rng.choice([2, 40, 64, 131, 520])
    batch = rng.choice([(), (), (3,), (2, 3)][: 4 - seed])
    dtype, device = rng.choice([torch.float16, torch.bfloat16]), runner.device
    right = (*batch[rng.randint(0, len(batch)) :], terms, columns)
    tensors = {
        "x": matrix(torch, rng, device, dtype, *batch, rows, terms).mul_(terms**-0.5),
        "w": (w := matrix(torch, rng, device, dtype, *right)),
        "v": torch.randn_like(w),
        "b": torch.randn(columns, device=device).to(dtype),
        "r": torch.randn(*batch, rows, columns, device=device).to(dtype),
    }
    outputs = ["y", "z"][: 1 + ("z =" in code)]
    actual = run(runner, f"p = matmul(x, w); q = matmul(x, v); {code}", outputs, **tensors)
    assert_as_close_as_eager(
        torch, actual, lambda x, w, v, b, r: function(torch, x @ w, x @ v, b, r), tensors
    )


@pytest.mark.parametrize("seed", range(4))
def test_gradients_pass_through_a_chain_of_products(torch, runner, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sides = [3, 8, 17] if runner.device == "cpu" else [9, 64, 200, 333, 1024]
    rows, width, hidden = (rng.choice(sides) for _ in range(3))
    shapes = {"x": (2, rows, width), "w": (hidden, width), "u": (width, hidden)}
    shapes |= {"b": (1, hidden), "dy": shapes["x"]}
    tensors = {
        name: matrix(torch, rng, runner.device, torch.bfloat16, *shape).mul_(shape[-1] ** -0.25)
        for name, shape in shapes.items()
    }
    code = "y = linear(silu(linear(x, w) + b), u) + x"
    code += "".join(f"; d{name} = grad(y, {name}, dy)" for name in "xwub")

    def function(dy, **given):
        x, w, u, b = leaves = [each.detach().requires_grad_() for each in given.values()]
        y = torch.nn.functional.silu(x @ w.T + b) @ u.T + x
        return [y.detach(), *torch.autograd.grad(y, leaves, dy)]

    actual = run(runner, code, ["y", "dx", "dw", "du", "db"], **tensors)
    assert_as_close_as_eager(torch, actual, function, tensors)


def test_one_kernel_takes_other_sizes_and_ranks_are_as_in_pytorch(torch, runner):
    def ones(*shape):
        return torch.randint(-2, 3, shape, device=runner.device).bfloat16()

    program = {"code": "y = matmul(x, w)", "outputs": ["y"]}
    kernel = runner.load(
        {"tensors": described({"x": ones(8, 16), "w": ones(16, 8)}), "program": program}
    )
    for rows, terms, columns in [
        (8, 16, 8),
        (130, 24, 264),
        (5, 3, 7),
        (1, 9, 4),
        (4, 0, 3),
        (0, 2, 2),
    ]:
        x, w = ones(rows, terms), ones(terms, columns)
        assert torch.equal(kernel(x=x, w=w), x @ w)
    for shapes in [[(8,), (8,)], [(8,), (2, 8, 3)], [(2, 3, 8), (8,)], [(2, 1, 4, 8), (3, 8, 2)]]:
        x, w = (ones(*shape) for shape in shapes)
        assert torch.equal(run(runner, program["code"], ["y"], x=x, w=w)[0], x @ w)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("y = matmul(x, x)", r"cannot multiply shapes \[4, 8\] and \[4, 8\]"),
        ("y = linear(x, cast(x, float32))", "needs floats of one dtype"),
        ("y = linear(x, sum(x, 0))", "needs a matrix for `weight`"),
    ],
)
def test_what_cannot_be_multiplied_is_refused(torch, kcd, runner, code, message):
    with pytest.raises(kcd.Error, match=message):
        run(runner, code, ["y"], x=torch.ones(4, 8, device=runner.device).half())


def test_a_fused_function_with_products_runs_anywhere(torch, kcd, runner):
    torch.manual_seed(0)
    functional = torch.nn.functional

    def block(x, w, u, b):
        hidden = functional.gelu(functional.linear(functional.layer_norm(x, [32]), w, b))
        return x + hidden @ u * 0.5

    shapes = (2, 5, 32), (48, 32), (48, 32), (48,)
    fused = kcd.fuse(block)
    # A call that is seen again may be replayed, and must then take the new tensors.
    for _ in range(5):
        given = [
            torch.randn(x, device=runner.device, dtype=torch.float64).requires_grad_()
            for x in shapes
        ]
        actual, expected = fused(*given), block(*given)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.square().sum(), given) for y in (actual, expected))
        )
        with torch.no_grad():
            torch.testing.assert_close(
                kcd.fuse(lambda x, w: (x @ w.T).relu())(*given[:2]), (given[0] @ given[1].T).relu()
            )
