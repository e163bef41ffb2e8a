"""Patches: functions and classes that a fork has put in place of ours while running, as in `LoRA.forward = mine`.

A patched layer never takes its fused form. And since each rank is a fresh process, patches are sent along.
"""

import importlib
import inspect
import sys
from dataclasses import dataclass
from types import FunctionType
from typing import Any

PATCHABLE = ("minitune.ops.", "minitune.layers.", "minitune.models.")
OURS = {"minitune", "torch", *sys.stdlib_module_names}  # all that those modules import


@dataclass(frozen=True)
class Patch:
    """One attribute of one of our modules, or of a class in it, and the fork's value for it."""

    module: str
    owner: str | None  # the class's name
    attribute: str
    value: Any

    def apply(self) -> None:
        module = importlib.import_module(self.module)
        setattr(getattr(module, self.owner) if self.owner else module, self.attribute, self.value)


def find_patches() -> list[Patch]:
    patches = []
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith(PATCHABLE):
            continue
        for name, value in vars(module).items():
            if _is_foreign(value):
                patches.append(Patch(module_name, None, name, _under_its_own_name(value)))
            elif inspect.isclass(value) and value.__module__ == module_name:
                for attribute, member in vars(value).items():
                    if _is_foreign(member):
                        patches.append(Patch(module_name, name, attribute, _under_its_own_name(member)))
    return patches


def _is_foreign(value: object) -> bool:
    if inspect.isclass(value):
        homes = [value.__module__]
    elif inspect.isfunction(value):  # a decorator may be ours and the function a fork's, or the other way round
        functions = [value, inspect.unwrap(value)]
        homes = [function.__globals__["__name__"] for function in functions if inspect.isfunction(function)]
    else:
        return False
    return any(home.partition(".")[0] not in OURS and not home.startswith("namedtuple_") for home in homes)


def _under_its_own_name(value: Any) -> Any:
    """`functools.wraps` gives a patch our function's name, and pickle would send a rank that name alone."""
    if not inspect.isfunction(value) or not value.__module__.startswith("minitune."):
        return value
    copy = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, value.__closure__)
    copy.__kwdefaults__ = value.__kwdefaults__
    return copy
