"""Attention's two passes and the block mask builder on traced mods, and their link to autograd."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._attachments import may_have_tangents, refuse_tangent
from .._kernel import Kernel
from .._library import Error, warn_user
from .._tracing.program import program_of, target_of
from .._tracing.terms import Text
from .._tracing.trace import Traced

_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
# The named tensors whose fields are Attention's own. The others' are those of its `sequences`.
_OUTSIDE_SEQUENCES = ("sinks", "key_scale", "value_scale")
_BOUNDS = ("max_queries", "max_keys")
_MOST_PASSES = 64
_RESULTS = ("out", "lse", "grad_out", "grad_lse")
# A kernel's operands: their names, and the tensors and numbers.
_Operands = tuple[tuple[str, ...], tuple[Any, ...]]

# By the role of an input, the dimension that has its batch or its heads, if it has them.
_BY_HEAD = ("query", "key", "value", "list", "key_scale", "value_scale", "new_key", "new_value")
BATCH_DIMS = dict.fromkeys((*_BY_HEAD, "query_lengths", "key_lengths"), 0)
HEAD_DIMS = dict.fromkeys(_BY_HEAD, 1) | {"sinks": 0}

_is_deterministic = torch.are_deterministic_algorithms_enabled


class Options(NamedTuple):
    scale: float | None
    # None without block lists.
    block_size: tuple[int, int] | None = None
    # How many of the four block lists are passed.
    lists: int = 0
    lse: bool = False
    max_scores: bool = False
    batch_invariant: bool = False
    # The slots of the captured tensors that get a gradient, or None if there is no backward pass.
    learned: tuple[int, ...] | None = None
    tune: bool = False
    # The probability. Unless it is 0, the last input is the seed.
    dropout: float = 0.0
    # Asks for this call what torch.use_deterministic_algorithms asks for all.
    deterministic: bool = False
    # The request's fields that name the inputs after the lists, such as "sinks". The input for
    # "bounds" is empty, and its last two sizes are max_queries and max_keys. As sizes, they pass
    # through autograd and the compilers without becoming constants.
    named: tuple[str, ...] = ()

    @property
    def first_captured(self) -> int:
        return 3 + self.lists + len(self.named)

    def captured(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return inputs[self.first_captured : -1 if self.dropout else None]

    def roles(self) -> tuple[str, ...]:
        """What each of the inputs is, up to the captured ones."""
        return ("query", "key", "value", *["list"] * self.lists, *self.named)

    def differentiated(self) -> list[int]:
        """The inputs that the backward pass gives gradients for, in its order."""
        sinks = [3 + self.lists + self.named.index("sinks")] if "sinks" in self.named else []
        return [0, 1, 2, *sinks, *(self.first_captured + slot for slot in self.learned or ())]


def options_from(fields: Mapping[str, Any]) -> Options:
    """The reverse of `_asdict`, even after JSON or a graph has made lists of the tuples.

    A graph that an earlier version saved lacks the later fields.
    """
    fields = {**Options._field_defaults, **fields}
    values = (fields[name] for name in Options._fields)
    return Options._make(tuple(each) if isinstance(each, list) else each for each in values)


class Passes(Protocol):
    """`inputs` are query, key, value, the lists, the named and captured tensors, and the seed."""

    options: Options

    def forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Gives out, lse if it is asked for or a backward pass needs it, and any max_scores."""

    def backward(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Sequence[Tensor]:
        """`results` are out, lse, grad_out, and grad_lse if lse was asked for."""


def _unused(name: str, captured: Sequence[str]) -> str:
    while name in captured:
        name += "_"
    return name


@functools.lru_cache(256)
def _operand_names(options: Options, *captured: str) -> tuple[str, ...]:
    """Those of the inputs, but that the two numbers of "bounds" come last."""
    names = ["query", "key", "value", *_LISTS[: options.lists]]
    names += [_unused(field, captured) for field in options.named if field != "bounds"]
    names += [*captured, "dropout_seed"] if options.dropout else captured
    bounds = _BOUNDS if "bounds" in options.named else ()
    return (*names, *(_unused(each, captured) for each in bounds))


def _is_start_of(part: Tensor, whole: Tensor) -> bool:
    """Whether `part` is a view of the first columns of `whole`."""
    return (
        part.shape[3] < whole.shape[3]
        and part.data_ptr() == whole.data_ptr()
        and (part.dtype, part.shape[:3], part.stride())
        == (whole.dtype, whole.shape[:3], whole.stride())
    )


class _Request(NamedTuple):
    """All that decides a kernel but the mods."""

    options: Options
    dtype: torch.dtype
    key_dtype: torch.dtype
    # A kernel would adapt to these by itself, but only after its backward pass could have begun.
    head_dims: tuple[int, int]
    tf32: bool
    # A forward pass's request is the same either way, but its kernel then ignores tuning.
    deterministic: bool
    backward: bool
    # Whether the values are columns of the keys, and so are not passed.
    latent: bool

    def fields(self, texts: Sequence[str], names: Sequence[str]) -> dict[str, Any]:
        options = self.options
        fields: dict[str, Any] = {"mask_mod": texts[0], "score_mod": texts[1]}
        if options.scale is not None:
            fields["scale"] = options.scale
        if options.dropout:
            fields["dropout"] = options.dropout
        if options.block_size:
            fields["block_mask"] = {
                "block_size": options.block_size,
                "no_full_lists": options.lists == 2,
            }
        if self.latent:
            fields["value_columns"] = self.head_dims[1]
        for field in options.named:
            if self.latent and field == "new_value":
                continue
            message = fields if field in _OUTSIDE_SEQUENCES else fields.setdefault("sequences", {})
            for each in _BOUNDS if field == "bounds" else (field,):
                message[each] = _unused(each, names)
        if self.backward:
            fields["captured_gradients"] = [names[slot] for slot in options.learned or ()]
            fields |= {"backward": True, "deterministic": self.deterministic}
        else:
            fields["return_max_scores"] = options.max_scores
            fields["batch_invariant"] = options.batch_invariant
        fields["return_lse"] = options.lse or (options.learned is not None and not self.backward)
        return {"attention": fields | {"allow_tf32": self.tf32}}


class Kernels:
    """The passes on real tensors. Autograd keeps it, so it holds none of them."""

    def __init__(self, traced: Traced, options: Options) -> None:
        program = program_of(traced)
        self.options = options
        self._variant, scalars = program.variant(traced.numbers)
        self._scalars = (*scalars.values(),)
        self._bounds = options.roles().index("bounds") if "bounds" in options.named else None
        self._names = (*_operand_names(options, *program.names), *scalars)

    def _request(self, inputs: Sequence[Tensor], *, backward: bool) -> _Request:
        query, key, value = inputs[:3]
        options, dtype = self.options, query.dtype
        head_dims = query.shape[3], value.shape[3]
        tf32 = dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        deterministic = options.deterministic or _is_deterministic()
        latent = (
            not backward
            and head_dims[1] < head_dims[0]
            and _is_start_of(value, key)
            and self._may_be_latent(inputs)
        )
        return _Request(options, dtype, key.dtype, head_dims, tf32, deterministic, backward, latent)

    def _may_be_latent(self, inputs: Sequence[Tensor]) -> bool:
        named = dict(zip(self.options.named, inputs[3 + self.options.lists :], strict=False))
        appends_alike = "new_key" not in named or _is_start_of(named["new_value"], named["new_key"])
        return self.options.learned is None and appends_alike

    def _operands(self, request: _Request, inputs: Sequence[Tensor]) -> _Operands:
        if (at := self._bounds) is not None:
            inputs = (*inputs[:at], *inputs[at + 1 :], *inputs[at].shape[1:])
        names, operands = self._names, (*inputs, *self._scalars)
        if not request.latent:
            return names, operands
        pairs = zip(names, operands, strict=True)
        values = "value", _unused("new_value", self._variant.program.names)
        kept = {name: each for name, each in pairs if name not in values}
        return (*kept,), (*kept.values(),)

    def forward(self, inputs: Sequence[Tensor], **outputs: Tensor) -> Sequence[Tensor]:
        request = self._request(inputs, backward=False)
        names, operands = self._operands(request, inputs)
        kernel = self._variant.kernels.get(request) or self._compile_forward(request, inputs)
        if outputs:
            names, operands = (*names, *outputs), (*operands, *outputs.values())
        results = kernel._launch(names, operands)
        if "new_key" in self.options.named:
            return results[1 if request.latent else 2 :]
        return results

    def _compile_forward(self, request: _Request, inputs: Sequence[Tensor]) -> Kernel:
        variant, requests = self._variant, [request]
        operands = dict(zip(*self._operands(request, inputs), strict=True))
        if self.options.learned is not None:
            requests.append(ahead := self._request(inputs, backward=True))
            variant.start(ahead, ahead.fields, operands)
        if self.options.tune and not request.deterministic:
            for each in requests:
                variant.prepare_tuning(each.fields, operands)
        return variant.compile(request, request.fields, operands, tune=self.options.tune)

    def backward(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], **outputs: Tensor
    ) -> Sequence[Tensor]:
        request = self._request(inputs, backward=True)
        if request.deterministic and self.options.learned:
            self._refuse_determinism(self.options.learned[0])
        names, operands = self._operands(request, inputs)
        if (kernel := self._variant.kernels.get(request)) is None:
            named = dict(zip(names, operands, strict=True))
            kernel = self._variant.compile(request, request.fields, named, tune=self.options.tune)
        out, lse, grad_out, *grad_lse = results
        # That of out.sum() is one number, expanded. The fastest kernels need real rows.
        if (strides := grad_out.stride())[3] != 1 or 0 in strides:
            grad_out = grad_out.contiguous()
        return kernel._launch(
            (*names, *_RESULTS[: len(results)], *outputs),
            (*operands, out, lse, grad_out, *grad_lse, *outputs.values()),
        )

    def _refuse_determinism(self, slot: int) -> None:
        fault = (
            f"the gradient of the captured tensor `{self._variant.program.names[slot]}` is summed "
            "in no fixed order; detach it, or"
        )
        if self.options.deterministic:
            raise Error(f"{fault} pass deterministic=False", "FAILED_PRECONDITION")
        message = f"{fault} call torch.use_deterministic_algorithms(True, warn_only=True)"
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise Error(message, "FAILED_PRECONDITION")
        warn_user(message)


