"""kcd.fuse at the ends of each dtype, and under the settings that change eager's dtypes."""

import contextlib
import math
import warnings

import kcd
import pytest
import torch
from kcd._tracing import fusion
from torch.nn import functional

from tests.gpu.torch_support import DEVICE, randn

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")

NARROW = [torch.float16, torch.bfloat16]


def check(function, *args, **tolerances):
    actual, expected = kcd.fuse(function)(*args), function(*args)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def on_device(values, dtype):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int64])
def test_logsumexp_takes_integers_as_floats(dtype):
    x = torch.tensor([[1, 2], [0, 0], [127, -128], [2**63 - 1, -(2**63)]], device=DEVICE).to(dtype)
    check(lambda x: x.logsumexp(1), x)


def test_a_standard_deviation_is_finite_where_the_variance_is_not():
    x = on_device([[1e30, -1e30, 3e30], [1e-30, -1e-30, 3e-30]], torch.float32)
    want = on_device([2e30, 2e-30], torch.float32)
    torch.testing.assert_close(kcd.fuse(lambda x: x.std(1))(x), want, rtol=1e-6, atol=0)


LAYERS = {
    "softmax": lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)),
    "spread": lambda x: (x.var(1), x.std(1), x.mean(1), x.prod(1)),
    "norms": lambda x: (functional.layer_norm(x, [4]), functional.rms_norm(x, [4], eps=1e-6)),
}


@pytest.mark.parametrize("dtype", [*NARROW, torch.float32, torch.float64])
@pytest.mark.parametrize("name", LAYERS)
def test_a_reduction_is_finite_and_not_zero_wherever_eager_is_rightly_so(name, dtype):
    limits = torch.finfo(dtype)
    exponents = range(round(math.log2(limits.tiny)), math.frexp(limits.max)[1] - 2)
    rows = [[1, -1, 3, 0.5], [1.1] * 4, [-3, -3, -3, 0], [3, 0, 0, 0]]
    x = on_device([[2.0**n * each for each in row] for n in exponents for row in rows], dtype)
    results = kcd.fuse(LAYERS[name])(x), LAYERS[name](x), LAYERS[name](x.double())
    for mine, eagers, precise in zip(*results, strict=True):
        assert mine.dtype == eagers.dtype
        assert mine[eagers.isfinite()].isfinite().all()
        # Eager itself can give 0 or an infinity for want of range, and kcd need not.
        close = {"rtol": max(8 * limits.eps, 1e-5), "atol": 0}
        right = torch.isclose(eagers.double(), precise, **close) & (precise.abs() > limits.tiny)
        assert right.any() and (mine[right] != 0).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_layer_norm_of_equal_elements_is_zero_however_large_they_are(dtype):
    x = on_device([1000.1, 1.1e20, torch.finfo(dtype).max], dtype)[:, None].repeat(1, 1000)
    assert kcd.fuse(lambda x: functional.layer_norm(x, [1000]))(x).count_nonzero() == 0


