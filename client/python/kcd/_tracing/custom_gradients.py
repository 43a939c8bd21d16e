"""Notices gradients of the user's own: an autograd.Function, or a module's backward hooks.

PyTorch takes traced values for plain objects, so it skips the hooks, and runs only a Function's
forward part. If that does nothing, as in a gradient reversal, the one sign is a node of autograd's.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch.autograd import _get_sequence_nr  # type: ignore[attr-defined]
from torch.utils._pytree import tree_leaves

from .._attachments import unwatched
from .._library import Error
from .values import Symbolic

# How many nodes autograd has made on this thread.
nodes_so_far: Callable[[], int] = _get_sequence_nr

_MODULE_CALL = torch.nn.Module._call_impl.__code__


def under_backward_hooks(outermost: CodeType) -> bool:
    """Whether the caller runs in a module that has some, below the nearest frame of `outermost`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (code := frame.f_code) is not outermost:
        if code is _MODULE_CALL:
            module = frame.f_locals["self"]
            if any(module._get_backward_hooks()) or module._get_backward_pre_hooks():
                return True
        frame = frame.f_back
    return False


def _takes_a_traced_value(frame: FrameType) -> bool:
    return any(isinstance(each, Symbolic) for each in tree_leaves([*frame.f_locals.values()]))


def count_functions(trace_again: Callable[[], object], device: torch.device) -> int:
    """It is slow, so call it only where a trace has made nodes. It uses up no random number."""
    forwards: list[FrameType] = []

    def watch(frame: FrameType, *_: Any) -> None:
        # A Function's forward part runs with both modes of differentiation off.
        if torch._C._is_fwd_grad_enabled() or not _takes_a_traced_value(frame):
            return
        if not any(caller in forwards for caller, _ in traceback.walk_stack(frame)):
            forwards.append(frame)

    gpus, debugger = [device] if device.type == "cuda" else [], sys.gettrace()
    with unwatched(keep_fake=True), torch.random.fork_rng(gpus), contextlib.suppress(Error):
        sys.settrace(watch)
        try:
            trace_again()
        finally:
            sys.settrace(debugger)
    return len(forwards)
