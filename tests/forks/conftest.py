import runpy
import sys

import pytest

from minitune import LoRA
from minitune.models.families import FAMILIES
from tests.support import ROOT


@pytest.fixture(autouse=True)
def leaves_no_trace(monkeypatch):
    """Of what an example patches or registers."""
    monkeypatch.setattr(LoRA, "forward", LoRA.forward)
    families = dict(FAMILIES)
    yield
    FAMILIES.clear()
    FAMILIES.update(families)


@pytest.fixture
def run_example(monkeypatch):
    def run(name, *arguments, folder=ROOT / "examples"):
        path = folder / f"{name}.py"
        assert len(path.read_text().splitlines()) < 60
        monkeypatch.setattr(sys, "argv", [str(path), *map(str, arguments)])
        return runpy.run_path(str(path), run_name="__main__")

    return run
