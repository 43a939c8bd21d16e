"""Attention where scores are huge, where hidden keys hold rubbish, and where a mod faults."""

import math
from dataclasses import replace

import pytest

from tests.gpu.test_attention import CAUSAL, both_paths

each_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])


def assert_close_in_norm(torch, found, exact, dtype):
    """Within a few roundings of `dtype`. A row whose weights do not sum to 1 is far outside."""
    for mine, right in zip(found, exact, strict=True):
        assert (mine - right).norm() <= 8 * torch.finfo(dtype).eps * right.norm()


@both_paths
@pytest.mark.parametrize(
    ("dtype", "dim"),
    [("bfloat16", 64), ("bfloat16", 128), ("bfloat16", 256), ("float16", 128), ("float32", 64)],
)
@pytest.mark.parametrize("mask", ["", "q_idx + 100 >= kv_idx"], ids=["dense", "causal"])
def test_rows_that_an_additive_mask_covers_get_their_gradients(
    torch, case, mask, dtype, dim, options
):
    dtype = getattr(torch, dtype)
    for floor in (-1e9, torch.finfo(dtype).min, torch.finfo(torch.float32).min, 3e38):
        table = torch.zeros(2, 300, 333, device="cuda")
        table[0, :8] = table[1, 100:290] = table[1, 299] = floor
        problem = case(
            300, 333, dim, dtype, heads=4, key_heads=2, mask_mod=mask, options=options,
            score_mod="score + table[b, q_idx, kv_idx]", captured={"table": table},
            reference_score_mod="where(table[b, q_idx, kv_idx] == 0, score, "
            "(score.float() + table[b, q_idx, kv_idx].float()).to(score.dtype))",
        )  # fmt: skip
        out, lse, _ = problem.forward()
        seeds = torch.randn_like(out), torch.zeros_like(lse)
        exact = problem.reference(torch.float64, seeds)
        assert_close_in_norm(torch, problem.backward(out, lse, *seeds), exact, dtype)


@both_paths
@pytest.mark.parametrize("learned", [(), ("bias",)], ids=["fixed", "learned"])
@pytest.mark.parametrize("blocks", [None, (48, 80), (128, 128)], ids=str)
def test_covered_rows_get_their_gradients_through_a_slope_lse_and_lists(
    torch, support, case, blocks, learned, options
):
    bias = torch.zeros(300, device="cuda")
    bias[5:9] = bias[250:] = -1e9
    if blocks:
        shape = (2, 1, -(-300 // blocks[0]), -(-333 // blocks[1]))
        kinds = torch.randint(3, shape, device="cuda")
        blocks = support.Blocks(blocks, kinds == 1, kinds == 2)
    problem = case(
        300, 333, mask_mod="(q_idx + kv_idx) % 3 != 0", blocks=blocks, learned=learned,
        score_mod="9 * tanh(score / 9) + bias[q_idx]", captured={"bias": bias}, options=options,
        reference_score_mod="(9 * tanh(score / 9)).float() + bias[q_idx].float()",
    )  # fmt: skip
    out, lse, _ = problem.forward()
    seeds = torch.randn_like(out), torch.randn_like(lse)
    exact = problem.reference(torch.float64, seeds)
    assert_close_in_norm(torch, problem.backward(out, lse, *seeds), exact, torch.bfloat16)


@both_paths
@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 128), ("float16", 64), ("float32", 72)])
@pytest.mark.parametrize("mod", ["", "score * 1.7 - 0.3 * abs(score) + 0.37 * (q_idx - kv_idx)"])
def test_the_weights_of_huge_products_still_sum_to_one(torch, case, mod, dtype, dim, options):
    """Then the keys' grad_value adds up to the queries' grad_out, whichever key wins a near tie."""
    dtype = getattr(torch, dtype)
    for gain in (30, 300, 5e3, *([] if dtype is torch.float16 else [1e6, 1e12])):
        problem = case(200, 333, dim, dtype, score_mod=mod, mask_mod=CAUSAL, options=options)
        problem.query *= gain
        problem.key *= gain
        # Ties, which share a row's weight.
        problem.key[:, :, 1::2] = problem.key[:, :, :-1:2]
        out, lse, _ = problem.forward()
        assert out.isfinite().all()
        grad_out = torch.rand_like(out) / 64
        gradients = problem.backward(out, lse, grad_out, torch.zeros_like(lse))
        assert all(each.isfinite().all() for each in gradients)
        sums = [gradients[2].double().sum(2)], [grad_out.double().sum(2)]
        assert_close_in_norm(torch, *sums, dtype)


@both_paths
@each_dtype
def test_huge_products_that_tie_have_their_gradients(torch, case, dtype, options):
    dtype = getattr(torch, dtype)
    problem = case(200, 333, 64, dtype, options=options)
    # Whole numbers keep the products exact. All have 2^23 added, and then a scale of 1/8.
    for each in (problem.query, problem.key):
        each.round_()
    problem.query[..., 0], problem.key[..., 0] = 2**12, 2**11
    out, lse, _ = problem.forward()
    seeds = torch.randn_like(out), torch.zeros_like(lse)
    found, exact = problem.backward(out, lse, *seeds), problem.reference(torch.float64, seeds)
    # The first column of grad_query is a sum that cancels, of terms 2^11 times the others.
    assert_close_in_norm(torch, *([x[..., 1:] for x in each] for each in (found, exact)), dtype)


