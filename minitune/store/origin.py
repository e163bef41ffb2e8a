"""What a name on the command line stands for: a base model, the settings it was trained with, and what was learned.

It may be a finished run, a stopped run, a checkpoint, an adapter's folder, or any model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from minitune.checks.edits import require_edits
from minitune.config import Config, DataConfig, LoraConfig
from minitune.config.parsing import Setting, parse_override
from minitune.config.reader import read_config
from minitune.config.schema import KEYS, typed_value
from minitune.config.settings import SHAPE_KEYS
from minitune.data.questions import PromptFormat
from minitune.errors import UserError
from minitune.models.reward_model import SCORE
from minitune.scorers.builtin import BUILT_IN
from minitune.scorers.scorer import is_reward_model
from minitune.store import migrate
from minitune.store.checkpoint import run_of, trained_tensors
from minitune.store.earlier import open_source, with_base
from minitune.store.files import Manifest, RunFiles, tokenizer_hash
from minitune.store.prompt_settings import PromptSettings
from minitune.store.reading import read_run
from minitune.store.result import damage_to
from minitune.weights.identity import NAME_THE_BASE, TrainedOn
from minitune.weights.peft_format import ADAPTER_CONFIG, ADAPTER_FILES
from minitune.weights.source import ModelSource

# What may differ from training, besides all of `data`. Any other setting says what was learned.
CHANGEABLE = (
    "model.name",
    "model.revision",
    "model.dtype",
    "model.quantize",
    "train.objective",  # how rows to score are read
    "train.device",
    "train.kernels",
    "train.debug",
    "train.micro_tokens",
    "train.memory",
    "eval.metrics",
    "eval.max_tokens",
    "eval.labels",
    "grpo.tools",
    "grpo.environment",
    "grpo.max_turns",
    "grpo.max_result_tokens",
    "grpo.max_episode_tokens",
    "grpo.tool_seconds",
)
# A run's layout was for another job, and perhaps another machine.
FOR_USE = (
    "model.fp8=false",
    "train.compile=false",
    "train.debug=false",
    "train.device=auto",
    "train.kernels=auto",
    "train.micro_tokens=auto",
    "train.memory=auto",
)


@dataclass(frozen=True)
class Origin:
    """Where a model comes from, and what it can be compared with."""

    source: ModelSource
    base: Config | None = None  # the raw model, if this one was trained
    start: Config | None = None  # the model as its run began, if that had a model.adapter
    run: Path | None = None
    result: Path | None = None  # the run's, if it has finished
    manifest: Manifest | None = None  # the run's
    settings: PromptSettings | None = None  # of a model or an adapter that is used without its run
    unasked_scorers: Sequence[str] = ()  # the run's own code, which never runs just because its folder was opened
    unasked_tools: Sequence[str] = ()  # likewise, each as the `key=value` that would name it again

    @property
    def prompts(self) -> PromptFormat | None:
        known = self.manifest or self.settings
        return known.prompts if known else None

    @property
    def now(self) -> datetime:
        """The date that a chat template sees."""
        return datetime.fromisoformat(self.manifest.started) if self.manifest else datetime.now()

    @property
    def damage(self) -> str | None:
        """What is wrong with a finished run's result, and what to do about it."""
        damage = damage_to(self.result) if self.result else None
        return damage and (
            f"{damage} Move {self.result} away, and run its `minitune train` again to write it anew. "
            f"If the edit was meant, name {self.result} itself."
        )

    def base_source(self) -> ModelSource:
        """With as many tokens as the tuned model has, so that both can read the same examples."""
        assert self.base is not None
        source = open_source(self.base, frozen=True)
        source.spec = replace(source.spec, extra_tokens=self.source.vocab - source.spec.vocab)
        return source

    def start_source(self) -> ModelSource:
        assert self.start is not None and self.manifest is not None
        source = open_source(self.start)
        if source.adapter and self.manifest.adapter not in (None, source.adapter.fingerprint()):
            raise UserError(f"{self.start.model.adapter} is no longer the adapter that {self.run} began with.")
        return source


def find_origin(name: str, overrides: Sequence[str]) -> Origin:
    path = Path(name).expanduser()
    _check_keys(path, [parse_override(override) for override in overrides])
    run = run_of(path)
    origin = _of_run(RunFiles(run), path, overrides) if run else _with_its_settings(name, overrides)

    source = origin.source
    head = source.spec.reward_head
    has_learned_one = bool(head and head.is_stored) or bool(source.trained and SCORE in source.trained.keys)
    if (head is not None) != has_learned_one:
        what = "a" if has_learned_one else "no"
        raise UserError(
            f"train.objective is {source.config.train.objective}, and {name} is {what} reward model. Remove it."
        )
    return origin


def _with_its_settings(name: str, overrides: Sequence[str]) -> Origin:
    of_data = [setting for setting in overrides if setting.startswith("data.")]
    origin = _of_model(name, [setting for setting in overrides if setting not in of_data])
    source = origin.source
    settings = PromptSettings.of(source.adapter.files if source.adapter else source.files, of_data)
    source.config = replace(source.config, data=settings.data)
    if not any(setting.startswith("eval.labels") for setting in overrides):
        source.config = source.config.with_labels(settings.labels)
    return replace(origin, settings=settings)