def _in_memory(gradient: Tensor) -> Tensor:
    """Autograd may pass a zero that has no memory, or a tensor that is negated lazily."""
    return gradient.clone() if gradient._is_zerotensor() or gradient.is_neg() else gradient


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *inputs: Tensor) -> tuple[Tensor, ...]:
        out, lse, *max_scores = passes.forward(inputs)
        ctx.passes = passes
        ctx.save_for_backward(out, lse, *inputs)
        ctx.mark_non_differentiable(*max_scores)
        return (out, lse, *max_scores) if passes.options.lse else (out, *max_scores)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        options = ctx.passes.options
        out, lse, *inputs = ctx.saved_tensors
        found = ctx.passes.backward(inputs, (out, lse, *map(_in_memory, given[: 1 + options.lse])))
        gradients: list[Tensor | None] = [*found[:3], *[None] * (len(inputs) - 3)]
        for position, gradient in zip(options.differentiated()[3:], found[3:], strict=True):
            gradients[position] = gradient.to(inputs[position].dtype)
        return None, *gradients


def learned_slots(traced: Traced) -> tuple[int, ...]:
    """Those of the score mod's tensors that require a gradient."""
    return (*[s for s in traced.texts[1].tensor_slots if traced.tensors[s].requires_grad],)


@functools.lru_cache(256)
def with_learned(options: Options, learned: tuple[int, ...]) -> Options:
    """It is cached because `_replace` would add a microsecond to each call."""
    return options._replace(learned=learned)


