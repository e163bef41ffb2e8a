"""llama.cpp as a judge, and tiny models and tokenizers of the shapes that it has code for."""

import json
import shutil
import subprocess
from unittest import mock

import numpy as np
import pytest
import tokenizers
import torch

import minitune
from minitune.batch import Example
from minitune.export.gguf.llama_cpp import serving
from tests.support import ROOT, families, newer
from tests.support.newer import FULL, LINEAR
from tests.support.tiny import LLAMA, LLAMA3_ROPE, TEMPLATE, all_logits, write_model

needs_llama_cpp = pytest.mark.skipif(
    not all(map(shutil.which, ["llama-server", "llama-tokenize", "llama-quantize"])),
    reason="needs llama.cpp's programs on the PATH: see docs/development.md",
)
AWKWARD = [
    "Hello world",
    "It's 12345.67, I'LL say: camelCase/and_snake ($1+2<=3)...",
    "  two  spaces,     five and a trailing one ",
    "naïve café Привет мир 你好，世界。 かな 한글 سلام नमस्ते 🦩🦩",
    "\tdef f(x):\r\n        return x\n\n\n",
    "1 22 333 4444 55555 ²٣",
    "<|turn|>user\nhi <think> a</think>b<|end|>\n<|turn|><|end|> <s></s>",
]

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
MSCALE = {"mscale": 0.707, "mscale_all_dim": 0.707}
QWEN3_5 = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_hidden_layers": 4}
QWEN3_5 |= {"layer_types": [LINEAR, FULL, LINEAR, FULL]}
LONGROPE = {"original_max_position_embeddings": 256, "max_position_embeddings": 1024}
# One for each of llama.cpp's architectures, and then the variants.
MODELS = {
    "llama": LLAMA | {"rope_scaling": LLAMA3_ROPE | {"rope_type": "llama3"}, "head_dim": 16},
    "mistral3": newer.MINISTRAL3,
    "smollm3": newer.SMOLLM3 | {"num_hidden_layers": 5, "no_rope_layers": None},
    "qwen2": families.QWEN2,
    "qwen3": families.QWEN3 | {"tie_word_embeddings": True},
    "qwen3moe": newer.QWEN3_MOE,
    "qwen35": newer.QWEN3_5 | QWEN3_5,
    "qwen35moe": newer.QWEN3_5_MOE | QWEN3_5,
    "gemma3": newer.GEMMA3,
    "gemma4": newer.GEMMA4_E,
    "phi3": newer.PHI4_MINI | LONGROPE,
    "gpt-oss": newer.GPT_OSS | {"swiglu_limit": 7.0, "rope_scaling": YARN},
    "falcon": families.FALCON_40B,
    "deepseek": families.MOE,
    "deepseek2": families.V3 | {"q_lora_rank": 24, "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
}
VARIANTS = {
    "llama, tied, with biases": LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama, linear": LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "llama, yarn": LLAMA | {"rope_scaling": YARN | {"attention_factor": 1.3}},
    "llama, as mistral": families.MISTRAL | {"sliding_window": 4096, "max_position_embeddings": 32768},
    "smollm3, yarn": MODELS["smollm3"] | {"rope_scaling": YARN},
    "qwen2, yarn": families.QWEN2 | {"rope_scaling": YARN},
    "qwen35, a key head each": MODELS["qwen35"] | {"linear_num_key_heads": 4, "tie_word_embeddings": True},
    "gemma3, capped": newer.GEMMA3 | {"final_logit_softcapping": 3.0, "rope_scaling": None},
    "gemma4, values are keys": newer.GEMMA4 | {"final_logit_softcapping": None},
    "gemma4, experts": newer.GEMMA4_MOE,
    "gemma4, spare rows": newer.GEMMA4_E | {"vocab_size_per_layer_input": 1000},
    "phi3, plain": newer.PHI3 | {"sliding_window": None},
    "falcon, 7b": families.FALCON,
    "falcon, 11b": families.FALCON_11B | {"rope_theta": 500.0},
    "deepseek2, lite": families.V2 | {"rope_scaling": YARN | MSCALE, "routed_scaling_factor": 1.5},
}


def write_calm_model(folder, config):
    """llama.cpp looks GELU up in a table of fp16s, and a Gemma with large weights would magnify that."""
    write_model(folder, config)
    if config["model_type"].startswith("gemma"):
        offset = int(config["model_type"] == "gemma3_text")

        def calmer(name, x):
            return (x - offset) / (2 if "q_norm" in name else 1) if "norm" in name else x

        newer.rewrite(folder, lambda tensors: {name: calmer(name, x) for name, x in tensors.items()})
    if "qwen3_5" in config["model_type"]:  # so that the state fades slowly
        newer.rewrite(folder, lambda tensors: {name: x - 4 * name.endswith("A_log") for name, x in tensors.items()})
    return folder


def training_text():
    return [*(ROOT / "LICENSE").read_text().splitlines()[:60], *AWKWARD[:-1] * 5]


def with_markers(folder, backend, **config):
    backend.add_special_tokens(["<s>", "</s>", "<|turn|>", "<|end|>"])
    backend.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_byte_level(folder, splitter, normalizer=None, **options):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(**options))
    backend.pre_tokenizer, backend.decoder = splitter, tokenizers.decoders.ByteLevel()
    backend.normalizer = normalizer
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=690, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(training_text(), trainer)
    return with_markers(folder, backend)


