"""`trainer.save` and `trainer.load`. The folder is a finished run's, less its logs, so every command opens it."""

from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import cast

from minitune.checks.edits import edits_in_model
from minitune.config.reader import config_as_yaml
from minitune.config.settings import Config
from minitune.data.questions import PromptFormat
from minitune.data.templates.template import ChatTemplate
from minitune.distributed.ranks import Ranks
from minitune.errors import RunError, UserError
from minitune.io.atomic import discard, write_text
from minitune.models.decoder import Decoder
from minitune.store import migrate
from minitune.store.changes import changed_keys
from minitune.store.checkpoint import Checkpoints, Progress, write_together
from minitune.store.files import Manifest, RunFiles, name_of
from minitune.store.result import write_result
from minitune.store.training_state import TrainingState
from minitune.training.optimizer import MakeOptimizer
from minitune.weights.identity import TrainedOn
from minitune.weights.source import ModelSource

OWN_LOOP = {"loop": "Trainer"}  # in `Manifest.replaced`, so that `minitune train` never takes the folder for its own
NO_DATA = {"train": "", "eval": ""}
# What the trained weights and the optimizer's state mean depends on these.
MUST_MATCH = ("lora.", "model.quantize", "model.add_tokens", "train.method", "train.optimizer")


class TrainerFolder:
    """What a trainer needs to be written to a folder, and checked against one. Only rank 0 touches the disk."""

    def __init__(
        self, source: ModelSource, template: ChatTemplate | None, ranks: Ranks, optimizer: MakeOptimizer | None
    ) -> None:
        self.source = source
        self.template = template
        self.ranks = ranks
        self.directory = Path.cwd()
        self.replaced = OWN_LOOP | ({"optimizer": name_of(optimizer)} if optimizer else {})

    def save(self, path: Path, state: TrainingState, step: int, prompts: PromptFormat | None) -> None:
        files = RunFiles(path)
        name = state.first_not_finite()
        if name:
            raise RunError(f"step {step}: {name} is not finite, so these weights are not saved. Lower the rate.")
        if self.ranks.is_main:
            self._check_is_free(files)

        manifest = self._manifest(prompts, self.source.identity(state.model).value)
        if self.ranks.is_main and not files.manifest.exists():
            path.mkdir(parents=True, exist_ok=True)
            manifest.write(files.manifest)
        checkpoints = Checkpoints(files.checkpoints, self.ranks)
        state.save(checkpoints, step, metrics_bytes=0, data=NO_DATA)
        result = files.result(self.source.config.train.method)
        write_together(self.ranks, result, partial(write_result, state.model, self.source, self.template, prompts))

        # Only now does anything of an earlier save go.
        checkpoints.keep_only([step])
        if self.ranks.is_main:
            write_text(files.settings, config_as_yaml(self._settings(path)))
            manifest.write(files.manifest)
            for other in set(files.results) - {result}:
                discard(other)
        self.ranks.barrier()

    def find_latest(self, path: Path, model: Decoder) -> tuple[Checkpoints, Progress, Manifest]:
        """The newest whole checkpoint of any run that trained the same weights."""
        checkpoints = Checkpoints(RunFiles(path).checkpoints, self.ranks)
        found = self._latest(RunFiles(path), checkpoints, model) if self.ranks.is_main else None
        progress, manifest = cast(tuple[Progress, Manifest], self.ranks.from_main(found))
        return checkpoints, progress, manifest

    def _latest(self, files: RunFiles, checkpoints: Checkpoints, model: Decoder) -> tuple[Progress, Manifest]:
        progress = checkpoints.latest() if files.manifest.exists() else None
        if progress is None:
            raise UserError(
                f"trainer.load: {files.path} holds no checkpoint. Name a folder from trainer.save or minitune.train. "
                "To start from an adapter, set model.adapter."
            )
        stored = Manifest.read(files.manifest)
        self.source.identity(model).check(TrainedOn(stored.base, str(files.path), "Or name its base in model.name."))
        own = self._manifest(None, stored.base)
        changed = changed_keys(files.read_settings(), self.source.config)
        differing = {key: True for key in changed if key.startswith(MUST_MATCH)}
        differing["model.adapter"] = stored.adapter not in (None, own.adapter)
        differing["optimizer"] = stored.replaced.get("optimizer") != own.replaced.get("optimizer")
        differing["edit to the layers"] = bool(migrate.other_edits(stored))
        names = [name for name, differs in differing.items() if differs]
        if names:
            raise UserError(
                f"trainer.load: {files.path} was trained with another {', '.join(names)}. Make the trainer as that one "
                f"was made, or start a new one from its weights with model.adapter={files.path}."
            )
        return progress, stored

    def _check_is_free(self, files: RunFiles) -> None:
        if files.path.is_file():
            raise UserError(f"trainer.save: {files.path} is a file. Name a folder.")
        files.keep_others_safe(self.source.config, "trainer.save")
        if files.manifest.exists() and not OWN_LOOP.items() <= Manifest.read(files.manifest).replaced.items():
            raise UserError(f"trainer.save: {files.path} holds a run of `minitune train`. Choose another folder.")

    def _manifest(self, prompts: PromptFormat | None, base: str) -> Manifest:
        source = self.source
        return Manifest(
            started=(self.template.now if self.template else datetime.now()).isoformat(),
            directory=str(self.directory),
            base=base,
            prompts=prompts,
            replaced=self.replaced,
            adapter=source.adapter.fingerprint() if source.adapter else None,
            edited=edits_in_model(),
            data=NO_DATA,
            revision=source.config.model.revision,
        )

    def _settings(self, path: Path) -> Config:
        """The loop may have trained on any rows, so no fraction of data.train counts as held out."""
        config = self.source.config
        data = config.data.shared_mapping() or config.data
        return replace(
            config,
            model=replace(config.model, revision=self.source.files.revision),
            data=replace(data, train=(), eval=None if isinstance(data.eval, float) else data.eval),
            train=replace(config.train, eval_every=None, samples=0),
            output=str(path),
        )
