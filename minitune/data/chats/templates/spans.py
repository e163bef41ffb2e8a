"""Where the answers are in a chat's text.

A template does not say where its answers are, so we ask it. Each message has a mark at its end, and:

    an answer starts where the template's generation prompt ends: what a served model would write next
    an answer ends after its mark, and the end-of-turn token that follows

A turn with tool calls has no one end to mark, so it ends at the stop token, or where the chat up to it ends.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import islice
from os.path import commonprefix

from minitune.data.chats.messages import Chat
from minitune.data.chats.templates.channel import REASONING
from minitune.data.chats.templates.chat_text import ChatText, text_of
from minitune.data.chats.templates.marks import QUOTED
from minitune.data.chats.templates.template import ChatTemplate, Refusal
from minitune.data.chats.tokens.vocabulary import any_of

Span = tuple[int, int]  # the first character, and the one after the last
Prompt = tuple[int, str]  # a place in the text, and what a server would send from there on
MOST_CACHED_PROMPTS = 100
SHORT_CHAT = 12  # in messages. Past it, an excerpt stands in for the chat so far.


class SpanFinder:
    """Finds the characters that the assistant writes, under one template."""

    def __init__(self, template: ChatTemplate, legacy: bool, closers: Iterable[str] | None = None) -> None:
        """`closers` may end an earlier answer in place of the stop token. If they are not known, any marker may."""
        self.template = template
        self.legacy = legacy
        self._generation_prompts: dict[tuple[str, str, str], str] = {}

        # `stop` finds the template's own stop token, and `closing` matches all that ends an answer's turn.
        stop_token = template.stop_token
        after_answer = template.after_answer.strip()
        self.stop: re.Pattern[str] | None = None
        closings = [after_answer]
        if stop_token is not None:
            self.stop = re.compile(f"(?<!{QUOTED}){re.escape(stop_token)}")
            before_stop = after_answer.partition(stop_token)[0]
            closings = [before_stop + stop_token, *(template.markers if closers is None else closers)]
        self.closing = re.compile(rf"\s*(?:{any_of(closings)})" if after_answer else "")

    def span(self, found: ChatText, i: int, prompt: Prompt, previous_end: int) -> Span:
        """Of answer i. `previous_end` is that of the answer before it."""
        message = found.marked.plain.messages[i]
        start, unmatched = self.follow(found, prompt)
        start = max(previous_end, start)
        if message.get("tool_calls"):
            return start, self._end_of_calls(found, i, start)

        content = text_of(message)
        if found.text.endswith(content, 0, found.ends[i]):
            content_start = found.ends[i] - len(content)
            if not prompt[1]:
                start = content_start
            elif unmatched or self.legacy:  # an answer may by chance begin as the prompt ends
                start = min(start, content_start)
        closing = self.closing.match(found.text, found.ends[i])
        return start, closing.end() if closing else found.ends[i]

    def follow(self, found: ChatText, prompt: Prompt) -> tuple[int, str]:
        """Where the text parts from a generation prompt, and the rest of that prompt, which the text lacks."""
        position, expected = prompt
        length = _common_length(expected, found.text, position)
        if length == len(expected) or self.legacy:
            return position + length, expected[length:]

        position, expected = self._past_calls(found, prompt)
        length = _common_length(expected, found.text, position)

        # A template may close the previous message in another way when it is the last. The header comes after both.
        header = self.template.header
        in_prompt = expected.rfind(header)
        if header and length < in_prompt:
            headers = re.compile(re.escape(header)).finditer(found.text, position, found.next_mark(position))
            in_text = next(islice(headers, expected.count(header) - 1, None), None)  # past any turns of calls
            if in_text is not None:
                position = in_text.start()
                expected = expected[in_prompt:]
                length = _common_length(expected, found.text, position)
        length = _before_broken_tag(expected, length)
        return position + length, expected[length:]

    def _past_calls(self, found: ChatText, prompt: Prompt) -> Prompt:
        """The same prompt, from the end of its last turn of calls. The text may lack the reasoning before those."""
        position, expected = prompt
        if self._end_of_call_turn is None:
            return prompt
        in_prompt = list(self._end_of_call_turn.finditer(expected))
        in_text = list(self._end_of_call_turn.finditer(found.text, position, found.next_mark(position)))
        if not in_prompt or len(in_text) < len(in_prompt):
            return prompt
        return in_text[len(in_prompt) - 1].end(), expected[in_prompt[-1].end() :]

    @cached_property
    def _end_of_call_turn(self) -> re.Pattern[str] | None:
        """If calls have a stop token of their own."""
        token = self.template.call_format.stop_token
        return None if token is None or self.legacy else re.compile(f"(?<!{QUOTED}){re.escape(token)}")

    def generation_prompt(self, found: ChatText, i: int) -> Prompt:
        """That of answer i, from the last mark before it."""
        ends = found.ends
        chat = found.marked.plain
        content = text_of(chat.messages[i])
        is_intact = i in ends and found.text.endswith(content, 0, ends[i])
        if i == 0 and not self.legacy and (not is_intact or REASONING in chat.messages[0]):
            return self._first_header(found)
        if i - 1 not in ends or not is_intact:
            return self._render_up_to(found, i, prompt=True)

        # Rendering is slow. What lies between two messages recurs, and so does the prompt that goes with it.
        between = found.text[ends[i - 1] : ends[i] - len(content)]
        key = (chat.messages[i - 1]["role"], between, repr(chat.variables))
        if key not in self._generation_prompts:
            start, prompt = self._render_up_to(found, i, prompt=True)
            if start != ends[i - 1] or len(self._generation_prompts) > MOST_CACHED_PROMPTS:
                return start, prompt
            self._generation_prompts[key] = prompt
        return ends[i - 1], self._generation_prompts[key]

    def _first_header(self, found: ChatText) -> Prompt:
        """For an answer that opens its chat. Before it come the tools, and the template's own system turn."""
        header = re.search(f"(?<!{QUOTED}){re.escape(self.template.header)}", found.text)
        if header and header[0]:
            return header.start(), header[0]
        if found.marked.plain.tools or "tool_calls" in found.marked.plain.messages[0]:
            problem = "has no header to show the start of an answer that opens the chat. Put a user's turn first"
            raise self.template.error(found.source, problem)
        return 0, ""

    def _end_of_calls(self, found: ChatText, i: int, start: int) -> int:
        """At the stop token, which must come before the next message's end. Or else where the turn's text ends."""
        limit = found.next_mark(start)
        stop = self.stop and self.stop.search(found.text, start, limit)
        if self._end_of_call_turn is not None:
            own_stop = self._end_of_call_turn.search(found.text, start, stop.end() if stop else limit)
            if own_stop:
                return own_stop.end()

        following = found.marked.plain.messages[i + 1 : i + 2]
        may_be_past_reply = following and following[0]["role"] == "tool" and i + 1 not in found.ends
        if stop and (self.legacy or not may_be_past_reply):
            return stop.end()

        turn_start, turn = self._render_up_to(found, i + 1, prompt=False)
        turn = turn.rstrip()
        length = _common_length(turn, found.text, turn_start)
        if self.legacy:
            return turn_start + length
        if length == len(turn):
            return min(turn_start + length, stop.end() if stop else limit)

        # The template writes this turn in another way once others follow it, but still closes it with the same marker.
        last_markers = [marker for marker in self.template.markers if turn.endswith(marker)]
        closing = re.compile(f"(?<!{QUOTED})(?:{any_of(last_markers)})")
        end = closing.search(found.text, start, stop.end() if stop else limit) or stop
        return end.end() if end else turn_start + _before_broken_tag(turn, length)

    def _render_up_to(self, found: ChatText, turns: int, prompt: bool) -> Prompt:
        """How a rendering of the first `turns` messages ends: its last mark's place in the text, and what follows.

        To render them all for each answer would cost the square of the turns. So a long chat gives an excerpt, which
        is trusted if it differs from the text in the same way as one that proved right before.
        """
        if turns == 0:
            return 0, ""
        guess = self._render_excerpt(found, turns, prompt) if turns > SHORT_CHAT and not self.legacy else None
        if guess is None:
            return self._render_ending(found, found.marked.chat, turns, prompt)

        position, ending = guess
        difference = (prompt, ending[_common_length(ending, found.text, position) :])
        if difference in found.trusted:
            return guess
        exact = self._render_ending(found, found.marked.chat, turns, prompt)
        if exact == guess:
            found.trusted.add(difference)
        return exact

    def _render_excerpt(self, found: ChatText, turns: int, prompt: bool) -> Prompt | None:
        """The chat's opening, and then its messages from the last answer that has a mark in it or after it."""
        messages = found.marked.chat.messages
        first = turns - 1
        while first > 0 and first not in found.ends:
            first -= 1
        while first > 0 and messages[first]["role"] != "assistant":
            first -= 1
        if first < len(found.opening.messages):
            return None
        excerpt = replace(found.opening, messages=found.opening.messages + messages[first:turns])
        try:
            return self._render_ending(found, excerpt, turns, prompt, is_excerpt=True)
        except Refusal:
            return None

    def _render_ending(self, found: ChatText, chat: Chat, turns: int, prompt: bool, is_excerpt: bool = False) -> Prompt:
        text = self.template.render(chat, found.source, None if is_excerpt else turns, prompt)
        last_marked, ending = found.marked.split_last(text, turns)
        return (0 if last_marked is None else found.ends.get(last_marked, 0)), ending


def _common_length(expected: str, text: str, position: int) -> int:
    """How much of the start of `expected` the text has at `position`."""
    if text.startswith(expected, position):
        return len(expected)
    return len(commonprefix([expected, text[position : position + len(expected)]]))


def _before_broken_tag(text: str, length: int) -> int:
    """`<think>` and `<tool_call>` begin alike, but have nothing in common."""
    tag_start = text.rfind("<", 0, length)
    return tag_start if length < len(text) and tag_start > text.rfind(">", 0, length) else length
