"""The recipes, and the five reported failures that they are named after.

Each failure's own test needs no file from outside the checkout. Its model has one layer, with the sizes that made the
failure, and is small wherever else it can be. The slow tests at the end have every real width, and real tokenizers.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import minitune
from minitune.cli import main
from minitune.config.reader import read_config
from minitune.data.dataset import load_dataset
from minitune.ops.nf4 import NF4Weight
from minitune.weights.source import ModelSource
from tests.support import FUSED, ROOT, assert_all_close, newer, real, reference, rounding
from tests.support.checkpoints import edit, edit_config, save_in_4_bits
from tests.support.jobs import Job
from tests.support.real_configs import config_of
from tests.support.tiny import LLAMA, LLAMA_8B, write_config, write_model, write_tokenizer

# A recipe's real config, and a template and a tokenizer like its model's. None is the tests' own tokenizer.
RECIPES = {
    "llama-3.1-8b-qlora": ("Llama-3.1-8B", "llama-3.1", None),
    "llama-3.1-8b-full": ("Llama-3.1-8B", "llama-3.1", None),
    "llama-3.1-70b-qlora": ("Llama-3.1-70B-Instruct", "llama-3.1", None),
    "fp8-shape": ("Llama-2-7b-hf", None, "mistral-v1"),
    "packed-weight": ("DeepSeek-R1-Distill-Llama-8B", "deepseek-r1-distill", None),
    "falcon-qlora": ("falcon-7b-instruct-RW", None, "falcon-7b"),
    "large-vocab": ("deepseek-llm-7b-chat", "deepseek-llm-chat", "deepseek-coder"),
    "added-token": ("pygmalion-7b", None, "mistral-v1"),
    "deepseek-v2-lite": ("DeepSeek-V2-Lite", "deepseek-v2-lite", "deepseek-coder"),
    "qwen3.5-9b-qlora": ("Qwen3.5-9B", "../newer/templates/qwen3.5-think", None),
    "gemma-4-31b-qlora": ("gemma-4-31B-it", "../newer/templates/gemma-4-31b", None),
    "gpt-oss-20b-qlora": ("gpt-oss-20b", "../newer/templates/gpt-oss", None),
}
TOKENIZER_FILES = {
    "mistral-v1": ["tokenizer.model"],
    "falcon-7b": ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"],
    "deepseek-coder": ["tokenizer.json", "tokenizer_config.json"],
}
R1_TOKENS = ["<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>"]
NEWER_TOKENS = ["<|im_start|>", "<|im_end|>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
NEWER_TOKENS += [f"<|{name}|>" for name in ("start", "message", "channel", "end", "return", "call")]
# As R1's does, it drops an answer's reasoning, and opens a new answer with <think>.
REASONING_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n<think>\n{% endif %}"
)
OLD_FALCON_7B = {
    "model_type": "RefinedWebModel",
    "architectures": ["RWForCausalLM"],
    "hidden_size": 4544,
    "n_head": 71,
    "n_layer": 1,
    "multi_query": True,
    "parallel_attn": True,
    "vocab_size": 330,
    "ffn_hidden_size": 64,
}
# The tests' tokenizer spells text almost byte by byte, and at a real width every token counts.
TWO_ROWS = "data.train={{path: configs/samples/{}.jsonl, limit: 2}}"
IN_FP32 = ("model.dtype=fp32", "train.lr=1e-3")
SLOW_AND_TRACED = [pytest.mark.slow, pytest.mark.unhurried]


@pytest.fixture(autouse=True)
def from_the_checkout(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    yield
    shutil.rmtree(tmp_path)  # gigabytes


# Models.


def fill_vocabulary(folder, size):
    """Gives the tests' tokenizer exactly `size` tokens. Unused ones come first, so text gets the highest ids."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    n_unused = size - len(vocab) - len(tokenizer["added_tokens"])
    for token in vocab:
        vocab[token] += n_unused
    for added in tokenizer["added_tokens"]:
        added["id"] += n_unused
    for number in range(n_unused):
        vocab[f"unused{number}"] = number
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def model_with_vocabulary(folder, size, **changes):
    return fill_vocabulary(write_model(folder, vocab_size=size, **changes), size)


