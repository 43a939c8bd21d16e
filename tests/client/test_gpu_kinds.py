"""GPUs that kcd has no facts of, and slices of GPUs, on the stand-in driver."""

import ctypes
import re
from pathlib import Path

import kcd
import numpy as np
import pytest

from tests.client.arrays import CuPyArray, install_cupy, take_log

SOFTMAX = "out = exp(x - amax(x)) / sum(exp(x - amax(x)))"


@pytest.fixture
def run(user):
    user.plug_in_gpus()
    return user.python


def driver():
    install_cupy()
    return ctypes.CDLL("libcuda.so.1")


def launches():
    return [line for line in take_log() if line.startswith("launch")]


def softmax(length, tune=False, **fields):
    tensors = [{"name": "x", "dtype": "float32", "shape": [3, length]}]
    reduction = {"code": SOFTMAX, "dims": [1], "outputs": ["out"]}
    return kcd.compile({"tensors": tensors, "reduction": reduction, **fields}, tune=tune)


def grids(kernel, length):
    """The grid and the cluster, if any, of each launch."""
    kernel(x=CuPyArray.of(np.zeros((3, length), np.float32)))
    return [" ".join(re.findall(r"(?:grid|cluster)=\S+", line)) for line in launches()]


def on_a_slice():
    cuda = driver()
    cuda.StandInSetLargestCluster(4)
    kernel = softmax(120_000)
    assert grids(kernel, 120_000) == ["grid=3,8,1"] * 2
    assert grids(kernel, 60_000) == ["grid=3,4,1 cluster=1,4,1"]
    queries = cuda.StandInClusterQueries()
    assert grids(kernel, 120_000) == ["grid=3,8,1"] * 2
    assert grids(kernel, 60_000) == ["grid=3,4,1 cluster=1,4,1"]
    assert cuda.StandInClusterQueries() == queries > 0

    assert grids(kcd.load("whole.kcd"), 120_000) == ["grid=3,8,1"] * 2
    assert grids(softmax(60_000, configuration="stash_kib=32"), 60_000) == ["grid=3,8,1"] * 2


def on_a_whole_gpu():
    driver()
    kernel = softmax(120_000)
    assert grids(kernel, 120_000) == ["grid=3,8,1 cluster=1,8,1"]
    Path("whole.kcd").write_bytes(kernel.artifact)


def test_as_many_blocks_share_a_row_where_their_cluster_does_not_fit(run):
    run(on_a_whole_gpu)
    run(on_a_slice)


def tuning_on_a_slice():
    driver().StandInSetLargestCluster(1)
    softmax(120_000, tune=True)(x=CuPyArray.of(np.zeros((3, 120_000), np.float32)))
    tried = launches()
    assert len(set(tried)) > 3 and not any("cluster" in line for line in tried)


def test_a_gpu_that_is_too_small_for_clusters_tunes_without_them(run):
    run(tuning_on_a_slice)


def on_a_new_gpu(compiled):
    # No GPU since sm_80 has less shared memory.
    driver().StandInSetGpu(107, 99 << 10)
    x = CuPyArray.of(np.zeros((1, 2, 256, 256), np.float16))
    operands = {"query": x, "key": x, "value": x}
    if compiled:
        kcd.load("new.kcd")(**operands, out=CuPyArray.of(np.zeros_like(x.array)))
        assert len(launches()) == 1
    else:
        tensors = [{"name": name, "dtype": "float16", "shape": x.shape} for name in operands]
        Path("new.kcd").write_bytes(kcd.compile({"tensors": tensors, "attention": {}}).artifact)


def test_a_gpu_that_is_newer_than_kcd_compiles_and_launches(
    user, run, start_daemon, stand_in, schema
):
    user.env["KCD_ADDRESS"] = start_daemon(*stand_in.flags).address
    run(on_a_new_gpu, False)
    response = schema.CompileKernelResponse(artifact=(user.folder / "new.kcd").read_bytes())
    artifact = schema.artifact(response)
    assert artifact.target == "sm_107"

    # The stand-in for NVRTC makes no image that the one for the driver can load.
    (step,) = artifact.plan.steps
    sizes = " ".join(str(parameter.bytes) for parameter in step.launch.parameters)
    artifact.modules[0].image = f"stand-in {sizes}".encode()
    user.write_artifact("new.kcd", artifact)
    run(on_a_new_gpu, True)
