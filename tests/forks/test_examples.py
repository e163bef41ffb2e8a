"""Each example, run as a script, against transformers and PEFT. Those of the first release must run for ever."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.support import ROOT, assert_all_close, reference
from tests.support.tiny import LLAMA, write_tokenizer

RELEASED = ROOT / "tests" / "fixtures" / "format-1" / "examples"
NOW_AND_AS_RELEASED = pytest.mark.parametrize("folder", [ROOT / "examples", RELEASED], ids=["now", "as released"])
CONSTANT = "train.schedule=constant", "train.warmup_steps=0"


def test_every_example_is_tested():
    names = {"stay_close", "lion", "weighted", "edited_layer", "lora_plus", "new_family"}
    names.add("best_of_group")  # in tests/grpo/, which has a job for it
    names.add("guess_the_number")  # in tests/agents/
    names |= {"sft_loop", "grpo_loop"}  # in test_trainer.py
    assert {path.stem for path in ROOT.glob("examples/*.py")} == names


@NOW_AND_AS_RELEASED
def test_stay_close(job, tiny, run_example, folder):
    run_example("stay_close", job.config, f"output={job.output}", folder=folder)
    base, examples = reference.load(tiny), job.examples()
    targets, supervised = (
        torch.tensor([x for e in examples for x in getattr(e, part)[1:]]) for part in ("tokens", "supervised")
    )

    def probabilities(model):
        return reference.all_logits(model, examples).softmax(dim=1).gather(1, targets.long()[:, None])[supervised]

    before, after = probabilities(base), probabilities(reference.with_adapter(base, job.output / "adapter"))
    drift = (before / after - 1 - (before / after).log()).mean().item()
    assert job.metrics("eval_drift") == pytest.approx([0, drift], rel=1e-4, abs=1e-6)
    assert job.metrics("eval_loss")[1] == pytest.approx(-after.log().mean().item() + 0.1 * drift, rel=1e-5)


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize(
    ("folder", "layout"),
    [(ROOT / "examples", ["train.devices=2", "train.shard=all"]), (RELEASED, [])],
    ids=["now, sharded", "as released"],
)
def test_lion_steps_by_a_sign_and_resumes(job, run_example, folder, layout):
    def train(*more):
        run_example("lion", job.config, f"output={job.output}", *CONSTANT, *layout, *more, folder=folder)
        return job.saved()

    assert all((x.abs() == 0.01).all() for name, x in train("train.steps=1").items() if "lora_B" in name)
    resumed = train()
    job.output = job.folder / "unbroken"
    assert_all_close(resumed, train(), 0)


@pytest.mark.unhurried
def test_weighted(job, tiny, run_example, capsys):
    run_example("weighted", f"model.name={tiny}", "model.dtype=fp32", f"output={job.output}", "train.steps=2")
    out, err = capsys.readouterr()
    base, examples = reference.load(tiny), job.examples(job.output / "config.yaml")
    expected = sum(votes * reference.mean_loss(base, [e]).item() for votes, e in zip((9, 1, 4), examples, strict=True))
    assert job.metrics("loss")[0] == pytest.approx(expected / 14, rel=1e-5)
    assert f"step 1: loss {expected / 14:.3f}" in out and "cannot trace" not in err


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize("layout", [[], ["train.devices=2", "train.shard=all"]], ids=["one rank", "two"])
def test_edited_layer(job, tiny, run_example, layout, capsys):
    run_example("edited_layer", job.config, f"output={job.output}", *layout)
    theirs = reference.with_adapter(reference.load(tiny), job.output / "adapter")
    linear = reference.mean_loss(theirs, job.examples()).item()
    for name, module in theirs.named_modules():
        if name.endswith("lora_A.default"):
            module.register_forward_hook(lambda _, __, low: F.silu(low))
    expected = reference.mean_loss(theirs, job.examples()).item()
    assert job.metrics("eval_loss")[-1] == pytest.approx(expected, rel=1e-5) != linear
    assert float(capsys.readouterr().out.split("loss=")[1].split(",")[0]) == pytest.approx(expected, rel=1e-5)


def test_lora_plus(job, tiny, run_example):
    """Against PEFT's own LoRA+ optimizer, from the same start."""
    create = pytest.importorskip("peft.optimizers").create_loraplus_optimizer
    settings = "train.batch_size=10", "train.max_grad_norm=null", *CONSTANT
    job.train(*settings, "train.steps=1", "train.lr=1e-30")
    start, theirs = job.saved(), reference.with_adapter(reference.load(tiny), job.output / "adapter")
    optimizer = create(theirs, torch.optim.AdamW, lr=1e-4, loraplus_lr_ratio=16, weight_decay=0.0)
    for _ in range(3):
        reference.loss_and_gradients(theirs, job.examples())
        optimizer.step()
    expected = {name.replace(".default", ""): p for name, p in theirs.named_parameters() if p.requires_grad}

    job.output = job.folder / "plus"
    run_example("lora_plus", job.config, f"output={job.output}", *settings, "train.lr=1e-4")
    found = job.saved()
    assert_all_close(*({name: x[name] - start[name] for name in start} for x in (found, expected)), 5e-3)


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize(
    "layout", [pytest.param([], marks=pytest.mark.unhurried), ["train.devices=2", "train.shard=all"]], ids=["1", "2"]
)
def test_new_family(job, run_example, layout, tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    shape = {key: value for key, value in LLAMA.items() if key not in ("model_type", "architectures")}
    config = transformers.ArceeConfig(**shape, mlp_bias=True, initializer_range=0.2, bos_token_id=1, eos_token_id=2)
    transformers.ArceeForCausalLM(config).save_pretrained(tmp_path / "arcee")
    model = f"model.name={write_tokenizer(tmp_path / 'arcee')}"
    assert "minitune.register_family" in job.refusal(capsys, model)

    run_example("new_family", job.config, model, f"output={job.output}", *layout)
    examples = job.examples()
    base, merged = reference.load(tmp_path / "arcee"), reference.load(job.output / "merged")
    expected = [reference.mean_loss(one, examples).item() for one in (base, merged)]
    assert job.metrics("eval_loss") == pytest.approx(expected, rel=1e-5) and expected[1] < expected[0]
    assert json.loads((job.output / "merged" / "config.json").read_text())["model_type"] == "arcee"
    assert len(load_file(job.output / "adapter" / "adapter_model.safetensors")) == 2 * 2 * 6
    assert "cannot trace" not in capsys.readouterr().err
