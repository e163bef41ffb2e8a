"""What a name on the command line stands for: a base model, the settings it was trained with, and what was learned.

It may be a finished run, a stopped run, an adapter's folder, or any model.
"""

import glob
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

import torch
from torch import Tensor

from minitune.config import Config, LoraConfig, as_sources
from minitune.config.reader import read_config
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, notice
from minitune.io.files import read_json
from minitune.layers.token_rows import TokenRows
from minitune.models.adapt import set_storage
from minitune.models.decoder import Decoder
from minitune.ops.backend import Backend
from minitune.runs.checkpoint import Checkpoints
from minitune.runs.folder import Manifest
from minitune.weights.checkpoint import Checkpoint
from minitune.weights.load import HEAD, load_weights
from minitune.weights.new_tokens import start_rows
from minitune.weights.save import TOKEN_ROWS
from minitune.weights.shards import Shards
from minitune.weights.source import ModelSource

# What may differ from training. Any other setting says what was learned, and cannot be changed afterwards.
CHANGEABLE = (
    "data.",
    "model.name",
    "model.revision",
    "model.dtype",
    "model.quantize",
    "train.device",
    "train.kernels",
    "train.micro_tokens",
)


@dataclass(frozen=True)
class TrainedTensors:
    """Trained tensors on the disk, by the names of our parameters."""

    shards: Shards
    keys: dict[str, str]
    token_ids: dict[str, list[int]] = field(default_factory=dict)  # of `embedding_rows` and `head_rows`

    def read(self, name: str) -> Tensor:
        return self.shards.read(self.keys[name])


@dataclass(frozen=True)
class Origin:
    source: ModelSource
    learned: TrainedTensors | None = None
    manifest: Manifest | None = None  # a run's
    run: Path | None = None
    base: Config | None = None  # the model before training, if it was trained
    checks_base: bool = False

    @property
    def now(self) -> datetime:
        """The date that a chat template sees."""
        return datetime.fromisoformat(self.manifest.started) if self.manifest else datetime.now()

    def build(self, dtype: torch.dtype, backend: Backend) -> Decoder:
        if self.learned and self.source.config.train.method == "lora":
            return self.source.build(dtype, backend)
        model = self.source.spec.build(dtype, backend).requires_grad_(False)
        set_storage(model, self.source.nf4)
        return model

    def checkpoint(self) -> Checkpoint:
        checkpoint = Checkpoint(self.source.files)
        if self.checks_base and self.manifest and checkpoint.fingerprint() != self.manifest.base:
            raise UserError(
                f"{self.source.files.name}: its weights or config.json are not those that {self.run} was trained on. "
                "Put them back, or add model.name=... to say which model to use all the same."
            )
        return checkpoint

    @torch.no_grad()
    def load(self, model: Decoder, device: torch.device) -> Decoder:
        load_weights(model, self.checkpoint(), device, seed=0)
        matrices = dict(zip(("embedding_rows", "head_rows"), model.token_matrices().values(), strict=False))
        # New tokens start as they did in training, so that the base scores what it scored at step 0.
        adding = self.learned and self.base and self.base.model.add_tokens and ModelSource(self.base)
        tokenizer = (adding or self.source).tokenizer
        for matrix, _ in matrices.values():
            new = {*map(tokenizer.id_of, tokenizer.new), *range(model.spec.vocab, len(matrix))}
            start_rows(matrix, sorted(new), tokenizer, model.spec.vocab)
        if self.learned:
            for name, ids in self.learned.token_ids.items():
                setattr(model, name, TokenRows(ids, matrices[name][0]))
            tensors = model.state_dict(keep_vars=True)
            for name in self.learned.keys:
                stored, order = self.learned.read(name), self.learned.token_ids.get(name.removesuffix(".rows"))
                tensors[name].copy_(stored[torch.tensor(order).argsort()] if order else stored)
        return model.eval()


def find_origin(name: str, overrides: Sequence[str]) -> Origin:
    path = Path(name).expanduser()
    if (path / "run.json").exists():
        return _of_run(path, overrides)
    if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
        about = read_json(path / "adapter_config.json")
        base = {"name": about.get("base_model_name_or_path"), "revision": about.get("revision")}
        if any(setting.startswith("model.name=") for setting in overrides):
            base = {}
        config = read_config({"model": {k: v for k, v in base.items() if v}}, overrides, needs_data=False)
        return _with_adapter(config, path)
    config = read_config({"model": {"name": name}}, overrides, needs_data=False)
    return _with_adapter(config, config.model.adapter) if config.model.adapter else Origin(ModelSource(config))


