"""A row of training data -> what it says: a chat, a prompt with its answer, or plain text."""

from collections.abc import Iterable

from minitune.config import DataConfig
from minitune.data.chats.messages import Chat, Message
from minitune.data.chats.rows import shapes
from minitune.data.chats.rows.assistant_turns import with_reasoning_once
from minitune.data.chats.rows.cell_values import is_turns, read_answer
from minitune.data.chats.rows.cells import Cells
from minitune.data.chats.rows.fields import Place
from minitune.data.chats.rows.legacy_rows import read_legacy_row
from minitune.data.chats.rows.mapping import KEYS, ColumnMapping
from minitune.data.chats.rows.parts import is_parts
from minitune.data.chats.rows.shapes import Side, Text
from minitune.data.chats.rows.turn_markers import TurnMarkers
from minitune.data.chats.templates.template import ChatTemplate
from minitune.data.files.record import Record, column_spellings, folded
from minitune.errors import UserError


class RowReader:
    """Reads rows that have something to learn in them, by the config's mapping or else by their own shape."""

    def __init__(self, config: DataConfig, template: ChatTemplate | None) -> None:
        self.config = config
        self.mapping = ColumnMapping(config)
        self.has_template = template is not None
        self.turn_markers = TurnMarkers(template) if template else None
        self.messages_column = None if config.messages is None else shapes.messages_column(config.messages)
        self.usable_columns = shapes.usable_columns(config, self.mapping)
        self.used_columns: set[str] = set()  # the folded names of those that any row's text was made from

    def begin_file(self, source: str, first_records: Iterable[Record]) -> None:
        first_records = list(first_records)
        self.mapping.begin_file(source, first_records, KEYS)
        columns = column_spellings(first_records)
        if self.messages_column is not None and columns and folded(self.messages_column) not in columns:
            choices = ", ".join(columns.values())
            raise UserError(f"{source}: data.messages names no column of this file. Use one of: {choices}.")

    def read(self, cells: Cells) -> Chat | Text:
        row = Place(cells, self.config)
        if self.config.legacy:
            example = read_legacy_row(row, self._read, self.mapping, self.has_template, needs_answer=True)
        else:
            example = self._read(row)
        self.used_columns.update(folded(column) for column in cells.taken)
        return example

    def _read(self, row: Place) -> Chat | Text:
        return self._completed(self._read_shape(row), row)

    def _completed(self, example: Chat | Text, row: Place) -> Chat | Text:
        if isinstance(example, Chat):
            shapes.require_template(self.has_template, row.cells)
            if not example.answers:
                raise row.cells.error("this chat has no assistant turn to learn from. Add one, or remove the row.")
        shapes.add_system_and_tools(example, row, self.mapping)
        return example

    def _read_shape(self, row: Place) -> Chat | Text:
        cells = row.cells
        # A mapping in the config applies to every row.
        if "text" in self.mapping:
            return shapes.read_mapped_text(row, self.mapping)
        if "prompt" in self.mapping:
            answer = self._read_mapped_answer("response", row)
            return self._join(shapes.read_mapped_prompt(row, self.mapping), answer, row)
        if self.messages_column is not None:
            chat = shapes.read_chat(row, (self.messages_column,))
            if chat is None:
                raise cells.error(f"`{self.messages_column}` is null or missing. Fill it in, or remove the row.")
            return chat

        # Without one, the row's columns say which shape it has.
        chat = shapes.read_chat(row)
        if chat is not None:
            return chat
        for pair in shapes.PAIRS:
            if cells.has_value(pair.prompt) and cells.has_column(pair.answer):
                prompt = shapes.read_prompt(row, pair, self.has_template)
                answer = read_answer(*shapes.take_side(row, pair.answer))
                return self._join(prompt, answer, row, shapes.read_history(row))
        return shapes.read_gemini_chat(row) or shapes.read_text_column(cells)

    def _read_mapped_answer(self, key: str, row: Place) -> Side:
        column = self.mapping.sole_column(key)
        if column is not None:
            value, place = shapes.take_side(row, column)
            if is_turns(value) or is_parts(value):
                return read_answer(value, place)
        return shapes.fill(key, row, self.mapping)

    def _join(self, prompt: Side, answer: Side, row: Place, history: Iterable[Message] = ()) -> Chat | Text:
        """The prompt's turns and the answer's, or with no template, the two texts as they are."""
        if isinstance(prompt, str):
            shapes.require_text(prompt, "prompt", row.cells)
        if isinstance(answer, str):
            shapes.require_text(answer, "answer", row.cells)
        if self.turn_markers and isinstance(prompt, str) and isinstance(answer, str):
            self.turn_markers.refuse_if_written(prompt, answer, row.cells)

        prompt_turns = shapes.as_turns(prompt, "user")
        answer_turns = shapes.as_turns(answer, "assistant")
        messages = [*history, *self._without_repeat(prompt_turns, answer_turns, row.cells)]
        if "reasoning" in self.mapping:
            self._add_reasoning(messages, row)

        is_two_texts = [message["role"] for message in messages] == ["user", "assistant"]
        is_two_texts = is_two_texts and messages[1].keys().isdisjoint(["tool_calls", "weight"])
        if is_two_texts and not self.has_template:
            return Text(messages[0]["content"], messages[1]["content"])
        return Chat(messages)

    def _without_repeat(self, prompt: list[Message], answer: list[Message], cells: Cells) -> list[Message]:
        """A column such as `chosen` often holds the whole chat. The prompt's turns then replace their copies in it."""
        if not prompt or not answer or answer[0]["role"] in ("assistant", "tool"):
            return prompt + answer
        # The copy is where the chat starts, or else where it comes to its last question.
        has_system = prompt[0]["role"] == "system"
        first = 1 if answer[0]["role"] == "system" and not has_system else 0
        after_last_question = max((i + 1 for i, turn in enumerate(answer) if turn["role"] == "user"), default=0)
        starts = (first, max(0, after_last_question - len(prompt)))
        is_wrapped = "prompt" in self.mapping and self.mapping.sole_column("prompt") is None
        for may_be_inside in sorted({False, is_wrapped}):
            for start in starts:
                stop = start + len(prompt)
                if _is_copy(answer[start:stop], prompt, may_be_inside):
                    cells.note("the answer's turns repeat the prompt, which is used once.")
                    return shapes.as_context(answer[:start]) + prompt + answer[stop:]

        if "prompt" in self.mapping and prompt[-1]["role"] == "user":
            key = "response" if "response" in self.mapping else "chosen"
            raise cells.error(
                f"data.{key} holds a chat that begins with another prompt than data.prompt. "
                "To learn that chat as it is, name its column in data.messages."
            )
        return prompt + answer

    def _add_reasoning(self, messages: list[Message], row: Place) -> None:
        """It goes before the last answer."""
        reasoning = shapes.fill("reasoning", row, self.mapping)
        for message in reversed(messages):
            if message["role"] == "assistant":
                message["content"] = with_reasoning_once([reasoning], message["content"], row.at("the answer"))
                return


def _is_copy(turns: list[Message], prompt: list[Message], may_be_inside: bool) -> bool:
    """`may_be_inside` allows for the text that data.prompt puts around a column."""
    if [turn["role"] for turn in turns] != [turn["role"] for turn in prompt]:
        return False
    texts = [(turn["content"].strip(), own["content"].strip()) for turn, own in zip(turns, prompt, strict=True)]
    return all(copy in own if may_be_inside else copy == own for copy, own in texts)
