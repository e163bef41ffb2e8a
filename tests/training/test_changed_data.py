"""A run is resumed, or taken for finished, only on the examples that it began with."""

import json

import pytest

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
