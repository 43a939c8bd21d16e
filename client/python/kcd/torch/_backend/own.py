"""The operators that the backend puts in a joint graph, where ATen's gradients would cost more.

Max pooling's takes offsets within windows, which are an eighth of the size of indices. That of
`cumsum` adds from the end, where autograd flips twice. That of a `gather` of one element from each
row is a comparison, since the forward pass has checked the indices.

These operators' kernels run only where a program is refused. The table has their rows.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.utils._pytree import tree_leaves

from ..._tracing.windows import Window
from .nodes import OWN, arguments_of, base_of
from .sizes import layout_of

aten = torch.ops.aten

_WINDOW = "int[] kernel_size, int[] stride, int[] padding, int[] dilation"
_library = torch.library.Library(OWN, "DEF")  # type: ignore[no-untyped-call]


def _offsets(x: Tensor, *args: Any) -> Tensor:
    window, width = Window(*args[:4]), x.shape[-1]
    indices = aten.max_pool2d_with_indices(x, *args)[1]
    rows, columns = (
        (place - window.starts(dim, torch.arange(count, device=x.device))) // window.dilation[dim]
        for dim, place in enumerate((indices // width, indices % width))
        for count in [indices.shape[dim - 2]]
    )
    return (rows * window.size[1] + columns).to(window.offsets_dtype())  # type: ignore[no-any-return]


def _backward(grad: Tensor, offsets: Tensor, size: list[int], *args: Any) -> Tensor:
    window, device = Window(*args[:4]), grad.device
    indices = window.indices(
        offsets, size, lambda dim: torch.arange(grad.shape[dim], device=device)
    )
    layout = torch.channels_last if args[5] else torch.contiguous_format
    options: Any = {"dtype": grad.dtype, "device": grad.device, "memory_format": layout}
    like = torch.empty((*grad.shape[:-2], *size), **options)
    return aten.max_pool2d_with_indices_backward(grad, like, *args[:5], indices)  # type: ignore[no-any-return]


for _schema, _kernel in (
    ("pick_backward(Tensor zeros, int dim, Tensor index, Tensor src) -> Tensor", aten.scatter_add),
    (
        "cumsum_backward(Tensor x, int dim) -> Tensor",
        lambda x, dim: x.flip(dim).cumsum(dim).flip(dim),
    ),
    (f"max_pool_offsets(Tensor x, {_WINDOW}, bool ceil_mode) -> Tensor", _offsets),
    (
        f"max_pool_backward(Tensor grad, Tensor offsets, SymInt[] size, {_WINDOW}, bool ceil_mode, "
        "bool channels_last) -> Tensor",
        _backward,
    ),
):
    _library.impl(_library.define(_schema), _kernel, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]


def sum_from_the_end(graph: Graph) -> None:
    flips: Any = graph.find_nodes(op="call_function", target=aten.flip.default)
    for node in flips:
        total, dims = node.args
        if total.target is not aten.cumsum.default or total.kwargs or [total.args[1]] != dims:
            continue
        first = total.args[0]
        is_flipped = first.target is aten.flip.default and first.args[1] == dims
        if is_flipped and first.meta["val"].is_floating_point() and first.meta["val"].ndim:
            node.target = getattr(torch.ops, OWN).cumsum_backward.default
            node.args = first.args[0], *dims


def compare_for_scatter(graph: Graph) -> None:
    scatters: Any = graph.find_nodes(op="call_function", target=aten.scatter_add.default)
    for node in scatters:
        zeros, dim, index, source = node.args
        shape, picks, given = (layout_of(x.meta["val"])[0] for x in (zeros, index, source))
        is_checked = any(
            user.target is aten.gather.default
            and user.args[1:3] == (dim, index)
            and layout_of(user.args[0].meta["val"])[0] == shape
            for user in index.users
        )
        if is_checked and shape and zeros.target is aten.new_zeros.default:
            dim %= len(shape)
            if picks == given == (*shape[:dim], 1, *shape[dim + 1 :]):
                node.target = getattr(torch.ops, OWN).pick_backward.default


def keep_offsets(graph: Graph) -> None:
    """In a joint graph. The gradient then needs neither the indices nor the input."""
    own, target = getattr(torch.ops, OWN), aten.max_pool2d_with_indices_backward.default
    for node in graph.find_nodes(op="call_function", target=target):
        indices = base_of(arguments_of(node)["indices"])
        forward: Any = indices.args[0] if indices.args else None
        if getattr(forward, "target", None) is not aten.max_pool2d_with_indices.default:
            continue
        x, *lists, ceil_mode = arguments_of(forward).values()
        if not all(type(each) is int for each in tree_leaves(lists)):
            continue
        window, sizes = Window.of(2, *lists), [*x.meta["val"].shape[-2:]]
        with graph.inserting_before(forward):
            offsets = graph.call_function(own.max_pool_offsets.default, (x, *window, ceil_mode))
            offsets.meta = forward.meta | {"val": indices.meta["val"].to(window.offsets_dtype())}
            for at, size in enumerate(sizes):
                if isinstance(size, torch.SymInt):
                    sizes[at] = graph.call_function(aten.sym_size.int, (x, at - 2))
                    sizes[at].meta = forward.meta | {"val": size}
        channels_last = not node.meta["val"].is_contiguous()
        node.target, node.kwargs = own.max_pool_backward.default, {}
        node.args = node.args[0], offsets, sizes, *window, ceil_mode, channels_last
