"""A module that is assembled from PTX gives the very bits of one compiled from its C++."""

import random

import pytest

from tests.gpu.fused_case import DTYPES, FLOATS, described, random_view

OF_ANY = """
    x + y; x * y; maximum(x, y); minimum(x, y); x < y; x == y; x != x; where(x > y, x, y); x / y;
    cast(x, int8); cast(x, uint8); cast(x, int32); cast(x, int64); cast(x, bool); cast(x, bfloat16);
    cast(x, float16); cast(x, float64); cast(x, float8_e4m3fn); cast(x, float8_e5m2)
"""
OF_NUMBERS = "x - y; -x; abs(x); x // y; x % y; fmod(x, y); x // 7; x % 8; x ** 3; x / 4; 1 / x"
OF_INTEGERS = "x & y; x | y; x ^ y; ~x; x << 3; x >> 2; x << y; x >> y"
OF_FLOATS = """
    exp(x); exp2(x); expm1(x); log(x); log1p(x); sqrt(x); rsqrt(x); sin(x); cos(y); tan(x + y);
    tanh(x); sigmoid(x); erf(x); erfc(x); floor(x); round(x); atan2(x, y); x ** y; gelu(x); x / 3
"""
PROGRAMS = """
    softmax(x, 1); log_softmax(x, 0); cumsum(x, 1); argmax(x, 1); var(x, 0); sum(x * y);
    layer_norm(x, size(x, 1)); grad(rms_norm(x, size(x, 1)), x, y); transpose(x, 0, 1) * 2;
    cat([x, flip(y, [1])], 1); index_select(x, 0, argmin(y, 0)); amax(x, 0) + amin(y, 0);
    prod(x / 50, 1)
"""


def both_ways(runner, expressions, **tensors):
    outputs = [f"out{i}" for i in range(len(expressions))]
    code = "\n".join(f"{name} = {x.strip()}" for name, x in zip(outputs, expressions, strict=True))
    request = {"tensors": described(tensors), "program": {"code": code, "outputs": outputs}}
    kernels = [runner.load(request | {"configuration": x}) for x in ("", "from_source=1")]
    # A kernel that transposes its operands is compiled from C++ either way.
    if all(x.stride(-1) == 1 for x in tensors.values()):
        assert b".visible .entry" in kernels[0].artifact
    assert b".visible .entry" not in kernels[1].artifact
    return [[each] if len(outputs) == 1 else each for each in (x(**tensors) for x in kernels)]


def assert_same_bits(torch, names, assembled, compiled):
    for name, one, other in zip(names, assembled, compiled, strict=True):
        one, other = (x.double() if x.dtype.is_floating_point else x for x in (one, other))
        # Which NaN comes of an operation is the hardware's choice.
        same = (one == other) & (one.signbit() == other.signbit()) | one.isnan() & other.isnan()
        assert same.all(), name


@pytest.mark.parametrize("dtype", DTYPES)
def test_operations(torch, runner, dtype):
    torch.manual_seed(0)
    values = torch.randn(2, 4099, dtype=torch.float64) * 10 ** (torch.rand(2, 4099) * 9 - 3)
    if dtype in FLOATS:
        special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-40, 1, -1])
        values[0, :64], values[1, :64] = special.repeat(8), special.repeat_interleave(8)
    x, y = (values if dtype in FLOATS else values.long()).to(getattr(torch, dtype))
    if dtype not in FLOATS:
        y = y.where(y != 0, torch.ones_like(y))
    texts = [
        OF_ANY,
        *([] if dtype == "bool" else [OF_NUMBERS, OF_FLOATS if dtype in FLOATS else OF_INTEGERS]),
    ]
    expressions = ";".join(texts).split(";")
    for first in range(0, len(expressions), 8):
        some = expressions[first : first + 8]
        assert_same_bits(torch, some, *both_ways(runner, some, x=x.cuda(), y=y.cuda()))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("expression", [x.strip() for x in PROGRAMS.split(";")])
def test_schedules(torch, runner, expression, seed):
    rng = random.Random(f"{expression} {seed}")
    torch.manual_seed(seed)
    shape = rng.choice([(3, 5), (1000, 24), (64, 768), (33, 4099), (5, 40000), (4, 300000)])
    dtype = getattr(torch, rng.choice(FLOATS))
    x, y = (runner.place(random_view(torch, rng, shape, dtype)) for _ in range(2))
    assert_same_bits(torch, [expression], *both_ways(runner, [expression], x=x, y=y))


SCORE_MODS = [
    "score + slopes[h] * (kv_idx - q_idx)",
    "30 * tanh(score / 30)",
    "score * sigmoid(score) + pairs[q_idx, kv_idx]",
    "where((q_idx + kv_idx) % 3 == 0, score, sin(score) / (1 + abs(q_idx - kv_idx)))",
]


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("score_mod", SCORE_MODS)
def test_a_spliced_score_mod(torch, kcd, score_mod, dim, portable):
    from tests.gpu.attention_case import operands_of

    torch.manual_seed(0)
    q, k, v, grad_out = torch.randn(4, 2, 2, 333, dim, device="cuda").bfloat16()
    tables = {"slopes": torch.rand(2).cuda() / 8, "pairs": torch.randn(333, 333).cuda().bfloat16()}
    given = {"query": q, "key": k, "value": v} | {n: x for n, x in tables.items() if n in score_mod}
    options = {"score_mod": score_mod, "mask_mod": "q_idx >= kv_idx", "portable": portable}

    def both_passes(configuration):
        request = operands_of(given) | {"configuration": configuration}
        forward = kcd.compile(request | {"attention": options | {"return_lse": True}})
        backward = kcd.compile(
            request | {"attention": options | {"backward": True, "deterministic": True}}
        )
        out, lse = forward(**given)
        return out, lse, *backward(**given, out=out, lse=lse, grad_out=grad_out)

    names = "out", "lse", "dq", "dk", "dv"
    assert_same_bits(torch, names, both_passes(""), both_passes("from_source=1"))
