"""Classifiers: `eval.labels`, a file of answers, and several held-out sources."""

import csv
import datetime
import json

import pyarrow
import pytest
import torch
from pyarrow import parquet

import minitune
from minitune.cli import main
from minitune.inference.stages import Stages
from minitune.scorers.confusion import Confusion
from tests.preferences.test_runs import Killed, kill_before
from tests.support import real, reference
from tests.support.jobs import write_jsonl
from tests.training.test_ranks import SGD, assert_agrees_with_one_rank

LABELS = ["Paris", "number", "number one", "7"]
ROWS = [{"question": f"Which is it, of all that there are, for {i}?", "answer": LABELS[i % 4]} for i in range(12)]
AUTO = "eval.labels=auto"


@pytest.fixture
def job(job):
    write_jsonl(job.data, ROWS)
    return job


def chances_in_transformers(job, tiny, question, *settings):
    """Each label as the answer of a training example of its own."""
    trainer = minitune.Trainer(job.config, *settings)
    examples = trainer.encode([{"question": question, "answer": label} for label in sorted(LABELS)])
    model = reference.with_adapter(reference.load(tiny), job.output / "adapter")
    start = min(example.supervised.argmax() for example in examples)  # a label may join the prompt's last space
    for example in examples:
        example.supervised[start : example.supervised.argmax()] = True
    with torch.no_grad():
        sums = [-reference.mean_loss(model, [example]) * example.n_supervised for example in examples]
    return torch.stack(sums).softmax(dim=0)


