import pytest

from tests.support.tiny import write_model


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """Wider and deeper than the tiny model, with the same tokens."""
    return write_model(tmp_path_factory.mktemp("teacher"), hidden_size=72, num_hidden_layers=3)


@pytest.fixture
def taught(teacher):
    return ["train.objective=distill", f"distill.teacher={teacher}"]
