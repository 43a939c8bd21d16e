import sys

import pytest

from tests.client.conftest import user  # noqa: F401
from tests.support.daemon import PATIENCE


@pytest.fixture
def tuner(user, daemon):  # noqa: F811
    """A user with the stand-in GPUs, whose `run` calls a function in a new interpreter."""

    def run(function, *arguments):
        module = f"tests.tuning.{function.__module__.rpartition('.')[2]}"
        code = f"from {module} import {function.__name__} as it; it(*{arguments!r})"
        process = user.start(sys.executable, "-W", "error", "-c", code)
        # On a busy machine, PyTorch alone can outlast the usual patience.
        out, err = process.communicate(timeout=10 * PATIENCE)
        assert process.returncode == 0, err
        return out

    user.plug_in_gpus()
    user.env["KCD_ADDRESS"] = daemon.address
    user.run = run
    return user
