"""A fused form stands in for its reference only while nobody has changed the reference.

Three things count as a change: an edit in the file, an assignment such as `LoRA.forward = mine`, and a hook. The first
shows in a checksum of the function's syntax tree, so comments, docstrings and layout are free to change.
"""

import ast
import inspect
import sys
import textwrap
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import CodeType, ModuleType
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.nn.modules import module as torch_module

Function = TypeVar("Function", bound=Callable[..., Any])
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
OWN_HOOKS = attrgetter(*HOOK_TABLES)
GLOBAL_HOOKS = attrgetter(*(f"_global{table}" for table in HOOK_TABLES))


class Reference(NamedTuple):
    """One of the functions that define an op."""

    module: ModuleType
    find: Callable[[ModuleType], Any]  # whatever has its name in that module now
    code: CodeType  # as it was imported
    matches_checksum: bool


REFERENCES: dict[str, list[Reference]] = defaultdict(list)  # by op


def reference(op: str, checksum: str) -> Callable[[Function], Function]:
    """Marks a function as a part of an op's definition. If you change its fused form to match, update `checksum`."""

    def register(function: Function) -> Function:
        module = sys.modules[function.__module__]
        matches = checksum_of(function) == checksum
        REFERENCES[op].append(Reference(module, attrgetter(function.__qualname__), function.__code__, matches))
        return function

    return register


def checksum_of(function: Callable[..., Any]) -> str:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    statements = definition.body[1:] if ast.get_docstring(definition) else definition.body
    text = "\n".join(ast.unparse(node) for node in (definition.args, *statements))
    return f"{zlib.crc32(text.encode()):08x}"


def is_edited(op: str) -> bool:
    """It is asked at every call, so an assignment takes effect whenever it is made."""
    for module, find, code, matches_checksum in REFERENCES[op]:
        if not matches_checksum or getattr(find(module), "__code__", None) is not code:
            return True
    return False


def edited_ops() -> list[str]:
    return sorted(filter(is_edited, REFERENCES))


def is_hooked(modules: Sequence[nn.Module]) -> bool:
    """Whether calling one of them would run anything but its class's `forward`."""
    has_own_forward = ["forward" in module.__dict__ for module in modules]
    return any(has_own_forward) or any(map(any, map(OWN_HOOKS, modules))) or any(GLOBAL_HOOKS(torch_module))


def is_stock(modules: Sequence[nn.Module], kind: type[nn.Module], op: str) -> bool:
    """Whether they compute just what the fused form of `op` does. A subclass of `kind` may do anything."""
    return set(map(type, modules)) <= {kind} and not is_edited(op) and not is_hooked(modules)
