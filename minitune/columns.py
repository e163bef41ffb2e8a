"""What a micro-batch carries for an objective besides tokens: numbers from the data, and its examples' branches."""

from dataclasses import dataclass, field, replace
from typing import NoReturn, Self

import torch
from torch import Tensor

from minitune.errors import UserError
from minitune.hardware import to_device


class Columns(dict[str, Tensor]):
    """Numbers by name: those of the data that the objective asked for, and those that its `prepare` added."""

    def __missing__(self, name: str) -> NoReturn:
        raise UserError(
            f"the objective reads batch.columns[{name!r}], which it did not ask for. "
            f"Pass columns={[*self, name]!r} to minitune.Objective. A list from `prepare` is in batch.branches.columns."
        )

    def to(self, device: torch.device) -> "Columns":
        return Columns({name: to_device(values, device) for name, values in self.items()})


@dataclass(frozen=True)
class Branches:
    """A micro-batch's branches, an example after another. Two pairs are: chosen, rejected, chosen, rejected."""

    sizes: tuple[int, ...]  # how many supervised tokens each has, on the host
    lengths: Tensor  # [branches] the same, on the device
    columns: Columns = field(default_factory=Columns)  # each is [branches]

    @classmethod
    def of(cls, sizes: list[int]) -> Self:
        return cls(tuple(sizes), torch.tensor(sizes, dtype=torch.int64))

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def index(self) -> Tensor:
        """[supervised]: the branch that each token belongs to. Given its size, the host need not wait for it."""
        return torch.repeat_interleave(self.lengths, output_size=sum(self.sizes))

    def sum(self, values: Tensor) -> Tensor:
        """[supervised] -> [branches]. Not by `index_add`, whose order of adding varies on a GPU."""
        if not self.sizes:  # a filler, whose empty result must still lead back to the model
            return values
        return torch.stack([own.sum() for own in values.split(self.sizes)])

    def to(self, device: torch.device) -> Self:
        return replace(self, lengths=to_device(self.lengths, device), columns=self.columns.to(device))


NO_BRANCHES = Branches.of([])  # while generating
