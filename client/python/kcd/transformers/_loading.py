"""Refuses, as it is loaded, a model that kcd cannot serve.

transformers asks a registered attention function nothing at load, so this wraps some methods of
PreTrainedModel. They act as before for a model that does not ask for kcd.
"""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from .._library import Error
from ._attention import KNOWN_KEYWORDS, MAX_HEAD_DIM, USE_EAGER, unknown_keyword, wide_head
from ._checkpointing import checkpoint_without_masks
from ._layers import calls_interface, hands_on_keywords, read_layer
from ._mask import NAME, has_kcd

# The attributes in which layers keep a head dim. The attention function checks the real one.
_WIDTHS = ("head_dim", "qk_head_dim", "v_head_dim", "attention_head_size", "key_value_proj_dim")
# Models written for older transformers pass this. The attention function refuses a real one.
_USUALLY_NONE = frozenset({"head_mask"})


class _Place(NamedTuple):
    module: Module
    # The configs of the module and of those that hold it, from the outermost in.
    configs: tuple[Any, ...]


def _places(module: Module, configs: tuple[Any, ...] = ()) -> Iterator[_Place]:
    if isinstance(config := vars(module).get("config"), PreTrainedConfig):
        configs = (*configs, config)
    yield _Place(module, configs)
    for child in module.children():
        yield from _places(child, configs)


