"""Watches one trace: which Python code runs, and what PyTorch is asked to do with real tensors."""

from __future__ import annotations

import enum
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._attachments import OwnMode
from .values import Symbolic

# What these do follows from their arguments, and from the state that is in every key.
_TRACER = ("kcd._attachments", "kcd._fuse", "kcd._library", "kcd._tracing")
_WRAPPERS = (
    *("torch._jit_internal", "torch._ops", "torch._tensor", "torch._VF", "torch.functional"),
    *("torch.nn.functional", "torch.overrides"),
)
_MODULE_CALL = Module._call_impl.__code__
_MODULE_PLUMBING = {
    id(each.__code__) for each in (Module._call_impl, Module._wrapped_call_impl, Module.__getattr__)
}


class _Author(enum.Enum):
    TRACER = enum.auto()
    WRAPPER = enum.auto()
    # The rest of kcd, PyTorch and Python.
    LIBRARY = enum.auto()
    USER = enum.auto()


@functools.cache
def _author_of(module: str) -> _Author:
    if module.startswith(_TRACER):
        return _Author.TRACER
    if module.startswith(_WRAPPERS):
        return _Author.WRAPPER
    package = module.partition(".")[0]
    is_standard = package in sys.stdlib_module_names or package.startswith("namedtuple_")
    return _Author.LIBRARY if is_standard or package in ("kcd", "torch") else _Author.USER


def _author(frame: FrameType) -> _Author:
    return _author_of(frame.f_globals.get("__name__") or "")


def is_users(kind: type) -> bool:
    return _author_of(kind.__module__) is _Author.USER


class RealCall(NamedTuple):
    """One of PyTorch's functions that was given no traced value."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    # All that are among those.
    tensors: list[Tensor]
    result: Any
    by_tracer: bool
    changed_a_tensor: bool


def tensors_among(given: Any) -> list[Tensor]:
    if isinstance(given, Tensor):
        return [given]
    if isinstance(given, slice):
        given = given.start, given.stop, given.step
    elif isinstance(given, dict):
        given = (*given.values(),)
    is_several = isinstance(given, tuple | list)
    return [x for each in given for x in tensors_among(each)] if is_several else []


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [each._version for each in tensors if not each.is_inference()]


class _RealCalls(OwnMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[RealCall] = []

    def __torch_function__(
        self, function: Any, types: Sequence[Any], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        others = [each for each in types if each not in (torch.Tensor, torch.nn.Parameter)]
        if others and all(issubclass(each, Symbolic) for each in others):
            # The tracer may read a real tensor in there, so the mode stays on.
            with self:
                return others[0].__torch_function__(function, types, args, kwargs)
        caller = sys._getframe(1)
        while _author(caller) is _Author.WRAPPER and caller.f_back:
            caller = caller.f_back
        tensors = tensors_among((args, kwargs))
        before = _versions(tensors)
        result = function(*args, **kwargs)
        by_tracer, changed = _author(caller) is _Author.TRACER, before != _versions(tensors)
        self.calls.append(RealCall(function, args, kwargs, tensors, result, by_tracer, changed))
        return result


class Recording:
    """Code is known by its id, since equal code may belong to different functions."""

    def __init__(self) -> None:
        # All that ran, and was not trusted.
        self.ran: dict[int, CodeType] = {}
        # Of those, what is neither kcd's, PyTorch's nor Python's own.
        self.users: set[int] = set()
        # Of those, what each code called directly.
        self.callees: dict[int, set[int]] = defaultdict(set)
        self.called_modules: set[int] = set()
        self.real_calls: list[RealCall] = []
        # Whether it saw all that happened. A debugger or a coverage tool takes the place it needs.
        self.is_whole = False

    def watch(self, trace: Callable[[], Any]) -> Any:
        if sys.gettrace() is not None:
            return trace()
        note = self._note
        with _RealCalls() as mode:
            sys.settrace(note)
            try:
                return trace()
            finally:
                self.real_calls = mode.calls
                if sys.gettrace() is note:
                    sys.settrace(None)
                else:
                    self.is_whole = False

    def _note(self, frame: FrameType, _event: str, _argument: Any) -> None:
        # Most calls are the tracer's own, so those return first.
        if frame.f_globals.get("__package__") == __package__:
            self.is_whole = True
            return
        code, author = frame.f_code, _author(frame)
        if code is _MODULE_CALL:
            self.called_modules.add(id(frame.f_locals["self"]))
        if author in (_Author.LIBRARY, _Author.USER) and id(code) not in _MODULE_PLUMBING:
            self.ran[id(code)] = code
            if frame.f_back:
                self.callees[id(frame.f_back.f_code)].add(id(code))
            if author is _Author.USER:
                self.users.add(id(code))
