"""A model's stock chat template: a Jinja program that writes a chat as text.

From a sample chat we read off which tokens give a chat its structure, what opens an answer, and which token ends one.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache, reduce
from os.path import commonprefix
from pathlib import Path
from typing import Any

from minitune.config import DataConfig
from minitune.data.images.in_chats import as_parts, expanded, images_in, without_placeholders
from minitune.data.images.table import ImageTable
from minitune.data.messages import END_THINK, THINK, Chat, Message, with_reasoning, without_spaces
from minitune.data.notes import Notes
from minitune.data.templates.jinja import OutOfFuel, Program, as_literal
from minitune.data.templates.reasoning import ANSWER, SWITCHES, THOUGHT, Reasoning, find_reasoning
from minitune.data.templates.tool_calls import FIRST, CallFormat, calling
from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.data.tokenizer.vocabulary import ESCAPE, any_of
from minitune.errors import UserError, closest, first_line, logger
from minitune.io.files import read_text

SETTING = "data.chat_template"
CHATML = "chatml"  # with tools, for a model whose own template has none
QUESTION = "sample question"
USER_TURN = {"role": "user", "content": QUESTION}
ASSISTANT_TURN = {"role": "assistant", "content": ANSWER}
SAMPLE_PARAMETERS = {"type": "object", "properties": {}}
SAMPLE_TOOLS = [{"type": "function", "function": {"name": "x", "description": "x", "parameters": SAMPLE_PARAMETERS}}]
MARKER_AS_TEXT = re.compile(r"<\|[^|<>]+\|>|\[/?[A-Z_]+\]")  # Llama 2's [INST] is no token of its own
RESERVED = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now", "namespace", "range")


class Refusal(UserError):
    """A template failed on a chat."""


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
        self.images: ImageTable | None = None  # if the model sees
        self.variables = dict(variables or {})
        self.check_variables(self.variables, "data.template_vars")
        self.program = Program(source, name, now)
        self._dropped = lru_cache(maxsize=1024)(self._find_dropped)
        self._header = lru_cache(maxsize=1024)(self._find_header)

        # A template for tool use may not run without any.
        self.sample_tools = None
        if not self.try_sample([USER_TURN, ASSISTANT_TURN]):
            self.sample_tools = SAMPLE_TOOLS
        self.sample = self.render(Chat([USER_TURN, ASSISTANT_TURN], self.sample_tools), SETTING)
        self.markers = {token for token in tokenizer.added if self._is_marker(token)}
        self.any_marker = re.compile(any_of(self.markers))
        self.stop_token = next(iter(self.any_marker.findall(self.sample.partition(ANSWER)[2].strip())), None)

    def render(self, chat: Chat, source: str, prompt: bool = False) -> str:
        """With `prompt`, the chat is followed by the generation prompt, which makes the model answer."""
        text = self._run(chat, source, prompt)
        images = images_in(chat.messages, self.images) if self.images else []
        with_images = expanded(text, images, self.images) if self.images and images else text
        if with_images is None:
            raise self.error(source, "does not write one placeholder for each image. Use the model's own template")
        return with_images

    def _run(self, chat: Chat, source: str, prompt: bool) -> str:
        given = {"messages": chat.messages, "tools": chat.tools, "add_generation_prompt": prompt}
        try:
            return self.program.run(
                {"documents": None, **self.tokenizer.named, **self.variables, **chat.variables, **given}
            )
        except OutOfFuel:
            problem = "does so much work for one chat that it is past the limit. Mend the template"
            raise TemplateLimitError(self._message(source, problem)) from None
        except Exception as error:  # a template is a program, and can fail in any way
            problem = f"refuses this chat: {first_line(error)[:500]}. Change the turns to suit it"
            raise Refusal(self._message(source, problem)) from None

    # What it is given.

    def checked(self, chat: Chat, source: str, notes: Notes) -> Chat:
        """The chat, with any marker that it quotes escaped, and with ids for calls. Nothing in it may be dropped."""
        self.check_variables(chat.variables, f"{source}: chat_template_kwargs")
        for name in chat.variables.keys() - self.program.names:
            notes.add(source, f"chat_template_kwargs: {self.unread(name)}")
        if chat.tools and self._drops_tools:
            raise UserError(
                f"{source}: the chat template in {self.name} drops the list of tools. Choose a model whose template "
                f"has tools, or set data.chat_template={CHATML}, which is minitune's own."
            )
        chat = replace(chat, messages=[self._with_think_tags(turn, source, notes) for turn in chat.messages])
        self._check_turns(chat, source, notes)

        escaped = Chat(*self._escaped([chat.messages, chat.tools, chat.variables]))
        if escaped != chat:
            notes.add(source, "a message quotes one of the template's markers, which stays ordinary text.")
        if self.images and images_in(chat.messages, self.images):
            escaped.messages = [without_placeholders(message, self.images) for message in escaped.messages]
        if any("tool_calls" in message for message in chat.messages):
            return replace(escaped, messages=self.calls.with_ids(escaped.messages, source, notes))
        return escaped

    def _with_think_tags(self, turn: Message, source: str, notes: Notes) -> Message:
        """An answer may be as a model wrote it, in this template's own tags."""
        if self.reasoning.key is None or turn["role"] != "assistant":
            return turn
        reasoning, text = self.reasoning.split(turn["content"])
        if text.strip() and "tool_calls" in turn and self._writes_text_beside_calls_as_reasoning:
            self.note(source, "writes the text beside a tool call as reasoning", notes)
            return turn | {"content": with_reasoning(f"{reasoning}\n\n{text}", "")}
        return turn | {"content": with_reasoning(reasoning, text)}

    def _check_turns(self, chat: Chat, source: str, notes: Notes) -> None:
        for number, turn in enumerate(chat.messages, start=1):
            if "tool_calls" in turn:
                has_text = bool(self.reasoning.left_out(turn)["content"].strip())
                lost = self.calls.what_is_lost(self.handed_over(turn), has_text)
                if lost:
                    raise self.error(source, "drops " + lost.format(f"message {number}"))

        roles = tuple("call" if "tool_calls" in message else message["role"] for message in chat.messages)
        while roles and roles[-1] in ("assistant", "call"):
            roles = roles[:-1]
        for i in self._dropped(roles):
            # Mistral's templates write the system turn only into a last user turn.
            if roles[i] == "system" and "user" in roles and i not in self._dropped(roles[: roles.index("user") + 1]):
                remark = "leaves the system turn out of the prompt for the last answer, as it will when served"
                self.note(source, remark, notes)
            elif roles[i] == "call" or chat.messages[i]["content"].strip():
                raise self.error(source, f"drops message {i + 1} ({roles[i]}). Move its text into another turn")

    def _escaped(self, value: Any) -> Any:
        """A marker in the user's text stays text, so that a message cannot end its own turn."""
        if isinstance(value, str):
            return self._quoted_marker.sub(rf"\g<0>{ESCAPE}", value) if self.any_marker.search(value) else value
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        return value

    @cached_property
    def _quoted_marker(self) -> re.Pattern[str]:
        """Its first character. The tags of reasoning end no turn, so like <think>, they always get their ids."""
        tags = self.any_marker.findall(self.reasoning.opening + self.reasoning.closing)
        own_tags = {tag for tag in tags if tag not in self.sample.partition(QUESTION)[2]}
        return re.compile(f"(?={any_of(self.markers - own_tags)}).")

    def handed_over(self, message: Message) -> Message:
        """A turn in the form that this template takes."""
        if message["role"] == "assistant":
            message = self.reasoning.handed_over(message)
        if "tool_calls" in message or "content_value" in message:
            message = self.calls.handed_over(message)
        return as_parts(message) if self.images and message["role"] == "user" else message

    def check_variables(self, variables: Mapping[str, Any], where: str) -> None:
        for name in variables:
            if name in RESERVED or name in self.tokenizer.named:
                raise UserError(f"{where}: `{name}` is given to the template by minitune itself. Remove it.")

    @cached_property
    def for_tools(self) -> "ChatTemplate":
        """The template for a chat that has tools. It is compiled only if there is one."""
        if self.tool_use is None:
            return self
        template = ChatTemplate(*self.tool_use, self.tokenizer, self.now, self.variables)
        template.images = self.images
        return template

    # What made-up chats show.

    def try_sample(self, messages: Sequence[Message], prompt: bool = False, /, **variables: Any) -> str:
        """The text of a made-up chat, or "" if the template refuses it."""
        has_calls = any("tool_calls" in message for message in messages)
        chat = Chat(list(messages), SAMPLE_TOOLS if has_calls else self.sample_tools, variables)
        try:
            return self.render(chat, SETTING, prompt)
        except Refusal:
            return ""

    def _is_marker(self, token: str) -> bool:
        """Whether a token gives a chat its structure, so that a message may quote it and must not forge it."""
        if token in self.tokenizer.named.values():
            return True
        if token in (THINK, END_THINK):
            return False
        text = token.strip()
        if len(text) < 2 or text[0].isalnum():  # added whitespace, letters and words
            return False
        is_tag = re.fullmatch("</?[a-z_]+>", token) is not None
        if token in self.sample:
            return not (is_tag and "tool" in token)
        # The sample has no system turn and no tools. Their markers are in the source, beside tags like <tool_call>.
        return token in self.source and not is_tag and token not in self.tokenizer.requested

    def after_header(self, text: str, variables: dict[str, Any]) -> str:
        """In a chat that begins with USER_TURN: what follows, say, `<|im_end|>\\n<|im_start|>assistant\\n`."""
        text = text.partition(QUESTION)[2]
        return text.removeprefix(_shared_start(self._header(json.dumps(variables)), text))

    def _find_header(self, variables: str) -> str:
        prompt, whole = self._after_question(**json.loads(variables))
        header = self.reasoning.without_thought(prompt)
        return header if whole.startswith(header) else self.reasoning.without_thought(whole)

    def _after_question(self, **variables: Any) -> tuple[str, str]:
        """What a prompt has there, and what a whole chat has before the answer's text."""
        prompt = self.try_sample([USER_TURN], True, **variables).partition(QUESTION)[2]
        whole = self.try_sample([USER_TURN, ASSISTANT_TURN], **variables).partition(QUESTION)[2]
        return prompt, whole.partition(ANSWER)[0]

    @cached_property
    def reasoning(self) -> Reasoning:
        thinking = dict.fromkeys(SWITCHES, True)
        header = reduce(_shared_start, [*self._after_question(**thinking), *self._after_question()])

        def written(turn: Message) -> str:
            return self.try_sample([USER_TURN, turn], **thinking).partition(QUESTION)[2].removeprefix(header)

        return find_reasoning(written)

    @cached_property
    def calls(self) -> CallFormat:
        return CallFormat(lambda *turns: self.try_sample([USER_TURN, *turns]))

    @cached_property
    def _writes_text_beside_calls_as_reasoning(self) -> bool:
        """gpt-oss's has one place for both, and refuses a turn that has both."""
        as_text = self.try_sample([USER_TURN, calling(FIRST) | {"content": THOUGHT}])
        turn = self.reasoning.handed_over(calling(FIRST) | {"content": with_reasoning(THOUGHT, "")})
        return THOUGHT in as_text and as_text == self.try_sample([USER_TURN, turn])

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The one that ends an answer, and that of calls if it is another: gpt-oss's <|call|>, say."""
        stops = [self.stop_token] if self.stop_token else []
        calls = (self.calls.two_calls or self.calls.one_call).partition(FIRST)[2].rstrip()
        markers = self.any_marker.findall(calls)
        # A token that also closes the first of two calls would stop a model before the second.
        if markers and self.stop_token not in markers and calls.endswith(markers[-1]):
            stops += [markers[-1]] if markers.count(markers[-1]) == 1 else []
        return stops

    @cached_property
    def any_stop(self) -> re.Pattern[str]:
        return re.compile(any_of(self.stop_tokens))

    @cached_property
    def end_of_answer(self) -> str:
        """What follows an answer's text, through the stop token."""
        before, stop, _ = self.sample.partition(ANSWER)[2].partition(self.stop_token or "\0")
        return (before + stop).rstrip()

    @cached_property
    def end_of_turn(self) -> re.Pattern[str]:
        """The same in an earlier answer, which a template may end with another token."""
        endings = {self.end_of_answer.strip(), *self.markers} if self.end_of_answer else ()
        return re.compile(rf"\s*({any_of(endings)})")

    def with_thinking_on(self, chat: Chat, source: str, notes: Notes) -> Chat:
        """With the template's switch set, if an answer in this chat could otherwise have no reasoning."""
        system = [turn for turn in chat.messages[:1] if turn["role"] == "system"]  # it may say /no_think
        thought = self.handed_over({"role": "assistant", "content": with_reasoning(THOUGHT, ANSWER)})

        def lets_it_reason(variables: dict[str, Any]) -> bool:
            if self.reasoning.is_closed_by(self.try_sample([*system, USER_TURN], True, **variables)):
                return False
            return writes_thought(variables) or not writes_thought(dict.fromkeys(SWITCHES, True))

        def writes_thought(variables: dict[str, Any]) -> bool:
            return not self.reasoning.key or THOUGHT in self.try_sample([USER_TURN, thought], **variables)

        for name in filter(self.program.names.__contains__, SWITCHES):
            switched = chat.variables | {name: True}
            if not lets_it_reason(chat.variables) and lets_it_reason(switched):
                remark = f"prompts for no reasoning, so an answer that has some follows its prompt for {name}=true"
                self.note(source, remark, notes)
                return replace(chat, variables=switched)
            asks = [self.try_sample([USER_TURN], True, **variables) for variables in (chat.variables, switched)]
            if self.reasoning.key and asks[0] != asks[1]:
                remark = (
                    f"does not ask for reasoning unless {name}=true, and these answers have some. "
                    "To train the model's thinking mode, set that in data.template_vars, and in the server too"
                )
                self.note(source, remark, notes)
        return chat

    @cached_property
    def _drops_tools(self) -> bool:
        with_tools = self.render(Chat([USER_TURN], SAMPLE_TOOLS), SETTING, prompt=True)
        return not self.sample_tools and with_tools == self.try_sample([USER_TURN], True)

    def _find_dropped(self, roles: tuple[str, ...]) -> list[int]:
        """The turns that a prompt leaves out, in any chat with these roles. `call` is a turn of calls."""
        messages = []
        for index, role in enumerate(roles):
            turn = {"role": role, "content": f"sample_{index}_", "tool_call_id": "sample000"}
            messages.append(self.calls.handed_over(calling(f"sample_{index}_")) if role == "call" else turn)
        prompt = self.try_sample(messages, True)
        written = set(map(int, re.findall(r"sample_([0-9]+)_", prompt)))
        return [index for index in range(len(roles)) if prompt and index not in written]

    def has_written(self, prompt: str, answer: str, is_turn: bool) -> bool:
        """Whether a prompt has been through this template already. It takes two signs, since one is a quotation."""
        if not self._marker_as_text.search(prompt):
            return False
        markers = tuple(map(without_spaces, {*self.markers, *MARKER_AS_TEXT.findall(self.sample)} - {""}))
        before, _, after = self.sample.partition(QUESTION)
        between = without_spaces(after.partition(ANSWER)[0].partition(THINK)[0].partition(END_THINK)[0])
        opens_question = without_spaces(self._marker_as_text.split(before)[-1])  # `user`, say
        prompt = without_spaces(prompt)
        answer = without_spaces(answer)
        if is_turn and opens_question not in prompt:  # a chat may well speak of markers
            return False
        opens_turn = prompt.startswith(markers)
        closes_turn = tuple(marker for marker in markers if between.startswith(marker))
        if not between or between not in prompt + answer:
            return opens_turn and prompt.endswith(closes_turn) and not is_turn
        asks_for_answer = prompt.removesuffix(THINK).endswith(between) and bool(closes_turn)
        return opens_turn or answer.endswith(markers) or (asks_for_answer and between not in markers)

    @cached_property
    def _marker_as_text(self) -> re.Pattern[str]:
        return re.compile(any_of({*self.markers, *MARKER_AS_TEXT.findall(self.sample)}))

    # Messages.

    def unread(self, name: str) -> str:
        """What to say of a variable that the template has no use for."""
        match = closest(name, self.program.names - set(RESERVED))
        hint = f" Did you mean {match}?" if match else ""
        return f"the template in {self.name} never reads `{name}`, so it changes nothing.{hint}"

    def note(self, source: str, remark: str, notes: Notes) -> None:
        notes.add(source, f"the template in {self.name} {remark}.")

    def error(self, source: str, problem: str) -> UserError:
        return UserError(self._message(source, problem))

    def _message(self, source: str, problem: str) -> str:
        return f"{source}: the chat template in {self.name} {problem}, or set data.chat_template."


