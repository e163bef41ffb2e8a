"""The ways in which the newer families are stored: read as transformers reads them, and written back so."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import minitune
from minitune.io.hub import ModelFiles
from minitune.ops.nf4 import NF4Weight
from minitune.weights import shards
from tests.support import distance, newer, reference, slow_but
from tests.support.checkpoints import edit_config, save_in_4_bits
from tests.support.newer import MULTIMODAL, ONE_OF_EACH, VARIANTS
from tests.support.tiny import all_logits, random_examples

QLORA = "model.quantize=nf4"
FULL = "train.method=full"
SGD = "train.optimizer=sgd", "train.lr=0.1"
NEW_TOKENS = f"model.add_tokens=[follows, {', '.join(f'<{i}>' for i in range(30))}]"  # more than the padding holds
EXAMPLES = random_examples()


def opened(folder, *settings):
    return minitune.load(folder, "model.dtype=fp32", "train.device=cpu", *settings).stages.trainer("tuned").model


def assert_same_logits(ours, theirs, limit=2e-5):
    assert distance(all_logits(ours, EXAMPLES), reference.all_logits(theirs, EXAMPLES)) < limit


def assert_is_what_was_trained(job, folder):
    examples = job.examples(job.output / "config.yaml")
    loss = reference.mean_loss(newer.load(folder), examples).item()
    assert loss == pytest.approx(job.metrics("eval_loss")[-1], rel=2e-5)
    assert job.metrics("eval_loss")[0] - job.metrics("eval_loss")[-1] > 0.05


def stored(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("variant", slow_but(["qwen3.5-moe with a tower", "gpt-oss"], VARIANTS))
def test_an_export_opens_in_the_class_that_its_base_does(job, variant, tmp_path):
    base = newer.write(tmp_path / "base", VARIANTS[variant])
    job.train(f"model.name={base}", QLORA, *([] if "gemma-4-e" in variant else [NEW_TOKENS]))
    merged = minitune.load(job.output).export(tmp_path / "merged")
    assert_is_what_was_trained(job, merged)
    assert stored(merged).keys() == stored(base).keys()
    assert_same_logits(opened(merged), newer.load(merged))


@pytest.mark.parametrize("how", ["export", "full"])
@pytest.mark.parametrize("variant", slow_but(["gemma-3 with a tower"], MULTIMODAL))
def test_towers_and_prediction_layers_are_carried_unchanged(job, variant, how, tmp_path):
    base = newer.write(tmp_path / "base", VARIANTS[variant])
    if "qwen" in variant:
        newer.rewrite(base, lambda tensors: tensors | {"mtp.fc.weight": torch.randn(48, 96).half()})
    (base / "processor_config.json").write_text(json.dumps({"image_seq_length": 4, "chat_template": "stale"}))
    job.train(f"model.name={base}", *([FULL, *SGD] if how == "full" else []))
    result = job.output / "model" if how == "full" else minitune.load(job.output).export(tmp_path / "merged")

    assert_is_what_was_trained(job, result)
    before, after = stored(base), stored(result)
    carried = [name for name in before if not re.search("language_model|lm_head", name)]
    assert len(carried) > 10 and before.keys() == after.keys()
    assert all(after[name].dtype == before[name].dtype and torch.equal(after[name], before[name]) for name in carried)
    assert json.loads((result / "processor_config.json").read_text()) == {"image_seq_length": 4}


@pytest.mark.parametrize("variant", slow_but(["gemma-4-moe"], ONE_OF_EACH))
def test_a_full_fine_tune_opens_in_transformers(job, variant, tmp_path):
    base = newer.write(tmp_path / "base", VARIANTS[variant])
    job.train(f"model.name={base}", FULL, "train.optimizer=adamw8bit", "train.lr=0.002")
    assert_is_what_was_trained(job, job.output / "model")


def test_a_shard_with_only_towers_is_not_opened(tmp_path):
    base = newer.write(tmp_path, VARIANTS["gemma-3 with a tower"])
    expected = newer.load(base)
    tensors = stored(base)
    shard_of = {name: f"{'text' if 'language_model' in name else 'tower'}.safetensors" for name in tensors}
    save_file({name: x for name, x in tensors.items() if "language_model" in name}, base / "text.safetensors")
    (base / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (base / "model.safetensors").unlink()
    assert_same_logits(opened(base), expected)


@pytest.mark.parametrize("converted", [False, True], ids=["as in transformers' memory", "as it saves them"])
@pytest.mark.parametrize("variant", ["qwen3-moe", "qwen3.5-moe", "gemma-3 with a tower"])
def test_both_spellings_of_experts_and_of_wrappers(job, variant, converted, tmp_path):
    base = newer.write(tmp_path / "base", VARIANTS[variant], save_original_format=converted)
    assert_same_logits(opened(base), newer.load(base))
    job.train(f"model.name={base}")
    merged = minitune.load(job.output).export(tmp_path / "merged")
    assert_is_what_was_trained(job, merged)
    assert stored(merged).keys() == stored(base).keys()


def test_the_unused_keys_of_layers_that_borrow_are_carried(job, tmp_path):
    base = newer.write(tmp_path / "base", newer.GEMMA4_E)
    name, unused = "model.layers.4.self_attn.k_proj.weight", torch.randn(32, 48)
    newer.rewrite(base, lambda tensors: tensors | {name: unused})
    job.train(f"model.name={base}")
    assert torch.equal(stored(minitune.load(job.output).export(tmp_path / "merged"))[name], unused)


def write_mxfp4(folder, dense_folder):
    """Random codes and scales. `dense_folder` gets what transformers' own dequantiser makes of them."""
    dequantize = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    tensors = {name: x.clone() for name, x in stored(newer.write(folder, newer.GPT_OSS)).items()}
    packed, dense = {}, {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        dense[name] = dequantize(blocks, scales, dtype=torch.float32)
    newer.rewrite(folder, lambda old: {name: x for name, x in old.items() if name not in dense} | packed)
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    newer.rewrite(newer.write(dense_folder, newer.GPT_OSS), lambda _: tensors | dense)
    return folder


@pytest.mark.parametrize("quantize", ["auto", "nf4"])
def test_mxfp4_experts_stay_in_their_own_4_bits(quantize, tmp_path):
    ours = opened(write_mxfp4(tmp_path / "packed", tmp_path / "dense"), f"model.quantize={quantize}")
    theirs = newer.load(tmp_path / "dense")
    for name, linear in ours.linears().items():
        if ".experts." in name:
            assert linear.weight.parts.packed.nbytes == linear.inputs * linear.outputs // 2
            weight = linear.weight.dequantize(torch.float32, ours.backend)
            assert torch.equal(weight, newer.view(theirs, f"{name}.weight"))
        elif "self_attn" in name:
            assert isinstance(linear.weight, NF4Weight) == (quantize == "nf4")
    if quantize == "auto":
        assert_same_logits(ours, theirs)


@pytest.mark.parametrize("how", ["lora", "qlora", "full"])
def test_what_is_trained_from_mxfp4_is_written_dense(job, how, tmp_path):
    base = write_mxfp4(tmp_path / "packed", tmp_path / "dense")
    job.train(f"model.name={base}", *{"lora": [], "qlora": [QLORA], "full": [FULL, *SGD]}[how])
    result = job.output / "model" if how == "full" else minitune.load(job.output).export(tmp_path / "merged")
    assert "quantization_config" not in json.loads((result / "config.json").read_text())
    assert_is_what_was_trained(job, result)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda scales: scales.fill_(255), "holds NaN or infinity"),
        (lambda scales: scales[:, :, :1], "does not have 16 bytes for each of its scales"),
        (lambda scales: scales.float(), "not stored as bytes"),
    ],
    ids=["nan", "shape", "type"],
)
def test_damaged_mxfp4_is_named(job, damage, words, tmp_path, capsys):
    base = write_mxfp4(tmp_path / "packed", tmp_path / "dense")
    name = "model.layers.1.mlp.experts.down_proj_scales"
    newer.rewrite(base, lambda tensors: tensors | {name: damage(tensors[name])})
    message = job.refusal(capsys, f"model.name={base}")
    assert "model.safetensors: model.layers.1.mlp.experts.down_proj_blocks" in message and words in message


