"""Attention on DTensors, on four ranks that test_torch_sharding.py starts with this module.

Each rank holds every check's results against those of one device, and writes down any failure.
"""

import faulthandler
import functools
import importlib
import json
import multiprocessing
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import kcd
import pytest
import torch
from kcd.torch import (
    create_block_mask,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    flex_attention,
    scaled_dot_product_attention,
)
from torch import distributed
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
    placement_types,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.gpu.torch_support import DEVICE, int32, randn, start_afresh

RANKS = 4
ALL, BATCH, HEADS = Replicate(), Shard(0), Shard(1)
EVERYWHERE = [ALL, ALL]
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
learned = functools.partial(randn, grad=True)


def spread(mesh, tensor, placements):
    """Every rank has the same tensor. With no placements it stays plain."""
    copy = tensor.detach().clone()
    if placements is not None:
        copy = distribute_tensor(copy, mesh, placements, src_data_rank=None)
    return copy.requires_grad_(tensor.requires_grad)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def compare(mesh, function, tensors, placements, sharded_function=None):
    """Gives the sharded result and its inputs."""
    sharded = [spread(mesh, *each) for each in zip(tensors, placements, strict=True)]
    results = []
    for run, given in ((function, tensors), (sharded_function or function, sharded)):
        torch.manual_seed(1)
        out = run(*given)
        leaves = [x for x in given if x.requires_grad]
        gradients = torch.autograd.grad(whole(out).sin().sum(), leaves) if leaves else ()
        results.append([*map(whole, (out, *gradients))])
    assert_close(results[1], results[0])
    return out, gradients


def layer(q, k, v, bias, slopes, sinks, limit):
    def keep(b, h, i, j):
        return j <= i + 4 * h + 16 * limit[b]

    def score_mod(score, b, h, i, j):
        return score + bias[b, h, j] + slopes[h] * (b + 1) * j / 40

    mask = create_block_mask(keep, *q.shape[:2], 40, 40, q.device, 16)
    out, lse = flex_attention(q, k, v, score_mod, mask, None, True, True, sinks=sinks)
    return out + lse[..., None]


def compare_layer(mesh, of_query, of_keys=None, batch=4, heads=8, key_heads=4, key_batch=None):
    keys = (key_batch or batch, key_heads, 40, 32)
    shapes = (batch, heads, 40, 32), keys, keys, (batch, heads, 40), (heads,), (heads,)
    tensors = [*(learned(*each) for each in shapes), randn(batch)]
    of_keys = of_keys or of_query
    placements = of_query, of_keys, of_keys, EVERYWHERE, None, [ALL, Shard(0)], [Shard(0), ALL]
    return compare(mesh, layer, tensors, placements)


def mods_masks_and_sinks_follow_shards_of_the_batch_and_the_heads(mesh):
    for placements in ([BATCH, HEADS], [HEADS, HEADS], [BATCH, BATCH], [ALL, HEADS]):
        out, gradients = compare_layer(mesh, placements)
        assert [*out.placements] == [*gradients[0].placements] == placements


def a_replicated_captured_tensor_gets_a_partial_sum(mesh):
    _, gradients = compare_layer(mesh, [ALL, HEADS])
    assert gradients[3].placements == (ALL, Partial())


def ranks_may_share_the_keys_heads_or_their_batch(mesh):
    out, _ = compare_layer(mesh, [HEADS, HEADS], EVERYWHERE, key_heads=2)
    assert out.placements == (HEADS, HEADS)
    out, _ = compare_layer(mesh, [BATCH, HEADS], EVERYWHERE, key_heads=1, key_batch=1)
    assert out.placements == (BATCH, HEADS)


def other_placements_are_redistributed(mesh):
    compare_layer(mesh, [Shard(2), HEADS], [BATCH, Shard(2)])
    compare_layer(mesh, [BATCH, HEADS], EVERYWHERE, batch=3, heads=6, key_heads=3)
    tensors = [learned(2, 2, 40, 32) for _ in range(3)]

    def from_partial_sums(q, k, v):
        half = q.to_local(grad_placements=[ALL, HEADS]) / 2
        summed = DTensor.from_local(half, mesh, [Partial(), HEADS])
        return flex_attention(summed.detach(), k, v)

    def plain(q, k, v):
        return flex_attention(q.detach(), k, v)

    compare(mesh, plain, [tensors[0].detach(), *tensors[1:]], [[ALL, HEADS]] * 3, from_partial_sums)


def dropout_draws_as_on_one_device_and_alike_on_replicas(mesh):
    attend = functools.partial(flex_attention, dropout_p=0.5)
    same = [randn(1, 1, 40, 32).repeat(2, 2, 1, 1) for _ in range(3)]
    out, _ = compare(mesh, attend, [x.requires_grad_() for x in same], [[BATCH, HEADS]] * 3)
    assert len(out.full_tensor().detach().flatten(0, 1).unique(dim=0)) == 4

    torch.manual_seed(distributed.get_rank())
    local = attend(*(spread(mesh, x, [ALL, HEADS]) for x in same)).to_local().detach()
    replicas = DTensor.from_local(local[None], mesh, [Shard(0), Shard(2)]).full_tensor()
    assert torch.equal(replicas[0], replicas[1])


