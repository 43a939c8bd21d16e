"""Modules that are assembled from PTX and compiled parts, and those that come ready."""

import shutil

import pytest

from tests.support.daemon import BUILD_DIR, example, kernel
from tests.support.stock_client import served_from


def pointwise(code, **fields):
    tensors = [{"name": "x", "dtype": "bfloat16", "shape": [4099]}]
    return kernel(tensors=tensors, pointwise={"code": code, "outputs": ["out"]}, **fields)


def attention(**fields):
    return example("causal.json", attention=fields)


def compiles_of(daemon, request):
    before = daemon.status().compiles
    assert daemon.compile(request).artifact
    return daemon.status().compiles - before


def test_a_new_kernel_compiles_only_the_routines_that_are_new(start_daemon):
    daemon = start_daemon()
    assert compiles_of(daemon, pointwise("out = exp(x) * 3")) > 2
    assert compiles_of(daemon, pointwise("out = exp(x + 1) * x")) == 1
    assert compiles_of(daemon, pointwise("out = exp(x) * erf(x)")) == 2
    assert compiles_of(daemon, pointwise("out = log(x)", configuration="from_source=1")) == 1


def test_a_new_score_mod_does_not_compile_the_template_again(start_daemon, schema):
    daemon = start_daemon()
    first, second = (
        schema.artifact(daemon.compile(attention(score_mod=f"tanh(score / {cap}) * {cap}")))
        for cap in (30, 50)
    )
    one, other = (
        {x.text for x in each.modules[-1].inputs.assembly.parts} for each in (first, second)
    )
    assert len(one - other) == len(one & other) == 1
    assert compiles_of(daemon, attention(score_mod="tanh(score / 70) * 70")) == 2


def test_a_look_up_by_key_is_compiled_with_the_forward_kernel(start_daemon, schema):
    """Spliced, it would run slower."""
    request = attention(score_mod="score + bias[kv_idx]")
    request["tensors"].append({"name": "bias", "dtype": "float32", "shape": [1 << 16]})
    modules = schema.artifact(start_daemon().compile(request)).modules
    assert not modules[-1].inputs.HasField("assembly")


def test_bands_share_their_kernels(start_daemon):
    daemon = start_daemon()
    daemon.compile(attention(mask_mod="q_idx >= kv_idx"))
    for mask in ("q_idx + 7 > kv_idx", "(q_idx >= kv_idx) & (q_idx - kv_idx < 999)"):
        assert compiles_of(daemon, attention(mask_mod=mask)) == 0, mask
    assert compiles_of(daemon, attention(mask_mod="(q_idx >= kv_idx) | (kv_idx < 9)")) > 0


@pytest.mark.parametrize("compiler", ["current", "12.4", "without nvJitLink"])
def test_routines_that_call_one_function_in_two_ways_are_joined(
    compiler, request, start_daemon, schema, short_dir
):
    flags = []
    if compiler == "12.4":
        flags = ["--nvrtc", request.getfixturevalue("old_nvrtc")]
    elif compiler != "current":
        assert start_daemon().status().assembler.version
        (alone := short_dir / "alone").mkdir()
        for file in (BUILD_DIR / "nvrtc").rglob("libnvrtc*.so*"):
            shutil.copy(file, alone)
        flags = ["--nvrtc", alone]
    daemon = start_daemon(*flags)
    assert daemon.status().HasField("assembler") == (compiler == "current")
    (module,) = schema.artifact(daemon.compile(pointwise("out = sin(x) * cos(x + 1)"))).modules
    assert module.inputs.assembly.parts and module.image.startswith(b"\x7fELF")
    assert module.kernels[0].registers > 0


def test_ready_modules_spare_compiles_unless_damaged_or_of_another_compiler(
    start_daemon, short_dir, old_nvrtc
):
    request = pointwise("out = exp(x) * 3")
    maker = start_daemon()
    artifact = maker.compile(request).artifact
    ready = shutil.copytree(maker.cache_dir / "modules-v1", short_dir / "shipped")

    def answer(cache, *flags):
        daemon = start_daemon("--ready-dir", ready, "--cache-dir", short_dir / cache, *flags)
        response = daemon.compile(request)
        return served_from(response), response.artifact == artifact

    assert answer("first") == ("disk", True)
    assert answer("second", "--nvrtc", old_nvrtc) == ("compiled", False)
    for file in ready.glob("*/*"):
        file.write_bytes(file.read_bytes()[:-1])
    assert answer("third") == ("compiled", True)