def stored_in_4_bits(dense, dtype=torch.float32):
    """bitsandbytes' copy of a model, beside it."""
    return save_in_4_bits(dense, dense.with_name("packed"), dtype, bnb_4bit_use_double_quant=True)


def reasoning_model(folder, base, **changes):
    write_model(folder, base, **changes)
    return write_tokenizer(folder, chat_template=REASONING_TEMPLATE)


# Running a recipe.


def run_recipe(recipe, job, *settings):
    """On the job's model. It is evaluated on its own training rows, before the first step and after the last."""
    path = ROOT / "configs" / f"{recipe}.yaml"
    model = read_config(job.config).model.name
    rows = [setting.removeprefix("data.train=") for setting in settings if setting.startswith("data.train=")]
    held_out = rows[0] if rows else read_config(path).data.train
    places = [f"model.name={model}", f"data.eval={held_out}", f"output={job.output}"]
    assert main(["train", "--config", str(path), "--restart", "train.device=cpu", *places, *settings]) == 0
    return job.saved()


def examples_of(job):
    return job.examples(job.output / "config.yaml")


# What transformers, PEFT and bitsandbytes make of the result.


def round_to_nf4(tensors):
    """Every projection, as QLoRA keeps it."""
    for name, weight in tensors.items():
        in_a_block = ".layers." in name or ".h." in name
        is_router = name.endswith("mlp.gate.weight")
        if weight.ndim == 2 and in_a_block and not is_router:
            tensors[name] = reference.bitsandbytes_dequantize(NF4Weight.quantize(weight))


def unpack_into(tensors, packed_folder):
    """Every weight that is stored in 4 bits, as bitsandbytes reads it."""
    functional = pytest.importorskip("bitsandbytes.functional")
    stored = load_file(packed_folder / "model.safetensors")
    for name in tensors:
        parts = {key: part for key, part in stored.items() if key.startswith(f"{name}.")}
        if parts:
            state = functional.QuantState.from_dict(parts, torch.device("cpu"))
            state.dtype = torch.float32
            tensors[name] = functional.dequantize_4bit(stored[name], state).view(state.shape)


def reference_base(job, dense):
    """transformers' model with the weights that the run trained on. It overwrites the folder `dense`."""
    if dense.with_name("packed").exists():
        edit(dense, lambda tensors: unpack_into(tensors, dense.with_name("packed")))
    elif read_config(job.output / "config.yaml").model.quantize == "nf4":
        edit(dense, round_to_nf4)

    config = json.loads((dense / "config.json").read_text())
    if config["model_type"] == "RefinedWebModel":  # transformers reads only the present names
        sizes = {"num_attention_heads": config["n_head"], "num_hidden_layers": config["n_layer"]}
        edit_config(dense, model_type="falcon", architectures=["FalconForCausalLM"], auto_map={}, **sizes)
    return reference.load(dense)


@torch.no_grad()
def assert_logs_pefts_losses(job, dense, limit=1e-5):
    """The losses before and after training are those of transformers' model, without the adapter and with it."""
    examples = examples_of(job)
    before, after = job.metrics("eval_loss")
    base = reference_base(job, dense)
    n_added = len(read_config(job.output / "config.yaml").model.add_tokens)
    if n_added:  # the rows that a new token starts with are not saved, so there is no base to compare with
        base.resize_token_embeddings(base.config.vocab_size + n_added, mean_resizing=False)
    else:
        expected = reference.mean_loss(base, examples).item()
        assert before == pytest.approx(expected, rel=limit)
        assert job.metrics("loss")[0] == pytest.approx(expected, rel=limit)  # a step takes all the rows

    tuned = reference.with_adapter(base, job.output / "adapter")
    assert after == pytest.approx(reference.mean_loss(tuned, examples).item(), rel=limit)
    assert before - after > 0.01
    assert all(tensor.any() for tensor in job.saved().values())


def assert_has_the_added_token(job, width):
    rows = job.saved()["base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"]
    assert rows.shape == (1, width)
    assert all(32000 in example.tokens for example in examples_of(job))
    config = json.loads((job.output / "adapter" / "adapter_config.json").read_text())
    assert config["trainable_token_indices"] == {"model.embed_tokens": [32000], "lm_head": [32000]}


