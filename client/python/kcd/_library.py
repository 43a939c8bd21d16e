"""libkcd through ctypes. The declarations mirror kcd/kcd.h and kcd/tuning.h."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import FrameType
from typing import Any

from ._text import printable

TENSOR, INTEGER, REAL = range(3)
BIND_AGAIN = 10
# Seconds of waiting for the compiler, after which the user is told.
PATIENCE = 4.0

_CODES = {
    1: "CANCELLED",
    3: "INVALID_ARGUMENT",
    4: "DEADLINE_EXCEEDED",
    5: "NOT_FOUND",
    8: "RESOURCE_EXHAUSTED",
    9: "FAILED_PRECONDITION",
    11: "FAULT",
    14: "NO_DAEMON",
    15: "DAMAGED",
}


# Whether each module that a frame has named is one of the libraries between kcd and its user.
_LIBRARY_MODULES: dict[str, bool] = {}


class Error(Exception):
    """What was wrong, where, and the cure. `code` is a name such as "INVALID_ARGUMENT"."""

    __module__ = "kcd"

    def __init__(self, message: str, code: str = "INVALID_ARGUMENT") -> None:
        super().__init__(printable(message))
        self.code = code


class Value(ctypes.Union):
    _fields_ = (("address", ctypes.c_uint64), ("integer", c_int64), ("real", c_double))


class Operand(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("kind", c_int32),
        ("written", c_int32),
        ("value", Value),
        ("dtype", c_char_p),
        ("rank", c_size_t),
        ("sizes", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
    )


class _ClientOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("address", c_char_p), ("nvrtc_fallback", c_char_p))


_Interrupted = ctypes.CFUNCTYPE(c_int32, c_void_p)
_Warn = ctypes.CFUNCTYPE(None, c_void_p, c_char_p)


class _Hooks(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("user", c_void_p),
        ("interrupted", _Interrupted),
        ("warn", _Warn),
    )


# The result's type, and then the parameters'.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "kcd_error_code": (c_int32, c_void_p),
    "kcd_error_message": (c_char_p, c_void_p),
    "kcd_error_free": (None, c_void_p),
    "kcd_client_create": (c_void_p, c_void_p, c_void_p),
    "kcd_compile": (c_void_p, c_void_p, c_char_p, c_size_t, c_void_p, c_void_p),
    "kcd_current_device": (c_int32,),
    "kcd_load": (c_void_p, c_void_p, c_char_p, c_size_t, c_void_p),
    "kcd_kernel_artifact": (c_void_p, c_void_p, c_void_p),
    "kcd_kernel_target": (c_char_p, c_void_p),
    "kcd_kernel_free": (None, c_void_p),
    "kcd_bind": (c_void_p, c_void_p, c_int32, c_void_p, c_size_t, c_void_p, c_void_p),
    "kcd_binding_operand_count": (c_size_t, c_void_p),
    "kcd_binding_operand": (c_void_p, c_void_p, c_size_t, c_void_p),
    "kcd_binding_workspace_bytes": (c_size_t, c_void_p),
    "kcd_launch": (c_void_p, c_void_p, c_char_p, c_void_p, c_void_p),
    "kcd_binding_free": (None, c_void_p),
    "kcd_check": (c_void_p,),
    "kcd_tune": (c_void_p, c_void_p, c_void_p, c_int32, c_void_p, c_size_t, *[c_void_p] * 3),
    "kcd_prepare_tuning": (c_void_p, c_void_p, c_char_p, c_size_t, c_void_p),
    "kcd_kernel_ignore_tuning": (None, c_void_p),
    "kcd_binding_configuration": (c_char_p, c_void_p),
}


def _library_path() -> str:
    if named := os.environ.get("KCD_LIBRARY"):
        return named
    package = Path(__file__).resolve().parent
    folders = [package, package / "lib"]
    if package.parent.match("client/python"):
        folders.append(package.parents[2] / "build" / "lib")
    for folder in folders:
        for name in ("libkcd.so.1", "libkcd.so"):
            if (folder / name).exists():
                return str(folder / name)
    return "libkcd.so.1"


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(_library_path())
        for name, (result, *parameters) in _SIGNATURES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, parameters
    except (OSError, AttributeError) as error:
        raise Error(
            f"cannot load libkcd ({error}); build it with scripts/quickstart, or set KCD_LIBRARY "
            "to its path",
            "FAILED_PRECONDITION",
        ) from None
    return loaded


def take_error(error: int) -> Error:
    """Turns a kcd_error into an exception, and frees it."""
    kcd = library()
    message = kcd.kcd_error_message(error).decode(errors="replace")
    code = _CODES.get(kcd.kcd_error_code(error), "INTERNAL")
    kcd.kcd_error_free(error)
    return Error(message, code)


def must(error: int | None) -> None:
    if error:
        raise take_error(error)


def client() -> c_void_p:
    # A client reads its options once, so a program that changes a variable gets another client.
    variables = {(name, os.environ.get(name)) for name in os.environ if name.startswith("KCD_")}
    return _client_for(os.environ.get("KCD_ADDRESS", ""), frozenset(variables))


@functools.cache
def _client_for(address: str, _variables: frozenset[tuple[str, str | None]]) -> c_void_p:
    # NVIDIA's wheels, which PyTorch depends on, put NVRTC under site-packages/nvidia.
    wheels = next((path for path in sys.path if os.path.isdir(f"{path}/nvidia")), "")
    options = _ClientOptions(
        ctypes.sizeof(_ClientOptions), os.fsencode(address), os.fsencode(wheels)
    )
    handle = c_void_p()
    must(library().kcd_client_create(ctypes.byref(options), ctypes.byref(handle)))
    return handle


def say_still_compiling() -> None:
    logging.getLogger("kcd").warning(
        "kcd: still compiling after %g s; the kernel will be cached for next time", PATIENCE
    )


def _watch_signals(raised: list[BaseException]) -> Generator[int, object, None]:
    """Yields 1 once a signal's handler has raised, as that of Ctrl-C does.

    Handlers run whenever Python code does. In a plain callback that is on entry, before any `try`,
    and ctypes then discards the exception. A generator is resumed inside its `try`.
    """
    deadline = time.monotonic() + PATIENCE
    try:
        yield 0
        while time.monotonic() < deadline:
            yield 0
        say_still_compiling()
        while True:
            yield 0
    except GeneratorExit:
        raise
    except BaseException as error:
        raised.append(error)
    while True:
        yield 1


def warn_user(message: str) -> None:
    """Issues a warning at the nearest frame that is the user's."""
    level, frame = 1, sys._getframe()
    while frame.f_back and is_library(frame):
        level, frame = level + 1, frame.f_back
    warnings.warn(printable(message), stacklevel=level)


def is_library(frame: FrameType) -> bool:
    name = frame.f_globals.get("__name__", "")
    if (known := _LIBRARY_MODULES.get(name)) is None:
        known = _LIBRARY_MODULES[name] = name.partition(".")[0] in ("kcd", "torch", "contextlib")
    return known


@contextlib.contextmanager
def hooks(report: Callable[[str], None]) -> Iterator[Any]:
    """A kcd_hooks for one call, which lets Ctrl-C end it. Its warnings then go to `report`."""
    raised: list[BaseException] = []
    messages: list[bytes] = []
    watcher = _watch_signals(raised)
    next(watcher)
    warn = _Warn(lambda _user, message: messages.append(message))
    # Only the main thread handles signals. At exit, Python kills any other that calls back.
    on_main_thread = threading.current_thread() is threading.main_thread()
    interrupted = _Interrupted(watcher.send) if on_main_thread else _Interrupted()
    try:
        yield ctypes.byref(_Hooks(ctypes.sizeof(_Hooks), None, interrupted, warn))
    finally:
        if raised:
            raise raised[0] from None
    for message in messages:
        report(message.decode(errors="replace"))