@pytest.mark.parametrize("first", [1, 8, 70])
def test_rows_are_weighed_again_beside_rows_with_no_key(torch, case, first):
    case(150, 150, 16, torch.float32, mask_mod=f"({CAUSAL}) & (kv_idx >= {first})").check()


HIDINGS = {
    "mask": {"mask_mod": "used[b, kv_idx] & (q_idx + 700 >= kv_idx)"},
    "light mask": {"mask_mod": "(kv_idx >= 5 + b) & (kv_idx < 650)"},
    "minus infinity": {"score_mod": "where(used[b, kv_idx], score, -inf)"},
    "additive": {"score_mod": "score + where(used[b, kv_idx], 0, -1e9)"},
}


def with_rubbish(torch, problem, used, keys_too=True):
    rubbish = torch.tensor([math.nan, math.inf, -math.inf, 1], device="cuda")

    def spoil(tensor):
        chosen = rubbish[torch.randint(4, tensor.shape, device="cuda")].to(tensor.dtype)
        return tensor.where(used[:, None, :, None], chosen)

    return replace(
        problem, key=spoil(problem.key) if keys_too else problem.key, value=spoil(problem.value)
    )


@both_paths
@pytest.mark.parametrize("hiding", HIDINGS)
@pytest.mark.parametrize(
    ("queries", "dim", "dtype"),
    [
        (3, 128, "bfloat16"),
        (3, 40, "float32"),
        (300, 64, "bfloat16"),
        (300, 128, "float16"),
        (300, 256, "bfloat16"),
        (70, 40, "float32"),
    ],
)
def test_keys_that_no_query_sees_may_hold_anything(
    torch, case, queries, dim, dtype, hiding, options
):
    position = torch.arange(777, device="cuda")
    used = (position >= torch.tensor([[5], [6]], device="cuda")) & (position < 650)
    captured = {}
    if "used" in str(HIDINGS[hiding]):
        captured["used"] = used = used & (torch.rand(2, 777, device="cuda") < 0.9)
    clean = case(
        queries, 777, dim, getattr(torch, dtype), heads=4, key_heads=2, captured=captured,
        options=options, **HIDINGS[hiding],
    )  # fmt: skip
    # A NaN key is a NaN score, whatever is added to it.
    dirty = with_rubbish(torch, clean, used, keys_too=hiding != "additive")
    for found, expected in zip(dirty.forward(), clean.check_forward(), strict=True):
        assert torch.equal(found, expected)


@pytest.mark.parametrize("configuration", ["", "stages=4 tile_keys=64", "tile_queries=128"])
@pytest.mark.parametrize("spoilt", [0, 1, 611, 1499, slice(None)], ids=str)
def test_rubbish_in_any_one_of_many_short_tiles_is_found(torch, kcd, case, spoilt, configuration):
    clean = case(150, 60, batch=1500, heads=2, mask_mod="kv_idx < 50")
    dirty = replace(clean, value=clean.value.clone())
    dirty.value[spoilt, 1, 57, 63] = math.nan
    fits = configuration and torch.cuda.get_device_capability() == (9, 0)
    kernel = kcd.compile(clean.request() | ({"configuration": configuration} if fits else {}))
    assert torch.equal(kernel(**dirty.arguments)[0], kernel(**clean.arguments)[0])


@both_paths
@pytest.mark.parametrize("queries", [2, 300])
def test_keys_that_only_queries_past_the_last_would_see_may_hold_anything(
    torch, case, queries, options
):
    clean = case(queries, 512, mask_mod=CAUSAL, options=options)
    dirty = with_rubbish(torch, clean, (torch.arange(512, device="cuda") < queries)[None])
    assert torch.equal(dirty.forward()[0], clean.forward()[0])


def test_decoding_passes_over_a_long_tail_that_an_additive_mask_hides(torch, case):
    clean = case(2, 9000, score_mod="score + where(kv_idx < 700, 0, -1e9)")
    dirty = with_rubbish(torch, clean, (torch.arange(9000, device="cuda") < 700)[None], False)
    assert torch.equal(dirty.forward()[0], clean.check_forward()[0])


@both_paths
def test_rubbish_is_found_where_only_a_few_rows_have_keys(torch, case, options):
    clean = case(300, 300, mask_mod="(q_idx % 128 == 13) & (kv_idx < 200)", options=options)
    dirty = with_rubbish(torch, clean, (torch.arange(300, device="cuda") < 200)[None])
    assert torch.equal(dirty.forward()[0], clean.check_forward()[0])


