"""The GPU's suite, on the host target."""

from tests.gpu.test_program_schedules import *  # noqa: F403
