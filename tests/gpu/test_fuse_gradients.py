"""What autograd sees of kcd.fuse, on the CPU if there is no GPU."""

import runpy

import kcd
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.gpu.fused_case import EXAMPLES
from tests.gpu.torch_support import DEVICE, randn

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")


def outcome(function, *args, leaves=None):
    """Which results record a gradient, the results, and each leaf's gradient or None."""
    leaves = leaves or [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    results = function(*args)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((x * x.detach().cos()).sum() for x in results if x.requires_grad)
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
    return [x.requires_grad for x in results], results, gradients


def check(function, *args, **options):
    assert_close(outcome(kcd.fuse(function), *args, **options), outcome(function, *args, **options))


def test_a_small_llama_with_fused_layers_follows_eagers_loss_curve(requests):
    train = runpy.run_path(str(EXAMPLES / "train_llama.py"))["train"]
    eager, fused = train(lambda function: function), train(kcd.fuse)
    assert eager[-1] < eager[0] / 3
    assert fused == pytest.approx(eager, rel=2e-3)
    # Four functions, and the gradient of each.
    assert len(requests) == 8


def test_a_result_records_a_gradient_only_where_eagers_does():
    def function(x, y, z):
        with torch.no_grad():
            scale = x.abs().amax()
        return x / scale, (y > 0).float(), y.detach() * 2, z * 2, x.argmax(), y.view_as(x).long()

    check(function, randn(3, 4, grad=True), randn(12, grad=True), randn(4))


def test_only_the_results_that_are_used_pass_a_gradient_back():
    x, y = randn(5, grad=True), torch.zeros(5, device=DEVICE, requires_grad=True)
    used, _ = kcd.fuse(lambda x, y: (x * 2, y.sqrt() * x))(x, y)
    used.sum().backward()
    assert y.grad is None
    assert x.grad.tolist() == [2] * 5


def test_gradients_reach_captured_tensors_and_a_tensor_that_is_passed_twice():
    norm, table = torch.nn.LayerNorm(8, device=DEVICE), randn(100, 8, grad=True)
    scale, x = randn(grad=True), randn(200, 8, grad=True)
    ids = torch.randint(100, (200,), device=DEVICE)

    def function(x, y, ids):
        return norm(x * y + functional.embedding(ids, table, padding_idx=3)) * scale.exp()

    wide = {"rtol": 1e-4, "atol": 1e-4}
    leaves = [x, table, scale, *norm.parameters()]
    found = (outcome(f, x, x, ids, leaves=leaves) for f in (kcd.fuse(function), function))
    assert_close(*found, **wide)


def test_a_function_that_is_replayed_follows_which_arguments_need_a_gradient():
    def look_up(table, ids):
        return table[ids].sin()

    fused, ids = kcd.fuse(look_up), torch.arange(100, device=DEVICE).flip(0)
    table = randn(100, 3)
    for _ in range(2):
        assert_close(fused(table.detach(), ids), look_up(table, ids).detach())
        table.requires_grad_()
        with torch.no_grad():
            assert not fused(table, ids).requires_grad
        assert_close(outcome(fused, table, ids), outcome(look_up, table, ids))


def test_only_inputs_and_statistics_are_kept_and_one_that_changes_is_noticed():
    kept = []
    x, w = randn(4, 8, grad=True) * 1, randn(8, grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        kcd.fuse(lambda x, w: functional.layer_norm(x.exp(), [8], w).relu())(x, w)
    assert [each.data_ptr() for each in kept[:2]] == [x.data_ptr(), w.data_ptr()]
    assert [each.shape for each in kept[2:]] == [(4, 1), (4, 1)]

    out = kcd.fuse(torch.sin)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradient(reentrant):
    x = randn(4, 8, grad=True)
    checkpoint(kcd.fuse(lambda x: x.softmax(0).log()), x, use_reentrant=reentrant)[
        0
    ].sum().backward()
    assert_close(x.grad, torch.autograd.grad(x.log_softmax(0)[0].sum(), x)[0])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_a_function_with_a_gradient_of_its_own_keeps_it():
    x = randn(6, grad=True)
    # The first has the same trace.
    check(lambda x: x.exp() * 2, x)
    check(lambda x: Reversed.apply(x.exp()) * 2, x)


class Summed(Reversed):
    @staticmethod
    def forward(ctx, x):
        return x.cumsum(0)


def test_a_function_with_a_gradient_of_its_own_may_do_what_kcd_cannot_trace():
    check(lambda x: Summed.apply(x) * 2, randn(6, grad=True))


@pytest.mark.filterwarnings("ignore:For backward hooks to be called")
@pytest.mark.parametrize(
    "register", ["register_full_backward_hook", "register_full_backward_pre_hook"]
)
def test_a_modules_backward_hook_is_called(register):
    activation, x = torch.nn.Tanh(), randn(6, grad=True)
    fused = kcd.fuse(lambda x: activation(x * 2) + 1)
    plain = outcome(fused, x)[2]
    getattr(activation, register)(lambda _, gradients, *__: (3 * gradients[0],))
    assert_close(outcome(fused, x)[2], (3 * plain[0],))


def test_gradients_can_be_turned_on_inside():
    x = randn(3, grad=True)
    with torch.no_grad():
        assert kcd.fuse(torch.enable_grad()(lambda x: x * 2))(x).requires_grad


@pytest.mark.parametrize(
    "step",
    [
        *(torch.clone, torch.flatten, lambda x: x.float(), lambda x: x.double()),
        *(lambda x: x.contiguous(), lambda x: x[:], lambda x: x[...], lambda x: x.view(-1)),
    ],
)
def test_under_no_grad_a_value_keeps_its_gradient_only_where_eager_gives_the_tensor_itself(step):
    def function(x):
        with torch.no_grad():
            other = step(x)
        return x * other

    check(function, randn(6, grad=True))
    check(function, randn(12, grad=True)[::2])


def test_a_call_runs_the_function_once_and_draws_eagers_random_numbers():
    x, w, calls = randn(50, grad=True), randn(50, grad=True), []

    def noisy(x):
        calls.append(1)
        return x + torch.rand(x.shape, device=DEVICE)

    for function in (noisy, lambda x: noisy(x) * w.exp()):
        found = []
        for each in (kcd.fuse(function), function):
            torch.manual_seed(0)
            found.append((each(x), torch.rand(1, device=DEVICE)))
        assert_close(*found)
        assert function is not noisy or len(calls) == 2


def test_a_tensor_that_changes_after_its_use_is_refused():
    def function(x):
        shift = torch.zeros(3, device=DEVICE)
        y = x + shift
        shift += 1
        return y + shift

    with pytest.raises(kcd.Error, match="changes a tensor in place after it has used it"):
        kcd.fuse(function)(randn(3))


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.sgn(),
        lambda y: (torch.complex(y.detach(), y).conj() * 2j).real,
        lambda y: functional.embedding(torch.tensor([1, 1], device=DEVICE), y, sparse=True),
    ],
)
def test_a_gradient_may_arrive_lazy_or_sparse(use):
    x, square = randn(3, 2, grad=True), lambda x: x * x
    assert_close(
        *(torch.autograd.grad(use(f(x)).sum(), x)[0].to_dense() for f in (kcd.fuse(square), square))
    )


