"""Acting as a second user, which only root can."""

import contextlib
import os

import pytest

OTHER_UID = 54321

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")


@contextlib.contextmanager
def as_other_user(uid=OTHER_UID):
    """A daemon knows a connection by the user that made it, so make a first call inside."""
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
