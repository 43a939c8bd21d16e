"""The table's rows for ATen's operators that PyTorch's public functions lack or spell otherwise.

A row takes every argument of the operator's schema, in order. Its results may be wider than the
operator's, since the backend casts each. An ATen operator with no row here means what the public
function of its name does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from . import indexing, layers, norms, operations, views
from .casts import cast, widened
from .elementwise import FUNCTIONS, Operation, where
from .values import Value, untraceable

ROWS: dict[str, Operation] = {}
# These make a tensor of nothing, so they take the trace first. Its `results` are the operator's.
MAKERS: dict[str, Operation] = {}
_REDUCTIONS = ("none", "mean", "sum")


def operation_for(operator: Any) -> Operation | None:
    """What traces a call of one of ATen's overloads, given the trace and the call's arguments."""
    name, overload = operator._opname, operator.__name__
    row = ROWS.get(overload) or ROWS.get(name)
    if not row and name not in MAKERS:
        public = operations.named(name)
        return public and (lambda _, *args, **kwargs: public(*args, **kwargs))

    def apply(trace: Any, *args: Any, **kwargs: Any) -> Any:
        rest = operator._schema.arguments[len(args) :]
        args += tuple(kwargs.get(each.name, each.default_value) for each in rest)
        return row(*args) if row else MAKERS[name](trace, *args)

    return apply


def _row(names: str, row: Operation, table: dict[str, Operation] = ROWS) -> None:
    table.update(dict.fromkeys(names.split(), row))


def _fill(trace: Any, number: Any) -> Value:
    dtype, shape = trace.results[0]
    return views.expand(trace.constant(number, dtype), shape)


def _arange(trace: Any, *args: Any) -> Any:
    bounds, (length,) = args[:-4], trace.results[0].shape
    if not all(isinstance(trace.example(each), int) for each in bounds):
        raise untraceable("arange of floats")
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return FUNCTIONS["add"](FUNCTIONS["mul"](views.arange(trace, length), step), start)


_row("zeros zeros_like new_zeros zero", lambda trace, *_: _fill(trace, 0), MAKERS)
_row("ones ones_like new_ones", lambda trace, *_: _fill(trace, 1), MAKERS)
_row("scalar_tensor", lambda trace, number, *_: _fill(trace, number), MAKERS)
_row("full full_like fill", lambda trace, _, number, *__: _fill(trace, number), MAKERS)
_row("new_full", lambda trace, _, __, number, *___: _fill(trace, number), MAKERS)
_row("copy", lambda trace, _, x, *__: views.expand(x, trace.results[0].shape), MAKERS)
_row("arange", _arange, MAKERS)


def _shape(x: Any) -> Sequence[Any]:
    return x.trace.results[0].shape  # type: ignore[no-any-return]


def _slice(x: Any, dim: int, start: Any, end: Any, step: Any) -> Any:
    return views.sliced(x, dim % x.ndim, slice(start, end, step))


def _split(x: Any, _: Any, dim: int) -> Any:
    return views.parts(x, [each.shape[dim] for each in x.trace.results], dim % x.ndim)


def _start(start: Any, size: Any) -> Any:
    """Where a slice that is not empty starts."""
    if start is None or start >= 0:
        return start or 0
    if not views.is_symbolic(size + start):
        return max(size + start, 0)
    # Only the backend has such sizes, and kcd.fuse is spared this slow import.
    import sympy  # type: ignore[import-untyped]

    return sympy.Max(size + start, 0)


def _slice_backward(grad: Any, shape: Any, dim: int, start: Any, _: Any, step: Any) -> Any:
    dim %= len(shape)
    start, length = _start(start, shape[dim]), grad.shape[dim]
    # Interleaving before the ends are padded keeps pairs of even and odd elements together.
    before = start % step if type(start) is type(step) is int else 0
    if step != 1:
        parted = views.padded(views.unsqueeze(grad, dim + 1), dim + 1, before, step - 1 - before)
        grad = views.reshape(parted, [*shape[:dim], length * step, *shape[dim + 1 :]])
    return views.padded(grad, dim, start - before, shape[dim] - (start - before) - length * step)


def _select_backward(grad: Any, shape: Any, dim: int, index: Any) -> Any:
    return _slice_backward(views.unsqueeze(grad, dim), shape, dim, index, None, 1)


def _slice_scatter(x: Any, part: Any, dim: int, start: Any, _: Any, step: Any) -> Any:
    if step != 1:
        raise untraceable("slice_scatter(step=...)")
    dim %= x.ndim
    start = _start(start, x.shape[dim])
    before = views.sliced(x, dim, slice(start))
    after = views.sliced(x, dim, slice(start + part.shape[dim], None))
    return views.cat([before, cast(part, x.dtype), after], dim)


def _select_scatter(x: Any, part: Any, dim: int, index: Any) -> Any:
    return _slice_scatter(x, views.unsqueeze(part, dim), dim, index, None, 1)


def _index(x: Any, indices: Sequence[Any]) -> Any:
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    return indexing.look_up(x, {dim: indexing.integers(x.trace, i) for dim, i in given.items()})


_row("alias detach clone _to_copy lift_fresh_copy convert_element_type", lambda x, *_: x)
_row("view.default _unsafe_view squeeze", lambda x, *_: views.reshape(x, _shape(x)))
_row("expand", lambda x, *_: views.expand(x, _shape(x)))
_row("slice.Tensor", _slice)
_row("select.int", views.select)
_row("split.Tensor split_with_sizes", _split)
_row("slice_backward", _slice_backward)
_row("select_backward", _select_backward)
_row("slice_scatter", _slice_scatter)
_row("select_scatter", _select_scatter)
_row("constant_pad_nd", lambda x, widths, value: views.pad(x, widths, value=value))
_row("index.Tensor _unsafe_index.Tensor", _index)
_row("embedding", lambda table, index, *_: indexing.select_indices(table, 0, index))


def _gelu_backward(grad: Any, x: Any, approximate: str) -> Any:
    if approximate == "none":
        bell = (-0.5 * x * x).exp() * (2 * math.pi) ** -0.5
        return grad * (0.5 * (1 + (x * 0.5**0.5).erf()) + x * bell)
    # This form of gelu is x * sigmoid(u), for a cubic u.
    scale = 2 * (2 / math.pi) ** 0.5
    gate = (scale * x * (1 + 0.044715 * x * x)).sigmoid()
    return grad * (gate + x * gate * (1 - gate) * scale * (1 + 0.134145 * x * x))


def _threshold_backward(grad: Any, x: Any, threshold: Any) -> Any:
    return where(x <= threshold, 0, grad)


def _in_float32(formula: Operation) -> Operation:
    """As one operator, whose steps round nothing."""
    return lambda *args: formula(*(widened(x) if type(x) is Value else x for x in args))


_STEPS: dict[str, Operation] = {
    "gelu_backward": _gelu_backward,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "silu_backward": lambda grad, x: grad * x.sigmoid() * (1 + x * (1 - x.sigmoid())),
    "native_dropout_backward": lambda grad, mask, scale: grad * mask * scale,
}
ROWS |= {name: _in_float32(formula) for name, formula in _STEPS.items()}
_row("threshold_backward", _threshold_backward)
_row("log_sigmoid_forward", lambda x: (FUNCTIONS["logsigmoid"](x),))
_row("_prelu_kernel", FUNCTIONS["prelu"])


def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: Any) -> Any:
    norms.require_alike(x, weight, bias)
    return (layers.layer_norm(x, shape, weight, bias, eps),)


def _group_norm(x: Any, weight: Any, bias: Any, *sizes: Any) -> Any:
    norms.require_alike(x, weight, bias)
    return (layers.group_norm(x, sizes[3], weight, bias, sizes[4]),)


def _softmax(name: str, x: Any, dim: int, _: Any) -> Any:
    return layers.softmax(name, widened(x), dim)


def _safe_softmax(x: Any, dim: int, _: Any) -> Any:
    x = cast(x, x.trace.results[0].dtype)
    return where(x.amax(dim, True) == -math.inf, 0, _softmax("softmax", x, dim, None))


def _nll_loss(x: Any, target: Any, weight: Any, reduction: int, ignored: Any) -> Any:
    """Also gives the weight of all that counts."""
    named = {"ignore_index": ignored, "reduction": _REDUCTIONS[reduction]}
    loss = layers.classification_loss("nll_loss", x, target, weight, **named)
    if not reduction and x.ndim > 1:
        return loss, x.trace.constant(0, x.dtype)
    counts = target != ignored
    if weight is None:
        return loss, counts.sum()
    shares = indexing.select_indices(weight, 0, where(counts, target, 0))
    return loss, widened(where(counts, shares, 0)).sum()


def _loss(name: str, x: Any, target: Any, reduction: int, *more: Any) -> Any:
    named = dict(zip(layers.LOSS_PARAMETERS.get(name, ()), more, strict=True))
    return layers.FUNCTIONS[name](x, target, reduction=_REDUCTIONS[reduction], **named)


def _loss_backward(
    slope: Operation, grad: Any, x: Any, target: Any, reduction: int, *more: Any
) -> Any:
    gradient = slope(widened(x) - widened(target), *more) * widened(grad)
    return gradient / math.prod(gradient.shape) if _REDUCTIONS[reduction] == "mean" else gradient


def _with_logits(x: Any, target: Any, weight: Any, pos_weight: Any, reduction: int) -> Any:
    named = {"reduction": _REDUCTIONS[reduction], "pos_weight": pos_weight}
    return layers.FUNCTIONS["binary_cross_entropy_with_logits"](x, target, weight, **named)


# Where their statistics are wanted, the backend has taken these apart, with norms.py.
_row("native_layer_norm", _layer_norm)
_row("native_group_norm", _group_norm)
_row("_fused_rms_norm", lambda *args: (layers.rms_norm(*args),))
_row("_softmax", functools.partial(_softmax, "softmax"))
_row("_log_softmax", functools.partial(_softmax, "log_softmax"))
_row("_safe_softmax", _safe_softmax)
_row("_softmax_backward_data", norms.softmax_backward)
_row("_log_softmax_backward_data", norms.log_softmax_backward)
_row("native_layer_norm_backward", norms.layer_norm_backward)
_row("_fused_rms_norm_backward", norms.rms_norm_backward)
_row("native_group_norm_backward", norms.group_norm_backward)
_row("native_batch_norm_backward", norms.batch_norm_backward)
_row("nll_loss_forward nll_loss2d_forward", _nll_loss)
_row("binary_cross_entropy_with_logits", _with_logits)
_SLOPES: dict[str, Operation] = {
    "mse_loss": lambda gap: gap * 2,
    "huber_loss": lambda gap, delta: gap.clamp(-delta, delta),
    "smooth_l1_loss": lambda gap, beta: (gap / beta).clamp(-1, 1) if beta else gap.sign(),
}
for _name, _slope in _SLOPES.items():
    _row(_name, functools.partial(_loss, _name))
    _row(f"{_name}_backward", functools.partial(_loss_backward, _slope))
