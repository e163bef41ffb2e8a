"""Checkpoints as people have them: in 4 bits, in FP8, and in pickles."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from minitune import UserError
from minitune.io.hub import ModelFiles
from minitune.ops.nf4 import NF4Weight
from minitune.weights.checkpoint import Checkpoint
from tests.support import EACH_FUSED_PATH, FUSED, distance, families
from tests.support.checkpoints import edit, edit_config, save_in_4_bits
from tests.support.tiny import LLAMA, all_logits, load_model, random_examples, write_model

WIDE = LLAMA | {"hidden_size": 192, "intermediate_size": 256}
Q, UP = "model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    "options",
    [
        {"bnb_4bit_use_double_quant": True},
        {"bnb_4bit_use_double_quant": False},
        {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"},
        {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]},
        {"llm_int8_skip_modules": ["up_proj"]},  # so the head is in 4 bits
    ],
    ids=str,
)
def test_a_4_bit_checkpoint_loads_bit_for_bit(options, tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")
    folder = save_in_4_bits(write_model(tmp_path / "dense", WIDE), tmp_path / "packed", **options)
    stored, model = load_file(folder / "model.safetensors"), load_model(folder, method="qlora")
    weights = {f"{name}.weight": linear.weight for name, linear in model.linears().items()} | {
        "lm_head.weight": model.head
    }
    assert isinstance(weights[UP], NF4Weight) == ("llm_int8_skip_modules" not in options)
    for name, weight in weights.items():
        expected = stored[name]
        if sides := {key.removeprefix(f"{name}."): x for key, x in stored.items() if key.startswith(f"{name}.")}:
            packed = stored[name].flatten().view(torch.uint8)
            expected = functional.dequantize_4bit(packed[:, None], functional.QuantState.from_dict(sides, "cpu"))
        if isinstance(weight, NF4Weight):
            assert torch.equal(weight.parts.packed, packed)
            weight = weight.dequantize(torch.float32, FUSED)
        assert torch.equal(weight, expected), name


@EACH_FUSED_PATH
def test_scales_that_are_not_quantised(backend, device):
    parts, scales = NF4Weight.quantize(torch.randn(300, 64)).parts, torch.rand(300)
    weight = NF4Weight(type(parts).with_plain_scales(parts.packed, parts.levels, scales), torch.Size([300, 64]))
    expected = (
        parts.levels[torch.stack([parts.packed // 16, parts.packed % 16], 1).long()].view(300, 64) * scales[:, None]
    )
    assert torch.equal(weight.to(device).dequantize(torch.float32, backend).cpu(), expected)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    return save_in_4_bits(write_model(folder / "dense", WIDE), folder / "packed", bnb_4bit_use_double_quant=True)


def test_a_4_bit_checkpoint_trains_as_stored_or_dequantised(packed, job, capsys):
    job.train(f"model.name={packed}", "lora.also_train=o_proj")
    before = job.metrics("eval_loss")[0]
    assert "QLoRA of" in capsys.readouterr().err
    assert "stored in 4 bits" in job.refusal(capsys, f"model.name={packed}", "train.method=full", "--restart")
    job.train(f"model.name={packed}", "train.method=full", "model.quantize=none")
    assert job.metrics("eval_loss")[0] == pytest.approx(before, rel=1e-6)
    assert "quantization_config" not in (job.output / "model" / "config.json").read_text()


def set_state(tensors, **changes):
    key = f"{Q}.quant_state.bitsandbytes__nf4"
    tensors[key] = torch.tensor(list(json.dumps(json.loads(bytes(tensors[key].tolist())) | changes).encode())).byte()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{Q}.nested_absmax"), "nested_absmax is missing"),
        (lambda t: t.pop(f"{Q}.quant_state.bitsandbytes__nf4"), "bitsandbytes__nf4 is missing"),
        (lambda t: t.update({f"{Q}.absmax": t[f"{Q}.absmax"][:-1]}), "do not fit its shape"),
        (lambda t: t.update({Q: t[Q][:-1]}), "do not fit its shape"),
        (lambda t: set_state(t, blocksize=128), "has blocks of 128"),
        (lambda t: set_state(t, shape=[96, 384]), r"has the shape \[96, 384\]"),
        (lambda t: t[f"{Q}.quant_state.bitsandbytes__nf4"].fill_(7), "is not the JSON"),
    ],
)
def test_a_broken_4_bit_weight_is_named(packed, change, message, tmp_path):
    edit(shutil.copytree(packed, tmp_path / "copy"), change)
    with pytest.raises(UserError, match=f"model.safetensors: {Q}.*{message}"):
        load_model(tmp_path / "copy", method="qlora")


@pytest.fixture
def fp8(tmp_path):
    """V3 with 576 x 256 matrices, whose last blocks are ragged, and a prediction layer in a shard that is absent."""
    config = families.V3 | {"hidden_size": 256, "intermediate_size": 576, "num_nextn_predict_layers": 1}
    tensors = load_file(write_model(tmp_path / "dense", config) / "model.safetensors")
    stored, meant = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if "_proj" in name:
            scales = 1e-3 * (0.2 + torch.rand([-(-size // 128) for size in weight.shape]))
            spread = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
            stored[name], stored[f"{name}_scale_inv"] = (
                (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn),
                scales,
            )
            meant[name] = stored[name].float() * spread
    folder = shutil.copytree(tmp_path / "dense", tmp_path / "fp8", ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(stored, folder / "first.safetensors")
    index = dict.fromkeys(stored, "first.safetensors") | {"model.layers.2.eh_proj.weight": "absent.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    edit_config(folder, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]})
    return folder, meant


def test_fp8_blocks_get_their_scales(fp8):
    folder, meant = fp8
    loaded, name = load_model(folder).state_dict(), "model.layers.0.mlp.up_proj.weight"
    assert meant[name].shape == (576, 256) and all(torch.equal(loaded[key], meant[key]) for key in meant)
    weight = load_model(folder, method="qlora").get_submodule(name)
    assert torch.equal(weight.parts.packed, NF4Weight.quantize(meant[name]).parts.packed)


def test_fp8_without_its_scales_is_an_error(fp8):
    (folder, _), name = fp8, "model.layers.0.mlp.up_proj.weight_scale_inv"
    edit(folder, lambda t: t.update({name: t[name].T.contiguous()}), "first.safetensors")
    with pytest.raises(UserError, match=f"{name} does not have one scale for each block"):
        load_model(folder)
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(f'"{name}": "first.safetensors", ', ""))
    with pytest.raises(UserError, match=f"{name} is missing"):
        load_model(folder)
    edit_config(folder, quantization_config=None)
    with pytest.raises(UserError, match="_scale_inv has no place"):
        load_model(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}, "fp4"),
        ({"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}}, "fp4"),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": True}}, "int8"),
        ({"quantization_config": {"quant_method": "fp8"}}, "weight_block_size"),
        ({"quantization": {"bits": 4}}, "MLX"),
        ({"model_type": "gemma2"}, "gemma2"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
    ],
)
def test_other_formats_are_refused_before_the_weights(change, cause, job, tmp_path, capsys):
    edit_config(write_model(tmp_path / "model"), **change)
    (tmp_path / "model" / "model.safetensors").unlink()
    message = job.refusal(capsys, f"model.name={tmp_path / 'model'}")
    assert "config.json" in message and cause in message


def test_gguf_is_refused(job, tmp_path, capsys):
    (tmp_path / "model.Q4.gguf").write_bytes(b"GGUF")
    for name in (tmp_path, tmp_path / "model.Q4.gguf"):
        assert "is in GGUF" in job.refusal(capsys, f"model.name={name}")


@pytest.fixture
def pickled(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])
@pytest.mark.parametrize("shards", [1, 3])
def test_old_llama_files(pickled, tiny, shards, zipped):
    tensors = {name: x.clone() for name, x in load_file(tiny / "model.safetensors").items()}
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    tensors[Q] = tensors[Q].T.contiguous().T
    names = ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-{i}.bin" for i in range(shards)]
    shard_of = {name: names[i % shards] for i, name in enumerate(tensors)}
    for shard in names:
        part = {name: x for name, x in tensors.items() if shard_of[name] == shard}
        torch.save(part, pickled / shard, _use_new_zipfile_serialization=zipped)
    if shards > 1:
        (pickled / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    edit_config(pickled, pad_token_id=-1, bos_token_id=0, eos_token_id=1)
    try:
        torch.load(pickled / names[0], weights_only=True)
    except pickle.UnpicklingError:  # the newest torch has no safe reader for the oldest files
        with pytest.raises(UserError, match=r"from before torch 1\.6"):
            load_model(pickled)
        return
    assert distance(*(all_logits(load_model(folder), random_examples()) for folder in (pickled, tiny))) == 0


def test_a_pickle_is_never_run(pickled, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    path = pickled / "pytorch_model.bin"
    torch.save({"a": MakesAFolder()}, path)
    with pytest.raises(UserError, match=r"pytorch_model\.bin: holds more than tensors"):
        Checkpoint(ModelFiles(str(pickled)))
    assert not (tmp_path / "ran").exists()
    torch.save({"a": torch.zeros(1000)}, path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(UserError, match=r"pytorch_model\.bin: cut off"):
        Checkpoint(ModelFiles(str(pickled)))
