"""Every key and listed value of the interface, in a real run. These names are promised to keep working."""

import json
import shutil

import pytest
import torch

import minitune
from minitune.config.reader import KEYS, read_config
from tests.support import reference, rounding
from tests.support.tiny import TEMPLATE, load_model

MODEL = ["dtype=auto", "dtype=bf16", "dtype=fp16", "dtype=fp32", "quantize=auto", "quantize=nf4", "quantize=none"]
MODEL += ["name=BASE", "revision=null", "adapter=ADAPTER", "fp8=true", "fp8=false", "add_tokens=[follows]"]
MODEL += ["train_vision=false"]
LORA = ["rank=2", "alpha=3", "dropout=0.1", "targets=all", "targets=[q_proj, v_proj]", "also_train=[norm]"]
LORA += ["rslora=true", "dora=true"]
DATA = ["train=DATA", "train={path: DATA, limit: 5}", "train=[DATA, DATA]", "train={path: FOLDER, split: train}"]
DATA += ["eval=DATA", "eval=0.2", "eval=null", "prompt=Q {question}", "response=A {answer}", "reasoning={question}"]
DATA += [
    "text=null",
    "weight=null",
    "system=Hush.",
    "chat_template=auto",
    "chat_template=none",
    "chat_template=JINJA",
    "max_length=60",
]
DATA += [f"supervise={x}" for x in ("answers", "last_answer", "all")] + ["bad_rows=error", "bad_rows=skip"]
DATA += ["encoding=cp1252", "max_length=auto", "images=null", "max_image_tokens=auto"]
DATA += ["messages=null", "ignore_keys=[rating]", "template_vars={}", "train={path: DATA, repeat: 1.5}"]
DATA += [f"too_long={x}" for x in ("truncate", "drop", "error")]
DATA += ["earlier_reasoning=drop", "chosen=null", "rejected=null", "label=null"]
TRAIN = ["batch_size=3", "epochs=2", "steps=null", "lr=auto", "warmup_ratio=0.5", "warmup_steps=1", "weight_decay=0.1"]
TRAIN += ["max_grad_norm=null", "shuffle=false", "seed=7", "eval_every=1", "samples=1", "report_to=[]", "save_every=1"]
TRAIN += ["save_every=30min", "max_time=2h", "devices=all", "devices=2", "micro_tokens=64", "memory=22GiB", "keep=1"]
TRAIN += ["context_parallel=1"]
EVAL = ["metrics=exact_match", "max_tokens=3", "best=eval_loss", "patience=3", "labels=auto"]
# These do not apply to SFT. tests/preferences/, tests/grpo/ and tests/distillation/ have what they do.
PREFERENCE = [
    "beta=0.2",
    "loss=ipo",
    "label_smoothing=0.1",
    "sft_weight=1",
    "margin=1",
    "good_weight=2",
    "bad_weight=2",
]
GRPO = ["rewards=number", "reward_weights=[]", "samples=2", "max_tokens=3", "temperature=0.5", "beta=0.1"]
GRPO += ["scale_rewards=false", "mask_truncated=true"]
GRPO += ["updates=2", "loss=gspo", "tools=mine.py:f", "environment=mine.py:Game", "max_turns=2", "max_result_tokens=9"]
GRPO += ["max_episode_tokens=999", "tool_seconds=1"]
DISTILL = ["teacher=BASE", "quantize=auto", "context=Hush.", "on_policy=true", "loss=jsd", "temperature=2"]
DISTILL += ["max_tokens=3"]
CHOICES = {
    "objective": "sft",
    "method": "lora full",
    "schedule": "cosine linear constant",
    "optimizer": "adamw adamw8bit sgd",
    "device": "auto cpu",
    "shard": "auto none all",
    "offload": "auto none activations all",
    "recompute": "auto none all",
    "share_prefix": "true false",
    "kernels": "auto triton plain",
    "compile": "false true",
    "debug": "false true",
}
TRAIN += [f"{key}={value}" for key, values in CHOICES.items() for value in values.split()]
SECTIONS = {
    "model": MODEL,
    "lora": LORA,
    "data": DATA,
    "train": TRAIN,
    "eval": EVAL,
    "preference": PREFERENCE,
    "grpo": GRPO,
    "distill": DISTILL,
}
SETTINGS = [f"{section}.{setting}" for section, settings in SECTIONS.items() for setting in settings]
QUICK = ["model.quantize=nf4", "train.method=full", "train.warmup_ratio=0.5"]  # the others run under `-m slow`

