"""A scheduled kernel as a request, and as a function of the running graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import clone_preserve_strides, compute_required_storage_length

from ... import _dlpack
from ..._attachments import _ORDINARY, require_memory
from ..._call import BindAgain, Call
from ..._frameworks import Torch, TorchOnHost
from ..._kernel import Kernel
from ..._library import Error
from ..._tracing.trace import dtype_name
from .body import Access, Body
from .sizes import Size, Sizes, evaluate, symbols_in
from .values import Value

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


class Operand(NamedTuple):
    """A tensor as the kernel sees it: part of one of the launch's inputs or outputs."""

    name: str
    tensor: int
    offset: Size
    layout: Layout


class Plan(NamedTuple):
    """All that decides a launch. It names no node, so a model's layers share theirs."""

    device: torch.device
    code: str
    # Empty for a pointwise kernel.
    dims: tuple[int, ...]
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    # They count through the inputs, the outputs, and then a byte that only lends its shape.
    operands: tuple[Operand, ...]
    # The names and dtypes of the scalars that the graph passes.
    numbers: tuple[tuple[str, torch.dtype], ...]
    # The scalars that follow from the symbols.
    sizes: tuple[tuple[str, Size], ...]

    def symbols(self) -> list[Any]:
        layouts = (*self.inputs, *self.outputs, *(each.layout for each in self.operands))
        sizes = [size for each in layouts for size in (*each.sizes, *each.strides)]
        sizes += [each.offset for each in self.operands] + [size for _, size in self.sizes]
        return sorted(symbols_in(sizes), key=str)

    def request(self, hints: Symbols) -> dict[str, Any]:
        tensors = []
        for name, _, offset, layout in self.operands:
            dtype, sizes, strides = layout.at(hints)
            start = evaluate(offset, hints) * dtype.itemsize | 16
            tensor = {"dtype": dtype, "shape": sizes, "strides": strides}
            tensors.append(tensor | {"name": name, "alignment": start & -start})
        scalars = [*self.numbers, *((name, torch.int64) for name, _ in self.sizes)]
        fields = {"code": self.code, "outputs": [f"out{at}" for at in range(len(self.outputs))]}
        request: dict[str, Any] = {
            # The thread that compiles it has another current GPU.
            "target": "host" if self.device.type == "cpu" else f"cuda:{self.device.index}",
            "tensors": tensors,
            "scalars": [{"name": name, "dtype": dtype} for name, dtype in scalars],
        }
        if self.dims:
            return request | {"reduction": fields | {"dims": self.dims, "keepdim": True}}
        return request | {"pointwise": fields}


def plan_of(body: Body, outputs: Sequence[Value]) -> tuple[Plan, list[Value]]:
    """Also gives what to pass to the launch before the symbols: its tensors, then its numbers."""
    frame = body.frame
    inputs = list(dict.fromkeys(value for value, _ in body.loads))

    def operand(name: str, tensor: int, value: Value, access: Access, trim: bool) -> Operand:
        # The kernel keeps an input of lower rank in its caches, as one that all rows share.
        moves = [stride != 0 for stride in access.strides]
        first = [*moves, True].index(True) if trim else 0
        sizes = tuple(size if move else 1 for size, move in zip(frame.sizes, moves, strict=True))
        layout = Layout(value.dtype, sizes[first:], access.strides[first:])
        return Operand(name, tensor, access.offset, layout)

    operands = [
        operand(name, inputs.index(value), value, access, True)
        for (value, access), name in body.loads.items()
    ]
    operands += [
        operand(f"out{at}", len(inputs) + at, value, body.places[value], False)
        for at, value in enumerate(outputs)
    ]
    axes = range(len(frame.sizes))
    if not all(any(access.strides[axis] != 0 for _, access in body.loads) for axis in axes):
        layout = Layout(torch.uint8, frame.sizes, (0,) * len(axes))
        operands.append(Operand("frame", len(inputs) + len(outputs), 0, layout))
    results = [f"out{at} = {body.results[value].name}" for at, value in enumerate(outputs)]
    numbers = [each for each in body.scalars if isinstance(each, Value)]
    plan = Plan(
        outputs[0].device,
        "\n".join(body.lines + results),
        tuple(axis for axis in axes if frame.folded[axis]),
        tuple(Layout(each.dtype, each.sizes, each.strides) for each in inputs),
        tuple(Layout(each.dtype, each.sizes, each.strides) for each in outputs),
        tuple(operands),
        tuple((body.scalars[each], each.dtype) for each in numbers),
        tuple((name, each) for each, name in body.scalars.items() if not isinstance(each, Value)),
    )
    return plan, inputs + numbers


class _OnGpu(Torch):
    def mark_changed(self, tensor: Any) -> None:
        """Every output is new."""


class _OnHost(TorchOnHost):
    mark_changed = _OnGpu.mark_changed


class NotLaunched(Exception):
    """The launch's work is still to be done. The argument is why, or None for a missing input."""


