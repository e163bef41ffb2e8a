"""The user's own functions, such as rewards and tools. A config names each as file.py:function, or Python passes it."""

import asyncio
import importlib.util
import json
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from minitune.errors import UserError, first_line, suggest

IN_PYTHON = "python"  # what a config has in place of the file, for a function that a program passed in

Function = Callable[..., Any]
Passed = dict[str, dict[str, Function]]  # by the key, and then by what the config calls each


class UserCode:
    """It runs each file once, so a reward and a tool from one file share its variables."""

    def __init__(self, passed: Passed | None = None) -> None:
        self.passed = passed or {}
        self.modules: dict[Path, ModuleType] = {}

    def find(self, key: str, setting: str) -> Function:
        """`setting` is a value of `key`."""
        file, _, name = setting.rpartition(":")
        if setting in self.passed.get(key, ()):
            return self.passed[key][setting]
        if file == IN_PYTHON:
            raise UserError(f"{key}: {name} was a function in a program. Pass it again, or name it as file.py:{name}.")
        if not file.endswith(".py"):
            raise UserError(f"{key} has {setting}. Name a file and what it defines, as in mine.py:search.")

        path = Path(file).expanduser()
        if path.resolve() not in self.modules:
            self.modules[path.resolve()] = _run_file(key, path)
        defined = vars(self.modules[path.resolve()])
        functions: dict[str, Function] = {its_name: value for its_name, value in defined.items() if callable(value)}
        if name not in functions:
            choices = suggest(name, functions) if functions else "Define it there."
            raise UserError(f"{key}: {file} has no function {name}. {choices}")
        return functions[name]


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
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: {path} raised {described(error)}. Mend it.") from error
    return module


def described(error: BaseException) -> str:
    """With its innermost place that is outside the libraries."""
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]) + os.sep)
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place} ({first_line(error)})"


# Functions as settings, which are text.


def name_of(function: Function) -> str:
    inner = getattr(function, "func", function)  # inside a `partial`
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


def as_settings(given: Any) -> tuple[list[str], dict[str, Function]]:
    """Names and functions, or one alone -> what a config calls each, and the functions by that."""
    listed = given if isinstance(given, list | tuple) else [given]
    names = [one.rpartition(":")[2] for one in listed if isinstance(one, str)]
    settings = []
    for one in listed:
        if not callable(one):
            settings.append(str(one))
            continue
        name = name_of(one)
        names.append(name)
        number = f"_{names.count(name)}" if names.count(name) > 1 else ""  # as two lambdas need
        settings.append(f"{IN_PYTHON}:{name}{number}")
    return settings, {setting: one for setting, one in zip(settings, listed, strict=True) if callable(one)}


def without_functions(config: Any, keys: Iterable[str]) -> tuple[Any, Passed]:
    """If `config` is a dict, each function under these keys is replaced by a name."""
    passed: Passed = {}
    for key in keys if isinstance(config, Mapping) else ():
        section_name, name = key.split(".")
        section = config.get(section_name)
        given = section.get(name) if isinstance(section, Mapping) else config.get(key)
        names, passed[key] = as_settings(given)
        if passed[key]:
            value = names[0] if callable(given) else names
            change = {section_name: {**section, name: value}} if isinstance(section, Mapping) else {key: value}
            config = {**config, **change}
    return config, passed


def as_overrides(arguments: Mapping[str, Any]) -> tuple[list[str], Passed]:
    """What a program has passed for each key, or None -> a `key=value` for each, and the functions."""
    overrides = []
    passed: Passed = {}
    for key, given in arguments.items():
        if given is not None:
            names, passed[key] = as_settings(given)
            overrides.append(f"{key}={json.dumps(names if isinstance(given, list | tuple) else names[0])}")
    return overrides, passed


# Async functions.


def start_async(awaitable: Awaitable[Any]) -> Future[Any]:
    async def outcome() -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # which would stop the loop, and leave us waiting
            raise RuntimeError(f"it called exit({error.code!r})").with_traceback(error.__traceback__) from None

    return asyncio.run_coroutine_threadsafe(outcome(), _event_loop())


def is_loop_blocked(seconds: float) -> bool:
    has_run = threading.Event()
    _event_loop().call_soon_threadsafe(has_run.set)
    return not has_run.wait(seconds)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a semaphore or a client belongs to the loop that first used it.

    It has a thread of its own, since a notebook's has a loop running.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
