"""Compiles one pass of a graph, and writes it again around its kernels."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _BoxedCodeGen

from ... import _background, _library
from ..._kernel import Kernel, compiler_for
from .alignment import align_products
from .launch import Plan, launcher, plan_of
from .lowering import Lowering
from .report import KNOWN_AS, Report
from .rounding import pin_bounded_values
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

    def operators(self) -> list[str]:
        return [str(node.target) for node in self.nodes]


def _launches(schedule: Schedule) -> list[_Launch]:
    launches = []
    for group in schedule.groups:
        body = group.body
        if outputs := schedule.outputs(group):
            nodes = {x.origin for x, access in body.terms if (x, access) not in body.loads}
            ordered = sorted(node for node in nodes if node is not None)
            launches.append(_Launch(group.time, *plan_of(body, outputs), outputs, ordered))
    return launches


def compile_pass(report: Report, name: str, module: GraphModule, _: Any) -> Callable[..., Any]:
    """The result takes a list of the inputs and empties it, so that each can be freed early."""
    pin_bounded_values(module.graph)
    align_products(module.graph)
    refused: dict[Node, str] = {}
    kernels: dict[Plan, Future[Kernel]] = {}
    while True:
        lowering = Lowering(module.graph, refused)
        schedule = Schedule(module.graph, lowering)
        launches = _launches(schedule)
        for launch in launches:
            if launch.plan not in kernels:
                job = compiler_for(launch.plan.request(lowering.hints), lambda _: None, report.tune)
                kernels[launch.plan] = _background.submit(job)
        if wait(kernels.values(), _library.PATIENCE).not_done:
            _library.say_still_compiling()
        before = len(refused)
        for launch in launches:
            if isinstance(error := kernels[launch.plan].exception(), _library.Error):
                what = f"the group of {', '.join(dict.fromkeys(launch.operators()))}"
                refused |= dict.fromkeys(launch.nodes, report.failed(what, error))
        if len(refused) == before:
            break

    report.kernels += [
        {"pass": name, "operators": launch.operators(), "code": launch.plan.code}
        for launch in sorted(launches, key=lambda launch: launch.time)
    ]
    report.left += [
        {"pass": name, "operator": _operator_name(node), "reason": reason}
        for node, reason in lowering.reasons.items()
        if not _operator_name(node).startswith("kcd.")
    ]
    launchers = {
        plan: launcher(plan, kernels[plan].result()) for plan in {each.plan for each in launches}
    }
    writer = _Writer(lowering)
    steps: list[tuple[float, Any]] = [(time, node) for node, time in schedule.times.items()]
    for _, step in sorted(steps + [(x.time, x) for x in launches], key=lambda step: step[0]):
        if isinstance(step, Node):
            writer.copy(step)
        else:
            writer.launch(step, launchers[step.plan])
    forward = GraphModule(module, writer.graph).forward

    def run(inputs: list[Any]) -> Any:
        report.note_call()
        return forward(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _operator_name(node: Node) -> str:
    target = node.meta.get(KNOWN_AS, node.target)
    is_aten = isinstance(target, torch._ops.OpOverload)
    return str(target) if is_aten else getattr(target, "__name__", str(target))


class _Writer:
    """FX then drops each tensor after its last use."""

    def __init__(self, lowering: Lowering) -> None:
        self.graph = Graph()
        self.graph.set_codegen(_BoxedCodeGen())  # type: ignore[no-untyped-call]
        self._lowering = lowering
        self._nodes: dict[Node | Value | None, Node] = {}
        self._symbols: dict[Any, Node] = {}

    def _read_symbols(self) -> None:
        """At the start, so that no input is kept alive for the sake of its size."""
        for symbol, (source, dim) in self._lowering.symbols.items():
            node = self._nodes[source]
            self._symbols[symbol] = (
                node if dim is None else self.graph.call_method("size", (node, dim))
            )

    def _symbol_nodes(self, symbols: Sequence[Any]) -> list[Node]:
        return [self._symbols[symbol] for symbol in symbols]

    def copy(self, node: Node) -> None:
        if node.op != "placeholder" and not self._symbols:
            self._read_symbols()
        if node in self._lowering.sizes:
            self._nodes[node] = self._size(self._lowering.sizes[node])
        else:
            self._nodes[node] = self.graph.node_copy(node, self._nodes.__getitem__)
            self._nodes[node].meta = {}

    def _size(self, size: Size) -> Node:
        symbols = list(symbols_in([size]))

        @functools.lru_cache(256)
        def symbolic_size(*numbers: int) -> int:
            return evaluate(size, tuple(zip(symbols, numbers, strict=True)))

        return self.graph.call_function(symbolic_size, (*self._symbol_nodes(symbols),))

    def launch(self, launch: _Launch, function: Callable[..., Any]) -> None:
        if not self._symbols:
            self._read_symbols()
        args = [self._nodes[value.node or value] for value in launch.inputs]
        call = self.graph.call_function(
            function, (*args, *self._symbol_nodes(launch.plan.symbols()))
        )
        for at, value in enumerate(launch.outputs):
            self._nodes[value.node or value] = self.graph.call_function(
                operator.getitem, (call, at)
            )
