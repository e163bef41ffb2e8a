"""Where data and models meet. An `Example` is a row of the data as tokens, and a `Batch` is several, end to end.

Tokens are flat: there is no batch dimension, and no attention mask. A *segment* is the tokens of one sequence, which
attend only to each other. Take two examples, `a b c` and `d e`, of which `c` and `e` are supervised:

    tokens           a b c d e _ _ _      padding only at the tail
    positions        0 1 2 0 1 0 1 2      they restart with each example
    query_lengths    3     2   3          the padding is a segment of its own
    logits_indices     1   3              the tokens whose hidden states predict a supervised token
    targets            c   e              what they predict
    owners             0   1              and in which example

That is all that is needed. `Batch` shows two shortcuts that leave out work.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, NoReturn, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from minitune.device import to_device
from minitune.errors import UserError


@dataclass(frozen=True, eq=False)
class Example:
    """A sequence of token ids, and which of them the model must learn to write.

    It may be a tree, such as a prompt with two answers. Each *branch* is then a whole sequence, prompt and all, and
    they lie end to end here. Packing finds what they share.
    """

    tokens: NDArray[np.int32]
    supervised: NDArray[np.bool_]  # for each token, whether it is a target. A branch's first never is.
    source: str = ""  # file:line
    columns: Mapping[str, Any] = field(default_factory=dict)  # for the objective: see `with_columns`
    cuts: tuple[int, ...] = ()  # where each branch but the first begins
    row: Any = None  # what it was made from, if scorers will need that

    def __post_init__(self) -> None:
        """Lists and tensors will do too."""
        tokens = np.asarray(self.tokens, dtype=np.int32)
        supervised = np.array(self.supervised, dtype=bool)
        if tokens.ndim != 1 or supervised.shape != tokens.shape:
            raise UserError(
                f"Example: tokens has the shape {list(tokens.shape)}, and supervised {list(supervised.shape)}. "
                "Give one flat sequence of token ids, and for each of them whether it is a target."
            )
        supervised[:1] = False  # nothing comes before it to predict it
        vars(self).update(tokens=tokens, supervised=supervised)  # the class is frozen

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
            own = slice(start, end)
            branches.append(Example(self.tokens[own], self.supervised[own], self.source, columns, row=self.row))
        return branches

    @property
    def supervised_branches(self) -> list["Example"]:
        """Those with something to learn. No other enters the model."""
        return [branch for branch in self.branches if branch.n_supervised]

    def with_branches(self, branches: Sequence["Example"]) -> Self:
        tokens = np.concatenate([branch.tokens for branch in branches])
        supervised = np.concatenate([branch.supervised for branch in branches])
        return replace(self, tokens=tokens, supervised=supervised, cuts=tuple(accumulate(map(len, branches[:-1]))))

    def with_columns(self, **columns: float | list[float] | list[Tensor]) -> Self:
        """Each is a number, or for each branch a number, or for each branch a tensor [its supervised tokens, ...]."""
        return replace(self, columns={**self.columns, **columns})


@dataclass(frozen=True)
class Segments:
    """Who attends to whom: segment i's queries see segment i's keys, causally.

    A segment may have fewer queries than keys; the queries are then its last positions.
    """

    query_lengths: tuple[int, ...]  # on the host, so that nothing has to wait for the device
    key_lengths: tuple[int, ...]
    cu_seqlens_q: Tensor  # [segments + 1] int32: the same lengths, added up, for flash attention
    cu_seqlens_k: Tensor
    key_index: Tensor | None = None  # [sum(key_lengths)], if segments share keys
    query_index: Tensor | None = None  # [sum(query_lengths)], rising, if not every token is a query
    group: Any = None  # under context parallelism, the ranks that each have a slice of these tokens

    @classmethod
    def of(
        cls,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int] | None = None,
        key_index: Tensor | None = None,
        query_index: Tensor | None = None,
    ) -> Self:
        if key_lengths is None:
            key_lengths = query_lengths
        cu_seqlens_q = torch.tensor([0, *accumulate(query_lengths)], dtype=torch.int32)
        cu_seqlens_k = torch.tensor([0, *accumulate(key_lengths)], dtype=torch.int32)
        return cls(tuple(query_lengths), tuple(key_lengths), cu_seqlens_q, cu_seqlens_k, key_index, query_index)

    def select_queries(self, x: Tensor) -> Tensor:
        """[tokens, ...] -> [queries, ...]."""
        return x if self.query_index is None else x.index_select(0, self.query_index)

    def own_tokens(self, x: Tensor) -> Tensor:
        """From a row for each of the segments' tokens, to one for each that this rank has."""
        return x if self.group is None else self.group.own(x)

    def gather_keys(self, x: Tensor) -> Tensor:
        """[tokens, heads, width] -> each segment's keys or values, end to end."""
        if self.key_index is None:
            return x
        # `embedding` is a gather whose backward adds up in a fixed order, so results repeat.
        return F.embedding(self.key_index, x.flatten(1)).unflatten(1, x.shape[1:])

    def to(self, device: torch.device) -> Self:
        return replace(self, **_tensors_on(device, vars(self)))


