"""Softmaxes and norms as ATen has them, with the statistics that their gradients need.

kernels/program/layers.cc has these layers too, and kcd.fuse and the rows of aten.py call those
wherever they can. These formulas serve where they cannot:

- AOTAutograd has to see a statistic to keep it in place of a whole result, which halves what
  cross-entropy keeps. So the forward formulas take tensors as well as traced values, and the
  backend has them traced. A mod's softmax uses them too, since its kernel has no folds.
- ATen gives a norm's gradient the reciprocal deviation and no `eps`, and a softmax's only the
  result. The language's `grad` starts from the input, and `known` can give it neither of those, so
  it would take up to two more passes over each row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .casts import widened
from .sources import refusal


def _affine(x: Any, shape: Sequence[Any], weight: Any, bias: Any = None) -> Any:
    x = x if weight is None else x * weight.to(x.dtype).reshape(shape)
    return x if bias is None else x + bias.to(x.dtype).reshape(shape)


def _last(x: Any, shape: Sequence[Any]) -> list[int]:
    return [*range(x.ndim - len(shape), x.ndim)]


def _channels(x: Any) -> tuple[list[int], list[Any]]:
    """The dimensions but that of the channels, and the shape of one number for each channel."""
    return [0, *range(2, x.ndim)], [x.shape[1], *[1] * (x.ndim - 2)]


def _grouped(x: Any, groups: int) -> tuple[Any, list[Any]]:
    """`x` with its channels parted into groups, and the shape of one number for each channel."""
    parts = [groups, x.shape[1] // groups]
    return x.reshape([x.shape[0], *parts, *x.shape[2:]]), [*parts, *[1] * (x.ndim - 2)]


def require_alike(x: Any, *parameters: Any) -> None:
    """Only a CPU's layer, RMS and group norms take float32 parameters for a 16-bit input."""
    dtypes = {each.dtype for each in parameters if each is not None} or {x.dtype}
    if dtypes != {x.dtype} and (x.device.type, dtypes) != ("cpu", {torch.float32}):
        raise refusal("a norm's weight or bias has another dtype than its input")


def _standardised(x: Any, dims: list[int], eps: Any) -> tuple[Any, Any, Any, Any]:
    """Also gives the mean, the scale and the variance."""
    x = widened(x)
    variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    return (x - mean) * scale, mean, scale, variance


def layer_norm(x: Any, shape: Sequence[Any], weight: Any, bias: Any, eps: Any) -> Any:
    require_alike(x, weight, bias)
    normal, mean, scale, _ = _standardised(x, _last(x, shape), eps)
    return _affine(normal, shape, weight, bias), mean, scale


def rms_norm(x: Any, shape: Sequence[Any], weight: Any, eps: Any = None) -> Any:
    x = widened(x)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    scale = ((x * x).mean(_last(x, shape), keepdim=True) + eps).rsqrt()
    return _affine(x * scale, shape, weight), scale


def group_norm(x: Any, weight: Any, bias: Any, *sizes: Any) -> Any:
    require_alike(x, weight, bias)
    *_, groups, eps = sizes
    parted, shape = _grouped(x, groups)
    normal, mean, scale, _ = _standardised(parted, [*range(2, parted.ndim)], eps)
    statistics = (each.reshape([x.shape[0], groups]) for each in (mean, scale))
    return _affine(normal, shape, weight, bias).reshape(x.shape), *statistics


def unbiased(variance: Any, count: Any) -> Any:
    return variance * count / (count - 1)


def moved_towards(new: Any, momentum: Any, old: Any) -> Any:
    """A running statistic's next value."""
    return new.reshape(old.shape) * momentum + widened(old) * (1 - momentum)