def _is_lazy(tensor: Tensor) -> bool:
    """Whether its memory is not its values. Autograd makes such gradients, unguarded."""
    return tensor.is_neg() or tensor._is_zerotensor()


def _is_ready(x: Any, layout: Layout, extent: int, device: torch.device) -> bool:
    """Whether a kernel can read it as it is. No guard of Dynamo's sees a storage shrink."""
    try:
        return (
            type(x) in _ORDINARY
            and (x.dtype, x.shape, x.stride()) == layout
            and x.device == device
            and x.untyped_storage().nbytes() >= (x.storage_offset() + extent) * layout[0].itemsize
            and not _is_lazy(x)
        )
    except NotImplementedError:
        # It has no storage, as under a batched backward pass.
        return False


def _conform(tensor: Tensor | None, layout: Layout, device: torch.device) -> Tensor:
    """An operator's real strides can differ from those that it promised while it was traced."""
    if tensor is None:
        raise NotLaunched(None)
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


class _Sized:
    """A plan at one value of each symbol. It holds no address, since storage may be replaced.

    Making one binds an untuned kernel for aligned tensors, and raises Error if kcd refuses that.
    """

    def __init__(self, plan: Plan, kernel: Kernel, symbols: Symbols) -> None:
        self._plan, self._kernel = plan, kernel
        self._inputs = [each.at(symbols) for each in plan.inputs]
        self._extents = [compute_required_storage_length(*each[1:], 0) for each in self._inputs]
        on_host = plan.device.type == "cpu"
        self._framework = _OnHost(torch) if on_host else _OnGpu(torch)
        self._device = -1 if on_host else plan.device.index
        self._allocators = [
            self._framework.allocator(dtype_name(dtype), sizes, strides, self._device)
            for dtype, sizes, strides in (each.at(symbols) for each in plan.outputs)
        ]
        self._layouts = [each.layout.at(symbols) for each in plan.operands]
        self._places = [
            (each.tensor, evaluate(each.offset, symbols) * each.layout.dtype.itemsize)
            for each in plan.operands
        ]
        self._sizes = [evaluate(size, symbols) for _, size in plan.sizes]
        self._needs_frame = plan.operands[-1].name == "frame"
        self._written = dict.fromkeys(each.name for each in plan.operands)
        # By the tensors' alignments.
        self._calls: dict[Hashable, Call] = {}
        # Tuning runs the kernel, so it has to wait for real tensors.
        if not kernel._tune:
            addresses = [(tensor + 1) * _SPACING + offset for tensor, offset in self._places]
            numbers = [1.0 if dtype is torch.float64 else 1 for _, dtype in plan.numbers]
            self._calls[0] = self._bind([*addresses, *numbers, *self._sizes])

    def run(self, args: Sequence[Any]) -> list[Tensor]:
        """Takes the plan's inputs and numbers, and gives new outputs. Every microsecond shows."""
        plan = self._plan
        device = plan.device
        tensors = [
            x if _is_ready(x, layout, extent, device) else _conform(x, layout, device)
            for x, layout, extent in zip(args, self._inputs, self._extents, strict=False)
        ]
        numbers = args[len(tensors) : len(tensors) + len(plan.numbers)]
        outputs = [allocate()[0] for allocate in self._allocators]
        tensors += outputs
        if self._needs_frame:
            tensors.append(torch.empty(1, dtype=torch.uint8, device=device))
        starts = [x.data_ptr() for x in tensors]
        values: list[Any] = [starts[tensor] + offset for tensor, offset in self._places]
        for number, (_, dtype) in zip(numbers, plan.numbers, strict=True):
            values.append(float(number) if dtype is torch.float64 else int(number))
        values += self._sizes
        # One odd view must not leave aligned tensors on a slower variant.
        key = functools.reduce(operator.or_, starts) & 15 and tuple(x & 15 for x in starts)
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
        plan = self._plan
        views = [
            _dlpack.View(address, dtype_name(dtype), sizes, strides)
            for address, (dtype, sizes, strides) in zip(values, self._layouts, strict=False)
        ]
        names = [*self._written, *dict(plan.numbers), *dict(plan.sizes)]
        arguments = dict(zip(names, [*views, *values[len(views) :]], strict=True))
        handle, tune = self._kernel._handle, self._kernel._tune
        return Call(handle, arguments, self._framework, self._device, lambda _: None, tune)


class Launcher:
    def __init__(self, plan: Plan, kernel: Kernel) -> None:
        self._symbols = symbols = plan.symbols()

        @functools.lru_cache(MOST_BINDINGS)
        def sized(sizes: tuple[int, ...]) -> _Sized:
            return _Sized(plan, kernel, tuple(zip(symbols, sizes, strict=True)))

        # It takes the values of the plan's symbols.
        self.sized = sized

    def prepare(self, symbols: Mapping[Any, int]) -> None:
        """Compiles any variant that these sizes need, or raises Error. It launches nothing."""
        self.sized(tuple(symbols[each] for each in self._symbols))