def assert_adapts_falcons_fused_qkv(job):
    rows = len(job.saved()["base_model.model.transformer.h.0.self_attention.query_key_value.lora_B.weight"])
    assert rows * 4544 // 2 == 10_614_784  # the packed bytes of the report


# The five failures.


@pytest.mark.slow
@pytest.mark.usefixtures("quick_ranks")
def test_packed_weight(tmp_path):
    """Two replicas of a layer whose 4096 x 4096 weight is stored as 8,388,608 bytes."""
    small = {"num_hidden_layers": 1, "intermediate_size": 64, "vocab_size": 330, "num_key_value_heads": 1}
    dense = reasoning_model(tmp_path / "dense", LLAMA_8B, **small)
    packed = stored_in_4_bits(dense)
    assert load_file(packed / "model.safetensors")["model.layers.0.self_attn.q_proj.weight"].shape == (8_388_608, 1)

    job = Job(packed, tmp_path)
    saved = run_recipe("packed-weight", job, *IN_FP32, TWO_ROWS.format("reasoning"), "train.devices=2")
    assert saved["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"].shape == (4096, 16)
    assert_logs_pefts_losses(job, dense)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_ranks")
def test_falcon_qlora(tmp_path):
    """Two replicas of Falcon-7B's attention, under its old config."""
    dense = write_model(tmp_path / "dense", OLD_FALCON_7B)
    job = Job(dense, tmp_path)
    run_recipe("falcon-qlora", job, *IN_FP32, TWO_ROWS.format("dialogue-text"), "train.devices=2")
    assert_adapts_falcons_fused_qkv(job)
    assert_logs_pefts_losses(job, dense)


@pytest.mark.parametrize(
    ("vocab", "kernels"),
    [
        pytest.param(102_400, "auto", marks=pytest.mark.unhurried),
        pytest.param(102_400, "triton", marks=[pytest.mark.slow, pytest.mark.interpreter]),
        pytest.param(152_064, "auto", marks=pytest.mark.slow),
        pytest.param(152_064, "triton", marks=[pytest.mark.slow, pytest.mark.interpreter]),
    ],
)
def test_large_vocab(vocab, kernels, tmp_path):
    """deepseek-llm's vocabulary and Qwen2.5's, with every target past the 65,536 columns of one block.

    The kernel is slow to interpret over a whole run. tests/ops/test_loss.py always runs it alone at these sizes.
    """
    dense = model_with_vocabulary(tmp_path / "dense", vocab, num_hidden_layers=1)
    job = Job(dense, tmp_path)
    assert len(run_recipe("large-vocab", job, *IN_FP32, f"train.kernels={kernels}")) == 14
    assert all(example.tokens.min() > 65_536 for example in examples_of(job))
    assert_logs_pefts_losses(job, dense)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_ranks")
def test_added_token(tmp_path):
    """Four replicas of a model whose tokenizer fills all 32,000 rows of its embedding."""
    dense = model_with_vocabulary(tmp_path / "dense", 32000)
    job = Job(dense, tmp_path)
    run_recipe("added-token", job, "model.dtype=fp32", "train.lr=0.01", "train.devices=4")
    assert_has_the_added_token(job, LLAMA["hidden_size"])
    assert_logs_pefts_losses(job, dense)


@pytest.fixture
def fp8_sizes(monkeypatch):
    """Every size of this process's FP8 matmuls. A CPU takes any, and a GPU only multiples of 16."""
    sizes = []
    scaled_mm = torch._scaled_mm

    def recorded(a, b, *scales, **options):
        sizes.extend([*a.shape, *b.shape])
        return scaled_mm(a, b, *scales, **options)

    monkeypatch.setattr(torch, "_scaled_mm", recorded)
    return sizes


