"""The docs against the code."""

import re
import sys
from collections import Counter
from pathlib import Path

import pytest

import minitune
from minitune.cli import make_parser
from tests.support import ROOT
from tests.support.steps import before_each_step

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(name):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)


def test_the_tour_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    for snippet in snippets("tour.md"):
        exec(snippet, names)
    assert len(snippets("tour.md")) >= 8


@pytest.mark.slow
def test_the_python_page_runs(smol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for snippet in snippets("python.md"):
        exec(snippet.replace("train.steps=20", "train.steps=1"), names)
    assert (tmp_path / "merged" / "model.safetensors").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


def test_every_command_and_flag_is_in_the_reference_and_no_other():
    (commands,) = (action.choices for action in make_parser()._actions if action.choices)
    sections = dict(
        re.findall(
            r"^## (\w+)\n(.*?)(?=^## |\Z)", (ROOT / "docs" / "commands.md").read_text(), re.DOTALL | re.MULTILINE
        )
    )
    assert sections.keys() == commands.keys()
    for name, parser in commands.items():
        flags = {flag for action in parser._actions for flag in action.option_strings} - {"-h", "--help"}
        assert set(re.findall(r"^\| `(--[\w-]+)", sections[name], re.MULTILINE)) == flags, name


@pytest.mark.unhurried
def test_a_default_step_runs_in_the_files_of_the_reading_order(job, tiny, monkeypatch):
    listed = re.findall(r"^    (\S+\.py)", (ROOT / "train.py").read_text(), re.MULTILINE)
    lines = set()

    def record(frame, event, argument):
        path = Path(frame.f_code.co_filename)
        if not path.is_relative_to(ROOT / "minitune"):
            return None
        if event == "line":
            lines.add((path.relative_to(ROOT).as_posix(), frame.f_lineno))
        return record

    before_each_step(monkeypatch, lambda step: sys.settrace(record))
    config = ROOT / "configs" / "quickstart.yaml"
    settings = f"model.name={tiny}", f"output={job.output}", "train.steps=1", "train.samples=0", "eval.metrics=[]"
    optim_step = minitune.Trainer.optim_step

    def last_call(*arguments):
        try:
            return optim_step(*arguments)
        finally:
            sys.settrace(None)

    monkeypatch.setattr(minitune.Trainer, "optim_step", last_call)
    minitune.train(config, *settings)
    by_file = Counter(name for name, _ in lines)
    assert len(listed) <= 16 and set(listed) - set(by_file) == {"minitune/run/loop.py"}  # which makes the two calls
    assert sum(by_file[name] for name in listed) >= 0.9 * len(lines), by_file
    print(by_file)  # `pytest -rP` shows it


def test_every_public_name_is_on_the_python_page():
    page = (ROOT / "docs" / "python.md").read_text()
    assert not [name for name in minitune.__all__ if not re.search(rf"`{name}[`(]", page)]


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme]