def write_sentencepiece(folder, training=(), by_line=False, **config):
    """tokenizer.model alone, made as Llama 2's was."""
    import sentencepiece

    options = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options |= {"byte_fallback": True, "allow_whitespace_only_pieces": True, "character_coverage": 0.99}
    texts = "\n".join(training_text()).splitlines() if by_line else training_text()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=file, vocab_size=600, minloglevel=2,
            **options | dict(training),
        )  # fmt: skip
    (folder / "tokenizer.json").unlink(missing_ok=True)
    added = {"<|turn|>": True, "<|end|>": True, "<think>": False, "</think>": False}
    listed = {str(600 + i): {"content": text, "special": special} for i, (text, special) in enumerate(added.items())}
    config = {"chat_template": TEMPLATE, "added_tokens_decoder": listed} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def their_ids(gguf, text):
    command = ["llama-tokenize", "-m", gguf, "--ids", "--no-bos", "--no-escape", "--log-disable", "--stdin"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def assert_same_ids(model, gguf, texts=AWKWARD):
    """They are joined by an added token, across which nothing merges, since each call takes a tenth of a second."""
    text = "</s>".join(texts)
    theirs, ours = their_ids(gguf, text), model.tokenizer.encode(text)
    assert [(i, model.tokenizer.decode([i])) for i in theirs] == [(i, model.tokenizer.decode([i])) for i in ours]


def their_gelu(x, approximate="none", gelu=torch.nn.functional.gelu):
    """llama.cpp looks the tanh form up in a table of fp16s."""
    return gelu(x.half().float(), approximate="tanh").half().float()


def assert_same_probabilities(name, gguf, options=(), tolerance=2e-4, overrides=()):
    """Of every token, at positions that lie past each window and each short context. `tolerance` is for their logs."""
    model = minitune.load(name, "model.dtype=fp32", "train.device=cpu", *overrides)
    tokens = np.random.default_rng(0).integers(0, 300, 70, dtype=np.int32)
    decoder = model.stages.trainer("tuned").model
    with mock.patch.object(torch.nn.functional, "gelu", their_gelu):
        ours = all_logits(decoder, [Example(tokens, np.ones(len(tokens), dtype=bool))]).log_softmax(dim=1)
    with serving(gguf, 256, ["--threads", "1", *options]) as server:
        for length in (1, 20, 21, 69):  # the third is one step of decoding
            found, stops = server.likeliest(tokens[:length].tolist(), ours.shape[1], model.stops[0])
            theirs = torch.tensor([found[i] for i in range(ours.shape[1])])
            assert stops and (theirs - ours[length - 1]).abs().max() < tolerance
    return model
