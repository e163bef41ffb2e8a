"""Where the answers are in a chat's text.

A template does not say where its answers are, so we ask it. Each message gets a mark at its end, and:

    an answer starts where the template's generation prompt ends: what a served model would write next
    an answer ends after its mark, and the end-of-turn token that follows

The marks are then taken out, and the text must equal the one rendered without them. A mark that never
comes out shows that the template dropped a message. A turn with tool calls has no one end to mark, so it
is found by rendering the chat up to it.
"""

import json
import re
from dataclasses import dataclass, field
from os.path import commonprefix

from minitune.data.chats.messages import END_THINK, THINK, Chat, Message
from minitune.data.chats.template import END_MARK, QUOTED, ChatTemplate, remove_end_marks, with_end_marks
from minitune.data.chats.vocabulary import any_of
from minitune.data.notes import Notes
from minitune.errors import UserError

Span = tuple[int, int]  # the first character, and the one after the last
MOST_CACHED_PROMPTS = 100


@dataclass
class ChatText:
    """A chat as the template writes it, and what has been found in it."""

    marked: Chat  # the chat, with its end marks
    source: str
    text: str  # without them
    ends: dict[int, int]  # a message's index -> where its content ends in the text
    answers: dict[int, Span] = field(default_factory=dict)  # by the message's index
    remarks: set[str] = field(default_factory=set)  # what the template does that the user should know


class AnswerFinder:
    """Renders chats with one template, and finds the characters that the assistant writes."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._generation_prompts: dict[tuple[str, str], str] = {}

        # `stop` finds the template's own stop token, and `closing` matches all that ends an answer's turn.
        stop_token = template.stop_token
        after_answer = template.after_answer
        self.stop: re.Pattern[str] | None = None
        closings = [after_answer]
        if stop_token is not None:
            self.stop = re.compile(f"(?<!{QUOTED}){re.escape(stop_token)}")
            before_stop = after_answer.partition(stop_token)[0]
            closings = [before_stop + stop_token, *template.markers]
        self.closing = re.compile(rf"\s*(?:{any_of(closings)})" if after_answer else "")

    def find(self, chat: Chat, source: str, notes: Notes) -> tuple[str, list[Span]]:
        """The text, and the characters of each of `chat.answers`."""
        try:
            found = self._find(chat, source)
        except UserError as error:
            if not any("tool_calls" in message for message in chat.messages):
                raise
            try:
                found = self._find(_with_arguments_as_strings(chat), source)
            except UserError:
                raise error from None
        if self.stop is None:
            found.remarks.add("ends an answer with no token that a server stops at")
        for remark in sorted(found.remarks):
            notes.add(source, f"the template in {self.template.name} {remark}.")
        return found.text, [found.answers[i] for i in chat.answers]

    def _find(self, chat: Chat, source: str) -> ChatText:
        found = self._render(chat, source)
        previous_end = 0  # of the last answer found
        for i, message in enumerate(chat.messages):
            content = (message["content"] or "").strip()
            has_calls = bool(message.get("tool_calls"))
            if content and not has_calls and i not in found.ends:
                raise self.template.error(
                    source, f"drops message {i + 1} ({message['role']}). Move its text into another turn"
                )

            if message["role"] == "assistant" and (content or has_calls):
                # The answer starts where the text parts from the generation prompt.
                prompt_start, prompt = self._generation_prompt(found, i, content)
                start = max(previous_end, prompt_start + _common_length(prompt, found.text, prompt_start))
                if has_calls:
                    end = self._end_of_calls(found, i, start)
                    self._check_calls(found, i, found.text[start:end])
                else:
                    end = self._end_of_turn(found, i)
                    if found.text.endswith(content, 0, found.ends[i]):  # an answer may begin as the prompt ends
                        content_start = found.ends[i] - len(content)
                        start = min(start, content_start) if prompt else content_start
                found.answers[i] = (start, end)
                previous_end = end

                # Many templates delete reasoning. The model must still learn to write that of the last answer.
                if END_THINK in content and END_THINK not in found.text[start:end]:
                    if i == chat.answers[-1] and not has_calls:
                        _restore_reasoning(found, i, content, prompt_start, prompt)
                        return found
                    found.remarks.add("drops the reasoning of an earlier turn")

            if i in found.ends and not _ends_with(found.text, found.ends[i], _after_reasoning(content)):
                found.remarks.add("changes the text of a message")
        return found

    def _render(self, chat: Chat, source: str) -> ChatText:
        template = self.template
        marked = with_end_marks(chat)
        text, ends = remove_end_marks(template.render(marked, source))
        if text != template.render(chat, source):
            raise template.error(
                source, "rewrites these messages, so their ends cannot be found. Write the row as `text`"
            )
        if chat.tools and text == template.render(Chat(chat.messages), source):
            raise template.error(source, "drops the list of tools. Choose a model whose template has tools")
        return ChatText(marked, source, text, ends)

    def _generation_prompt(self, found: ChatText, i: int, content: str) -> tuple[int, str]:
        """Where the last marked message before answer i ends, and what a server would send from there on."""
        ends = found.ends
        if i - 1 not in ends or i not in ends or not found.text.endswith(content, 0, ends[i]):
            return self._render_up_to(found, i, prompt=True)

        # Rendering is slow. What lies between two messages recurs, and so does the prompt that goes with it.
        previous_role = found.marked.messages[i - 1]["role"]
        between = found.text[ends[i - 1] : ends[i] - len(content)]
        key = (previous_role, between)
        if key not in self._generation_prompts:
            start, prompt = self._render_up_to(found, i, prompt=True)
            if start != ends[i - 1] or len(self._generation_prompts) > MOST_CACHED_PROMPTS:
                return start, prompt
            self._generation_prompts[key] = prompt
        return ends[i - 1], self._generation_prompts[key]

    def _render_up_to(self, found: ChatText, turns: int, prompt: bool) -> tuple[int, str]:
        """Renders the first `turns` messages. Returns their last mark's place in the whole text, and what follows."""
        if turns == 0:
            return 0, ""
        parts = END_MARK.split(self.template.render(found.marked, found.source, turns, prompt))
        if len(parts) == 1:  # there is no mark
            return 0, parts[0]
        last_marked = int(parts[-2])
        return found.ends.get(last_marked, 0), parts[-1]

    def _end_of_turn(self, found: ChatText, i: int) -> int:
        closing = self.closing.match(found.text, found.ends[i])
        return closing.end() if closing else found.ends[i]

    def _end_of_calls(self, found: ChatText, i: int, start: int) -> int:
        """At the stop token, which must come before the next message's end. Or else where the turn's text ends."""
        if self.stop is not None:
            later_ends = [end for end in found.ends.values() if end > start]
            stop = self.stop.search(found.text, start, min(later_ends, default=len(found.text)))
            if stop:
                return stop.end()
        turn_start, turn = self._render_up_to(found, i + 1, prompt=False)
        return turn_start + _common_length(turn.rstrip(), found.text, turn_start)

    def _check_calls(self, found: ChatText, i: int, written: str) -> None:
        """No mark shows what the template dropped from a turn with tool calls, so its parts are looked for."""
        message = found.marked.messages[i]
        content = message["content"] or ""
        names = [call["function"]["name"] for call in message["tool_calls"]]
        is_last_message = i == len(found.marked.messages) - 1
        if any(written.count(name) < names.count(name) for name in names):
            problem = f"drops the tool calls of message {i + 1}. Choose a model whose template has tools"
        elif _without_spaces(_after_reasoning(content)) not in _without_spaces(written):
            problem = f"drops the text beside the tool calls of message {i + 1}. Remove that text"
        elif is_last_message and END_THINK in content and END_THINK not in written:
            problem = f"drops the reasoning beside the tool calls of message {i + 1}. Remove it"
        else:
            return
        raise self.template.error(found.source, problem)


