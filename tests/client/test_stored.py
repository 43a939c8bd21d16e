"""The artifacts and request files in tests/stored, which are of earlier versions."""

import json

import numpy as np
import pytest

from tests.support.stored import STORED

BACKWARD = "attention_prepare map_tiles remap_tiles attention_backward attention_convert"
# The inputs to which an artifact's request gives no shape.
WITHOUT_EXAMPLES = {
    "backward-1.kcd": {"out": (2, 2, 333, 64), "lse": (2, 2, 333), "grad_out": (2, 2, 333, 64)}
}


@pytest.mark.parametrize(
    ("name", "symbols", "output"),
    [
        ("pointwise-1.kcd", "kcd_pointwise", "out: float32 [8, 64]"),
        ("reduction-1.kcd", "kcd_reduction_1", "out: float32 [64, 1024]"),
        ("source-1.kcd", "_Z5saxpyIdEviT_PKS0_PS0_", "y: float32 [100000]"),
        ("attention-1.kcd", "map_tiles attention_forward", "out: bfloat16 [1, 2, 200, 64]"),
        ("backward-1.kcd", BACKWARD, "grad_query: bfloat16 [2, 2, 333, 64]"),
        ("block-mask-1.kcd", "map_tiles write_lists remap_tiles", "kv_num_blocks: int32 [1, 1, 4]"),
    ],
)
def test_a_stored_artifact_opens_and_launches_with_no_daemon(user, name, symbols, output):
    modules = json.loads(user.kcdctl("inspect", "--json", STORED / name))["modules"]
    assert [module["kernels"][0]["symbol"] for module in modules] == symbols.split()
    user.plug_in_gpus()
    inputs = []
    for operand, shape in WITHOUT_EXAMPLES.get(name, {}).items():
        np.save(user.folder / operand, np.zeros(shape, np.float32))
        inputs += ["--in", f"{operand}={operand}.npy"]
    assert user.kcdctl("run", STORED / name, *inputs).startswith(output)
    assert user.own_daemons() == []


@pytest.mark.parametrize("name", ["request-1.json", "request-1.textproto"])
def test_a_stored_request_file_means_what_it_did(user, name):
    x = np.arange(32, dtype=np.float32).reshape(4, 8)
    np.save(user.folder / "x.npy", x)
    user.kcdctl("run", STORED / name, "--target", "host", "--in", "x=x.npy", "--out", "out=y.npy")
    np.testing.assert_array_equal(np.load(user.folder / "y.npy"), 2 * x)
