"""Bundles that earlier versions wrote. Those files are never changed or removed."""

import os
import sys

import numpy as np
import pytest

from tests.client.user import finish
from tests.support.stored import STORED
from tests.tuning.support import REQUEST


def described(dtype, shape, *names):
    return [{"name": name, "dtype": dtype, "shape": shape} for name in names]


CAUSAL = {
    "tensors": described("bfloat16", [1, 2, 512, 64], "query", "key", "value"),
    "attention": {"mask_mod": "q_idx >= kv_idx"},
}
NORMALISE = {
    "target": "host",
    "tensors": described("float32", [3, 100], "x"),
    "scalars": [{"name": "gain", "dtype": "float32", "value": 2}],
    "reduction": {"code": "out = gain * x / sum(x)", "outputs": ["out"], "dims": [1]},
}


@pytest.fixture
def alone(user):
    user.env["KCD_BUNDLE_ONLY"] = 1
    yield user
    assert user.own_daemons() == []


def test_a_stored_bundle_serves_its_kernels_and_its_tuning_record(alone):
    alone.plug_in_gpus()
    alone.env["KCD_BUNDLE"] = STORED / "kernels-1.kcdb"
    ran = alone.kcdctl("run", alone.write("causal.json", CAUSAL))
    assert ran.startswith("out: bfloat16 [1, 2, 512, 64]")
    code = f"from tests.tuning.support import call; call({REQUEST!r})"
    assert finish(alone.start(sys.executable, "-c", code)) == "4 False"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="its code is for x86-64")
def test_a_stored_bundle_for_the_host_gives_right_numbers(alone):
    alone.env |= {"KCD_BUNDLE": STORED / "host-1.kcdb", "KCD_TRUST_HOST_CODE": 1}
    x = np.arange(1, 701, dtype=np.float32).reshape(7, 100)
    np.save(alone.folder / "x.npy", x)
    alone.kcdctl("run", alone.write("a.json", NORMALISE), "--in", "x=x.npy", "--out", "out=y.npy")
    np.testing.assert_allclose(np.load(alone.folder / "y.npy"), 2 * x / x.sum(1)[:, None], 1e-6)
