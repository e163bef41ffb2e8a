from tests.results.conftest import command  # noqa: F401
