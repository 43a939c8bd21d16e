"""Finds the calls that eager PyTorch would refuse, so that it is left to raise its own error.

Tracing checks shapes, but few dtypes and hardly any numbers. Those checks are in eager's kernels.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from .sizes import layout_of
from .values import Unsupported, View

# Eager can convert every int64 to these.
_ROOMY = (torch.bool, torch.int64, torch.bfloat16, torch.float32, torch.float64)


def require_eager_takes(node: Node) -> None:
    """Tries the operator on tiny tensors, so it must have no parameter that is a size.

    They are on the CPU, since loading a GPU's kernels would slow the first step.
    """
    with _disable_current_modes():
        args, kwargs = map_arg((node.args, node.kwargs), _miniature)
        try:
            node.target(*args, **kwargs)  # type: ignore[operator]
        except (RuntimeError, OverflowError, TypeError, ValueError) as error:
            raise Unsupported(f"eager PyTorch may refuse it: {error}") from None


def _miniature(node: Node) -> Any:
    example = node.meta["val"]
    if not isinstance(example, Tensor):
        return 1.0 if isinstance(example, torch.SymFloat | float) else 1
    sizes = [1 if size == 1 else 2 for size in layout_of(example)[0]]
    return torch.ones(sizes, dtype=example.dtype, device="cpu")


def is_exactly(number: Any, dtype: torch.dtype) -> bool:
    """Whether it is a literal that the dtype holds without rounding."""
    with _disable_current_modes():
        literal = type(number) in (int, float)
        return literal and torch.tensor(float(number), dtype=dtype, device="cpu").item() == number


def require_fit(number: Any, dtype: torch.dtype) -> None:
    """Where a cast would wrap, eager raises an error, or in some versions saturates.

    It may be a literal, a symbolic size or a 0-d view. The last two are known only at launch.
    """
    if type(number) is View:
        fits = torch.promote_types(number.dtype, dtype) == dtype
    elif hasattr(number, "free_symbols"):
        fits = dtype in _ROOMY
    elif dtype == torch.bool:
        fits = True
    elif dtype.is_floating_point:
        fits = abs(number) <= torch.finfo(dtype).max or not math.isfinite(number)
    else:
        fits = torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max
    if not fits:
        raise Unsupported("its number may not fit the dtype")
