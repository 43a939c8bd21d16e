"""What is the host target's own: arrays, threads, the system's compiler, and trust."""

import json
import os
import platform
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from tests.client.user import finish
from tests.support.daemon import SOURCE_DIR, kernel

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")


def request(code, dims=None, target="host", **arrays):
    tensors = [{"name": n, "dtype": x.dtype.name, "shape": x.shape} for n, x in arrays.items()]
    body = {"code": code, "outputs": ["out"]}
    family = {"pointwise": body} if dims is None else {"reduction": body | {"dims": dims}}
    return {"target": target, "tensors": tensors, **family}


def test_numpy_arrays_go_in_and_come_out_in_their_own_order(kcd):
    x, y = np.arange(12.0).reshape(3, 4), np.arange(4, dtype=np.int32)
    add = kcd.compile(request("out = x + y", x=x, y=y))
    for given in (x, x + 1, np.asfortranarray(x), x[:0], np.broadcast_to(x[:1], (5, 4))):
        out = add(x=given, y=y)
        assert isinstance(out, np.ndarray)
        np.testing.assert_array_equal(out, given + y)
    assert add(x=np.asfortranarray(x), y=y).flags.f_contiguous
    assert kcd.compile(request("out = sum(x)", [], x=x))(x=x).shape == ()


def test_an_integer_scalar_takes_a_whole_float_and_no_other(kcd):
    x = np.arange(4)
    scalars = [{"name": "n", "dtype": "int32"}, {"name": "on", "dtype": "bool"}]
    scale = kcd.compile(request("out = x * n if on else x", x=x) | {"scalars": scalars})
    for n, on in ((3.0, 1.0), (-2.0, 1.0), (5.0, 0.0), (2, True)):
        np.testing.assert_array_equal(scale(x=x, n=n, on=on), x * n if on else x)
    for n in (2.5, np.inf, np.nan, 1e30):
        with pytest.raises(kcd.Error, match="`n`"):
            scale(x=x, n=n, on=1.0)


def test_an_array_that_would_be_misread_or_must_not_change_is_refused(kcd):
    x = np.arange(4.0)
    double = kcd.compile(request("out = x * 2", x=x))
    out = np.empty(4)
    double(x=x, out=out)
    out.flags.writeable = False
    for operands, words in [
        ({"x": x, "out": out}, "`out` is read-only"),
        ({"x": x.astype(">f8")}, "other byte order"),
        ({"x": np.ma.masked_less(x, 2)}, "is masked"),
        ({"x": x[::-1]}, "neither may be negative"),
        ({"x": np.zeros(4, "f8,i4")["f0"]}, "not whole elements"),
    ]:
        with pytest.raises(kcd.Error, match=words):
            double(**operands)


def test_tensors_of_two_libraries_can_be_mixed(kcd, torch):
    x = np.arange(4.0)
    add = kcd.compile(request("out = x + y", x=x, y=x))
    assert add(x=x, y=torch.tensor(x)).tolist() == [0, 2, 4, 6]
    assert torch.equal(add(x=torch.tensor(x), y=x), torch.tensor(x) * 2)
    with pytest.raises(kcd.Error, match="`y` is on meta but the kernel is for the host"):
        add(x=x, y=torch.tensor(x).to("meta"))


def test_a_fault_is_raised_by_its_own_call_and_the_least_integer_can_be_divided(kcd):
    x = np.array([np.iinfo(np.int32).min, 7], np.int32)
    divide = kcd.compile(request("out = x // y + x % y", x=x, y=x))
    with pytest.raises(kcd.Error, match="divided by zero"):
        divide(x=x, y=x * 0)
    assert divide(x=x, y=x * 0 - 1).tolist() == [x[0], -7]


def test_kernels_that_come_and_go_are_never_taken_for_each_other(kcd, tmp_path):
    x = np.ones(1)
    for factor in (2, 3):
        artifact = kcd.compile(request(f"out = x * {factor}", x=x)).artifact
        (tmp_path / f"{factor}.kcd").write_bytes(artifact)
    descriptors = len(os.listdir("/proc/self/fd"))
    kept = []
    for number in range(40):
        factor = 2 + number % 2
        loaded = kcd.load(tmp_path / f"{factor}.kcd")
        assert loaded(x=x).item() == factor
        kept += [loaded] * (number % 3 == 0)
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_equal_arguments_give_equal_results_wherever_they_lie(kcd):
    x = np.repeat(np.linspace(-3, 3, 200, dtype=np.float32)[:, None], 531, 1)
    code = "y = tanh(x) + erf(x) * exp(x); out = all(y == amax(y))"
    assert kcd.compile(request(code, [1], x=x))(x=x).all()


