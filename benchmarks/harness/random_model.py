"""A model of random weights that every trainer can load, and rows to train it on. Nothing is fetched.

A Llama's blocks all have the same weights. `torch.save` stores a tensor once however many names it has, so an 8B model
takes 2.4 GiB on disk and not 15. On a GPU each block gets its own copy, so speed and memory are those of any 8B model.
"""

import json
import random
import re
from functools import cache
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import save_file
from torch import Tensor

from harness.shapes import Shape
from minitune.models.decoder import Decoder
from minitune.models.families import read_spec
from minitune.ops.backend import Backend
from minitune.ops.nf4 import NF4Weight

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def write_model(folder: Path, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(shape.config()))
    _write_tokenizer(folder)

    torch.manual_seed(0)
    ones = torch.ones(shape.hidden, dtype=dtype)
    block = {"input_layernorm": ones, "post_attention_layernorm": ones}
    for name, (outputs, inputs) in shape.matrices().items():
        # What a block adds to the residual is kept small, or the blocks would amplify each other's rounding.
        gain = 1 / shape.layers if name.endswith(("o_proj", "down_proj")) else 1
        matrix = torch.randn(outputs, inputs, device=device) * gain * inputs**-0.5
        block[name] = _rounded_to_nf4(matrix).to("cpu", dtype)

    embedding = torch.randn(shape.vocab, shape.hidden, device=device, dtype=dtype).cpu()
    head = torch.randn(shape.vocab, shape.hidden, device=device, dtype=dtype).mul_(shape.hidden**-0.5).cpu()
    tensors = {"model.embed_tokens.weight": embedding, "model.norm.weight": ones, "lm_head.weight": head}
    for layer in range(shape.layers):
        tensors |= {f"model.layers.{layer}.{name}.weight": tensor for name, tensor in block.items()}
    torch.save(tensors, folder / "pytorch_model.bin")


def write_any_family(folder: Path, config: dict[str, Any], dtype: torch.dtype, device: str = "cpu") -> None:
    """For a GPU, its blocks share their weights too, and so do its experts. A CPU would keep those in its cache."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder)
    norms_add_one = config["model_type"].startswith("qwen3_5")

    @cache
    def draw(name: str, shape: torch.Size) -> Tensor:
        if len(shape) > 1:
            gain = 1 / config["num_hidden_layers"] if re.search("(o|out|down)_proj", name) else 1
            tensor = torch.randn(shape, device=device).mul_(gain * shape[-1] ** -0.5)
        elif name.endswith("A_log"):  # heads that forget in a token, and heads that remember hundreds
            tensor = torch.linspace(-6, 1, shape[0])
        else:
            tensor = torch.full(shape, float(not norms_add_one or name.endswith("linear_attn.norm.weight")))
        return tensor.to(dtype).cpu()

    torch.manual_seed(0)
    slots = Decoder(read_spec(folder / "config.json"), dtype, Backend()).state_dict()
    kinds = {name: name if device == "cpu" else re.sub(r"\.\d+\.", ".", name) for name in slots}
    tensors = {name: draw(kinds[name], slot.shape) for name, slot in slots.items()}
    if device == "cpu":
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    else:
        torch.save(tensors, folder / "pytorch_model.bin")


def write_rows(path: Path, count: int, longest: int) -> None:
    """A digit is a token. The question and the answer each have up to half of `longest`."""
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            lengths = [rng.randrange(longest * 3 // 22, longest // 2) for _ in range(2)]
            question, answer = ("".join(rng.choices("0123456789", k=length)) for length in lengths)
            print(json.dumps({"question": question, "answer": answer}), file=file)


def _rounded_to_nf4(matrix: Tensor) -> Tensor:
    """Quantising it again changes almost nothing, so a dense trainer's loss can be compared with a 4-bit one's."""
    return NF4Weight.quantize(matrix).dequantize(torch.float32, Backend())


def _write_tokenizer(folder: Path) -> None:
    """A token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))
