"""A linear layer and its cross-entropy, which never hold all the logits.

Without a GPU they run host kernels. The sizes that count as large are made small.
"""

import functools
import json

import kcd
import kcd.torch
import pytest
import torch
from kcd import _linear_loss
from kcd._tracing import postponed
from torch.autograd import forward_ad
from torch.nn import functional as f
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.gpu.backend_support import compiled

pytest_plugins = ["tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("backend")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, LENGTH, WIDTH, CLASSES = 3, 23, 16, 77
FRONTENDS = pytest.mark.parametrize("frontend", [kcd.fuse, compiled], ids=["fuse", "backend"])


@pytest.fixture(autouse=True)
def chunks(monkeypatch):
    """The rows of each chunk that has been computed."""
    sizes = {"_FEWEST_LOGITS": 1024, "_FEWEST_ROWS": 4, "_AMPLE_ROWS": 8, "_ROW_STEP": 4}
    for name, size in sizes.items():
        monkeypatch.setattr(_linear_loss, name, size)
    seen, real = [], _linear_loss.kernel_for

    def kernel_for(*args):
        kernel = real(*args)
        return lambda **given: (seen.append(len(given["logits"])), kernel(**given))

    monkeypatch.setattr(_linear_loss, "kernel_for", kernel_for)
    return seen


def inputs(dtype=torch.float32, classes=CLASSES, length=LENGTH):
    shapes = (BATCH, length, WIDTH), (classes, WIDTH), (classes,)
    learned = [(torch.randn(s, device=DEVICE) * 0.7).to(dtype).requires_grad_() for s in shapes]
    target = torch.randint(classes, (BATCH, length), device=DEVICE)
    target[0, ::3] = -100
    return *learned, target, torch.rand(classes, device=DEVICE).to(dtype) + 0.5


def flat(logits, target, *args, **options):
    return f.cross_entropy(logits.view(-1, logits.size(-1)), target.reshape(-1), *args, **options)


def plain(x, w, b, t, c):
    return flat(f.linear(x, w, b), t)


def padded(x, w, b, t, c):
    t = f.pad(t, (0, 1), value=-100)
    return flat(f.linear(x, w), t[..., 1:].contiguous())


def first_used_without_gradients(x, w, b, t, c):
    logits = f.linear(x, w)
    with torch.no_grad():
        expected = logits.softmax(-1) @ w
    return flat(logits, t) + (x - expected).square().mean()


CHUNKED = {
    "plain": plain,
    "product": lambda x, w, b, t, c: f.cross_entropy(x.flatten(0, 1) @ w.T / 3, t.flatten()),
    "shifted": lambda x, w, b, t, c: flat(f.linear(x, w)[..., :-1, :].contiguous(), t[:, 1:]),
    "padded": padded,
    "capped": lambda x, w, b, t, c: flat(2.5 * torch.tanh(f.linear(x, w, b) / 2.5), t),
    "turned": lambda x, w, b, t, c: f.cross_entropy(f.linear(x, w).transpose(1, 2), t),
    "weighed": lambda x, w, b, t, c: flat(f.linear(x, w, b), t, c, label_smoothing=0.2),
    "summed": lambda x, w, b, t, c: flat(f.linear(x, w), t.relu(), ignore_index=0, reduction="sum"),
    "in a model": lambda x, w, b, t, c: plain(x.sin() + w[:LENGTH], w, b, t, c) / 3 + x.mean(),
}
WHOLE = {
    "returned": lambda x, w, b, t, c: (flat(z := f.linear(x, w), t), z),
    "used again": lambda x, w, b, t, c: flat(z := f.linear(x, w), t) + z.logsumexp(-1).mean(),
    "probabilities": lambda x, w, b, t, c: f.cross_entropy(
        f.linear(x, w).flatten(0, 1), c.softmax(0).expand(BATCH * LENGTH, -1)
    ),
    "fewer classes": lambda x, w, b, t, c: flat(f.linear(x, w)[..., 1:].contiguous(), t // 2 % 9),
    "other classes": lambda x, w, b, t, c: f.cross_entropy(f.linear(x, w), t[:, :1] % 9 + c.long()),
    "a tensor's scale": lambda x, w, b, t, c: flat(f.linear(x, w) * b[0], t),
    "a reciprocal": lambda x, w, b, t, c: flat(2 / (f.linear(x, w) * 99), t),
    "another product": lambda x, w, b, t, c: (f.linear(x, w) @ w).sum(),
    "no rows": lambda x, w, b, t, c: f.cross_entropy(
        f.linear(x, w)[:, :0].flatten(0, 1), t[:, :0].flatten(), reduction="sum"
    ),
    "first used without gradients": first_used_without_gradients,
    "no loss": lambda x, w, b, t, c: f.linear(x, w, b).softmax(-1),
}


def outcome(function, *args):
    total = function(*args)
    total = total[0] if isinstance(total, tuple) else total
    # No float of 16 bits holds this seed.
    seed = torch.arange(total.numel(), device=DEVICE).view(total.shape).cos() / 3
    leaves = [x for x in args if x.requires_grad]
    found = torch.autograd.grad(total, leaves, seed.to(total.dtype), allow_unused=True)
    return [total.detach(), *(x for x in found if x is not None)]


def assert_as_eager(fast, function, *args):
    actual, expected = outcome(fast, *args), outcome(function, *args)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5, equal_nan=True)


@FRONTENDS
@pytest.mark.parametrize("name", CHUNKED)
def test_the_loss_and_gradients_are_eagers(frontend, name, chunks):
    fast = frontend(CHUNKED[name])
    for _ in range(3):
        assert_as_eager(fast, CHUNKED[name], *inputs())
    assert chunks and max(chunks) == 8


@FRONTENDS
@pytest.mark.parametrize("name", WHOLE)
def test_logits_that_are_needed_whole_are_computed_whole(frontend, name, chunks):
    args = inputs(torch.float64)
    assert_as_eager(frontend(WHOLE[name]), WHOLE[name], *args)
    assert not chunks


@FRONTENDS
@pytest.mark.parametrize("length", [11, 100])
@pytest.mark.parametrize("classes", [77, 96])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_about_as_accurate_as_eager(frontend, dtype, classes, length, chunks):
    def function(x, w, b, t, c):
        logits = f.linear(x, w, b) / 2
        return flat(logits.to(torch.promote_types(x.dtype, torch.float32)), t) * 1024

    args = inputs(dtype, classes, length)
    precise = [x.detach().double().requires_grad_() if x.requires_grad else x for x in args]
    sides = outcome(frontend(function), *args), outcome(function, *args)
    for actual, eager, exact in zip(*sides, outcome(function, *precise), strict=True):
        assert actual.dtype == eager.dtype
        floor = exact.norm() * torch.finfo(dtype).eps / 4
        assert (actual - exact).norm() <= 1.5 * max((eager - exact).norm(), floor)
    # The backend would have to compute float16's logits twice.
    assert bool(chunks) == (frontend is kcd.fuse or dtype is torch.bfloat16)


@FRONTENDS
def test_no_tensor_has_a_third_of_the_logits(frontend):
    args, fast = inputs(length=100), frontend(plain)
    # cuBLAS takes its workspace at the first call.
    outcome(fast, *args)
    with torch.profiler.profile(profile_memory=True) as profile:
        outcome(fast, *args)
    sizes = [max(x.self_cpu_memory_usage, x.self_device_memory_usage) for x in profile.events()]
    logits = BATCH * 100 * CLASSES * 4
    assert args[0].nbytes <= max(sizes) < logits / 3


@FRONTENDS
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_each_call_without_gradients_reads_its_own_inputs(frontend, mode, reduction, chunks):
    def function(x, w, b, t, c):
        return f.cross_entropy(f.linear(x, w, b).permute(0, 2, 1), t, reduction=reduction)

    fast = frontend(function)
    for _ in range(6):
        chunks.clear()
        with mode():
            args = inputs()
            torch.testing.assert_close(fast(*args), function(*args))
        assert chunks


@FRONTENDS
@pytest.mark.parametrize("learned", range(3))
def test_only_some_operands_may_learn(frontend, learned):
    args = [x if at == learned else x.detach() for at, x in enumerate(inputs())]
    assert_as_eager(frontend(plain), plain, *args)


@FRONTENDS
def test_a_batch_whose_targets_are_all_ignored_has_eagers_gradients(frontend):
    x, w, b, t, c = inputs()
    assert_as_eager(frontend(plain), plain, x, w, b, torch.full_like(t, -100), c)


@FRONTENDS
def test_a_target_out_of_range_is_a_fault(frontend):
    x, w, b, t, c = inputs()
    t[2, 5] = CLASSES
    with pytest.raises(kcd.Error) as raised:
        frontend(CHUNKED["weighed"])(x, w, b, t, c)
        kcd.check()
    assert raised.value.code == "FAULT"


@FRONTENDS
def test_autocast_multiplies_in_16_bits(frontend, chunks):
    args = inputs()
    with torch.autocast(DEVICE, torch.bfloat16):
        actual, expected = outcome(frontend(plain), *args), outcome(plain, *args)
    assert chunks
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=1e-3)
    assert torch.equal(actual[2], actual[2].bfloat16().float())


