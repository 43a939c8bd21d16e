"""Keeps a Mask out of the inputs that gradient checkpointing saves.

Offloading would copy out its elements, and the layer would then be recomputed by another path.
"""

from __future__ import annotations

import functools
from typing import Any

from torch.nn import Module

from ._mask import Mask


def _checkpoint(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    masks = [each if isinstance(each, Mask) else None for each in args]

    def run(*others: Any, **keywords: Any) -> Any:
        merged = [x if mask is None else mask for x, mask in zip(others, masks, strict=True)]
        return function(*merged, **keywords)

    return original(run, *[None if isinstance(each, Mask) else each for each in args], **kwargs)


def checkpoint_without_masks(model: Module) -> None:
    for module in model.modules():
        original = vars(module).get("_gradient_checkpointing_func")
        if original is not None and getattr(original, "func", None) is not _checkpoint:
            vars(module)["_gradient_checkpointing_func"] = functools.partial(_checkpoint, original)
