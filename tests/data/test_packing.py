import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from minitune.data.examples import Example
from minitune.data.packing import collate, pack
from tests.support.tiny import random_examples


def test_a_worked_example():
    first = Example(np.array([11, 12, 13], dtype=np.int32), np.array([False, False, True]))
    second = Example(np.array([14, 0], dtype=np.int32), np.array([True, True]))
    batch = collate({0: first, 1: second})
    assert batch.tokens.tolist() == [11, 12, 13, 14, 0] + [0] * 11
    assert batch.positions.tolist() == [0, 1, 2, 0, 1, *range(11)]
    assert batch.segments.query_offsets.tolist() == batch.segments.key_offsets.tolist() == [0, 3, 5, 16]
    assert (batch.rows.tolist(), batch.targets.tolist(), batch.owners.tolist()) == ([1, 3], [13, 0], [0, 1])


@given(st.lists(st.integers(2, 70), min_size=1, max_size=12), st.integers(1, 200))
def test_every_target_is_packed_once_after_its_own_context(lengths, micro_tokens):
    examples, found = random_examples(lengths), []
    for batch in pack(examples, micro_tokens):
        offsets = batch.segments.query_offsets.tolist()
        assert len(batch.tokens) % 16 == 0 and offsets[-1] == len(batch.tokens)
        assert len(batch.tokens) <= micro_tokens or len(batch.owners.unique()) == 1
        assert (batch.positions == 0).nonzero().flatten().tolist() == offsets[:-1]
        for row, target, owner in zip(batch.rows.tolist(), batch.targets.tolist(), batch.owners.tolist(), strict=True):
            found.append((owner, [*batch.tokens[row - batch.positions[row] : row + 1].tolist(), target]))
    expected = [(i, e.tokens[: at + 1].tolist()) for i, e in enumerate(examples) for at in np.flatnonzero(e.supervised)]
    assert sorted(found) == sorted(expected)
