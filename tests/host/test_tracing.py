"""Traced mods, which kcd runs on the CPU at every position, beside the Python functions."""

import functools
import re

import kcd
import pytest
import torch
from kcd._tracing import terms
from kcd._tracing.mods import trace_mods
from kcd._tracing.stored import read_text
from kcd.torch import create_block_mask, flex_attention
from torch.nn import functional

from tests.gpu import gym_mods as gym
from tests.gpu.fused_case import described
from tests.gpu.torch_support import DEVICE, inputs, on_grid

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = [
    pytest.mark.usefixtures("requests"),
    pytest.mark.filterwarnings("ignore:.*(is never read|spills)"),
]
GYM_SHAPE = (gym.BATCH, gym.HEADS, gym.LENGTH, gym.LENGTH)


def spelled(mod, numbers, name):
    if name.family is terms.TENSORS:
        return f"{name.text}_{mod}"
    return f"({numbers[name.slot]})" if terms.is_number(name) else name.text


@torch.no_grad()
def assert_traced_right(score_mods, shape):
    """They share one pointwise kernel, in which mod 2's tensor t0 is t0_2."""
    score = torch.randn(shape)
    tensors = {"score": score}
    code = [f"{name} = index({dim})" for dim, name in enumerate(("b", "h", "q_idx", "kv_idx"))]
    for number, mod in enumerate(score_mods.values()):
        (_, text), captured, numbers, *_ = trace_mods(None, mod, score.device)
        spell = functools.partial(spelled, number, numbers)
        *steps, result = text.spelled(spell).split("\n")
        code += [*steps, f"out{number} = {result}"]
        tensors |= {f"t{slot}_{number}": tensor for slot, tensor in enumerate(captured)}
    fields = {"code": "\n".join(code), "outputs": [f"out{n}" for n in range(len(score_mods))]}
    kernel = kcd.compile({"target": "host", "tensors": described(tensors), "pointwise": fields})
    actual = dict(zip(score_mods, kernel(**tensors), strict=True))
    expected = {name: on_grid(mod, shape, score) for name, mod in score_mods.items()}
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_no_mod_of_attention_gym_is_left_out():
    assert not gym.unlisted()


def test_attention_gyms_mask_mods_equal_their_functions():
    mods = gym.mask_mods("cpu").items()
    as_score_mods = {name: lambda _, *at, mod=mod: mod(*at) for name, mod in mods}
    assert_traced_right(as_score_mods, GYM_SHAPE)


def test_attention_gyms_score_mods_equal_their_functions():
    assert_traced_right({name: mod for name, (mod, _) in gym.score_mods("cpu").items()}, GYM_SHAPE)


def test_attention_gyms_mods_compile_for_hopper(requests):
    """A kernel takes a mask mod and a score mod, so the two lists go side by side."""
    scores = [mod for mod, _ in gym.score_mods(DEVICE).values()]
    for mask_mod in gym.mask_mods(DEVICE).values():
        mask = create_block_mask(mask_mod, *GYM_SHAPE, DEVICE)
        with torch.set_grad_enabled(bool(scores)):
            flex_attention(*inputs(gym.LENGTH), scores.pop() if scores else None, mask)
    assert not scores
    futures = [kcd.compile_async(each | {"target": "sm_90a"}) for each in requests]
    assert len({future.result().artifact for future in futures}) > 2 * len(gym.MASK_NAMES)


def test_a_stored_mod_is_read_back_with_all_that_its_trace_knew():
    def under_vmap(text):
        tensors = frozenset(terms.TENSORS[slot] for slot in text.tensor_slots)
        return [terms.render(terms.with_first_index(x, tensors, "sample")) for x in text.lines]

    masks, scores = gym.mask_mods("cpu").values(), gym.score_mods("cpu").values()
    mods = [*((mod, None) for mod in masks), *((None, mod) for mod, _ in scores)]
    with torch.no_grad():
        texts = [text for pair in mods for text in trace_mods(*pair, torch.device("cpu")).texts]
    for text in texts:
        read = read_text(str(text))
        assert (read, read.names, under_vmap(read)) == (text, text.names, under_vmap(text))