def test_a_very_long_expression_is_compiled_as_scalar_code(kcd):
    x = np.linspace(-1, 1, 9)
    expected = x
    for _ in range(300):
        expected = np.sin(expected) + x
    long = kcd.compile(request("out = x" + "; out = sin(out) + x" * 300, x=x))
    np.testing.assert_allclose(long(x=x), expected, atol=1e-12)
    assert b"Outlined" in long.artifact


@x86_only
@pytest.mark.parametrize("level", ["host_x86_64", "HOST_X86-64-V3"])
def test_a_lower_level_runs_here_too(kcd, torch, level):
    if "V3" in level and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this CPU lacks AVX2")
    x = np.linspace(-100, 80, 1001, dtype=np.float32)
    got = kcd.compile(request("out = exp(x) + atan(x) * sin(x)", target=level, x=x))(x=x)
    x = x.astype(np.float64)
    np.testing.assert_allclose(got, np.exp(x) + np.arctan(x) * np.sin(x), rtol=1e-6, atol=1e-6)


def print_sums():
    """From four threads at once, and then from a forked process."""
    import kcd

    x = np.random.default_rng(0).random((3001, 700), np.float32)
    kernels = [kcd.compile(request("out = sum(x)", dims, x=x)) for dims in ([], [0])]

    def sums(_):
        return b"".join(each(x=x).tobytes() for each in kernels)

    with ThreadPoolExecutor(4) as threads:
        (result,) = set(threads.map(sums, range(16)))
    if os.fork() == 0:
        os._exit(sums(0) != result)
    assert os.wait()[1] == 0
    print(result.hex())


def test_a_sum_has_the_same_bits_on_any_threads_and_after_a_fork(user):
    results = set()
    for count, preload in [(1, ""), (5, ""), (3, "import ctypes; ctypes.CDLL('libgomp.so.1'); ")]:
        user.env["OMP_NUM_THREADS"] = count
        code = preload + "from tests.host.test_target import print_sums; print_sums()"
        results.add(finish(user.start(sys.executable, "-c", code)))
    assert len(results) == 1


def sum_in_a_child_of_pytorch():
    import torch

    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()
    if os.fork() == 0:
        signal.alarm(50)
        import kcd

        x = np.ones(1 << 20, np.float32)
        os._exit(int(kcd.compile(request("out = sum(x)", [], x=x))(x=x) != x.size))
    assert os.wait()[1] == 0


def test_a_process_that_was_forked_before_it_loaded_kcd_does_not_wait_for_lost_threads(user):
    code = "from tests.host.test_target import sum_in_a_child_of_pytorch as run; run()"
    finish(user.start(sys.executable, "-c", code))


def test_kcdctl_runs_a_request_or_its_artifact_with_no_gpu(user):
    x = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    np.save(user.folder / "x.npy", x)
    user.write("norm.json", request("out = x / sum(x)", [1], target="", x=x))
    user.kcdctl("compile", "norm.json", "--target", "host", "-o", "norm.kcd")
    for file in (["norm.json", "--target", "host"], ["norm.kcd"]):
        user.kcdctl("run", *file, "--in", "x=x.npy", "--out", "out=out.npy")
        np.testing.assert_array_equal(np.load(user.folder / "out.npy"), x / x.sum(1)[:, None])
    shown = user.kcdctl("inspect", "norm.kcd", "--dump", "parts")
    assert re.search(r"for host_\w+, .* with (gcc|clang) \d", shown)
    assert (user.folder / "parts/host.so").read_bytes().startswith(b"\x7fELF")


def test_attention_is_refused_on_the_host(user):
    refusal = user.refusal("compile", SOURCE_DIR / "examples/causal.json", "--target", "host")
    assert "the host runs only `pointwise`, `reduction` and `program`" in refusal


@x86_only
def test_another_kind_of_cpu_is_refused_by_the_daemon_and_by_the_launcher(user, daemon):
    user.env["KCD_ADDRESS"] = daemon.address
    name = user.write("arm.json", kernel(target="host_aarch64"))
    assert "not for host_aarch64" in user.refusal("compile", name)
    artifact = daemon.schema.Artifact.FromString(
        daemon.compile(kernel(target="host")).artifact[52:]
    )
    artifact.target = "host_aarch64"
    refusal = user.refusal("run", user.write_artifact("arm.kcd", artifact))
    assert "compiled for host_aarch64, but this CPU is host_x86_64" in refusal


