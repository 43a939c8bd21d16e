"""The GPU's suite, on the host target."""

from tests.gpu.test_faults import *  # noqa: F403
