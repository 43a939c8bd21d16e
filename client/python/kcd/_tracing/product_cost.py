"""Whether kcd's kernel for a matrix product saves time, by hiding the pointwise work after it.

The figures are an H100's. Only their ratios matter.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

# For each second.
_OPERATIONS = 700e12
_BYTES = 2.7e12
# What a kernel takes beside its work.
_LAUNCH_SECONDS = 2e-6
# kcd's tiles have 128 rows. By their columns, this is their speed to cuBLAS's.
_TILE_ROWS = 128
_SPEEDS = {256: 0.96, 128: 0.84}
# The least share of the GPU that cuBLAS keeps busy, with its many tiles and its split sums.
_FILLED_BY_CUBLAS = 0.9
# Elements that pass through one instruction in a second: in a kernel of their own, and on the few
# warps that a product's kernel can spare.
_INSTRUCTIONS_APART = 30e12
_INSTRUCTIONS_BESIDE = 11e12
# Work that runs beside other work still takes this share of its time.
_UNHIDDEN = 0.3
# The instructions of the costlier operators, for one element.
INSTRUCTIONS = {
    **dict.fromkeys(("gelu_backward", "pow", "mish", "mish_backward"), 72),
    **dict.fromkeys(("gelu", "erf", "erfc", "softplus", "sin", "cos"), 52),
    **dict.fromkeys(("silu_backward", "elu", "tanh", "log", "log1p", "expm1"), 30),
    **dict.fromkeys(("silu", "sigmoid", "exp", "sqrt", "rsqrt", "div", "reciprocal"), 18),
}


class Product(NamedTuple):
    rows: int
    # Those of all the products that share a kernel.
    columns: int
    terms: int
    dtype: torch.dtype
    device: torch.device


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    """0 unless the device is a Hopper."""
    if device.type != "cuda":
        return 0
    properties = torch.cuda.get_device_properties(device)
    return int(properties.multi_processor_count) if properties.major == 9 else 0


def obstacle(product: Product, hidden_bytes: int, instructions: int) -> str:
    """Why cuBLAS is better, or "". The numbers are what that work would move and do alone."""
    rows, columns, terms, dtype, device = product
    if dtype not in (torch.float16, torch.bfloat16):
        return "kcd multiplies only float16 and bfloat16"
    if not (count := _multiprocessors(device)):
        return "kcd's own products need a Hopper GPU"
    if min(rows, columns, terms) < _TILE_ROWS or (columns | terms) % 8:
        return "a side is short, or is no multiple of 8"

    def filled(width: int) -> float:
        tiles = math.ceil(rows / _TILE_ROWS) * math.ceil(columns / width)
        return rows * columns / (math.ceil(tiles / count) * count * _TILE_ROWS * width)

    least = 2 * rows * columns * terms / _OPERATIONS
    own = least / max(speed * filled(width) for width, speed in _SPEEDS.items())
    beside = max(instructions / _INSTRUCTIONS_BESIDE, hidden_bytes / 2 / _BYTES)
    alone = max(instructions / _INSTRUCTIONS_APART, hidden_bytes / _BYTES) + _LAUNCH_SECONDS
    apart = least / max(filled(256), _FILLED_BY_CUBLAS) + alone
    if max(own, beside) + _UNHIDDEN * min(own, beside) < apart:
        return ""
    return "cuBLAS's product and then a kernel for the work after it are quicker"
