"""Adapters on the newer families, to PEFT and from it."""

import json
import shutil
import warnings

import pytest
import torch

import minitune
from tests.support import distance, families, newer, reference, slow_but
from tests.support.newer import VARIANTS
from tests.support.tiny import all_logits, random_examples, write_model

EXAMPLES = random_examples()
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def in_peft(base, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|not used|[Uu]nexpected|no parameter|not matched)")
        return reference.with_adapter(newer.load(base), adapter)


def assert_same_logits(ours, theirs, base):
    expected = reference.all_logits(theirs, EXAMPLES)
    assert distance(all_logits(ours.stages.trainer("tuned").model, EXAMPLES), expected) < 2e-5
    assert distance(reference.all_logits(newer.load(base), EXAMPLES), expected) > 0.01


@pytest.mark.parametrize("variant", slow_but(["qwen3-moe", "gemma-4-moe with a tower", "gpt-oss"], VARIANTS))
def test_peft_loads_ours(job, variant, tmp_path):
    base = newer.write(tmp_path / "base", VARIANTS[variant])
    job.train(f"model.name={base}")
    assert_same_logits(minitune.load(job.output), in_peft(base, job.output / "adapter"), base)


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("gpt-oss", ["lora.targets=[down_proj, router]", "lora.rslora=true", "lora.dropout=0.1"]),
        ("qwen3.5-moe", ["lora.targets=[gate_proj, up_proj, shared_expert_gate]"]),
        ("qwen3.5 with a tower", ["lora.dora=true", "model.add_tokens=follows"]),
        ("gemma-3 with a tower", ["lora.targets=[q_proj, v_proj]", "lora.also_train=[embed_tokens]"]),
        ("gemma-4-e", ["lora.also_train=[embed_tokens_per_layer]", "model.add_tokens=follows"]),
        ("qwen3-moe", ["lora.targets=[layers.0.self_attn.q_proj, gate_proj, up_proj, down_proj]", "lora.rslora=true"]),
        ("phi-3", ["lora.targets=[q_proj, k_proj, v_proj]"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_peft_loads_ours_with_other_settings(job, variant, settings, tmp_path):
    base = newer.write(tmp_path / "base", VARIANTS[variant])
    job.train(f"model.name={base}", *settings)
    assert_same_logits(minitune.load(job.output), in_peft(base, job.output / "adapter"), base)


THEIRS = {
    "stacked": ("qwen3.5-moe with a tower", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "stacked, inputs first": ("gpt-oss", {"target_modules": "all-linear", "target_parameters": EXPERTS}),
    "stacked, and split here": ("qwen3-moe", {"target_modules": ["o_proj"], "target_parameters": EXPERTS}),
    "converted": ("qwen3-moe", {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]}),
    "gate and up alone": ("gemma-4-moe", {"target_modules": [], "target_parameters": EXPERTS[:1]}),
    "down alone": ("gemma-4-moe", {"target_modules": ["proj"], "target_parameters": EXPERTS[1:]}),
    "one layer's": ("gpt-oss", {"target_modules": [], "target_parameters": [f"1.mlp.{name}" for name in EXPERTS]}),
    "a router": ("gpt-oss", {"target_modules": ["q_proj"], "target_parameters": ["router.weight"]}),
    "ranks of their own": (
        "qwen3.5-moe",
        {"target_modules": ["q_proj"], "target_parameters": EXPERTS, "rank_pattern": {EXPERTS[0]: 2}},
    ),
    "rslora": ("gpt-oss", {"target_modules": ["q_proj"], "target_parameters": EXPERTS, "use_rslora": True}),
    "every linear": ("qwen3.5", {"target_modules": "all-linear"}),
    "the towers too": ("gemma-3 with a tower", {"target_modules": ["q_proj", "v_proj"]}),
    "per-layer inputs": ("gemma-4-e", {"target_modules": "all-linear"}),
    "devstral": ("devstral", {"target_modules": "all-linear"}),
    "joined": ("phi-4-mini", {"target_modules": "all-linear"}),
    "deepseek": ("v3", {"target_modules": ["o_proj"], "target_parameters": EXPERTS}),
}


def save_peft_adapter(model, folder, **options):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **options))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.parametrize("case", slow_but(["stacked", "stacked, inputs first", "converted", "the towers too"], THEIRS))
def test_pefts_loads_here_and_goes_back_after_training(job, case, tmp_path, capsys):
    variant, options = THEIRS[case]
    if variant in VARIANTS:
        base = newer.write(tmp_path / "base", VARIANTS[variant])
    else:
        base = write_model(tmp_path / "base", families.VARIANTS[variant])
    theirs = save_peft_adapter(newer.load(base), tmp_path / "start", **options)
    assert_same_logits(minitune.load(tmp_path / "start", "model.dtype=fp32", "train.device=cpu"), theirs, base)

    settings = json.loads(job.config.read_text())
    job.config.write_text(json.dumps(settings | {"lora": {}}))
    job.train(f"model.name={base}", f"model.adapter={tmp_path / 'start'}")
    assert_same_logits(minitune.load(job.output), in_peft(base, job.output / "adapter"), base)
    assert "must be merged" not in capsys.readouterr().err


def test_an_adapter_that_was_made_without_the_wrapper(tmp_path):
    """AutoModelForCausalLM loads Qwen3.5 so, and PEFT would then ignore the adapter in the wrapper."""
    base = newer.write(tmp_path / "base", VARIANTS["qwen3.5 with a tower"])
    text_model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    theirs = save_peft_adapter(text_model, tmp_path / "start", target_modules="all-linear")
    assert_same_logits(minitune.load(tmp_path / "start", "model.dtype=fp32", "train.device=cpu"), theirs, base)


def test_a_run_goes_on_from_its_own_stacked_adapter(job, tmp_path):
    base = f"model.name={newer.write(tmp_path / 'base', VARIANTS['gemma-4-moe with a tower'])}"
    first = job.train(base, "model.quantize=nf4")
    loss = job.metrics("eval_loss")[-1]
    start = shutil.copytree(job.output / "adapter", tmp_path / "start")
    second = job.train(base, "model.quantize=nf4", f"model.adapter={start}", "train.lr=1e-30")
    assert job.metrics("eval_loss")[0] == loss
    assert first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
