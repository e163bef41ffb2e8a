"""A chat as a template writes it, with the place of each message in that text.

The places come from a rendering with marks, and hold only if it gives the same text as one without them.
"""

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile

from minitune.data.chats.messages import Chat, Message
from minitune.data.chats.templates.marks import MarkedChat
from minitune.data.chats.templates.reasoning import after_reasoning
from minitune.data.chats.templates.template import ChatTemplate
from minitune.errors import UserError

OPENING_CHARACTERS = 1000  # of each message


class MarksChangeText(UserError):
    """A template writes another text for a chat when its messages are marked."""


@dataclass
class ChatText:
    """A chat, or its first turns, as the template writes it."""

    marked: MarkedChat
    source: str
    text: str  # without the marks
    ends: dict[int, int]  # a message's index -> where its mark was in the text
    trusted: set[tuple[bool, str]] = field(default_factory=set)  # see `SpanFinder._render_up_to`

    def next_mark(self, position: int) -> int:
        """The first after `position`, or the text's end."""
        index = bisect_right(self._sorted_ends, position)
        return self._sorted_ends[index] if index < len(self._sorted_ends) else len(self.text)

    @cached_property
    def _sorted_ends(self) -> list[int]:
        return sorted(self.ends.values())

    @cached_property
    def opening(self) -> Chat:
        """The chat before its first answer, cut short."""
        chat = self.marked.plain
        messages = list(takewhile(lambda message: message["role"] in ("system", "user"), chat.messages))
        del messages[1:-1]
        messages = [message | {"content": message["content"][:OPENING_CHARACTERS]} for message in messages]
        return replace(chat, messages=messages, tools=chat.tools and chat.tools[:1])


def text_of(message: Message) -> str:
    """Nothing, for a null content or a tool's object."""
    content = message["content"]
    return content.strip() if isinstance(content, str) else ""


def mark_whole(template: ChatTemplate, marked: MarkedChat, source: str, text: str) -> ChatText:
    """The whole chat, whose `text` is known."""
    whole = ChatText(marked, source, *marked.unmark(template.render(marked.chat, source)))
    _require_same(template, whole, text)
    return whole


def mark_served_and_whole(
    template: ChatTemplate, marked: MarkedChat, source: str, text: str, last: int
) -> tuple[ChatText, ChatText]:
    """The prompt that a server sends for answer `last`, and the whole chat, whose `text` is known."""
    messages = marked.plain.messages
    served = ChatText(marked, source, *marked.unmark(template.render(marked.chat, source, last, prompt=True)))

    # Mostly the two agree up to the answer's header, and the answer ends the text. Then that is all the rendering.
    last_mark = max(served.ends.values(), default=0)
    header = served.text.rfind(template.header, last_mark)
    shared = served.text if header < 0 else served.text[: header + len(template.header)]
    agree = text.startswith(shared) and not text_of(messages[last - 1]).endswith(template.keywords)
    if agree and last == len(messages) - 1 and last - 1 in served.ends:
        if "tool_calls" in messages[last]:
            return served, ChatText(marked, source, text, served.ends)
        answer = after_reasoning(text_of(messages[last])).strip()
        end = len(text.removesuffix(template.after_answer).rstrip())
        if answer and text.endswith(template.after_answer) and text.endswith(answer, len(shared), end):
            return served, ChatText(marked, source, text, served.ends | {last: end})

    if not agree:
        _require_same(template, served, template.render(marked.plain, source, last, prompt=True))
    return served, mark_whole(template, marked, source, text)


def _require_same(template: ChatTemplate, found: ChatText, plain_text: str) -> None:
    if found.text != plain_text:
        problem = "rewrites these messages, so their ends cannot be found. Write the row as `text`"
        raise MarksChangeText(str(template.error(found.source, problem)))
