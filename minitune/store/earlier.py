"""Going on from an earlier run: `model.adapter` may name a run or a checkpoint, and `model.name` may then be left out.

`with_base` fills in the base, as soon as a config is read. `open_source` is `ModelSource` for such a config.
The earlier run's folder is only ever read.
"""

import shutil
import tempfile
import weakref
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import torch

from minitune.checks.edits import require_edits
from minitune.config import Config
from minitune.config.settings import BaseOfAdapter
from minitune.data.templates.template import save_tokenizer
from minitune.errors import UserError
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.layers.head import TokenRows
from minitune.models.fields import Fields
from minitune.ops.backend import Backend
from minitune.store import migrate
from minitune.store.checkpoint import run_of, trained_tensors
from minitune.store.files import RunFiles
from minitune.store.prompt_settings import write_prompt_settings
from minitune.store.reading import read_run
from minitune.store.result import damage_to
from minitune.weights.adapter import Adapter
from minitune.weights.bundled import holds_both
from minitune.weights.identity import NAME_THE_BASE, TrainedOn
from minitune.weights.peft_format import ADAPTER_CONFIG, ADAPTER_FILES, QUANTIZE
from minitune.weights.save import write_adapter
from minitune.weights.shards import read_metadata
from minitune.weights.source import ModelSource
from minitune.weights.trained import TrainedTensors


def with_base(config: Config) -> Config:
    """If `model.name` is left out, it is the base that `model.adapter` was trained on."""
    model = config.model
    adapter = model.adapter
    if model.name or adapter is None:
        return config

    folder = Path(adapter).expanduser()
    run = run_of(folder)
    if run:
        base = EarlierRun(run).config.model
        quantize = base.quantize if model.quantize == "auto" else model.quantize
        model = replace(model, name=base.name, revision=model.revision or base.revision, quantize=quantize)
    elif holds_both(folder):
        model = replace(model, name=adapter)
    else:
        files = ModelFiles(adapter, key="model.adapter", config=ADAPTER_CONFIG)
        path = files.config
        about = Fields(read_json(path), str(path))
        name = about.get("base_model_name_or_path", str, "")
        if not name:
            raise UserError(f"model.name is not set, and {path} names no base model. Set model.name to it.")
        model = replace(model, name=name, revision=model.revision or about.get("revision", str, "") or None)
        tensors = files.find(ADAPTER_FILES[0])
        if model.quantize == "auto" and tensors and read_metadata(tensors).get(QUANTIZE) == "nf4":
            model = replace(model, quantize="nf4")
    return replace(config, model=BaseOfAdapter(**vars(model)))


def open_source(config: Config, frozen: bool = False) -> ModelSource:
    return migrate.source_class(config)(config, frozen, adapter_of_run(config))


def adapter_of_run(config: Config, later_runs: tuple[Path, ...] = ()) -> Adapter | None:
    """None, unless `model.adapter` names a run. `later_runs` are those that lead here, each begun from the next."""
    name = config.model.adapter
    named = Path(name or "").expanduser()
    folder = run_of(named) if name else None
    if folder is None:
        return None
    run = EarlierRun(folder)
    result = run.files.result("lora")
    is_result = named == folder and result.exists()
    damage = damage_to(result) if is_result else None
    if damage:
        raise UserError(f"model.adapter: {damage} If the edit was meant, name {result} itself.")
    adapter = Adapter(str(result)) if is_result else run.adapter_at(named, config, later_runs)
    adapter.trained_on = adapter.trained_on or TrainedOn(run.manifest.base, str(folder), NAME_THE_BASE)
    return adapter


class EarlierRun:
    """A LoRA run, finished or stopped, with the settings that it was trained with."""

    def __init__(self, path: Path) -> None:
        self.files = RunFiles(path)
        self.manifest, self.config = read_run(self.files)
        if self.config.train.method == "full":
            raise UserError(
                f"model.adapter: {path} is a full fine-tune, which has no adapter. Set model.name to "
                f"{self.files.result('full')} instead or, if it has not finished, to a `minitune export` of it."
            )

    def adapter_at(self, named: Path, asked: Config, later_runs: tuple[Path, ...]) -> Adapter:
        """What the run would have saved, had it ended at that checkpoint or its last. It goes in a temporary folder."""
        path = self.files.path
        if path.resolve() in later_runs:
            raise UserError(f"model.adapter: {path} began from a run that began from it. Finish one of them first.")
        require_edits(self.manifest.edited or [], path)
        try:
            trained = trained_tensors(path, named)
        except UserError as error:
            raise UserError(f"model.adapter: {error}") from None

        # The base may have moved since, so it is taken from where the new run has it.
        model = replace(self.config.model, name=asked.model.name, revision=asked.model.revision)
        config = replace(self.config, model=model)
        source = migrate.source_class(config)(config, adapter=adapter_of_run(config, (*later_runs, path.resolve())))

        folder = Path(tempfile.mkdtemp(prefix="minitune-"))
        try:
            self._write(source, trained, folder)
            adapter = Adapter(str(folder))
        except BaseException:
            shutil.rmtree(folder)
            raise
        weakref.finalize(adapter, shutil.rmtree, folder, ignore_errors=True)
        adapter.files.name = str(named)  # for messages
        return adapter

    def _write(self, source: ModelSource, trained: TrainedTensors, folder: Path) -> None:
        """The model stays on the meta device, but for what was trained."""
        model = source.build(torch.float32, Backend())
        for attribute, token_ids in trained.token_ids.items():
            zeros = torch.zeros(()).expand(max(token_ids) + 1, model.spec.hidden)
            setattr(model, attribute, TokenRows(token_ids, zeros))

        tensors = {name: trained.read(name) for name in trained.keys}
        places = model.state_dict()
        unfit = [name for name, tensor in tensors.items() if name not in places or places[name].shape != tensor.shape]
        unfit += [name for name, place in model.named_parameters() if place.requires_grad and name not in tensors]
        if unfit:
            raise UserError(
                f"model.adapter: {unfit[0]} in the checkpoint of {self.files.path} does not fit {source.files.name}. "
                "Leave model.name out, or set it to the model that this run was trained on."
            )
        if source.replaced:
            tensors |= {name: source.replaced.read(name) for name in source.replaced.keys}
        model.load_state_dict(tensors, strict=False, assign=True)
        write_adapter(model, source.files, folder)

        template = source.encoder(datetime.fromisoformat(self.manifest.started)).template
        save_tokenizer(folder, source.tokenizer, template)
        data = self.config.data
        write_prompt_settings(folder, data.shared_mapping() or data, self.manifest.prompts)
