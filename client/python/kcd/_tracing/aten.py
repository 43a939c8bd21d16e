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

from . import indexing, layers, norms, operations, products, reductions, views, windows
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


def _slice_scatter(x: Any, part: Any, dim: int, start: Any, _: Any, step: Any) -> Any:
    if step != 1:
        raise untraceable("slice_scatter(step=...)")
    dim %= x.ndim
    before = views.sliced(x, dim, slice(start or 0))
    after = views.sliced(
        views.sliced(x, dim, slice(start, None)), dim, slice(part.shape[dim], None)
    )
    return views.cat([before, cast(part, x.dtype), after], dim)


def _select_scatter(x: Any, part: Any, dim: int, index: Any) -> Any:
    return _slice_scatter(x, views.unsqueeze(part, dim), dim, index, None, 1)


def _index(x: Any, indices: Sequence[Any]) -> Any:
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    return indexing.look_up(x, {dim: indexing.integers(x.trace, i) for dim, i in given.items()})


def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool) -> Any:
    given = [(dim, each) for dim, each in enumerate(indices) if each is not None]
    if not accumulate or len(given) != 1:
        raise untraceable("index_put, unless it adds along one dimension")
    dim, index = given[0][0], indexing.integers(x.trace, given[0][1])
    values = views.expand(values, (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]))
    return indexing.scattered(
        "index_add", x, dim, where(index.lt(0), index + x.shape[dim], index), values
    )


def _embedding_backward(grad: Any, index: Any, rows: Any, padding: int, scales: bool) -> Any:
    if scales:
        raise untraceable("embedding(scale_grad_by_freq=True)")
    grad = grad if padding < 0 else where((index == padding).unsqueeze(-1), 0, grad)
    return indexing.scattered("index_add", _fill(grad.trace, 0), 0, index, grad)


def _extreme(name: str, x: Any, dim: int, keepdim: bool) -> Any:
    return tuple(reductions.reduce(f"{each}{name}", x, dim, keepdim) for each in ("a", "arg"))


_row("alias detach clone _to_copy lift_fresh_copy convert_element_type", lambda x, *_: x)
_row("view.default _unsafe_view squeeze", lambda x, *_: views.reshape(x, _shape(x)))
_row("expand", lambda x, *_: views.expand(x, _shape(x)))
_row("slice.Tensor", _slice)
_row("select.int", views.select)
_row("split.Tensor split_with_sizes", _split)
_row("slice_scatter", _slice_scatter)
_row("select_scatter", _select_scatter)
_row("constant_pad_nd", lambda x, widths, value: views.pad(x, widths, value=value))
_row("index.Tensor _unsafe_index.Tensor", _index)
_row("index_put _unsafe_index_put", _index_put)
_row("embedding_dense_backward", _embedding_backward)
_row("max.dim", functools.partial(_extreme, "max"))
_row("min.dim", functools.partial(_extreme, "min"))
_row("embedding", lambda table, index, *_: indexing.select_indices(table, 0, index))


def _threshold_backward(grad: Any, x: Any, threshold: Any) -> Any:
    return where(x <= threshold, 0, grad)


def _in_float32(formula: Operation) -> Operation:
    """As one operator, whose steps round nothing."""
    return lambda *args: formula(*(widened(x) if type(x) is Value else x for x in args))


# The language's `grad` gives none of these, which start from a result or leave a sum undone.
_STEPS: dict[str, Operation] = {
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "_prelu_kernel_backward": lambda grad, x, weight: (
        where(x > 0, grad, weight * grad),
        where(x > 0, 0, x * grad),
    ),
    "native_dropout_backward": lambda grad, mask, scale: grad * mask * scale,
}
ROWS |= {name: _in_float32(formula) for name, formula in _STEPS.items()}
_row("threshold_backward", _threshold_backward)
_row("log_sigmoid_forward", lambda x: (FUNCTIONS["logsigmoid"](x),))
_row("_prelu_kernel", FUNCTIONS["prelu"])