def test_the_bytes_do_not_depend_on_where_they_were_compiled(start_daemon):
    fresh = kernel(target="host", call={"no_cache": True})
    assert start_daemon().compile(fresh).artifact == start_daemon().compile(fresh).artifact


def test_a_missing_compiler_is_named_and_a_new_one_is_noticed(user, start_daemon):
    compiler = user.folder / "tools/bin/c++"
    compiler.parent.mkdir(parents=True)
    compiler.write_text("")
    user.env["KCD_ADDRESS"] = start_daemon("--cxx", compiler).address
    name = user.write("k.json", kernel(target="host"))
    user.kcdctl("compile", name, "--target", "sm_80")
    compiler.unlink()
    refusal = user.refusal("compile", name)
    assert f"cannot start {compiler}: No such file" in refusal and "--cxx" in refusal

    def install(version):
        compiler.write_text(f'#!/bin/sh\n# {version}\nexec /usr/bin/c++ "$@"\n')
        compiler.chmod(0o755)

    def served_from():
        return json.loads(user.kcdctl("compile", name, "--json"))["served_from"]

    install("old")
    assert [served_from(), served_from()] == ["compiled", "memory"]
    install("newer")
    assert served_from() == "compiled"


def test_native_code_is_taken_from_a_tcp_daemon_only_if_that_is_allowed(user, start_daemon):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    start_daemon("--listen", address)
    user.env["KCD_ADDRESS"] = address
    name = user.write("k.json", kernel(target="host"))
    assert "KCD_TRUST_HOST_CODE=1" in user.refusal("run", name)
    user.kcdctl("compile", name, "--target", "sm_80")
    user.env["KCD_TRUST_HOST_CODE"] = 1
    assert "out: float32 [1024]" in user.kcdctl("run", name)


def test_native_code_is_refused_from_a_tcp_daemon_that_was_asked_for_a_gpu_kernel(user, daemon):
    answer = daemon.compile(kernel(target="host")).SerializeToString()
    methods = {"CompileKernel": grpc.unary_unary_rpc_method_handler(lambda *_: answer)}
    service = grpc.method_handlers_generic_handler("kcd.v1.CompileService", methods)
    mock = grpc.server(ThreadPoolExecutor(1), [service])
    user.env["KCD_ADDRESS"] = f"127.0.0.1:{mock.add_insecure_port('127.0.0.1:0')}"
    mock.start()
    try:
        assert "native code" in user.refusal("run", user.write("k.json", kernel()))
    finally:
        mock.stop(0).wait()


def test_bench_times_an_artifact_and_counts_only_what_is_looked_up(user):
    x, ids = np.ones((8, 16), np.float32), np.ones((8, 1), np.int64)
    code = "out = x + table[ids, index(-1)]"
    user.write("k.json", request(code, x=x, ids=ids, table=np.ones((5000, 16), np.float32)))
    user.kcdctl("compile", "k.json", "-o", "k.kcd")
    figures = json.loads(user.kcdctl("bench", "k.kcd", "--json"))
    assert figures["bytes"] == 3 * x.nbytes + ids.nbytes

    user.write("k.json", request(code, x=x, ids=ids, table=x[:1]))
    complaint = user.refusal("bench", "k.json")
    assert "out of range" in complaint and "some were random" in complaint


def test_bench_counts_each_element_once_and_the_scores_that_a_mask_keeps(user):
    x, row = np.ones((64, 256), np.float32), np.ones((64, 256), np.int8)
    in_place = request("x += row", x=x, row=row)
    in_place["pointwise"]["outputs"] = ["x"]
    in_place["tensors"][1]["strides"] = [0, 1]
    name = user.write("k.json", in_place)
    figures = json.loads(user.kcdctl("bench", name, "--json"))
    assert figures["bytes"] == 2 * x.nbytes + 256
    assert figures["seconds"] > 0 and "operations" not in figures
    assert re.fullmatch(r"k.json on the CPU: .* [um]s .* GB/s\n", user.kcdctl("bench", name))

    user.plug_in_gpus()
    shape = [1, 2, 1024, 64]
    tensors = [{"name": n, "dtype": "bf16", "shape": shape} for n in ("query", "key", "value")]
    user.write("a.json", {"tensors": tensors, "attention": {"mask_mod": "q_idx >= kv_idx"}})
    operations = json.loads(user.kcdctl("bench", "a.json", "--json"))["operations"]
    assert operations == pytest.approx(4 * 64 * 2 * 1024 * 1025 / 2, rel=0.01)
