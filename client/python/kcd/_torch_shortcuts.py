"""Private parts of PyTorch, on which its own compiled code stands, that shorten a warm call.

Each function gives None where this PyTorch lacks the part. Its caller then takes the public way.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

# Gives the operands' addresses and numbers, or None unless they are laid out as the example's were.
Recogniser = Callable[[dict[str, Any]], list[Any] | None]


def _part(torch: Any, name: str) -> Any:
    return getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), name, None)


def recogniser(torch: Any, example: dict[str, Any]) -> Recogniser | None:
    """For tensors that are all aligned to 16 bytes, and then perhaps numbers."""
    names, operands = [*example], [*example.values()]
    count = sum(isinstance(each, torch.Tensor) for each in operands)
    tensors, number_types = operands[:count], [*map(type, operands[count:])]
    if not set(number_types) <= {bool, int, float} or any(x.data_ptr() % 16 for x in tensors):
        return None
    try:
        # It compares type, dtype, device, sizes, strides and dispatch keys, and keeps no tensor.
        check = _part(torch, "TensorGuards")(
            *tensors,
            dynamic_dims_sizes=[[*x.shape] for x in tensors],
            dynamic_dims_strides=[[*x.stride()] for x in tensors],
        ).check
    except TypeError:
        return None
    address_of, is_nested = torch.Tensor.data_ptr, operator.attrgetter("is_nested")

    def recognise(operands: dict[str, Any]) -> list[Any] | None:
        if [*operands] != names:
            return None
        values = [*operands.values()]
        tensors = values[:count]
        if number_types and [*map(type, values[count:])] != number_types:
            return None
        try:
            # `check` would abort the process on a nested tensor, which has no strides.
            if any(map(is_nested, tensors)) or not check(*tensors):
                return None
            values[:count] = addresses = [*map(address_of, tensors)]
        except (RuntimeError, AttributeError):
            return None
        return values if math.gcd(16, *addresses) == 16 else None

    return recognise


def quick_empty(torch: Any, device: Any) -> tuple[Callable[..., Any], Callable[[], Any]] | None:
    """What makes a tensor of (sizes, strides, dtype) on the current device of this type, and what
    gives that device's index."""
    empty = _part(torch, f"_empty_strided_{device.type}")
    index = getattr(torch._C, "_cuda_getDevice", None) if device.type == "cuda" else type(None)
    return (empty, index) if empty and index else None
