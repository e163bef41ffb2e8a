"""A row's images -> marks in its chat, each where its image goes.

A part of a message may name its image. Or else the images are in a column, and go in order to the parts that name none
and to the `<image>` markers. If there are neither, they all go before the first question.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from minitune.data.files.json_files import parse_if_text
from minitune.data.images.files import is_pillow, origin_of
from minitune.data.images.table import ImageTable
from minitune.data.messages import IMAGE_MARK, IMAGE_MARKER, Chat, Text, image_mark
from minitune.data.rows.cells import Cells
from minitune.data.rows.fields import is_empty
from minitune.errors import UserError, counted

INLINE = re.compile(r"data:image/[\w.+-]+;base64,")


def take_images(cells: Cells, column: str) -> list[Any]:
    cell = cells.take(column)
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) and cell.rstrip().endswith(("]", "}")):
        cell = parse_if_text(cell, f"{cells.source}: `{column}`")  # as a CSV must have a list
    return [image for image in (cell if isinstance(cell, list | tuple) else [cell]) if not is_empty(image)]


def with_images(
    chat: Chat | Text, given: list[Any], table: ImageTable | None, folder: Path, cells: Cells
) -> Chat | Text:
    """`given` are the column's. A relative path starts at `folder`."""
    texts = chat.contents if isinstance(chat, Chat) else [chat.prompt, chat.answer]
    if not given and not any(map(IMAGE_MARK.search, texts)):
        return chat
    if table is None or isinstance(chat, Text):
        raise cells.error(
            "this row has an image, which takes a model that sees, and its chat template: see docs/images.md. "
            "To train on the text alone, remove the image, or list its column in data.ignore_keys."
        )

    turns = [dict(turn) for turn in chat.messages]
    questions = [turn for turn in turns if turn["role"] == "user"]
    if not questions or any(IMAGE_MARK.search(turn["content"]) for turn in turns if turn["role"] != "user"):
        raise cells.error("an image can only be in a user's turn. Move it to one.")
    for turn in questions if given else ():
        turn["content"] = turn["content"].replace(IMAGE_MARKER, image_mark(""))

    named = [name for turn in questions for name in IMAGE_MARK.findall(turn["content"])]
    if not named:
        questions[0]["content"] = image_mark("") * len(given) + questions[0]["content"]
    elif named.count("") != len(given):
        raise cells.error(
            f"this row has {counted(len(given), 'image')} in a column, and {counted(named.count(''), 'place')} for "
            f"one in its text. Give each its own {IMAGE_MARKER}, or remove them all."
        )

    waiting = iter(given)

    def with_key(name: str) -> str:
        image = table.by_key.get(name) or table.read(origin_of(name or next(waiting), folder))
        return image_mark(image.key)

    try:
        for turn in questions:
            turn["content"] = IMAGE_MARK.sub(lambda mark: with_key(mark[1]), turn["content"])
    except UserError as error:
        raise cells.error(str(error)) from None
    return replace(chat, messages=turns)


def is_inline(cell: Any) -> bool:
    """Whether it holds an image itself, and not a path. Such a cell is too large to keep for scorers, or to print."""
    if isinstance(cell, list):
        return any(map(is_inline, cell))
    return isinstance(cell, bytes) or is_pillow(cell) or (isinstance(cell, str) and INLINE.match(cell) is not None)
