"""The Python package on the stand-in driver. Each check runs in an interpreter of its own."""

import copy
import ctypes
import math
import os
import re
import sys
from pathlib import Path

import kcd
import numpy as np
import pytest

from tests.client.arrays import CuPyArray, Foreign, Unversioned, install_cupy, take_log
from tests.client.user import finish, read_artifact
from tests.support.daemon import SOURCE_DIR, kernel


@pytest.fixture
def run(user, schema):
    user.plug_in_gpus()
    for name in ("affine", "steps"):
        user.write_artifact(f"{name}.kcd", read_artifact(schema, name))
    return user.python


def floats(count):
    return np.arange(count, dtype=np.float32)


def launches():
    return [line for line in take_log() if line.startswith("launch")]


def warm_calls():
    stream = install_cupy()
    affine = kcd.load("affine.kcd")
    for turn in range(3):
        stream.ptr = 10 + turn
        x = CuPyArray.of(floats(4) + turn)
        assert affine(x=x, a=0.5 * turn).tolist() == (x.array * 0.5 * turn).tolist()
        assert affine(b=turn, a=2, x=x).tolist() == (x.array * 2 + turn).tolist()
        assert affine(x=x, a=np.float32(2), b=np.int64(turn))[0] == 3 * turn
        assert affine(x=x, a=True, b=float(turn))[0] == 2 * turn
        assert affine(x=CuPyArray.of(floats(5 + turn)), a=1.0).shape == (5 + turn,)

        out = CuPyArray.of(np.zeros(8, np.float32)[::2])
        assert affine(x=x, a=1.0, out=out) is out
        assert out.array.base.tolist()[:4] == [turn, 0, turn + 1, 0]
        assert affine(x=x, a=-1.0, out=x).tolist() == (-out.array).tolist()
        log = take_log()
        assert sum(f"stream={stream.ptr} " in line for line in log) == 7
        assert not any(line.startswith("wait") for line in log)
    assert affine(x=CuPyArray.of(floats(0)), a=1.0).shape == (0,)
    assert launches() == []


def test_warm_calls_take_new_addresses_numbers_and_streams(run):
    run(warm_calls)


def warm_refusals():
    install_cupy()
    affine = kcd.load("affine.kcd")
    memory = floats(16)
    x, out = CuPyArray.of(memory[:8]), CuPyArray.of(memory[8:])
    affine(x=x, out=out, a=1.0, b=1)
    affine(x=x, out=out, a=1.0, b=1.0)
    take_log()
    for operands, message in [
        ({"out": CuPyArray.of(memory[4:12])}, "`out` overlaps `x`"),
        ({"b": 2**31}, "`b` is int32, which cannot hold"),
        ({"b": 2**70}, "`b` is int32"),
        ({"a": 10**400}, "`a` is too large"),
        ({"b": 1.5}, "`b` is int32, but got 1.5"),
        ({"x": CuPyArray.of(memory.view(np.int32)[:8])}, "`x` is int32"),
        ({"x": CuPyArray.of(memory[7::-1])}, "neither may be negative"),
        ({"x": [1.0] * 8}, "`x` is a list; pass a tensor or a number"),
        ({"x": memory[:8]}, '`x` is on the CPU but `out` is on cuda:0; move it with .to\\("cuda'),
        ({"out": Foreign(memory[8:], device=1)}, "`out` is on cuda:1 but `x` is on cuda:0"),
        ({"c": 1}, "no operand `c`"),
    ]:
        with pytest.raises(kcd.Error, match=message) as caught:
            affine(**{"x": x, "out": out, "a": 1.0, "b": 1, **operands})
        assert caught.value.code == "INVALID_ARGUMENT"
    with pytest.raises(kcd.Error, match="by name"):
        affine(x, 1.0)
    assert launches() == []


def test_wrong_operands_are_refused_even_after_a_warm_call(run):
    run(warm_refusals)


def growing_workspace():
    install_cupy()
    steps = kcd.load("steps.kcd")
    x = CuPyArray.of(np.zeros((8, 64), np.float16))
    for rows in (2, 1, 500, 3):
        assert steps(x=x, rows=rows) is x
        assert f"fill stream=0 words={rows}" in (log := take_log())
        assert not any(line.startswith("allocate") for line in log)


