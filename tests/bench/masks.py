"""Building the mesh's block mask, beside PyTorch's compiled create_block_mask."""

import os
import statistics
from functools import partial

import kcd.torch
import torch
from torch.nn.attention.flex_attention import create_block_mask

from tests.bench.attention import as_function
from tests.bench.attention_rows import MESH
from tests.bench.measure import timed
from tests.bench.solitary import own_caches
from tests.bench.turns import alone

WORKLOADS = {"mesh-mask": MESH}


def run(name, _tuned, report):
    w = WORKLOADS[name]
    mask_mod = as_function("b, h, q_idx, kv_idx", w.mask_mod, w.tables(w))
    with alone(), own_caches() as environment:
        os.environ.clear()
        os.environ.update(environment)
        builders = {
            "kcd": kcd.torch.create_block_mask,
            "inductor": torch.compile(create_block_mask),
        }
        cold, warm, masks = {}, {}, []
        for who, builder in builders.items():
            build = partial(builder, mask_mod, None, None, w.queries, w.keys)
            mask, cold[who] = timed(build)
            warm[who] = statistics.median(timed(build)[1] for _ in range(5))
            masks.append(mask)
    for ours, theirs in zip(*(mask.as_tuple()[2:6:2] for mask in masks), strict=True):
        if not torch.equal(ours, theirs):
            raise AssertionError("the masks count different blocks")
    if not torch.equal(*(mask.to_dense() for mask in masks)):
        raise AssertionError("the masks list different blocks")
    report.add_costs(f"{name} cold", cold, "ms")
    report.add_costs(f"{name} warm", warm, "ms")
