"""What torch.compile(backend="kcd") puts in one program, and what it keeps in memory."""

import copy
from functools import partial

import kcd.torch
import pytest
import torch
from kcd.torch._backend import decompositions, launch, program
from torch import nn
from torch.nn import functional as F

from tests.gpu.backend_support import assert_same, check, compiled, kernels, left, with_gradients
from tests.gpu.torch_support import DEVICE, randn

pytest_plugins = ["tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("backend")


def images(*shape, dtype=torch.float32):
    return randn(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last).requires_grad_()


def ids(count, *shape):
    return torch.randint(count, shape, device=DEVICE)


# Each takes x [batch, 6, height, width] and w [6].
LAYERS = {
    "group norm": lambda x, w: F.silu(F.group_norm(x, 3, w, w + 1)),
    "batch norm": lambda x, w: F.batch_norm(x, None, None, w, w, True).relu(),
    "frozen batch norm": lambda x, w: F.batch_norm(x, w.detach(), w.detach().exp(), w, w),
    "instance norm": lambda x, w: F.instance_norm(x, weight=w, bias=w),
    "upsampling": lambda x, w: torch.cat([F.interpolate(x, scale_factor=2.0)] * 2, 1).sin(),
    "shuffles": lambda x, w: F.pixel_unshuffle(F.pixel_shuffle(x[:, :4], 2).sin(), 2),
    "pad and roll": lambda x, w: F.pad(x, (0, 3, -1, 2), value=1.5).roll((-3, 1), (2, 3)) * 2,
    "flip and repeat": lambda x, w: x.flip(1, 3).repeat(1, 2, 1, 1).exp(),
    "pairs": lambda x, w: torch.stack([x[:, ::2] * x[:, 1::2], x[:, 1::2]], 2).sin(),
    "windows": lambda x, w: x.sin().unfold(1, 3, 2).exp(),
    "max pool": lambda x, w: F.max_pool2d(x.relu(), 3, 2, 1),
    "average pool": lambda x, w: F.avg_pool2d(
        x.sin().contiguous(), 3, 2, 1, count_include_pad=False
    ),
    "cumsum": lambda x, w: F.logsigmoid(x).cumsum(-1).exp(),
    "log probabilities": lambda x, w: x.log_softmax(1).gather(1, x.argmin(1, True)),
    "pixel losses": lambda x, w: F.cross_entropy(
        x, x.argmin(1), w.detach().exp(), label_smoothing=0.1
    ),
    "embedding": lambda x, w: F.embedding(x.argmax(1), w[:, None] * w, padding_idx=2).sin(),
    "subscript": lambda x, w: w.sin()[x.argmax(1) - 3],
    "distances": lambda x, w: F.mse_loss(x, x.sin()) + F.smooth_l1_loss(x, x * x, beta=0.5),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_layer_is_one_program_in_each_pass(name, dynamic):
    for call, (batch, height, width) in enumerate([(2, 5, 7), (3, 9, 11)][: 1 + dynamic]):
        # For these, tracing gives channels-last images other strides than a CPU's kernels do.
        is_last = dynamic and name not in ("shuffles", "pad and roll")
        x = (images if is_last else partial(randn, grad=True))(batch, 6, height, width)
        if dynamic:
            torch._dynamo.mark_dynamic(x, [0, 2, 3])
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            explanation = check(LAYERS[name], x, randn(6, grad=True), tolerance=2e-4)
        assert explanation["left_to_pytorch"] == []
        assert [each["pass"] for each in explanation["kernels"]] == ["forward", "backward"]


@pytest.mark.parametrize("name", LAYERS)
def test_pytorch_can_take_over_any_layer(name, monkeypatch):
    def refuse(*_):
        raise kcd.Error("no room for it", "RESOURCE_EXHAUSTED")

    monkeypatch.setattr(launch.Call, "launch", refuse)
    with pytest.warns(UserWarning, match="no room for it"):
        for _ in range(2):
            check(
                LAYERS[name], images(2, 6, 5, 7), randn(6, grad=True), tolerance=2e-4, options=None
            )


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_running_statistics_move_as_in_eager(norm):
    reference = norm(6, affine=True, track_running_stats=True, momentum=0.3).to(DEVICE)
    model = copy.deepcopy(reference)
    fast = compiled(lambda x: model(x))
    for is_training in (True, True, False):
        x = randn(4, 6, 5, 5, grad=True)
        model.train(is_training), reference.train(is_training)
        results = [(y, *torch.autograd.grad(y.sin().sum(), x)) for y in (fast(x), reference(x))]
        assert_same(*results, rtol=1e-4, atol=1e-5)
        assert_same([*model.buffers()], [*reference.buffers()])
    assert left(kcd.torch.explain(fast, x)) <= {"aten.copy_.default"}


def test_a_padded_average_pool_of_channels_last_images_has_the_cpus_gradient():
    """Eager's kernel for that layout on a GPU is no reference, since it ignores the padding."""

    def function(x):
        return F.avg_pool2d(x.sin(), 3, 2, 1, count_include_pad=False)

    x = images(2, 6, 5, 7)
    actual, expected = with_gradients(compiled(function), x), with_gradients(function, x.cpu())
    torch.testing.assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_a_convolutions_bias_joins_the_programs_beside_it(convolve, learns, monkeypatch):
    monkeypatch.setattr(decompositions, "_BIAS_APART", (DEVICE,))
    x, weight = (images(n, 4, 3, 3, dtype=torch.float64).requires_grad_(learns) for n in (2, 4))
    bias = randn(4, dtype=torch.float64, grad=True)
    explanation = check(lambda *args: convolve(*args, padding=1).sin(), x, weight, bias)
    (forward,), (backward,) = (kernels(explanation, each) for each in ("forward", "backward"))
    assert "aten.add.Tensor" in forward["operators"]
    assert "aten.sum.dim_IntList" in backward["operators"]


def bytes_kept(function, *args):
    """For the backward pass, beside the inputs."""
    kept = {}

    def note(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        result = compiled(function)(*args)
    assert result.requires_grad
    inputs = {x.untyped_storage().data_ptr() for x in args}
    return sum(size for address, size in kept.items() if address not in inputs)


@pytest.mark.parametrize("name", ["group norm", "batch norm", "pixel losses"])
def test_a_norm_or_a_loss_keeps_only_a_few_numbers_for_each_row(name):
    x, w = images(4, 6, 32, 32), randn(6, grad=True)
    if name == "pixel losses":
        x, w = randn(8, 3000, dtype=torch.bfloat16, grad=True), ids(3000, 8)
    function = LAYERS[name] if w.requires_grad else lambda x, w: F.cross_entropy(x.float(), w)
    assert bytes_kept(function, x, w) < 200


def test_a_max_pool_keeps_one_byte_for_each_result():
    x = images(2, 6, 16, 16)
    assert bytes_kept(lambda x: F.max_pool2d(x * 2, 2), x) == x.numel() // 4


def test_a_relu_keeps_one_byte_for_each_element():
    x = randn(40, 40, grad=True)
    assert bytes_kept(lambda x: (x @ x).relu().sum(0), x) == x.numel()


def test_a_dropouts_result_is_computed_again_from_what_is_kept_anyway():
    def function(x):
        return F.dropout(x.softmax(1), 0.3).t().sin()

    x = randn(40, 40, grad=True)
    # The mask, and the softmax.
    assert bytes_kept(function, x) <= x.numel() + x.nbytes
    torch.manual_seed(1)
    actual = with_gradients(compiled(function), x)
    torch.manual_seed(1)
    assert_same(actual, with_gradients(function, x))


def test_a_result_that_frees_more_than_it_takes_is_not_put_off():
    def function(x):
        y = x @ x
        for _ in range(12):
            x = (x @ x).tanh()
        return x, y.half()

    found = kernels(check(function, randn(8, 8), tolerance=1e-2))
    assert "aten._to_copy.default" in found[0]["operators"]


def test_a_cheap_value_is_computed_again_and_a_costly_one_is_kept():
    def function(x, y, angles):
        wide, turn = x.float(), (angles * 3).cos()
        return ((wide * turn) @ y) * wide * turn

    args = randn(64, 8, dtype=torch.half), randn(8, 8), randn(8)
    first, second = (each["operators"] for each in kernels(check(function, *args)))
    assert "aten._to_copy.default" in first and "aten._to_copy.default" in second
    assert "aten.cos.default" in first and "aten.cos.default" not in second


def test_the_casts_of_weights_join_the_programs_beside_them():
    layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))).to(DEVICE)

    def function(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return layers(x)

    assert len(kernels(check(function, randn(4, 8, grad=True), tolerance=3e-2))) == 1


def test_the_gradient_of_a_part_of_a_join_is_written_alone():
    x, y = randn(4, 100, grad=True), randn(4, 3, grad=True)
    result = compiled(lambda x, y: torch.cat([x.sin(), y], 1).exp())(x, y)
    gradient = torch.autograd.grad(result.sum(), y)[0]
    assert_same(gradient, y.exp().detach())
    assert gradient.untyped_storage().nbytes() == y.nbytes


def test_a_plain_copy_with_nothing_beside_it_is_left_to_pytorch():
    explanation = check(lambda x: (x.t(), x[1:], x.clone()), randn(4, 4))
    assert not kernels(explanation) and left(explanation) == {"aten.clone.default"}


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_an_optimisers_step_is_one_program(kind):
    mine = [nn.Parameter(randn(size, 3)) for size in range(1, 7)]
    theirs = copy.deepcopy(mine)
    more = {"momentum": 0.9} if kind is torch.optim.SGD else {"capturable": DEVICE == "cuda"}
    ours, reference = (kind(each, lr=0.1, foreach=True, **more) for each in (mine, theirs))
    fast = compiled(lambda: ours.step(), fullgraph=False)
    for step in (ours.step, fast, fast):
        for x, y in zip(mine, theirs, strict=True):
            x.grad = torch.randn_like(x)
            y.grad = x.grad.clone()
        step(), reference.step()
        assert_same(mine, theirs, rtol=1e-4, atol=1e-5)
    explanation = kcd.torch.explain(fast)
    assert len(kernels(explanation)) == 1 and left(explanation) <= {"aten.copy_.default"}


def test_work_past_a_programs_limits_is_sent_in_parts(monkeypatch):
    def function(*tensors):
        roots = torch._foreach_sqrt(torch._foreach_abs(tensors))
        return *roots, torch.stack(torch._foreach_norm(roots)).softmax(0)

    monkeypatch.setattr(program, "_MOST_OPERANDS", 12)
    explanation = check(function, *(randn(size) for size in range(2, 11)))
    assert len(kernels(explanation)) > 1 and not left(explanation)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_casts_have_eagers_bits(dtype):
    def function(x):
        narrow = (x * (500 / x.abs().amax(-1, keepdim=True))).to(dtype)
        return narrow.t().contiguous().float(), narrow.float()

    assert len(kernels(check(function, randn(16, 128), tolerance=0))) == 1


def test_deterministic_mode_reaches_the_programs_that_scatter(monkeypatch):
    asked, real = [], program.compiler_for

    def compiler_for(request, *args):
        asked.append(request["program"].get("deterministic", False))
        return real(request, *args)

    monkeypatch.setattr(program, "compiler_for", compiler_for)
    table, index = randn(5, 64, grad=True), ids(5, 4000)
    fast = compiled(lambda table: F.embedding(index, table).sin().sum())
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.autograd.grad(fast(table), table)[0] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second) and asked == [True, True]
