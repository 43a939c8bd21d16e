"""Random 16-bit programs through kcd.fuse, beside eager, on the CPU if there is no GPU."""

import kcd
import pytest

from tests.gpu import random_16_bit

pytest_plugins = ["tests.gpu.torch_support"]


# A program is one request here, and so costs a fraction of what it costs the backend.
@pytest.mark.parametrize("seed", range(3 * random_16_bit.COUNT))
@pytest.mark.parametrize(("uses", "grad"), [(1, False), (3, False), (2, True)])
def test_a_fused_function_is_finite_wherever_eager_is(uses, grad, seed, requests, monkeypatch):
    """One use can make a kernel round what the others share, and so hide a fault in theirs."""
    monkeypatch.setattr(random_16_bit, "USES_EACH", uses)
    random_16_bit.check_program(seed, kcd.fuse, grad=grad)
    assert len(requests) == 1 + grad
