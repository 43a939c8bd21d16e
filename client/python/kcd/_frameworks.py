"""What a call needs of the library that its tensors come from. None is imported here."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable, Hashable
from typing import Any

from . import _dlpack
from ._dlpack import View
from ._library import Error
from ._native import Allocator, native

Shape = tuple[int, ...]

_HUGE_PAGE = 2 << 20


class Framework:
    """Any library that speaks DLPack."""

    # Says whether the library may now do more for an operator than run it, if it ever does. `view`
    # then decides whether a launch can go ahead.
    is_watched: Callable[[], bool] | None = None

    def owns(self, tensor: Any) -> bool:
        """Whether work on this framework's stream is in order with the tensor's other uses."""
        return False

    def view(self, name: str, tensor: Any, stream: int) -> View:
        return _dlpack.view(name, tensor, stream)

    def current_device(self) -> int:
        return -1

    def stream_getter(self, device: int) -> Callable[[], int]:
        return lambda: 0

    def allocator(self, dtype: str, sizes: Shape, strides: Shape, device: int) -> Allocator | None:
        """None if the library cannot be asked for a layout."""
        return None

    def workspace(self, size: int, device: int) -> Allocator | None:
        """None leaves it to the launch."""
        return self.allocator("uint8", (size,), (1,), device)

    def mark_changed(self, tensor: Any) -> None:
        """Tells the library that a tensor of the caller's was written."""

    def is_deterministic(self) -> bool:
        """Whether the library has been told that every run must give the same bits."""
        return False


def empty_beside(example: Any, name: str, dtype: str, sizes: Shape) -> Any:
    """An output from the example's library, through the array API."""
    namespace: Any = getattr(example, "__array_namespace__", lambda: None)()
    if not hasattr(namespace, dtype):
        raise Error(f"kcd cannot make the {dtype} output `{name}` in this library; pass it by name")
    return namespace.empty(sizes, dtype=getattr(namespace, dtype), device=example.device)


def register_torch(torch: Any) -> None:
    for kind in (torch.Tensor, torch.nn.Parameter):
        native().register(kind, torch.Tensor.__dlpack_c_exchange_api__)


class Torch(Framework):
    def __init__(self, torch: Any) -> None:
        from . import _attachments

        self._torch = torch
        self._attachments = _attachments
        self.is_watched = _attachments.is_watched
        register_torch(torch)

    def owns(self, tensor: Any) -> bool:
        return isinstance(tensor, self._torch.Tensor)

    def view(self, name: str, tensor: Any, stream: int) -> View:
        if not self.owns(tensor):
            return super().view(name, tensor, stream)
        self._attachments.refuse_watchers()
        self._attachments.require_memory(name, tensor)
        self._attachments.refuse_tangent(f"tensor `{name}`", tensor)
        if tensor.is_neg():
            raise Error(f"tensor `{name}` is negated lazily; pass {name}.resolve_neg()")
        dtype = str(tensor.dtype).removeprefix("torch.")
        return View(tensor.data_ptr(), dtype, tuple(tensor.shape), tensor.stride())

    def current_device(self) -> int:
        return int(self._torch.cuda.current_device())

    def stream_getter(self, device: int) -> Callable[[], int]:
        # The public function makes a Stream object, which costs as much as a launch.
        return functools.partial(self._torch._C._cuda_getCurrentRawStream, device)

    def allocator(self, dtype: str, sizes: Shape, strides: Shape, device: int) -> Allocator:
        torch, element = self._torch, getattr(self._torch, dtype)
        # PyTorch's own compiled code allocates so. It knows only the current device.
        quick, current = torch._C._dynamo.guards._empty_strided_cuda, torch._C._cuda_getDevice
        place = torch.device("cuda", device)

        def allocate() -> tuple[Any, int]:
            if current() == device:
                tensor = quick(sizes, strides, element)
            else:
                tensor = torch.empty_strided(sizes, strides, dtype=element, device=place)
            return tensor, tensor.data_ptr()

        return allocate

    def is_deterministic(self) -> bool:
        return bool(self._torch.are_deterministic_algorithms_enabled())

    def mark_changed(self, tensor: Any) -> None:
        # Autograd then refuses to use the old value in a backward pass.
        if self.owns(tensor) and not tensor.is_inference():
            self._torch.autograd.graph.increment_version(tensor)


