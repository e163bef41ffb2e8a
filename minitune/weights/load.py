"""Fill a model that was built on the meta device, one tensor at a time.

Each tensor is read, moved to the device, quantised if it should be, and let go. So the most that is ever
dense is one matrix, and a model that fits in 4 bits can be loaded.
"""

import torch
from torch import Tensor, nn
from tqdm import tqdm

from minitune.errors import UserError
from minitune.hardware import DTYPE_NAMES
from minitune.layers.lora import LoRA
from minitune.layers.nf4 import NF4Weight
from minitune.models.decoder import Decoder
from minitune.weights.shards import Stored

MISMATCH = "The weights and config.json do not belong together: download the model again."


def base_weights(model: nn.Module) -> dict[str, nn.Parameter | NF4Weight]:
    """What a checkpoint must supply, by its names: everything but the adapters."""
    weights: dict[str, nn.Parameter | NF4Weight] = {}
    for prefix, module in model.named_modules():
        if isinstance(module, NF4Weight):
            weights[prefix] = module
        elif not isinstance(module, LoRA):
            weights |= dict(module.named_parameters(prefix, recurse=False))
    return weights


def load_weights(model: Decoder, stored: dict[str, Stored], device: torch.device, seed: int) -> None:
    slots = base_weights(model)
    _check_names(model, slots, stored)
    for name, slot in tqdm(slots.items(), desc="loading", unit="tensor", leave=False, disable=None):
        tensor = stored[name].read(name)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise UserError(
                f"{stored[name].path}: {name} is stored as {tensor.dtype}. Name a model that is not quantised."
            )
        loaded: nn.Parameter | NF4Weight
        if isinstance(slot, NF4Weight):
            loaded = NF4Weight.quantize(tensor.to(device))
            _check_finite(loaded.parts.offset, name, stored[name], model)
        else:
            loaded = nn.Parameter(tensor.to(device, slot.dtype, copy=True), slot.requires_grad)
            _check_finite(loaded, name, stored[name], model)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, loaded)

    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        if isinstance(module, LoRA):
            module.initialize(generator, device)


def _check_names(model: Decoder, slots: dict[str, nn.Parameter | NF4Weight], stored: dict[str, Stored]) -> None:
    """Nothing missing, nothing misshapen and nothing left over, before the slow part starts."""
    for name, slot in slots.items():
        if name not in stored:
            folder = next((entry.path.parent for entry in stored.values()), "model.name")
            raise UserError(f"{folder}: the checkpoint has no {name}. {MISMATCH}")
        if stored[name].shape != tuple(slot.shape):
            raise UserError(
                f"{stored[name].path}: {name} has the shape {list(stored[name].shape)}, "
                f"and config.json implies {list(slot.shape)}. {MISMATCH}"
            )
    for name, entry in stored.items():
        if name in slots or name.endswith("rotary_emb.inv_freq"):  # old files store RoPE's frequencies
            continue
        if name != "lm_head.weight":
            raise UserError(f"{entry.path}: {name} has no place in the model that config.json describes. {MISMATCH}")
        embedding = f"{model.names.trunk}.{model.names.embedding}.weight"
        if not torch.equal(entry.read(name), stored[embedding].read(embedding)):
            raise UserError(
                f"{entry.path}: config.json ties the head to the embedding, but {name} differs from it. "
                "Set tie_word_embeddings to false in config.json."
            )


def _check_finite(tensor: Tensor, name: str, stored: Stored, model: Decoder) -> None:
    if torch.stack(tensor.detach().aminmax()).isfinite().all():
        return
    if stored.read(name).isfinite().all():
        raise UserError(f"{stored.path}: {name} is too large for {DTYPE_NAMES[model.dtype]}. Set model.dtype=fp32.")
    raise UserError(f"{stored.path}: {name} holds NaN or infinity. Download the model again, or choose another.")
