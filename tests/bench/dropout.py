"""SDPA with a dropout of 0.1, beside PyTorch's on each of its fused backends."""

from functools import partial

import kcd.torch
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.bench.attention import BACKENDS
from tests.bench.measure import race, require_close
from tests.bench.turns import alone
from tests.gpu.attention_case import Case

PROBABILITY = 0.1
# The shape, the dtype, and whether it is causal.
WORKLOADS = {
    "dropout-bert": ((256, 12, 128, 64), torch.float16, False),
    "dropout-gpt2": ((12, 12, 1024, 64), torch.bfloat16, True),
    "dropout-4k": ((4, 16, 4096, 128), torch.bfloat16, True),
}


def on_backend(backend, *inputs, **options):
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, **options)


def check(attend, inputs, grad_out, causal):
    """The first of the batch, against a reference that is given the same draws."""
    torch.manual_seed(1)
    seed = torch.randint(1 << 62, (1,), device="cuda")
    torch.manual_seed(1)
    out = attend()
    found = out, *torch.autograd.grad(out, inputs, grad_out)
    case = Case(
        *(x.detach()[:1, :2] for x in inputs),
        mask_mod="q_idx >= kv_idx" if causal else "",
        captured={"dropout_seed": seed},
        options={"dropout": PROBABILITY},
    )
    exact = case.reference(torch.float64)[0], *case.reference(torch.float64, (grad_out[:1, :2], 0))
    for name, actual, expected in zip(("out", *"qkv"), found, exact, strict=True):
        require_close(name, actual[:1, :2], expected, 0.01)


def run(name, _tuned, report):
    shape, dtype, causal = WORKLOADS[name]
    *inputs, grad_out = (torch.randn(shape, device="cuda", dtype=dtype) for _ in range(4))
    inputs = [x.requires_grad_() for x in inputs]
    backends = BACKENDS | {"efficient": SDPBackend.EFFICIENT_ATTENTION}
    functions = {who: partial(on_backend, backend) for who, backend in backends.items()}
    forward = {
        who: partial(function, *inputs, dropout_p=PROBABILITY, is_causal=causal)
        for who, function in ({"kcd": kcd.torch.scaled_dot_product_attention} | functions).items()
    }
    backward = {
        who: partial(torch.autograd.grad, attend(), inputs, grad_out, retain_graph=True)
        for who, attend in forward.items()
    }
    for function in backward.values():
        function()
    with alone():
        check(forward["kcd"], inputs, grad_out, causal)
        report.add(f"{name} forward", race(forward))
        report.add(f"{name} backward", race(backward))
