"""FlexAttention, SDPA and FlashAttention's functions, on kcd's kernels. None needs torch.compile.

from kcd.torch import create_block_mask, flex_attention

mask = create_block_mask(lambda b, h, q_idx, kv_idx: q_idx >= kv_idx, None, None, 4096, 4096)
out = flex_attention(query, key, value, block_mask=mask)
"""

from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    FlexKernelOptions,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

# An exported program finds its operators, and their rules, once these are imported.
from .._tracing import fused_operator  # noqa: F401
from . import _flops, _registry, _vmap  # noqa: F401
from ._backend.report import explain
from ._flash import flash_attn_func, flash_attn_varlen_func
from ._flex import create_block_mask, flex_attention
from ._kvcache import flash_attn_with_kvcache
from ._sdpa import scaled_dot_product_attention

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "explain",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "noop_mask",
    "or_masks",
    "scaled_dot_product_attention",
]

_registry.register()
