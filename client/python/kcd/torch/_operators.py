"""Attention's passes and the block mask builder as custom operators, for PyTorch to see."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._attachments import any_subclass, under_dispatch_mode, under_function_mode
from .._tracing.sources import Sources
from .._tracing.trace import Traced
from ._attention import Kernels, Options, build_lists, empty_lists, options_from


def _freeze(traced: Traced, **settings: Any) -> tuple[list[int], str]:
    """The integers, which may be symbolic, and a string for all else but the tensors."""
    floats = [number if type(number) is float else None for number in traced.numbers]
    integers = [number for number in traced.numbers if type(number) is not float]
    return integers, json.dumps({"texts": traced.texts, "floats": floats, **settings})


_parse = functools.lru_cache(256)(json.loads)


def _thaw(captured: Sequence[Tensor], integers: Sequence[int], frozen: str) -> Traced:
    fields, remaining = _parse(frozen), iter(integers)
    numbers = [next(remaining) if number is None else number for number in fields["floats"]]
    return Traced(tuple(fields["texts"]), captured, numbers, lambda: Sources([], []))


@functools.lru_cache(256)
def _options(frozen: str) -> Options:
    return options_from(_parse(frozen))


def _kernels(inputs: list[Tensor], integers: list[int], frozen: str) -> Kernels:
    options = _options(frozen)
    captured = inputs[options.first_captured : -1 if options.dropout else None]
    return Kernels(_thaw(captured, integers, frozen), options)


def _empty_in_order_of(like: Tensor, features: int) -> Tensor:
    """The compiler must know an output's strides, so they are chosen here and not by the kernel."""
    strides = like.stride()
    order = sorted(range(3), key=lambda dim: (bool(strides[dim] != 0), -strides[dim]))
    shape = (*like.shape[:3], features)
    dtype = torch.bfloat16 if like.dtype is torch.float8_e4m3fn else like.dtype
    return torch.empty_permuted(shape, (*order, 3), dtype=dtype, device=like.device)


def _row_outputs(options: Options) -> list[str]:
    rows = {"lse": options.lse or options.learned is not None, "max_scores": options.max_scores}
    return [name for name in rows if rows[name]]


def _forward_outputs(inputs: list[Tensor], frozen: str) -> dict[str, Tensor]:
    query, rows = inputs[0], _row_outputs(_options(frozen))
    return {"out": _empty_in_order_of(query, inputs[2].shape[3])} | {
        name: query.new_empty(query.shape[:3], dtype=torch.float32) for name in rows
    }


def _input_gradients(inputs: list[Tensor]) -> dict[str, Tensor]:
    names = ("grad_query", "grad_key", "grad_value")
    return {name: _empty_in_order_of(x, x.shape[3]) for name, x in zip(names, inputs, strict=False)}


@torch.library.custom_op("kcd::attention", mutates_args=())
def _forward(inputs: list[Tensor], integers: list[int], frozen: str) -> list[Tensor]:
    return [*_kernels(inputs, integers, frozen).forward(inputs, **_forward_outputs(inputs, frozen))]


@_forward.register_fake
def _(inputs: list[Tensor], integers: list[int], frozen: str) -> list[Tensor]:
    return [*_forward_outputs(inputs, frozen).values()]


@torch.library.custom_op("kcd::attention_appending", mutates_args=("key", "value", "outputs"))
def _forward_appending(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rest: list[Tensor],
    outputs: list[Tensor],
    integers: list[int],
    frozen: str,
) -> None:
    """The compilers take no operator that both changes its inputs and returns a list."""
    inputs = [query, key, value, *rest]
    names = ("out", *_row_outputs(_options(frozen)))
    _kernels(inputs, integers, frozen).forward(inputs, **dict(zip(names, outputs, strict=True)))


@torch.library.custom_op("kcd::attention_backward", mutates_args=())
def _backward(
    inputs: list[Tensor], results: list[Tensor], integers: list[int], frozen: str
) -> list[Tensor]:
    kernels = _kernels(inputs, integers, frozen)
    return [*kernels.backward(inputs, results, **_input_gradients(inputs))]


@_backward.register_fake
def _(
    inputs: list[Tensor], results: list[Tensor], integers: list[int], frozen: str
) -> list[Tensor]:
    learned = [inputs[position] for position in _options(frozen).differentiated()[3:]]
    sums = [each.new_empty(each.shape, dtype=torch.float32) for each in learned]
    return [*_input_gradients(inputs).values(), *sums]


@torch.library.custom_op("kcd::block_lists", mutates_args=())
def _lists(
    anchor: Tensor, captured: list[Tensor], shape: list[int], integers: list[int], frozen: str
) -> list[Tensor]:
    block = _parse(frozen)["block_size"]
    return build_lists(_thaw(captured, integers, frozen), shape, block, anchor.device)


@_lists.register_fake
def _(
    anchor: Tensor, captured: list[Tensor], shape: list[int], integers: list[int], frozen: str
) -> list[Tensor]:
    return empty_lists(shape, _parse(frozen)["block_size"], anchor.device)


class Operators:
    """The passes as custom operators."""

    def __init__(self, traced: Traced, options: Options) -> None:
        self.options = options
        self._rest = _freeze(traced, **options._asdict())

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        if "new_key" not in self.options.named:
            return _forward([*inputs], *self._rest)
        outputs = [*_forward_outputs([*inputs], self._rest[1]).values()]
        _forward_appending(*inputs[:3], [*inputs[3:]], outputs, *self._rest)
        return outputs

    def backward(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Any:
        return _backward([*inputs], [*results], *self._rest)


def must_be_operator(tensors: Sequence[Tensor]) -> bool:
    return under_dispatch_mode() or under_function_mode() or any_subclass(tensors)


class KernelsUntilWatched(Kernels):
    """For a forward pass that nothing has to see. Its backward pass may still come under a mode."""

    def __init__(self, traced: Traced, options: Options) -> None:
        super().__init__(traced, options)
        self._texts, self._numbers = traced.texts, traced.numbers

    def backward(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], **outputs: Tensor
    ) -> Any:
        if not must_be_operator(results):
            return super().backward(inputs, results, **outputs)
        traced = Traced(self._texts, (), self._numbers, lambda: Sources([], []))
        return Operators(traced, self.options).backward(inputs, results)


def build_lists_as_operator(
    traced: Traced, shape: Sequence[int], block: Sequence[int], anchor: Tensor
) -> Any:
    """`anchor` is any tensor on the lists' device."""
    captured = [tensor.detach() for tensor in traced.tensors]
    return _lists(anchor, captured, [*shape], *_freeze(traced, block_size=block))