def test_a_fused_function_takes_a_seed_for_each_row(chunks):
    def function(x, w, b, t, c):
        return flat(f.linear(x, w, b), t, c, reduction="none")

    assert_as_eager(kcd.fuse(function), function, *inputs())
    assert chunks


def test_a_fused_function_has_second_derivatives_with_tied_weights():
    def second(function, x, w, *rest):
        (first,) = torch.autograd.grad(function(x + w[:LENGTH], w, *rest), w, create_graph=True)
        return first.detach(), torch.autograd.grad(first.square().sum(), (x, w))

    args = inputs(torch.float64)
    torch.testing.assert_close(second(kcd.fuse(plain), *args), second(plain, *args))


def test_a_target_may_come_of_a_later_product():
    def function(x, w, b, t, c):
        student, teacher = f.linear(x, w), f.linear(x, w.detach().flip(0))
        return flat(student, teacher.argmax(-1))

    assert_as_eager(kcd.fuse(function), function, *inputs(torch.float64))


@FRONTENDS
def test_a_checkpoint_is_left_to_save_memory_itself(frontend, chunks):
    def checkpointed(function):
        return lambda *args: checkpoint(function, *args, use_reentrant=False)

    fast = checkpointed(kcd.fuse(plain)) if frontend is kcd.fuse else compiled(checkpointed(plain))
    assert_as_eager(fast, plain, *inputs())
    assert not chunks


