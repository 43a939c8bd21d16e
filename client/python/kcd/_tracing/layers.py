"""PyTorch's softmaxes, norms and losses on whole tensors, in the functions of docs/programs.md."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from . import norms, views
from .casts import cast, narrowed, symbolic, widened
from .reductions import unrolled_softmax, vector_norm
from .sources import refusal
from .terms import LIST, Term
from .trace import Kind
from .values import Value, Vector, untraceable


def _terms(input: Value, *operands: Any) -> list[Any]:
    """Those of tensors and numbers, any of which may be None."""
    return ["None" if each is None else input.trace.term(each) for each in operands]


def _layer(name: str, input: Value, *terms: Term, shape: Sequence[int] | None = None) -> Value:
    """The result has the input's dtype, and by default its shape."""
    if not input.dtype.is_floating_point:
        raise refusal(f"`{name}` needs floats, not {input.dtype}; call .float() first")
    trace: Any = input.trace
    trace.folds = True
    kind = Kind(input.dtype, tuple(input.shape if shape is None else shape))
    return input.trace.emit((name, input.name, *terms), kind)


def _note_statistics(input: Value, dims: Sequence[int], centres: bool, shape: Term = "") -> None:
    """Those of a norm if it `centres`, and else of a softmax, as the language finds them."""
    if 0 in input.shape or not 0 < input.ndim < views.MOST_DIMENSIONS:
        return
    x: Term = input.name if input.dtype is torch.float64 else ("cast", input.name, "float32")
    x, over = ("reshape", x, shape) if shape else x, str([*dims])
    most = "amax", x, over, "True"
    of_softmax = most, ("sum", ("exp", ("-", x, most)), over, "True")
    terms = (("norm_mean", x, over), ("norm_var", x, over)) if centres else of_softmax
    trace: Any = input.trace
    trace.statistics += [(input.name, term) for term in terms]


def _grouped(input: Value, groups: Term, *args: Any) -> Value:
    sizes = views.sizes_of(input, range(input.ndim))
    shape = LIST, *sizes[:1], groups, "-1", *sizes[2:]
    _note_statistics(input, range(2, input.ndim + 1), True, shape)
    return _layer("group_norm", input, groups, *_terms(input, *args))


def softmax(
    name: str, input: Any, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 0
) -> Any:
    if dim is None:
        # PyTorch's old rule.
        dim = 0 if input.ndim in (0, 1, 3) else 1
    input = input if dtype is None else cast(input, dtype)
    if isinstance(input, Vector):
        return unrolled_softmax(name, input, dim)
    _note_statistics(input, [int(dim)], False)
    return _layer(name, input, str(int(dim)))


def _logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Any:
    if not input.dtype.is_floating_point:
        input = cast(input, torch.get_default_dtype())
    if isinstance(input, Vector):
        return unrolled_softmax("logsumexp", input, dim, keepdim)
    return input.trace.reduce("logsumexp", input, dim, keepdim, None)


def _row(input: Value, shape: Any) -> Term:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise refusal(f"shape {list(input.shape)} does not end in {list(shape)}")
    return LIST, *views.sizes_of(input, range(-len(shape), 0))


def layer_norm(
    input: Value,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    *_: Any,
) -> Value:
    row = _row(input, normalized_shape)
    count = 1 if isinstance(normalized_shape, int) else len(normalized_shape)
    _note_statistics(input, range(-count, 0), True)
    return _layer("layer_norm", input, row, *_terms(input, weight, bias, eps))


