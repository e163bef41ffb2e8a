import dataclasses
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minitune import UserError
from minitune.cli import main
from minitune.config import Source, other_trainers
from minitune.config.reader import KEYS, config_as_yaml, read_config
from tests.support import ROOT
from tests.support.capped import run_capped

NEEDED = ["model.name=m", "data.train=t.jsonl"]


def from_yaml(tmp_path, text, *overrides, encoding="utf-8"):
    (tmp_path / "job.yaml").write_text(text, encoding=encoding, newline="")
    return read_config(tmp_path / "job.yaml", [*NEEDED, *overrides])


def test_defaults(tmp_path):
    assert dataclasses.asdict(from_yaml(tmp_path, "lora:\n")) == {
        "model": {
            "name": "m",
            "revision": None,
            "adapter": None,
            "add_tokens": (),
            "dtype": "auto",
            "quantize": "auto",
            "fp8": False,
            "train_vision": False,
        },
        "eval": {"metrics": (), "max_tokens": "auto", "best": None, "patience": None, "labels": None},
        "lora": {"rank": 16, "alpha": 32, "dropout": 0.0, "targets": "all", "also_train": ()}
        | {"rslora": False, "dora": False},
        "data": dict.fromkeys(["eval", "prompt", "response", "reasoning", "text", "system", "weight", "messages"])
        | dict.fromkeys(["chosen", "rejected", "label", "images"])
        | {"ignore_keys": (), "template_vars": {}, "earlier_reasoning": "train"}
        | {"train": "t.jsonl", "chat_template": "auto", "supervise": "answers"}
        | {"max_length": "auto", "too_long": "drop", "bad_rows": "error", "encoding": "auto"}
        | {"max_image_tokens": "auto"},
        "train": dict.fromkeys(
            ["lr", "device", "shard", "offload", "micro_tokens", "recompute", "memory", "kernels"], "auto"
        )
        | dict.fromkeys(["steps", "warmup_steps", "eval_every", "max_time"])
        | {
            "save_every": "30min",
            "devices": 1,
            "context_parallel": 1,
            "compile": False,
            "debug": False,
            "share_prefix": True,
            "report_to": (),
        }
        | {"keep": 2, "objective": "sft"}
        | {"method": "lora", "batch_size": 8, "epochs": 1, "schedule": "cosine", "warmup_ratio": 0.03}
        | {"optimizer": "adamw", "weight_decay": 0.0, "max_grad_norm": 1.0, "shuffle": True, "seed": 0, "samples": 0},
        "preference": {"beta": "auto", "loss": "sigmoid", "label_smoothing": 0, "sft_weight": 0, "margin": 0.5}
        | {"good_weight": 1, "bad_weight": 1},
        "grpo": {"rewards": (), "reward_weights": (), "samples": 8, "max_tokens": 256, "temperature": 1, "beta": 0}
        | {"scale_rewards": True, "mask_truncated": False, "updates": 1, "loss": "dapo"}
        | {"tools": (), "environment": None, "max_turns": 8, "max_result_tokens": 256}
        | {"max_episode_tokens": "auto", "tool_seconds": 60},
        "distill": {"teacher": None, "quantize": "auto", "context": None, "on_policy": False, "loss": "auto"}
        | {"temperature": 1, "max_tokens": 256},
        "output": "runs/job",
    }


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("train.lr", "2e-4", 0.0002),
        ("train.steps", "1e3", 1000),
        ("train.epochs", "0.5", 0.5),
        ("train.shuffle", "False", False),
        ("train.max_grad_norm", "null", None),
        ("train.recompute", "none", "none"),
        ("model.revision", "0123456", "0123456"),
        ("data.system", "no", "no"),
        ("data.system", '"null"', "null"),
        ("data.system", '"a\\nb"', "a\nb"),
        ("data.eval", "0.1", 0.1),
        ("data.eval", "2024.jsonl", "2024.jsonl"),
        ("lora.targets", "[q_proj, v_proj]", ("q_proj", "v_proj")),
        ("lora.targets", "q_proj,v_proj", ("q_proj", "v_proj")),
        ("lora.also_train", "[]", ()),
        (
            "data.template_vars",
            "{a: false, b: 'false', c: [1, 0.5, no]}",
            {"a": False, "b": "false", "c": [1, 0.5, "no"]},
        ),
        ("data.eval", "{path: a/b, subset: main, limit: 1e3}", (Source("a/b", "main", limit=1000),)),
        ("data.eval", "[a.csv, {path: b, split: test}]", (Source("a.csv"), Source("b", split="test"))),
    ],
)
def test_a_file_and_an_override_read_alike(key, text, value, tmp_path):
    section, name = key.split(".")
    for config in (
        from_yaml(tmp_path, f"{section}:\n  {name}: {text}\n"),
        read_config(None, [*NEEDED, f"{key}={text}"]),
    ):
        found = getattr(getattr(config, section), name)
        assert found == value and type(found) is type(value)


