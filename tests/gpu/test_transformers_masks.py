"""The mask that kcd gives transformers' models, and the documents of a packed row."""

import copy
import functools
import itertools

import pytest
import torch

pytest.importorskip("transformers")

import transformers
from transformers.masking_utils import create_causal_mask

from tests.gpu import transformers_support as support
from tests.gpu.small_models import LENGTH
from tests.gpu.torch_support import DEVICE, needs_gpu, randn, reference

pytest_plugins = ["tests.gpu.torch_support"]


@pytest.fixture(autouse=True)
def attention(requests):
    import kcd.transformers  # noqa: F401

    return transformers.AttentionInterface()["kcd"]


def masks(device=DEVICE):
    """A padded causal mask for kcd, and eager's."""
    embeds, real = torch.empty(3, LENGTH, 1, device=device), support.padding().to(device)
    configs = [transformers.LlamaConfig(attn_implementation=name) for name in ("kcd", "eager")]
    return [create_causal_mask(config, embeds, real, None) for config in configs]


def assert_masked_by(attention, mask, additive):
    q, k, v = randn(3, 3, 2, LENGTH, 16)
    keep = additive.to(DEVICE) == 0
    expected = reference(q, k, v, mask_mod=lambda b, h, i, j: keep[b, h * 0, i, j])[0]
    found = attention(None, q, k, v, mask)[0].transpose(1, 2)
    alive = keep.any(3).expand(3, 2, LENGTH)
    torch.testing.assert_close(found[alive].double(), expected[alive], rtol=1e-4, atol=1e-4)


def test_a_model_that_reads_its_mask_finds_eagers():
    mine, eager = masks()
    for use in (
        lambda x: x[:, :, 3:, :9],
        lambda x: 1 + x,
        lambda x: torch.cat([x, x], 3),
        lambda x: torch.add(eager, other=x),
        lambda x: x.to(torch.bool),
        lambda x: x.to(torch.float64) * 0 + (x.to(torch.float64) < 0),
        lambda x: torch.tensor(x.tolist(), device=DEVICE),
        copy.deepcopy,
    ):
        assert torch.equal(use(mine), use(eager))


