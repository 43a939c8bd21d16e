"""What torch.compile(backend="kcd") fuses, and that all else behaves as in eager."""

import itertools

import kcd.torch
import pytest
import torch
from kcd.torch._backend import alignment
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.backend_support import assert_same, check, compiled, kernels, left
from tests.gpu.torch_support import DEVICE, needs_gpu, randn

pytest_plugins = ["tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("backend")


def rms_norm(x, residual, weight):
    total = x + residual
    wide = total.float()
    return total, weight * (wide * (wide.pow(2).mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)


def layer_norm(x, residual, weight):
    return F.layer_norm(x.flatten(0, 1).view(x.shape) + residual, weight.shape, weight, weight)


def swiglu(x, residual, weight):
    gate, up = (x + weight).chunk(2, -1)
    return F.silu(gate) * up + F.gelu(residual[..., 24:], approximate="tanh")


def rotary(x, residual, weight):
    heads = x.unflatten(2, (3, 16)).transpose(1, 2)
    turned = torch.cat((-heads[..., 8:], heads[..., :8]), -1)
    return heads * weight[:16].detach() + turned * residual[:, None, :, 32:].detach()


@pytest.mark.parametrize(
    ("function", "backward"), [(rms_norm, 2), (layer_norm, 2), (swiglu, 2), (rotary, 1)]
)
def test_a_layer_is_one_kernel_forward_and_leaves_nothing_to_pytorch(function, backward):
    args = randn(2, 5, 48, grad=True), randn(2, 5, 48, grad=True), randn(48, grad=True)
    explanation = check(function, *args)
    assert len(kernels(explanation)) == 1
    assert len(kernels(explanation, "backward")) <= backward
    assert left(explanation) == set()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy_reads_its_logits_once_in_each_pass(reduction):
    logits, target = randn(6, 50, grad=True), torch.tensor([3, -100, 49, 0, 7, 7], device=DEVICE)
    explanation = check(lambda x, y: F.cross_entropy(x, y, reduction=reduction), logits, target)
    for name in ("forward", "backward"):
        assert sum("exp(" in each["code"] for each in kernels(explanation, name)) == 1


@pytest.mark.skipif(DEVICE == "cuda", reason="there it is a fault, which a later call raises")
def test_a_target_out_of_range_is_an_error():
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(F.cross_entropy)(randn(2, 5), torch.tensor([1, 5]))


def test_activations_have_eagers_gradients():
    def function(x):
        smooth = F.gelu(x) + F.logsigmoid(x) + x.tanh() + x.sigmoid() + x.relu()
        return smooth, x.softmax(0), x.log_softmax(1), F.rms_norm(x, [7], x[0])

    check(function, randn(5, 7, grad=True))


def test_a_reduction_is_not_taken_for_one_over_other_dimensions():
    def crossed(x):
        rows, columns = x.sum(1), x.amax(0)
        return x - rows, x - rows[:, None], x.t() * columns, x.t().argmax(), (x + 1).t().reshape(-1)

    check(crossed, randn(6, 6))


def test_an_expanded_tensor_is_reduced_with_all_its_repeats():
    def function(x, w):
        wide = w.expand_as(x)
        return wide.sum() + x.sum(), wide.prod(0), wide.var(), wide.std(0), wide.flatten().argmax()

    check(function, randn(3, 4), randn(4))


def test_new_sizes_compile_nothing(monkeypatch):
    def function(x, residual, weight):
        scaled = rotary(x, residual, weight) * x.shape[1]
        steps = torch.arange(x.shape[1], device=x.device)[:, None]
        return (scaled + steps)[:, :, 1:].softmax(-1), layer_norm(x, residual, weight).mean((0, 1))

    fast = compiled(function)
    for call, (batch, length) in enumerate([(2, 5), (4, 7), (3, 33), (9, 4)]):
        args = randn(batch, length, 48), randn(batch, length, 48), randn(48)
        for x in args[:2]:
            torch._dynamo.mark_dynamic(x, [0, 1])
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert_same(fast(*args), function(*args), rtol=1e-4, atol=1e-4)
    assert left(kcd.torch.explain(fast, *args)) == set()


def test_dynamic_sizes_and_numbers_train():
    def function(x, weight, gain):
        return F.layer_norm(x * gain, weight.shape, weight).flatten()[: x.shape[0]] / x.numel()

    for rows, width, gain in [(5, 12, 0.5), (7, 20, 1.5)]:
        check(function, randn(rows, width, grad=True), randn(width, grad=True), gain, dynamic=True)


def test_a_prim_is_not_taken_for_the_aten_operator_of_its_name():
    x, y = torch.tensor([[7, -7], [2, 2]], device=DEVICE)
    check(lambda x, y: torch.ops.prims.add(torch.ops.prims.div(x, y), x) + 1, x, y)


def pairwise_sum(x):
    while len(x) > 1:
        x = x[::2] + x[1::2]
    return x


def four_filters(x):
    return torch.cat(
        [sum(x[at + k][None] * x[-at - k] for k in range(20)) for at in (0, 20, 40, 60)]
    )


@pytest.mark.parametrize("function", [pairwise_sum, four_filters])
def test_many_views_of_one_tensor_are_shared_out_among_kernels(function):
    assert left(check(function, randn(512, dtype=torch.float64))) == set()


def test_a_size_that_depends_on_data_is_left_to_pytorch():
    def function(x, count):
        return (x[x > 0] * 2).sum() + x * count.item()

    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        check(function, randn(20), torch.tensor(3, device=DEVICE))


def test_inputs_may_start_at_any_address():
    fast, memory = compiled(lambda x, y: (x * y + 1, (x + y).sum(1))), randn(600, dtype=torch.half)
    for first, second in [(0, 0), (1, 0), (8, 3), (0, 0)]:
        x, y = memory[first:][:512].view(8, 64), memory[second:][:512].view(8, 64)
        assert_same(fast(x, y), (x * y + 1, (x + y).sum(1)), rtol=2e-3, atol=2e-3)


def test_mutations_are_seen_in_eagers_order():
    def function(x, y, z):
        before = x * 2
        x[1:].add_(y[1:])
        y.t().mul_(before.t())
        z.copy_(z.t() + x)
        return before + y, x, z[0]

    mine = [randn(4, 4) for _ in range(3)]
    theirs = [x.clone() for x in mine]
    actual, expected = compiled(function)(*mine), function(*theirs)
    assert_same((actual, mine), (expected, theirs))
    assert actual[1] is mine[0] and actual[2].data_ptr() == mine[2].data_ptr()


@pytest.mark.parametrize("learned", [False, True])
def test_gradients_use_the_value_that_an_input_had_before_it_was_overwritten(learned):
    def function(x, mean):
        loss = ((mean[1] + 1) * x).sin().sum()
        mean.lerp_(x.detach(), 0.5)
        return loss

    def two_steps(step):
        torch.manual_seed(1)
        x, start = randn(4, grad=True), randn(2, 4, grad=learned)
        mean = start.clone()
        (step(x, mean) + step(x, mean)).backward()
        return x.grad, start.grad, mean

    assert_same(two_steps(compiled(function)), two_steps(function))


def test_gradients_use_the_data_that_an_input_had_before_it_was_replaced():
    def function(x, mean):
        y = (x - mean).tanh() * (mean + 1)
        mean.data = mean * 3
        return y

    def results(step):
        x, mean = torch.ones(3, device=DEVICE, requires_grad=True), torch.ones(3, device=DEVICE)
        step(x, mean).sum().backward()
        return x.grad, mean

    actual = results(compiled(function))
    assert_same(actual, results(function))
    assert actual[0].tolist() == [2] * 3


def test_gradients_use_the_data_that_an_input_had_when_it_is_replaced_between_the_passes():
    x, mean = torch.ones(3, device=DEVICE, requires_grad=True), torch.ones(3, device=DEVICE)
    y = compiled(lambda x, mean: (x - mean).tanh() * (mean + 1))(x, mean)
    mean.data = mean * 3
    y.sum().backward()
    assert x.grad.tolist() == [2] * 3


def test_an_input_that_both_passes_write_is_written_twice():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(context, x, count):
            context.count = count.add_(1)
            return x * 2

        @staticmethod
        def backward(context, grad):
            context.count.add_(10)
            return grad * 2, None

    count = torch.zeros(3, device=DEVICE)
    compiled(lambda x, count: Counted.apply(x, count))(randn(3, grad=True), count).sum().backward()
    assert count.tolist() == [11] * 3


def test_inputs_that_overlap_are_mutated_as_in_eager():
    def function(x, y):
        x.add_(1)
        return x * y

    mine = randn(10)
    theirs = mine.clone()
    assert_same(compiled(function)(mine[:8], mine[2:]), function(theirs[:8], theirs[2:]))
    assert_same(mine, theirs)


def test_outputs_share_memory_just_where_eagers_do():
    def function(x):
        y = x + 1
        return x.clone(), x.t(), y, y[1:].t(), y.clone(), x + 1, y.expand(2, 3, 4), y.to(y.dtype)

    def sharing(tensors):
        places = [each.untyped_storage().data_ptr() for each in tensors]
        return [(places.index(at), x.storage_offset()) for at, x in zip(places, tensors)]  # noqa: B905

    x = randn(4, 3).t()
    actual, expected = compiled(function)(x), function(x)
    assert_same(actual, expected)
    assert sharing([x, *actual]) == sharing([x, *expected])


@torch.library.custom_op("kcd_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("kcd_tests::misdescribed", mutates_args=())
def misdescribed(x: torch.Tensor, rows: int) -> torch.Tensor:
    return x[:rows].t().contiguous().t()


misdescribed.register_fake(lambda x, rows: torch.empty_like(x))


def test_a_custom_operator_may_write_between_two_uses_of_a_value():
    def function(x):
        y = x + 1
        early = y.sin() + x
        double_(y)
        double_(x)
        return early * y + x

    x = randn(5, 3)
    assert_same(compiled(function)(x.clone()), function(x.clone()))


def test_an_operator_that_breaks_its_promise_is_not_misread():
    fast, x = compiled(lambda x, rows: misdescribed(x, rows) + x[0], dynamic=False), randn(5, 3)
    torch.testing.assert_close(fast(x, 5), x + x[0])
    with pytest.raises(kcd.Error, match=r"shape \[2, 3\].*fake implementation"):
        fast(x, 2)


def test_random_numbers_products_and_cond_run_in_pytorch_in_order():
    def function(x):
        y = F.dropout(x.exp(), 0.5) @ torch.rand_like(x).sin()
        return torch.cond(y.sum() > 0, torch.cos, torch.sin, (y * 2,)) + torch.randn_like(x)

    fast, x, results = compiled(function), randn(6, 6), []
    for each in (fast, function):
        torch.manual_seed(1)
        results.append(each(x))
    assert_same(*results, rtol=1e-4, atol=1e-4)
    assert {"aten.mm.default", "cond"} <= left(kcd.torch.explain(fast, x))


def test_a_checkpoint_repeats_its_random_numbers():
    def function(x):
        return torch.utils.checkpoint.checkpoint(F.dropout, x.exp(), use_reentrant=False)

    x = randn(9, 40, grad=True)
    out = compiled(function)(x)
    assert out.any() and not out.all()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], out)


def test_autocast_and_checkpointing_are_followed():
    def function(x, weight):
        with torch.autocast(DEVICE, torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(
                lambda x: F.silu(x @ weight).float().softmax(-1), x, use_reentrant=False
            )

    check(function, randn(8, 16, grad=True), randn(16, 16, grad=True), tolerance=3e-2)


@pytest.mark.parametrize("biased", [False, True])
def test_a_product_with_odd_rows_gets_aligned_ones(monkeypatch, biased):
    monkeypatch.setattr(alignment, "_DEVICES", (DEVICE,))
    monkeypatch.setattr(alignment, "_SHORTEST_SIDE", 8)
    target, strides, sizes = torch.arange(16, device=DEVICE), [], set()

    def function(x, weight, bias):
        logits = F.linear(x, weight, bias if biased else None)
        return logits, F.cross_entropy(logits.float().flatten(0, 1), target)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if "mm." in str(operator):
                strides.extend(max(each.stride()) for each in (*args[-2:], result))
                sizes.update(size for each in args[-2:] for size in each.shape)
            return result

    shapes = (2, 8, 24), (37, 24), (37,)
    args = [randn(*shape, dtype=torch.bfloat16, grad=True) for shape in shapes]
    products = {"aten.addmm.out" if biased else "aten.mm.out", "aten.mm.default"}
    assert products == {
        x for x in left(check(function, *args, tolerance=3e-2)) if "aten._" not in x
    }
    loss = compiled(function)(*args)[1]
    with Watch():
        loss.backward()
    assert sorted(set(strides)) == [24, 40]
    assert sizes == {5, 16, 24, 32}


@pytest.mark.parametrize("sizes", [(9, 11, 13), (16, 11, 16), (17, 16, 17)])
def test_the_parts_of_an_aligned_product_add_up_exactly(sizes):
    rows, terms, columns = sizes
    shapes = (rows, terms), (terms, columns), (rows, columns)
    a, b, full = (torch.randint(-3, 4, shape, device=DEVICE).half() for shape in shapes)
    for x, y in itertools.product((a, a.t().contiguous().t()), (b, b.t().contiguous().t())):
        for bias in (None, full, full[0], full[:, :1]):
            room = torch.full((rows, 24), torch.nan, dtype=torch.half, device=DEVICE)
            out = alignment.aligned_product(room[:, :columns], x, y, bias)
            assert torch.equal(out, a @ b + (0 if bias is None else bias))
            assert room[:, columns:].isnan().all()


@pytest.mark.parametrize(("dtype", "name"), [(torch.half, "fp16"), (torch.bfloat16, "bf16")])
def test_a_product_is_rounded_once_if_pytorch_is_told_to(dtype, name):
    a, b = torch.zeros(8, 10, dtype=dtype, device=DEVICE), torch.ones(10, 8, device=DEVICE)
    a[:, 0], a[:, 8], a[:, 9] = -4096, 4096, 1
    setting = f"allow_{name}_reduced_precision_reduction"
    setattr(torch.backends.cuda.matmul, setting, False)
    try:
        assert (alignment.aligned_product(a.new_empty(8, 8), a, b.to(dtype)) == 1).all()
    finally:
        setattr(torch.backends.cuda.matmul, setting, True)


def test_cublas_is_given_gpt_2s_last_products_in_aligned_parts():
    def head(x, weight):
        logits = x @ weight.t()
        grad = logits.softmax(1)
        return logits, grad @ weight, grad.t() @ x

    with FakeTensorMode(), torch.device("cuda"):
        args = [torch.empty(rows, 768, dtype=torch.bfloat16) for rows in (8192, 50257)]
        module = make_fx(head)(*args)
        alignment.align_products(module.graph)
        module.recompile()
        traced = make_fx(module)(*args)
        layouts = [[(x.shape, x.stride()) for x in each(*args)] for each in (module, head)]
    assert layouts[0] == layouts[1]
    products = [node for node in traced.graph.nodes if "mm." in str(node.target)]
    matrices = [[x.meta["val"] for x in (*node.args[-2:], node)] for node in products]
    large = [each for each in matrices if all(min(x.shape) > 1 for x in each)]
    assert (len(large), len(matrices)) == (3, 6)
    for x in itertools.chain(*large):
        assert not any(each % 8 for each in (*x.shape, max(x.stride()), x.storage_offset()))


@needs_gpu
def test_a_scalar_on_the_cpu_joins_a_kernel_on_the_gpu():
    def function(x, gain):
        return x + 1, x * (gain + 1) - 1, gain.cumprod(0) + gain

    for gain in (2.0, 3.0):
        explanation = check(function, randn(9), torch.tensor(gain))
    assert len(kernels(explanation)) == 1
    assert left(explanation) == {"aten.cumprod.default", "aten.add.Tensor"}


def test_an_intermediate_is_freed_after_its_last_use():
    from torch.multiprocessing.reductions import StorageWeakRef

    seen, alive = [], []

    @torch.library.custom_op("kcd_tests::watch", mutates_args=())
    def watch(x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(not each.expired() for each in seen))
        seen.append(StorageWeakRef(x.untyped_storage()))
        return x.clone()

    watch.register_fake(torch.empty_like)
    compiled(lambda x: watch(watch(watch(x + 1) + 1) + 1))(randn(9))
    assert alive == [0, 0, 0]


def test_explain_refuses_what_kcd_did_not_compile():
    with pytest.raises(kcd.Error, match="ran no graph"):
        kcd.torch.explain(torch.sin, randn(3))
