"""A kernel bound to one set of shapes, and what is needed to launch it again quickly."""

from __future__ import annotations

import ctypes
import logging
import numbers
import struct
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from . import _library
from ._dlpack import View
from ._frameworks import Allocator, Framework, Shape
from ._library import BIND_AGAIN, INTEGER, REAL, TENSOR, Error, Operand, library, must, take_error

Argument = View | int | float

_log = logging.getLogger("kcd.tuning")


class BindAgain(Exception):
    """The call's binding does not serve these addresses or numbers."""


def as_number(name: str, value: Any) -> int | float | None:
    """A Python or NumPy number as a plain one, or None for a tensor."""
    if isinstance(value, numbers.Integral) or type(value).__name__ in ("bool", "bool_"):
        if abs(int(value)) > sys.float_info.max:
            raise Error(f"`{name}` is too large for any dtype")
        # Only a float scalar can take an integer this large.
        return int(value) if -(2**63) <= int(value) < 2**63 else float(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if hasattr(value, "__dlpack_device__"):
        return None
    raise Error(f"`{name}` is a {type(value).__name__}; pass a tensor or a number")


def _operand(name: str, argument: Argument) -> Operand:
    operand = Operand(ctypes.sizeof(Operand), name.encode())
    if isinstance(argument, View):
        array = ctypes.c_int64 * len(argument.sizes)
        operand.kind, operand.value.address = TENSOR, argument.address
        operand.dtype, operand.rank = argument.dtype.encode(), len(argument.sizes)
        operand.sizes = array(*argument.sizes)
        if argument.strides is not None:
            operand.strides = array(*argument.strides)
    elif isinstance(argument, int):
        operand.kind, operand.value.integer = INTEGER, argument
    else:
        operand.kind, operand.value.real = REAL, argument
    return operand


def _bind(
    kernel: ctypes.c_void_p, device: int, operands: Any, warn: Callable[[str], None]
) -> ctypes.c_void_p:
    kcd, binding = library(), ctypes.c_void_p()
    try:
        with _library.hooks(warn) as hooks:
            must(
                kcd.kcd_bind(kernel, device, operands, len(operands), hooks, ctypes.byref(binding))
            )
    except BaseException:
        kcd.kcd_binding_free(binding)
        raise
    return binding


def _tune(kernel: ctypes.c_void_p, device: int, operands: Any, stream: int) -> Error | None:
    """Gives any failure that leaves the kernel fit to run."""
    kcd, timed, began = library(), ctypes.c_size_t(), time.monotonic()
    try:
        with _library.hooks(_library.warn_user) as hooks:
            arguments = kernel, device, operands, len(operands), stream, hooks
            must(kcd.kcd_tune(_library.client(), *arguments, ctypes.byref(timed)))
    except Error as error:
        if error.code in ("FAULT", "CANCELLED"):
            raise
        return error
    if timed.value:
        seconds = time.monotonic() - began
        _log.info("kcd: timed %d configurations in %.2f s", timed.value, seconds)
    return None


class Call:
    """Immutable once made, so threads may share it."""

    _binding = None

    def __init__(
        self,
        kernel: ctypes.c_void_p,
        arguments: dict[str, Argument],
        framework: Framework,
        device: int,
        warn: Callable[[str], None],
        tune: bool = False,
    ) -> None:
        kcd = library()
        operands = [_operand(name, argument) for name, argument in arguments.items()]
        array = (Operand * len(operands))(*operands)
        self._stream = framework.stream_getter(device)
        if framework.is_deterministic():
            kcd.kcd_kernel_ignore_tuning(kernel)
        failure = _tune(kernel, device, array, self._stream()) if tune else None
        # If the operands were at fault, this says so.
        binding = _bind(kernel, device, array, warn)
        self._free, self._binding = kcd.kcd_binding_free, binding
        if failure:
            _library.warn_user(f"kcd cannot tune this kernel, so it runs untuned: {failure}")
        if configuration := kcd.kcd_binding_configuration(binding):
            _log.info("kcd: runs a kernel as %s", configuration.decode())

        self._launch = kcd.kcd_launch
        self._framework = framework
        size = kcd.kcd_binding_workspace_bytes(binding)
        self._workspace = framework.workspace(size, device) if size else None

        # What `run` takes for the arguments that were bound.
        self.values: list[int | float] = [0] * len(arguments)
        # The outputs that the caller must pass, because the framework has no allocator.
        self.missing: list[tuple[str, str, Shape]] = []
        # Each output's name, and its allocator unless it is passed.
        self._outputs: list[tuple[str, Allocator | None]] = []
        self._defaults: list[int | float] = []
        # Where each operand is among: the arguments, the new outputs, and the default scalars.
        self._order: list[int] = []
        codes = "="
        positions = {name: position for position, name in enumerate(arguments)}
        for index in range(kcd.kcd_binding_operand_count(binding)):
            operand = Operand(ctypes.sizeof(Operand))
            must(kcd.kcd_binding_operand(binding, index, ctypes.byref(operand)))
            name = operand.name.decode()
            member, code = (("address", "Q"), ("integer", "q"), ("real", "d"))[operand.kind]
            codes += code
            if name in arguments:
                self.values[positions[name]] = getattr(operand.value, member)
            elif operand.kind != TENSOR:
                self._defaults.append(getattr(operand.value, member))
            self._order.append(positions.setdefault(name, len(positions)))
            if operand.written:
                self._add_output(name, operand, arguments.get(name), device)
        self._pack = struct.Struct(codes).pack

    def _add_output(
        self, name: str, operand: Operand, passed: Argument | None, device: int
    ) -> None:
        allocator = None
        if passed is None:
            dtype = operand.dtype.decode()
            sizes, strides = (
                tuple(each[: operand.rank]) for each in (operand.sizes, operand.strides)
            )
            allocator = self._framework.allocator(dtype, sizes, strides, device)
            if allocator is None:
                self.missing.append((name, dtype, sizes))
        elif isinstance(passed, View) and not passed.writable:
            raise Error(f"output `{name}` is read-only; pass another tensor, or leave it out")
        self._outputs.append((name, allocator))

    def __del__(self) -> None:
        if self._binding:
            self._free(self._binding)

    def run(self, values: Sequence[int | float], operands: dict[str, Any]) -> Any:
        """`values` are the operands' addresses and numbers. Every microsecond here shows."""
        results = []
        values = [*values]
        for name, allocate in self._outputs:
            if allocate:
                tensor, address = allocate()
                values.append(address)
            else:
                tensor = operands[name]
                self._framework.mark_changed(tensor)
            results.append(tensor)
        values += self._defaults
        try:
            packed = self._pack(*map(values.__getitem__, self._order))
        except struct.error:
            raise BindAgain from None
        # The allocator reuses the workspace only for work that comes later on this stream.
        _keep, workspace = self._workspace() if self._workspace else (None, None)
        if error := self._launch(self._binding, packed, workspace, self._stream()):
            again = library().kcd_error_code(error) == BIND_AGAIN
            failure = take_error(error)
            raise BindAgain(str(failure)) if again else failure
        return results[0] if len(results) == 1 else tuple(results)
