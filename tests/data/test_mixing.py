"""Several sources in one run: each with its own mapping and its own share."""

from collections import Counter

import pytest

import minitune
from minitune import UserError
from minitune.config.reader import read_config
from tests.data.helpers import chat
from tests.support.jobs import write_jsonl

MAPPED = '{path: a.csv, prompt: "Q: {q}", response: "{a}"'


@pytest.fixture
def load(reader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("q,a\n" + "".join(f"q{i},a{i}\n" for i in range(20)))
    write_jsonl(tmp_path / "b.jsonl", [chat(f"hi{i}", f"hello{i}") for i in range(10)])

    def load(train, *overrides, seed=0):
        config = read_config(None, ["model.name=m", f"data.train={train}", *overrides])
        return reader.load(config.data, seed)

    return load


def sources(examples):
    return [example.source for example in examples]


def test_a_mapped_csv_and_a_chat_file_mix_and_each_is_counted(load, reader, capsys):
    train = load(f"[{MAPPED}, system: Hush.}}, b.jsonl]").train
    assert "system\nHush.<|end|>\n<|turn|>user\nQ: q0<|end|>" in reader.text(train[0])
    assert reader.spans(train[0]) == ["a0<|end|>"] and reader.spans(train[20]) == ["hello0<|end|>"]
    assert "Hush" not in reader.text(train[20])
    said = capsys.readouterr().err
    assert "train: 30 examples" in said and "  a.csv: 20 examples, " in said
    assert f"  b.jsonl: 10 examples, {sum(map(len, train[20:]))} tokens" in said


def test_a_sources_mapping_replaces_the_sections(load, reader):
    train = load("[a.csv, {path: a.csv, text: '{a}!'}]", "data.prompt={q}", "data.response={a}").train
    assert reader.spans(train[0]) == ["a0<|end|>"] and reader.text(train[20]).endswith("a0!</s>")


@pytest.mark.parametrize("files", [["a.csv,b.jsonl"], ["b.jsonl,a.csv"], ["a.csv", "data.eval=b.jsonl"], ["b.jsonl"]])
def test_a_sections_mapping_that_one_of_several_sources_does_not_fit_says_where_it_can_go(load, files):
    with pytest.raises(UserError, match=r"^b\.jsonl:1: data\.prompt names no column") as error:
        load(*files, "data.prompt={q}", "data.response={a}")
    assert ("move it into those: {path: " in str(error.value)) == (files != ["b.jsonl"])


@pytest.mark.parametrize(("repeat", "counts"), [(2, {2: 10}), (0.3, {1: 3}), (2.5, {2: 5, 3: 5}), (0.001, {1: 1})])
def test_repeat(load, repeat, counts, capsys):
    times = Counter(sources(load(f"[{MAPPED}}}, {{path: b.jsonl, repeat: {repeat}}}]").train))
    assert Counter(n for source, n in times.items() if source.startswith("b")) == counts
    assert [n for source, n in times.items() if source.startswith("a")] == [1] * 20
    said = capsys.readouterr().err
    assert f"with repeat {repeat}" in said and "duplicates" not in said


def test_a_fraction_is_chosen_by_the_seed(load):
    chosen = [sources(load(MAPPED + ", repeat: 0.5}", seed=seed).train) for seed in (0, 0, 1)]
    assert chosen[0] == chosen[1] != chosen[2]


def test_the_held_out_part_is_split_off_first(load):
    plain = load(f"[{MAPPED}}}, b.jsonl]", "data.eval=0.3")
    mixed = load(f"[{MAPPED}, repeat: 3}}, {{path: b.jsonl, repeat: 0.5}}]", "data.eval=0.3")
    assert sources(mixed.eval) == sources(plain.eval) and not set(sources(mixed.eval)) & set(sources(mixed.train))
    of_csv = [source for source in sources(plain.train) if source.startswith("a")]
    assert sources(mixed.train)[: 3 * len(of_csv)] == 3 * of_csv
    assert mixed.hashes["train"] != plain.hashes["train"]


def test_a_held_out_file_takes_the_mapping_that_fits_it(load, reader, capsys):
    held_out = load(f"[b.jsonl, {MAPPED}}}]", "data.eval=a.csv,b.jsonl").eval
    assert "user\nQ: q0<|end|>" in reader.text(held_out[0]) and reader.spans(held_out[20]) == ["hello0<|end|>"]
    assert "is read with that of a.csv" in capsys.readouterr().err


def test_a_mapping_that_names_the_files_columns_comes_before_one_that_names_none(load, reader):
    held_out = load(f"[{{path: b.jsonl, system: Be brief.}}, {MAPPED}}}]", "data.eval=a.csv").eval
    assert "user\nQ: q0<|end|>" in reader.text(held_out[0]) and "brief" not in reader.text(held_out[0])


def test_json_in_a_file_that_is_named_csv(load, reader, tmp_path):
    write_jsonl(tmp_path / "c.csv", [chat("x", "y") | {"number": 1}])
    assert reader.spans(load("c.csv").train[0]) == ["y<|end|>"]


def test_a_comma_parts_files_unless_one_has_it_in_its_name(load, tmp_path):
    write_jsonl(tmp_path / "c.jsonl", [chat("x", "y")])
    assert len(load("b.jsonl,c.jsonl").train) == len(load("b.jsonl, c*.jsonl").train) == 11
    write_jsonl(tmp_path / "b.jsonl,c.jsonl", [chat("x", "y")])
    assert len(load("b.jsonl,c.jsonl").train) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["{path: a.csv, prompt: '{q}'}"], "in the mapping of a.csv, prompt is set and response is not"),
        (["{path: b.jsonl, repeat: 0}"], "data.train.repeat cannot be '0'"),
        (["{path: b.jsonl, repeat: 1e9}"], "up to 1000"),
        (["b.jsonl", "data.eval={path: b.jsonl, repeat: 2}"], "each scored once"),
    ],
)
def test_refusals(load, settings, message):
    with pytest.raises(UserError, match=message):
        load(*settings)


