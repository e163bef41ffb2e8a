"""`minitune preview`: examples as the model will see them, from their tokens, with what it learns marked."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from minitune.data.chats.tokenizer import Tokenizer
from minitune.data.example import Example
from minitune.errors import notice

COLOUR, MARKS = ("\x1b[1;32m", "\x1b[0m"), ("[[", "]]")
SHOWN = 3  # without --limit or --json


def runs(example: Example, tokenizer: Tokenizer) -> Iterator[tuple[str, bool]]:
    """The example's text, a run of supervised or unsupervised tokens at a time."""
    tokens, at = example.tokens.tolist(), 0
    for supervised, run in groupby(example.supervised.tolist()):
        end = at + len(list(run))
        # Some decoders drop a leading space, so each run is decoded after the token before it.
        before, text = tokenizer.decode(tokens[max(0, at - 1) : at]), tokenizer.decode(tokens[max(0, at - 1) : end])
        yield text[len(before) :] if text.startswith(before) else tokenizer.decode(tokens[at:end]), supervised
        at = end


def preview(examples: Sequence[Example], tokenizer: Tokenizer, limit: int | None, as_json: bool) -> None:
    if as_json:
        for example in islice(examples, limit):
            tokens, spans = example.tokens.tolist(), [text for text, learned in runs(example, tokenizer) if learned]
            print(
                json.dumps(
                    {"source": example.source, "text": tokenizer.decode(tokens), "tokens": tokens, "supervised": spans}
                )
            )
        return
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    opening, closing = COLOUR if coloured else MARKS
    notice(f"The model learns to write what is {'in green' if coloured else 'between [[ and ]]'}.")
    for example in islice(examples, limit or SHOWN):
        print(f"\n--- {example.source}: {len(example):,} tokens, {example.n_supervised:,} supervised")
        parts = ((harmless(text), learned) for text, learned in runs(example, tokenizer))
        print("".join(f"{opening}{text}{closing}" if learned else text for text, learned in parts))


def harmless(text: str) -> str:
    """Control characters in the data are shown, not obeyed."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)
