"""Compiles one pass of a graph, and writes it again around its kernels."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _BoxedCodeGen
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ... import _attachments, _background, _library
from ..._kernel import Kernel, compiler_for
from .alignment import align_products
from .detour import Detour
from .launch import MOST_BINDINGS, Launcher, NotLaunched, Plan, plan_of
from .lowering import Lowering
from .report import KNOWN_AS, Account, Report
from .schedule import Schedule
from .sizes import Size, evaluate, symbols_in
from .values import Value


class _Launch(NamedTuple):
    time: float
    plan: Plan
    inputs: list[Value]
    outputs: list[Value]
    # The nodes that it does the work of, in the graph's order.
    nodes: list[Node]
    # Those, and the nodes that compute the same again. PyTorch's last bits can differ from kcd's,
    # so it must take over all or none.
    alike: set[Node]

    def operators(self) -> list[str]:
        return [str(node.target) for node in self.nodes]

    def name(self) -> str:
        return f"the group of {', '.join(dict.fromkeys(self.operators()))}"


class _Program(NamedTuple):
    """One way to run a pass."""

    # It takes a list of the inputs and empties it.
    run: Callable[[list[Any]], Any]
    launches: list[_Launch]
    # The nodes that it leaves to PyTorch because a kernel was refused, and why.
    refused: dict[Node, str]
    symbols: dict[Any, tuple[Node, int | None]]
    account: Account


def _launches(schedule: Schedule, lowering: Lowering) -> list[_Launch]:
    origins = collections.defaultdict(set)
    for node, values in lowering.computed.items():
        for value in values:
            if value.text != "{0}":
                origins[value.original].add(node)
    launches = []
    for group in schedule.groups:
        body = group.body
        if outputs := schedule.outputs(group):
            values = [x for x, access in body.terms if (x, access) not in body.loads]
            nodes = {x.origin for x in values if x.origin is not None}
            alike = nodes.union(*(origins[x.original] for x in values if x.text != "{0}"))
            plan, inputs = plan_of(body, outputs)
            launches.append(_Launch(group.time, plan, inputs, outputs, sorted(nodes), alike))
    return launches


def compile_pass(report: Report, name: str, module: GraphModule, _: Any) -> Callable[..., Any]:
    """The result takes a list of the inputs and empties it, so that each can be freed early."""
    align_products(module.graph)
    compiled = _Pass(report, name, module)
    places = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    symbols = [(places[node], dim) for node, dim in compiled.symbols.values()]

    def run(inputs: list[Any]) -> Any:
        if _is_watched():
            program = compiled.without_kernels
        else:
            program = compiled.program_for(
                *[inputs[at] if dim is None else inputs[at].size(dim) for at, dim in symbols]
            )
        report.note_call(name, program.account)
        return program.run(inputs)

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
        self._kernels: dict[Plan, Future[Kernel]] = {}
        self._launchers: dict[Plan, Launcher] = {}
        self._programs: dict[frozenset[Node], _Program] = {}
        # The nodes of the kernels that were bound but could not be launched, and why.
        self._failed: dict[Node, str] = {}
        self.symbols = self._program_without({}).symbols
        self.program_for = functools.lru_cache(MOST_BINDINGS)(self._program_for)

    @functools.cached_property
    def without_kernels(self) -> _Program:
        reason = "a dispatch mode or forward-mode autograd has to see it"
        return self._program_without(dict.fromkeys(self._module.graph.nodes, reason))

    def _program_for(self, *sizes: int) -> _Program:
        """One whose kernels all take these values of the symbols."""
        program = self._program_without(dict(self._failed))
        symbols = dict(zip(self.symbols, sizes, strict=True))
        while True:
            errors: dict[Plan, _library.Error] = {}
            for plan in dict.fromkeys(launch.plan for launch in program.launches):
                try:
                    self._launchers[plan].prepare(symbols)
                except _library.Error as error:
                    errors[plan] = error
            if not errors:
                return program
            refused = self._refusals(program.launches, errors)
            program = self._program_without(program.refused | refused)

    def _refusals(self, launches: list[_Launch], errors: Mapping[Plan, Any]) -> dict[Node, str]:
        return {
            node: reason
            for launch in launches
            if isinstance(error := errors.get(launch.plan), _library.Error)
            for reason in [self._report.failed(launch.name(), error)]
            for node in launch.alike
        }

    def _not_launched(self, launch: _Launch, error: _library.Error | None) -> None:
        if error:
            self._failed |= self._refusals([launch], {launch.plan: error})
            self.program_for.cache_clear()

    def _program_without(self, refused: dict[Node, str]) -> _Program:
        key = frozenset(refused)
        if key not in self._programs:
            lowering = Lowering(self._module.graph, refused)
            schedule = Schedule(self._module.graph, lowering)
            launches = _launches(schedule, lowering)
            if more := self._refusals(launches, self._compile(launches, lowering)):
                self._programs[key] = self._program_without(refused | more)
            else:
                run = self._write(lowering, schedule, launches)
                account = _account(self._name, lowering, launches)
                self._programs[key] = _Program(run, launches, refused, lowering.symbols, account)
        return self._programs[key]

    def _compile(self, launches: list[_Launch], lowering: Lowering) -> dict[Plan, Any]:
        """Gives each plan's exception, or None."""
        kernels, tune = self._kernels, self._report.tune
        for launch in launches:
            if launch.plan not in kernels:
                job = compiler_for(launch.plan.request(lowering.hints), lambda _: None, tune)
                kernels[launch.plan] = _background.submit(job)
        if wait(kernels.values(), _library.PATIENCE).not_done:
            _library.say_still_compiling()
        return {plan: kernel.exception() for plan, kernel in kernels.items()}

    def _write(
        self, lowering: Lowering, schedule: Schedule, launches: list[_Launch]
    ) -> Callable[[list[Any]], Any]:
        writer = _Writer(lowering)
        steps: list[tuple[float, Any]] = [(time, node) for node, time in schedule.times.items()]
        for _, step in sorted(steps + [(x.time, x) for x in launches], key=lambda step: step[0]):
            if isinstance(step, Node):
                writer.copy(step)
            else:
                detour = Detour(step.outputs, lowering, writer.nodes)
                writer.launch(step, self._function(step, detour), detour.sources)
        return GraphModule(self._module, writer.graph).forward

    def _function(self, launch: _Launch, detour: Detour) -> Callable[..., list[Any]]:
        plan = launch.plan
        if plan not in self._launchers:
            self._launchers[plan] = Launcher(plan, self._kernels[plan].result())
        sized = self._launchers[plan].sized

        def fused_kernel(inputs: Any, sizes: tuple[int, ...], *for_detour: Any) -> list[Any]:
            try:
                return sized(sizes).run(inputs)
            except NotLaunched as failure:
                (error,) = failure.args
            self._not_launched(launch, error)
            return detour.run(for_detour)

        return fused_kernel


