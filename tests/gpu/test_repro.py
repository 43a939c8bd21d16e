"""Repros on a real GPU: the reference against real kernels, and failures that need a driver."""

import json
import os
import subprocess
from functools import partial

import pytest

from tests.gpu import test_attention_random, test_sequences
from tests.gpu.fused_case import described, example
from tests.gpu.test_attention_forms import all_in_float8
from tests.repro.support import checking, files_in, relabelled
from tests.support.daemon import BUILD_DIR


@pytest.fixture
def repros(kcd, tmp_path):
    with checking(tmp_path / "repros") as folder:
        yield folder


def kcdctl(*arguments, **variables):
    command = [BUILD_DIR / "bin/kcdctl", *arguments]
    env = {k: v for k, v in os.environ.items() if not k.startswith("KCD_REPRO_")} | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


WITH_DROPOUT = range(test_attention_random.CASES, test_attention_random.CASES + 10)


@pytest.mark.parametrize("seed", [*range(0, 100, 6), *WITH_DROPOUT])
def test_right_attention_raises_no_alarm(torch, kcd, repros, seed):
    test_attention_random.test_a_random_problem_matches_the_reference(torch, kcd, seed)
    assert len(list(repros.glob("before-launch-*"))) >= 2


def test_float8_and_latent_attention_raise_no_alarm(case, repros):
    all_in_float8(case(200, 2500, 128)).forward()
    case(1, 700, 576, value_dim=512, heads=16, key_heads=1).made_latent().forward()
    assert len(list(repros.glob("before-launch-*"))) == 2


@pytest.mark.parametrize("seed", range(0, 150, 5))
def test_right_attention_over_sequences_raises_no_alarm(torch, support, repros, seed):
    from tests.gpu.sequence_case import SequenceCase

    test_sequences.test_a_random_problem_matches_the_reference(torch, SequenceCase.random, seed)
    assert list(repros.glob("before-launch-*"))


@pytest.mark.parametrize(
    ("queries", "keys", "dtype", "options"),
    [
        (2048, 2048, "bfloat16", {}),
        (1, 30000, "float16", {}),
        (200, 300, "float32", {"allow_tf32": True}),
    ],
)
def test_long_decoding_and_tf32_attention_raise_no_alarm(
    torch, kcd, repros, queries, keys, dtype, options
):
    from tests.gpu.attention_case import Case

    case = Case.random(queries, keys, 128, getattr(torch, dtype), key_heads=1, options=options)
    case.check()
    assert len(list(repros.glob("before-launch-*"))) == 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("code", "dims"),
    [
        ("out = silu(x * 9) * gelu(y) + erf(x) / (y * y + 1) - tan(x) * (x > y)", None),
        ("e = exp(x * 5 - amax(x * 5)); out = e / sum(e) + var(y) + argmax(y)", [-1]),
        ("out = sum(x * 0 + 0.1) + mean(x * y)", [0]),
        ("out = sum(abs(x))", []),
    ],
)
def test_right_fused_kernels_raise_no_alarm(torch, kcd, repros, code, dims, dtype):
    x, y = torch.randn(2, 3000, 1000, device="cuda").to(getattr(torch, dtype))
    body = {"code": code, "outputs": ["out"]}
    kernel = {"pointwise": body} if dims is None else {"reduction": {**body, "dims": dims}}
    kcd.compile({"tensors": described({"x": x, "y": y}), **kernel})(x=x, y=y)
    assert len(list(repros.glob("before-launch-*"))) == 1


@pytest.mark.parametrize("backward", [False, True])
def test_a_mask_that_is_off_by_one_is_caught_and_replays_from_its_artifact(
    torch, kcd, repros, tmp_path, backward
):
    from tests.gpu.attention_case import Case

    case = Case.random(300, 300, mask_mod="q_idx >= kv_idx")
    out, lse, _ = case.forward()
    artifact = kcd.compile(case.request(backward=backward)).artifact
    (tmp_path / "k.kcd").write_bytes(relabelled(artifact, "q_idx >= kv", "q_idx >  kv"))
    more = {"out": out, "lse": lse, "grad_out": torch.randn_like(out), "grad_lse": lse * 0}
    with pytest.raises(kcd.Error, match="differs from the float64 reference") as caught:
        kcd.load(tmp_path / "k.kcd")(**case.arguments, **(more if backward else {}))
    (repro,) = files_in(str(caught.value))
    assert "it fails as it was recorded" in kcdctl("replay", repro).stderr


def test_a_backward_request_replays_on_its_own_forward_pass(kcd, tmp_path):
    request = example("softcap_backward")
    for tensor in request["tensors"]:
        tensor["shape"][:3] = [1, 2, 200]
    (tmp_path / "k.json").write_text(json.dumps(request))
    replay = kcdctl("replay", tmp_path / "k.json")
    assert "its results match the reference" in replay.stdout, replay.stderr


def test_a_checked_kernel_can_be_captured_in_a_graph(torch, kcd, repros):
    x, out = torch.ones(2, 1000, device="cuda")
    body = {"code": "out = x * 3", "outputs": ["out"]}
    kernel = kcd.compile({"tensors": described({"x": x}), "pointwise": body})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(x=x, out=out)
    x.fill_(2)
    graph.replay()
    assert out.eq(6).all()


def test_an_illegal_address_leaves_a_repro_that_shrinks(kcd, tmp_path):
    request = example("saxpy")
    request["source"]["code"] = request["source"]["code"].replace(
        "  if (i < n)", "  if (i == 7) y[1LL << 40] = 0;\n  if (i < n)"
    )
    (tmp_path / "k.json").write_text(json.dumps(request))
    settings = {"KCD_REPRO_LEVEL": "3", "KCD_REPRO_SHRINK_TIME": "0", "KCD_REPRO_DIR": tmp_path}
    (repro,) = files_in(kcdctl("run", tmp_path / "k.json", **settings).stderr)
    message = kcdctl("replay", repro).stderr
    assert "it fails as it was recorded" in message and "illegal memory access" in message
    result = kcdctl("minify", repro, "-o", tmp_path / "small.repro", "--time-limit", "20s")
    assert result.returncode == 0, result.stderr
    assert "it fails as it was recorded" in kcdctl("replay", tmp_path / "small.repro").stderr


def test_a_failure_that_a_driver_variable_causes_replays_without_it(kcd, tmp_path):
    request = example("saxpy")
    request["source"]["ptx"] = True
    (file := tmp_path / "k.json").write_text(json.dumps(request))
    # Or else the driver would need to compile the PTX only once.
    kcdctl_uncached = partial(kcdctl, CUDA_CACHE_DISABLE="1")
    settings = {"KCD_REPRO_LEVEL": "3", "KCD_REPRO_DIR": tmp_path, "CUDA_DISABLE_PTX_JIT": "1"}
    assert kcdctl_uncached("run", file).returncode == 0
    assert kcdctl_uncached("run", file, **settings).returncode == 1
    replay = kcdctl_uncached("replay", tmp_path / "latest.repro")
    assert replay.returncode == 1 and "with CUDA_DISABLE_PTX_JIT=1" in replay.stderr
