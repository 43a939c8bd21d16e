"""Every kernel once, at small and ragged sizes: what `scripts/gpu sanitize` runs."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.gpu import test_products as products
from tests.gpu.test_program_schedules import CASES as SCHEDULES
from tests.gpu.test_program_schedules import check_schedule
from tests.gpu.test_reduction import FORMS, check_form

EXAMPLES = Path(__file__).parents[2] / "examples"
CAUSAL = {"mask_mod": "q_idx >= kv_idx"}
ALIBI = CAUSAL | {"score_mod": "score + slopes[h] * (kv_idx - q_idx)", "learned": ("slopes",)}
TABLE = {"mask_mod": "doc[q_idx] == doc[kv_idx]"}
PROBLEMS = {
    "causal": (333, 128, CAUSAL),
    "alibi": (333, 128, ALIBI),
    "small_head": (333, 64, CAUSAL),
    "large_head": (150, 256, {}),
    "table": (2046, 64, TABLE | {"heads": 1}),
    "deterministic": (333, 128, CAUSAL | {"options": {"deterministic": True}}),
    "portable": (333, 128, CAUSAL | {"options": {"portable": True}}),
    "unaligned": (150, 27, TABLE | {"layout": "offset"}),
    "dropout": (333, 64, CAUSAL | {"options": {"dropout": 0.1}}),
    "latent_heads": (150, 192, CAUSAL | {"value_dim": 128}),
    "bias": (150, 64, {"score_mod": "score + pairs[q_idx, kv_idx]", "learned": ("pairs",)}),
    "split_keys": (20, 64, {"key_heads": 1, "keys": 1500}),
    "split_queries": (1100, 40, {"key_heads": 1, "keys": 77}),
    "decode": (3, 96, TABLE | {"key_heads": 1}),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_attention(torch, kcd, name):
    from tests.gpu.attention_case import Case

    torch.manual_seed(0)
    queries, dim, fields = PROBLEMS[name]
    fields = dict(fields)
    keys = fields.pop("keys", max(queries, 301))
    tables = {
        "slopes": torch.rand(2, device="cuda") / 8,
        "doc": torch.arange(keys, device="cuda") // 200,
        "pairs": torch.randn(queries, keys, device="cuda").bfloat16(),
    }
    captured = {name: x for name, x in tables.items() if name in str(fields)}
    if name == "dropout":
        captured["dropout_seed"] = torch.tensor([5], device="cuda")
    Case.random(queries, keys, dim, batch=1, captured=captured, **fields).check()


@pytest.mark.parametrize(("queries", "portable"), [(3, False), (150, False), (150, True)])
def test_attention_that_looks_again(torch, case, queries, portable):
    """Hidden values that are NaN, and rows whose scores are all huge."""
    problem = case(
        queries, 301, batch=1, mask_mod="kv_idx < 290", options={"portable": portable},
        score_mod="where(q_idx == 1, -1e9, score)",
    )  # fmt: skip
    clean = replace(problem, value=problem.value.clone())
    problem.value[:, :, 295] = torch.nan
    out, lse, _ = problem.forward()
    seeds = torch.randn_like(out), torch.zeros_like(lse)
    clean.check_forward((out,))
    clean.check_backward(problem.backward(out, lse, *seeds), seeds)


def test_attention_with_many_heads(torch, kcd):
    from tests.gpu.attention_case import Case

    # One head, many times over. racecheck aborts in cuBLAS on a reference of this shape.
    one = Case.random(130, 400, 128, batch=1, heads=1, **CAUSAL)
    many = Case(*(x.repeat(1, 250, 1, 1) for x in (one.query, one.key, one.value)), **CAUSAL)
    seeds = torch.randn_like(one.query), torch.randn(1, 1, 130, device="cuda")
    expected = one.backward(*one.forward()[:2], *seeds)
    repeated = (x.repeat_interleave(250, 1) for x in seeds)
    for actual, each in zip(many.backward(*many.forward()[:2], *repeated), expected, strict=True):
        torch.testing.assert_close(actual.cpu(), each.cpu().expand(actual.shape))


def test_attention_with_a_costly_mask_too_large_to_store(torch, kcd):
    from tests.gpu.attention_case import Blocks, Case

    torch.manual_seed(0)
    # Only the last 3 by 3 blocks are listed.
    first, length = 184 * 128, 184 * 128 + 301
    partial = torch.zeros(1, 1, 187, 187, dtype=torch.bool, device="cuda")
    partial[..., -3:, -3:] = True
    doc = torch.arange(length, device="cuda") // 70
    blocks = Blocks((128, 128), partial, torch.zeros_like(partial))
    problem = Case.random(
        length, length, batch=1, heads=1, captured={"doc": doc}, blocks=blocks, **TABLE
    )
    part = replace(problem, captured={"doc": doc[first:]}, blocks=None)
    problem.check(part, lambda x: x[:, :, first:])


@pytest.mark.parametrize("queries", [2, 270])
def test_attention_through_lists(torch, kcd, queries):
    from tests.gpu.attention_case import Blocks, Case

    torch.manual_seed(0)
    kind = torch.randint(3, (1, 2, -(-queries // 48), 10), device="cuda")
    Case.random(
        queries, 301, batch=1, blocks=Blocks((48, 32), kind == 1, kind == 2), **CAUSAL
    ).check()


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("form", ["packed", "paged", "float8", "latent", "wide"])
def test_attention_over_sequences(torch, support, form, portable):
    from tests.gpu.sequence_case import SequenceCase, in_float8

    is_cache, dim = form not in ("packed", "wide"), {"latent": 576, "wide": 512}.get(form, 64)
    problem = SequenceCase.random(
        [150, 1, 0], [170, 301, 20], dim, value_dim=min(dim, 512), key_heads=1, appends=is_cache,
        key_form="paged" if is_cache else "packed", mask_mod="kv_idx - q_idx <= shift[b]",
        captured={"sinks": torch.randn(2, device="cuda")},
        options={"portable": portable, "sinks": "sinks"},
    )  # fmt: skip
    if form == "float8":
        in_float8(problem.padded, "exactly")
    if form == "latent":
        problem.padded.made_latent()
    problem.check_forward() if is_cache else problem.check()


def test_attention_in_float8(case):
    from tests.gpu.test_attention_forms import all_in_float8

    all_in_float8(case(150, 2301, 96, batch=1, mask_mod="kv_idx > 5")).check_forward()


def test_building_lists(torch, kcd):
    built = kcd.compile({"build_block_mask": CAUSAL | {"shape": [1, 1, 300, 4200]}})()
    assert [x.flatten().tolist() for x in built[0:3:2]] == [[1, 1, 3], [0, 1, 0]]


def test_pointwise(torch, kcd):
    x, y = torch.randn(2, 37, 1001, device="cuda", dtype=torch.bfloat16)
    exact = torch.nn.functional.silu(x.double()) * y.double()
    out = kcd.load(EXAMPLES / "swiglu.json")(x=x.clone(), y=y.clone())
    torch.testing.assert_close(out, exact.bfloat16())
    for first in range(4):
        x = torch.randn(first + 63 * 65, device="cuda")[first:].view(63, 65)
        out = kcd.load(EXAMPLES / "unaligned.json")(x=x)
        torch.testing.assert_close(out, (x.double().sin() + x.double().cos()).float())


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
def test_ragged_ends(torch, runner, dtype):
    ramp = torch.arange(32, device="cuda").to(getattr(torch, dtype))
    kernel = runner.compile("out = x + x", {"x": ramp})
    for length in range(1, 33):
        assert kernel(x=ramp[:length].clone()).tolist() == list(range(0, 2 * length, 2))


@pytest.mark.parametrize("name", FORMS)
def test_reduction(torch, runner, name):
    check_form(torch, runner, name)


@pytest.mark.parametrize("width", [10, 48])
def test_a_program_and_its_gradient(torch, kcd, width):
    """Views at offsets, a gather, and kernels that pass folds and a stored join between them."""

    def function(x, w, target):
        first, second = torch.rms_norm(x, w.shape, w).chunk(2, -1)
        return torch.nn.functional.cross_entropy(torch.cat([second, -first.flip(1)], 1), target)

    x = torch.randn(37, width, device="cuda", dtype=torch.float64, requires_grad=True)
    w = torch.randn(width, device="cuda", dtype=torch.float64, requires_grad=True)
    target = torch.randint(width, (37,), device="cuda")
    losses = [each(x, w, target) for each in (kcd.fuse(function), function)]
    torch.testing.assert_close(*((each, *torch.autograd.grad(each, [x, w])) for each in losses))


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_of_a_program(torch, runner, name):
    check_schedule(torch, runner, name, torch.bfloat16)


@pytest.mark.parametrize("name", ["bias and gelu", "two products", "heads of 64 turned"])
@pytest.mark.parametrize("turned", [False, True])
def test_a_product(torch, runner, name, turned):
    """Each block has several tiles, the last of them ragged."""
    code, function, _ = products.EPILOGUES[name]
    shapes = {"x": (8504, 72), "w": (72, 576), "v": (72, 576), "b": (576,), "r": (1,)}
    tensors = {n: torch.randn(x[::-1] if turned else x, device="cuda") for n, x in shapes.items()}
    tensors = {n: (x.t() if turned else x).bfloat16() / 3 for n, x in tensors.items()}
    outputs = ["y", "z"][: 1 + ("z =" in code)]
    actual = products.run(runner, f"p = matmul(x, w); q = matmul(x, v); {code}", outputs, **tensors)
    # racecheck aborts in cuBLAS.
    actual, tensors = [x.cpu() for x in actual], {name: x.cpu() for name, x in tensors.items()}
    products.assert_as_close_as_eager(
        torch, actual, lambda x, w, v, b, r: function(torch, x @ w, x @ v, b, r), tensors
    )
