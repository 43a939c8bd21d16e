"""Stands in for attention's kernels where there is no GPU, by running a request in eager PyTorch.

So everything above the kernel is tested on any machine: tracing, autograd and torch.compile.
"""

import math

import torch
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


def attention(fields, operands):
    q, k, v = (operands[name].float() for name in ("query", "key", "value"))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * fields.get("scale", q.shape[3] ** -0.5)
    shape = scores.shape
    keep = evaluate(fields["mask_mod"] or "True", shape, operands)
    if mask := fields.get("block_mask"):
        lists = [operands.get(name) for name in LISTS]
        keep = keep & listed(*lists[:2], mask["block_size"], shape)
        if not mask["no_full_lists"]:
            keep = keep | listed(*lists[2:4], mask["block_size"], shape)
    scores = evaluate(fields["score_mod"] or "score", shape, operands | {"score": scores}).float()
    scores = scores.masked_fill(~keep, -math.inf)
    dead = (scores == -math.inf).all(-1, keepdim=True)
    alive = scores.masked_fill(dead, 0)
    weights = alive.softmax(-1).masked_fill(dead, 0)
    assert ("dropout_seed" in operands) == bool(fields.get("dropout"))
    if probability := fields.get("dropout"):
        seed = operands["dropout_seed"].item()
        weights = weights * factors(seed, probability, shape, "cpu").float()
    results = {"out": (weights @ v).to(operands["query"].dtype)}
    if fields["return_lse"]:
        results["lse"] = alive.logsumexp(-1).masked_fill(dead[..., 0], -math.inf)
    if fields.get("return_max_scores"):
        results["max_scores"] = scores.amax(-1)
    return results


def attention_backward(fields, operands):
    names = ["query", "key", "value", *fields["captured_gradients"]]
    seeds = {name: operands[f"grad_{name}"] for name in ["out", "lse"][: 1 + fields["return_lse"]]}

    def forward(*leaves):
        return attention(fields, operands | dict(zip(names, leaves, strict=True)))

    # A custom operator runs with autograd shut out.
    with torch._C._ForceDispatchKeyGuard(*PLAIN_KEYS), torch.enable_grad():
        leaves = [operands[name].detach() for name in names]
        leaves = [x.requires_grad_() for x in (*leaves[:3], *(x.float() for x in leaves[3:]))]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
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


def kernel_for(request):
    def kernel(**operands):
        assert all(each["name"] in operands for each in request["tensors"] + request["scalars"])
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if "build_block_mask" in request:
                results = block_lists(request["build_block_mask"], operands)
            else:
                run = attention_backward if request["attention"].get("backward") else attention
                results = run(request["attention"], operands)
            written = [
                operands[name].copy_(x) if name in operands else x for name, x in results.items()
            ]
        return written[0] if len(written) == 1 else tuple(written)

    return kernel
