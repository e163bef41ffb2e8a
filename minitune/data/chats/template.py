"""A chat -> its text under the model's stock template, and where the answers are in it.

A template does not say where its answers are, so we ask it. Each message gets a mark at its end, and:

    an answer starts where the template's generation prompt ends: what a served model would write next
    an answer ends after its mark, and the end-of-turn token that follows

The marks are then taken out, and the text must equal the one rendered without them. A mark that never
comes out shows that the template dropped a message. A turn with tool calls has no one end to mark, so it
is found by rendering the chat up to it.
"""

import json
import re
from datetime import datetime
from os.path import commonprefix
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minitune.data.chats.messages import END_THINK, THINK, Chat, Message
from minitune.data.chats.tokenizer import Tokenizer
from minitune.data.chats.vocabulary import any_of
from minitune.data.notes import Notes
from minitune.errors import UserError, first_line

MARK = re.compile("\ufdd0end([0-9]+)\ufdd0")
QUOTED = "\ufdd0quoted\ufdd0"  # comes before a turn marker that is a message's own text
Span = tuple[int, int]


class ChatTemplate:
    def __init__(self, source: str, name: str, tokenizer: Tokenizer, now: datetime) -> None:
        self.source, self.name, self.variables = source, name, tokenizer.named
        self.template = _compile(source, name, now)
        self.template.globals = dict(self.template.globals)  # Jinja copies them for each render, slowly from a ChainMap

        self._headers: dict[tuple[str, str], str] = {}

        probe = Chat([{"role": role, "content": "x"} for role in ("user", "assistant")])
        self.sample = self.render(_marked(probe), "data.chat_template")
        self.markers = {token for token in tokenizer.added if self._is_marker(token, tokenizer)}

        tail = MARK.split(self.sample)[-1].strip()  # what follows an answer: `<|im_end|>`, or nothing at all
        token = re.search(any_of(self.markers), tail)
        self.stop_token = token[0] if token else None
        self.stop = re.compile(f"(?<!{QUOTED}){re.escape(token[0])}") if token else None
        closings = [tail[: token.end()], *self.markers] if token else [tail]
        self.closing = re.compile(rf"\s*(?:{any_of(closings)})" if tail else "")

    def _is_marker(self, token: str, tokenizer: Tokenizer) -> bool:
        """Whether a token gives a chat its structure, so that a message may quote it and must not forge it."""
        if token in tokenizer.named.values():
            return True
        if token in (THINK, END_THINK) or len(token.strip()) < 2 or token.strip()[0].isalnum():
            return False
        # The sample has no system turn and no tools. Their markers are in the source, beside tags like <tool_call>.
        is_content = re.fullmatch("</?[a-z_]+>", token) or token in tokenizer.requested
        return token in self.sample or (token in self.source and not is_content)

    def render(self, chat: Chat, source: str, turns: int | None = None, prompt: bool = False) -> str:
        """The first `turns` messages, and then if `prompt`, what makes the model answer."""
        variables = {"messages": chat.messages[:turns], "tools": chat.tools, "documents": None} | self.variables
        try:
            return self.template.render(variables, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can fail in any way
            raise self._error(source, f"refuses this chat: {first_line(error)}. Change the turns to suit it") from None

    def find_answers(self, chat: Chat, source: str, notes: Notes) -> tuple[str, list[Span]]:
        """The text, and the characters of each of `chat.answers`."""
        try:
            text, spans, remarks = self._find(chat, source)
        except UserError as error:
            if not any("tool_calls" in message for message in chat.messages):
                raise
            try:
                text, spans, remarks = self._find(_in_openais_form(chat), source)
            except UserError:
                raise error from None
        if self.stop is None:
            remarks.add("ends an answer with no token that a server stops at")
        for remark in sorted(remarks):
            notes.add(source, f"the template in {self.name} {remark}.")
        return text, [spans[i] for i in chat.answers]

    def _find(self, chat: Chat, source: str) -> tuple[str, dict[int, Span], set[str]]:
        marked = _marked(chat)
        text, ends = _unmark(self.render(marked, source))
        if text != self.render(chat, source):
            raise self._error(source, "rewrites these messages, so their ends cannot be found. Write the row as `text`")
        if chat.tools and text == self.render(Chat(chat.messages), source):
            raise self._error(source, "drops the list of tools. Choose a model whose template has tools")

        spans, remarks, done = {}, set[str](), 0
        for i, message in enumerate(chat.messages):
            content, calls = (message["content"] or "").strip(), message.get("tool_calls")
            if content and not calls and i not in ends:
                raise self._error(source, f"drops message {i + 1} ({message['role']}). Move its text into another turn")
            if message["role"] == "assistant" and (content or calls):
                anchor, header = self._header(marked, i, content, text, ends, source)
                start = max(done, anchor + _shared(header, text, anchor))
                if calls:
                    done = self._end_of_calls(marked, i, text, ends, start, source)
                else:
                    done = closing.end() if (closing := self.closing.match(text, ends[i])) else ends[i]
                    if text.endswith(content, 0, ends[i]):  # an answer may happen to begin as the prompt ends
                        start = min(start, ends[i] - len(content)) if header else ends[i] - len(content)
                if END_THINK in content and END_THINK not in text[start:done]:
                    if i == chat.answers[-1] and not calls:
                        # The template deleted the reasoning. Put it back, as the model must write it when served.
                        answer = content.removeprefix(THINK).lstrip() if header.rstrip().endswith(THINK) else content
                        prompt, answer = text[:anchor] + header, answer + text[ends[i] : done]
                        spans[i] = len(prompt), len(prompt) + len(answer)
                        return prompt + answer + text[done:], spans, remarks
                    remarks.add("drops the reasoning of an earlier turn")
                spans[i] = start, done
            if i in ends and not _ends_with(text, ends[i], content.rpartition(END_THINK)[2]):
                remarks.add("changes the text of a message")
        return text, spans, remarks

    def _header(
        self, marked: Chat, i: int, content: str, text: str, ends: dict[int, int], source: str
    ) -> tuple[int, str]:
        """The generation prompt before answer i. What lies between two messages recurs, and so does its prompt."""
        if i - 1 not in ends or i not in ends or not text.endswith(content, 0, ends[i]):
            return self._after_last_mark(marked, i, ends, source, prompt=True)
        between = marked.messages[i - 1]["role"], text[ends[i - 1] : ends[i] - len(content)]
        if between not in self._headers:
            anchor, header = self._after_last_mark(marked, i, ends, source, prompt=True)
            if anchor != ends[i - 1] or len(self._headers) > 100:
                return anchor, header
            self._headers[between] = header
        return ends[i - 1], self._headers[between]

    def _after_last_mark(
        self, marked: Chat, turns: int, ends: dict[int, int], source: str, prompt: bool
    ) -> tuple[int, str]:
        """Render the first `turns` messages. Returns their last mark's place in the whole text, and what follows it."""
        if turns == 0:
            return 0, ""
        *before, after = MARK.split(self.render(marked, source, turns, prompt))
        return ends.get(int(before[-1]), 0) if before else 0, after

    def _end_of_calls(self, marked: Chat, i: int, text: str, ends: dict[int, int], start: int, source: str) -> int:
        """At the stop token, which must come before the next message's end. Or else where the turn's text ends."""
        limit = min((end for end in ends.values() if end > start), default=len(text))
        if self.stop and (stop := self.stop.search(text, start, limit)):
            end = stop.end()
        else:
            anchor, turn = self._after_last_mark(marked, i + 1, ends, source, prompt=False)
            end = anchor + _shared(turn.rstrip(), text, anchor)
        functions = [call["function"] for call in marked.messages[i]["tool_calls"]]
        written = text[start:end]
        if any(written.count(f["name"]) < sum(other["name"] == f["name"] for other in functions) for f in functions):
            raise self._error(
                source, f"drops the tool calls of message {i + 1}. Choose a model whose template has tools"
            )
        if _squeezed((marked.messages[i]["content"] or "").rpartition(END_THINK)[2]) not in _squeezed(written):
            raise self._error(source, f"drops the text beside the tool calls of message {i + 1}. Remove that text")
        if (
            END_THINK in (marked.messages[i]["content"] or "")
            and END_THINK not in written
            and i == len(marked.messages) - 1
        ):
            raise self._error(source, f"drops the reasoning beside the tool calls of message {i + 1}. Remove it")
        return end

    def _error(self, source: str, problem: str) -> UserError:
        return UserError(f"{source}: the chat template in {self.name} {problem}, or set data.chat_template.")


def _shared(start: str, text: str, at: int) -> int:
    """How much of `start` the text has at `at`."""
    return len(start) if text.startswith(start, at) else len(commonprefix([start, text[at : at + len(start)]]))


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _ends_with(text: str, end: int, content: str) -> bool:
    """Whether `content` is there, though its whitespace may differ, or it may be written as a JSON string."""
    if text.endswith(content, 0, end):
        return True
    spellings = content, json.dumps(content, ensure_ascii=False)[1:-1]
    return _squeezed(text[max(0, end - 8 * len(content)) : end]).endswith(tuple(map(_squeezed, spellings)))


def _marked(chat: Chat) -> Chat:
    """The mark goes before any trailing whitespace, so that a template can still trim it."""
    marked = list(chat.messages)
    for i, message in enumerate(marked):
        if "tool_calls" not in message and (body := message["content"].rstrip()):
            marked[i] = message | {"content": f"{body}\ufdd0end{i}\ufdd0{message['content'][len(body) :]}"}
    return Chat(marked, chat.tools)


def _unmark(marked: str) -> tuple[str, dict[int, int]]:
    """The text without marks, and where each message ends in it."""
    text, *rest = MARK.split(marked)
    ends = {}
    for index, following in zip(rest[0::2], rest[1::2], strict=True):
        ends[int(index)] = len(text)
        text += following
    return text, ends


def _in_openais_form(chat: Chat) -> Chat:
    """Some templates, such as DeepSeek's, take a call's arguments as a string, and only beside a null content."""

    def convert(message: Message) -> Message:
        calls = [
            call
            | {
                "function": call["function"]
                | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
            }
            for call in message["tool_calls"]
        ]
        return message | {"content": message["content"] or None, "tool_calls": calls}

    return Chat([convert(message) if "tool_calls" in message else message for message in chat.messages], chat.tools)


def _compile(source: str, name: str, now: datetime) -> jinja2.Template:
    """In a sandbox, since templates are downloaded, and with the settings and helpers that they are written for."""

    def fail(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals.update(raise_exception=fail, strftime_now=now.strftime)
    # Some templates wrap answers in {% generation %}, for trainers that need it. It writes nothing.
    source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", source)
    source = re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source)
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"{name}:{error.lineno}: the chat template is not valid Jinja ({error.message}). Mend it."
        ) from None
