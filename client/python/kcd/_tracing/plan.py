"""Runs a traced function as one program, and gives autograd its gradient, which is another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from .._attachments import any_subclass, is_profiling, is_watched, profiled
from .._library import Error
from . import devices
from .casts import LATE, NARROW
from .fusion import STATISTIC_IN_USE, Fusion
from .program import program_of
from .sources import Sources
from .terms import (
    ASSIGN,
    LIST,
    TENSORS,
    VALUES,
    Name,
    Term,
    differentiated_in,
    names_in,
    render,
    text_from,
)
from .trace import Traced, dtype_name

# For each result, the slots of the tensors that its gradient reaches.
Reach = Sequence[frozenset[int]]


class Code(NamedTuple):
    # These come before the outputs.
    lines: Sequence[Term]
    # The expressions of the results, and the slots that each one's gradient reaches.
    results: Sequence[Term]
    reach: Reach
    # As in a WholeTrace.
    scatters: bool
    # The slot of each running statistic, and its next value.
    updates: Sequence[tuple[int, Term]] = ()
    # What the forward pass also writes, if a gradient will want it.
    statistics: Sequence[Term] = ()


class Plan:
    """One text, for tensors of given dtypes and ranks on one kind of device."""

    # Whether the forward pass ran as an operator, as the backward pass then must.
    is_operator = False

    def __init__(self, code: Code, traced: Traced) -> None:
        self.code, self._scatters = code, code.scatters
        results = [*code.results, *(value for _, value in code.updates)]
        self._outputs = [f"out{number}" for number in range(len(results))]
        stores = [(ASSIGN, *each) for each in zip(self._outputs, results, strict=True)]
        text = text_from((*code.lines, *stores))
        self._sources = traced.sources()
        self._program = program_of(traced._replace(texts=(text,)))
        # A launch runs where its tensors are, and so needs at least one.
        slots = text.tensor_slots or (0,)
        self._slots = slots
        self._names = (*(self._program.names[slot] for slot in slots),)
        self._updated = [slot for slot, _ in code.updates]
        self._differentiable = sorted(frozenset().union(*code.reach))
        self._gradients: dict[tuple[tuple[int, ...], ...], Plan] = {}
        self._reached: dict[tuple[tuple[int, ...], tuple[bool, ...]], tuple[int, ...]] = {}
        self._recording = self
        if code.statistics:
            more = code._replace(results=[*code.results, *code.statistics], statistics=())
            self._recording = Plan(more, traced)

    @functools.cached_property
    def stored_lines(self) -> list[str]:
        """As the operator's settings have them."""
        return [*map(render, self.code.lines)]

    def record(self, tensors: Sequence[Tensor], numbers: Sequence[Any], on_cpu: bool) -> Any:
        """Gives the results, and the statistics that the gradient takes."""
        found, count = self._recording.launch(tensors, numbers, on_cpu), len(self.code.results)
        return found[:count], found[count:]

    def run(self, tensors: Sequence[Tensor], numbers: Sequence[Any], on_cpu: bool) -> Any:
        """Gives a tuple of results."""
        if torch.is_grad_enabled():
            for slot in self._differentiable:
                if tensors[slot].requires_grad:
                    return Recorded.apply(self, numbers, on_cpu, *tensors)  # type: ignore[no-untyped-call]
        return self.launch(tensors, numbers, on_cpu)

    def launch(self, tensors: Sequence[Tensor], numbers: Sequence[Any], on_cpu: bool) -> Any:
        variant, scalars = self._program.variant(numbers)
        key = on_cpu, self._scatters and torch.are_deterministic_algorithms_enabled()
        kernel = variant.kernels.get(key)
        if kernel is None:
            kernel = variant.compile(key, self._family(*key), self._operands(tensors))
        names = self._names
        used = tensors if len(tensors) == len(names) else [tensors[at] for at in self._slots]
        try:
            if scalars:
                results = kernel._launch((*names, *scalars), (*used, *scalars.values()))
            else:
                results = kernel._launch(names, tuple(used))
        except Error as error:
            # Any other error may be an earlier kernel's fault, whose lines are not these.
            if error.code != "INVALID_ARGUMENT":
                raise
            raise Error(self._program.reworded(str(error)), error.code) from None
        if self._updated:
            # As in eager, autograd is not told. No gradient depends on them.
            statistics = [tensors[slot].data for slot in self._updated]
            torch._foreach_copy_(statistics, results[-len(statistics) :])
            return results[: -len(statistics)]
        return results

    def _operands(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        return {name: tensors[slot] for name, slot in zip(self._names, self._slots, strict=True)}

    def _family(self, on_cpu: bool, deterministic: bool) -> Callable[..., dict[str, Any]]:
        target = {"target": "host"} if on_cpu else {}
        fields = {"outputs": self._outputs, **({"deterministic": True} if deterministic else {})}
        return lambda texts, _: target | {"program": {"code": texts[0]} | fields}

    def reached_by(self, results: tuple[int, ...], wanted: tuple[bool, ...]) -> tuple[int, ...]:
        """The wanted slots that the gradients of these results reach."""
        if (slots := self._reached.get((results, wanted))) is None:
            reached = frozenset().union(*(self.code.reach[at] for at in results))
            slots = self._reached[results, wanted] = (*(x for x in sorted(reached) if wanted[x]),)
        return slots

    def gradient(
        self,
        results: tuple[int, ...],
        slots: tuple[int, ...],
        tensors: Sequence[Tensor],
        numbers: Sequence[Any],
    ) -> Plan:
        """Its `tensors` are this plan's, the statistics, and a gradient for each result."""
        if plan := self._gradients.get((results, slots)):
            return plan
        code, seeds = self.code, range(len(tensors) - len(results), len(tensors))
        saved = enumerate(code.statistics, seeds.start - len(code.statistics))
        values = [*code.results, *(("known", x, TENSORS[at]) for at, x in saved)]
        first = len(code.lines)
        lines = [*code.lines, *((ASSIGN, VALUES[at], x) for at, x in enumerate(values, first))]
        outputs = LIST, *(VALUES[first + at] for at in results)
        given = LIST, *(TENSORS[slot] for slot in seeds)
        terms = [("grad", outputs, TENSORS[slot], given) for slot in slots]
        reach = frozenset(seeds).union(*(code.reach[at] for at in results))
        names, places = self._sources
        names = [*names, *[""] * len(code.statistics), *(f"grad_out{at}" for at in results)]
        sources = Sources(names, places)
        traced = Traced((), tensors, numbers, lambda: sources, are_mods=False)
        plan = Plan(Code(lines, terms, [reach] * len(slots), code.scatters), traced)
        self._gradients[results, slots] = plan
        return plan

    def prepare_gradient(
        self,
        results: dict[int, Tensor],
        wanted: tuple[bool, ...],
        tensors: Sequence[Tensor],
        numbers: Sequence[Any],
        on_cpu: bool,
    ) -> None:
        """Starts to compile the likeliest gradient, for which each result stands in for its own."""
        if self._gradients:
            return
        tensors = [*tensors, *results.values()]
        plan = self.gradient((*results,), self.reached_by((*results,), wanted), tensors, numbers)
        key = on_cpu, self._scatters and torch.are_deterministic_algorithms_enabled()
        plan._program.variant(numbers)[0].start(key, plan._family(*key), plan._operands(tensors))


def _in_memory(gradient: Tensor) -> Tensor:
    """Autograd may pass a gradient that is sparse, or lazily zero or negated."""
    if is_legacy_batchedtensor(gradient):
        raise Error(
            "a fused function takes one gradient at a time; leave out `is_grads_batched` or "
            "`vectorize`, or use torch.func"
        )
    if gradient._is_zerotensor():
        return torch.zeros_like(gradient)
    is_plain = gradient.layout is torch.strided and not gradient.is_neg()
    return gradient if is_plain else gradient.to_dense().resolve_neg()


class Recorded(torch.autograd.Function):
    """It keeps the inputs and the statistics. The gradient computes again what else it needs."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, numbers: Any, on_cpu: bool, *tensors: Tensor) -> Any:
        results, statistics = plan.record(tensors, numbers, on_cpu)
        tensors += statistics
        wanted = ctx.needs_input_grad[3:]
        recorded = {at: x for at, x in enumerate(results) if plan.reached_by((at,), wanted)}
        if len(recorded) < len(results):
            ctx.mark_non_differentiable(*(x for at, x in enumerate(results) if at not in recorded))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[x.clone() if x.is_inference() else x for x in tensors])
        ctx.call = plan, numbers, on_cpu
        plan.prepare_gradient(recorded, wanted, tensors, numbers, on_cpu)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        plan, numbers, on_cpu = ctx.call
        given = {at: each for at, each in enumerate(gradients) if each is not None}
        slots = plan.reached_by((*given,), ctx.needs_input_grad[3:])
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if slots:
            tensors = [*ctx.saved_tensors, *map(_in_memory, given.values())]
            gradient = plan.gradient((*given,), slots, tensors, numbers)
            if plan.is_operator or is_watched() or any_subclass(given.values()):
                from .fused_operator import run_as_operator

                learned = [tensors[slot] for slot in slots]
                results = run_as_operator(gradient, tensors, numbers, learned, learned)
            elif is_profiling():
                with profiled("kcd::fused", tensors):
                    results = gradient.run(tensors, numbers, on_cpu)
            else:
                results = gradient.run(tensors, numbers, on_cpu)
            for slot, each in zip(slots, results, strict=True):
                found[3 + slot] = each
        return tuple(found)


_MOST_REMEMBERED = 1024
_plans: dict[Hashable, Plan] = {}


def plan_of(trace: Fusion, count: int) -> Plan:
    """The trace's last `count` lines are its results, and it is still open."""
    kinds = [(each.dtype, each.ndim) for each in trace.tensors]
    key = (trace.device.type, count, *trace.lines, *trace.from_cpu, *kinds)
    key += (*trace.updates, *trace.statistics)
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _MOST_REMEMBERED:
            _plans.clear()
        plan = _plans[key] = _new_plan(trace, count)
    return plan


def _new_plan(trace: Fusion, count: int) -> Plan:
    terms: list[Term] = []
    sources = trace.find_sources()
    reach = {
        TENSORS[at]: frozenset([at]) for at, x in enumerate(trace.tensors) if x.is_floating_point()
    }
    for _, name, term in trace.lines:
        try:
            terms.append(devices.as_on_its_device(trace, name, term))
            is_float = trace.dtype_of(name).is_floating_point
        except (RuntimeError, TypeError, ValueError, OverflowError, IndexError) as error:
            where = sources.places[len(terms)]
            raise Error(f"{where}: eager PyTorch refuses this: {error}") from None
        operands = differentiated_in(term) if is_float else ()
        reach[name] = frozenset().union(*[reach.get(each, ()) for each in operands])

    results: list[Name] = [name for _, _, name in trace.lines[-count:]]
    for result in results:
        origin = trace.origin(result) if result.family is VALUES else None
        if type(origin) is tuple and origin[0] is Tensor.to and origin[1][1] in NARROW:
            # The store rounds it, which leaves a kernel free to use its quicker forms.
            source, dtype = origin[1]
            terms[result.slot] = "cast", source.name, dtype_name(dtype), LATE
    for name in trace.updates:
        readers = [at for at, term in enumerate(terms) if name in names_in(term)]
        if len(readers) > 1:
            raise Error(f"{sources.places[readers[-1]]}: {STATISTIC_IN_USE}")
    lines = [(ASSIGN, VALUES[at], term) for at, term in enumerate(terms[:-count])]
    reaches = [reach.get(x, frozenset()) for x in results]
    updates = [(name.slot, value.name) for name, value in trace.updates.items()]
    statistics = [*dict.fromkeys(term for name, term in trace.statistics if reach.get(name))]
    traced = Traced((), trace.tensors, trace.numbers, lambda: sources, are_mods=False)
    return Plan(Code(lines, results, reaches, trace.scatters, updates, statistics), traced)
