"""What the compiler says of the attention kernels. tests/gpu runs them."""

import pytest
from google.protobuf import json_format

from tests.support.daemon import example

CAUSAL = "q_idx >= kv_idx"
TABLES = {"slopes": ("float32", [16]), "doc": ("int64", [8192])}
MODS = {
    "dense": {},
    "causal": {"mask_mod": CAUSAL},
    "window": {"mask_mod": f"({CAUSAL}) & (q_idx - kv_idx < 1024)"},
    "alibi": {"mask_mod": CAUSAL, "score_mod": "score + slopes[h] * (kv_idx - q_idx)"},
    "softcap": {"mask_mod": CAUSAL, "score_mod": "30 * tanh(score / 30)"},
    "documents": {"mask_mod": f"({CAUSAL}) & (doc[q_idx] == doc[kv_idx])"},
    "lists": {"mask_mod": CAUSAL, "block_mask": {"block_size": [64]}},
    "look-ups": {"mask_mod": "doc[q_idx] + b == doc[kv_idx] + h", "block_mask": {}},
    "selection": {"score_mod": f"where({CAUSAL}, score, -inf)"},
    "division": {"mask_mod": "kv_idx / (q_idx + 1) < 0.5", "score_mod": "score / (1 + h)"},
}


def request(mods, dim=128, dtype="bfloat16", queries=8192, target="sm_90a", **options):
    lengths = {"query": queries, "key": 8192, "value": 8192}
    tensors = {name: (dtype, [4, 16, length, dim]) for name, length in lengths.items()}
    tensors |= {name: table for name, table in TABLES.items() if name in str(MODS[mods])}
    if "dropout" in options:
        tensors["dropout_seed"] = ("int64", [1])
    return {
        "target": target,
        "tensors": [{"name": name, "dtype": d, "shape": s} for name, (d, s) in tensors.items()],
        "attention": MODS[mods] | {"return_lse": True} | options,
    }


def compile_all(daemon, schema, requests):
    """The modules of each. None may come with a warning."""
    responses = [call.result() for call in [daemon.client.submit(each) for each in requests]]
    assert [list(response.warnings) for response in responses] == [[]] * len(requests)
    return [schema.artifact(response).modules for response in responses]


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_hoppers_kernels_neither_spill_nor_serialise(daemon, schema, backward):
    requests = [request(mods, backward=backward) for mods in MODS]
    requests += [request("causal", dim, "float16", backward=backward) for dim in (64, 128, 256)]
    requests += [request("dense", 64, backward=backward), request("causal", queries=1)]
    requests += [
        request(mods, dim, backward=backward, dropout=0.1)
        for mods in ("dense", "causal")
        for dim in (64, 128)
    ]
    for each, modules in zip(requests, compile_all(daemon, schema, requests), strict=True):
        for module in modules:
            assert b"Performance Loss" not in module.log and b"warning" not in module.log, each
            assert [kernel.stack_bytes for kernel in module.kernels] == [0], each


def with_sequences(tensors, tables, dim=128, cache="bfloat16", target="sm_90a", **options):
    """`tensors` are the leading sizes of the query and of the keys."""
    shapes = {"query": tensors[0], "key": tensors[1], "value": tensors[1]}
    listed = [
        {"name": name, "dtype": "bfloat16" if name == "query" else cache, "shape": [*shape, dim]}
        for name, shape in shapes.items()
    ]
    listed += [{"name": name, "dtype": "int32", "shape": shape} for name, shape in tables.items()]
    sequences = {name: name for name in tables}
    return {"target": target, "tensors": listed, "attention": {"sequences": sequences} | options}


PACKED = ([1, 32, 8192], [1, 8, 8192]), {"query_starts": [5], "key_starts": [5]}
PAGED = ([1, 32, 600], [99, 8, 16]), {"query_starts": [5], "key_lengths": [4], "page_table": [4, 9]}


