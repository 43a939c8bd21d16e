"""What the transformers adapter refuses, at load or at a call, and the keywords that it honours."""

import pytest
import torch

pytest.importorskip("transformers")

import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tests.gpu import small_models
from tests.gpu import transformers_support as support
from tests.gpu.torch_support import DEVICE, causal, randn, reference

pytest_plugins = ["tests.gpu.torch_support"]
NEVER_RUNS = 'kcd would never run; load the model with attn_implementation="eager"'


@pytest.fixture(autouse=True)
def attention(requests):
    import kcd.transformers  # noqa: F401

    return transformers.AttentionInterface()["kcd"]


def build(model_type, implementation="kcd", **changes):
    config = small_models.small_config(model_type, **changes)
    return small_models.build(config, implementation).to(DEVICE)


@pytest.mark.parametrize("model_type", ["bloom", "mpt", "mpnet", "deberta", "deberta-v2", "xlnet"])
def test_a_model_with_attention_of_its_own_is_refused(model_type, package, tmp_path):
    with pytest.raises(package.Error, match=NEVER_RUNS):
        build(model_type)
    model = build(model_type, "eager")
    model.save_pretrained(tmp_path)
    with pytest.raises(package.Error, match=NEVER_RUNS):
        type(model).from_pretrained(tmp_path, attn_implementation="kcd")
    with pytest.raises(package.Error, match=NEVER_RUNS):
        model.set_attn_implementation("kcd")
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("model_type", ["falcon", "gptj", "deepseek_v32"])
def test_a_model_that_depends_on_the_version_works_or_is_refused(model_type, package):
    try:
        models = support.pair(model_type)
    except package.Error as error:
        assert NEVER_RUNS in str(error) and model_type != "deepseek_v32"
        return
    real = support.padding()
    batch = {"input_ids": support.tokens(), "attention_mask": real.long()}
    with support.calls() as calls:
        support.assert_same(*(support.results(model, batch, real) for model in models))
    assert calls


def test_a_keyword_that_kcd_lacks_is_refused_at_load(package):
    with pytest.raises(package.Error, match="gives its attention `block_indices`"):
        build("minimax_m3_vl_text")
    model = build("minimax_m3_vl_text", "eager")
    with pytest.raises(package.Error, match="gives its attention `block_indices`"):
        model.set_attn_implementation("kcd")
    assert model.config._attn_implementation == "eager"


def test_a_wide_head_is_refused_at_load_and_at_a_call(package, attention):
    message = "head dim of 520, and kcd's largest is 512"
    with pytest.raises(package.Error, match=message), torch.device("meta"):
        config = transformers.LlamaConfig(head_dim=520)
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="kcd")
    with pytest.raises(package.Error, match=message):
        attention(None, *randn(3, 1, 1, 4, 520), None)


def test_gemma_4_trains_at_its_head_dim_of_512(requests):
    with torch.device("meta"):
        config = transformers.Gemma4TextConfig()
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="kcd")
    models, batch = (
        support.pair("gemma4_text", global_head_dim=512),
        {"input_ids": support.tokens()},
    )
    with support.exact_floats():
        support.assert_same(*(support.results(model, batch) for model in models))
    assert any(each["tensors"][0]["shape"][3] == 512 for each in requests if "attention" in each)


def test_the_advice_for_one_part_of_a_model_works(package):
    config = small_models.small_config("llava")
    config.vision_config.hidden_size, config.vision_config.num_attention_heads = 520, 1
    with pytest.raises(package.Error, match=r'give only that part \{"vision_config": "eager"\}'):
        small_models.build(config, "kcd")
    chosen = {"": "kcd", "text_config": "kcd", "vision_config": "eager"}
    models = [small_models.build(config, each).to(DEVICE) for each in (chosen, "eager")]
    batch = {"input_ids": support.tokens()}
    with support.calls() as calls:
        support.assert_same(*(support.results(model, batch) for model in models))
    assert calls


