"""Which few blocks to trace, so that each of the others has one that stands for it.

Like blocks cost alike, if their neighbours are alike too: FSDP and offloading fetch a block ahead, and the first and
the last block differ from the rest. So 32 like blocks are traced as 3, of which the middle one stands for 30.
"""

from collections.abc import Hashable, Sequence

from torch import nn

from minitune.models.decoder import Decoder

LONGEST_PERIOD = 8  # of a pattern that repeats, such as a window in every other block
TELLING = ("window", "lends", "closes")  # attributes in which modules with like weights may differ


def stand_ins(model: Decoder) -> list[int]:
    """For each block, the index of the one that is traced in its place, which may be its own."""
    kinds = _kinds(model)
    traced = list(range(len(kinds)))
    wanted = _surroundings(kinds, traced)
    for period in range(1, LONGEST_PERIOD + 1):
        for start in reversed(range(len(traced))):
            fewer = traced[:start] + traced[start + period :]
            found = _surroundings(kinds, fewer)
            if found == [wanted[i] for i in fewer] and set(found) == set(wanted):
                traced = fewer
    by_surroundings = dict(zip(_surroundings(kinds, traced), traced, strict=True))
    return [i if i in traced else by_surroundings[surroundings] for i, surroundings in enumerate(wanted)]


def _surroundings(kinds: Sequence[int], blocks: Sequence[int]) -> list[tuple[int | None, ...]]:
    """The kinds of each block and of its two neighbours, in a model of only these blocks."""
    padded = [None, *(kinds[i] for i in blocks), None]
    return [tuple(padded[i : i + 3]) for i in range(len(blocks))]


def _kinds(model: Decoder) -> list[int]:
    """A number for each block, which like blocks share."""
    numbers: dict[Hashable, int] = {}
    has_backward = any(p.requires_grad for p in model.embedding.parameters())
    kinds = []
    for block in model.blocks:
        has_backward = has_backward or any(p.requires_grad for p in block.parameters())
        form = tuple(_form(module) for module in block.modules())
        kinds.append(numbers.setdefault((form, has_backward), len(numbers)))
    return kinds


def _form(module: nn.Module) -> tuple[object, ...]:
    tensors = (*module._parameters.values(), *module._buffers.values())
    shapes = tuple((x.shape, x.requires_grad) for x in tensors if x is not None)
    return type(module), shapes, *map(vars(module).get, TELLING)
