"""A trained model -> a folder that PEFT or transformers loads. Ranks with no folder only help to gather."""

import statistics
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minitune.checks.edits import edits_in_model
from minitune.errors import logger
from minitune.io.atomic import write_json
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.layers.dora import DoRA
from minitune.layers.head import TokenLoRA
from minitune.models.adapt import AdapterSize
from minitune.models.decoder import Decoder
from minitune.models.vision import TOWER
from minitune.weights.checkpoint import Checkpoint
from minitune.weights.key_mapping import HEAD, StoredWeights, in_wrapper
from minitune.weights.load import base_weights
from minitune.weights.model_config import write_model_config
from minitune.weights.peft_experts import stackable_layers, stacked, stacked_parameter
from minitune.weights.peft_format import ADAPTER_CONFIG, ADAPTER_FILES, EDITED, PEFT_PREFIX, TOKEN_ROWS, peft_name
from minitune.weights.stacked_names import StackedNames
from minitune.weights.write import LazyTensors, write_files

BARE_ROUTERS = (".mlp.gate", ".mlp.router")  # transformers keeps their weights as bare parameters


def adapter_tensors(model: Decoder) -> dict[str, Tensor]:
    """Everything that a LoRA run trains, under PEFT's names."""
    dense = {name: weight for name, weight in base_weights(model).items() if isinstance(weight, Tensor)}
    trained = _trained_in_full(model)
    tensors = {name: weight for name, weight in dense.items() if name.rpartition(".")[0] in trained}  # buffers too
    if _trains_tied_head(model):
        tensors[HEAD] = model.head  # PEFT replaces each of the two modules on its own
    loras = model.loras()
    for layer, lora in loras.items():
        for part, tensor in lora.own_tensors().items():
            tensors[peft_name(layer, part, is_embedding=layer == model.names.embedding_module)] = tensor
    for name, (matrix, token_rows) in model.token_matrices().items():
        if token_rows:
            tensors[name + TOKEN_ROWS] = token_rows.rows
        if name in loras:  # it is frozen, but may have other rows than the base's
            tensors[f"{name}.base_layer.weight"] = matrix
    return tensors


def _trains_tied_head(model: Decoder) -> bool:
    return model.spec.tied and model.head.requires_grad and not model.spec.reward_head


def _trained_in_full(model: Decoder) -> set[str]:
    """The modules' names."""
    weights = base_weights(model)
    return {name.rpartition(".")[0] for name, x in weights.items() if isinstance(x, Tensor) and x.requires_grad}


def save_adapter(
    model: Decoder, base: ModelFiles, folder: Path | None, about_base: dict[str, str] | None = None
) -> None:
    write_adapter(model, base, folder, about_base)
    if folder is not None:
        _warn_who_cannot_load_it(model, read_json(folder / ADAPTER_CONFIG), read_json(base.config)["model_type"])


