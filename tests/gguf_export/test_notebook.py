"""The notebook's cells, in order, with its form filled in as a user would fill it."""

import json
import re

import gguf
import pytest

import minitune
from tests.support import ROOT


def run_notebook(**form):
    names = {}
    for cell in json.loads((ROOT / "notebooks" / "csv_to_gguf.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            source = "".join(cell["source"])
            for name, value in form.items():
                source = re.sub(rf"^{name} = .*# @param.*", f"{name} = {value!r}", source, flags=re.MULTILINE)
            exec(source, names)
    return names


@pytest.mark.parametrize("is_own", [True, False])
def test_it_goes_from_a_csv_to_a_gguf(is_own, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.csv").write_text("Question;Answer\n" + "".join(f"And {i}?;{i + 1}\n" for i in range(20)))
    own = {"CSV": "mine.csv", "PROMPT": "{Question}", "RESPONSE": "{Answer}", "SYSTEM": ""} if is_own else {}
    names = run_notebook(MODEL=str(tiny), EPOCHS=0.02, **own)
    assert gguf.GGUFReader(names["gguf"]).fields["general.architecture"].contents() == "llama"
    assert ("kitchen ticket" in (tmp_path / "export" / "Modelfile").read_text()) != is_own


@pytest.mark.slow
def test_as_it_stands_it_learns_the_tickets(smol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_notebook()
    assert minitune.load(names["run"]).evaluate().metrics["exact_match"] > 0.9 and names["gguf"].exists()
