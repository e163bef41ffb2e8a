"""Every setting of a run, with its type, default and range. docs/config.md says what each one does.

The annotations are the schema: `schema.py` converts and checks each value by them.
"""

import glob
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from minitune.config.kinds import (
    Auto,
    Count,
    Dropout,
    Fraction,
    Length,
    Natural,
    NonNegative,
    Positive,
    Ratio,
    Repeat,
    Seed,
    Size,
    Time,
    Variables,
)
from minitune.config.objectives import AUTO_LR, DistillConfig, GrpoConfig, PreferenceConfig
from minitune.errors import UserError, counted, logger, suggest

SECONDS_PER_UNIT = {"s": 1, "min": 60, "m": 60, "h": 3600, "d": 86400}
POWER_OF_PREFIX = {"k": 1, "m": 2, "g": 3, "t": 4}
TRACKER_NAMES = ("tensorboard", "wandb")
USUAL_LENGTH = 2048  # what `data.max_length: auto` is for plain text's windows, and for a plan with no data
MOST_LABELS = 1000
SHAPE_KEYS = ("prompt", "response", "reasoning", "text", "messages", "chosen", "rejected")


def seconds(time: str) -> float:
    """`90s`, `30min`, `1h 30m` or `2d`, in seconds. Anything else is 0."""
    part = r"([0-9]*\.?[0-9]+) ?(s|min|m|h|d) ?"
    if not re.fullmatch(f"(?:{part})+", time):
        return 0
    return sum(float(number) * SECONDS_PER_UNIT[unit] for number, unit in re.findall(part, time))


def size_in_bytes(size: str) -> int:
    """`22GiB`, `24 GB` or `500MiB`. Anything else is 0."""
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) ?([kmgt])(i?)b", size.lower())
    if match is None:
        return 0
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    return int(float(number) * base ** POWER_OF_PREFIX[prefix])


@dataclass(frozen=True)
class ModelConfig:
    """`model:` what the run starts from, and the form that its weights are kept in."""

    name: str
    revision: str | None = None
    adapter: str | None = None
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    quantize: Literal["auto", "nf4", "none"] = "auto"
    fp8: bool = False
    add_tokens: tuple[str, ...] = ()
    train_vision: bool = False


@dataclass(frozen=True)
class BaseOfAdapter(ModelConfig):
    """A `model` whose name the user left out, so that it was taken from `model.adapter`."""


@dataclass(frozen=True)
class LoraConfig:
    """`lora:` the size of the adapters, and the layers that get one."""

    rank: Count = 16
    alpha: Positive = 32
    dropout: Dropout = 0.0
    targets: Literal["all"] | tuple[str, ...] = "all"
    also_train: tuple[str, ...] = ()
    rslora: bool = False
    dora: bool = False


@dataclass(frozen=True)
class Source:
    """One place that rows come from, and how much of it is trained on."""

    path: str  # a file, a folder, a glob, or a data set on the hub
    subset: str | None = None
    split: str | None = None
    limit: Count | None = None  # rows
    revision: str | None = None
    repeat: Repeat = 1
    # Its own mapping, in place of the section's.
    prompt: str | None = None
    response: str | None = None
    reasoning: str | None = None
    text: str | None = None
    messages: str | None = None
    system: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    label: str | None = None

    @property
    def mapping(self) -> dict[str, str | None]:
        """The keys of `data:` that it replaces. Those of the row's shape go together, and the others go alone."""
        shape = {key: getattr(self, key) for key in SHAPE_KEYS}
        mapping = shape if any(value is not None for value in shape.values()) else {}
        for key in ("system", "label"):
            if getattr(self, key) is not None:
                mapping[key] = getattr(self, key)
        return mapping


Sources = str | tuple[Source, ...]


def as_sources(sources: Sources, directory: Path = Path()) -> tuple[Source, ...]:
    """`a.csv,b.csv` is two, unless a file in `directory` has that name."""
    if not isinstance(sources, str):
        return sources
    name = os.path.expanduser(sources)
    if "," not in name or os.path.exists(directory / name) or glob.glob(name, root_dir=directory, recursive=True):
        return (Source(sources),)
    return tuple(Source(path.strip()) for path in sources.split(",") if path.strip()) or (Source(sources),)