FORMS = {
    "chat": [],
    "text": ["data.chat_template=none", "data.prompt={question}="],
    "a space after the prompt": ["data.chat_template=none", "data.prompt={question} Answer: "],
    "a space before the label": [
        "data.chat_template=none",
        "data.prompt={question} Answer:",
        "data.response= {answer}",
    ],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("setting", [AUTO, f"eval.labels=[{', '.join(LABELS)}]"], ids=["auto", "listed"])
def test_the_answer_and_its_confidence_are_transformers(job, tiny, form, setting):
    job.train(setting, *FORMS[form], "train.steps=8")
    logged = [json.loads(line) for line in (job.output / "answers" / "step-000000008.jsonl").read_text().splitlines()]
    chosen = minitune.load(job.output).classify([row["question"] for row in ROWS[:2]])
    for row, line, (label, confidence) in zip(ROWS, logged, chosen, strict=False):
        chances = chances_in_transformers(job, tiny, row["question"], *FORMS[form])
        assert label == line["got"] == sorted(LABELS)[chances.argmax()]
        assert [confidence, line["confidence"]] == pytest.approx([chances.max().item()] * 2, rel=1e-4)


def test_precision_recall_and_f1():
    """The example in scikit-learn's documentation of `f1_score`, and a label that is only ever a wrong answer."""
    confusion = Confusion(zip("012012", "021001", strict=True))
    assert confusion.matrix == [[2, 0, 0], [1, 0, 1], [0, 2, 0]]
    assert confusion.by_label["0"] == pytest.approx((2 / 3, 1, 0.8, 2))
    assert confusion.macro_f1 == pytest.approx(0.26666, abs=1e-4)
    assert Confusion([("a", "a"), ("a", "b")]).by_label == {"a": (1, 0.5, 2 / 3, 2), "b": (0, 0, 0, 0)}


@pytest.mark.unhurried
def test_a_run_chooses_by_f1_and_eval_shows_each_label(job, capsys, monkeypatch):
    monkeypatch.chdir(job.folder)
    job.train(AUTO, "eval.best=macro_f1", "train.steps=30", "train.eval_every=15", "train.batch_size=12")
    assert job.metrics("eval_macro_f1")[-1] > job.metrics("eval_macro_f1")[0]
    capsys.readouterr()
    assert main(["eval", str(job.output), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert shown["tuned"]["macro_f1"] == pytest.approx(max(job.metrics("eval_macro_f1")))
    assert shown["tuned"]["label_accuracy"] == sum(shown["confusion"][i][i] for i in range(4)) / 12
    assert list(shown["labels"]) == sorted(LABELS) and shown["labels"]["7"]["rows"] == 3
    assert (job.folder / "confusion.png").read_bytes().startswith(b"\x89PNG")
    assert main(["eval", str(job.output)]) == 0 and "precision" in capsys.readouterr().out


def test_77_labels_take_one_pass_and_their_prompt_once(job, capsys, monkeypatch):
    labels = [f"topic_{i % 9}_{i}" for i in range(77)]
    write_jsonl(job.data, [{"question": "A long question. " * 12 + label[::-1], "answer": label} for label in labels])
    job.train(AUTO, "data.eval=null", "train.steps=1")
    passes = []
    embed = minitune.Decoder.embed
    monkeypatch.setattr(minitune.Decoder, "embed", lambda model, ids: passes.append(len(ids)) or embed(model, ids))
    model = minitune.load(job.output)
    assert model.generate("A long question. " * 12) in labels
    assert len(passes) == 1 and passes[0] < len(model.prompts.encode("A long question. " * 12)) + 77 * 4

    monkeypatch.chdir(job.folder)
    assert main(["eval", str(job.output), f"data.eval={{path: {job.data}, limit: 20}}"]) == 0
    assert "most often taken for" in capsys.readouterr().out


def test_banking77s_own_file(job, capsys):
    path = real("tasks/banking77.csv")
    job.train(AUTO, f"data.train={path}", "data.eval=0.1", "data.prompt={text}", "data.response={category}")
    assert main(["generate", str(job.output), "--file", str(path), "--to", str(job.folder / "sorted.csv")]) == 0
    rows = read_csv(job.folder / "sorted.csv")
    assert [row[:2] for row in rows] == read_csv(path) and {row[2] for row in rows[1:]} <= {row[1] for row in rows}


def test_the_labels_stay_with_an_adapter_and_an_export(job):
    job.train(AUTO)
    expected = minitune.load(job.output).classify(["Hi"])
    merged = minitune.load(job.output).export(job.folder / "merged")
    for name in (job.output / "adapter", merged):
        ((label, confidence),) = minitune.load(name, "model.dtype=fp32").classify(["Hi"])
        assert (label, confidence) == (expected[0][0], pytest.approx(expected[0][1], abs=0.02))
    assert minitune.load(merged, "eval.labels=[yes, no]").generate("Hi") in ("yes", "no")
    assert minitune.load(merged, "eval.labels=null").generate("Hi", max_tokens=1) not in LABELS[:3]


@pytest.mark.slow
@pytest.mark.usefixtures("quick_ranks")
def test_two_ranks_and_a_killed_run_give_the_same_figures(job, monkeypatch):
    settings = [AUTO, *SGD, "train.steps=4", "train.save_every=2", "train.eval_every=2"]
    job.train(*settings)
    expected = job.metrics("eval_macro_f1")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_before(patch, 4)
        job.exit_code("--restart", *settings)
    assert job.exit_code(*settings) == 0 and job.metrics("eval_macro_f1") == expected
    assert_agrees_with_one_rank(job, settings, ["train.devices=2", "train.shard=all"])
    assert job.metrics("eval_macro_f1") == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["eval.labels=[a, b]"], "train.jsonl:1: its answer, 'Paris', is none of eval.labels. Nor is any other."),
        (["eval.labels=[a, a]"], "a label twice"),
        (["eval.labels=[a]"], "has 1 label"),
        (["eval.best=macro_f1"], "which the evaluation does not give"),
    ],
)
def test_what_cannot_be_a_classifier_is_refused(job, capsys, settings, message):
    assert message in job.refusal(capsys, *settings) and not job.output.exists()


def test_too_many_answers_are_no_labels(job, capsys):
    write_jsonl(job.data, [{"question": "Why?", "answer": str(i)} for i in range(1100)])
    assert "number over 1,000" in job.refusal(capsys, AUTO)


def test_a_held_out_label_that_training_lacks_counts_as_wrong(job, capsys):
    other = write_jsonl(job.folder / "other.jsonl", [ROWS[0], {"question": "Hm?", "answer": "Rome"}])
    job.train(AUTO, f"data.eval={other}")
    assert "other.jsonl:2: its answer, 'Rome', is none of eval.labels. That counts" in capsys.readouterr().err
    assert minitune.load(job.output).evaluate().confusion.by_label["Rome"].recall == 0


# A file of answers.


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def sort(job, origin, name, *flags):
    code = main(["generate", str(job.output), "--file", str(origin), "--to", str(job.folder / name), *flags])
    return job.folder / name if code == 0 else code


