"""kcd.fuse with statistics, random numbers, lists of tensors and deterministic mode."""

import copy

import kcd
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from tests.gpu.torch_support import DEVICE, randn

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")


@pytest.mark.parametrize(
    ("norm", "momentum"), [(nn.BatchNorm2d, 0.3), (nn.BatchNorm2d, None), (nn.InstanceNorm2d, 0.3)]
)
def test_a_modules_running_statistics_move_as_in_eager(norm, momentum):
    reference = norm(6, affine=True, track_running_stats=True, momentum=momentum).to(DEVICE)
    model = copy.deepcopy(reference)
    fused = kcd.fuse(lambda x: model(x * 2).relu())
    for is_training in (True, True, True, False):
        x = randn(4, 6, 5, 5, grad=True)
        model.train(is_training), reference.train(is_training)
        results = fused(x), reference(x * 2).relu()
        assert_close(*((y, *torch.autograd.grad(y.sin().sum(), x)) for y in results))
        assert_close([*model.buffers()], [*reference.buffers()])


def test_running_statistics_that_are_arguments_move_at_every_call():
    def function(x, mean, variance):
        return functional.batch_norm(x, mean, variance, training=True)

    fused, mine = kcd.fuse(function), [randn(3), randn(3).exp()]
    theirs = copy.deepcopy(mine)
    for _ in range(3):
        x = randn(8, 3)
        assert_close((fused(x, *mine), mine), (function(x, *theirs), theirs))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda norm, x, mean: norm(x, mean) + mean, "use it otherwise"),
        (lambda norm, x, mean: norm(x, mean) + mean[None], "use it otherwise"),
        (lambda norm, x, mean: norm(x - mean, mean), "use it otherwise"),
        (lambda norm, x, mean: (norm(x, mean), mean), "use it otherwise"),
        (lambda norm, x, mean: norm(norm(x, mean), mean), "only once"),
        (lambda norm, x, mean: norm(x, mean + 1), "an argument or a captured tensor"),
    ],
)
def test_a_running_statistic_has_no_other_use(function, message):
    variance, mean = randn(3).exp(), torch.zeros(3, device=DEVICE)

    def norm(x, mean):
        return functional.batch_norm(x, mean, variance, training=True)

    with pytest.raises(kcd.Error, match=message):
        kcd.fuse(function)(norm, randn(8, 3), mean)
    assert not mean.any()


def test_foreach_operators_on_many_tensors_are_one_program(requests):
    def function(xs, ys):
        mixed = torch._foreach_lerp(xs, ys, 0.1)
        scaled = torch._foreach_addcdiv(xs, mixed, torch._foreach_exp(ys), [*range(len(xs))])
        bounded = torch._foreach_maximum(torch._foreach_add(scaled, ys, alpha=2), 0.5)
        return *bounded, *torch._foreach_norm(xs[:2], 1)

    xs, ys = ([randn(size) for size in range(1, 51)] for _ in range(2))
    assert_close(kcd.fuse(function)(xs, ys), function(xs, ys), rtol=1e-5, atol=1e-5)
    assert len(requests) == 1


def test_deterministic_mode_reaches_the_gradient_of_a_look_up(requests):
    table, index = randn(100, 64, grad=True), torch.randint(100, (4000,), device=DEVICE)
    loss = kcd.fuse(lambda table, index: functional.embedding(index, table).sin().sum())(
        table, index
    )
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.autograd.grad(loss, table, retain_graph=True)[0] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second) and requests[-1]["program"]["deterministic"]
    expected = torch.autograd.grad(functional.embedding(index, table).sin().sum(), table)[0]
    assert_close(first, expected, rtol=1e-4, atol=1e-4)


def test_an_inner_function_with_an_effect_is_run_at_every_call():
    calls = 0

    def function(x):
        def count():
            nonlocal calls
            calls += 1

        count()
        return x + 1

    fused = kcd.fuse(function)
    for _ in range(3):
        calls = 0
        fused(randn(3))
        assert calls == 1


@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_dropout_draws_eagers_numbers_at_every_call(p):
    def function(x):
        return functional.dropout(functional.dropout(x, p).sin(), p) + functional.dropout(
            x, p, False
        )

    fused, x = kcd.fuse(function), randn(30, 20, grad=True)
    for seed in range(3):
        results = []
        for each in (fused, function):
            torch.manual_seed(seed)
            results.append((y := each(x), *torch.autograd.grad(y.sum(), x)))
        assert_close(*results)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.group_norm(x * 2, 2).sin(),
        lambda x: functional.batch_norm(x, None, None, training=True).sin(),
        lambda x: functional.layer_norm(x, x.shape[1:]).softmax(0),
        lambda x: functional.cross_entropy(x, x.argmin(1)),
    ],
)
def test_a_gradient_reads_the_statistics_that_the_forward_pass_kept(function, requests):
    x = randn(3, 4, 5, dtype=torch.float64, grad=True)
    assert torch.autograd.gradcheck(kcd.fuse(function), x)
    assert torch.autograd.gradgradcheck(kcd.fuse(function), x)
    assert any("known(" in each["program"]["code"] for each in requests)
