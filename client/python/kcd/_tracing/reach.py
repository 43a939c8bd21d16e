"""Finds all that a recorded call could see, and writes the steps that read it again.

Code that ran can see its arguments, globals, cells and defaults, the items of containers among
those, and the attributes of objects that it names. Numbers, strings and tensors' layouts go into a
key. All else must keep its type, or stay the same object.
"""

from __future__ import annotations

import abc
import enum
import functools
import math
import operator
import types
import typing
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Set
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.nn import Module
from torch.nn.modules import module as modules

from .._native import Access, Check, Step
from . import operations
from .purity import Chain, is_pure_builtin, reads_if_pure
from .recording import Recording, is_users

_MOST_STEPS = 8192

_HASHABLE_LEAVES = frozenset((str, torch.dtype, torch.device, torch.memory_format, type(...)))
_LEAVES = {type(None), bool, int, float, *_HASHABLE_LEAVES}
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_LIBRARIES = (math, operator, torch, torch.nn, torch.nn.functional, torch.special, torch.linalg)
# These make a tensor out of numbers.
FACTORIES = ("arange", "full", "ones", "scalar_tensor", "tensor", "zeros")
_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_PLAIN_BASES = (object, type, Module, tuple, types.SimpleNamespace, types.ModuleType)
# An instance of another of Python's or PyTorch's classes may have state that no code names.
_STATELESS_BASES = (*_PLAIN_BASES, abc.ABC, typing.Generic, typing.Protocol)
# Python calls these, if a class gains them, with no mention of their names.
_INTERCEPTORS = ("__call__", "__getattribute__")


# The source, access and argument of a step.
_How = tuple[int, Access, Any]


class Unreadable(Exception):
    """The call may depend on something, or change something, that no step can read."""


@functools.cache
def _safe_names() -> frozenset[str]:
    """The attributes of _LIBRARIES whose meaning is fixed."""
    dtypes = (name for name, thing in vars(torch).items() if isinstance(thing, torch.dtype))
    others = ("Size", "Tensor", "device", "dtype", "finfo", "iinfo", "newaxis", "linear")
    return frozenset((*operations.names(), *dtypes, *dir(math), *FACTORIES, *others))


@functools.cache
def _safe_functions() -> dict[int, Any]:
    """By their ids."""
    found = (vars(each).get(name) for each in _LIBRARIES for name in _safe_names())
    return {id(each): each for each in found if callable(each)}


def _is_library(thing: Any) -> bool:
    return any(thing is each for each in _LIBRARIES)


def _runs_forward_alone(module: Module) -> bool:
    return not (
        module._compiled_call_impl
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    )