def test_the_workspace_comes_from_the_framework_and_follows_an_integer(run):
    run(growing_workspace)


def dlpack_tensors():
    affine = kcd.load(Path("affine.kcd"))
    for kind in (Foreign, Unversioned):
        array = floats(8)[4:]
        references = sys.getrefcount(array)
        assert affine(x=kind(array), a=2).array.tolist() == [8, 10, 12, 14]
        assert take_log()[-1].startswith("wait")
        assert sys.getrefcount(array) == references

    frozen = floats(4)
    frozen.flags.writeable = False
    assert affine(x=Foreign(frozen), a=1).array.tolist() == [0, 1, 2, 3]
    with pytest.raises(kcd.Error, match="`out` is read-only"):
        affine(x=Foreign(floats(4)), out=Foreign(frozen), a=1)

    install_cupy().ptr = 9
    out = Foreign(np.zeros(4, np.float32))
    affine(x=CuPyArray.of(floats(4)), out=out, a=3)
    assert (out.array.tolist(), out.streams) == ([0, 3, 6, 9], [9])


def test_any_dlpack_tensor_can_be_an_operand(run):
    run(dlpack_tensors)


def faults():
    install_cupy()
    affine = kcd.load("affine.kcd")
    x = CuPyArray.of(floats(4))
    for notice in (kcd.check, lambda: affine(x=x, a=1.0, b=0)):
        affine(x=x, a=1.0, b=-1)
        with pytest.raises(kcd.Error, match="b is negative") as caught:
            notice()
        assert caught.value.code == "FAULT"
        notice()


def test_a_fault_is_raised_once_by_check_or_the_next_call(run):
    run(faults)


def faults_before_a_replay():
    from kcd.torch._backend.cuda_graphs import fault_taker

    install_cupy()
    affine, take_faults = kcd.load("affine.kcd"), fault_taker(0)
    take_faults()
    affine(x=CuPyArray.of(floats(4)), a=1.0, b=-1)
    take_log()
    with pytest.raises(kcd.Error, match="b is negative"):
        take_faults()
    assert take_faults() is not None
    assert take_log() == []


def test_the_backend_takes_faults_without_a_launch_or_a_wait(run):
    run(faults_before_a_replay)


def uncollected_fault(collects):
    install_cupy()
    kcd.load("affine.kcd")(x=CuPyArray.of(floats(4)), a=1.0, b=-1)
    if os.fork() == 0:
        sys.exit()
    os.wait()
    if collects:
        with pytest.raises(kcd.Error):
            kcd.check()


@pytest.mark.parametrize("collects", [False, True])
def test_a_fault_that_nobody_collected_is_reported_once_at_exit(run, user, collects):
    _, errors = user.start_python(uncollected_fault, collects).communicate()
    report = "kcd: error: an earlier launch on cuda:0 gave a wrong result: b is negative\n"
    assert errors == ("" if collects else report)


def targets():
    request = kernel()
    del request["target"]
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert target_of(kcd.compile_async(request).result()) == "sm_90a"
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 1)
    driver.cuCtxPushCurrent_v2(context)
    assert target_of(kcd.compile_async(request).result()) == "sm_80"

    first = kcd.compile(request | {"target": "cuda:0"})
    assert target_of(first) == "sm_90a"
    first(x=Foreign(floats(1024), device=1), out=Foreign(floats(1024), device=1))
    for wrong, message in [("cuda:2", "there is no cuda:2"), ("cuda:x", "names no GPU")]:
        with pytest.raises(kcd.Error, match=message):
            kcd.compile(request | {"target": wrong})


def target_of(compiled):
    return re.search(rb"sm_\d+a?", compiled.artifact)[0].decode()


def test_a_kernel_is_compiled_for_the_callers_gpu_or_the_one_that_it_names(run):
    run(targets)


