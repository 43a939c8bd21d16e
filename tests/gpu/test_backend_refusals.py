"""What torch.compile(backend="kcd") leaves to PyTorch, however late it finds out."""

import warnings

import kcd.torch
import pytest
import torch
from kcd.torch._backend import launch, program
from kcd.torch._backend.report import Report
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from tests.gpu.backend_support import assert_same, check, compiled, kernels, with_gradients
from tests.gpu.torch_support import DEVICE, randn

pytest_plugins = ["tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("backend")


def too_many_dimensions(x):
    return (x + x.permute(*reversed(range(9)))).logcumsumexp(0) * 2


def test_a_group_that_cannot_be_compiled_runs_in_pytorch_with_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        explanation = check(too_many_dimensions, randn(*[2] * 9, grad=True), options=None)
    (message,) = [str(each.message) for each in caught if "kcd" in str(each.message)]
    assert "aten.add.Tensor" in message and "8" in message
    assert (explanation["options"], explanation["tuning"]) == ({"strict": False}, False)
    reasons = {each["operator"]: each["reason"] for each in explanation["left_to_pytorch"]}
    assert "cannot compile" in reasons["aten.add.Tensor"]
    assert "not an operator that kcd fuses" in reasons["aten.logcumsumexp.default"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"options": {"strict": True}}, "cannot compile the group of aten.add.Tensor"),
        ({"options": {"strcit": True}}, "no option 'strcit'; did you mean 'strict'"),
        ({"options": {"strict": "no"}}, "pass True or False"),
        ({"options": None, "mode": "quick"}, "no mode 'quick'; it has .*'reduce-overhead'"),
    ],
)
def test_strictness_and_bad_options_are_errors(settings, words):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=words):
        compiled(too_many_dimensions, **settings)(randn(*[2] * 9))


@pytest.fixture
def refuse(monkeypatch):
    """Makes the library fail a step, wherever a function of the plan and the operands says so."""

    def arrange(step, when, code="RESOURCE_EXHAUSTED"):
        real = launch.Sized._bind

        def fail(*_):
            raise kcd.Error("no room for it", code)

        def bind(sized, addresses, numbers):
            call, plan = real(sized, addresses, numbers), sized._plan
            if when(plan, [sized._layouts[name].sizes for name, _ in plan.inputs], addresses):
                call.launch = fail() if step == "bind" else fail
            return call

        monkeypatch.setattr(launch.Sized, "_bind", bind)

    return arrange


def step(x, weight, count):
    """A pass that cannot be started again: it draws random numbers and writes an input."""
    count.add_(1)
    y = F.dropout(x.sin() * weight, 0.5).logcumsumexp(1)
    scaled = y[:, 1:].t() * y.shape[0] + torch.ones_like(y.flip(0))[:, 1:].t()
    # A softmax down columns takes more than one kernel.
    return F.layer_norm(y, weight.shape, weight).softmax(0), scaled.amax(1)


def outcome(function, rows, offset=0):
    torch.manual_seed(1)
    x = randn(rows * 8 + offset)[offset:].view(rows, 8).requires_grad_()
    count = torch.zeros(2, device=DEVICE)
    return with_gradients(function, x, randn(8, grad=True), count), count


def assert_as_eager(fast, *args):
    torch.testing.assert_close(outcome(fast, *args), outcome(step, *args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("where", ["bind", "launch"])
@pytest.mark.parametrize("word", ["=", "exp(", "sum(", "cos("])
def test_a_kernel_that_fails_late_runs_in_pytorch_with_one_warning(refuse, where, word):
    refuse(where, lambda plan, *_: word in plan.code)
    fast = compiled(step, options=None, dynamic=word == "=")
    with pytest.warns(UserWarning, match="so PyTorch runs it: no room for it") as caught:
        for _ in range(3):
            assert_as_eager(fast, 5)
    assert sum("kcd" in str(each.message) for each in caught) == 1
    args = randn(40).view(5, 8).requires_grad_(), randn(8, grad=True), randn(2)
    explanation = kcd.torch.explain(fast, *args)
    assert not any(word in each["code"] for each in explanation["kernels"])
    assert any("no room" in each["reason"] for each in explanation["left_to_pytorch"])
    assert bool(explanation["kernels"]) == (word != "=")


@pytest.mark.parametrize("where", ["bind", "launch"])
def test_a_kernel_that_fails_late_is_an_error_if_strict(refuse, where):
    refuse(where, lambda plan, *_: "sin(" in plan.code)
    with pytest.raises(kcd.Error, match=r"cannot compile the group of .*sin.*no room for it"):
        compiled(lambda x: x.sin())(randn(3))


@pytest.mark.parametrize("code", ["FAULT", "CANCELLED", "NOT_FOUND"])
def test_a_fault_or_an_incomplete_bundle_is_never_left_to_pytorch(refuse, code):
    refuse("launch", lambda *_: True, code)
    with pytest.raises(kcd.Error, match="no room for it") as caught:
        compiled(lambda x: x.sin(), options=None)(randn(3))
    assert caught.value.code == code


def test_only_the_sizes_that_are_refused_run_in_pytorch(refuse):
    refuse("bind", lambda plan, shapes, _: (7, 8) in shapes)
    fast = compiled(lambda x: x.sin() + 1, options=None, dynamic=True)
    with pytest.warns(UserWarning, match="no room for it"):
        for rows in (5, 7, 9, 7):
            x = randn(rows, 8)
            assert_same(fast(x), x.sin() + 1)
            assert bool(kernels(kcd.torch.explain(fast, x))) == (rows != 7)


def test_an_input_at_an_address_that_is_refused_runs_in_pytorch(refuse):
    refuse("bind", lambda plan, shapes, values: any(x % 16 for x in values[: len(shapes)]))
    fast = compiled(step, options=None, dynamic=False)
    with pytest.warns(UserWarning, match="no room for it"):
        for offset in (0, 1, 0):
            assert_as_eager(fast, 5, offset)


def test_pytorch_takes_over_every_place_where_a_refused_value_is_computed(refuse):
    def function(x):
        return (x.sin().amax(0).cummax(0)[0] - x.sin()).sqrt()

    refuse("bind", lambda plan, *_: "amax(" in plan.code)
    with pytest.warns(UserWarning, match="no room for it"):
        explanation = check(function, randn(4, 500), options=None)
    assert ["sin(" in each["code"] for each in kernels(explanation)] == [False]


@pytest.mark.parametrize("word", ["amax(", "cos("])
def test_the_gradient_of_a_bound_finds_it_when_only_one_pass_is_refused(refuse, word):
    refuse("bind", lambda plan, *_: word in plan.code)
    with pytest.warns(UserWarning, match="no room for it"):
        check(lambda x: x.sin().amax(1), randn(500, 4, grad=True), options=None)


def test_a_kernel_is_compiled_for_the_gpu_that_its_tensors_are_on(monkeypatch):
    # Where there are GPUs, even a fake tensor must be on one of them.
    targets, device = [], "cuda:1" if torch.cuda.device_count() != 1 else "cuda:0"

    def compiler_for(request, *_):
        targets.append(request["target"])
        raise kcd.Error("that will do")

    monkeypatch.setattr(program, "compiler_for", compiler_for)
    with FakeTensorMode(), pytest.raises(kcd.Error, match="that will do"):
        module = make_fx(lambda x: x.sin())(torch.empty(4, device=device))
        program.compile_pass(Report({"strict": True}), "forward", module, None)
    assert targets == [device]
