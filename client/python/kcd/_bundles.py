"""Saving what a process used, and running from it. The declarations mirror kcd/bundle.h."""

from __future__ import annotations

import ctypes
import os

from . import _library
from ._library import Error, library, must


class _LoadOptions(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("only", ctypes.c_int32),
        ("trust_host_code", ctypes.c_int32),
    )


def _call(name: str, path: str | os.PathLike[str], argument: object) -> int:
    if not isinstance(path, str | os.PathLike) or b"\0" in os.fsencode(path):
        raise Error(f"pass a bundle's path as a str or a Path, not {path!r:.60}")
    function = getattr(library(), name)
    function.restype = ctypes.c_void_p
    artifacts = ctypes.c_size_t()
    must(function(os.fsencode(path), argument, ctypes.byref(artifacts)))
    return artifacts.value


def save_artifacts(path: str | os.PathLike[str]) -> int:
    """Writes a bundle of every kernel variant and tuning result that this process has used.

    Call it after the program has met its inputs, backward passes included. It returns the number
    of artifacts.
    """
    with _library.hooks(lambda _: None) as hooks:
        return _call("kcd_save_artifacts", path, hooks)


def load_artifacts(
    path: str | os.PathLike[str], *, only: bool = False, trust_host_code: bool = False
) -> int:
    """Serves kernels from a bundle from now on, and returns the number of its artifacts.

    With `only`, no daemon is asked any more, and a kernel that is missing raises Error with the
    code "NOT_FOUND". Kernels for a CPU are native code, and need `trust_host_code`.
    """
    for name, value in (("only", only), ("trust_host_code", trust_host_code)):
        if not isinstance(value, bool):
            raise Error(f"`{name}` is {value!r}; pass True or False")
    options = _LoadOptions(ctypes.sizeof(_LoadOptions), only, trust_host_code)
    return _call("kcd_load_artifacts", path, ctypes.byref(options))
