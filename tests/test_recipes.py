"""The recipes, and the reported failures that they are named after: one layer, at its real width."""

import json
import shutil

import pytest
import torch

from minitune.cli import main
from minitune.config.reader import read_config
from minitune.data.dataset import load_dataset
from minitune.weights.source import ModelSource
from tests.support import ROOT, TWINS, assert_all_close, distance, real, reference
from tests.support.checkpoints import edit_config, save_in_4_bits
from tests.support.families import FALCON
from tests.support.jobs import Job
from tests.support.tiny import LLAMA, write_config, write_model, write_tokenizer

pytestmark = pytest.mark.unhurried
R1_TOKENS = ["<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>"]
# A recipe's real config, and a template and a tokenizer like its model's. None is the tests' own tokenizer.
RECIPES = {
    "llama-3.1-8b-qlora": ("Llama-3.1-8B", "llama-3.1", None),
    "llama-3.1-8b-full": ("Llama-3.1-8B", "llama-3.1", None),
    "llama-3.1-70b-qlora": ("Llama-3.1-70B-Instruct", "llama-3.1", None),
    "fp8-shape": ("Llama-2-7b-hf", None, "mistral-v1"),
    "packed-weight": ("DeepSeek-R1-Distill-Llama-8B", "deepseek-r1-distill", None),
    "falcon-qlora": ("falcon-7b-instruct-RW", None, "falcon-7b"),
    "large-vocab": ("deepseek-llm-7b-chat", "deepseek-llm-chat", "deepseek-coder"),
    "added-token": ("pygmalion-7b", None, "mistral-v1"),
    "deepseek-v2-lite": ("DeepSeek-V2-Lite", "deepseek-v2-lite", "deepseek-coder"),
}


