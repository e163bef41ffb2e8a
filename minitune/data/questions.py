"""Held-out examples as questions: what the model is asked, and what it should answer.

The token cache has neither a row's columns nor the text of its turns. So the rows behind the examples are read again.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from minitune.batch import Example
from minitune.config import DataConfig
from minitune.data.chats.encoder import Branched, Encoder
from minitune.data.chats.messages import THINK, Chat, Message, with_reasoning
from minitune.data.chats.prompt_reader import ROW_HASH, PromptRow, PromptRowReader
from minitune.data.chats.row_answers import written_answer
from minitune.data.chats.rows.cells import Cells
from minitune.data.chats.rows.preferences import PreferenceReader
from minitune.data.chats.rows.reader import RowReader
from minitune.data.chats.rows.shapes import Text
from minitune.data.chats.templates.channel import REASONING
from minitune.data.chats.templates.reasoning import opens_reasoning
from minitune.data.chats.written_calls import calls_in
from minitune.data.dataset import find_sources
from minitune.data.files.record import Record
from minitune.data.notes import Notes
from minitune.data.numeric_columns import NumericColumns
from minitune.data.preferences import wanted_answers
from minitune.data.source_rows import Row, SourceRows
from minitune.errors import UserError, counted, logger


@dataclass(frozen=True)
class Question:
    """One supervised turn of one row."""

    source: str  # file:line, and which answer it is if the row has several
    tokens: list[int]  # the prompt, as a server would send it
    prompt: str | list[Message]  # a text, or the chat so far
    expected: str | None  # the row's own answer. A turn of tool calls is as the template writes it.
    columns: dict[str, Any]
    n_calls: int = 0  # of tools, in the expected answer

    @property
    def prompt_text(self) -> str:
        """What is shown as the prompt."""
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]


class ReadRow(NamedTuple):
    """A row of a file, and what was made of it."""

    columns: dict[str, Any]
    shape: Chat | Text | None  # None if the file has only its tokens


def find_questions(
    config: DataConfig, encoder: Encoder, examples: Sequence[Example], form: str = "answers"
) -> list[Question]:
    """`examples` are those of data.eval, or else some of data.train. Of preference data, the wanted answers count."""
    key = "data.eval" if isinstance(config.eval, str | tuple) else "data.train"
    if form == "prompts":
        return list(map(PromptRows(key, config, encoder).question, examples))
    examples = list(wanted_answers(examples, form))
    rows = _RowsAt({example.source for example in examples}, encoder)
    for source in find_sources(key, config, form):
        deque(rows.read(source), maxlen=0)

    questions = []
    n_without = 0
    for example in examples:
        alike = rows.found[example.source, _opening(example.branches[0], config.max_length)]
        own = list(_questions_of(alike[0], example, encoder)) if alike else []
        alike.rotate(-1)  # rows may share a line, and even their text
        if len(own) > 1:
            own = [replace(one, source=f"{one.source} (answer {i})") for i, one in enumerate(own, start=1)]
        questions += own
        n_without += not own
    if not questions:
        raise UserError(
            f"eval.metrics: no held-out row of {key} has a prompt and an answer, so there is nothing to ask the model. "
            "Set data.prompt and data.response, or remove eval.metrics."
        )
    if n_without:
        logger.warning(f"eval.metrics leaves out {counted(n_without, 'example')} with no prompt to answer.")
    return questions


def answer_text(question_tokens: list[int], ids: list[int], stops: Sequence[int], encoder: Encoder) -> str:
    """What the model wrote, as a row would have it: with any reasoning between <think> tags."""
    text = encoder.tokenizer.decode_after(question_tokens, [token for token in ids if token not in stops])
    channel = encoder.template.channel if encoder.template else None
    if channel is not None:
        (message,) = channel.taken_apart(Chat([{"role": "assistant", "content": text}])).messages
        if message["content"] == text and text.lstrip().startswith(channel.opening.strip()) and not calls_in(text):
            return f"{THINK}\n{text.lstrip().removeprefix(channel.opening.strip())}"  # it never stopped thinking
        return with_reasoning(message.get(REASONING, ""), message["content"])
    is_thinking_already = opens_reasoning(encoder.tokenizer.decode(question_tokens[-16:]))
    return f"{THINK}\n{text}" if is_thinking_already else text


class PromptRows(SourceRows):
    """The rows behind GRPO's prompts, of data.train or data.eval. They are all kept in memory."""

    def __init__(self, key: str, config: DataConfig, encoder: Encoder) -> None:
        super().__init__(encoder, NumericColumns(), Notes())
        self.by_hash: dict[float, PromptRow] = {}
        for source in find_sources(key, config, "prompts"):
            deque(self.read(source), maxlen=0)

    def render(self, reader: RowReader, record: Record, place: str) -> list[Row]:
        assert isinstance(reader, PromptRowReader)
        if record.problem:
            return super().render(reader, record, place)
        _, row = reader.read_prompt(Cells(record, place, self.notes))
        self.by_hash[row.hash] = row
        return []

    def question(self, prompt: Example) -> Question:
        row = self.by_hash[prompt.columns[ROW_HASH]]
        return Question(prompt.source, prompt.tokens.tolist(), *row)


