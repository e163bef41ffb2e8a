"""Fill a model that was built on the meta device, one tensor at a time.

Each tensor is read, moved to the device, quantised if it should be, and let go. So of the matrices that are
quantised, only one is ever dense at a time, and a model that fits in 4 bits can be loaded.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.device import seeded
from minitune.errors import UserError
from minitune.hardware import CPU, DTYPE_NAMES
from minitune.io.progress import progress
from minitune.layers.dora import DoRA
from minitune.layers.experts import RoutedExperts
from minitune.layers.flat_nf4 import FlatNF4
from minitune.layers.head import TokenRows
from minitune.layers.lora import LoRA
from minitune.models.decoder import Decoder
from minitune.models.forks import is_ours
from minitune.ops.nf4 import NF4Weight
from minitune.weights.checkpoint import Checkpoint
from minitune.weights.identity import BaseIdentity
from minitune.weights.key_mapping import HEAD, StoredWeights, Weight, dense


def base_weights(model: nn.Module) -> dict[str, Weight]:
    """What a checkpoint must supply, by its names: everything but the adapters."""
    in_adapters = {inner for m in model.modules() if isinstance(m, LoRA | TokenRows) for inner in m.modules()}
    weights: dict[str, Weight] = {}
    for prefix, module in model.named_modules():
        if isinstance(module, NF4Weight):
            weights[prefix] = module
        elif module not in in_adapters:
            weights.update(module.named_parameters(prefix, recurse=False))
            weights.update(module.named_buffers(prefix, recurse=False))
    return weights


def load_weights(
    model: Decoder,
    checkpoint: Checkpoint,
    device: torch.device,
    seed: int,
    on_loaded: Callable[[str], None] | None = None,
) -> BaseIdentity:
    """`on_loaded` is told of each weight once it is in place. Rows for `spec.extra_tokens` are left at zero."""
    slots = base_weights(model)
    stored = check_checkpoint(model, checkpoint)
    identity = BaseIdentity(stored)
    experts_ending_at = _experts_by_last_weight(model)
    for name, slot in progress(slots.items(), "loading", unit="tensor"):
        loaded = _convert(stored.read(name, device), slot, model, stored.is_dense_on_purpose(name))
        _check_finite(loaded, name, model, stored)
        identity.remember(name, loaded)
        if isinstance(slot, FlatNF4) and isinstance(loaded, NF4Weight):
            loaded = FlatNF4.of(loaded)
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        if isinstance(slot, NF4Weight):
            delattr(module, attribute)
        setattr(module, attribute, loaded)
        del loaded

        lora = getattr(module, "lora", None)
        if isinstance(lora, DoRA) and attribute == "weight":  # before `on_loaded` shards it
            lora.start_magnitudes(model.dtype)
        if on_loaded:
            on_loaded(name)
        if name in experts_ending_at:  # now, so that the next layer can use the memory that this frees
            experts_ending_at[name].stack_weights()

    # The adapters are in no checkpoint.
    generator = torch.Generator().manual_seed(seed)
    with seeded(seed + 1):  # for whatever else an edited adapter draws, which must be alike on every rank
        for module in model.modules():
            if isinstance(module, LoRA):
                module.initialize(generator, device)
    return identity


def _experts_by_last_weight(model: Decoder) -> dict[str, RoutedExperts]:
    layers = {name: module for name, module in model.named_modules() if isinstance(module, RoutedExperts)}
    return {f"{name}.{list(base_weights(experts))[-1]}": experts for name, experts in layers.items()}


def _convert(stored: Weight, slot: Weight, model: Decoder, stays_dense: bool) -> Weight:
    """The stored weight, in the form that its place in the model asks for."""
    if isinstance(slot, NF4Weight):
        if isinstance(stored, NF4Weight):
            return stored
        if stays_dense:
            return nn.Parameter(stored.to(model.dtype, copy=True), requires_grad=False)
        return NF4Weight.quantize(stored)
    tensor = dense(stored).to(slot.dtype, copy=_is_mapped(stored), memory_format=torch.contiguous_format)
    if tensor.shape != slot.shape:  # the embedding or the head, with room for new tokens, or cut to an adapter's
        tensor = F.pad(tensor, (0, 0, 0, len(slot) - len(tensor)))
    return nn.Parameter(tensor, slot.requires_grad) if isinstance(slot, nn.Parameter) else tensor


def _is_mapped(weight: Weight) -> bool:
    """It may be a view of the file, which must be neither written nor held open."""
    return isinstance(weight, Tensor) and (weight.is_cpu or not weight.is_contiguous())


def check_checkpoint(model: Decoder, checkpoint: Checkpoint) -> StoredWeights:
    """Nothing missing or left over, which an index shows before any weight is fetched, and nothing misshapen."""
    slots = base_weights(model)
    stored = StoredWeights(model.spec, slots, checkpoint)
    missing, extra = stored.missing, stored.extra
    if (missing or extra) and not is_ours(type(model.spec)):
        raise UserError(
            f"{type(model.spec).__name__} does not fit {checkpoint.shards.origin}. Only in the model: "
            f"{', '.join(missing[:3]) or 'nothing'}. Only in the file: {', '.join(extra[:3]) or 'nothing'}. Name each "
            "module as the file does. Every parameter and buffer is read from it, so compute constants in forward."
        )
    if missing:
        raise checkpoint.fault(
            stored.stored_name(missing[0]), "is missing, and the model that config.json describes needs it"
        )
    if extra:
        raise checkpoint.fault(extra[0], "has no place in the model that config.json describes")

    embedding = model.names.embedding_weight
    token_matrix = (model.spec.vocab, model.spec.hidden)
    shapes = {name: token_matrix if name in (embedding, HEAD) else tuple(slot.shape) for name, slot in slots.items()}
    for name, expected in stored.expected_shapes(shapes).items():
        shape = checkpoint.shape(name)
        if shape != expected:
            raise checkpoint.fault(name, f"has the shape {list(shape)}, and config.json implies {list(expected)}")
    is_one_matrix = (model.spec.tied or model.spec.untied) and not model.spec.reward_head
    if is_one_matrix and HEAD in stored.stored and embedding in stored.stored:
        head, matrix = (dense(checkpoint.read(stored.stored_name(name), CPU)) for name in (HEAD, embedding))
        if not torch.equal(head, matrix):
            path = checkpoint.shards.path(stored.stored_name(HEAD))
            raise UserError(
                f"{path}: config.json ties the head to the embedding, but {HEAD} differs "
                "from it. Set tie_word_embeddings to false in config.json."
            )
    return stored


def is_finite(x: Tensor) -> bool:
    """By its extremes, since `isfinite` would make two more tensors of its size."""
    return bool(torch.stack(x.aminmax()).isfinite().all())


def _check_finite(loaded: Weight, name: str, model: Decoder, stored: StoredWeights) -> None:
    numbers = loaded.parts.group_scales + loaded.parts.offset if isinstance(loaded, NF4Weight) else loaded.detach()
    if is_finite(numbers):
        return
    origin = stored.origin(name)
    if not dense(stored.read(name, CPU)).isfinite().all():
        raise stored.checkpoint.fault(origin, "holds NaN or infinity")
    path = stored.checkpoint.shards.path(origin)
    raise UserError(f"{path}: {origin} is too large for {DTYPE_NAMES[model.dtype]}. Set model.dtype=fp32.")
