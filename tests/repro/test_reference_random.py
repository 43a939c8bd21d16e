"""Random code, dtypes and layouts raise no alarm, and a small error in them does.

$KCD_TEST_CASES says how many.
"""

import os
import random
import re

import numpy as np
import pytest

from tests.repro.support import checking, relabelled
from tests.repro.test_reference import AWKWARD

SEEDS = range(int(os.environ.get("KCD_TEST_CASES", "6")))
FLOATS = ["float16", "float32", "float32", "float64"]
INTEGERS = ["bool", "uint8", "int8", "int16", "int32", "int64"]
UNARY = """abs sign square reciprocal floor ceil trunc round frac sqrt rsqrt exp exp2 expm1 log log2
log10 log1p erf erfc sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sigmoid logsigmoid
silu gelu mish relu relu6 leaky_relu elu celu selu softplus softsign hardtanh hardsigmoid hardswish
hardshrink softshrink tanhshrink"""
BINARY = "remainder fmod pow copysign minimum maximum hypot logaddexp atan2 floor_divide"
# F is a float, I an integer and B a bool.
FORMS = {
    "F": [
        *["UNARY(F)"] * 6,
        *["BINARY(F, F)"] * 3,
        *(f"(F {operator} F)" for operator in "+-*/"),
        *("(F * 2.5)", "(F + I)", "(F * s)", "(F if B else F)", "lerp(F, F, F)", "(F ** 3)"),
        *("clamp(F, F, F)", "cast(F, bfloat16)", "cast(F, float64)", "cast(I, float32)"),
        *("cast(cast(F, float8_e4m3fn), float32)", 'div(F, F, rounding_mode="trunc")', "t[I % 7]"),
    ],
    "I": [
        *(f"(I {operator} I)" for operator in ("+", "-", "*", "&", "|", "^", "<<", ">>")),
        *("(I // (I | 1))", "(I % (I | 1))", "abs(I)", "(~I)", "maximum(I, I)", "(I if B else I)"),
        *("cast(F, int32)", "cast(F, uint8)", "cast(F, int64)", "cast(B, int16)", "(I + n)"),
    ],
    "B": [
        *("(F < F)", "(F == F)", "(F >= 0.5)", "(I != I)", "(I <= F)", "isnan(F)", "signbit(F)"),
        *("isinf(F)", "(B & B)", "(B ^ B)", "(not B)"),
    ],
}
FOLDS = {
    "F": ["sum(F)", "mean(F)", "var(F)", "std(F)", "amax(F)", "amin(F)", "prod(F)"],
    "I": ["sum(I)", "prod(I)", "amax(I)", "argmax(F)", "argmin(F)", "argmax(I)"],
    "B": ["any(B)", "all(B)"],
}
LEAVES = {"F": ["x", "y"], "I": ["(i + 0)", "index(-1)"], "B": ["(x > y)", "(i == 1)"]}


def expression(rng, kind, depth, folds):
    if depth == 0:
        return rng.choice(LEAVES[kind])
    is_fold = folds and rng.random() < 0.25
    form = rng.choice((FOLDS if is_fold else FORMS)[kind])
    if is_fold:
        form = form.replace(")", ", broadcast=True)")
    form = form.replace("UNARY", rng.choice(UNARY.split())).replace(
        "BINARY", rng.choice(BINARY.split())
    )
    return re.sub(r"\b[FIB]\b", lambda m: expression(rng, m[0], rng.randrange(depth), folds), form)


