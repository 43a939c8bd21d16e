"""kcd.torch.scaled_dot_product_attention, beside PyTorch's own in float64."""

import math

import kcd
import pytest
import torch
from kcd.torch import scaled_dot_product_attention as sdpa
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

from tests.gpu.torch_support import (
    DEVICE,
    assert_right,
    causal,
    compiled,
    inputs,
    randn,
    with_gradients,
)

pytest_plugins = ["tests.gpu.torch_support", "tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("requests")

L, S = 37, 50


def pytorchs(*args, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **options)


def operands(q=(2, 4), k=None, v=None, queries=L, keys=S):
    """In float32, with these leading dimensions."""
    k = q if k is None else k
    shapes = (*q, queries, 16), (*k, keys, 16), (*(k if v is None else v), keys, 32)
    return [randn(*shape, grad=True) for shape in shapes]


def mask_of(shape, dtype):
    return randn(*shape) > -0.5 if dtype is torch.bool else randn(*shape, grad=True)


def check(*tensors, function=sdpa, **options):
    leaves = [x for x in tensors if x.requires_grad]
    exact = pytorchs(*(x.double() if x.is_floating_point() else x for x in tensors), **options)
    found = with_gradients([function(*tensors, **options)], leaves)
    assert_close(found, with_gradients([exact.float()], leaves), rtol=1e-4, atol=1e-4)
    return found


@pytest.mark.parametrize(
    "leading",
    [
        [()],
        [(3,)],
        [(2, 4)],
        [(2, 3, 2)],
        [(2, 4), (1, 4)],
        [(1, 4), (2, 4)],
        [(2, 4), (2, 1)],
        [(2, 1), (2, 4)],
        [(2, 4), (2, 1), (4,)],
        [(), (3, 1, 2), (2, 1)],
    ],
    ids=str,
)
def test_leading_dimensions_broadcast(leading):
    check(*operands(*leading))


@pytest.mark.parametrize(
    "leading", [[(2, 6), (2, 2)], [(6,), (3,)], [(2, 6), (1, 2), (2, 3)]], ids=str
)
def test_heads_may_share_keys_and_values(leading):
    check(*operands(*leading), enable_gqa=True)


@pytest.mark.parametrize(("queries", "keys"), [(L, S), (S, L), (1, S)])
def test_the_causal_mask_starts_at_the_top_left(queries, keys):
    check(*operands(queries=queries, keys=keys), is_causal=True, scale=0.4)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ((2, 4), (2, 4, L, S)),
        ((2, 4), (2, 1, 1, S)),
        ((2, 4), (1, 4, L, S)),
        ((2, 4), (4, 1, S)),
        ((2, 4), (L, S)),
        ((2, 4), (S,)),
        ((2, 4), (L, 1)),
        ((2, 4), (1, 1)),
        ((3,), (3, L, S)),
        ((2, 3, 2), (3, 1, L, S)),
        ((2, 3, 2), (2, 1, 1, L, S)),
        ((2, 3, 2), (1, 1, 2, L, S)),
    ],
    ids=str,
)
def test_a_mask_broadcasts_and_a_float_one_gets_its_gradient(leading, shape, dtype):
    check(*operands(leading), mask_of(shape, dtype))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_a_mask_may_come_expanded(dtype):
    check(*operands(), mask_of((2, 1, 1, S), dtype).expand(2, 4, L, S))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_a_query_that_sees_no_key_gives_zeros(dtype):
    mask = mask_of((L, S), torch.bool)
    mask[5] = False
    out, *_ = check(*operands(), mask if dtype is torch.bool else torch.where(mask, 0, -math.inf))
    assert not out[:, :, 5].any()


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}, {"q": (0, 4)}], ids=str)
def test_tensors_may_be_empty(sizes):
    tensors = [x.detach() for x in operands(**sizes)]
    assert_close(sdpa(*tensors), torch.zeros(*tensors[0].shape[:3], 32, device=DEVICE))


@pytest.mark.parametrize(("make", "shift"), [(causal_upper_left, 0), (causal_lower_right, 50)])
def test_pytorchs_causal_biases_are_read_by_their_meaning(make, shift):
    q, k, v = inputs(100, 150)
    out = sdpa(q, k, v, make(100, 150))
    assert_right(out, q, k, v, mask_mod=lambda b, h, i, j: i + shift >= j)
    with pytest.raises(kcd.Error, match="made for 100 queries and 120 keys"):
        sdpa(q, k, v, make(100, 120))