@pytest.fixture(autouse=True)
def from_the_checkout(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    yield
    shutil.rmtree(tmp_path)  # gigabytes


def real_config(name):
    return json.loads(real(f"configs/{name}/config.json").read_text())


def add_tokenizer(recipe, folder):
    _, template, tokenizer = RECIPES[recipe]
    for path in folder.glob("tokenizer*"):
        path.unlink()
    if tokenizer is None:
        write_tokenizer(folder, special=[*R1_TOKENS, "<|eot_id|>"])
    for path in real(f"tokenizers/{tokenizer}").iterdir() if tokenizer else []:
        shutil.copyfile(path, folder / path.name)
    if template:
        shutil.copyfile(real(f"templates/{template}.jinja"), folder / "chat_template.jinja")
    return folder


def test_every_recipe_is_listed():
    assert {path.stem for path in ROOT.glob("configs/*.yaml")} == {*RECIPES, "quickstart"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_fits_its_models_real_config(recipe, tmp_path):
    write_config(tmp_path, real_config(RECIPES[recipe][0]))
    if recipe == "packed-weight":
        edit_config(
            tmp_path, quantization_config=real_config("unsloth-llama-3-8b-Instruct-bnb-4bit")["quantization_config"]
        )
    config = read_config(ROOT / "configs" / f"{recipe}.yaml", [f"model.name={add_tokenizer(recipe, tmp_path)}"])
    source = ModelSource(config)
    model = source.build(torch.bfloat16, TWINS)
    is_full = recipe in ("llama-3.1-8b-full", "fp8-shape")
    assert source.nf4 == (recipe != "added-token" and not is_full)
    assert any(linear.lora for linear in model.linears().values()) != is_full
    assert len(load_dataset(config.data, source.tokenizer, len(model.head), 0).train) >= 3


def one_layer(recipe, folder, config=None, **changes):
    config = real_config(config or RECIPES[recipe][0])
    layers = {"n_layer" if "n_layer" in config else "num_hidden_layers": 1}
    return write_model(folder, config | layers | changes, torch.bfloat16)


def takes_a_step(recipe, model, tmp_path):
    """Runs the recipe for one step. The loss on its examples must fall, and every adapter must move."""
    job, path = Job(model, tmp_path), ROOT / "configs" / f"{recipe}.yaml"
    overrides = [f"model.name={add_tokenizer(recipe, model)}", f"data.eval={read_config(path).data.train}"]
    assert main(["train", "--config", str(path), *overrides, "train.device=cpu", f"output={job.output}"]) == 0
    before, after = job.metrics("eval_loss")
    assert len(job.metrics("loss")) == 1 and after < before and all(tensor.any() for tensor in job.saved().values())
    return job.saved()


def test_packed_weight(tmp_path):
    dense = one_layer("packed-weight", tmp_path / "dense", vocab_size=1024)
    packed = save_in_4_bits(dense, tmp_path / "packed", torch.bfloat16, bnb_4bit_use_double_quant=True)
    saved = takes_a_step("packed-weight", packed, tmp_path)
    assert saved["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"].shape == (4096, 16)


def test_falcon_qlora(tmp_path):
    saved = takes_a_step("falcon-qlora", one_layer("falcon-qlora", tmp_path / "model"), tmp_path)
    rows = len(saved["base_model.model.transformer.h.0.self_attention.query_key_value.lora_B.weight"])
    assert rows * 4544 // 2 == 10_614_784  # the packed bytes of the report


@pytest.mark.parametrize("config", [None, pytest.param("Qwen2.5-7B-Instruct", marks=pytest.mark.slow)])
def test_large_vocab(config, tmp_path):
    assert len(takes_a_step("large-vocab", one_layer("large-vocab", tmp_path / "model", config), tmp_path)) == 14


def test_added_token(tmp_path):
    saved = takes_a_step("added-token", one_layer("added-token", tmp_path / "model"), tmp_path)
    assert saved["base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"].shape == (1, 4096)
    config = json.loads((tmp_path / "run" / "adapter" / "adapter_config.json").read_text())
    assert config["trainable_token_indices"] == {"model.embed_tokens": [32000], "lm_head": [32000]}


@pytest.mark.slow
def test_deepseek_v2_lite(tmp_path):
    model = one_layer("deepseek-v2-lite", tmp_path / "model", first_k_dense_replace=0)
    assert len(takes_a_step("deepseek-v2-lite", model, tmp_path)) == 8


def run_recipe(recipe, model, job, *settings):
    path = ROOT / "configs" / f"{recipe}.yaml"
    place = f"model.name={model}", f"data.eval={read_config(path).data.train}", f"output={job.output}"
    assert main(["train", "--config", str(path), "--restart", "train.device=cpu", *place, *settings]) == 0
    return job.saved()


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize(
    ("recipe", "ranks", "tied"),
    [("packed-weight", 2, False), ("falcon-qlora", 2, True), ("added-token", 4, True), ("added-token", 4, False)],
)
def test_on_as_many_ranks_as_in_the_report(recipe, ranks, tied, tmp_path):
    """At a small width. The sharded run matches one rank, and its adapter gives PEFT the loss that it reported."""
    vocab = {"packed-weight": 330, "falcon-qlora": 65024, "added-token": 32000}[recipe]
    shape = {"vocab_size": vocab, "tie_word_embeddings": tied, "hidden_size": 192, "intermediate_size": 64}
    model = add_tokenizer(recipe, write_model(tmp_path / "dense", FALCON if "falcon" in recipe else LLAMA, **shape))
    if recipe == "packed-weight":
        packed = save_in_4_bits(model, tmp_path / "packed", bnb_4bit_use_double_quant=True)
        model = add_tokenizer(recipe, packed)
    job = Job(model, tmp_path)
    settings = "model.dtype=fp32", "lora.dropout=0", "train.optimizer=sgd", "train.lr=0.5", "train.steps=2"
    expected = run_recipe(recipe, model, job, *settings)
    found = run_recipe(recipe, model, job, *settings, f"train.devices={ranks}", "train.shard=all")
    assert_all_close(found, expected, 2e-5)

    source = ModelSource(config := read_config(job.output / "config.yaml"))
    ours = source.build(torch.float32, TWINS)
    examples = load_dataset(config.data, source.tokenizer, len(ours.head), 0).train
    source.load(ours, torch.device("cpu"), examples)
    base = reference.base_of(ours, tmp_path / "dense")
    base.resize_token_embeddings(len(ours.head))
    loss = reference.mean_loss(reference.with_adapter(base, job.output / "adapter"), examples)
    before, after = job.metrics("eval_loss")
    assert distance(loss, torch.tensor(after)) < 1e-5 and before - after > 0.01


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize(
    "layout",
    [
        "train.shard=none",
        "train.devices=2 train.shard=all train.recompute=all",
        pytest.param("train.compile=true", marks=pytest.mark.slow),
        pytest.param("train.devices=2 train.shard=all train.recompute=all train.compile=true", marks=pytest.mark.slow),
    ],
)
def test_fp8_shape(layout, tmp_path, capsys):
    model = add_tokenizer("fp8-shape", write_model(tmp_path / "model", vocab_size=32000))
    job, settings = Job(model, tmp_path), ("train.lr=0.3", "model.dtype=bf16")
    run_recipe("fp8-shape", model, job, *settings, "model.fp8=false")
    expected = job.metrics("eval_loss")
    run_recipe("fp8-shape", model, job, *settings, *layout.split())
    found = job.metrics("eval_loss")
    assert job.metrics("examples") == [2, 1] and found != expected and "failed its check" not in capsys.readouterr().err
    assert found[0] - found[1] == pytest.approx(expected[0] - expected[1], rel=0.15)
