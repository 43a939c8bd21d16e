"""torch.compile(backend="kcd"). PyTorch finds `backend` through the package's entry point."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import Parameter

from ..._library import Error
from .report import Report, read_options


class _Mode(NamedTuple):
    tunes: bool
    captures: bool


_MODES = {
    "default": _Mode(tunes=False, captures=False),
    "reduce-overhead": _Mode(tunes=False, captures=True),
    "max-autotune": _Mode(tunes=True, captures=True),
    "max-autotune-no-cudagraphs": _Mode(tunes=True, captures=False),
}


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    # Not at the top, so that importing kcd.torch does not import Dynamo.
    from torch._dynamo.backends.common import aot_autograd

    from .._compiled import ask_for_tuning
    from .attention import redirect_attention
    from .cuda_graphs import Shared
    from .decompositions import decompositions, repeat_for_interpolate
    from .fragments import widen_fragments
    from .linear_loss import chunk_linear_losses
    from .partition import partition
    from .program import compile_pass
    from .torchbind import spread_tuples

    if (chosen := _MODES.get(mode or "default")) is None:
        raise Error(f"the kcd backend has no mode {mode!r}; it has {list(_MODES)}")
    report = Report(read_options(options or {}), tune=chosen.tunes)
    # Not in a subgraph, which a checkpoint would run twice.
    chunk_linear_losses(module.graph, report)
    for graph in module.modules():
        if isinstance(graph, GraphModule):
            if report.tune:
                ask_for_tuning(graph.graph)
            redirect_attention(graph, report)
            spread_tuples(graph)
            widen_fragments(graph.graph)
            repeat_for_interpolate(graph.graph)
            graph.recompile()
    parameters = {
        at
        for at, each in enumerate(example_inputs)
        if isinstance(each, Parameter) or (isinstance(each, Tensor) and each.requires_grad)
    }
    is_training = any(isinstance(x, Tensor) and x.requires_grad for x in example_inputs)
    compiler = functools.partial(compile_pass, report, shared=Shared() if chosen.captures else None)
    return aot_autograd(
        fw_compiler=functools.partial(compiler, "forward"),
        bw_compiler=functools.partial(compiler, "backward"),
        inference_compiler=functools.partial(compiler, "forward", is_inference=True),
        partition_fn=functools.partial(partition, parameters),
        decompositions=decompositions(is_training and torch.is_grad_enabled()),
        keep_inference_input_mutations=True,
    )(module, example_inputs)
