"""The few operators that are traced as smaller ones. Any other traces faster whole.

In training, softmaxes and norms are. The backward pass can then compute a result again from a few
numbers for each row, so that cross-entropy keeps its logits and no float32 copy of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from ..._library import Error
from ..._tracing import foreach, norms, views
from ..._tracing.casts import widened
from .sizes import layout_of

aten = torch.ops.aten
_NONE, _MEAN = 0, 1
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
# A CPU's convolutions add their bias before they round, at no cost.
_BIAS_APART = ("cuda",)

Decomposition = Callable[..., Any]


def _is_plain(x: Tensor) -> bool:
    """Whether it has floats, and kcd's kernels are sure to take them."""
    full = all(statically_known_true(size > 0) for size in x.shape)
    is_float = x.is_floating_point() and x.dtype.itemsize > 1
    return x.ndim > 0 and full and is_float and x.device.type in ("cpu", "cuda")


def _laid_out_as(x: Tensor, like: Tensor) -> Tensor:
    if not like.numel():
        return x.new_empty(like.shape, dtype=like.dtype)
    x = x.to(like.dtype)
    if layout_of(x) == layout_of(like):
        return x
    return x.contiguous(
        memory_format=torch.contiguous_format if like.is_contiguous() else _FORMATS[x.ndim]
    )


def _as_eager(operator: Any, formula: Decomposition) -> Decomposition:
    """The formula's first results, with the dtypes and the strides of the operator's."""

    def decompose(x: Tensor, *args: Any) -> Any:
        if not _is_plain(x):
            return NotImplemented
        with disable_proxy_modes_tracing():
            likes = tree_leaves(operator(x, *args))
            if x.is_cpu and any(getattr(each, "dtype", None) is torch.float32 for each in args):
                # There eager's statistics are as wide as the parameters, and a fake tensor's not.
                likes[1:] = map(widened, likes[1:])
        usual = _FORMATS.get(x.ndim, torch.contiguous_format)
        if not (likes[0].is_contiguous() or likes[0].is_contiguous(memory_format=usual)):
            return NotImplemented
        try:
            results = [*map(_laid_out_as, tree_leaves(formula(x, *args)), likes)]
        except Error:
            return NotImplemented
        return tuple(results) if len(likes) > 1 else results[0]

    return decompose


def _nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, total: Any
) -> Any:
    """Whole, it would have `x` kept for the sake of its shape."""
    if not _is_plain(x) or x.ndim < 2 or target.dtype != torch.int64:
        return NotImplemented
    shape = [-1, *[1] * (x.ndim - 2)]
    classes = torch.arange(x.shape[1], device=x.device).view(shape)
    chosen = classes == torch.where(target != ignored, target, -1).unsqueeze(1)
    grad = grad.unsqueeze(1) if reduction == _NONE else grad / total if reduction == _MEAN else grad
    return torch.where(chosen, -grad if weight is None else -grad * weight.view(shape), 0)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Any:
    """Eager adds the bias in a kernel of its own, where a program can add it on the way."""
    if (
        bias is None
        or not _is_plain(x)
        or x.device.type not in _BIAS_APART
        or bias.dtype != x.dtype
    ):
        return NotImplemented
    return aten.convolution(x, weight, None, *args) + bias.view(-1, *[1] * (x.ndim - 2))


def _convolution_backward(grad: Tensor, *args: Any) -> Any:
    *others, wanted = args
    if not wanted[2] or not _is_plain(grad) or grad.device.type not in _BIAS_APART:
        return NotImplemented
    # Before the others, so that it can join the program that computes `grad`.
    of_bias, mask = grad.sum([0, *range(2, grad.ndim)]), [*wanted[:2], False]
    found = aten.convolution_backward(grad, *others, mask) if any(mask) else (None, None)
    return found[0], found[1], of_bias


def _log_sigmoid_backward(grad: Tensor, x: Tensor, _: Tensor) -> Any:
    """Whole, it would have a buffer kept that only a CPU's kernel of PyTorch's wants."""
    return (widened(grad) * widened(x).neg().sigmoid()).to(x.dtype)


def _power(x: Tensor, exponent: Any) -> Any:
    """Eager keeps a bool that is raised to a bool, where tracing would say that it gives int64."""
    if x.dtype != torch.bool or type(exponent) is not bool:
        return NotImplemented
    return x.clone() if exponent else torch.ones_like(x)


def _for_each(function: Decomposition, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Error:
        return NotImplemented


_BATCH_NORMS: dict[Any, Decomposition] = {
    aten._native_batch_norm_legit_functional.default: norms.batch_norm,
    aten._native_batch_norm_legit.no_stats: lambda x, weight, bias, *rest: norms.batch_norm(
        x, weight, bias, None, None, *rest
    )[:3],
    aten._native_batch_norm_legit_no_training.default: lambda x, w, b, mean, variance, *rest: (
        norms.batch_norm(x, w, b, mean, variance, False, *rest)
    ),
}
_IN_TRAINING: dict[Any, Decomposition] = {
    aten._softmax.default: norms.softmax,
    aten._log_softmax.default: norms.log_softmax,
    aten.native_layer_norm.default: norms.layer_norm,
    aten.native_group_norm.default: norms.group_norm,
    aten._fused_rms_norm.default: norms.rms_norm,
}


@functools.cache
def decompositions(is_training: bool) -> dict[Any, Decomposition]:
    layers = _BATCH_NORMS | (_IN_TRAINING if is_training else {})
    table: dict[Any, Decomposition] = {
        # Autograd detaches each result that it saves, and the partitioner never recomputes that.
        aten.detach.default: aten.alias.default,
        aten.pow.Tensor_Scalar: _power,
        aten.convolution.default: _convolution,
        aten.convolution_backward.default: _convolution_backward,
        aten.log_sigmoid_backward.default: _log_sigmoid_backward,
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.nll_loss2d_backward.default: _nll_loss_backward,
        **{operator: _as_eager(operator, formula) for operator, formula in layers.items()},
    }
    for name, function in foreach.FUNCTIONS.items():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in (getattr(packet, each) for each in packet.overloads()):
            if not overload._schema.is_mutable:
                table[overload] = functools.partial(_for_each, function)
    return table


def repeat_for_interpolate(graph: Graph) -> None:
    """In one of Dynamo's graphs. Autograd would see a gather, whose gradient is a scatter."""
    for node in graph.find_nodes(op="call_function", target=functional.interpolate):
        node.target = _interpolate


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *args: Any,
    **kwargs: Any,
) -> Any:
    factors = views.whole_factors(input.shape[2:], size, scale_factor, mode)
    with disable_proxy_modes_tracing(), torch.no_grad():
        like = functional.interpolate(input, size, scale_factor, mode, *args, **kwargs)
    if not factors or not _is_plain(input) or is_traceable_wrapper_subclass(input):
        return functional.interpolate(input, size, scale_factor, mode, *args, **kwargs)
    # With its channels where memory has them, the copy has the strides that are wanted.
    channels = 1 if like.is_contiguous() else input.ndim - 1
    x = input.to(like.dtype).movedim(1, channels)
    counts = [1, *factors]
    counts.insert(channels, 1)
    shape = [each for pair in zip(x.shape, counts, strict=True) for each in pair]
    spread = x[(slice(None), None) * x.ndim].expand(shape)
    copies = spread.clone(memory_format=torch.contiguous_format)
    return copies.view([size * count for size, count in zip(x.shape, counts, strict=True)]).movedim(
        channels, 1
    )
