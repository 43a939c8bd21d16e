"""What kcd.torch refuses, and how it says so."""

import functools
import math
import re

import kcd
import pytest
import torch
from kcd.torch import AuxRequest, and_masks, create_block_mask, flex_attention

from tests.gpu.torch_support import DEVICE, causal, inputs, randn

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")

TABLE = randn(4, 2000)
PAIR = torch.ones(150, 2, dtype=torch.int64, device=DEVICE)
ELSEWHERE = torch.ones(4, device="meta")


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def assert_refused(message, function, call):
    with pytest.raises(kcd.Error) as caught:
        call()
    place = f"{__file__}, line {function.__code__.co_firstlineno}: "
    assert re.fullmatch(f"{re.escape(place)}.*{re.escape(message)}.*", str(caught.value))


@pytest.mark.parametrize(
    ("mod", "message"),
    [
        (lambda s, b, h, q, kv: s if q >= kv else -s, "use torch.where"),
        (lambda s, b, h, q, kv: s * (0 < q - kv < 9), "cannot branch on a traced value"),
        (lambda s, b, h, q, kv: s + math.exp(q), "use torch's functions instead of math's"),
        (lambda s, b, h, q, kv: s + [1, 2][h], "index a tensor instead of a list"),
        (lambda s, b, h, q, kv: torch.special.i0(s), "cannot trace `special_i0`"),
        (lambda s, b, h, q, kv: s.lgamma(), "cannot trace `lgamma`"),
        (lambda s, b, h, q, kv: s.add_(1), "use `add`, which is not in place"),
        (lambda s, b, h, q, kv: s.type("torch.IntTensor"), "use a dtype"),
        (lambda s, b, h, q, kv: s - s.amax(), "a mod sees no others"),
        (lambda s, b, h, q, kv: s + TABLE[h].sum(), "a row of 1 to 1024"),
        (lambda s, b, h, q, kv: s + TABLE[h, :3], "returns shape [3]"),
        (lambda s, b, h, q, kv: s + TABLE[h, q, kv], "3 indices are too many"),
        (lambda s, b, h, q, kv: s + TABLE[PAIR[q]], "cannot trace this index"),
        (lambda s, b, h, q, kv: s + ELSEWHERE[h], "tensor `ELSEWHERE` is on meta but the kernel"),
        (lambda s, b, h, q, kv: None, "returns None"),
        (lambda b, h, q, kv: q >= kv, "must take 5 arguments: (score, b, h, q_idx, kv_idx)"),
    ],
)
def test_a_bad_score_mod_gets_one_line_with_its_place_and_the_cure(mod, message, requests):
    assert_refused(message, mod, lambda: flex_attention(*inputs(), mod))
    assert requests == []


def test_a_mask_mod_with_five_parameters_is_named_even_inside_a_combination():
    def wrong(score, b, h, q, kv):
        return q >= kv

    for mod in (wrong, functools.partial(wrong), and_masks(causal, wrong)):
        build = functools.partial(create_block_mask, mod, None, None, 150, 150, DEVICE)
        assert_refused("must take 4 arguments: (b, h, q_idx, kv_idx)", wrong, build)


def test_a_custom_gradient_is_refused_rather_than_ignored():
    attend = functools.partial(flex_attention, *inputs(), lambda s, *_: Doubled.apply(s))
    assert_refused("use plain operations", Doubled.forward, attend)


def test_a_function_that_changes_only_the_gradient_is_refused_unless_pytorch_applies_it():
    def hidden(score, b, h, q_idx, kv_idx):
        return Reversed.apply(score) + slopes[h]

    def on_a_capture(score, b, h, q_idx, kv_idx):
        return score * Reversed.apply(slopes)[h]

    given, slopes = inputs(), torch.ones(2, device=DEVICE, requires_grad=True)
    assert_refused("use plain operations", hidden, lambda: flex_attention(*given, hidden))
    reversed_gradient, plain = (
        torch.autograd.grad(flex_attention(*given, mod).float().square().sum(), slopes)[0]
        for mod in (on_a_capture, lambda score, b, h, *_: score * slopes[h])
    )
    assert plain.abs().min() > 0
    torch.testing.assert_close(reversed_gradient, -plain)


def test_bad_arguments_are_value_errors_as_in_pytorch():
    q, k, v = inputs(heads=(4, 2))
    for arguments, options, message in [
        ((q[0], k, v), {}, "each needs four"),
        ((q, k, v), {}, "pass enable_gqa=True"),
        ((k, k, v), {"block_mask": TABLE}, "block_mask is a Tensor; use create_block_mask"),
        ((k, k, v), {"return_lse": True, "return_aux": AuxRequest()}, "not both"),
    ]:
        with pytest.raises(ValueError, match=message):
            flex_attention(*arguments, **options)


def test_attention_on_the_cpu_is_refused_and_a_mask_for_it_is_pytorchs(monkeypatch):
    monkeypatch.setattr(kcd.torch._dispatch, "runs_kernels", lambda tensor: tensor.is_cuda)
    with pytest.raises(kcd.Error, match=r'query is on the CPU; move it with .to\("cuda"\)'):
        flex_attention(*torch.ones(3, 1, 1, 8, 16))
    assert create_block_mask(causal, 1, 1, 256, 256, "cpu").to_dense().tolist() == [
        [[[1, 0], [1, 1]]]
    ]
