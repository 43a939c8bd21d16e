from tests.client.conftest import user  # noqa: F401