def _of_run(path: Path, overrides: Sequence[str]) -> Origin:
    keys = [setting.partition("=")[0].strip() for setting in overrides]
    if fixed := [key for key in keys if not key.startswith(CHANGEABLE)]:
        raise UserError(
            f"{fixed[0]} cannot be changed for a run that is trained. These can: data.*, {', '.join(CHANGEABLE[1:])}."
        )
    manifest = Manifest.read(path / "run.json")
    if not (path / "config.yaml").exists():
        raise UserError(f"{path}: this run ended before its first step, so there is nothing to use. Train it again.")
    # Its layout was for another job, and perhaps another machine.
    usual = ["model.fp8=false", "train.compile=false"]
    usual += [f"train.{key}=auto" for key in ("device", "kernels", "micro_tokens")]
    usual += ["model.revision=null"] * ("model.name" in keys)
    config = _as_seen_from(Path(manifest.directory), read_config(path / "config.yaml", [*usual, *overrides]), keys)
    base, checks_base = _without_adapter(config), not {"model.name", "model.revision"} & set(keys)
    finished = path / ("adapter" if config.train.method == "lora" else "model")
    if not finished.exists():
        checkpoints = Checkpoints(path / "checkpoints", Ranks(torch.device("cpu")))
        if (progress := checkpoints.latest()) is None:
            raise UserError(f"{path}: this run has neither a result nor a checkpoint. Train it again.")
        notice(f"{path} has not finished. Using its checkpoint after step {progress.step:,}.")
        shards = checkpoints.shards(progress.step)
        learned = TrainedTensors(shards, {key: key for key in shards.shard_of if ":" not in key}, progress.token_ids)
        return Origin(ModelSource(config), learned, manifest, path, base, checks_base)

    if config.data.chat_template != "none" and "data.chat_template" not in keys:  # the result has the one it used
        config = replace(config, data=replace(config.data, chat_template="auto"))
    if config.train.method == "lora":
        return replace(_with_adapter(config, finished), manifest=manifest, run=path, base=base, checks_base=checks_base)
    config = replace(config, model=replace(config.model, name=str(finished), revision=None, add_tokens=()))
    return Origin(ModelSource(config), None, manifest, path, base)


def _without_adapter(config: Config) -> Config:
    return replace(config, model=replace(config.model, adapter=None))


def _with_adapter(config: Config, folder: Path | str) -> Origin:
    tuned = replace(config, model=replace(config.model, adapter=str(folder), add_tokens=()), lora=LoraConfig())
    source = ModelSource(tuned)
    adapter = source.adapter
    assert adapter is not None
    keys, token_ids = {}, {}
    for name, key in adapter.stored.items():
        if name.endswith(TOKEN_ROWS):
            module = name.removesuffix(TOKEN_ROWS)
            rows = "head_rows" if module == "lm_head" and not source.spec.tied else "embedding_rows"
            keys[f"{rows}.rows"], token_ids[rows] = key, adapter.token_ids(module)
        else:  # a tied head is the embedding, under a second name
            name = source.spec.names.embedding_weight if name == HEAD and source.spec.tied else name
            keys[name.replace(".lora_A.weight", ".lora.A").replace(".lora_B.weight", ".lora.B")] = key
    return Origin(source, TrainedTensors(adapter.shards, keys, token_ids), base=_without_adapter(config))


def _as_seen_from(directory: Path, config: Config, given: list[str]) -> Config:
    """A run's relative paths began at the directory that it was started in. Those just `given` begin here."""

    def moved(key: str, name: str) -> str:
        found = (directory / name).exists() or glob.glob(name, root_dir=directory)
        return str(directory / name) if found and key not in given and directory != Path.cwd() else name

    model, data = config.model, config.data
    model = replace(model, name=moved("model.name", model.name), adapter=model.adapter and moved("", model.adapter))
    files = {
        key: tuple(replace(source, path=moved(f"data.{key}", source.path)) for source in as_sources(sources))
        for key, sources in (("train", data.train), ("eval", data.eval))
        if isinstance(sources, str | tuple)
    }
    template = data.chat_template
    if template not in ("auto", "none"):
        template = moved("data.chat_template", template)
    return replace(config, model=model, data=replace(data, chat_template=template, **files))  # type: ignore[arg-type]
