import pytest

from tests.results.conftest import command  # noqa: F401

pytest.importorskip("gguf")
