"""The cross-entropy of a linear layer, a chunk of rows at a time, so that few logits exist at once.

Each chunk is a product, and one kernel for its losses and the gradient of its logits. Two more
products at once turn that into the gradients of the operands, which the backward pass only scales.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ._attachments import may_have_tangents
from ._fuse import fuse
from ._kernel import Kernel, compile
from ._tracing.trace import dtype_name

# Fewer logits than this are not worth saving.
_FEWEST_LOGITS = 1 << 28
# Each chunk reads and writes the weight's gradient, which bounds the speed of shorter ones.
_FEWEST_ROWS, _AMPLE_ROWS = 1024, 2048
_FEWEST_CHUNKS = 4
# A chunk is whole tiles of a product, which have this many rows.
_ROW_STEP = 128
# cuBLAS has only slow kernels for rows that are not a multiple of this many elements.
_ALIGNMENT = 8
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Step(NamedTuple):
    """What is done to each logit before the loss: "mul" by `factor`, "tanh", or only the "cast"."""

    name: str
    # The result's, such as "float32".
    dtype: str
    factor: float = 1.0


class Loss(NamedTuple):
    # The last one casts to the loss's dtype.
    steps: Sequence[Step]
    ignore_index: int
    reduction: str
    label_smoothing: float

    def is_early(self, dtype: torch.dtype) -> bool:
        """Whether the forward pass can give the gradients. float16 needs the loss's scale first."""
        return self.reduction != "none" and dtype is not torch.float16


class Operands(NamedTuple):
    # [rows, width] and [classes, width]
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    # [rows] and [classes]
    target: Tensor
    class_weights: Tensor | None


# From the operands, the loss, the gradients that are wanted and the loss's own gradient, to the
# loss and those gradients. Those of the weight and the bias have the `sum_type`.
Compute = Callable[[Operands, Loss, Sequence[bool], Tensor | None], list[Tensor]]


def is_worth_chunks(rows: int, classes: int, width: int, dtype: torch.dtype) -> bool:
    """A layer that is at most four times as wide as its input is most likely a hidden one.

    With few rows for its width, the weight's gradient in float32 would take what the chunks save.
    """
    is_large = rows >= _FEWEST_CHUNKS * _FEWEST_ROWS and rows * classes >= _FEWEST_LOGITS
    return is_large and classes > 4 * width and rows > 2 * width and dtype in _DTYPES


def cast_to(dtype: torch.dtype) -> Step:
    return Step("cast", dtype_name(dtype))


def step_of(name: str, dtype: torch.dtype, number: Any = None) -> Step | None:
    """For a "cast", a "tanh", or a "mul" or "div" by `number`. None if chunks cannot take it."""
    if dtype not in _DTYPES:
        return None
    if name in ("cast", "tanh"):
        return Step(name, dtype_name(dtype))
    if name not in ("mul", "div") or not number:
        return None
    return Step("mul", dtype_name(dtype), float(number) if name == "mul" else 1 / number)


def sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _wide(loss: Loss) -> torch.dtype:
    return sum_type(getattr(torch, loss.steps[-1].dtype))


def _in_pytorch(operands: Operands, loss: Loss) -> Tensor:
    x, weight, bias, target, class_weights = operands
    logits = functional.linear(x, weight, bias)
    for name, dtype, factor in loss.steps:
        logits = logits * factor if name == "mul" else logits.tanh() if name == "tanh" else logits
        logits = logits.to(getattr(torch, dtype))
    return functional.cross_entropy(
        logits,
        target,
        None if class_weights is None else class_weights.to(logits.dtype),
        ignore_index=loss.ignore_index,
        reduction=loss.reduction,
        label_smoothing=loss.label_smoothing,
    )


