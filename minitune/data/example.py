"""An example: what the data code makes of a row, and all that training needs to know of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Example:
    """A sequence of token ids, and which of them the model must learn to write.

    It may be a tree, such as a prompt with two answers. Each branch is then a whole sequence, prompt and all, and
    they lie end to end here. Packing finds what they share.
    """

    tokens: NDArray[np.int32]
    supervised: NDArray[np.bool_]  # for each token, whether it is a target. A branch's first never is.
    source: str = ""  # file:line
    columns: Mapping[str, Any] = field(default_factory=dict)  # for the objective: a number, or a list by branch
    cuts: tuple[int, ...] = ()  # where each branch but the first begins

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def n_supervised(self) -> int:
        return int(np.count_nonzero(self.supervised))

    @property
    def n_branches(self) -> int:
        return 1 + len(self.cuts)

    @property
    def branches(self) -> list["Example"]:
        """Each as an example of its own."""
        branches = []
        for i, (start, end) in enumerate(pairwise([0, *self.cuts, len(self)])):
            columns = {name: value[i] if isinstance(value, list) else value for name, value in self.columns.items()}
            branches.append(Example(self.tokens[start:end], self.supervised[start:end], self.source, columns))
        return branches

    def with_branches(self, branches: Sequence["Example"]) -> Self:
        tokens = np.concatenate([branch.tokens for branch in branches])
        supervised = np.concatenate([branch.supervised for branch in branches])
        return replace(self, tokens=tokens, supervised=supervised, cuts=tuple(accumulate(map(len, branches[:-1]))))

    def with_columns(self, **columns: float | list[float]) -> Self:
        return replace(self, columns={**self.columns, **columns})
