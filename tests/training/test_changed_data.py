"""A run is resumed, or taken for finished, only on the examples that it began with."""

import json
from functools import partial

import numpy as np
import pytest

import minitune
from minitune.data.cache import Examples
from minitune.run import folder
from tests.support import assert_all_close
from tests.support.jobs import ROWS, write_jsonl

STOP = "train.max_time=0.001s"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("ending", [STOP, "train.save_every=null"])
def test_the_rows_that_changed_are_named(job, ending, capsys):
    assert job.exit_code(ending) == 0
    before = contents(job.output)
    for rows, words in [
        ([*ROWS[:6], ROWS[6] | {"answer": "no"}, *ROWS[7:]], f"New or edited: {job.data}:7."),
        (ROWS[:-1], "It lacks 1 example that it had."),
        (ROWS[::-1], "their order"),
        ([*ROWS, {"question": "Why?", "answer": ""}], "train.jsonl:11: the answer is empty"),
    ]:
        write_jsonl(job.data, rows)
        assert words in job.refusal(capsys, ending)
        assert contents(job.output) == before


U = {"role": "user", "content": "Metal?"}
A = {"role": "assistant", "content": "Tin."}
CHATS = [{"messages": [U | {"content": f"Metal {i}?"}, A]} for i in range(6)]
UNMAPPED = "data.prompt=null", "data.response=null"
LONG = {"messages": [U, A | {"content": "Tin. " * 1500}]}


@pytest.fixture
def train_as_released(job, monkeypatch):
    """In format 5, with that release's defaults, and a fraction that is held out whatever the prompts."""

    def train(*settings):
        with monkeypatch.context() as patch:
            patch.setattr(folder, "Manifest", partial(folder.Manifest, format=5))
            patch.setattr(Examples, "prompt_groups", lambda examples: np.arange(len(examples)))
            released = ["data.max_length=2048", "data.too_long=truncate"]
            assert job.exit_code("--restart", *UNMAPPED, *released, *settings) == 0

    return train


def test_an_old_run_resumes_with_the_defaults_that_it_began_with(job, train_as_released):
    write_jsonl(job.data, [*CHATS, LONG])
    train_as_released("data.eval=0.3")
    expected = job.saved()
    train_as_released("data.eval=0.3", STOP)
    assert job.exit_code(*UNMAPPED, "data.eval=0.3") == 0
    assert_all_close(job.saved(), expected, 0)


def test_an_old_run_whose_examples_a_corrected_rule_changes_is_left_whole(job, train_as_released, capsys):
    write_jsonl(job.data, [{"messages": [row["messages"][0], A | {"content": no}]} for no in "abc" for row in CHATS])
    train_as_released("data.eval=0.3", "train.eval_every=1", STOP)
    before = contents(job.output)
    said = job.refusal(capsys, *UNMAPPED, "data.eval=0.3")
    assert "has been corrected since" in said and f"model.adapter={job.output}" in said
    assert minitune.load(job.output).evaluate().loss == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-5)

    expected = minitune.load(job.output).evaluate(CHATS).loss
    write_jsonl(job.data, CHATS)
    job.output, earlier = job.folder / "anew", job.output
    job.train(*UNMAPPED, f"model.adapter={earlier}", f"output={job.output}")
    assert job.metrics("eval_loss")[0] == pytest.approx(expected, rel=1e-5)
    assert contents(earlier) == before


def test_a_finished_run_stays_so_if_its_data_is_saved_again_or_is_gone(job, capsys):
    job.train()
    job.data.write_bytes(job.data.read_bytes().replace(b"\n", b"\r\n"))
    assert job.exit_code() == 0 and "already finished" in capsys.readouterr().out
    job.data.unlink()
    assert job.exit_code() == 0
    captured = capsys.readouterr()
    assert "already finished" in captured.out and "cannot be compared" in captured.err


@pytest.mark.parametrize("name", ["tokens.bin", "index.bin", "about.json", "checksum"])
def test_a_damaged_token_cache_is_made_again(job, name, capsys):
    expected = job.examples()
    tokens = [example.tokens.tolist() for example in expected]
    with (expected.folder / name).open("r+b") as file:
        file.write(bytes(8))
    assert [example.tokens.tolist() for example in job.examples()] == tokens
    assert "is damaged. Making it again." in capsys.readouterr().err


@pytest.mark.parametrize(("manifest", "words"), [({}, "missing or malformed"), ({"format": 99}, "later format")])
def test_only_a_later_format_is_called_one(job, manifest, words, capsys):
    job.output.mkdir()
    (job.output / "run.json").write_text(json.dumps(manifest))
    assert words in job.refusal(capsys)