@functools.lru_cache(64)
def _compiled(
    code: str, outputs: tuple[str, ...], device: torch.device, *operands: tuple[str, Any, Any]
) -> Kernel:
    """Each operand has its name, its dtype, and a tensor's shape or else None."""
    fields = [{"name": name, "dtype": dtype, "shape": shape} for name, dtype, shape in operands]
    request = {
        "target": "host" if device.type == "cpu" else str(device),
        "tensors": [each for each in fields if each["shape"]],
        "scalars": [{"name": name, "dtype": dtype} for name, dtype, shape in operands if not shape],
        "program": {"code": code, "outputs": outputs},
    }
    return compile(request)


def kernel_for(
    classes: int, like: Tensor, loss: Loss, weighs_classes: bool, differentiates: bool
) -> Kernel:
    """It writes each row's `losses`, and `slopes`, which is the gradient of the `logits`."""
    wide, rows = _wide(loss), _AMPLE_ROWS
    operands: list[tuple[str, Any, Any]] = [
        ("logits", like.dtype, (rows, classes)),
        ("target", torch.int64, (rows,)),
        *[("class_weights", wide, (classes,))] * weighs_classes,
        *[("seed", wide, (rows,))] * differentiates,
    ]
    z = "logits"
    for at, (name, dtype, _) in enumerate((*loss.steps, cast_to(wide))):
        if name == "mul":
            operands.append((f"factor{at}", wide, None))
        z = f"{z} * factor{at}" if name == "mul" else f"tanh({z})" if name == "tanh" else z
        z = f"cast({z}, {dtype})"
    weights = "class_weights" if weighs_classes else "None"
    options = f"{weights}, {loss.ignore_index}, 'none', {loss.label_smoothing}"
    code = f"losses = cross_entropy({z}, target, {options})"
    if not differentiates:
        return _compiled(code, ("losses",), like.device, *operands)
    code += "\nslopes = grad(losses, logits, seed)"
    return _compiled(code, ("losses", "slopes"), like.device, *operands)


