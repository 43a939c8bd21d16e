"""Finds in Dynamo's graph a cross-entropy that alone uses a linear layer's logits."""

from __future__ import annotations

import functools
import inspect
import json
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import register_flop_formula

from ..._library import Error
from ..._linear_loss import (
    Loss,
    Operands,
    Step,
    cast_to,
    in_chunks,
    is_worth_chunks,
    kernel_for,
    linear_loss,
    step_of,
    sum_type,
)
from .report import Report

_SIGNATURE = inspect.signature(functional.cross_entropy)
_MODULES = (torch, functional, torch._C._nn, operator)
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous")
_RESHAPES = ("view", "reshape", "flatten")
_TURNS = ("transpose", "permute")
# These change no tensor, so they may be applied to other floats between the layer and its loss.
_HARMLESS = (*_CASTS, *_RESHAPES, "getitem", "getattr", "size")

_library = torch.library.Library("kcd", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "linear_loss(Tensor?[] operands, str loss, bool[] wanted) -> Tensor[]"
)


def _loss_in(text: str) -> Loss:
    steps, *rest = json.loads(text)
    return Loss([Step(*each) for each in steps], *rest)


def _run(operands: Sequence[Any], loss: str, wanted: Sequence[bool]) -> list[Tensor]:
    return in_chunks(Operands(*operands), _loss_in(loss), wanted, None)


