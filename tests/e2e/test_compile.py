"""CompileKernel, through a stock client and the real NVRTC."""

import subprocess
import sys

import pytest

from tests.support.daemon import SOURCE_DIR, example, kernel
from tests.support.stock_client import Schema, refusal, served_from

EXAMPLES = sorted(file.name for file in (SOURCE_DIR / "examples").glob("*.json"))


def compile_examples(daemon):
    calls = [daemon.client.submit(example(name)) for name in EXAMPLES]
    return [call.result() for call in calls]


def test_stubs_generated_from_the_proto_files_get_an_artifact(daemon, tmp_path):
    protos = sorted((SOURCE_DIR / "proto").glob("kcd/v1/*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{SOURCE_DIR / 'proto'}"]
    subprocess.run(
        [*protoc, "--python_out=.", "--grpc_python_out=.", *protos], cwd=tmp_path, check=True
    )
    (tmp_path / "kcd/__init__.py").touch()
    program = """
import sys, grpc
from kcd.v1 import request_pb2 as r, service_pb2_grpc as s
stub = s.CompileServiceStub(grpc.insecure_channel(sys.argv[1]))
sys.stdout.buffer.write(stub.CompileKernel(r.CompileKernelRequest(
    target="sm_90a",
    tensors=[r.Tensor(name="x", dtype="float32", shape=[1024])],
    pointwise=r.Pointwise(code="out = x * 2.5", outputs=["out"]),
), timeout=60).artifact)
"""
    output = subprocess.check_output([sys.executable, "-c", program, daemon.address], cwd=tmp_path)
    assert output == daemon.compile(kernel()).artifact


@pytest.mark.parametrize("version", ["current", "12.4"])
def test_the_examples_give_the_same_bytes_in_any_worker_of_any_daemon(
    version, request, start_daemon, schema, short_dir
):
    flags = ["--nvrtc", request.getfixturevalue("old_nvrtc")] if version == "12.4" else []
    first = compile_examples(start_daemon(*flags))
    # One worker, which has compiled other kernels before each.
    other = start_daemon(*flags, "--workers=1", "--cache-dir", short_dir / "other")
    other.compile(kernel())
    assert [r.artifact for r in compile_examples(other)] == [r.artifact for r in first]

    assert len(first) >= 4
    for response in first:
        artifact = schema.artifact(response)
        assert list(response.warnings) == []
        assert artifact.provenance.compiler == other.status().compiler
        assert version in ("current", artifact.provenance.compiler.version)
        for module in artifact.modules:
            assert module.image.startswith(b"\x7fELF")
            assert len(bytes.fromhex(module.key)) == 32
            assert module.kernels
            for resources in module.kernels:
                assert resources.symbol.encode() in module.image
                assert f"Used {resources.registers} registers".encode() in module.log


def test_a_kernel_is_compiled_once_and_then_comes_from_memory_or_disk(start_daemon):
    daemon = start_daemon()
    responses = [daemon.compile(kernel()), daemon.compile(kernel())]
    assert (daemon.status().requests, daemon.status().compiles) == (2, 1)
    daemon.kill()
    daemon = start_daemon()
    responses += [daemon.compile(kernel()), daemon.compile(kernel())]
    assert [served_from(r) for r in responses] == ["compiled", "memory", "disk", "memory"]
    assert len({r.artifact for r in responses}) == 1
    assert (daemon.status().compiles, daemon.status().disk_cache.hits) == (0, 1)


def test_another_spelling_shares_the_module_and_keeps_its_own_names(daemon, schema):
    first = schema.artifact(daemon.compile(kernel()))
    response = daemon.compile(
        {
            "target": "9.0",
            "tensors": [{"name": "y", "dtype": "torch.float32", "shape": [4096]}],
            "pointwise": {"code": "z  =  y*2.5  # again", "outputs": ["z"]},
        }
    )
    assert served_from(response) == "memory"
    second = schema.artifact(response)
    assert second.modules == first.modules
    assert [tensor.name for tensor in second.plan.tensors] == ["y", "z"]


def test_no_cache_runs_the_compiler_and_neither_reads_nor_writes(daemon):
    uncached = kernel(call={"no_cache": True})
    responses = [daemon.compile(uncached)]
    assert daemon.module_files() == []
    responses += [daemon.compile(request) for request in (kernel(), uncached, uncached)]
    assert [served_from(r) for r in responses] == ["compiled"] * 4
    assert len({r.artifact for r in responses}) == 1
    assert daemon.status().compiles == 4


def test_bad_requests_are_refused_with_their_cause_and_the_daemon_carries_on(daemon):
    def code(text):
        return kernel(pointwise={"code": text, "outputs": ["out"]})

    for request, cause in [
        (b"", "target"),
        (b"\xff\xff\xff", "not a CompileKernelRequest"),
        (b'{"target": "sm_90a"}', "binary format"),
        (b"\x1a\x01\xff", "UTF-8"),
        (b"\0" * (64 * 2**20 + 1), "limit of 64 MiB"),
        ({"target": "sm_90a"}, "names no kernel"),
        (kernel(target="sm_9000"), "sm_9000"),
        (kernel(tensors=[{"name": "x", "dtype": "flaot32", "shape": [4]}]), "flaot32"),
        (code("out = nowhere + 1"), "nowhere"),
        (code("out = " + "é" * 100_000), "pointwise.code"),
        (code("out = " + "(" * 100_000), "200"),
    ]:
        assert cause in refusal("INVALID_ARGUMENT", daemon.compile, request)
    assert served_from(daemon.compile(kernel())) == "compiled"


@pytest.mark.parametrize(
    ("message", "fields", "place"),
    [
        ("CompileKernelRequest", {"novelty": 1}, "request"),
        ("CallOptions", {"call": {"novelty": 1}}, "call"),
        ("Pointwise", {"pointwise": {"novelty": 1}}, "pointwise"),
        ("Tensor", {"tensors": [{}, {"novelty": 1}]}, "tensors[1]"),
    ],
)
def test_a_newer_client_is_served_until_it_uses_what_is_new(
    message, fields, place, daemon, tmp_path
):
    def add_field(messages):
        messages[message].field.add(name="novelty", number=900, type="TYPE_INT32")

    client = Schema(tmp_path, add_field).connect(daemon.address)
    assert served_from(client.compile(kernel(call={"plan_version": 1000}))) == "compiled"
    details = refusal("INVALID_ARGUMENT", client.compile, kernel(**fields))
    assert details.startswith(f"{place}: field number 900 of {message} is unknown")
    assert "upgrade the daemon" in details


def test_an_older_client_that_lacks_fields_gets_the_same_artifact(daemon, tmp_path):
    def drop_fields(messages):
        del messages["CompileKernelRequest"].field[-2:]
        del messages["Tensor"].field[3:]
        del messages["CompileKernelResponse"].field[1:]

    old = Schema(tmp_path, drop_fields).connect(daemon.address).compile(kernel())
    assert old.artifact == daemon.compile(kernel(call={"plan_version": 1})).artifact


def test_a_driver_or_a_target_that_the_compiler_cannot_serve_is_refused_even_when_cached(
    start_daemon, stand_in
):
    daemon = start_daemon(*stand_in.flags)
    assert served_from(daemon.compile(kernel(call={"driver_version": 13000}))) == "compiled"
    details = refusal("FAILED_PRECONDITION", daemon.compile, kernel(call={"driver_version": 12080}))
    assert "CUDA 13.0 or later, but yours is for CUDA 12.8" in details
    details = refusal("FAILED_PRECONDITION", daemon.compile, kernel(target="sm_86"))
    assert "cannot compile for sm_86, only for sm_80, sm_90a, sm_107" in details


def test_a_gpu_that_only_the_compiler_knows_is_served(start_daemon, stand_in, schema):
    daemon = start_daemon(*stand_in.flags)
    assert list(daemon.status().targets) == ["sm_80", "sm_90a", "sm_107"]
    for name in ("swiglu.json", "rmsnorm.json", "causal.json", "softcap_backward.json"):
        artifact = schema.artifact(daemon.compile(example(name, target="10.7")))
        assert artifact.target == "sm_107"
        assert all(b"--gpu-architecture=sm_107" in module.image for module in artifact.modules)


@pytest.mark.parametrize(
    ("typo", "code"),
    [
        ("sm_170", "FAILED_PRECONDITION"),
        ("sm_1o7", "INVALID_ARGUMENT"),
        ("h100", "INVALID_ARGUMENT"),
        ("sm_70", "INVALID_ARGUMENT"),
    ],
)
def test_a_wrong_target_is_refused_with_those_that_the_compiler_knows(
    start_daemon, stand_in, typo, code
):
    details = refusal(code, start_daemon(*stand_in.flags).compile, kernel(target=typo))
    assert typo in details and "sm_80, sm_90a, sm_107" in details
