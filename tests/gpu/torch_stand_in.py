"""Stands in for attention's kernels where there is no GPU, by running a request in eager PyTorch.

So everything above the kernel is tested on any machine: tracing, autograd and torch.compile.
"""

import math

import torch
from kcd._attachments import (
    is_transforming,
    refuse_watchers,
    require_memory,
    under_dispatch_mode,
    unwatched,
)
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import create_block_mask

from tests.gpu.dropout import factors

LISTS = [
    f"{full}{side}_{what}"
    for side in ("kv", "q")
    for full in ("", "full_")
    for what in ("num_blocks", "indices")
]
LANGUAGE = (
    vars(torch.nn.functional)
    | vars(torch)
    | {"cast": lambda x, dtype: torch.as_tensor(x).to(dtype), "inf": math.inf, "nan": math.nan}
)


def evaluate(text, shape, operands):
    axes = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    names = dict(zip(("b", "h", "q_idx", "kv_idx"), axes, strict=True)) | operands
    *assignments, result = text.split("\n")
    exec("\n".join(assignments), LANGUAGE, names)
    return torch.as_tensor(eval(result, LANGUAGE, names)).expand(shape)


def listed(counts, indices, block, shape):
    blocks = torch.arange(-(-shape[3] // block[1]))
    valid = torch.arange(indices.shape[3]) < counts[..., None]
    chosen = ((indices[..., None] == blocks) & valid[..., None]).any(3)
    spread = chosen.repeat_interleave(block[0], 2).repeat_interleave(block[1], 3)
    return spread[:, :, : shape[2], : shape[3]]


def scale_of(name, fields, operands):
    scale = fields.get(f"{name}_scale")
    return operands[scale][..., None, None] if scale else 1


def places(tables, side, tensor, batch):
    """The entry and the row of each position of each sequence, and whether it is in use."""
    entry, first, room = torch.arange(batch) % len(tensor), 0, tensor.shape[2]
    if (starts := tables.get(f"{side}_starts")) is not None:
        first, room = starts[:-1, None], starts.diff()
    pages = tables.get("page_table") if side == "key" else None
    if pages is not None:
        room *= pages.shape[1]
    lengths = torch.as_tensor(tables.get(f"{side}_lengths", room)).expand(batch)
    assert ((lengths >= 0) & (lengths <= room)).all()
    assert lengths.max() <= tables.get("max_keys" if side == "key" else "max_queries", math.inf)
    position = torch.arange(lengths.max()).expand(batch, -1)
    used = position < lengths[:, None]
    if pages is not None:
        entry, row = pages.gather(1, position // tensor.shape[2]), position % tensor.shape[2]
    else:
        entry = tables.get("key_entries", entry) if side == "key" else entry
        entry, row = entry[:, None], first + position
    return entry * used, row * used, used


def padded(tensor, entry, row, used):
    return tensor.float()[entry, :, row].where(used[..., None, None], 0).transpose(1, 2)


def append(fields, operands, tables, of_queries):
    """Gives the keys' lengths afterwards."""
    batch, by_query = len(of_queries[0]), "query_starts" in tables or "query_lengths" in tables
    of_new = of_queries if by_query else places({}, "query", tables["new_key"], batch)
    lengths = tables["key_lengths"] + of_new[2].sum(1)
    entry, row, used = places(tables | {"key_lengths": lengths}, "key", operands["key"], batch)
    fresh = used & (torch.arange(used.shape[1]) >= tables["key_lengths"][:, None])
    for name in [each for each in ("key", "value") if f"new_{each}" in tables]:
        cache, rows = operands[name], padded(tables[f"new_{name}"], *of_new)
        if cache.dtype == torch.float8_e4m3fn:
            rows = (rows / scale_of(name, fields, operands)).clamp(-448, 448)
        cache[entry[fresh], :, row[fresh]] = rows.transpose(1, 2)[of_new[2]].to(cache.dtype)
    return lengths


def attention(fields, operands):
    if columns := fields.get("value_columns"):
        operands = operands | {"value": operands["key"][..., :columns]}
    if "sequences" not in fields:
        return attention_in_batch(fields, operands)
    tables = {field: operands[name] for field, name in fields["sequences"].items()}
    query, caches = operands["query"], {}
    batch = len(tables["query_starts"]) - 1 if "query_starts" in tables else len(query)
    entry, row, used = of_queries = places(tables, "query", query, batch)
    if "new_key" in tables:
        tables["key_lengths"] = append(fields, operands, tables, of_queries)
        caches = {name: operands[name] for name in ("key", "value") if f"new_{name}" in tables}
    of_keys = places(tables, "key", operands["key"], batch)
    tensors = {name: padded(operands[name], *of_keys) for name in ("key", "value")}
    tensors["query"] = padded(query, *of_queries).to(query.dtype)
    within = used[:, None, :, None] & of_keys[2][:, None, None]
    results = attention_in_batch(fields, operands | tensors, within)
    for name, x in results.items():
        whole = x.new_full((*query.shape[:3], *x.shape[3:]), 0 if name == "out" else -math.inf)
        whole[entry[used], :, row[used]] = x.transpose(1, 2)[used]
        results[name] = whole
    return caches | results


def attention_in_batch(fields, operands, within=True):
    q = operands["query"].float()
    k, v = (operands[name].float() * scale_of(name, fields, operands) for name in ("key", "value"))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * fields.get("scale", q.shape[3] ** -0.5)
    shape = scores.shape
    keep = evaluate(fields["mask_mod"] or "True", shape, operands) & within
    if mask := fields.get("block_mask"):
        lists = [operands.get(name) for name in LISTS]
        keep = keep & listed(*lists[:2], mask["block_size"], shape)
        if not mask["no_full_lists"]:
            keep = keep | listed(*lists[2:4], mask["block_size"], shape)
    scores = evaluate(fields["score_mod"] or "score", shape, operands | {"score": scores}).float()
    scores = scores.masked_fill(~keep, -math.inf)
    sinks = operands[fields["sinks"]] if "sinks" in fields else torch.tensor([-math.inf])
    logits = torch.cat([scores, sinks[:, None, None].expand(*shape[:3], 1)], -1)
    dead = (logits == -math.inf).all(-1, keepdim=True)
    alive = logits.masked_fill(dead, 0)
    weights = alive.softmax(-1).masked_fill(dead, 0)[..., :-1]
    assert ("dropout_seed" in operands) == bool(fields.get("dropout"))
    if probability := fields.get("dropout"):
        seed = operands["dropout_seed"].item()
        weights = weights * factors(seed, probability, shape, "cpu").float()
    dtype = operands["query"].dtype
    results = {"out": (weights @ v).to(torch.bfloat16 if dtype == torch.float8_e4m3fn else dtype)}
    if fields["return_lse"]:
        results["lse"] = alive.logsumexp(-1).masked_fill(dead[..., 0], -math.inf)
    if fields.get("return_max_scores"):
        results["max_scores"] = scores.amax(-1)
    return results


def attention_backward(fields, operands):
    sinks = [fields["sinks"]] if "sinks" in fields else []
    names = ["query", "key", "value", *sinks, *fields["captured_gradients"]]
    seeds = {name: operands[f"grad_{name}"] for name in ["out", "lse"][: 1 + fields["return_lse"]]}

    def forward(*leaves):
        return attention(fields, operands | dict(zip(names, leaves, strict=True)))

    # A custom operator runs with autograd shut out.
    with torch._C._ForceDispatchKeyGuard(*PLAIN_KEYS), torch.enable_grad():
        leaves = [operands[name].detach() for name in names]
        leaves = [x.requires_grad_() for x in (*leaves[:3], *(x.float() for x in leaves[3:]))]
        with unwatched():
            loss = sum(
                (x.nan_to_num(0, 0, 0) * seeds[name]).sum() for name, x in forward(*leaves).items()
            )
        found = torch.autograd.grad(loss, leaves, materialize_grads=True)
    found = [*found[:3], *(each.float().contiguous() for each in found[3:])]
    return {f"grad_{name}": each for name, each in zip(names, found, strict=True)}


PLAIN_KEYS = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def block_lists(fields, operands):
    shape = [operands[name] for name in ("batch", "heads", "query_length", "key_length")]
    keep = evaluate(fields["mask_mod"], shape, operands)
    with torch._C._ForceDispatchKeyGuard(*PLAIN_KEYS):
        mask = create_block_mask(
            lambda b, h, q, kv: keep[b, h, q, kv], *shape, "cpu", tuple(fields["block_size"])
        )
    return {name: getattr(mask, name) for name in LISTS}


class StandInKernel:
    def __init__(self, request):
        self._request = request

    def __call__(self, **operands):
        refuse_watchers()
        return self._launch((*operands,), (*operands.values(),))

    def _launch(self, names, given):
        request, operands = self._request, dict(zip(names, given, strict=True))
        assert len(operands) == len(names)
        assert all(each["name"] in operands for each in request["tensors"] + request["scalars"])
        # A real kernel that is warm would launch, whatever watches it.
        assert not (is_transforming() or under_dispatch_mode() or torch.jit.is_tracing())
        for name, operand in operands.items():
            if isinstance(operand, torch.Tensor):
                require_memory(name, operand)
                assert forward_ad.unpack_dual(operand).tangent is None
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if "build_block_mask" in request:
                results = block_lists(request["build_block_mask"], operands)
            else:
                run = attention_backward if request["attention"].get("backward") else attention
                results = run(request["attention"], operands)
            return tuple(
                operands[name].copy_(x) if name in operands else x for name, x in results.items()
            )
