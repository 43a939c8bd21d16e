"""Attention's dropout: that its draws are random, and that the kernels make those very draws."""

import itertools

import pytest
import torch

from tests.gpu import dropout
from tests.support.daemon import example
from tests.support.stock_client import refusal

SEED = {"name": "dropout_seed", "dtype": "int64", "shape": [1]}
# Standard deviations. A figure from a sound generator is further out once in 26 million.
UNLIKELY = 5.5


@pytest.fixture(scope="module")
def draws():
    return dropout.draws(0, (2, 2, 512, 512), "cpu")


def test_the_draws_are_uniform_in_all_of_their_bits(draws):
    counts = draws.flatten().bincount(minlength=2**16).double()
    chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(chi_squared - 65535) / (2 * 65535) ** 0.5 < UNLIKELY


@pytest.mark.parametrize("probability", [0.01, 0.1, 0.5, 0.9])
def test_every_row_and_column_drops_at_the_rate(draws, probability):
    kept = (draws >= probability * 2**16).double()
    for others in ((0, 1, 2, 3), (0, 1, 2), (0, 1, 3), (2, 3)):
        rates = kept.mean(others)
        count = kept.numel() / rates.numel()
        deviations = (rates - (1 - probability)) / (probability * (1 - probability) / count) ** 0.5
        assert deviations.abs().max() < UNLIKELY


def test_no_draw_tells_of_a_neighbour_another_head_or_the_next_seed(draws):
    def unit(values):
        return (values.float() - 32767.5) / (2**16 / 12**0.5)

    x = unit(draws)
    lags = (0, 1, 2, 3, 4, 7, 8, 9, 16, 24, 32, 64, 128)
    products = [x * x.roll(lag, (2, 3)) for lag in itertools.product(lags, lags) if any(lag)]
    products += [x[0] * x[1], x[:, 0] * x[:, 1], (x * x.mT).triu(1) * 2**0.5]
    products += [x * unit(dropout.draws(seed, x.shape, "cpu")) for seed in (1, 2, 1 << 32, -1)]
    # The corners of a rectangle, which a function of the row and one of the column would give away.
    products += [x * x.roll(n, 2) * x.roll(n, 3) * x.roll((n, n), (2, 3)) for n in lags[1:]]
    assert max(abs(each.sum()) / each.numel() ** 0.5 for each in products) < UNLIKELY


@pytest.mark.parametrize(
    ("probability", "seeds", "cause"),
    [
        (-0.1, [SEED], "from 0 to 1"),
        (1.5, [SEED], "from 0 to 1"),
        ("NaN", [SEED], "from 0 to 1"),
        (0.1, [], "needs a tensor named `dropout_seed`"),
        (0.1, [SEED | {"dtype": "int32"}], "int64 [1]"),
        (0.1, [SEED | {"shape": [2]}], "has 2 elements"),
    ],
)
def test_a_wrong_probability_or_seed_is_refused(probability, seeds, cause, daemon):
    request = example("causal.json", attention={"dropout": probability})
    request["tensors"] += seeds
    assert cause in refusal("INVALID_ARGUMENT", daemon.compile, request)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("probability", [2**-20, 0.3, 1])
@pytest.mark.parametrize("queries", [1, 250])
def test_both_passes_drop_the_specified_weights(kcd, portable, probability, queries):
    from tests.gpu.attention_case import Case

    # With equal scores, and values and gradients that are the identity, results are the weights.
    shape = (2, 3, queries, 256)
    eye = torch.eye(256, dtype=torch.float16, device="cuda").repeat(2, 3, 1, 1)
    query = eye.new_zeros(shape)
    case = Case(
        query,
        eye,
        eye,
        captured={"dropout_seed": torch.tensor([-7], device="cuda")},
        options={"dropout": probability, "portable": portable},
    )
    expected = dropout.factors(-7, probability, shape, "cuda") / 256
    out, lse, _ = case.forward()
    *_, grad_value = case.backward(out, lse, eye[:, :, :queries], torch.zeros_like(lse))
    for weights in (out, grad_value.mT[:, :, :queries]):
        assert torch.equal(weights == 0, expected == 0)
        torch.testing.assert_close(weights.double(), expected, rtol=2e-3, atol=0)
