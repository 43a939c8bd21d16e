"""Random 16-bit programs that use a value both inside a reduction and beside its result.

Each compares a value with a bound of its own row, as a softmax does, and gives the outcome to a
function with a narrow domain. If two uses of the value see different numbers, the result is NaN
or infinite. KCD_TEST_PROGRAMS sets how many programs there are.
"""

import math
import os
import random

import torch

from tests.gpu.torch_support import DEVICE

COUNT = int(os.environ.get("KCD_TEST_PROGRAMS", 60 if DEVICE == "cuda" else 8))
ROWS, COLUMNS = 24, 40

# Eager rounds each of these, and no 16-bit number holds the exact result.
STEPS = [
    *("{} * 0.3", "{} / 0.3", "{} * 1.7", "{} + 0.1", "0.7 - {}", "{} * y", "{} + y", "{} * w"),
    *("{} / (y.abs() + 1.5)", "torch.nn.functional.silu({})", "torch.addcmul({}, y, w)"),
    *("({}).float().mul(0.9).to(x.dtype)", "({}).sigmoid() * 3.3", "({}).sin() * 1.1"),
]
# These change no number.
COPIES = [
    *("{}", "{}", "({}).clone()", "(-(-{}))", "({}).float().to(x.dtype)", "({} * 1)"),
    *("torch.where(y > 0, {0}, {0})", "({}).double().to(x.dtype)"),
]
VIEWS = ["({}).t().contiguous().t()", "({}).flatten().view(x.shape)", "({})[None][0]"]
# `a` and `b` are the same value. Each result is finite, and at most the given magnitude.
SMOOTH_USES = [
    ("(({a} - {b}.amin({dim}, True)) * 512 + 0.01).log()", None),
    ("(({a} - {b}.amax({dim}, True)) * 512).exp()", 1),
    ("({a} * 300 - ({b} * 300).amax({dim}, True)).exp()", 1),
    ("({a} * 300 - ({b} * 300).logsumexp({dim}, True)).exp()", 1),
    ("1 / (({a} - {b}.amax({dim}, True)) * 30000).exp().sum({dim}, True)", 1),
    ("{a} / ({a} >= {b}.amax({dim}, True)).sum({dim}, True)", None),
    ("({b}.amax({dim}, True) - {a} + 1e-4).sqrt()", None),
    ("{a}.amax({dim}, True) * {b}.amin({dim}, True)", None),
]
# These have an infinite slope at the bound, which makes eager's gradient NaN all along the row.
STEEP_USES = [
    ("({a} / {b}.abs().amax({dim}, True)).acos()", 3.15),
    ("({a}.abs() / {b}.abs().amax({dim}, True)).asin()", 1.58),
    ("(1 - {a}.abs() / {b}.abs().amax({dim}, True)).sqrt()", 1),
    ("({b}.amax({dim}, True) - {a}).sqrt()", None),
    ("({a} - {b}.amin({dim}, True)).sqrt()", None),
    ("({a} + (-{b}).amax({dim}, True)).sqrt()", None),
    ("({b}.float().amax({dim}, True) - {a}).sqrt()", None),
    ("(({b} * 0.7).amax({dim}, True) - {a} * 0.7).sqrt()", None),
    ("({a}.abs() * 1.3 / ({b}.abs() * 1.3).amax({dim}, True)).acos()", 1.58),
    ("({a}.abs().sum({dim}, True) - {b}.abs().amax({dim}, True)).sqrt()", None),
    # The bound is a number, the integers `n` or the 0-d float32 `s`, which 16 bits do not hold.
    ("({a}.clamp(min=0.3) - 0.3).sqrt()", None),
    ("(0.9 - torch.where({a} < 0.9, {b}, 0.9)).sqrt()", None),
    ("(1 - torch.nn.functional.hardtanh({a}, 0.0, 0.3) / 0.3).sqrt()", 1),
    ("(1 - ({a} * 3000).minimum(n) / n).sqrt()", None),
    ("(n - ({a} * 3000).clamp(max=n)).sqrt()", None),
    ("(1 - {a}.minimum(s) / s).sqrt()", None),
]
USES_EACH = 3


def random_program(seed, uses):
    """Gives a plain function of x, y, w, n and s, and the bound on each of its first results."""
    rng = random.Random(seed)
    copies, dim = COPIES + VIEWS, rng.choice([0, 1, -1])
    lines, results, bounds = ["def function(x, y, w, n, s):"], [], []
    for at in range(USES_EACH):
        # Eight seeds in a row meet every use.
        use, most = uses[(seed * USES_EACH + at) % len(uses)]
        written = "x"
        for step in rng.sample(STEPS, rng.randint(1, 3)):
            written = f"({step.format(written)})"
        lines.append(f"    v{at} = {written}")
        a, b = (rng.choice(copies).format(rng.choice([f"v{at}", f"v{at}", written])) for _ in "ab")
        results.append(use.format(a=a, b=b, dim=dim))
        bounds.append(most)
    # A value that is also a result reaches memory, so another kernel may load it.
    results += [f"v{at}" for at in range(USES_EACH) if rng.random() < 0.3]
    source = "\n".join([*lines, "    return (", *(f"        {each}," for each in results), "    )"])
    print(source)
    scope = {"torch": torch}
    exec(compile(source, f"<program {seed}>", "exec"), scope)
    return scope["function"], bounds


def random_inputs(seed, grad):
    generator = torch.Generator().manual_seed(seed)
    dtype = (torch.bfloat16, torch.float16)[(seed + seed // 6) % 2]
    shapes = (ROWS, COLUMNS), (ROWS, COLUMNS), (COLUMNS,)
    tensors = (torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes)
    floats = [each.requires_grad_(grad) for each in tensors]
    n = torch.randint(2049, 4096, [COLUMNS], generator=generator)
    return [*floats, n.to(DEVICE), torch.tensor(0.3, device=DEVICE)]


def assert_finite_where_eager_is(actual, expected, what):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    finite = expected.isfinite()
    wrong = finite & ~actual.isfinite()
    assert not wrong.any(), f"{what} has {actual[wrong][:4]}, and eager has {expected[wrong][:4]}"
    return finite.float().mean()


def check_program(seed, make_fast, *, grad=False):
    """`make_fast` is given the program's function, as kcd.fuse or torch.compile is."""
    function, bounds = random_program(seed, SMOOTH_USES + ([] if grad else STEEP_USES))
    inputs = random_inputs(seed, grad)
    actual, expected = make_fast(function)(*inputs), function(*inputs)
    # The share of each tensor that is finite in eager. The rest proves nothing.
    checked = [
        assert_finite_where_eager_is(*pair, f"result {at}")
        for at, pair in enumerate(zip(actual, expected, strict=True))
    ]
    for at, most in enumerate(bounds):
        beyond = actual[at].abs() > (math.inf if most is None else most)
        assert not (beyond & expected[at].isfinite()).any(), f"result {at} passes {most}"
    if grad:
        # Small seeds keep float16's gradients clear of its largest number.
        seeds = [torch.full_like(each, 2.0**-12) for each in expected]
        found = (
            torch.autograd.grad(results, inputs[:3], seeds, materialize_grads=True)
            for results in (actual, expected)
        )
        checked += [
            assert_finite_where_eager_is(*pair, f"the gradient of {name}")
            for name, *pair in zip("xyw", *found, strict=True)
        ]
    assert sum(checked) / len(checked) > 0.8, "too little of this program is finite in eager"
