"""Finds the user's own line or variable for a message, from frames and never from source files."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from .._library import Error, is_library


class Sources(NamedTuple):
    """Either may be empty, where it is not known."""

    # The variable that holds each captured tensor, or "".
    names: list[str]
    # "model.py, line 12" for each line of the texts.
    places: list[str]


def no_sources() -> Sources:
    return Sources([], [])


def user_frame(skipped: int = 0) -> FrameType:
    """`skipped` frames above the caller's are known to be kcd's own."""
    frame = sys._getframe(2 + skipped)
    while is_library(frame) and frame.f_back:
        frame = frame.f_back
    return frame


def place(function: Any = None) -> str:
    """Where `function` is defined, or else the line that the user's code is on."""
    while isinstance(function, functools.partial):
        function = function.func
    if code := getattr(function, "__code__", None):
        return f"{code.co_filename}, line {code.co_firstlineno}"
    frame = user_frame()
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def refusal(message: str, function: Any = None) -> Error:
    return Error(f"{place(function)}: {message}")


def _variables(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """What the frame's code can name, and then the attributes of those."""
    names = frame.f_code.co_names
    near = {name: frame.f_globals[name] for name in names if name in frame.f_globals}
    near.update(frame.f_locals)
    yield from near.items()
    for owner, thing in near.items():
        attributes = dict(getattr(thing, "__dict__", {}))
        if isinstance(thing, torch.nn.Module):
            attributes |= thing._parameters | thing._buffers
        yield from ((f"{owner}.{name}", attributes[name]) for name in names if name in attributes)


def variable_of(tensor: torch.Tensor, frame: FrameType | None = None) -> str:
    found = (name for name, thing in _variables(frame or user_frame()) if thing is tensor)
    return next(found, "")


def device_words(device: torch.device) -> str:
    return "the CPU" if device.type == "cpu" else str(device)


def wrong_device(tensor: torch.Tensor, device: torch.device) -> Error:
    name = variable_of(tensor)
    what = f"tensor `{name}`" if name else "a captured tensor"
    return refusal(
        f"{what} is on {device_words(tensor.device)} but the kernel runs on "
        f'{device_words(device)}; move it with .to("{device}")'
    )


def misfit(function: Any, error: TypeError, count: int) -> Any:
    """The function that could not be called with `count` arguments, if that is what `error` is."""
    inner = error.__traceback__ and error.__traceback__.tb_next
    if not inner:
        return function
    while inner.tb_next:
        inner = inner.tb_next
    if not is_library(inner.tb_frame):
        return None
    # PyTorch's and_masks and or_masks call the user's functions.
    for candidate in filter(inspect.isfunction, inner.tb_frame.f_locals.values()):
        try:
            inspect.signature(candidate).bind(*range(count))
        except TypeError:
            if candidate.__name__ in str(error):
                return candidate
    return None


def wrong_call(function: Any, what: str, parameters: list[str]) -> Error:
    if not callable(function):
        return refusal(
            f"{what} is a {type(function).__name__}; pass a function, or name the argument"
        )
    name = getattr(function, "__name__", type(function).__name__)
    return refusal(
        f"{what} `{name}` must take {len(parameters)} arguments: ({', '.join(parameters)})",
        function,
    )
