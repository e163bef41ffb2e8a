"""A run -> one ordinary Hugging Face checkpoint, with its tokenizer and a model card. merge.py makes the weights."""

from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from minitune import __version__
from minitune.data.chats.template import ChatTemplate
from minitune.errors import UserError
from minitune.hardware import DTYPES
from minitune.io.atomic import atomic_folder, write_text
from minitune.io.files import read_json
from minitune.results.merge import Merger
from minitune.results.origin import Origin
from minitune.runs.files import RunFiles
from minitune.weights.model_config import write_model_config
from minitune.weights.source import ModelSource
from minitune.weights.write import write_files


def export(
    origin: Origin, template: ChatTemplate | None, stops: list[int], to: Path, base: str, overwrite: bool
) -> Path:
    source = origin.source
    if base not in ("trained", "original"):
        raise UserError(f"--base is {base}. Set it to trained or original.")
    _check_destination(origin, to.resolve(), overwrite)
    origin.check_base()
    merger = Merger(source, _dtype(source), rounds_as_trained=base == "trained")
    if base == "original" and source.checkpoint.storage.kind == "nf4":
        raise UserError(
            f"--base is original, and {source.files.name} is stored in 4 bits, so it no longer has the original "
            "weights. Add model.name=... with the model that it was made from."
        )

    bar = tqdm(total=len(merger.slots), desc="merging", leave=False, disable=None)

    def fetch(name: str) -> Tensor:
        bar.update()
        return merger.merged(name)

    with bar, atomic_folder(to.resolve()) as folder:
        assert folder is not None
        write_files(folder, merger.slots, fetch)
        write_model_config(folder, merger.model, source.files, source.tokenizer.bos, stops)
        source.tokenizer.save(folder, template.source if template else None)
        write_text(folder / "README.md", _model_card(origin, template, stops, base))
    merger.say_the_drift()
    return to


def _dtype(source: ModelSource) -> torch.dtype:
    """With `model.dtype: auto`, the type that the base is stored in."""
    if source.config.model.dtype != "auto":
        return DTYPES[source.config.model.dtype]
    stored = read_json(source.files.config)
    name = stored.get("dtype") or stored.get("torch_dtype") or ""
    return {"float32": torch.float32, "float16": torch.float16}.get(name, torch.bfloat16)


def _check_destination(origin: Origin, to: Path, overwrite: bool) -> None:
    source = origin.source
    inputs = [source.files.folder]
    if source.adapter:
        inputs.append(source.adapter.files.folder)
    if origin.base:
        inputs.append(Path(origin.base.model.name).expanduser())
    if origin.run:
        files = RunFiles(origin.run)
        inputs += [files.checkpoints, *files.results, files.rows]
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


def _model_card(origin: Origin, template: ChatTemplate | None, stops: list[int], base: str) -> str:
    """It may be published, so it names no path of this machine."""
    source = origin.source
    data = source.config.data
    name = (origin.base or source.config).model.name
    front = ["library_name: transformers", "pipeline_tag: text-generation"]
    if Path(name).expanduser().is_dir() or Path(name).is_absolute():
        name = Path(name).name
    else:
        front.append(f"base_model: {name}")

    method = f", by {source.method}" if origin.base else ""
    facts = [f"Made by minitune {__version__} from `{name}`{method}."]
    if source.nf4:
        facts.append(f"Merged into the {'dequantised 4-bit' if base == 'trained' else 'original'} base.")
    facts.append("Use its chat template." if template else "It has no chat template: give it plain text.")
    if data.system:
        facts.append(f"Trained with the system prompt `{data.system!r}`.")
    if data.prompt:
        facts.append(f"Trained on prompts of the form `{data.prompt!r}`.")
    stop_tokens = ", ".join(f"`{source.tokenizer.decode([i])}`" for i in stops)
    facts.append(f"It stops at {stop_tokens or 'no token'}.")
    facts.append("The licence of the base model applies.")
    return "\n".join(["---", *front, "---", "", f"# A model from {name}", "", *(f"- {fact}" for fact in facts), ""])
