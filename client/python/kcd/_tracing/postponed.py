"""Holds back a fused function's large products, until it is known what uses them.

One that only a cross-entropy uses is then never computed whole (_linear_loss.py). Meanwhile its
line is an ordinary product, and the daemon drops such lines once no result needs them.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._linear_loss import Loss, Operands, Step, cast_to, linear_loss, step_of
from .terms import ASSIGN, VALUES, Name, is_number, names_in
from .values import Value

if TYPE_CHECKING:
    from .fusion import Fusion

_BLAS: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]


class Layer(NamedTuple):
    x: Tensor
    # [columns, terms]
    weight: Tensor
    bias: Tensor | None
    # Whether the program is to compute it, if it must be computed whole.
    is_own: bool
    # PyTorch's modes when the function asked for it.
    records: bool
    precisions: list[str]


def precisions() -> list[str]:
    return [each.fp32_precision for each in _BLAS]


def _set_precisions(wanted: list[str]) -> None:
    for each, precision in zip(_BLAS, wanted, strict=True):
        if each.fp32_precision != precision:
            each.fp32_precision = precision


@contextlib.contextmanager
def _as_when_postponed(trace: Fusion, layer: Layer) -> Iterator[None]:
    """Autocast is off, since the operands have had its casts."""
    is_inference = torch.is_inference_mode_enabled() and not layer.records
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(is_inference))
        stack.enter_context(torch.set_grad_enabled(layer.records))
        stack.enter_context(torch.autocast(trace.device.type, enabled=False))
        stack.callback(_set_precisions, precisions())
        _set_precisions(layer.precisions)
        yield


def settle(trace: Fusion, roots: Iterable[Name], *, are_results: bool) -> None:
    """Computes the postponed products that `roots` need.

    Only if the roots are the function's results do they show all uses of a product.
    """
    users: dict[Name, list[Name]] = collections.defaultdict(list)
    needed = [*dict.fromkeys(roots)]
    for name in needed:
        # A root also has a user outside.
        users[name].append(name)
    for name in needed:
        term = trace.lines[name.slot][2] if name.family is VALUES else ""
        for each in names_in(term, frozenset(["size"])):
            if each not in users:
                needed.append(each)
            users[each].append(name)
    for name in [each for each in trace.postponed if each in users]:
        # Another loss's target may have needed it.
        if layer := trace.postponed.get(name):
            with _as_when_postponed(trace, layer):
                if not (are_results and _settle_with_loss(trace, name, users)):
                    _settle_whole(trace, name)
    trace.statistics = [each for each in trace.statistics if users.get(each[0])]


def _settle_whole(trace: Fusion, name: Name) -> None:
    x, weight, bias, is_own, *_ = trace.postponed.pop(name)
    if not is_own:
        _assign(trace, name, functional.linear(x, weight, bias))


def _assign(trace: Fusion, name: Name, tensor: Tensor) -> None:
    trace.lines[name.slot] = ASSIGN, name, trace.slot(tensor)


def _number(trace: Fusion, term: Any) -> Any:
    return trace.numbers[term.slot] if type(term) is Name and is_number(term) else None


def _step(trace: Fusion, term: Any, source: Name, dtype: torch.dtype) -> Step | None:
    head, *operands = term
    name, is_first = {"*": "mul", "/": "div"}.get(head, head), operands[0] is source
    number = _number(trace, operands[is_first]) if len(operands) == 2 else None
    return step_of(name, dtype, number) if is_first or name == "mul" else None


def _settle_with_loss(trace: Fusion, name: Name, users: dict[Name, list[Name]]) -> bool:
    """Follows the product's one user, and that one's, to a loss. `x` takes the views of rows."""
    x, weight, bias, *_ = trace.postponed[name]
    steps: list[Step] = []
    chain, is_turned = [name], False
    while len(users[source := chain[-1]]) == 1 and (user := users[source][0]) is not source:
        term, (dtype, shape) = trace.lines[user.slot][2], trace.kind(Value(trace, user))
        if type(term) is not tuple:
            return False
        keeps_classes = not is_turned and shape[-1:] == weight.shape[:1]
        if term[0] == "cross_entropy":
            if term[1] is not source or x.ndim != 2 + is_turned:
                return False
            if not _settle_loss(trace, user, x, weight, bias, [*steps, cast_to(dtype)]):
                return False
            users.update((each, []) for each in chain)
            return True
        if term[0] in ("reshape", "contiguous") and keeps_classes:
            x = x.reshape(*shape[:-1], x.shape[-1])
        elif term[0] == "slice" and keeps_classes:
            bounds = (None if each == "None" else int(each) for each in term[3:])
            if (dim := int(term[2]) % x.ndim) < x.ndim - 1:
                x = x[(*[slice(None)] * dim, slice(*bounds))]
        elif term == ("permute", source, "[0, 2, 1]") and not is_turned:
            is_turned = True
        elif step := _step(trace, term, source, dtype):
            steps.append(step)
        else:
            return False
        chain.append(user)
    return False


def _settle_loss(
    trace: Fusion, name: Name, x: Tensor, weight: Tensor, bias: Tensor | None, steps: list[Step]
) -> bool:
    """False for what the program is to refuse, and for targets that are probabilities."""
    _, _, labels, weights, ignored, reduction, *smoothing = trace.lines[name.slot][2]
    numbers = [_number(trace, each) for each in (ignored, *smoothing)]
    if None in numbers or trace.kind(Value(trace, labels)) != (torch.int64, x.shape[:-1]):
        return False
    class_weights = None if weights == "None" else trace.tensor_of(Value(trace, weights))
    if class_weights is not None and (
        class_weights.requires_grad or class_weights.shape != weight.shape[:1]
    ):
        return False
    operands = Operands(x, weight, bias, trace.tensor_of(Value(trace, labels)), class_weights)
    loss = Loss(steps, numbers[0], reduction.strip("'"), float(sum(numbers[1:])))
    _assign(trace, name, linear_loss(operands, loss))
    return True
