"""The packing collator: a step's examples, laid end to end in a few micro-batches.

Padding every example to the longest wastes work on tokens that mean nothing. Packing wastes none, provided
that examples stay strangers: attention, positions and targets must each stop at a boundary.

A token's hidden states depend only on the tokens before it. So where sequences begin alike, their states are alike,
and are computed once: later sequences read those keys, and autograd adds up what each sends back.

    P P P P a a        In dictionary order, a sequence has as much in common with the one before it as with any,
    . . . . b b b      so it borrows from that one alone.

Any choice of which examples go together gives the same update. A good one fills its micro-batches, keeps the GPUs
equally busy, and puts examples with a common prefix side by side. minitune/batch.py shows the result.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray

from minitune.batch import Batch, Branches, Columns, Example, Segments, common_length
from minitune.image_ids import is_image, positions_of, text_ids

Tokens = NDArray[np.int32]
ALIGN = 16  # tensor cores want a multiple of this many tokens
LEAST_SHARED = 16  # tokens. Sharing only a BOS or a header would not pay for gathering the keys.
KEYS_PER_TOKEN = 8  # gathered keys take memory too, so a micro-batch has at most this many for each token of its limit


@dataclass(frozen=True)
class Packing:
    """How examples are packed. A run turns both shortcuts on, unless the model has a loss that counts every token.

    None of it changes the loss or the gradients, except that dropout draws other masks.
    """

    micro_tokens: int = 2**31  # the most tokens in a micro-batch
    share: bool = False  # compute a shared prefix once
    skip: bool = False  # leave out the tokens that no loss reads
    long_after: int | None = None  # for LongRoPE: see `Spec.long_after`. No shortcut may take an example across it.
    context_parallel: int = 1  # the ranks that share each micro-batch, and each take as many of its tokens

    @property
    def align(self) -> int:
        return ALIGN * self.context_parallel

    def input_tokens(self, branch: Example) -> Tokens:
        """Those that enter the model. The last supervised token is only a target, and no loss reads what follows it."""
        if not self.skip:
            return branch.tokens
        last_supervised = np.flatnonzero(branch.supervised)[-1]
        if self.long_after and len(branch) > self.long_after:
            return branch.tokens[: max(last_supervised, self.long_after + 1)]
        return branch.tokens[:last_supervised]

    def shared_prefix(self, tokens: Tokens, other: Tokens) -> int:
        """How many first tokens the two have in common, or 0 if they are too few to be worth sharing."""
        if not self.share:
            return 0
        count = common_length(self._comparable(tokens), self._comparable(other))
        return count if count >= LEAST_SHARED else 0

    def sort_key(self, tokens: Tokens) -> bytes:
        """For dictionary order. With no sharing, any order is as good as another."""
        return self._comparable(tokens).tobytes() if self.share else b""

    def _comparable(self, tokens: Tokens) -> Tokens:
        """A long sequence's ids are made negative, so it shares only with long ones."""
        return -1 - tokens if self.long_after and len(tokens) > self.long_after else tokens


class Tree:
    """An example as packing sees it: its branches, and what they take in a micro-batch of their own."""

    def __init__(self, example: Example, packing: Packing) -> None:
        self.branches = example.supervised_branches
        inputs = {branch: packing.input_tokens(branch) for branch in self.branches}
        self.inputs = dict(sorted(inputs.items(), key=lambda item: packing.sort_key(item[1])))

        sequences = list(self.inputs.values())
        self.first = sequences[0]  # the one that may borrow from another example,
        self.last = sequences[-1]  # and the one that another may borrow from
        self.n_keys = sum(map(len, sequences))
        self.n_tokens = self.n_keys - sum(packing.shared_prefix(a, b) for a, b in pairwise(sequences))


Trees = dict[int, Tree]  # by the example's place in the step


