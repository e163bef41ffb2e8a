"""A row -> what the model is asked, and what it should answer. GRPO samples from these, and evaluation asks them."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NotRequired, Self, TypedDict

import numpy as np

from minitune.batch import Example
from minitune.data.cache import Examples
from minitune.data.encoder import Encoder
from minitune.data.messages import IMAGE_MARK, IMAGE_MARKER, Chat, Message, Row, Text, as_context
from minitune.data.notes import Notes
from minitune.data.rows.numbers import LABEL
from minitune.errors import UserError, counted, logger

ROW_HASH = "row_hash"  # its name in a prompt's `columns`. By it, a run does not resume after a cell is edited.


class PromptFormat(TypedDict):
    """What only the training data can tell about its prompts. A run keeps it, so that it needs no data later."""

    columns: list[str]  # they tell `{question}` from the braces in `\frac{a}{b}`
    keeps_space: bool  # `Answer: ` + `4` keeps its space as a token. In `Answer: ` + `Paris`, it joins the answer's.
    switches: NotRequired[dict[str, bool]]  # the template's enable_thinking or the like, as most examples had it


@dataclass(frozen=True)
class Question:
    """One prompt of one row, as scorers are told of it."""

    source: str  # file:line, and which answer it is if the row has several
    tokens: list[int]  # the prompt, as a server would send it
    prompt: str | list[Message]  # a text, or the chat so far
    expected: str | None  # a turn of tool calls is as the template writes it
    columns: dict[str, Any]
    n_calls: int = 0  # of tools, in the expected answer
    tools: list[dict[str, Any]] | None = None
    conversation: Chat | Text | None = None  # what `tokens` were made from, unless the row had only tokens
    dataset: str = ""  # which of data.eval's sources it is from, if there are several

    @classmethod
    def of(cls, row: Row, source: str, tokens: list[int]) -> Self:
        """`row` is one of `prompts_of`."""
        (conversation,) = row.conversations
        prompt: str | list[Message]
        if isinstance(conversation, Text):
            prompt = conversation.prompt or conversation.answer
        else:
            turns = list(map(as_told, conversation.messages))
            prompt = turns[-1]["content"] if row.prompt_is_text else turns
        tools = conversation.tools if isinstance(conversation, Chat) else None
        return cls(source, tokens, prompt, row.expected, row.columns, row.n_calls, tools, conversation)

    @property
    def prompt_text(self) -> str:
        """What is shown as the prompt."""
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]

    @property
    def hash(self) -> float:
        """48 bits, which a float holds exactly."""
        told = json.dumps([self.prompt, self.expected, self.columns], default=str)
        return float(int.from_bytes(hashlib.blake2b(told.encode(), digest_size=6).digest()))


def as_told(turn: Message) -> Message:
    """To a scorer."""
    told = {key: value for key, value in turn.items() if key != "weight"}
    return told | {"content": IMAGE_MARK.sub(IMAGE_MARKER, turn["content"])}


def prompts_of(row: Row, encoder: Encoder, source: str, last_only: bool = False) -> Iterator[Row]:
    """For each answer that the row has, the turns before it. A row that has none is one prompt."""
    conversation = row.conversations[0]
    if encoder.tools is not None:
        conversation = _as_task(conversation, encoder.tools, source)
    if isinstance(conversation, Text):
        own = conversation.answer.removesuffix(encoder.tokenizer.named.get("eos_token", ""))
        expected = row.expected or (own if conversation.prompt and own else None)
        yield replace(row, conversations=[conversation], expected=expected)
        return

    turns = conversation.messages
    answers = [i for i in conversation.answers if i > 0]
    if not answers:
        end = max((i + 1 for i, turn in enumerate(turns) if turn["role"] != "assistant"), default=0)
        yield from [replace(row, conversations=[conversation.before(end)])] if end else []
    for i in answers[-1:] if last_only or encoder.config.supervise == "last_answer" else answers:
        history = conversation.before(i)
        if encoder.template and encoder.template.reasoning.is_in_round(turns, i):  # as it was trained
            history = encoder.template.with_thinking_on(history, source, Notes())
        prompt = replace(row, conversations=[history])
        if row.expected is None:
            prompt.expected = _written_answer(conversation, i, encoder, source)
            prompt.n_calls = len(turns[i].get("tool_calls", ()))
        yield prompt


def _as_task(conversation: Chat | Text, tools: list[dict[str, Any]], source: str) -> Chat:
    """An agent is asked the last question, and makes its own calls. Of the row's turns after that, the answer stays."""
    if isinstance(conversation, Text):
        raise UserError(f"{source}: an agent needs a chat, and this row is plain text. Map it in data.prompt.")
    turns = conversation.messages
    end = max((i + 1 for i, turn in enumerate(turns) if turn["role"] in ("system", "user")), default=0)
    answer = [turn for turn in turns[end:][-1:] if turn["role"] == "assistant" and "tool_calls" not in turn]
    return Chat([*as_context(turns[:end]), *answer], tools or None, conversation.variables)