def batch_norm(
    x: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: Any,
    eps: Any,
) -> Any:
    """Gives the result, the mean, the scale, and the next running mean and variance."""
    (dims, shape), running = _channels(x), [running_mean, running_var]
    if training:
        normal, mean, scale, variance = _standardised(x, dims, eps)
        count = math.prod(x.shape[dim] for dim in dims)
        for at, new in enumerate((mean, unbiased(variance, count))):
            if (old := running[at]) is not None:
                running[at] = moved_towards(new, momentum, old)
    else:
        x = widened(x)
        mean, variance = (each.to(x.dtype).reshape(shape) for each in running)
        scale = (variance + eps).rsqrt()
        normal = (x - mean) * scale
    statistics = (each.reshape(shape[:1]) for each in (mean, scale))
    return _affine(normal, shape, weight, bias), *statistics, *running


def softmax(x: Any, dim: int, *_: Any) -> Any:
    x = widened(x)
    powers = (x - x.amax(dim, True)).exp()
    return powers * powers.sum(dim, True).reciprocal()


def log_softmax(x: Any, dim: int, *_: Any) -> Any:
    x = widened(x)
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def softmax_backward(grad: Any, out: Any, dim: int, *_: Any) -> Any:
    out = widened(out)
    weighted = widened(grad) * out
    # The shorter out * (grad - total) can overflow where this does not.
    return weighted - out * weighted.sum(dim, True)


def log_softmax_backward(grad: Any, out: Any, dim: int, *_: Any) -> Any:
    grad = widened(grad)
    return grad - widened(out).exp() * grad.sum(dim, True)


def _summed(x: Any, dims: set[int]) -> Any:
    return x.sum(sorted(dims), True) if dims else x


def _gradients(
    grad: Any, x: Any, mean: Any, scale: Any, weight: Any, shape: Sequence[Any], dims: set[int]
) -> list[Any]:
    """Those of the input, the weight and the bias, for a norm over `dims`.

    The parameters broadcast in `shape`. Without a mean, it is an RMS norm.
    """
    grad, x = widened(grad), widened(x)
    kept = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    scale = scale.to(x.dtype).reshape(kept)
    normal = (x if mean is None else x - mean.to(x.dtype).reshape(kept)) * scale
    placed = [*[1] * (x.ndim - len(shape)), *shape]
    shared = {dim for dim, size in enumerate(placed) if size == 1}
    # Both the input's gradient and the parameters' start from these sums.
    sums = [_summed(each, dims & shared) for each in (grad * normal, grad)]
    count = math.prod(x.shape[dim] for dim in dims)
    along, level = (_summed(_affine(each, shape, weight), dims - shared) / count for each in sums)
    inner = _affine(grad, shape, weight)
    inner = (inner if mean is None else inner - level) - normal * along
    return [inner * scale, *(_summed(each, shared - dims) for each in sums)]


def layer_norm_backward(
    grad: Any, x: Any, shape: Any, mean: Any, scale: Any, weight: Any, *_: Any
) -> Any:
    first, *others = _gradients(grad, x, mean, scale, weight, shape, {*_last(x, shape)})
    return first, *(each.reshape(shape) for each in others)


def rms_norm_backward(grad: Any, x: Any, shape: Any, scale: Any, weight: Any, *_: Any) -> Any:
    return layer_norm_backward(grad, x, shape, None, scale, weight)[:2]


def group_norm_backward(grad: Any, x: Any, mean: Any, scale: Any, weight: Any, *sizes: Any) -> Any:
    (parted, shape), (grad, _) = _grouped(x, sizes[3]), _grouped(grad, sizes[3])
    dims = {*range(2, parted.ndim)}
    first, *others = _gradients(grad, parted, mean, scale, weight, shape, dims)
    return first.reshape(x.shape), *(each.reshape([x.shape[1]]) for each in others)


def batch_norm_backward(
    grad: Any,
    x: Any,
    weight: Any,
    running_mean: Any,
    running_var: Any,
    mean: Any,
    scale: Any,
    training: bool,
    eps: Any,
    *_: Any,
) -> Any:
    dims, shape = _channels(x)
    if not training:
        mean, scale = running_mean, (widened(running_var) + eps).rsqrt()
    first, *others = _gradients(grad, x, mean, scale, weight, shape, {*dims})
    if not training:
        first = _affine(_affine(widened(grad), shape, weight), shape, scale)
    return first, *(each.reshape(shape[:1]) for each in others)
