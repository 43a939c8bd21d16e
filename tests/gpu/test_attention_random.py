"""Seeded random attention problems, forward and backward. $KCD_TEST_CASES says how many, and a
quarter as many again have dropout."""

import os
import random

import pytest

SCORE_MODS = [
    "",
    "",
    "score + slopes[h] * (kv_idx - q_idx)",
    "cap * tanh(score / cap)",
    "score + bias[b, (q_idx - kv_idx) % 13]",
    "where((q_idx + kv_idx) % 4 == 0, score * slopes[h], sigmoid(score) - 1)",
]
# Sequences have no table of scores.
TABLE = "score + pairs[h, q_idx, kv_idx]"
MASK_MODS = [
    "",
    "q_idx + shift >= kv_idx",
    "(q_idx + shift >= kv_idx) & (q_idx - kv_idx < 150)",
    "doc[q_idx] == doc[kv_idx]",
    "(kv_idx // 64 + q_idx // 96 + h + b) % 3 == 0",
]
DIMS = [(64, 64)] * 3 + [(128, 128)] * 3 + [(16, 16), (40, 72), (192, 128), (256, 256), (27, 27)]
DIMS += [(32, 32), (80, 80), (96, 96)]
LAYOUTS = ["plain"] * 3 + ["transposed", "sequence_major", "sliced"] * 2 + ["offset", "columns"]


def draw_length(draw):
    edge = draw.choice([64, 128, 192, 256, 384]) + draw.randint(-1, 1)
    return draw.choice([edge, draw.randint(1, 16), draw.randint(17, 1100), draw.randint(17, 1100)])


CASES = int(os.environ.get("KCD_TEST_CASES", 500))


@pytest.mark.parametrize("seed", range(CASES + CASES // 4))
def test_a_random_problem_matches_the_reference(torch, kcd, seed):
    from tests.gpu.attention_case import Blocks, Case

    torch.manual_seed(seed)
    # Five problems in a row share their kernels, which spares compiles.
    kernel, draw = random.Random(seed // 5), random.Random(~seed)
    dim, value_dim = kernel.choice(DIMS)
    dtype = kernel.choice([torch.bfloat16] * 3 + [torch.float16] * 2 + [torch.float32])
    score_mod, mask_mod = kernel.choice([*SCORE_MODS, TABLE]), kernel.choice(MASK_MODS)
    options = {"portable": kernel.random() < 0.3, "deterministic": kernel.random() < 0.25}
    block_size = kernel.choice([None] * 5 + [(128, 128), (64, 32), (16, 256)])
    layout, learns = kernel.choice(LAYOUTS), kernel.random() < 0.5

    batch, key_heads = draw.randint(1, 3), draw.randint(1, 3)
    heads = key_heads * draw.choice([1, 1, 2, 5])
    queries, keys = draw_length(draw), draw_length(draw)
    if draw.random() < 0.15:
        # So few tiles are split among blocks.
        queries, keys = draw.sample([draw.randint(17, 130), draw.randint(1100, 4000)], 2)
    tables = {
        "slopes": torch.rand(heads, device="cuda") / 8,
        "cap": draw.choice([2.0, 30.0]),
        "bias": torch.randn(batch, 13, device="cuda"),
        "pairs": torch.randn(heads, queries, keys, device="cuda").to(dtype),
        "shift": draw.choice([0, keys - queries, -40]),
        "doc": torch.randint(150, (max(queries, keys),), device="cuda").eq(0).cumsum(0),
    }
    captured = {name: x for name, x in tables.items() if name in score_mod + mask_mod}
    if seed >= CASES:
        options["dropout"] = draw.choice([0.1, 0.1, 0.5])
        captured["dropout_seed"] = torch.tensor([draw.getrandbits(64) - 2**63], device="cuda")
    blocks = None
    if block_size:
        counts = (-(-queries // block_size[0]), -(-keys // block_size[1]))
        shape = (draw.choice([1, batch]), draw.choice([1, heads]), *counts)
        kind = torch.randint(3, shape, device="cuda")
        blocks = Blocks(block_size, kind == 1, kind == 2)
    Case.random(
        queries, keys, dim, dtype, value_dim=value_dim, batch=batch, heads=heads,
        key_heads=key_heads, key_batch=draw.choice([1, batch, batch]), layout=layout,
        score_mod=score_mod, mask_mod=mask_mod, captured=captured, blocks=blocks, options=options,
        learned=tuple(name for name in ("slopes", "bias", "pairs") if learns and name in captured),
    ).check()  # fmt: skip
