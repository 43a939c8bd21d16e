"""Shrinks the default config of any model type in transformers, and finds inputs that it takes."""

import copy
import inspect
import re
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

LENGTH, VOCABULARY, IMAGE = 32, 128, 32
_MOST_WEIGHTS = 20_000_000
_MAPPINGS = [
    f"MODEL_{task}MAPPING_NAMES"
    for task in (
        *("FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_MASKED_LM_", "FOR_CAUSAL_LM_"),
        *("FOR_IMAGE_TEXT_TO_TEXT_", ""),
    )
]
# By the whole of a field's name. The first match counts. One head dim keeps the kernels few.
_SIZES = {
    r"indexer_kv_heads": 1,
    r"index_kpool|index_group_size": 2,
    r"hidden_size_per_layer_input": 16,
    r".*vocab_size.*": VOCABULARY,
    r"(qk_rope|qk_nope)_head_dim|rotary_dim": 8,
    r"qk_head_dim|.*head_(dim|size)|d_kv|.*d_head|dim_head|kv_channels": 16,
    r"index_(topk|top_k|budget)|keep_window_size|sliding_window(_size)?": 8,
    r"attention_(chunk|window)_size|local_attention|(mamba_)?chunk_size": 8,
    r".*(key_value|kv)_heads": 2,
    r"(mamba_|ssm_)(n|num)_heads": 8,
    r".*heads|n_head|num_head": 4,
    r".*experts_per_tok.*|.*top_?k(_experts)?|moe_k": 2,
    r"n_groups?|topk_group|.*shared_experts?|mamba_n_groups|first_k_dense_replace": 1,
    r".*experts|zero_expert_num": 4,
    r".*(hidden|embed|embedding)_(size|dim).*|word_embed_proj_dim": 64,
    r"d_model|n_embd|dim|d_embed|emb_dim|projection_dim|lru_width": 64,
    r".*(intermediate|ffn|mlp)_(size|dim).*|d_ff|dff|n_inner|d_inner|.*lora_rank": 64,
    r".*d_state|(ssm_)?state_size": 8,
    r"(attn|expert)_layer_period|full_attention_interval": 2,
    r"(attn|expert)_layer_offset": 1,
    r"mamba_d_ssm": 128,
    r"(image|crop)_size": IMAGE,
    r"patch_size": 8,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
# Some defaults leave these unset, and then cannot be built.
_NEEDED = r"head_dim|vocab_size|num_key_value_heads|num_experts_per_tok|n_(routed|shared)_experts"
_DERIVED = {"out_features", "out_indices", "stage_names", "per_layer_config", "_name_or_path"}
_DERIVED |= {"output_attentions"}
_CHANGES = {
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "zaya": {"num_experts_per_tok": 1},
    "mistral_large4_text": {"kv_source_layers": None, "indexer_types": None},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "index_pool_size": 16}
    | {"index_compression": 2, "index_num_local_tokens": 4, "index_num_sink_tokens": 2}
    | {"index_num_heads": 1},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"num_hidden_layers": 3, "layer_types": None},
    "hrm_text": {"num_layers_per_stack": None},
    "hy_v4_vl_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "gemma4_text": {"global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "embedding_gemma2_text": {"global_head_dim": 32},
    "mamba2": {"num_heads": 8},
    "chameleon": {"vocabulary_map": {"<image>": 3}, "vq_config": {"base_channels": 32}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8},
    "mobilebert": {"true_hidden_size": 64, "intra_bottleneck_size": 64},
    "swin": {"window_size": 2},
    "xmod": {"default_language": "en_XX"},
}
_DEPTH = r"(num_|n_)?(hidden_|encoder_|decoder_)?layers|n_layer|depth"


class Unbuildable(Exception):
    pass


def model_types():
    return sorted({name for each in _MAPPINGS for name in getattr(modeling_auto, each)})


def _class_of(config):
    mappings = (getattr(modeling_auto, each) for each in _MAPPINGS)
    names = [each[config.model_type] for each in mappings if config.model_type in each]
    classes = [getattr(transformers, x if isinstance(x, str) else x[0]) for x in names]
    return next((each for each in classes if each.config_class is type(config)), classes[0])


def _fewer_layers(fields):
    """Keeps a layer of each kind."""
    depths = {k: n for k, n in fields.items() if re.fullmatch(_DEPTH, k) and type(n) is int}
    lists = {
        name: each
        for name, each in fields.items()
        if isinstance(each, list | tuple) and len(each) in depths.values() and len(each) > 4
    }
    kinds = [x for x in lists.values() if len(set(map(str, x))) <= 4]
    rows = [str(each) for each in zip(*kinds, strict=False)]
    kept = sorted({0, 1, *map(rows.index, rows)})
    fewer = {name: min(depth, len(kept)) for name, depth in depths.items()}
    return fewer | {name: [each[layer] for layer in kept] for name, each in lists.items()}


def _with_sections(rope, fields):
    """Multimodal rotary embeddings divide the head dim among three axes."""
    if all(isinstance(each, dict) for each in rope.values()):
        return {name: _with_sections(each, fields) for name, each in rope.items()}
    pairs = int(8 * (rope.get("partial_rotary_factor") or fields.get("partial_rotary_factor") or 1))
    side = (pairs + 1) // 3
    return rope | {"mrope_section": [pairs - 2 * side, side, side]}


