"""Calls a fused function: traces it, or finds that it need not, and runs its plan."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attachments import may_run_again
from .._library import Error
from .custom_gradients import count_functions, nodes_so_far
from .fusion import Fusion
from .plan import Plan, plan_of
from .replays import Replays, Root, root_of
from .sources import refusal
from .values import Value

# A function that has had more plans than this most likely slices at places that keep changing.
_MOST_STEADY_PLANS = 8


def _first_device(arguments: Sequence[Any]) -> torch.device | None:
    device = None
    for each in arguments:
        if isinstance(each, Tensor):
            if each.ndim or not each.is_cpu:
                return each.device
            device = each.device
        elif type(each) in (list, tuple) and (inner := _first_device(each)):
            return inner
    return device


def device_among(arguments: Sequence[Any]) -> torch.device:
    """That of the first tensor with dimensions, since a 0-d one may be on the CPU."""
    if (device := _first_device(arguments)) is None:
        raise refusal("a fused function needs a PyTorch tensor among its arguments")
    return device


def _applies_a_function(function: Any, args: Any, kwargs: Any, device: torch.device) -> bool:
    def trace_again() -> None:
        with contextlib.closing(Fusion(device)) as trace:
            trace.call(function, args, kwargs)

    return count_functions(trace_again, device) > 0


def _plan_for(function: Any, args: Any, kwargs: Any, trace: Fusion) -> tuple[Plan, type | None]:
    """Also gives the type that holds the results, unless there is only one."""
    try:
        returned = trace.call(function, args, kwargs)
        count = 1 if type(returned) is Value else len(returned)
        plan = plan_of(trace, count)
        return plan, None if type(returned) is Value else type(returned)
    finally:
        trace.close()


class _Replay(NamedTuple):
    plan: Plan
    holder: type | None
    numbers: list[Any]
    on_cpu: bool


class Fused:
    """A function is traced at every call, unless it would do what it has done before."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._replays: Replays[_Replay] = Replays(most_patience=1)
        self._first_plans: set[Plan] = set()
        # The last plan whose trace made nodes of autograd's, but applied no autograd.Function.
        self._vetted: Plan | None = None

    def run(self, args: Any, kwargs: Mapping[str, Any]) -> Any:
        root = root_of(self.function, args, kwargs or None, may_run_again())
        if found := self._replays.find(root):
            (plan, holder, numbers, on_cpu), tensors = found
            results = plan.run(tensors, numbers, on_cpu)
            return holder(results) if holder else results[0]
        given = (*args, *kwargs.values())
        if Value in map(type, given):
            # It is called from another function that is being traced.
            return self.function(*args, **kwargs)
        return self._trace_and_run(args, kwargs, device_among(given), root)

    def plan_for(self, args: Any, kwargs: Any, trace: Fusion) -> tuple[Plan, type | None] | None:
        """As `_plan_for`, but None if only PyTorch can get the function's gradient right."""
        function, device, before = self.function, trace.device, nodes_so_far()

        def may_have_function() -> bool:
            return torch.is_grad_enabled() and nodes_so_far() != before

        try:
            plan, holder = _plan_for(function, args, kwargs, trace)
        except Error:
            if may_have_function() and _applies_a_function(function, args, kwargs, device):
                return None
            raise
        if trace.needs_autograd and any(each.requires_grad for each in trace.tensors):
            return None
        if plan is not self._vetted and may_have_function():
            if _applies_a_function(function, args, kwargs, device):
                return None
            self._vetted = plan
        return plan, holder

    def _trace_and_run(self, args: Any, kwargs: Any, device: torch.device, root: Root) -> Any:
        # Both runs of a checkpoint must save the same tensors, whatever was called in between.
        views_early = len(self._first_plans) > _MOST_STEADY_PLANS or may_run_again()
        trace = Fusion(device, views_early=views_early)
        found, keep = self._replays.trace(root, lambda: self.plan_for(args, kwargs, trace))
        if found is None:
            return self.function(*args, **kwargs)
        plan, holder = found
        if not views_early:
            self._first_plans.add(plan)
        on_cpu = device.type == "cpu"
        results = plan.run(trace.tensors, trace.numbers, on_cpu)
        keep(_Replay(plan, holder, trace.numbers, on_cpu), trace.tensors)
        return holder(results) if holder else results[0]
