import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file


def edit(folder, change, filename="model.safetensors"):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / filename).items()}
    change(tensors)
    save_file(tensors, folder / filename, {"format": "pt"})


def edit_config(folder, filename="config.json", **changes):
    path = folder / filename
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_in_4_bits(dense, folder, dtype=torch.float32, **options):
    """By transformers and bitsandbytes themselves."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("bitsandbytes")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=dtype, quantization_config=nf4)
    model.save_pretrained(folder)
    for path in dense.glob("tokenizer*"):
        shutil.copyfile(path, folder / path.name)
    return folder
