"""Subscripts and gathers of whole tensors."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from . import views
from .casts import symbolic
from .sources import refusal
from .terms import LOOK_UP
from .trace import Kind, broadcast_shapes
from .values import Value, untraceable


def _is_basic(index: Any) -> bool:
    is_integer = isinstance(index, numbers.Integral) and not isinstance(index, bool)
    return is_integer or index is None or index is ... or type(index) is slice


def _in_pytorch(trace: Any, table: Value, indices: Sequence[Any]) -> list[Any] | None:
    """The table and the indices as PyTorch takes them, if the function computed none of them."""
    plain = [trace.input_of(x) if type(x) is Value else x for x in (table, *indices)]
    pairs = zip(plain, (table, *indices), strict=True)
    return None if any(x is None and given is not None for x, given in pairs) else plain


def integers(trace: Any, index: Any) -> Value:
    if type(index) in (list, tuple, range):
        index = torch.tensor(index, dtype=None if index else torch.int64, device=trace.device)
    if not isinstance(index, Value | torch.Tensor):
        raise refusal(f"kcd cannot trace an index that is a {type(index).__name__}")
    if index.dtype in (torch.bool, torch.uint8):
        raise refusal(
            f"PyTorch takes a {index.dtype} index for a mask, and the result's size would depend "
            "on it; use torch.where, or look up with index.long()"
        )
    return symbolic(trace, index)  # type: ignore[no-any-return]


def look_up(value: Value, picks: dict[int, Value]) -> Any:
    """`picks` has the index of each of some dimensions."""
    dims = [*picks]
    table = value.movedim(dims, [*range(len(dims))]) if dims[-1] >= len(dims) else value
    picked = broadcast_shapes(each.shape for each in picks.values())
    term = LOOK_UP, table.name, *map(value.trace.term, picks.values())
    trace: Any = value.trace
    trace.scatters = True
    found = value.trace.emit(term, Kind(value.dtype, (*picked, *table.shape[len(dims) :])))
    # The indices' dimensions stand where they were, unless others lay among them.
    if dims[0] == 0 or dims[-1] - dims[0] >= len(dims):
        return found
    return found.movedim([*range(len(picked))], [*range(dims[0], dims[0] + len(picked))])


def subscript(trace: Any, value: Value, index: Any) -> Any:
    given = [*index] if type(index) is tuple else [index]
    if all(map(_is_basic, given)):
        return trace.view(value, lambda: _subscript(trace, value, given), lambda x: x[index])
    if Value not in map(type, given) and (plain := _in_pytorch(trace, value, given)):
        return trace.wrap(plain[0][tuple(plain[1:]) if type(index) is tuple else plain[1]])
    if type(index) is list and not all(isinstance(each, numbers.Integral) for each in index):
        raise refusal(
            "PyTorch may take this list for a tuple of indices; write a tuple, or a tensor"
        )
    return _subscript(trace, value, given)


def _subscript(trace: Any, value: Value, given: list[Any]) -> Any:
    rest = value.ndim - sum(each is not None and each is not ... for each in given)
    if rest < 0 or sum(each is ... for each in given) > 1:
        raise IndexError(f"too many indices for a tensor of {value.ndim} dimensions")
    dim, picks = 0, {}
    for each in given:
        if each is ...:
            dim += rest
            continue
        if each is None:
            value = views.unsqueeze(value, dim)
        elif type(each) is slice:
            value = (
                value
                if each.start is each.stop is each.step is None
                else views.sliced(value, dim, each)
            )
        elif _is_basic(each):
            value = views.select(value, dim, each)
            continue
        elif (found := integers(trace, each)).ndim:
            picks[dim] = found
        else:
            # PyTorch takes a 0-d tensor for an integer.
            value = look_up(value, {dim: found})
            continue
        dim += 1
    return look_up(value, picks) if picks else trace.copy(value)


def _gather(input: Value, dim: int, index: Any, *, sparse_grad: bool = False) -> Any:
    trace = input.trace
    if sparse_grad:
        raise untraceable("gather(sparse_grad=True)")
    index = integers(trace, index)
    if not input.ndim or not index.ndim:
        found = _gather(input.reshape(input.shape or 1), dim, index.reshape(index.shape or 1))
        return found.reshape(index.shape)
    dim = views.dim_of(input, dim)
    return _indexed("gather", input, dim, [index], index.shape)


def _indexed(name: str, x: Value, dim: int, others: Sequence[Value], shape: Sequence[int]) -> Value:
    trace: Any = x.trace
    trace.scatters = True
    return views.moved(x, name, [str(dim), *(each.name for each in others)], shape)


def scattered(name: str, x: Any, dim: int, index: Value, source: Value) -> Value:
    """A call of the language's `scatter_add` or `index_add`."""
    if source.dtype != x.dtype:
        raise refusal(f"`{name}` cannot add {source.dtype} to {x.dtype}; convert one of them")
    if x.dtype is torch.bool:
        counts = scattered(name, x.int(), dim, index, source.int())
        return counts.bool()  # type: ignore[no-any-return]
    x.trace.folds = True
    return _indexed(name, x, views.dim_of(x, dim), [index, source], x.shape)


def _scatter_add(input: Value, dim: int, index: Any, src: Any) -> Any:
    operands = input, integers(input.trace, index), symbolic(input.trace, src)
    x, index, src = (each if each.ndim else each.reshape(1) for each in operands)
    result = scattered("scatter_add", x, dim, index, src) if index.numel() else x
    return result if input.ndim else result.reshape(())


def _index_add(input: Value, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
    operands = input, integers(input.trace, index), symbolic(input.trace, source)
    x, index, source = (each if each.ndim else each.reshape(1) for each in operands)
    if index.ndim > 1:
        raise refusal(f"`index_add` needs a vector of indices, not {list(index.shape)}")
    if type(alpha) is not int or alpha != 1:
        source = source * source.trace.constant(alpha, source.dtype)
    result = scattered("index_add", x, dim, index, source)
    return result if input.ndim else result.reshape(())


def select_indices(table: Value, dim: int, index: Value) -> Value:
    shape = (*table.shape[:dim], *index.shape, *table.shape[dim + 1 :])
    return _indexed("index_select", table, dim, [index], shape)


def _index_select(input: Value, dim: int, index: Any) -> Any:
    index = integers(input.trace, index)
    if index.ndim > 1:
        raise refusal(f"`index_select` needs a vector of indices, not {list(index.shape)}")
    if not input.ndim:
        return _index_select(input.reshape(1), dim, index).reshape(())
    return select_indices(input, views.dim_of(input, dim), index.reshape(index.numel()))


def _embedding(input: Value, weight: Any, padding_idx: int | None = None, **options: Any) -> Any:
    trace = input.trace
    table, index = symbolic(trace, weight), integers(trace, input)
    for name in filter(options.get, ("max_norm", "scale_grad_by_freq", "sparse")):
        plain = _in_pytorch(trace, table, [index])
        if not plain or not (plain[0].requires_grad and torch.is_grad_enabled()):
            raise untraceable(f"embedding({name}=...)")
        found = torch.nn.functional.embedding(plain[1], plain[0], padding_idx, **options)
        return symbolic(trace, found)
    rows = select_indices(table, 0, index)
    if padding_idx is None:
        return rows
    is_padding = index == padding_idx % table.shape[0]
    return rows.detach().where(is_padding.unsqueeze(-1), rows)


FUNCTIONS: dict[str, views.Operation] = {
    "gather": _gather,
    "index_select": _index_select,
    "embedding": _embedding,
    "scatter_add": _scatter_add,
    "index_add": _index_add,
}
