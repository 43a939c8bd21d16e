"""Finds all that a recorded call could see, and writes the steps that read it again.

Code that ran can see its arguments, globals, cells and defaults, the items of containers among
those, and the attributes of objects that it names. Numbers, strings and tensors' layouts go into a
key. All else must keep its type, or stay the same object.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Set
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as modules

from .._native import Access, Check, Step
from . import operations
from .purity import is_pure_builtin, reads_if_pure
from .recording import Recording

_MOST_STEPS = 8192
_MISSING = NotImplemented

_HASHABLE_LEAVES = frozenset((str, torch.dtype, torch.device, torch.memory_format, type(...)))
_LEAVES = {type(None), bool, int, float, *_HASHABLE_LEAVES}
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_LIBRARIES = (math, operator, torch, torch.nn, torch.nn.functional, torch.special, torch.linalg)
# These make a tensor out of numbers.
FACTORIES = ("arange", "full", "ones", "scalar_tensor", "tensor", "zeros")
_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_PLAIN_BASES = (object, type, Module, tuple, types.SimpleNamespace, types.ModuleType)


class Unreadable(Exception):
    """The call may depend on something, or change something, that no step can read."""


@functools.cache
def _safe_names() -> frozenset[str]:
    """The attributes of _LIBRARIES whose meaning is fixed."""
    dtypes = (name for name, thing in vars(torch).items() if isinstance(thing, torch.dtype))
    others = ("Size", "Tensor", "device", "dtype", "finfo", "iinfo", "newaxis", "linear")
    return frozenset((*operations.names(), *dtypes, *dir(math), *FACTORIES, *others))


def _is_safe_function(thing: Any) -> bool:
    name = getattr(thing, "__name__", None) if callable(thing) else None
    return name in _safe_names() and any(vars(each).get(name) is thing for each in _LIBRARIES)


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
        self._members: set[tuple[type, str]] = set()
        for at in range(len(root)):
            self._item(0, at)

    def _add(self, how: tuple[int, Access, Any], thing: Any, check: Check, expected: Any) -> int:
        if len(self.steps) == _MOST_STEPS:
            raise Unreadable
        self.steps.append(Step(*how, check, expected))
        self._objects.append(thing)
        return len(self.steps)

    def _item(self, source: int, key: Any) -> None:
        holder = self._objects[source]
        thing = dict.get(holder, key, _MISSING) if isinstance(holder, dict) else holder[key]
        self._visit((source, Access.ITEM, key), thing)

    def _attribute(self, source: int, name: str) -> None:
        self._visit((source, Access.ATTRIBUTE, name), getattr(self._objects[source], name))

    def _pass_through(self, source: int, access: Access, argument: Any) -> int:
        """For a holder that the code does not see, such as a cell."""
        holder = self._objects[source]
        thing = holder[argument] if access is Access.ITEM else getattr(holder, argument)
        return self._add((source, access, argument), thing, Check.NOTHING, None)

    def _require(self, source: int, function: Callable[[Any], Any]) -> Any:
        value = function(self._objects[source])
        self._add((source, Access.APPLY, function), value, Check.EQUALS, value)
        return value

    def _visit(self, how: tuple[int, Access, Any], thing: Any) -> None:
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
        elif self._is_fixed(thing):
            self._add(how, thing, Check.IS, thing)
        elif isinstance(thing, type):
            self._numbers[id(thing)] = self._add(how, thing, Check.IS, thing)
            self._class_members(kind)
            self._class_members(thing)
        else:
            number = self._numbers[id(thing)] = self._add(how, thing, Check.NEW, kind)
            _VISITORS.get(kind, _Walk._object)(self, number)

    def _is_fixed(self, thing: Any) -> bool:
        if any(thing is each for each in _LIBRARIES):
            self._check_library(thing)
            return True
        return thing is _MISSING or isinstance(thing, enum.Enum) or _is_safe_function(thing)

    def _check_library(self, library: Any) -> None:
        for name in vars(library).keys() & self._attributes:
            thing = vars(library)[name]
            if isinstance(thing, types.ModuleType):
                if thing not in _LIBRARIES:
                    raise Unreadable
                if thing.__name__.startswith(f"{library.__name__}."):
                    self._check_library(thing)
            elif name not in _safe_names():
                raise Unreadable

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
        self._own_attributes(number)
        if function.__globals__.get("__name__") == "kcd._fuse":
            return self._attribute(number, "__wrapped__")
        if id(code) not in self._recording.ran:
            return
        if (reads := reads_if_pure(code)) is None:
            raise Unreadable
        self.found.update(map(id, reads.codes))
        self.attributes |= reads.attributes
        if reads.globals:
            namespace = self._pass_through(number, Access.ATTRIBUTE, "__globals__")
            for name in sorted(reads.globals):
                if name not in function.__globals__ and not is_pure_builtin(name):
                    raise Unreadable
                self._item(namespace, name)
        if code.co_freevars:
            cells = self._pass_through(number, Access.ATTRIBUTE, "__closure__")
            for at in range(len(code.co_freevars)):
                self._attribute(self._pass_through(cells, Access.ITEM, at), "cell_contents")
        self._attribute(number, "__defaults__")
        if code.co_kwonlyargcount:
            self._attribute(number, "__kwdefaults__")

    def _own_attributes(self, number: int) -> None:
        """Those in its __dict__, or that a module has registered."""
        thing = self._objects[number]
        own = getattr(thing, "__dict__", {})
        tables = ("_parameters", "_buffers", "_modules") if isinstance(thing, Module) else ()
        # A name that its class has could be hidden later by one of its own.
        names = [x for x in self._attributes if x in own or self._definers(type(thing), x)]
        held = {table: [x for x in self._attributes if x in own[table]] for table in tables}
        if not (names or any(held.values())) or not hasattr(thing, "__dict__"):
            return
        namespace = self._pass_through(number, Access.ATTRIBUTE, "__dict__")
        for name in names:
            self._item(namespace, name)
        for table, registered in held.items():
            inner = self._pass_through(namespace, Access.ITEM, table) if registered else 0
            for name in registered:
                self._item(inner, name)

    @staticmethod
    def _definers(kind: type, name: str) -> list[type]:
        return [each for each in kind.__mro__ if each not in _PLAIN_BASES and name in vars(each)]

    def _object(self, number: int) -> None:
        thing = self._objects[number]
        kind = type(thing)
        if isinstance(thing, Module) and id(thing) in self._recording.called_modules:
            if not self._require(number, _runs_forward_alone):
                raise Unreadable
            self.attributes.add("forward")
        if isinstance(thing, tuple):
            self._sequence(number)
        self._own_attributes(number)
        self._class_members(kind)
        for name in self._attributes:
            if isinstance(getattr(kind, name, None), types.MemberDescriptorType):
                self._attribute(number, name)

    def _class_members(self, kind: type) -> None:
        bases = [each for each in kind.__mro__ if each not in _PLAIN_BASES]
        # Only Python's own code shows in a recording.
        if any(isinstance(x, _NATIVE_METHODS) for each in bases for x in vars(each).values()):
            raise Unreadable
        for name in self._attributes:
            for base in bases if self._definers(kind, name) else ():
                member = vars(base).get(name, _MISSING)
                if (base, name) not in self._members and not _is_field(member):
                    self._members.add((base, name))
                    self._visit((0, Access.CALL, _reader_of(base, name)), member)

    def _parts(self, number: int) -> None:
        for name in _PARTS[type(self._objects[number])]:
            self._attribute(number, name)


@functools.lru_cache(1024)
def _reader_of(base: type, name: str) -> Callable[[], Any]:
    """It is cached so that two walks give equal steps."""
    return functools.partial(vars(base).get, name, _MISSING)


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
        except (AttributeError, ValueError, RecursionError):
            # A slot or a cell is empty, or the objects nest too deep.
            raise Unreadable from None
        needed = recording.users.union(*(recording.callees.get(each, ()) for each in walk.found))
        # Python calls a method such as __getitem__ with no mention of its name.
        named = walk.attributes | {recording.ran[each].co_name for each in needed - walk.found}
        if named == attributes:
            if not needed <= walk.found:
                raise Unreadable
            return tuple(walk.steps)
        attributes = named
