"""Random programs of views, joins, gathers and folds through kcd.fuse, with two orders of gradient.

They are in float64, so that any difference from eager is a fault. Each runs at several sizes and
layouts, which a variant's guards must tell apart. KCD_TEST_PROGRAMS sets how many there are.
"""

import os
import random

import kcd
import pytest
import torch
from torch.nn import functional

from tests.gpu.fused_case import Runner, random_view
from tests.gpu.torch_support import DEVICE

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")

COUNT = int(os.environ.get("KCD_TEST_PROGRAMS", "100" if DEVICE == "cuda" else "24"))


def regrouped(x, n):
    """Shapes whose runs of elements do not nest in one another."""
    factors = [each for each in (2, 3, 4, 5, 6) if x.numel() % each == 0] or [1]
    return x.reshape(factors[n % len(factors)], x.numel() // factors[n % len(factors)])


def indices_like(x, dim, count):
    shape = [count if at == dim else size for at, size in enumerate(x.shape)]
    generator = torch.Generator().manual_seed(0)
    return torch.randint(max(x.shape[dim], 1), shape, generator=generator).to(DEVICE)


def fitted(y, x):
    """Something made of `y` that broadcasts to `x`."""
    if y.numel() == x.numel():
        return y.reshape(x.shape)
    return y.sum() if x.shape[-1] > y.numel() else y.flatten()[: x.shape[-1]]


# Of a value with dimensions, any other value, two of its dimensions and a small number.
STEPS = [
    lambda x, y, d, e, n: x * fitted(y, x).sin(),
    lambda x, y, d, e, n: x.cos() + fitted(y, x),
    lambda x, y, d, e, n: torch.where(x > 0.13, x.tanh(), fitted(y, x)),
    lambda x, y, d, e, n: x.transpose(d, e),
    lambda x, y, d, e, n: regrouped(x, n),
    lambda x, y, d, e, n: x.flatten(min(d, e), max(d, e)),
    lambda x, y, d, e, n: x.movedim(d, -1)[..., n % 3 :: 1 + n % 4],
    lambda x, y, d, e, n: x.movedim(d, 0)[: -1 - n % 2],
    lambda x, y, d, e, n: x.chunk(2, d)[-1],
    lambda x, y, d, e, n: x.flip(d),
    lambda x, y, d, e, n: x.roll(n - 5, d),
    lambda x, y, d, e, n: torch.cat([x.sin(), x.narrow(d, 0, x.shape[d] // 2), -x][n % 2 :], d),
    lambda x, y, d, e, n: torch.stack([x, x * fitted(y, x)], d + n % 2).flatten(d, d + 1),
    lambda x, y, d, e, n: functional.pad(x.transpose(d, -1), (n % 3, n % 2), value=0.5),
    lambda x, y, d, e, n: x.repeat_interleave(2, d),
    lambda x, y, d, e, n: x.repeat(*(2 if at == d else 1 for at in range(x.ndim))),
    lambda x, y, d, e, n: x.unsqueeze(d).expand(*x.shape[:d], 3, *x.shape[d:]).flatten(d, d + 1),
    lambda x, y, d, e, n: x.gather(d, indices_like(x, d, 1 + n % 3)) if x.numel() else x,
    lambda x, y, d, e, n: x - x.mean((d, e) if d != e else d, keepdim=True),
    lambda x, y, d, e, n: x.sum(d, keepdim=x.ndim == 1),
    lambda x, y, d, e, n: x * x.amax(d, keepdim=True) if x.numel() else x,
    lambda x, y, d, e, n: x.softmax(d),
    lambda x, y, d, e, n: x + x.logsumexp(e, keepdim=True),
    lambda x, y, d, e, n: functional.layer_norm(x, x.shape[d:], eps=0.1),
]


def random_function(seed):
    def function(x, y):
        rng, values = random.Random(seed), [y, x]
        for _ in range(rng.randint(2, 7)):
            step, other = rng.choice(STEPS), rng.choice(values)
            value = values[-1] if rng.random() < 0.8 else rng.choice(values)
            d, e, n = (rng.randrange(60) for _ in range(3))
            values.append(step(value, other, d % value.ndim, e % value.ndim, n))
        return values[-1], rng.choice(values) * 2

    return function


def with_gradients(function, inputs, orders):
    found = list(results := function(*inputs))
    for _ in range(orders):
        generator = torch.Generator().manual_seed(1)
        terms = (x * torch.randn(x.shape, generator=generator).to(x) for x in results)
        # With the inputs in it, a loss has a gradient even where a result is a constant.
        loss = sum(x.sum() for x in (*terms, *inputs))
        results = torch.autograd.grad(loss, inputs, create_graph=True)
        found += results
    return found


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_program_and_its_gradients_are_eagers(seed):
    rng, function = random.Random(-seed), random_function(seed)
    fused, ranks = kcd.fuse(function), (rng.randint(1, 3), rng.randint(1, 2))
    for orders in (2, 1, 0):
        shapes = (rng.choices([1, 2, 3, 4, 6, 8, 8, 12, 17], k=rank) for rank in ranks)
        views = (random_view(torch, rng, shape, torch.float64) for shape in shapes)
        inputs = [Runner(kcd, DEVICE).place(x).normal_().requires_grad_() for x in views]
        actual, expected = (with_gradients(f, inputs, orders) for f in (fused, function))
        torch.testing.assert_close(actual, expected, equal_nan=True)
