"""A region's program as a request, and as a function of the running graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import clone_preserve_strides
from torch.fx import Node

from ... import _dlpack
from ..._attachments import require_memory
from ..._call import Call
from ..._frameworks import Torch, TorchOnHost
from ..._kernel import Kernel
from ..._library import Error
from ..._native import Calls, native
from ..._tracing.terms import ASSIGN, render
from ..._tracing.trace import dtype_name
from .sizes import Size, Sizes, evaluate, layout_of, symbols_in
from .tracing import RegionTrace

MOST_BINDINGS = 256
# Made-up addresses lie this far apart, so that no two tensors overlap.
_SPACING = 1 << 44

Symbols = tuple[tuple[Any, int], ...]


class Layout(NamedTuple):
    dtype: torch.dtype
    sizes: Sizes
    strides: Sizes

    def at(self, symbols: Symbols) -> Layout:
        sizes, strides = (tuple(evaluate(size, symbols) for size in each) for each in self[1:])
        return Layout(self.dtype, sizes, strides)


class Plan(NamedTuple):
    """All that decides a launch. It names no node, so a model's layers share theirs."""

    device: torch.device
    code: str
    deterministic: bool
    # The names and layouts of the tensors.
    inputs: tuple[tuple[str, Layout], ...]
    outputs: tuple[tuple[str, Layout], ...]
    # One byte stands for each of these, which only lend their lengths.
    rulers: tuple[tuple[str, Layout], ...]
    # The names and dtypes of the scalars that the graph passes.
    numbers: tuple[tuple[str, torch.dtype], ...]
    # The scalars that follow from the symbols.
    sizes: tuple[tuple[str, Size], ...]

    def tensors(self) -> tuple[tuple[str, Layout], ...]:
        return self.inputs + self.outputs + self.rulers

    def symbols(self) -> list[Any]:
        sizes = [size for _, each in self.tensors() for size in (*each.sizes, *each.strides)]
        return sorted(symbols_in(sizes + [size for _, size in self.sizes]), key=str)

    def request(self, hints: Symbols) -> dict[str, Any]:
        fields = ("dtype", "shape", "strides")
        scalars = [*self.numbers, *((name, torch.int64) for name, _ in self.sizes)]
        program: dict[str, Any] = {"code": self.code, "outputs": [*dict(self.outputs)]}
        return {
            # The thread that compiles it has another current GPU.
            "target": "host" if self.device.type == "cpu" else f"cuda:{self.device.index}",
            "tensors": [
                dict(zip(fields, layout.at(hints), strict=True), name=name, alignment=16)
                for name, layout in self.tensors()
            ],
            "scalars": [{"name": name, "dtype": dtype} for name, dtype in scalars],
            "program": program | ({"deterministic": True} if self.deterministic else {}),
        }


def plan_of(trace: RegionTrace, outputs: Sequence[Node], deterministic: bool) -> Plan:
    def layout(node: Node) -> Layout:
        return Layout(node.meta["val"].dtype, *layout_of(node.meta["val"]))

    named = {f"out{at}": node for at, node in enumerate(outputs)}
    stores = [(ASSIGN, name, trace.name(node)) for name, node in named.items()]
    return Plan(
        trace.device,
        "\n".join(map(render, trace.lines + stores)),
        deterministic and trace.scatters,
        tuple((name, layout(node)) for name, node in trace.inputs.items()),
        tuple((name, layout(node)) for name, node in named.items()),
        tuple((name, Layout(torch.uint8, (size,), (0,))) for size, name in trace.rulers.items()),
        tuple((name.text, number.dtype) for number, name in trace.passed_numbers.items()),
        tuple((name.text, size) for size, name in trace.passed_sizes.items()),
    )


class NotLaunched(Exception):
    """The launch's work is still to be done. The argument is the Error that says why."""


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory is not its values. Autograd makes such gradients, unguarded."""
    return tensor.is_neg() or tensor._is_zerotensor()


def _conform(tensor: Tensor, layout: Layout, device: torch.device) -> Tensor:
    """An operator's real strides can differ from those that it promised while it was traced."""
    if not tensor._is_zerotensor():
        # Dynamo has already traced through a subclass's __torch_function__.
        with torch._C.DisableTorchFunctionSubclass():
            require_memory(f"{dtype_name(tensor.dtype)}{list(tensor.shape)}", tensor)
    dtype, sizes, strides = layout
    if (tensor.dtype, tensor.shape, tensor.device) == (dtype, sizes, device):
        triples = list(zip(sizes, strides, tensor.stride(), strict=True))
        as_promised = all(size == 1 or promised == real for size, promised, real in triples)
        if 0 in sizes or as_promised:
            return clone_preserve_strides(tensor) if is_lazy(tensor) else tensor  # type: ignore[no-untyped-call]
        if all(size == 1 or promised for size, promised, _ in triples):
            return torch.empty_strided(sizes, strides, dtype=dtype, device=device).copy_(tensor)
    raise Error(
        f"an operator gave a {tensor.dtype} tensor on {tensor.device} of shape "
        f"{list(tensor.shape)} and strides {list(tensor.stride())}, but was traced as giving a "
        f"{dtype} one on {device} of shape {list(sizes)} and strides {list(strides)}; if it is a "
        "custom operator, mend its fake implementation",
        "FAILED_PRECONDITION",
    )


