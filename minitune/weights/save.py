"""A trained model -> a folder that PEFT or transformers loads."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from minitune.files import read_json
from minitune.hub import ModelFiles
from minitune.models.decoder import Decoder
from minitune.weights.load import base_weights
from minitune.weights.shards import INDEX, SINGLE

METADATA = {"format": "pt", "minitune_format": "1"}
PEFT_PREFIX = "base_model.model."
SHARD_BYTES = 4 * 2**30  # a shard is gathered on the host before it is written


def save_adapter(model: Decoder, base: ModelFiles, folder: Path) -> None:
    adapters = {name: linear.lora for name, linear in model.linears().items() if linear.lora is not None}
    whole: dict[str, Tensor] = {
        name: w for name, w in base_weights(model).items() if isinstance(w, Tensor) and w.requires_grad
    }
    if model.spec.tied and model.embedding.weight.requires_grad:
        whole["lm_head.weight"] = model.embedding.weight  # PEFT replaces each of the two modules on its own
    tensors = dict(whole)
    for name, lora in adapters.items():
        tensors |= {f"{name}.lora_A.weight": lora.A, f"{name}.lora_B.weight": lora.B}
    _write_tensors(
        folder / "adapter_model.safetensors", {PEFT_PREFIX + k: v for k, v in tensors.items()}, torch.float32
    )

    lora = next(iter(adapters.values()))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name if base.on_hub else str(base.folder.resolve()),
        "revision": base.revision,
        "r": len(lora.A),
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "target_modules": _short_names(adapters, model.linears()),
        "modules_to_save": sorted({name.rpartition(".")[0] for name in whole}) or None,
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config)


def _short_names(chosen: Iterable[str], among: Iterable[str]) -> list[str]:
    """`q_proj` where that means exactly the chosen layers, since servers expect it. Otherwise whole names."""
    short = {name.rpartition(".")[2] for name in chosen}
    exact = set(chosen) == {name for name in among if name.rpartition(".")[2] in short}
    return sorted(short if exact else chosen)


def save_model(model: Decoder, base: ModelFiles, folder: Path) -> None:
    """After full fine-tuning: the fp32 weights, rounded to the run's type."""
    shards: list[dict[str, Tensor]] = [{}]
    sizes = [0]
    for name, weight in model.named_parameters():
        size = weight.numel() * model.dtype.itemsize
        if shards[-1] and sizes[-1] + size > SHARD_BYTES:
            shards, sizes = [*shards, {}], [*sizes, 0]
        shards[-1][name] = weight
        sizes[-1] += size

    shard_of: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        filename = SINGLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_tensors(folder / filename, shard, model.dtype)
        shard_of |= dict.fromkeys(shard, filename)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes)}, "weight_map": shard_of})

    dtype = str(model.dtype).removeprefix("torch.")
    write_json(folder / "config.json", read_json(base.config) | {"dtype": dtype, "torch_dtype": dtype})
    if generation_config := base.find("generation_config.json"):
        shutil.copyfile(generation_config, folder / generation_config.name)


def _write_tensors(path: Path, tensors: dict[str, Tensor], dtype: torch.dtype) -> None:
    save_file({name: tensor.detach().to("cpu", dtype, copy=True) for name, tensor in tensors.items()}, path, METADATA)


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
