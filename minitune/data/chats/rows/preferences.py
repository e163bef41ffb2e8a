"""A row of preference data -> its answers, each a whole chat or text with its prompt, and whether each is good.

{prompt, chosen, rejected}          the prompt may also be an instruction, a question, or a chat so far
{chosen, rejected}                  two whole chats or texts. The prompt is what they have in common.
{any row that SFT reads, label}     for KTO, which also takes a pair as two such rows
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

from minitune.config import DataConfig
from minitune.data.chats.messages import Chat, Message
from minitune.data.chats.rows import shapes
from minitune.data.chats.rows.cell_values import is_turns, read_answer, read_turns
from minitune.data.chats.rows.cells import Cells
from minitune.data.chats.rows.fields import Fields, Place
from minitune.data.chats.rows.labels import LabelReader
from minitune.data.chats.rows.reader import RowReader
from minitune.data.chats.rows.shapes import PairColumns, Side, Text
from minitune.data.chats.rows.spellings import CHAT_COLUMNS, LABEL_COLUMNS, PAIR_COLUMNS, TOOLS_COLUMNS
from minitune.data.chats.rows.tools import read_tools
from minitune.data.chats.templates.template import ChatTemplate
from minitune.data.files.record import Record, folded
from minitune.errors import UserError

PROMPT_COLUMNS = (
    PairColumns("prompt", ""),
    PairColumns("instruction", "", ("input", "context")),
    PairColumns("question", ""),
    PairColumns("input", ""),
)


class Judged(NamedTuple):
    """An answer after its prompt, and what people made of it."""

    row: Chat | Text
    is_good: bool


class _Prompt(NamedTuple):
    """What both answers of a pair follow."""

    side: Side
    history: Iterable[Message] = ()
    tools: list[dict[str, Any]] | None = None


class PreferenceReader(RowReader):
    """Reads pairs, and if it `takes_labels`, labelled rows too."""

    def __init__(self, config: DataConfig, template: ChatTemplate | None, takes_labels: bool) -> None:
        super().__init__(config, template)
        self.labels = LabelReader(config.label) if takes_labels else None
        self.usable_columns |= {column for pair in PAIR_COLUMNS for column in pair}
        self.usable_columns |= {columns.prompt for columns in PROMPT_COLUMNS if "prompt" not in self.mapping}
        self.usable_columns |= set(map(folded, self.labels.columns if self.labels else ()))

    def begin_file(self, source: str, first_records: Iterable[Record]) -> None:
        first_records = list(first_records)
        super().begin_file(source, first_records)
        if self.labels:
            self.labels.begin_file(source, first_records)

    def read_judged(self, cells: Cells) -> list[Judged]:
        """A pair's chosen answer comes first."""
        row = Place(cells, self.config)
        is_mapped_single = "response" in self.mapping or self.config.label is not None
        is_pair = "chosen" in self.mapping or (pair_columns(cells) is not None and not is_mapped_single)
        if is_pair:
            chosen, rejected = self._read_pair(row)
            judged = [Judged(chosen, True), Judged(rejected, False)]
        elif self.labels:
            is_good = self.labels.read(cells)
            judged = [Judged(self._read_last_answer(row), is_good)]
        else:
            raise cells.error(_no_pair(cells))
        self.used_columns.update(folded(column) for column in cells.taken)
        return judged

    def _read_last_answer(self, row: Place) -> Chat | Text:
        """A chat's label is about the reply to its last question."""
        if "prompt" in self.mapping and "response" not in self.mapping:
            raise row.cells.error("data.prompt is set, and nothing says where the answer is. Set data.response.")
        read = self._read(row)
        if isinstance(read, Text):
            if not read.prompt:
                raise row.cells.error(
                    "KTO needs a prompt and an answer, not plain text. Add `prompt` and `completion`."
                )
            return read
        questions = [i for i, turn in enumerate(read.messages[: read.answers[-1]]) if turn["role"] == "user"]
        return _with_context(read, max(questions, default=0))

    def _read_pair(self, row: Place) -> list[Chat | Text]:
        answers = self._read_answers(row)
        are_whole_chats = all(isinstance(side, list) and side[0]["role"] in ("system", "user") for side in answers)
        prompt = self._read_prompt(row, are_whole_chats)
        chosen, rejected = answers

        pair: list[Chat | Text]
        if prompt is not None:
            pair = [self._join(prompt.side, answer, row, prompt.history) for answer in answers]
            pair = [replace(one, tools=prompt.tools) if isinstance(one, Chat) else one for one in pair]
        elif isinstance(chosen, str) and isinstance(rejected, str):
            pair = _split_texts(chosen, rejected, row.cells)
        elif are_whole_chats:
            pair = [Chat(shapes.as_turns(side, "assistant")) for side in answers]
        else:
            raise row.cells.error("this pair has no prompt. Add `prompt`, or name its column in data.prompt.")

        first, second = pair
        if are_whole_chats and isinstance(first, Chat) and isinstance(second, Chat):
            n_shared = _count_shared_turns(first.messages, second.messages, row.cells)
            pair = [_with_context(first, n_shared), _with_context(second, n_shared)]
        return [self._completed(one, row) for one in pair]

    def _read_answers(self, row: Place) -> list[Side]:
        if "chosen" in self.mapping:
            answers = [self._read_mapped_answer(key, row) for key in ("chosen", "rejected")]
        else:
            answers = [read_answer(*shapes.take_side(row, column)) for column in pair_columns(row.cells) or ()]
        for name, answer in zip(("chosen", "rejected"), answers, strict=True):
            if isinstance(answer, str):
                shapes.require_text("" if answer.strip() == "[]" else answer, f"{name} answer", row.cells)
        return answers

    def _read_prompt(self, row: Place, are_whole_chats: bool) -> _Prompt | None:
        """Beside whole chats, a column of text is only a copy of their question."""
        cells = row.cells
        if "prompt" in self.mapping:
            return _Prompt(shapes.read_mapped_prompt(row, self.mapping))
        if self.messages_column is not None:
            return _chat_so_far(row, self.messages_column)

        for columns in PROMPT_COLUMNS:
            if not cells.has_value(columns.prompt):
                continue
            value, place = shapes.take_side(row, columns.prompt)
            if isinstance(value, dict) and "messages" in value:
                return _read_request(value, place)
            if is_turns(value) or not are_whole_chats:
                return _Prompt(shapes.read_prompt(row, columns, self.has_template), shapes.read_history(row))
        if are_whole_chats:
            return None
        for column in CHAT_COLUMNS:
            if cells.has_value(column):
                return _chat_so_far(row, column)
        if cells.has_column("prompt"):
            raise cells.error("`prompt` is null. Fill it in, or remove the row.")
        return None


