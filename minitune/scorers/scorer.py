"""A scorer judges answers that the model wrote. It is called as TRL calls a reward, so one function serves as both.

def has_no_digits(completions, **columns):
    return [not any(c.isdigit() for c in completion[0]["content"]) for completion in completions]
"""

import asyncio
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from minitune.errors import RunError, UserError, counted, first_line, suggest
from minitune.scorers.builtin import BUILT_IN, Scores

IN_PYTHON = "python"  # what a config has in place of the file, for a function that a program passed in
ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "expected", "trainer_state", "log_extra", "log_metric")
TAKEN_NAMES = ("loss", "perplexity", "accuracy", "token_accuracy", "balance_loss", "intervals")
REWARD = "reward"  # the weighted sum of grpo.rewards

Function = Callable[..., Any]


class ScorerError(RunError):
    """A scorer raised, or returned something other than a score for each answer."""


@dataclass(frozen=True)
class Scorer:
    """A function, and the name that its scores go by."""

    name: str
    function: Function

    def check_arguments(self, columns: Collection[str]) -> None:
        """Before any answer is written."""
        for parameter in inspect.signature(self.function).parameters.values():
            is_needed = parameter.default is parameter.empty
            is_one = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_one and is_needed and parameter.name not in (*ALWAYS_GIVEN, *columns):
                raise UserError(
                    f"the scorer {self.name} takes `{parameter.name}`, which is no column of the data. "
                    f"{suggest(parameter.name, [*ALWAYS_GIVEN[:4], *columns])}"
                )

    def __call__(
        self, lists: Mapping[str, list[Any]], sources: Sequence[str], step: int, max_steps: int = 0
    ) -> dict[str, Scores]:
        """Its scores under its name, and any that it logs under NAME.PART. `lists` have an entry for each source."""
        logged: dict[str, Scores] = {}

        def log_extra(part: str, values: Sequence[Any]) -> None:
            if len(values) == len(sources) and all(value is None or _is_finite(value) for value in values):
                logged[f"{self.name}.{part}"] = [None if value is None else float(value) for value in values]

        def log_metric(part: str, value: Any) -> None:
            log_extra(part, [value] + [None] * (len(sources) - 1))

        offered: dict[str, Any] = {**lists, "log_extra": log_extra, "log_metric": log_metric}
        offered["trainer_state"] = SimpleNamespace(global_step=step, max_steps=max_steps)
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        wanted = {name: value for name, value in offered.items() if takes_all or name in parameters}
        arguments = deepcopy(wanted)  # a scorer may change what it is given
        try:
            returned = self.function(**arguments)
            if inspect.iscoroutine(returned):
                with ThreadPoolExecutor(max_workers=1) as thread:  # a notebook's own thread has a loop running
                    returned = thread.submit(asyncio.run, returned).result()
        except Exception as error:
            raise ScorerError(f"the scorer {self.name} raised {_described(error)}. Mend it, and run again.") from error
        return {self.name: self._checked(returned, sources)} | logged

    def _checked(self, returned: Any, sources: Sequence[str]) -> Scores:
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(sources):
            what = counted(len(values), "value") if isinstance(values, list | tuple) else f"a {type(values).__name__}"
            raise ScorerError(
                f"the scorer {self.name} returned {what} for {counted(len(sources), 'answer')}. "
                "Return a list with a number, or None, for each of `completions`."
            )
        for source, value in zip(sources, values, strict=True):
            if value is not None and not _is_finite(value):
                raise ScorerError(
                    f"{source}: the scorer {self.name} returned {value!r:.40}. Return a finite number, or None."
                )
        return [None if value is None else float(value) for value in values]


def _name_of(function: Function) -> str:
    inner = getattr(function, "func", function)  # inside a `partial`
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


def as_settings(scorers: Any) -> tuple[list[str], dict[str, Function]]:
    """Names and functions, or one alone -> what a config calls each, and the functions by that."""
    listed = scorers if isinstance(scorers, list | tuple) else [scorers]
    settings = [f"{IN_PYTHON}:{_name_of(one)}" if callable(one) else str(one) for one in listed]
    return settings, {setting: one for setting, one in zip(settings, listed, strict=True) if callable(one)}


def without_functions(config: Any, key: str) -> tuple[Any, dict[str, Function]]:
    """A config's settings are text, so each function under this key is replaced by a name."""
    if not isinstance(config, Mapping):
        return config, {}
    section_name, name = key.split(".")
    section = config.get(section_name)
    if isinstance(section, Mapping):
        names, functions = as_settings(section.get(name))
        named = {**config, section_name: {**section, name: names}}
    else:
        names, functions = as_settings(config.get(key))
        named = {**config, key: names}
    return (named if functions else config), functions


def scorer(name: str) -> Function:
    """A built-in scorer, as a function: `scorer("number")(completions=[...], expected=[...])`."""
    if name not in BUILT_IN:
        raise UserError(f"there is no scorer {name}. {suggest(name, BUILT_IN)}")
    return BUILT_IN[name]


def find_scorers(
    key: str, settings: Sequence[str], functions: Mapping[str, Function], are_rewards: bool = False
) -> list[Scorer]:
    """`settings` are the value of `key`. This runs any file that they name."""
    modules: dict[str, ModuleType] = {}
    scorers: list[Scorer] = []
    for setting in settings:
        file, _, name = setting.rpartition(":")
        if setting in BUILT_IN or setting in functions:
            function = BUILT_IN.get(setting) or functions[setting]
        elif file == IN_PYTHON:
            raise UserError(f"{key}: {name} was a function in a program. Pass it again, or name it as file.py:{name}.")
        elif file.endswith(".py"):
            if file not in modules:
                modules[file] = _run_file(key, Path(file).expanduser())
            function = _function_in(key, modules[file], file, name)
        else:
            raise UserError(f"{key} has {setting}. {suggest(setting, BUILT_IN)} Your own is named as file.py:function.")

        if are_rewards and name in (*TAKEN_NAMES, REWARD):  # TRL's rewards must work as they are
            name = f"{name}_score"
        if name in TAKEN_NAMES or name in (other.name for other in scorers):
            raise UserError(f"{key}: another figure is called {name} already. Rename the function, or list it once.")
        scorers.append(Scorer(name, function))
    return scorers


def _run_file(key: str, path: Path) -> ModuleType:
    """As Python runs a script, it may import the files beside it."""
    if not path.is_file():
        raise UserError(f"{key}: {path}: no such file. Relative paths start at {Path.cwd()}.")
    spec = importlib.util.spec_from_file_location(f"minitune_scorers_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # an import might take stale bytecode
    except Exception as error:
        raise UserError(f"{key}: {path} raised {_described(error)}. Mend it.") from error
    return module


def _function_in(key: str, module: ModuleType, file: str, name: str) -> Function:
    functions: dict[str, Function] = {its_name: value for its_name, value in vars(module).items() if callable(value)}
    if name not in functions:
        choices = suggest(name, functions) if functions else "Define it there."
        raise UserError(f"{key}: {file} has no function {name}. {choices}")
    return functions[name]


def _described(error: Exception) -> str:
    """With its innermost place that is outside the libraries."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if not frame.filename.startswith((sys.prefix, sys.base_prefix))] or frames
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place} ({first_line(error)})"


def _is_finite(value: Any) -> bool:
    try:
        return not isinstance(value, str | bytes) and math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False
