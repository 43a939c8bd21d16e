"""Rewrites traced lines where eager's meaning depends on the device, and the language's does not.

That needs each line's dtype, which is slow to find. So kcd.fuse does it once for each plan.
"""

from __future__ import annotations

from typing import Any

import torch

from .casts import NARROW
from .terms import KEYWORD, Name, Term
from .trace import dtype_name
from .values import Value
from .whole import WholeTrace

_DEPENDENT = ("add", "sub", "mul", "div", "true_divide", "pow", "threshold")


def as_on_its_device(trace: WholeTrace, name: Name, term: Term) -> Term:
    """The term for the line that assigns `name`. Call it for each line, in order."""
    origin = trace.origin(name)
    if type(origin) is not tuple:
        return term
    _, args, kwargs, *call = origin
    operands = [*args, *(kwargs or {}).values()]
    terms = call[1] if call else [each.name for each in operands if type(each) is Value]
    pairs = zip(operands, terms, strict=False)
    tensors = {its for each, its in pairs if isinstance(each, Value | torch.Tensor)}
    if tensors and tensors <= trace.from_cpu:
        trace.from_cpu.add(name)
        return term
    if call and call[0] in ("div", "true_divide") and trace.device.type == "cuda":
        # A GPU multiplies by the reciprocal of a number, which it finds in float64.
        plain = all(each == "None" for each in terms[2:]) and len(args) == 2
        if plain and terms[1] in trace.from_cpu:
            return "*", terms[0], ("/", "1.0", ("item", terms[1]))
        if plain and terms[1] not in tensors:
            return "*", terms[0], ("/", "1.0", terms[1])
    if not call or call[0] not in _DEPENDENT or (dtype := trace.dtype_of(name)) not in NARROW:
        return term

    function, keys = call[0], [*range(len(args)), *(kwargs or ())]
    converted = [
        _operand(trace, function, dtype, key, each, its)
        for key, each, its in zip(keys, operands, terms, strict=True)
    ]
    # Some tensor must still give the result its dtype.
    if converted == [*terms] or all(trace.dtype_of(each) != dtype for each in tensors):
        return term
    named = (
        x if type(key) is int else (KEYWORD, key, x) for key, x in zip(keys, converted, strict=True)
    )
    term = function, *named
    return ("cast", term, dtype_name(dtype)) if function == "threshold" else term


def _operand(
    trace: WholeTrace, function: str, dtype: torch.dtype, key: int | str, operand: Any, term: Term
) -> Term:
    """The term of an operand of a 16-bit operator, converted as eager converts it."""
    on_cpu, is_first = trace.device.type == "cpu", key in (0, "input")
    rounded = ("cast", term, dtype_name(dtype))
    if not isinstance(operand, Value | torch.Tensor):
        # A CPU rounds a number that it adds. Nor does it take a float16 power for a root, which
        # would make that of -inf NaN.
        is_root = function == "pow" and dtype is torch.float16 and operand in (0.5, -0.5)
        return rounded if on_cpu and (function in ("add", "sub") or (is_root and key)) else term
    if function == "threshold":
        # A CPU does not round the limit.
        return ("cast", term, "float32") if on_cpu and is_first else term
    if operand.dtype == dtype or operand.ndim:
        return term
    if term in trace.from_cpu:
        # A GPU adds a 0-d tensor from the CPU without rounding it.
        return ("item", term) if function in ("add", "sub") else term
    # The language rounds no 0-d factor or divisor, and a CPU no second one.
    return rounded if trace.rounds_as_eager and (is_first or not on_cpu) else term