def test_a_mod_with_a_0d_tensor_reads_only_the_indices_that_it_uses():
    limit = torch.tensor(3)
    traced, _ = trace_mods(lambda b, h, q, kv: q + h < limit, None, limit.device).texts
    for text in (traced, read_text(str(traced))):
        assert [name for name in terms.VARIABLES if text.reads(name)] == ["h", "q_idx"]


def test_a_change_in_place_reaches_every_alias_and_no_copy():
    def narrow(keep, q, kv):
        keep &= q - kv < 2

    def through_alias(score, b, h, q, kv):
        causal = q >= kv
        before, wider = causal.clone(), causal + 0
        narrow(causal, q, kv)
        return score + causal + 2 * before + 4 * wider

    def keeps_dtype(score, b, h, q, kv):
        count = (q + kv).byte()
        count += q * 100
        return score * 0 + count

    assert_traced_right({"alias": through_alias, "dtype": keeps_dtype}, (1, 1, 6, 6))


def test_pytorchs_many_spellings_keep_their_meaning():
    table, half = torch.randn(2, 3, 9, 4), torch.randn(9).half()
    small, flag = torch.arange(9, dtype=torch.int8) * 14, torch.tensor(True)
    wide, one = torch.tensor(2**40), torch.tensor([5])
    spellings = """
        3 - q; 7 // (q + 1); -7 % (q + 1); 2 ** q; 1 << q; (q - kv) >> 1; 5 / (q + 1); ~q ^ kv
        wide - q; wide % (q + 1); torch.tensor(2.0) ** s; flag & (q > kv); (one + q)[0]
        small[q] + small[kv]; small[q] * torch.tensor(3); small[q] * 3; half[q] * s
        s.to(int); s.to(bool); q.to(float); s.to("cpu", torch.int32); q.type_as(s)
        s.where(q > kv, -s); torch.where(q > kv, 1, 0.5); s.masked_fill(q > kv, -torch.inf)
        q.masked_fill(s > 0, 2); torch.max(q, kv); s.min(-s); s.clamp(max=0.5); q.clip(2, 5)
        torch.div(q - kv, 3, rounding_mode="trunc"); torch.add(s, q, alpha=2); torch.rsub(s, 1)
        s.addcmul(s, q, value=0.5); torch.addcmul(q, q, kv); s.addcmul(table[b, h, q], s).sum()
        functional.gelu(s, approximate="tanh"); functional.leaky_relu(s, 0.3)
        b.new_ones((), dtype=bool) & (q > 2); torch.zeros_like(s) + q; torch.full_like(q, 2.5) * kv
        q.new_tensor(3) - kv; torch.ones_like(q, dtype=s.dtype) * q; abs(q - kv); +s
        table[b][h][q - kv][-1]; table[b, h, q].sum(); table[b, h, q, 1:].amax()
        table[1, :, q, h].mean(); s.type(torch.long); torch.special.expit(s)
        table[b, h, q] @ table[b, h, kv]; (table[b, h, q] > s).any(); (table[b, h, :, 0] > s).sum()
        (table[b, :, q, ::2] * s).sum(0)[1]; (q.unsqueeze(0) * table[0, 0, 0]).softmax(0)[2]
        (table[b, h, q] * s).log_softmax(0)[1]; (table[b, :, q] + s).logsumexp(-1)[2]
        (small[:4] * small[q]).sum(); (q[None] >= small).all(); (table[..., q, 0] - s).amin()
    """
    names = globals() | {"functional": functional} | locals()
    texts = [text.strip() for text in re.split("[;\n]", spellings.strip())]
    mods = {text: eval(f"lambda s, b, h, q, kv: {text}", names) for text in texts}
    assert_traced_right(mods, (2, 3, 9, 9))
