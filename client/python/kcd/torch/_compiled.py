"""Under torch.compile. Importing this imports Dynamo, so it waits until Dynamo is tracing.

Dynamo treats the two higher-order operators here as it does FlexAttention's own: it turns each mod
into a graph, and lifts out what that captures. Called with those, they trace the graphs as any mods
and call ordinary custom operators, which are all that AOTAutograd and Inductor see.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import higher_order_ops
from torch._ops import HigherOrderOperator
from torch.nn.attention.flex_attention import noop_mask

from .._tracing import operations
from .._tracing.sources import Sources
from .._tracing.trace import Traced, trace_mods
from ._attention import Kernels, Options, attend, build_lists, empty_lists


def _freeze(traced: Traced, settings: Any) -> tuple[list[int], str]:
    """The integers, which may be symbolic, and a string for all else but the tensors."""
    floats = [number if type(number) is float else None for number in traced.numbers]
    integers = [number for number in traced.numbers if type(number) is not float]
    return integers, json.dumps([traced.texts, floats, settings])


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


@functools.lru_cache(256)
def _parse(frozen: str) -> Any:
    return _tuples(json.loads(frozen))


def _thaw(captured: Sequence[Tensor], integers: Sequence[int], frozen: str) -> Traced:
    texts, floats, _ = _parse(frozen)
    remaining = iter(integers)
    numbers = [next(remaining) if number is None else number for number in floats]
    return Traced(texts, captured, numbers, lambda: Sources([], []))


def _options(frozen: str) -> Options:
    return Options(*_parse(frozen)[2])


def _kernels(inputs: list[Tensor], integers: list[int], frozen: str) -> Kernels:
    options = _options(frozen)
    return Kernels(_thaw(inputs[3 + options.lists :], integers, frozen), options)


def _empty_in_order_of(like: Tensor, features: int) -> Tensor:
    """The compiler must know an output's strides, so they are chosen here and not by the kernel."""
    strides = like.stride()
    order = sorted(range(3), key=lambda dim: (bool(strides[dim] != 0), -strides[dim]))
    shape = (*like.shape[:3], features)
    return torch.empty_permuted(shape, (*order, 3), dtype=like.dtype, device=like.device)


def _forward_outputs(inputs: list[Tensor], frozen: str) -> dict[str, Tensor]:
    options, query = _options(frozen), inputs[0]
    rows = {"lse": options.lse or options.learned is not None, "max_scores": options.max_scores}
    return {"out": _empty_in_order_of(query, inputs[2].shape[3])} | {
        name: query.new_empty(query.shape[:3], dtype=torch.float32) for name in rows if rows[name]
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
    options = _options(frozen)
    learned = [inputs[3 + options.lists + slot] for slot in options.learned or ()]
    sums = [each.new_empty(each.shape, dtype=torch.float32) for each in learned]
    return [*_input_gradients(inputs).values(), *sums]


@torch.library.custom_op("kcd::block_lists", mutates_args=())
def _lists(
    anchor: Tensor, captured: list[Tensor], shape: list[int], integers: list[int], frozen: str
) -> list[Tensor]:
    return build_lists(_thaw(captured, integers, frozen), shape, _parse(frozen)[2], anchor.device)


@_lists.register_fake
def _(
    anchor: Tensor, captured: list[Tensor], shape: list[int], integers: list[int], frozen: str
) -> list[Tensor]:
    return empty_lists(shape, _parse(frozen)[2], anchor.device)


class _Operators:
    """The passes as custom operators."""

    def __init__(self, traced: Traced, options: Options) -> None:
        self.options = options
        self._rest = _freeze(traced, options)

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        return _forward([*inputs], *self._rest)

    def backward(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Any:
        return _backward([*inputs], [*results], *self._rest)


def _bound(graph: Any, captured: Sequence[Any]) -> Any:
    """Dynamo gives a graph its captures as further arguments."""
    return lambda *variables: graph(*variables, *captured)


def _same_score(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return score


class _Attention(HigherOrderOperator):
    # After a graph break Python calls this with the user's own mods, and Dynamo must keep out.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any,
        mask: Sequence[Any],
        scale: Any,
        options: Sequence[Any],
        score_captures: Sequence[Any] = (),
        mask_captures: Sequence[Any] = (),
    ) -> Any:
        mods = _bound(mask[-1], mask_captures), _bound(score_mod, score_captures)
        block_size = options[0] and tuple(options[0])
        chosen = Options(None if scale is None else float(scale), block_size, *options[1:])
        tensors = (query, key, value, *mask[:-1])
        return tuple(attend(_Operators, tensors, trace_mods(*mods, query.device), chosen))


class _BlockLists(HigherOrderOperator):
    """Has the parameters of _Attention, for Dynamo's sake. `mask` is the shape and the mod."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, anchor: Tensor, *args: Any) -> Any:
        _, _, _, mask, _, block, *captures = args
        traced = trace_mods(_bound(mask[-1], captures[1] if captures else ()), None, anchor.device)
        captured = [tensor.detach() for tensor in traced.tensors]
        return tuple(_lists(anchor, captured, [*mask[:-1]], *_freeze(traced, block)))


_attention: Any = _Attention("kcd_attention")  # type: ignore[no-untyped-call]
_block_lists: Any = _BlockLists("kcd_block_lists")  # type: ignore[no-untyped-call]
for _each in (_attention, _block_lists):
    # Generated code then finds it as it does PyTorch's own.
    _each.__module__ = "torch.ops.higher_order"
    higher_order_ops._hop_name_to_variable_class[_each.__name__] = (
        higher_order_ops.FlexAttentionHigherOrderVariable
    )


def attend_in_graph(
    tensors: Sequence[Tensor], mask_mod: Any, score_mod: Any, options: Options
) -> Any:
    mask = (*tensors[3:], noop_mask if mask_mod is None else mask_mod)
    score_mod = _same_score if score_mod is None else score_mod
    return _attention(*tensors[:3], score_mod, mask, options.scale, tuple(options)[1:])


def ask_for_tuning(graph: torch.fx.Graph) -> None:
    """Of every attention in one of Dynamo's graphs, PyTorch's or kcd's."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
        node.update_arg(6, {**node.args[6], "tune": True})
    for node in graph.find_nodes(op="call_function", target=_attention):
        node.update_arg(6, (*node.args[6][:-1], True))


def build_lists_in_graph(anchor: Tensor, mask_mod: Any, shape: Any, block: Any) -> Any:
    return _block_lists(anchor, anchor, anchor, _same_score, (*shape, mask_mod), None, block)


def _apply_function(forward: Any, backward: Any, *args: Any, **_: Any) -> Any:
    """What Dynamo makes of an autograd.Function in a mod."""
    with torch.no_grad():
        return forward(*args)[0]


operations.register(torch.ops.higher_order.autograd_function_apply, _apply_function)