def test_a_batch_of_gradients_is_refused_by_name():
    with pytest.raises(kcd.Error, match="leave out `is_grads_batched` or `vectorize`"):
        torch.autograd.functional.jacobian(kcd.fuse(torch.sin), randn(3), vectorize=True)


def test_a_tensor_from_inference_mode_can_be_an_input():
    with torch.inference_mode():
        shift = randn(3)
    check(torch.add, randn(3, grad=True), shift)


def test_a_weighted_loss_has_eagers_dtype_under_autocast():
    x, weight = randn(4, 3, dtype=torch.bfloat16, grad=True), randn(3).abs()
    target = torch.tensor([0, 2, 1, 1], device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = [
            f(x, target, weight)
            for f in (kcd.fuse(functional.cross_entropy), functional.cross_entropy)
        ]
    assert_close(*found, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: functional.layer_norm(x, w.shape, w, w),
        lambda x, w: functional.rms_norm(x * 50, w.shape, w),
        lambda x, w: functional.silu(functional.group_norm(x.view(-1, 96, 5), 8, w, w)),
        lambda x, w: (x * w).softmax(-1),
    ],
)
def test_a_16_bit_gradient_is_no_further_from_float64_than_eagers(function, dtype):
    x, w = randn(600, 96, dtype=dtype, grad=True), randn(96, dtype=dtype, grad=True)

    def gradients(function, *inputs):
        out = function(*inputs)
        seed = torch.arange(out.numel(), device=DEVICE).view_as(out) % 7 / 8 - 0.3125
        return torch.autograd.grad(out, inputs, seed.to(out.dtype))

    exact = gradients(function, *(each.double() for each in (x, w)))
    found = (gradients(each, x, w) for each in (kcd.fuse(function), function))
    for mine, theirs, right in zip(*found, exact, strict=True):
        assert (mine - right).norm() <= 1.1 * (theirs - right).norm()


def test_a_gather_of_any_size_has_a_gradient():
    x, ids = randn(100, 3, grad=True), torch.randint(-100, 100, (300,), device=DEVICE)
    check(lambda x, ids: ((x * 2)[ids], x.sin().gather(0, (ids % 100).view(100, 3))), x, ids)


def test_slices_at_places_that_keep_changing_stop_costing_requests(requests):
    fused, table, x = (
        kcd.fuse(lambda x, table, at: x * table[at : at + 2]),
        randn(99, 4),
        randn(2, 4),
    )
    for at in range(40):
        assert_close(fused(x, table, at), x * table[at : at + 2])
    assert len(requests) == 10


def test_an_error_has_the_functions_own_names():
    def function(h, value):
        return h + value

    first, second = randn(3), randn(3).to_sparse()
    with pytest.raises(kcd.Error, match="tensor `value` is sparse"):
        kcd.fuse(function)(first, second)
