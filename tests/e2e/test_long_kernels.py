"""Requests near the limit of 10,000 operations. Other suites check their results."""

import re

import pytest


def chain(first, other, operations):
    steps = "".join(f"t = t * {other} + {i}\n" for i in range(operations // 2))
    return f"t = {first}\n{steps}"


def fused(kind, code, target="sm_90a", **fields):
    return {
        "target": target,
        "tensors": [{"name": name, "dtype": "float32", "shape": [64, 64]} for name in "xy"],
        "scalars": [{"name": "a", "dtype": "float32"}],
        kind: {"code": code, "outputs": ["out"], **fields},
    }


def attention(**fields):
    names = ("query", "key", "value")
    tensors = [{"name": name, "dtype": "bfloat16", "shape": [1, 2, 512, 64]} for name in names]
    return {"target": "sm_90a", "tensors": tensors, "attention": fields}


def terms(first, other, count):
    return first + "".join(f" + {other} // {i + 2}" for i in range(count))


REQUESTS = {
    "pointwise": lambda n: fused("pointwise", chain("x", "y", n) + "out = t"),
    "scalars alone": lambda n: fused("pointwise", chain("a", "a", n) + "out = t * x"),
    "reduction": lambda n: fused("reduction", chain("x", "y", n) + "out = t / sum(t)", dims=[1]),
    "host": lambda n: fused("pointwise", chain("x", "y", n) + "out = t", "host"),
    "host scalars": lambda n: fused("pointwise", chain("a", "a", n) + "out = t * x", "host"),
    "score mod": lambda n: attention(score_mod=chain("score", "score", n) + "t"),
    "backward": lambda n: attention(score_mod=chain("score", "score", n) + "t", backward=True),
    "terms of a key": lambda n: attention(score_mod=terms("score", "kv_idx", n // 2)),
    "mask mod": lambda n: attention(mask_mod=chain("q_idx", "kv_idx", n) + "t > 5"),
    "a mask of keys": lambda n: attention(mask_mod=chain("kv_idx", "kv_idx", n) + "t > q_idx"),
}


def longest_block(source):
    """The most lines between a line that opens a brace and the next that opens or closes one."""
    return max(part.count("\n") for part in re.split(r"\{\n|\n *\}", source))


@pytest.mark.parametrize("name", REQUESTS)
def test_no_function_grows_with_a_long_expression(start_daemon, stand_in, schema, name):
    """A compiler's time grows with about the square of a function's length."""
    artifact = schema.artifact(start_daemon(*stand_in.flags).compile(REQUESTS[name](9990)))
    sources = [module.inputs.source.text for module in artifact.modules]
    assert max(source.count("\n") for source in sources) > 9990
    assert max(map(longest_block, sources)) < 1200


def test_a_kernel_has_one_copy_of_a_long_mod_and_compiles_cleanly(daemon, schema):
    def image_bytes(operations):
        mods = {
            "score_mod": chain("score", "score", operations) + "t",
            "mask_mod": chain("q_idx", "kv_idx", operations) + "t > 5",
        }
        modules = schema.artifact(daemon.compile(attention(**mods))).modules
        for module in modules:
            assert b"warning" not in module.log and b"Performance Loss" not in module.log
        return max(len(module.image) for module in modules)

    # An instruction has 16 bytes, and a thread has 32 scores or more.
    assert image_bytes(900) - image_bytes(450) < 450 * 16 * 8


@pytest.mark.parametrize("count", [92, 93])
def test_a_mask_may_have_more_terms_than_shared_memory_has_room_to_bound(daemon, schema, count):
    request = attention(mask_mod=terms("q_idx", "kv_idx", count) + " > 5")
    schema.artifact(daemon.compile(request | {"target": "sm_80"}))


def test_a_few_hundred_operations_stay_in_line(start_daemon, stand_in, schema):
    daemon = start_daemon(*stand_in.flags)
    for name in ("pointwise", "reduction", "score mod", "mask mod"):
        for module in schema.artifact(daemon.compile(REQUESTS[name](380))).modules:
            assert "noinline" not in module.inputs.source.text, name


def calls_its_mod(daemon, schema, request):
    modules = schema.artifact(daemon.compile(request)).modules
    return {module.name for module in modules if "noinline" in module.inputs.source.text}


def test_the_backward_pass_calls_a_score_mod_of_over_128_operations(start_daemon, stand_in, schema):
    """In line, its time to compile would grow far faster than its length."""
    daemon = start_daemon(*stand_in.flags)
    assert not calls_its_mod(daemon, schema, REQUESTS["backward"](128))
    called = calls_its_mod(daemon, schema, REQUESTS["backward"](130))
    assert called == {"attention_prepare", "attention_backward"}


T5_BIAS = """
n = abs(kv_idx - q_idx)
far = 8 + cast(log(n / 8) / log(128 / 8) * 8, int64)
bucket = where(kv_idx > q_idx, 16, 0) + where(n < 8, n, minimum(far, 15))
s = score + table[bucket, h] + table[abs(q_idx // 32 - kv_idx // 32), h]
s = s + table[q_idx % 32 - kv_idx % 32 + 31, h] + exp2(-(h + 1) / 2) * (kv_idx - q_idx)
50 * tanh(s / 50)
"""


@pytest.mark.parametrize(
    "score_mod",
    [T5_BIAS, chain("kv_idx", "kv_idx", 300) + "score + t + table[0, h]"],
    ids=["T5, two more look-ups, ALiBi and a soft cap", "long terms of a key"],
)
def test_the_backward_pass_keeps_other_mods_in_line(start_daemon, stand_in, schema, score_mod):
    request = attention(score_mod=score_mod, backward=True, captured_gradients=["table"])
    request["tensors"].append({"name": "table", "dtype": "float32", "shape": [64, 2]})
    assert not calls_its_mod(start_daemon(*stand_in.flags), schema, request)
