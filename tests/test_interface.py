"""Every key and listed value of the interface, in a real run. These names are promised to keep working."""

import shutil

import pytest

from minitune.config.reader import KEYS
from tests.support.tiny import TEMPLATE

MODEL = ["dtype=auto", "dtype=bf16", "dtype=fp16", "dtype=fp32", "quantize=auto", "quantize=nf4", "quantize=none"]
MODEL += ["name=BASE", "revision=null", "adapter=ADAPTER", "fp8=true", "fp8=false", "add_tokens=[follows]"]
LORA = ["rank=2", "alpha=3", "dropout=0.1", "targets=all", "targets=[q_proj, v_proj]", "also_train=[norm]"]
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
DATA += [f"too_long={x}" for x in ("truncate", "drop", "error")]
TRAIN = ["batch_size=3", "epochs=2", "steps=null", "lr=auto", "warmup_ratio=0.5", "warmup_steps=1", "weight_decay=0.1"]
TRAIN += ["max_grad_norm=null", "shuffle=false", "seed=7", "eval_every=1", "samples=1", "report_to=[]", "save_every=1"]
TRAIN += ["save_every=30min", "max_time=2h", "devices=all", "devices=2", "micro_tokens=64", "memory=22GiB"]
CHOICES = {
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
SECTIONS = {"model": MODEL, "lora": LORA, "data": DATA, "train": TRAIN}
SETTINGS = [f"{section}.{setting}" for section, settings in SECTIONS.items() for setting in settings]


def test_no_key_is_left_out():
    assert {setting.partition("=")[0] for setting in SETTINGS} | {"output"} == set(KEYS)


@pytest.mark.slow
@pytest.mark.unhurried
@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize(
    "setting", [pytest.param(x, marks=[pytest.mark.interpreter] * ("triton" in x)) for x in SETTINGS]
)
def test_a_run_learns(job, tiny, setting, tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    (tmp_path / "folder").mkdir()
    shutil.copy(job.data, tmp_path / "folder")
    if "ADAPTER" in setting:
        job.train("train.steps=1")
        shutil.copytree(job.output / "adapter", tmp_path / "adapter")
    places = {"BASE": tiny, "DATA": job.data, "JINJA": tmp_path / "t.jinja"}
    for word, path in (places | {"ADAPTER": tmp_path / "adapter", "FOLDER": tmp_path / "folder"}).items():
        setting = setting.replace(word, str(path))
    job.train("train.batch_size=10", setting)
    losses = job.metrics("eval_loss") or job.metrics("loss")
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_device_trains_or_is_said_to_be_missing(job, device, capsys):
    code = job.exit_code(f"train.device={device}")
    assert (code, job.output.exists()) == (0, True) or (code == 2 and "sees no such device" in capsys.readouterr().err)