def _shrunk(fields, style):
    fields = {name: value for name, value in fields.items() if name not in _DERIVED}
    is_latent = "qk_rope_head_dim" in fields
    is_rope_wide = is_latent and fields.get("head_dim") == fields["qk_rope_head_dim"]
    fields |= _fewer_layers(fields)
    for name, value in fields.items():
        size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, name)), value)
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            fields[name] = _shrunk(value, style)
        elif name == "rope_parameters" and value and style == "multimodal":
            fields[name] = _with_sections(value, fields)
        elif name.endswith(("token_id", "token_index")) and type(value) is int:
            if value >= VOCABULARY:
                fields[name] = 1 if name.startswith("pad") else 2 + value % 13
        elif name == "num_key_value_heads" and (is_latent or style == "ungrouped"):
            fields[name] = 4
        elif (type(value) is int and value > 0) or (value is None and re.fullmatch(_NEEDED, name)):
            fields[name] = size
        elif name in ("depths", "num_heads") and isinstance(value, list | tuple):
            fields[name] = [2] * len(value)
    return fields | ({"head_dim": 8} if is_rope_wide else {})


def small_config(model_type, style="plain", **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    # A few default configs would fetch another from the Hub.
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        fields = _shrunk(kind().to_dict(), style) | _CHANGES.get(model_type, {})
        return kind.from_dict(fields | changes)


def build(config, implementation):
    """The same weights at each call, large enough that attention is far from uniform."""
    torch.manual_seed(0)
    model = _class_of(config)._from_config(
        copy.deepcopy(config),
        attn_implementation=implementation,
        experts_implementation="eager",
        dtype=torch.float32,
    )
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_meta or not weight.is_floating_point() or not weight.numel():
                continue
            if weight.ndim > 1:
                fan_in = weight.shape[-1] if weight.ndim < 4 else weight[0].numel()
                weight.normal_(0, max(fan_in, 16) ** -0.5)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.1)
    return model.eval()


def output_of(result):
    """The logits, or else what is nearest to them."""
    names = ("logits", "last_hidden_state")
    found = [*(getattr(result, name, None) for name in names), result]
    found += result.values() if isinstance(result, dict) else result
    return next(each for each in found if isinstance(each, torch.Tensor) and each.requires_grad)


def _inputs(model):
    """Each guess at a batch of three."""
    config, names = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", None)
    size = size if type(size) is int else 2 * IMAGE
    image = (getattr(vision, "num_channels", 3), size, size)
    bins = getattr(config, "num_mel_bins", None) or 80
    tokens = torch.randint(16, VOCABULARY - 1, (2, 3, LENGTH))
    # Some models pool at the largest token or at the end token, which must not be padding.
    tokens[..., LENGTH // 2] = VOCABULARY - 1
    if type(end := getattr(getattr(config, "text_config", config), "eos_token_id", None)) is int:
        tokens[..., LENGTH // 2 + 1] = end
    text = {"input_ids": tokens[0]}
    answer = {"decoder_input_ids": tokens[1]} if "decoder_input_ids" in names else {}
    for guess in (
        text,
        text | {"pixel_values": torch.randn(3, *image)},
        {"pixel_values": torch.randn(3, *image)},
        {"pixel_values": torch.randn(3, getattr(config, "num_frames", 2), *image)},
        {"pixel_values_videos": torch.randn(3, 2, *image)},
        {"input_values": torch.randn(3, 4000)},
        {"input_features": torch.randn(3, bins, 64)},
        {"input_features": torch.randn(3, 64, bins)},
    ):
        # Only the image encoder of GIT calls the attention interface.
        if guess.keys() <= names.keys() and (config.model_type != "git" or guess is not text):
            yield guess | answer


def candidates(model_type):
    """The small configs that eager can be built from, each with its count of weights."""
    for style in ("plain", "multimodal", "ungrouped"):
        try:
            config = small_config(model_type, style)
            with torch.device("meta"):
                model = build(config, "eager")
        except Exception as error:
            yield error, 0
        else:
            yield config, sum(each.numel() for each in (*model.parameters(), *model.buffers()))


def working(model_type, vet):
    """A small config, its eager model on the CPU, and inputs for which that has gradients.

    `vet` is called first with each config, even one that is too large to run.
    """
    causes = []
    for config, weights in candidates(model_type):
        if isinstance(config, Exception):
            causes.append(repr(config))
            continue
        vet(config)
        if weights > _MOST_WEIGHTS:
            raise Unbuildable(f"it still has {weights} weights")
        try:
            model = build(config, "eager")
            guesses = list(_inputs(model))
        except Exception as error:
            raise Unbuildable(repr(error)) from error
        if not guesses:
            break
        for inputs in guesses:
            try:
                if output_of(model(**inputs)).isfinite().all():
                    return config, model, inputs
                causes.append("eager's output is not finite")
            except Exception as error:
                causes.append(repr(error))
    raise Unbuildable(causes[0] if causes else "no guess at its inputs fits")
