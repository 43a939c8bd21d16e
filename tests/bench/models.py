"""A bfloat16 training step under backend="kcd", beside Inductor, aot_eager and eager.

Each side has a process of its own, with empty caches. A step is the forward pass with its loss, the
backward pass, and a fused AdamW. To try it without a GPU: python -m tests.bench.models gpt2-tiny
"""

import contextlib
import json
import statistics
import sys
import time

import torch

from tests.bench.solitary import one_at_a_time, own_caches, wait_for_turn
from tests.support.backend import register

NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
# The family, its settings, and the batch's shape.
WORKLOADS = {
    "model-gpt2": ("gpt2", NO_DROPOUT, (8, 1024)),
    "model-llama": ("llama", LLAMA_1B, (4, 2048)),
}
TRIAL = {
    "gpt2-tiny": ("gpt2", NO_DROPOUT | {"n_layer": 1, "n_embd": 48, "vocab_size": 99}, (2, 16))
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def seconds(function):
    synchronize = getattr(torch, DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def train(name, side):
    from transformers import AutoConfig, AutoModelForCausalLM

    family, settings, shape = (WORKLOADS | TRIAL)[name]
    config = AutoConfig.for_model(family, use_cache=False, **settings)
    register()
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.randint(config.vocab_size, shape)
    wait_for_turn()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def loss_of(ids):
        return model(ids, labels=ids).loss

    # So that loading PyTorch's own kernels counts as nobody's compile time.
    expected = loss_of(ids)
    expected.backward()
    gradients = [each.grad for each in model.parameters()]
    optimizer.zero_grad()
    options = {"strict": True} if side == "kcd" else None
    fast = loss_of if side == "eager" else torch.compile(loss_of, backend=side, options=options)
    first = seconds(lambda: fast(ids).backward())

    torch.testing.assert_close(fast(ids), expected, rtol=1e-2, atol=0)
    errors = [x.grad - y for x, y in zip(model.parameters(), gradients, strict=True)]
    error, size = (sum(x.float().square().sum() for x in each) for each in (errors, gradients))
    if not error <= 0.05**2 * size:
        raise AssertionError(f"the gradient is off by {(error / size) ** 0.5:.3g} of its norm")
    del errors, gradients

    def steps(count=3):
        for _ in range(count):
            optimizer.zero_grad()
            fast(ids).backward()
            optimizer.step()

    steps()
    return {"first": first, "step": statistics.median(seconds(steps) for _ in range(3)) / 3 * 1000}


def measure(name):
    sides = ("kcd", "eager", "aot_eager", "inductor")
    with contextlib.ExitStack() as stack:
        jobs = [(stack.enter_context(own_caches()), name, side) for side in sides]
        figures = dict(zip(sides, one_at_a_time("tests.bench.models", jobs), strict=True))
    for side, found in figures.items():
        print(f"{name}, {side}: first {found['first']:.1f} s, then {found['step']:.1f} ms")
    return figures


def run(name, _tuned, report):
    figures = measure(name)
    report.add_costs(f"{name} step", {side: x["step"] for side, x in figures.items()}, "ms")
    first = {side: x["first"] for side, x in figures.items() if side != "eager"}
    report.add_costs(f"{name} cold", first, "s")
    beyond = {side: first[side] - first["aot_eager"] for side in ("kcd", "inductor")}
    report.add_costs(f"{name} over aot_eager", beyond, "s")


if __name__ == "__main__":
    print(json.dumps((train if sys.argv[2:] else measure)(*sys.argv[1:])))
