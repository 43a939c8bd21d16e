"""What kcd's custom operators share: their stored settings, and their links to autograd and vmap.

An operator's settings are one JSON object, which an exported program keeps. Every later release
must read it. Its field `format` is 1 where it is absent, and grows whenever an earlier release
would misread the rest.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_leaves, tree_map

from ._attachments import may_have_tangents, refuse_tangent
from ._library import Error

_FORMAT = 1

# Calls an operator with the given arguments, and keeps autograd from seeing that call.
BelowAutograd = Callable[..., Any]


def freeze(**settings: Any) -> str:
    return json.dumps({"format": _FORMAT, **settings}, separators=(",", ":"))


@functools.lru_cache(1024)
def settings_in(frozen: str) -> Any:
    """Callers share the result, and must not change it."""
    settings = json.loads(frozen)
    if settings.get("format", 1) > _FORMAT:
        raise Error(
            f"this graph was saved by a later kcd, in format {settings['format']}, and this one "
            f"reads up to format {_FORMAT}; upgrade kcd, or export the graph again with this one"
        )
    return settings


def register_autograd(operator: Any) -> Callable[[Callable[..., Any]], None]:
    """Decorates what runs in the operator's place if one of its tensors requires a gradient.

    That takes a BelowAutograd, and then the operator's arguments. PyTorch's own way to register a
    formula cannot ask the operator for more results, and does not work under torch.func.grad.
    """
    overload = operator._opoverload

    def register(record: Callable[..., Any]) -> None:
        @_disable_dynamo
        def kernel(keys: Any, *args: Any) -> Any:
            def below(*given: Any) -> Any:
                with torch._C._AutoDispatchBelowAutograd():
                    return overload.redispatch(keys & torch._C._after_autograd_keyset, *given)

            if may_have_tangents():
                for each in tree_leaves(args):
                    if isinstance(each, Tensor):
                        refuse_tangent(f"an input of {overload.name()}", each)
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
                return record(below, *args)
            return below(*args)

        # These take precedence over the kernel that PyTorch has registered for all devices.
        for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
            operator._lib.impl(overload, kernel, key, with_keyset=True)

    return register


@functools.cache
def _single_level(function: Any) -> Any:
    parts = {name: staticmethod(getattr(function, name)) for name in ("forward", "backward")}
    return type(function.__name__, (_SingleLevelFunction,), parts)


def add_node(function: Any, *args: Any) -> Any:
    """Applies an autograd.Function inside an operator, to the present level of torch.func alone.

    The Function must only hand on results that are ready. Its forward part runs with gradients
    off, so an operator that it called would go unrecorded at the outer levels.
    """
    with enable_single_level_autograd_function():
        return _single_level(function).apply(*args)


def sample_by_sample(
    operator: Callable[..., Sequence[Tensor]], count: int, dims: Iterable[Any], *args: Any
) -> list[Tensor]:
    """Maps an operator by calling it once for each sample. `dims` are as vmap gives them."""
    if not count:
        raise Error("kcd cannot map this call over an empty dimension; skip the call instead")

    def arguments(at: int) -> list[Any]:
        return [
            tree_map(lambda x, dim: x if dim is None else x.select(dim, at), each, its)
            if any(dim is not None for dim in tree_leaves(its))
            else each
            for each, its in zip(args, dims, strict=True)
        ]

    results = [operator(*arguments(at)) for at in range(count)]
    return [torch.stack(each) for each in zip(*results, strict=True)]
