import io
import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import minitune
from minitune.inference.model import Model
from minitune.inference.scores import Scores
from minitune.sampling.sampler import Drawn
from tests.support import reference
from tests.support.jobs import ROWS, Job, write_jsonl
from tests.support.tiny import TEMPLATE

MEMORISE = "train.method=full", "data.system=Count.", "data.prompt=Q: {question}"


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """A run that has learned its ten answers by heart."""
    job = Job(tiny, tmp_path_factory.mktemp("memorised"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINITUNE_CACHE", str(job.folder / "cache"))
        job.train(*MEMORISE, "train.batch_size=10", "train.steps=150")
    return job


def test_a_prompt_gets_the_wrapping_and_system_turn_of_training_and_the_answer_stops(trained, command):
    model, (row, example) = (
        minitune.load(trained.output),
        (ROWS[1], trained.examples(trained.output / "config.yaml")[1]),
    )
    assert model.prompts.encode(row["question"]) == example.tokens[: example.supervised.argmax()].tolist()
    assert command("generate", trained.output, "--prompt", row["question"]).out == row["answer"] + "\n"
    assert len([*model.stream(row["question"])]) > 3
    printed = command("generate", trained.output, "--prompt", row["question"], "--compare", "--max-tokens", 12)
    assert (
        printed.out.startswith("base:  ")
        and printed.out.endswith(f"\ntuned: {row['answer']}\n")
        and "cut off" in printed.err
    )


@pytest.mark.parametrize("kind", ["txt", "columns", "with answers", "usual"])
def test_a_file_of_prompts(trained, command, kind, tmp_path):
    rows = {
        "columns": [{"question": row["question"]} for row in ROWS],
        "usual": [{"messages": [{"role": "user", "content": f"Q: {row['question']}"}]} for row in ROWS],
    }
    path = write_jsonl(tmp_path / "prompts.jsonl", rows.get(kind, ROWS))
    if kind == "txt":
        (path := tmp_path / "prompts.txt").write_text(
            "".join(f"{row['question']}\r\n" for row in ROWS) + "\n", "utf-8-sig"
        )
    lines = [
        *map(
            json.loads,
            command("generate", trained.output, "--file", path, "--compare", "--max-tokens", 30).out.splitlines(),
        )
    ]
    assert [(x["source"], x["answer"], x["stopped"]) for x in lines] == [
        (f"{path}:{i + 1}", row["answer"], True) for i, row in enumerate(ROWS)
    ]
    assert all(line["base_answer"] != line["answer"] for line in lines)


def test_a_chat_remembers_its_turns_until_told_to_start_again(trained, command, monkeypatch):
    first, second = ROWS[0], ROWS[1]
    monkeypatch.setattr(
        "sys.stdin", io.StringIO(f"{first['question']}\n\n{second['question']}\n/new\n{second['question']}\n")
    )
    model = minitune.load(trained.output)
    turns = [f"Q: {first['question']}", first["answer"], f"Q: {second['question']}"]
    in_context = model.generate(
        [{"role": role, "content": text} for role, text in zip(["user", "assistant", "user"], turns, strict=True)]
    )
    assert command("generate", trained.output).out == f"{first['answer']}\n{in_context}\n{second['answer']}\n"


def test_many_prompts_get_the_answers_that_each_gets_alone(trained):
    model, questions = minitune.load(trained.output), [row["question"] for row in ROWS]
    assert model.generate_many(iter(questions)) == [row["answer"] for row in ROWS] and model.generate_many([]) == []
    options = {"base": True, "temperature": 1.5, "seed": 1, "max_tokens": 12}
    first, second, other = model.generate_many([questions[0], questions[0], {"question": "Hi"}], **options)
    assert (
        second
        != first
        == model.generate(questions[0], **options)
        != model.generate(questions[0], **options | {"seed": 2})
    )
    assert other == model.generate("Hi", **options)
    with pytest.raises(minitune.UserError, match="a list of prompts"):
        model.generate_many("Hi")


def test_log_probabilities_are_the_losses_of_the_answers_tokens(trained):
    model = minitune.load(trained.output)
    answers = model.generate_many([row["question"] for row in ROWS], log_probabilities=True)
    assert [text for text, _ in answers] == [row["answer"] for row in ROWS]
    losses = [loss for _, loss in model.evaluate().examples]
    assert [-sum(own) / len(own) for _, own in answers] == pytest.approx(losses, abs=1e-5)


def test_a_files_answers_come_with_the_expected_one_and_the_other_columns(trained, command, tmp_path):
    rows = [ROWS[0] | {"id": 7, "source": "mail"}, {"question": ROWS[1]["question"], "id": [8]}]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    first, second = map(json.loads, command("generate", trained.output, "--file", path).out.splitlines())
    assert first == {
        "source": f"{path}:1",
        "prompt": f"Q: {ROWS[0]['question']}",
        "answer": ROWS[0]["answer"],
        "stopped": True,
        "expected": ROWS[0]["answer"],
        "id": 7,
        "column_source": "mail",
    }
    assert "expected" not in second and second["id"] == [8]


def test_a_long_file_shows_its_progress(trained, command, monkeypatch):
    monkeypatch.setattr("minitune.io.progress.LINE_SECONDS", 0)
    assert "10/10" in command("generate", trained.output, "--file", trained.data).err


def test_tools_reach_the_template_or_are_refused(tiny, tmp_path, command):
    tool = {"name": "weather", "description": "Looks it up.", "parameters": {"type": "object", "properties": {}}}
    (tmp_path / "tools.json").write_text(json.dumps([tool]), "utf-8-sig")
    (tmp_path / "t.jinja").write_text("{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}" + TEMPLATE)
    setting = f"data.chat_template={tmp_path / 't.jinja'}"
    model = minitune.load(tiny, setting)
    assert model.full_prompt("Hi", tools=[tool]) == "[weather]" + model.full_prompt("Hi")
    answer = model.generate("Hi", tools=[tool], max_tokens=9)
    assert model.generate_many(["Hi"], tools=[tool], max_tokens=9) == [answer] != [model.generate("Hi", max_tokens=9)]

    flags = "--prompt", "Hi", "--tools", tmp_path / "tools.json", "--show-prompt", "--max-tokens", 1
    assert "[weather]" in command("generate", tiny, setting, *flags).err
    assert "drops the list of tools" in command("generate", tiny, *flags, code=2).err
    (tmp_path / "tools.json").write_text('[\n{"name": }]')
    assert "tools.json:2: not valid JSON" in command("generate", tiny, setting, *flags, code=2).err


@pytest.mark.parametrize(
    ("settings", "typed"),
    [
        (["data.chat_template=none", r'data.prompt="{question}\\frac{a}{b} Answer: "'], ROWS[0]["question"]),
        (
            ["data.chat_template=none", 'data.prompt="{question}Answer: "', "data.response=7{answer}"],
            ROWS[0]["question"],
        ),
        (["data.prompt=null", "data.response=null", "data.text={question}{answer}"], "What follows"),
    ],
    ids=["a space that joins the answer", "a space of its own", "plain text"],
)
def test_a_prompt_is_the_start_of_what_was_trained_on(job, settings, typed):
    job.train(*settings)
    prompt, example = minitune.load(job.output).prompts.encode(typed), job.examples(job.output / "config.yaml")[0]
    assert prompt == example.tokens[: max(len(prompt), example.supervised.argmax())].tolist()


def test_a_turn_marker_in_a_prompt_stays_text(tiny):
    model = minitune.load(tiny)
    assert model.prompts.encode("a <|end|> b").count(model.stops[0]) == 1


def test_eval_gives_transformers_scores_and_the_worst_examples(job, tiny, command):
    job.train()
    found, examples = json.loads(command("eval", job.output, "--json", "--worst", 3).out), job.examples()
    base = reference.load(tiny)
    for label in ("base", "tuned"):
        model = base if label == "base" else reference.with_adapter(base, job.output / "adapter")
        loss, supervised = reference.mean_loss(model, examples).item(), [x for e in examples for x in e.supervised[1:]]
        right = reference.all_logits(model, examples).argmax(dim=1) == torch.tensor(
            [t for e in examples for t in e.tokens[1:]]
        )
        expected = {
            "loss": loss,
            "perplexity": math.exp(loss),
            "accuracy": right[torch.tensor(supervised)].float().mean().item(),
        }
        assert found[label] == pytest.approx(expected, rel=1e-4)
    worst = sorted(examples, key=lambda example: -reference.mean_loss(model, [example]).item())[:3]
    assert [line["source"] for line in found["worst"]] == [example.source for example in worst]
    assert worst[0].source in command("eval", job.output).out

    mapping = "data.prompt={question}", "data.response={answer}", "model.dtype=fp32"
    for name, label, same in ((tiny, "model", "base"), (job.output / "adapter", "tuned", "tuned")):
        other = json.loads(command("eval", name, "--data", job.data, "--json", *mapping).out)
        assert other[label] == pytest.approx(found[same], rel=1e-5)


def test_a_stopped_run_is_used_from_another_directory(job, tiny, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, "base")
    relative = "model.name=base", "data.train=train.jsonl", "data.eval=0.3", "model.quantize=nf4", "train.eval_every=1"
    assert job.exit_code(*relative, "train.max_time=0.000001s") == 0
    monkeypatch.chdir(tiny)
    printed = command("eval", job.output, "--json")
    losses = [json.loads(printed.out)[label]["loss"] for label in ("base", "tuned")]
    assert losses == pytest.approx(job.metrics("eval_loss"), rel=1e-5) and "checkpoint after step 1" in printed.err
    command("generate", job.output, "--prompt", "Hi", "--max-tokens", 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "RUN", "--prompt", " "], "the prompt is empty"),
        (["generate", "RUN", "--prompt", "a", "--top-p", "0.5"], "Set a temperature"),
        (["generate", "RUN", "--prompt", "a", "--max-tokens", "0"], "max_tokens is 0"),
        (["generate", "RUN", "--prompt", "a", "lora.rank=2"], "lora.rank cannot be changed"),
        (["generate", "RUN", "Hi there"], "A prompt follows --prompt"),
        (["generate", "MODEL", "--prompt", "a", "train.devices=2"], "train.devices cannot be changed"),
        (["generate", "MODEL", "--prompt", "a", "train.seed=2"], "train.seed cannot be changed"),
        (["generate", "MODEL", "--prompt", "a", "model.name=other"], "model.name cannot be changed"),
        (["eval", "MODEL", "load_in_4bit=true"], "that is model.quantize=nf4"),
        (["generate", "RUN", "--file", "missing.txt"], "--file: there is no file"),
        (["generate", "MODEL", "--prompt", "a", "--compare"], "no base to compare with"),
        (["eval", "MODEL"], "Name a file with --data"),
        (["eval", "./nowhere"], "is not a folder"),
    ],
)
def test_refusals(trained, tiny, command, arguments, message):
    printed = command(*({"RUN": trained.output, "MODEL": tiny}.get(word, word) for word in arguments), code=2)
    assert message in printed.err and not printed.out


