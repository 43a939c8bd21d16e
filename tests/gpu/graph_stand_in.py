"""PyTorch's CUDA graph trees, for a CPU. It runs the pass again where they would replay it.

It keeps the rules that a mistake of the backend's would break. A replay has the integers that were
recorded, works on copies of the inputs that are not static, and overwrites the last outputs.
"""

import inspect
import types

import torch
from kcd.torch._backend import capturable, cuda_graphs
from torch._inductor import cudagraph_trees
from torch.utils._python_dispatch import _disable_current_modes


class Function:
    def __init__(self, trees, model, settings):
        self.trees, self.model, self.settings = trees, model, settings
        self.is_warm, self.recorded, self.outputs = False, None, None

    def __call__(self, inputs):
        static = self.settings["static_input_idxs"]
        if not set(self.settings["mutated_input_idxs"]) <= set(static):
            return self.model(inputs)
        if not self.is_warm:
            self.is_warm = True
            return self.run("warm-up", inputs)
        self.trees.replays.extend([self.settings] * bool(self.recorded))
        self.recorded = self.recorded or [None if torch.is_tensor(x) else x for x in inputs]
        for at, each in enumerate(inputs):
            if not torch.is_tensor(each):
                inputs[at] = self.recorded[at]
            elif at not in static:
                inputs[at] = each.clone()
        outputs = self.run("capture", inputs)
        if self.settings["is_inference"] or self.settings["is_backward"]:
            return self.overwrite(outputs)
        return outputs

    def run(self, state, inputs):
        self.trees.state = state
        try:
            outputs = self.model(inputs)
        finally:
            self.trees.state = None
        assert inputs == [] and len(outputs) == len(self.settings["stack_traces"])
        return outputs

    def overwrite(self, outputs):
        self.outputs = self.outputs or outputs
        with _disable_current_modes():
            for old, new in zip(self.outputs, outputs, strict=True):
                if torch.is_tensor(old) and old is not new:
                    old.untyped_storage().copy_(new.untyped_storage())
        return [x.detach() if torch.is_tensor(x) else x for x in self.outputs]


def install(monkeypatch, replays):
    """Each replay adds an item to `replays`."""
    trees = types.SimpleNamespace(state=None, replays=replays)
    signature = inspect.signature(cudagraph_trees.cudagraphify)

    def cudagraphify(model, inputs, **settings):
        signature.bind(model, inputs, **settings)
        function = Function(trees, model, settings)
        return function, function(inputs)

    monkeypatch.setattr(cudagraph_trees, "cudagraphify", cudagraphify)
    monkeypatch.setattr(capturable, "_GPU", "cpu")
    monkeypatch.setattr(cuda_graphs, "fault_taker", lambda _: lambda: None)
    monkeypatch.setattr(cuda_graphs, "_is_capturing", lambda: trees.state == "capture")
    monkeypatch.setattr(cuda_graphs, "_is_on_stream_of_trees", lambda _: trees.state == "warm-up")
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)
