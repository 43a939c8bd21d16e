"""Packed and paged batches, wide heads and float8, beside FlashAttention and SDPA, unpaged."""

import random
from functools import partial
from itertools import accumulate

import kcd.torch
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.bench.attention import first_of, flash4
from tests.bench.measure import require_close
from tests.bench.sides import Side, race_apart
from tests.bench.turns import alone

PAGE = 16


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def int32(numbers):
    return torch.tensor([*numbers], dtype=torch.int32, device="cuda")


def flash2(q, k, v, starts_q, starts_k, most_q, most_k):
    """PyTorch's copy of FlashAttention 2, causal."""
    arguments = starts_q, starts_k, most_q, most_k, 0.0, True, False
    return torch.ops.aten._flash_attention_forward(q, k, v, *arguments)[0]


def with_flash4(q, k, v, starts_q, starts_k, most_q, most_k):
    """The same."""
    tables = {"cu_seqlens_q": starts_q, "cu_seqlens_k": starts_k}
    tables |= {"max_seqlen_q": most_q, "max_seqlen_k": most_k}
    return first_of(flash4().flash_attn_varlen_func(q, k, v, **tables, causal=True))


def in_pages(x, lengths, pool):
    """Packed rows as shuffled pages of a pool of so many rows, and their table."""
    columns = -(-max(lengths) // PAGE)
    used = torch.arange(columns * PAGE, device="cuda") < int32(lengths)[:, None]
    table = torch.zeros(len(lengths), columns, dtype=torch.int32, device="cuda")
    order = torch.randperm(pool // PAGE, generator=torch.Generator().manual_seed(0))
    table[used[:, ::PAGE]] = order[: used[:, ::PAGE].sum()].int().cuda()
    b, position = used.nonzero().unbind(1)
    pages = x.new_zeros(pool // PAGE, PAGE, *x.shape[1:])
    pages[table[b, position // PAGE], position % PAGE] = x
    return pages, table


def both_passes(name, report, functions, inputs, work):
    """The last of `functions` is the reference. `work` is the forward pass's TFLOP/s at 1 ms."""
    inputs = [x.requires_grad_() for x in inputs]
    sides = {who: Side(partial(function, *inputs), inputs) for who, function in functions.items()}
    found = [side.outcome() for side in sides.values()]
    with alone():
        for what, *results in zip(("out", *"qkv"), *found, strict=True):
            require_close(what, results[0], results[-1], 0.01)
        for which, factor in (("forward", 1), ("both", 3.5)):
            times, _ = race_apart({who: getattr(side, which) for who, side in sides.items()})
            report.add(f"{name} {which}", times, factor * work, "TFLOP/s")


def forward_only(name, report, functions, work, unit):
    """The last of `functions` is the reference."""
    results = [function() for function in functions.values()]
    with alone():
        require_close(name, results[0], results[-1].view_as(results[0]), 0.01)
        report.add(name, race_apart(functions)[0], work, unit)


def packed(count, least, most, name, report):
    draw = random.Random(0)
    lengths = [draw.randint(least, most) for _ in range(count)]
    starts = int32(accumulate(lengths, initial=0))
    tables = starts, starts, max(lengths), max(lengths)
    functions = {
        "kcd": lambda *x: kcd.torch.flash_attn_varlen_func(*x, *tables, causal=True),
        **({"flash4": lambda *x: with_flash4(*x, *tables)} if flash4() else {}),
        "flash2": lambda *x: flash2(*x, *tables),
    }
    inputs = [randn(sum(lengths), heads, 128) for heads in (32, 8, 8)]
    work = sum(2 * each * (each + 1) * 32 * 128 for each in lengths) / 1e9
    both_passes(name, report, functions, inputs, work)


def mixed(pool, name, report):
    """One prefill of 512 and 63 decodes, over about 120,000 keys."""
    draw = random.Random(0)
    queries, keys = [512] + [1] * 63, [draw.randint(512, 3300) for _ in range(64)]
    q, k, v = randn(sum(queries), 32, 128), *randn(2, sum(keys), 8, 128)
    starts = [int32(accumulate(each, initial=0)) for each in (queries, keys)]
    (k_pages, table), (v_pages, _) = (in_pages(x, keys, pool) for x in (k, v))
    functions = {
        "kcd": partial(
            kcd.torch.flash_attn_with_kvcache, q, k_pages, v_pages, cache_seqlens=int32(keys),
            block_table=table, causal=True, cu_seqlens_q=starts[0], max_seqlen_q=512,
        ),
    }  # fmt: skip
    peers = {"flash4": with_flash4} if flash4() else {}
    for who, function in (peers | {"flash2": flash2}).items():
        functions[who] = partial(function, q, k, v, *starts, 512, max(keys))
    forward_only(name, report, functions, sum(keys) * 8 * 128 * 4 / 1e6, "GB/s")


def prefill(name, report):
    lengths = [4096] * 4
    q, k, v = randn(sum(lengths), 32, 128), *randn(2, sum(lengths), 8, 128)
    (k_pages, table), (v_pages, _) = (in_pages(x, lengths, 1 << 15) for x in (k, v))
    q, k, v = (x.unflatten(0, (4, -1)) for x in (q, k, v))
    functions = {
        "kcd": partial(
            kcd.torch.flash_attn_with_kvcache, q, k_pages, v_pages, block_table=table, causal=True
        ),
        "kcd unpaged": partial(kcd.torch.flash_attn_func, q, k, v, causal=True),
    }
    forward_only(name, report, functions, 4 * 2 * 4096**2 * 32 * 128 / 1e9, "TFLOP/s")


def wide(name, report):
    functions = {
        "kcd": partial(kcd.torch.scaled_dot_product_attention, is_causal=True),
        "sdpa": partial(sdpa, is_causal=True),
    }
    work = 4 * 8 * 2 * 4096**2 * 512 / 1e9
    both_passes(name, report, functions, [*randn(3, 4, 8, 4096, 512)], work)


def latent(name, report):
    q, cache = randn(64, 1, 128, 576), randn(64, 4096, 1, 576)
    lengths = int32([4096] * 64)
    by_head = cache.transpose(1, 2)
    functions = {
        "kcd": partial(
            kcd.torch.flash_attn_with_kvcache, q, cache, cache[..., :512], cache_seqlens=lengths
        ),
        # The heads of the one query are its rows.
        "sdpa": partial(sdpa, q, by_head, by_head[..., :512]),
    }
    forward_only(name, report, functions, 64 * 128 * 4096 * 2 * (576 + 512) / 1e9, "TFLOP/s")


def float8_cache(name, report):
    q, narrow = randn(16, 32, 1, 128), randn(2, 16, 8, 16384, 128).to(torch.float8_e4m3fn)
    attend = partial(kcd.torch.flex_attention, q, enable_gqa=True)
    functions = {
        "kcd": partial(attend, *narrow),
        "kcd bfloat16": partial(attend, *narrow.bfloat16()),
    }
    forward_only(name, report, functions, narrow.numel() / 1e6, "GB/s of float8")


def float8(causal, name, report):
    narrow = randn(3, 4, 8192, 16, 128).to(torch.float8_e4m3fn)
    attend = partial(kcd.torch.flash_attn_func, causal=causal)
    functions = {
        "kcd": partial(attend, *narrow),
        "kcd bfloat16": partial(attend, *narrow.bfloat16()),
    }
    work = 4 * 16 * 8192**2 * 128 * (2 if causal else 4) / 1e9
    forward_only(name, report, functions, work, "TFLOP/s")


WORKLOADS = {
    "packed-short": partial(packed, 300, 16, 512),
    "packed-long": partial(packed, 16, 1000, 8000),
    "paged-mixed-262k": partial(mixed, 1 << 18),
    "paged-mixed-1m": partial(mixed, 1 << 20),
    "paged-prefill": prefill,
    "wide-512": wide,
    "latent-decode": latent,
    "float8-dense": partial(float8, False),
    "float8-causal": partial(float8, True),
    "float8-cache": float8_cache,
}


def run(name, _tuned, report):
    WORKLOADS[name](name, report)