def test_hoppers_kernels_for_sequences_and_wide_heads_neither_spill_nor_serialise(daemon, schema):
    requests = [
        with_sequences(*PACKED, dim, mask_mod=CAUSAL, backward=backward)
        for dim in (64, 128)
        for backward in (False, True)
    ]
    requests += [with_sequences(*PAGED, mask_mod=CAUSAL), request("causal", 512)]
    for each, modules in zip(requests, compile_all(daemon, schema, requests), strict=True):
        for module in modules:
            assert b"Performance Loss" not in module.log and b"warning" not in module.log, each
            if module.name in ("attention_forward", "attention_backward"):
                assert module.kernels[0].stack_bytes == 0, each


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"])
def test_the_portable_kernels_of_every_form_compile_with_no_warning(daemon, schema, target):
    requests = [
        with_sequences(*PACKED, 64, target=target, mask_mod=CAUSAL, backward=True),
        with_sequences(*PAGED, 128, "e4m3", target, mask_mod=CAUSAL),
        request("dense", 512, target=target),
        request("dense", 512, target=target, backward=True),
    ]
    for modules in compile_all(daemon, schema, requests):
        assert all(module.image.startswith(b"\x7fELF") for module in modules)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backward": True},
        {"queries": 1},
        {"target": "sm_86"},
        {"target": "sm_86", "backward": True},
    ],
    ids=str,
)
def test_every_candidate_for_tuning_compiles_cleanly(daemon, schema, options):
    asked = {"request": request("causal", 64 if "target" in options else 128, **options)}
    message = json_format.ParseDict(asked, schema.CompileCandidatesRequest())
    answer = daemon.client.call(
        "kcd.v1.TuningService/CompileCandidates", message.SerializeToString()
    )
    candidates = schema.CompileCandidatesResponse.FromString(answer).candidates
    assert len(candidates) >= 9
    for candidate in candidates:
        for module in schema.artifact(candidate).modules:
            assert b"Performance Loss" not in module.log and b"warning" not in module.log
            assert module.kernels[0].stack_bytes <= 32, candidate.configuration


@pytest.mark.parametrize("target", ["sm_86", "sm_90a"])
def test_the_kernel_that_weighs_rows_again_fits_at_the_widest_heads(daemon, schema, target):
    options = {"target": target, "backward": True, "captured_gradients": ["slopes"]}
    requests = [request("alibi", 256, dtype, **options) for dtype in ("bfloat16", "float32")]
    for call in [daemon.client.submit(each) for each in requests]:
        modules = schema.artifact(call.result()).modules
        assert "attention_prepare" in [module.kernels[0].symbol for module in modules]


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"])
def test_the_examples_compile_for_every_gpu(daemon, schema, target):
    names = ["sliding_window.json", "mesh.json", "softcap_backward.json"]
    requests = [example(name, target=target) for name in names]
    requests += [request("window", queries=1, target=target)]
    requests += [request("causal", 64, target=target, backward=True, dropout=0.1)]
    requests += [
        {"target": target, "build_block_mask": {"mask_mod": CAUSAL, "shape": [1, 1, 9, 9]}}
    ]
    for modules in compile_all(daemon, schema, requests):
        assert all(module.image.startswith(b"\x7fELF") for module in modules)


def test_packed_float8_keys_are_planned_for_any_count_of_multiprocessors(daemon):
    tensors = [{"name": "query", "dtype": "bfloat16", "shape": [1, 2, 389, 64]}]
    for name in ("key", "value"):
        tensors.append({"name": name, "dtype": "float8_e4m3fn", "shape": [1, 2, 1232, 64]})
    tensors.append({"name": "starts", "dtype": "int32", "shape": [8]})
    attention = {"sequences": {"query_starts": "starts", "key_starts": "starts"}}
    request = {"target": "sm_90a", "tensors": tensors, "attention": attention}
    assert b"widen_float8" in daemon.compile(request).artifact