def _shared_start(text: str, other: str) -> str:
    """`<think>` and `<tool_call>` begin alike, but have nothing in common."""
    return text if other.startswith(text) else re.sub(r"<[^<>]*\Z", "", commonprefix([text, other]))


def save_tokenizer(
    folder: Path, tokenizer: Tokenizer, template: ChatTemplate | None, defaults: Mapping[str, Any] | None = None
) -> None:
    """With the template that training used, and the token with which that ends an answer.

    `defaults` are the values of its variables, for a server that gives it none.
    """
    if template is None:
        tokenizer.save(folder, None)
        return
    names = template.program.names | template.for_tools.program.names
    read = {name: as_literal(value) for name, value in (defaults or {}).items() if name in names}
    preamble = "".join(f"{{% set {name} = {name} if {name} is defined else {value} %}}" for name, value in read.items())
    tokenizer.save(folder, template.source, template.stop_token, preamble)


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
        path = Path(__file__).with_name("chatml.jinja") if setting == CHATML else Path(setting).expanduser()
        if not path.is_file():
            raise UserError(
                f"data.chat_template: there is no file {setting}. Set it to auto, none, {CHATML} or a .jinja file."
            )
        return ChatTemplate(read_text(path), setting, tokenizer, now, config.template_vars)

    own = tokenizer.chat_templates()
    if "default" not in own:
        return None
    tool_use = None
    if "tool_use" in own:
        source, path = own["tool_use"]
        tool_use = (source, f"the model's {path.name} (tool_use)")
    source, path = own["default"]
    return ChatTemplate(source, f"the model's {path.name}", tokenizer, now, config.template_vars, tool_use)
