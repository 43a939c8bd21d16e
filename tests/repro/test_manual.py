import os
import sys
from pathlib import Path

import pytest

from tests.client.user import finish
from tests.repro.support import code_in, files_in, fused
from tests.support import manual
from tests.support.daemon import BUILD_DIR

TRAIN = f"""
import kcd, numpy as np
kcd.compile({fused("out = erf(x) + 1", shape=[1])})(x=np.ones(1, np.float32))
"""
SPILLING = """__global__ void __launch_bounds__(1024, 2) k(volatile float* x) {
  float v[90]; _Pragma("unroll") for (int i = 0; i < 90; ++i) v[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 90; ++i) x[i] = v[i];
}
"""


@pytest.fixture
def shell(user):
    user.env["PATH"] = f"{BUILD_DIR / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    return lambda command, status=0: finish(user.start("sh", "-c", command), status)


def test_a_script_leaves_a_repro_that_replays_and_shrinks(user, shell):
    replay, minify, train = manual.example("repros.md", "python train.py").splitlines()
    user.break_the_compiler()
    user.env["KCD_REPRO_SHRINK_TIME"] = 0
    (user.folder / "train.py").write_text(TRAIN)
    (repro,) = files_in(shell(train, 1))
    repro.rename(user.folder / "REPRO")
    assert "it fails as it was recorded" in shell(replay, 1)
    shell(minify)
    assert code_in(user.folder / "small.repro") == "out = erf(x)"


def test_a_kernel_shrinks_to_what_spills(user, shell):
    (user.folder / "big.cu").write_text(SPILLING + "__global__ void other(int* y) { *y = 1; }\n")
    shell(manual.example("repros.md", "grep -q spills"))
    assert (user.folder / "small.cu").read_text() == SPILLING
