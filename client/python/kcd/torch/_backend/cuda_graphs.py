"""Replays passes as CUDA graphs, through PyTorch's CUDA graph trees.

The trees own the graphs and their pool of memory, and decide how long outputs live. They are given
one program at one value of each integer, so all that chooses a program is still asked at each call.

The first such call runs outside the trees. It tunes, binds, and shows whether an operator waits for
the GPU, and a size that never comes again costs no graph. The trees then warm up, and then record.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext, TracingContext
from torch.fx import GraphModule, Node

from ..._call import Call
from ..._dlpack import View
from ..._frameworks import Framework
from ..._kernel import compiler_for
from ..._library import Error, warn_user
from .capturable import gpus_of, mutated_inputs, obstacle_in, views_of
from .launch import MOST_BINDINGS, is_lazy
from .report import Report

# It takes a list of the inputs and empties it.
Run = Callable[[list[Any]], Any]

_WARMING_UP = "it is warming up"
_SKIPPED = "it changes an input that is not static, or PyTorch has recorded it too often"
_AS_FORWARD = "its forward pass was not captured"
_SYNC_WARNING = "called a synchronizing CUDA operation"
# Where the trees keep a thread's state. Autograd lends it to the threads of that thread's backward.
_TREES_OF_THREAD = "tree_manager_containers"

_is_capturing = torch.cuda.is_current_stream_capturing
_current_stream = torch.cuda.current_stream
_has_in_thread: Callable[[str], bool] = torch._C._is_key_in_tls
_get_from_thread: Callable[[str], Any] = torch._C._get_obj_in_tls
# The filters of warnings, and PyTorch's mode that reports waits, are the whole process's.
_watching = threading.Lock()


@functools.cache
def fault_taker(device: int) -> Callable[[], Any]:
    """What raises any fault that this GPU has reported, without waiting for it.

    It launches a kernel on no elements, which takes the faults and enqueues nothing.
    """
    tensors = [{"name": name, "dtype": "float32", "shape": [0]} for name in ("x", "out")]
    program = {"code": "out = x", "outputs": ["out"]}
    kernel = compiler_for({"target": f"cuda:{device}", "tensors": tensors, "pointwise": program})()
    empty = dict.fromkeys(("x", "out"), View(0, "float32", (0,), (1,)))
    settings: Any = {"framework": Framework(), "device": device, "warn": warn_user, "tune": False}
    call = Call(kernel._handle, empty, [*empty], {}, **settings)
    return functools.partial(call.launch, (None, None), (0, 0))


class _WithWarnings(torch.autograd.Function):
    """Within `apply`, a warning from C++ becomes Python's. `torch.ops` would only print it."""

    @staticmethod
    def forward(ctx: Any, work: Callable[[], None]) -> None:
        work()


def _run_and_watch(run: Run, inputs: list[Any]) -> tuple[Any, bool]:
    """Gives the outputs, and whether an operator waited for the GPU. No tag tells of most such."""
    outputs, waits = [], []
    with warnings.catch_warnings():
        show, mode = warnings.showwarning, torch.cuda.get_sync_debug_mode()

        def note(message: Any, *rest: Any) -> None:
            if _SYNC_WARNING in str(message):
                waits.append(message)
            else:
                show(message, *rest)

        warnings.showwarning = note  # type: ignore[assignment]
        warnings.filterwarnings("always", f".*{_SYNC_WARNING}")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(mode or "warn")
        try:
            _WithWarnings.apply(lambda: outputs.append(run(inputs)))  # type: ignore[no-untyped-call]
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return outputs.pop(), bool(waits)


def _copies(gradients: Any) -> list[Any]:
    """Autograd keeps a leaf's gradient as `.grad`, where the next replay would overwrite it."""
    copies = [torch.empty_like(x) if isinstance(x, Tensor) else x for x in gradients]
    if sources := [x for x in gradients if isinstance(x, Tensor)]:
        torch._foreach_copy_([x for x in copies if isinstance(x, Tensor)], sources)
    return copies