def real_variants():
    install_cupy()
    square = kcd.compile(
        {
            "tensors": [{"name": "x", "dtype": "float32", "shape": [64, 64]}],
            "pointwise": {"code": "y = x * x; z = y > 1", "outputs": ["z", "y"]},
        }
    )
    memory = floats(10000)
    for start in (0, 1, 2, 3, 0, 1):
        z, y = square(x=CuPyArray.of(memory[start:][:4096].reshape(64, 64)))
        assert (z.dtype, y.dtype, y.shape) == (bool, np.float32, (64, 64))
    for rows in range(2, 50):
        square(x=CuPyArray.of(memory[: rows * 72].reshape(rows, 72)))
    assert len(launches()) == 6 + 48


def test_alignment_asks_the_daemon_for_a_variant_and_sizes_do_not(run, user):
    run(real_variants)
    assert user.status()["requests"] == 2


def described_output():
    install_cupy()
    add = kcd.compile(
        {
            "tensors": [
                {"name": "x", "dtype": "float32", "shape": [8, 16]},
                {"name": "y", "dtype": "float32", "shape": [1, 16]},
                {"name": "out", "dtype": "float16", "shape": [8, 16]},
            ],
            "pointwise": {"code": "out = x + y", "outputs": ["out"]},
        }
    )
    out = add(x=CuPyArray.of(floats(5).reshape(5, 1)), y=CuPyArray.of(floats(35).reshape(7, 5).T))
    assert (out.dtype, out.shape) == (np.float16, (5, 7))


def test_an_output_that_the_request_describes_keeps_its_dtype_in_other_variants(run):
    run(described_output)


def requests():
    plain = kernel(
        scalars=[
            {"name": "low", "dtype": "float32", "value": "-Infinity"},
            {"name": "on", "dtype": "bool", "value": 1},
        ],
        pointwise={"code": "out = x if on else low", "outputs": ["out"]},
    )
    pythonic = copy.deepcopy(plain)
    pythonic["tensors"][0].update(dtype=np.float32, shape=(np.int64(1024),))
    pythonic["scalars"][0].update(dtype=np.dtype("float32"), value=-math.inf)
    pythonic["scalars"][1].update(dtype=bool, value=True)
    compiled = kcd.compile(plain)
    assert kcd.compile(pythonic).artifact == compiled.artifact
    assert copy.deepcopy(compiled).artifact == compiled.artifact

    for request, message in [
        (kernel(tensor=[]), "^unknown field `tensor`; did you mean `tensors`"),
        (kernel(pointwise={"code": abs}), "^pointwise.code: a builtin_function_or_method cannot"),
        (kernel(pointwise={"code": "out = y", "outputs": ["out"]}), "unknown name `y`"),
        ("k.json", r"kcd\.load\(\) reads files"),
    ]:
        with pytest.raises(kcd.Error, match=message):
            kcd.compile(request)
    with pytest.warns(UserWarning, match="spare") as caught:
        kcd.compile(kernel(scalars=[{"name": "spare", "dtype": "int32"}]))
    assert caught[0].filename == __file__


def test_a_request_takes_pythons_own_types_and_errors_name_the_field(run):
    run(requests)


def files():
    assert kcd.load(SOURCE_DIR / "examples/unaligned.json").artifact.startswith(b"\x89KCD")
    Path("cut.kcd").write_bytes(Path("affine.kcd").read_bytes()[:100])
    with pytest.raises(kcd.Error, match=r"^cut\.kcd: the artifact is cut short") as caught:
        kcd.load("cut.kcd")
    assert copy.copy(caught.value).code == "DAMAGED"
    with pytest.raises(kcd.Error, match=r"compiled for sm_90a, but cuda:1 .* is sm_80"):
        kcd.load("affine.kcd")(x=Foreign(floats(4), device=1), a=1)


def test_load_takes_artifacts_and_requests(run):
    run(files)


def test_the_package_needs_only_the_standard_library_and_names_a_missing_libkcd(user):
    user.env["KCD_LIBRARY"] = user.folder / "nothing.so"
    process = user.start(sys.executable, "-S", "-c", "import kcd; kcd.check()")
    assert "kcd.Error: cannot load libkcd" in finish(process, 1)
