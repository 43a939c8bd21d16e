"""Random 16-bit programs under torch.compile(backend="kcd"), beside eager."""

import kcd.torch
import pytest

from tests.gpu.backend_support import compiled, kernels, left
from tests.gpu.random_16_bit import COUNT, check_program

pytest_plugins = ["tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("seed", range(COUNT))
def test_the_backend_is_finite_wherever_eager_is(seed, grad):
    calls = []

    def on_kcd(function):
        fast = compiled(function)
        return lambda *args: calls.append((fast, *args)) or fast(*args)

    check_program(seed, on_kcd, grad=grad)
    explanation = kcd.torch.explain(*calls[0])
    assert kernels(explanation) and bool(kernels(explanation, "backward")) == grad
    assert left(explanation) <= {"aten.select_backward.default"}