def _config_tree(config: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """The config and its sub-configs at any depth, by the keys that lead to them."""
    tree = {path: config}
    for key in config.sub_configs:
        if isinstance(part := getattr(config, key, None), PreTrainedConfig):
            tree |= _config_tree(part, (*path, key))
    return tree


def _refusal(model: Any, place: _Place, cause: str) -> Error:
    paths = {id(config): path for path, config in _config_tree(model.config).items()}
    path = next(paths[id(config)] for config in reversed(place.configs) if id(config) in paths)
    advice = USE_EAGER
    if path:
        setting = '"eager"'
        for key in reversed(path):
            setting = f'{{"{key}": {setting}}}'
        advice += f", or give only that part {setting} in a dict of implementations"
    return Error(f"kcd cannot serve {type(model).__name__}: {cause}; {advice}")


def _check_layer(model: Any, place: _Place) -> None:
    layer: type = type(place.module)
    if (reading := read_layer(layer)) is not None:
        if unknown := reading.passed - KNOWN_KEYWORDS - _USUALLY_NONE:
            raise _refusal(model, place, unknown_keyword(layer, min(unknown)))
        for name in sorted(reading.private):
            if isinstance(getattr(place.module, name, None), Tensor):
                cause = f"only the eager attention of {layer.__name__} is given its `{name}`"
                raise _refusal(model, place, cause)
    for name in _WIDTHS:
        if isinstance(width := getattr(place.module, name, None), int) and width > MAX_HEAD_DIM:
            raise _refusal(model, place, wide_head(layer, width))


def _check(model: Any, wants_kcd: Callable[[Any], bool]) -> None:
    """kcd must run in the model's text part, and in each part that is asked for by itself.

    Any other part that has attention of its own keeps it, and is right, since a Mask is a tensor.
    """
    places = list(_places(model))
    layers = [each for each in places if calls_interface(type(each.module))]
    served = [each for each in layers if has_kcd(each.configs[-1])]
    for place in served:
        _check_layer(model, place)
    text = [getattr(model.config, key, None) for key in ("text_config", "decoder")]
    for place in places:
        *outer, config = place.configs
        if not isinstance(place.module, PreTrainedModel) or not wants_kcd(config):
            continue
        if outer and (outer[-1] is config or (wants_kcd(outer[-1]) and not _among(config, text))):
            continue
        if any(_among(config, each.configs) for each in served):
            continue
        part = type(place.module).__name__
        cause = (
            f"no layer of {part} calls transformers' attention interface, so kcd would never run"
        )
        if any(_among(config, each.configs) for each in layers):
            cause = (
                f"the layers of {part} have a config that the setting does not reach, so kcd would "
                f'never run (attn_implementation="{NAME}" at load may reach it)'
            )
        raise _refusal(model, place, cause)


def takes_lengths(module: Module) -> bool:
    """Whether cu_seq_lens can get from the module's caller to some attention layer."""
    layer: type = type(module)
    if not hands_on_keywords(layer):
        return False
    return calls_interface(layer) or any(map(takes_lengths, module.children()))


def _refuse_lengths(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    by_positions = kwargs.get("position_ids") is not None and kwargs.get("attention_mask") is None
    if has_kcd(model.config) and kwargs.get("cu_seq_lens_q") is not None and not by_positions:
        raise Error(
            f"{type(model).__name__} drops cu_seq_lens before its attention, so packed documents "
            "would see each other; pass position_ids that restart at each document and no "
            "attention_mask, or give each document a row of its own"
        )


def _prepare(module: Module, owner: Any = None) -> None:
    """Guards against what the attention function cannot see, and only the whole model shows."""
    if isinstance(module, PreTrainedModel):
        owner = module
        takes_text = "input_ids" in inspect.signature(module.forward).parameters
        is_guarded = _refuse_lengths in module._forward_pre_hooks.values()
        if takes_text and not is_guarded and not takes_lengths(module):
            module.register_forward_pre_hook(_refuse_lengths, with_kwargs=True)
    # In those of transformers' models that have only eager, nothing reads `is_causal`, and some
    # layers have it wrong. Anyone else's layer may have been written for kcd.
    is_stock = type(module).__module__.startswith("transformers.")
    is_read = owner._supports_sdpa or owner._supports_flash_attn
    if is_stock and not is_read and calls_interface(type(module)):
        vars(module)["kcd_distrusts_is_causal"] = True
    for child in module.children():
        _prepare(child, owner)


def _among(config: Any, configs: Any) -> bool:
    """Configs compare by value, and are not hashable."""
    return any(config is each for each in configs)


def _is_part_of_another(model: Any) -> bool:
    """Whether another model's constructor is running, which will check the whole."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            owner = frame.f_locals.get("self")
            if isinstance(owner, PreTrainedModel) and owner is not model:
                return True
        frame = frame.f_back
    return False


def _extend_class_tables(model: Any) -> None:
    """Some models look their attention class up by name, and would fail with a bare KeyError."""
    for base in type(model).__mro__:
        for table in list(getattr(sys.modules.get(base.__module__), "__dict__", {}).values()):
            if type(table) is dict and isinstance(eager := table.get("eager"), type):
                table.setdefault(NAME, eager)


def _wrap(wrapper: Callable[..., Any]) -> None:
    """Replaces the method of the same name, which `wrapper` gets as its first argument."""
    original = getattr(PreTrainedModel, wrapper.__name__)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, self, *args, **kwargs)

    setattr(PreTrainedModel, wrapper.__name__, method)


def get_correct_attn_implementation(
    original: Any, model: Any, requested_attention: Any, *args: Any, **kwargs: Any
) -> Any:
    """transformers calls this before the model has layers."""
    if requested_attention == f"paged|{NAME}":
        raise Error(f'ask for "{NAME}" without "paged|"; generate_batch() works with that')
    if any(map(has_kcd, _config_tree(model.config).values())):
        _extend_class_tables(model)
    return original(model, requested_attention, *args, **kwargs)


def post_init(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers calls this once the model has layers, and before it has weights."""
    asked = any(has_kcd(each.configs[-1]) for each in _places(model))
    if asked and not _is_part_of_another(model):
        _check(model, has_kcd)
        _prepare(model)
    return original(model, *args, **kwargs)


def set_attn_implementation(
    original: Any, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any
) -> Any:
    """transformers only warns where it cannot switch. A refusal leaves the model as it was."""
    if NAME not in str(attn_implementation):
        return original(model, attn_implementation, *args, **kwargs)
    wanted = copy.deepcopy(model.config)
    wanted._attn_implementation = attn_implementation
    tree = _config_tree(model.config)
    asked = [tree[path] for path, config in _config_tree(wanted).items() if has_kcd(config)]
    configs = [*tree.values(), *(each.configs[-1] for each in _places(model))]
    before = [(config, config._attn_implementation) for config in configs]
    result = original(model, attn_implementation, *args, **kwargs)
    try:
        _check(model, lambda config: has_kcd(config) or _among(config, asked))
    except Error:
        for config, name in before:
            # The public setter would also overwrite the sub-configs.
            config._attn_implementation_internal = name
        raise
    _prepare(model)
    checkpoint_without_masks(model)
    return result


def gradient_checkpointing_enable(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(model, *args, **kwargs)
    if any(has_kcd(each.configs[-1]) for each in _places(model)):
        checkpoint_without_masks(model)
    return result


def check_models_at_load() -> None:
    _wrap(get_correct_attn_implementation)
    _wrap(post_init)
    _wrap(set_attn_implementation)
    _wrap(gradient_checkpointing_enable)
