"""Random programs of views, broadcasts, reductions and mutations, beside eager.

KCD_TEST_PROGRAMS sets how many.
"""

import os
import random

import pytest
import torch

from tests.gpu.backend_support import assert_same, compiled
from tests.gpu.torch_support import DEVICE, randn

pytest_plugins = ["tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("backend")

COUNT = int(os.environ.get("KCD_TEST_PROGRAMS", 40 if DEVICE == "cuda" else 4))


def expression(rng, name, x, other):
    dim, second = (rng.randrange(max(x.ndim, 1)) for _ in range(2))
    size = x.shape[dim] if x.ndim else 1
    start, factor, keep = rng.randrange(size), rng.choice([2, 3, 4]), rng.random() < 0.6
    return rng.choice(
        [
            *[f"{name} {symbol} {other}" for symbol in "+-*+-*"],
            f"{name}.sin()",
            f"torch.maximum({name}, {other}.reshape({name}.shape))",
            f"{name}.transpose({dim}, {second})",
            f"{name}.transpose({dim}, {second}).contiguous()",
            f"{name}.narrow({dim}, {start}, {rng.randint(1, size - start)})",
            f"{name}[..., {start % 2}::2]",
            f"{name}.select({dim}, {start})",
            f"{name}.chunk(2, {dim})[-1]",
            f"{name}.unflatten({dim}, ({factor}, -1))",
            f"{name}.flatten({dim}, {second})",
            f"{name}.reshape(-1, {factor})",
            f"{name}.unsqueeze({dim})",
            f"{name}.expand_as({other})",
            f"{name}.sum({dim}, {keep})",
            f"{name}.mean(({dim}, {second}), {keep})",
            f"{name} - {name}.amax({dim}, True)",
            f"{name}.softmax({dim})",
            f"{name} * torch.arange({name}.shape[-1], device=DEVICE)",
            f"torch.cat([{name}, {other}], {dim})",
            f"torch.cat({name}.chunk(2, {dim})[::-1], {dim})",
            f"{name}.cumsum({dim})",
            # This stays in PyTorch, and so parts two regions.
            *[f"{name}.logcumsumexp({dim})"] * 3,
            f"{name}.roll({start - 1}, {dim}).flip({second})",
            f"torch.nn.functional.pad({name}, ({start}, {factor - 3}))",
            f"{name}.index_select({dim}, torch.arange(3, device=DEVICE) % {size})",
            f"{name}.add_({other}.cos())",
        ]
    )


def random_function(rng, inputs):
    """Each line is tried in eager, and kept if it runs."""
    known = {f"v{at}": x.detach().clone() for at, x in enumerate(inputs)}
    lines = [f"def function({', '.join(known)}):"]
    while len(lines) < 24:
        names = list(known)
        name = rng.choice(names[-3:] if rng.random() < 0.7 else names)
        text = expression(rng, name, known[name], rng.choice(names))
        if "add_" in text and (inputs[0].requires_grad or any("expand" in x for x in lines)):
            continue
        try:
            value = eval(text, globals(), known)
        except (RuntimeError, IndexError):
            continue
        if 1 < value.numel() < 5000 and value.ndim <= 5:
            lines.append(f"    v{len(known)} = {text}")
            known[f"v{len(known)}"] = value
    results = rng.sample(list(known)[3:-2], 4) + list(known)[-2:]
    source = "\n".join([*lines, f"    return {', '.join(results)}"])
    print(source)
    scope = dict(globals())
    exec(source, scope)
    return scope["function"]


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_program_matches_eager(seed):
    rng, trains, dynamic = random.Random(seed), seed % 2 == 1, seed % 8 >= 6
    shapes = [(4, 6, 4), (4, 6, 4), rng.choice([(4,), (6, 1), (4, 4)])]
    mine = [randn(*shape, dtype=torch.float64) for shape in shapes]
    mine[1] = mine[1].transpose(0, 2)
    theirs = [x.clone().requires_grad_(trains) for x in mine]
    function = random_function(rng, [x.requires_grad_(trains) for x in mine])
    actual, expected = compiled(function, dynamic=dynamic)(*mine), function(*theirs)
    assert_same((actual, mine), (expected, theirs))
    if trains:
        sum(x.cos().sum() for x in (*actual, *expected)).backward()
        for x, y in zip(mine, theirs, strict=True):
            torch.testing.assert_close(x.grad, y.grad)
