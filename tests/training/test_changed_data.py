"""A run is resumed, or taken for finished, only on the examples that it began with."""

import json
from functools import partial

import pytest

import minitune
from minitune.data.chats.rows import legacy_rows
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
MISREAD = {
    "a turn that is switched off": {"messages": [U, A | {"loss": False}, U, A]},
    "the only answer is switched off": {"messages": [U, A | {"loss_weight": 0.0}]},
    "wrapped twice": {"prompt": "<|turn|>user\nMetal?<|end|>\n<|turn|>assistant\n", "completion": "Tin.<|end|>"},
    "parts as JSON": {"messages": [U, A | {"content": [{"text": "Tin."}]}]},
}


@pytest.fixture
def train_as_released(job, monkeypatch):
    """In format 2, on the first release's reading of every row."""

    def train(*settings):
        with monkeypatch.context() as patch:
            patch.setenv("MINITUNE_CACHE", str(job.folder / "released"))
            patch.setattr(folder, "Manifest", partial(folder.Manifest, format=2))
            patch.setattr(legacy_rows, "_turns_of", lambda example: None)
            assert job.exit_code("--restart", *UNMAPPED, *settings) == 0

    return train


@pytest.mark.parametrize("case", MISREAD)
def test_an_old_run_that_was_learning_misread_rows_is_refused_and_left_whole(case, job, train_as_released, capsys):
    write_jsonl(job.data, [MISREAD[case], *CHATS, MISREAD[case]])
    train_as_released(STOP)
    before = contents(job.output)
    said = job.refusal(capsys, *UNMAPPED)
    assert f"misread 2 rows ({job.data}:1, {job.data}:8)" in said and f"model.adapter={job.output}" in said

    expected = minitune.load(job.output).evaluate(CHATS).loss
    write_jsonl(job.data, CHATS)
    job.output, earlier = job.folder / "anew", job.output
    job.train(*UNMAPPED, f"model.adapter={earlier}", f"output={job.output}")
    assert job.metrics("eval_loss")[0] == pytest.approx(expected, rel=1e-5)
    assert contents(earlier) == before


def test_an_old_run_goes_on_if_it_misread_only_held_out_rows(job, train_as_released, capsys):
    write_jsonl(job.data, CHATS)
    held_out = f"data.eval={write_jsonl(job.folder / 'eval.jsonl', MISREAD.values())}"
    train_as_released(held_out)
    expected = job.saved()
    train_as_released(held_out, STOP)
    assert job.exit_code(*UNMAPPED, held_out) == 0 and "misread 4 rows" in capsys.readouterr().err
    assert_all_close(job.saved(), expected, 0)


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
