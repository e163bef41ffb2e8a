import pytest

from tests.data.helpers import Reader


@pytest.fixture
def reader(tiny, tmp_path):
    return Reader(tiny, tmp_path)
