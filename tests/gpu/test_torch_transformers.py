"""attn_implementation="kcd" beside "eager", in small models with random weights."""

import contextlib
import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers.masking_utils import create_causal_mask  # noqa: E402

from tests.gpu import transformers_support as support  # noqa: E402
from tests.gpu.torch_support import DEVICE, needs_gpu  # noqa: E402

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")

SMALL = {
    "vocab_size": 99,
    "hidden_size": 96,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
}


@pytest.fixture(params=FAMILIES)
def models(request):
    import kcd.transformers  # noqa: F401

    config = transformers.AutoConfig.for_model(request.param, **SMALL, **FAMILIES[request.param])
    made = [
        transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=name
        )
        for name in ("kcd", "eager")
    ]
    made[1].load_state_dict(made[0].state_dict())
    return [model.to(DEVICE) for model in made]


def padded_batch(length):
    tokens = torch.randint(3, 99, (3, length), device=DEVICE)
    real = torch.arange(length, device=DEVICE) >= torch.tensor([[0], [5], [25]], device=DEVICE)
    return {"input_ids": tokens * real, "attention_mask": real.long()}


def test_logits_and_gradients_match_eager_attention(models, requests):
    batch = padded_batch(150)
    batch["attention_mask"][0, -9:] = 0
    results = []
    for model in models:
        logits = model(**batch).logits[batch["attention_mask"].bool()]
        logits.logsumexp(1).mean().backward()
        results.append([logits, *(weight.grad for weight in model.parameters())])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert any(each.get("attention", {}).get("backward") for each in requests)


def training_step(model, batch, real):
    """The next token's loss at `real` positions, and the gradients."""
    logits = model.train()(**batch).logits[:, :-1].float()
    targets = batch["input_ids"][:, 1:]
    loss = torch.nn.functional.cross_entropy(logits[real[:, :-1]], targets[real[:, :-1]])
    gradients = torch.autograd.grad(loss, [*model.parameters()])
    return loss, torch.cat([each.float().flatten() for each in gradients])


