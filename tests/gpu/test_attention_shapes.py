"""The forms that attention takes for short, narrow or few tiles, and for a bias on every score."""

import math
from dataclasses import replace

import pytest

from tests.gpu.test_attention import CAUSAL, both_paths

LATEST = "q_idx + 3000 >= kv_idx"
SPLIT, PACKED, TILED = b"split among blocks", b"packed into tiles", b"loaded in tiles"


def settings_of(kcd, problem, **options):
    return kcd.compile(problem.request(**options)).artifact


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [
        (32, 32),
        (40, 40),
        (72, 72),
        (112, 48),
        (160, 160),
        (192, 64),
        (192, 128),
        (192, 192),
        (24, 256),
    ],
)
def test_products_are_as_wide_as_the_heads(case, dim, value_dim):
    for queries, keys, heads in [(200, 300, 40), (700, 100, 2)]:
        case(queries, keys, dim, value_dim=value_dim, heads=heads, mask_mod=CAUSAL).check()


@pytest.mark.parametrize("keys", [49, 77, 197, 257, 384])
def test_a_tile_fits_the_keys(torch, case, keys):
    case(keys, keys, batch=12, heads=12, dtype=torch.float16).check()


@pytest.mark.parametrize("mask", ["", LATEST, "(kv_idx > 2500) & (kv_idx % 7 != q_idx % 5)"])
@pytest.mark.parametrize(("queries", "heads", "key_heads"), [(130, 2, 2), (17, 7, 1), (40, 8, 2)])
def test_a_few_queries_share_out_their_keys(kcd, case, queries, heads, key_heads, mask):
    problem = case(queries, 3100, 128, heads=heads, key_heads=key_heads, mask_mod=mask)
    settings = settings_of(kcd, problem)
    assert SPLIT in settings and (PACKED in settings) == (heads > key_heads)
    problem.check_forward()


def test_split_keys_have_sinks_dropout_and_rows_that_see_nothing(torch, kcd, case):
    captured = {
        "s": torch.randn(4, device="cuda"),
        "dropout_seed": torch.tensor([9], device="cuda"),
    }
    problem = case(
        50, 4000, heads=4, key_heads=2, mask_mod="(q_idx > 3) & (kv_idx < 3900)", captured=captured,
        score_mod="score + 0.01 * h * (kv_idx % 9)", options={"sinks": "s", "dropout": 0.1},
    )  # fmt: skip
    assert SPLIT in settings_of(kcd, problem)
    clean = replace(problem, value=problem.value.clone())
    problem.value[:, :, 3900:] = math.nan
    clean.check_forward(problem.forward())


def test_packed_heads_need_no_split(kcd, case):
    problem = case(100, 200, 64, batch=40, heads=12, key_heads=4, mask_mod=CAUSAL)
    settings = settings_of(kcd, problem)
    assert PACKED in settings and SPLIT not in settings
    problem.check_forward()


@both_paths
@pytest.mark.parametrize("mask", ["", CAUSAL, "(q_idx < 700) & (kv_idx < 60)"])
@pytest.mark.parametrize("keys", [77, 300])
def test_a_few_keys_share_out_their_queries(torch, case, keys, mask, options):
    options = options | {"deterministic": True}
    problem = case(1500, keys, heads=4, key_heads=1, mask_mod=mask, options=options)
    seeds = torch.randn_like(problem.query), torch.randn(2, 4, 1500, device="cuda")
    first, second = (problem.backward(*problem.forward()[:2], *seeds) for _ in range(2))
    problem.check_backward(first, seeds)
    assert all(map(torch.equal, first, second))


TABLES = {
    "each_own": ("score + t[b, h, q_idx, kv_idx]", (4, 2, 200, 304)),
    "shared": ("score + t[0, h, q_idx, kv_idx]", (1, 2, 208, 320)),
    "odd_rows": ("score + t[h, q_idx, kv_idx]", (2, 200, 301)),
    "heads_last": ("score * 0.5 + t[b // 2, q_idx, kv_idx, h]", (2, 200, 301, 2)),
    "transposed": ("score * sigmoid(t[kv_idx, q_idx]) + t[0, q_idx]", (301, 200)),
}


@pytest.mark.parametrize("dim", [32, 128])
@pytest.mark.parametrize("name", TABLES)
def test_a_table_with_an_element_for_each_score_is_loaded_in_tiles(torch, kcd, case, name, dim):
    score_mod, shape = TABLES[name]
    table = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    mask = "q_idx + 150 >= kv_idx" if dim == 128 else ""
    problem = case(
        200,
        301,
        dim,
        batch=4,
        score_mod=score_mod,
        mask_mod=mask,
        captured={"t": table},
        learned=("t",),
    )
    assert TILED in settings_of(kcd, problem) and TILED in settings_of(kcd, problem, backward=True)
    problem.check()


def test_an_expanded_table_is_read_where_it_is(torch, kcd, case):
    table = torch.randn(3, 1, 150, 160, device="cuda", dtype=torch.float16).expand(3, 2, -1, -1)
    table[:, 0, :, 100:] = -math.inf
    problem = case(150, 160, batch=3, score_mod=TABLES["each_own"][0], captured={"t": table})
    assert TILED in settings_of(kcd, problem)
    problem.check()


@pytest.mark.parametrize("shape", [(2, 2, 160, 152), (2, 2, 150, 160), (1, 2, 160, 160)])
def test_a_table_that_is_too_small_is_a_fault(torch, kcd, case, shape):
    table = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    with pytest.raises(kcd.Error, match="out of range for dimension"):
        case(160, 160, score_mod=TABLES["each_own"][0], captured={"t": table}).forward()
