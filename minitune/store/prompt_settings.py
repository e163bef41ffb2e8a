"""`minitune.json`: the data settings that shaped a model's prompts, which stay with it when it leaves its run.

`generate` and `eval` read the file, and training never does. It comes with downloaded models, so it is checked.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from minitune.config import DataConfig, as_sources
from minitune.config.parsing import parse_override
from minitune.config.reader import set_value
from minitune.config.schema import VARIABLES_KEY, typed_value
from minitune.config.settings import SHAPE_KEYS, EvalConfig, Sources
from minitune.data.files.readers import read_records
from minitune.data.files.record import column_spellings, folded, peek_records
from minitune.data.files.sources import find_files
from minitune.data.notes import Notes
from minitune.data.questions import PromptFormat
from minitune.data.rows.reader import RowReader
from minitune.data.templates.reasoning import SWITCHES
from minitune.errors import UserError, logger
from minitune.io.atomic import write_json
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.store import migrate

FILE = "minitune.json"
FORMAT = 1
MOST_BYTES = 16 * 2**20
# A row is read in one of these ways.
MAPPINGS = (("prompt", "response", "reasoning"), ("prompt", "chosen", "rejected"), ("text",), ("messages",))
# None of them is a path, so the file neither tells of this machine nor makes another read its own files.
KEYS: tuple[str, ...] = (
    *SHAPE_KEYS,
    "system",
    "template_vars",
    "ignore_keys",
    "supervise",
    "max_length",
    "chat_template",
)
KEYS += ("earlier_reasoning", "images", "max_image_tokens")


def write_prompt_settings(
    folder: Path,
    data: DataConfig,
    prompts: PromptFormat | None,
    card: str | None = None,
    weights: dict[str, Any] | None = None,
    labels: object = None,
) -> None:
    """Only the settings that are not the defaults.

    `card` is the hash of an export's README.md, and `weights` has the checksums of a run's result.
    `labels` is eval.labels, which is kept if it is a list.
    """
    defaults = DataConfig(train=())
    values = {key: getattr(data, key) for key in KEYS if getattr(data, key) != getattr(defaults, key)}
    if data.chat_template != "none":  # a template's file is saved with the tokenizer
        values.pop("chat_template", None)
    about: dict[str, Any] = {"format": FORMAT, "data": values, "prompts": prompts, "card": card}
    if isinstance(labels, tuple):
        about["labels"] = labels
    write_json(folder / FILE, about | {"weights": weights})


@dataclass(frozen=True)
class PromptSettings:
    """The data settings for using a model: those that it remembers, under those that the user gives."""

    data: DataConfig
    prompts: PromptFormat | None
    remembered: tuple[str, ...]  # the keys that came from the file
    labels: tuple[str, ...] | None  # a classifier's

    @classmethod
    def of(cls, model: ModelFiles, overrides: Sequence[str]) -> Self:
        """`overrides` are the user's `data.key=value`."""
        path = model.find(FILE)
        stored, prompts, labels = _read(path) if path else ({}, None, None)
        typed = {VARIABLES_KEY: stored["template_vars"]} if "template_vars" in stored else {}  # one may be set alone
        for setting in map(parse_override, overrides):
            set_value(typed, setting.key, setting.raw)
        given = {key.removeprefix("data."): value for key, value in typed.items()}
        if given.get("template_vars") == stored.get("template_vars"):
            given.pop("template_vars", None)

        unwanted = _unwanted(given)
        kept = {key: value for key, value in stored.items() if key not in unwanted}
        if kept:
            keys = ", ".join(f"data.{key}" for key in kept)
            logger.info(f"Using {keys} as in training, from {path}. Add data.KEY=... to change one.")
        if any(given[key] != stored.get(key) for key in given.keys() & SHAPE_KEYS):
            prompts = None  # those were another mapping's columns
        values: dict[str, Any] = {"train": ()} | kept | given
        return cls(DataConfig(**values), prompts, tuple(kept), labels)

    def has_only_prompts(self, data: DataConfig) -> bool:
        """Whether it remembers a mapping with no answer in it, as GRPO's may be."""
        return "prompt" in self.remembered and data.prompt is not None and data.response is None

    def for_scoring(self, data: DataConfig) -> DataConfig:
        """A file with none of training's columns is read by its own shape, as it would be for any other model."""
        sources = data.eval if isinstance(data.eval, str | tuple) else data.train
        is_users_mapping = any(getattr(data, key) is not None and key not in self.remembered for key in SHAPE_KEYS)
        if not sources or self.prompts is None or not self.remembered or is_users_mapping:
            return data
        trained_on = set(self.prompts["columns"])
        columns = _columns_of(sources, trained_on)
        if not columns or columns & trained_on:
            return data

        unfit = [key for key in self.remembered if key in SHAPE_KEYS]
        if "system" in self.remembered:
            has_columns = any(f"{{{column}}}" in folded(data.system or "") for column in trained_on)
            if has_columns or columns == {"text"}:  # plain text has no system turn
                unfit.append("system")
        if unfit:
            keys = ", ".join(f"data.{key}" for key in unfit)
            logger.warning(f"The data has none of the columns that training used, so it is read without {keys}.")
        cleared: dict[str, Any] = dict.fromkeys(unfit)
        return replace(data, **cleared)


