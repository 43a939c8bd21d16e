"""Attention's passes and the block mask builder as custom operators, for PyTorch to see.

An exported program stores their arguments, so these keep their meanings:

- `inputs` are as `Passes` takes them.
- `integers` are the mods' integers, in the order of their slots. They may be symbolic.
- `frozen` holds the settings. `texts` are the mask mod and the score mod, as kcd traces them.
  `floats` has an item for each of their numbers, which is null for an integer. The others are the
  fields of `Options`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._custom_ops import BelowAutograd, add_node, freeze, register_autograd, settings_in
from .._library import Error
from .._tracing.sources import Sources
from .._tracing.stored import read_text
from .._tracing.trace import Traced
from ._attention import (
    Attend,
    Kernels,
    Options,
    build_lists,
    empty_lists,
    learned_slots,
    options_from,
    with_learned,
)


def _freeze(traced: Traced, **settings: Any) -> tuple[list[int], str]:
    """The operators' `integers` and `frozen`."""
    floats = [number if type(number) is float else None for number in traced.numbers]
    integers = [number for number in traced.numbers if type(number) is not float]
    return integers, freeze(texts=traced.texts, floats=floats, **settings)


def thaw(captured: Sequence[Tensor], integers: Sequence[int], frozen: str) -> Traced:
    fields, remaining = settings_in(frozen), iter(integers)
    numbers = [next(remaining) if number is None else number for number in fields["floats"]]
    return Traced((*map(read_text, fields["texts"]),), captured, numbers, lambda: Sources([], []))


@functools.lru_cache(256)
def options_in(frozen: str) -> Options:
    return options_from(settings_in(frozen))


def call_of(inputs: list[Tensor], integers: list[int], frozen: str) -> tuple[Traced, Options]:
    options = options_in(frozen)
    return thaw(options.captured(inputs), integers, frozen), options


def _kernels(inputs: list[Tensor], integers: list[int], frozen: str) -> Kernels:
    return Kernels(*call_of(inputs, integers, frozen))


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
    query, rows = inputs[0], _row_outputs(options_in(frozen))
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
    names = ("out", *_row_outputs(options_in(frozen)))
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
    learned = [inputs[position] for position in options_in(frozen).differentiated()[3:]]
    sums = [each.new_empty(each.shape, dtype=torch.float32) for each in learned]
    return [*_input_gradients(inputs).values(), *sums]


@torch.library.custom_op("kcd::block_lists", mutates_args=())
def _lists(
    anchor: Tensor, captured: list[Tensor], shape: list[int], integers: list[int], frozen: str
) -> list[Tensor]:
    block = settings_in(frozen)["block_size"]
    return build_lists(thaw(captured, integers, frozen), shape, block, anchor.device)


@_lists.register_fake
def _(
    anchor: Tensor, captured: list[Tensor], shape: list[int], integers: list[int], frozen: str
) -> list[Tensor]:
    return empty_lists(shape, settings_in(frozen)["block_size"], anchor.device)


class Operators:
    """The passes as custom operators."""

    def __init__(self, traced: Traced, options: Options) -> None:
        self.options = options
        self.rest = _freeze(traced, **options._asdict())

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        if "new_key" not in self.options.named:
            return _forward([*inputs], *self.rest)
        outputs = [*_forward_outputs([*inputs], self.rest[1]).values()]
        _forward_appending(*inputs[:3], [*inputs[3:]], outputs, *self.rest)
        return outputs

    def backward(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Any:
        return _backward([*inputs], [*results], *self.rest)


class _AfterForward(Operators):
    """Its forward pass has run. It hands on the results once, since autograd keeps it."""

    results: Sequence[Tensor] = ()

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        results, self.results = self.results, ()
        return results


@register_autograd(_forward)
def _record_forward(
    below: BelowAutograd, inputs: list[Tensor], integers: list[int], frozen: str
) -> list[Tensor]:
    """What learns is found at each call, since a graph may have been traced without gradients."""
    traced, options = call_of(inputs, integers, frozen)
    learned = learned_slots(traced)
    if not learned and not torch._C._any_requires_grad(*inputs[: options.first_captured]):
        return below(inputs, integers, frozen)  # type: ignore[no-any-return]
    passes = _AfterForward(traced, with_learned(options, learned))
    _, lse, *_ = passes.results = below(inputs, *passes.rest)
    out, *rows = add_node(Attend, passes, *inputs)
    is_for_backward = options.learned is not None and not options.lse
    return [out, lse, *rows] if is_for_backward else [out, *rows]


class _WithoutSecondDerivative(torch.autograd.Function):
    """Without it, attention's gradients would count as constants."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        return (*gradients,)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        raise Error(
            "kcd's attention has no second derivative; detach its gradient, or use PyTorch's "
            "scaled_dot_product_attention under sdpa_kernel(SDPBackend.MATH)",
            "UNIMPLEMENTED",
        )


@register_autograd(_backward)
def _record_backward(
    below: BelowAutograd, inputs: list[Tensor], results: list[Tensor], *rest: Any
) -> list[Tensor]:
    return [*add_node(_WithoutSecondDerivative, below(inputs, results, *rest), *inputs, *results)]


@register_autograd(_forward_appending)
def _record_appending(
    below: BelowAutograd,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rest: list[Tensor],
    outputs: list[Tensor],
    integers: list[int],
    frozen: str,
) -> None:
    """The backward pass is refused when it runs. Without a node it would be skipped in silence."""
    below(query, key, value, rest, outputs, integers, frozen)
    inputs = [query, key, value, *rest]
    traced, options = call_of(inputs, integers, frozen)
    passes = _AfterForward(traced, with_learned(options, learned_slots(traced)))
    lse = outputs[1] if options.lse else query.new_empty(query.shape[:3], dtype=torch.float32)
    passes.results = outputs[0], lse
    add_node(Attend, passes, *inputs)


def build_lists_as_operator(
    traced: Traced, shape: Sequence[int], block: Sequence[int], anchor: Tensor
) -> Any:
    """`anchor` is any tensor on the lists' device."""
    captured = [tensor.detach() for tensor in traced.tensors]
    return _lists(anchor, captured, [*shape], *_freeze(traced, block_size=block))
