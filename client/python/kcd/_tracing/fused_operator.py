"""A fused function's plan as the custom operator kcd::fused, whose gradient is another such call.

An exported program stores its settings, so these keep their meanings:

- `lines` are code of a program (docs/programs.md). Line 3 assigns `v3`, and `t3` is input 3.
  `i3`, `f3` and `n3` stand for item 3 of `numbers`.
- `inputs` has each input's dtype and shape. The code may hold for no others.
- `results` has, for each one, its expression as `value`, its `dtype` and `shape`, and the inputs
  that its gradient `reaches`. `order` lists its dimensions from the outermost in memory, or is null
  for the kernel to choose.
- `scatters` says whether it or its gradient adds at indices.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._custom_ops import (
    BelowAutograd,
    add_node,
    freeze,
    register_autograd,
    sample_by_sample,
    settings_in,
)
from .._library import Error
from .plan import Code, Plan, Recorded
from .sources import Sources
from .stored import read_term
from .terms import render
from .trace import Kind, Traced, dtype_name

_MOST_REMEMBERED = 1024

# Calls that differ only in their sizes and numbers share a plan, and so its gradients.
_plans: dict[Hashable, Plan] = {}


def _order(shape: Sequence[int], models: Sequence[Tensor]) -> list[int] | None:
    """A graph must know a result's layout before there is a kernel, since its views count on it."""
    if get_proxy_mode() is None:
        return None
    order = [*range(len(shape))]
    like = next((x for x in models if x.shape == shape and 0 not in x.stride()), None)
    if like is None or like.is_contiguous():
        return order
    return sorted(order, key=lambda dim: -like.stride()[dim])


def _kinds(inputs: Sequence[Tensor]) -> list[list[Any]]:
    return [[dtype_name(each.dtype), [*map(int, each.shape)]] for each in inputs]


def run_as_operator(
    plan: Plan,
    tensors: Sequence[Tensor],
    numbers: Sequence[Any],
    kinds: Sequence[Kind | Tensor],
    models: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """`kinds` have the results' dtypes and shapes.

    In a graph, a result is laid out like the first of `models` that has its shape, if any has.
    """
    code, inputs = plan.code, [*tensors]
    outputs = [*zip(code.results, code.reach, kinds, strict=True)]
    for slot, value in code.updates:
        outputs.append((value, frozenset(), tensors[slot]))
        # Autograd keeps the inputs, and would refuse one that has changed since.
        inputs[slot] = tensors[slot].clone()
    results = [
        {
            "value": render(value),
            "dtype": dtype_name(kind.dtype),
            "shape": [*map(int, kind.shape)],
            "reaches": sorted(reach),
            "order": _order(kind.shape, models),
        }
        for value, reach, kind in outputs
    ]
    frozen = freeze(
        lines=plan.stored_lines,
        numbers=numbers,
        inputs=_kinds(tensors),
        results=results,
        scatters=code.scatters,
    )
    found = _fused(inputs, frozen)
    for (slot, _), new in zip(code.updates, found[len(kinds) :], strict=True):
        tensors[slot].copy_(new)
    return (*found[: len(kinds)],)


def _plan_in(inputs: list[Tensor], frozen: str) -> Plan:
    settings = settings_in(frozen)
    results = settings["results"]
    values = (*(each["value"] for each in results),)
    reach = (*(frozenset(each["reaches"]) for each in results),)
    lines, scatters = (*settings["lines"],), settings["scatters"]
    key = (lines, values, reach, scatters, *[(each.dtype, each.ndim) for each in inputs])
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _MOST_REMEMBERED:
            _plans.clear()
        code = Code([*map(read_term, lines)], [*map(read_term, values)], reach, scatters)
        sources = Sources([""] * len(inputs), [])
        traced = Traced((), inputs, settings["numbers"], lambda: sources, are_mods=False)
        plan = _plans[key] = Plan(code, traced)
    return plan


def _check_inputs(inputs: list[Tensor], frozen: str) -> None:
    for traced, given in zip(settings_in(frozen)["inputs"], _kinds(inputs), strict=True):
        if given != traced:
            raise Error(
                f"a fused function in this graph was traced for a tensor of {traced[0]} "
                f"{traced[1]}, and is given {given[0]} {given[1]}; trace or export it again, with "
                "dynamic shapes if they are to change"
            )


def _empty(result: Any, device: torch.device) -> Tensor:
    shape, dtype = result["shape"], getattr(torch, result["dtype"])
    order = result["order"] or range(len(shape))
    return torch.empty_permuted(shape, [*order], dtype=dtype, device=device)


def _laid_out(found: Tensor, result: Any) -> Tensor:
    """The kernel's own layout is seldom another."""
    if result["order"] is None or found.permute(result["order"]).is_contiguous():
        return found
    return _empty(result, found.device).copy_(found)


@torch.library.custom_op("kcd::fused", mutates_args=())
def _fused(inputs: list[Tensor], frozen: str) -> list[Tensor]:
    _check_inputs(inputs, frozen)
    settings = settings_in(frozen)
    found = _plan_in(inputs, frozen).launch(inputs, settings["numbers"], inputs[0].is_cpu)
    return [*map(_laid_out, found, settings["results"])]


@_fused.register_fake
def _(inputs: list[Tensor], frozen: str) -> list[Tensor]:
    _check_inputs(inputs, frozen)
    return [_empty(each, inputs[0].device) for each in settings_in(frozen)["results"]]


@_fused.register_vmap
def _(info: Any, dims: Any, inputs: list[Tensor], frozen: str) -> Any:
    return sample_by_sample(_fused, info.batch_size, dims, inputs, frozen), 0


class _AfterForward:
    """Stands for a plan that has run as the operator, and kept no statistics for its gradient."""

    is_operator = True

    def __init__(self, plan: Plan, results: Sequence[Tensor]) -> None:
        self.reached_by, self.gradient = plan.reached_by, plan.gradient
        self._results = (*results,)

    def record(self, *_: Any) -> Any:
        """It hands on the results once, since autograd keeps it."""
        results, self._results = self._results, ()
        return results, ()

    def prepare_gradient(self, *_: Any) -> None:
        """The tensors may have no memory yet."""


@register_autograd(_fused)
def _record(below: BelowAutograd, inputs: list[Tensor], frozen: str) -> list[Tensor]:
    settings, results = settings_in(frozen), below(inputs, frozen)
    if not any(inputs[at].requires_grad for each in settings["results"] for at in each["reaches"]):
        return results  # type: ignore[no-any-return]
    plan = _AfterForward(_plan_in(inputs, frozen), results)
    return [*add_node(Recorded, plan, settings["numbers"], inputs[0].is_cpu, *inputs)]
