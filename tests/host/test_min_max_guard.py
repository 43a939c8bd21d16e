"""The GPU's test, on the host target."""

from tests.gpu.test_min_max_guard import test_integer_minima_and_maxima_are_eagers  # noqa: F401