def _written_answer(chat: Chat, i: int, encoder: Encoder, source: str) -> str:
    """The turn's text, or if it calls tools, what the model must write for that."""
    if "tool_calls" not in chat.messages[i]:
        return str(chat.messages[i]["content"])
    writer = encoder.writer(chat.before(i + 1), source, Notes())
    written = writer.pair(i).completion.strip()
    for stop in writer.template.stop_tokens:
        written = written.removesuffix(stop)
    return written


def questions_of(example: Example, encoder: Encoder, form: str) -> Iterator[Question]:
    """Those of an example that has its row. Plain text has none, and nor has an answer that is labelled bad."""
    if example.row is None or (form == "labels" and not example.columns[LABEL]):
        return
    if form == "prompts":
        yield Question.of(example.row, example.source, example.tokens.tolist())
    elif not example.row.conversations:
        yield from _of_tokens(example, encoder)
    elif isinstance(example.row.conversations[0], Chat) or example.row.conversations[0].prompt:
        for prompt in prompts_of(example.row, encoder, example.source):
            tokens = encoder.prompt(prompt.conversations[0], example.source)
            if len(tokens) >= encoder.max_length:  # its answer was left out, and so were those after it
                return
            yield Question.of(prompt, example.source, tokens)


def find_questions(examples: Examples, encoder: Encoder) -> list[Question]:
    questions = []
    n_without = 0
    for example, number in zip(examples, examples.source_numbers(), strict=True):
        dataset = examples.source_names[number] if examples.source_names else ""
        own = [replace(one, dataset=dataset) for one in questions_of(example, encoder, examples.form)]
        if len(own) > 1:
            own = [replace(one, source=f"{one.source} (answer {i})") for i, one in enumerate(own, start=1)]
        questions += own
        n_without += not own and example.columns.get(LABEL, 1) == 1

    if not questions:
        raise UserError(
            "no held-out row has a prompt and an answer, so there is nothing to ask the model. "
            "Set data.prompt and data.response, or remove eval.metrics and eval.labels."
        )
    if n_without:
        logger.warning(f"eval.metrics leaves out {counted(n_without, 'example')} with no prompt to answer.")
    return questions


def _of_tokens(example: Example, encoder: Encoder) -> Iterator[Question]:
    """For a row that is only tokens. Each run of supervised ones is an answer, unless the example begins with it."""
    tokenizer = encoder.tokenizer
    stops = [*(encoder.template.stop_tokens if encoder.template else ()), tokenizer.named.get("eos_token", "")]
    edges = np.flatnonzero(np.diff(example.supervised, append=False)) + 1
    for start, end in edges.reshape(-1, 2).tolist():
        if start == 1:
            continue
        tokens = example.tokens[:start].tolist()
        expected = tokenizer.decode_after(tokens, example.tokens[start:end].tolist()).rstrip()
        for stop in stops:
            expected = expected.removesuffix(stop)
        yield Question(example.source, tokens, tokenizer.decode(tokens), expected, example.row.columns)