class _Walk:
    """One pass over the objects, for a guess at the attributes that the code names."""

    def __init__(self, root: Any, recording: Recording, attributes: Set[str]) -> None:
        self._recording, self._attributes = recording, sorted(attributes)
        self.steps: list[Step] = []
        # What the code that it found turned out to name.
        self.attributes = {*attributes}
        self.found: set[int] = set()
        self._objects = [root]
        self._numbers: dict[int, int] = {}
        self._classes: set[type] = set()
        for at in range(len(root)):
            self._item(0, at)

    def _add(self, how: _How, thing: Any, check: Check, expected: Any) -> int:
        if len(self.steps) == _MOST_STEPS:
            raise Unreadable
        is_weak = check in (Check.IS, Check.TYPE, Check.NEW)
        self.steps.append(Step(*how, check, weakref.ref(expected) if is_weak else expected))
        self._objects.append(thing)
        return len(self.steps)

    def _item(self, source: int, key: Any) -> None:
        self._visit((source, Access.ITEM, key), self._objects[source][key])

    def _attribute(self, source: int, name: str) -> None:
        self._visit((source, Access.ATTRIBUTE, name), getattr(self._objects[source], name))

    def _pass_through(self, source: int, access: Access, argument: Any) -> int:
        """For a holder that the code does not see, such as a cell."""
        holder = self._objects[source]
        thing = holder[argument] if access is Access.ITEM else getattr(holder, argument)
        return self._add((source, access, argument), thing, Check.NOTHING, None)

    def _table(self, source: int, name: str, keys: Collection[str]) -> int:
        """For a dict in which these keys may be looked up. Those that it lacks must stay out."""
        table = getattr(self._objects[source], name)
        absent = tuple(key for key in keys if key not in table)
        return self._add((source, Access.ATTRIBUTE, name), table, Check.LACKS, absent)

    def _items(self, source: int, keys: Collection[str]) -> None:
        for key in keys:
            if key in self._objects[source]:
                self._item(source, key)

    def _require(self, source: int, function: Callable[[Any], Any]) -> Any:
        value = function(self._objects[source])
        self._add((source, Access.APPLY, function), value, Check.EQUALS, value)
        return value

    def _visit(self, how: _How, thing: Any) -> None:
        kind = type(thing)
        if kind in _LEAVES:
            self._add(how, thing, Check.LEAF, _HASHABLE_LEAVES)
        elif kind is tuple or kind is torch.Size:
            self._sequence(self._add(how, thing, Check.TYPE, kind))
        elif id(thing) in self._numbers:
            self._add(how, thing, Check.SEEN, self._numbers[id(thing)])
        elif kind in _TENSORS:
            if vars(thing).keys() & self._attributes:
                raise Unreadable
            self._numbers[id(thing)] = self._add(how, thing, Check.LEAF, _HASHABLE_LEAVES)
        elif id(thing) in _safe_functions() or kind in (OpOverload, OpOverloadPacket):
            self._add(how, thing, Check.IS, thing)
        elif _is_library(thing):
            self._library(how, thing, {()})
        elif issubclass(kind, type):
            self._numbers[id(thing)] = self._add(how, thing, Check.IS, thing)
            self._class(kind)
            self._class(thing)
        elif issubclass(kind, enum.Enum):
            number = self._numbers[id(thing)] = self._add(how, thing, Check.IS, thing)
            self._own_attributes(number)
            self._class_members(kind)
        else:
            number = self._numbers[id(thing)] = self._add(how, thing, Check.NEW, kind)
            self._own_attributes(number)
            _VISITORS.get(kind, _Walk._object)(self, number)

    def _library(self, how: _How, library: Any, chains: Set[Chain]) -> None:
        """`chains` are what the code takes from it. After an empty one it may take anything."""
        number = self._add(how, library, Check.IS, library)
        if () in chains:
            chains = {(name,) for name in self._attributes if name in vars(library)}
        for name in sorted({chain[0] for chain in chains}):
            thing, inner = vars(library)[name], (number, Access.ATTRIBUTE, name)
            if _is_library(thing):
                # Each also has names for those that it imports.
                if thing.__name__ != f"{library.__name__}.{name}":
                    raise Unreadable
                self._library(inner, thing, _after(name, chains))
            elif name not in _safe_names():
                raise Unreadable
            elif callable(thing):
                self._add(inner, thing, Check.IS, thing)
            else:
                self._visit(inner, thing)

    def _sequence(self, number: int) -> None:
        for at in range(self._require(number, len)):
            self._item(number, at)

    def _dict(self, number: int) -> None:
        if not all(type(key) in (str, int) for key in self._objects[number]):
            raise Unreadable
        for key in self._require(number, tuple):
            self._item(number, key)

    def _function(self, number: int) -> None:
        function = self._objects[number]
        code = function.__code__
        self._add((number, Access.ATTRIBUTE, "__code__"), code, Check.IS, code)
        if function.__globals__.get("__name__") == "kcd._fuse":
            return self._attribute(number, "__wrapped__")
        if id(code) not in self._recording.ran:
            return
        if (reads := reads_if_pure(code)) is None:
            raise Unreadable
        self.found.update(map(id, reads.codes))
        self.attributes |= reads.attributes
        if reads.chains:
            self._globals(number, reads.chains)
        if code.co_freevars:
            cells = self._pass_through(number, Access.ATTRIBUTE, "__closure__")
            for at in range(len(code.co_freevars)):
                self._attribute(self._pass_through(cells, Access.ITEM, at), "cell_contents")
        self._attribute(number, "__defaults__")
        if code.co_kwonlyargcount:
            self._attribute(number, "__kwdefaults__")

    def _globals(self, number: int, chains: Set[Chain]) -> None:
        names = sorted({chain[0] for chain in chains})
        namespace = self._table(number, "__globals__", names)
        table = self._objects[namespace]
        for name in names:
            if name not in table:
                if not is_pure_builtin(name):
                    raise Unreadable
            elif _is_library(table[name]):
                self._library((namespace, Access.ITEM, name), table[name], _after(name, chains))
            else:
                self._item(namespace, name)

    def _own_attributes(self, number: int) -> None:
        """Those in its __dict__, or that a module has registered."""
        thing = self._objects[number]
        if not (self._attributes and type(thing).__dictoffset__):
            return
        if type(thing) is types.FunctionType and not vars(thing).keys() & self._attributes:
            # The code cannot have read one, or it would have failed.
            return
        namespace = self._table(number, "__dict__", self._attributes)
        self._items(namespace, self._attributes)
        for table in ("_parameters", "_buffers", "_modules") if isinstance(thing, Module) else ():
            if vars(thing)[table].keys() & self._attributes:
                self._items(self._pass_through(namespace, Access.ITEM, table), self._attributes)

    def _object(self, number: int) -> None:
        thing = self._objects[number]
        kind = type(thing)
        for base in kind.__mro__:
            if not (base in _STATELESS_BASES or is_users(base) or issubclass(base, Module)):
                raise Unreadable
        if isinstance(thing, Module) and id(thing) in self._recording.called_modules:
            if not self._require(number, _runs_forward_alone):
                raise Unreadable
            self.attributes.add("forward")
        if isinstance(thing, tuple):
            self._sequence(number)
        self._class(kind)
        for name in self._attributes:
            if isinstance(getattr(kind, name, None), types.MemberDescriptorType):
                self._attribute(number, name)

    def _class(self, kind: type) -> None:
        # Only Python's own code shows in a recording.
        if any(
            isinstance(x, _NATIVE_METHODS) for each in _bases(kind) for x in vars(each).values()
        ):
            raise Unreadable
        self._class_members(kind)

    def _class_members(self, kind: type) -> None:
        names = sorted({*self._attributes, *_INTERCEPTORS})
        for base in _bases(kind):
            if base not in self._classes:
                self._classes.add(base)
                number = self._add((0, Access.CALL, weakref.ref(base)), base, Check.NOTHING, None)
                members = self._table(number, "__dict__", names)
                self._items(members, [x for x in names if not _is_field(vars(base).get(x))])

    def _parts(self, number: int) -> None:
        for name in _PARTS[type(self._objects[number])]:
            self._attribute(number, name)


