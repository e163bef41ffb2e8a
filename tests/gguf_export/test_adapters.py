"""A GGUF LoRA on a GGUF of its base, in llama.cpp, beside the run itself."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import minitune
from tests.support import reference
from tests.support.jobs import Job
from tests.support.llama_cpp import MODELS, assert_same_probabilities, needs_llama_cpp, write_calm_model

QUICK = ["llama", "qwen35moe"]
TARGETS = {"deepseek2": "lora.targets=[o_proj,up_proj]", "gemma4": "lora.targets=[q_proj,v_proj,per_layer_projection]"}


def assert_applies(name, base, folder, tolerance=2e-4):
    minitune.load(base).export(folder / "base.gguf", type="f32", check=False)
    adapter = minitune.load(name).export(folder / "lora.gguf", adapter=True)
    assert_same_probabilities(name, folder / "base.gguf", ["--lora", str(adapter)], tolerance)
    with pytest.raises(AssertionError):
        assert_same_probabilities(name, folder / "base.gguf", tolerance=0.05)


@needs_llama_cpp
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in MODELS]
)
def test_each_familys_adapter(name, tmp_path):
    base = write_calm_model(tmp_path / "model", MODELS[name])
    job = Job(base, tmp_path)
    job.train("lora.rslora=true", "data.eval=null", TARGETS.get(name, "lora.targets=all"))
    assert_applies(job.output, base, tmp_path, 5e-3 if name.startswith(("gemma", "falcon")) else 2e-4)


@needs_llama_cpp
def test_pefts_ranks_and_alphas_by_module_and_its_adapters_on_the_embedding_and_the_head(tiny, tmp_path):
    peft = pytest.importorskip("peft")
    sizes = {"r": 4, "lora_alpha": 8, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"q_proj": 3}}
    config = peft.LoraConfig(target_modules=["q_proj", "k_proj", "embed_tokens", "lm_head"], **sizes)
    peft.get_peft_model(reference.load(tiny), config).save_pretrained(tmp_path / "peft", save_embedding_layers=False)
    path = tmp_path / "peft" / "adapter_model.safetensors"
    save_file({name: 0.1 * torch.randn_like(x) for name, x in load_file(path).items()}, path)
    assert_applies(tmp_path / "peft", tiny, tmp_path)


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("lora.dora=true", "is a DoRA"),
        ("lora.also_train=[norm]", "weights besides LoRA's, such as model.norm.weight"),
        ("model.add_tokens=[<new>]", "rows of its own"),
        ("train.method=full", "a whole model"),
        ("deepseek2", "self_attn.q_a_proj.weight, where llama.cpp applies none"),
    ],
)
def test_what_the_format_cannot_express_is_refused(setting, said, job, tmp_path, command):
    job.train(setting if "=" in setting else f"model.name={write_calm_model(tmp_path / 'model', MODELS[setting])}")
    refusal = command("export", job.output, "--to", tmp_path / "lora.gguf", "--adapter", code=2).err
    assert said in refusal and "Leave out --adapter" in refusal and not list(tmp_path.glob("lora*"))
