"""A fused function is one operator to PyTorch's tracers and checkpoints, with eager's results."""

import functools

import kcd
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from tests.gpu.torch_support import (
    DEVICE,
    exported,
    profiled_names,
    randn,
    saving,
    with_gradients,
)

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def gated(x, weight):
    left, right = functional.rms_norm(x, x.shape[-1:], weight, 1e-5).chunk(2, -1)
    return functional.silu(left) * right * 1.5, x.argmax(-1)


def arguments(rows=4, grad=True):
    return randn(rows, 16, grad=grad), randn(16, grad=grad)


def assert_same(function, expected, given):
    leaves = [x for x in given if x.requires_grad]
    mine, eagers = (torch.utils._pytree.tree_leaves(f(*given)) for f in (function, expected))
    assert_close(with_gradients(mine, leaves), with_gradients(eagers, leaves))


def operators(module):
    targets = (str(node.target) for node in module.graph.nodes if node.op == "call_function")
    return [each for each in targets if "getitem" not in each and "assert" not in each]


@pytest.mark.parametrize(
    "options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}], ids=["real", "pre", "fake"]
)
def test_make_fx_records_one_operator_that_can_be_differentiated(options):
    fused = kcd.fuse(gated)
    graph = make_fx(lambda x, weight: fused(x, weight), **options)(*arguments(grad=False))
    assert operators(graph) == ["kcd.fused.default"]
    assert_same(graph, gated, arguments())


def test_make_fx_records_the_gradient_as_another():
    def step(function, x, weight, seed):
        return torch.autograd.grad(function(x, weight)[0], (x, weight), seed)

    fused, other = kcd.fuse(gated), (*arguments(), randn(4, 8))
    graph = make_fx(lambda *x: step(fused, *x), tracing_mode="fake")(*arguments(), randn(4, 8))
    assert operators(graph).count("kcd.fused.default") == 2
    assert_close(graph(*other), step(gated, *other))


@pytest.mark.parametrize("grad", [False, True])
def test_an_exported_program_has_eagers_gradients_to_the_second_order(grad):
    def penalty(function, x, weight):
        (slope,) = torch.autograd.grad(function(x, weight)[0].sum(), x, create_graph=True)
        return slope

    program = exported(kcd.fuse(gated), arguments(grad=grad))
    assert operators(program) == ["kcd.fused.default"]
    assert_same(program, gated, arguments())
    assert_same(*(functools.partial(penalty, f) for f in (program, gated)), arguments())


def test_an_exported_program_follows_transforms_and_refuses_the_rest():
    program, (x, weight) = exported(kcd.fuse(gated), arguments(grad=False)), arguments(grad=False)

    def for_each_sample(function):
        gradient = torch.func.grad(lambda x, weight: function(x, weight)[0].sin().sum(), (0, 1))
        return torch.vmap(gradient, (0, None))(torch.stack([x, x + 1]), weight)

    assert_close(for_each_sample(program), for_each_sample(gated))
    with pytest.raises(kcd.Error, match="forward-mode tangent"):
        torch.func.jvp(lambda x: program(x, weight)[0], (x,), (x,))
    with pytest.raises(kcd.Error, match=r"traced for a tensor of float32 \[4, 16\].*again"):
        program(x.double(), weight)


def test_with_dynamic_shapes_it_is_exported_as_pytorchs_operators():
    program = exported(kcd.fuse(gated), arguments(grad=False), ({0: Dim("rows")}, None))
    assert_same(program, gated, arguments(7))


@pytest.mark.parametrize(
    "function",
    [lambda x: x * 2, lambda x: (x * 2).contiguous(), lambda x: x.mT * 2, lambda x: x.sum(0)],
)
def test_a_graph_gets_the_layout_that_it_was_traced_with(function):
    fused, x = kcd.fuse(function), randn(3, 3, 3).permute(2, 0, 1)
    graph = make_fx(lambda x: fused(x), tracing_mode="fake")(x)
    (promised,) = (node.meta["val"] for node in graph.graph.output_node().all_input_nodes)
    for each in (x, x.contiguous()):
        assert graph(each).stride() == promised.stride()
        assert_close(graph(each), function(each))


