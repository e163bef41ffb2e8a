"""One long example costs memory in proportion to its length, and a plan with no data is a bound for any."""

import json
from functools import partial

import numpy as np
import pytest
import torch

from minitune import Example, Objective
from minitune.cli import main
from minitune.config.reader import read_config
from minitune.data.packing import Packing
from minitune.distributed.launch import on_every_rank
from minitune.distributed.ranks import Ranks
from minitune.hardware import GIB, Hardware
from minitune.planner.gpus import named_gpu
from minitune.planner.plan import Planner
from minitune.planner.workload import DataSample
from minitune.weights.source import ModelSource
from tests.support import assert_all_close, slow_but
from tests.support.allocator import run_peaks
from tests.support.families import VARIANTS
from tests.support.held import bytes_held
from tests.support.jobs import write_jsonl
from tests.support.sampling import sampler_of, write
from tests.support.steps import trainer_of
from tests.support.tiny import LLAMA, load_model, loss_and_gradients, sharing_examples, write_config, write_model

pytestmark = pytest.mark.unhurried
MODELS = {"llama": LLAMA, "window": VARIANTS["mistral"], "alibi": VARIANTS["falcon-rw"], "latent": VARIANTS["v2-lite"]}
CPU = Hardware("cpu", "CPU", 64 * GIB, bf16=False)
BF16_CPU = Hardware("cpu", "CPU", 64 * GIB, bf16=True)
# The model, the hardware and the settings.
SETUPS = {
    "llama": ("llama", CPU, []),
    "llama in bf16": ("llama", CPU, ["model.dtype=bf16"]),
    "llama, recomputed": ("llama", CPU, ["train.recompute=all"]),
    "llama in tiles": ("llama", BF16_CPU, []),
    "llama on a t4": ("llama", named_gpu("t4"), []),
    "window on a t4": ("window", named_gpu("t4"), []),
    "alibi on an h100": ("alibi", named_gpu("h100"), []),
    "latent": ("latent", CPU, []),
}


def example(length, prompt, token=0):
    return Example(np.full(length, token, np.int32), np.arange(length) >= prompt)


def planned(setup, folder, max_length, examples=None, settings=("train.batch_size=1",)):
    model, hardware, own_settings = SETUPS[setup]
    write_config(folder, MODELS[model] | {"max_position_embeddings": 32768})
    overrides = [f"model.name={folder}", f"data.max_length={max_length}", *own_settings, *settings]
    config = read_config(None, overrides, needs_data=False)
    sample = DataSample([examples], [max(examples, key=len)]) if examples else DataSample.assumed(config)
    model = ModelSource(config).set_up(hardware, None)
    return Planner(config, model, sample, hardware, Ranks(torch.device("cpu")), Objective()).plan()


