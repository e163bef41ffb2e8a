"""Starting from an adapter that PEFT made."""

import pytest
import torch

from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.io.hub import ModelFiles
from tests.support import assert_all_close, reference
from tests.support.checkpoints import edit, edit_config
from tests.support.tiny import write_model

A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def peft_adapter(base, folder, safe=True, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "up_proj"]} | options)
    model = peft.get_peft_model(reference.load(base), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, safe_serialization=safe)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"safe": False},
        {"r": 2, "lora_alpha": 5, "use_rslora": True},
        {"target_modules": r".*\.1\..*(k|down)_proj"},
        {"layers_to_transform": [1], "task_type": "CAUSAL_LM"},
        {"modules_to_save": ["lm_head", "embed_tokens", "norm"]},
        {"trainable_token_indices": [40, 7]},
        {"trainable_token_indices": {"embed_tokens": [40, 7], "lm_head": [9]}},
    ],
    ids=str,
)
def test_training_starts_at_pefts_loss_and_ends_in_an_adapter_that_peft_loads(options, job, tiny, tmp_path):
    theirs = peft_adapter(tiny, tmp_path / "start", **options)
    job.train(f"model.adapter={tmp_path / 'start'}", "lora.rank=16", "lora.alpha=32")
    continued = reference.with_adapter(reference.load(tiny), job.output / "adapter")
    expected = [reference.mean_loss(model, job.examples()).item() for model in (theirs, continued)]
    assert job.metrics("eval_loss") == pytest.approx(expected, rel=1e-5) and expected[1] < expected[0]


@pytest.mark.parametrize("settings", [["model.add_tokens=[number,<new>]"], ["lora.also_train=lm_head"]], ids=str)
@pytest.mark.parametrize("tied", [False, True])
def test_our_own_adapter_comes_back_whole(settings, tied, job, tiny, tmp_path, capsys):
    vocab = len(Tokenizer(ModelFiles(str(tiny))).vocabulary)
    base = f"model.name={write_model(tmp_path / 'base', tie_word_embeddings=tied, vocab_size=vocab)}"
    first, loss = job.train(base, "model.quantize=nf4", *settings), job.metrics("eval_loss")[-1]
    assert "holds the adapter" in job.refusal(capsys, base, f"model.adapter={job.output / 'adapter'}", "--restart")
    start = (job.output / "adapter").rename(tmp_path / "start")
    second = job.train(base, "model.quantize=nf4", f"model.adapter={start}", "train.lr=1e-30")
    assert job.metrics("eval_loss")[0] == loss
    assert_all_close(second, first, 1e-12)


@pytest.mark.parametrize(
    "option",
    [
        {"bias": "all"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"target_parameters": ["experts.down_proj"]},
        {"peft_type": "IA3"},
        {"an_option_of_the_future": 1},
    ],
    ids=str,
)
def test_an_option_that_is_not_implemented_is_refused_by_name(option, job, tiny, tmp_path, capsys):
    peft_adapter(tiny, tmp_path / "start")
    edit_config(tmp_path / "start", "adapter_config.json", **option)
    assert f"adapter_config.json: {next(iter(option))} is " in job.refusal(
        capsys, f"model.adapter={tmp_path / 'start'}"
    )


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (lambda t: t.pop(A), [], "q_proj.lora_A.weight is missing"),
        (lambda t: t.update({A: torch.zeros(4, 64)}), [], "has the shape [4, 64], and the model takes [4, 48]"),
        (lambda t: t.update({A.replace(".0.", ".7."): t[A].clone()}), [], "model.adapter: its layers do not fit"),
        (lambda t: t.update({A.replace("lora_A", "lora_magnitude"): t[A].clone()}), [], "the model takes none"),
        (lambda t: t[A].fill_(torch.nan), [], "holds NaN"),
        (lambda t: None, ["lora.rank=8"], "lora.rank differs from that of model.adapter"),
        (lambda t: None, ["lora.targets=q_proj"], "lora.targets differs"),
        (lambda t: None, ["lora.dora=true"], "lora.dora differs"),
        (lambda t: None, ["lora.rslora=true"], "lora.rslora differs"),
        (lambda t: None, ["train.method=full"], "trains no adapter"),
    ],
)
def test_an_adapter_that_does_not_fit(change, overrides, message, job, tiny, tmp_path, capsys):
    peft_adapter(tiny, tmp_path / "start")
    edit(tmp_path / "start", change, "adapter_model.safetensors")
    assert message in job.refusal(capsys, f"model.adapter={tmp_path / 'start'}", *overrides)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"rank_pattern": {"q_proj": 2}}, "has the shape [4, 48], and the model takes [2, 48]"),
        ({"alpha_pattern": {"q_proj": "high"}}, 'alpha_pattern: q_proj is "high"'),
        ({"alpha_pattern": {"q_proj(": 2}}, "is not a regular expression"),
        ({"alpha_pattern": {"(.*)*x": 2}}, "repeats a group"),
        ({"alpha_pattern": {"(.|.)" * 40 + "x": 2}}, "more than 4 repeats and choices"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_settings_that_do_not_fit_the_tensors(option, message, job, tiny, tmp_path, capsys):
    peft_adapter(tiny, tmp_path / "start")
    edit_config(tmp_path / "start", "adapter_config.json", **option)
    assert message in job.refusal(capsys, f"model.adapter={tmp_path / 'start'}")


def test_an_adapter_is_no_model(job, tiny, tmp_path, capsys):
    peft_adapter(tiny, tmp_path / "start")
    assert "Put it in model.adapter" in job.refusal(capsys, f"model.name={tmp_path / 'start'}")
