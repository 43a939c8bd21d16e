"""No formula of torch.compile(backend="kcd") overflows or underflows where eager's does not."""

import itertools

import kcd.torch
import pytest
import torch
from torch.nn import functional as F

from tests.gpu.backend_support import compiled, kernels
from tests.gpu.torch_support import DEVICE

pytest_plugins = ["tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("backend")

each_float = pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)

# These have a formula of the backend's own in one pass or both.
POINTWISE = {
    "add": lambda x, y, z: torch.add(x, y, alpha=2),
    "sub": lambda x, y, z: torch.sub(x, y, alpha=1.5),
    "addcmul": torch.addcmul,
    "scaled addcmul": lambda x, y, z: torch.addcmul(x, y, z, value=0.25),
    # Dynamo takes the function of this name apart before any backend sees it.
    "addcdiv": lambda x, y, z: x.addcdiv(y, z, value=0.25),
    "lerp": torch.lerp,
    "sigmoid": lambda x, y, z: x.sigmoid(),
    "tanh": lambda x, y, z: x.tanh(),
    "silu": lambda x, y, z: F.silu(x),
    "gelu": lambda x, y, z: F.gelu(x),
    "tanh gelu": lambda x, y, z: F.gelu(x, approximate="tanh"),
    "logsigmoid": lambda x, y, z: F.logsigmoid(x),
}
ALONG_ROWS = {
    "mean": lambda x: x.mean(1),
    "var": lambda x: x.var(1),
    "std": lambda x: x.std(1),
    "var_mean": lambda x: torch.var_mean(x, 1)[1],
    "std_mean": lambda x: torch.std_mean(x, 1, correction=0)[0],
    "prod": lambda x: x.prod(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, [3]),
    "rms_norm": lambda x: F.rms_norm(x, [3], eps=1e-6),
    "cross_entropy": lambda x: F.cross_entropy(x, x[:, 0].gt(0).long(), reduction="none"),
}


# These add up a row. If its terms of one sign overflow, the order decides, which eager leaves open.
PLAIN_SUMS = ("mean", "the gradient of var", "the gradient of std", "the gradient of std_mean")


def triples(dtype):
    """Every three of some numbers from all over the dtype's range."""
    limits = torch.finfo(dtype)
    sizes = [limits.max, limits.max * 0.6, limits.max**0.75, limits.max**0.4, 90, 1.5]
    sizes += [limits.tiny**0.75, limits.tiny * 8]
    numbers = [0, *sizes, *(-size for size in sizes)]
    return torch.tensor([*itertools.product(numbers, repeat=3)], dtype=dtype, device=DEVICE)


def results(run, names, inputs, seed):
    """By name, each operator's result, and the gradient of its first input."""
    leaves = [inputs.clone().requires_grad_() for _ in names]
    ends = run(leaves)
    seeds = [seed if end.ndim == 2 else seed[:, -1] for end in ends]
    gradients = torch.autograd.grad(ends, leaves, seeds)
    labels = [*names, *(f"the gradient of {name}" for name in names)]
    return dict(zip(labels, (each.detach() for each in (*ends, *gradients)), strict=True))


def assert_in_range(run, names, inputs, seed):
    fast = compiled(run)
    actual, expected = (results(each, names, inputs, seed) for each in (fast, run))
    assert kernels(kcd.torch.explain(fast, [inputs.clone().requires_grad_() for _ in names]))
    wide = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    adds_up = wide.clamp(min=0).sum(1).isfinite() & wide.clamp(max=0).sum(1).isfinite()
    faults = []
    for label, theirs in expected.items():
        mine, finite = actual[label], theirs.isfinite()
        assert finite.float().mean() > 0.2, label
        wrong = finite & ~mine.isfinite()
        if label in ("var", "std", "std_mean", "prod"):
            # The others subtract, so a 0 may be rounding's and not underflow's.
            wrong |= finite & (mine == 0) & (theirs.abs() >= torch.finfo(mine.dtype).tiny)
        if label in PLAIN_SUMS:
            wrong[~adds_up] = False
        if wrong.any():
            at = tuple(wrong.nonzero()[0])
            faults.append(
                f"{label} of {inputs[at[0]].tolist()}, seeded {seed[at[0]].tolist()}, is "
                f"{mine[at]} and not {theirs[at]}, among {wrong.sum()} such"
            )
    assert not faults, "\n".join(faults)


@each_float
def test_pointwise_operators_are_finite_wherever_eagers_are(dtype):
    def run(leaves):
        return [each(*x.unbind(1)) for each, x in zip(POINTWISE.values(), leaves, strict=True)]

    inputs = triples(dtype)
    assert_in_range(run, POINTWISE, inputs, inputs)


@each_float
def test_reductions_are_finite_wherever_eagers_are(dtype):
    def run(leaves):
        return [each(x) for each, x in zip(ALONG_ROWS.values(), leaves, strict=True)]

    inputs = triples(dtype)
    seed = torch.tensor([0.5, -1, 2], dtype=dtype, device=DEVICE).repeat(len(inputs), 1)
    assert_in_range(run, ALONG_ROWS, inputs, seed)


def test_a_standard_deviation_may_have_a_square_that_overflows_or_underflows():
    x = torch.tensor([[1e30, -1e30, 3e30], [1e-30, -1e-30, 3e-30]], device=DEVICE)
    for each in compiled(lambda x: (x.std(1), torch.std_mean(x, 1)[0]))(x):
        torch.testing.assert_close(each.cpu(), torch.tensor([2e30, 2e-30]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_an_operator_that_dynamo_takes_apart_does_not_overflow_between_its_steps(as_tensor):
    def function(x, large, small, factor, four):
        squares, quotients, sums = x.clone(), x.clone(), large.neg()
        squares.addcmul_(large, large, value=factor)
        quotients.addcdiv_(large, small, value=factor)
        sums.add_(large, alpha=four)
        own = x.clone().add_(torch.mul(large, 4))
        return squares, quotients, sums, torch.addcdiv(x, large, small, value=factor), own

    x, large, small = torch.tensor([[8], [2**14], [2**-4]], dtype=torch.half, device=DEVICE)
    numbers = [torch.tensor(each) if as_tensor else each for each in (2.0**-15, 4.0)]
    results = compiled(function)(x, large, small, *numbers)
    assert [each.item() for each in results] == [8200, 16, 3 * 2**14, 16, torch.inf]
    assert {each.dtype for each in results} == {torch.half}


@pytest.mark.parametrize(
    ("call", "right"),
    [
        ("x.clone().addcmul_(large, large, value=2.0**-15)", 8200),
        ("x.clone().addcdiv_(large, 1 / large, value=2.0**-15)", 8200),
        ("torch.addcdiv(x, large, 1 / large, value=2.0**-15)", 8200),
        ("large.neg().add_(large, alpha=x[0] / 2)", 3 * 2**14),
    ],
)
def test_nor_does_one_in_code_with_no_source(call, right):
    x, large = torch.tensor([[8], [2**14]], dtype=torch.half, device=DEVICE)
    assert compiled(eval(f"lambda x, large: {call}"))(x, large).item() == right