def test_a_loaded_model_switches_to_kcd_and_back():
    model, batch = build("llama", "sdpa"), {"input_ids": support.tokens()}
    expected = support.results(model, batch)
    for name, count in (("kcd", 2), ("eager", 0)):
        model.set_attn_implementation(name)
        with support.calls() as calls:
            support.assert_same(support.results(model, batch), expected)
        assert len(calls) == count


def eager_with_slopes(module, query, key, value, attention_mask, **keywords):
    return (query @ key.mT * module.slopes).softmax(3) @ value, None


def eager_with_gain(module, query, key, value, attention_mask, **keywords):
    return (query @ key.mT * keywords.get("gain", 1)).softmax(3) @ value, None


class Sloped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        return ALL_ATTENTION_FUNCTIONS.get_interface("kcd", eager_with_slopes)(self, x, x, x, None)


class Gained(torch.nn.Module):
    def forward(self, x, **keywords):
        function = ALL_ATTENTION_FUNCTIONS.get_interface("kcd", eager_with_gain)
        return function(self, x, x, x, None, **keywords)[0]


class Custom(transformers.PreTrainedModel):
    def __init__(self, config, layer):
        super().__init__(config)
        self.layer = layer
        self.post_init()


def test_a_weight_that_only_the_eager_function_reads_is_refused(package):
    with pytest.raises(package.Error, match=r"only the eager attention of Sloped .* `slopes`"):
        Custom(transformers.PreTrainedConfig(attn_implementation="kcd"), Sloped())


def test_a_callers_keyword_is_dropped_only_where_eager_drops_it(package, attention):
    layer = Custom(transformers.PreTrainedConfig(attn_implementation="kcd"), Gained()).layer
    x = randn(1, 2, 8, 16)
    assert torch.equal(layer(x, sample_weights=x, gain=None), layer(x))
    for name in ("gain", "cache"):
        with pytest.raises(package.Error, match=f"Gained gives its attention `{name}`"):
            layer(x, **{name: 2})
    with pytest.raises(package.Error, match="gives its attention `block_indices`"):
        attention(None, x, x, x, None, block_indices=x)


def test_a_mask_with_an_unknown_option_is_refused(package):
    with pytest.raises(package.Error, match="builds its mask with `dilation`"):
        transformers.AttentionMaskInterface()["kcd"](1, 4, 4, device=DEVICE, dilation=2)


def test_asking_for_attention_weights_warns():
    mine, eager = support.pair("llama")
    tokens = support.tokens()
    with pytest.warns(UserWarning, match="kcd forms no attention weights"):
        found = mine(tokens, output_attentions=True)
    assert not found.attentions
    torch.testing.assert_close(found.logits, eager(tokens).logits, rtol=1e-3, atol=1e-4)


def assert_attends(found, *args, **keywords):
    expected = reference(*args, **keywords)[0]
    torch.testing.assert_close(found[0].transpose(1, 2).double(), expected, rtol=1e-4, atol=1e-4)


def test_a_causal_layer_may_leave_out_its_mask(attention):
    q, k, v = randn(3, 2, 2, 40, 16)
    assert_attends(attention(None, q, k, v, None, is_causal=True), q, k, v, mask_mod=causal)
    found = attention(None, q, k, v, None, is_causal=True, sliding_window=5)
    assert_attends(found, q, k, v, mask_mod=lambda b, h, i, j: (i >= j) & (i - j < 5))


def test_indices_choose_each_querys_keys(attention):
    q, k, v = randn(3, 2, 2, 40, 16)
    indices = torch.randint(-1, 41, (2, 40, 6), device=DEVICE)
    keep = (indices[..., None] == torch.arange(40, device=DEVICE)).any(2)
    found = attention(None, q, k, v, None, indices=indices)
    assert_attends(found, q, k, v, mask_mod=lambda b, h, i, j: keep[b, i, j])


def test_one_query_serves_a_batch_and_may_be_wider_than_the_values(attention):
    q, k, v = randn(1, 2, 5, 16), randn(3, 2, 40, 16), randn(3, 2, 40, 16, dtype=torch.float16)
    found, _ = attention(None, q, k, v, None)
    expected = reference(q.expand(3, -1, -1, -1), k, v)[0].half()
    torch.testing.assert_close(found.transpose(1, 2), expected)
