"""The public functions, and the kernels that they return."""

from __future__ import annotations

import ctypes
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn

from . import _background, _library
from ._call import Argument, Call, as_number
from ._dlpack import View
from ._frameworks import common_device, empty_beside, framework_of
from ._library import Error, library, must, warn_user
from ._native import Calls, native

_ARTIFACT_MAGIC = b"\x89KCD"


class Kernel:
    """A compiled kernel, from `compile` or `load`. Threads may share it."""

    __module__ = "kcd"

    def __init__(
        self, handle: ctypes.c_void_p, warn: Callable[[str], None] = warn_user, tune: bool = False
    ) -> None:
        self._warn = warn
        self._tune = tune
        self._handle = handle
        self._free = library().kcd_kernel_free
        self._on_host = library().kcd_kernel_target(handle).startswith(b"host")
        self._run = native().run
        # By the operands' names.
        self._calls: dict[tuple[str, ...], Calls] = {}
        self._is_watched: Callable[[], bool] = bool

    def __del__(self) -> None:
        self._free(self._handle)

    def __reduce__(self) -> tuple[Any, ...]:
        # Copying the handle would free it twice.
        return _from_artifact, (self.artifact, self._tune)

    @property
    def artifact(self) -> bytes:
        """The contents of a file that `load` and kcdctl read."""
        size = ctypes.c_size_t()
        data = library().kcd_kernel_artifact(self._handle, ctypes.byref(size))
        return ctypes.string_at(data, size.value)

    def __call__(self, /, *unnamed: NoReturn, **operands: Any) -> Any:
        """Enqueues the kernel on the current stream, and returns its output or a tuple of them.

        Tensors and scalars go by name. An output that is not passed is allocated. New shapes are
        fine, and compile another variant only where this one cannot take them.
        """
        if unnamed:
            raise Error("pass a kernel's operands by name, as in kernel(x=x)")
        if self._is_watched():
            results = self._bind_and_launch(operands)
        else:
            results = self._launch((*operands,), (*operands.values(),))
        return results[0] if len(results) == 1 else results

    def _launch(self, names: tuple[str, ...], operands: tuple[Any, ...]) -> tuple[Any, ...]:
        """The package's own way to call it, once it knows that PyTorch need not see the launch."""
        calls = self._calls.get(names)
        if calls and (results := self._run(calls, operands)) is not None:
            return results
        return self._bind_and_launch(dict(zip(names, operands, strict=True)))

    def _bind_and_launch(self, operands: dict[str, Any]) -> tuple[Any, ...]:
        scalars = {name: as_number(name, operand) for name, operand in operands.items()}
        tensors = {name: operands[name] for name, number in scalars.items() if number is None}
        framework = framework_of(tensors, self._on_host)
        device = common_device(tensors, self._on_host) if tensors else framework.current_device()
        stream = framework.stream_getter(device)()
        arguments: dict[str, Argument] = {
            name: framework.view(name, operands[name], stream) if number is None else number
            for name, number in scalars.items()
        }
        names = (*operands,)
        call = Call(
            self._handle,
            arguments,
            names,
            {},
            framework=framework,
            device=device,
            warn=self._warn,
            tune=self._tune,
        )
        if call.missing:
            example = next(iter(tensors.values()), None)
            outputs = {each[0]: empty_beside(example, *each) for each in call.missing}
            return self._bind_and_launch(operands | outputs)
        addresses = [each.address if isinstance(each, View) else 0 for each in arguments.values()]
        results = call.launch((*(scalars | tensors).values(),), addresses)
        if results is None:
            raise Error("the allocator's memory is less aligned than the kernel needs", "INTERNAL")

        if not all(map(framework.owns, tensors.values())):
            # Another library could use or free its tensor on a stream that we do not know.
            if not self._on_host:
                check()
        elif tensors:
            self._is_watched = framework.is_watched or self._is_watched
            call.remember(self._calls.setdefault(names, {}), (*operands.values(),))
        return results


