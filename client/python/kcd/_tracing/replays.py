"""Spares a function its trace when all that it can see is as it was at an earlier one.

An early call is recorded, which shows what the function can see. A call that sees the same as
earlier ones is recorded too, and kept if it changed none of that. So calls whose numbers never
repeat cost little more than their traces.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._attachments import default_device
from .._frameworks import register_torch
from .._native import Step, native
from .autocast import autocast_state
from .prologue import Prologue
from .reach import Unreadable, steps_for
from .recording import Recording

Outcome = TypeVar("Outcome")
Result = TypeVar("Result")
# The functions, all that their trace is given, and PyTorch's settings.
Root = tuple[Any, ...]

_MOST_KEYS = 1024
_MOST_STRUCTURES = 16
# It is prime, so that the calls of a loop take turns at being recorded.
_LONGEST_WAIT = 997


def root_of(*given: Any) -> Root:
    grad, dtype = torch.is_grad_enabled(), torch.get_default_dtype()
    return *given, grad, dtype, autocast_state(), default_device()


class _Structure(NamedTuple):
    """The calls that see objects of the same types, and differ at most in their keys."""

    steps: tuple[Step, ...]
    # Each key's outcome and prologue.
    kept: dict[Hashable, tuple[Any, Prologue]]
    # How often each other key has been traced.
    traces: dict[Hashable, int]

    def count(self, key: Hashable) -> int:
        """Gives the number of earlier traces."""
        if len(self.kept) + len(self.traces) >= _MOST_KEYS:
            self.kept.clear()
            self.traces.clear()
        earlier = self.traces.get(key, 0)
        self.traces[key] = earlier + 1
        return earlier


def _same(before: Sequence[Any] | None, after: Sequence[Any] | None) -> bool:
    return before is not None and after is not None and all(map(operator.is_, before, after))


def _keep_nothing(outcome: Any, tensors: Any) -> None:
    pass


class Replays(Generic[Outcome]):
    """A recording takes about ten traces' time, and is made once a key has been seen enough.

    Once is enough at first. That doubles with each key that is kept, up to `most_patience`, in case
    the keys do not last: each token of a generation may have its own, for all the layers.
    """

    def __init__(self, most_patience: int) -> None:
        self._patience, self._most_patience = 1, most_patience
        self._structures: list[_Structure] = []
        # So many traces go unrecorded: the first, for which a user waits, and more and more after
        # each recording that was of no use.
        self._wait, self._last_wait = 1, 0
        # How many recordings since the last that was kept have only found a new structure.
        self._unproven = 0

    def find(self, root: Root) -> tuple[Outcome, Sequence[Tensor]] | None:
        """What was kept of such a call, and this call's tensors in the places of that one's."""
        for steps, kept, _ in self._structures:
            if (seen := native().snapshot(steps, root)) and (replay := kept.get(seen[0])):
                tensors = replay[1].run(seen[1])
                return None if tensors is None else (replay[0], tensors)
        return None

    def trace(
        self, root: Root, run: Callable[[], Result]
    ) -> tuple[Result, Callable[[Outcome, Sequence[Tensor]], None]]:
        """Gives the result of `run`, and what may be told an outcome and the trace's tensors."""
        before = [(each, key) for each, key, _ in self._matches(root)]
        if before and max(each.count(key) for each, key in before) < self._patience:
            return run(), _keep_nothing
        if self._wait > 0:
            self._wait -= 1
            return run(), _keep_nothing

        self._wait = min(3 * self._last_wait + 1, _LONGEST_WAIT)
        last_wait, self._last_wait = self._last_wait, self._wait
        recording = Recording()
        held = {id(each): native().distinct(each.steps, root) for each, _ in before}

        def keep(outcome: Outcome, tensors: Sequence[Tensor]) -> None:
            try:
                structure, key, leaves = self._match_for(root, recording)
                replay = outcome, Prologue(recording.real_calls, leaves, tensors)
            except Unreadable:
                return
            keys = [earlier for each, earlier in before if each is structure]
            if not keys:
                structure.count(key)
                self._unproven += 1
                if self._unproven <= _MOST_STRUCTURES:
                    self._wait, self._last_wait = 0, last_wait
            elif keys == [key] and _same(
                held[id(structure)], native().distinct(structure.steps, root)
            ):
                structure.kept[key] = replay
                self._patience = min(2 * self._patience, self._most_patience)
                self._wait, self._last_wait, self._unproven = 0, last_wait, 0

        return recording.watch(run), keep

    def _matches(self, root: Root) -> list[tuple[_Structure, Hashable, Sequence[Tensor]]]:
        seen = ((each, native().snapshot(each.steps, root)) for each in self._structures)
        return [(each, *found) for each, found in seen if found]

    def _match_for(
        self, root: Root, recording: Recording
    ) -> tuple[_Structure, Hashable, Sequence[Tensor]]:
        register_torch(torch)
        steps = steps_for(root, recording)
        for match in self._matches(root):
            if match[0].steps == steps:
                return match
        if not (seen := native().snapshot(steps, root)):
            raise Unreadable
        structure = _Structure(steps, {}, {})
        self._structures = [structure, *self._structures[: _MOST_STRUCTURES - 1]]
        return structure, *seen