def test_captured_parameters_dropout_and_running_statistics_are_exported():
    class Block(torch.nn.Module):
        def __init__(self, wrap):
            super().__init__()
            self.norm, self.wrap = torch.nn.BatchNorm1d(16, device=DEVICE), wrap

        def forward(self, x):
            return self.wrap(lambda x: functional.dropout(self.norm(x * 2).tanh(), 0.5))(x)

    def step(model):
        torch.manual_seed(1)
        return with_gradients([model(x)], [x, *model.parameters()]), [*model.buffers()]

    x, eager = randn(8, 16, grad=True), Block(lambda function: function)
    program = torch.export.export(Block(kcd.fuse), (x,)).module()
    assert "kcd.fused.default" in operators(program)
    for _ in range(2):
        assert_close(step(program), step(eager))


def test_a_gradient_of_the_users_own_is_left_to_pytorch():
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def function(x):
        return Reversal.apply(x).sin()

    assert_same(saving([], kcd.fuse(function)), function, [randn(4, grad=True)])


@pytest.mark.parametrize(("is_saved", "launches"), [(True, 2), (False, 3)])
def test_a_selective_checkpoint_saves_it_or_runs_it_again_fused(is_saved, launches, monkeypatch):
    from kcd._tracing.plan import Plan

    def block(function, x, weight):
        return function(x.sin(), weight)[0].sum(-1).cos()

    calls, real = [], Plan.launch
    monkeypatch.setattr(Plan, "launch", lambda *given: calls.append(1) or real(*given))
    # The tracer too calls these, on tensors of its own and only when it meets a function first.
    saved = [torch.ops.aten.sum.dim_IntList, torch.ops.aten.mul.Tensor]
    saved += [torch.ops.kcd.fused.default] * is_saved
    mine = saving(saved, functools.partial(block, kcd.fuse(gated)))
    assert_same(mine, functools.partial(block, gated), arguments())
    assert len(calls) == launches


def test_a_selective_checkpoint_takes_slices_that_keep_moving():
    def function(x, table, start):
        return x * table[start : start + 4]

    mine, table = saving([], kcd.fuse(function)), randn(64, 16)
    for start in range(0, 48, 4):
        x = randn(4, 16, grad=True)
        assert_close(*(with_gradients([run(x, table, start)], [x]) for run in (mine, function)))


def test_a_selective_checkpoint_repeats_dropout_and_follows_autocast():
    def function(x):
        return functional.dropout(x.softmax(-1), 0.5).logsumexp(-1)

    def step(run):
        torch.manual_seed(1)
        with torch.autocast(DEVICE, torch.bfloat16):
            return with_gradients([run(x)], [x])

    x = randn(4, 16, grad=True)
    assert_close(step(saving([], kcd.fuse(function))), step(function))


def test_fake_tensors_train_and_compile_nothing(requests):
    real = arguments()
    with FakeTensorMode() as mode:
        leaves = [*map(mode.from_tensor, real)]
        for run in (kcd.fuse(gated), saving([], kcd.fuse(gated))):
            out, index = run(*leaves)
            found = out, index, *torch.autograd.grad(out.sum(), leaves)
            expected = (
                *(((4, 8), torch.float32), ((4,), torch.int64)),
                *((x.shape, x.dtype) for x in real),
            )
            assert tuple((x.shape, x.dtype) for x in found) == expected
    assert not requests


def test_the_flop_counter_counts_as_in_eager_even_if_it_sees_only_the_backward_pass():
    def count(function):
        out = function(x @ matrix, weight)[0]
        with FlopCounterMode(display=False) as counter:
            results = with_gradients([out, function(x @ matrix, weight)[0]], (x, weight))
        return counter.get_total_flops(), results

    (x, weight), matrix = arguments(), randn(16, 16)
    assert_close(count(kcd.fuse(gated)), count(gated))


def test_transforms_give_eagers_gradients_for_each_sample():
    def for_each_sample(function):
        jacobian = torch.func.jacrev(lambda x, weight: function(x, weight)[0], (0, 1))
        return torch.vmap(jacobian, (0, None))(*given)

    given = arguments()
    assert_close(for_each_sample(kcd.fuse(gated)), for_each_sample(gated))


def test_the_profiler_names_each_pass_once():
    fused, leaves = kcd.fuse(gated), arguments()
    for run in (fused, exported(fused, leaves)):
        _, names = profiled_names(functools.partial(assert_same, run, gated, leaves))
        assert names == ["kcd::fused"] * 2