@dataclass(frozen=True)
class DataConfig:
    """`data:` where the rows are, and how a row becomes an example."""

    train: Sources
    eval: Fraction | Sources | None = None
    prompt: str | None = None
    response: str | None = None
    reasoning: str | None = None
    text: str | None = None
    system: str | None = None
    weight: str | None = None
    chat_template: Literal["auto", "none", "chatml"] | str = "auto"
    supervise: Literal["answers", "last_answer", "all"] = "answers"
    max_length: Auto | Length = "auto"
    too_long: Literal["truncate", "drop", "error"] = "drop"
    bad_rows: Literal["error", "skip"] = "error"
    messages: str | None = None
    ignore_keys: tuple[str, ...] = ()
    template_vars: Variables = field(default_factory=dict)
    earlier_reasoning: Literal["train", "drop"] = "train"
    chosen: str | None = None
    rejected: str | None = None
    label: str | None = None
    encoding: Literal["auto"] | str = "auto"
    images: str | None = None
    max_image_tokens: Auto | Count = "auto"

    def __post_init__(self) -> None:
        if (self.chosen is None) != (self.rejected is None):
            raise UserError("only one of data.chosen and data.rejected is set. Set both, or neither.")
        for key in ("response", "text", "label") if self.chosen is not None else ():
            if getattr(self, key) is not None:
                raise UserError(f"data.chosen and data.rejected are a row's answers, and data.{key} is set. Remove it.")
        if self.reasoning is not None and self.response is None:
            raise UserError("data.reasoning goes before an answer. Set data.response too.")
        for key in ("prompt", "response") if self.text is not None else ():
            if getattr(self, key) is not None:
                raise UserError(f"data.text and data.{key} are both set, and a row is one or the other. Remove one.")
        if self.messages is not None and (self.prompt is not None or self.text is not None):
            raise UserError("data.messages names a whole chat, and data.prompt or data.text is set too. Remove one.")
        try:
            "".encode("utf-8" if self.encoding == "auto" else self.encoding)
        except (LookupError, ValueError):
            raise UserError(
                f"data.encoding is {self.encoding}, which Python does not know. Try utf-8 or cp1252."
            ) from None
        for sources in (self.train, self.eval):
            for source in sources if isinstance(sources, tuple) else ():
                self.of_source(source)  # which checks its mapping likewise

    @property
    def planned_length(self) -> int:
        """Of the longest example, where there is no data to tell."""
        return USUAL_LENGTH if self.max_length == "auto" else self.max_length

    def of_source(self, source: Source) -> Self:
        """How one source's rows become examples: these settings with its mapping, and with no list of sources."""
        changes: dict[str, Any] = source.mapping
        try:
            return replace(self, train=(), eval=None, **changes)
        except UserError as error:
            raise UserError(f"in the mapping of {source.path}, {str(error).replace('data.', '')}") from None

    def mappings_to_borrow(self) -> list[tuple[str, Self]]:
        """Those of the training sources, each with its path, for a file that has none: it takes the first that fits.

        Any file fits one that names no column, so those come last.
        """
        if any(getattr(self, key) is not None for key in SHAPE_KEYS):
            return []
        sources = sorted(as_sources(self.train), key=lambda one: one.mapping.keys().isdisjoint(SHAPE_KEYS))
        return [(one.path, self.of_source(one)) for one in sources if one.mapping]

    def shared_mapping(self) -> Self | None:
        """These settings with the mapping that every training source has, or None if theirs differ."""
        sources = as_sources(self.train)
        if any(self.of_source(source) != self.of_source(sources[0]) for source in sources):
            return None
        changes: dict[str, Any] = sources[0].mapping if sources else {}
        return replace(self, **changes)


@dataclass(frozen=True)
class DataWithContext(DataConfig):
    """`data`, and distill.context, which is filled from a row's columns as data.system is."""

    context: str | None = None


@dataclass(frozen=True)
class TrainConfig:
    """`train:` the updates, what happens between them, and how they are laid out on the hardware."""

    objective: Literal["sft", "dpo", "orpo", "simpo", "kto", "grpo", "distill", "reward"] = field(
        default="sft", kw_only=True
    )
    method: Literal["lora", "full"] = "lora"
    batch_size: Count = 8
    epochs: Positive = 1
    steps: Count | None = None
    lr: Auto | Positive = "auto"
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_ratio: Ratio = 0.03
    warmup_steps: Natural | None = None
    optimizer: Literal["adamw", "adamw8bit", "sgd"] = "adamw"
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = 1.0
    shuffle: bool = True
    seed: Seed = 0
    eval_every: Count | None = None
    samples: Natural = 0
    report_to: tuple[str, ...] = ()
    save_every: Count | Time | None = "30min"
    keep: Count = 2
    max_time: Time | None = None
    # How the run is laid out. These change its speed and memory, and never its maths.
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    devices: Count | Literal["all"] = 1
    context_parallel: Count = 1
    shard: Literal["auto", "none", "all"] = "auto"
    offload: Literal["auto", "none", "activations", "all"] = "auto"
    micro_tokens: Auto | Count = "auto"
    recompute: Literal["auto", "none", "all"] = "auto"
    memory: Auto | Size = "auto"
    share_prefix: bool = True
    kernels: Literal["auto", "triton", "plain"] = "auto"
    compile: bool = False
    debug: bool = False

    def __post_init__(self) -> None:
        for name in self.report_to:
            if name not in TRACKER_NAMES:
                raise UserError(f"train.report_to has {name}. {suggest(name, TRACKER_NAMES)}")
        if self.offload == "all" and self.shard == "none":
            raise UserError(
                "train.offload is all, which keeps shards on the host, and train.shard is none. Remove one."
            )
        if self.offload == "activations" and self.recompute == "none":
            raise UserError(
                "train.offload is activations, which moves the inputs of recomputed blocks, "
                "and train.recompute is none. Remove one."
            )
        if self.debug and (self.compile or self.kernels == "triton"):
            raise UserError(
                "train.debug runs the reference code, and train.compile or train.kernels asks for kernels. Remove one."
            )
        if self.compile and self.kernels != "auto":
            raise UserError(
                f"train.compile makes kernels of its own, and train.kernels asks for {self.kernels}. Remove one."
            )
        if self.objective == "kto" and self.batch_size == 1:
            raise UserError(
                "train.batch_size is 1, and KTO's baseline gives each prompt another row's answer. Set it to 4 or "
                "more: it is train.micro_tokens that bounds the memory."
            )

    @property
    def peak_lr(self) -> float:
        return AUTO_LR[self.objective][self.method] if self.lr == "auto" else self.lr


