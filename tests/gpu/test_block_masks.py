"""Building block lists, and attending through the caller's."""

import json
from pathlib import Path

import pytest

CAUSAL = "q_idx >= kv_idx"
MASKS = [
    CAUSAL,
    "(q_idx >= kv_idx) & (q_idx - kv_idx < 300 + 100 * h)",
    "(doc[b, q_idx] == doc[b, kv_idx]) | (kv_idx < 20)",
    "(q_idx - kv_idx) % 512 < 200",
    "abs(q_idx // 16 - kv_idx // 16) * (b + 1) <= 9",
    "~((q_idx < 2 * kv_idx) ^ (kv_idx > 700))",
    "time[q_idx] - time[kv_idx] > 0.25",
    "where(q_idx < 400, kv_idx < 400, (q_idx ^ kv_idx) < 256)",
    "(q_idx == 777) & (kv_idx == 1000)",
    "huge[q_idx] + huge[kv_idx] < 0",
]


def look_up(dense):
    return lambda b, h, q_idx, kv_idx: dense[b, h, q_idx, kv_idx]


def random_blocks(torch, support, size, queries, keys, batch=1, heads=1):
    shape = (batch, heads, -(-queries // size[0]), -(-keys // size[1]))
    kind = torch.randint(3, shape, device="cuda")
    return support.Blocks(size, kind == 1, kind == 2)


@pytest.mark.parametrize("size", [(128, 128), (16, 16), (256, 48), (512, 272), (1024, 8192)])
@pytest.mark.parametrize("mask", MASKS)
def test_built_lists_equal_pytorchs(torch, kcd, support, mask, size):
    from torch.nn.attention.flex_attention import create_block_mask

    tables = {
        "doc": torch.randint(200, (2, 1500), device="cuda").eq(0).cumsum(1),
        "time": torch.rand(1500, device="cuda").sort().values,
        # Sums of these wrap.
        "huge": torch.arange(1500, device="cuda") * (2**63 // 1500),
    }
    captured = {name: table for name, table in tables.items() if name in mask}
    builder = {"mask_mod": mask, "block_size": size, "shape": [2, 3, 1024, 1024]}
    kernel = kcd.compile(support.operands_of(captured) | {"build_block_mask": builder})
    for queries, keys in [(1024, 1024), (1500, 1111), (5, 1500)]:
        dense = support.evaluate(mask, (2, 3, queries, keys), captured)
        expected = create_block_mask(look_up(dense), 2, 3, queries, keys, BLOCK_SIZE=size)
        names = [name.replace("kv", side) for side in ("kv", "q") for name in support.LISTS]
        built = kernel(**captured, query_length=queries, key_length=keys)
        for name, actual in zip(names, built, strict=True):
            assert torch.equal(actual, getattr(expected, name)), name
    kcd.check()


@pytest.mark.parametrize("options", [{}, {"portable": True}, {"deterministic": True}], ids=str)
@pytest.mark.parametrize(
    "size",
    [(16, 16), (64, 64), (128, 128), (256, 128), (48, 80), (512, 1024), (8192, 272)],
    ids=str,
)
def test_the_lists_decide_what_is_attended_to(torch, support, size, options):
    for queries, keys, batch, heads in [
        (700, 900, 1, 1),
        (513, 300, 2, 4),
        (3, 2000, 2, 1),
        (1, 999, 1, 4),
    ]:
        blocks = random_blocks(torch, support, size, queries, keys, batch, heads)
        support.Case.random(
            queries, keys, 128, heads=4, key_heads=2, blocks=blocks, options=options,
            mask_mod="(q_idx + kv_idx + b + h) % 3 != 0",
        ).check()  # fmt: skip


def test_the_full_lists_may_be_left_out(torch, kcd, support):
    for queries in (2, 300):
        blocks = random_blocks(torch, support, (64, 64), queries, 500)
        blocks.full.zero_()
        problem = support.Case.random(queries, 500, blocks=blocks, mask_mod="kv_idx % 2 == 0")
        del problem.arguments["full_kv_num_blocks"], problem.arguments["full_kv_indices"]
        kernel = kcd.compile(
            problem.request(block_mask={"block_size": [64], "no_full_lists": True})
        )
        problem.check_forward(kernel(**problem.arguments))


def test_a_paged_cache_is_read_through_the_lists(torch, support):
    pages, batch = 600, 3
    owner = torch.randint(batch + 1, (pages,), device="cuda")
    mine = (owner == torch.arange(batch, device="cuda")[:, None])[:, None, None]
    filled = torch.where(torch.arange(pages, device="cuda") % 50 == 0, 5, 16)
    blocks = support.Blocks((16, 16), mine & (filled < 16), mine & (filled == 16))
    support.Case.random(
        1, pages * 16, 128, batch=batch, key_batch=1, heads=8, key_heads=2, blocks=blocks,
        mask_mod="kv_idx % 16 < filled[kv_idx // 16]", captured={"filled": filled},
    ).check_forward()  # fmt: skip


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize(
    ("name", "value"),
    [("kv_indices", 4), ("full_kv_indices", -1), ("kv_indices", 2**31 - 1), ("kv_num_blocks", 99),
     ("full_kv_num_blocks", -5)],
)  # fmt: skip
def test_lists_that_point_out_of_range_are_reported(torch, kcd, support, queries, name, value):
    blocks = random_blocks(torch, support, (128, 128), queries, 500)
    blocks.partial[..., :2] = torch.tensor([True, False])
    blocks.full[..., :2] = torch.tensor([False, True])
    problem = support.Case.random(queries, 500, blocks=blocks)
    problem.arguments[name].view(-1)[0] = value
    with pytest.raises(kcd.Error, match="block list"):
        problem.forward()
    support.Case.random(queries, 500, blocks=blocks).check_forward()


def test_the_mesh_example_runs_through_lists_built_for_it(torch, kcd, support):
    from tests.bench.attention_rows import Row, mesh_tables

    path = Path(__file__).parents[2] / "examples/mesh.json"
    request = json.loads(path.read_text())
    mask, length = request["attention"]["mask_mod"], request["tensors"][0]["shape"][2]
    captured = mesh_tables(Row(1, 1, length, 64))
    builder = {"mask_mod": mask, "shape": [1, 1, length, length]}
    built = kcd.compile(support.operands_of(captured) | {"build_block_mask": builder})(**captured)
    q, k, v, _ = torch.randn(1, 1, length, 256, device="cuda").half().split(64, -1)
    out, lse = kcd.load(path)(
        query=q, key=k, value=v, **captured, **dict(zip(support.LISTS, built, strict=False))
    )
    kcd.check()
    for first in (0, 100_000, length - 300):
        rows = slice(first, first + 300)
        part = support.Case(q[:, :, rows], k, v, captured=captured)
        part.mask_mod = mask.replace("q_idx", f"q_idx + {first}")
        part.check_forward((out[:, :, rows], lse[:, :, rows]))