class Sized:
    """A plan at one value of each symbol. It holds no address, since storage may be replaced.

    Making one binds an untuned kernel for aligned tensors, and raises Error if kcd refuses that.
    """

    def __init__(self, plan: Plan, kernel: Kernel, symbols: Symbols) -> None:
        self._plan, self._kernel = plan, kernel
        self._layouts = {name: layout.at(symbols) for name, layout in plan.tensors()}
        on_host = plan.device.type == "cpu"
        self._framework = TorchOnHost(torch) if on_host else Torch(torch)
        self._device = -1 if on_host else plan.device.index
        new = {name: self._layouts[name] for name, _ in plan.outputs}
        new |= {name: Layout(torch.uint8, (1,), (1,)) for name, _ in plan.rulers}
        self._allocators = {
            name: self._framework.allocator(dtype_name(dtype), sizes, strides, self._device)
            for name, (dtype, sizes, strides) in new.items()
        }
        self._sizes = {name: evaluate(size, symbols) for name, size in plan.sizes}
        self._types = [float if dtype is torch.float64 else int for _, dtype in plan.numbers]
        self._run = native().run
        self._calls: Calls = {}
        # Tuning runs the kernel, so it has to wait for real tensors.
        self._aligned: Call | None = None
        if not kernel._tune:
            addresses = [(at + 1) * _SPACING for at in range(len(self._layouts))]
            self._aligned = self._bind(addresses, [kind(1) for kind in self._types])

    def run(self, tensors: tuple[Tensor, ...], numbers: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """Gives the outputs, which are new. Every microsecond shows."""
        if numbers:
            numbers = (*(kind(number) for kind, number in zip(self._types, numbers, strict=True)),)
        try:
            if outputs := self._run(self._calls, tensors + numbers):
                return outputs
        except Error as error:
            raise NotLaunched(error) from None
        layouts, device = self._layouts.values(), self._plan.device
        ready = tuple(_conform(x, each, device) for x, each in zip(tensors, layouts, strict=False))
        try:
            return self._bind_and_launch(ready, numbers)
        except Error as error:
            raise NotLaunched(error) from None

    def _bind_and_launch(
        self, tensors: tuple[Tensor, ...], numbers: tuple[Any, ...]
    ) -> tuple[Tensor, ...]:
        operands = tensors + numbers
        if outputs := self._run(self._calls, operands):
            return outputs
        addresses = [x.data_ptr() for x in tensors]
        given = [*addresses, *[0] * len(numbers)]
        # One odd view must not leave aligned tensors on a slower variant.
        is_aligned = not any(address % 16 for address in addresses)
        call = self._aligned if is_aligned else None
        if not (call and (outputs := call.launch(operands, given))):
            examples = [allocate() for allocate in self._allocators.values()]
            call = self._bind([*addresses, *(address for _, address in examples)], numbers)
            del examples
            if is_aligned:
                self._aligned = call
            if not (outputs := call.launch(operands, given)):
                raise Error("the kernel does not take these operands")
        call.remember(self._calls, operands)
        return outputs

    def _bind(self, addresses: Sequence[int], numbers: Sequence[Any]) -> Call:
        plan, layouts = self._plan, self._layouts.items()
        views = {
            name: _dlpack.View(address, dtype_name(dtype), sizes, strides)
            for address, (name, (dtype, sizes, strides)) in zip(addresses, layouts, strict=True)
        }
        scalars = dict(zip(dict(plan.numbers), numbers, strict=True))
        return Call(
            self._kernel._handle,
            {**views, **scalars, **self._sizes},
            [*dict(plan.inputs), *scalars],
            self._allocators,
            framework=self._framework,
            device=self._device,
            warn=lambda _: None,
            tune=self._kernel._tune,
        )


class Launcher:
    def __init__(self, plan: Plan, kernel: Kernel) -> None:
        self._symbols = symbols = plan.symbols()

        @functools.lru_cache(MOST_BINDINGS)
        def sized(sizes: tuple[int, ...]) -> Sized:
            return Sized(plan, kernel, tuple(zip(symbols, sizes, strict=True)))

        self._sized = sized

    def sized(self, symbols: Symbols) -> Sized:
        """Compiles any variant that these sizes need, or raises Error. It launches nothing."""
        return self._sized(tuple(map(dict(symbols).__getitem__, self._symbols)))
