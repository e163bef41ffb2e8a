"""A run -> one ordinary Hugging Face checkpoint, a tensor at a time.

    W' = W + scale B A        added in fp32, rounded once, and never quantised again

A QLoRA adapter learned beside the 4-bit W, and has partly learned to make up for its rounding. So by default that
is the W here too: the export is the very model that was evaluated, and not merely one like it.
"""

import math
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from minitune import __version__
from minitune.data.chats.template import ChatTemplate
from minitune.errors import UserError, notice
from minitune.hardware import DTYPE_NAMES, DTYPES
from minitune.io.atomic import atomic_folder, write_text
from minitune.io.files import read_json
from minitune.layers.nf4 import NF4Weight
from minitune.models.decoder import Decoder
from minitune.ops.backend import Backend
from minitune.results.origin import Origin
from minitune.weights.load import HEAD, base_weights, check_checkpoint, dense
from minitune.weights.model_config import write_model_config
from minitune.weights.write import write_files

CPU = torch.device("cpu")


def export(
    origin: Origin, template: ChatTemplate | None, stops: list[int], to: Path, base: str, overwrite: bool
) -> Path:
    source = origin.source
    if base not in ("trained", "original"):
        raise UserError(f"--base is {base}. Set it to trained or original.")
    _check_destination(origin, to.resolve(), overwrite)
    stored = read_json(source.files.config)
    type_name = stored.get("dtype") or stored.get("torch_dtype") or ""
    as_stored = {"float32": "fp32", "float16": "fp16"}.get(type_name, "bf16")
    dtype = DTYPES[as_stored if source.config.model.dtype == "auto" else source.config.model.dtype]
    merger = _Merger(origin, origin.build(dtype, Backend()), base == "trained")
    if base == "original" and merger.checkpoint.storage.kind == "nf4":
        raise UserError(
            f"--base is original, and {source.files.name} is stored in 4 bits, so it no longer has the original "
            "weights. Add model.name=... with the model that it was made from."
        )

    with (
        atomic_folder(to.resolve()) as folder,
        tqdm(total=len(merger.slots), desc="merging", leave=False, disable=None) as bar,
    ):
        assert folder is not None

        def fetch(name: str) -> Tensor:
            bar.update()
            return merger.merged(name)

        write_files(folder, merger.slots, fetch)
        write_model_config(folder, merger.model, source.files, source.tokenizer.bos, stops)
        source.tokenizer.save(folder, template.source if template else None)
        write_text(folder / "README.md", _card(origin, template, stops, base))
    merger.say_the_drift()
    return to


