"""A model's stock chat template: a Jinja program that writes a chat as text.

A template declares nothing about itself. So we render a sample chat, with a mark at the end of each message, and
read off which tokens give a chat its structure, what opens an answer, and which token ends one.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

from minitune.config import DataConfig
from minitune.data.chats.messages import END_THINK, THINK, Chat, Message
from minitune.data.chats.templates.call_format import CallFormat, find_call_format
from minitune.data.chats.templates.channel import REASONING, Channel, find_channel
from minitune.data.chats.templates.marks import END_MARK, MarkedChat
from minitune.data.chats.templates.sandbox.budget import OverBudget
from minitune.data.chats.templates.sandbox.program import Program
from minitune.data.chats.tokens.tokenizer import Tokenizer
from minitune.data.chats.tokens.vocabulary import any_of
from minitune.errors import UserError, closest, first_line, logger
from minitune.io.files import read_text

SETTING = "data.chat_template"
SAMPLE_CHAT = Chat([{"role": "user", "content": "x"}, {"role": "assistant", "content": "x"}])
SAMPLE_PARAMETERS = {"type": "object", "properties": {}}
SAMPLE_TOOLS = [{"type": "function", "function": {"name": "x", "description": "x", "parameters": SAMPLE_PARAMETERS}}]
LONGEST_HEADER = 100  # characters
RESERVED = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now", "namespace", "range")


class Refusal(UserError):
    """A template failed on a chat, which it may take in another form."""


class TemplateLimitError(UserError):
    """A template passed a limit. That is no fault of one row, so `data.bad_rows=skip` does not go on to the next."""


class ChatTemplate:
    """A compiled template, and the tokens that it puts around messages."""

    def __init__(
        self,
        source: str,
        name: str,
        tokenizer: Tokenizer,
        now: datetime,
        variables: Mapping[str, Any] | None = None,
        tool_use: tuple[str, str] | None = None,
    ) -> None:
        """`tool_use` is the source and the name of another template, for the chats that have tools."""
        self.source = source
        self.name = name
        self.tokenizer = tokenizer
        self.now = now
        self.tool_use = tool_use
        self.variables = dict(variables or {})
        self.check_variables(self.variables, "data.template_vars")
        self.program = Program(source, name, now)
        # What it may look for in a message, such as `</tool_response>`.
        self.keywords = tuple(string.strip() for string in self.program.strings if len(string.strip()) > 2)

        self.sample_chat, self.sample = self._render_sample()
        self.markers = {token for token in tokenizer.added if self._is_marker(token, tokenizer)}

        self.after_answer = END_MARK.split(self.sample)[-1]  # `<|im_end|>\n`, say, or nothing at all
        self.stop_token = next(iter(self.find_markers(self.after_answer.strip())), None)

    def _render_sample(self) -> tuple[Chat, str]:
        chat = MarkedChat(SAMPLE_CHAT).chat
        try:
            return chat, self.render(chat, SETTING)
        except Refusal as refusal:
            chat = replace(chat, tools=SAMPLE_TOOLS)  # a template for tool use may not run without any
            try:
                return chat, self.render(chat, SETTING)
            except Refusal:
                raise refusal from None

    def _is_marker(self, token: str, tokenizer: Tokenizer) -> bool:
        """Whether a token gives a chat its structure, so that a message may quote it and must not forge it."""
        if token in tokenizer.named.values():
            return True
        if token in (THINK, END_THINK):
            return False
        text = token.strip()
        if len(text) < 2 or text[0].isalnum():  # added whitespace, letters and words
            return False
        is_tag = re.fullmatch("</?[a-z_]+>", token) is not None
        if token in self.sample:
            return not (is_tag and self.sample_chat.tools)
        # The sample has no system turn and no tools. Their markers are in the source, beside tags like <tool_call>.
        return token in self.source and not is_tag and token not in tokenizer.requested

    def find_markers(self, text: str) -> list[str]:
        return re.findall(any_of(self.markers), text)

    def try_sample(self, messages: Sequence[Message], prompt: bool = False, /, **variables: Any) -> str:
        """The text of a made-up chat, or "" if the template refuses it."""
        has_calls = any("tool_calls" in message for message in messages)
        chat = Chat(list(messages), SAMPLE_TOOLS if has_calls else self.sample_chat.tools, variables)
        try:
            return self.render(chat, SETTING, prompt=prompt)
        except Refusal:
            return ""

    @cached_property
    def channel(self) -> Channel | None:
        """Its own place for reasoning, if that is not between <think> tags."""
        return find_channel(self.try_sample, self.header, self.find_markers)

    @cached_property
    def call_format(self) -> CallFormat:
        return find_call_format(self.try_sample, self.stop_token, self.find_markers)

    @property
    def stop_tokens(self) -> list[str]:
        """The one that ends an answer, and the one that ends a turn of tool calls if that is another."""
        tokens = [self.stop_token, self.call_format.stop_token]
        return [token for token in tokens if token is not None]

    @cached_property
    def header(self) -> str:
        """What opens an answer, such as `<|im_start|>assistant\\n`: the generation prompt, less any `<think>`."""
        try:
            question = self.render(self.sample_chat, SETTING, turns=1)
            prompt = self.render(self.sample_chat, SETTING, turns=1, prompt=True)
        except Refusal:
            return ""
        header = prompt[len(commonprefix([prompt, question])) :][:LONGEST_HEADER]
        while header not in self.sample:
            header = header[:-1]
        return re.sub(r"</?think>.*|<[^>]*\Z", "", header, flags=re.DOTALL)

    @cached_property
    def for_tools(self) -> "ChatTemplate":
        """The template for a chat that has tools. It is compiled only if there is one."""
        if self.tool_use is None:
            return self
        return ChatTemplate(*self.tool_use, self.tokenizer, self.now, self.variables)

    def render(self, chat: Chat, source: str, turns: int | None = None, prompt: bool = False) -> str:
        """The first `turns` messages, and then if `prompt`, the generation prompt, which makes the model answer."""
        messages = chat.messages[:turns]
        if any(REASONING in message for message in messages):
            assert self.channel is not None
            messages = [self.channel.handed_over(message) for message in messages]
        given = {"messages": messages, "tools": chat.tools, "add_generation_prompt": prompt}
        variables = {"documents": None, **self.tokenizer.named, **self.variables, **chat.variables, **given}
        try:
            return self.program.run(variables)
        except OverBudget as error:
            problem = f"{error} to write one chat, which is past the limit. Mend the template"
            raise TemplateLimitError(self._message(source, problem)) from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise Refusal(
                self._message(source, f"refuses this chat: {first_line(error)[:500]}. Change the turns to suit it")
            ) from None

    def check_variables(self, variables: Mapping[str, Any], where: str) -> None:
        for name in variables:
            if name in RESERVED or name in self.tokenizer.named:
                raise UserError(f"{where}: `{name}` is given to the template by minitune itself. Remove it.")

    def unread(self, name: str) -> str:
        """What to say of a variable that the template has no use for."""
        match = closest(name, self.program.names - set(RESERVED))
        hint = f" Did you mean {match}?" if match else ""
        return f"the template in {self.name} never reads `{name}`, so it changes nothing.{hint}"

    def error(self, source: str, problem: str) -> UserError:
        return UserError(self._message(source, problem))

    def _message(self, source: str, problem: str) -> str:
        return f"{source}: the chat template in {self.name} {problem}, or set data.chat_template."


def save_tokenizer(folder: Path, tokenizer: Tokenizer, template: ChatTemplate | None) -> None:
    """With the template that training used, and the token with which that ends an answer."""
    if template is None:
        tokenizer.save(folder, None)
    else:
        tokenizer.save(folder, template.source, template.stop_token)


def choose_template(config: DataConfig, tokenizer: Tokenizer, now: datetime) -> ChatTemplate | None:
    """The template that `data.chat_template` names."""
    template = _read_template(config, tokenizer, now)
    for name in config.template_vars:
        if template is None:
            logger.warning(f"data.template_vars: there is no chat template, so `{name}` changes nothing.")
        elif name not in template.program.names and name not in template.for_tools.program.names:
            logger.warning(f"data.template_vars: {template.unread(name)}")
    return template


def _read_template(config: DataConfig, tokenizer: Tokenizer, now: datetime) -> ChatTemplate | None:
    setting = config.chat_template
    if setting == "none":
        return None
    if setting != "auto":
        path = Path(setting).expanduser()
        if not path.is_file():
            raise UserError(f"data.chat_template: there is no file {setting}. Set it to auto, none or a .jinja file.")
        return ChatTemplate(read_text(path), setting, tokenizer, now, config.template_vars)

    own = tokenizer.chat_templates()
    if "default" not in own:
        return None
    tool_use = None
    if "tool_use" in own and not config.legacy:
        source, path = own["tool_use"]
        tool_use = (source, f"the model's {path.name} (tool_use)")
    source, path = own["default"]
    return ChatTemplate(source, f"the model's {path.name}", tokenizer, now, config.template_vars, tool_use)
