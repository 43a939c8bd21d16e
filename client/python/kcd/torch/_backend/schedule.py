"""Chooses which values reach memory, which share a kernel, and when each kernel runs."""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

from torch.fx import Graph, Node

from .body import Body, Frame, OutOfReach
from .lowering import Lowering, may_write
from .sizes import Size, product, quotient, tidy
from .values import Kind, Value

# Past these, a value is not computed again wherever it is used.
_MOST_INLINE_OPERATIONS = 60
_MOST_INLINE_READS = 12
# A value with several users is stored if it would read this many times its own bytes for each.
_WORTH_STORING = 2.5
_COSTLY = re.compile(r"\b(a?(sin|cos|tan)h?|exp|log|erf|sigmoid|silu|gelu)\w*\(")
# These keep a kernel within its registers, and the daemon's limits.
_MOST_LINES = 250
_MOST_OPERANDS = 40
_MOST_FOLDS = 8
# Past this many for one value, its arguments are stored. The daemon takes 128.
_MOST_OPERANDS_ALONE = 120
# How many of the latest kernels a value may join.
_WINDOW = 8


@dataclasses.dataclass(eq=False)
class Group:
    """A kernel. It may be put off to any time before its deadline."""

    body: Body
    # PyTorch's nodes run at whole times.
    time: float
    # Whether its folds run along memory.
    along_rows: bool
    deadline: float = math.inf


class Schedule:
    """Values are placed in the graph's order. Each joins a recent kernel if that saves a load."""

    def __init__(self, graph: Graph, lowering: Lowering) -> None:
        self.groups: list[Group] = []
        self.times: dict[Node, float] = {}
        self._lowering = lowering
        self._homes: dict[Value, Group] = {}
        self._open: collections.deque[Group] = collections.deque(maxlen=_WINDOW)
        self._now = 0.0
        roots = self._choose_roots(graph)
        self._holders = {value.node: value for value in roots if value.node}
        for node in graph.nodes:
            for value in lowering.computed.get(node, ()):
                if value in roots:
                    self._place(value)
            if node in lowering.needed and node not in lowering.computed:
                self._now += 1
                self.times[node] = self._now
                for source in node.all_input_nodes:
                    if source in self._holders:
                        self._wanted_at(self._holders[source], self._now)
                if may_write(node):
                    self._open.clear()
        self._loaded = {value for group in self.groups for value in group.body.sources()}

    def outputs(self, group: Group) -> list[Value]:
        needed = self._lowering.needed
        return [x for x in group.body.results if x in self._loaded or x.node in needed]

    def _count(self, sizes: Sequence[Size]) -> int:
        return math.prod(map(self._lowering.hint, sizes))

    def _choose_roots(self, graph: Graph) -> set[Value]:
        """The values that are computed only once. The rest are computed wherever they are used."""
        epochs: dict[Value, int] = {}
        epoch = 0
        for node in graph.nodes:
            epoch += may_write(node)
            epochs.update(dict.fromkeys(self._lowering.computed.get(node, ()), epoch))
        roots = {value for value in epochs if value.node in self._lowering.needed}
        users: dict[Value, set[Value]] = collections.defaultdict(set)
        spread = set()
        for value in reversed(epochs):
            for view in value.views if value in roots or value in users else ():
                users[view.value].add(value)
                # What it reads may have changed by the time of its use.
                if epochs.get(view.value, epochs[value]) != epochs[value]:
                    roots.add(view.value)
                if self._count(view.sizes) >= 4 * self._count(view.value.sizes):
                    spread.add(view.value)

        # For each value that is not a root: its operations, its reads, and whether it is costly.
        inline: dict[Value, tuple[int, set[Value], bool]] = {}
        for value in epochs:
            if value not in users or value in roots:
                continue
            reads: set[Value] = set()
            operations, costly = 1, bool(_COSTLY.search(value.text))
            # A source that is seen through two views is computed twice.
            for source, *_ in set(value.views):
                more = inline.get(source, (0, {source}, False))
                operations, reads, costly = operations + more[0], reads | more[1], costly or more[2]
            count = self._count(value.sizes)
            read = sum(min(self._count(x.sizes), count) * x.dtype.itemsize for x in reads)
            if (
                value.kind is Kind.FOLD
                or _narrows_fold(value)
                or operations > _MOST_INLINE_OPERATIONS
                or len(reads) > _MOST_INLINE_READS
                or (costly and value in spread)
                or (len(users[value]) > 1 and read > _WORTH_STORING * count * value.dtype.itemsize)
            ):
                roots.add(value)
            else:
                inline[value] = operations, reads, costly
        return roots

    def _home(self, value: Value) -> Group | None:
        """A number that a GPU's kernel takes may be the result of a kernel on the host."""
        return self._homes.get(self._holders.get(value.node, value) if value.node else value)

    def _wanted_at(self, value: Value, time: float) -> None:
        if group := self._home(value):
            group.deadline = min(group.deadline, time)

    def _frames(self, value: Value) -> Iterator[Frame]:
        """The value's own frame, with its axes in the order of memory and in PyTorch's order."""
        view = value.args[0] if value.kind is Kind.FOLD else value.whole()
        plain = [dim for dim, size in enumerate(view.sizes) if size != 1]
        in_memory = sorted(plain, key=lambda d: -(self._lowering.hint(view.strides[d]) or math.inf))
        # The place that argmax gives depends on the order of the axes.
        only_plain = in_memory == plain or value.text.startswith("arg")
        for dims in [plain] if only_plain else [in_memory, plain]:
            yield Frame(
                tuple(view.sizes[dim] for dim in dims),
                tuple(dim in value.dims for dim in dims),
                {value: tuple((dim, 1) for dim in dims)},
            )

    def _alone(self, value: Value, frame: Frame) -> Body:
        """A kernel for just this value. What that cannot compute on the way is placed first."""
        while True:
            try:
                body = Body.of(frame, self._homes)
            except OutOfReach as failure:
                assert failure.value is not value
                self._place(failure.value)
                continue
            inline = [x for x, *_ in value.views if x.computed and x not in self._homes]
            if not inline or len(body.loads) + len(body.scalars) <= _MOST_OPERANDS_ALONE:
                return body
            self._place(inline[0])

    def _place(self, value: Value) -> None:
        frames = list(self._frames(value))
        alone = self._alone(value, frames[0])
        along_rows = any(frames[0].folded[-1:])
        sources = set(alone.sources())

        def shared(group: Group) -> int:
            common = sources.intersection([*group.body.results, *group.body.sources()])
            return sum(self._count(each.sizes) * each.dtype.itemsize for each in common)

        for group in sorted(filter(shared, reversed(self._open)), key=shared, reverse=True):
            if any(self._join(group, frame, alone, along_rows) for frame in frames):
                break
        else:
            self._now += 1
            group = Group(alone, self._now, along_rows)
            self.groups.append(group)
            self._open.append(group)
        self._homes[value] = group
        for source in group.body.sources():
            self._wanted_at(source, group.time)

    def _ready(self, body: Body, group: Group) -> float:
        """The time of the last thing that the body reads from outside the group."""
        times = (
            home.time if home else self.times[source.node]  # type: ignore[index]
            for source in body.sources()
            if (home := self._home(source)) is not group
        )
        return max(times, default=0)

    def _join(self, group: Group, frame: Frame, alone: Body, along_rows: bool) -> bool:
        known = group.body
        if next(iter(frame.members)).device != next(iter(known.results)).device:
            return False
        merged = self._ready(alone, group) < group.deadline and _merge(known.frame, frame)
        if not merged:
            return False
        try:
            body = Body.of(merged, self._homes)
        except OutOfReach:
            return False
        along_rows = along_rows or group.along_rows
        if len(body.loads) >= len(known.loads) + len(alone.loads) or not _suits(body, along_rows):
            return False
        ready, time = self._ready(body, group), group.time
        if ready >= time:
            time = (ready + min(group.deadline, math.floor(ready) + 1)) / 2
            if not ready < time < group.deadline:
                return False
        group.body, group.time, group.along_rows = body, time, along_rows
        return True