@dataclasses.dataclass
class Shared:
    """What the two passes of one of Dynamo's graphs know of each other."""

    # Whether nothing in the forward pass rules a graph out.
    may_capture: bool = False
    # The names of the tensors that show a static input, which they keep when they are saved.
    static: set[str] = dataclasses.field(default_factory=set)
    # The trees of the thread that captures. No other may replay, as it would share the buffers.
    owner: object = None
    # Whether the latest forward pass left what it saves in the trees' pool.
    is_in_pool: bool = False
    # The GPU whose trees start no new step until they are told of the backward pass.
    awaiting: int | None = None


class Capture:
    """Runs one pass, as a CUDA graph where it can. It is made while that pass is compiled."""

    def __init__(
        self, report: Report, shared: Shared, name: str, module: GraphModule, *, is_inference: bool
    ) -> None:
        self._report, self._shared, self._name = report, shared, name
        self._is_backward = name == "backward"
        self._has_backward = not (is_inference or self._is_backward)
        graph, context = module.graph, TracingContext.try_get()
        inputs = graph.find_nodes(op="placeholder")
        if not self._is_backward and context and context.fw_metadata:
            shared.static = views_of(graph, set(context.fw_metadata.static_input_indices))
        self._obstacle: str | None = _AS_FORWARD
        if shared.may_capture or not self._is_backward:
            self._obstacle = obstacle_in(module, shared.static, self._has_backward)
        if self._obstacle:
            return
        # Not at the top, since they import all of Inductor, which a CPU's graph can do without.
        # The trees serve the thread that first imports them, so a backward pass must never be it.
        from torch._inductor import cudagraph_trees
        from torch._inductor.cudagraph_utils import get_placeholder_info

        (gpu,) = gpus_of(graph)
        self._device: int = gpu.index
        try:
            self._take_faults = fault_taker(self._device)
        except Error as error:
            self._obstacle = f"kcd cannot compile the kernel that collects its faults: {error}"
            warn_user(f"kcd captures no CUDA graph of this pass, since {self._obstacle}")
            return
        shared.may_capture = True
        examples = [node.meta.get("val") for node in inputs]
        tensors = [at for at, each in enumerate(examples) if isinstance(each, Tensor)]
        self._integers = [at for at, x in enumerate(examples) if isinstance(x, torch.SymInt | int)]
        # Dynamo's guards do not cover gradients, or the seeds that PyTorch's attention saves.
        self._unguarded = [
            at
            for at in tensors
            if self._is_backward and ("tangents" in inputs[at].name or not examples[at].ndim)
        ]
        self._gpu = gpu
        outputs: Any = graph.output_node().args[0]
        constants = [getattr(module, x.target, None) for x in graph.find_nodes(op="get_attr")]
        # A saved activation need not be listed: the trees copy nothing that lies in their pool.
        self._add_to_trees = functools.partial(
            cudagraph_trees.cudagraphify,
            static_input_idxs=[at for at in tensors if inputs[at].name in shared.static],
            device_index=self._device,
            is_backward=self._is_backward,
            is_inference=is_inference,
            stack_traces=[x.stack_trace if isinstance(x, Node) else None for x in outputs],
            constants=tuple(each for each in constants if isinstance(each, Tensor)),
            placeholders=tuple(get_placeholder_info(graph)),
            mutated_input_idxs=mutated_inputs(graph),
            compile_id=CompileContext.current_compile_id(),
        )
        # By program, whether an operator of it waits for the GPU.
        self._waits: dict[Run, bool] = {}
        # By program and integers: those that have run, and the trees' function for each.
        self._tried: set[Hashable] = set()
        self._functions: dict[Hashable, Run] = {}
        # Why the running call is no replay, and a fault that it took before it captured.
        self._reason: str | None = None
        self._fault: Error | None = None

    def run(self, program: Run, sizes: tuple[int, ...], inputs: list[Any]) -> Any:
        """`sizes` are the values of the symbols. Every microsecond of a replay shows."""
        if reason := self._obstacle or self._obstacle_now(inputs):
            return self.run_uncaptured(program, inputs, reason)
        key = program, sizes, *[inputs[at] for at in self._integers]
        function, shared = self._functions.get(key), self._shared
        if function is None:
            if reason := self._reason_to_stop(program):
                return self.run_uncaptured(program, inputs, reason)
            if key not in self._tried:
                first = functools.partial(self._try, key, program)
                return self.run_uncaptured(first, inputs, _WARMING_UP)
        if self._is_backward and (reason := self._obstacle_to_backward(inputs)):
            return self.run_uncaptured(program, inputs, reason)
        self._take_faults()
        self._reason = None
        if function is None:
            self._functions[key], outputs = self._add_to_trees(self._for_trees(program), inputs)
        else:
            outputs = function(inputs)
        self._report.uncaptured[self._name] = self._reason
        if self._has_backward:
            shared.is_in_pool, shared.awaiting = self._reason is not _SKIPPED, self._device
        elif self._is_backward:
            shared.awaiting, outputs = None, _copies(outputs)
        if self._fault:
            fault, self._fault = self._fault, None
            raise fault
        return outputs

    def run_uncaptured(self, program: Run, inputs: list[Any], reason: str) -> Any:
        shared = self._shared
        self._report.uncaptured[self._name] = reason
        if self._has_backward:
            shared.is_in_pool = False
        elif shared.awaiting is not None and self._is_owner():
            from torch._inductor.cudagraph_trees import get_manager

            if manager := get_manager(shared.awaiting, create_if_none_exists=False):
                manager.set_to_running_backward()
            shared.awaiting = None
        return program(inputs)

    def _is_owner(self) -> bool:
        if not _has_in_thread(_TREES_OF_THREAD):
            return False
        trees = _get_from_thread(_TREES_OF_THREAD)
        if self._shared.owner is None:
            self._shared.owner = trees
        return self._shared.owner is trees

    def _obstacle_now(self, inputs: list[Any]) -> str | None:
        if _is_capturing():
            return "the caller is capturing a graph of its own"
        if not self._is_owner():
            return "PyTorch's graphs belong to another thread"
        return None

    def _obstacle_to_backward(self, inputs: list[Any]) -> str | None:
        if not self._shared.is_in_pool:
            return _AS_FORWARD
        for at in self._unguarded:
            if inputs[at].device != self._gpu or is_lazy(inputs[at]):
                return "an input is not in the GPU's memory"
        return None

    def _reason_to_stop(self, program: Run) -> str | None:
        """Why the trees are given this program at no further sizes."""
        if self._waits.get(program):
            return "an operator waits for the GPU"
        if len(self._functions) >= MOST_BINDINGS:
            return f"it has graphs for {MOST_BINDINGS} other sizes"
        return None

    def _try(self, key: Hashable, program: Run, inputs: list[Any]) -> Any:
        account = self._report.accounts[self._name]
        if program not in self._waits and _watching.acquire(blocking=False):
            try:
                outputs, self._waits[program] = _run_and_watch(program, inputs)
            finally:
                _watching.release()
        else:
            outputs = program(inputs)
        if self._report.accounts[self._name] is not account:
            # Only a call that runs can add that to the account.
            self._report.uncaptured[self._name] = "PyTorch runs attention that kcd refused"
        elif program in self._waits:
            if len(self._tried) >= 4 * MOST_BINDINGS:
                self._tried.clear()
            self._tried.add(key)
        return outputs

    def _for_trees(self, program: Run) -> Run:
        """The trees call it to warm up, to record, and if they refuse the call."""

        def kcd_pass(inputs: list[Any]) -> Any:
            if _is_capturing():
                # The trees have just waited for the GPU, and an error would spoil their capture.
                try:
                    self._take_faults()
                except Error as error:
                    self._fault = error.with_traceback(None)
            else:
                self._reason = _WARMING_UP if _is_on_stream_of_trees(self._device) else _SKIPPED
            try:
                return program(inputs)
            except BaseException as error:
                # The trees record nothing while a tensor in their pool is alive but no output.
                traceback.clear_frames(error.__traceback__)
                raise

        return kcd_pass


def _is_on_stream_of_trees(device: int) -> bool:
    from torch._inductor.cudagraph_trees import get_manager

    manager = get_manager(device, create_if_none_exists=False)
    return manager is not None and manager.stream.stream_id == _current_stream(device).stream_id
