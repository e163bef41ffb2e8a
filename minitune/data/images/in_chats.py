"""A chat with images, on its way through the template and the tokenizer.

marks  ->  parts, as a server gives them  ->  the template's placeholders  ->  the processor's text  ->  ids
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from minitune.data.images.files import Image
from minitune.data.images.table import ImageTable
from minitune.data.messages import IMAGE_MARK, Message
from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.data.tokenizer.vocabulary import ESCAPE, any_of
from minitune.errors import UserError


def images_in(messages: Sequence[Message], table: ImageTable) -> list[Image]:
    """In order, whether the messages have marks or parts."""
    keys = []
    for content in (message["content"] for message in messages if message["role"] == "user"):
        if isinstance(content, str):
            keys += IMAGE_MARK.findall(content)
        else:
            keys += [part["image"] for part in content if part["type"] == "image"]
    return [table.by_key[key] for key in keys]


def without_placeholders(message: Message, table: ImageTable) -> Message:
    """One that a message quotes must stay text, or it would be taken for an image."""
    start = f"(?={any_of({table.processor.placeholder, table.processor.token})})."
    return message | {"content": re.sub(start, rf"\g<0>{ESCAPE}", message["content"])}


def as_parts(message: Message) -> Message:
    pieces = IMAGE_MARK.split(message["content"])  # text, key, text, ...
    if len(pieces) == 1:
        return message
    kinds = ["image" if i % 2 else "text" for i in range(len(pieces))]
    parts = [{"type": kind, kind: piece} for kind, piece in zip(kinds, pieces, strict=True) if piece]
    return message | {"content": parts}


def expanded(text: str, images: list[Image], table: ImageTable) -> str | None:
    """None, unless the template has written a placeholder for each image."""
    first, *rest = text.split(table.processor.placeholder)
    if len(rest) != len(images):
        return None
    return first + "".join(table.processor.text(image) + after for image, after in zip(images, rest, strict=True))


def with_image_ids(
    tokens: NDArray[np.int32], images: list[Image], table: ImageTable, tokenizer: Tokenizer
) -> NDArray[np.int32]:
    """A branch has the first of its chat's images, or all."""
    if table.processor.token not in tokenizer.added:
        raise UserError(f"the model's tokenizer has no token {table.processor.token}. Download it again.")
    places = np.flatnonzero(tokens == tokenizer.added[table.processor.token])
    with_ids = tokens.copy()
    with_ids[places] = np.concatenate([table.ids_of(image) for image in images])[: len(places)]
    return with_ids
