"""PyTorch's matrix products on whole tensors, in the functions of docs/programs.md."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn import functional

from . import reductions
from .casts import symbolic, trace_of
from .product_cost import Product
from .trace import Kind, broadcast_shapes
from .values import Value


def traced(name: str, left: Value, right: Value) -> Value:
    """`name` is "matmul" or "linear", and both have two dimensions or more."""
    columns = right.shape[-1 if name == "matmul" else -2]
    batch = broadcast_shapes([left.shape[:-2], right.shape[:-2]])
    trace: Any = left.trace
    trace.folds = True
    kind = Kind(left.dtype, (*batch, left.shape[-2], columns))
    return left.trace.emit((name, left.name, right.name), kind)


def _product(left: Any, right: Any, columns_dim: int, *more: Any) -> Product | None:
    """None for what only PyTorch should take, which is all but a stack of rows times a matrix."""
    is_plain = left.ndim >= 2 and right.ndim == 2 and left.shape[-1] == right.shape[1 - columns_dim]
    if not is_plain or any(each.dtype != left.dtype for each in (right, *more)):
        return None
    rows, columns = math.prod(left.shape[:-1]), right.shape[columns_dim]
    return Product(rows, columns, left.shape[-1], left.dtype, left.device)


def matmul(input: Any, other: Any) -> Any:
    trace = trace_of((input, other))
    if trace.has_rows or (input.ndim, other.ndim) == (1, 1):
        return reductions.dot(input, other)
    operands = symbolic(trace, input), symbolic(trace, other)
    product = _product(*operands, 1)
    if (later := trace.postpone(product, "matmul", *operands)) is not None:
        return later
    if trace.multiplies(product):
        return traced("matmul", *operands)
    return trace.in_pytorch(torch.matmul, operands)


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    trace = trace_of((input, weight, bias))
    x, weight, *biases = (symbolic(trace, x) for x in (input, weight, bias) if x is not None)
    product = _product(x, weight, 0, *biases)
    if (later := trace.postpone(product, "linear", x, weight, *biases)) is not None:
        return later
    if not trace.multiplies(product):
        return trace.in_pytorch(functional.linear, (x, weight, *biases))
    result = traced("linear", x, weight)
    return result + biases[0] if biases else result
