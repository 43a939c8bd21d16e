"""No binary of kcd's own code has an instruction that ptxas is known to get wrong.

tests/gpu/test_min_max_guard.py checks the values of such code.
"""

import struct

import pytest

from tests.gpu.test_min_max_guard import FUSED, MODS
from tests.support.daemon import example


def has_merged_min_max(cubin):
    """A signed VIMNMX3, or a VIMNMX that gives a predicate."""
    (table,), (count,) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<H", cubin, 60)
    sections = [struct.unpack_from("<8xQ8xQQ", cubin, table + 64 * i) for i in range(count)]
    code = b"".join(cubin[at : at + size] for flags, at, size in sections if flags & 4)
    assert code
    return any(
        (low & 0x1FF == 0x00F and high & 0x100) or (low & 0x1FF == 0x048 and ~high & 0x7E0000)
        for low, high in struct.iter_unpack("<QQ", code)
    )


def assert_clean(daemon, schema, requests):
    calls = [daemon.client.submit(each) for each in requests]
    for request, call in zip(requests, calls, strict=True):
        assert not call.result().warnings, request
        for module in schema.artifact(call.result()).modules:
            assert not has_merged_min_max(module.image), request
            assert len(module.kernels) == 1 and module.kernels[0].registers > 0


@pytest.mark.parametrize("body", ["max(max(x[1], -x[2]), x[3])", "max(min(x[1], x[2]), 0) == x[2]"])
def test_a_users_source_is_left_as_nvrtc_compiles_it(daemon, schema, body):
    code = f'extern "C" __global__ void k(int* x) {{ x += 4 * threadIdx.x; x[0] = {body}; }}'
    response = daemon.compile({"target": "sm_90a", "source": {"code": code}})
    assert has_merged_min_max(schema.artifact(response).modules[0].image)


@pytest.mark.parametrize("target", ["sm_90a", "sm_100"])
@pytest.mark.parametrize("configuration", ["", "from_source=1"])
@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
def test_fused_kernels_have_none(daemon, schema, dtype, configuration, target):
    tensors = [{"name": name, "dtype": dtype, "shape": [4096]} for name in "xyz"]
    common = {"target": target, "tensors": tensors, "configuration": configuration}
    codes = [{"code": f"out = {each}", "outputs": ["out"]} for each in FUSED]
    assert_clean(daemon, schema, [common | {"pointwise": code} for code in codes])


@pytest.mark.parametrize("target", ["sm_90a", "sm_100"])
def test_attention_has_none(daemon, schema, target):
    requests = [example("causal.json", target=target, attention=mods) for mods in MODS]
    for request in requests:
        request["tensors"].append({"name": "shift", "dtype": "int32", "shape": [64]})
    assert_clean(daemon, schema, requests)
