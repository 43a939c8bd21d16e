"""Compiles one pass of a graph, and writes it again around its kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ... import _attachments, _background, _library
from ..._kernel import Kernel, compiler_for
from .alignment import align_products
from .cuda_graphs import Capture, Shared
from .detour import run_in_pytorch
from .launch import MOST_BINDINGS, Launcher, NotLaunched, Plan, Sized, plan_of
from .lowering import Lowering
from .nodes import device_of, name_of, takes_indices
from .regions import Region, Schedule
from .report import Account, Report, operator_name
from .writer import Writer

# A program may have 1024 operands and 128 kernels, and a long one is slow to plan.
_MOST_OPERANDS = 1024
_MOST_RESULTS = 96
_MOST_LINES = 2000
# So many fit a trace, whatever they are.
_MOST_NODES = 500

_WATCHED = "a dispatch mode or forward-mode autograd has to see it"


class _Launch(NamedTuple):
    region: Region
    plan: Plan
    tensors: list[Node]
    numbers: list[Node]

    def operators(self) -> list[str]:
        return [str(node.target) for node in self.region.nodes if name_of(node)]

    def name(self) -> str:
        return f"the group of {', '.join(dict.fromkeys(self.operators()))}"


class _Program(NamedTuple):
    """One way to run a pass."""

    # It takes a list of the inputs and empties it.
    run: Callable[[list[Any]], Any]
    launches: list[_Launch]
    # The nodes that it leaves to PyTorch because a kernel was refused, and why.
    refused: dict[Node, str]
    account: Account


def compile_pass(
    report: Report,
    name: str,
    module: GraphModule,
    _: Any,
    *,
    shared: Shared | None = None,
    is_inference: bool = False,
) -> Callable[..., Any]:
    """The result takes a list of the inputs and empties it, so that each can be freed early.

    With `shared`, which both passes are given, it captures CUDA graphs.
    """
    align_products(module.graph)
    compiled = _Pass(report, name, module)
    places = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    symbols = [(places[node], dim) for node, dim in compiled.lowering.symbols.values()]
    capture = shared and Capture(report, shared, name, module, is_inference=is_inference)

    def run(inputs: list[Any]) -> Any:
        if _is_watched():
            program = compiled.without_kernels
            report.note_call(name, program.account)
            if capture:
                return capture.run_uncaptured(program.run, inputs, _WATCHED)
            return program.run(inputs)
        sizes = [inputs[at] if dim is None else inputs[at].size(dim) for at, dim in symbols]
        program = compiled.program_for(torch.are_deterministic_algorithms_enabled(), *sizes)
        report.note_call(name, program.account)
        return capture.run(program.run, (*sizes,), inputs) if capture else program.run(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _is_watched() -> bool:
    """But for a mode that lets compiled code be, such as AOTAutograd's own on the first call."""
    if not _attachments.is_watched():
        return False
    modes = _get_current_dispatch_mode_stack()
    lenient = [not mode.is_infra_mode() and mode.ignore_compile_internals() for mode in modes]
    return _attachments.may_have_tangents() or not (lenient and all(lenient))


