"""The host's time for a warm call, beside torch.compile and PyTorch's own operators."""

import statistics
import time
from functools import partial

import kcd.torch
import torch
from torch.nn import functional
from torch.nn.attention import flex_attention as pytorch

from tests.bench.latency_steps import SHAPE, swiglu
from tests.bench.measure import require_close, timed
from tests.bench.turns import alone
from tests.gpu.attention_case import operands_of

WORKLOADS = ("host-time", "host-generate")


def microseconds(contenders):
    """They take turns, in bursts that are too short to fill the GPU's queue."""
    bursts = {who: [] for who in contenders}
    for _ in range(40):
        for who, function in contenders.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(50):
                function()
            bursts[who].append((time.perf_counter() - start) / 50 * 1e6)
    return {who: statistics.median(each) for who, each in bursts.items()}


class Norm(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(weight, requires_grad=False), 1e-6

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, True) + self.eps).rsqrt()).to(x.dtype)


def both_passes(attend, inputs):
    leaves = [each.clone().requires_grad_() for each in inputs]
    return lambda: torch.autograd.grad(attend(*leaves), leaves, inputs[0])[0]


def warm_calls(report):
    options = {"device": "cuda", "dtype": torch.bfloat16}
    inputs = [torch.randn(SHAPE, **options) for _ in range(3)]
    mask = pytorch.create_block_mask(lambda b, h, q, kv: q >= kv, None, None, SHAPE[2], SHAPE[2])
    attention = {
        "kcd": partial(kcd.torch.flex_attention, block_mask=mask),
        "inductor": partial(torch.compile(pytorch.flex_attention, dynamic=False), block_mask=mask),
        "sdpa": partial(functional.scaled_dot_product_attention, is_causal=True),
    }
    x, y = torch.randn(2, 1024, 1024, **options)
    pointwise = {"pointwise": {"code": "z = silu(x) * y", "outputs": ["z"]}}
    kernel = kcd.compile(operands_of({"x": x, "y": y}) | pointwise)
    # One operator of eager's is the measure, though it does less.
    peers = {
        "inductor": partial(torch.compile(swiglu, dynamic=False), x, y),
        "operator": partial(torch.mul, x, y),
    }
    norm = Norm(y[0].clone())
    rows = {
        "host-attention": {who: partial(each, *inputs) for who, each in attention.items()},
        "host-attention-both": {who: both_passes(each, inputs) for who, each in attention.items()},
        "host-pointwise": {"kcd": partial(kernel, x=x, y=y), **peers},
        "host-fuse": {"kcd": partial(kcd.fuse(swiglu), x, y), **peers},
        "host-fuse-module": {
            "kcd": partial(kcd.fuse(norm), x),
            "inductor": partial(torch.compile(norm, dynamic=False), x),
        },
    }
    for name, contenders in rows.items():
        require_close(name, contenders["kcd"](), contenders["inductor"](), 0.01)
    with alone():
        for name, contenders in rows.items():
            report.add_costs(name, microseconds(contenders), "us")


def generation(report, tokens=64):
    """A Llama of Llama 3.2 1B's sizes and random weights, on one prompt."""
    import kcd.transformers  # noqa: F401
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, 128))

    def generate(who):
        model.set_attn_implementation(who)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        return timed(partial(model.generate, prompt, **lengths, **options))

    # Later tokens may differ, since random weights make near ties.
    require_close("host-generate", *(generate(who)[0].logits[0] for who in ("kcd", "sdpa")), 0.05)
    times = {"kcd": [], "sdpa": []}
    with alone():
        for who in [*times] * 5:
            times[who].append(generate(who)[1] / tokens)
    report.add_costs("host-generate", {who: statistics.median(x) for who, x in times.items()}, "ms")


def run(name, _tuned, report):
    (generation if name == "host-generate" else warm_calls)(report)
