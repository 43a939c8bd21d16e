import sys

import pytest

from tests.client.conftest import user  # noqa: F401
from tests.client.user import finish


@pytest.fixture
def tuner(user, daemon):  # noqa: F811
    """A user with the stand-in GPUs, whose `run` calls a function in a new interpreter."""

    def run(function, *arguments):
        module = f"tests.tuning.{function.__module__.rpartition('.')[2]}"
        code = f"from {module} import {function.__name__} as it; it(*{arguments!r})"
        return finish(user.start(sys.executable, "-W", "error", "-c", code))

    user.plug_in_gpus()
    user.env["KCD_ADDRESS"] = daemon.address
    user.run = run
    return user
