"""A chat -> a branch for each answer that the whole chat would not train as it is served.

Many templates rewrite a turn once others follow it. Most often they delete its reasoning:

    Q1 [R1 A1]                  the first answer, after the prompt that a server sends for it
    Q1  A1  Q2 [R2 A2]          the second, whose prompt no longer has R1

So each answer is rendered as if the chat ended there. One whose text is the start of the next one's needs no branch
of its own, which is why an ordinary chat stays one sequence.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from minitune.data.chats.messages import Chat, Message
from minitune.data.chats.rows.shapes import as_context
from minitune.data.chats.templates.answers import (
    DROPS_REASONING,
    KEEPS_UNASKED_REASONING,
    NO_EARLIER_STOP,
    AnswerFinder,
    Answers,
)
from minitune.data.chats.templates.reasoning import without_empty_reasoning
from minitune.data.chats.templates.spans import Span
from minitune.data.chats.templates.template import TemplateLimitError
from minitune.data.notes import Notes
from minitune.errors import UserError

REWRITES = "rewrites earlier turns, so each is learned in a branch of its own, after the prompt that it is served"


class Branch(NamedTuple):
    """A text, and the answers in it that are learned there."""

    text: str
    answers: list[Span]

    def is_start_of(self, text: str) -> bool:
        _, end = self.answers[-1]
        return text.startswith(self.text[:end])


class Brancher:
    """Splits one chat."""

    def __init__(self, finder: AnswerFinder, chat: Chat, source: str, notes: Notes) -> None:
        self.finder = finder
        self.chat = chat
        self.source = source
        self.notes = notes
        self.whole = finder.locate(chat, source, notes)
        self._alone: dict[int, Answers | None] = {}

    def branches(self, is_too_long: Callable[[str], bool]) -> list[Branch]:
        """In the order of the turns. Rendering stops once a prompt `is_too_long` for any answer to follow it."""
        *earlier, last = self.chat.answers
        whole = self.whole
        if self._keeps_history(earlier):
            self.finder.say(whole.remarks, self.source, self.notes)
            return [Branch(whole.text, [whole.spans[i] for i in self.chat.answers])]

        branches: list[Branch] = []
        in_whole = []  # the answers that cannot be rendered alone
        remarks = {REWRITES} | self._remarks_on(last, whole)
        is_past_limit = False
        for i in earlier:
            follows_question = self.chat.messages[i - 1]["role"] == "user"
            if is_past_limit and not follows_question:  # only a new question makes a template shorten its history
                continue
            alone = self._as_last(i)
            if alone is None:
                in_whole.append(i)
                remarks |= self._remarks_on(i, whole)
                continue
            remarks |= self._remarks_on(i, alone)
            _append(branches, Branch(alone.text, [alone.spans[i]]))
            is_past_limit = is_too_long(alone.text[: alone.spans[i][0]])
            if is_past_limit and follows_question:
                break
        _append(branches, Branch(whole.text, [whole.spans[i] for i in (*in_whole, last)]))
        self.finder.say(remarks, self.source, self.notes)
        return branches

    def _keeps_history(self, earlier: list[int]) -> bool:
        """A template treats turns of one kind alike, and rewrites old ones first. So each kind's first one tells."""
        shapes = [(turn["role"], "tool_calls" in turn, self.finder.has_reasoning(turn)) for turn in self.chat.messages]
        first_of_kind: dict[object, int] = {}
        for i in earlier:
            with_neighbours = tuple(shapes[max(0, i - 1) : i + 2])
            first_of_kind.setdefault(with_neighbours, i)

        for i in first_of_kind.values():
            alone = self._as_last(i)
            if alone is not None and _prompt_and_answer(alone, i) != _prompt_and_answer(self.whole, i):
                return False
        return True

    def _as_last(self, i: int) -> Answers | None:
        """None for an answer that opens the chat, and so has no prompt, or that the template refuses as a last one."""
        if i > 0 and i not in self._alone:
            self._alone[i] = self._render(self.chat.messages[: i + 1]) or self._render_with_sequel(i)
        return self._alone.get(i)

    def _render_with_sequel(self, i: int) -> Answers | None:
        """Some templates take a turn of calls only with what follows it, which is then cut off again."""
        messages = self.chat.messages
        end = i + 2
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        found = self._render(messages[: i + 1] + as_context(messages[i + 1 : end]))
        return found and replace(found, text=found.text[: found.spans[i][1]])

    def _render(self, messages: list[Message]) -> Answers | None:
        try:
            return self.finder.locate(replace(self.chat, messages=messages), self.source, Notes())
        except TemplateLimitError:
            raise
        except UserError:
            return None

    def _remarks_on(self, i: int, found: Answers) -> set[str]:
        """Without those on the turns before answer i, which are only its prompt here."""
        on_earlier = {DROPS_REASONING, KEEPS_UNASKED_REASONING, NO_EARLIER_STOP.format(self.finder.template.stop_token)}
        remarks = found.remarks - on_earlier
        if self.finder.has_reasoning(self.chat.messages[i]) and not self.finder.has_kept_reasoning(self.chat, found, i):
            remarks.add(DROPS_REASONING)
        return remarks


def _prompt_and_answer(found: Answers, i: int) -> tuple[str, str]:
    """Qwen3 puts an empty thought before a last answer alone. That is no reason to split a chat."""
    start, end = found.spans[i]
    return found.text[:start], without_empty_reasoning(found.text[start:end])


def _append(branches: list[Branch], branch: Branch) -> None:
    """It takes in the branch before it, if that is its start."""
    if branches and branches[-1].is_start_of(branch.text):
        branch = Branch(branch.text, sorted(branches.pop().answers + branch.answers))
    branches.append(branch)
