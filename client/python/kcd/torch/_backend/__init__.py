"""torch.compile(backend="kcd"). PyTorch finds `backend` through the package's entry point."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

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
    from .decompositions import DECOMPOSITIONS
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
            graph.recompile()
    parameters = {
        at
        for at, each in enumerate(example_inputs)
        if isinstance(each, Parameter) or (isinstance(each, Tensor) and each.requires_grad)
    }
    return aot_autograd(
        fw_compiler=functools.partial(compile_pass, report, "forward"),
        bw_compiler=functools.partial(compile_pass, report, "backward"),
        partition_fn=functools.partial(partition, parameters),
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )(module, example_inputs)
