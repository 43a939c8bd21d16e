"""Reads from a layer's code whether it calls the attention interface, and with which keywords."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import textwrap
from collections.abc import Iterator
from types import FunctionType
from typing import NamedTuple

import torch

_INTERFACE = frozenset({"ALL_ATTENTION_FUNCTIONS", "AttentionInterface", "get_interface"})


class Reading(NamedTuple):
    """Any keyword outside `passed` and `taken` is from the model's caller, and "eager" drops it."""

    # The keywords that the layer itself gives the attention function.
    passed: frozenset[str]
    # Those that its eager function reads, wherever they come from.
    taken: frozenset[str]
    # The attributes that its eager function reads from the layer, and that the layer does not pass.
    private: frozenset[str]


def _functions(layer: type) -> Iterator[FunctionType]:
    """The class's methods, and the global functions that they name."""
    for base in layer.__mro__:
        if base is torch.nn.Module or base.__module__ == "transformers.modeling_utils":
            continue
        for member in vars(base).values():
            if isinstance(member, FunctionType) and inspect.isfunction(f := inspect.unwrap(member)):
                named = (f.__globals__.get(name) for name in f.__code__.co_names)
                yield from (f, *filter(inspect.isfunction, named))


@functools.cache
def _callers(layer: type) -> tuple[FunctionType, ...]:
    return tuple(f for f in _functions(layer) if _INTERFACE.intersection(f.__code__.co_names))


def calls_interface(layer: type) -> bool:
    return bool(_callers(layer))


def _words(node: ast.AST) -> set[str]:
    """The variables and attributes that an expression names."""
    found = {getattr(each, "id", None) or getattr(each, "attr", "") for each in ast.walk(node)}
    return found - {"", "self"}


def _keys(node: ast.AST | None) -> set[str]:
    """The keys that an expression spells out: `{"a": x}`, `f(a=x)` or `d["a"]`."""
    if isinstance(node, ast.Call):
        named = {each.arg for each in node.keywords if each.arg}
        return named.union(*(_keys(each) for each in node.args if isinstance(each, ast.Dict)))
    if isinstance(node, ast.Dict):
        return set().union(*map(_keys, node.keys))
    if isinstance(node, ast.Subscript):
        return _keys(node.slice)
    return {node.value} if isinstance(node, ast.Constant) and isinstance(node.value, str) else set()


def _read(function: FunctionType) -> Reading | None:
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, SyntaxError):
        return None
    assignments = [
        (target, node.value)
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
    ]
    aliases = _INTERFACE.union(
        *(_words(x) for x, value in assignments if _words(value) & _INTERFACE)
    )
    all_calls = [node for node in nodes if isinstance(node, ast.Call)]
    calls = [call for call in all_calls if _words(call.func) & aliases]
    splats = [each.value for call in calls for each in call.keywords if each.arg is None]
    dicts = {each.id for each in splats if isinstance(each, ast.Name)}
    spelled: list[ast.AST] = [*calls, *splats]
    for target, value in assignments:
        if isinstance(target, ast.Name) and target.id in dicts:
            spelled.append(value)
        elif isinstance(target, ast.Subscript) and _words(target.value) & dicts:
            spelled.append(target)
    spelled += [c for c in all_calls if "update" in _words(c.func) and _words(c.func) & dicts]
    defaults = {x.id for call in calls for x in call.args if isinstance(x, ast.Name)}
    defaults |= {name for name in function.__code__.co_names if "eager" in name}
    eager = [
        *map(inspect.unwrap, filter(inspect.isfunction, map(function.__globals__.get, defaults)))
    ]
    taken = {name for f in eager for name in [*inspect.signature(f).parameters][5:]}
    # A string may be a key of **kwargs.
    taken |= {each for f in eager for each in f.__code__.co_consts if isinstance(each, str)}
    private = {name for f in eager for name in f.__code__.co_names} - {*function.__code__.co_names}
    return Reading(frozenset().union(*map(_keys, spelled)), frozenset(taken), frozenset(private))


@functools.cache
def read_layer(layer: type) -> Reading | None:
    """None if the layer does not call the interface, or its source cannot be had."""
    found = [_read(function) for function in _callers(layer)]
    if not found or None in found:
        return None
    return Reading(*(frozenset().union(*each) for each in zip(*filter(None, found), strict=True)))


@functools.cache
def hands_on_keywords(layer: type) -> bool:
    """False if its forward method takes no **kwargs, or takes them only to drop them."""
    forward = inspect.unwrap(layer.forward)  # type: ignore[attr-defined]
    # A container, such as ModuleList, is never called.
    if forward is torch.nn.Module.forward or not inspect.isfunction(forward):
        return True
    name = inspect.getfullargspec(forward).varkw
    loads = [step.argval for step in dis.get_instructions(forward) if "LOAD_" in step.opname]
    # From Python 3.13, one instruction may load two variables.
    return name is not None and any(name == x or (type(x) is tuple and name in x) for x in loads)
