"""The GPU's suite, on the host target."""

from tests.gpu.test_products import *  # noqa: F403
