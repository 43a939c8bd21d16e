"""Attention's operators under vmap. The samples become further heads of one launch.

Heads suit better than the batch: a head's sinks and its share of the keys follow it, and the tables
of packed sequences need no change.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from .._custom_ops import sample_by_sample, settings_in
from .._library import Error
from .._tracing.terms import (
    ASSIGN,
    INTEGERS,
    TENSORS,
    VARIABLES,
    Name,
    Term,
    Text,
    text_from,
    with_first_index,
)
from .._tracing.trace import Traced
from . import _operators
from ._attention import HEAD_DIMS, Options
from ._operators import Operators, build_lists_as_operator, call_of, thaw

Dims = Sequence[int | None]


def _samples_first(tensor: Tensor, dim: int | None, count: int) -> Tensor:
    return tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _folded(samples: Tensor, head_dim: int, heads: int) -> Tensor:
    """From samples first to all the heads of each sample in turn."""
    shape = [*samples.shape]
    shape[1 + head_dim] = heads
    return samples.expand(shape).movedim(0, head_dim).flatten(head_dim, head_dim + 1).contiguous()


def _unfolded(tensor: Tensor, head_dim: int, count: int) -> Tensor:
    return tensor.unflatten(head_dim, (count, -1)).movedim(head_dim, 0)  # type: ignore[no-any-return,no-untyped-call]


@functools.lru_cache(256)
def _by_sample(text: Text, mapped: frozenset[Name], slot: int) -> Text:
    """A mod for folded heads. The number in `slot` is that of one sample's heads."""
    # An outer vmap rewrites the result again, and takes a later slot, and so another name.
    h, heads, sample = VARIABLES["h"], INTEGERS[slot], f"sample{slot}"
    lines: list[Term] = [(ASSIGN, sample, ("//", h, heads))] if mapped & text.names else []
    lines += [(ASSIGN, h, ("%", h, heads))] if text.reads("h") else []
    return text_from((*lines, *(with_first_index(line, mapped, sample) for line in text.lines)))


def _for_all_samples(
    traced: Traced, dims: Dims, count: int, heads: int, learned: Collection[int] = ()
) -> Traced:
    """The mods still see each sample's own `h`, and its own part of a tensor that is mapped.

    A `learned` tensor is repeated for each sample, so that each has its own gradient.
    """
    mapped = {slot for slot, dim in enumerate(dims) if dim is not None}.union(learned)
    tensors = [*traced.tensors]
    for slot in mapped:
        tensors[slot] = _samples_first(tensors[slot], dims[slot], count).contiguous()
    names = frozenset(TENSORS[slot] for slot in mapped)
    texts = (*(_by_sample(text, names, len(traced.numbers)) for text in traced.texts),)
    return traced._replace(texts=texts, tensors=tensors, numbers=[*traced.numbers, heads])


def _can_fold(options: Options, dims: Dims, count: int) -> bool:
    # Dropout's draws depend on the head, and must be those of the sample's seed in both passes.
    if options.dropout or not count:
        return False
    # To fold a cache would copy all of it.
    if "page_table" in options.named or "key_entries" in options.named:
        return False
    roles = zip(options.roles(), dims, strict=False)
    return all(dim is None or role in HEAD_DIMS for role, dim in roles)


def _folded_call(
    inputs: list[Tensor], dims: Dims, count: int, integers: list[int], frozen: str, backward: bool
) -> tuple[Operators, list[Tensor]]:
    traced, options = call_of(inputs, integers, frozen)
    heads, key_heads = (_samples_first(inputs[at], dims[at], count).shape[2] for at in (0, 1))
    tensors = []
    for role, tensor, dim in zip(options.roles(), inputs, dims, strict=False):
        is_broadcast = role in ("list", "key_scale", "value_scale")
        if role not in HEAD_DIMS or (is_broadcast and dim is None and tensor.shape[1] == 1):
            tensors.append(tensor)
            continue
        samples, head_dim = _samples_first(tensor, dim, count), HEAD_DIMS[role]
        own = samples.shape[1 + head_dim]
        wanted = (heads if role == "list" else key_heads) if is_broadcast else own
        tensors.append(_folded(samples, head_dim, wanted))
    learned = (options.learned or ()) if backward else ()
    traced = _for_all_samples(traced, dims[options.first_captured :], count, heads, learned)
    return Operators(traced, options), [*tensors, *traced.tensors]


@_operators._forward.register_vmap
def _forward(info: Any, dims: Any, inputs: list[Tensor], integers: list[int], frozen: str) -> Any:
    count = info.batch_size
    if not _can_fold(_operators.options_in(frozen), dims[0], count):
        return sample_by_sample(_operators._forward, count, dims, inputs, integers, frozen), 0
    passes, folded = _folded_call(inputs, dims[0], count, integers, frozen, backward=False)
    return [_unfolded(each, 1, count) for each in passes.forward(folded)], 0


@_operators._backward.register_vmap
def _backward(
    info: Any,
    dims: Any,
    inputs: list[Tensor],
    results: list[Tensor],
    integers: list[int],
    frozen: str,
) -> Any:
    count, options = info.batch_size, _operators.options_in(frozen)
    if not _can_fold(options, dims[0], count):
        arguments = inputs, results, integers, frozen
        return sample_by_sample(_operators._backward, count, dims, *arguments), 0
    passes, folded = _folded_call(inputs, dims[0], count, integers, frozen, backward=True)
    samples = [_samples_first(x, dim, count) for x, dim in zip(results, dims[1], strict=True)]
    found = passes.backward(folded, [_folded(each, 1, each.shape[2]) for each in samples])
    roles = options.roles()
    return [
        _unfolded(gradient, HEAD_DIMS[roles[at]], count) if at < len(roles) else gradient
        for at, gradient in zip(options.differentiated(), found, strict=True)
    ], 0


@_operators._forward_appending.register_vmap
def _forward_appending(*_: Any) -> Any:
    raise Error(
        "attention that appends to a cache cannot run under vmap; put the mapped dimension in the "
        "batch"
    )


@_operators._lists.register_vmap
def _lists(
    info: Any,
    dims: Any,
    anchor: Tensor,
    captured: list[Tensor],
    shape: list[int],
    integers: list[int],
    frozen: str,
) -> Any:
    count, (batch, heads, *lengths) = info.batch_size, shape
    traced = _for_all_samples(thaw(captured, integers, frozen), dims[1], count, heads)
    block = settings_in(frozen)["block_size"]
    lists = build_lists_as_operator(traced, (batch, count * heads, *lengths), block, anchor)
    return [_unfolded(each, 1, count) for each in lists], 0