_library.impl("linear_loss", _run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
# Autograd does not record it, and leaves a caller's tangents on its operands for `in_chunks`.
_library.impl("linear_loss", torch.library.fallthrough_kernel, "Autograd")  # type: ignore[no-untyped-call]
_operator = torch.ops.kcd.linear_loss


def _fake(operands: Sequence[Any], text: str, wanted: Sequence[bool]) -> list[Tensor]:
    loss, x = _loss_in(text), operands[0]
    shape = x.shape[:1] if loss.reduction == "none" else ()
    dtypes = x.dtype, sum_type(x.dtype), sum_type(x.dtype)
    gradients = [x.new_empty(operands[at].shape, dtype=dtypes[at]) for at in range(3) if wanted[at]]
    return [x.new_empty(shape, dtype=getattr(torch, loss.steps[-1].dtype)), *gradients]


torch.library.register_fake("kcd::linear_loss", _fake, lib=_library)


@register_flop_formula(_operator, get_raw=True)
def _flops(operands: Sequence[Any], _loss: str, wanted: Sequence[bool], **_: Any) -> int:
    return int(2 * len(operands[0]) * operands[1].numel() * (1 + sum(wanted[:2])))


def _as_operator(operands: Operands, loss: Loss, wanted: Sequence[bool], _: Any) -> Any:
    return _operator([*operands], json.dumps(loss), [*wanted])


def _name(node: Node) -> str:
    """Empty for a function that is not Python's or PyTorch's own."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    is_known = any(node.target is getattr(module, name, None) for module in _MODULES)
    return name if is_known or node.target is getattr else ""


def _example(node: Any) -> Any:
    """None for all but a plain tensor: a subclass or a transform must see the operators."""
    example = node.meta.get("example_value") if isinstance(node, Node) else None
    return example if type(example) is FakeTensor and example.layout is torch.strided else None


def _same(a: Any, b: Any) -> bool:
    return statically_known_true(sym_eq(a, b))


def _step(node: Node, source: Node) -> Step | None:
    name, result, is_first = _name(node), _example(node), node.args[0] is source
    if name in _CASTS:
        stays = is_first and result.device == _example(source).device
        return step_of("cast", result.dtype) if stays else None
    if node.kwargs or not (is_first or name == "mul"):
        return None
    other = node.args[is_first] if len(node.args) == 2 else None
    number = other if type(other) in (int, float) else None
    return step_of("div" if name == "truediv" else name, result.dtype, number)


class _Chain:
    """The nodes from a layer to the input of a loss, each of which only the next uses."""

    def __init__(self, layer: Node) -> None:
        self.nodes = [layer]
        self.steps: list[Step] = []
        # Subscripts of the rows.
        self.indices: list[Any] = []
        self.is_turned = self._is_reshaped = False

    def loss(self) -> Node | None:
        while len((source := self.nodes[-1]).users) == 1:
            (user,) = source.users
            if user.target is functional.cross_entropy:
                return user if _example(source).ndim == 2 + self.is_turned else None
            if _example(user) is None or not user.args or not self._takes(user, source):
                return None
            self.nodes.append(user)
        return None

    def _takes(self, node: Node, source: Node) -> bool:
        name, before, after = _name(node), _example(source), _example(node)
        if step := _step(node, source):
            self.steps.append(step)
            return True
        if self.is_turned or node.args[0] is not source or after.dtype != before.dtype:
            return False
        if name in _TURNS and before.ndim == 3:
            # Sizes alone would not tell dimensions of one size apart.
            turn = getattr(torch.empty(2, 3, 5, device="meta"), name)
            self.is_turned = not node.all_input_nodes[1:] and (
                turn(*node.args[1:], **node.kwargs).shape == (2, 5, 3)
            )
            return self.is_turned
        if not _same(after.shape[-1:], before.shape[-1:]):
            return False
        if name == "getitem" and not self._is_reshaped:
            index = node.args[1]
            self.indices.append(index)
            items = index if isinstance(index, tuple) else (index,)
            return all(each is ... or isinstance(each, slice) for each in items)
        self._is_reshaped = True
        return name in _RESHAPES


def chunk_linear_losses(graph: Graph, report: Report) -> None:
    # The operator has no rules for forward mode, or for the transforms of torch.func.
    called = [getattr(node.target, "__name__", "") for node in graph.nodes]
    if any(name.endswith(("_dual_level", "_increment_nesting")) for name in called):
        return
    for node in [*graph.nodes]:
        name = _name(node)
        if name in ("linear", "matmul", "mm") and not node.kwargs and _example(node) is not None:
            try:
                _chunk(node, report)
            except Error as error:
                report.failed("the loss of a linear layer", error)


def _is_harmless(node: Node) -> bool:
    """Whether it can change neither the layer's operands, which are floats, nor a mode."""
    examples = [each.meta.get("example_value") for each in node.all_input_nodes]
    has_floats = any(isinstance(x, Tensor) and x.is_floating_point() for x in tree_leaves(examples))
    return _name(node) in _HARMLESS if has_floats or not examples else bool(_name(node))


def _is_left_alone(chain: _Chain, loss: Node) -> bool:
    node = chain.nodes[0]
    while (node := node.next) is not loss:
        if node not in chain.nodes and not _is_harmless(node):
            return False
    return True


def _chunk(layer: Node, report: Report) -> None:
    logits, is_linear = _example(layer), _name(layer) == "linear"
    x, weight, bias = (*layer.args, None)[:3]
    if _example(x) is None or _example(weight) is None or _example(weight).ndim != 2:
        return
    if bias is not None and (_example(bias) is None or _example(bias).shape != logits.shape[-1:]):
        return
    sizes = *logits.shape, _example(x).shape[-1]
    hints = [each if isinstance(each, int) else each.node.hint for each in sizes]
    if None in hints or logits.device.type not in ("cpu", "cuda"):
        return
    *rows, classes, width = hints
    if not is_worth_chunks(math.prod(rows), classes, width, logits.dtype):
        return
    chain = _Chain(layer)
    if not (node := chain.loss()) or not _is_left_alone(chain, node):
        return

    given = _SIGNATURE.bind(*node.args, **node.kwargs)
    given.apply_defaults()
    named, result = given.arguments, _example(node)
    target, class_weights = named["target"], named["weight"]
    settings = [named[each] for each in Loss._fields[1:]]
    if (
        result is None
        or named["input"] is not chain.nodes[-1]
        or (named["size_average"], named["reduce"]) != (None, None)
        or any(isinstance(each, Node) for each in settings)
        or named["reduction"] not in ("none", "sum", "mean")
        or not 0 <= named["label_smoothing"] <= 1
        or getattr(_example(target), "dtype", None) is not torch.int64
        or (class_weights and getattr(_example(class_weights), "requires_grad", True))
    ):
        return
    loss = Loss([*chain.steps, cast_to(result.dtype)], *settings)
    # Otherwise the backward pass would compute the logits again, which is slower than eager.
    if result.requires_grad and not loss.is_early(logits.dtype):
        return
    kernel_for(classes, logits, loss, class_weights is not None, result.requires_grad)

    graph = layer.graph
    with graph.inserting_before(node):
        for index in chain.indices:
            x = graph.call_function(operator.getitem, (x, index))
        replacement = functools.partial(_replacement, loss, logits.dtype, is_linear)
        node.target = functools.update_wrapper(replacement, _replacement)
        node.args, node.kwargs = (x, weight, bias, target, class_weights), {}
    for each in reversed(chain.nodes):
        graph.erase_node(each)


def _replacement(loss: Loss, dtype: torch.dtype, is_linear: bool, *tensors: Any) -> Tensor:
    """The casts are autocast's."""
    x, weight, bias = (None if each is None else each.to(dtype) for each in tensors[:3])
    assert weight is not None
    operands = Operands._make((x, weight if is_linear else weight.T, bias, *tensors[3:]))
    return linear_loss(operands, loss, _as_operator)
