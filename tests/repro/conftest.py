import pytest

from tests.repro.support import Debugger


@pytest.fixture
def user(short_dir):
    user = Debugger(short_dir)
    yield user
    user.clean_up()
