import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from minitune import UserError
from minitune.io.hub import ModelFiles
from minitune.weights.checkpoint import Checkpoint
from minitune.weights.load import load_weights
from tests.support import reference
from tests.support.checkpoints import edit
from tests.support.memory import Watch
from tests.support.tiny import all_logits, load_model, meta_model, random_examples, write_model

UP = "model.layers.1.mlp.up_proj.weight"


def same_logits(a, b):
    return torch.equal(all_logits(load_model(a), random_examples()), all_logits(load_model(b), random_examples()))


def test_shards_load_and_stale_ones_are_not_read(tiny, tmp_path):
    reference.load(tiny).save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    save_file({UP: torch.zeros(88, 48)}, tmp_path / "model-00009-of-00009.safetensors")
    assert same_logits(tmp_path, tiny)

    shard = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"][UP]
    (tmp_path / shard).unlink()
    with pytest.raises(UserError, match=f"has no {shard}"):
        load_model(tmp_path)


def test_harmless_extras(tmp_path):
    folder = write_model(tmp_path / "clean", tie_word_embeddings=True)
    extra = shutil.copytree(folder, tmp_path / "extra")
    edit(extra, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    edit(extra, lambda t: t.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}))
    assert same_logits(extra, folder)
    edit(extra, lambda t: t["lm_head.weight"].add_(1))
    with pytest.raises(UserError, match=r"ties the head to the embedding, but lm_head\.weight differs"):
        load_model(extra)


@pytest.mark.parametrize("method", ["lora", "qlora"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(UP), f"{UP} is missing"),
        (lambda t: t.update({UP: torch.zeros(48, 88)}), rf"{UP} has the shape \[48, 88\]"),
        (lambda t: t.update({"model.layers.2.mlp.up_proj.weight": torch.zeros(1)}), "has no place in the model"),
        (lambda t: t.update({UP: t[UP].to(torch.int8)}), "is stored as torch.int8"),
        (lambda t: t[UP][3].fill_(torch.nan), f"{UP} holds NaN"),
        (lambda t: t["model.norm.weight"].fill_(1e6), "too large for fp16"),
    ],
)
def test_no_weight_is_wrong_in_silence(change, message, method, tmp_path):
    edit(write_model(tmp_path), change)
    with pytest.raises(UserError, match=message):
        load_model(tmp_path, dtype=torch.float16, method=method)


@pytest.mark.parametrize("filename", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("damage", ["cut off", "a pointer"])
def test_a_damaged_file_is_named(filename, damage, job, tmp_path, capsys):
    path = write_model(tmp_path / "model") / filename
    path.write_bytes(path.read_bytes()[:-9] if damage == "cut off" else b"version https://git-lfs.github.com/spec/v1\n")
    message = job.refusal(capsys, f"model.name={path.parent}")
    assert str(path) in message and ("git lfs pull" in message) == (damage == "a pointer")


def test_a_dense_model_never_sits_in_memory_on_its_way_to_4_bits(tmp_path):
    write_model(tmp_path, hidden_size=192, intermediate_size=256, num_hidden_layers=24)
    model = meta_model(tmp_path / "config.json", method="qlora")
    with Watch() as watch:
        load_weights(model, Checkpoint(ModelFiles(str(tmp_path))), torch.device("cpu"), seed=0)
    kept = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert kept < 0.25 * (tmp_path / "model.safetensors").stat().st_size
    assert watch.peak < kept + 8 * (192 * 256 * 4)
