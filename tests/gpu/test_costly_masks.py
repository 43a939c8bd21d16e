"""Masks that look something up for each query and key, whose work a warp's lanes pool."""

import subprocess

import pytest

from tests.support.daemon import BUILD_DIR

MASKS = {
    "runs": "near[cell[b, q_idx], cell[b, kv_idx]] ^ (h % 2 == 0)",
    "no-runs": "(cell[b, q_idx] == cell[b, kv_idx]) | (q_idx - kv_idx > h)",
    "zeros": "(1 / zero[q_idx] > 0) ^ (cell[b, kv_idx] / zero[kv_idx] > h % 2)",
    "wide": "(wide[q_idx] ^ wide[kv_idx]) >> 40 > (b + h) % 3",
    "narrow": "where(kv_idx % 2 == h % 2, half[q_idx], half[kv_idx]) > cell[b, 0] / 9",
}
# With this many batches and heads, the distinct masks are too many to store.
SIZES = {"stored": (2, 3), "worked-out": (72, 72)}
QUERIES, KEYS = 37, 299

each_size = pytest.mark.parametrize("size", SIZES)
both_paths = pytest.mark.parametrize("options", [{}, {"portable": True}], ids=["best", "portable"])


@pytest.fixture
def support(torch, kcd):
    from tests.gpu import attention_case

    torch.manual_seed(0)
    return attention_case


def runs(torch, *shape):
    """Numbers below 6, which change at about every seventh place."""
    return torch.randint(7, shape, device="cuda").eq(0).cumsum(-1) % 6


def stores_masks(kernel, folder):
    (path := folder / "kernel.kcd").write_bytes(kernel.artifact)
    return "store_masks" in subprocess.check_output(
        [BUILD_DIR / "bin/kcdctl", "inspect", path], text=True
    )


@both_paths
@each_size
@pytest.mark.parametrize("mask", MASKS)
def test_both_passes_match_the_reference(torch, kcd, support, tmp_path, mask, size, options):
    batch, heads = SIZES[size]
    tables = {
        "cell": runs(torch, batch, KEYS),
        "near": torch.rand(6, 6, device="cuda") < 0.5,
        # Neighbours in these two differ only in a zero's sign, or in the upper word.
        "zero": torch.where(runs(torch, KEYS) % 2 == 0, 0.0, -0.0),
        "wide": runs(torch, KEYS) << 40,
        "half": runs(torch, KEYS).half() / 4,
    }
    kind = torch.randint(5, (1, 1, 3, 7), device="cuda")
    captured = {name: table for name, table in tables.items() if f"{name}[" in MASKS[mask]}
    for blocks in (None, support.Blocks((16, 48), kind > 1, kind == 1)):
        problem = support.Case.random(
            QUERIES, KEYS, 16, batch=batch, heads=heads, key_heads=1, mask_mod=MASKS[mask],
            captured=captured, blocks=blocks, options=options,
        )  # fmt: skip
        assert stores_masks(kcd.compile(problem.request()), tmp_path) == (size == "stored")
        problem.check()


@both_paths
@each_size
@pytest.mark.parametrize(
    ("side", "place"), [("left", 0), ("left", 27), ("left", 36), ("right", 0), ("right", 298)]
)
def test_a_bad_index_counts_only_in_a_partial_block(
    torch, kcd, support, side, place, size, options
):
    batch, heads = SIZES[size]
    captured = {
        "left": runs(torch, batch, QUERIES),
        "right": runs(torch, batch, KEYS),
        "near": torch.rand(6, 6, device="cuda") < 0.5,
    }
    captured[side][-1, place] = 6
    holds_it = torch.zeros(1, 1, 3, 19, dtype=torch.bool, device="cuda")
    holds_it.select(2 if side == "left" else 3, place // 16).fill_(True)

    def forward(partial):
        support.Case.random(
            QUERIES, KEYS, 16, batch=batch, heads=heads, key_heads=1, captured=captured,
            mask_mod="near[left[b, q_idx], right[b, kv_idx]] | (h == 1)", options=options,
            blocks=support.Blocks((16, 16), partial, ~partial),
        ).forward()  # fmt: skip

    forward(~holds_it)
    # Just one block, the last that has the bad index.
    last = holds_it & (holds_it.flatten().cumsum(0).view_as(holds_it) == holds_it.sum())
    with pytest.raises(kcd.Error, match="near"):
        forward(last)