def _check_keys(path: Path, settings: list[Setting]) -> None:
    """A key that would have no effect on what `path` holds is refused."""
    allowed = list(CHANGEABLE)
    if not run_of(path):  # what a run has settled is open here
        allowed += ["model.fp8", "train.compile"]
        if any(setting.key == "data.eval" for setting in settings):
            allowed.append("train.seed")  # it draws a held-out fraction
        if not _is_adapter(path):
            allowed += ["model.adapter", "model.add_tokens"]
            allowed.remove("model.name")  # the model is named already, and has no base

    for setting in settings:
        if setting.key in allowed or setting.key.startswith("data."):
            continue
        if setting.key not in KEYS:
            typed_value(setting.key, setting.raw)  # which refuses it, and says what may be meant
        raise UserError(f"{setting.key} cannot be changed for {path}. These can: data.*, {', '.join(allowed)}.")


def _is_adapter(path: Path) -> bool:
    has_own_config = (path / "config.json").exists()
    has_tensors = any((path / name).exists() for name in ADAPTER_FILES)
    return (path / ADAPTER_CONFIG).exists() and (has_tensors or not has_own_config)


def _of_model(name: str, overrides: Sequence[str]) -> Origin:
    path = Path(name).expanduser()
    if _is_adapter(path):
        config = with_base(read_config({"model": {"adapter": str(path)}}, overrides, needs_data=False))
        return _with_adapter(config, path)

    config = read_config({"model": {"name": name}}, overrides, needs_data=False)
    if config.model.adapter:
        return _with_adapter(config, config.model.adapter)
    return Origin(ModelSource(config, frozen=True))


def _of_run(files: RunFiles, named: Path, overrides: Sequence[str]) -> Origin:
    """`named` is the run's folder, or one of its checkpoints."""
    keys = [setting.partition("=")[0].strip() for setting in overrides]
    unpinned = ["model.revision=null"] if "model.name" in keys else []
    manifest, config = read_run(files, [*FOR_USE, *unpinned, *overrides])
    require_edits(manifest.edited or [], files.path)
    config = replace(config, data=_with_sources_mapping(config.data, keys))
    if config.train.objective == "grpo" and "eval.metrics" not in keys:  # its prompts are scored by its rewards
        scorers = tuple(dict.fromkeys([*config.grpo.rewards, *config.eval.metrics]))
        config = replace(config, eval=replace(config.eval, metrics=scorers))
    unasked = [] if "eval.metrics" in keys else [name for name in config.eval.metrics if _is_code(name)]
    metrics = tuple(name for name in config.eval.metrics if name not in unasked)
    config = replace(config, eval=replace(config.eval, metrics=metrics))
    unasked_tools = [override for key, override in config.grpo.agent_overrides.items() if key not in keys]
    is_lora = config.train.method == "lora"
    result = files.result(config.train.method)
    is_result = named == files.path and result.exists()
    if is_result:
        source = _finished_source(config, result, keys)
    else:
        source = open_source(config, frozen=not is_lora)
        source.trained = trained_tensors(files.path, named)
        is_asked_for = not {"data.chat_template", "model.name", "model.revision"}.isdisjoint(keys)
        if manifest.tokenizer and not is_asked_for and manifest.tokenizer != tokenizer_hash(source.encoder()):
            raise UserError(
                f"{named}: the chat template or the tokenizer has changed since this was trained. Put it back, or add "
                f"data.chat_template={config.data.chat_template} to use them as they are now."
            )

    if is_lora or not is_result:  # it reads its base
        own = source.trained_on if is_result else None
        source.trained_on = own or TrainedOn(manifest.base, str(files.path), NAME_THE_BASE)
        source.base_is_named = "model.name" in keys or "model.revision" in keys
    return Origin(
        source,
        base=_without_adapter(config),
        start=config if migrate.source_class(config).starting_adapter(config) else None,
        run=files.path,
        result=result if is_result else None,
        manifest=manifest,
        unasked_scorers=unasked,
        unasked_tools=unasked_tools,
    )


def _is_code(scorer: str) -> bool:
    return scorer not in BUILT_IN and not is_reward_model(scorer)


def _with_sources_mapping(data: DataConfig, given_keys: list[str]) -> DataConfig:
    """A mapping that every source had is the run's, and so a prompt's too, unless another was just given."""
    shared = data.shared_mapping()
    if shared is None:
        return data
    given = {key.removeprefix("data.") for key in given_keys}
    kept = {"system"} & given
    if given.intersection(SHAPE_KEYS):
        kept.update(SHAPE_KEYS)
    return replace(shared, **{key: getattr(data, key) for key in kept})


def _finished_source(config: Config, result: Path, given_keys: list[str]) -> ModelSource:
    if config.data.chat_template != "none" and "data.chat_template" not in given_keys:  # the result has the one it used
        config = replace(config, data=replace(config.data, chat_template="auto"))
    if config.train.method == "lora":
        return _with_adapter(config, result).source
    model = replace(config.model, name=str(result), revision=None, add_tokens=())
    return ModelSource(replace(config, model=model), frozen=True)


def _without_adapter(config: Config) -> Config:
    return replace(config, model=replace(config.model, adapter=None))


def _with_adapter(config: Config, folder: Path | str) -> Origin:
    model = replace(config.model, adapter=str(folder), add_tokens=())  # the adapter's tokenizer has them
    source = open_source(replace(config, model=model, lora=LoraConfig()))
    base = _without_adapter(config)
    if config.model.add_tokens:  # they start as they did in training, so that the base scores what it did at step 0
        new_tokens = ModelSource(base, frozen=True).tokenizer.new
        source.new_tokens = [token for token in new_tokens if token in source.tokenizer.added]
    return Origin(source, base)