def test_the_backend_reads_the_operands_before_they_change(chunks):
    def function(x, w, b, t, c):
        logits = f.linear(x, w := w.detach().clone())
        w.mul_(2)
        return flat(logits, t) + w.sum()

    with torch.no_grad():
        args = inputs()
        torch.testing.assert_close(compiled(function)(*args), function(*args))
    assert not chunks


@pytest.mark.filterwarnings("ignore:reduction='elementwise_mean'")
@pytest.mark.parametrize("options", [{"reduction": "elementwise_mean"}, {"label_smoothing": -0.5}])
def test_the_backend_leaves_odd_settings_their_meaning(options):
    def function(x, w, b, t, c):
        return flat(f.linear(x, w), t, **options)

    assert_as_eager(compiled(function, fullgraph=False), function, *inputs())


def test_the_backend_keeps_a_tangent_that_is_made_inside():
    def function(x, *rest):
        with forward_ad.dual_level():
            return (*forward_ad.unpack_dual(plain(forward_ad.make_dual(x, x.cos()), *rest)),)

    args = [each.detach() for each in inputs()]
    torch.testing.assert_close(compiled(function)(*args), function(*args))


def test_the_backend_maps_a_function_that_has_such_a_loss():
    def function(x, w, b, t, c):
        return torch.vmap(lambda scale: plain(x, w, b, t, c) * scale)(c)

    assert_as_eager(compiled(function), function, *inputs())


def test_a_postponed_product_has_the_precision_that_was_set_for_it(request, monkeypatch):
    blas, seen = torch.backends.cuda.matmul, []
    request.addfinalizer(functools.partial(setattr, blas, "fp32_precision", blas.fp32_precision))

    def watched(*args):
        seen.append(blas.fp32_precision)
        return _linear_loss.linear_loss(*args)

    monkeypatch.setattr(postponed, "linear_loss", watched)

    def function(x, w, b, t, c):
        blas.fp32_precision = "ieee"
        logits = f.linear(x, w)
        blas.fp32_precision = "tf32"
        return flat(logits, t)

    kcd.fuse(function)(*inputs())
    assert {*seen} == {"ieee"} and blas.fp32_precision == "tf32"


def test_one_graph_serves_any_length(chunks):
    fast = compiled(CHUNKED["shifted"])
    for length in (LENGTH, 50, 4):
        args = inputs(length=length)
        for each in (args[0], args[3]):
            torch._dynamo.mark_dynamic(each, 1)
        with torch.compiler.set_stance("default" if length == LENGTH else "fail_on_recompile"):
            assert_as_eager(fast, CHUNKED["shifted"], *args)
        assert sum(chunks) == BATCH * (length - 1)
        chunks.clear()


def test_tangents_pass_through_the_backends_graph():
    x, *rest = (each.detach() for each in inputs())
    fast = compiled(plain)
    fast(x, *rest)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        actual, expected = (forward_ad.unpack_dual(each(dual, *rest)) for each in (fast, plain))
    torch.testing.assert_close(actual, expected)


def test_the_flop_counter_counts_the_backends_operator():
    x, w, b, t, _ = args = inputs()
    loss = json.dumps(_linear_loss.Loss([_linear_loss.Step("cast", "float32")], -100, "mean", 0))
    operands = [x.detach().flatten(0, 1), w.detach(), b.detach(), t.flatten(), None]
    compiled(plain)(*args)
    with FlopCounterMode(display=False) as actual:
        torch.ops.kcd.linear_loss(operands, loss, [True] * 3)
    with FlopCounterMode(display=False) as expected:
        outcome(plain, *args)
    assert actual.get_total_flops() == expected.get_total_flops() > 0


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_backend_finds_the_loss_of_a_model_whose_logits_are_dropped(family, chunks):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(family, vocab_size=CLASSES, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    ids = torch.randint(CLASSES, (BATCH, LENGTH), device=DEVICE)

    def step(*_):
        return model(input_ids=ids, labels=ids).loss

    assert_as_eager(compiled(step, fullgraph=False), step, *model.parameters())
    assert chunks