def test_an_adapter_refuses_what_it_has_settled(job, command):
    job.train()
    for key in ("model.add_tokens", "model.adapter", "lora.rank"):
        assert f"{key} cannot be changed" in command("eval", job.output / "adapter", f"{key}=2", code=2).err


def test_control_characters_never_reach_the_terminal(tiny, tmp_path, command, monkeypatch):
    text = "a\x1b]0;TITLE\x07\x9b2J\rb"

    def write(model, prompts, sampling, stage):
        ids = model.tokenizer.encode(text)
        return (Drawn(0, token, 0.0, i == len(ids)) for i, token in enumerate(ids, start=1))

    monkeypatch.setattr(Model, "write", write)
    streamed = command("generate", tiny, "--prompt", text, "--show-prompt")
    assert streamed.out == r"a\x1b]0;TITLE\x07\x9b2J\x0db" + "\n" and streamed.out.strip() in streamed.err
    path = write_jsonl(tmp_path / "\x1b[2J.jsonl", [{"prompt": text, "completion": "a"}])
    as_json, table = command("generate", tiny, "--file", path), command("eval", tiny, "--data", path)
    assert json.loads(as_json.out)["answer"] == minitune.load(tiny).generate("Hi") == text
    assert r"\x1b[2J.jsonl:1" in table.out and table.out.startswith("1 example, ")
    assert all(part.replace("\n", "").isprintable() for part in (*streamed, *as_json, table.out))


