"""Patches: functions and classes that a fork has put in place of ours while running, as in `LoRA.forward = mine`.

Each rank is a fresh process, so they are sent along.
"""

import importlib
import inspect
import sys
from dataclasses import dataclass
from functools import partial, partialmethod
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from minitune.errors import UserError
from minitune.models.forks import is_ours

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
    for module_name, module in _modules().items():
        for name, value in vars(module).items():
            if _is_foreign(value):
                _refuse_if_unseen(module_name, name, value)
                patches.append(Patch(module_name, None, name, _under_its_own_name(value)))
            elif inspect.isclass(value) and value.__module__ == module_name:
                for attribute, member in vars(value).items():
                    if _is_foreign(member) or _is_added_to_a_layer(value, attribute, member):
                        patches.append(Patch(module_name, name, attribute, _under_its_own_name(member)))
    return patches


def find_constants() -> list[Patch]:
    """Such as `nf4.LEVELS`. A changed one cannot be told from ours, so a rank is sent them all."""
    constants = []
    for module_name, module in _modules().items():
        for name, value in vars(module).items():
            if name.isupper() and isinstance(value, int | float | str | tuple):
                constants.append(Patch(module_name, None, name, value))
    return constants


def _modules() -> dict[str, ModuleType]:
    loaded = dict(sys.modules)
    return {name: module for name, module in loaded.items() if name == "minitune" or name.startswith(PATCHABLE)}


def _refuse_if_unseen(module_name: str, name: str, value: object) -> None:
    """`from module import name` makes a second name, which an assignment to the first does not reach."""
    unreached = []
    for other_name, other in _modules().items():
        theirs = vars(other).get(name, value)
        if theirs is not value and module_name in ("minitune", getattr(theirs, "__module__", None)):
            unreached.append(f"{other_name}.{name}")
    if unreached:
        raise UserError(
            f"{module_name}.{name} has been replaced, but that has no effect where it was imported before: "
            f"{', '.join(unreached)}. Assign to those too. For a class, assign to its methods instead."
        )


def _is_foreign(value: object) -> bool:
    if isinstance(value, partial | partialmethod):
        return True
    if inspect.isclass(value):
        homes = [value.__module__]
    elif inspect.isfunction(value):  # a decorator may be ours and the function a fork's, or the other way round
        functions = [value, inspect.unwrap(value)]
        homes = [function.__globals__["__name__"] for function in functions if inspect.isfunction(function)]
    else:
        return False
    return any(home.partition(".")[0] not in OURS and not home.startswith("namedtuple_") for home in homes)


def _is_added_to_a_layer(owner: type, attribute: str, member: object) -> bool:
    """Our layers' classes hold nothing but our own methods and properties."""
    if not issubclass(owner, nn.Module) or attribute.startswith("__"):
        return False
    function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    return not inspect.isfunction(function) or _is_foreign(function)


def _under_its_own_name(value: Any) -> Any:
    """`functools.wraps` gives a patch our function's name, and pickle would send a rank that name alone."""
    if not inspect.isfunction(value) or not is_ours(value):
        return value
    copy = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, value.__closure__)
    copy.__kwdefaults__ = value.__kwdefaults__
    return copy
