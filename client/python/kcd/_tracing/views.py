"""The views and joins of whole tensors, in the functions of docs/programs.md.

PyTorch itself works out each shape, and refuses what it would refuse, on a tensor of one element.
Sizes are written as `size(x, d)` where they can be, so that one text serves many shapes.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .._attachments import under_dispatch_mode, unwatched
from .casts import cast, symbolic, trace_of
from .sources import refusal
from .terms import LIST, Term
from .trace import Kind
from .values import Value, untraceable

Operation = Callable[..., Any]
# The most that a list of the language holds.
_LONGEST_LIST = 128
_LARGEST = 2**52
# As for any tensor of a request.
MOST_DIMENSIONS = 8


@functools.lru_cache(maxsize=1024)
def _hollow(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty((), dtype=torch.bool, device="cpu").expand(shape)


def _on_hollow(function: Callable[..., Any], *shapes: tuple[int, ...]) -> Any:
    """What `function` gives for tensors of these shapes."""
    if not under_dispatch_mode():
        return function(*map(_hollow, shapes))
    with unwatched():
        return function(*map(_hollow, shapes))


def is_symbolic(size: Any) -> bool:
    """The backend's dynamic sizes are SymPy expressions, on which no rule can branch unawares."""
    return hasattr(size, "free_symbols")


def _size(given: Any) -> Any:
    return given if is_symbolic(given) else operator.index(given)


def term_of(value: Value, sizes: Any) -> Term:
    """Of a size, of None, or of a list of sizes. A size may be a term already."""
    trace: Any = value.trace
    if type(sizes) is list:
        return LIST, *[str(each) if type(each) is int else term_of(value, each) for each in sizes]
    if type(sizes) is tuple:
        return sizes
    return str(sizes) if sizes is None or type(sizes) is int else trace.integer(sizes)


def shape_after(name: str, value: Value, *args: Any, **kwargs: Any) -> torch.Size:
    function, others = operator.methodcaller(name, *args, **kwargs), []
    if name.endswith("_as"):
        function, others = getattr(torch.Tensor, name), [x.shape for x in (*args, *kwargs.values())]
    return _on_hollow(function, value.shape, *others).shape  # type: ignore[no-any-return]


def moved(value: Value, function: str, arguments: Iterable[Term], shape: Sequence[int]) -> Value:
    term = function, value.trace.term(value), *arguments
    return value.trace.emit(term, Kind(value.dtype, tuple(shape)))


def sizes_of(value: Value, dims: Iterable[int]) -> list[Term]:
    return [("size", value.name, str(dim)) for dim in dims]


def dim_of(value: Value, dim: Any, more: int = 0) -> int:
    rank = value.ndim + more
    if not -rank <= (dim := operator.index(dim)) < rank:
        raise IndexError(f"dimension {dim} is out of range for {rank} dimensions")
    return int(dim % rank)


def reshape(value: Value, shape: Sequence[int]) -> Value:
    sizes: list[Any] = [*shape]
    kept = len([*itertools.takewhile(bool, map(operator.eq, value.shape, shape))])
    sizes[:kept] = sizes_of(value, range(kept))
    if kept < len(shape) and 0 not in shape:
        sizes[kept] = -1
    return moved(value, "reshape", [term_of(value, sizes)], shape)


def unsqueeze(value: Value, dim: int) -> Value:
    at, shape = dim_of(value, dim, more=1), value.shape
    return moved(value, "unsqueeze", [str(at)], (*shape[:at], 1, *shape[at:]))


def arange(trace: Any, end: Any) -> Value:
    return trace.emit(("arange", trace.integer(end)), Kind(torch.int64, (end,)))  # type: ignore[no-any-return]


