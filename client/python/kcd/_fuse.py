"""kcd.fuse, which imports PyTorch only when it is used."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ._library import Error

Function = TypeVar("Function", bound=Callable[..., Any])


def fuse(function: Function) -> Function:
    """Makes a function of PyTorch tensors run as a few fused kernels, and its gradient too.

    To make_fx, torch.export and selective checkpointing it is one operator. Wherever else PyTorch
    has to see its operators, the function is left to PyTorch: under a compiler, another mode or a
    transform, on a subclass of Tensor, and if it has an autograd.Function.
    """
    if not callable(function):
        raise Error(f"kcd.fuse takes a function, not a {type(function).__name__}")
    from torch.compiler import is_dynamo_compiling

    from ._attachments import any_subclass, is_profiling, is_watched, profiled, under_function_mode
    from ._tracing.fused import Fused

    state = Fused(function)

    @functools.wraps(function, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        given = (*args, *kwargs.values()) if kwargs else args
        if is_watched() or under_function_mode() or any_subclass(given):
            from ._tracing.watched import run_watched

            return run_watched(state, args, kwargs)
        if is_profiling():
            with profiled("kcd::fused", given):
                return state.run(args, kwargs)
        return state.run(args, kwargs)

    return cast(Function, fused)
