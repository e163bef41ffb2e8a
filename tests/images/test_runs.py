"""Whole runs with pictures, and what becomes of them."""

import io
import json
import re
import shutil
import sys

import pytest
import torch

import minitune
from minitune.cli import main
from minitune.data.images.processors import Gemma3Processor
from minitune.models.vision.gemma4 import Gemma4Vision
from minitune.weights.image_features import ImageFeatures
from tests.grpo.test_runs import Killed, kill_before
from tests.images.conftest import FAMILIES, asking, picture, saying, their_inputs, their_loss, trainer_of, transformers
from tests.support import assert_all_close, newer, slow_but
from tests.support.jobs import Job, write_jsonl
from tests.support.llama_cpp import needs_llama_cpp

pytestmark = pytest.mark.usefixtures("quick_ranks")
N_PICTURES = 3
ROWS = [
    {"question": f"What is {i // 3}?", "answer": ["one", "two"][i % 2], "wrong": "none", "good": i < 3}
    | {"photo": f"{i % N_PICTURES}.png"}
    for i in range(6)
]


@pytest.fixture
def job_of(model_of, tmp_path):
    def job_of(family="smolvlm"):
        job = Job(model_of(family), tmp_path)
        write_jsonl(job.data, ROWS)
        for i in range(N_PICTURES):
            picture(i).save(tmp_path / f"{i}.png")
        settings = json.loads(job.config.read_text())
        settings["data"]["images"] = "photo"
        job.config.write_text(json.dumps(settings))
        return job

    return job_of


@pytest.fixture
def seen(monkeypatch):
    """The pictures that a tower has been run on."""
    keys = []
    run = ImageFeatures._run
    monkeypatch.setattr(ImageFeatures, "_run", lambda *given: keys.append(given[2].key) or run(*given))
    return keys


def length(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]


PAIRS = ["data.response=null", "data.chosen={answer}", "data.rejected={wrong}"]
OBJECTIVES = {
    "sft": ["eval.metrics=[exact_match]", "eval.max_tokens=4", "train.samples=1"],
    "labels": ["eval.labels=auto"],
    "dpo": ["train.objective=dpo", *PAIRS],
    "dpo in full": ["train.objective=dpo", "train.method=full", *PAIRS],
    "kto": ["train.objective=kto", "data.label=good"],
    "reward": ["train.objective=reward", *PAIRS],
    "grpo": ["train.objective=grpo", f"grpo.rewards={__file__}:length", "grpo.max_tokens=4", "grpo.samples=3"],
    "context": ["train.objective=distill", "distill.context=Be brief, and never guess."],
    "distill": ["train.objective=distill", "distill.teacher=TEACHER"],
    "on policy": [
        "train.objective=distill",
        "distill.teacher=TEACHER",
        "distill.on_policy=true",
        "distill.max_tokens=4",
    ],
}


@pytest.mark.parametrize("objective", slow_but(["sft", "grpo", "distill"], OBJECTIVES))
def test_each_objective_sees_each_picture_once_and_sharing_changes_nothing(job_of, model_of, seen, objective):
    job = job_of("qwen3-vl")
    teacher = str(model_of("qwen3.5"))
    settings = ["train.optimizer=sgd", *(one.replace("TEACHER", teacher) for one in OBJECTIVES[objective])]
    shared = job.train(*settings)
    assert_all_close(job.train(*settings, "train.kernels=plain"), shared, 1e-3)
    assert len(seen) == N_PICTURES * (1 + (teacher in "".join(settings)))

    picture(9).save(job.folder / "0.png")
    assert not all(torch.allclose(tensor, shared[name], atol=1e-7) for name, tensor in job.train(*settings).items())


def test_a_killed_run_resumes_unless_a_picture_has_changed(job_of, monkeypatch, capsys, tmp_path):
    job = job_of()
    settings = ["model.quantize=nf4", "train.steps=4", "train.save_every=2"]
    expected = job.train(*settings)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_before(patch, 4)
        job.exit_code("--restart", *settings)

    picture(9).save(job.folder / "1.png")
    assert re.search(r"New or edited: \S*train.jsonl:2, \S*train.jsonl:5\b", job.refusal(capsys, *settings))
    picture(1).save(job.folder / "1.png")
    monkeypatch.setenv("MINITUNE_CACHE", str(tmp_path / "another machine"))
    assert job.exit_code(*settings) == 0
    assert all(torch.equal(tensor, expected[name]) for name, tensor in job.saved().items())


RANKS = [(shard, trained) for shard in ("none", "all") for trained in ("false", "true")]


@pytest.mark.parametrize("case", slow_but([("all", "true")], RANKS), ids="-".join)
def test_two_ranks_of_which_one_has_no_picture(job_of, case):
    shard, train_vision = case
    job = job_of("gemma-3")
    write_jsonl(job.data, [ROWS[0], ROWS[4] | {"photo": None}])
    settings = ["train.optimizer=sgd", "train.batch_size=2", f"model.train_vision={train_vision}"]
    settings += ["eval.metrics=[exact_match]", "eval.max_tokens=3"]
    found = job.train(*settings, "train.devices=2", f"train.shard={shard}")
    assert_all_close(found, job.train(*settings), 1e-4)


