"""Parts what kcd computes into regions, each of which is one program between PyTorch's operators.

The daemon groups a program into kernels. Only what it cannot see is chosen here: when each result
is computed, and whether a value that a later region wants is kept in memory or computed again.
"""

from __future__ import annotations

import bisect
import collections
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from .lowering import Lowering
from .nodes import device_of, may_write, name_of, results_of, value_inputs
from .sizes import layout_of

# A large result is computed at most this many of PyTorch's operators before its place in the graph.
_LOOKAHEAD = 8
# This much of such work may join a region with which it shares nothing, and so save a call.
_MOST_EARLY_BYTES = 16 << 20
# A value that takes more operators than this is not computed again.
_MOST_REPEATED = 24
# More than the ratio of any two dtypes' sizes.
_SPREAD = 16


class Region(NamedTuple):
    # Each after those that it uses. Views are left out.
    nodes: list[Node]
    outputs: list[Node]


class Schedule:
    """PyTorch's operators keep their order. Work waits until one of them needs it."""

    def __init__(self, lowering: Lowering, refused: Mapping[Node, str]) -> None:
        self.steps: list[Node | Region] = []
        # Why PyTorch runs nodes that kcd could.
        self.reasons = dict(refused)
        self._lowering = lowering
        self._computed = lowering.computed - refused.keys()
        nodes = [*lowering.graph.nodes]
        self._places = {node: at for at, node in enumerate(nodes)}
        self._bytes = {node: self._bytes_of(node) for node in nodes}
        eager = [x for x in nodes if x not in self._computed and not self._is_on_demand(x)]
        self._eager_places = [
            self._places[x] for x in eager if isinstance(x.meta.get("val"), Tensor)
        ]
        needs = {node: self._bases(node.all_input_nodes, in_pytorch=True) for node in eager}
        # The results that must reach memory, and have not yet.
        self._due = {x for each in needs.values() for x in each if x in self._computed}
        self._last_needed = {x: self._places[node] for node, each in needs.items() for x in each}
        self._sources: dict[Node, list[Node]] = {}
        self._users: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in reversed(nodes):
            if node in self._computed and (node in self._due or node in self._users):
                self._sources[node] = self._bases(value_inputs(node), in_pytorch=False)
                for source in self._sources[node]:
                    self._users[source].append(node)
        # The work that a region has still to do, for the first time or again.
        self._pending = set(self._sources)
        # For each node, the place of the last of PyTorch's operators that it must wait for.
        self._waits: dict[Node, int] = {}
        self._find_waits(nodes)

        for node in eager:
            self._now = self._places[node]
            wanted = [x for x in needs[node] if x in self._due]
            if may_write(node):
                wanted += [x for x in self._due if self._places[x] < self._now]
            if wanted:
                self._add_regions(wanted)
            self.steps.append(node)

    def _is_on_demand(self, node: Node) -> bool:
        lowering = self._lowering
        return node in lowering.views or node in lowering.sizes or name_of(node) == "empty_strided"

    def _bases(self, nodes: Iterable[Node], in_pytorch: bool) -> list[Node]:
        """What they are views of. A program needs no node for a size that it knows."""
        found: dict[Node, None] = {}
        waiting = [*nodes]
        while waiting:
            node = waiting.pop()
            if node in self._lowering.views or name_of(node) == "empty_strided":
                waiting += node.all_input_nodes
            elif node not in self._lowering.sizes and (
                in_pytorch or not self._lowering.is_size(node)
            ):
                found[node] = None
        return [*found]

    def _bytes_of(self, node: Node) -> int:
        tensors = [x for x in results_of(node) if isinstance(x, Tensor) and not x.is_nested]
        return sum(self._lowering.count(x) * x.dtype.itemsize for x in tensors)

    def _find_waits(self, nodes: list[Node]) -> None:
        """What a write could change is read before it, so a value that is used after it is due."""
        last_write = -1
        constants: set[Node] = set()
        for at, node in enumerate(nodes):
            if node not in self._sources:
                self._waits[node] = at
                last_write = at if may_write(node) else last_write
                continue
            sources = self._sources[node]
            self._waits[node] = max([last_write, *map(self._waits.__getitem__, sources)])
            is_kept = node in self._lowering.folds or node in self._due
            if constants.issuperset(sources) and not is_kept:
                constants.add(node)
            earlier = (x for x in sources if x in self._sources and self._places[x] < last_write)
            self._due.update(x for x in earlier if x not in constants)

    def _is_ready(self, node: Node) -> bool:
        return node in self._pending and self._waits[node] < self._now

    def _work_for(self, nodes: Iterable[Node], beside: Any = ()) -> set[Node]:
        """The pending nodes that they take. An operator comes with all its results."""
        found: set[Node] = set()
        waiting = [*nodes]
        while waiting:
            node = waiting.pop()
            if node in self._pending and node not in found and node not in beside:
                found.add(node)
                waiting += self._sources[node]
                waiting += [x for x in self._users[node] if x.target is operator.getitem]
        return found

    def _add_regions(self, wanted: list[Node]) -> None:
        after = bisect.bisect(self._eager_places, self._now) + _LOOKAHEAD
        horizon = self._eager_places[after] if after < len(self._eager_places) else math.inf
        work = self._work_for(wanted)
        self._add_sharers(work, horizon)
        self._add_strangers(work, horizon)
        for node in self._in_order(work):
            # It is the smaller one to keep.
            for user in self._users[node]:
                is_smaller = self._is_ready(user) and self._bytes[user] < self._bytes[node]
                if is_smaller and self._sources[user] == [node]:
                    work |= self._work_for([user], work)
        outputs, repeated = self._cut(self._in_order(work))
        needed = self._work_for(outputs)
        self._pending -= work - repeated
        self._due -= work
        by_device = collections.defaultdict(list)
        for node in self._in_order(needed):
            by_device[device_of(node)].append(node)
        for nodes in by_device.values():
            if len(nodes) == 1 and _is_plain_copy(nodes[0]):
                self.reasons[nodes[0]] = "it is a copy or a fill with nothing to fuse it to"
                self.steps += nodes
            else:
                self.steps.append(Region(nodes, [x for x in nodes if x in outputs]))

    def _add_sharers(self, work: set[Node], horizon: float) -> None:
        """Adds the results and folds that would read again what `work` reads or computes."""
        while True:
            touched = work.union(*map(self._sources.__getitem__, work))
            reached: set[Node] = set()
            waiting = [*touched]
            while waiting:
                users = self._users.get(waiting.pop(), ())
                new = [x for x in users if self._is_ready(x) and x not in work and x not in reached]
                reached.update(new)
                waiting += new
            count = len(work)
            for node in self._in_order(
                x for x in reached if x in self._due or x in self._lowering.folds
            ):
                more = self._work_for([node], work)
                shared = touched.intersection(x for each in more for x in self._sources[each])
                saved, held = sum(map(self._bytes.__getitem__, shared)), self._bytes[node]
                if saved >= 4 * held or (2 * saved >= held and self._places[node] < horizon):
                    work |= more
            if len(work) == count:
                return

    def _add_strangers(self, work: set[Node], horizon: float) -> None:
        """Adds the results that are overdue, soon due or free memory, unless more work follows."""
        room = _MOST_EARLY_BYTES
        for node in self._in_order(filter(self._is_ready, self._due - work)):
            more, place = self._work_for([node], work), self._places[node]
            users = (user for x in more for user in self._users[x] if user in self._pending)
            if not all(map(self._is_ready, users)):
                continue
            if place < self._now or self._freed_by(more, work) > self._bytes[node]:
                work |= more
            elif place < horizon and self._bytes[node] <= room:
                work |= more
                room -= self._bytes[node]

    def _freed_by(self, more: set[Node], work: set[Node]) -> int:
        """The bytes of the earlier results that are kept for its sake alone."""
        sources = {x for node in more for x in self._sources[node]} - self._pending
        return sum(
            self._bytes[x]
            for x in sources
            if x.op != "placeholder" and self._last_needed.get(x, 0) <= self._now
            if all(
                user in more or user in work or user not in self._pending for user in self._users[x]
            )
        )

    def _cut(self, nodes: list[Node]) -> tuple[set[Node], set[Node]]:
        """Gives those to store, and those that later regions had better compute again."""
        inside, outputs = set(nodes), self._due.intersection(nodes)
        # For each node that is better computed again, the nodes that it takes and that it reads.
        recipes: dict[Node, tuple[set[Node], set[Node]]] = {}
        for node in nodes:
            if node in outputs or node in self._lowering.folds:
                continue
            steps = {node}
            reads: set[Node] = set()
            for source in self._sources[node]:
                more = recipes.get(source, (set(), {source}))
                steps, reads = steps | more[0], reads | more[1]
            moved = sum(
                self._bytes[x] * (2 if x in inside and x not in outputs else 1) for x in reads
            )
            # What is broadcast would be computed again for each of its copies.
            is_spread = any(
                self._bytes[x] >= _SPREAD * self._bytes[node] for x in self._users[node]
            )
            most = 1 if is_spread else _MOST_REPEATED
            if (not reads or moved < 2 * self._bytes[node]) and len(steps) <= most:
                recipes[node] = steps, reads
        repeated: set[Node] = set()
        for node in nodes:
            if any(x in self._pending and x not in inside for x in self._users[node]):
                steps, reads = recipes.get(node, (set(), {node}))
                repeated |= steps
                outputs |= reads & inside
        return outputs, repeated

    def _in_order(self, nodes: Iterable[Node]) -> list[Node]:
        """That of the graph, but with an operator's results just after it."""

        def place(node: Any) -> tuple[int, int]:
            first = node.args[0] if node.target is operator.getitem else node
            return self._places[first], self._places[node]

        return sorted(nodes, key=place)

    def halves(self, region: Region) -> list[Region]:
        """Two regions that do its work, or none. Parts that share no value are kept whole."""
        inside, parts = set(region.nodes), {node: node for node in region.nodes}

        def part(node: Node) -> Node:
            while parts[node] is not node:
                node = parts[node] = parts[parts[node]]
            return node

        for node in region.nodes:
            for source in inside.intersection(self._sources[node]):
                parts[part(node)] = part(source)
        firsts = {part(node): at for at, node in reversed([*enumerate(region.nodes)])}
        nodes = sorted(region.nodes, key=lambda node: firsts[part(node)])
        cuts = [at for at in range(1, len(nodes)) if part(nodes[at]) is not part(nodes[at - 1])]
        cuts = cuts or [
            at for at in range(1, len(nodes)) if nodes[at].target is not operator.getitem
        ]
        if not cuts:
            return []
        cut = min(cuts, key=lambda at: abs(2 * at - len(nodes)))
        stored = {*region.outputs}.union(*map(self._sources.__getitem__, nodes[cut:]))
        return [
            Region(nodes[:cut], [x for x in nodes[:cut] if x in stored]),
            Region(nodes[cut:], [x for x in nodes[cut:] if x in region.outputs]),
        ]


def _is_plain_copy(node: Any) -> bool:
    """Whether the driver can do it without a kernel, as it does for PyTorch."""
    if name_of(node) != "clone":
        return name_of(node) == "zeros"
    return layout_of(node.meta["val"]) == layout_of(node.args[0].meta["val"])