def write_adapter(
    model: Decoder, base: ModelFiles, folder: Path | None, about_base: dict[str, str] | None = None
) -> None:
    """What has not been loaded is left out. `about_base` goes in the file's metadata."""
    loaded = {name: tensor for name, tensor in adapter_tensors(model).items() if not tensor.is_meta}
    names = StackedNames(model, partial(peft_name, is_embedding=False))
    tensors = names.split(LazyTensors.of(loaded, torch.float32))
    if model.spec.joins_gate_and_up:
        tensors = stacked(tensors, stackable_layers(model))
    tensors = tensors.renamed(lambda name: PEFT_PREFIX + in_wrapper(name, model.spec))
    write_files(folder, *tensors, ADAPTER_FILES[0], about_base)
    if folder is None:
        return

    loras = model.loras()
    modules, parameters = _targets(model)
    whole = _trained_in_full(model)
    if _trains_tied_head(model):
        whole.add("lm_head")
    whole -= {name for name in whole if TOWER.match(name) and name.rpartition(".")[0] in whole}  # PEFT copies it all
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.spec.reward_head else "CAUSAL_LM",
        "base_model_name_or_path": base.name if base.on_hub else str(base.folder.resolve()),
        "revision": base.revision,
        **_sizes(model, modules | parameters),
        "lora_dropout": 0.0 if parameters else next(iter(loras.values())).dropout,  # PEFT has none for parameters
        "bias": "none",
        "target_modules": _target_modules(model, modules),
        "modules_to_save": sorted(in_wrapper(name, model.spec) for name in whole) or None,
        "inference_mode": True,
    }
    if parameters:
        config["target_parameters"] = sorted(parameters)
    if any(isinstance(lora, DoRA | TokenLoRA) and lora.magnitude_vector is not None for lora in loras.values()):
        config["use_dora"] = True
    matrices = model.token_matrices()
    token_ids = {in_wrapper(name, model.spec): rows.ids.tolist() for name, (_, rows) in matrices.items() if rows}
    if token_ids:
        config["trainable_token_indices"] = token_ids
    edited = edits_in_model()
    if edited:
        config[EDITED] = edited
    write_json(folder / ADAPTER_CONFIG, config)


def _targets(model: Decoder) -> tuple[dict[str, AdapterSize], dict[str, AdapterSize]]:
    """The adapters by PEFT's names: those on what it takes for linear layers, and those on bare parameters."""
    modules = {name: AdapterSize(lora.stored_rank, lora.alpha) for name, lora in model.loras().items()}
    if _folds_rslora(model):
        modules = {name: AdapterSize(rank, alpha * rank**0.5) for name, (rank, alpha) in modules.items()}
    parameters = {}
    for parameter, layers in _expert_parameters(model, modules).items():
        (rank, alpha), *_ = [modules.pop(layer) for layer in layers]
        _, parts = stacked_parameter(layers[0]) or (parameter, 1)
        parameters[in_wrapper(parameter, model.spec)] = AdapterSize(parts * rank, parts * alpha)
    for router in [name for name in modules if name.endswith(BARE_ROUTERS)]:
        parameters[in_wrapper(f"{router}.weight", model.spec)] = modules.pop(router)
    return {in_wrapper(name, model.spec): size for name, size in modules.items()}, parameters


def _expert_parameters(model: Decoder, sizes: dict[str, AdapterSize]) -> dict[str, list[str]]:
    """The stacked parameters to name as targets, each with its experts' layers."""
    stackable = stackable_layers(model)
    if model.spec.joins_gate_and_up:
        return stackable
    # PEFT finds them by itself from `gate_proj`, `up_proj` and `down_proj`, which is also what servers read.
    is_usual = len(set(sizes.values())) == 1 and not any("." in name for name in _target_modules(model, sizes))
    layers = Counter(parameter.rpartition(".")[0] for parameter in stackable)
    return {} if is_usual or set(layers.values()) != {2} else stackable  # it joins only a layer that has all three


def _target_modules(model: Decoder, chosen: Iterable[str]) -> list[str]:
    """`q_proj` where that means exactly the chosen layers, since servers expect it. Otherwise whole names.

    In a multimodal model it may mean a tower's layers too.
    """
    among = [*model.linears(), *model.token_matrices()]
    if model.spec.joins_gate_and_up:  # to PEFT, such experts are no modules
        among = [name for name in among if ".experts." not in name]
    short = {name.rpartition(".")[2] for name in chosen}
    exact = set(chosen) == {name for name in among if name.rpartition(".")[2] in short}
    return sorted(short if exact and not model.spec.multimodal else chosen)


