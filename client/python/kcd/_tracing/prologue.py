"""What PyTorch computed for a trace from real tensors alone, such as `1 + self.weight.float()`.

A replay has PyTorch do that again before the launch.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from . import operations
from .reach import FACTORIES, Unreadable
from .recording import RealCall, tensors_among

# A key has all that these tell.
_LAYOUT = """
    __hash__ __len__ device dim dtype element_size is_contiguous is_cpu is_cuda is_floating_point
    ndim numel requires_grad shape size stride
"""
# The tracer asks for these only in order to refuse a call.
_CHECKS = frozenset(("_version", "is_inference", "untyped_storage"))
# A replay that finds another shape is given up for a trace, so it must have had no effect.
_WITH_EFFECTS = ("batch_norm", "dropout", "embedding", "instance_norm")


@functools.cache
def _repeatable() -> frozenset[str]:
    return frozenset((*operations.names(), *FACTORIES, "T", "mT")) - {*_WITH_EFFECTS}


def _name_of(function: Any) -> str:
    """A property comes as its descriptor's __get__."""
    name = getattr(function, "__name__", "")
    return str(getattr(function.__self__, "__name__", "") if name == "__get__" else name)


# Gives an argument of an operation, from the tensors so far.
_Maker = Callable[[list[Tensor]], Any]


def _maker(given: Any, places: Mapping[int, int]) -> _Maker:
    if isinstance(given, Tensor):
        return operator.itemgetter(places[id(given)])
    if not tensors_among(given):
        # A captured list may be changed later, while another that is equal takes its place.
        constant = tree_map(lambda leaf: leaf, given)
        return lambda _: constant
    if (kind := type(given)) not in (tuple, list):
        raise Unreadable
    makers = [_maker(each, places) for each in given]
    return lambda tensors: kind([make(tensors) for make in makers])


class _Operation(NamedTuple):
    function: Callable[..., Any]
    args: list[_Maker]
    kwargs: dict[str, _Maker]
    shapes: list[torch.Size]


def _tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    is_several = isinstance(result, tuple | list) and all(isinstance(x, Tensor) for x in result)
    return [*result] if is_several else []


class Prologue:
    """Gives a trace's tensors, from those that a snapshot found."""

    def __init__(
        self, calls: Sequence[RealCall], leaves: Sequence[Tensor], wanted: Sequence[Tensor]
    ) -> None:
        """Raises Unreadable if the trace read a tensor's elements, or used one from elsewhere."""
        places = {id(each): at for at, each in enumerate(leaves)}
        count = len(leaves)
        self._operations: list[_Operation] = []
        for call in _needed(_derived(calls, leaves), wanted):
            args = [_maker(each, places) for each in call.args]
            kwargs = {name: _maker(each, places) for name, each in call.kwargs.items()}
            results = _tensors_in(call.result)
            shapes = [each.shape for each in results]
            self._operations.append(_Operation(call.function, args, kwargs, shapes))
            places.update((id(each), at) for at, each in enumerate(results, count))
            count += len(results)
        if not all(id(each) in places for each in wanted):
            raise Unreadable
        self._places = [places[id(each)] for each in wanted]
        self._is_identity = not self._operations and self._places == [*range(len(leaves))]

    def run(self, leaves: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """None if a shape has changed with some tensor's elements."""
        if self._is_identity:
            return leaves
        tensors = [*leaves]
        for function, args, kwargs, shapes in self._operations:
            named = {name: make(tensors) for name, make in kwargs.items()} if kwargs else kwargs
            results = _tensors_in(function(*[make(tensors) for make in args], **named))
            if [each.shape for each in results] != shapes:
                return None
            tensors += results
        return [tensors[at] for at in self._places]


def _derived(calls: Sequence[RealCall], leaves: Sequence[Tensor]) -> list[RealCall]:
    """The calls that make tensors from the leaves, or from numbers that the function gave."""
    known, derived = {*map(id, leaves)}, []
    for call in calls:
        name = _name_of(call.function)
        is_known = [id(each) in known for each in call.tensors]
        if call.by_tracer and (name in _CHECKS or not any(is_known)):
            continue
        if not all(is_known) or call.changed_a_tensor:
            raise Unreadable
        if name in _LAYOUT.split():
            continue
        results = _tensors_in(call.result)
        if name not in _repeatable() or not results:
            raise Unreadable
        known.update(map(id, results))
        derived.append(call)
    return derived


def _needed(calls: Sequence[RealCall], wanted: Sequence[Tensor]) -> list[RealCall]:
    """Those that feed the trace, and all the function's own, whose shapes it may have read."""
    used, needed = {*map(id, wanted)}, []
    for call in reversed(calls):
        if not call.by_tracer or not used.isdisjoint(map(id, _tensors_in(call.result))):
            used.update(map(id, call.tensors))
            needed.append(call)
    return needed[::-1]
