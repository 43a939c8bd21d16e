"""Attention's results, forward and backward, on each path."""

import json
import math
import os
import subprocess
import sys

import pytest

from tests.support.daemon import BUILD_DIR, SOURCE_DIR

EXAMPLES = SOURCE_DIR / "examples"
CAUSAL = "q_idx >= kv_idx"

both_paths = pytest.mark.parametrize("options", [{}, {"portable": True}], ids=["best", "portable"])


@both_paths
@pytest.mark.parametrize("mask", ["", CAUSAL], ids=["dense", "causal"])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_any_lengths_match_the_reference(torch, case, dtype, dim, mask, options):
    for queries, keys in [(256, 256), (1025, 1025), (17, 1), (130, 777), (901, 63)]:
        case(queries, keys, dim, getattr(torch, dtype), mask_mod=mask, options=options).check()


@both_paths
@pytest.mark.parametrize(
    ("dim", "value_dim"), [(16, 16), (20, 33), (80, 80), (96, 96), (192, 128), (64, 256), (1, 1)]
)
def test_head_dims_need_not_be_powers_of_two_or_equal(case, dim, value_dim, options):
    case(300, 333, dim, value_dim=value_dim, mask_mod=CAUSAL, options=options).check()


@pytest.mark.parametrize("dim", [16, 72, 256])
def test_float32_is_ieee(torch, case, dim):
    case(300, 333, dim, torch.float32, mask_mod=CAUSAL).check()


@pytest.mark.parametrize("dim", [64, 128])
def test_tf32_is_used_when_asked_for(torch, case, dim):
    problem = case(256, 512, dim, torch.float32, options={"allow_tf32": True})
    problem.check()
    rounded = problem.forward()[0]
    problem.options = {}
    assert not torch.equal(rounded, problem.forward()[0])


@pytest.mark.parametrize(
    "layout", ["transposed", "sequence_major", "sliced", "offset", "stepped", "columns"]
)
def test_any_strides_and_alignment_are_served(case, layout):
    case(200, 261, 64, layout=layout, mask_mod=CAUSAL).check()


def test_outputs_follow_their_inputs_stride_order(kcd, case):
    problem = case(200, 261, layout="transposed")
    out, lse = kcd.compile(problem.request())(**problem.arguments)
    gradients = kcd.compile(problem.request(backward=True))(
        **problem.arguments, out=out, lse=lse, grad_out=out, grad_lse=lse
    )
    assert out.stride() == problem.query.stride()
    assert [x.stride() for x in gradients] == [x.stride() for x in problem.arguments.values()]


@both_paths
@pytest.mark.parametrize("key_batch", [1, 3])
def test_heads_and_batches_can_share_keys(case, key_batch, options):
    mods = {
        "score_mod": "score + 0.01 * h * (kv_idx % 7) * b",
        "mask_mod": "q_idx + 40 * h >= kv_idx",
    }
    case(
        290, 400, 128, batch=3, heads=6, key_heads=2, key_batch=key_batch, options=options, **mods
    ).check()


@pytest.mark.parametrize(
    ("dim", "fields"),
    [
        (128, {"mask_mod": CAUSAL}),
        (40, {"heads": 500, "key_heads": 250, "layout": "transposed"}),
        (256, {"mask_mod": "(kv_idx // 128 + h) % 3 == q_idx // 150"}),
        (64, {"mask_mod": CAUSAL, "options": {"deterministic": True}}),
        (128, {"heads": 300, "key_batch": 1}),
    ],
)
def test_hundreds_of_heads_get_their_gradients(case, dim, fields):
    """So many that the main kernel itself clears and converts most of their sums."""
    case(300, 430, dim, **({"heads": 250} | fields)).check()


def test_keys_that_are_expanded_views_are_served(case):
    problem = case(200, 261, key_batch=1, key_heads=1)
    problem.key, problem.value = (x.expand(2, 2, -1, -1) for x in (problem.key, problem.value))
    problem.check()


