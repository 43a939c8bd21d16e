"""Masks that look something up for each query and key, whose work a warp's lanes pool."""

import subprocess
from dataclasses import replace

import pytest

from tests.support.daemon import BUILD_DIR

# Each reads both `b` and `h`, so that every head has a mask of its own.
MASKS = {
    "runs": "near[cell[b, q_idx], cell[b, kv_idx]] ^ (h == 0)",
    "no-runs": "(cell[b, q_idx] == cell[b, kv_idx]) | (q_idx - kv_idx > h)",
    "zeros": "1 / (zero[b, q_idx] * zero[b, kv_idx]) > h",
    "int64": "(wide[b, q_idx] ^ wide[b, kv_idx]) >> 40 > h",
    "int8": "(narrow[b, q_idx] ^ narrow[b, kv_idx]) > h",
    "float64": "(fine[b, q_idx] > fine[b, kv_idx]) ^ (h == 0)",
}
HEADS, QUERIES, KEYS = 3, 299, 1401
# With the larger batch, the distinct masks are too many to store.
BATCHES = {"stored": 2, "worked-out": 240}
# A tile lies within a block of the one size, and spans several of the other.
BLOCK_SIZES = [(128, 128), (16, 48)]

each_batch = pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)


def runs(torch, *shape):
    """Numbers below 6, which change at about every seventh place."""
    return torch.randint(7, shape, device="cuda").eq(0).cumsum(-1) % 6


def block_counts(size):
    return 1, 1, -(-QUERIES // size[0]), -(-KEYS // size[1])


def random_blocks(torch, support, size):
    kind = torch.randint(5, block_counts(size), device="cuda")
    kind[..., : 128 // size[0], :] = 0
    # Of the blocks that overhang the last key, one is full and one is partial.
    kind[..., -2:, -1] = torch.tensor([1, 2])
    return support.Blocks(size, kind > 1, kind == 1)


def stores_masks(kernel, folder):
    (path := folder / "kernel.kcd").write_bytes(kernel.artifact)
    command = [BUILD_DIR / "bin/kcdctl", "inspect", path]
    return "store_masks" in subprocess.check_output(command, text=True)


@pytest.fixture
def check(torch, kcd, support, tmp_path):
    """Holds the last of a batch to the reference."""

    def run(mask, batch, block_size, dim=64, dtype="bfloat16", **options):
        cell = runs(torch, batch, KEYS)
        # Neighbours differ only in a zero's sign, or only in one of two words.
        tables = {
            "cell": cell,
            "zero": torch.where(cell % 2 == 0, 0.0, -0.0),
            "wide": cell << 40,
            "narrow": cell.to(torch.int8) - 3,
            "fine": 1 + cell.double() * 2**-40,
        }
        tables = {name: table for name, table in tables.items() if name in MASKS[mask]}
        shared = {"near": torch.rand(6, 6, device="cuda") < 0.5} if "near" in MASKS[mask] else {}
        problem = support.Case.random(
            QUERIES, KEYS, dim, getattr(torch, dtype), batch=batch, heads=HEADS, key_heads=1,
            mask_mod=MASKS[mask], captured=tables | shared, options=options,
            blocks=block_size and random_blocks(torch, support, block_size),
        )  # fmt: skip
        stored = stores_masks(kcd.compile(problem.request()), tmp_path)
        assert stored == (batch == BATCHES["stored"])
        last = {name: table[-1:] for name, table in tables.items()}
        problem.check(replace(problem, captured=last | shared), lambda x: x[-1:])

    return run


@each_batch
@pytest.mark.parametrize("mask", MASKS)
def test_terms_of_any_type_give_the_right_mask(check, mask, batch):
    check(mask, batch, None)


@each_batch
@pytest.mark.parametrize("block_size", BLOCK_SIZES, ids=str)
@pytest.mark.parametrize(
    "fields",
    [{}, {"dim": 128}, {"dim": 256}, {"dtype": "float32"}, {"portable": True}],
    ids=str,
)
def test_every_kernel_pools_within_the_lists(check, fields, block_size, batch):
    check("runs", batch, block_size, **fields)


@each_batch
@pytest.mark.parametrize("options", [{}, {"portable": True}], ids=["best", "portable"])
@pytest.mark.parametrize("size", BLOCK_SIZES, ids=str)
def test_a_bad_index_counts_only_in_a_partial_block(torch, kcd, support, size, options, batch):
    captured = {
        "left": runs(torch, batch, QUERIES),
        "right": runs(torch, batch, KEYS),
        "near": torch.rand(6, 6, device="cuda") < 0.5,
    }
    problem = support.Case.random(
        QUERIES, KEYS, 16, batch=batch, heads=HEADS, key_heads=1, captured=captured,
        mask_mod="near[left[b, q_idx], right[b, kv_idx]] | (h == 1)", options=options,
    )  # fmt: skip

    def forward(partial):
        replace(problem, blocks=support.Blocks(size, partial, ~partial)).forward()

    for axis, places in enumerate([(0, 155, QUERIES - 1), (0, 700, KEYS - 1)]):
        table = captured[("left", "right")[axis]]
        for place in places:
            table[-1, place] = 6
            holds_it = torch.zeros(block_counts(size), dtype=torch.bool, device="cuda")
            holds_it.select(2 + axis, place // size[axis]).fill_(True)
            forward(~holds_it)
            counted = holds_it.flatten().cumsum(0).view_as(holds_it)
            with pytest.raises(kcd.Error, match="near"):
                forward(holds_it & (counted == counted.max()))
            table[-1, place] = 0
