"""kcd.torch.flash_attn_func, beside float64 with FlashAttention 2's documented conventions."""

import inspect

import kcd
import pytest
import torch
from kcd.torch import flash_attn_func, scaled_dot_product_attention

from tests.gpu.torch_support import DEVICE, assert_right, compiled, randn

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")


def operands(queries=100, keys=150, batch=2, grad=True):
    shapes = (queries, 4), (keys, 2), (keys, 2)
    return [randn(batch, *shape, 64, dtype=torch.bfloat16, grad=grad) for shape in shapes]


def check(tensors, options, score_mod=None, mask_mod=None, function=flash_attn_func, **rest):
    """`options` are the function's, and the mods say what they should mean."""
    q, k, v = (x.transpose(1, 2).detach().requires_grad_(x.requires_grad) for x in tensors)
    out = function(*(x.transpose(1, 2) for x in (q, k, v)), **options)
    assert_right(out.transpose(1, 2), q, k, v, score_mod, mask_mod, **rest)


def test_it_has_flash_attentions_parameters_in_their_order():
    parameters = inspect.signature(flash_attn_func).parameters.values()
    assert [(each.name, each.default) for each in parameters][3:11] == [
        ("dropout_p", 0.0),
        ("softmax_scale", None),
        ("causal", False),
        ("window_size", (-1, -1)),
        ("softcap", 0.0),
        ("alibi_slopes", None),
        ("deterministic", False),
        ("return_attn_probs", False),
    ]


def test_it_takes_lengths_before_heads_and_a_scale():
    check(operands(), {"softmax_scale": 0.2}, scale=0.2)


@pytest.mark.parametrize(
    "seen", [[[1, 1, 1, 1, 0], [1, 1, 1, 1, 1]], [[0, 0], [0, 0], [0, 0], [1, 0], [1, 1]]]
)
def test_the_causal_mask_ends_at_the_bottom_right(seen):
    queries, keys = len(seen), len(seen[0])
    q, k, _ = operands(queries, keys, grad=False)
    v = torch.eye(keys, 64, dtype=q.dtype, device=DEVICE)[:, None].repeat(2, 1, 2, 1)
    weights = flash_attn_func(q, k, v, causal=True)[1, :, 3, :keys]
    assert (weights != 0).int().tolist() == seen


@pytest.mark.parametrize(("queries", "keys"), [(100, 150), (150, 100), (1, 150)])
@pytest.mark.parametrize(
    ("options", "left", "right"),
    [
        ({"causal": True}, 999, 0),
        ({"window_size": (20, 7)}, 20, 7),
        ({"window_size": [0, -1]}, 0, 999),
        ({"window_size": (30, 9), "causal": True}, 30, 0),
        ({"window_size": (2**63, 3)}, 999, 3),
    ],
    ids=str,
)
def test_a_window_is_inclusive_and_ends_at_the_bottom_right(queries, keys, options, left, right):
    def window(b, h, i, j):
        return (j >= i + keys - queries - left) & (j <= i + keys - queries + right)

    check(operands(queries, keys), options, mask_mod=window)


@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=str)
def test_the_score_mod_comes_before_the_soft_cap_and_that_before_alibi(shape):
    slopes = (randn(*shape).abs() / 20).requires_grad_()

    def meant(score, b, h, i, j):
        slope = slopes[h] if len(shape) == 1 else slopes[b, h]
        return 3 * torch.tanh(2 * score / 3) - slope * (i + 50 - j).abs()

    options = {"softcap": 3.0, "alibi_slopes": slopes, "score_mod": lambda score, *_: 2 * score}
    check(operands(), options, meant, learned=[slopes])


def test_a_mask_mod_sees_plain_positions_and_goes_with_dropout(seeds):
    q, k, v = (x.transpose(1, 2) for x in operands())
    given = [x.transpose(1, 2) for x in (q, k, v)]
    out = flash_attn_func(*given, 0.25, causal=True, mask_mod=lambda b, h, i, j: j >= i // 2)

    def meant(b, h, i, j):
        return (j >= i // 2) & (j <= i + 50)

    assert_right(out.transpose(1, 2), q, k, v, None, meant, dropout=(seeds[0], 0.25))


def test_deterministic_reaches_the_backward_kernel_or_is_refused(requests):
    check(operands(), {"deterministic": True})
    assert [each["attention"].get("deterministic") for each in requests].count(True) == 1
    out = flash_attn_func(*operands(), alibi_slopes=randn(4, grad=True), deterministic=True)
    with pytest.raises(kcd.Error, match="detach it, or pass deterministic=False"):
        out.sum().backward()


def test_autocast_changes_no_dtype():
    with torch.autocast(DEVICE, torch.float16):
        assert flash_attn_func(*operands(grad=False)).dtype == torch.bfloat16


@pytest.mark.parametrize("dynamic", ["eager", None, True])
def test_new_lengths_and_batches_compile_no_kernel(dynamic, requests):
    function = flash_attn_func if dynamic == "eager" else compiled(flash_attn_func, dynamic=dynamic)
    slopes = randn(4).abs() / 20
    options = {"causal": True, "window_size": (40, -1), "softcap": 5.0, "alibi_slopes": slopes}
    for queries, keys, batch in [(100, 100, 3), (90, 150, 5), (130, 70, 6)]:

        def bias(score, b, h, i, j, shift=keys - queries):
            return 5 * torch.tanh(score / 5) - slopes[h] * (i + shift - j).abs()

        def window(b, h, i, j, shift=keys - queries):
            return (j <= i + shift) & (j >= i + shift - 40)

        check(operands(queries, keys, batch), options, bias, window, function)
    assert len(requests) == 2


@pytest.mark.parametrize(
    ("change", "cure"),
    [
        (lambda: {"q": randn(100, 4, 64)}, r"make each \[batch, length, heads, head dim\]"),
        (lambda: {"q": randn(2, 100, 3, 64)}, "q a multiple of those heads"),
        (lambda: {"q": randn(3, 100, 4, 64)}, "with one batch"),
        (lambda: {"v": randn(2, 9, 2, 64)}, "the same length"),
        (lambda: {"v": randn(2, 150, 2, 64)}, "to one dtype"),
        (lambda: {"window_size": (1, 2, 3)}, r"give \(left, right\)"),
        (lambda: {"alibi_slopes": randn(2)}, r"make it \[4\] or \[2, 4\]"),
        (lambda: {"alibi_slopes": randn(4).half()}, "convert it with"),
        (lambda: {"return_attn_probs": True}, "pass return_softmax_lse=True"),
    ],
)
def test_a_bad_argument_is_a_runtime_error_with_the_cure(change, cure):
    with pytest.raises(RuntimeError, match=cure):
        flash_attn_func(**dict(zip("qkv", operands(), strict=True)) | change())


def test_the_daemon_compiles_what_both_functions_ask_for(package, requests):
    """The stand-in reads a mod as Python, and would accept more than the daemon does."""
    tensors = operands()
    flash_attn_func(*tensors, 0.1, None, True, (9, 0), 5.0, randn(4), True).sum().backward()
    for mask in (randn(1, 1, 100, 150) > 0, randn(2, 4, 1, 150, grad=True)):
        given = (x.transpose(1, 2) for x in tensors)
        scaled_dot_product_attention(*given, mask, enable_gqa=True).sum().backward()
    assert len(requests) == 6
    for request in requests:
        assert package.compile({"target": "sm_90a"} | request).artifact