class _RowsAt(SourceRows):
    """Reads sources as training did, but renders only the rows at some places, and keeps those."""

    def __init__(self, places: set[str], encoder: Encoder) -> None:
        super().__init__(encoder, NumericColumns(), Notes())
        self.places = places
        self.found: dict[tuple[str, bytes], deque[ReadRow]] = defaultdict(deque)

    def render(self, reader: RowReader, record: Record, place: str) -> list[Row]:
        if place not in self.places or not record.is_whole:
            return []
        rows = super().render(reader, record, place)
        for row in rows[:1]:  # of a pair, the chosen answer
            if isinstance(row, Example):
                self._keep([row], ReadRow(record.columns, None))
                continue
            cells = Cells(record, place, self.notes)
            shape = reader.read_judged(cells)[0].row if isinstance(reader, PreferenceReader) else reader.read(cells)
            branches = self.encoder.encode(row.branches if isinstance(row, Branched) else [row])
            self._keep(branches, ReadRow(record.columns, shape))
        return rows

    def _keep(self, branches: Iterable[Example], row: ReadRow) -> None:
        """Under each branch, since data.max_length may have dropped any."""
        for branch in branches:
            self.found[branch.source, _opening(branch, self.encoder.max_length)].append(row)


def _opening(example: Example, max_length: int) -> bytes:
    return example.tokens[:max_length].tobytes()


def _questions_of(row: ReadRow, example: Example, encoder: Encoder) -> Iterator[Question]:
    if isinstance(row.shape, Chat):
        yield from _of_chat(row.shape, row.columns, example.source, encoder)
    elif row.shape is None:
        yield from _of_tokens(example, row.columns, encoder)
    elif row.shape.prompt:
        tokens = encoder.prompt(row.shape, example.source)
        if example.tokens[: len(tokens)].tolist() != tokens:  # its last space is a part of the answer's first token
            tokens = encoder.prompt(replace(row.shape, prompt=row.shape.prompt.removesuffix(" ")), example.source)
        expected = row.shape.answer.removesuffix(encoder.tokenizer.named["eos_token"])
        yield Question(example.source, tokens, row.shape.prompt, expected, row.columns)


def _of_chat(chat: Chat, columns: dict[str, Any], source: str, encoder: Encoder) -> Iterator[Question]:
    for turn in chat.answers[-1:] if encoder.supervise == "last_answer" else chat.answers:
        if turn == 0:
            continue
        tokens = encoder.prompt(replace(chat, messages=chat.messages[:turn]), source)
        if len(tokens) >= encoder.max_length:  # it was cut off, and so are those after it
            return
        message = chat.messages[turn]
        n_calls = len(message.get("tool_calls", ()))
        expected = written_answer(replace(chat, messages=chat.messages[: turn + 1]), source, encoder)
        yield Question(source, tokens, chat.messages[:turn], expected, columns, n_calls)


def _of_tokens(example: Example, columns: dict[str, Any], encoder: Encoder) -> Iterator[Question]:
    """Each run of supervised tokens is an answer, unless the example begins with it."""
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
        yield Question(example.source, tokens, tokenizer.decode(tokens), expected, columns)
