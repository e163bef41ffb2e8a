"""A model's stock chat template: a Jinja program that writes a chat as text.

A template declares nothing about itself. So we render a sample chat, with a mark at the end of each message, and
read off which tokens give a chat its structure and which one ends an answer. `answers.py` uses the same marks.
"""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minitune.config import DataConfig
from minitune.data.chats.messages import END_THINK, THINK, Chat
from minitune.data.chats.tokenizer import Tokenizer
from minitune.data.chats.vocabulary import any_of
from minitune.errors import UserError, first_line
from minitune.io.files import read_text

# U+FDD0 is set aside for a program's own use, and is in no real text.
END_MARK = re.compile("\ufdd0end([0-9]+)\ufdd0")  # with the index of the message that ends there
QUOTED = "\ufdd0quoted\ufdd0"  # comes before a turn marker that is a message's own text


class ChatTemplate:
    """A compiled template, and the tokens that it puts around messages."""

    def __init__(self, source: str, name: str, tokenizer: Tokenizer, now: datetime) -> None:
        self.source = source
        self.name = name
        self.special_tokens = tokenizer.named  # templates read bos_token and its like
        self.compiled = _compile(source, name, now)

        sample_chat = Chat([{"role": "user", "content": "x"}, {"role": "assistant", "content": "x"}])
        self.sample = self.render(with_end_marks(sample_chat), "data.chat_template")
        self.markers = {token for token in tokenizer.added if self._is_marker(token, tokenizer)}

        self.after_answer = END_MARK.split(self.sample)[-1].strip()  # `<|im_end|>`, say, or nothing at all
        first_marker = re.search(any_of(self.markers), self.after_answer)
        self.stop_token = first_marker[0] if first_marker else None

    def _is_marker(self, token: str, tokenizer: Tokenizer) -> bool:
        """Whether a token gives a chat its structure, so that a message may quote it and must not forge it."""
        if token in tokenizer.named.values():
            return True
        if token in (THINK, END_THINK):
            return False
        text = token.strip()
        if len(text) < 2 or text[0].isalnum():  # added whitespace, letters and words
            return False
        if token in self.sample:
            return True
        # The sample has no system turn and no tools. Their markers are in the source, beside tags like <tool_call>.
        is_tag = re.fullmatch("</?[a-z_]+>", token) is not None
        return token in self.source and not is_tag and token not in tokenizer.requested

    def render(self, chat: Chat, source: str, turns: int | None = None, prompt: bool = False) -> str:
        """The first `turns` messages, and then if `prompt`, the generation prompt, which makes the model answer."""
        variables = {"messages": chat.messages[:turns], "tools": chat.tools, "documents": None} | self.special_tokens
        try:
            return self.compiled.render(variables, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can fail in any way
            raise self.error(source, f"refuses this chat: {first_line(error)}. Change the turns to suit it") from None

    def error(self, source: str, problem: str) -> UserError:
        return UserError(f"{source}: the chat template in {self.name} {problem}, or set data.chat_template.")


def choose_template(config: DataConfig, tokenizer: Tokenizer, now: datetime) -> ChatTemplate | None:
    """The template that `data.chat_template` names."""
    setting = config.chat_template
    if setting == "none":
        return None
    if setting == "auto":
        own = tokenizer.chat_templates().get("default")
        if own is None:
            return None
        source, path = own
        return ChatTemplate(source, f"the model's {path.name}", tokenizer, now)
    path = Path(setting).expanduser()
    if not path.is_file():
        raise UserError(f"data.chat_template: there is no file {setting}. Set it to auto, none or a .jinja file.")
    return ChatTemplate(read_text(path), setting, tokenizer, now)


def with_end_marks(chat: Chat) -> Chat:
    """Marks the end of each message that has text and no tool calls."""
    messages = []
    for index, message in enumerate(chat.messages):
        if "tool_calls" not in message and message["content"].strip():
            # The mark goes before any trailing whitespace, so that a template can still trim it.
            body = message["content"].rstrip()
            whitespace = message["content"][len(body) :]
            message = message | {"content": f"{body}\ufdd0end{index}\ufdd0{whitespace}"}
        messages.append(message)
    return Chat(messages, chat.tools)


def remove_end_marks(marked_text: str) -> tuple[str, dict[int, int]]:
    """The text without marks, and for each message's index, where it ends in that text."""
    text, *rest = END_MARK.split(marked_text)  # text, index, text, index, ..., text
    ends = {}
    for index, following in zip(rest[0::2], rest[1::2], strict=True):
        ends[int(index)] = len(text)
        text += following
    return text, ends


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
        compiled = sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"{name}:{error.lineno}: the chat template is not valid Jinja ({error.message}). Mend it."
        ) from None
    compiled.globals = dict(compiled.globals)  # Jinja copies them for each render, slowly from a ChainMap
    return compiled