@both_paths
@pytest.mark.parametrize("mask", ["", CAUSAL], ids=["dense", "causal"])
def test_nothing_to_attend_to_or_with_is_no_error(case, mask, options):
    for queries, keys, batch in [(40, 0, 2), (3, 0, 2), (0, 40, 2), (40, 40, 0)]:
        case(queries, keys, batch=batch, mask_mod=mask, options=options).check()


@both_paths
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("queries", [4, 300])
def test_large_logits_and_a_late_maximum_lose_no_accuracy(torch, case, queries, dtype, options):
    for gain, planted in [(30, None), (300, None), (1, 0), (1, 500), (1, 998)]:
        problem = case(queries, 999, 128, getattr(torch, dtype), options=options)
        problem.query *= gain
        if planted is not None:
            # Every query leans toward one key, and some far more than others.
            problem.key[:, :, planted] = 4
            problem.query += torch.linspace(0, 2, queries, device="cuda")[:, None]
        out = problem.check_forward()[0]
        # Plain PyTorch rounds the logits, which makes it a lenient measure here.
        exact = problem.reference(torch.float64)[0]
        assert (out - exact).norm() <= torch.finfo(out.dtype).eps * exact.norm()


@both_paths
@pytest.mark.parametrize("floor", [-1e9, -3.4028234663852886e38])
def test_an_additive_mask_over_a_whole_row_gives_the_mean(torch, case, floor, options):
    problem = case(200, 300, score_mod=f"where(kv_idx < q_idx, score, {floor})", options=options)
    out = problem.check_forward()[0]
    torch.testing.assert_close(out[:, :, 0], problem.value.mean(2), atol=2e-3, rtol=1e-2)


@both_paths
@pytest.mark.parametrize("queries", [5, 700])
def test_a_fully_masked_row_gives_zeros_and_no_gradient(case, queries, options):
    mask = "(q_idx % 3 != 0) & (q_idx // 256 != 1) & (kv_idx < 450)"
    problem = case(queries, 600, 128, mask_mod=mask, options=options)
    out, lse, max_scores = problem.forward()
    assert not out[:, :, ::3].any()
    assert (lse[:, :, ::3] == -math.inf).all() and (max_scores[:, :, ::3] == -math.inf).all()
    grad_query, grad_key, _ = problem.check()
    assert not grad_query[:, :, ::3].any() and not grad_key[:, :, 450:].any()


@both_paths
def test_a_score_mod_may_give_minus_infinity(case, options):
    mod = "where((kv_idx <= q_idx) & (q_idx % 5 != 0), sqrt(abs(score) + 1), -inf)"
    case(300, 300, score_mod=mod, options=options).check()


@both_paths
@pytest.mark.parametrize("queries", [2, 100])
def test_a_nan_reaches_its_own_row_alone(torch, case, queries, options):
    problem = case(queries, 300, options=options)
    problem.query[0, 1, 1, 5] = math.nan
    expected = torch.zeros(2, 2, queries, dtype=torch.bool, device="cuda")
    expected[0, 1, 1] = True
    out, lse, max_scores = problem.forward()
    for found in (out.isnan().all(-1), out.isnan().any(-1), lse.isnan(), max_scores.isnan()):
        assert torch.equal(found, expected)


@pytest.mark.parametrize("scale", [0.0, -0.2, 1.0])
def test_any_scale_is_applied(case, scale):
    case(200, 300, mask_mod=CAUSAL, options={"scale": scale}).check()


@both_paths
def test_a_bias_that_grows_with_distance_has_finite_gradients(case, options):
    mods = {"score_mod": "score + (q_idx - kv_idx)", "mask_mod": CAUSAL}
    case(1025, 1025, batch=1, heads=1, options=options, **mods).check()


@both_paths
def test_division_of_a_negative_difference_floors(case, options):
    mask = "((q_idx - kv_idx) % 7 < 3) & ((q_idx - kv_idx) // 100 >= -2)"
    case(500, 500, mask_mod=mask, options=options).check()