def _with_fitted_lists(tensors: Sequence[Tensor], mask_text: Text) -> Sequence[Tensor]:
    """For a block mask that was built for another batch, or for other heads, than the query's."""
    query, key, value, *lists = tensors
    for dim, variable in enumerate("bh"):
        size, wanted = lists[0].shape[dim], query.shape[dim]
        if size == 1 or size == wanted:
            continue
        if size > wanted:
            lists = [each.narrow(dim, 0, wanted) for each in lists]
        elif size == 0 or mask_text.reads(variable):
            raise Error(
                f"block_mask was built with {variable.upper()}={size}, and has no lists for the "
                f"rest of the query's {wanted}; create one with {variable.upper()}={wanted}"
            )
        else:
            index = torch.arange(wanted, device=query.device)
            by_key_head = variable == "h" and size == key.shape[1]
            index = index // (wanted // size) if by_key_head else index % size
            lists = [each.index_select(dim, index) for each in lists]
    return query, key, value, *lists


def draw_seeds(device: torch.device, count: int = 1) -> Tensor:
    """They are drawn by an operator of PyTorch's, outside kcd's own, which stay pure functions.

    Checkpointing, CUDA graphs and the compilers then treat them as they do any random number.
    AOTAutograd merges equal calls of a custom operator, but never those of `randint`.
    """
    return torch.randint(1 << 62, (count,), dtype=torch.int64, device=device)


