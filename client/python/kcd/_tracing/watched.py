"""Calls a fused function while PyTorch watches: as one operator if that gains, and else unfused.

It gains under what only records operators, which are make_fx, torch.export and selective
checkpointing. Any other watcher may change what the function's own operators do.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

from .._attachments import any_subclass, is_transforming, may_have_tangents, unwatched
from .._library import Error
from .fused import Fused, device_among
from .fused_operator import run_as_operator
from .fusion import Fusion
from .terms import Name
from .trace import Kind
from .values import Value

_CHECKPOINTING = (_CachingTorchDispatchMode, _CachedTorchDispatchMode)


def _is_only_recorded() -> bool:
    if may_have_tangents() or is_transforming():
        return False
    # A compiler's own tracing is there to fuse the function's operators with their neighbours.
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        return False
    function_modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    if not all(type(mode).__module__.startswith("torch.") for mode in function_modes):
        return False
    # Other dispatch modes do not count, since a checkpoint must run alike with and without them.
    modes = _get_current_dispatch_mode_stack()
    return get_proxy_mode() is not None or any(isinstance(x, _CHECKPOINTING) for x in modes)


def _is_plain(operand: Any) -> bool:
    """A Value belongs to another function's trace, which this function then joins."""
    is_subclass = any_subclass((operand,)) and not isinstance(operand, FakeTensor)
    return not is_subclass and type(operand) is not Value


def _has_symbols(operands: Sequence[Any]) -> bool:
    """The trace writes sizes into its text, so it would fix those of a graph of dynamic shapes."""
    mode = detect_fake_mode(operands)
    return bool(mode and mode.shape_env and mode.shape_env.var_to_range)


class _WatchedFusion(Fusion):
    """It hides the tensors on which it works out dtypes, and notes what the operator must know."""

    def __init__(self, device: torch.device, *, views_early: bool) -> None:
        super().__init__(device, views_early=views_early)
        self.results: list[Kind] = []
        # Whether it takes a view or a copy, after which an input's layout says nothing of a result.
        self.rearranges = False

    def _kind_from(self, origin: Any) -> Kind:
        with unwatched():
            return super()._kind_from(origin)

    def infer(self, function: Callable[..., Any], args: Any, kwargs: Any = None) -> Kind:
        with unwatched():
            return super().infer(function, args, kwargs)

    def slot(self, tensor: Tensor) -> Name:
        if not _is_plain(tensor):
            raise Error("the operator takes no subclass of Tensor")
        return super().slot(tensor)

    def view(self, *args: Any, **kwargs: Any) -> Any:
        self.rearranges = True
        return super().view(*args, **kwargs)

    def postpone(self, *_: Any) -> None:
        """The operator must hold all of the function."""

    def in_pytorch(self, function: Callable[..., Tensor], operands: Sequence[Value]) -> Any:
        raise Error("the operator cannot stop for one of PyTorch's")

    def _result(self, function: Any, value: Any) -> Value:
        result = super()._result(function, value)
        self.results.append(self.kind(result))
        return result


def run_watched(fused: Fused, args: Any, kwargs: Mapping[str, Any]) -> Any:
    operands = tree_leaves((args, kwargs))
    if not _is_only_recorded() or not all(map(_is_plain, operands)) or _has_symbols(operands):
        return fused.function(*args, **kwargs)
    device = device_among((*args, *kwargs.values()))
    # A graph's slices are fixed, but those under a checkpoint may move at every step.
    trace = _WatchedFusion(device, views_early=get_proxy_mode() is None)
    try:
        found = fused.plan_for(args, kwargs, trace)
    except Error:
        # PyTorch's own operators are as right, and it reports what is wrong with the call itself.
        found = None
    # A graph may be differentiated later, whatever its inputs require now.
    if found is None or trace.needs_autograd:
        return fused.function(*args, **kwargs)
    plan, holder = found
    models = () if trace.rearranges else trace.tensors
    results = run_as_operator(plan, trace.tensors, trace.numbers, trace.results, models)
    return holder(results) if holder else results[0]
