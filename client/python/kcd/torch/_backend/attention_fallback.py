"""Attention's passes, which turn to PyTorch if a kernel is refused while the graph runs."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._higher_order_ops.flex_attention import math_attention

from ..._attachments import require_memory
from ..._library import Error
from ..._tracing.trace import Traced
from .. import _operators
from .._attention import Options
from .report import Report

# An operator takes no Python object, so it finds its site by number. The report keeps that alive.
_sites: weakref.WeakValueDictionary[int, Site] = weakref.WeakValueDictionary()
_numbers = itertools.count()

_USUAL_KEYS = DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(
    DispatchKey.ADInplaceOrView
)
_AUTOCAST_KEYS = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)


class Mod(NamedTuple):
    """As Dynamo makes one: its captures are its further arguments."""

    function: Callable[..., Any]
    captures: Sequence[Any]

    def __call__(self, *variables: Any) -> Any:
        return self.function(*variables, *self.captures)


def within_lists(mask: Mod, lists: Sequence[Tensor], block: Any, query: Tensor, keys: int) -> Mod:
    """PyTorch's unfused attention reads only the mod, which need not repeat what the lists say."""
    batch, heads = query.shape[:2]
    if not lists or 1 < lists[0].shape[0] < batch or 1 < lists[0].shape[1] < heads:
        return mask
    columns = (keys + block[1] - 1) // block[1]
    tables = []
    for counts, indices in zip(lists[::2], lists[1::2], strict=True):
        listed = torch.arange(indices.shape[3], device=query.device) < counts[..., None]
        places = torch.where(listed, indices, columns).clamp(max=columns).long()
        table = listed.new_zeros(*counts.shape, columns + 1).scatter(3, places, True)
        tables.append(table[:batch, :heads].expand(batch, heads, -1, -1))
    function, count = mask.function, len(mask.captures)

    def listed_mask(b: Any, h: Any, q_idx: Any, kv_idx: Any, *captures: Any) -> Any:
        partial, *full = (x[b, h, q_idx // block[0], kv_idx // block[1]] for x in captures[count:])
        kept = partial & function(b, h, q_idx, kv_idx, *captures[:count])
        return kept | full[0] if full else kept

    return Mod(listed_mask, (*mask.captures, *tables))


class Site:
    """One call of flex_attention in a graph. It holds no tensor."""

    def __init__(
        self, report: Report, mask: Mod, score: Mod, traced: Traced, options: Options
    ) -> None:
        self._report, self._options = report, options
        self._functions = mask.function, score.function
        captures = *mask.captures, *score.captures
        self._are_tensors = [isinstance(each, Tensor) for each in captures]
        self._mask_captures = len(mask.captures)
        places = {id(each): at for at, each in enumerate(captures)}
        # Where each tensor that learns is among the captures, or None if the mod derives it.
        self._learned = [places.get(id(traced.tensors[slot])) for slot in options.learned or ()]
        # By the inputs' shapes, why PyTorch runs both passes.
        self._reasons: dict[Hashable, str] = {}
        self.number = next(_numbers)
        _sites[self.number] = self
        report.kept.append(self)

    def is_refused(self, inputs: list[Tensor]) -> bool:
        return bool(self._reasons) and _shapes(inputs) in self._reasons

    def refuse(self, inputs: list[Tensor], error: Error) -> None:
        """Raises `error` unless PyTorch can take over."""
        if None in self._learned:
            raise error
        # PyTorch's own kernels may not survive a tensor that has no memory.
        for each in inputs:
            require_memory(f"{list(each.shape)}", each)
        self._reasons[_shapes(inputs)] = self._report.failed("flex_attention", error)

    def in_pytorch(
        self, inputs: list[Tensor], seeds: list[Tensor], tensors: list[Tensor], sizes: list[int]
    ) -> list[Tensor]:
        """Gives out, lse and max_scores; or with `seeds`, the gradients."""
        name = "backward" if seeds else "forward"
        self._report.note_left(name, "flex_attention", self._reasons[_shapes(inputs)])
        sources = iter(sizes), iter(tensors)
        captures: list[Any] = [next(sources[is_tensor]) for is_tensor in self._are_tensors]
        lists = inputs[3 : 3 + self._options.lists]
        learned: Any = self._learned

        def attention(query: Tensor, key: Tensor, value: Tensor, *tables: Tensor) -> Any:
            chosen = dict(zip(learned, tables, strict=True))
            given = [chosen.get(at, each) for at, each in enumerate(captures)]
            mask = Mod(self._functions[0], given[: self._mask_captures])
            mask = within_lists(mask, lists, self._options.block_size, query, key.shape[2])
            out, *rows = math_attention(
                query,
                key,
                value,
                score_mod=self._functions[1],
                block_mask=(mask.function,),
                scale=self._options.scale,  # type: ignore[arg-type]
                kernel_options={},
                score_mod_other_buffers=tuple(given[self._mask_captures :]),
                mask_mod_other_buffers=tuple(mask.captures),
            )
            # PyTorch gives these in base 2.
            return (out, *(each * math.log(2) for each in rows))[: len(seeds) or None]

        leaves = *inputs[:3], *(captures[at] for at in learned)
        if not seeds:
            return [*attention(*leaves)]
        return [*torch.func.vjp(attention, *leaves)[1](tuple(seeds))]


def _shapes(inputs: list[Tensor]) -> Hashable:
    return tuple(each.shape for each in inputs)


@torch.library.custom_op("kcd::attention_or_pytorch", mutates_args=())
def _either(
    inputs: list[Tensor],
    results: list[Tensor],
    integers: list[int],
    frozen: str,
    tensors: list[Tensor],
    sizes: list[int],
    number: int,
) -> list[Tensor]:
    """With `results` it is the backward pass. `tensors` and `sizes` are what the mods capture."""
    site = _sites[number]
    if not site.is_refused(inputs):
        try:
            return [*_on_kcd(inputs, results, integers, frozen)]
        except Error as error:
            site.refuse(inputs, error)
    # An operator can run with the dispatch keys of vmap and autograd shut out.
    with torch._C._ForceDispatchKeyGuard(_USUAL_KEYS, _AUTOCAST_KEYS), torch.no_grad():
        found = site.in_pytorch(inputs, results[2:], tensors, sizes)
    if results:
        rooms = _operators._input_gradients(inputs).values()
        sums = [each.float().contiguous() for each in found[3:]]
        return [*map(Tensor.copy_, rooms, found), *sums]
    named = dict(zip(("out", "lse", "max_scores"), found, strict=True))
    return [x.copy_(named[name]) for name, x in _operators._forward_outputs(inputs, frozen).items()]


@_either.register_fake
def _on_kcd(
    inputs: list[Tensor], results: list[Tensor], integers: list[int], frozen: str, *_: Any
) -> list[Tensor]:
    if results:
        return _operators._backward(inputs, results, integers, frozen)  # type: ignore[no-any-return]
    return _operators._forward(inputs, integers, frozen)  # type: ignore[no-any-return]


class Passes:
    def __init__(
        self, report: Report, mask: Mod, score: Mod, traced: Traced, options: Options
    ) -> None:
        self.options = options
        captures = *mask.captures, *score.captures
        self._rest = (
            *_operators._freeze(traced, **options._asdict()),
            [each.detach() for each in captures if isinstance(each, Tensor)],
            [each for each in captures if not isinstance(each, Tensor)],
            Site(report, mask, score, traced, options).number,
        )

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        return _either([*inputs], [], *self._rest)

    def backward(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Any:
        return _either([*inputs], [*results], *self._rest)
