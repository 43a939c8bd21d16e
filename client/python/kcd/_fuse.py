"""kcd.fuse, which imports PyTorch only when it is used."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ._library import Error

Function = TypeVar("Function", bound=Callable[..., Any])


def fuse(function: Function) -> Function:
    """Makes a function of PyTorch tensors run as a few fused kernels, and its gradient too.

    Wherever PyTorch has to see its operators, the function is left to PyTorch: under a compiler,
    a tracer, a mode or a transform, on a subclass of Tensor, and if it has an autograd.Function.
    """
    if not callable(function):
        raise Error(f"kcd.fuse takes a function, not a {type(function).__name__}")
    from torch.compiler import is_compiling

    from ._attachments import any_subclass, is_watched, under_function_mode
    from ._tracing.fused import Fused

    run = Fused(function).run

    @functools.wraps(function, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        if (
            is_compiling()
            or is_watched()
            or under_function_mode()
            or any_subclass((*args, *kwargs.values()) if kwargs else args)
        ):
            return function(*args, **kwargs)
        return run(args, kwargs)

    return cast(Function, fused)