def all_inputs(tensors: Sequence[Tensor], traced: Traced, options: Options) -> Sequence[Tensor]:
    """What the passes take, from the inputs up to the captured ones. It draws any seed."""
    if options.lists and tensors[3].ndim == 3:
        batch, heads, _ = tensors[3].shape
        wanted = tensors[0].shape
        if (batch != 1 and batch != wanted[0]) or (heads != 1 and heads != wanted[1]):
            tensors = _with_fitted_lists(tensors, traced.texts[0])
    inputs = (*tensors, *traced.tensors)
    return (*inputs, draw_seeds(tensors[0].device)) if options.dropout else inputs


def _passes(make_passes: Any, traced: Traced, options: Options) -> Passes:
    if (memo := traced.memo) is None:
        return make_passes(traced, options)  # type: ignore[no-any-return]
    if (passes := memo.get((make_passes, options))) is None:
        if len(memo) >= _MOST_PASSES:
            memo.clear()
        passes = memo[make_passes, options] = make_passes(traced, options)
    return passes  # type: ignore[no-any-return]


def attend(
    make_passes: Any, tensors: Sequence[Tensor], traced: Traced, options: Options
) -> Sequence[Tensor]:
    """`tensors` are the inputs up to the captured ones. Gives out, and any lse and max_scores."""
    inputs = all_inputs(tensors, traced, options)
    if may_have_tangents():
        for name, tensor in zip_longest(("query", "key", "value"), inputs):
            refuse_tangent(name or "a tensor that a mod captures", tensor)
    if torch.is_grad_enabled():
        learned = learned_slots(traced)
        if learned or torch._C._any_requires_grad(*tensors):
            passes = _passes(make_passes, traced, with_learned(options, learned))
            return Attend.apply(passes, *inputs)  # type: ignore[no-any-return,no-untyped-call]
    return _passes(make_passes, traced, options).forward(inputs)


def empty_lists(shape: Sequence[int], block: Sequence[int], device: torch.device) -> list[Tensor]:
    """BlockMask's eight tensors, in its order."""
    rows, columns = (
        (length + size - 1) // size for length, size in zip(shape[2:], block, strict=True)
    )
    shapes = [(rows,), (rows, columns)] * 2 + [(columns,), (columns, rows)] * 2
    return [torch.empty(*shape[:2], *each, dtype=torch.int32, device=device) for each in shapes]


def build_lists(
    traced: Traced, shape: Sequence[int], block: Sequence[int], device: torch.device
) -> list[Tensor]:
    program = program_of(traced)
    variant, scalars = program.variant(traced.numbers)
    operands = dict(zip(program.names, traced.tensors, strict=True), **scalars)

    def family(texts: Sequence[str], _: Sequence[str]) -> dict[str, Any]:
        fields = {"mask_mod": texts[0], "block_size": block, "shape": shape}
        return target_of(device) | {"build_block_mask": fields}

    key = ("build_block_mask", *block)
    kernel = variant.kernels.get(key) or variant.compile(key, family, operands)
    # The outputs say which device it runs on, even if the mask captures nothing.
    lists = empty_lists(shape, block, device)
    names = (*_LISTS, *(name.replace("kv_", "q_") for name in _LISTS))
    sizes = zip(("batch", "heads", "query_length", "key_length"), shape, strict=True)
    kernel(**operands, **dict(sizes), **dict(zip(names, lists, strict=True)))
    return lists
