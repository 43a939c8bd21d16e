"""The reference raises no alarm at a right result, and misses no wrong one."""

import re

import numpy as np
import pytest

from tests.client.arrays import Foreign
from tests.repro.support import checking, fused, relabelled


@pytest.fixture
def kcd(package, tmp_path):
    with checking(tmp_path):
        yield package


AWKWARD = [0.0, -0.0, 1, -1, 0.5, 3, 37, 148, 1e-40, 1e-20, 88.7, -104, 1e30, 3e38, np.inf, np.nan]
HARD = """
near = exp(x) * exp(-x)
a = (near == 1) + floor(near) + sign(near - 1) + cast(near * 256, uint8)
b = tan(near * pi / 2) + sin(near * pi / 2) + 1 / (near - 1) + sqrt(near - 1) + acos(near)
c = (x + 1e4 - 1e4) * y + near * 6 % 3 + x // y + div(x, y, rounding_mode="trunc") + fmod(x, y)
d = x ** y + atan2(near - 1, y) + copysign(1, minimum(x, y)) + hypot(x, y) + (-near) ** 2.0
f = copysign(2, x) + signbit(y) + copysign(4, x * y - x * y)
e = gelu(x) + mish(y) + logaddexp(x, y) + erfc(x) * sinh(y) + cast(x, float16) + log1p(x)
"""


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_steps_poles_and_cancellations_raise_no_alarm(kcd, tmp_path, dtype):
    values = np.concatenate(
        [AWKWARD, np.negative(AWKWARD), np.random.default_rng(1).normal(size=60)]
    )
    with np.errstate(over="ignore"):
        x, y = (each.astype(dtype) for each in np.meshgrid(values, values))
    kcd.compile(fused(HARD, "abcdef", shape=x.shape, dtype=dtype, names="xy"))(x=x, y=y)
    assert len(list(tmp_path.glob("before-launch-*"))) == 1


@pytest.mark.parametrize(
    ("right", "wrong", "dims"),
    [
        ("x * 1.0000010 + 0 * y", "x * 1.0000000 + 0 * y", None),
        ("gelu(x, 'none') * y", "gelu(x, 'tanh') * y", None),
        ("round(x * 0 + 2.5) + y", "ceil (x * 0 + 2.5) + y", None),
        ("y[index(0), -1] + x", "y[index(0), -2] + x", None),
        ("sum(x * (index(1) < 9999))", "sum(x * (index(1) < 4999))", [1]),
        ("var(x, correction=1) + y", "var(x, correction=0) + y", [0]),
        ("exp(x) / sum(exp(x + 0.000))", "exp(x) / sum(exp(x + 0.001))", [-1]),
        ("argmax(x > 1) + 0 * amin(y)", "argmax(x > 2) + 0 * amin(y)", []),
        ("prod(1 + x / 100)", "prod(1 + x / 101)", [0]),
    ],
)
def test_a_small_mistake_is_caught(kcd, tmp_path, right, wrong, dims):
    x, y = np.random.default_rng(2).normal(size=(2, 8, 5000)).astype(np.float32)
    operands = {"x": x, "y": y} if "y" in right else {"x": x}
    kernel = kcd.compile(fused(f"out = {right}", dims=dims, shape=x.shape, names=operands))
    kernel(**operands)
    (tmp_path / "k.kcd").write_bytes(relabelled(kernel.artifact, right, wrong))
    with pytest.raises(kcd.Error, match="`out` differs from the float64 reference"):
        kcd.load(tmp_path / "k.kcd")(**operands)


def plain_attention(q, k, v, bias, grad_out, window=40, cap=5, slope_error=0, groups=(0, 0, 1, 1)):
    """Both passes in float32, rounded to the tensors' dtype wherever a kernel rounds."""
    dtype, (q, k, v, grad_out) = q.dtype, (x.astype(np.float32) for x in (q, k, v, grad_out))

    def rounded(x):
        return x.astype(dtype).astype(np.float32)

    k, v, scale = k[:, groups], v[:, groups], np.float32(q.shape[3] ** -0.5)
    distance = np.arange(q.shape[2])[:, None] - np.arange(k.shape[2])
    capped = np.tanh(q @ k.mT * scale / cap)
    scores = np.where((distance >= 0) & (distance < window), cap * capped + bias, -np.inf)
    top = scores.max(-1, keepdims=True)
    total = np.exp(scores - top).sum(-1, keepdims=True)
    out, lse = rounded(rounded(np.exp(scores - top)) @ v / total), top + np.log(total)
    weights, of_weights = np.exp(scores - lse), grad_out @ v.mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True))
    from_out = weights * (of_weights - (grad_out * out).sum(-1, keepdims=True))
    of_raw = rounded(from_out * (1 - capped**2 + np.float32(slope_error)))

    def by_group(x):
        return x.reshape(x.shape[0], 2, 2, *x.shape[2:]).sum(2).astype(dtype)

    return {
        "out": out.astype(dtype),
        "lse": lse[..., 0],
        "grad_query": (of_raw @ k * scale).astype(dtype),
        "grad_key": by_group(of_raw.mT @ q * scale),
        "grad_value": by_group(rounded(weights).mT @ grad_out),
        "grad_bias": of_scores.sum((0, 1, 2)),
    }


