"""torch.compile(backend="kcd"). PyTorch finds `backend` through the package's entry point."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import Parameter

from ..._library import Error
from .report import Report, read_options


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
    from .decompositions import decompositions, repeat_for_interpolate
    from .fragments import widen_fragments
    from .partition import partition
    from .program import compile_pass
    from .torchbind import spread_tuples

    if mode not in (None, "max-autotune", "max-autotune-no-cudagraphs"):
        raise Error(f"the kcd backend has no mode {mode!r}; leave it out, or use 'max-autotune'")
    report = Report(read_options(options or {}), tune=mode is not None)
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
    return aot_autograd(
        fw_compiler=functools.partial(compile_pass, report, "forward"),
        bw_compiler=functools.partial(compile_pass, report, "backward"),
        partition_fn=functools.partial(partition, parameters),
        decompositions=decompositions(is_training and torch.is_grad_enabled()),
        keep_inference_input_mutations=True,
    )(module, example_inputs)