def test_a_mask_that_is_only_handed_on_is_never_spelled_out(attention, requests):
    mine, eager = masks()
    assert (mine.shape, mine.ndim, mine.dtype) == (eager.shape, 4, torch.float32)
    handed = mine.contiguous().detach().to(DEVICE).to(torch.bfloat16)
    assert_masked_by(attention, handed, eager)
    assert mine.elements is None and handed.elements is None
    assert "block_mask" in requests[-1]["attention"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_in_place_reaches_the_scores(attention, mode):
    with mode():
        mine, eager = masks()
        for each in (mine, eager):
            each[:, :, 20:].narrow(3, 12, 4).fill_(torch.finfo(torch.float32).min)
        assert_masked_by(attention, mine, eager)


def captures(function):
    for cell in function.__closure__ or ():
        if isinstance(cell.cell_contents, torch.Tensor):
            yield cell.cell_contents


def test_what_a_mask_captures_follows_it_to_another_device():
    make = transformers.AttentionMaskInterface()["kcd"]
    offset = torch.tensor(3, device=DEVICE)
    mask = make(3, 4, LENGTH, offset, attention_mask=support.padding(), device=DEVICE)
    moved = mask.to("meta")
    assert moved.is_meta and moved.pattern.blocks.kv_indices.is_meta
    assert [each.is_meta for each in captures(moved.pattern.blocks.mask_mod)] == [True, True]
    assert not any(each.is_meta for each in captures(mask.pattern.blocks.mask_mod))
    assert mask.to("meta").pattern is moved.pattern


def test_captures_are_found_through_nested_mods():
    from kcd.torch import and_masks, create_block_mask
    from kcd.transformers._moving import move_blocks

    real, seen = support.padding(), []

    def note(table, b, h, q_idx, kv_idx, other=real, *, more={"x": [real]}):  # noqa: B006
        seen.append([each.device.type for each in (table, other, more["x"][0])])
        return q_idx >= kv_idx

    mod = and_masks(functools.partial(note, real))
    moved = move_blocks(create_block_mask(mod, 3, None, 4, 4, DEVICE), torch.device("meta"))
    moved.mask_mod(*torch.zeros(4, dtype=torch.long))
    assert seen[0] == [DEVICE] * 3 and seen[-1] == ["meta"] * 3


@needs_gpu
@pytest.mark.parametrize("form", ["mask", "moved mask", "moved BlockMask"])
def test_a_mask_from_another_device_serves(attention, form):
    """The CPU stands in for the first GPU of device_map="auto", whose hooks call `to`."""
    mine, eager = masks("cpu")
    mine = mine.pattern.blocks if form == "moved BlockMask" else mine
    assert_masked_by(attention, mine if form == "mask" else mine.to(DEVICE), eager)


def one_by_one(model, tokens):
    parts = [
        model(tokens[:, start:end]).logits for start, end in itertools.pairwise(support.BOUNDS)
    ]
    return torch.cat(parts, 1)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("cache", ["none", "dynamic", "static"])
def test_cu_seq_lens_keep_documents_apart(model_type, cache):
    mine, eager = support.pair(model_type)
    tokens = support.tokens(1)
    # With a mask, position_ids mark no documents.
    options = {"position_ids": support.positions(), "attention_mask": torch.ones_like(tokens)}
    options |= {"use_cache": cache != "none"}
    if cache == "static":
        options["past_key_values"] = transformers.StaticCache(mine.config, max_cache_len=LENGTH + 9)
    with torch.no_grad():
        assert_close(mine(tokens, **options, **support.lengths()).logits, one_by_one(eager, tokens))


@pytest.mark.parametrize("model_type", ["llama", "doge"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_position_ids_keep_documents_apart(model_type, use_cache):
    mine, eager = support.pair(model_type)
    tokens = support.tokens(2)
    found = mine(tokens, position_ids=support.positions(), use_cache=use_cache).logits
    assert_close(found, one_by_one(eager, tokens))


def test_position_ids_that_only_skip_ahead_are_one_document():
    tokens, skipping = support.tokens(1), torch.arange(LENGTH, device=DEVICE)[None] * 3
    assert_close(*(each(tokens, position_ids=skipping).logits for each in support.pair("llama")))


def test_other_implementations_are_left_as_they_were():
    _, eager = support.pair("llama")
    tokens, positions = support.tokens(1), support.positions()
    whole = eager(tokens, position_ids=positions, attention_mask=torch.ones_like(tokens))
    assert_close(eager(tokens, position_ids=positions, use_cache=True).logits, whole.logits)


@pytest.mark.parametrize(
    ("model_type", "by"),
    [("llama", "position_ids"), ("llama", "cu_seq_lens"), ("doge", "position_ids")],
)
def test_documents_stay_apart_in_a_compiled_model(model_type, by):
    torch.compiler.reset()
    mine, eager = support.pair(model_type)
    tokens, options = support.tokens(1), {"position_ids": support.positions()}
    if by == "cu_seq_lens":
        options |= support.lengths() | {"attention_mask": torch.ones_like(tokens)}
    # A collator's own keyword passes through every layer.
    options["sample_weights"] = torch.ones(1, device=DEVICE)
    compiled = torch.compile(mine, backend="aot_eager", fullgraph=True)
    assert_close(compiled(tokens, **options).logits, one_by_one(eager, tokens))


def test_a_mask_that_is_used_again_follows_its_lengths(attention):
    mine = transformers.AttentionMaskInterface()["kcd"](1, LENGTH, LENGTH, device=DEVICE)
    q, k, v = randn(3, 1, 2, LENGTH, 16)
    ends = torch.tensor([0, 0, LENGTH], device=DEVICE)
    for start in (5, 20):
        ends[1] = start
        found, _ = attention(None, q, k, v, mine, cu_seq_lens_q=ends, cu_seq_lens_k=ends)
        assert_close(found[:, start], v[:, :, start])


def test_lengths_that_cannot_be_kept_are_refused(package, attention):
    mine, _ = support.pair("llama")
    tokens, ends = support.tokens(1), support.lengths()["cu_seq_lens_q"]
    for message, q_ends, k_ends in (
        ("pass both", ends, None),
        ("do not describe this call", ends[:-1], ends[:-1]),
        ("do not describe this call", ends, ends + ends.new_tensor([0, 2, 0, 0])),
    ):
        with pytest.raises(package.Error, match=message):
            mine(tokens, cu_seq_lens_q=q_ends, cu_seq_lens_k=k_ends)
    with pytest.raises(package.Error, match="put the documents in the mask_mod"):
        attention(None, *randn(3, 3, 2, LENGTH, 16), masks()[0].pattern.blocks, **support.lengths())


def test_lengths_are_refused_where_a_sparse_model_chose_keys_without_them(package):
    tokens = support.tokens(1)
    with pytest.raises(package.Error, match="chose each query's keys from the whole row"):
        support.pair("doge")[0](tokens, **support.lengths())
    mine, eager = support.pair("doge", keep_window_size=LENGTH)
    assert_close(mine(tokens, **support.lengths()).logits, one_by_one(eager, tokens))


def test_lengths_are_refused_where_the_model_drops_them(package):
    mine, eager = support.pair("stablelm")
    tokens = support.tokens(1)
    with pytest.raises(package.Error, match=r"drops cu_seq_lens .* pass position_ids"):
        mine(tokens, **support.lengths())
    found = mine(tokens, position_ids=support.positions(), **support.lengths()).logits
    assert_close(found, one_by_one(eager, tokens))
