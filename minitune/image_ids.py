"""Images as token ids. A first reading can skip this file.

A checkpoint has one placeholder id for every token of every image. But packing and the sampler take equal ids to mean
equal inputs, and would share the states of two different images. So here each token of each distinct image has an id of
its own, past any vocabulary. Whatever compares, hashes, cuts or shares tokens is then right about images too.

    id = FIRST_IMAGE_ID + 2 x the token's number, + 1 if it takes no position of its own

The numbers come from minitune/data/images/table.py. Under Qwen's M-RoPE, a grid of h x w takes max(h, w) positions.
"""

import numpy as np
from numpy.typing import NDArray

FIRST_IMAGE_ID = 2**24
LAST_IMAGE_ID = 2**30 - 1  # the token cache keeps two bits for itself
Ids = NDArray[np.integer]


def is_image(tokens: Ids) -> NDArray[np.bool_]:
    return tokens >= FIRST_IMAGE_ID


def as_ids(numbers: Ids, takes_position: NDArray[np.bool_]) -> Ids:
    return FIRST_IMAGE_ID + 2 * numbers + ~takes_position


def numbers_of(ids: Ids) -> Ids:
    return (ids - FIRST_IMAGE_ID) // 2


def text_ids(tokens: Ids) -> Ids:
    """With 0 for each image token. Its embedding is looked up, and then replaced."""
    return np.where(is_image(tokens), 0, tokens)


def positions_of(tokens: Ids) -> NDArray[np.int64]:
    """For RoPE. In text they are 0, 1, 2, ..."""
    steps = np.where(is_image(tokens), 1 - tokens % 2, 1).astype(np.int64)
    return steps.cumsum() - steps


def outside_images(tokens: Ids, cut: int) -> int:
    """`cut`, or the end of the image that it would divide. Gemma's image tokens attend to later ones."""
    while 0 < cut < len(tokens) and min(tokens[cut - 1], tokens[cut]) >= FIRST_IMAGE_ID:
        cut += 1
    return cut
