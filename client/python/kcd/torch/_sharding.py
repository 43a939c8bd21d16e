"""Calls attention's operators. With DTensors, each rank calls them on its own batch and heads."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._library import Error
from .._tracing.terms import ASSIGN, PASSED, VARIABLES, text_from
from .._tracing.trace import Traced
from ._attention import BATCH_DIMS, HEAD_DIMS, Options, all_inputs
from ._operators import Operators, build_lists_as_operator

# The step between two heads' streams in kernels/attention/mainloop/dropout.cuh, as an int64.
_STREAM_STEP = 0x9E3779B97F4A7C15 - 2**64
# The tables with which a sequence's rows may lie anywhere in the batch.
_ACROSS_THE_BATCH = frozenset(("query_starts", "key_starts", "key_entries", "page_table"))


def _is_distributed(tensor: Tensor) -> bool:
    """The module is slow to import, and there is no DTensor before it is."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


class _Split(NamedTuple):
    """How the ranks share the batch, or the heads."""

    # The mods' name for its index.
    variable: str
    # By the role of an input, its dimension that is split.
    dims: dict[str, int]
    mesh_dims: list[int]
    parts: int
    # Which of the parts is this rank's.
    part: int

    def start(self, size: int) -> int:
        return self.part * size // self.parts


class _Shards:
    """The query's placements decide, where they split its batch or its heads evenly.

    Every other dimension of the mesh repeats the work, and the other inputs are moved to suit.
    """

    def __init__(self, inputs: Sequence[Any], options: Options) -> None:
        from torch.distributed.tensor import Shard

        self._mesh = mesh = next(filter(_is_distributed, inputs)).device_mesh
        if any(_is_distributed(each) and each.device_mesh != mesh for each in inputs):
            raise Error("attention's DTensors are on different meshes; put them all on the query's")
        if (coordinate := mesh.get_coordinate()) is None:
            raise Error("this rank is not in the mesh of attention's DTensors; skip the call on it")
        query, key = inputs[:2]
        self.splits: list[_Split] = []
        for variable, dims in (("b", BATCH_DIMS), ("h", HEAD_DIMS)):
            if variable == "b" and _ACROSS_THE_BATCH.intersection(options.named):
                continue
            dim, mesh_dims, parts, part = dims["query"], [], 1, 0
            for at, placement in enumerate(query.placements):
                more = parts * mesh.size(at)
                # Where the ranks outnumber the keys' heads, each still needs only one of those.
                suits_keys = key.shape[dim] % more == 0 or more % key.shape[dim] == 0
                is_split = type(placement) is Shard and placement.dim == dim
                if is_split and query.shape[dim] % more == 0 and suits_keys:
                    mesh_dims.append(at)
                    parts, part = more, part * mesh.size(at) + coordinate[at]
            if mesh_dims:
                self.splits.append(_Split(variable, dims, mesh_dims, parts, part))

    def _placements(self, chosen: dict[int, Any]) -> list[Any]:
        from torch.distributed.tensor import Replicate

        return [chosen.get(at, Replicate()) for at in range(self._mesh.ndim)]

    def local(self, tensor: Any, role: str, *, in_place: bool = False) -> Tensor:
        """This rank's part of an input. A plain tensor stands for a replicated one."""
        from torch.distributed.tensor import DTensor, Partial, Shard

        if not _is_distributed(tensor) and tensor.requires_grad and not in_place:
            tensor = DTensor.from_local(tensor, self._mesh, self._placements({}))
        sharded: dict[int, Any] = {}
        narrowed = []
        for split in self.splits:
            if (dim := split.dims.get(role)) is None:
                continue
            if _is_distributed(tensor) and tensor.shape[dim] % split.parts == 0:
                sharded |= dict.fromkeys(split.mesh_dims, Shard(dim))
            else:
                size = tensor.shape[dim]
                narrowed.append((dim, split.start(size), (size + split.parts - 1) // split.parts))
        placements = self._placements(sharded)
        is_there = _is_distributed(tensor) and [*tensor.placements] == placements
        if in_place and (narrowed or not is_there):
            raise Error(
                f"the {role} cache is changed in place, so kcd cannot redistribute it; make it a "
                "DTensor with the query's placements, which must split only the batch or the "
                "heads, and those evenly"
            )
        if _is_distributed(tensor):
            summed = {at: Partial() for split in self.splits for at in split.mesh_dims}
            moved = tensor if is_there else tensor.redistribute(placements=placements)
            tensor = moved.to_local(grad_placements=self._placements(summed | sharded))
        for dim, start, length in narrowed:
            tensor = tensor.narrow(dim, start, length)
        return tensor  # type: ignore[no-any-return]

    def whole(self, result: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Shard

        sharded = {at: Shard(each.dims["query"]) for each in self.splits for at in each.mesh_dims}
        return DTensor.from_local(result, self._mesh, self._placements(sharded))

    def seed(self, drawn: Tensor, starts: dict[str, int]) -> Tensor:
        """Has this rank draw what one device would for its batch and heads, and replicas alike."""
        from torch.distributed.tensor import DTensor, Shard

        replicas = {at: Shard(0) for at in range(self._mesh.ndim) if self._mesh.size(at) > 1}
        for split in self.splits:
            replicas = {at: x for at, x in replicas.items() if at not in split.mesh_dims}
        if replicas:
            # Their generators may differ, so all take the first one's seed.
            seeds = DTensor.from_local(drawn, self._mesh, self._placements(replicas))
            drawn = seeds.full_tensor()[:1]
        first_head = torch.full_like(drawn, starts.get("b", 0) * 2**32 + starts.get("h", 0))
        return drawn + first_head * _STREAM_STEP


def _starting_at(traced: Traced, starts: dict[str, int]) -> Traced:
    """The mods see global indices. The starts are passed at launch, so ranks share kernels."""
    shifts = {
        name: (ASSIGN, VARIABLES[name], ("+", VARIABLES[name], PASSED[slot]))
        for slot, name in enumerate(starts, len(traced.numbers))
    }
    texts = [
        text_from((*(line for name, line in shifts.items() if text.reads(name)), *text.lines))
        for text in traced.texts
    ]
    return traced._replace(texts=(*texts,), numbers=[*traced.numbers, *starts.values()])


def _attend_in_shards(inputs: Sequence[Tensor], traced: Traced, options: Options) -> list[Tensor]:
    query = inputs[0]
    if not _is_distributed(query):
        raise Error(
            "attention is given a DTensor, or a mod captures one, but query is a plain tensor; "
            "make query a DTensor too, or pass the other's .full_tensor() or .to_local()"
        )
    shards, appends = _Shards(inputs, options), "new_key" in options.named
    local = [
        shards.local(tensor, role, in_place=appends and role in ("key", "value"))
        for role, tensor in zip(options.roles(), inputs, strict=False)
    ]
    local += [shards.local(each, "captured") for each in traced.tensors]
    starts = {x.variable: x.start(query.shape[x.dims["query"]]) for x in shards.splits}
    if options.dropout:
        local.append(shards.seed(inputs[-1], starts))
    return [*map(shards.whole, Operators(_starting_at(traced, starts), options).forward(local))]


def attend_as_operator(
    tensors: Sequence[Tensor], traced: Traced, options: Options
) -> Sequence[Tensor]:
    """`tensors` are the inputs up to the captured ones. Gives out, and any lse and max_scores."""
    inputs = all_inputs(tensors, traced, options)
    if any(map(_is_distributed, inputs)):
        return _attend_in_shards(inputs, traced, options)
    return Operators(traced, options).forward(inputs)  # type: ignore[no-any-return]


def build_whole_lists(
    traced: Traced, shape: Sequence[int], block: Sequence[int], anchor: Tensor
) -> Any:
    """Every rank builds the lists of the whole batch and all heads, as plain tensors."""
    given: Sequence[Any] = traced.tensors
    captured = [each.full_tensor() if _is_distributed(each) else each for each in given]
    return build_lists_as_operator(traced._replace(tensors=captured), shape, block, anchor)
