"""`trainer.encode`: rows in memory -> examples, by the way that all data takes, but with no cache."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from minitune.batch import Example
from minitune.config.settings import DataConfig
from minitune.data.chats.encoder import Encoder
from minitune.data.chats.prompts import PromptFormat, prompt_format_of
from minitune.data.dataset import check_in_vocabulary, find_sources
from minitune.data.files.in_memory import write_rows
from minitune.data.numeric_columns import NumericColumns
from minitune.data.prepare import Preparer
from minitune.data.questions import PromptRows
from minitune.errors import UserError, logger


class RowEncoder:
    """It remembers what it has reported, and the form of the prompts, which is saved with the model."""

    def __init__(self, config: DataConfig, encoder: Encoder, vocab: int) -> None:
        self.config = config
        self.encoder = encoder
        self.vocab = vocab
        self.prompt_format: PromptFormat | None = None
        self.reported: set[str] = set()

    def encode(
        self,
        rows: Iterable[Mapping[str, Any]],
        form: str,
        columns: Sequence[str],
        on_prompts: Callable[[PromptRows, str], None] | None,
    ) -> list[Example]:
        """`form` is one of `ROW_FORMS`. `on_prompts` is given the rows behind any prompts."""
        preparer = Preparer(self.config, self.encoder, NumericColumns(tuple(columns), self.config.weight))
        with tempfile.TemporaryDirectory(prefix="minitune-") as folder:
            config = replace(self.config, train=str(write_rows(rows, "data", Path(folder))), eval=None)
            examples = list(preparer.examples(find_sources("data.train", config, form)))
            if not examples:
                raise UserError(f"{preparer.rows.first_reason} No example is left.")
            if form == "prompts" and on_prompts:
                on_prompts(PromptRows("data.train", config, self.encoder), examples[0].source)

        tokenizer = self.encoder.tokenizer
        for example in examples:
            check_in_vocabulary(int(example.tokens.max()), example.source, tokenizer, self.vocab)
        if self.prompt_format is None:
            self.prompt_format = prompt_format_of(examples, sorted(preparer.rows.used_columns), tokenizer)
        self._report(preparer)
        return examples

    def _report(self, preparer: Preparer) -> None:
        """Each note once, unless a row is left out: the examples are then out of step with the rows."""
        is_left_out = preparer.rows.first_reason is not None
        for message, line in zip(preparer.notes.counts, preparer.notes.lines(), strict=True):
            if is_left_out or message not in self.reported:
                logger.warning(line)
            self.reported.add(message)
