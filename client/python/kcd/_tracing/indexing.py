"""Subscripts and gathers of whole tensors."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from . import views
from .casts import symbolic
from .sources import refusal
from .trace import Kind, broadcast_shapes
from .values import Value, untraceable


def _is_basic(index: Any) -> bool:
    is_integer = isinstance(index, numbers.Integral) and not isinstance(index, bool)
    return is_integer or index is None or index is ... or type(index) is slice


def _in_pytorch(trace: Any, table: Value, indices: Sequence[Any]) -> list[Any] | None:
    """The table and the indices as PyTorch takes them, if the look-up is better left to it.

    That is so for an input that needs a gradient, which is a scatter, and where no index is traced.
    """
    tensor = trace.input_of(table)
    traced = [trace.input_of(each) for each in indices if type(each) is Value]
    if tensor is None or any(each is None for each in traced):
        return None
    if traced and not (tensor.requires_grad and torch.is_grad_enabled()):
        return None
    return [tensor, *(trace.input_of(each) if type(each) is Value else each for each in indices)]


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
    text = f"{table.name}[{', '.join(str(value.trace.text(each)) for each in picks.values())}]"
    found = value.trace.emit(text, Kind(value.dtype, (*picked, *table.shape[len(dims) :])))
    # The indices' dimensions stand where they were, unless others lay among them.
    if dims[0] == 0 or dims[-1] - dims[0] >= len(dims):
        return found
    return found.movedim([*range(len(picked))], [*range(dims[0], dims[0] + len(picked))])


def subscript(trace: Any, value: Value, index: Any) -> Any:
    given = [*index] if type(index) is tuple else [index]
    if all(map(_is_basic, given)):
        return trace.view(value, lambda: _subscript(trace, value, given), lambda x: x[index])
    if plain := _in_pytorch(trace, value, given):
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
    # The gradient of one element from each row costs no more than a copy.
    if index.shape[dim] > 1 and (plain := _in_pytorch(trace, input, [index])):
        return symbolic(trace, plain[0].gather(dim, plain[1]))
    return views.moved(input, "gather", f"{dim}, {index.name}", index.shape)


def select_indices(table: Value, dim: int, index: Value) -> Value:
    shape = (*table.shape[:dim], *index.shape, *table.shape[dim + 1 :])
    return views.moved(table, "index_select", f"{dim}, {index.name}", shape)


def _index_select(input: Value, dim: int, index: Any) -> Any:
    index = integers(input.trace, index)
    if index.ndim > 1:
        raise refusal(f"`index_select` needs a vector of indices, not {list(index.shape)}")
    if plain := _in_pytorch(input.trace, input, [index]):
        return symbolic(input.trace, plain[0].index_select(dim, plain[1]))
    if not input.ndim:
        return _index_select(input.reshape(1), dim, index).reshape(())
    return select_indices(input, views.dim_of(input, dim), index.reshape(index.numel()))


def _embedding(input: Value, weight: Any, padding_idx: int | None = None, **options: Any) -> Any:
    trace = input.trace
    table, index = symbolic(trace, weight), integers(trace, input)
    if plain := _in_pytorch(trace, table, [index]):
        found = torch.nn.functional.embedding(plain[1], plain[0], padding_idx, **options)
        return symbolic(trace, found)
    for name in ("max_norm", "scale_grad_by_freq", "sparse"):
        if options.get(name):
            raise untraceable(f"embedding({name}=...)")
    rows = select_indices(table, 0, index)
    if padding_idx is None:
        return rows
    is_padding = index == padding_idx % table.shape[0]
    return rows.detach().where(is_padding.unsqueeze(-1), rows)


FUNCTIONS: dict[str, views.Operation] = {
    "gather": _gather,
    "index_select": _index_select,
    "embedding": _embedding,
}