def test_refusals(job_of, model_of, tiny, capsys):
    job = job_of()
    assert "no tower that minitune knows" in job.refusal(capsys, f"model.name={tiny}", "model.train_vision=true")
    teacher = shutil.copytree(model_of("smolvlm"), job.folder / "teacher")
    settings = teacher / "preprocessor_config.json"
    settings.write_text(settings.read_text().replace('"longest_edge": 32', '"longest_edge": 16'))
    assert "does not take them as the student does" in job.refusal(
        capsys, "train.objective=distill", f"distill.teacher={teacher}"
    )


def test_the_commands(job_of, capsys, monkeypatch):
    job = job_of()
    job.train()
    run, first, second = str(job.output), job.folder / "0.png", job.folder / "1.png"

    def output_of(*command):
        capsys.readouterr()
        assert main(list(map(str, command))) == 0
        return capsys.readouterr()

    assert "<row_1_col_1><image>" in output_of("preview", "--config", job.config).out
    assert "the vision tower sees 3 images" in output_of("plan", "--config", job.config).out
    assert f"{job.metrics('eval_loss')[-1]:.4f}" in output_of("eval", run).out

    model = minitune.load(run)
    answers = [model.generate("What is 0?", images=[one], max_tokens=8) for one in (first, picture(1))]
    assert answers[0] != answers[1]
    ask = ["generate", run, "--max-tokens", "8"]
    rows = output_of(*ask, "--file", job.data).out.splitlines()
    assert [json.loads(row)["answer"] for row in rows[:2]] == answers
    assert model.generate({"question": "What is 0?", "photo": second}, max_tokens=8) == answers[1]

    assert (
        output_of(*ask, "--image", first, "--image", second, "--prompt", "Both?", "--show-prompt").err.count(
            "<global-img>"
        )
        == 2
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("What is 0?\nAnd now?\n"))
    shown = output_of(*ask, "--image", first, "--show-prompt").err
    assert [prompt.count("<global-img>") for prompt in shown.split("--- end ---")] == [1, 1, 0]


CHATS = [[asking(picture(0), "What is 0?"), saying("one")], [asking(picture(1, 20, 60), "Well?"), saying("two")]]
OUT = [(family, trained) for family in FAMILIES for trained in ("false", "true")]


@pytest.mark.parametrize("case", slow_but([("smolvlm", "false"), ("gemma-3", "true")], OUT), ids="-".join)
def test_the_adapter_in_peft_and_the_merged_folder_in_transformers(job_of, model_of, case):
    family, train_vision = case
    job = job_of(family)
    fewer_tokens = {"smolvlm": 4, "qwen3-vl": 6}.get(family, "auto")
    saved = job.train(f"model.train_vision={train_vision}", f"data.max_image_tokens={fewer_tokens}")
    assert any(re.search("vision|visual", name) for name in saved) == (train_vision == "true")
    merged = minitune.load(job.output).export(job.folder / "merged")

    trainer = trainer_of(model_of(family), f"model.adapter={job.output}", f"data.max_image_tokens={fewer_tokens}")
    examples = trainer.encode([{"messages": chat} for chat in CHATS])
    loss = trainer.forward_backward(examples)["loss"]
    inputs = [their_inputs(merged, family, chat) for chat in CHATS]
    adapted = pytest.importorskip("peft").PeftModel.from_pretrained(
        newer.load(model_of(family)), job.output / "adapter"
    )
    for model in (newer.load(merged), adapted):
        assert their_loss(model, inputs, examples).item() == pytest.approx(loss, rel=1e-4)


def test_an_adapters_folder_opens_in_auto_processor(job_of):
    job = job_of()
    job.train("data.max_image_tokens=4")
    assert transformers.AutoProcessor.from_pretrained(job.output / "adapter").image_processor.size["longest_edge"] == 16


@needs_llama_cpp
@pytest.mark.parametrize("family", slow_but(["qwen3-vl"], [one for one in FAMILIES if one != "gemma-4-12b"]))
def test_a_gguf_and_its_mmproj_in_llama_cpp(job_of, model_of, family, capsys, monkeypatch, tmp_path):
    """Where llama.cpp has its own ways, ours are made the same, so that only the files can differ."""
    framed = Gemma3Processor.text
    monkeypatch.setattr(Gemma3Processor, "text", lambda *given: framed(*given).strip())
    monkeypatch.setattr(Gemma4Vision, "sees_whole_image", lambda *_: True)
    folder = shutil.copytree(model_of(family), tmp_path / "model")
    settings = (folder / "config.json").read_text().replace('"pad_token_id": 329', '"pad_token_id": 0')
    (folder / "config.json").write_text(settings.replace("[4, 2, 2]", "[3, 3, 2]"))  # it turns no spare M-RoPE pair
    keeps_norms = torch.nn.init.orthogonal_(torch.empty(48, 32), gain=1.5**0.5)  # it may normalise after projecting
    newer.rewrite(folder, lambda found: found | {name: keeps_norms for name in found if "embedding_projection" in name})

    job = job_of(family)
    size = {"smolvlm": (32, 32), "gemma-4": (120, 84), "gemma-4-e": (120, 84)}.get(family, (24, 24))
    unscaled = picture(0, 1, 1).resize(size) if family == "smolvlm" else picture(0, *size)  # which has a thumbnail
    unscaled.save(job.folder / "0.png")
    job.train("model.train_vision=true", f"model.name={folder}")
    minitune.load(job.output).export(job.folder / "model.gguf", type="f32")
    assert (job.folder / "mmproj-model.gguf").exists()
    said = capsys.readouterr().err
    assert float(re.search(r"With the mmproj.* divergence of (\S+)|$", said)[1] or "nan") < 1e-4, said[-700:]