@dataclass(frozen=True)
class EvalConfig:
    """`eval:` how the model's own answers are judged, and what is done about the best evaluation."""

    metrics: tuple[str, ...] = ()
    max_tokens: Auto | Count = "auto"
    best: str | None = None
    patience: Count | None = None
    labels: Auto | tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.labels, tuple):
            return
        names = {label.strip() for label in self.labels} - {""}
        if len(names) < len(self.labels):
            raise UserError("eval.labels has a label twice, or an empty one. List each once.")
        if not 2 <= len(names) <= MOST_LABELS:
            raise UserError(f"eval.labels has {counted(len(names), 'label')}. List from 2 to {MOST_LABELS:,}.")


@dataclass(frozen=True)
class Config:
    """All of a run's settings. Each section checks its own, and this checks those that cross sections."""

    model: ModelConfig
    data: DataConfig
    output: str
    lora: LoraConfig = field(default_factory=LoraConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    preference: PreferenceConfig = field(default_factory=PreferenceConfig)
    grpo: GrpoConfig = field(default_factory=GrpoConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)

    def __post_init__(self) -> None:
        if self.train.method == "full" and self.model.quantize == "nf4":
            raise UserError(
                "model.quantize is nf4 and train.method is full, but 4-bit weights cannot be trained. "
                "Set model.quantize=none, or train.method=lora."
            )
        if self.train.method == "full" and self.model.adapter is not None:
            raise UserError(
                "model.adapter is set and train.method is full, which trains no adapter. "
                "Set train.method=lora, or merge the adapter and name the result in model.name."
            )
        for key in ("eval_every", "samples"):
            if getattr(self.train, key) and self.data.eval is None:
                raise UserError(f"train.{key} needs held-out data. Set data.eval, or remove train.{key}.")
        if self.grpo.updates > 1 and self.lora.dropout:
            raise UserError(
                "grpo.updates compares each pass with the one that sampled, and lora.dropout would pass for a change "
                "of the model. Set lora.dropout=0, or grpo.updates=1."
            )
        if self.grpo.is_agent and self.eval.labels:
            raise UserError("eval.labels are scored with no turn played, and grpo has tools. Remove eval.labels.")
        if self.train.objective == "reward" and (self.train.samples or self.eval.metrics or self.eval.labels):
            raise UserError(
                "train.objective is reward, and a reward model writes no answers. "
                "Remove train.samples, eval.metrics and eval.labels."
            )

    @property
    def objective(self) -> str:
        """train.objective, with the two kinds of distillation told apart, since they read rows in two ways."""
        is_on_policy = self.train.objective == "distill" and self.distill.on_policy
        return "on-policy distill" if is_on_policy else self.train.objective

    @property
    def sampled(self) -> GrpoConfig | None:
        """What each step samples for a prompt, if it samples."""
        if self.objective == "on-policy distill":
            return GrpoConfig(samples=1, max_tokens=self.distill.max_tokens, temperature=self.distill.temperature)
        return self.grpo if self.objective == "grpo" else None

    @property
    def data_to_train_on(self) -> DataConfig:
        if self.train.objective != "distill" or self.distill.context is None:
            return self.data
        return DataWithContext(**vars(self.data), context=self.distill.context)

    def with_labels(self, labels: tuple[str, ...] | None) -> Self:
        return replace(self, eval=replace(self.eval, labels=labels))

    def check_eval(self) -> None:
        """For training. `minitune eval` may be given its data later."""
        for key in ("metrics", "best", "patience"):
            if getattr(self.eval, key) and self.data.eval is None:
                raise UserError(f"eval.{key} needs held-out data. Set data.eval, or remove eval.{key}.")

    def warn_of_unused_keys(self) -> None:
        if self.train.method == "full" and self.lora != LoraConfig():
            logger.warning("train.method is full, so every weight is trained and the lora settings do not apply.")
        objective = self.train.objective
        if objective != "grpo" and self.grpo != GrpoConfig():
            logger.warning(f"train.objective is {objective}, so the grpo settings do not apply.")
        if objective != "distill" and self.distill != DistillConfig():
            logger.warning(f"train.objective is {objective}, so the distill settings do not apply.")
        for key in self.preference.unused_by(objective):
            unless = " unless preference.loss is robust" if (objective, key) == ("dpo", "label_smoothing") else ""
            logger.warning(f"train.objective is {objective}, so preference.{key} does not apply{unless}.")
