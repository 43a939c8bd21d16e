"""The warm path, which is in C++: this loads and declares client/python/native."""

from __future__ import annotations

import ctypes
import enum
import functools
import importlib.util
import os
import sysconfig
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple, NewType, Protocol, cast

from ._library import Error, library

_INTERFACE = 1

# Makes a tensor, and gives its address too.
Allocator = Callable[[], tuple[Any, int]]
Prepared = NewType("Prepared", object)
# The launches that are remembered, by the `key_of` their operands.
Calls = dict[Hashable, Prepared]


class Slot(NamedTuple):
    """One of a binding's operands. It comes from one of the last three fields."""

    # TENSOR, INTEGER or REAL.
    kind: int
    # Whether it is among the launch's results.
    written: bool
    # Its place among the caller's operands.
    position: int | None = None
    allocator: Allocator | None = None
    constant: float | None = None


class Bound(NamedTuple):
    """All that a launch needs."""

    # The addresses of kcd_launch and of a kcd_binding, and what keeps the second alive.
    launch: int
    binding: int
    owner: object
    slots: tuple[Slot, ...]
    workspace: Allocator | None
    stream: Callable[[], int]
    # Is told of each tensor of the caller's that is written.
    mark_changed: Callable[[Any], None]
    # Takes a kcd_error, and raises it unless it only asks for another binding.
    fail: Callable[[int], None]


class Access(enum.IntEnum):
    # source[argument]
    ITEM = 0
    # getattr(source, argument)
    ATTRIBUTE = 1
    # argument(source)
    APPLY = 2
    # argument()
    CALL = 3


class Check(enum.IntEnum):
    """IS, TYPE and NEW expect a weak reference, since a class may hold on to tensors."""

    NOTHING = 0
    IS = 1
    EQUALS = 2
    # Its type is exactly the one expected.
    TYPE = 3
    # As TYPE, and no other step with this check fetches the same object.
    NEW = 4
    # It is what the step with the expected number fetched.
    SEEN = 5
    # It goes into the key. It must be None, a bool, an int, a float, a tensor that no other leaf
    # is, or of a type in the expected set.
    LEAF = 6
    # It holds none of the keys in the expected tuple.
    LACKS = 7


class Step(NamedTuple):
    """Fetches one object from an earlier one. The root has number 0, and the first step 1."""

    source: int
    access: Access
    argument: Any
    check: Check
    expected: Any


class Native(Protocol):
    INTERFACE: int

    def register(self, kind: type, reader: Any, /) -> None:
        """Lets calls on this type be remembered. operands.h says what a reader is."""

    def prepare(self, bound: Bound, /) -> Prepared: ...

    def launch(
        self, prepared: Prepared, operands: tuple[Any, ...], addresses: tuple[int, ...], /
    ) -> tuple[Any, ...] | None:
        """Gives the outputs, or None if the binding does not serve these addresses or numbers."""

    def key_of(self, operands: tuple[Any, ...], /) -> Hashable | None:
        """All about them that a binding depends on, or None if that cannot be read quickly."""

    def run(self, calls: Calls, operands: tuple[Any, ...], /) -> tuple[Any, ...] | None:
        """Launches the call that is remembered for such operands. None means that it did not."""

    def snapshot(
        self, steps: tuple[Step, ...], root: Any, /
    ) -> tuple[Hashable, tuple[Any, ...]] | None:
        """The key and the tensors among the leaves, or None if a step or its check fails."""

    def distinct(self, steps: tuple[Step, ...], root: Any, /) -> tuple[Any, ...] | None:
        """The tensors among the leaves, and the objects whose check is NEW."""


def _folder_of_libkcd() -> Path:
    # A Dl_info is four pointers, of which the first is to the file's name.
    info = (ctypes.c_char_p * 4)()
    ctypes.CDLL(None).dladdr(library().kcd_launch, info)
    return Path(os.fsdecode(info[0] or b"")).resolve().parent


@functools.cache
def native() -> Native:
    is_free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")
    suffix = sysconfig.get_config_var("EXT_SUFFIX") if is_free_threaded else ".so"
    path = _folder_of_libkcd() / "kcd" / f"python{suffix}"
    spec = importlib.util.spec_from_file_location("kcd_native", path)
    assert spec
    try:
        module = cast(Native, importlib.util.module_from_spec(spec))
    except ImportError as error:
        raise Error(
            f"cannot load the part of libkcd for Python ({error}); copy the folder `kcd` along "
            "with libkcd, or build it for this Python with `pip install .` in kcd's source",
            "FAILED_PRECONDITION",
        ) from None
    if module.INTERFACE != _INTERFACE:
        raise Error(
            f"{path} is from another version of kcd than this package; install the two together",
            "FAILED_PRECONDITION",
        )
    return module
