"""What PyTorch attaches to a call or a tensor, which a launch on bare addresses would pass by.

This module imports PyTorch, so the rest of the package imports it only once it has met a tensor.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

from ._library import Error

_ORDINARY = frozenset((Tensor, torch.nn.Parameter))
_NO_FUNCTION = torch._C._disabled_torch_function_impl

_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_function_mode_stack: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_is_jit_tracing = torch._C._is_tracing
is_transforming = torch._C._are_functorch_transforms_active
_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
is_profiling = torch._C._autograd._profiler_enabled


class OwnMode(TorchFunctionMode):
    """A mode of kcd's, which changes no result."""


def under_dispatch_mode() -> bool:
    """Whether something, such as make_fx, must see each operator. It can see a custom one."""
    return bool(_dispatch_modes() or _is_included(_PRE_DISPATCH))


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether PyTorch may do more for an operator on ordinary tensors than run it."""
    # Every call asks this, so it makes no calls in Python.
    return bool(
        forward_ad._current_level >= 0
        or _dispatch_modes()
        or _is_included(_PRE_DISPATCH)
        or is_transforming()
        or _is_jit_tracing()
    )


def under_function_mode() -> bool:
    """But for `with torch.device(...)`, which only places new tensors, and kcd's own."""
    return _function_modes() > 0 and not all(
        isinstance(mode, DeviceContext | OwnMode) for mode in _function_mode_stack()
    )


def default_device() -> torch.device | None:
    """That of `with torch.device(...)` or torch.set_default_device."""
    if not _function_modes():
        return None
    modes = reversed(_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)


def may_run_again() -> bool:
    """Whether there are hooks on saved tensors, as in both runs of a checkpoint."""
    return bool(_saved_tensors_hooks(False))


@contextlib.contextmanager
def unwatched(*, keep_fake: bool = False) -> Iterator[None]:
    """Hides a tracer's own work from the dispatch modes, and from the hooks on saved tensors.

    A graph would keep it as dead nodes. Worse, a checkpoint pairs the operators and the saved
    tensors of two runs by counting them, so work that only one run does would shift all the rest.
    """
    fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) if keep_fake else None
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        if fake:
            stack.enter_context(fake)
        if may_run_again():
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
            )
        yield


def any_subclass(values: Iterable[Any]) -> bool:
    """Whether a tensor among them, or in their lists, has a class that takes part in operators."""
    for each in values:
        kind = type(each)
        if kind in _ORDINARY:
            continue
        if kind is list or kind is tuple:
            if any_subclass(each):
                return True
        elif isinstance(each, Tensor) and (
            kind.__torch_function__ is not _NO_FUNCTION or _redefines_dispatch(kind)
        ):
            return True
    return False


def _redefines_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _redefines_functions(kind: Any) -> bool:
    """Tensor's own __torch_function__ only gives results the subclass's type."""
    own = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    return own is not _NO_FUNCTION and own is not vars(Tensor)["__torch_function__"].__func__


def profiled(name: str, tensors: Iterable[Any]) -> Any:
    """The context of an event like an operator's, for a call that passes the dispatcher by."""
    shown = [each for each in tensors if isinstance(each, Tensor)]
    return torch._C._profiler._RecordFunctionFast(name, shown)


def refuse_jit_trace(what: str) -> None:
    if _is_jit_tracing():
        raise Error(f"torch.jit.trace cannot record {what}; use torch.compile")


def refuse_watchers() -> None:
    """Before a launch."""
    if is_transforming():
        raise Error(
            "a kernel cannot run under vmap, grad or another transform of torch.func; put the "
            "mapped dimension in the batch, and take gradients with torch.autograd"
        )
    refuse_jit_trace("a kernel")
    if under_dispatch_mode():
        raise Error(
            "a dispatch mode is active, as under make_fx or FakeTensorMode, and would not see this "
            "kernel; call it outside the mode, or from a torch.library.custom_op"
        )


def refuse_tangent(what: str, tensor: Tensor) -> None:
    unpack: Any = forward_ad.unpack_dual
    if may_have_tangents() and unpack(tensor).tangent is not None:
        raise Error(
            f"{what} has a forward-mode tangent, which kcd cannot carry; use reverse mode, or pass "
            "its primal"
        )


def _extent(tensor: Tensor) -> int:
    """How many elements lie from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def _has_address(tensor: Tensor) -> bool:
    try:
        return tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        return False


def require_memory(name: str, tensor: Tensor) -> None:
    """Raises Error unless the tensor's elements are what its address and strides lead to."""
    kind = type(tensor)
    if kind not in _ORDINARY and (
        _redefines_dispatch(kind)
        or (_redefines_functions(kind) and torch._C._is_torch_function_enabled())
    ):
        raise Error(
            f"tensor `{name}` is a {kind.__name__}, whose operators kcd would pass by; pass the "
            "plain tensor that holds its elements"
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Error(f"tensor `{name}` is sparse or nested; pass a dense one")
    if tensor._is_zerotensor():
        raise Error(f"tensor `{name}` is a lazy zero, which has no memory; pass {name}.clone()")
    if not (extent := _extent(tensor)):
        return
    if not _has_address(tensor):
        raise Error(
            f"tensor `{name}` has no memory: its storage was freed, or it only stands for a "
            "tensor; pass one that holds its elements"
        )
    held = tensor.untyped_storage().nbytes()
    if held < (needed := (int(tensor.storage_offset()) + extent) * tensor.element_size()):
        raise Error(
            f"tensor `{name}` needs {needed} bytes, but its storage was resized to {held}; pass "
            "one that holds its elements"
        )
