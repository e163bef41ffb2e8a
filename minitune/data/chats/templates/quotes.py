"""A message may quote a turn marker such as `<|im_end|>`, which must then stay ordinary text.

Such markers are flagged as QUOTED before rendering. After it, all the others, which the template wrote, get a GUARD,
and only they become their tokens.
"""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from minitune.data.chats.messages import Chat
from minitune.data.chats.templates.marks import QUOTED
from minitune.data.chats.templates.spans import Span
from minitune.data.chats.tokens.vocabulary import GUARD, Encode, Vocabulary, any_of


class Quotes:
    """Tells the markers that one template writes from those that a chat quotes."""

    def __init__(self, markers: set[str], vocabulary: Vocabulary) -> None:
        self.markers = markers
        self.vocabulary = vocabulary
        self.any_marker = re.compile(any_of(markers))

    def flag(self, chat: Chat) -> Chat:
        """Flags every turn marker in the user's text: in tools, their arguments and the row's variables too."""
        if not chat.tools and not chat.variables and all(map(self._has_nothing_to_flag, chat.messages)):
            return chat  # as most are, and they are spared the copy
        messages, tools, variables = self._flag([chat.messages, chat.tools, chat.variables])
        return replace(chat, messages=messages, tools=tools, variables=variables)

    def _has_nothing_to_flag(self, message: dict[str, Any]) -> bool:
        return message.keys() == {"role", "content"} and not self.any_marker.search(message["content"])

    def _flag(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.any_marker.sub(QUOTED + r"\g<0>", value)
        if isinstance(value, dict):
            return {self._flag(key): self._flag(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._flag(item) for item in value]
        return value

    def guard(self, text: str, spans: list[Span]) -> tuple[str, list[Span]]:
        """Puts GUARD before each marker that is not QUOTED, takes those flags out, and moves the spans to suit."""
        edges = sorted({edge for span in spans for edge in span})
        moved: dict[int, int] = {}
        pieces = []
        copied = 0  # how much of the text is in `pieces`
        growth = 0
        for marker in self.any_marker.finditer(text):
            while len(moved) < len(edges) and edges[len(moved)] < marker.end():
                edge = edges[len(moved)]
                moved[edge] = edge + growth
            before = text[copied : marker.start()]
            changed = before.removesuffix(QUOTED) if before.endswith(QUOTED) else before + GUARD
            pieces.append(changed)
            growth += len(changed) - len(before)
            copied = marker.start()
        pieces.append(text[copied:])
        for edge in edges[len(moved) :]:
            moved[edge] = edge + growth
        return "".join(pieces), [(moved[start], moved[end]) for start, end in spans]

    @cached_property
    def encode_guarded(self) -> Encode:
        return self.vocabulary.guarded(self.markers)
