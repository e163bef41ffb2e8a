"""A chat or a text -> an example: token ids, and which of them the model must learn to write.

The whole text is tokenised at once, as it will be when served, and a token is supervised if any of its
characters is in an answer. So in `Answer: ` + `Paris`, the token ` Paris` counts.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from minitune.data.chats.messages import Chat
from minitune.data.chats.shapes import Text
from minitune.data.chats.template import QUOTED, ChatTemplate, Span
from minitune.data.chats.tokenizer import Tokenizer
from minitune.data.chats.vocabulary import GUARD, Encode, Offsets, any_of
from minitune.data.example import Example
from minitune.data.notes import Notes
from minitune.errors import UserError


@dataclass
class Rendered:
    text: str
    answers: list[Span]  # in characters
    source: str
    plain: Text | None = None  # set if no template placed BOS and EOS
    guarded: bool = False  # a message quotes a turn marker
    columns: dict[str, float] = field(default_factory=dict)


class Encoder:
    """In two steps, because a faulty row is found in the first, and the second is faster on many rows at once."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None, supervise: str) -> None:
        self.tokenizer, self.template, self.supervise = tokenizer, template, supervise
        self.markers = template.markers if template else set()
        self.marker = re.compile(any_of(self.markers))

    def render(self, row: Chat | Text, source: str, notes: Notes) -> Rendered:
        if isinstance(row, Text):
            if (eos := self.tokenizer.named.get("eos_token")) is None:
                raise UserError(
                    f"{source}: the tokenizer names no EOS to end this text. Set eos_token in tokenizer_config.json."
                )
            text = row.prompt + (row.answer.rstrip() if row.ends and row.answer.rstrip().endswith(eos) else row.answer)
            return Rendered(text, [(len(row.prompt), len(text))], source, plain=row)

        assert self.template is not None
        harmless = not row.tools and not any(len(m) > 2 or self.marker.search(m["content"]) for m in row.messages)
        chat = row if harmless else Chat(self._quote(row.messages), self._quote(row.tools))
        text, answers = self.template.find_answers(chat, source, notes)
        answers = answers[-1:] if self.supervise == "last_answer" else answers
        if QUOTED not in text:
            return Rendered(text, answers, source)

        notes.add(source, "a message quotes one of the template's markers, which stays ordinary text.")
        moved = [(len(self._guard(text[:start])), len(self._guard(text[:end]))) for start, end in answers]
        return Rendered(self._guard(text), moved, source, guarded=True)

    def prompt(self, row: Chat | Text, source: str) -> list[int]:
        """The tokens that a model goes on from."""
        tokenizer = self.tokenizer
        if isinstance(row, Text):
            ids, bos = tokenizer.encode(row.prompt or row.answer)[0], tokenizer.bos
            return [bos, *ids] if bos is not None and tokenizer.adds_bos and ids[:1] != [bos] else ids
        assert self.template is not None
        text = self.template.render(Chat(self._quote(row.messages), self._quote(row.tools)), source, prompt=True)
        return (self._guarded(self._guard(text)) if QUOTED in text else tokenizer.encode(text))[0]

    def _guard(self, text: str) -> str:
        return self.marker.sub(GUARD + r"\g<0>", text).replace(QUOTED + GUARD, "")

    def _quote(self, value: Any) -> Any:
        """Flags every turn marker in the user's text, in tools and their arguments too."""
        if isinstance(value, str):
            return self.marker.sub(QUOTED + r"\g<0>", value) if self.marker.search(value) else value
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        return [self._quote(item) for item in value] if isinstance(value, list) else value

    def encode(self, rows: Sequence[Rendered]) -> Iterator[Example]:
        """The tokenizer's work is done in this call, and the rest as the examples are taken."""
        encoded = self.tokenizer.vocabulary.encode_many(["" if row.guarded else row.text for row in rows])
        return (
            self._example(row, *(self._guarded(row.text) if row.guarded else pair))
            for row, pair in zip(rows, encoded, strict=True)
        )

    @cached_property
    def _guarded(self) -> Encode:
        return self.tokenizer.vocabulary.guarded(self.markers)

    def _example(self, row: Rendered, ids: list[int], offsets: Offsets) -> Example:
        tokenizer, plain = self.tokenizer, row.plain
        bos = [tokenizer.bos] if plain and plain.starts and tokenizer.adds_bos and ids[:1] != [tokenizer.bos] else []
        eos = [tokenizer.eos] if plain and plain.ends and (ids[-1:] != [tokenizer.eos] or len(bos + ids) < 2) else []
        tokens = np.array(bos + ids + eos, dtype=np.int32)
        supervised = np.full(len(tokens), self.supervise == "all")
        for start, end in row.answers:  # the tokens that end after its start, and start before its end
            first, last = bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0))
            supervised[len(bos) + first : len(bos) + last] = True
        supervised[len(bos) + len(ids) :] = True
        supervised[:1] = False  # nothing comes before it to predict it from
        return Example(tokens, supervised, row.source, row.columns)
