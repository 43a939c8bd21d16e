"""The mask that a model is given: block lists to kcd, and eager's additive tensor to all else."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from .._library import Error
from .._tracing.mods import hold_steady
from ..torch import BlockMask, create_block_mask, create_mask, noop_mask
from ..torch._mods import causal
from ._moving import move_blocks

NAME = "kcd"
# What transformers passes so that other implementations can skip a mask or choose how to build it.
_HINTS = frozenset({"allow_is_causal_skip", "config", "use_vmap"})
# A Mask answers these without its elements.
_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta", "is_nested"),
    *("is_sparse", "is_quantized", "is_mkldnn", "requires_grad", "is_leaf", "grad", "grad_fn"),
    "_base",
)
_METHODS = (
    *("size", "dim", "numel", "stride", "storage_offset", "is_floating_point", "__len__"),
    # Dynamo asks these of each input.
    *("_is_view", "is_conj", "is_neg", "untyped_storage"),
)
_METADATA = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
    # Reentrant checkpointing assigns this to each input.
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    torch.is_floating_point,
)


def has_kcd(config: Any) -> bool:
    return bool(config._attn_implementation == NAME)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may branch on its elements."""
    if torch.compiler.is_compiling() or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


class Pattern:
    """Which keys each query sees, and where both stand in the whole sequence."""

    def __init__(
        self,
        blocks: BlockMask | None,
        shape: tuple[int, ...],
        device: torch.device,
        q_offset: int | Tensor,
        kv_offset: int,
    ) -> None:
        # None if each query sees every key.
        self.blocks = blocks
        # Those of its Mask, where they are slow to read.
        self.shape, self.device = shape, device
        self.q_offset = q_offset
        self.kv_offset = kv_offset
        # What is worked out once for all the layers of a pass.
        self.memo: dict[Any, Any] = {}

    def to(self, device: torch.device) -> Pattern:
        if device == self.device:
            return self
        if device not in self.memo:
            first = self.q_offset.to(device) if isinstance(self.q_offset, Tensor) else self.q_offset
            blocks = None if self.blocks is None else move_blocks(self.blocks, device)
            self.memo[device] = Pattern(blocks, self.shape, device, first, self.kv_offset)
        return self.memo[device]  # type: ignore[no-any-return]


class Mask(Tensor):
    """Behaves as the [batch, 1, queries, keys] tensor that "eager" gets, which it makes on demand.

    So a model that slices its mask, adds to it or attends by itself is right, and one that only
    hands it on never pays for it. Its own storage is a single NaN, which spoils the result of any
    code that reads it behind PyTorch's back.
    """

    pattern: Pattern
    elements: Tensor | None

    def dense(self) -> Tensor:
        if self.elements is None:
            batch, _, queries, keys = self.shape
            mod = noop_mask if self.pattern.blocks is None else self.pattern.blocks.mask_mod
            keep = create_mask(mod, batch, 1, queries, keys, self.device)
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            self.elements = torch.where(keep, zero, torch.finfo(self.dtype).min)
        return self.elements

    def is_intact(self) -> bool:
        """Whether the pattern still holds, which it may not once the model has had the elements."""
        if self.elements is None:
            return True
        if torch.compiler.is_compiling() or self.elements.is_inference():
            return False
        return self.elements._version == 0

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in (Tensor.contiguous, Tensor.detach):
            return args[0]
        if func is Tensor.to and isinstance(mask := args[0], Mask) and mask.is_intact():
            # accelerate moves each layer's inputs, and FSDP casts them.
            empty = torch.empty(0, dtype=mask.dtype, device=mask.device)
            like = empty.to(*_plain(args[1:]), **kwargs)
            is_near = like.device == mask.device
            if is_near and like.dtype == mask.dtype and not kwargs.get("copy"):
                return mask
            if like.is_floating_point() and (is_near or not torch.compiler.is_compiling()):
                return _mask_of(mask.pattern.to(like.device), mask.shape, like.dtype)
        return func(*_plain(args), **{name: _plain(each) for name, each in kwargs.items()})


def _plain(argument: Any) -> Any:
    if type(argument) in (tuple, list):
        return type(argument)(_plain(each) for each in argument)
    return argument.dense() if isinstance(argument, Mask) else argument


def _mask_of(pattern: Pattern, shape: Any, dtype: torch.dtype) -> Mask:
    nan = torch.full((), torch.nan, dtype=dtype, device=pattern.device)
    mask = nan.expand(shape).as_subclass(Mask)
    mask.pattern, mask.elements = pattern, None
    return mask


def pattern_of(mask: Tensor, shape: tuple[int, ...], device: torch.device) -> Pattern | None:
    """The pattern that stands for `mask` over scores of `shape`, if there is one."""
    if not isinstance(mask, Mask) or not mask.is_intact():
        return None
    pattern, is_compiling = mask.pattern, torch.compiler.is_compiling()
    # A compiler would take the pattern's sizes for constants.
    if (mask.shape if is_compiling else pattern.shape) != (shape[0], 1, *shape[2:]):
        return None
    if is_compiling and mask.device != device:
        return None
    return pattern if is_compiling else pattern.to(device)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cuda",
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    **rest: Any,
) -> Mask | None:
    """`attention_mask` is [batch, keys seen so far], and false at padding."""
    for name, given in rest.items():
        if given is not None and name not in _HINTS:
            raise Error(
                f"the model builds its mask with `{name}`, which kcd does not know; load it with "
                'attn_implementation="eager"'
            )
    real = attention_mask
    if real is not None and (missing := kv_offset + kv_length - real.shape[1]) > 0:
        real = torch.nn.functional.pad(real, (0, missing))
    # Some models rely on getting no mask exactly where "eager" gets none.
    may_skip = allow_is_bidirectional_skip and (local_size is None or kv_length < local_size)
    if may_skip and (real is None or (is_readable(real) and real.all())):
        return None
    shape = batch_size, 1, q_length, kv_length
    # A token that is generated mostly sees every key, and then needs neither lists nor a mod.
    if (
        not torch.compiler.is_compiling()
        and mask_function in (causal, causal_mask_function)
        and not isinstance(q_offset, Tensor)
        and q_offset >= kv_offset + kv_length - 1
        and (real is None or (is_readable(real) and real.all()))
    ):
        place = torch.empty(0, device=device).device
        return _mask_of(Pattern(None, shape, place, q_offset, kv_offset), shape, dtype)
    # A static cache moves its offset in place, before the layers read it.
    first = q_offset.clone() if isinstance(q_offset, Tensor) else q_offset

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        position = kv_idx + kv_offset
        keep = mask_function(b, h, q_idx + first, position)
        return keep if real is None else keep & real[b, position].bool()

    if not torch.compiler.is_compiling():
        hold_steady(mask_mod)
    blocks = create_block_mask(mask_mod, batch_size, None, q_length, kv_length, device)
    pattern = Pattern(blocks, shape, blocks.kv_indices.device, first, kv_offset)
    return _mask_of(pattern, shape, dtype)