def _after(name: str, chains: Set[Chain]) -> set[Chain]:
    return {chain[1:] for chain in chains if chain[0] == name}


def _bases(kind: type) -> list[type]:
    return [each for each in kind.__mro__ if each not in _PLAIN_BASES]


def _is_field(member: Any) -> bool:
    """Whether it only gives a slot of its instance, or an item of a named tuple."""
    return isinstance(member, types.MemberDescriptorType) or type(member).__name__ == "_tuplegetter"


_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    range: ("start", "stop", "step"),
}
_VISITORS: dict[type, Callable[[_Walk, int], None]] = {
    list: _Walk._sequence,
    dict: _Walk._dict,
    OrderedDict: _Walk._dict,
    types.FunctionType: _Walk._function,
    **dict.fromkeys(_PARTS, _Walk._parts),
}


def steps_for(root: tuple[Any, ...], recording: Recording) -> tuple[Step, ...]:
    """Raises Unreadable unless all the code that ran is pure, and within reach of the root."""
    if not recording.is_whole:
        raise Unreadable
    attributes: set[str] = set()
    while True:
        try:
            walk = _Walk(root, recording, attributes)
        except Exception:
            # A slot or a cell is empty, the objects nest too deep, or one raises when it is read.
            raise Unreadable from None
        needed = recording.users.union(*(recording.callees.get(each, ()) for each in walk.found))
        # Python calls a method such as __getitem__ with no mention of its name.
        named = walk.attributes | {recording.ran[each].co_name for each in needed - walk.found}
        if named == attributes:
            if not needed <= walk.found:
                raise Unreadable
            return tuple(walk.steps)
        attributes = named