def _plain(value: Any, path: str) -> Any:
    """A request, or the part of it at `path`, in the types that JSON has."""
    # A scalar's `value` is a number even when its dtype is bool.
    if value is None or isinstance(value, str if path.endswith(".value") else str | bool):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, f"{path}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else json.dumps(float(value))
    if path.endswith(".dtype"):
        return getattr(value, "__name__", str(value))
    raise Error(
        f"{path.removeprefix('.')}: a {type(value).__name__} cannot be part of a request; use "
        "strings, numbers, lists and dicts"
    )


def _text_of(request: Mapping[str, Any]) -> bytes:
    """It names this thread's GPU, since the thread that compiles it may have another."""
    fields = _plain(request, "")
    if not fields.get("target") and (device := library().kcd_current_device()) >= 0:
        fields["target"] = f"cuda:{device}"
    return json.dumps(fields).encode()


def _from_request(text: bytes, warn: Callable[[str], None], tune: bool) -> Kernel:
    handle = ctypes.c_void_p()
    with _library.hooks(warn) as hooks:
        must(library().kcd_compile(_library.client(), text, len(text), hooks, ctypes.byref(handle)))
        return Kernel(handle, warn, tune)


def _from_artifact(artifact: bytes, tune: bool = False) -> Kernel:
    handle = ctypes.c_void_p()
    must(library().kcd_load(_library.client(), artifact, len(artifact), ctypes.byref(handle)))
    return Kernel(handle, tune=tune)


def compiler_for(
    request: Mapping[str, Any], warn: Callable[[str], None] = warn_user, tune: bool = False
) -> Callable[[], Kernel]:
    """What compiles the request as it is now, on any thread."""
    if not isinstance(request, Mapping):
        raise Error(f"a request is a dict, not a {type(request).__name__}; kcd.load() reads files")
    text = _text_of(request)

    def run() -> Kernel:
        try:
            return _from_request(text, warn, tune)
        except Error as error:
            # The user never saw the JSON, so a place in it would mislead.
            raise Error(re.sub(r"^line 1, column \d+: ", "", str(error)), error.code) from None

    return run


def prepare_tuning(request: Mapping[str, Any]) -> Future[None]:
    """Compiles its configurations in the background. Tuning itself will meet any error again."""
    text = _text_of(request)
    return _background.submit(
        lambda: must(library().kcd_prepare_tuning(_library.client(), text, len(text), None))
    )


def compile(request: Mapping[str, Any], *, tune: bool = False) -> Kernel:
    """Compiles a CompileKernelRequest, given as a dict in protobuf's JSON mapping.

    Without a "target" it is for the current GPU; "cuda:1" is that GPU, and "host" this CPU. A
    daemon is started if none is running. With `tune`, the first call on each class of shape times
    the kernel's configurations, unless that was done before, and keeps the fastest.
    """
    return compiler_for(request, tune=tune)()


def compile_async(request: Mapping[str, Any], *, tune: bool = False) -> Future[Kernel]:
    """As `compile`, but returns at once, so that many kernels can compile side by side.

    Python exits without waiting for those that are unfinished.
    """
    return _background.submit(compiler_for(request, tune=tune))


def load(path: str | os.PathLike[str], *, tune: bool = False) -> Kernel:
    """Reads an artifact file, or compiles a .json or .textproto request file."""
    contents = Path(path).read_bytes()
    try:
        if contents.startswith(_ARTIFACT_MAGIC) or Path(path).suffix == ".kcd":
            return _from_artifact(contents, tune)
        return _from_request(contents, warn_user, tune)
    except Error as error:
        raise Error(f"{os.fspath(path)}: {error}", error.code) from None


def check() -> None:
    """Waits for the GPUs, and raises Error if a kernel met a bad index or divided an integer by 0.

    Without this, the next call of any kernel on that GPU raises it.
    """
    must(library().kcd_check())
