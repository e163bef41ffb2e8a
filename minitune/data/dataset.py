"""The `data` section of a config -> training and evaluation examples, checked and accounted for."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from minitune.config import DataConfig
from minitune.data.examples import Encoder, Example
from minitune.data.jsonl import read_jsonl
from minitune.data.notes import Notes
from minitune.data.rows import RowReader
from minitune.data.template import ChatTemplate
from minitune.data.tokenizer import Tokenizer
from minitune.errors import UserError, notice
from minitune.files import read_text


@dataclass(frozen=True)
class Dataset:
    train: list[Example]
    eval: list[Example]
    template: ChatTemplate | None


def load_dataset(config: DataConfig, tokenizer: Tokenizer, vocab: int, seed: int) -> Dataset:
    """`vocab` is the number of rows in the model's embedding."""
    encoder = Encoder(tokenizer, _choose_template(config.chat_template, tokenizer), config.supervise)
    train = _read_examples("data.train", config.train, config, encoder, vocab)
    if isinstance(config.eval, float):
        train, held_out = _split(train, config.eval, seed)
    else:
        held_out = _read_examples("data.eval", config.eval, config, encoder, vocab) if config.eval else []
    for name, examples in (("train", train), ("eval", held_out)):
        if examples:
            tokens, supervised = sum(map(len, examples)), sum(example.n_supervised for example in examples)
            notice(
                f"{name}: {len(examples):,} examples, {tokens:,} tokens ({supervised / tokens:.0%} supervised), "
                f"the longest {max(map(len, examples)):,}"
            )
    return Dataset(train, held_out, encoder.template)


def _choose_template(setting: str, tokenizer: Tokenizer) -> ChatTemplate | None:
    if setting == "none":
        return None
    if setting == "auto":
        own = tokenizer.chat_template()
        return ChatTemplate(own[0], f"the model's {own[1].name}", tokenizer) if own else None
    if not (path := Path(setting).expanduser()).is_file():
        raise UserError(f"data.chat_template: there is no file {setting}. Set it to auto, none or a .jinja file.")
    return ChatTemplate(read_text(path), setting, tokenizer)


def _read_examples(key: str, name: str, config: DataConfig, encoder: Encoder, vocab: int) -> list[Example]:
    if not (path := Path(name).expanduser()).is_file():
        raise UserError(f"{key}: there is no file {name}. Name a JSONL file; relative paths start at {Path.cwd()}.")
    records, notes = list(read_jsonl(path)), Notes()
    if not records:
        raise UserError(f"{path}: the file is empty. Write one JSON object on each line.")
    columns = {column for record in records for column in record.columns}
    reader = RowReader(config, columns, encoder.template is not None, notes)
    reader.check_settings(name)

    examples, first_problem = [], None
    for record in records:
        example = encoder.encode(reader.read(record), record.source, notes)
        if (token := int(example.tokens.max())) >= vocab:  # on a GPU, this would be a device-side assert
            raise UserError(
                f"{record.source}: the token {encoder.tokenizer.decode([token])!r} has id {token:,}, but the "
                f"model's embedding has {vocab:,} rows. List it in model.add_tokens to give it one."
            )
        if (fitted := _fit(example, config, notes)) is not None:
            examples.append(fitted)
        else:
            first_problem = first_problem or _too_long(example, config.max_length)
    if not examples:
        raise UserError(f"{first_problem} No example of {name} is left.")
    notes.say()
    return examples


def _fit(example: Example, config: DataConfig, notes: Notes) -> Example | None:
    limit = config.max_length
    if len(example) <= limit:
        return example
    if config.too_long == "error":
        raise UserError(_too_long(example, limit))
    if config.too_long == "drop":
        notes.add(example.source, f"dropped, for being longer than data.max_length ({limit:,}).")
        return None
    if not example.supervised[:limit].any():
        notes.add(example.source, f"dropped, because the answer starts past data.max_length ({limit:,}).")
        return None
    # No EOS is put at the cut: it would teach the model to stop in mid-answer.
    notes.add(example.source, f"cut to data.max_length ({limit:,}). The rest is not learned.")
    return Example(example.tokens[:limit].copy(), example.supervised[:limit].copy(), example.source)


def _too_long(example: Example, limit: int) -> str:
    if (start := int(example.supervised.argmax())) >= limit:
        return (
            f"{example.source}: the answer starts at token {start + 1:,}, past data.max_length ({limit:,}), so "
            "nothing would be learned from it. Raise data.max_length, or shorten the prompt."
        )
    return (
        f"{example.source}: this example has {len(example):,} tokens, more than data.max_length ({limit:,}). "
        "Raise data.max_length, or set data.too_long=truncate."
    )


def _split(examples: list[Example], fraction: float, seed: int) -> tuple[list[Example], list[Example]]:
    count = max(1, round(fraction * len(examples)))
    if count >= len(examples):
        raise UserError(f"data.eval: {fraction} of {len(examples)} examples leaves none to train on. Lower it.")
    held_out = set(np.random.RandomState(seed).permutation(len(examples))[:count].tolist())
    return [e for i, e in enumerate(examples) if i not in held_out], [examples[i] for i in sorted(held_out)]
