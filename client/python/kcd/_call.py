"""A kernel bound to one set of shapes, and what is needed to launch it again quickly."""

from __future__ import annotations

import ctypes
import logging
import numbers
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _library
from ._dlpack import View
from ._frameworks import Framework, Shape
from ._library import BIND_AGAIN, INTEGER, REAL, TENSOR, Error, Operand, library, must, take_error
from ._native import Allocator, Bound, Calls, Slot, native

Argument = View | int | float

_log = logging.getLogger("kcd.tuning")
_MOST_REMEMBERED = 1024
_MEMBERS = {TENSOR: "address", INTEGER: "integer", REAL: "real"}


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


class _Binding:
    def __init__(
        self, kernel: ctypes.c_void_p, device: int, operands: Any, warn: Callable[[str], None]
    ) -> None:
        kcd = library()
        self._free, self.handle = kcd.kcd_binding_free, ctypes.c_void_p()
        with _library.hooks(warn) as hooks:
            given = kernel, device, operands, len(operands), hooks
            must(kcd.kcd_bind(*given, ctypes.byref(self.handle)))

    def __del__(self) -> None:
        self._free(self.handle)

    def operands(self) -> list[Operand]:
        kcd = library()
        count = kcd.kcd_binding_operand_count(self.handle)
        operands = [Operand(ctypes.sizeof(Operand)) for _ in range(count)]
        for index, operand in enumerate(operands):
            must(kcd.kcd_binding_operand(self.handle, index, ctypes.byref(operand)))
        return operands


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


def _fail(error: int) -> None:
    again = library().kcd_error_code(error) == BIND_AGAIN
    failure = take_error(error)
    if not again:
        raise failure


class Call:
    """Immutable once made, so threads may share it.

    It is bound to all the `arguments`. At each launch, those in `passed` are the caller's operands,
    in that order. Those in `fresh` are allocated, as are outputs that are no arguments. The other
    operands keep their values.
    """

    def __init__(
        self,
        kernel: ctypes.c_void_p,
        arguments: Mapping[str, Argument],
        passed: Sequence[str],
        fresh: Mapping[str, Allocator],
        *,
        framework: Framework,
        device: int,
        warn: Callable[[str], None],
        tune: bool,
    ) -> None:
        kcd = library()
        operands = [_operand(name, argument) for name, argument in arguments.items()]
        array = (Operand * len(operands))(*operands)
        stream = framework.stream_getter(device)
        if framework.is_deterministic():
            kcd.kcd_kernel_ignore_tuning(kernel)
        failure = _tune(kernel, device, array, stream()) if tune else None
        # If the operands were at fault, this says so.
        binding = _Binding(kernel, device, array, warn)
        if failure:
            _library.warn_user(f"kcd cannot tune this kernel, so it runs untuned: {failure}")
        if configuration := kcd.kcd_binding_configuration(binding.handle):
            _log.info("kcd: runs a kernel as %s", configuration.decode())

        # The outputs that the caller must pass, because the framework has no allocator.
        self.missing: list[tuple[str, str, Shape]] = []
        positions = {name: position for position, name in enumerate(passed)}

        def slot_of(operand: Operand) -> Slot:
            name = operand.name.decode()
            slot, argument = Slot(operand.kind, bool(operand.written)), arguments.get(name)
            if operand.written and isinstance(argument, View) and not argument.writable:
                raise Error(f"output `{name}` is read-only; pass another tensor, or leave it out")
            if name in positions:
                return slot._replace(position=positions[name])
            if name in fresh:
                return slot._replace(allocator=fresh[name])
            if not operand.written:
                return slot._replace(constant=getattr(operand.value, _MEMBERS[operand.kind]))
            dtype = operand.dtype.decode()
            sizes, strides = (tuple(x[: operand.rank]) for x in (operand.sizes, operand.strides))
            allocator = framework.allocator(dtype, sizes, strides, device)
            if allocator is None:
                self.missing.append((name, dtype, sizes))
            return slot._replace(allocator=allocator)

        size = kcd.kcd_binding_workspace_bytes(binding.handle)
        bound = Bound(
            launch=ctypes.cast(kcd.kcd_launch, ctypes.c_void_p).value or 0,
            binding=binding.handle.value or 0,
            owner=binding,
            slots=tuple(map(slot_of, binding.operands())),
            workspace=framework.workspace(size, device) if size else None,
            stream=stream,
            mark_changed=framework.mark_changed,
            fail=_fail,
        )
        self._prepared = native().prepare(bound)

    def launch(self, operands: tuple[Any, ...], addresses: Sequence[int]) -> tuple[Any, ...] | None:
        """Gives the outputs, or None if the binding does not serve these addresses or numbers."""
        return native().launch(self._prepared, operands, tuple(addresses))

    def remember(self, calls: Calls, operands: tuple[Any, ...]) -> None:
        """So that `native().run` launches it for operands that are laid out as these."""
        if (key := native().key_of(operands)) is not None:
            if len(calls) >= _MOST_REMEMBERED:
                calls.clear()
            calls[key] = self._prepared