def _restore_reasoning(found: ChatText, i: int, content: str, prompt_start: int, prompt: str) -> None:
    """Writes answer i whole, after the generation prompt, as the model must write it when it is served."""
    if prompt.rstrip().endswith(THINK):  # the prompt opens the reasoning itself
        content = content.removeprefix(THINK).lstrip()
    _, end = found.answers[i]
    closing = found.text[found.ends[i] : end]
    before = found.text[:prompt_start] + prompt
    answer = content + closing
    found.text = before + answer + found.text[end:]
    found.answers[i] = (len(before), len(before) + len(answer))


def _common_length(expected: str, text: str, position: int) -> int:
    """How much of the start of `expected` the text has at `position`."""
    if text.startswith(expected, position):
        return len(expected)
    return len(commonprefix([expected, text[position : position + len(expected)]]))


def _after_reasoning(content: str) -> str:
    return content.rpartition(END_THINK)[2]


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _ends_with(text: str, end: int, content: str) -> bool:
    """Whether `content` is there, though its whitespace may differ, or it may be written as a JSON string."""
    if text.endswith(content, 0, end):
        return True
    start = max(0, end - 8 * len(content))  # room for each character to be escaped
    written = _without_spaces(text[start:end])
    escaped = json.dumps(content, ensure_ascii=False)[1:-1]
    return written.endswith((_without_spaces(content), _without_spaces(escaped)))


def _with_arguments_as_strings(chat: Chat) -> Chat:
    """Some templates, such as DeepSeek's, take a call's arguments as a string, and only beside a null content."""
    messages: list[Message] = []
    for message in chat.messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                function = call["function"] | {"arguments": arguments}
                calls.append(call | {"function": function})
            message = message | {"content": message["content"] or None, "tool_calls": calls}
        messages.append(message)
    return Chat(messages, chat.tools)
