"""The few operators that are traced as smaller ones.

Cross-entropy is, so that the partitioner keeps the logits and two numbers for each row, and not a
float32 copy of the whole matrix. An operator that is lowered whole traces faster, and keeps eager's
strides.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
_NONE, _MEAN = 0, 1


def _is_plain(x: Tensor) -> bool:
    """A batch of rows, none of them empty."""
    full = all(statically_known_true(size > 0) for size in x.shape)
    return x.ndim >= 2 and full and x.is_floating_point() and x.device.type in ("cpu", "cuda")


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not _is_plain(x):
        return NotImplemented
    wide = _widened(x.contiguous())
    shifted = wide - wide.amax(dim, keepdim=True)
    out = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return out if half_to_float else out.to(x.dtype)


def _log_softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Any:
    if not _is_plain(out):
        return NotImplemented
    grad = _widened(grad)
    return (grad - _widened(out).exp() * grad.sum(dim, keepdim=True)).to(dtype).contiguous()


def _takes_loss(x: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    return _is_plain(x) and weight is None and target.dtype == torch.int64


def _chosen(x: Tensor, target: Tensor, ignored: int) -> Tensor:
    classes = torch.arange(x.shape[1], device=x.device)
    return classes == torch.where(target != ignored, target, -1).unsqueeze(1)


def _nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    if not _takes_loss(x, target, weight):
        return NotImplemented
    counted = target != ignored
    valid = ((target >= 0) & (target < x.shape[1])) | ~counted
    aten._assert_async.msg(valid.all(), "a target of nll_loss or cross_entropy is out of bounds")
    # A sum along the row joins the softmax's kernel, as a look-up could not.
    losses = torch.where(_chosen(x, target, ignored), -_widened(x), 0).sum(1)
    if reduction == _NONE:
        return losses.to(x.dtype), x.new_zeros(())
    count = counted.sum()
    return (losses.sum() / count if reduction == _MEAN else losses.sum()).to(x.dtype), count.to(x)


def _nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, count: Any
) -> Any:
    if not _takes_loss(x, target, weight):
        return NotImplemented
    grad = grad.unsqueeze(1) if reduction == _NONE else grad / count if reduction == _MEAN else grad
    return torch.where(_chosen(x, target, ignored), -grad, 0)


def _power(x: Tensor, exponent: Any) -> Any:
    """Eager keeps a bool that is raised to a bool, where tracing would say that it gives int64."""
    if x.dtype != torch.bool or type(exponent) is not bool:
        return NotImplemented
    return x.clone() if exponent else torch.ones_like(x)


DECOMPOSITIONS = {
    # Autograd detaches each result that it saves, and the partitioner never recomputes that.
    aten.detach.default: aten.alias.default,
    aten.pow.Tensor_Scalar: _power,
    aten._log_softmax.default: _log_softmax,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss_backward,
}