def test_a_mixed_run_resumes_and_is_scored_and_prompted_as_it_was_trained(load, tiny):
    settings = [f"model.name={tiny}", f"data.train=[{MAPPED}, repeat: 2}}]", "data.eval=0.2", "train.steps=2"]
    minitune.train({"output": "run"}, *settings, "train.max_time=0.001s")
    model = minitune.load(minitune.train({"output": "run"}, *settings))
    assert len(model.held_out(None)) == 4 and len(model.held_out("a.csv")) == 20
    assert "user\nQ: Hi<|end|>" in model.tokenizer.decode(model.prompts.encode("Hi"))
    with pytest.raises(UserError, match=r"another data\.train"):
        minitune.train({"output": "run"}, *settings, f"data.train=[{MAPPED}, repeat: 3}}]")
    exported = minitune.load(model.export("merged"))
    assert exported.prompts.encode("Hi") == model.prompts.encode("Hi")


def test_after_different_mappings_a_row_gets_the_one_that_fits_and_a_typed_prompt_none(load, tiny, tmp_path, capsys):
    write_jsonl(tmp_path / "c.jsonl", [{"dialog": chat("Hi", "Hello")["messages"]}])
    train = f"data.train=[b.jsonl, {MAPPED}}}, {{path: c.jsonl, messages: dialog}}]"
    run = minitune.train({"output": "run"}, f"model.name={tiny}", train, "train.steps=1")
    model = minitune.load(run)
    assert "user\nHi<|end|>" in model.tokenizer.decode(next(model.prompts.of_file("c.jsonl")).question.tokens)
    assert "user\nQ: Hi<|end|>" in model.full_prompt({"q": "Hi"})
    assert "user\nQ: q0<|end|>" in model.tokenizer.decode(next(model.prompts.of_file("a.csv")).question.tokens)
    assert "user\nHi<|end|>" in model.full_prompt("Hi") and "different mappings" in capsys.readouterr().err
    assert "user\nA: Hi<|end|>" in minitune.load(run, "data.prompt=A: {q}", "data.response={a}").full_prompt("Hi")
