"""Moves a BlockMask to another device. BlockMask.to leaves behind what the mod captures."""

from __future__ import annotations

import contextlib
import copy
import functools
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from ..torch import BlockMask


def _moved(value: Any, device: torch.device, done: dict[int, Any]) -> Any:
    """`value` itself if it holds no tensor on another device.

    A tensor that this cannot reach, such as a global, is an error when the mod is traced.
    """
    if id(value) in done:
        return done[id(value)]
    # A function may capture itself.
    done[id(value)] = result = value

    def any_moves(parts: Any) -> bool:
        return any(_moved(each, device, done) is not each for each in parts)

    def new(part: Any) -> Any:
        return _moved(part, device, done)

    if isinstance(value, Tensor):
        result = value.to(device)
    elif type(value) in (tuple, list) and any_moves(value):
        result = type(value)(map(new, value))
    elif type(value) is dict and any_moves(value.values()):
        result = {name: new(each) for name, each in value.items()}
    elif type(value) is CellType:
        # An empty cell raises ValueError.
        with contextlib.suppress(ValueError):
            if any_moves([value.cell_contents]):
                result = CellType(new(value.cell_contents))
    elif type(value) is functools.partial and any_moves([value.func, value.args, value.keywords]):
        result = functools.partial(new(value.func), *new(value.args), **new(value.keywords))
    elif type(value) is FunctionType:
        parts = value.__defaults__, value.__closure__, value.__kwdefaults__
        if any_moves(parts):
            defaults, closure, keyword_defaults = map(new, parts)
            result = FunctionType(value.__code__, value.__globals__, None, defaults, closure)
            result.__kwdefaults__ = keyword_defaults
    done[id(value)] = result
    return result


def move_blocks(blocks: BlockMask, device: torch.device) -> BlockMask:
    """Also mends one whose lists are there already, as accelerate's hooks leave it."""
    mod = _moved(blocks.mask_mod, device, {})
    if blocks.kv_indices.device != device:
        blocks = blocks.to(device)
    if mod is not blocks.mask_mod:
        blocks = copy.copy(blocks)
        blocks.mask_mod = mod
    return blocks
