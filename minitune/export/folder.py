"""A run -> one ordinary Hugging Face checkpoint, with its tokenizer and a model card. merge.py makes the weights."""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from minitune.data.prompts import Prompts
from minitune.data.templates.template import save_tokenizer
from minitune.data.tokenizer.files import hash_of
from minitune.errors import UserError
from minitune.export.destination import CARD, Destination
from minitune.export.merge import Merger
from minitune.export.model_card import model_card
from minitune.hardware import DTYPES
from minitune.io.atomic import write_text
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.io.progress import ProgressBar
from minitune.store.files import RunFiles
from minitune.store.origin import Origin
from minitune.store.prompt_settings import write_prompt_settings
from minitune.weights.image_settings import fetch_processor
from minitune.weights.model_config import write_model_config
from minitune.weights.source import ModelSource
from minitune.weights.write import LazyTensors, write_files


def export(origin: Origin, prompts: Prompts, stops: list[int], to: Path, base: str, overwrite: bool) -> Path:
    source = origin.source
    template = prompts.encoder.template
    _check_apart(origin, _real(to))
    destination = Destination(_real(to), overwrite)
    merger = merger_for(origin, _dtype(source), base)
    tensors = merger.stored.as_stored(LazyTensors(merger.slots, merger.merged), merger.model.dtype)
    destination.check_room(sum(slot.nbytes for slot in tensors.slots.values()))
    _find_sentencepiece(origin)
    if source.spec.multimodal:
        fetch_processor(source.files)

    bar = ProgressBar("merging", len(tensors.slots), unit="tensor")

    def fetch(name: str) -> Tensor:
        bar.update()
        return tensors.fetch(name)

    with bar, destination.writing() as folder:
        write_files(folder, tensors.slots, fetch)
        merger.check_base()
        write_model_config(folder, merger.model, source.files, source.tokenizer.bos, stops)
        source.save_processor(folder)
        save_tokenizer(folder, source.tokenizer, template, defaults=prompts.variables)
        write_text(folder / CARD, model_card(origin, prompts, stops, base))
        config = source.config
        write_prompt_settings(folder, config.data, origin.prompts, hash_of(folder / CARD), labels=config.eval.labels)
    merger.report_drift()
    return to


def merger_for(origin: Origin, dtype: torch.dtype, base: str) -> Merger:
    source = origin.source
    if base not in ("trained", "original"):
        raise UserError(f"--base is {base}. Set it to trained or original.")
    damage = origin.damage
    if damage:
        raise UserError(damage)
    merger = Merger(source, dtype, rounds_as_trained=base == "trained")
    if base == "original" and source.checkpoint.storage.kind == "nf4":
        raise UserError(
            f"--base is original, and {source.files.name} is stored in 4 bits, so it no longer has the original "
            "weights. Add model.name=... with the model that it was made from."
        )
    return merger


def _dtype(source: ModelSource) -> torch.dtype:
    """With `model.dtype: auto`, the type that the base is stored in."""
    if source.config.model.dtype != "auto":
        return DTYPES[source.config.model.dtype]
    stored = read_json(source.files.config)
    name = stored.get("dtype") or stored.get("torch_dtype") or ""
    return {"float32": torch.float32, "float16": torch.float16}.get(name, torch.bfloat16)


def _find_sentencepiece(origin: Origin) -> None:
    """A result or an adapter may have been saved without its base's tokenizer.model."""
    tokenizer = origin.source.tokenizer
    if tokenizer.lacks_sentencepiece and origin.base:
        with suppress(UserError):  # a full fine-tune does not need its base, and saving says what is missing
            tokenizer.keep_sentencepiece_of(ModelFiles(origin.base.model.name, origin.base.model.revision))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a loop of links


def _check_apart(origin: Origin, to: Path) -> None:
    """An export never goes into or around what it is made from."""
    source = origin.source
    inputs = [source.files.folder]
    if source.adapter:
        inputs.append(source.adapter.files.folder)
    if origin.base and Path(origin.base.model.name).expanduser().is_dir():
        inputs.append(Path(origin.base.model.name).expanduser())
    if origin.run:
        files = RunFiles(origin.run)
        inputs += [files.checkpoints, *files.results, files.rows, *files.best.glob("step-*")]
    for folder in map(_real, inputs):
        if to.is_relative_to(folder) or folder.is_relative_to(to):
            raise UserError(
                f"--to: {to} overlaps {folder}, which belongs to the run or its base. Choose another folder."
            )