def test_a_layer_keeps_its_inside_wide_among_values_that_are_rounded():
    x = (randn(8, 64) * 1000).half()

    def function(x):
        y = x * 0.3
        return torch.where(y > 0, functional.rms_norm(y, [64]), functional.layer_norm(y, [64]))

    check(function, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_a_number_over_a_tensor_is_rounded_twice_as_in_eager(dtype):
    x = torch.arange(1, 200, device=DEVICE).to(dtype)
    check(lambda x: (41 / x, (49 / x).floor(), 123 / x >= 3), x, rtol=0, atol=0)


def test_addcmul_overflows_only_where_eager_does():
    x, y = on_device([-3e38, 1, 0], torch.float32), on_device([2e19, 3, 1e10], torch.float32)
    actual = kcd.fuse(lambda x, y: (x.addcmul(y, y), x.addcmul(y / 4, y, value=4)))(x, y)
    want = x.double().addcmul(y.double(), y.double()).float()
    torch.testing.assert_close(actual, (want, want))
    check(lambda x: x.addcmul(x, x, value=0.001), on_device([300, 1000], torch.float16))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_float8_overflows_as_in_this_version_of_pytorch(dtype):
    x = on_device([1.1, 448, 464, 464.1, 1e3, 7e4, math.inf, math.nan], torch.float32)
    check(lambda x: (x.to(dtype).float(), (-x).double().to(dtype).float()), x, rtol=0, atol=0)


def test_a_dot_product_has_the_dtype_of_its_rows():
    # Eager takes integers on the CPU alone.
    left, right = on_device([[100, 100], [1, 2]], torch.int8)
    torch.testing.assert_close(kcd.fuse(torch.dot)(left, right).cpu(), left.cpu().dot(right.cpu()))
    check(torch.dot, on_device([300, 300], torch.float16), on_device([300, -299], torch.float16))


@pytest.mark.parametrize("dtype", NARROW)
def test_an_operand_of_another_kind_is_rounded_where_this_device_rounds_it(dtype):
    x, exact = on_device([0.1, 0.7, 2048], dtype), {"rtol": 0, "atol": 0}
    i, z = on_device([0, 1, 2049], torch.int64), on_device(-0.1, torch.float64)
    check(lambda x, i, z: (i - x, x + z, z + x), x, i, z, **exact)
    check(lambda x: (x - 0.7, 0.1 - x, x + 2049, torch.sub(x, 0.7)), x, **exact)
    check(lambda x, z: (x + z, x - z * 7), x, z.cpu(), **exact)
    assert kcd.fuse(lambda x, z: x + z)(x, z)[0] == 0


def test_a_reduced_factor_may_be_too_large_for_the_tensor_that_it_scales():
    x, y = on_device([0.001, 0.002], torch.float16), on_device([1e5, 1], torch.float32)
    actual = kcd.fuse(lambda x, y: (x * y.amax(), x * 1e7 / y.amax()))(x, y)
    torch.testing.assert_close(actual, ((x.float() * 1e5).half(), (x.float() * 100).half()))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's eager differs between versions")
@pytest.mark.parametrize("dtype", NARROW)
def test_the_limit_of_threshold_is_not_rounded_on_the_cpu(dtype):
    x = on_device([0.1, 0.3], dtype)
    check(lambda x: [functional.threshold(x, limit, 5) for limit in (0.1, 0.3)], x)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def from_integers(i, z):
    made = i / 3, i * 0.1, 0.1 - i, i.sqrt(), torch.atan2(i, z), z / 3, torch.where(i > 2, 0.1, 2)
    return *made, i > 16777216.5, torch.clamp(i, max=2.5), i.logsumexp(0), i.sum() / 7, i // 2


def test_the_default_dtype_is_followed_at_each_call():
    fused, pure = kcd.fuse(from_integers), kcd.fuse(lambda i: i / 3)
    i, z = on_device([1, 3, 16777217], torch.int64), on_device(7, torch.int32)
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float32):
        with default_dtype(dtype):
            close = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 0}
            torch.testing.assert_close(fused(i, z), from_integers(i, z), **close)
            torch.testing.assert_close(pure(i), i / 3, **close)


def under_autocast(x, w):
    folds = x.prod(-1), x.sum(-1), x.mean(-1), x.logsumexp(-1), torch.softmax(x, -1)
    layers = functional.layer_norm(x, [8]), functional.softplus(x), functional.silu(x)
    return *folds, *layers, x.exp(), x**2, x.square(), 2 / x, 2**x, torch.atan2(x, w), x * w


@pytest.mark.parametrize("dtype", NARROW)
def test_autocast_is_followed_at_each_call(dtype):
    fused, pure = kcd.fuse(under_autocast), kcd.fuse(lambda x: x.prod())
    x, w = randn(4, 8, dtype=dtype), randn(8)
    for enabled in (False, True, False):
        with torch.autocast(DEVICE, dtype, enabled):
            results = zip((*fused(x, w), pure(x)), (*under_autocast(x, w), x.prod()), strict=True)
            for mine, eagers in results:
                error = 8 * torch.finfo(eagers.dtype).eps
                torch.testing.assert_close(mine, eagers, rtol=error, atol=error)
            assert pure(x).dtype == (torch.float32 if enabled else dtype)
            check(lambda a, b: a @ b, w, w.flip(0))


def test_autocast_is_followed_where_a_function_itself_turns_it_on_or_off():
    def function(x, enabled):
        with torch.autocast(DEVICE, torch.bfloat16, enabled):
            inner = x.prod()
        return inner, x.prod()

    for enabled in (False, True):
        with torch.autocast(DEVICE, torch.bfloat16, not enabled):
            check(function, on_device([1.5, 3], torch.bfloat16), enabled)


def test_a_gpus_autocast_is_traced_as_pytorch_applies_it():
    """Its lists are longer than the CPU's. Neither side needs a GPU to give its dtypes."""
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode() as mode:
        x, w = torch.empty(4, 8, dtype=torch.half, device="cuda"), torch.empty(8, device="cuda")
    trace = fusion.Fusion(x.device)
    torch.set_autocast_enabled("cuda", True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*CUDA is not available")
            traced = [each.dtype for each in trace.call(under_autocast, (x, w), {})]
        with mode:
            expected = [each.dtype for each in under_autocast(x, w)]
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert traced == expected
    assert expected.count(torch.float32) > 10 and torch.float16 in expected
