"""A result that has left its run still prompts and scores as the run did."""

import json
import shutil

import pytest

import minitune
from minitune import UserError
from tests.support.jobs import ROWS, Job, write_jsonl

SETTINGS = ["data.system=Count on.", "data.prompt=Q: {question}", "data.max_length=90"]


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    job = Job(tiny, tmp_path_factory.mktemp("remembers"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINITUNE_CACHE", str(job.folder / "cache"))
        job.train(*SETTINGS)
    job.merged = minitune.load(job.output).export(job.folder / "merged")
    return job


def text_of(model, prompt="Hi"):
    return model.tokenizer.decode(model.prompts.encode(prompt))


def test_an_export_and_an_adapter_score_and_prompt_as_their_run(run, tmp_path, capsys):
    again = minitune.load(run.merged).export(tmp_path / "again")
    for folder in (run.merged, run.output / "adapter", again):
        capsys.readouterr()
        model = minitune.load(folder, "model.dtype=fp32")
        assert "Using data.prompt, data.response, data.system, data.max_length as in" in capsys.readouterr().err
        assert model.evaluate(run.data).loss == pytest.approx(run.metrics("eval_loss")[-1], rel=1e-5)
        assert text_of(model) == "<s><|turn|>system\nCount on.<|end|>\n<|turn|>user\nQ: Hi<|end|>\n<|turn|>assistant\n"
        assert "/" not in (folder / "minitune.json").read_text()


def test_a_full_fine_tune_with_no_template(job):
    job.train("train.method=full", "data.chat_template=none", "data.prompt={question} A: ")
    model = minitune.load(job.output / "model", "model.dtype=fp32")
    assert model.evaluate(job.data).loss == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-5)
    assert model.prompts.encode("Hi") == minitune.load(job.output).prompts.encode("Hi")


def test_overrides_win(run):
    assert "Count" not in text_of(minitune.load(run.merged, "data.system=null"))
    assert "user\nAsk: Hi<" in text_of(minitune.load(run.merged, "data.prompt=Ask: {other}"))
    assert "user\nHi<" in text_of(minitune.load(run.merged, "data.prompt=null"))
    data = minitune.load(run.merged, "data.text={answer}").config.data
    assert (data.text, data.prompt, data.response, data.max_length) == ("{answer}", None, None, 90)


def test_rows_of_another_shape_are_scored_without_the_mapping(run, tmp_path, capsys):
    model = minitune.load(run.merged, "model.dtype=fp32")
    turns = [[("user", f"Q: {row['question']}"), ("assistant", row["answer"])] for row in ROWS]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    assert model.evaluate(chats).loss == pytest.approx(run.metrics("eval_loss")[-1], rel=1e-5)
    assert "it is read without data.prompt, data.response." in capsys.readouterr().err
    assert model.evaluate([{"text": "Paris is"}]).tokens > 0
    with pytest.raises(UserError, match=r"data\.prompt"):  # a mapping that the user gives is never set aside
        minitune.load(run.merged, SETTINGS[1]).evaluate(chats)
    with pytest.raises(UserError, match=r"data\.response"):  # it has some of the columns, so one is missing
        model.evaluate(write_jsonl(tmp_path / "half.jsonl", [{"question": "Why?", "text": "So."}]))


def test_training_from_an_export_inherits_nothing(run, job):
    job.train(f"model.name={run.merged}")
    assert json.loads((job.output / "adapter" / "minitune.json").read_text())["data"].keys() == {"prompt", "response"}
    assert "system" not in text_of(minitune.load(job.output)) + text_of(minitune.load(job.output / "adapter"))


FAULTS = {
    "a path": ({"data": {"eval": "rows.jsonl"}}, "not a setting that a model may bring"),
    "a template's path": ({"data": {"chat_template": "a.jinja"}}, "can only be none"),
    "a type": ({"data": {"system": ["a"]}}, "data.system cannot be a list"),
    "a range": ({"data": {"max_length": -1}}, "data.max_length cannot be"),
    "half a mapping": ({"data": {"chosen": "{a}"}}, "only one of data.chosen"),
    "not text": ({"data": {"system": "\ud800"}}, "is not text"),
    "no data": ({"data": None}, "malformed"),
    "columns": ({"prompts": {"columns": [1], "keeps_space": False}}, "malformed"),
    "later": ({"format": 2}, "later format"),
    "deep": ("[" * 100_000, "nested too deeply"),
    "large": (" " * 2**24 + "{}", "larger than 16 MiB"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_file_is_checked(fault, tiny, tmp_path):
    change, message = FAULTS[fault]
    path = shutil.copytree(tiny, tmp_path / "model") / "minitune.json"
    path.write_text(change if isinstance(change, str) else json.dumps({"format": 1, "data": {}} | change))
    with pytest.raises(UserError, match=rf"minitune\.json: .*{message}"):
        minitune.load(path.parent)