def rms_norm(input: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    return _layer("rms_norm", input, _row(input, normalized_shape), *_terms(input, weight, eps))


def group_norm(
    input: Value, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5, *_: Any
) -> Value:
    return _grouped(input, str(int(num_groups)), weight, bias, eps)


def _with_statistics(
    input: Value, mean: Any, variance: Any, weight: Any, bias: Any, eps: Any
) -> Any:
    """A batch or instance norm that is not training."""
    if mean is None or variance is None:
        raise refusal("a norm that is not training needs its running mean and variance")
    tensors = (symbolic(input.trace, each) for each in (weight, bias, mean, variance))
    results = norms.batch_norm(input, *tensors, training=False, momentum=None, eps=eps)  # type: ignore[misc]
    return narrowed(results[0], input.dtype)


def _keep_statistics(input: Any, dims: list[int], mean: Any, variance: Any, momentum: Any) -> None:
    """Moves running statistics towards those over `dims`. An instance norm averages its batch's."""
    if (count := math.prod(input.shape[dim] for dim in dims)) == 1:
        raise refusal(f"a norm that trains needs more than one value to go by in {[*input.shape]}")
    if mean is None and variance is None:
        return
    if mean is None or variance is None:
        raise refusal("a norm needs both its running mean and its running variance, or neither")
    found = torch.var_mean(widened(input), dims, correction=0, keepdim=True)
    variances, means = (each.mean([0, *range(2, input.ndim)]) for each in found)
    for old, new in ((mean, means), (variance, norms.unbiased(variances, count))):
        input.trace.update(old, functools.partial(norms.moved_towards, new, momentum))


def _batch_norm(
    input: Value,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Any:
    if not training:
        return _with_statistics(input, running_mean, running_var, weight, bias, eps)
    _keep_statistics(input, [0, *range(2, input.ndim)], running_mean, running_var, momentum)
    _note_statistics(input, [0, *range(2, input.ndim)], True)
    return _layer("batch_norm", input, *_terms(input, weight, bias, eps))


def _instance_norm(
    input: Value,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Any:
    if not use_input_stats:
        return _with_statistics(input, running_mean, running_var, weight, bias, eps)
    _keep_statistics(input, [*range(2, input.ndim)], running_mean, running_var, momentum)
    return _grouped(input, ("size", input.name, "1"), weight, bias, eps)


def _normalize(
    input: Value, p: float = 2.0, dim: Any = 1, eps: Any = 1e-12, out: Any = None
) -> Any:
    if p not in (1, 2, math.inf) or out is not None:
        raise untraceable("normalize(p=...)" if out is None else "normalize_")
    return input / vector_norm(input, p, dim, True).clamp_min(eps)


def _glu(input: Value, dim: int = -1) -> Any:
    if input.shape[dim] % 2:
        raise refusal(f"`glu` needs an even size in dimension {dim} of {list(input.shape)}")
    dim = views.dim_of(input, dim)
    linear, gate = views.parts(widened(input), [input.shape[dim] // 2] * 2, dim)
    return narrowed(linear * gate.sigmoid(), input.dtype)


def _dropout(input: Value, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """PyTorch draws the mask, now, as eager would for a tensor of this shape."""
    if not 0 <= p <= 1:
        raise refusal(f"`p` is {p}; give a probability from 0 to 1")
    if not training or p == 0 or 0 in input.shape:
        return input
    if inplace:
        raise untraceable("dropout_")
    trace: Any = input.trace
    if (tensor := trace.input_of(input)) is not None:
        return trace.wrap(torch.nn.functional.dropout(tensor, p))
    if p == 1:
        return input.mul(0)
    like = torch.empty(input.shape, dtype=input.dtype, device=input.device)
    mask = trace.wrap(torch.native_dropout(like, p, True)[1])
    return narrowed(widened(input) * mask * (1 / (1 - p)), input.dtype)


def _reduction(reduction: str, size_average: Any, reduce: Any) -> str:
    if size_average is not None or reduce is not None:
        raise refusal("`size_average` and `reduce` are deprecated; pass `reduction`")
    if reduction not in ("none", "sum", "mean"):
        raise refusal(f'`reduction` is {reduction!r}; use "none", "sum" or "mean"')
    return reduction


def classification_loss(
    name: str,
    input: Value,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    if not 0 <= label_smoothing <= 1:
        raise refusal(f"`label_smoothing` is {label_smoothing}; it must be from 0 to 1")
    for other in (target, weight):
        if other is not None and other.dtype.is_floating_point and other.dtype != input.dtype:
            input = cast(input, torch.promote_types(input.dtype, other.dtype))
    each = input.shape[:1] + input.shape[2:] if input.ndim > 1 else ()
    if name == "cross_entropy":
        _note_statistics(input, [int(input.ndim > 1)], False)
    terms = _terms(input, target, weight, ignore_index)
    terms.append(repr(_reduction(reduction, size_average, reduce)))
    terms += _terms(input, label_smoothing) if label_smoothing else []
    return _layer(name, input, *terms, shape=each if reduction == "none" else ())


def _reduced(losses: Any, dtype: torch.dtype, reduction: str) -> Any:
    return narrowed(losses if reduction == "none" else getattr(losses, reduction)(), dtype)


def _huber(gap: Any, delta: Any = 1.0) -> Any:
    size = gap.abs()
    return (0.5 * size * size).where(size < delta, (size - 0.5 * delta) * delta)


def _smooth_l1(gap: Any, beta: Any = 1.0) -> Any:
    if beta < 0:
        raise refusal(f"`beta` is {beta}; it must not be negative")
    return _huber(gap, beta) / beta if beta else gap.abs()


def _huber_loss(
    input: Value, target: Any, reduction: str = "mean", delta: Any = 1.0, weight: Any = None
) -> Any:
    if delta <= 0:
        raise refusal(f"`delta` is {delta}; it must be positive")
    measure = functools.partial(_huber, delta=delta)
    return _distance_loss(measure, input, target, reduction=reduction, weight=weight)


def _smooth_l1_loss(input: Value, target: Any, *args: Any, beta: Any = 1.0, **kwargs: Any) -> Any:
    return _distance_loss(functools.partial(_smooth_l1, beta=beta), input, target, *args, **kwargs)


def _kl_div(
    input: Value,
    target: Any,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Any:
    target = symbolic(input.trace, target)
    x, t = widened(input), widened(target)
    losses = t.exp() * (t - x) if log_target else (t * t.log()).where(t != 0, 0) - t * x
    dtype = torch.promote_types(input.dtype, target.dtype)
    if reduction == "batchmean":
        return _reduced(losses / (input.shape[0] if input.ndim else 1), dtype, "sum")
    return _reduced(losses, dtype, _reduction(reduction, size_average, reduce))


def _distance_loss(
    measure: views.Operation,
    input: Value,
    target: Any,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    weight: Any = None,
) -> Any:
    if weight is not None:
        raise refusal("kcd cannot trace this loss with a `weight`; multiply by it, and then sum")
    target = symbolic(input.trace, target)
    losses = measure(widened(input) - widened(target))
    dtype = torch.promote_types(input.dtype, target.dtype)
    return _reduced(losses, dtype, _reduction(reduction, size_average, reduce))


def _binary_cross_entropy_with_logits(
    input: Value,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    pos_weight: Any = None,
) -> Any:
    target = symbolic(input.trace, target)
    if target.shape != input.shape:
        raise refusal(f"the target has shape {list(target.shape)}, not {list(input.shape)}")
    x, t = widened(input), widened(target)
    tail = torch.nn.functional.logsigmoid(x)
    if pos_weight is not None:
        tail = tail * ((widened(symbolic(input.trace, pos_weight)) - 1) * t + 1)
    losses = (1 - t) * x - tail
    losses = losses if weight is None else losses * weight
    return _reduced(losses, target.dtype, _reduction(reduction, size_average, reduce))


# The names of those that ATen's operator takes after `reduction`.
LOSS_PARAMETERS = {"huber_loss": ("delta",), "smooth_l1_loss": ("beta",)}
FUNCTIONS: dict[str, views.Operation] = {
    **{name: functools.partial(softmax, name) for name in ("softmax", "log_softmax")},
    **{x: functools.partial(classification_loss, x) for x in ("cross_entropy", "nll_loss")},
    "logsumexp": _logsumexp,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "group_norm": group_norm,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "normalize": _normalize,
    "glu": _glu,
    "dropout": _dropout,
    "mse_loss": functools.partial(_distance_loss, torch.square),
    "l1_loss": functools.partial(_distance_loss, torch.abs),
    "huber_loss": _huber_loss,
    "smooth_l1_loss": _smooth_l1_loss,
    "kl_div": _kl_div,
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
}