def _strides_of(name: str, array: Any) -> Shape:
    if any(stride % array.itemsize for stride in array.strides):
        raise Error(f"tensor `{name}` has strides that are not whole elements; pass a copy")
    return tuple(stride // array.itemsize for stride in array.strides)


def _read_cupy(array: Any) -> tuple[int, Hashable]:
    data = array.data
    return data.ptr, (array.dtype, array.shape, array.strides, data.device_id)


class CuPy(Framework):
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        native().register(cupy.ndarray, _read_cupy)

    def owns(self, tensor: Any) -> bool:
        return isinstance(tensor, self._cupy.ndarray)

    def view(self, name: str, tensor: Any, stream: int) -> View:
        if not self.owns(tensor):
            return super().view(name, tensor, stream)
        return View(tensor.data.ptr, str(tensor.dtype), tensor.shape, _strides_of(name, tensor))

    def current_device(self) -> int:
        return int(self._cupy.cuda.Device().id)

    def stream_getter(self, device: int) -> Callable[[], int]:
        def current() -> int:
            with self._cupy.cuda.Device(device):
                return int(self._cupy.cuda.get_current_stream().ptr)

        return current

    def allocator(self, dtype: str, sizes: Shape, strides: Shape, device: int) -> Allocator:
        cupy = self._cupy
        try:
            element = cupy.dtype(dtype)
        except TypeError:
            raise Error(f"CuPy has no {dtype} for an output; cast() it to another dtype") from None
        last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        extent = (last + 1) * element.itemsize if all(sizes) else 0
        byte_strides = tuple(stride * element.itemsize for stride in strides)

        def allocate() -> tuple[Any, int]:
            with cupy.cuda.Device(device):
                if extent:
                    array = cupy.ndarray(sizes, element, cupy.cuda.alloc(extent), byte_strides)
                else:
                    array = cupy.empty(sizes, element)
            return array, array.data.ptr

        return allocate


class OnHost(Framework):
    """Any library that speaks DLPack, for a kernel that runs on the CPU and so has no stream."""

    def view(self, name: str, tensor: Any, stream: int) -> View:
        return _dlpack.view(name, tensor, None)

    def current_device(self) -> int:
        return -1

    def stream_getter(self, device: int) -> Callable[[], int]:
        return lambda: 0

    def workspace(self, size: int, device: int) -> None:
        return None


def _on_huge_pages(allocator: Allocator, size: int) -> Allocator:
    """The first touch of a small page costs more than most kernels' work on it. NumPy asks for huge
    ones by itself, and PyTorch does not."""
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def allocate() -> tuple[Any, int]:
        tensor, address = allocator()
        skipped = -address % _HUGE_PAGE
        advise(address + skipped, (size - skipped) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
        return tensor, address

    return allocate


class TorchOnHost(Torch, OnHost):
    current_device = OnHost.current_device
    stream_getter = OnHost.stream_getter

    def allocator(self, dtype: str, sizes: Shape, strides: Shape, device: int) -> Allocator:
        element = getattr(self._torch, dtype)
        empty = self._torch._C._dynamo.guards._empty_strided_cpu

        def allocate() -> tuple[Any, int]:
            tensor = empty(sizes, strides, element)
            return tensor, tensor.data_ptr()

        size = math.prod(sizes) * element.itemsize
        return allocate if size < 2 * _HUGE_PAGE else _on_huge_pages(allocate, size)


def _read_numpy(array: Any) -> tuple[int, Hashable]:
    address, read_only = array.__array_interface__["data"]
    return address, (array.dtype, array.shape, array.strides, read_only)


class NumPy(OnHost):
    def __init__(self, numpy: Any) -> None:
        self._numpy = numpy
        native().register(numpy.ndarray, _read_numpy)

    def owns(self, tensor: Any) -> bool:
        return isinstance(tensor, self._numpy.ndarray)

    def view(self, name: str, tensor: Any, stream: int) -> View:
        if not self.owns(tensor):
            return super().view(name, tensor, stream)
        if hasattr(tensor, "mask"):
            raise Error(f"tensor `{name}` is masked, which kcd would ignore; pass {name}.filled()")
        if not tensor.dtype.isnative:
            raise Error(
                f"tensor `{name}` has the other byte order; "
                f'pass {name}.astype({name}.dtype.newbyteorder("="))'
            )
        address, read_only = tensor.__array_interface__["data"]
        strides = _strides_of(name, tensor)
        return View(address, tensor.dtype.name, tensor.shape, strides, writable=not read_only)

    def allocator(self, dtype: str, sizes: Shape, strides: Shape, device: int) -> Allocator:
        ndarray = self._numpy.ndarray
        try:
            element = self._numpy.dtype(dtype)
        except TypeError:
            raise Error(f"NumPy has no {dtype} for an output; cast() it to another dtype") from None
        byte_strides = [stride * element.itemsize for stride in strides] if all(sizes) else None

        def allocate() -> tuple[Any, int]:
            array = ndarray(sizes, element, strides=byte_strides or None)
            return array, array.__array_interface__["data"][0]

        return allocate


def _imported(on_host: bool) -> list[Framework]:
    kinds: tuple[tuple[str, Callable[[Any], Framework]], ...] = (
        (("torch", TorchOnHost), ("numpy", NumPy))
        if on_host
        else (("torch", Torch), ("cupy", CuPy))
    )
    return [kind(module) for name, kind in kinds if (module := sys.modules.get(name))]


def framework_of(tensors: dict[str, Any], on_host: bool) -> Framework:
    """The first tensor's framework, whose stream and allocator a call uses."""
    first = next(iter(tensors.values()), None)
    owners = (each for each in _imported(on_host) if first is None or each.owns(first))
    return next(owners, OnHost() if on_host else Framework())


def _place_of(tensor: Any) -> int | str:
    if (torch := sys.modules.get("torch")) and isinstance(tensor, torch.Tensor):
        if tensor.is_cuda:
            return int(tensor.get_device())
        return "the CPU" if tensor.is_cpu else str(tensor.device)
    return _dlpack.device_of(tensor)


def _words_for(place: int | str) -> str:
    return f"cuda:{place}" if isinstance(place, int) else place


def common_device(tensors: dict[str, Any], on_host: bool) -> int:
    """The ordinal of the GPU that all the tensors, one or more, are on; or -1 for the host."""
    places = {name: _place_of(tensor) for name, tensor in tensors.items()}
    if on_host:
        for name, place in places.items():
            if place != "the CPU":
                raise Error(
                    f"tensor `{name}` is on {_words_for(place)} but the kernel is for the host; "
                    "move it with .cpu(), or compile with no target"
                )
        return -1
    on_gpu = [(name, place) for name, place in places.items() if isinstance(place, int)]
    for name, place in places.items():
        if not on_gpu:
            raise Error(
                f'tensor `{name}` is on {place}; move it to a GPU, as with .to("cuda"), or '
                'compile for the target "host"'
            )
        first, device = on_gpu[0]
        if place != device:
            raise Error(
                f"tensor `{name}` is on {_words_for(place)} but `{first}` is on cuda:{device}; "
                f'move it with .to("cuda:{device}")'
            )
    return on_gpu[0][1]
