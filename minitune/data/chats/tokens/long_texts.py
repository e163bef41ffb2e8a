"""Tokenising a very long text in parts. Taken whole, it would cost about 200 bytes for each of its characters.

Only the tokens near a cut can differ from the whole text's. So the parts overlap, and are joined in the middle of the
overlap, at a token that both have.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from minitune.data.chats.tokens.vocabulary import Encode

PART = 2**18  # characters
OVERLAP = 2**13


class Tokens(NamedTuple):
    """The tokens of a text, or of its beginning."""

    table: NDArray[np.int64]  # [tokens, 3]: each one's id, its first character, and the one after its last
    is_whole: bool


def is_long(text: str) -> bool:
    return len(text) > PART


def encode_in_parts(encode: Encode, text: str, enough: int | None = None) -> Tokens:
    """It may stop once it has more than `enough` tokens."""
    settled: list[NDArray[np.int64]] = []
    count = 0
    start = 0  # of the text that `part` was made from
    end = PART
    first = 0  # how many of `part`'s tokens are settled already, by the part before it
    part = _encode(encode, text, start, end)
    while end < len(text):
        # The next part starts at one of this part's tokens, so that a run of digits is grouped alike in both.
        next_start = int(part[part[:, 1] <= end - OVERLAP, 1].max(initial=start))
        following = _encode(encode, text, next_start, end + PART)
        joint = _joint(part, following, middle=end - OVERLAP // 2)
        if joint is None:  # they never agree, as in one endless word, so this part grows
            end += end - start
            part = _encode(encode, text, start, end)
            if enough is not None and count + len(part) - first > 2 * enough + OVERLAP:
                return Tokens(np.concatenate([*settled, part[first:]])[: enough + 1], is_whole=False)
            continue

        settled.append(part[first : joint[0]])
        count += len(settled[-1])
        if enough is not None and count > enough:
            return Tokens(np.concatenate(settled), is_whole=False)
        part = following
        first = joint[1]
        start = next_start
        end += PART
    return Tokens(np.concatenate([*settled, part[first:]]), is_whole=True)


def _encode(encode: Encode, text: str, start: int, end: int) -> NDArray[np.int64]:
    ids, offsets = encode(text[start:end])
    characters = np.array(offsets, dtype=np.int64).reshape(-1, 2) + start
    return np.column_stack([np.array(ids, dtype=np.int64), characters])


def _joint(part: NDArray[np.int64], following: NDArray[np.int64], middle: int) -> tuple[int, int] | None:
    """The first token from the character `middle` on, as an index into each, if they agree on many from there."""
    agreed = 16
    ours = int(np.searchsorted(part[:, 1], middle))
    theirs = int(np.searchsorted(following[:, 1], middle))
    if ours + agreed < len(part) and np.array_equal(part[ours : ours + agreed], following[theirs : theirs + agreed]):
        return ours, theirs
    return None