def sdpa_and_flash_attention_take_shards(mesh):
    tensors = [*(learned(2, 4, 40, 32) for _ in range(3)), learned(2, 1, 40, 40)]
    placements = [*[[BATCH, HEADS]] * 3, [BATCH, ALL]]
    compare(mesh, scaled_dot_product_attention, tensors, placements)

    def flash(q, k, v, slopes, used):
        return flash_attn_func(q, k, v, causal=True, alibi_slopes=slopes, seqused_k=used)

    used = int32([25, 40])
    tensors = [*(learned(2, 40, 4, 32) for _ in range(3)), randn(2, 4), used]
    compare(mesh, flash, tensors, [*[[BATCH, Shard(2)]] * 3, None, None])

    def packed(q, k, v):
        return flash_attn_varlen_func(q, k, v, starts, starts, 25, 25, causal=True)

    starts = int32([0, 25, 40])
    compare(mesh, packed, [learned(40, 4, 32) for _ in range(3)], [[Shard(0), HEADS]] * 3)


def a_sharded_cache_is_appended_to_in_place(mesh):
    def step(q, k_cache, v_cache, k, v):
        return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=cached)

    cached = int32([5, 9])
    plain = [randn(2, length, 2, 32) for length in (1, 32, 32, 1, 1)]
    sharded = [spread(mesh, x, [BATCH, Shard(2)]) for x in plain]
    assert_close([*map(whole, (step(*sharded), *sharded))], [step(*plain), *plain])
    sharded[1] = spread(mesh, plain[1], EVERYWHERE)
    with pytest.raises(kcd.Error, match=r"key cache is changed in place.*query's placements"):
        step(*sharded)


def a_plain_query_is_refused_beside_a_dtensor(mesh):
    q = learned(2, 2, 40, 32)
    k = spread(mesh, q, EVERYWHERE)
    with pytest.raises(kcd.Error, match="query is a plain tensor; make"):
        flex_attention(q, k, k)
    with pytest.raises(kcd.Error, match="query is a plain tensor; make"):
        flex_attention(q, q, q, lambda score, b, h, i, j: score + k[b, h, j, 0])


def a_tensor_parallel_layer_trains(mesh):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = torch.nn.Linear(16, 128), torch.nn.Linear(128, 16)

        def forward(self, x):
            x = gate(self.before(x)).unflatten(2, (4, 32)).transpose(1, 2)
            out = flex_attention(x, x, x, lambda score, b, h, i, j: score - h * (i - j).abs())
            return self.after(out.transpose(1, 2).flatten(2))

    def step():
        out = model(x)
        return [*map(whole, (out, *torch.autograd.grad(out.sin().sum(), [*model.parameters()])))]

    gate = kcd.fuse(lambda x: x * x.sigmoid())
    model, x = Layer().to(DEVICE), learned(2, 40, 16)
    expected = step()
    plan = {"before": ColwiseParallel(use_local_output=False), "after": RowwiseParallel()}
    parallelize_module(model, mesh["heads"], plan, src_data_rank=None)
    assert_close(step(), expected)


def a_compiled_function_takes_shards(mesh):
    def attend(q, k, v, slopes):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + slopes[h] * b * j / 40)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    tensors = [learned(2, 2, 40, 32) for _ in range(3)]
    compare(mesh, attend, [*tensors, learned(2)], [*[[BATCH, HEADS]] * 3, EVERYWHERE], compiled)


CHECKS = [
    mods_masks_and_sinks_follow_shards_of_the_batch_and_the_heads,
    a_replicated_captured_tensor_gets_a_partial_sum,
    ranks_may_share_the_keys_heads_or_their_batch,
    other_placements_are_redistributed,
    dropout_draws_as_on_one_device_and_alike_on_replicas,
    sdpa_and_flash_attention_take_shards,
    a_sharded_cache_is_appended_to_in_place,
    a_plain_query_is_refused_beside_a_dtensor,
    a_tensor_parallel_layer_trains,
    a_compiled_function_takes_shards,
]


def exchange_through_the_host(patch):
    """NCCL refuses ranks that share a GPU, and gloo crashes on some CUDA tensors."""
    collectives = torch.ops._c10d_functional

    def exchange(operator, tensor, *arguments):
        return collectives.wait_tensor(operator(tensor.cpu(), *arguments)).to(tensor.device)

    def reshard(tensor, gathered_dim, sharded_dim, mesh, mesh_dim):
        parts = [torch.empty(tensor.shape, dtype=tensor.dtype) for _ in range(mesh.size(mesh_dim))]
        distributed.all_gather(parts, tensor.cpu().contiguous(), mesh.get_group(mesh_dim))
        shards = torch.cat(parts, gathered_dim).chunk(len(parts), sharded_dim)
        return shards[mesh.get_local_rank(mesh_dim)].contiguous().to(tensor.device)

    patch.setattr(placement_types, "shard_dim_alltoall", reshard)
    library = torch.library.Library("_c10d_functional", "IMPL")
    for name in ("all_gather_into_tensor", "all_reduce", "reduce_scatter_tensor"):
        library.impl(name, functools.partial(exchange, getattr(collectives, name)), "CUDA")
    return library


def run_rank(rank, folder):
    faulthandler.enable()
    start_afresh(patch := pytest.MonkeyPatch())
    _library = exchange_through_the_host(patch)
    store, patience = f"file://{folder}/store", timedelta(seconds=120)
    distributed.init_process_group("gloo", store, patience, RANKS, rank)
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("batch", "heads"))
    failures = {}
    for check in CHECKS:
        torch.manual_seed(0)
        try:
            check(mesh)
            failures[check.__name__] = ""
        except (Exception, pytest.fail.Exception):
            failures[check.__name__] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks share the imports, which take longer than the checks. CUDA cannot be forked.
    importlib.import_module("torch._inductor.pattern_matcher")
    process = multiprocessing.get_context("fork" if DEVICE == "cpu" else "spawn").Process
    ranks = [process(target=run_rank, args=(at, Path(sys.argv[1]))) for at in range(RANKS)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    sys.exit(any(each.exitcode for each in ranks))
