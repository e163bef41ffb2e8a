"""`minitune preview`: examples as the model will see them, from their tokens, with what it learns marked."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from minitune.data.chats.tokens.tokenizer import Tokenizer
from minitune.data.example import Example
from minitune.errors import notice, printable

GREEN = ("\x1b[1;32m", "\x1b[0m")
BRACKETS = ("[[", "]]")
SHOWN = 3  # without --limit or --json


def preview(examples: Sequence[Example], tokenizer: Tokenizer, limit: int | None, as_json: bool) -> None:
    if as_json:
        for example in islice(examples, limit):
            print(json.dumps(_as_json(example, tokenizer)))
        return

    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        opening, closing = GREEN
        notice("The model learns to write what is in green.")
    else:
        opening, closing = BRACKETS
        notice("The model learns to write what is between [[ and ]].")
    for example in islice(examples, limit or SHOWN):
        heading = f"--- {example.source}: {len(example):,} tokens, {example.n_supervised:,} supervised"
        for name, number in example.columns.items():
            heading += f", {name} = {number:g}"
        print(f"\n{printable(heading)}")

        shown = ""
        for text, is_supervised in spans(example, tokenizer):
            shown += f"{opening}{printable(text)}{closing}" if is_supervised else printable(text)
        print(shown)


def _as_json(example: Example, tokenizer: Tokenizer) -> dict[str, Any]:
    tokens = example.tokens.tolist()
    line = {
        "source": example.source,
        "text": tokenizer.decode(tokens),
        "tokens": tokens,
        "supervised": [text for text, is_supervised in spans(example, tokenizer) if is_supervised],
    }
    if example.columns:
        line["columns"] = dict(example.columns)
    return line


def spans(example: Example, tokenizer: Tokenizer) -> Iterator[tuple[str, bool]]:
    """The example's text, a run of supervised or unsupervised tokens at a time."""
    tokens = example.tokens.tolist()
    start = 0
    for is_supervised, run in groupby(example.supervised.tolist()):
        end = start + len(list(run))
        # Some decoders drop a leading space, so each run is decoded after the token before it.
        previous = max(0, start - 1)
        before = tokenizer.decode(tokens[previous:start])
        together = tokenizer.decode(tokens[previous:end])
        if together.startswith(before):
            yield together[len(before) :], is_supervised
        else:
            yield tokenizer.decode(tokens[start:end]), is_supervised
        start = end