class _Merger:
    def __init__(self, origin: Origin, model: Decoder, rounds_as_trained: bool) -> None:
        self.model, self.learned, self.rounds_as_trained = model, origin.learned, rounds_as_trained
        self.checkpoint, self.weights, self.linears = origin.checkpoint(), base_weights(model), model.linears()
        check_checkpoint(model, self.checkpoint)
        buffers = dict(model.named_buffers())  # V3's selection bias stays fp32
        self.slots = {
            name: torch.empty(
                weight.shape, dtype=buffers[name].dtype if name in buffers else model.dtype, device="meta"
            )
            for name, weight in self.weights.items()
        }
        self.squares = Counter[str]()

    def merged(self, name: str) -> Tensor:
        learned, slot = self.learned, self.slots[name]
        weight = learned.read(name).float() if learned and name in learned.keys else self._base(name)
        module = name.removesuffix(".weight")
        if learned and module in self.linears and (lora := self.linears[module].lora):
            change = lora.scale * (learned.read(f"{module}.lora.B").float() @ learned.read(f"{module}.lora.A").float())
            weight = weight + change
            self._count(change=change, weight=weight, rounding=weight - weight.to(slot.dtype))
        rows = {self.model.names.embedding_weight: "embedding_rows", HEAD: "head_rows"}.get(name)
        if rows:
            weight = torch.cat([weight, weight.new_zeros(len(slot) - len(weight), weight.shape[1])])
        if learned and rows in learned.token_ids:
            weight[learned.token_ids[rows]] = learned.read(f"{rows}.rows").float()
        if not (weight := weight.to(slot.dtype)).isfinite().all():
            raise UserError(f"{name} is not finite in {DTYPE_NAMES[slot.dtype]}. Add model.dtype=fp32.")
        return weight

    def _base(self, name: str) -> Tensor:
        original = dense(self.checkpoint.read(name, CPU)).float()
        if not isinstance(self.weights[name], NF4Weight) or self.checkpoint.storage.kind == "nf4":
            return original
        rounded = dense(NF4Weight.quantize(original))
        self._count(quantising=rounded - original)
        return rounded if self.rounds_as_trained else original

    def _count(self, **tensors: Tensor) -> None:
        self.squares.update({name: float(x.norm()) ** 2 for name, x in tensors.items()})

    def say_the_drift(self) -> None:
        if not self.squares["weight"]:
            return
        share = {name: f"{math.sqrt(square / self.squares['weight']):.2%}" for name, square in self.squares.items()}
        notice(
            f"The adapter moves its weights by {share['change']}. Rounding the result to "
            f"{DTYPE_NAMES[self.model.dtype]} moves them by {share['rounding']}."
        )
        if "quantising" in share:
            kept = "That difference is kept, so the export scores as the run did."
            lost = (
                "The export has the original, so it scores otherwise than the run did: "
                "compare them with `minitune eval`."
            )
            notice(
                f"The 4-bit base is {share['quantising']} from the original. {kept if self.rounds_as_trained else lost}"
            )


def _check_destination(origin: Origin, to: Path, overwrite: bool) -> None:
    source = origin.source
    inputs = [source.files.folder, source.words.folder, *([source.adapter.files.folder] if source.adapter else [])]
    inputs += [Path(origin.base.model.name).expanduser()] if origin.base else []
    inputs += [origin.run / name for name in ("checkpoints", "adapter", "model")] if origin.run else []
    for folder in map(Path.resolve, inputs):
        if to.is_relative_to(folder) or folder.is_relative_to(to):
            raise UserError(
                f"--to: {to} overlaps {folder}, which belongs to the run or its base. Choose another folder."
            )
    if not to.exists() or (to.is_dir() and not any(to.iterdir())):
        return
    has_model = (to / "config.json").exists() and any(to.glob("*.safetensors"))
    if not has_model or any(path.is_dir() for path in to.iterdir()):
        raise UserError(f"--to: {to} exists, and is not just a model's folder. Choose another folder.")
    if not overwrite:
        raise UserError(f"--to: {to} holds a model already. Choose another folder, or pass --overwrite to replace it.")


def _card(origin: Origin, template: ChatTemplate | None, stops: list[int], base: str) -> str:
    """It may be published, so it names no path of this machine."""
    source, data = origin.source, origin.source.config.data
    name = (origin.base or source.config).model.name
    on_hub = not Path(name).expanduser().is_dir() and not Path(name).is_absolute()
    name = name if on_hub else Path(name).name
    front = ["library_name: transformers", "pipeline_tag: text-generation", *[f"base_model: {name}"] * on_hub]
    facts = [f"Made by minitune {__version__} from `{name}`" + (f", by {source.method}." if origin.base else ".")]
    if source.nf4:
        facts.append(f"Merged into the {'dequantised 4-bit' if base == 'trained' else 'original'} base.")
    facts.append("Use its chat template." if template else "It has no chat template: give it plain text.")
    facts += [f"Trained with the system prompt `{data.system!r}`."] * bool(data.system)
    facts += [f"Trained on prompts of the form `{data.prompt!r}`."] * bool(data.prompt)
    facts.append(f"It stops at {', '.join(f'`{source.tokenizer.decode([i])}`' for i in stops) or 'no token'}.")
    facts.append("The licence of the base model applies.")
    return "\n".join(["---", *front, "---", "", f"# A model from {name}", "", *(f"- {fact}" for fact in facts), ""])
