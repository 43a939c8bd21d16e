"""Adds the casts that autocast would, which happen below the level at which kcd traces.

Which operators it casts, and to what, differs between devices and between versions of PyTorch. So
PyTorch is asked, with tensors that have no memory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled

from .._attachments import unwatched
from .casts import NARROW, cast, symbolic, trace_of
from .sources import refusal
from .values import Value

_ELIGIBLE = (*NARROW, torch.float32)

# The dtype that autocast gives a call's tensors, or None if it leaves them alone.
_verdicts: dict[Hashable, torch.dtype | None] = {}


def autocast_state() -> Hashable:
    """All of autocast's settings that a trace can depend on."""
    return _is_any_autocast_enabled() and tuple(
        torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each)
        for each in ("cpu", "cuda")
    )


def honouring_autocast(
    function: Callable[..., Any], operation: Callable[..., Any]
) -> Callable[..., Any]:
    """`operation` traces what PyTorch's `function` does when autocast is off."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        if not _is_any_autocast_enabled():
            return operation(*args, **kwargs) if kwargs else operation(*args)
        operands = [*args, *kwargs.values()]
        trace = trace_of(operands)
        device = trace.device.type
        if not (trace.follows_autocast and torch.is_autocast_enabled(device)):
            return operation(*args, **kwargs)
        if any(map(_is_eligible, operands)) and (dtype := _verdict(function, args, kwargs, device)):
            operands = [cast(symbolic(trace, x), dtype) if _is_eligible(x) else x for x in operands]
        named = dict(zip(kwargs, operands[len(args) :], strict=True))
        return operation(*operands[: len(args)], **named)

    return apply


def _is_eligible(operand: Any) -> bool:
    return isinstance(operand, Value | torch.Tensor) and operand.dtype in _ELIGIBLE


def _summary(operand: Any) -> object:
    if isinstance(operand, Value | torch.Tensor):
        return operand.dtype, operand.ndim > 0
    return operand if isinstance(operand, torch.dtype) else type(operand)


def _verdict(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], device: str
) -> torch.dtype | None:
    summaries = map(_summary, (*args, *kwargs.values()))
    key = (function, device, torch.get_autocast_dtype(device), *kwargs, *summaries)
    if key not in _verdicts:
        try:
            with_it = _result(function, args, kwargs, device)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise refusal(
                f"kcd cannot tell what autocast makes of `{function.__name__}` ({error}); if the "
                f'call is right, put it under torch.autocast("{device}", enabled=False)'
            ) from None
        try:
            with torch.autocast(device, enabled=False):
                without = _result(function, args, kwargs, device)
        except RuntimeError:
            # Some operators take mixed dtypes only under autocast.
            without = None
        _verdicts[key] = None if with_it == without else with_it
    return _verdicts[key]


@unwatched()
def _result(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], device: str
) -> torch.dtype | None:
    from torch._subclasses import FakeTensorMode

    def stand_in(operand: Any) -> Any:
        if not isinstance(operand, Value | torch.Tensor):
            return operand
        shape, dtype = operand.shape, operand.dtype
        with mode:
            return torch.empty(shape, dtype=dtype, device=device)

    mode = FakeTensorMode()
    positional = [*map(stand_in, args)]
    named = {name: stand_in(each) for name, each in kwargs.items()}
    with mode:
        return getattr(function(*positional, **named), "dtype", None)