# How far a logged loss may be from that of transformers in fp32, if not by fp32's own rounding.
LIMITS = {
    "model.dtype=auto": rounding(torch.bfloat16),
    "model.dtype=bf16": rounding(torch.bfloat16),
    "model.dtype=fp16": rounding(torch.float16),
    "model.fp8=true": 0.01,
}
# What a setting must make of a column of metrics.jsonl. The job has ten rows, three steps and an lr of 0.01.
METRICS = {
    "data.train={path: DATA, limit: 5}": ("examples", [5, 5, 5]),
    "data.train={path: DATA, repeat: 1.5}": ("examples", [10, 5, 10]),
    "data.eval=0.2": ("examples", [8, 8, 8]),
    "data.eval=null": ("eval_loss", []),
    "train.batch_size=3": ("examples", [3, 3, 3]),
    "train.steps=null": ("examples", [10]),
    "train.lr=auto": ("lr", [2e-4, 2e-4, 1e-4]),
    "train.warmup_ratio=0.5": ("lr", [0.005, 0.01, 0.01]),
    "train.warmup_steps=1": ("lr", [0.01, 0.01, 0.005]),
    "train.schedule=constant": ("lr", [0.01, 0.01, 0.01]),
    "eval.metrics=exact_match": ("eval_exact_match", [0, 0]),
    "eval.patience=3": ("step", [0, 1, 1, 2, 2, 3, 3]),
    "train.eval_every=1": ("step", [0, 1, 1, 2, 2, 3, 3]),
}
# Of the adapter's config.
ADAPTER = {
    "lora.rank=2": ("r", 2),
    "lora.alpha=3": ("lora_alpha", 3),
    "lora.dropout=0.1": ("lora_dropout", 0.1),
    "lora.targets=[q_proj, v_proj]": ("target_modules", ["q_proj", "v_proj"]),
    "lora.also_train=[norm]": ("modules_to_save", ["model.norm"]),
}
# And text that it must put into every example.
TEXTS = {
    "data.prompt=Q {question}": "user\nQ What follows",
    "data.response=A {answer}": "assistant\nA number",
    "data.reasoning={question}": "<think>\nWhat follows",
    "data.system=Hush.": "system\nHush.",
    "data.chat_template=JINJA": "<|turn|>user:\n",
}


def test_no_key_is_left_out():
    assert {setting.partition("=")[0] for setting in SETTINGS} | {"output"} == set(KEYS)
    assert {*QUICK, *LIMITS, *METRICS, *ADAPTER, *TEXTS} <= set(SETTINGS)


def with_marks(setting):
    marks = []
    if setting not in QUICK:
        marks += [pytest.mark.slow, pytest.mark.unhurried]
    if "triton" in setting:
        marks.append(pytest.mark.interpreter)
    return pytest.param(setting, marks=marks)


def with_real_paths(setting, job, tiny):
    """Makes the files that the capitals in a setting stand for."""
    template = job.folder / "t.jinja"
    template.write_text(TEMPLATE.replace("\n{{ m.content }}", ":\n{{ m.content }}").replace("assistant", "assistant:"))
    folder = job.folder / "folder"
    folder.mkdir()
    shutil.copy(job.data, folder)
    adapter = job.folder / "adapter"
    if "ADAPTER" in setting:
        job.train("train.steps=1")
        shutil.copytree(job.output / "adapter", adapter)

    paths = {"BASE": tiny, "DATA": job.data, "JINJA": template, "ADAPTER": adapter, "FOLDER": folder}
    for word, path in paths.items():
        setting = setting.replace(word, str(path))
    return setting


def result_in_transformers(job, tiny):
    config = read_config(job.output / "config.yaml")
    if config.train.method == "full":
        return reference.load(job.output / "model")
    if config.model.quantize == "nf4":
        base = reference.base_of(load_model(tiny, method="qlora"), tiny)
    else:
        base = reference.load(tiny)
    return reference.with_adapter(base, job.output / "adapter")


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize("setting", [with_marks(setting) for setting in SETTINGS])
def test_a_run_saves_a_model_that_has_its_last_loss_in_transformers(job, tiny, setting):
    job.train("train.batch_size=10", with_real_paths(setting, job, tiny))
    losses = job.metrics("eval_loss") or job.metrics("loss")
    assert losses[-1] < losses[0]

    if job.metrics("eval_loss"):
        last_loss = losses[-1]
        examples = job.examples(job.output / "config.yaml", "eval")
    else:
        last_loss = minitune.load(job.output).evaluate(job.data).loss
        examples = job.examples(job.output / "config.yaml")
    expected = reference.mean_loss(result_in_transformers(job, tiny), examples).item()
    assert last_loss == pytest.approx(expected, rel=LIMITS.get(setting, 1e-5))

    if setting in METRICS:
        column, values = METRICS[setting]
        assert job.metrics(column) == pytest.approx(values)
    if setting in ADAPTER:
        key, value = ADAPTER[setting]
        assert json.loads((job.output / "adapter" / "adapter_config.json").read_text())[key] == value
    if setting in TEXTS:
        tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(job.output / "adapter")
        assert all(TEXTS[setting] in tokenizer.decode(example.tokens.tolist()) for example in examples)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_device_trains_or_is_reported_to_be_missing(job, device, capsys):
    code = job.exit_code(f"train.device={device}")
    assert (code, job.output.exists()) == (0, True) or (code == 2 and "sees no such device" in capsys.readouterr().err)