def _reshaping(name: str, input: Value, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        trace: Any = input.trace
        if (tensor := trace.input_of(input)) is None:
            raise refusal("only an argument can be viewed as another dtype; view it first")
        return trace.wrap(tensor.view(*args, **kwargs))
    if input.trace.has_symbols and name == "reshape":
        return reshape(input, _integers(args))
    shape = shape_after(name, input, *args, **kwargs)
    # PyTorch then gives the tensor itself, which keeps its gradient even under no_grad.
    return input if name == "flatten" and shape == input.shape else reshape(input, shape)


def contiguous(value: Any, memory_format: Any = torch.contiguous_format) -> Any:
    if value.trace.has_rows or memory_format is not torch.contiguous_format:
        return value
    if value.trace.switched_gradients():
        # The result keeps its gradient only if it was contiguous already.
        value.trace.needs_autograd = True
    trace = value.trace
    traced = functools.partial(trace.emit, ("contiguous", value.name), lambda: trace.kind(value))
    return trace.view(value, traced, torch.Tensor.contiguous, copies=True)


def permuted(value: Value, function: Callable[[torch.Tensor], torch.Tensor]) -> Value:
    # Each dimension's size is its number.
    order = [*_on_hollow(function, (*range(value.ndim),)).shape]
    return moved(value, "permute", [str(order)], [value.shape[dim] for dim in order])


def _permuting(name: str, input: Value, *args: Any, **kwargs: Any) -> Value:
    return permuted(input, operator.methodcaller(name, *args, **kwargs))


def _expanding(name: str, input: Value, *args: Any, **kwargs: Any) -> Value:
    return expand(input, shape_after(name, input, *args, **kwargs))


def expand(input: Value, shape: Sequence[Any]) -> Value:
    old = (None,) * (len(shape) - input.ndim) + (*input.shape,)
    sizes = [-1 if before == size else size for before, size in zip(old, shape, strict=True)]
    return moved(input, "expand", [term_of(input, sizes)], shape)


def _bound(given: Any) -> Any:
    """Any past the language's largest integer is as good as the end."""
    if given is None or is_symbolic(given):
        return given
    return max(-_LARGEST, min(operator.index(given), _LARGEST))


def sliced(value: Value, dim: int, part: slice) -> Any:
    start, stop, step = _bound(part.start), _bound(part.stop), _bound(part.step)
    if step is not None and step < 1:
        raise refusal("a slice's step must be positive, as in PyTorch; to go backwards, use flip")
    shape = [*value.shape]
    bounds = [term_of(value, each) for each in (start, stop, step)]
    if value.trace.has_symbols and any(map(is_symbolic, (shape[dim], start, stop, step))):
        trace: Any = value.trace
        shape[dim] = trace.unknown_size()
    else:
        shape[dim] = len(range(shape[dim])[start:stop:step])
    return moved(value, "slice", [str(dim), *bounds], shape)


def select(input: Value, dim: int, index: int) -> Any:
    dim, index, shape = dim_of(input, dim), _size(index), [*input.shape]
    size = shape.pop(dim)
    if type(size) is type(index) is int and not -size <= index < size:
        raise IndexError(f"index {index} is out of range for dimension {dim}, of size {size}")
    return moved(input, "select", [str(dim), term_of(input, index)], shape)


def _narrow(input: Value, dim: int, start: int, length: int) -> Any:
    start, length, dim = operator.index(start), operator.index(length), dim_of(input, dim)
    shape_after("narrow", input, dim, start, length)
    start += input.shape[dim] if start < 0 else 0
    return sliced(input, dim, slice(start, start + length))


def _parts(name: str, input: Value, sizes: Any, dim: int) -> tuple[Value, ...]:
    dim = dim_of(input, dim)
    found = _on_hollow(operator.methodcaller(name, sizes, dim), input.shape)
    return parts(input, [part.shape[dim] for part in found], dim)


def parts(input: Value, lengths: Sequence[Any], dim: int) -> tuple[Value, ...]:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return tuple(sliced(input, dim, slice(*each)) for each in bounds)


def _chunk(input: Value, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    return _parts("chunk", input, chunks, dim)


def _split(input: Value, split_size: Any, dim: int = 0) -> tuple[Value, ...]:
    return _parts("split", input, split_size, dim)


def _unbind(input: Value, dim: int = 0) -> tuple[Value, ...]:
    return tuple(select(input, dim, at) for at in range(input.shape[dim]))


def _integers(given: Sequence[Any]) -> list[int]:
    """Of a call that takes them one by one, or in a sequence."""
    items = given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given
    return [*map(_size, items)]


def _flip(input: Value, *given: Any, dims: Any = None) -> Value:
    flipped = _integers(given if dims is None else [dims])
    return moved(input, "flip", [str(flipped)], input.shape)


def _roll(input: Value, shifts: Any, dims: Any = None) -> Value:
    shifts, dims = _integers([shifts]), [] if dims is None else _integers([dims])
    if len(shifts) != max(len(dims), 1):
        raise refusal(f"`roll` is given {len(shifts)} shifts for {len(dims)} dimensions")
    value = input if dims else reshape(input, [input.numel()])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        value = moved(value, "roll", [term_of(value, shift), str(dim_of(value, dim))], value.shape)
    return value if dims else reshape(value, input.shape)


def _repeat(input: Value, *given: Any, repeats: Any = None) -> Value:
    counts = _integers(given if repeats is None else [repeats])
    if len(counts) < input.ndim:
        raise refusal(f"`repeat` needs a count for each of {input.ndim} dimensions")
    sizes = (1,) * (len(counts) - input.ndim) + input.shape
    return moved(input, "repeat", [term_of(input, counts)], [*map(operator.mul, sizes, counts)])


def _tile(input: Value, *given: Any, dims: Any = None) -> Value:
    counts = _integers(given if dims is None else [dims])
    return _repeat(input, [1] * (input.ndim - len(counts)) + counts)


def repeat_interleave(input: Value, repeats: Any, dim: Any = None, **_: Any) -> Value:
    if isinstance(repeats, Value | torch.Tensor):
        raise refusal("kcd can trace `repeat_interleave` only with one number for `repeats`")
    if dim is None or not input.ndim:
        input, dim = reshape(input, [input.numel()]), 0
    dim, shape = dim_of(input, dim), [*input.shape]
    shape[dim] *= (repeats := operator.index(repeats))
    return moved(input, "repeat_interleave", [str(repeats), str(dim)], shape)


def _joined(name: str, values: Sequence[Value], dim: int, shape: Sequence[int]) -> Value:
    trace = values[0].trace
    names = LIST, *map(trace.term, values)
    return trace.emit((name, names, str(dim)), Kind(values[0].dtype, tuple(shape)))


def _values(tensors: Sequence[Any]) -> list[Value]:
    """In the dtype that they promote to."""
    if len(tensors) > _LONGEST_LIST:
        raise refusal(f"kcd can join at most {_LONGEST_LIST} tensors at once; join them in steps")
    values = [symbolic(trace_of(tensors), each) for each in tensors]
    dtype = functools.reduce(torch.promote_types, {each.dtype for each in values})
    return [each if each.dtype == dtype else cast(each, dtype) for each in values]


def cat(tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Value:
    given = _values(tensors)
    # PyTorch passes over an empty vector, whatever the others' shapes.
    values = [each for each in given if each.shape != (0,)] or given[:1]
    dim, shape = dim if axis is None else axis, [*values[0].shape]
    dim = 0 if shape == [0] else dim_of(values[0], dim)
    shape[dim] = sum(each.shape[dim] for each in values)
    return _joined("cat", values, dim, shape)


def _stack(tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Value:
    values = _values(tensors)
    dim, shape = dim_of(values[0], dim if axis is None else axis, more=1), [*values[0].shape]
    shape.insert(dim, len(values))
    return _joined("stack", values, dim, shape)


def _with_borders(input: Value, dim: int, widths: Sequence[int], mode: str) -> Value:
    """Pads one dimension with the tensor's own elements."""
    size, skipped = input.shape[dim], int(mode == "reflect")
    if mode not in ("reflect", "replicate", "circular") or min(widths) < 0:
        raise untraceable(f"pad(mode={mode!r}) by {list(widths)}")
    if mode != "replicate" and max(widths) + skipped > size:
        raise refusal(f"`pad` cannot {mode} {max(widths)} elements of a dimension of size {size}")

    def border(width: int, at_start: bool) -> Value:
        if mode == "replicate":
            edge = sliced(input, dim, slice(0, 1) if at_start else slice(-1, None))
            return expand(edge, [width if at == dim else n for at, n in enumerate(input.shape)])
        first = skipped if at_start == (mode == "reflect") else size - skipped - width
        part: Value = sliced(input, dim, slice(first, first + width))
        return _flip(part, dim) if mode == "reflect" else part

    return cat([border(widths[0], True), input, border(widths[1], False)], dim)


def pad(input: Value, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Value:
    widths, shape = _integers([pad]), [*input.shape]
    if mode != "constant":
        if value or len(widths) % 2 or not 0 < input.ndim - len(widths) // 2 <= 2:
            raise refusal(
                f"`pad` with mode {mode!r} takes no value, and two widths for each dimension but "
                "the first one or two"
            )
        for at in range(len(widths) // 2):
            input = _with_borders(input, input.ndim - 1 - at, widths[2 * at : 2 * at + 2], mode)
        return input
    for at, width in enumerate(widths[: 2 * len(shape)]):
        shape[-1 - at // 2] += width
    fill: Any = input.trace.term(0 if value is None else value)
    return moved(input, "pad", [term_of(input, widths), fill], shape)


def interpolate(
    input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **_: Any
) -> Any:
    factors = whole_factors(input.shape[2:], size, scale_factor, mode)
    if not factors:
        raise refusal("kcd can trace `interpolate` only to the nearest element, by whole factors")
    for dim, factor in enumerate(factors, 2):
        input = repeat_interleave(input, factor, dim)
    return input


def whole_factors(old: Sequence[Any], size: Any, scale_factor: Any, mode: str) -> list[int] | None:
    """How often `interpolate` repeats each element of the sizes `old`, if that is all it does."""
    given = scale_factor if size is None else size
    factors = [*given] if isinstance(given, Sequence) else [given] * len(old)
    if len(factors) != len(old) or not mode.startswith("nearest"):
        return None
    if not all(type(each) in (int, float) for each in (*factors, *(() if size is None else old))):
        return None
    if size is not None:
        factors = [new / max(before, 1) for new, before in zip(factors, old, strict=True)]
    return None if any(each < 1 or each % 1 for each in factors) else [*map(int, factors)]


def _pixel_shuffle(input: Value, upscale_factor: int) -> Any:
    (*batch, channels, height, width), n = input.shape, upscale_factor
    channels //= n * n
    parted = input.reshape([*batch, channels, n, n, height, width])
    return parted.movedim((-4, -3), (-3, -1)).reshape([*batch, channels, height * n, width * n])


def _pixel_unshuffle(input: Value, downscale_factor: int) -> Any:
    (*batch, channels, height, width), n = input.shape, downscale_factor
    height, width = height // n, width // n
    parted = input.reshape([*batch, channels, height, n, width, n])
    return parted.movedim((-3, -1), (-4, -3)).reshape([*batch, channels * n * n, height, width])


def _triangle(name: str, input: Value, diagonal: int = 0) -> Any:
    if input.ndim < 2:
        raise refusal(f"`{name}` needs a matrix, not the shape {list(input.shape)}")
    rows, columns = (arange(input.trace, size) for size in input.shape[-2:])
    above = columns.sub(unsqueeze(rows, 1))
    kept = above.le(diagonal) if name == "tril" else above.ge(diagonal)
    return input.where(kept, input.trace.constant(0, input.dtype))


def detach(input: Value) -> Value:
    return input.trace.emit(("detach", input.name), lambda: input.trace.kind(input))


def _each(operation: Operation, names: str) -> dict[str, Operation]:
    return {name: functools.partial(operation, name) for name in names.split()}


_MAY_COPY = ("reshape", "reshape_as", "flatten", "ravel")


def _viewing(name: str, operation: Operation) -> Operation:
    def apply(input: Value, *args: Any, **kwargs: Any) -> Any:
        def in_pytorch(tensor: torch.Tensor) -> Any:
            if name.endswith("_as"):
                (other,) = (*args, *kwargs.values())
                return getattr(tensor, name[:-3])(other.shape)
            return getattr(tensor, name)(*args, **kwargs)

        trace: Any = input.trace
        traced = functools.partial(operation, input, *args, **kwargs)
        if not name.endswith("_as") and Value in map(type, (*args, *kwargs.values())):
            # PyTorch would hand such a call straight back.
            return traced()
        return trace.view(input, traced, in_pytorch, copies=name in _MAY_COPY)

    return apply


_VIEWS: dict[str, Operation] = {
    **_each(_reshaping, "view view_as reshape reshape_as flatten unflatten ravel squeeze"),
    **_each(_permuting, "permute transpose t swapaxes swapdims movedim moveaxis"),
    **_each(_expanding, "expand expand_as broadcast_to"),
    "select": select,
    "narrow": _narrow,
    "chunk": _chunk,
    "split": _split,
    "unbind": _unbind,
    "detach": detach,
}
FUNCTIONS: dict[str, Operation] = {
    **{name: _viewing(name, operation) for name, operation in _VIEWS.items()},
    **dict.fromkeys(("cat", "concat", "concatenate"), cat),
    **_each(_triangle, "tril triu"),
    "flip": _flip,
    "roll": _roll,
    "repeat": _repeat,
    "tile": _tile,
    "repeat_interleave": repeat_interleave,
    "stack": _stack,
    "pad": pad,
    "interpolate": interpolate,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
}
