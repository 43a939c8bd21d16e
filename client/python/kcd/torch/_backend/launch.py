"""A region's program as a request, and as a function of the running graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import clone_preserve_strides, compute_required_storage_length
from torch.fx import Node

from ... import _dlpack, _torch_shortcuts
from ..._attachments import require_memory
from ..._call import BindAgain, Call
from ..._frameworks import Torch, TorchOnHost
from ..._kernel import Kernel
from ..._library import Error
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
    return Plan(
        trace.device,
        "\n".join(trace.lines + [f"{name} = {trace.name(x)}" for name, x in named.items()]),
        deterministic and trace.scatters,
        tuple((name, layout(node)) for name, node in trace.inputs.items()),
        tuple((name, layout(node)) for name, node in named.items()),
        tuple((name, Layout(torch.uint8, (size,), (0,))) for size, name in trace.rulers.items()),
        tuple((name, number.dtype) for number, name in trace.passed_numbers.items()),
        tuple((name, size) for size, name in trace.passed_sizes.items()),
    )


class _OnGpu(Torch):
    def mark_changed(self, tensor: Any) -> None:
        """Every output is new."""


class _OnHost(TorchOnHost):
    mark_changed = _OnGpu.mark_changed


class NotLaunched(Exception):
    """The launch's work is still to be done. The argument is the Error that says why."""


def _is_lazy(tensor: Tensor) -> bool:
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
            return clone_preserve_strides(tensor) if _is_lazy(tensor) else tensor  # type: ignore[no-untyped-call]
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
        self.plan, self._kernel = plan, kernel
        self._layouts = [layout.at(symbols) for _, layout in plan.tensors()]
        self.inputs = self._layouts[: len(plan.inputs)]
        on_host = plan.device.type == "cpu"
        self._framework = _OnHost(torch) if on_host else _OnGpu(torch)
        self._device = -1 if on_host else plan.device.index
        new = self._layouts[len(plan.inputs) :][: len(plan.outputs)]
        self._allocators = [
            self._framework.allocator(dtype_name(dtype), sizes, strides, self._device)
            for dtype, sizes, strides in new + [Layout(torch.uint8, (1,), (1,))] * len(plan.rulers)
        ]
        self._sizes = [evaluate(size, symbols) for _, size in plan.sizes]
        self._types = [float if dtype is torch.float64 else int for _, dtype in plan.numbers]
        self._written = dict.fromkeys(name for name, _ in plan.tensors())
        # By the inputs' alignments, or by 0 if all are aligned.
        self._calls: dict[Hashable, Call] = {}
        # Tuning runs the kernel, so it has to wait for real tensors.
        if not kernel._tune:
            addresses = [(at + 1) * _SPACING for at in range(len(self._layouts))]
            self._calls[0] = self._bind([*addresses, *(x(1) for x in self._types), *self._sizes])

    def run(self, values: list[Any], numbers: Sequence[Any], key: Hashable) -> list[Tensor]:
        """Takes the inputs' addresses, and gives new outputs first. Every microsecond shows."""
        outputs = []
        for allocate in self._allocators:
            tensor, address = allocate()
            outputs.append(tensor)
            values.append(address)
        if numbers:
            values += [kind(number) for kind, number in zip(self._types, numbers, strict=True)]
        values += self._sizes
        try:
            if call := self._calls.get(key):
                try:
                    call.run(values, self._written)
                    return outputs
                except BindAgain:
                    pass
            call = self._calls[key] = self._bind(values)
            call.run(values, self._written)
        except BindAgain as reason:
            raise NotLaunched(Error(f"the kernel does not take these operands: {reason}")) from None
        except Error as error:
            raise NotLaunched(error) from None
        return outputs

    def _bind(self, values: Sequence[Any]) -> Call:
        plan = self.plan
        views = [
            _dlpack.View(address, dtype_name(dtype), sizes, strides)
            for address, (dtype, sizes, strides) in zip(values, self._layouts, strict=False)
        ]
        names = [*self._written, *dict(plan.numbers), *dict(plan.sizes)]
        arguments = dict(zip(names, [*views, *values[len(views) :]], strict=True))
        handle, tune = self._kernel._handle, self._kernel._tune
        return Call(handle, arguments, self._framework, self._device, lambda _: None, tune)


class Site:
    """One place in a graph that launches a sized plan. It remembers what its inputs were like.

    `lent` are the positions of the inputs that the pass did not make itself. No guard of
    Dynamo's sees such a tensor's storage shrink.
    """

    def __init__(self, sized: Sized, lent: Sequence[int]) -> None:
        self._sized = sized
        self._names = [name for name, _ in sized.plan.inputs]
        self._reaches = [
            (at, extent, dtype.itemsize)
            for at in lent
            for dtype, sizes, strides in [sized.inputs[at]]
            if (extent := compute_required_storage_length(sizes, strides, 0))
        ]
        self._recognise: _torch_shortcuts.Recogniser | None = None

    def run(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        if self._recognise and (values := self._recognise(dict(zip(self._names, tensors)))):  # noqa: B905
            for at, extent, size in self._reaches:
                x = tensors[at]
                if x.untyped_storage().nbytes() < (x.storage_offset() + extent) * size:
                    break
            else:
                return self._sized.run(values, numbers, 0)
        sized = self._sized
        pairs = zip(tensors, sized.inputs, strict=True)
        ready = [_conform(x, layout, sized.plan.device) for x, layout in pairs]
        if ready and all(map(operator.is_, ready, tensors)):
            example = dict(zip(self._names, ready, strict=True))
            self._recognise = _torch_shortcuts.recogniser(torch, example) or self._recognise
        values = [x.data_ptr() for x in ready]
        # One odd view must not leave aligned tensors on a slower variant.
        alignments = tuple(address & 15 for address in values)
        return sized.run(values, numbers, alignments if any(alignments) else 0)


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