def test_a_csv_keeps_its_cells_and_runs_no_formula(job):
    job.train(AUTO, "data.prompt=Sort: {question}")
    rows = [["id", "question", "answer", "=note"], ["007", "Why, é?\nHow?", "", "-1.50"], ["", " ", "7", "x"]]
    rows += [["1e3", "=1+1", "Paris", "@me"], ["-", "Hi", "", "-2+cmd|' /C calc'!A0"]]
    with (job.folder / "new.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    header, *written = read_csv(sort(job, job.folder / "new.csv", "sorted.csv"))
    assert header == ["id", "question", "column_answer", "'=note", "answer", "confidence"]
    assert [row[:4] for row in written[:2]] == rows[1:3]
    assert [row[:4] for row in written[2:]] == [["1e3", "'=1+1", "Paris", "'@me"], [*rows[4][:3], f"'{rows[4][3]}"]]
    assert written[1][4:] == ["", ""]
    expected = minitune.load(job.output).classify(["Why, é?\nHow?", "=1+1", "Hi"])
    found = [row for row in written if row[4]]
    assert [(row[4], pytest.approx(float(row[5]), rel=1e-4)) for row in found] == expected


def test_parquet_and_jsonl_keep_their_types(job):
    job.train()
    cells = {"question": ["Why?", None], "day": [datetime.date(2020, 1, 2), None], "n": pyarrow.array([1, 2], "int8")}
    parquet.write_table(pyarrow.table(cells), job.folder / "new.parquet")
    table = parquet.read_table(sort(job, job.folder / "new.parquet", "out.parquet", "--max-tokens=3"))
    assert table.drop_columns("answer").equals(pyarrow.table(cells))
    answer = minitune.load(job.output).generate("Why?", max_tokens=3)
    assert table["answer"].to_pylist() == [answer, None]

    rows = [{"question": "Why?", "tags": {"a": [1]}, "sum": "=1"}, {"sum": 2}]
    path = sort(job, write_jsonl(job.folder / "new.jsonl", rows), "out.jsonl", "--max-tokens=3")
    written = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]]
    assert written == [rows[0] | {"answer": answer}, rows[1] | {"answer": None}]
    assert sort(job, job.folder / "new.jsonl", "mixed.parquet") == 2


def test_no_file_is_replaced_unasked_and_a_bad_name_is_refused_before_any_answer(job, capsys, monkeypatch):
    job.train(AUTO)
    before = job.data.read_bytes()
    with monkeypatch.context() as patch:
        patch.delattr(Stages, "_load")
        for name, message in {"train.jsonl": "--overwrite", "a.xlsx": "no known", "no/a.csv": "cannot be"}.items():
            assert sort(job, job.data, name) == 2 and message in capsys.readouterr().err
    assert job.data.read_bytes() == before
    assert sort(job, job.data, "train.jsonl", "--overwrite") == job.data and b"confidence" in job.data.read_bytes()


# Several held-out sources.


@pytest.mark.slow
@pytest.mark.unhurried
def test_each_source_has_the_figures_that_it_has_alone(job, capsys):
    first = write_jsonl(job.folder / "task.jsonl", ROWS[:5])
    second = write_jsonl(job.folder / "general.v2.jsonl", ROWS[5:])
    alone = {}
    for name, path in (("task", first), ("general", second)):
        job.train(AUTO, f"data.eval={path}")
        alone |= {f"eval_{key}@{name}": job.metrics(f"eval_{key}") for key in ("loss", "label_accuracy", "macro_f1")}
    job.train(AUTO, f"data.eval=[{first}, {second}]", "eval.best=loss@general", "train.eval_every=3")
    assert {key: job.metrics(key) for key in alone} == alone
    out, err = capsys.readouterr()
    assert "On general, it went from" in out and "weights of step 3" in out and "cannot be drawn" not in err

    assert main(["eval", str(job.output), "--json", "--plot", str(job.folder / "c.png")]) == 0
    tuned = json.loads(capsys.readouterr().out)["tuned"]
    assert {key: tuned[key.removeprefix("eval_")] for key in alone} == {
        key: pytest.approx(values[-1], rel=1e-5) for key, values in alone.items()
    }