def _account(name: str, lowering: Lowering, launches: list[_Launch]) -> Account:
    kernels = [
        {"pass": name, "operators": launch.operators(), "code": launch.plan.code}
        for launch in sorted(launches, key=lambda launch: launch.time)
    ]
    left = [
        {"pass": name, "operator": _operator_name(node), "reason": reason}
        for node, reason in lowering.reasons.items()
        if not _operator_name(node).startswith("kcd.")
    ]
    return Account(kernels, left)


def _operator_name(node: Node) -> str:
    target = node.meta.get(KNOWN_AS, node.target)
    is_aten = isinstance(target, torch._ops.OpOverload)
    return str(target) if is_aten else getattr(target, "__name__", str(target))


def _refuse_tangents(inputs: Sequence[torch.Tensor]) -> None:
    """A custom operator drops them in silence, and cannot see them from inside."""
    if _attachments.may_have_tangents():
        for each in inputs:
            _attachments.refuse_tangent("an input of flex_attention", each)


class _Writer:
    """FX then drops each tensor after its last use."""

    def __init__(self, lowering: Lowering) -> None:
        self.graph = Graph()
        self.graph.set_codegen(_BoxedCodeGen())  # type: ignore[no-untyped-call]
        self._lowering = lowering
        self.nodes: dict[Node | Value | None, Node] = {}
        self._symbols: dict[Any, Node] = {}

    def _read_symbols(self) -> None:
        """At the start, so that no input is kept alive for the sake of its size."""
        for symbol, (source, dim) in self._lowering.symbols.items():
            node = self.nodes[source]
            self._symbols[symbol] = (
                node if dim is None else self.graph.call_method("size", (node, dim))
            )

    def _symbol_nodes(self, symbols: Sequence[Any]) -> list[Node]:
        return [self._symbols[symbol] for symbol in symbols]

    def copy(self, node: Node) -> None:
        if node.op != "placeholder" and not self._symbols:
            self._read_symbols()
        if _operator_name(node).startswith("kcd.attention"):
            inputs = map_arg(node.args[0], self.nodes.__getitem__)
            self.graph.call_function(_refuse_tangents, (inputs,))
        if node in self._lowering.sizes:
            self.nodes[node] = self._size(self._lowering.sizes[node])
        else:
            self.nodes[node] = self.graph.node_copy(node, self.nodes.__getitem__)
            self.nodes[node].meta = {}

    def _size(self, size: Size) -> Node:
        symbols = list(symbols_in([size]))

        @functools.lru_cache(256)
        def symbolic_size(*numbers: int) -> int:
            return evaluate(size, tuple(zip(symbols, numbers, strict=True)))

        return self.graph.call_function(symbolic_size, (*self._symbol_nodes(symbols),))

    def launch(self, launch: _Launch, function: Callable[..., Any], sources: list[Node]) -> None:
        if not self._symbols:
            self._read_symbols()
        inputs = tuple(self.nodes[value.node or value] for value in launch.inputs)
        sizes = tuple(self._symbol_nodes(launch.plan.symbols()))
        for_detour = *(self.nodes[node] for node in sources), *self._symbols.values()
        call = self.graph.call_function(function, (inputs, sizes, *for_detour))
        for at, value in enumerate(launch.outputs):
            self.nodes[value.node or value] = self.graph.call_function(operator.getitem, (call, at))