def _unwanted(given: dict[str, Any]) -> set[str]:
    """The keys that the user set, and those that cannot stand beside them."""
    unwanted = set(given)
    for key in SHAPE_KEYS:
        if given.get(key) is not None:
            beside = {other for mapping in MAPPINGS if key in mapping for other in mapping}
            unwanted.update(set(SHAPE_KEYS) - beside)
    if any(key in given and given[key] is None for key in ("prompt", "response")):
        unwanted.update(*MAPPINGS[:2])
    return unwanted


def _columns_of(sources: Sources, wanted: set[str]) -> set[str]:
    """The folded names of the first file's columns."""
    file = find_files("data.eval", as_sources(sources)[0])[0]
    usable = RowReader(DataConfig(train=()), None, "answers").usable_columns
    records = read_records(file, wanted | usable, Notes())
    return set(column_spellings(peek_records(records)[0]))


def _read(path: Path) -> tuple[dict[str, Any], PromptFormat | None, tuple[str, ...] | None]:
    """The settings, the prompts' format, and the labels."""
    if path.stat().st_size > MOST_BYTES:
        raise UserError(f"{path}: it is larger than {MOST_BYTES // 2**20} MiB. Delete the file.")
    try:
        about = read_json(path)
        json.dumps(about, ensure_ascii=False).encode()  # refuses half a surrogate pair, as a tokenizer would
    except (RecursionError, ValueError):
        raise UserError(f"{path}: it is nested too deeply, or is not text. Mend the file, or delete it.") from None
    if isinstance(about.get("format"), int) and about["format"] > FORMAT:
        raise UserError(f"{path}: this file is in a later format. Upgrade minitune, or delete the file.")

    stored = about.get("data")
    prompts = about.get("prompts")
    try:
        if about.get("format") != FORMAT or not isinstance(stored, dict) or not _is_prompt_format(prompts):
            raise UserError("format, data or prompts is missing or malformed.")
        values = {key: _checked(key, value) for key, value in stored.items()}
        DataConfig(train=(), **values)
        labels = typed_value("eval.labels", about.get("labels"))
        EvalConfig(labels=labels)
    except UserError as error:
        raise UserError(f"{path}: {error} Mend the file, or delete it.") from None
    if about.get("legacy") is True:
        values |= migrate.format_1_braces(values, prompts)
    return values, prompts, labels


def _checked(key: str, value: Any) -> Any:
    if key not in KEYS:
        raise UserError(f"{key!r} is not a setting that a model may bring.")
    if key == "chat_template" and value != "none":
        raise UserError("chat_template can only be none here.")
    is_number = isinstance(value, int | float)
    return typed_value(f"data.{key}", str(value) if is_number else value)  # as if it were typed


def _is_prompt_format(prompts: Any) -> bool:
    if not isinstance(prompts, dict):
        return prompts is None
    columns = prompts.get("columns")
    has_names = isinstance(columns, list) and all(isinstance(name, str) for name in columns)
    switches = prompts.get("switches", {})
    has_switches = isinstance(switches, dict) and switches.keys() <= set(SWITCHES)
    return has_names and has_switches and isinstance(prompts.get("keeps_space"), bool)
