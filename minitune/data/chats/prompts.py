"""What a user asks -> the tokens that the model saw before an answer in training: same wrapping, same system turn."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, TypedDict

from minitune.config import DataConfig, Source
from minitune.data.cache import Examples
from minitune.data.chats.encoder import Encoder
from minitune.data.chats.messages import Chat
from minitune.data.chats.rows import PLACEHOLDER, RowReader, Text
from minitune.data.chats.tokenizer import Tokenizer
from minitune.data.files.readers import read_records
from minitune.data.files.record import Record, folded
from minitune.data.files.sources import find_files
from minitune.data.notes import Notes
from minitune.data.prepare import FIRST_RECORDS
from minitune.errors import UserError, notice


class PromptFormat(TypedDict):
    """What only the training data can tell about its prompts. A run keeps it, so that it needs no data later."""

    columns: list[str]  # they tell `{question}` from the braces in `\frac{a}{b}`
    keeps_space: bool  # `Answer: ` + `4` keeps its space as a token. In `Answer: ` + `Paris`, it joins the answer's.


def prompt_format_of(examples: Examples, tokenizer: Tokenizer) -> PromptFormat:
    prompts = [tokenizer.decode(e.tokens[: e.supervised.argmax()].tolist()) for e in examples[:32]]
    return {
        "columns": examples.about["columns"],
        "keeps_space": 2 * sum(p.endswith(" ") for p in prompts) > len(prompts),
    }


class Prompts:
    def __init__(self, config: DataConfig, encoder: Encoder, prompt_format: PromptFormat | None) -> None:
        self.config, self.encoder, self.columns = config, encoder, prompt_format["columns"] if prompt_format else None
        self.keeps_space = prompt_format is not None and prompt_format["keeps_space"]
        self.is_plain = config.text is not None or self.columns == ["text"]
        self.is_chat = encoder.template is not None and not self.is_plain
        self.system = self._filled(config.system, "")
        if self.system != config.system:
            notice("data.system has columns, which a typed prompt leaves empty. Add data.system=... to set it.")

    def wrapped(self, text: str) -> str:
        """`text` takes the place of the first column in data.prompt. Any others are left empty."""
        if self.config.prompt is not None and (filled := self._filled(self.config.prompt, text)) != self.config.prompt:
            return filled or ""
        return text + "\n\n" * (not self.is_chat and "instruction" in (self.columns or ()))  # as Alpaca's rows get

    def encode(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        """A text is wrapped. A list of messages is taken as it is, but for the system turn."""
        if isinstance(prompt, str) and not prompt.strip():
            raise UserError("the prompt is empty. Type some text.")
        if isinstance(prompt, str) and not self.is_chat:
            return self._tokens(Text("", prompt) if self.is_plain else Text(self.wrapped(prompt), ""), "the prompt")
        messages = [{"role": "user", "content": self.wrapped(prompt)}] if isinstance(prompt, str) else prompt
        reader = self._reader(DataConfig(train=""), Notes())
        chat = reader.read(Record(1, {"messages": messages, "system": self.system}), "the prompt")
        return self._tokens(chat, "the prompt")

    def of_file(self, path: str) -> Iterator[tuple[str, str, list[int]]]:
        """Each prompt's file:line, text and tokens. A text file has one a line, and any other is read as data is."""
        notes = Notes()
        mapped = self._reader(self.config, notes)
        usual = self._reader(replace(self.config, prompt=None, response=None, reasoning=None, text=None), notes)
        for file in find_files("--file", Source(path)):
            records = read_records(file, mapped.known | usual.known, notes)
            if not (first := list(islice(records, FIRST_RECORDS))):
                continue
            is_text = file.name.lower().endswith((".txt", ".txt.gz"))
            if is_text and list(first[0].columns) == ["text"] and first[0].line == 1:
                text = "".join(part.columns["text"] for part in chain(first, records))
                for number, line in enumerate((line.rstrip("\r") for line in text.split("\n")), start=1):
                    if line.strip():
                        yield f"{file.name}:{number}", line, self.encode(line)
                continue
            names = {folded(name) for record in first for name in record.columns}
            reader = usual if names & usual.known and not names & (mapped.named - usual.named) else mapped
            reader.begin(f"{file.name}:{first[0].line}", first)
            for record in chain(first, records):
                source = f"{file.name}:{record.line}"
                if record.problem:
                    raise UserError(f"{source}: {record.problem}")
                row = reader.read(record, source)
                text = row.messages[-1]["content"] if isinstance(row, Chat) else row.prompt or row.answer
                yield source, text, self._tokens(row, source)
        for line in notes.lines():
            notice(line)

    def _tokens(self, row: Chat | Text, source: str) -> list[int]:
        if isinstance(row, Text) and not self.keeps_space:
            row = replace(row, prompt=row.prompt.removesuffix(" "))
        return self.encoder.prompt(row, source)

    def _reader(self, config: DataConfig, notes: Notes) -> RowReader:
        return RowReader(config, self.encoder.template is not None, notes, prompts_only=True)

    def _filled(self, template: str | None, text: str) -> str | None:
        names = [name for name in PLACEHOLDER.findall(template or "") if self._is_column(name)]
        values = dict.fromkeys(names, "") | dict.fromkeys(names[:1], text)
        return template and PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), template)

    def _is_column(self, name: str) -> bool:
        return name.isidentifier() if self.columns is None else folded(name) in self.columns
