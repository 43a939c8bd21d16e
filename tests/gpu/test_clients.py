"""The clients on a real GPU: streams, graphs, threads, faults, CuPy, DLPack and kcdctl."""

import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.support.daemon import BUILD_DIR, PATIENCE, SOURCE_DIR, example

AFFINE = {
    "tensors": [{"name": "x", "dtype": "float32", "shape": [64, 64]}],
    "scalars": [{"name": "a", "dtype": "float32", "value": 2}, {"name": "b", "dtype": "int32"}],
    "pointwise": {"code": "out = a * x + b", "outputs": ["out"]},
}

LOOK_UP = {
    "tensors": [
        {"name": "table", "dtype": "float32", "shape": [10]},
        {"name": "where_from", "dtype": "int64", "shape": [4]},
    ],
    "pointwise": {"code": "out = table[where_from]", "outputs": ["out"]},
}


def whole_numbers(torch, *shape):
    """Small enough that every result here is exact."""
    return torch.randint(-100, 100, shape, device="cuda").float()


def kcdctl(*arguments):
    command = [str(word) for word in (BUILD_DIR / "bin/kcdctl", *arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def test_views_that_start_anywhere_give_right_values(torch, kcd):
    affine = kcd.compile(AFFINE)
    memory = whole_numbers(torch, 5000)
    for start in (0, 1, 2, 3, 4, 1, 0):
        x = memory[start:][:4096].view(64, 64)
        assert torch.equal(affine(x=x, b=start), 2 * x + start)
        assert torch.equal(affine(x=x.T, a=0.5, b=1), 0.5 * x.T + 1)


def test_an_output_may_be_passed_in_any_layout_or_be_the_input(torch, kcd):
    affine = kcd.compile(AFFINE)
    both = whole_numbers(torch, 33, 2, 65)
    x, out = both[:, 0], both[:, 1]
    before = x.clone()
    assert affine(x=x, b=1, out=out) is out
    assert torch.equal(both, torch.stack([before, 2 * before + 1], dim=1))
    affine(x=x, b=0, out=x)
    assert torch.equal(x, 2 * before)
    with pytest.raises(kcd.Error, match="`out` overlaps `x`"):
        affine(x=x[1:], b=0, out=x[:-1])


def test_autograd_notices_an_output_that_was_overwritten(torch, kcd):
    weight = whole_numbers(torch, 64, 64).requires_grad_()
    saved = whole_numbers(torch, 64, 64)
    loss = (weight * saved).sum()
    kcd.compile(AFFINE)(x=saved, b=1, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_call_is_in_order_on_the_current_stream(torch, kcd):
    affine = kcd.compile(AFFINE)
    x = torch.zeros(64, 64, device="cuda")
    affine(x=x, b=0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(5)
        out = affine(x=x, b=1)
    stream.synchronize()
    assert torch.equal(out, torch.full_like(x, 11))


@pytest.mark.parametrize("warm", [True, False])
def test_calls_are_captured_in_a_graph_that_outlives_the_kernel(torch, kcd, warm):
    # Each case has code of its own, so that the cold one loads its module during the capture.
    shift = 7 + warm
    code = {"code": f"out = a * x + b + {shift}", "outputs": ["out"]}
    affine = kcd.compile({**AFFINE, "pointwise": code})
    x = whole_numbers(torch, 64, 64)
    if warm:
        affine(x=x, b=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = affine(x=affine(x=x, b=1), a=1.0, b=2)
    del affine
    for _ in range(2):
        x.copy_(whole_numbers(torch, 64, 64))
        graph.replay()
        assert torch.equal(out, 2 * x + 3 + 2 * shift)


def test_attention_replays_from_a_graph(torch, kcd):
    attention = kcd.compile(example("causal.json", target=""))
    shape = (2, 4, 333, 128)
    inputs = {
        name: torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for name in ("query", "key", "value")
    }
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention(**inputs)
    for _ in range(2):
        inputs["query"].normal_()
        graph.replay()
        assert torch.equal(out, attention(**inputs))


def test_threads_that_have_no_context_share_a_kernel(torch, kcd):
    affine = kcd.compile(AFFINE)
    x = whole_numbers(torch, 64, 64)
    outs = [torch.empty_like(x) for _ in range(8)]
    threads = [
        threading.Thread(target=affine, kwargs={"x": x, "b": b, "out": out})
        for b, out in enumerate(outs)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for b, out in enumerate(outs):
        assert torch.equal(out, 2 * x + b)


def test_a_bad_index_is_raised_once_by_check_or_by_the_next_call(torch, kcd):
    look_up = kcd.compile(LOOK_UP)
    table = whole_numbers(torch, 10)
    good, bad = torch.tensor([[0, 9, -1, 3], [0, 10, 1, 2]], device="cuda")
    for notice in (kcd.check, lambda: look_up(table=table, where_from=good)):
        look_up(table=table, where_from=bad)
        torch.cuda.synchronize()
        with pytest.raises(kcd.Error, match="table") as caught:
            notice()
        assert caught.value.code == "FAULT"
        assert torch.equal(look_up(table=table, where_from=good), table[good])
        kcd.check()


def test_a_tensor_on_the_cpu_is_named_with_both_devices(torch, kcd):
    look_up = kcd.compile(LOOK_UP)
    indices = torch.arange(4, device="cuda")
    look_up(table=whole_numbers(torch, 10), where_from=indices)
    with pytest.raises(kcd.Error, match="`table` is on the CPU but `where_from` is on cuda:0"):
        look_up(table=torch.zeros(10), where_from=indices)


def test_an_artifact_for_another_gpu_is_refused_naming_both(torch, kcd):
    major, minor = torch.cuda.get_device_capability()
    other = "sm_80" if major != 8 else "sm_90a"
    with pytest.raises(
        kcd.Error, match=f"compiled for {other}, but cuda:0 .* is sm_{major}{minor}"
    ):
        kcd.compile({**AFFINE, "target": other})(x=whole_numbers(torch, 64, 64), b=0)


def test_cupy_arrays_use_cupys_stream_and_memory(kcd):
    cupy = pytest.importorskip("cupy")
    affine = kcd.compile(AFFINE)
    host = np.arange(35 * 64, dtype=np.float32).reshape(35, 64)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray(host)
        for b in range(3):
            out, turned = affine(x=x, b=b), affine(x=x.T, b=b)
            stream.synchronize()
            assert isinstance(out, cupy.ndarray)
            np.testing.assert_array_equal(out.get(), 2 * host + b)
            np.testing.assert_array_equal(turned.get(), 2 * host.T + b)
        assert affine(x=x[:0], b=0).shape == (0, 64)


def test_a_tensor_that_is_known_only_through_dlpack_is_an_operand(torch, kcd):
    class Opaque:
        def __init__(self, tensor):
            self.__dlpack__ = tensor.__dlpack__
            self.__dlpack_device__ = tensor.__dlpack_device__

    affine = kcd.compile(AFFINE)
    x, out = whole_numbers(torch, 64, 66)[:, 2:], torch.empty(64, 64, device="cuda")
    affine(x=Opaque(x), b=1, out=Opaque(out))
    assert torch.equal(out, 2 * x + 1)
    with pytest.raises(kcd.Error, match="output `out`"):
        affine(x=Opaque(x), b=1)


def test_kcdctl_runs_a_request_or_an_artifact_on_npy_files(kcd, tmp_path):
    request, artifact = tmp_path / "affine.json", tmp_path / "affine.kcd"
    request.write_text(json.dumps(AFFINE))
    artifact.write_bytes(kcd.compile(AFFINE).artifact)
    x = np.asfortranarray(np.arange(7 * 33).reshape(7, 33).astype(">f4"))
    np.save(tmp_path / "x.npy", x)
    for b, file in enumerate([request, artifact]):
        files = ["--in", f"x={tmp_path}/x.npy", "--out", f"out={tmp_path}/out.npy"]
        result = kcdctl("run", file, *files, "--scalar", f"b={b}")
        assert result.returncode == 0, result.stderr
        np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), 2 * x + b)


def end_after_a_fault():
    import kcd
    import torch

    table = torch.arange(10.0, device="cuda")
    where_from = torch.tensor([1, 10, 3, -11], device="cuda")
    print(kcd.compile(LOOK_UP)(table=table, where_from=where_from).cpu().tolist())


def test_a_fault_that_nobody_collected_leaves_nan_and_is_reported_at_exit(kcd):
    code = "from tests.gpu.test_clients import end_after_a_fault; end_after_a_fault()"
    paths = [SOURCE_DIR / "client/python", SOURCE_DIR, os.environ.get("PYTHONPATH", "")]
    ended = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": ":".join(map(str, paths))},
        capture_output=True,
        text=True,
        timeout=3 * PATIENCE,
    )
    assert (ended.returncode, ended.stdout) == (0, "[1.0, nan, 3.0, nan]\n"), ended.stderr
    (report,) = [line for line in ended.stderr.splitlines() if line.startswith("kcd: error: ")]
    assert report == (
        "kcd: error: an earlier launch on cuda:0 gave a wrong result: "
        "pointwise.code, line 1, column 7: an index is out of range for dimension 0 of `table`"
    )


def test_kcdctl_runs_on_random_inputs_and_reports_a_fault(kcd, tmp_path):
    request = tmp_path / "look_up.json"
    request.write_text(json.dumps(LOOK_UP))
    result = kcdctl("run", request)
    assert result.stdout.startswith("out: float32 [4], min "), result.stderr

    np.save(tmp_path / "bad.npy", np.array([1, 10]))
    result = kcdctl("run", request, "--in", f"where_from={tmp_path}/bad.npy")
    assert result.returncode == 1
    assert "table" in result.stderr
