"""Rewrites traced lines where eager's meaning depends on the device, and the language's does not.

That needs each line's dtype, which is slow to find. So it is done once for each plan.
"""

from __future__ import annotations

import re
from typing import Any

import torch

from .casts import NARROW
from .fusion import Fusion
from .trace import Trace, dtype_name

_SUM = re.compile(r"(add|sub)\(.*|\S+ [+-] \S+")
_POWER = re.compile(r"(?:pow\(\w+, (?:exponent=)?|\w+ \*\* )f(\d+)\)?")
_NUMBER = re.compile(r"\b[if]\d+\b")
_OPERAND = re.compile(r"\b[tv]\d+\b")


def as_on_its_device(trace: Fusion, name: str, text: str) -> str:
    """Call it for each line, in order."""
    if trace.device.type == "cpu":
        return _as_on_the_cpu(trace, name, text)
    return as_on_a_gpu(trace, name, text, trace.from_cpu)


def _as_on_the_cpu(trace: Trace, name: str, text: str) -> str:
    """There, eager rounds a number that it adds to 16 bits, but not the limit of `threshold`.

    Nor does it take a float16 power for a root, which would make that of -inf NaN.
    """
    dtype = trace.dtype_of(name)
    if dtype in NARROW and _SUM.fullmatch(text):
        return _NUMBER.sub(rf"cast(\g<0>, {dtype_name(dtype)})", text)
    power = _POWER.fullmatch(text) if dtype is torch.float16 else None
    if power and abs(trace.numbers[int(power[1])]) == 0.5:
        return _NUMBER.sub(r"cast(\g<0>, float16)", text)
    if dtype in NARROW and text.startswith("threshold("):
        wide = _OPERAND.sub(r"cast(\g<0>, float32)", text, count=1)
        return f"cast({wide}, {dtype_name(dtype)})"
    return text


def as_on_a_gpu(trace: Trace, name: str, text: str, from_cpu: set[str]) -> str:
    """There, eager adds a 0-d tensor from the CPU without rounding it to 16 bits.

    `from_cpu` has the names of such tensors, and gains this line's if it is one.
    """
    operands = {*_OPERAND.findall(text)}
    if operands and operands <= from_cpu:
        from_cpu.add(name)
    elif operands & from_cpu and _SUM.fullmatch(text):
        dtype = trace.dtype_of(name)

        def unrounded(found: Any) -> str:
            is_wider = found[0] in from_cpu and trace.dtype_of(found[0]) != dtype
            return f"item({found[0]})" if is_wider else str(found[0])

        # The other side must give the result its dtype.
        if dtype in NARROW and any(trace.dtype_of(each) == dtype for each in operands):
            return _OPERAND.sub(unrounded, text)
    return text
