"""The foreach operators of optimisers, as a call for each tensor or traced value in their lists."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .sources import refusal

_NAMES = """
    add sub mul div pow lerp addcmul addcdiv clamp_min clamp_max neg abs sign reciprocal floor ceil
    trunc round frac sqrt rsqrt exp expm1 log log2 log10 log1p erf erfc sin cos tan asin acos atan
    sinh cosh tanh sigmoid
"""


def _for_each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    """An argument that is not a list serves every call."""
    lengths = {len(x) for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)}
    if len(lengths) != 1:
        raise refusal(f"a foreach operator needs lists of one length, not {sorted(lengths)}")

    def item(given: Any, at: int) -> Any:
        return given[at] if isinstance(given, list | tuple) else given

    return [
        function(*(item(x, at) for x in args), **{key: item(x, at) for key, x in kwargs.items()})
        for at in range(*lengths)
    ]


def _norm(tensors: Any, ord: Any = 2, dtype: Any = None) -> Any:
    return _for_each(torch.linalg.vector_norm, tensors, ord, dtype=dtype)


def _scaled(name: str, *args: Any, value: Any = 1, scalars: Sequence[Any] | None = None) -> Any:
    factor = args[3] if len(args) > 3 else value if scalars is None else scalars
    if getattr(factor, "ndim", 0):
        raise refusal(f"kcd cannot trace `_foreach_{name}` with a tensor of factors; pass a list")
    return _for_each(getattr(torch, name), *args[:3], value=factor)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_for_each, getattr(torch, name)) for name in _NAMES.split()},
    **{name: functools.partial(_scaled, name) for name in ("addcmul", "addcdiv")},
    "norm": _norm,
    "maximum": functools.partial(_for_each, torch.clamp_min),
    "minimum": functools.partial(_for_each, torch.clamp_max),
}