def test_an_override_wins_and_its_text_is_taken_as_typed(tmp_path):
    config = from_yaml(tmp_path, "train:\n  lr: 1", "train.lr=2", "data.prompt=[Q]: {q} #a=b", "data.response={a}")
    assert (config.train.lr, config.data.prompt, config.data.response) == (2, "[Q]: {q} #a=b", "{a}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding, tmp_path):
    assert from_yaml(tmp_path, "data:\r\n  system: café\r\n", encoding=encoding).data.system == "café"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train:\n  seed: 1\n  batchsize: 2",
            "job.yaml:3: unknown key train.batchsize. Did you mean train.batch_size?",
        ),
        ("trian:\n  seed: 1", "job.yaml:1: unknown key trian. Did you mean train?"),
        ("lr: 0.1", "Did you mean train.lr?"),
        ("train:\n  rank: 4", "Did you mean lora.rank?"),
        ("train:\n  learning_rate: 4", "In minitune, that is train.lr."),
        ("train:\n  method: qlora", "that is model.quantize=nf4, with train.method=lora."),
        ("adapter: qlora", "for QLoRA model.quantize=nf4 too"),
        ("train:\n  optimizer: paged_adamw_8bit", "that is train.optimizer=adamw8bit."),
        ("model:\n  dtype: torch.float16", "that is model.dtype=fp16."),
        ("? [a, b]\n: 1", "job.yaml:1: this key is a list or a mapping"),
        ("data:\n  template_vars: [a]", "Give a mapping"),
        ("lora:\n  zzz: 4", "The keys of lora are: rank, alpha"),
        ("model: some/name", "model is a section, not a value. Set the keys under it, such as model.name."),
        ("lora:\n  rank: 0", "job.yaml:2: lora.rank cannot be '0'. Set it to a whole number from 1 up."),
        ("lora:\n  rank: 2.5", "lora.rank cannot be '2.5'"),
        ("lora:\n  rank: true", "lora.rank cannot be 'true'"),
        ("lora:\n  rank:", "lora.rank cannot be null"),
        ("lora:\n  dropout: 1", "a number from 0 to below 1"),
        ("train:\n  lr: inf", "Set it to auto or a number above 0"),
        ("train:\n  schedule: cosin", "Did you mean cosine?"),
        ("data:\n  eval: 1.5", "data.eval cannot be '1.5'"),
        ("data:\n  text: {question}", "Put quotes around text"),
        ("train:\n  lr: 1\n  lr: 2", "job.yaml:3: train.lr is already set on line 2"),
        ("train:\n\tlr: 1", "job.yaml:2: not valid YAML"),
        ("- a", "expected sections"),
        ("data:\n  eval: {path: a, splt: b}", "unknown key splt in data.eval. Did you mean split?"),
        ("data:\n  eval: [{limit: 3}]", "data.eval.path cannot be null"),
        ("data:\n  eval: {path: a, limit: 0}", "data.eval.limit cannot be '0'"),
        ("data:\n  prompt: x", "data.prompt is set and data.response is not"),
        ("model:\n  quantize: nf4\ntrain:\n  method: full", "4-bit weights cannot be trained"),
        ("train:\n  eval_every: 5", "train.eval_every needs held-out data"),
        ("train:\n  compile: true\n  kernels: plain", "train.compile makes kernels of its own"),
        ("train:\n  offload: all\n  shard: none", "train.offload is all, which keeps shards on the host"),
    ],
)
def test_errors_name_the_key_and_the_fix(text, message, tmp_path):
    with pytest.raises(UserError, match=re.escape(message)):
        from_yaml(tmp_path, text)


@given(st.sampled_from(sorted(KEYS)), st.text("0123456789e.-[]{},:'\" anul*&!"))
def test_any_override_is_refused_or_survives_being_saved(tmp_path_factory, key, text):
    try:
        config = read_config(None, [*NEEDED, f"{key}={text}"])
    except UserError as error:
        assert key in str(error)
        return
    path = tmp_path_factory.getbasetemp() / "saved.yaml"
    path.write_text(config_as_yaml(config))
    assert read_config(path) == config