@pytest.mark.parametrize("setup", slow_but(["llama"], SETUPS))
def test_ten_times_the_tokens_trace_to_ten_times_the_memory(setup, tmp_path):
    short, long = (planned(setup, tmp_path, n, [example(n, n // 2)]).peak_bytes for n in (3200, 32000))
    assert long < 10.5 * short


@pytest.mark.slow
@pytest.mark.parametrize(("setup", "length"), [("llama", 2600), ("llama in tiles", 600), ("window on a t4", 600)])
def test_no_data_bounds_any_prompt_and_is_not_far_above(setup, length, tmp_path):
    examples = [example(length, prompt) for prompt in (1, 2, 30, length % 128)] + [example(min(length, 2049), 2)]
    most = max(planned(setup, tmp_path, length, [one]).peak_bytes for one in examples)
    assert most <= planned(setup, tmp_path, length).peak_bytes < 1.05 * most


def test_no_data_bounds_a_prompt(tmp_path):
    assert planned("llama", tmp_path, 600, [example(600, 30)]).peak_bytes <= planned("llama", tmp_path, 600).peak_bytes


@pytest.mark.slow
def test_no_data_bounds_shorter_examples_whose_masks_are_kept(tmp_path):
    setup = "alibi on an h100"
    settings = "train.batch_size=2", "train.micro_tokens=4096"
    shorter = planned(setup, tmp_path, 4096, [example(2049, 2, token) for token in (1, 2)], settings)
    assert shorter.peak_bytes <= planned(setup, tmp_path, 4096, None, settings).peak_bytes


@pytest.mark.slow
def test_no_data_bounds_shorter_examples_that_fill_a_micro_batch(tmp_path):
    settings = "train.batch_size=2", "train.micro_tokens=1024"
    found = planned("llama", tmp_path, 600, [example(600, 2), example(420, 2, token=1)], settings)
    assert found.peak_bytes <= planned("llama", tmp_path, 600, None, settings).peak_bytes


def test_a_shorter_example_with_masks_is_planned_for_beside_a_long_one(tmp_path):
    settings = "train.batch_size=2", "train.micro_tokens=256"
    long, shorter = example(2500, 2), example(2000, 2, token=1)
    both = planned("alibi on an h100", tmp_path, 4096, [long, shorter], settings).peak_bytes
    assert both >= planned("alibi on an h100", tmp_path, 4096, [shorter], settings).peak_bytes


@pytest.mark.slow
def test_only_as_many_blocks_are_recomputed_as_the_worst_case_requires(tmp_path):
    plan = partial(planned, "alibi on an h100", tmp_path, 4096, None)
    kept, recomputed = (plan(["train.batch_size=1", f"train.recompute={way}"]).peak_bytes for way in ("none", "all"))
    assert recomputed < kept
    found = plan(["train.batch_size=1", f"train.memory={(kept - 1000) // 1000}kB"])
    assert found.layout.recomputed == 1 and not found.problem


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "window", "alibi"])
def test_the_plan_for_a_long_example_is_what_the_allocator_holds(name, job, tmp_path, capsys):
    model = write_model(tmp_path / "long", MODELS[name], max_position_embeddings=8192)
    write_jsonl(job.data, [{"question": "1" * 500, "answer": "2" * 2000}] * 2)
    settings = [f"model.name={model}", "data.max_length=8192", "train.steps=2", "train.batch_size=1"]
    config = read_config(job.config, settings)
    measured = on_every_rank(config.train, partial(run_peaks, config))[1]
    capsys.readouterr()
    assert main(["plan", "--json", "--config", str(job.config), *settings]) == 0
    assert json.loads(capsys.readouterr().out)["peak_bytes"] == pytest.approx(measured, rel=0.02)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("recomputed", [0, 2])
def test_small_tiles_leave_a_models_loss_and_gradients_as_they_are(name, recomputed, tmp_path, monkeypatch):
    model = load_model(write_model(tmp_path, MODELS[name]), method="lora")
    model.recomputed = recomputed
    expected = loss_and_gradients(model, sharing_examples())
    monkeypatch.setattr("minitune.ops.attention.TILE", 16)
    assert_all_close(loss_and_gradients(model, sharing_examples(), Packing(share=True, skip=True)), expected, 1e-5)


def answers(model, *lengths, max_tokens):
    prompts = [np.random.default_rng(length).integers(0, 300, length).tolist() for length in lengths]
    return write(sampler_of(model, prefill_tokens=2048), prompts, max_tokens)[0]


@pytest.mark.parametrize("name", MODELS)
def test_small_tiles_leave_answers_as_they_are(name, tmp_path, monkeypatch):
    model = load_model(write_model(tmp_path, MODELS[name])).eval()
    expected = answers(model, 50, 22, 3, max_tokens=6)
    monkeypatch.setattr("minitune.ops.attention.TILE", 16)
    assert answers(model, 50, 22, 3, max_tokens=6) == expected


@pytest.mark.parametrize("name", slow_but(["window"], MODELS))
def test_evaluating_and_reading_a_prompt_hold_memory_that_is_linear(name, tmp_path, monkeypatch):
    monkeypatch.setattr("minitune.ops.attention.TILE", 64)
    model = load_model(write_model(tmp_path, MODELS[name])).eval()
    trainer = trainer_of(model, skip=True)
    for task in (lambda n: trainer.evaluate([example(n, 20)]), lambda n: answers(model, n, max_tokens=2)):
        assert bytes_held(partial(task, 2000)) < 11 * bytes_held(partial(task, 200))


def test_huge_figures_stay_in_their_column(tiny, capsys):
    assert main(["plan", f"model.name={tiny}", "data.max_length=64", "train.memory=123456789GiB"]) == 0
    table = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  ") and " G" in line]
    assert any(line.endswith(" 123,456,789.00 GiB") for line in table)
    assert len({line.index(" G") for line in table}) == 1