def _addmm(bias: Any, left: Any, right: Any, beta: Any, alpha: Any) -> Any:
    if (beta, alpha) != (1, 1):
        raise untraceable("addmm(beta=..., alpha=...)")
    return products.traced("matmul", left, right) + bias


_row("mm.default", functools.partial(products.traced, "matmul"))
_row("addmm.default", _addmm)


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
for _name in ("mse_loss", "huber_loss", "smooth_l1_loss"):
    _row(_name, functools.partial(_loss, _name))


def _pool_offsets(x: Any, *args: Any) -> Any:
    return windows.pooled("max_pool_offsets", x, windows.Window(*args[:4]), args[4])


def _pool_backward(grad: Any, offsets: Any, _: Any, *args: Any) -> Any:
    lists = (views.term_of(grad, [*each]) for each in (_shape(grad), *args[:4]))
    return views.moved(grad, "max_pool_backward", [offsets.name, *lists], _shape(grad))


def _pick_backward(zeros: Any, dim: int, index: Any, source: Any) -> Any:
    shape = zeros.shape[dim], *[1] * (zeros.ndim - 1 - dim % zeros.ndim)
    return where(views.reshape(views.arange(zeros.trace, shape[0]), shape) == index, source, 0)


def _pad(mode: str, x: Any, widths: Any) -> Any:
    return views.pad(x, widths, mode)


# The backend's own.
_row("pick_backward", _pick_backward)
_row("max_pool_offsets", _pool_offsets)
_row("max_pool_backward", _pool_backward)
_row("_adaptive_avg_pool2d", functools.partial(windows.adaptive_avg_pool, 2))
for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    _row(f"{_name}_pad1d {_name}_pad2d {_name}_pad3d", functools.partial(_pad, _mode))


def _gradient(name: str, grad: Any, x: Any, *args: Any) -> Any:
    """The language's gradient of an operator's first argument, which may be just its shape."""
    trace, grad = grad.trace, widened(grad)
    if type(x) is not Value:
        x = views.expand(trace.constant(0, grad.dtype), x)
    leaf = widened(x).detach()
    forward = ROWS.get(name) or operations.named(name)
    assert forward
    result = forward(leaf, *(widened(each) if type(each) is Value else each for each in args))
    return trace.emit(("grad", result.name, leaf.name, grad.name), trace.kind(leaf))


def _times_slope(name: str, grad: Any, x: Any, *args: Any) -> Any:
    """A large gradient would overflow between the steps of the chain rule, as eager's does not."""
    x = widened(x)
    ones = views.expand(x.trace.constant(1, x.dtype), x.shape)
    return widened(grad) * _gradient(name, ones, x, *args)


def _elu_backward(grad: Any, *args: Any) -> Any:
    *parameters, is_result, x = args
    if is_result:
        raise untraceable("elu_")
    return _gradient("elu", grad, x, *parameters)


# The gradient of each takes the gradient of its result, and then its own arguments.
_DIFFERENTIATED = """
    hardswish hardsigmoid hardtanh softplus hardshrink softshrink glu mse_loss
    huber_loss smooth_l1_loss unfold avg_pool2d avg_pool3d reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
"""
for _name in _DIFFERENTIATED.split():
    _row(f"{_name}_backward", functools.partial(_gradient, _name))
for _name in ("gelu", "silu", "mish"):
    _row(f"{_name}_backward", functools.partial(_times_slope, _name))
_row("slice_backward", functools.partial(_gradient, "slice.Tensor"))
_row("select_backward", functools.partial(_gradient, "select.int"))
_row("leaky_relu_backward", lambda *args: _gradient("leaky_relu", *args[:3]))
_row("cumsum_backward", lambda grad, dim: _gradient("cumsum", grad, grad.shape, dim))
_row("elu_backward", _elu_backward)
_row(
    "_adaptive_avg_pool2d_backward",
    lambda grad, x: _gradient("_adaptive_avg_pool2d", grad, x, grad.shape[-2:]),
)