@both_paths
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_captured_tensors_get_their_gradients(torch, case, dim, options):
    captured = {
        "t": torch.tensor(0.7, device="cuda"),
        "slopes": torch.rand(2, device="cuda") / 100,
        "by_key": torch.randn(2, 270, device="cuda").bfloat16(),
        "by_query": torch.randn(200, device="cuda"),
        "table": torch.randn(270, 200, device="cuda").T,
        "unused": torch.ones(3, device="cuda"),
    }
    mod = (
        "score * t + slopes[h] * (kv_idx - q_idx) + by_key[b, kv_idx] + by_query[q_idx]"
        " + tanh(table[q_idx, kv_idx] * t)"
    )
    case(
        200, 270, dim, score_mod=mod, mask_mod="q_idx + 70 >= kv_idx", captured=captured,
        learned=tuple(captured), options=options,
    ).check()  # fmt: skip


def test_a_float32_table_is_accurate_though_each_element_takes_many_scores(torch, case):
    captured = {"table": torch.randn(13, device="cuda"), "t": torch.tensor(0.7, device="cuda")}
    case(
        1500, 1500, 16, torch.float32, heads=4, captured=captured, learned=tuple(captured),
        score_mod="score * t + table[(q_idx - kv_idx) % 13]",
    ).check()  # fmt: skip


def test_a_learned_tensor_may_index_itself(torch, case):
    table = (torch.rand(2 * 64, device="cuda") * 64)[::2]
    problem = case(70, 64, captured={"t": table}, learned=("t",))
    problem.score_mod = "score + t[cast(t[kv_idx], int32)] / 64"
    problem.reference_score_mod = "score + t[t[kv_idx].int()] / 64"
    problem.check()


def test_a_score_mod_that_ignores_the_score_gives_it_no_gradient(torch, support):
    x = support.random_tensor((1, 1, 2000, 64), torch.float16)
    captured = {
        "cell": torch.arange(2000, device="cuda") // 67,
        "near": torch.rand(30, 30, device="cuda") < 0.3,
    }
    problem = support.Case(x, x, x, score_mod="near[cell[q_idx], cell[kv_idx]]", captured=captured)
    grad_query, grad_key, _ = problem.check()
    assert not grad_query.any() and not grad_key.any()


@both_paths
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("mask", ["", "(q_idx >= kv_idx) & (kv_idx // 128 % 3 != h % 3)"])
def test_deterministic_gradients_have_the_same_bits_each_run(torch, case, mask, dim, options):
    problem = case(
        2500,
        2500,
        dim,
        heads=4,
        key_heads=2,
        mask_mod=mask,
        options=options | {"deterministic": True},
    )
    problem.check()
    out, lse, _ = problem.forward()
    runs = [problem.backward(out, lse, out, torch.ones_like(lse)) for _ in range(5)]
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(run, runs[0], strict=True))


def test_a_batch_invariant_query_has_the_same_bits_alone(torch, support, case):
    whole = case(300, 3000, 128, options={"batch_invariant": True})
    alone = support.Case(
        whole.query[1:, :, 7:8], whole.key[1:], whole.value[1:], options=whole.options
    )
    assert torch.equal(alone.forward()[0], whole.forward()[0][1:, :, 7:8])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("dim", [64, 96, 128, 256])
def test_decoding_matches_the_reference(torch, case, dim, dtype):
    for queries, keys, heads, key_heads in [
        (1, 5000, 8, 2),
        (1, 1, 1, 1),
        (16, 333, 6, 2),
        (3, 20000, 7, 1),
    ]:
        case(queries, keys, dim, getattr(torch, dtype), heads=heads, key_heads=key_heads).check()


@pytest.mark.parametrize("mask", ["end[b] + q_idx - kv_idx", "end[b] - 100 * h - kv_idx"])
def test_decoding_takes_any_mod(torch, case, mask):
    captured = {"end": torch.tensor([3000, 50], device="cuda"), "cap": 5.0}
    case(
        2, 4000, 128, heads=8, key_heads=2, captured=captured,
        score_mod="cap * tanh(score / cap) + h * kv_idx / 4000",
        mask_mod=f"({mask} >= 0) & ({mask} < 900)",
    ).check()  # fmt: skip


