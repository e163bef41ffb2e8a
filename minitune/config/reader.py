"""A YAML file and `key=value` overrides -> a checked `Config`, in three stages.

    parsing.py      the file and the overrides -> dotted keys, whose values are still text
    schema.py       each value -> the type that its key's annotation asks for
    settings.py     each section checks that its settings fit together

YAML's own guesses at types are never used: to YAML 1.1, `2e-4` is text and the commit `0123456` is an
octal number. Values stay text until the key's annotation says what they must be.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from minitune.config.parsing import Setting, parse_override, parse_yaml
from minitune.config.row_forms import check_mappings
from minitune.config.schema import KEYS, SECTIONS, VARIABLES_KEY, Raw, typed_value
from minitune.config.settings import Config
from minitune.errors import UserError
from minitune.io.files import read_text

__all__ = ["KEYS", "config_as_yaml", "read_config", "set_value"]

REQUIRED = {"model.name": "a hub id or a folder", "data.train": "a file, a folder or a hub data set"}
NEED_HELD_OUT = ("eval.metrics", "eval.max_tokens", "eval.best", "eval.patience")
MOST_PROBLEMS = 50
SAMPLE_PATH = re.compile(r"^(?P<key>  \w+: |    - )configs/(?P<path>\S+)$", re.MULTILINE)  # in a recipe


def read_config(
    origin: Path | Mapping[str, Any] | None, overrides: Sequence[str] = (), needs_data: bool = True
) -> Config:
    """`origin` is a YAML file, a recipe's name, or what such a file would hold."""
    settings: dict[str, Setting] = {}
    if origin:
        text, name = _yaml_of(origin)
        settings = parse_yaml(text, name)
    for override in overrides:
        setting = parse_override(override)
        if setting.key == "data.eval" and setting.raw is None:  # the file's scorers go with the data that they judge
            settings = {key: one for key, one in settings.items() if not (key in NEED_HELD_OUT and one.where)}
        settings[setting.key] = setting

    values: dict[str, Any] = {"output": _default_output(origin)}
    if not needs_data:
        values["data.train"] = ()
    problems = []  # a config from another trainer has many, and one run should show them all
    for key, setting in settings.items():
        try:
            set_value(values, key, setting.raw)
        except UserError as error:
            problems.append(f"{setting.where}{error}")
        if len(problems) == MOST_PROBLEMS:
            break
    if problems:
        raise UserError("\n".join(problems))

    if values.get("model.adapter"):  # its base is filled in by minitune/store/earlier.py
        values.setdefault("model.name", "")
    if values.get("train.objective") == "grpo" and "grpo.max_tokens" in values:
        values.setdefault("eval.max_tokens", values["grpo.max_tokens"])
    for key, example in REQUIRED.items():
        if key not in values:
            raise UserError(f"{key} is not set. Set it to {example}, in the config or as {key}=...")
    config = _build_config(values)
    if needs_data:
        check_mappings(config.data, config.objective)
    return config


def set_value(values: dict[str, Any], key: str, raw: Raw) -> None:
    if key.startswith(f"{VARIABLES_KEY}."):  # one variable, beside any that are set already
        name = key.removeprefix(f"{VARIABLES_KEY}.")
        values[VARIABLES_KEY] = values.get(VARIABLES_KEY, {}) | {name: raw}
    else:
        values[key] = typed_value(key, raw)


def config_as_yaml(config: Config) -> str:
    """Every setting, as `read_config` reads it back. A source has only the keys that it sets."""
    settings = asdict(config)
    for part in ("train", "eval"):
        sources = settings["data"][part]
        if isinstance(sources, tuple):
            settings["data"][part] = [{k: v for k, v in one.items() if v is not None} for one in sources]
    if not config.data.train:  # as under a program's own loop
        del settings["data"]["train"]
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _build_config(values: dict[str, Any]) -> Config:
    sections = {}
    for section, section_class in SECTIONS.items():
        prefix = f"{section}."
        fields = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        sections[section] = section_class(**fields)
    return Config(output=values["output"], **sections)


def _default_output(origin: Path | Mapping[str, Any] | None) -> str:
    if not isinstance(origin, Path):
        return "runs/run"
    stem = re.sub(r"[.](ya?ml|json)$", "", origin.name)
    return f"runs/{stem}"


def _yaml_of(origin: Path | Mapping[str, Any]) -> tuple[str, str]:
    """YAML, and what to call it in messages."""
    if not isinstance(origin, Path):
        try:
            plain = json.loads(json.dumps(origin, default=str))  # a Path among the values becomes text
            return yaml.safe_dump(plain, sort_keys=False), "the config"
        except (RecursionError, ValueError):
            raise UserError("the config nests too deep, or holds itself. Pass a dict of sections.") from None
    recipe = _find_recipe(origin)
    if recipe is None:
        return read_text(origin), str(origin)
    return _read_recipe(recipe), str(recipe)


def _find_recipe(name: Path) -> Path | None:
    """The recipe that `quickstart` or `configs/quickstart.yaml` stands for, unless the user has such a file."""
    if name.is_file():
        return None
    package = Path(__file__).parents[1]
    folder = package / "configs"  # the wheel has the recipes inside the package, and a checkout beside it
    if not folder.is_dir():
        folder = package.parent / "configs"
    recipe = folder / f"{name.name.removesuffix('.yaml')}.yaml"
    if name.as_posix() in (recipe.stem, f"configs/{recipe.name}") and recipe.is_file():
        return recipe
    return None


def _read_recipe(recipe: Path) -> str:
    """With whole paths to its sample data, so that it runs from any folder."""

    def with_whole_path(match: re.Match[str]) -> str:
        path = recipe.parent / match["path"]
        return match["key"] + json.dumps(str(path))

    return SAMPLE_PATH.sub(with_whole_path, read_text(recipe))
