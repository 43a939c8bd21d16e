"""Attention over packed, partly filled and paged batches."""

import math
import os
import random

import pytest

from tests.gpu.test_attention_forms import all_in_float8
from tests.gpu.test_attention_random import DIMS, SCORE_MODS

CAUSAL = "kv_idx - q_idx <= shift[b]"
MASK_MODS = [
    "",
    CAUSAL,
    CAUSAL,
    f"({CAUSAL}) & (kv_idx - q_idx > shift[b] - 150)",
    "(kv_idx // 64 + q_idx // 96 + h + b) % 3 == 0",
]
QUERIES, KEYS = [200, 1, 0, 17, 128, 3, 40], [333, 700, 50, 17, 129, 3, 0]
# As a cache has them: a key for each query, at least.
CACHED = [333, 700, 50, 17, 129, 3, 1025]
PATHS = pytest.mark.parametrize("portable", [False, True], ids=["default", "portable"])


@pytest.fixture
def sequences(support):
    from tests.gpu.sequence_case import SequenceCase

    return SequenceCase.random


@PATHS
@pytest.mark.parametrize("form", ["packed", "filled", "packed and filled"])
@pytest.mark.parametrize("mask_mod", ["", CAUSAL], ids=["dense", "causal"])
def test_both_passes_keep_to_each_sequence(sequences, form, mask_mod, portable):
    sequences(
        QUERIES, KEYS, 128, heads=4, key_heads=2, query_form=form, key_form=form,
        mask_mod=mask_mod, options={"portable": portable},
    ).check()  # fmt: skip


@PATHS
@pytest.mark.parametrize("page", [16, 48, 64, 256])
@pytest.mark.parametrize("appends", [False, True], ids=["cached", "appended"])
def test_one_launch_mixes_prefill_and_decoding_over_pages(sequences, page, appends, portable):
    sequences(
        QUERIES, CACHED, 128, heads=8, key_heads=2, key_form="paged", page=page, appends=appends,
        mask_mod=CAUSAL, options={"portable": portable},
    ).check_forward()  # fmt: skip


@pytest.mark.parametrize("key_form", ["filled", "entries", "paged"])
def test_decoding_splits_long_and_short_sequences_alike(sequences, key_form):
    sequences(
        [1, 2, 1, 1], [20000, 2, 129, 3000], 64, heads=12, key_heads=1, query_form="filled",
        key_form=key_form, appends=True,
    ).check_forward()  # fmt: skip


@pytest.mark.parametrize("queries", [[1, 1, 1, 1], [2, 1, 40, 0]], ids=["decoding", "mixed"])
@pytest.mark.parametrize(("key_form", "page"), [("paged", 16), ("paged", 64), ("filled", 0)])
@pytest.mark.parametrize("heads", [16, 128])
def test_a_latent_cache(sequences, heads, key_form, page, queries):
    problem = sequences(
        queries, [3000, 1, 300, 65], 576, value_dim=512, heads=heads, key_heads=1, appends=True,
        key_form=key_form, page=page, mask_mod=CAUSAL if max(queries) > 1 else "",
    )  # fmt: skip
    problem.padded.made_latent()
    problem.check_forward()


@pytest.mark.parametrize("queries_too", [False, True])
def test_packed_keys_in_float8(sequences, queries_too):
    from tests.gpu.sequence_case import in_float8

    problem = sequences(QUERIES, KEYS, mask_mod=CAUSAL)
    (all_in_float8 if queries_too else in_float8)(problem.padded)
    problem.check_forward()


@pytest.mark.parametrize("deterministic", [False, True])
def test_many_heads_of_long_sequences_share_the_clearing_of_their_sums(sequences, deterministic):
    lengths = [1500, 30, 900, 2100] * 2
    sequences(
        lengths, lengths, 128, heads=12, key_heads=12, mask_mod=CAUSAL,
        options={"deterministic": deterministic}, more={"configuration": "section_mib=4"},
    ).check()  # fmt: skip


def test_more_sequences_than_the_index_has_threads(sequences):
    draw = random.Random(0)
    lengths = [draw.randint(0, 40) for _ in range(700)]
    sequences(lengths, lengths, 64, mask_mod=CAUSAL, bounded=False).check()


@pytest.mark.parametrize(("queries", "keys"), [([0, 0], [5, 40]), ([5, 40], [0, 0])])
def test_a_batch_may_have_no_queries_or_no_keys(sequences, queries, keys):
    sequences(queries, keys).check()


def test_deterministic_gradients_repeat(torch, sequences):
    def gradients():
        torch.manual_seed(0)
        captured = {"sinks": torch.randn(2, device="cuda")}
        options = {"deterministic": True, "sinks": "sinks"}
        lengths = [700, 650, 690, 640]
        return sequences(
            lengths, lengths, mask_mod=CAUSAL, captured=captured, options=options
        ).check()

    assert all(map(torch.equal, gradients(), gradients()))


def test_a_batch_invariant_sequence_has_the_same_bits_alone(torch, kcd, support, sequences):
    options = {"batch_invariant": True}
    problem = sequences([3, 200], [500, 300], key_form="paged", options=options)
    out = problem.of_queries.gather(problem.check_forward()[0], 0)
    padded = problem.padded
    alone = support.Case(padded.query[:1, :, :3], padded.key[:1], padded.value[:1], options=options)
    assert torch.equal(alone.forward()[0], out[:1, :, :3])


