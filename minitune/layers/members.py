"""Looking at many modules at once, for fast paths that stand in for them.

A layer has hundreds of experts' modules, and a fast path looks at them all in every pass, so that it never misses a
change. `nn.Module` finds a parameter or a child by a Python call. These read its tables, with no call for each module.
"""

from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any

from torch import nn

TABLES = ("_parameters", "_modules", "_buffers")
HOOKS = attrgetter("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def each(modules: Sequence[Any], name: str) -> list[Any]:
    """`[getattr(module, name) for module in modules]`."""
    for table in TABLES:
        if name in getattr(modules[0], table):
            try:
                return list(map(itemgetter(name), map(attrgetter(table), modules)))
            except KeyError:  # another has it elsewhere, such as an adapter that is None
                break
    return list(map(attrgetter(name), modules))


def are_alike(objects: Sequence[Any], *names: str) -> bool:
    """Whether they have one class, and agree in these attributes."""
    return len(set(map(type, objects))) == 1 and len(set(map(attrgetter(*names), objects))) == 1


def any_hooked(modules: Sequence[nn.Module]) -> bool:
    """Whether calling one of them would run anything but its class's `forward`."""
    has_own_forward = ["forward" in module.__dict__ for module in modules]
    return any(has_own_forward) or any(map(any, map(HOOKS, modules)))
