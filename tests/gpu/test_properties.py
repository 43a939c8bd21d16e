"""Runs the GPU's half of tests/kernels/random_kernel_test.cc, a seed to a process."""

import os
import subprocess

import pytest

from tests.support.daemon import BUILD_DIR


@pytest.mark.parametrize("seed", range(1, 13))
def test_random_kernels_give_the_interpreters_values(kcd, seed):
    result = subprocess.run(
        [BUILD_DIR / "tests/random_kernel_test", "[gpu]"],
        env=os.environ | {"RC_PARAMS": f"seed={seed}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "in 2 test cases" in result.stdout, (
        result.stdout + result.stderr
    )