@pytest.mark.parametrize("models", ["llama"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", ["2-D", "additive"])
def test_a_left_padded_llama_trains_with_eagers_gradients(models, form, dtype):
    mine, eager = (each.to(dtype) for each in models)
    batch = padded_batch(150)
    real = batch["attention_mask"].bool()
    exact_batch = batch
    if form == "additive":
        # Rows of padding hold only the least value. Their gradients are the ones at risk.
        def with_mask(dtype):
            embeds = torch.empty(3, 150, 1, dtype=dtype, device=DEVICE)
            return batch | {"attention_mask": create_causal_mask(eager.config, embeds, real, None)}

        exact_batch, batch = with_mask(torch.float32), with_mask(dtype)
        assert (batch["attention_mask"][2, 0, 0] == torch.finfo(dtype).min).all()
        # The least float16 is too small to swamp a score, so its rows of padding have no one value.
        real = real if dtype is torch.float16 else torch.ones_like(real)
    exact = training_step(copy.deepcopy(eager).float(), exact_batch, real)
    found, plain = (training_step(model, batch, real) for model in (mine, eager))
    torch.testing.assert_close(
        found[0], exact[0], rtol=1e-5 if dtype.itemsize == 4 else 1e-2, atol=0
    )
    error, eagers_error = ((each[1] - exact[1]).norm() for each in (found, plain))
    assert error <= 2 * eagers_error + 1e-4 * exact[1].norm()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_matches_eager_attention(models, cache, requests):
    batch = padded_batch(30)
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    mine, eager = (
        m.eval().generate(**batch, **options, cache_implementation=cache) for m in models
    )
    assert torch.equal(mine.sequences, eager.sequences)
    torch.testing.assert_close(mine.logits, eager.logits, rtol=1e-3, atol=1e-3)
    assert 2 <= len(requests) <= 12


@pytest.mark.parametrize("models", ["llama"], indirect=True)
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_generated_token_costs_one_trace_and_needs_a_mask_only_for_padding(
    models, is_padded, requests, monkeypatch
):
    from kcd._tracing import mods

    traced, real = [], mods._trace
    monkeypatch.setattr(
        mods, "_trace", lambda mask, *rest: traced.append(mask) or real(mask, *rest)
    )
    batch = {name: each[: 1 + is_padded] for name, each in padded_batch(30).items()}
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    mine, eager = (m.eval().generate(**batch, **options) for m in models)
    torch.testing.assert_close(mine.logits, eager.logits, rtol=1e-3, atol=1e-3)
    assert sum(map(callable, traced)) == (6 if is_padded else 1)
    assert ("block_mask" in requests[-1]["attention"]) == is_padded


def test_a_dense_mask_and_sinks_reach_the_scores():
    import kcd.transformers  # noqa: F401

    q, k, v = torch.randn(3, 2, 2, 40, 16, device=DEVICE)
    keep, sinks = torch.rand(2, 1, 1, 48, device=DEVICE) < 0.7, torch.randn(2, device=DEVICE)
    scores = (q @ k.mT / 4).masked_fill(~keep[..., :40], -torch.inf)
    weights = torch.cat([scores, sinks.view(2, 1, 1).expand(2, 2, 40, 1)], 3).softmax(3)
    for mask in (keep, keep.float().log()):
        out, _ = transformers.AttentionInterface()["kcd"](None, q, k, v, mask, s_aux=sinks)
        torch.testing.assert_close(out.transpose(1, 2), weights[..., :40] @ v)


@pytest.mark.parametrize("models", ["gemma2"], indirect=True)
def test_a_model_compiles_whole_for_training_and_for_a_static_cache(models):
    torch.compiler.reset()
    mine, eager = models
    mine.forward = torch.compile(mine.forward, backend="aot_eager", fullgraph=True)
    batch = padded_batch(30)
    logits = [m(**batch, use_cache=False).logits[batch["attention_mask"].bool()] for m in models]
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-4)
    options = {"max_new_tokens": 4, "cache_implementation": "static", "disable_compile": True}
    assert torch.equal(*(m.eval().generate(**batch, **options) for m in (mine, eager)))


@pytest.mark.parametrize("model_type", ["gpt2", "gemma2"])
@pytest.mark.parametrize(
    "how", ["uncompiled", "aot_eager", pytest.param("inductor", marks=needs_gpu)]
)
def test_generation_with_a_static_cache(model_type, how):
    """generate() makes the mask itself, and hands it to the step that it has compiled."""
    torch.compiler.reset()
    mine, eager = support.pair(model_type)
    prompt = {"input_ids": support.tokens(2), "attention_mask": support.padding()[:2]}
    options, graphs = {}, []
    if how == "aot_eager":

        def backend(graph, inputs, **_):
            graphs.append(graph.code)
            return torch._dynamo.lookup_backend(how)(graph, inputs)

        config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
        config._compile_all_devices = True
        options = {"disable_compile": False, "compile_config": config}
    elif how == "inductor":
        options = {"disable_compile": False}
    found = support.generated(mine, prompt, "static", 6, **options)
    support.assert_same(found, support.generated(eager, prompt, "static", 6))
    if how == "aot_eager":
        assert 1 <= len(graphs) <= 2 and all("kcd_attention" in code for code in graphs)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("saving", ["plain", "on the CPU", "as a copy"])
def test_gradient_checkpointing(reentrant, saving):
    """GPT-2 passes its mask by position, so autograd saves it among a layer's inputs."""
    models = support.pair("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    models[0].train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    real = support.padding()
    batch = {"input_ids": support.tokens(), "attention_mask": real.long(), "use_cache": False}
    context = {
        "plain": contextlib.nullcontext(),
        "on the CPU": torch.autograd.graph.save_on_cpu(),
        "as a copy": torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x),
    }[saving]
    with context:
        found = support.results(models[0], batch, real)
    support.assert_same(found, support.results(models[1], batch, real))


def test_the_tokens_of_an_image_see_each_other():
    models = support.pair("gemma3", mm_tokens_per_image=4)
    tokens, real = support.tokens(), support.padding()
    tokens[:, 14:18] = models[0].config.image_token_id
    batch = {"input_ids": tokens, "attention_mask": real.long()}
    batch["token_type_ids"] = (tokens == models[0].config.image_token_id).long()
    batch["pixel_values"] = torch.randn(3, 3, 32, 32, device=DEVICE)
    with support.exact_floats():
        support.assert_same(*(support.results(model, batch, real) for model in models))


@pytest.mark.parametrize("model_type", ["llama", "doge"])
def test_a_later_token_moves_no_earlier_logit(model_type):
    """Doge adds to its mask, and would take a BlockMask for no mask at all."""
    mine, _ = support.pair(model_type)
    tokens, real = support.tokens(2), support.padding()[:2]
    changed = torch.cat([tokens[:, :-1], tokens[:, -1:] - 1], 1)
    before, after = (mine(each, attention_mask=real.long()).logits for each in (tokens, changed))
    real[:, -1] = False
    assert torch.equal(before[real], after[real])
    assert not torch.equal(before[:, -1], after[:, -1])
