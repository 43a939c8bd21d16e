"""torch.compile(backend="kcd") rounds and promotes as eager does."""

import pytest
import torch
from torch.nn import functional as F

from tests.gpu.backend_support import assert_same, check, compiled, kernels, left, with_gradients
from tests.gpu.torch_support import DEVICE, randn

pytest_plugins = ["tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("backend")

each_16_bit_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def tensor(numbers, dtype):
    return torch.tensor(numbers, dtype=dtype, device=DEVICE)


@each_16_bit_dtype
def test_a_value_over_its_own_largest_magnitude_is_1(dtype):
    def function(x):
        y = x * 0.3
        return torch.acos(y / y.abs().amax(-1, keepdim=True))

    assert compiled(function)(tensor([[3, 3]], dtype)).tolist() == [[0, 0]]


def test_a_value_that_is_written_twice_is_the_same_number():
    def function(x):
        e = torch.exp(x / 0.3 - (x / 0.3).amax(-1, keepdim=True))
        return e / e.sum(-1)

    assert compiled(function)(tensor([[20224, 0]], torch.bfloat16)).tolist() == [[1, 0]]


AT_MOST_ONE = {
    "amax": lambda z, dim: (z - z.clone().amax(dim, True)).exp(),
    "amin": lambda z, dim: (z - z.amin(dim, True) + 1).rsqrt(),
    "wide": lambda z, dim: (z - z.float().amax(dim, True)).exp(),
    "logsumexp": lambda z, dim: (z - z.logsumexp(dim, True)).exp(),
    "log_softmax": lambda z, dim: z.log_softmax(dim).exp(),
}


@pytest.mark.parametrize("name", AT_MOST_ONE)
@pytest.mark.parametrize(("dim", "grad"), [(0, False), (0, True), (1, True)])
def test_no_16_bit_value_passes_a_bound_of_its_own_row(name, dim, grad):
    def function(x, y):
        product = x * y
        return AT_MOST_ONE[name](product * 1e4, dim), product

    x, y = (randn(64, 33, dtype=torch.bfloat16, grad=grad) for _ in range(2))
    (result, _), gradients = with_gradients(compiled(function), x, y)
    assert result.max() == 1
    assert all(each.abs().max() < 1e6 for each in gradients)


def test_a_log_softmax_is_the_same_number_stored_compared_or_multiplied():
    def function(x, weights, stored):
        logs = x.log_softmax(1)
        return logs * weights, logs == stored

    x, weights = randn(2, 512, 3, dtype=torch.bfloat16) * 9
    stored = compiled(lambda x: x.log_softmax(1))(x)
    product, is_equal = compiled(function)(x, weights, stored)
    assert torch.equal(product, stored * weights) and is_equal.all()
    is_best = compiled(lambda x: (logs := x.log_softmax(1)) == logs.amax(1, True))(x)
    assert torch.equal(is_best, x == x.amax(1, True))


@each_16_bit_dtype
def test_a_function_gives_the_same_number_in_every_kind_of_kernel(dtype):
    """kcd has shortcuts for a sigmoid or a quotient that is only stored in 16 bits."""

    def values(x, y):
        return x.sigmoid(), F.silu(x), F.gelu(x, approximate="tanh"), x / y, x.sin(), x.exp()

    def function(x, y, stored):
        pairs = zip(values(x, y), stored, strict=True)
        return [((mine != theirs).sum(0), (mine != theirs).sum(1)) for mine, theirs in pairs]

    x, y = randn(257, 509, dtype=dtype) * 3, randn(257, 1, dtype=dtype).exp()
    stored = compiled(values)(x, y)
    beside_a_fold = compiled(lambda x, y: (x / y, x.sum(1)))(x, y)[0]
    assert torch.equal(beside_a_fold, stored[3])
    assert not any(counts.any() for pair in compiled(function)(x, y, stored) for counts in pair)


def test_a_sum_that_is_written_twice_is_added_up_once():
    def function(x):
        return (x * 3).sum(1).sort()[0], (x * 3).sum(1, True).t() + 1

    codes = [each["code"] for each in kernels(check(function, randn(6, 40)))]
    assert "\n".join(codes).count("sum(") == 1


def test_the_backward_pass_does_not_add_up_a_row_again():
    def function(x):
        return (x - x.mean(1, True)).sin() * x.detach().sum(1, True)

    # PyTorch's partitioner would do so only for short rows.
    explanation = check(function, randn(40, 3, grad=True))
    codes = "\n".join(each["code"] for each in kernels(explanation, "backward"))
    # The one fold is the gradient of the mean.
    assert (codes.count("sum("), codes.count("mean(")) == (1, 0)


@each_16_bit_dtype
def test_16_bit_arithmetic_has_eagers_bits(dtype):
    def function(x, y, wide, whole, scalar):
        chain = ((x * y + x) * 0.3 - y + 0.1) * 1.7
        with_numbers = x + 0.1, 0.7 - x, x * 0.3, x + 257, x < 0.3, x.clamp(-0.3, 0.3) * y
        with_scalar = x + scalar, scalar - x, x * scalar, scalar * x, scalar / x, x >= scalar
        with_others = whole - x, whole * x, whole == x * 256, x + wide, x / y, x.maximum(whole)
        return chain, with_numbers, with_scalar, with_others, (x * y).float(), wide.to(dtype) * y

    whole = torch.arange(2000, 2400, device=DEVICE)
    args = *randn(2, 400, dtype=dtype), randn(400), whole, tensor(0.3, torch.float64)
    assert left(check(function, *args, tolerance=0)) == set()


def test_operands_are_rounded_to_their_common_dtype_first():
    def function(whole, x, tenth, scalar):
        return whole - x, tenth + scalar

    x, tenth = tensor([[256], [0.1]], torch.bfloat16)
    results = compiled(function)(tensor([257], torch.int64), x, tenth, tensor(-0.1, torch.float64))
    assert [each.item() for each in results] == [0, 0]


def test_a_large_0_d_factor_does_not_overflow_float16():
    x, factor = randn(9, dtype=torch.half) / 1000, torch.tensor(2.0**17)
    check(lambda x, factor: x * factor, x, factor, tolerance=1e-3)


def test_a_16_bit_remainder_rounds_its_number_as_eager_does():
    x = randn(9, dtype=torch.bfloat16) * 50
    check(lambda x: (x % 6.283, x.fmod(0.1), torch.remainder(257, x)), x, tolerance=0)


@pytest.fixture
def default_dtype():
    yield torch.set_default_dtype
    torch.set_default_dtype(torch.float32)


def test_the_default_dtype_is_followed_when_it_changes(default_dtype):
    def function(x):
        return x / 3, x * 0.1, x.sqrt(), x.logsumexp(0), x > 16777216.5, x / x.flip(0)

    fast, x = compiled(function), tensor([1, 7, 16777217], torch.int64)
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        default_dtype(dtype)
        actual = fast(x)
        assert_same(actual, function(x))
        assert actual[0].dtype == dtype
        assert actual[4][2] == (dtype == torch.float64)


def test_autocast_chooses_each_operators_dtype_as_in_eager():
    def function(x):
        return x.prod(1), x.sum(1), x.exp(), x.softmax(1), F.layer_norm(x, [5]), x * x

    fast, x = compiled(function), randn(4, 5, dtype=torch.bfloat16)
    for enabled in (True, False):
        with torch.autocast(DEVICE, torch.bfloat16, enabled):
            actual = fast(x)
            assert_same(actual, function(x), rtol=1.6e-2, atol=1e-5)
        assert actual[0].dtype == (torch.float32 if enabled else torch.bfloat16)


def test_integers_take_the_parameters_that_fit_them_as_in_eager():
    def function(x):
        bounded = F.hardtanh(x, -2.7, 100.2), F.threshold(x, 1.5, -3.5), x.clamp(-128, 2.5)
        return bounded, x.add(x, alpha=-3), x.masked_fill(x > 0, -128), x.logsumexp(0)

    check(function, tensor([-100, -2, 1, 2, 3, 127], torch.int8))


DO_NOT_FIT = {
    "hardtanh": lambda x: F.hardtanh(x, -1, 300),
    "hardtanh of floats": lambda x: F.hardtanh(x, -300.5, 1.0),
    "hardtanh of uint8": lambda x: F.hardtanh(x.byte(), -1, 1),
    "threshold": lambda x: F.threshold(x, 300, 1),
    "threshold's value": lambda x: F.threshold(x, 1, 300),
    "clamp": lambda x: x.clamp(-300, 1),
    "add": lambda x: torch.add(x, x, alpha=1.5),
    "sub": lambda x: torch.sub(x, 1, alpha=2.0),
    "a large alpha": lambda x: torch.add(x, x, alpha=300),
    "addcmul": lambda x: torch.addcmul(x, x, x, value=300),
    "masked_fill": lambda x: x.masked_fill(x > 1, 300),
    "full_like": lambda x: torch.full_like(x, 300),
    "float16": lambda x: x.half().masked_fill(x > 1, 1e6),
}


@pytest.mark.parametrize("name", DO_NOT_FIT)
def test_a_parameter_that_does_not_fit_never_wraps(name):
    function, x = DO_NOT_FIT[name], tensor([1, 2, 100], torch.int8)
    try:
        expected = function(x)
    except RuntimeError:
        with pytest.raises(RuntimeError, match=r"overflow|negative|alpha|cannot be"):
            compiled(function)(x)
    else:
        # Some versions and devices saturate a bound, or compare with it as it is.
        assert name.startswith(("hardtanh", "clamp")) or (DEVICE == "cuda" and name != "add")
        assert_same(compiled(function)(x), expected)


@pytest.mark.skipif(DEVICE == "cuda", reason="eager's kernel for a GPU does not check it")
def test_a_parameter_that_is_known_only_at_launch_is_checked_too():
    fast = compiled(lambda x, most: F.threshold(x, most, 0) + x.clamp(max=most), dynamic=True)
    x = tensor([1, 9], torch.int8)
    assert fast(x, 5).tolist() == [1, 14]
    with pytest.raises(RuntimeError, match="overflow"):
        fast(x, 300)