@both_paths
@pytest.mark.parametrize("queries", [4, 200])
def test_pages_that_no_list_names_may_hold_anything(torch, support, case, queries, options):
    owner = torch.randint(3, (64,), device="cuda")
    pages = (owner == torch.arange(2, device="cuda")[:, None])[:, None, None]
    pages = pages.expand(-1, -1, -(-queries // 16), -1)
    blocks = support.Blocks((16, 16), torch.zeros_like(pages), pages)
    clean = case(queries, 1024, 128, key_batch=1, blocks=blocks, options=options)
    dirty = with_rubbish(torch, clean, (owner != 2).repeat_interleave(16)[None])
    # The same lists, in the same order.
    dirty.arguments = clean.arguments | {"key": dirty.key, "value": dirty.value}
    assert torch.equal(dirty.forward()[0], clean.check_forward()[0])


@both_paths
@pytest.mark.parametrize("queries", [3, 300])
def test_a_value_that_is_seen_still_reaches_the_result(torch, case, queries, options):
    clean = case(queries, 300, mask_mod="kv_idx < 200", options=options)
    dirty = with_rubbish(torch, clean, (torch.arange(300, device="cuda") < 200)[None])
    dirty.value[0, 1, 199, 7], dirty.value[1, 0, 3, 9] = math.nan, math.inf
    expected = clean.forward()[0]
    expected[0, 1, :, 7], expected[1, 0, :, 9] = math.nan, math.inf
    torch.testing.assert_close(dirty.forward()[0], expected, rtol=0, atol=0, equal_nan=True)


@both_paths
@each_dtype
def test_hidden_values_stay_out_of_the_gradients(torch, case, dtype, options):
    options = options | {"deterministic": True}
    clean = case(200, 300, 64, getattr(torch, dtype), mask_mod="kv_idx < 250", options=options)
    dirty = with_rubbish(torch, clean, (torch.arange(300, device="cuda") < 250)[None], False)
    out, lse, _ = clean.forward()
    for found, expected in zip(
        *(x.backward(out, lse, out, lse) for x in (dirty, clean)), strict=True
    ):
        assert torch.equal(found, expected)


def faulty_forward(kcd, problem, message):
    results = kcd.compile(problem.request())(**problem.arguments)
    with pytest.raises(kcd.Error, match=message):
        kcd.check()
    return results


@both_paths
@pytest.mark.parametrize("queries", [8, 600])
@pytest.mark.parametrize("listed", [False, True], ids=["mapped", "listed"])
@pytest.mark.parametrize(
    "mods",
    [
        {"score_mod": "score + table[ids[b, q_idx]]", "mask_mod": CAUSAL},
        {"mask_mod": "table[ids[b, q_idx]] < 9"},
        {"mask_mod": "table[ids[b, q_idx]] > 9"},
        {"mask_mod": "(table[ids[b, q_idx]] < 9) & (kv_idx % 7 > 2)"},
    ],
    ids=str,
)
def test_a_row_whose_mod_faults_is_nan(torch, kcd, support, case, mods, listed, queries, options):
    ids = torch.zeros(2, queries, dtype=torch.int64, device="cuda")
    captured = {"ids": ids, "table": torch.rand(4, device="cuda")}
    partial = torch.ones(2, 1, -(-queries // 128), 3, dtype=torch.bool, device="cuda")
    blocks = support.Blocks((128, 128), partial, ~partial) if listed else None
    problem = case(queries, 300, captured=captured, blocks=blocks, options=options, **mods)
    right = problem.check_forward()[0]
    for row in (0, queries - 1):
        ids[1, row] = 4
        out, lse = faulty_forward(kcd, problem, "table")
        assert out[1, :, row].isnan().all() and lse[1, :, row].isnan().all()
        assert torch.equal(out[0], right[0])
        assert ((out == right) | out.isnan()).all()
        ids[1, row] = 0


@both_paths
@pytest.mark.parametrize("queries", [8, 300])
@pytest.mark.parametrize("damage", [("kv_indices", 77), ("kv_num_blocks", -1)], ids=str)
def test_a_row_whose_list_is_damaged_is_nan(torch, kcd, support, case, damage, queries, options):
    partial = torch.ones(2, 1, -(-queries // 128), 3, dtype=torch.bool, device="cuda")
    problem = case(queries, 300, blocks=support.Blocks((128, 128), partial, ~partial))
    problem.options = options
    right = problem.forward()[0]
    problem.arguments[damage[0]][1, 0, 0] = damage[1]
    out, _ = faulty_forward(kcd, problem, "block list")
    assert out[1, :, :128].isnan().all()
    assert torch.equal(out[0], right[0]) and torch.equal(out[1, :, 128:], right[1, :, 128:])


def test_lists_that_were_built_with_a_fault_give_nan(torch, kcd, case):
    from kcd.torch import create_block_mask, flex_attention

    keeps = torch.zeros(299, dtype=torch.bool, device="cuda")
    mask = create_block_mask(lambda b, h, q, kv: keeps[q], None, None, 300, 300)
    with pytest.raises(kcd.Error, match="keeps"):
        kcd.check()
    problem = case(300, 300)
    out = flex_attention(problem.query, problem.key, problem.value, block_mask=mask)
    with pytest.raises(kcd.Error, match="keeps"):
        kcd.check()
    assert out[:, :, 299].isnan().all() and not out[:, :, :256].any()