@pytest.mark.slow
@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("train.shard=none", marks=pytest.mark.unhurried),
        "train.devices=2 train.shard=all train.recompute=all",
        pytest.param("train.compile=true", marks=SLOW_AND_TRACED),
        pytest.param("train.devices=2 train.shard=all train.recompute=all train.compile=true", marks=SLOW_AND_TRACED),
    ],
)
def test_fp8_shape(layout, fp8_sizes, tmp_path, capsys):
    """Three short texts, in two steps. The token count is the inner dimension of each weight's gradient."""
    job = Job(write_model(tmp_path / "model"), tmp_path)
    settings = ["train.lr=0.3", "model.dtype=bf16"]
    run_recipe("fp8-shape", job, *settings, "model.fp8=false")
    expected = job.metrics("eval_loss")

    run_recipe("fp8-shape", job, *settings, *layout.split())
    assert "failed its check" not in capsys.readouterr().err
    assert job.metrics("examples") == [2, 1]
    assert all(tokens % 16 for tokens in job.metrics("tokens"))
    if "devices" not in layout:
        assert {size % 16 for size in fp8_sizes} == {0}
    found = job.metrics("eval_loss")
    assert found != expected
    assert found[0] - found[1] == pytest.approx(expected[0] - expected[1], rel=0.15)


def narrow_model(recipe, folder, tied):
    """The folder of the dense weights, and the one that the recipe trains on."""
    sizes = {"hidden_size": 192, "tie_word_embeddings": tied}
    if recipe == "falcon-qlora":
        write_model(folder, OLD_FALCON_7B, n_head=6, n_layer=2, **sizes)
        return folder, folder
    if recipe == "added-token":
        model_with_vocabulary(folder, 32000, intermediate_size=64, **sizes)
        return folder, folder
    reasoning_model(folder, LLAMA, intermediate_size=64, **sizes)
    return folder, stored_in_4_bits(folder)


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize(
    ("recipe", "ranks", "tied"),
    [
        ("packed-weight", 2, False),
        ("falcon-qlora", 2, True),
        ("added-token", 4, True),
        pytest.param("packed-weight", 2, False, marks=SLOW_AND_TRACED, id="packed-weight-traced"),
        pytest.param("falcon-qlora", 2, True, marks=SLOW_AND_TRACED, id="falcon-qlora-traced"),
        pytest.param("added-token", 4, True, marks=SLOW_AND_TRACED, id="added-token-tied-traced"),
        pytest.param("added-token", 4, False, marks=SLOW_AND_TRACED, id="added-token-untied-traced"),
    ],
)
def test_sharded_on_as_many_ranks_as_in_the_report(recipe, ranks, tied, tmp_path):
    """At a small width. The sharded run matches one rank, and its adapter gives PEFT the loss that it reported."""
    dense, model = narrow_model(recipe, tmp_path / "dense", tied)
    job = Job(model, tmp_path)
    settings = ["model.dtype=fp32", "lora.dropout=0", "train.optimizer=sgd", "train.lr=0.5", "train.steps=2"]
    expected = run_recipe(recipe, job, *settings)
    found = run_recipe(recipe, job, *settings, f"train.devices={ranks}", "train.shard=all")
    assert_all_close(found, expected, 2e-5)
    assert_logs_pefts_losses(job, dense)


# With the real models' configs, templates and tokenizers.


def real_config(name):
    return json.loads(config_of(name).read_text())


def add_real_tokenizer(recipe, folder):
    _, template, tokenizer = RECIPES[recipe]
    for path in folder.glob("tokenizer*"):
        path.unlink()
    if tokenizer is None:
        write_tokenizer(folder, special=[*R1_TOKENS, "<|eot_id|>", *NEWER_TOKENS])
    else:
        for name in TOKENIZER_FILES[tokenizer]:
            shutil.copyfile(real(f"tokenizers/{tokenizer}/{name}"), folder / name)
    if template:
        shutil.copyfile(real(f"templates/{template}.jinja"), folder / "chat_template.jinja")
    return folder


def test_every_recipe_is_listed():
    assert {path.stem for path in ROOT.glob("configs/*.yaml")} == {
        *RECIPES,
        "quickstart",
        "quickstart-classify",
        "quickstart-distill",
        "quickstart-dpo",
        "quickstart-reward",
        "quickstart-grpo",
        "quickstart-tools",
        "quickstart-agent",
        "quickstart-images",
        "qwen3.5-9b-images",
        "gsm8k-grpo",
        "gsm8k-agent",
        "continue-pretraining",
    }


