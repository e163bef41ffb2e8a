"""A prompt with several columns reaches the model as it did in training."""

import io
import json
from dataclasses import replace

import pytest

import minitune
from minitune.data.prompts import Prompts
from minitune.store import migrate
from tests.support.jobs import Job, write_jsonl

ROW = {"channel": "web", "Ticket Text": 'A 27" screen', "tone": "kind", "answer": "Yes."}
SYSTEM = r'data.system=Be {tone}, {{name}}, in \text{cm}. {"ticket": "{Ticket Text}"}'
EXPECTED = (
    '<s><|turn|>system\nBe kind, {name}, in \\text{cm}. {"ticket": "A 27\\" screen"}<|end|>\n'
    '<|turn|>user\n[web] A 27" screen<|end|>\n<|turn|>assistant\n'
)
GIVEN = "--column", "channel=web", "--column", "Tone=kind"
BRIEFLY = "--max-tokens", 1, "--show-prompt"


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    job = Job(tiny, tmp_path_factory.mktemp("tickets"))
    write_jsonl(job.data, [ROW] * 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINITUNE_CACHE", str(job.folder / "cache"))
        job.train("data.prompt=[{channel}] {Ticket Text}", SYSTEM, "train.steps=1")
    return job


def test_in_python_columns_give_the_tokens_of_training(run, capsys):
    model, example = minitune.load(run.output), run.examples(run.output / "config.yaml")[0]
    capsys.readouterr()
    assert model.prompts.encode(ROW) == example.tokens[: example.supervised.argmax()].tolist()
    columns = {"channel": "web", "tone": "kind"}
    assert model.full_prompt(ROW | {"name": "Al", "cm": 3}) == EXPECTED
    assert model.full_prompt(ROW["Ticket Text"], columns=columns) == EXPECTED
    assert model.generate(ROW, max_tokens=4) == model.generate(ROW["Ticket Text"], columns=columns, max_tokens=4)
    turns = [{"role": "user", "content": '[web] A 27" screen'}]
    assert model.full_prompt(turns, columns={"tone": "kind", "ticket text": ROW["Ticket Text"]}) == EXPECTED
    assert not capsys.readouterr().err


def test_in_python_a_text_alone_takes_the_first_column_and_says_so_once(run, capsys):
    model = minitune.load(run.output)
    assert all("user\n[Hi] <|end|>" in model.full_prompt("Hi") for _ in range(2))
    said = capsys.readouterr().err
    assert said.count("nothing for Ticket Text") == 1 and said.count("left empty: tone") == 1
    with pytest.raises(minitune.UserError, match="not given: Ticket Text"):
        model.generate({"channel": "web"})


@pytest.mark.parametrize("how", ["--prompt", "--column", "chat", "txt", "jsonl"])
def test_the_command_takes_columns_and_shows_the_prompt(run, command, how, tmp_path, monkeypatch):
    text = ROW["Ticket Text"]
    monkeypatch.setattr("sys.stdin", io.StringIO(text))
    (tmp_path / "a.txt").write_text(text)
    arguments = {
        "--prompt": ["--prompt", text],
        "--column": ["--column", f"Ticket Text={text}"],
        "chat": [],
        "txt": ["--file", tmp_path / "a.txt"],
        "jsonl": ["--file", write_jsonl(tmp_path / "a.jsonl", [{"Ticket Text": text}])],
    }[how]
    printed = command("generate", run.output, *GIVEN, *BRIEFLY, *arguments)
    assert EXPECTED in (json.loads(printed.out)["full_prompt"] if "--file" in arguments else printed.err)


def test_a_chat_says_how_to_set_a_column_and_outlives_a_mistake(run, command, monkeypatch):
    lines = "/column chanel=web\n/column channel=web\n/column Ticket Text=a\nHi\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(lines))
    said = command("generate", run.output, *BRIEFLY).err
    assert "/column NAME=TEXT" in said and "Did you mean channel?" in said and "user\n[web] Hi<|end|>" in said


def test_one_text_may_stand_for_columns_that_only_whitespace_parts(tiny, command):
    mapping = "data.prompt=Q: {instruction}\n\n{input}", "data.response={output}"
    said = command("generate", tiny, *mapping, "--prompt", "Hi", *BRIEFLY).err
    assert "user\nQ: Hi\n\n<|end|>" in said and '--column "input=..."' in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "Hi"], '--column "channel=..." --column "Ticket Text=..."'),
        (["--prompt", "Hi", *GIVEN, "--column", "Ticket Text=a"], "the text has no place"),
        (["--prompt", "Hi", "--column", "chanel=a"], "Did you mean channel?"),
        (["--prompt", "Hi", "--column", "channel"], "NAME=TEXT"),
        (["--file", {"channel": "a", "tone": "b"}], "a.jsonl:1: data.prompt has {Ticket Text}, which is no column"),
        (["--file", {"channel": "a", "Ticket Text": "b"}], "a.jsonl:1: data.system has {tone}, which is no column"),
    ],
)
def test_refusals(run, command, tmp_path, arguments, message):
    words = [write_jsonl(tmp_path / "a.jsonl", [word]) if isinstance(word, dict) else word for word in arguments]
    printed = command("generate", run.output, *words, code=2)
    assert message in printed.err and not printed.out


def as_old_run(run, **settings):
    model = minitune.load(run.output)
    config = replace(model.config, data=replace(model.config.data, **settings))
    data = migrate.with_its_rules(config, replace(model.origin.manifest, format=1)).data
    model.config = replace(model.config, data=data)
    model.prompts = Prompts(data, model.encoder, model.origin.manifest.prompts)
    return model


def test_an_old_run_is_prompted_with_the_text_that_it_learned_from(run, tmp_path):
    model = as_old_run(run, prompt="{channel} {hint} {{name}} {tone}", system="Be {brief}.")
    found = model.full_prompt("Hi", columns={"tone": "kind"})
    assert "Be {brief}.<|end|>" in found and "user\nHi {hint} {{name}} kind<|end|>" in found
    with pytest.raises(minitune.UserError, match=r"has \{tone\}, which is no column"):
        list(model.prompts.of_file(str(write_jsonl(tmp_path / "a.jsonl", [{"channel": "a"}]))))


def test_an_old_run_whose_prompt_was_never_filled_still_opens(run):
    model = as_old_run(run, prompt="{Mail Body}", system=None)
    assert "user\nHi<|end|>" in model.full_prompt("Hi")
    assert "user\n{Mail Body}<|end|>" in model.tokenizer.decode(model.held_out(None)[0].tokens.tolist())
