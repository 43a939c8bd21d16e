"""Tuning on a real GPU. Kernels that are tuned in this process have constants that no other test's
do, since the daemon may be shared."""

import json
import logging
import math
import subprocess
import sys

import numpy as np
import pytest

from tests.bench.solitary import own_caches
from tests.gpu.fused_case import described
from tests.support.daemon import BUILD_DIR, SOURCE_DIR


@pytest.fixture(scope="module")
def apart(kcd):
    """An environment with a daemon and records of its own."""
    with own_caches() as environment:
        paths = [SOURCE_DIR / "client/python", SOURCE_DIR, environment.get("PYTHONPATH", "")]
        yield environment | {"KCD_WORKERS": "4", "PYTHONPATH": ":".join(map(str, paths))}


@pytest.fixture
def tune(apart, tmp_path):
    """Gives a request's configurations, all of which `kcdctl tune` must find right."""

    def run(request, tensors):
        file = tmp_path / "request.json"
        file.write_text(json.dumps(request | {"tensors": described(tensors)}))
        command = [BUILD_DIR / "bin/kcdctl", "tune", "--json", "--again", file]
        for name, x in tensors.items():
            np.save(tmp_path / name, (x.float() if x.is_floating_point() else x).cpu().numpy())
            command += ["--in", f"{name}={tmp_path / name}.npy"]
        done = subprocess.run(command, env=apart, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        candidates = json.loads(done.stdout)["candidates"]
        assert [each for each in candidates if "dropped" in each] == []
        return [each["configuration"] for each in candidates]

    return run


@pytest.fixture
def timings(caplog):
    caplog.set_level(logging.INFO, "kcd.tuning")
    return lambda: sum(" timed " in message for message in caplog.messages)


SOFTMAX = "e = exp(x - amax(x)); out = e / sum(e)"
FUSED = {
    "pointwise": ("out = x * x + 1", None, (1001, 333), lambda x: x * x + 1),
    "short rows": (SOFTMAX, [1], (777, 100), lambda x: x.softmax(1)),
    "rows in registers": (SOFTMAX, [1], (300, 4099), lambda x: x.softmax(1)),
    "rows in a cluster": (SOFTMAX, [1], (5, 70000), lambda x: x.softmax(1)),
    "columns": ("out = sum(x)", [0], (9001, 520), lambda x: x.sum(0)),
    "few columns": ("out = argmax(x)", [0], (50001, 40), lambda x: x.argmax(0)),
    "everything": ("out = var(x)", [], (3, 400001), lambda x: x.var()),
}


@pytest.mark.parametrize("name", FUSED)
def test_every_candidate_of_a_fused_kernel_is_right(torch, kcd, tune, name):
    code, dims, shape, reference = FUSED[name]
    dtype = torch.bfloat16 if code == SOFTMAX else torch.float32
    x = torch.randn(shape, dtype=dtype, device="cuda")
    fields = {"code": code, "outputs": ["out"]}
    request = {"pointwise": fields} if dims is None else {"reduction": fields | {"dims": dims}}
    configurations = tune(request, {"x": x})
    assert len(configurations) > 1
    request["tensors"] = described({"x": x})
    kernels = [kcd.compile_async(request | {"configuration": each}) for each in configurations]
    expected = reference(x.double())
    tolerance = {"rtol": 2**-7, "atol": 0} if code == SOFTMAX else {"rtol": 1e-5, "atol": 3e-4}
    for configuration, kernel in zip(configurations, kernels, strict=True):
        found = kernel.result()(x=x).double()
        assert torch.allclose(found, expected.double(), **tolerance), configuration


CAUSAL = "q_idx + 200 >= kv_idx"
# Queries, head dim, dtype, mask, whether there are block lists, and options.
ATTENTION = {
    "dim 128": (500, 128, "bfloat16", CAUSAL, False, {}),
    "dim 64": (500, 64, "bfloat16", CAUSAL, False, {}),
    "dim 256": (500, 256, "float16", CAUSAL, False, {}),
    "lists": (500, 128, "bfloat16", CAUSAL, True, {}),
    "portable lists": (500, 64, "bfloat16", CAUSAL, True, {"portable": True}),
    "float32": (500, 64, "float32", CAUSAL, False, {}),
    "stored bits": (500, 64, "bfloat16", "q_idx % 3 != kv_idx % 5", False, {}),
    "decoding": (1, 128, "bfloat16", "kv_idx >= 9", False, {}),
}


@pytest.mark.parametrize(
    ("name", "backward"),
    [(name, False) for name in ATTENTION] + [(x, True) for x in ATTENTION if x != "decoding"],
)
def test_every_candidate_of_attention_is_right(torch, kcd, tune, name, backward):
    from tests.gpu.attention_case import Blocks, Case

    queries, dim, dtype, mask, listed, options = ATTENTION[name]
    keys = 700 if queries > 1 else 9000
    case = Case.random(queries, keys, dim, getattr(torch, dtype), mask_mod=mask, options=options)
    if listed:
        chosen = torch.rand(1, 1, 4, 6, device="cuda")
        case.blocks = Blocks((128, 128), chosen < 0.4, chosen > 0.7)
    tensors = dict(case.arguments)
    if backward:
        out, lse, _ = case.forward()
        seeds = {"grad_out": torch.randn_like(out), "grad_lse": torch.randn_like(lse)}
        tensors |= {"out": out, "lse": lse} | seeds
    request = case.request(backward=backward)
    configurations = tune(request, tensors)
    kernels = [kcd.compile_async(request | {"configuration": each}) for each in configurations]
    for configuration, kernel in zip(configurations, kernels, strict=True):
        print(configuration)
        results = kernel.result()(**tensors)
        kcd.check()
        if backward:
            case.backward = lambda *given, kernel=kernel: kernel.result()(
                **case.arguments, **dict(zip(("out", "lse", *seeds), given, strict=True))
            )
            case.check()
        else:
            case.check_forward(results)


@pytest.mark.parametrize("key_form", ["packed", "paged"])
def test_every_candidate_of_attention_over_sequences_is_right(torch, kcd, tune, key_form):
    from tests.gpu.sequence_case import SequenceCase

    case = SequenceCase.random(
        [300, 1, 5], [400, 900, 5], 128, key_form=key_form, appends=key_form == "paged",
        bounded=False, mask_mod="kv_idx - q_idx <= shift[b]",
    )  # fmt: skip
    requests = [case.request() | {"configuration": x} for x in tune(case.request(), case.arguments)]
    assert len(requests) > 4
    for kernel in [kcd.compile_async(each) for each in requests]:
        case.check_forward(kernel.result()(**case.arguments)[-2:])


def test_every_candidate_of_float8_attention_is_right(kcd, case, tune):
    from tests.gpu.test_attention_forms import all_in_float8

    problem = all_in_float8(case(400, 2500, 128, mask_mod="kv_idx <= 2100 + q_idx"))
    request = problem.request()
    candidates = tune(request, problem.arguments)
    for kernel in [kcd.compile_async(request | {"configuration": each}) for each in candidates]:
        problem.check_forward(kernel.result()(**problem.arguments))


def test_tuning_changes_no_operand_and_keeps_to_the_callers_stream(torch, kcd, timings):
    x = torch.zeros(1 << 22, device="cuda")
    request = {
        "tensors": described({"x": x}),
        "pointwise": {"code": "x = x + 8.125", "outputs": ["x"]},
    }
    kernel = kcd.compile(request, tune=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        x += 1
        kernel(x=x)
    torch.cuda.synchronize()
    assert timings() == 1
    assert x.unique().tolist() == [9.125]


def test_results_that_are_not_finite_do_not_get_a_candidate_dropped(torch, tune):
    x = torch.tensor([math.nan, math.inf, -math.inf, 0, 1e38] * 999, device="cuda")
    assert len(tune({"pointwise": {"code": "out = x * 9", "outputs": ["out"]}}, {"x": x})) > 1


def test_nothing_is_timed_while_a_graph_is_captured(torch, kcd, timings):
    x = torch.ones(1 << 16, device="cuda")
    code = {"code": "out = x * 8.375", "outputs": ["out"]}
    kernel = kcd.compile({"tensors": described({"x": x}), "pointwise": code}, tune=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernel(x=x)
    graph.replay()
    assert (timings(), out.unique().tolist()) == (0, [8.375])


def test_an_index_out_of_range_is_reported_while_tuning(torch, kcd):
    tensors = {"t": torch.ones(8, device="cuda"), "i": torch.full([999], 8, device="cuda")}
    code = {"code": "out = t[i] * 8.625", "outputs": ["out"]}
    kernel = kcd.compile({"tensors": described(tensors), "pointwise": code}, tune=True)
    with pytest.raises(kcd.Error, match="out of range"):
        kernel(**tensors)
    kcd.check()


def train_with_max_autotune():
    import kcd.torch
    import torch
    from kcd.torch._backend import backend
    from torch.nn.attention.flex_attention import flex_attention

    def model(attention, q, k, v):
        return (attention(q, k, v) * 3).float().square().mean(-1).tanh().sum()

    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("kcd.tuning").setLevel(logging.INFO)
    torch.manual_seed(0)
    shape = (2, 4, 1024, 128)
    inputs = [torch.randn(shape, dtype=torch.half, device="cuda").requires_grad_() for _ in "qkv"]
    compiled = torch.compile(model, backend=backend, mode="max-autotune")
    found = torch.autograd.grad(compiled(flex_attention, *inputs), inputs)
    expected = torch.autograd.grad(
        model(torch.nn.functional.scaled_dot_product_attention, *(x.float() for x in inputs)),
        inputs,
    )
    for each, exact in zip(found, expected, strict=True):
        assert (each - exact).float().norm() <= 0.01 * exact.float().norm()
    kcd.check()


def test_max_autotune_tunes_both_passes_once_for_all_processes(torch, apart):
    code = "from tests.gpu.test_tuning import *; train_with_max_autotune()"
    options = {"env": apart, "cwd": SOURCE_DIR, "text": True}
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], **options).splitlines()
        for _ in range(2)
    )
    assert any(" timed " in line for line in first)
    assert second == [x for x in first if " timed " not in x and "still compiling" not in x]
    listed = subprocess.check_output([BUILD_DIR / "bin/kcdctl", "tune", "--list"], **options)
    for kernel in ("attention", "attention backward"):
        assert f"{kernel}: query float16[2, 4, 1024, 128]" in listed


@pytest.mark.parametrize("length", [33001, 70000, 130000])
def test_a_row_has_the_same_bits_with_and_without_a_cluster(torch, kcd, length):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no clusters")
    x = torch.randn(5, length, device="cuda")
    reduction = {"code": SOFTMAX, "dims": [1], "outputs": ["out"]}
    request = {"tensors": described({"x": x}), "reduction": reduction}
    kernels = [kcd.compile(request | {"configuration": f"clusters={n}"}) for n in (1, 0)]
    assert torch.equal(kernels[0](x=x), kernels[1](x=x))
