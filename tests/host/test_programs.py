"""The GPU's suite, on the host target."""

from tests.gpu.test_programs import *  # noqa: F403
