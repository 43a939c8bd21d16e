"""The GPU's suite, on the host target."""

from tests.gpu.test_rounding import *  # noqa: F403
