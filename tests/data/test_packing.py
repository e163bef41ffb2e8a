import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minitune import Example
from minitune.data.packing import Packing, pack
from tests.support.tiny import random_examples


def test_a_worked_example():
    first = Example(np.array([11, 12, 13], dtype=np.int32), np.array([False, False, True]))
    second = Example(np.array([14, 0], dtype=np.int32), np.array([True, True]))
    (batch,) = pack([first, second], Packing())
    assert batch.tokens.tolist() == [11, 12, 13, 14, 0] + [0] * 11
    assert batch.positions.tolist() == [0, 1, 2, 0, 1, *range(11)]
    assert batch.segments.cu_seqlens_q.tolist() == batch.segments.cu_seqlens_k.tolist() == [0, 3, 5, 16]
    assert (batch.logits_indices.tolist(), batch.targets.tolist(), batch.owners.tolist()) == ([1, 3], [13, 0], [0, 1])


def contexts(batch):
    """For each row, the tokens that it attends to."""
    segments, found = batch.segments, []
    keys = batch.tokens if segments.key_index is None else batch.tokens[segments.key_index]
    for n_queries, seen in zip(segments.query_lengths, keys.split(segments.key_lengths), strict=True):
        found += [seen[: len(seen) - back].tolist() for back in reversed(range(n_queries))]
    assert [(len(seen) - 1, seen[-1]) for seen in found] == list(
        zip(batch.positions.tolist(), batch.tokens.tolist(), strict=True)
    )
    return found


@given(
    st.lists(st.integers(2, 70), min_size=1, max_size=12),
    st.integers(1, 200),
    st.booleans(),
    st.booleans(),
    st.integers(1, 4),
)
def test_every_target_is_packed_once_after_its_own_context(lengths, micro_tokens, share, skip, n_ranks):
    examples, found = random_examples(lengths), []
    for i, example in enumerate(examples):
        example.tokens[: 13 * (i % 5)] = i % 2
    hands = [pack(examples, Packing(micro_tokens, share, skip), rank, n_ranks) for rank in range(n_ranks)]
    assert len({*map(len, hands)}) == 1
    for batch in (batch for hand in hands for batch in hand):
        assert len(batch.tokens) % 16 == 0 and (len(batch.tokens) <= micro_tokens or batch.n_examples <= 1)
        assert not skip or set(batch.logits_indices.tolist()) <= set(batch.last_block_segments.query_index.tolist())
        seen = contexts(batch)
        for row, target, owner in zip(
            batch.logits_indices.tolist(), batch.targets.tolist(), batch.owners.tolist(), strict=True
        ):
            found.append((owner, [*seen[row], target]))
    expected = [(i, e.tokens[: at + 1].tolist()) for i, e in enumerate(examples) for at in np.flatnonzero(e.supervised)]
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("n_ranks", [1, 2, 4])
def test_sharers_meet(n_ranks):
    """Four prompts of 192 tokens with four answers of 16 each, shuffled."""
    examples = random_examples([208] * 16)
    for i, example in enumerate(examples):
        example.tokens[:192], example.tokens[192] = i % 4, i
    batches = [batch for rank in range(n_ranks) for batch in pack(examples, Packing(300, True), rank, n_ranks)]
    assert [len(batch.tokens) for batch in batches] == [192 + 4 * 16] * 4