@both_paths
def test_offsets_may_pass_32_bits(torch, support, options):
    def spread_out():
        storage = torch.empty(300 << 23, dtype=torch.bfloat16, device="cuda")
        return storage.as_strided((1, 2, 300, 64), (0, 64, 1 << 23, 1)).normal_()

    key, value = spread_out(), spread_out()
    support.Case(key, key, value, mask_mod=CAUSAL, options=options).check()
    support.Case(key[:, :, -2:], key, value, options=options).check_forward()


@both_paths
@pytest.mark.parametrize("queries", [8, 2046])
def test_a_table_as_long_as_the_sequence_is_not_read_past_its_end(torch, case, queries, options):
    captured = {
        "left": torch.arange(queries, device="cuda") // 500,
        "right": torch.arange(2046, device="cuda") // 500,
    }
    case(
        queries, 2046, batch=1, mask_mod="left[q_idx] == right[kv_idx]", captured=captured,
        score_mod="score + 0.1 * (left[q_idx] + right[kv_idx])", options=options,
    ).check()  # fmt: skip


@both_paths
@pytest.mark.parametrize("queries", [8, 300])
def test_a_bad_index_is_reported_only_where_it_counts(torch, kcd, case, queries, options):
    captured = {"bias": torch.randn(5, device="cuda")}
    mods = {
        "score_mod": "score + bias[q_idx - kv_idx]",
        "reference_score_mod": "score + bias[clamp(q_idx - kv_idx, 0, 4)]",
        "mask_mod": "(q_idx >= kv_idx) & (q_idx - kv_idx < 5)",
    }
    case(queries, 300, captured=captured, options=options, **mods).check()
    for wrong in ({"mask_mod": CAUSAL}, {"score_mod": "", "mask_mod": "bias[kv_idx] > 0"}):
        with pytest.raises(kcd.Error, match="bias"):
            case(queries, 300, captured=captured, options=options, **(mods | wrong)).forward()


@both_paths
@pytest.mark.parametrize(("queries", "dim"), [(16, 64), (300, 64), (300, 256)])
def test_a_bad_index_of_a_whole_row_counts_if_any_key_is_kept(
    torch, kcd, case, queries, dim, options
):
    fields = {
        "score_mod": "score * gain[15 - q_idx % 16]",
        "reference_score_mod": "score * gain[clamp(15 - q_idx % 16, 0, 7)]",
        "captured": {"gain": torch.rand(8, device="cuda")},
        "options": options,
    }
    mask = "(q_idx % 16 >= 8) & (kv_idx % 3 != 1)"
    case(queries, 300, dim, mask_mod=mask, **fields).check()
    for wrong in (f"({mask}) | ((q_idx == 3) & (kv_idx == 299))", ""):
        with pytest.raises(kcd.Error, match="gain"):
            case(queries, 300, dim, mask_mod=wrong, **fields).forward()


def test_the_window_is_right_cold_warm_and_with_no_cache(torch, kcd, case, daemon, tmp_path):
    from tests.support.stock_client import served_from

    request = json.loads((EXAMPLES / "sliding_window.json").read_text())
    request["target"] = "sm_{}{}".format(*torch.cuda.get_device_capability())
    problem = case(
        4096, 4096, 16, torch.float32, batch=1, heads=1, mask_mod=request["attention"]["mask_mod"]
    )
    for no_cache, source in [(False, "compiled"), (False, "memory"), (True, "compiled")]:
        response = daemon.compile(request | {"call": {"no_cache": no_cache}})
        assert served_from(response) == source
        (tmp_path / "k.kcd").write_bytes(response.artifact)
        problem.check_forward(kcd.load(tmp_path / "k.kcd")(**problem.arguments))