def pair_columns(cells: Cells) -> tuple[str, str] | None:
    for columns in PAIR_COLUMNS:
        if all(map(cells.has_column, columns)) and any(map(cells.has_value, columns)):
            return columns
    return None


def objective_hint(cells: Cells) -> str | None:
    """For a row that SFT reads with no mapping, and that seems meant for another objective."""
    columns = pair_columns(cells)
    if columns is not None:
        return (
            f"`{columns[0]}` and `{columns[1]}` are a preference pair, which train.objective=sft does not compare. "
            "To learn from them, set train.objective to dpo, orpo or simpo."
        )
    for column in LABEL_COLUMNS:
        with suppress(UserError):
            if cells.peek(column) is False:
                return (
                    f"`{column}` is false, and train.objective=sft learns every answer. For such labels, set it to kto."
                )
    return None


def _no_pair(cells: Cells) -> str:
    if any(map(cells.has_column, LABEL_COLUMNS)):
        return "this row has a label, and no second answer to compare with. For such rows, set train.objective=kto."
    return (
        f"cannot find a pair of answers among the columns {', '.join(cells.record.columns) or '(none)'}. Give each row "
        '`chosen` and `rejected`, or map yours, as in data.prompt="{question}" data.chosen="{good}" '
        'data.rejected="{bad}". For rows with one answer, set train.objective=sft.'
    )


def _chat_so_far(row: Place, column: str) -> _Prompt:
    chat = shapes.read_chat(row, (column,))
    if chat is None or not chat.messages:
        raise row.cells.error(f"`{column}` is empty or missing. Fill it in, or remove the row.")
    if chat.messages[-1]["role"] == "assistant":
        raise row.cells.error(f"`{column}` is the prompt of a pair, and ends with an answer. Remove that turn.")
    return _Prompt(shapes.as_context(chat.messages))


def _read_request(value: dict[str, Any], place: Place) -> _Prompt:
    """OpenAI's `input`."""
    fields = Fields(value, place)
    messages = read_turns(fields.take(["messages"]), place)
    tools = fields.take(TOOLS_COLUMNS)
    fields.take_all(["parallel_tool_calls", "tool_choice"])  # they steer a server, and are in no prompt
    fields.finish()
    return _Prompt(shapes.as_context(messages), tools=read_tools(tools, place.inside("`tools`")) if tools else None)


def _split_texts(chosen: str, rejected: str, cells: Cells) -> list[Chat | Text]:
    prompt = commonprefix([chosen, rejected])
    if prompt.strip():
        cells.note("with no prompt column, the two texts are taken as plain text, and split where they first differ.")
    else:
        cells.note("two texts begin differently, so they have no prompt. If a column holds it, name it in data.prompt.")
    return [Text(prompt, text[len(prompt) :]) for text in (chosen, rejected)]


def _count_shared_turns(chosen: list[Message], rejected: list[Message], cells: Cells) -> int:
    """Those before the first answer in which two whole chats differ."""
    for i, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one | {"weight": 1} == other | {"weight": 1}:
            continue
        if one["role"] != "assistant" or other["role"] != "assistant":
            raise cells.error(
                f"the chosen and the rejected chat first differ at message {i + 1}, which is not an answer in both. "
                "Give them the same prompt, or remove the row."
            )
        return i
    if len(chosen) != len(rejected):
        raise cells.error("one chat of this pair is the start of the other, so it has no answer of its own. Add one.")
    return 0  # they are equal, which is counted later


def _with_context(chat: Chat, n_turns: int) -> Chat:
    return replace(chat, messages=shapes.as_context(chat.messages[:n_turns]) + chat.messages[n_turns:])
