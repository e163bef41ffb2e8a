"""An example: what the data code makes of a row, and all that training needs to know of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Example:
    """One sequence of token ids, and which of them the model must learn to write."""

    tokens: NDArray[np.int32]
    supervised: NDArray[np.bool_]  # for each token, whether it is a target. The first never is.
    source: str = ""  # file:line
    columns: Mapping[str, float] = field(default_factory=dict)  # the row's numbers that the objective asked for

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def n_supervised(self) -> int:
        return int(np.count_nonzero(self.supervised))
