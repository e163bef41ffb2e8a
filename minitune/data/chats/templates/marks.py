"""A mark at the end of each message shows where a template writes that message, or that it drops it."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

from minitune.data.chats.messages import Chat, Message

# U+FDD0 is set aside for a program's own use, and is in no real text.
END_MARK = re.compile("\ufdd0end([0-9]+)\ufdd0")  # with the index of the message that ends there
QUOTED = "\ufdd0quoted\ufdd0"  # comes before a turn marker that is a message's own text


class MarkedDict(dict[str, Any]):
    """A tool's result that is an object. It has no end to mark, so `tojson` writes the mark after it."""

    mark = ""


class MarkedList(list[Any]):
    """The same, for a list."""

    mark = ""


class MarkedChat:
    """A chat with its marks. A turn with tool calls has no one end, and gets none.

    Some templates look at how a message ends (for `</tool_response>`), or at whether it is empty or equals another.
    `discreet` marks change none of that: they come before the last word, and equal messages get the same one.
    A system turn of nothing but the template's `keywords`, such as /no_think, is a switch. It has no text to mark.
    """

    def __init__(
        self, chat: Chat, discreet: bool = False, mark_empty: bool = True, keywords: Iterable[str] = ()
    ) -> None:
        self.plain = chat
        self.keywords = set(keywords)
        self.discreet = discreet
        self.mark_empty = mark_empty and not discreet  # a tool's empty reply
        self.bodies: dict[int, str] = {}  # a marked message's index -> its text before the mark
        self.indices: dict[int, list[int]] = {}  # the number in a mark -> the messages that have it
        self._numbers: dict[str, int] = {}  # a user's text -> the number in its mark
        messages = [self._mark(i, message) for i, message in enumerate(chat.messages)]
        self.chat = Chat(messages, chat.tools, chat.variables)

    def _mark(self, index: int, message: Message) -> Message:
        content = message["content"]
        if "tool_calls" in message or self.is_switch(message):
            return message
        if not isinstance(content, str):
            value = MarkedDict(content) if isinstance(content, dict) else MarkedList(content)
            value.mark = self._new_mark(index, index)
            return message | {"content": value}

        body = content.rstrip()  # the mark goes before any trailing whitespace, so that a template can still trim it
        if not body and not (self.mark_empty and message["role"] == "tool"):
            return message
        number = index
        if self.discreet and message["role"] != "assistant":
            last_word = max(body.rfind(start) for start in "< \n")
            body = body[: max(last_word, 0)].rstrip() or body
            if message["role"] == "user":
                number = self._numbers.setdefault(content, index)
        self.bodies[index] = body
        return message | {"content": body + self._new_mark(index, number) + content[len(body) :]}

    def is_switch(self, message: Message) -> bool:
        return bool(self.keywords) and message["role"] == "system" and self.keywords >= set(message["content"].split())

    def _new_mark(self, index: int, number: int) -> str:
        self.indices.setdefault(number, []).append(index)
        return f"\ufdd0end{number}\ufdd0"

    def unmark(self, marked_text: str) -> tuple[str, dict[int, int]]:
        """The text without marks, and for each message's index, where its mark was in that text."""
        parts = END_MARK.split(marked_text)  # text, number, text, number, ..., text
        ends = {}
        seen: dict[int, int] = {}
        position = 0
        for before, number in zip(parts[0::2], map(int, parts[1::2]), strict=False):
            position += len(before)
            indices = self.indices.get(number, [number])
            times = seen.get(number, 0)
            ends[indices[min(times, len(indices) - 1)]] = position
            seen[number] = times + 1
        return "".join(parts[0::2]), ends

    def split_last(self, marked_text: str, turns: int) -> tuple[int | None, str]:
        """In a rendering of the first `turns` messages: the one whose mark comes last, and the text after that mark."""
        parts = END_MARK.split(marked_text)
        if len(parts) == 1:
            return None, marked_text
        number = int(parts[-2])
        indices = self.indices.get(number, [number])
        return indices[bisect_left(indices, turns) - 1], parts[-1]
