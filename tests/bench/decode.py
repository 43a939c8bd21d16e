"""One query for each of 32 heads on 8 key heads, beside SDPA and FlexAttention."""

from functools import partial

import kcd.torch
import torch
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    flex_attention,
    noop_mask,
)

from tests.bench.measure import require_close
from tests.bench.sides import race_apart
from tests.bench.turns import alone

PAGE = 16
# Sequences, keys in each, and whether they lie in one cache of shuffled pages.
WORKLOADS = {
    "decode-1x128k": (1, 131072, False),
    "decode-paged": (16, 16384, True),
}


def contenders(name):
    batch, keys, paged = WORKLOADS[name]
    q = torch.randn(batch, 32, 1, 128, device="cuda", dtype=torch.bfloat16)
    k, v = torch.randn(2, batch, 8, keys, 128, device="cuda", dtype=torch.bfloat16)
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, enable_gqa=True)
    flex = torch.compile(flex_attention, dynamic=False)
    if not paged:
        # Without a block mask, FlexAttention runs far below its best here.
        everything = create_block_mask(noop_mask, None, None, 1, keys)
        return {
            "kcd": partial(kcd.torch.flex_attention, q, k, v, enable_gqa=True),
            "sdpa": sdpa,
            "flex": partial(flex, q, k, v, block_mask=everything, enable_gqa=True),
        }
    table = torch.randperm(batch * keys // PAGE, device="cuda").int()
    k, v = (
        x.transpose(0, 1).reshape(8, -1, PAGE, 128)[:, table.argsort()].reshape(1, 8, -1, 128)
        for x in (k, v)
    )
    counts = torch.full((batch, 1, 1), keys // PAGE, device="cuda", dtype=torch.int32)
    indices = table.new_zeros(batch, 1, 1, len(table))
    indices[:, 0, 0, : keys // PAGE] = table.view(batch, -1)
    # As full blocks, FlexAttention would give all of a sequence's pages to one of its splits.
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=PAGE, seq_lengths=(1, batch * keys))
    options = {"block_mask": mask, "enable_gqa": True}
    return {
        "kcd": partial(kcd.torch.flex_attention, q, k, v, **options),
        "sdpa": sdpa,
        "flex": partial(flex, q, k, v, kernel_options={"BLOCK_M": 16, "BLOCK_N": PAGE}, **options),
    }


def run(name, _tuned, report):
    functions = contenders(name)
    results = {who: function() for who, function in functions.items()}
    batch, keys, _ = WORKLOADS[name]
    with alone():
        for who, result in results.items():
            require_close(who, result, results["sdpa"], 0.01)
        report.add(name, race_apart(functions)[0], batch * keys * 8 * 128 * 4 / 1e6, "GB/s")