def _chunk_rows(rows: int, classes: int) -> int:
    most = max(_AMPLE_ROWS, _FEWEST_LOGITS // 2 // classes)
    even = rows / max(_FEWEST_CHUNKS, math.ceil(rows / most))
    return min(max(math.ceil(even / _ROW_STEP) * _ROW_STEP, _FEWEST_ROWS), rows)


def _divisor(operands: Operands, loss: Loss) -> Tensor:
    """That of a mean. A target out of range is left for the kernel to report."""
    target, weights = operands.target, operands.class_weights
    counts = target != loss.ignore_index
    if weights is not None:
        counts = weights[target.clamp(0, len(weights) - 1)].where(counts, 0)
    return counts.sum(dtype=_wide(loss))


def _add_product(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    """Only a GPU adds a product of 16-bit matrices to a wider one."""
    if total.is_cuda and total.dtype is not left.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)


def in_chunks(
    operands: Operands, loss: Loss, wanted: Sequence[bool], seed: Tensor | None
) -> list[Tensor]:
    """A Compute. Without a `seed`, the gradients are for one of 1."""
    if may_have_tangents() and not any(wanted):
        return [_in_pytorch(operands, loss)]
    x, weight, bias, target, class_weights = operands
    wide, rows, classes = _wide(loss), len(x), len(weight)
    kernel = kernel_for(classes, x, loss, class_weights is not None, any(wanted))
    given: dict[str, Any] = {
        f"factor{at}": step.factor for at, step in enumerate(loss.steps) if step.name == "mul"
    }
    if class_weights is not None:
        given["class_weights"] = class_weights.detach().to(wide)
    divisor = _divisor(operands, loss) if loss.reduction == "mean" else 1
    seed = x.new_ones((), dtype=wide) if seed is None else seed.to(wide)
    seed = (seed / divisor).expand(rows).contiguous()
    if padding := -classes % _ALIGNMENT * (x.itemsize == 2):
        weight = functional.pad(weight, (0, 0, 0, padding))
        bias = None if bias is None else functional.pad(bias, (0, padding))

    size, losses = _chunk_rows(rows, classes), x.new_empty(rows, dtype=wide)
    all_logits, all_slopes = (x.new_empty(n, len(weight)) for n in (size, size * any(wanted)))
    all_slopes[:, classes:] = 0
    of_x = x.new_empty(x.shape) if wanted[0] else None
    of_weight = x.new_empty(weight.shape, dtype=sum_type(x.dtype)) if wanted[1] else None
    of_bias = x.new_zeros(classes, dtype=sum_type(x.dtype)) if wanted[2] else None
    for start in range(0, rows, size):
        part = slice(start, start + size)
        logits, slopes = all_logits[: rows - start], all_slopes[: rows - start]
        if bias is None:
            torch.mm(x[part], weight.T, out=logits)
        else:
            torch.addmm(bias, x[part], weight.T, out=logits)
        if any(wanted):
            given |= {"seed": seed[part], "slopes": slopes[:, :classes]}
        kernel(logits=logits[:, :classes], target=target[part], losses=losses[part], **given)
        if of_x is not None:
            torch.mm(slopes, weight, out=of_x[part])
        if of_weight is not None:
            _add_product(of_weight, slopes.T, x[part], beta=min(start, 1))
        if of_bias is not None:
            of_bias += slopes[:, :classes].sum(0, dtype=of_bias.dtype)

    total = losses if loss.reduction == "none" else losses.sum() / divisor
    results = [
        total.to(getattr(torch, loss.steps[-1].dtype)),
        of_x,
        None if of_weight is None else of_weight[:classes],
        of_bias,
    ]
    return [each for each in results if each is not None]


@functools.cache
def _scaler() -> Callable[[Tensor, Tensor, torch.dtype], Tensor]:
    def scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
        return (gradient.to(sum_type(dtype)) * factor).to(dtype)

    return fuse(scaled)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Compute, loss: Loss, *tensors: Any) -> Tensor:
        operands, wanted = Operands(*tensors), ctx.needs_input_grad[2:5]
        is_early = loss.is_early(operands.x.dtype)
        total, *gradients = compute(operands, loss, [is_early and each for each in wanted], None)
        ctx.save_for_backward(*operands, *gradients)
        ctx.call = compute, loss
        return total

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> Any:
        (compute, loss), wanted, saved = ctx.call, ctx.needs_input_grad[2:5], ctx.saved_tensors
        operands, early = Operands(*saved[:5]), saved[5:]
        found: Sequence[Tensor]
        if torch.is_grad_enabled():
            # As views, they are apart even if one comes from another, as with tied embeddings.
            apart = [None if each is None else each.view_as(each) for each in saved[:5]]
            learned: Any = [each for each, learns in zip(apart, wanted, strict=False) if learns]
            total = _in_pytorch(Operands._make(apart), loss)
            found = torch.autograd.grad(total, learned, seed, create_graph=True)
        elif early:
            found = [_scaler()(each, seed, operands.x.dtype) for each in early]
        else:
            found = [x.to(operands.x.dtype) for x in compute(operands, loss, wanted, seed)[1:]]
        gradients = iter(found)
        return None, None, *(next(gradients) if each else None for each in wanted), None, None


def linear_loss(operands: Operands, loss: Loss, compute: Compute = in_chunks) -> Tensor:
    """`x` and `target` may have several dimensions of rows. The layer's operands have one dtype."""
    x, target = operands.x, operands.target
    operands = operands._replace(x=x.reshape(-1, x.shape[-1]), target=target.reshape(-1))
    total: Tensor
    if operands.x.shape[0] == 0:
        total = _in_pytorch(operands, loss)
    elif torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands):
        total = _Recorded.apply(compute, loss, *operands)  # type: ignore[no-untyped-call]
    else:
        (total,) = compute(operands, loss, [False] * 3, None)
    return total.view(target.shape) if loss.reduction == "none" else total