def test_mods_and_dropout_go_with_each_kind_of_mask(seeds):
    q, k, v = inputs()
    keep, bias = randn(2, 1, 1, 150) > -1, randn(150, 150, dtype=q.dtype, grad=True)

    def capped(score, b, h, i, j):
        return 2 * torch.tanh(score / 2)

    def near(b, h, i, j):
        return (i - j).abs() < 70

    given = {"dropout_p": 0.25, "score_mod": capped, "mask_mod": near}
    for options, score_mod, mask_mod, learned in [
        ({"is_causal": True}, capped, lambda b, h, i, j: near(b, h, i, j) & (i >= j), []),
        (
            {"attn_mask": keep},
            capped,
            lambda b, h, i, j: near(b, h, i, j) & keep[:, 0, 0][b, j],
            [],
        ),
        (
            {"attn_mask": bias},
            lambda s, b, h, i, j: capped(s, b, h, i, j) + bias[i, j],
            near,
            [bias],
        ),
    ]:
        out = sdpa(q, k, v, **options, **given)
        assert_right(out, q, k, v, score_mod, mask_mod, None, learned, (seeds[-1], 0.25))


def test_mods_count_through_all_dimensions_before_the_heads():
    (q, k, v), table = operands((2, 3, 2)), randn(6, 2, S)
    out = sdpa(q, k, v, score_mod=lambda score, b, h, i, j: score + table[b, h, j])
    exact = pytorchs(q.double(), k.double(), v.double(), table.double().view(2, 3, 2, 1, S))
    assert_close(out, exact.float(), rtol=1e-4, atol=1e-4)


def test_autocast_casts_the_inputs_and_the_mask():
    (q, k, v), mask = inputs(grad=False), randn(150, 150)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = sdpa(q.float(), k, v.float(), mask)
    assert_close(out, sdpa(q, k, v, mask.bfloat16()), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_new_lengths_and_batches_compile_nothing(dtype, requests):
    for batch, rows, queries, keys in [(1, 1, L, S), (3, 3, 60, 41), (2, 1, 33, 33)]:
        tensors = operands((batch, 4), queries=queries, keys=keys)
        check(*tensors, mask_of((rows, 1, queries, keys), dtype))
    assert len(requests) == 2


@pytest.mark.parametrize(
    ("make", "options", "cure"),
    [
        (lambda: randn(3, 16), {}, "at least two dimensions"),
        (lambda: operands((2, 4), (2, 2)), {}, "pass enable_gqa=True"),
        (lambda: operands((2, 4), (3, 4)), {}, "broadcast"),
        (lambda: operands((2, 4), (2, 3)), {"enable_gqa": True}, "a multiple of key's"),
        (lambda: operands((2, 1), (2, 4)), {"enable_gqa": True}, "a multiple of key's"),
        (lambda: [*operands()[:2], randn(2, 4, 9, 32)], {}, "the same length"),
        (lambda: [randn(2, 4, L, 8), *operands()[1:]], {}, "head dim 8 but key has 16"),
        (lambda: [randn(2, 4, L, 16).half(), *operands()[1:]], {}, "to one dtype"),
        (lambda: [*operands(), randn(L, S).int()], {}, "convert it to bool, float32"),
        (lambda: [*operands(), randn(L, S + 1)], {}, "broadcast to the scores'"),
        (lambda: [*operands(), randn(3, 2, 4, L, S)], {}, "broadcast to the scores'"),
        (lambda: [*operands(), randn(L, S)], {"is_causal": True}, "cannot go with is_causal"),
        (operands, {"dropout_p": 1.5}, "from 0 to 1"),
    ],
)
def test_what_pytorch_refuses_is_a_runtime_error_with_the_cure(make, options, cure):
    with pytest.raises(RuntimeError):
        pytorchs(*make(), **options)
    with pytest.raises(RuntimeError, match=cure):
        sdpa(*make(), **options)


def test_nested_tensors_and_a_mask_on_another_device_are_refused():
    nested = torch.nested.nested_tensor([randn(5, 2, 16), randn(7, 2, 16)], layout=torch.jagged)
    with pytest.raises(kcd.Error, match="no nested tensor; pad it"):
        sdpa(*[nested.transpose(1, 2)] * 3)
    with pytest.raises(kcd.Error, match="attn_mask is on meta; move it"):
        sdpa(*operands(), torch.ones(L, S, device="meta"))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_it_compiles_whole_with_dynamic_shapes(dtype, requests):
    fast = compiled(sdpa, dynamic=True)
    for batch, queries, keys in [(3, L, S), (5, 60, 41)]:
        tensors = operands((batch, 4), (batch, 2), queries=queries, keys=keys)
        check(*tensors, mask_of((batch, 1, queries, keys), dtype), function=fast, enable_gqa=True)
    assert len(requests) == 2


def test_broadcasting_compiles_whole():
    check(*operands((2, 3, 2), (3, 1)), randn(3, 1, 1, S, grad=True), function=compiled(sdpa))
    check(*operands((3,)), randn(L, S) > 0, function=compiled(sdpa))


def test_it_runs_under_kcds_backend(backend, seeds):
    q, k, v = inputs()
    out = compiled(sdpa, backend="kcd")(q, k, v, None, 0.25, True)
    assert_right(out, q, k, v, None, causal, dropout=(seeds[0], 0.25))