def _sizes(model: Decoder, targets: dict[str, AdapterSize]) -> dict[str, Any]:
    """The commonest rank and alpha, and the targets that have others."""
    ranks = {target: size.rank for target, size in targets.items()}
    alphas = {target: size.alpha for target, size in targets.items()}
    options: dict[str, Any] = {}
    if model.rslora and not _folds_rslora(model):
        options["use_rslora"] = True

    sizes: dict[str, Any] = {}
    for key, pattern_key, values in (("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas)):
        sizes[key] = statistics.mode(values.values())
        others = {layer: value for layer, value in values.items() if value != sizes[key]}
        if others:
            options[pattern_key] = others
    return sizes | options


def _folds_rslora(model: Decoder) -> bool:
    """Into alpha. PEFT joins an expert's gate and up, and doubles rank and alpha, which would change rsLoRA's scale."""
    return model.rslora and any(".experts." in layer for layer in model.loras())


def _warn_who_cannot_load_it(model: Decoder, config: dict[str, Any], model_type: str) -> None:
    if EDITED in config:
        edited = " and ".join(config[EDITED])
        logger.warning(f"This adapter was trained with an edited {edited}. PEFT would compute something else.")
    is_variant = any(key in config for key in ("use_dora", "rank_pattern", "alpha_pattern"))
    modules, _ = _targets(model)
    _warn_what_peft_cannot_load(config, model_type, is_variant and any(".experts." in name for name in modules))
    if model.spec.reward_head:
        return
    if model.spec.multimodal:
        logger.info("In transformers, put this adapter on the model that AutoModelForImageTextToText loads.")

    has_whole_weights = config["modules_to_save"] or "trainable_token_indices" in config
    if has_whole_weights or any(layer.endswith("kv_b_proj") for layer in model.loras()):
        logger.warning(
            "vLLM refuses an adapter that has weights trained in full or new token rows, and ignores one on kv_b_proj. "
            "To serve this one there, merge it with `minitune export`."
        )
    elif model_type in ("falcon", "RefinedWeb", "RefinedWebModel"):
        logger.info("vLLM has no LoRA for Falcon. To serve this adapter there, merge it with `minitune export`.")
    elif is_variant:
        logger.warning(
            "Servers may not read DoRA, rank_pattern or alpha_pattern. To serve this adapter, use `minitune export`."
        )


def _warn_what_peft_cannot_load(config: dict[str, Any], model_type: str, has_variant_on_experts: bool) -> None:
    # transformers stacks a layer's routed experts, and PEFT converts their adapters rightly only if all are there.
    targets = config["target_modules"]
    mlp_targets = {"gate_proj", "up_proj", "down_proj"} & set(targets)
    has_some_projections = model_type.startswith(("deepseek_", "qwen3_moe")) and 0 < len(mlp_targets) < 3
    names_experts = any(".experts." in name for name in (*targets, *(config["modules_to_save"] or [])))
    has_dora_on_parameters = "use_dora" in config and "target_parameters" in config
    if has_some_projections or names_experts or has_variant_on_experts or has_dora_on_parameters:
        logger.warning(
            "PEFT loads adapters on routed experts only if every one has gate_proj, up_proj and down_proj, all of one "
            "size, and none is a DoRA or trained in full. Outside minitune, this adapter must be merged into the base: "
            "see `minitune export`."
        )
    elif model_type == "deepseek":
        logger.warning(
            "transformers has no DeepSeekMoE, so PEFT loads this adapter only over DeepSeek's own remote code. "
            "For anything else, it must be merged into the base: see `minitune export`."
        )
    elif model_type.startswith("RefinedWeb"):
        logger.warning(
            "transformers does not read Falcon's old config.json. Load this adapter over the model's present one."
        )


def save_model(model: Decoder, base: ModelFiles, folder: Path | None, bos: int | None, stops: list[int]) -> None:
    """After full fine-tuning: the trained weights, rounded from fp32 to the run's type."""
    weights = model.state_dict(keep_vars=True)
    stored = StoredWeights(model.spec, weights, Checkpoint(base))
    write_files(folder, *stored.as_stored(LazyTensors.of(weights, model.dtype), model.dtype))
    if folder:
        write_model_config(folder, model, base, bos, stops)
