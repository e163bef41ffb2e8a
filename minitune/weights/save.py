"""A trained model -> a folder that PEFT or transformers loads. Ranks with no folder only help to gather."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minitune.checks.edits import edits_in_model
from minitune.errors import notice
from minitune.io.atomic import write_json
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.models.decoder import Decoder
from minitune.weights.load import HEAD, base_weights
from minitune.weights.model_config import write_model_config
from minitune.weights.write import write_tensors

PEFT_PREFIX = "base_model.model."
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # despite its name, PEFT keeps the rows themselves here
EDITED = "minitune_edited"  # in adapter_config.json: the ops whose plain code was changed for training, if any


def adapter_tensors(model: Decoder) -> dict[str, Tensor]:
    """Everything that a LoRA run trains, under PEFT's names."""
    dense = {name: weight for name, weight in base_weights(model).items() if isinstance(weight, Tensor)}
    trained = {name.rpartition(".")[0] for name, weight in dense.items() if weight.requires_grad}
    tensors = {name: weight for name, weight in dense.items() if name.rpartition(".")[0] in trained}  # buffers too
    if model.spec.tied and model.head.requires_grad:
        tensors[HEAD] = model.head  # PEFT replaces each of the two modules on its own
    for name, linear in model.linears().items():
        lora_tensors = linear.lora.state_dict(keep_vars=True) if linear.lora is not None else {}
        for key, tensor in lora_tensors.items():  # an edited LoRA may have more than A and B
            tensors[f"{name}.lora_{key}.weight" if key in ("A", "B") else f"{name}.lora_{key}"] = tensor
    for name, (_, token_rows) in model.token_matrices().items():
        if token_rows:
            tensors[name + TOKEN_ROWS] = token_rows.rows
    return tensors


def save_adapter(model: Decoder, base: ModelFiles, folder: Path | None) -> None:
    tensors = adapter_tensors(model)
    adapters = {name: linear.lora for name, linear in model.linears().items() if linear.lora is not None}
    whole = {name.rpartition(".")[0] for name in tensors if ".lora_" not in name and not name.endswith(TOKEN_ROWS)}
    token_ids = {name: rows.ids.tolist() for name, (_, rows) in model.token_matrices().items() if rows}
    prefixed = {PEFT_PREFIX + name: tensor for name, tensor in tensors.items()}
    write_tensors(folder, prefixed, torch.float32, "adapter_model.safetensors")
    if folder is None:
        return

    lora = next(iter(adapters.values()))
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name if base.on_hub else str(base.folder.resolve()),
        "revision": base.revision,
        "r": len(lora.A),
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "target_modules": _short_names(adapters, model.linears()),
        "modules_to_save": sorted(whole) or None,
        "inference_mode": True,
    }
    if token_ids:
        config["trainable_token_indices"] = token_ids
    edited = edits_in_model(model.backend)
    if edited:
        config[EDITED] = edited
        notice(f"This adapter was trained with an edited {' and '.join(edited)}. PEFT would compute something else.")
    write_json(folder / "adapter_config.json", config)
    _say_what_peft_cannot_load(config, read_json(base.config)["model_type"])
    if whole or token_ids or any(name.endswith("kv_b_proj") for name in adapters):
        notice(
            "vLLM refuses an adapter that has weights trained in full or new token rows, and ignores one on kv_b_proj. "
            "To serve this one there, merge it with `minitune export`."
        )


def _say_what_peft_cannot_load(config: dict[str, Any], model_type: str) -> None:
    # transformers stacks a layer's routed experts, and PEFT converts their adapters rightly only if all are there.
    targets = config["target_modules"]
    mlp_targets = {"gate_proj", "up_proj", "down_proj"} & set(targets)
    has_some_projections = model_type.startswith("deepseek_") and 0 < len(mlp_targets) < 3
    names_experts = any(".experts." in name for name in (*targets, *(config["modules_to_save"] or [])))
    if has_some_projections or names_experts:
        notice(
            "PEFT loads adapters on routed experts only if every one has gate_proj, up_proj and down_proj, and "
            "none is trained in full. Outside minitune, this adapter must be merged into the base: "
            "see `minitune export`."
        )
    elif model_type == "deepseek":
        notice(
            "transformers has no DeepSeekMoE, so PEFT loads this adapter only over DeepSeek's own remote code. "
            "For anything else, it must be merged into the base: see `minitune export`."
        )
    elif model_type.startswith("RefinedWeb"):
        notice("transformers does not read Falcon's old config.json. Load this adapter over the model's present one.")


def _short_names(chosen: Iterable[str], among: Iterable[str]) -> list[str]:
    """`q_proj` where that means exactly the chosen layers, since servers expect it. Otherwise whole names."""
    short = {name.rpartition(".")[2] for name in chosen}
    exact = set(chosen) == {name for name in among if name.rpartition(".")[2] in short}
    return sorted(short if exact else chosen)


def save_model(model: Decoder, base: ModelFiles, folder: Path | None, bos: int | None, stops: list[int]) -> None:
    """After full fine-tuning: the trained weights, rounded from fp32 to the run's type."""
    write_tensors(folder, model.state_dict(keep_vars=True), model.dtype)
    if folder:
        write_model_config(folder, model, base, bos, stops)