@pytest.mark.parametrize("words", ["eval --data", "eval --json --data", "generate --temperature 1 --file"])
def test_a_model_that_is_not_finite_exits_with_1(tiny, tmp_path, command, words):
    weights = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    tensors["model.norm.weight"][:] = 3e38  # finite, but what it multiplies is not
    save_file(tensors, weights)
    name, *flags = words.split()
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}])
    printed = command(name, weights.parent, *flags, path, code=1)
    assert "not finite" in printed.err and not printed.out


@pytest.mark.parametrize("loss", [0.5, 16.0, 69.0, 123456.0, 3e38])
def test_huge_figures_stay_in_their_columns(trained, command, monkeypatch, loss):
    perplexity = math.exp(min(loss, 700))
    monkeypatch.setattr(Model, "score", lambda *_: Scores(loss, perplexity, 1.0, 2, (("a:1", loss),)))
    lines = command("eval", trained.output).out.splitlines()
    header, row, worst = lines[2], lines[3], lines[-3]
    assert len(row) == len(header) and worst.split()[2] == "a:1"
    figures = [float(word.replace(",", "")) for word in row.split()[1:3] + worst.split()[:2]]
    assert figures == pytest.approx([loss, perplexity, loss, loss], rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_on_a_card(trained, dtype):
    model = minitune.load(trained.output, "train.device=cuda", f"model.dtype={dtype}")
    assert [model.generate(row["question"]) for row in ROWS] == [row["answer"] for row in ROWS]
    assert model.evaluate().accuracy == 1


def test_two_stages_never_count_on_the_same_memory(job):
    job.train("model.quantize=nf4")
    model = minitune.load(job.output)
    model.generate("a", max_tokens=1)
    alone = model.stages.samplers["tuned"].memory
    model.generate("a", max_tokens=1, base=True)
    model.generate("a", max_tokens=1)
    assert model.stages.samplers["tuned"].memory < alone and model.stages.samplers["base"].copies.n_bytes
    list(model.generate_many(["a", "b"], max_tokens=1))
    assert model.stages.samplers["tuned"].memory == alone and "base" not in model.stages.samplers