@pytest.mark.parametrize("name", ["causal", "alibi", "sliding_window", "softcap_backward"])
def test_the_examples_run_at_their_own_and_at_odd_lengths(torch, kcd, support, case, name):
    request = json.loads((EXAMPLES / f"{name}.json").read_text())
    kernel = kcd.load(EXAMPLES / f"{name}.json")
    attention, described = request["attention"], request["tensors"][0]
    _, heads, length, dim = described["shape"]
    for queries, keys, heads in [(length, length, 1), (1237, 1237, heads), (333, 1001, heads)]:  # noqa: B020
        captured = {"alibi": {"slopes": torch.rand(heads, device="cuda") / 4}}.get(name, {})
        captured |= {
            scalar["name"]: float(scalar["value"]) for scalar in request.get("scalars", [])
        }
        problem = case(
            queries, keys, dim, getattr(torch, described["dtype"]), batch=1, heads=heads,
            score_mod=attention.get("score_mod", ""), mask_mod=attention["mask_mod"],
            captured=captured,
        )  # fmt: skip
        if not attention.get("backward"):
            results = kernel(**problem.arguments)
            problem.check_forward(results if attention.get("return_lse") else (results,))
            continue
        out, lse, _ = problem.forward()
        seeds = torch.randn_like(out), torch.zeros_like(lse)
        gradients = kernel(**problem.arguments, out=out, lse=lse, grad_out=seeds[0])
        for each in zip(
            gradients, problem.reference(torch.float64, seeds), problem.plain(seeds), strict=True
        ):
            support.assert_as_accurate("gradient", *each, times=3)


def test_new_lengths_and_scalars_soon_stop_costing_compiles(kcd, short_dir):
    program = f"""
import json, subprocess, torch, kcd
from tests.gpu.attention_case import Case

def compiles():
    status = subprocess.check_output([{str(BUILD_DIR / "bin/kcdctl")!r}, "status", "--json"])
    return json.loads(status)["compiles"]

counts = []
for step in range(100):
    length = 1 + 7 * step
    problem = Case.random(length, length, mask_mod={CAUSAL!r}, score_mod="score * t")
    problem.captured["t"] = 0.5 + step / 64
    if step == 0:
        kernel = kcd.compile(problem.request())
    problem.check_forward(kernel(**problem.arguments))
    counts.append(compiles() if step in (3, 99) else None)
assert counts[3] == counts[99] > 0, counts
"""
    environment = {name: value for name, value in os.environ.items() if name != "KCD_ADDRESS"}
    environment |= {
        "XDG_RUNTIME_DIR": str(short_dir),
        "KCD_CACHE_DIR": str(short_dir / "cache"),
        "KCD_WORKERS": "2",
        "PYTHONPATH": f"{SOURCE_DIR}:{SOURCE_DIR / 'client/python'}",
    }
    try:
        subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    finally:
        subprocess.run([BUILD_DIR / "bin/kcdctl", "stop"], env=environment, capture_output=True)


@pytest.mark.parametrize("queries", [1, 150])
def test_mods_that_are_too_long_to_be_in_line_match_the_reference(case, queries):
    """The first terms of each are many, and the later ones are one long chain."""
    score_mod = "score" + "".join(f" + (kv_idx % {i} == 0) * 0.125" for i in range(2, 42))
    score_mod += "".join(f" + score * {i} / 65536" for i in range(2, 110))
    mask_mod = "(q_idx + 140 >= kv_idx)" + "".join(
        f" & (q_idx + {i} != kv_idx // {i})" for i in range(2, 122)
    )
    case(queries, 300, score_mod=score_mod, mask_mod=mask_mod).check()


def test_a_score_mod_that_only_the_backward_pass_calls_matches_the_reference(case):
    """Its 180 operations are in line in the forward pass, whose `lse` the backward pass reads."""
    score_mod = "score" + "".join(f" + score * {i} / 65536" for i in range(2, 62))
    case(150, 300, score_mod=score_mod, mask_mod=CAUSAL).check()
