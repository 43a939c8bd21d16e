"""Attention with sinks, with head dims past 256, and over a float8 cache."""

import math

import pytest

CAUSAL = "q_idx + 20 >= kv_idx"
PATHS = pytest.mark.parametrize(
    ("queries", "portable"),
    [(3, False), (150, False), (150, True)],
    ids=["decode", "tiles", "portable"],
)


@PATHS
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_sinks_take_weight_and_get_a_gradient(torch, case, queries, portable, dtype):
    """The first queries see no key. One sink is absent, and one takes everything."""
    sinks = torch.tensor([0.5, -math.inf, 4, 2e4], device="cuda")
    case(
        queries, 301, 64, getattr(torch, dtype), heads=4, key_heads=2,
        mask_mod="q_idx - 2 >= kv_idx // 2", captured={"sinks": sinks},
        options={"sinks": "sinks", "portable": portable},
    ).check()  # fmt: skip


def test_sinks_go_with_dropout_and_a_learned_table(torch, case):
    captured = {name: torch.rand(2, device="cuda") for name in ("sinks", "slopes")}
    case(
        200, 301, score_mod="score + slopes[h] * (kv_idx - q_idx) / 16", mask_mod=CAUSAL,
        captured=captured | {"dropout_seed": torch.tensor([5], device="cuda")},
        options={"sinks": "sinks", "dropout": 0.25}, learned=("slopes",),
    ).check()  # fmt: skip


@PATHS
@pytest.mark.parametrize(("dim", "value_dim"), [(512, 512), (320, 320), (64, 400), (300, 27)])
def test_wide_heads_in_both_passes(case, queries, portable, dim, value_dim):
    options = {"portable": portable}
    case(
        queries, 301, dim, value_dim=value_dim, key_heads=1, mask_mod=CAUSAL, options=options
    ).check()


def test_wide_heads_in_float32(torch, case):
    case(70, 100, 512, torch.float32).check()


def test_wide_heads_with_a_costly_mask_and_a_hidden_nan(torch, case):
    doc = torch.arange(300, device="cuda") // 70
    problem = case(200, 300, 512, mask_mod="doc[q_idx] == doc[kv_idx]", captured={"doc": doc})
    right = problem.check_forward()[0]
    problem.value[:, :, 210:] = math.nan
    assert torch.equal(problem.forward()[0], right)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(("queries", "heads"), [(1, 128), (2, 128), (3, 10), (40, 8)])
def test_latent_attention_reads_its_values_from_its_keys(case, queries, heads, portable):
    case(
        queries, 1700, 576, value_dim=512, heads=heads, key_heads=1, options={"portable": portable}
    ).made_latent().check_forward()  # fmt: skip


@pytest.mark.parametrize("queries", [1, 5, 150])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("dim", "scaled"), [(128, True), (64, False), (256, True), (40, True)])
def test_a_float8_cache_is_as_accurate_as_its_16_bit_copy(torch, case, queries, dtype, dim, scaled):
    from tests.gpu.sequence_case import in_float8

    problem = case(queries, 700, dim, getattr(torch, dtype), heads=8, key_heads=2)
    in_float8(problem, scaled).check_forward()


@pytest.mark.parametrize("power", [-60, 60])
def test_queries_outside_float16s_range_decode_over_float8(case, power):
    from tests.gpu.sequence_case import in_float8

    problem = in_float8(case(2, 300, 128))
    problem.query *= 2.0**power
    problem.captured["key_scale"] *= 2.0**-power
    problem.check_forward()


@pytest.mark.parametrize("queries", [2, 40])
def test_a_float8_nan_counts_only_where_it_is_seen(torch, case, queries):
    from tests.gpu.sequence_case import in_float8

    problem = in_float8(case(queries, 300, 128, mask_mod="kv_idx != 7"))
    right = problem.check_forward()[0]
    for tensor in (problem.key, problem.value):
        tensor.view(torch.uint8)[:, :, 7] = 0x7F
    problem.key.view(torch.uint8)[1, :, 8, 0] = 0x7F
    out = problem.forward()[0]
    assert torch.equal(out[0], right[0]) and out[1].isnan().all()


@pytest.mark.parametrize("queries", [1, 150])
def test_narrow_keys_may_hold_their_values_too(case, queries):
    case(queries, 301, 96, value_dim=64).made_latent().check_forward()


def all_in_float8(problem):
    from tests.gpu.sequence_case import in_float8

    problem.query = problem.query.to(in_float8(problem).key.dtype)
    return problem


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "value_dim", "rest"),
    [
        (300, 301, 128, 128, {}),
        (300, 5000, 128, 128, {"key_heads": 1, "key_batch": 1, "layout": "transposed"}),
        (2500, 2500, 64, 64, {"mask_mod": CAUSAL}),
        (
            150,
            2500,
            80,
            96,
            {"mask_mod": "kv_idx % 7 != q_idx % 5", "score_mod": "5 * tanh(score)"},
        ),
        (150, 2500, 128, 64, {"score_mod": "score - kv_idx / 50"}),
        (150, 301, 128, 128, {"options": {"portable": True}}),
        (150, 301, 256, 256, {}),
        (150, 301, 512, 400, {}),
        (2, 301, 128, 128, {}),
    ],
)
def test_float8_is_as_accurate_as_its_bfloat16_copy(case, queries, keys, dim, value_dim, rest):
    problem = all_in_float8(case(queries, keys, dim, value_dim=value_dim, **rest))
    problem.captured["key_scale"] = problem.captured["key_scale"][:1]
    problem.check_forward()


def test_float8_goes_with_sinks_dropout_and_a_negative_scale(torch, case):
    captured = {
        "sinks": torch.rand(2, device="cuda"),
        "dropout_seed": torch.tensor([5], device="cuda"),
    }
    options = {"sinks": "sinks", "dropout": 0.25}
    problem = all_in_float8(case(200, 301, 128, captured=captured, options=options))
    problem.captured["key_scale"][0] *= -1
    problem.check_forward()


def test_float8_sums_do_not_shrink_over_many_keys(torch, case):
    problem = case(128, 200_000, 128, batch=1, heads=1)
    problem.query /= 8
    problem.value += 3
    out, exact = all_in_float8(problem).forward()[0], problem.reference(torch.float64)[0]
    assert abs(out.double().mean() / exact.mean() - 1) < 2**-8


def test_a_hidden_float8_nan_leaves_the_bits_alone(torch, case):
    problem = all_in_float8(case(200, 2500, 128, mask_mod="kv_idx % 1000 != 11"))
    right = problem.check_forward()[0]
    problem.value.view(torch.uint8)[:, :, 11::1000] = 0x7F
    assert torch.equal(problem.forward()[0], right)


@pytest.mark.parametrize("batch", [1, 70])
def test_latent_decoding_with_mods_and_a_hidden_nan(torch, case, batch):
    """The larger batch leaves the keys unsplit."""
    problem = case(
        2, 900, 576, value_dim=512, batch=batch, heads=64, key_heads=1, key_batch=1,
        mask_mod="(kv_idx >= 300) & (kv_idx + q_idx < 890)", score_mod="score + h * kv_idx / 4000",
        captured={"sinks": torch.randn(64, device="cuda")}, options={"sinks": "sinks"},
    ).made_latent()  # fmt: skip
    right = problem.check_forward()[0]
    problem.key[:, :, 290:300] = math.nan
    assert torch.equal(problem.forward()[0], right)
