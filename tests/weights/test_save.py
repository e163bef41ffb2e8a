import json

import pytest
import torch
from safetensors.torch import load_file

from minitune.io.hub import ModelFiles
from minitune.weights import save, write
from tests.support import distance, reference
from tests.support.tiny import all_logits, load_model, random_examples, write_model


@pytest.mark.parametrize(
    ("tied", "lora"),
    [
        (False, {}),
        (False, {"targets": ["q_proj", "v_proj"], "rank": 1, "alpha": 0.5}),
        (False, {"targets": ["layers.1.self_attn.k_proj"], "also_train": ["norm", "layers.0.mlp"]}),
        (False, {"also_train": ["embed_tokens", "lm_head", "down_proj"]}),
        (True, {"also_train": ["lm_head"]}),
        (True, {"also_train": ["embed_tokens"]}),
    ],
)
def test_peft_loads_our_adapter_and_gives_our_logits(tied, lora, tmp_path):
    base, examples = write_model(tmp_path / "base", tie_word_embeddings=tied), random_examples()
    model = load_model(base, method="lora", **lora)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    save.save_adapter(model, ModelFiles(str(base)), tmp_path)
    ours, theirs = (
        all_logits(model, examples),
        pytest.importorskip("peft").AutoPeftModelForCausalLM.from_pretrained(tmp_path),
    )
    assert distance(ours, reference.all_logits(theirs, examples)) < 1e-5
    assert distance(ours, reference.all_logits(theirs.merge_and_unload(), examples)) < 1e-5
    assert distance(ours, reference.all_logits(reference.load(base), examples)) > 1e-3


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("shard_bytes", [2**32, 40_000])
def test_transformers_loads_our_model(tied, shard_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(write, "SHARD_BYTES", shard_bytes)
    base, examples = write_model(tmp_path / "base", tie_word_embeddings=tied), random_examples()
    model = load_model(base)
    model.head.data += 0.1 * torch.randn_like(model.head)
    save.save_model(model, ModelFiles(str(base)), tmp_path, None, [1])
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_bytes < 2**32)
    assert distance(all_logits(model, examples), reference.all_logits(reference.load(tmp_path), examples)) < 1e-5


def test_safetensors_reads_back_every_type_and_shape(tmp_path):
    """An optimizer's state may hold any of these. Odd sizes would leave a wider type after them unaligned."""
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    tensors = {}
    for dtype in [torch.bool, *integers, *floats]:
        matrix = (100 * torch.randn(3, 5, dtype=torch.float64)).clamp(min=0, max=127).to(dtype)
        tensors[f"{dtype} matrix"] = matrix
        tensors[f"{dtype} transposed"] = matrix.T
        tensors[f"{dtype} column"] = matrix[:, 1]
        tensors[f"{dtype} one of a column"] = matrix[:1, 1]
        tensors[f"{dtype} 0-dim"] = matrix.max()
        tensors[f"{dtype} empty"] = torch.empty(0, dtype=dtype)
        tensors[f"{dtype} no columns"] = torch.empty(3, 0, dtype=dtype)
    tensors["past what a float holds"] = torch.tensor(-(2**62) - 1)

    write.write_files(tmp_path, *write.LazyTensors.of(tensors, torch.bfloat16), "state.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "state.safetensors"), tensors, rtol=0, atol=0)


def test_a_full_model_is_saved_in_the_runs_type_with_its_tokenizer(job, tiny):
    before = {path.name: path.read_bytes() for path in tiny.iterdir()}
    tensors = job.train("train.method=full", "model.dtype=bf16")
    assert tensors.keys() == load_file(tiny / "model.safetensors").keys()
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    assert json.loads((job.output / "model" / "config.json").read_text())["torch_dtype"] == "bfloat16"
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (job.output / "model" / name).read_bytes() == before[name]
    assert {path.name: path.read_bytes() for path in tiny.iterdir()} == before


def test_the_template_used_in_training_is_saved(job, tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    (tmp_path / "mine.jinja").write_text(template)
    job.train(f"data.chat_template={tmp_path / 'mine.jinja'}")
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(job.output / "adapter")
    assert tokenizer.chat_template == template