def _narrows_fold(value: Value) -> bool:
    """Such a value is the smaller one to store."""
    source = value.views[0].value if len(value.views) == 1 else value
    is_result = source.kind is Kind.FOLD and source.origin is value.origin
    return is_result and value.dtype.itemsize < source.dtype.itemsize


def _suits(body: Body, along_rows: bool) -> bool:
    folds = sum(value.kind is Kind.FOLD for value in body.results)
    operands = len(body.loads) + len(body.scalars) + len(body.results)
    if len(body.lines) > _MOST_LINES or operands > _MOST_OPERANDS or folds > _MOST_FOLDS:
        return False
    if len(body.frame.sizes) > 8:
        return False
    for value, term in body.results.items() if folds else ():
        strides = zip(body.places[value].strides, body.frame.folded, strict=True)
        whole = any(stride != 0 for stride, folded in strides if folded)
        # The daemon tells an output's shape from its code. A fold down columns is apt to be split
        # into launches, and a whole output would then read everything again.
        if whole != term.varies or (whole and not along_rows):
            return False
    return True


def _merge(known: Frame, new: Frame) -> Frame | None:
    """One frame that walks both in step. `new` has one member, which may be one for each row."""
    (value,) = new.members
    rows_only = product(new.sizes) != product(known.sizes)
    if rows_only and (any(new.folded) or not any(known.folded)):
        return None
    moves: list[tuple[int, Size] | None] = []
    folded: list[bool] = []
    at = 0
    while (axis := len(moves)) < len(known.sizes):
        if rows_only and known.folded[axis]:
            moves.append(None)
            folded.append(True)
            continue
        if at == len(new.sizes):
            return None
        mine, theirs = known.sizes[axis], new.sizes[at]
        if mine != theirs:
            if (inner := quotient(mine, theirs)) is not None:
                known = known.split(axis, tidy(inner))
            elif (inner := quotient(theirs, mine)) is not None:
                new = new.split(at, inner)
            else:
                return None
        if any(known.folded) and any(new.folded) and known.folded[axis] != new.folded[at]:
            return None
        moves.append(new.members[value][at])
        folded.append(known.folded[axis] or new.folded[at])
        at += 1
    if at != len(new.sizes):
        return None
    return Frame(known.sizes, tuple(folded), known.members | {value: tuple(moves)})
