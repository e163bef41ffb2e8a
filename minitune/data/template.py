"""A chat -> its text under the model's stock template, cut into prompt pieces and answer pieces.

A template does not say where its answers are, so we ask it. Each message gets a mark at its end, and:

    an answer starts where the template's generation prompt ends: what a served model would write next
    an answer ends after its mark, and the end-of-turn token that follows

The marks are then taken out, and the text must equal the one rendered without them. A mark that never
comes out shows that the template dropped a message.
"""

import json
import os
import re
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minitune.data.notes import Notes
from minitune.data.rows import Message
from minitune.data.tokenizer import Tokenizer
from minitune.data.vocabulary import any_of
from minitune.errors import UserError, first_line

MARK = re.compile("\ufdd0end([0-9]+)\ufdd0")
THINK, END_THINK = "<think>", "</think>"


class Piece(NamedTuple):
    text: str
    is_answer: bool


class ChatTemplate:
    def __init__(self, source: str, name: str, tokenizer: Tokenizer) -> None:
        self.source, self.name, self.variables = source, name, tokenizer.named
        self.template = _compile(source, name)

        probe = [{"role": role, "content": "x"} for role in ("user", "assistant")]
        sample = self.render(_marked(probe), "data.chat_template")
        tokens = [token for token in tokenizer.added if token.strip() and token not in (THINK, END_THINK)]
        # What a message may quote and must not be able to forge.
        self.markers = {token for token in tokens if token in sample or token in tokenizer.named.values()}

        tail = MARK.split(sample)[-1].strip()  # what follows an answer: `<|im_end|>`, or nothing at all
        token = re.search(any_of(self.markers), tail)
        self.has_stop_token = token is not None
        closings = [tail[: token.end()], *self.markers] if token else [tail]
        self.closing = re.compile(rf"\s*(?:{any_of(closings)})" if tail else "")

    def render(self, messages: list[Message], source: str, generation_prompt: bool = False) -> str:
        try:
            return self.template.render(
                messages=messages, add_generation_prompt=generation_prompt, tools=None, documents=None, **self.variables
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(
                f"{source}: the chat template in {self.name} refuses this chat: {first_line(error)}. "
                "Change the turns to suit it, or set data.chat_template."
            ) from None

    def pieces(self, messages: list[Message], source: str, notes: Notes) -> list[Piece]:
        marked = _marked(messages)
        text, ends = _unmark(self.render(marked, source))
        if text != self.render(messages, source):
            raise UserError(
                f"{source}: the chat template in {self.name} rewrites these messages, so their ends cannot be "
                "found. Set data.chat_template to another, or write the row out as `text`."
            )
        if not self.has_stop_token:
            notes.add(source, f"the template in {self.name} ends an answer with no token that a server stops at.")

        pieces: list[Piece] = []
        done = 0
        for i, message in enumerate(messages):
            if not (content := message["content"].strip()):
                continue
            if i not in ends:
                raise UserError(
                    f"{source}: the chat template in {self.name} drops message {i + 1} ({message['role']}). "
                    "Move its text into another turn, or set data.chat_template."
                )
            whole = text.endswith(content, 0, ends[i])
            if message["role"] == "assistant":
                anchor, header = self._header(marked[:i], ends, source)
                closing = self.closing.match(text, ends[i])
                end = closing.end() if closing else ends[i]
                if i == len(messages) - 1 and END_THINK in content and END_THINK not in text[anchor:end]:
                    # The template deleted the reasoning. Put it back, as the model must write it when served.
                    opened = header.rstrip().endswith(THINK)
                    answer = content.removeprefix(THINK).lstrip() if opened else content
                    prompt = Piece(text[done:anchor] + header, False)
                    return [*pieces, prompt, Piece(answer + text[ends[i] : end], True), Piece(text[end:], False)]
                start = anchor + len(os.path.commonprefix([header, text[anchor : ends[i]]]))
                if whole:
                    start = min(start, ends[i] - len(content)) if header else ends[i] - len(content)
                pieces += [Piece(text[done:start], False), Piece(text[max(done, start) : end], True)]
                done = end
            if not whole and not _keeps_words(content, text[: ends[i]]):
                lost = "drops the reasoning of an earlier turn" if END_THINK in content else "changes a message"
                notes.add(source, f"the template in {self.name} {lost}.")
        return [*pieces, Piece(text[done:], False)]

    def _header(self, earlier: list[Message], ends: dict[int, int], source: str) -> tuple[int, str]:
        """Where the last message before an answer ends, and the generation prompt's text from there on."""
        if not earlier:
            return 0, ""
        *before, header = MARK.split(self.render(earlier, source, generation_prompt=True))
        return ends.get(int(before[-1]), 0) if before else 0, header


def _keeps_words(content: str, text: str) -> bool:
    """Whether `text` ends with `content`, but for whitespace."""
    return "".join(text.split()).endswith("".join(content.split()))


def _marked(messages: list[Message]) -> list[Message]:
    """The mark goes before any trailing whitespace, so that a template can still trim it."""
    marked = []
    for i, message in enumerate(messages):
        body = message["content"].rstrip()
        mark = f"\ufdd0end{i}\ufdd0" if body else ""
        marked.append({**message, "content": body + mark + message["content"][len(body) :]})
    return marked


def _unmark(marked: str) -> tuple[str, dict[int, int]]:
    """The text without marks, and where each message ends in it."""
    text, *rest = MARK.split(marked)
    ends = {}
    for index, following in zip(rest[0::2], rest[1::2], strict=True):
        ends[int(index)] = len(text)
        text += following
    return text, ends


def _compile(source: str, name: str) -> jinja2.Template:
    """In a sandbox, since templates are downloaded, and with the settings and helpers that they are written for."""

    def fail(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals.update(raise_exception=fail, strftime_now=datetime.now().strftime)
    # Some templates wrap answers in {% generation %}, for trainers that need it. It writes nothing.
    source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", source)
    source = re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source)
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"{name}:{error.lineno}: the chat template is not valid Jinja ({error.message}). Mend it."
        ) from None
