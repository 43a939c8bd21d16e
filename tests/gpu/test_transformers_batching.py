"""generate_batch under kcd, beside generating for each prompt alone under eager."""

import pytest
import torch

pytest.importorskip("transformers")

import transformers
from transformers.generation import continuous_batching

from tests.gpu import transformers_support as support
from tests.gpu.torch_support import DEVICE

pytest_plugins = ["tests.gpu.torch_support"]


@pytest.fixture(autouse=True)
def room_for_the_cache(monkeypatch):
    """Without psutil, transformers finds no free memory on a CPU."""
    name, found = "get_device_and_memory_breakdown", (torch.device(DEVICE), 1 << 30, 0, 0)
    for module in (continuous_batching.cache, continuous_batching.continuous_api):
        monkeypatch.setattr(module, name, lambda: found, raising=False)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 8}),
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 2.0}),
        ("gpt_oss", {"sliding_window": 8}),
    ],
)
def test_each_request_gets_the_tokens_that_it_would_alone(requests, model_type, changes):
    """The budget of tokens is so small that long prompts are split, and join others' decoding."""
    mine, eager = (each.eval() for each in support.pair(model_type, **changes))
    prompts = [support.tokens(1, length) for length in (5, 41, 17, 2)]
    config = transformers.GenerationConfig(
        max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    batching = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=24)
    with support.exact_floats(), torch.no_grad():
        found = mine.generate_batch(
            [each[0].tolist() for each in prompts], config, continuous_batching_config=batching
        )
        for prompt, result in zip(prompts, found.values(), strict=True):
            assert result.error is None and len(result.generated_tokens) == 6
            whole = torch.cat([prompt, prompt.new_tensor([result.generated_tokens])], 1)
            assert eager(whole).logits[0, -7:-1].argmax(1).tolist() == result.generated_tokens
    assert any("sequences" in each.get("attention", ()) for each in requests)
    assert mine.config._attn_implementation == "kcd"