def test_the_docs_list_every_key_and_no_other():
    documented = set(re.findall(r"^\| `([a-z0-9_.]+)` \|", (ROOT / "docs" / "config.md").read_text(), re.MULTILINE))
    assert documented == set(KEYS)


def test_one_template_variable_can_be_set_beside_the_others_and_all_survive_being_saved(tmp_path):
    text = "data:\n  template_vars: {effort: low, day: '12', small: 0.00001, on: null}"
    config = from_yaml(tmp_path, text, "data.template_vars.enable_thinking=False")
    assert config.data.template_vars == {
        "effort": "low",
        "day": "12",
        "small": 1e-5,
        "on": None,
        "enable_thinking": False,
    }
    (tmp_path / "saved.yaml").write_text(config_as_yaml(config))
    assert read_config(tmp_path / "saved.yaml") == config


def test_another_trainers_config_gets_every_equivalent_at_once(tmp_path):
    text = "load_in_4bit: true\nlora_r: 8\ntrain:\n  gradient_accumulation_steps: 4\n  gradient_checkpointing: true"
    with pytest.raises(UserError) as caught:
        from_yaml(tmp_path, text, "data.packing=true")
    expected = ["model.quantize=nf4", "lora.rank", "train.batch_size", "train.recompute=all", "always packed"]
    assert all(words in line for words, line in zip(expected, str(caught.value).splitlines(), strict=True))


def test_another_trainers_flags_get_every_equivalent_at_once(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--learning_rate", "1e-4", "--num-train-epochs=3", "--weight_decay", "0.1", "--model.adapter=a"])
    lines = [line for line in capsys.readouterr().err.splitlines() if "unknown argument" in line]
    expected = ["is train.lr.", "is train.epochs.", "mean train.weight_decay?", "mean model.adapter?"]
    assert all(line.endswith(words) for words, line in zip(expected, lines, strict=True))


def test_the_table_of_other_trainers_keys_is_in_the_docs_and_names_real_settings():
    rows = re.findall(r"^\| (`.*) \| (.*) \|$", (ROOT / "docs" / "coming-from.md").read_text(), re.MULTILINE)
    assert {theirs.replace("`", "").replace(",", ""): ours for theirs, ours in rows} == other_trainers.KEYS
    values = [ours for table in other_trainers.VALUES.values() for ours in table.values()]
    for ours in (*other_trainers.KEYS.values(), *values):
        for setting in re.findall(r"`((?:model|lora|data|train)\.[^`]+)`", ours):
            assert setting.partition("=")[0] in KEYS
            if "=" in setting:
                read_config(None, [*NEEDED, setting])


BOMB = "[&a0 [x, x], " + ", ".join(f"&a{i + 1} [*a{i}, *a{i}, *a{i}, *a{i}, *a{i}]" for i in range(25)) + "]"
HOSTILE = {
    "deep lists": ("data: " + "[" * 10**5 + "]" * 10**5, "job.yaml:1: it nests over 100 levels deep"),
    "deep blocks": ("".join(f"{' ' * i}a:\n" for i in range(2000)), "nests over 100 levels"),
    "deep by aliases": ("a: [&a0 [x], " + ", ".join(f"&a{i + 1} [*a{i}]" for i in range(5000)) + "]", "nests over"),
    "its own alias": ("data:\n  template_vars: &a {a: *a}", "job.yaml:2: with its aliases"),
    "a bomb as a key": (f"? {BOMB}\n: 1", "with its aliases written out, it has over 10,000,000 characters"),
    "a bomb as a value": (f"data:\n  template_vars: {{a: {BOMB}}}", "with its aliases written out"),
    "a data file": ('{"text": "a"}\n' * 10**6, "it has over 10,000,000 characters"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_yaml_past_the_limits_is_refused_quickly(name, tmp_path):
    text, message = HOSTILE[name]
    (tmp_path / "job.yaml").write_text(text)
    code = "from minitune.cli import main; assert main(['train', '--config', sys.argv[1]]) == 2"
    assert message in run_capped(code, tmp_path / "job.yaml", megabytes=300, seconds=5)


def test_the_limits_hold_for_an_override_and_a_dict():
    with pytest.raises(UserError, match=r"lora\.targets: it nests over 100"):
        read_config(None, [*NEEDED, "lora.targets=" + "[" * 5000 + "]" * 5000])
    endless = {}
    endless["data"] = endless
    with pytest.raises(UserError, match="nests too deep"):
        read_config(endless)