def tensor(rng, shape, dtype, awkward):
    """Transposed, strided and broadcast at random."""
    order = rng.sample(range(len(shape)), len(shape))
    step = rng.choice([1, 1, 2])
    draw = np.random.default_rng(rng.getrandbits(32))
    values = draw.normal(size=[shape[d] * step for d in order]) * rng.choice([0.1, 1, 1, 30])
    if awkward and dtype in FLOATS:
        special = draw.choice([*AWKWARD, *np.negative(AWKWARD)], values.shape)
        values = np.where(draw.random(values.shape) < awkward, special, values)
    with np.errstate(over="ignore"):
        array = (values if dtype in FLOATS else (values * 40).astype(int)).astype(dtype)
    array = array[(slice(None, None, step),) * len(shape)].transpose(np.argsort(order))
    return array[tuple(slice(1 if rng.random() < 0.15 else None) for _ in shape)]


def problem(rng, code, outputs, folds, awkward, floats=FLOATS):
    shape = [rng.choice([1, 3, 8, 37]) for _ in range(rng.randrange(3))] + [
        rng.choice([5, 70, 300])
    ]
    dtypes = {"x": rng.choice(floats), "y": rng.choice(floats), "i": rng.choice(INTEGERS)}
    tensors = {name: tensor(rng, shape, dtype, awkward) for name, dtype in dtypes.items()}
    tensors["t"] = np.linspace(-2, 2, 7, dtype=np.float32)
    # Every operand has a use, so that none draws a warning.
    kernel = {"code": f"unused = x + y + i + t[0] + s + n\n{code}", "outputs": outputs}
    dims = rng.sample(range(len(shape)), rng.randint(1, len(shape)))
    request = {
        "target": "host",
        "tensors": [
            {"name": name, "dtype": str(x.dtype), "shape": x.shape}
            | {"strides": [stride // x.itemsize for stride in x.strides]}
            for name, x in tensors.items()
        ],
        "scalars": [{"name": "s", "dtype": "float32"}, {"name": "n", "dtype": "int64"}],
    }
    if folds:
        request["reduction"] = kernel | {"dims": dims, "keepdim": rng.random() < 0.5}
    else:
        request["pointwise"] = kernel
    return request, tensors | {"s": rng.uniform(-3, 3), "n": rng.randint(-9, 9)}


@pytest.fixture
def kcd(package, tmp_path):
    with checking(tmp_path):
        yield package


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_right_kernel_raises_no_alarm(kcd, tmp_path, seed):
    rng = random.Random(seed)
    folds = seed % 2 == 1
    forms = ["cast({}, float16)", "cast({}, float32)", "cast({}, float64)"]
    values = [rng.choice(forms).format(expression(rng, "F", 4, folds)) for _ in range(10)]
    values += [expression(rng, kind, 4, folds) for kind in "IIBB"]
    code = "\n".join(f"out{n} = {value}" for n, value in enumerate(values))
    outputs = [f"out{n}" for n in range(len(values))]
    request, operands = problem(rng, code, outputs, folds, awkward=rng.choice([0, 0.01, 0.3]))
    kcd.compile(request)(**operands)
    assert list(tmp_path.glob("before-launch-*"))


@pytest.mark.parametrize(
    ("formula", "folds"),
    [
        ("gelu(x) * silu(y) + tanh(x * s)", False),
        ("exp(x - amax(x)) / sum(exp(x - amax(x))) + y * 0", True),
        ("(x - mean(x)) * rsqrt(var(x, correction=0) + 1e-5) + y", True),
    ],
)
@pytest.mark.parametrize("seed", SEEDS[::3])
def test_an_error_of_a_thousandth_shows_in_most_elements(kcd, tmp_path, formula, folds, seed):
    code = f"out = ({formula}) * 1.001"
    request, operands = problem(random.Random(seed), code, ["out"], folds, 0, ["float32"])
    (tmp_path / "k.kcd").write_bytes(
        relabelled(kcd.compile(request).artifact, "* 1.001", "* 1.002")
    )
    with pytest.raises(kcd.Error) as caught:
        kcd.load(tmp_path / "k.kcd")(**operands)
    wrong, checked = map(int, re.search(r"(\d+) of the (\d+)", str(caught.value)).groups())
    assert wrong > checked / 2