def test_fp8_with_one_scale_for_each_tensor(job, tmp_path):
    base = newer.write(tmp_path / "fp8", VARIANTS["devstral"])
    packed, dense = {}, {}
    for name, weight in stored(base).items():
        if "language_model" in name and name.endswith("_proj.weight"):
            scale = weight.abs().max() / 448
            codes = (weight / scale).to(torch.float8_e4m3fn)
            packed |= {name: codes, f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): 2 * scale}
            dense[name] = codes.float() * scale
    newer.rewrite(base, lambda tensors: tensors | packed)
    edit_config(base, quantization_config={"quant_method": "fp8", "weight_block_size": None})
    newer.rewrite(newer.write(tmp_path / "dense", VARIANTS["devstral"]), lambda tensors: tensors | dense)
    assert_same_logits(opened(base), newer.load(tmp_path / "dense"))
    job.train(f"model.name={base}")
    assert_is_what_was_trained(job, minitune.load(job.output).export(tmp_path / "merged"))


@pytest.mark.parametrize("variant", slow_but(["qwen3.5-moe"], ["qwen3.5-moe", "qwen3-moe", "gemma-4-e", "gpt-oss"]))
def test_a_checkpoint_that_bitsandbytes_has_quantised(job, variant, tmp_path):
    """It leaves stacked experts dense. They are quantised as they are loaded."""
    dense = newer.write(tmp_path / "dense", VARIANTS[variant])
    base = save_in_4_bits(dense, tmp_path / "packed", bnb_4bit_use_double_quant=True)
    ours = opened(base)
    kinds = {name: isinstance(linear.weight, NF4Weight) for name, linear in ours.linears().items()}
    assert all(is_packed for name, is_packed in kinds.items() if name.endswith("_proj"))
    originals = newer.load(dense)
    for name in [name for name, is_packed in kinds.items() if is_packed]:
        weight = ours.get_submodule(name).weight.dequantize(torch.float32, ours.backend)
        assert distance(weight, newer.view(originals, f"{name}.weight")) < 0.12  # NF4's own error is 0.09
    job.train(f"model.name={base}")
    assert_is_what_was_trained(job, minitune.load(job.output).export(tmp_path / "merged"))


def test_a_file_of_many_tensors_is_not_parsed_again_for_each(tmp_path, monkeypatch):
    tensors = {f"expert.{i}": torch.full([4], float(i)) for i in range(2000)}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    opened_files, safe_open = [], shards.safe_open
    monkeypatch.setattr(shards, "safe_open", lambda path, **how: opened_files.append(path) or safe_open(path, **how))
    monkeypatch.setattr(shards, "MOST_MAPPED", 16 * 500)
    file = shards.Shards(ModelFiles(str(tmp_path)))
    assert all(torch.equal(file.read(name), tensor) for name, tensor in tensors.items())
    assert len(opened_files) == 1 + 4