def judge_attention(dtype):
    """The stand-in's kernels do nothing, so what the outputs hold already is what is checked."""
    import kcd

    normal = np.random.default_rng(3).normal
    q, grad_out = normal(size=(2, 1, 4, 60, 16)).astype(dtype)
    k, v = normal(size=(2, 1, 2, 60, 16)).astype(dtype)
    inputs = {"query": q, "key": k, "value": v, "bias": normal(size=60).astype(np.float32)}
    tensors = [{"name": n, "dtype": str(x.dtype), "shape": x.shape} for n, x in inputs.items()]
    mods = {
        "score_mod": "5 * tanh(score / 5) + bias[kv_idx]",
        "mask_mod": "0 <= q_idx - kv_idx < 40",
    }
    learning = {"backward": True, "captured_gradients": ["bias"]}
    forward, backward, learner = (
        kcd.compile({"tensors": tensors, "attention": mods | options})
        for options in ({"return_lse": True}, {"backward": True}, learning)
    )

    def run(kernel, results):
        names = ["out", "lse"]
        if kernel is not forward:
            names += ["grad_out", "grad_query", "grad_key", "grad_value"]
        if kernel is learner:
            names += ["grad_bias"]
        operands = inputs | {name: (results | {"grad_out": grad_out})[name] for name in names}
        kernel(**{name: Foreign(np.ascontiguousarray(x)) for name, x in operands.items()})

    right = plain_attention(*inputs.values(), grad_out)
    run(forward, right)
    run(backward, right)
    # What lies between a tensor's elements does not excuse a NaN.
    padded = np.full((1, 2, 64, 16), np.nan, dtype)
    padded[:, :, :60] = v
    with pytest.raises(kcd.Error, match="`out` differs"):
        spoilt = {"value": padded[:, :, :60], "out": right["out"] * np.nan, "lse": right["lse"]}
        forward(**{name: Foreign(x) for name, x in (inputs | spoilt).items()})
    with pytest.raises(kcd.Error, match=r"grad_bias\[0\] is 0, and should be") as caught:
        run(learner, right | {"grad_bias": np.zeros(60, np.float32)})
    low, high = map(float, re.search(r"from (\S+) to (\S+)", str(caught.value)).groups())
    assert low < right.pop("grad_bias")[0] < high < low + 0.03 * abs(low)
    for mistake in ({"window": 41}, {"cap": 6}, {"groups": (0, 1, 0, 1)}, {"slope_error": 0.1}):
        wrong = plain_attention(*inputs.values(), grad_out, **mistake)
        for name in ("grad_query", "grad_key") if "slope_error" in mistake else right:
            with pytest.raises(kcd.Error, match=f"`{name}` differs"):
                run(backward if "grad" in name else forward, right | {name: wrong[name]})


def judge_paged_attention():
    """Two sequences, with sinks, of which the launch appends the last keys."""
    import kcd

    normal = np.random.default_rng(3).normal
    q, new_key, new_value = normal(size=(3, 1, 2, 6, 16)).astype(np.float32)
    key, value = normal(size=(2, 4, 2, 16, 16)).astype(np.float32)
    tables = {"query_starts": [0, 4, 5], "key_lengths": [14, 3], "page_table": [[2, 0], [3, -1]]}
    named = {name: np.int32(x) for name, x in tables.items()}
    named |= {"new_key": new_key, "new_value": new_value}
    inputs = {"query": q, "key": key, "value": value, "sinks": np.float32([1, 3])} | named
    tensors = [{"name": n, "dtype": str(x.dtype), "shape": x.shape} for n, x in inputs.items()]
    attention = {"sequences": {name: name for name in named}, "sinks": "sinks"}
    kernel = kcd.compile({"tensors": tensors, "attention": attention})
    for cache, new in ((key, new_key[0]), (value, new_value[0])):
        cache[2, :, 14:], cache[0, :, :2], cache[3, :, 3] = new[:, :2], new[:, 2:4], new[:, 4]

    def plain(pages=(2, 0), length=18, sinks=(1, 3)):
        out = np.zeros_like(q)
        for rows, own, count in ((slice(4), pages, length), (slice(4, 5), [3], 4)):
            k, v = (np.concatenate(x[list(own)], 1)[:, :count] for x in (key, value))
            weights = np.exp(q[0, :, rows] @ k.mT / 4)
            total = weights.sum(-1, keepdims=True) + np.exp(sinks)[:, None, None]
            out[0, :, rows] = weights @ v / total
        return out

    def run(**changes):
        operands = inputs | {"out": plain()} | changes
        kernel(**{name: Foreign(np.ascontiguousarray(x)) for name, x in operands.items()})

    run()
    unfilled = plain() + (np.arange(6) == 5)[:, None].astype(np.float32)
    for wrong in (plain(pages=(0, 2)), plain(length=17), plain(sinks=(3, 1)), unfilled):
        with pytest.raises(kcd.Error, match="`out` differs"):
            run(out=wrong)
    with pytest.raises(kcd.Error, match="`key` differs"):
        run(new_key=new_key + 1)


def test_paged_attention_passes_when_right_and_fails_with_a_mistake(user):
    user.plug_in_gpus()
    user.env |= {"KCD_REPRO_LEVEL": 4, "KCD_REPRO_SHRINK_TIME": 0}
    user.python(judge_paged_attention)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_attention_passes_with_a_kernels_roundings_and_fails_with_a_mistake(user, dtype):
    user.plug_in_gpus()
    user.env |= {"KCD_REPRO_LEVEL": 4, "KCD_REPRO_SHRINK_TIME": 0}
    user.python(judge_attention, dtype)