@pytest.mark.parametrize(
    ("table", "place", "number"),
    [
        ("key_lengths", 1, -1),
        ("key_lengths", 1, 10**6),
        ("key_lengths", 1, 2**31 - 1),
        ("query_lengths", 1, 10**6),
        ("page_table", (1, 2), -1),
        ("page_table", (1, 2), 10**6),
    ],
)
@pytest.mark.parametrize("queries", [2, 40])
def test_a_number_out_of_range_is_reported_and_spoils_only_its_sequence(
    torch, kcd, sequences, queries, table, place, number
):
    problem = sequences(
        [150, queries, 1], [200, 90, 300], query_form="filled", key_form="paged", appends=True
    )
    right = problem.check_forward()[0]
    problem.arguments[table][place] = number
    out = problem.forward()[0]
    with pytest.raises(kcd.Error, match="start, length, entry or page is out of range"):
        kcd.check()
    assert out[1].isnan().all()
    torch.testing.assert_close(out[::2], right[::2])


@pytest.mark.parametrize("table", ["query_starts", "key_starts"])
def test_starts_out_of_order_are_reported_and_spoil_everything(kcd, sequences, table):
    problem = sequences([150, 20, 1], [200, 90, 300])
    problem.arguments[table][2] = 0
    out = problem.forward()[0]
    with pytest.raises(kcd.Error, match="starts must never decrease"):
        kcd.check()
    assert out.isnan().all()


def test_a_sequence_past_the_given_bound_is_reported(kcd, sequences):
    problem = sequences([150, 20], [200, 90], query_form="filled")
    problem.arguments["max_keys"] = 199
    out = problem.forward()[0]
    with pytest.raises(kcd.Error, match="greatest length"):
        kcd.check()
    assert out[0].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize("queries", [1, 100])
def test_a_hidden_value_within_a_sequence_may_be_nan(sequences, queries):
    problem = sequences([queries, 70], [300, 200], key_form="paged", mask_mod="kv_idx >= 20")
    first_pages = problem.arguments["page_table"][:, 0]
    problem.arguments["value"][first_pages] = math.nan
    problem.check_forward()


CASES = int(os.environ.get("KCD_TEST_CASES", 500)) // 2


@pytest.mark.parametrize("seed", range(CASES))
def test_a_random_problem_matches_the_reference(torch, sequences, seed):
    from tests.gpu.sequence_case import KEY_FORMS, QUERY_FORMS, in_float8

    torch.manual_seed(seed)
    # Five problems in a row share their kernels, which spares compiles.
    kernel, draw = random.Random(seed // 5), random.Random(~seed)
    dim, value_dim = kernel.choice([*DIMS, (512, 512), (320, 96)])
    dtype = kernel.choice([torch.bfloat16] * 3 + [torch.float16] * 2 + [torch.float32])
    score_mod, mask_mod = kernel.choice(SCORE_MODS), kernel.choice(MASK_MODS)
    options = {"portable": kernel.random() < 0.3, "deterministic": kernel.random() < 0.25}
    query_form, key_form = kernel.choice(QUERY_FORMS), kernel.choice([*KEY_FORMS, "paged"])
    page, learns = kernel.choice([16, 16, 32, 80, 128]), kernel.random() < 0.5
    has_sinks, drops = kernel.random() < 0.3, kernel.random() < 0.2
    is_cache = key_form not in QUERY_FORMS
    appends = is_cache and kernel.random() < 0.5
    is_float8 = is_cache and dtype != torch.float32 and kernel.random() < 0.4

    batch, key_heads = draw.randint(1, 6), draw.randint(1, 3)
    heads = key_heads * draw.choice([1, 1, 2, 5])

    def length():
        edge = draw.choice([16, 64, 128, 256]) + draw.randint(-1, 1)
        return draw.choice([edge, draw.randint(0, 16), draw.randint(17, 700)])

    queries = [max(length(), b == 0) for b in range(batch)]
    keys = [max(length() + count * appends, b == 0) for b, count in enumerate(queries)]
    tables = {
        "slopes": torch.rand(heads, device="cuda") / 8,
        "cap": draw.choice([2.0, 30.0]),
        "bias": torch.randn(batch, 13, device="cuda"),
    }
    captured = {name: x for name, x in tables.items() if name in score_mod}
    if has_sinks:
        options["sinks"], captured["sinks"] = "sinks", 3 * torch.randn(heads, device="cuda")
    if drops:
        options["dropout"] = 0.25
        captured["dropout_seed"] = torch.tensor([draw.getrandbits(64) - 2**63], device="cuda")
    problem = sequences(
        queries, keys, dim, dtype, value_dim=value_dim, heads=heads, key_heads=key_heads,
        query_form=query_form, key_form=key_form, page=page, appends=appends,
        bounded=kernel.random() < 0.7, score_mod=score_mod, mask_mod=mask_mod, captured=captured,
        options=options,
        learned=tuple(name for name in ("slopes", "bias") if learns and name in captured),
    )  # fmt: skip
    if is_float8:
        in_float8(problem.padded, "exactly" if appends else True)
    problem.check_forward() if is_cache else problem.check()
