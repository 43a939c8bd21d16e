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

from .nodes import Unsupported, arguments_of, name_of, results_of, takes_indices
from .sizes import layout_of

# Eager can convert every int64 to these.
_ROOMY = (torch.bool, torch.int64, torch.bfloat16, torch.float32, torch.float64)
# Eager converts any other number to the result's dtype, and checks that it fits.
_UNCHECKED = ("self", "other", "exponent", "correction", "start", "end", "step")
# Whether eager rounds their limit to 16 bits depends on its device and its version.
_CUT_OFFS = ("threshold", "threshold_backward", "hardshrink", "softshrink")


def require_as_in_eager(node: Any) -> None:
    """Raises Unsupported if eager may refuse the call, or give its numbers another meaning."""
    name, parameters = name_of(node), node.target._schema.arguments
    dtype = next(each.dtype for each in results_of(node) if each is not None)
    given = arguments_of(node)
    with _disable_current_modes():
        for each in parameters:
            is_number = "number" in str(each.type) and each.name not in _UNCHECKED
            if is_number or (name, each.name) == ("masked_fill", "value"):
                _require_fit(given.get(each.name), dtype)
        if name in _CUT_OFFS and dtype.itemsize == 2:
            limit = given.get("threshold", given.get("lambd", 0))
            if (
                isinstance(limit, Node)
                or torch.tensor(limit, dtype=dtype, device="cpu").item() != limit
            ):
                raise Unsupported("its limit lies between two numbers of the dtype")
        # Tiny tensors would not suit a size, an index or one another.
        has_size = any(
            "int" in str(x.type) and x.name != "dim" for x in parameters if not x.kwarg_only
        )
        # Nor does a CPU take all the dtypes that a GPU's layers do.
        is_exempt = name == "cat" or "softmax" in name or "norm" in name or given.get("device")
        if node.all_input_nodes and not (has_size or takes_indices(node) or is_exempt):
            _require_eager_takes(node)


def _require_eager_takes(node: Node) -> None:
    """Tries it on the CPU, since loading a GPU's kernels would slow the first step."""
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


def _require_fit(number: Any, dtype: torch.dtype) -> None:
    """Where a cast would wrap, eager raises an error, or in some versions saturates.

    It may be a literal or a node, whose value is known only at launch.
    """
    if isinstance(number, Node):
        example = number.meta["val"]
        if isinstance(example, Tensor):
            fits = torch.promote_types(example.dtype, dtype) == dtype
        else:
            fits = dtype in _ROOMY and (dtype.is_floating_point or type(example) is torch.SymInt)
    elif number is None or dtype == torch.bool:
        fits = True
    elif dtype.is_floating_point:
        fits = abs(number) <= torch.finfo(dtype).max or not math.isfinite(number)
    else:
        fits = torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max
    if not fits:
        raise Unsupported("its number may not fit the dtype")
