"""Tells when a function must do again what it did, so that it need not be traced again."""

from __future__ import annotations

import builtins
import dis
import math
from collections.abc import Hashable, Sequence, Set
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

# Values that cannot change, and whose repr tells them apart.
_PLAIN = frozenset((bool, int, float, str, type(None), torch.dtype))
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_MODULES = (torch, torch.nn.functional, math)
_BUILTINS = {
    *("abs", "bool", "float", "int", "len", "max", "min", "range", "sum"),
    *("enumerate", "list", "reversed", "tuple", "zip"),
}
_EFFECTS = ("STORE_ATTR", "STORE_GLOBAL", "IMPORT_NAME")


def globals_if_pure(function: Any, attributes: Set[str]) -> list[str] | None:
    """The globals that it reads, or None if what it does may depend on more than their values.

    `attributes` are the names that are safe to read from a traced value or from a module.
    """
    if type(function) is not FunctionType:
        return None
    names = _globals_of(function.__code__, attributes, frozenset())
    return None if names is None else sorted(names)


def _globals_of(code: CodeType, attributes: Set[str], own: Set[str]) -> set[str] | None:
    """It includes comprehensions and inner functions. `own` are the cells that each call makes."""
    steps, own = list(dis.get_instructions(code)), {*own, *code.co_cellvars}
    read = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    stored = {step.argval for step in steps if step.opname == "STORE_DEREF"}
    inner = [_globals_of(x, attributes, own) for x in code.co_consts if isinstance(x, CodeType)]
    pure = (
        read <= attributes
        and {*code.co_names} <= read | names
        and stored <= own
        and None not in inner
        and not any(step.opname in _EFFECTS for step in steps)
        and all(name in _BUILTINS or not hasattr(builtins, name) for name in names)
    )
    return names.union(*filter(None, inner)) if pure else None


def _describe(
    arguments: Sequence[Any], key: list[Hashable], values: list[Any], tensors: list[Any]
) -> None:
    for each in arguments:
        kind = type(each)
        if kind in _TENSORS:
            key += (each.dtype, each.shape, each.device, each.requires_grad)
            tensors.append(each)
        elif kind is list or kind is tuple:
            key += (kind.__name__, len(each))
            _describe(each, key, values, tensors)
        else:
            key.append(None)
            values.append(each)


def key_of(
    function: Any, names: Sequence[str], arguments: Sequence[Any], tensors: list[Any]
) -> list[Hashable] | None:
    """All that a pure function's trace depends on, or None if some of that could change unseen.

    It adds to `tensors` those among the arguments and in their lists.
    """
    key: list[Hashable] = []
    values = [*map(function.__globals__.get, names)]
    _describe(arguments, key, values, tensors)
    if function.__closure__:
        try:
            values += [cell.cell_contents for cell in function.__closure__]
        except ValueError:
            return None
    if function.__defaults__:
        values += function.__defaults__
    if function.__kwdefaults__:
        values += function.__kwdefaults__.values()
    for each in values:
        if type(each) in _PLAIN:
            key.append(repr(each))
        elif type(each) is ModuleType and each in _MODULES:
            key.append(each)
        else:
            return None
    return key