def pack(examples: Sequence[Example], packing: Packing, rank: int = 0, world_size: int = 1) -> list[Batch]:
    """The micro-batches of one rank, which is one GPU's process. Every rank works out the same split by itself."""
    trees = {i: Tree(example, packing) for i, example in enumerate(examples) if example.n_supervised}
    n_groups = math.ceil(world_size / packing.context_parallel)  # of ranks that take the same examples
    bins = _assign_to_bins(trees, packing, n_groups)[rank // packing.context_parallel]
    members = [{i: trees[i] for i in one.members} for one in bins]
    batches = [collate(own, packing) for own in members]
    if examples and examples[0].columns:
        return _with_columns(batches, members, examples)
    return batches


def collate(trees: Trees, packing: Packing) -> Batch:
    """One flat batch.

    With no trees it is a dummy batch, for a rank that has fewer micro-batches than another and must keep in step:
    all padding, a loss of zero, and a zero gradient for every parameter.
    """
    inputs = {branch: tokens for tree in trees.values() for branch, tokens in tree.inputs.items()}
    sequences = list(inputs.values())

    # Give each token an index in the batch. A sequence borrows those of the prefix that it shares with the one before.
    indices: list[NDArray[np.int64]] = []  # for each sequence, the index of each of its tokens
    own_lengths: list[int] = []  # and how many of those are not borrowed
    n_tokens = 0
    for i, sequence in enumerate(sequences):
        n_shared = packing.shared_prefix(sequence, sequences[i - 1]) if i > 0 else 0
        own_indices = n_tokens + np.arange(len(sequence) - n_shared)
        indices.append(np.concatenate([indices[-1][:n_shared], own_indices]) if n_shared else own_indices)
        own_lengths.append(len(own_indices))
        n_tokens += len(own_indices)

    # Token t predicts token t + 1 of the same branch.
    indices_of = dict(zip(inputs, indices, strict=True))
    predictors, targets, owners = [], [], []
    for owner, tree in trees.items():
        for branch in tree.branches:
            predicting = np.flatnonzero(branch.supervised[1:])
            predictors.append(indices_of[branch][predicting])
            targets.append(branch.tokens[predicting + 1])
            owners.append(np.full(len(predicting), owner))

    # Pad to a multiple of 16, where matmuls are fastest. Padding is a segment of its own, and is not supervised.
    # So any id will do, and nothing is ever masked by id: a model whose pad token is its EOS still learns to stop.
    padding = (-n_tokens) % packing.align if trees else packing.align
    if padding:
        sequences.append(np.zeros(padding, dtype=np.int32))
        indices.append(n_tokens + np.arange(padding))
        own_lengths.append(padding)

    tokens = np.empty(n_tokens + padding, dtype=np.int64)
    positions = np.empty(n_tokens + padding, dtype=np.int64)
    for sequence, its_indices in zip(sequences, indices, strict=True):
        tokens[its_indices] = sequence
        positions[its_indices] = positions_of(sequence)  # 0, 1, 2, ...

    segments = _segments(indices, own_lengths)
    logits_indices = _concatenate(predictors)
    return Batch(
        tokens=torch.from_numpy(text_ids(tokens)),
        positions=torch.from_numpy(positions),
        segments=segments,
        last_block_segments=_last_block_segments(segments, logits_indices) if packing.skip else segments,
        logits_indices=logits_indices,
        targets=_concatenate(targets),
        owners=_concatenate(owners),
        n_examples=len(trees),
        branches=Branches.of([len(own) for own in targets]),
        image_ids=tokens if is_image(tokens).any() else None,
    )


def _segments(indices: list[NDArray[np.int64]], own_lengths: list[int]) -> Segments:
    """A sequence's own tokens are its queries, and all are its keys. One with no own token has no segment."""
    query_lengths = [length for length in own_lengths if length]
    keys = [its_indices for its_indices, length in zip(indices, own_lengths, strict=True) if length]
    key_lengths = [len(own) for own in keys]
    any_is_shared = sum(key_lengths) > sum(query_lengths)
    return Segments.of(query_lengths, key_lengths, _concatenate(keys) if any_is_shared else None)


def _last_block_segments(segments: Segments, logits_indices: torch.Tensor) -> Segments:
    """The last block's queries: each segment's tokens from the first that a loss reads."""
    ends = np.cumsum(segments.query_lengths)
    starts = ends - segments.query_lengths
    is_read = np.zeros(ends[-1], dtype=bool)
    is_read[logits_indices.numpy()] = True
    is_read[ends - 1] = True  # attention needs a query in every segment, even the padding's

    queries = []
    for start, end in zip(starts, ends, strict=True):
        first_read = start + is_read[start:end].argmax()
        queries.append(np.arange(first_read, end))
    query_lengths = [len(own) for own in queries]
    return Segments.of(query_lengths, segments.key_lengths, segments.key_index, _concatenate(queries))


def _concatenate(parts: Iterable[NDArray[np.integer]]) -> torch.Tensor:
    """As int64, also when there are no parts."""
    return torch.from_numpy(np.concatenate([np.empty(0, dtype=np.int64), *parts]))


# A first reading can stop here. Next is bin packing: which examples go to which rank, and which share a micro-batch.
# An example's branches stay together.


@dataclass
class _Bin:
    """A micro-batch in the making."""

    members: list[int] = field(default_factory=list)  # indices into the step's examples
    n_tokens: int = 0
    n_keys: int = 0


def _assign_to_bins(trees: Trees, packing: Packing, world_size: int) -> list[list[_Bin]]:
    """Each rank's."""
    longest_first = sorted(trees, key=lambda i: -trees[i].n_tokens)
    order = sorted(longest_first, key=lambda i: packing.sort_key(trees[i].first))

    # There are two ways to split among ranks. The one whose busiest rank has fewer tokens wins.
    splits = [_split_by_length(trees, longest_first, world_size)]
    if world_size > 1:
        splits.append(_split_by_prefix(trees, order, world_size, packing))
    candidates = []
    for rank_of in splits:
        members_by_rank = [[i for i in order if rank_of[i] == rank] for rank in range(world_size)]
        candidates.append([_fill_bins(trees, members, packing) for members in members_by_rank])
    bins_by_rank = min(candidates, key=_tokens_of_busiest_rank)

    # Ranks take each pass together, so one that needs fewer micro-batches than another gets empty ones.
    n_passes = max(len(bins) for bins in bins_by_rank)
    for bins in bins_by_rank:
        bins += [_Bin() for _ in range(n_passes - len(bins))]
    return bins_by_rank


def _fill_bins(trees: Trees, members: list[int], packing: Packing) -> list[_Bin]:
    """Each goes into the bin with room where it adds the fewest tokens. One that is too long for any goes alone."""
    capacity = packing.micro_tokens - packing.micro_tokens % packing.align  # so that padding stays within the limit
    bins: list[_Bin] = []
    for i in members:
        tree = trees[i]
        choices = []
        for one in bins:
            n_new = tree.n_tokens - packing.shared_prefix(tree.first, trees[one.members[-1]].last)
            if one.n_tokens + n_new <= capacity and one.n_keys + tree.n_keys <= KEYS_PER_TOKEN * capacity:
                choices.append((n_new, one))
        if not choices:
            bins.append(_Bin())
            choices.append((tree.n_tokens, bins[-1]))

        n_new, best = min(choices, key=lambda choice: choice[0])
        best.members.append(i)
        best.n_tokens += n_new
        best.n_keys += tree.n_keys
    return bins


def _split_by_length(trees: Trees, longest_first: list[int], world_size: int) -> dict[int, int]:
    """Each example's rank: the one with the fewest tokens so far."""
    rank_of = {}
    loads = [0] * world_size
    for i in longest_first:
        rank = loads.index(min(loads))
        rank_of[i] = rank
        loads[rank] += trees[i].n_tokens
    return rank_of


def _split_by_prefix(trees: Trees, order: list[int], world_size: int, packing: Packing) -> dict[int, int]:
    """Each example's rank, if `order` is cut into runs of equal work. It is less even, but keeps sharers together."""
    own_tokens = np.array([trees[i].n_tokens for i in order])
    for place, (before, i) in enumerate(pairwise(order), start=1):
        own_tokens[place] -= packing.shared_prefix(trees[i].first, trees[before].last)
    midpoints = own_tokens.cumsum() - own_tokens / 2
    ranks = midpoints * world_size // (own_tokens.sum() + 1)
    return dict(zip(order, ranks.tolist(), strict=True))


def _tokens_of_busiest_rank(bins_by_rank: list[list[_Bin]]) -> int:
    return max(sum(one.n_tokens for one in bins) for bins in bins_by_rank)


# The examples' columns, for objectives that have any.


def _with_columns(batches: list[Batch], members: list[Trees], examples: Sequence[Example]) -> list[Batch]:
    sample = examples[0].branches[0].columns
    by_token = [name for name, value in sample.items() if is_token_column(value)]
    by_branch = [name for name in sample if name not in by_token]
    by_example = [name for name in by_branch if not isinstance(examples[0].columns[name], list)]
    columns = _numbers(examples, by_example)

    filled = []
    for batch, trees in zip(batches, members, strict=True):
        branches = [branch for tree in trees.values() for branch in tree.branches]
        token_columns = Columns()
        for name in by_token:
            parts = [branch.columns[name] for branch in branches]
            token_columns[name] = torch.cat(parts or [sample[name][:0]]).detach().cpu()
        with_numbers = replace(batch.branches, columns=_numbers(branches, by_branch))
        filled.append(replace(batch, branches=with_numbers, columns=columns, token_columns=token_columns))
    return filled


def is_token_column(branch_value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(branch_value, torch.Tensor) and branch_value.ndim > 0


def _numbers(examples: Sequence[Example], names: list[str]) -> Columns:
    columns = Columns()
    for name in names:
        columns[name] = torch.tensor([example.columns[name] for example in examples], dtype=torch.float32)
    return columns