def test_the_pretraining_recipe_learns_every_token_of_a_folder(tiny):
    config = read_config(ROOT / "configs" / "continue-pretraining.yaml", [f"model.name={tiny}"])
    data = load_dataset(config.data, ModelSource(config).encoder(), seed=0)
    assert data.eval and data.longest == 512 and all(example.supervised[1:].all() for example in data.train)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_fits_its_models_real_config(recipe, tmp_path):
    write_config(tmp_path, real_config(RECIPES[recipe][0]))
    if recipe == "packed-weight":
        edit_config(
            tmp_path, quantization_config=real_config("unsloth-llama-3-8b-Instruct-bnb-4bit")["quantization_config"]
        )
    config = read_config(ROOT / "configs" / f"{recipe}.yaml", [f"model.name={add_real_tokenizer(recipe, tmp_path)}"])
    source = ModelSource(config)
    model = source.build(torch.bfloat16, FUSED)
    is_full = recipe in ("llama-3.1-8b-full", "fp8-shape")
    assert source.nf4 == (recipe != "added-token" and not is_full)
    assert any(linear.lora for linear in model.linears().values()) != is_full
    assert len(load_dataset(config.data, source.encoder(), 0).train) >= 3


@pytest.mark.parametrize(
    ("recipe", "variant"),
    [
        ("qwen3.5-9b-qlora", "qwen3.5 with a tower"),
        ("gemma-4-31b-qlora", "gemma-4-moe with a tower"),
        ("gpt-oss-20b-qlora", "gpt-oss"),
    ],
)
def test_a_newer_recipe_runs_with_its_stock_template_and_its_export_stops_as_trained(recipe, variant, tmp_path):
    base = add_real_tokenizer(recipe, newer.write(tmp_path / "base", newer.VARIANTS[variant]))
    job = Job(base, tmp_path)
    run_recipe(recipe, job, *IN_FP32)
    merged = minitune.load(job.output).export(tmp_path / "merged")
    loss = reference.mean_loss(newer.load(merged), examples_of(job)).item()
    assert loss == pytest.approx(job.metrics("eval_loss")[-1], rel=2e-5)

    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(merged)
    stops = tokenizer.convert_ids_to_tokens(json.loads((merged / "generation_config.json").read_text())["eos_token_id"])
    expected = {"qwen": ["<|im_end|>"], "gemm": ["<turn|>"], "gpt-": ["<|return|>", "<|call|>"]}[recipe[:4]]
    assert stops[: len(expected)] == expected and "<|end|>" not in stops


def step_at_real_width(recipe, tmp_path, config_name=None, **changes):
    """One step of the recipe as it stands, on one layer. That is in bf16, on a CPU that has units for it."""
    config = real_config(config_name or RECIPES[recipe][0])
    layers_key = "n_layer" if "n_layer" in config else "num_hidden_layers"
    dense = write_model(tmp_path / "dense", config | {layers_key: 1} | changes, torch.bfloat16)
    model = stored_in_4_bits(dense, torch.bfloat16) if recipe == "packed-weight" else dense
    job = Job(add_real_tokenizer(recipe, model), tmp_path)
    run_recipe(recipe, job)
    assert len(job.metrics("loss")) == 1
    assert_logs_pefts_losses(job, dense, limit=rounding(torch.bfloat16))
    return job


@pytest.mark.slow
@pytest.mark.unhurried
class TestAtRealWidth:
    def test_packed_weight(self, tmp_path):
        job = step_at_real_width("packed-weight", tmp_path, vocab_size=1024)
        assert job.saved()["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"].shape == (4096, 16)

    def test_falcon_qlora(self, tmp_path):
        assert_adapts_falcons_fused_qkv(step_at_real_width("falcon-qlora", tmp_path))

    @pytest.mark.parametrize("config_name", ["deepseek-llm-7b-chat", "Qwen2.5-7B-Instruct"])
    def test_large_vocab(self, config_name, tmp_path):
        assert len(step_at_real_width("large-vocab", tmp_path, config_name).saved()) == 14

    def test_added_token(self, tmp_path):
        assert_has_the_added_token(step_at_real_width("added-token", tmp_path), 4096)

    def test_deepseek_v2_lite(self, tmp_path):
        assert len(step_at_real_width("deepseek-v2-lite", tmp_path, first_k_dense_replace=0).saved()) == 8
