"""Each family's table and settings, judged by llama.cpp on a tiny random model."""

import gguf
import pytest

import minitune
from minitune.export.gguf.architectures import ARCHITECTURES, find_architecture
from minitune.export.gguf.tensors import find_recipes
from minitune.models.families import FAMILIES, read_spec
from tests.support import families, newer, real
from tests.support.llama_cpp import (
    MODELS,
    VARIANTS,
    assert_same_ids,
    assert_same_probabilities,
    needs_llama_cpp,
    write_calm_model,
    write_sentencepiece,
)
from tests.support.tiny import LLAMA, meta_model, write_config, write_tokenizer

# These have GELU, for which a last bit's difference can pick the next entry of llama.cpp's table.
TOLERANCES = {"gemma3": 5e-3, "gemma4": 5e-3, "falcon": 5e-3}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS]


def assert_runs_as_ours(folder, architecture):
    file = minitune.load(folder).export(folder.parent / "model.gguf", type="f32", check=False)
    assert gguf.GGUFReader(file).fields["general.architecture"].contents() == architecture
    assert_same_ids(assert_same_probabilities(folder, file, tolerance=TOLERANCES.get(architecture, 2e-4)), file)


@needs_llama_cpp
@pytest.mark.parametrize("name", [*MODELS, *SLOW])
def test_llama_cpp_gives_our_ids_and_probabilities(name, tmp_path):
    assert_runs_as_ours(write_calm_model(tmp_path / "model", (MODELS | VARIANTS)[name]), name.partition(",")[0])


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_and_so_it_does_with_sentencepiece(name, tmp_path):
    config = MODELS[name] | {"vocab_size": 610, "vocab_size_per_layer_input": 610}
    assert_runs_as_ours(write_sentencepiece(write_calm_model(tmp_path / "model", config)), name)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["qwen35moe", pytest.param("mistral3", marks=pytest.mark.slow)])
def test_a_multimodal_checkpoint_gives_its_text_model(name, tmp_path, capsys):
    wrapper = {"qwen35moe": "qwen3_5_moe"}.get(name, name)
    assert_runs_as_ours(
        newer.write(tmp_path / "model", newer.wrapped(wrapper, MODELS[name], tie_word_embeddings=False)), name
    )
    assert "the text model alone" in capsys.readouterr().err


REFUSED = {
    "ALiBi": families.FALCON_RW,
    "its MLP after its attention": families.FALCON | {"parallel_attn": False},
    "a sliding window of 7 tokens": families.MISTRAL,
    "its own beta_fast": LLAMA | {"rope_scaling": families.YARN},
    "RoPE of the type llama3": families.QWEN3 | {"rope_scaling": MODELS["llama"]["rope_scaling"]},
    "a bias on attention's output": families.QWEN3 | {"attention_bias": True},
    "a head_dim that is not": families.QWEN2 | {"head_dim": 16},
    "other layers without RoPE": newer.SMOLLM3,
    "dense layers among": newer.QWEN3_MOE | {"mlp_only_layers": [0]},
    "norm_topk_prob off": newer.QWEN3_MOE | {"norm_topk_prob": False},
    "keys and values of two widths": newer.QWEN3_5,
    "uneven intervals": newer.TEXT["qwen3.5, tied, ending in a DeltaNet"],
    "shared keys": newer.GEMMA4_E | {"num_kv_shared_layers": 2},
    "swiglu_limit": newer.GPT_OSS,
    "judged by their best expert": families.V2_GROUPED,
    "norm_topk_prob on": families.MOE | {"norm_topk_prob": True},
    "mscale": families.V2 | {"rope_scaling": {"type": "yarn", "factor": 4}},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_llama_cpp_would_compute_otherwise_is_refused_before_any_weight_is_read(reason, tmp_path, command):
    folder = write_tokenizer(write_config(tmp_path / "odd", REFUSED[reason]).parent)
    said = command("export", folder, "--to", tmp_path / "model.gguf", code=2).err
    assert f"{folder} cannot be written as GGUF" in said and reason in said
    assert [path.name for path in tmp_path.iterdir()] == ["odd"]


def test_a_forks_family_is_refused_by_name(tmp_path, command, monkeypatch):
    monkeypatch.setitem(FAMILIES, "mine", type("MySpec", (minitune.LlamaSpec,), {}))
    folder = write_tokenizer(write_config(tmp_path / "mine", LLAMA | {"model_type": "mine"}).parent)
    assert "its family, MySpec," in command("export", folder, "--to", tmp_path / "model.gguf", code=2).err


def test_every_family_of_ours_has_an_architecture():
    assert set(FAMILIES.values()) == set(ARCHITECTURES)


def test_a_window_that_llama_cpp_lacks_ends_the_context(tmp_path, capsys):
    spec = read_spec(write_config(tmp_path, VARIANTS["llama, as mistral"]))
    assert find_architecture(spec, "mistral").settings()["context_length"] == 4096
    assert "has no sliding window" in capsys.readouterr().err


@pytest.mark.slow
def test_every_real_config_can_be_written_under_names_that_the_gguf_package_knows():
    known = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
    paths = [*real("configs").glob("*/config.json"), *real("newer/configs").glob("*/config.json")]
    assert len(paths) > 25
    for path in paths:
        architecture = find_architecture(read_spec(path), path.parent.name)
        stems = {gguf.TENSOR_NAMES[tensor] for tensor in gguf.MODEL_TENSORS[known[architecture.name]]}
        allowed = {stem.format(bid=i) for stem in stems for i in range(architecture.spec.layers)}
        for name in find_recipes(architecture, meta_model(path).state_dict()):
            assert name in allowed or name.rpartition(".")[0] in allowed, (path, name)
        assert architecture.settings()["context_length"] >= 2047