class Columns(dict[str, Tensor]):
    """What the examples carry for the objective, by name. Supervised fine-tuning needs none."""

    def __missing__(self, name: str) -> NoReturn:
        raise UserError(
            f"the objective reads the column {name!r}, which is not there. If it is one of the data, "
            f"pass columns={[*self, name]!r} to minitune.Objective. From `with_columns`, a number is in batch.columns, "
            "a list of numbers in batch.branches.columns, and a list of tensors in batch.token_columns."
        )

    def to(self, device: torch.device) -> "Columns":
        return Columns(_tensors_on(device, self))


@dataclass(frozen=True)
class Branches:
    """A micro-batch's branches, for objectives that compare whole answers: chosen, rejected, chosen, rejected, ..."""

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
        if not self.sizes:  # a dummy batch, whose empty result must still lead back to the model
            return values
        return torch.stack([own.sum() for own in values.split(self.sizes)])

    def to(self, device: torch.device) -> Self:
        return replace(self, lengths=to_device(self.lengths, device), columns=self.columns.to(device))


NO_BRANCHES = Branches.of([])  # while generating


@dataclass(frozen=True)
class Batch:
    """A micro-batch: some of a step's examples, end to end, for one forward pass.

    Two shortcuts, both exact, leave out work. Take the examples at the top of this file.

    Prefix sharing. If the second example were `a b e`, it could use the first one's `a b`, and add only its own token:

        tokens           a b c e
        positions        0 1 2 2
        query_lengths    3     1              the second segment has one query,
        key_lengths      3     3              which attends to three keys:
        key_index        0 1 2 0 1 3          the first segment's keys are tokens 0 1 2, and the second's are 0 1 3
        logits_indices   1 1                  one hidden state predicts both c and e

    Skipping. No loss reads what the model makes of `c` and `e`, so they can be left out of `tokens`. And of the last
    block's outputs, a loss reads only those for `b` and `d`. There, `a` is still a key, but is no query:

        tokens           a b d
        query_index        1 2                in `last_block_segments`
    """

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    segments: Segments
    last_block_segments: Segments  # the same, with fewer queries when skipping
    logits_indices: Tensor  # [supervised] indices into tokens; they may repeat
    targets: Tensor  # [supervised] the token that each of those should predict
    owners: Tensor  # [supervised] the example that each belongs to, as an index into the step's examples
    n_examples: int  # in this micro-batch
    branches: Branches = NO_BRANCHES
    columns: Columns = field(default_factory=Columns)  # each is [the step's examples], so `owners` indexes it
    token_columns: Columns = field(default_factory=Columns)  # each is [supervised, ...], in step with `targets`
    image_ids: Any = None  # if there are images: `tokens` on the host, with the ids of minitune/image_ids.py
    # This rank's, under context parallelism: see minitune/distributed/context_parallel.py. `replace` does not copy it,
    # so a batch that an objective has changed is computed whole.
    part: Any = field(default=None, init=False)

    def with_part(self, part: Any) -> Self:
        batch = replace(self)
        vars(batch)["part"] = part  # the class is frozen
        return batch

    def to(self, device: torch.device) -> Self:
        moved = replace(
            self,
            segments=self.segments.to(device),
            last_block_segments=self.last_block_segments.to(device),
            branches=self.branches.to(device),
            columns=self.columns.to(device),
            token_columns=self.token_columns.to(device),
            **_tensors_on(device, vars(self)),
        )
        return moved.with_part(self.part.to(device)) if self.part else moved


def common_length(tokens: NDArray[Any], other: NDArray[Any]) -> int:
    """How many first tokens the two have in common."""
    same = tokens[: len(other)] == other[: len(tokens)]
    return len(same) if same.all() else int(same.argmin())


def _tensors_on(device: torch.device, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: to_device(value, device) for name, value in values.items() if isinstance(value, Tensor)}