class _Pass:
    """Every kernel is bound before the first one runs, while PyTorch can still take its place."""

    def __init__(self, report: Report, name: str, module: GraphModule) -> None:
        self._report, self._name, self._module = report, name, module
        self.lowering = Lowering(module.graph)
        self._kernels: dict[Plan, Future[Kernel]] = {}
        self._launchers: dict[Plan, Launcher] = {}
        self._programs: dict[tuple[frozenset[Node], bool], _Program] = {}
        # The nodes of the kernels that were bound but could not be launched, and why.
        self._failed: dict[Node, str] = {}
        self._program_without({}, torch.are_deterministic_algorithms_enabled())
        self.program_for = functools.lru_cache(MOST_BINDINGS)(self._program_for)

    @functools.cached_property
    def without_kernels(self) -> _Program:
        return self._program_without(dict.fromkeys(self.lowering.computed, _WATCHED), False)

    def _program_for(self, deterministic: bool, *sizes: int) -> _Program:
        """One whose kernels all take these values of the symbols."""
        program = self._program_without(dict(self._failed), deterministic)
        symbols = tuple(zip(self.lowering.symbols, sizes, strict=True))
        while True:
            errors: dict[Plan, _library.Error] = {}
            for plan in dict.fromkeys(launch.plan for launch in program.launches):
                try:
                    self._launchers[plan].sized(symbols)
                except _library.Error as error:
                    errors[plan] = error
            if not errors:
                return program
            refused = self._refusals(program.launches, errors)
            program = self._program_without(program.refused | refused, deterministic)

    def _refusals(self, launches: Sequence[_Launch], errors: Mapping[Plan, Any]) -> dict[Node, str]:
        refused = {
            node: reason
            for launch in launches
            if isinstance(error := errors.get(launch.plan), _library.Error)
            for reason in [self._report.failed(launch.name(), error)]
            for node in launch.region.nodes
        }
        return self.lowering.with_equals(refused)

    def _program_without(self, refused: dict[Node, str], deterministic: bool) -> _Program:
        key = frozenset(refused), deterministic
        if key not in self._programs:
            schedule = Schedule(self.lowering, refused)
            steps = self._compiled(schedule, deterministic)
            launches = [step for step in steps if isinstance(step, _Launch)]
            errors = {launch.plan: self._kernels[launch.plan].exception() for launch in launches}
            if more := self._refusals(launches, errors):
                self._programs[key] = self._program_without(refused | more, deterministic)
            else:
                account = self._account(steps, self.lowering.reasons | schedule.reasons)
                self._programs[key] = _Program(self._write(steps), launches, refused, account)
        return self._programs[key]

    def _compiled(self, schedule: Schedule, deterministic: bool) -> list[Node | _Launch]:
        """The steps of the pass. A region that the daemon cannot take whole is sent in halves."""

        def launches(region: Region) -> list[_Launch]:
            if len(region.nodes) > _MOST_NODES and (halves := schedule.halves(region)):
                return [each for half in halves for each in launches(half)]
            trace = self.lowering.trace(device_of(region.nodes[0]), self.lowering.views)
            trace.add(region.nodes)
            plan = plan_of(trace, region.outputs, deterministic)
            results = {*region.outputs, *self.lowering.folds.intersection(region.nodes)}
            if (
                len(plan.tensors() + plan.numbers + plan.sizes) > _MOST_OPERANDS
                or len(results) > _MOST_RESULTS
                or len(trace.lines) > _MOST_LINES
            ) and (halves := schedule.halves(region)):
                return [each for half in halves for each in launches(half)]
            if plan not in self._kernels:
                request = plan.request(self.lowering.hints)
                job = compiler_for(request, lambda _: None, self._report.tune)
                self._kernels[plan] = _background.submit(job)
            numbers = [number.node for number in trace.passed_numbers]
            return [_Launch(region, plan, [*trace.inputs.values()], numbers)]

        def smaller(step: Any) -> list[Any]:
            error = isinstance(step, _Launch) and self._kernels[step.plan].exception()
            is_refused = isinstance(error, _library.Error) and error.code == "INVALID_ARGUMENT"
            halves = schedule.halves(step.region) if is_refused else ()
            return [each for half in halves for each in launches(half)] or [step]

        steps = [
            x
            for step in schedule.steps
            for x in ([step] if isinstance(step, Node) else launches(step))
        ]
        while True:
            if wait(self._kernels.values(), _library.PATIENCE).not_done:
                _library.say_still_compiling()
            count, steps = len(steps), [each for step in steps for each in smaller(step)]
            if len(steps) == count:
                return steps

    def _write(self, steps: Sequence[Node | _Launch]) -> Callable[[list[Any]], Any]:
        writer = Writer(self.lowering)
        for step in steps:
            if isinstance(step, Node):
                writer.run(step)
            else:
                writer.launch(self._function(step), step.tensors, step.numbers, step.region.outputs)
        return GraphModule(self._module, writer.graph).forward

    def _function(self, launch: _Launch) -> Callable[..., Sequence[Any]]:
        plan, symbols = launch.plan, self.lowering.symbols
        if plan not in self._launchers:
            self._launchers[plan] = Launcher(plan, self._kernels[plan].result())
        launcher = self._launchers[plan]

        @functools.lru_cache(MOST_BINDINGS)
        def sized(sizes: tuple[int, ...]) -> Sized:
            return launcher.sized(tuple(zip(symbols, sizes, strict=True)))

        def fused_kernel(tensors: Any, numbers: Any, sizes: tuple[int, ...]) -> Sequence[Any]:
            try:
                return sized(sizes).run(tensors, numbers)
            except NotLaunched as failure:
                (error,) = failure.args
            found = dict(zip(launch.tensors + launch.numbers, (*tensors, *numbers), strict=True))
            values = tuple(zip(symbols, sizes, strict=True))
            is_own_fault = error.code == "FAULT" and plan.device.type == "cpu"
            if is_own_fault and any(map(takes_indices, launch.region.nodes)):
                # Eager has an error of its own for a bad index.
                run_in_pytorch(launch.region.outputs, found, values)
            self._failed |= self._refusals([launch], {plan: error})
            self.program_for.cache_clear()
            return run_in_pytorch(launch.region.outputs, found, values)

        return fused_kernel

    def _account(self, steps: Sequence[Node | _Launch], reasons: Mapping[Node, str]) -> Account:
        kernels = [
            {"pass": self._name, "operators": step.operators(), "code": step.plan.code}
            for step in steps
            if isinstance(step, _Launch)
        ]
        left = [
            {"pass": self._name, "operator": name, "reason": reasons[step]}
            for step in steps
            if isinstance(step, Node) and step in reasons
            for name in [operator_name(step)]
            if name != "getitem" and not name.startswith("kcd.")
        ]
        return Account(kernels, left)
