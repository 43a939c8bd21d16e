"""Models under backend="kcd", beside Inductor and eager PyTorch. The vision models are timm's.

A training step is both passes, under autocast to bfloat16.
"""

from functools import partial

import torch
from kcd.torch import explain

from tests.bench import targets
from tests.bench.sides import (
    DEVICE,
    Side,
    give_memory_back,
    peak_megabytes,
    race_apart,
    require_right,
)
from tests.bench.turns import alone
from tests.support.backend import register

QWEN = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "use_cache": False,
}
T5 = {"num_layers": 3, "decoder_start_token_id": 0, "use_cache": False}


def vision(name, batch, tiny):
    import timm

    x = torch.randn(2 if tiny else batch, 3, 224, 224, device=DEVICE)
    x, model = (each.to(memory_format=torch.channels_last) for each in (x, timm.create_model(name)))
    return model, lambda model: model(x).float().logsumexp(-1)


def text(family, task, shape, settings, tiny, trains=True):
    import transformers

    if tiny:
        depths = [key for key in settings if key.endswith("layers")]
        shape, settings = (2, 8), settings | dict.fromkeys(depths, 1) | {"vocab_size": 1000}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    ids = torch.randint(1000, shape, device=DEVICE)
    if trains:
        return model, lambda model: model(input_ids=ids, labels=ids).loss
    return model.bfloat16().eval().requires_grad_(False), lambda model: model(input_ids=ids).logits


# Each gives the model, and what calls it.
WORKLOADS = {
    "model-resnet18": partial(vision, "resnet18", 256),
    "model-convnext": partial(vision, "convnext_atto", 256),
    "model-vit": partial(vision, "vit_small_patch16_224", 128),
    "model-bert": partial(text, "bert", "MaskedLM", (32, 512), {"num_hidden_layers": 6}),
    "model-t5": partial(text, "t5", "Seq2SeqLM", (32, 512), T5),
    "model-qwen3": partial(text, "qwen3", "CausalLM", (4, 2048), QWEN | {"vocab_size": 32768}),
    "model-qwen3-8-tokens": partial(text, "qwen3", "CausalLM", (1, 8), QWEN, trains=False),
}


def run(name, _tuned, report, tiny=False, peer="inductor"):
    register()
    model, call = WORKLOADS[name](tiny)
    leaves = [x for x in model.to(DEVICE).parameters() if x.requires_grad]

    def side(module, autocasts=bool(leaves)):
        return Side(
            torch.autocast(DEVICE, torch.bfloat16, autocasts)(partial(call, module)), leaves
        )

    # torch.compile takes a mode or options, but not both.
    strict = partial(torch._dynamo.lookup_backend("kcd"), options={"strict": True})
    mode = "reduce-overhead" if name == targets.SMALL_MODEL else None
    sides = {
        "kcd": side(torch.compile(model, backend=strict, mode=mode)),
        "inductor": side(torch.compile(model, backend=peer)),
    }
    if mode and DEVICE == "cuda":
        sides["inductor-graphs"] = side(torch.compile(model, mode=mode))
    for each in sides.values():
        each.outcome()
        give_memory_back()
    if "inductor-graphs" in sides:
        # Both then have their graphs, so all that is checked and timed below is a replay.
        for who in ("kcd", "inductor-graphs"):
            for _ in range(3):
                sides[who].forward()
        graphs = explain(sides["kcd"].forward)["cuda_graphs"]
        assert graphs and all(each["replayed"] for each in graphs), graphs
    sides["eager"] = side(model)
    with alone():
        actual, expected = (sides[who].outcome() for who in ("kcd", "eager"))
        for what, part in (("result", slice(1)), ("gradient", slice(1, None))):
            precise = partial(lambda part: side(model, False).outcome()[part], part)
            require_right(f"the {what}", actual[part], expected[part], precise)
        del actual, expected
        jobs = {who: each.both if leaves else each.forward for who, each in sides.items()}
        device, host = race_apart(jobs, turns=3)
        report.add_costs(f"{name} step", device, "ms")
        report.add_costs(f"{name} host", host, "ms")
        if DEVICE == "cuda" and name in targets.MODELS:
            report.add_costs(f"{name} peak", {x: peak_megabytes(jobs[x]) for x in jobs}, "MB")
