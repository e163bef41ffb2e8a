"""The `data` section of a config -> training and evaluation examples, from the token cache or into it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from minitune.batch import Example
from minitune.config import DataConfig, as_sources
from minitune.config.row_forms import ROW_FORMS, check_mappings
from minitune.config.settings import SHAPE_KEYS
from minitune.data.cache import Examples, entry_folder, open_cache, write_cache
from minitune.data.chats.encoder import Encoder
from minitune.data.chats.prompt_reader import ROW_HASH
from minitune.data.chats.rows.labels import LABEL
from minitune.data.chats.templates.template import ChatTemplate, choose_template
from minitune.data.chats.tokens.tokenizer import Tokenizer
from minitune.data.files.sources import find_files
from minitune.data.mixing import repeated, split
from minitune.data.numeric_columns import NumericColumns
from minitune.data.preferences import check_labels
from minitune.data.prepare import Preparer
from minitune.data.report import report
from minitune.data.source_rows import SourceFiles
from minitune.errors import RunError, UserError, first_line, logger
from minitune.io.progress import progress

OWN_NUMBERS = {"labels": LABEL, "prompts": ROW_HASH}  # what a form of row adds to `Example.columns`


@dataclass(frozen=True)
class Dataset:
    """A run's examples, and what it must know about them."""

    train: Examples
    eval: Sequence[Example]
    template: ChatTemplate | None
    longest: int  # branch, in tokens
    hashes: dict[str, str]  # of the train and the eval examples, in order. A run resumes only on the same ones.
    report: str = ""

    @property
    def form(self) -> str:
        return self.train.form

    @property
    def parts(self) -> list[Examples]:
        """The training examples, and the held-out ones if there are any."""
        return [self.train, self.eval] if isinstance(self.eval, Examples) else [self.train]


def load_dataset(
    config: DataConfig,
    tokenizer: Tokenizer,
    vocab: int,
    seed: int,
    now: datetime | None = None,
    columns: Sequence[str] = (),
    objective: str = "sft",
) -> Dataset:
    """`vocab` is the number of rows in the model's embedding, and `now` the date that a template may write.

    `columns`, and `config.weight` if it is set, are read from each row as numbers, into `Example.columns`.
    """
    check_mappings(config, objective)
    template = choose_template(config, tokenizer, now or datetime.now())
    encoder = Encoder(tokenizer, template, config)
    numbers = NumericColumns(tuple(columns), config.weight)
    form = ROW_FORMS[objective]

    train = _load("data.train", config, encoder, vocab, numbers, form)
    held_out = None
    if isinstance(config.eval, float):
        train_order, held_out_order = split(len(train), config.eval, seed)
        held_out = Examples(train.folder, held_out_order)
        train = Examples(train.folder, train_order)
    elif config.eval:
        held_out = _load("data.eval", config, encoder, vocab, replace(numbers, weight_is_optional=True), form)
    train = repeated(train, [source.repeat for source in as_sources(config.train)], seed)
    if config.weight is not None:
        _check_weights(config.weight, train, held_out)
    if form == "labels":
        check_labels(train.numbers(LABEL))
    said = "\n".join(report(config, train, held_out))
    logger.info(said)

    longest = int(train.column("longest").max())
    hashes = {"train": _hash(train), "eval": ""}
    if held_out is not None:
        longest = max(longest, int(held_out.column("longest").max()))
        hashes["eval"] = _hash(held_out)
    return Dataset(train, held_out or [], template, longest, hashes, said)


def load_held_out(
    config: DataConfig, encoder: Encoder, vocab: int, seed: int, columns: Sequence[str] = (), objective: str = "sft"
) -> Examples:
    """The evaluation examples alone, or if there are none, the training ones. They have no `columns`.

    `columns` are those that training read. They serve only to find again the fraction that it held out.
    """
    if not config.eval and not config.train:
        raise UserError("there is no data to score. Name a file with --data.")
    check_mappings(config, objective)
    form = ROW_FORMS[objective]
    if isinstance(config.eval, str | tuple):
        examples = _load("data.eval", config, encoder, vocab, NumericColumns(), form)
    elif config.eval is None:
        examples = _load("data.train", config, encoder, vocab, NumericColumns(), form)
    else:
        whole = _load_as_in_training(config, encoder, vocab, columns, form)
        _, held_out_order = split(len(whole), config.eval, seed)
        examples = Examples(whole.folder, held_out_order, with_numbers=form in OWN_NUMBERS)
    return examples


def _load_as_in_training(
    config: DataConfig, encoder: Encoder, vocab: int, columns: Sequence[str], form: str
) -> Examples:
    """A row that training skipped for a bad number must be skipped again, or the split would be another."""
    try:
        return _load("data.train", config, encoder, vocab, NumericColumns(tuple(columns), config.weight), form)
    except UserError:
        if not columns and config.weight is None:
            raise
    # Training would have stopped here too, so this is other data, and there is no split to keep to.
    return _load("data.train", config, encoder, vocab, NumericColumns(), form)


def find_sources(key: str, config: DataConfig, form: str = "answers") -> list[SourceFiles]:
    """`key` is data.train or data.eval. A held-out file with no mapping may have that of a training source."""
    setting = config.train if key == "data.train" else config.eval
    if not isinstance(setting, str | tuple):
        return []
    mapped = []
    if all(getattr(config, name) is None for name in SHAPE_KEYS):
        mapped = [(one.path, config.of_source(one)) for one in as_sources(config.train) if one.mapping]
    is_mixed = key == "data.eval" or len(as_sources(setting)) > 1
    found = []
    for source in as_sources(setting):
        borrowed = mapped if key == "data.eval" and not source.mapping else []
        files = find_files(key, source, config.legacy)
        shares_mapping = is_mixed and not source.mapping
        found.append(SourceFiles(files, source.limit, config.of_source(source), borrowed, shares_mapping, form))
    return found


def _load(key: str, config: DataConfig, encoder: Encoder, vocab: int, numbers: NumericColumns, form: str) -> Examples:
    """All the examples of `key`, which is data.train or data.eval."""
    sources = find_sources(key, config, form)
    folder = entry_folder(_fingerprint(sources, encoder, numbers))
    examples = open_cache(folder)
    if examples is None:
        examples = _prepare(key, sources, Preparer(config, encoder, numbers), folder, form)

    token, source = examples.about["largest"]
    check_in_vocabulary(token, source, encoder.tokenizer, vocab)
    return examples


def check_in_vocabulary(token: int, source: str, tokenizer: Tokenizer, vocab: int) -> None:
    if token >= vocab:  # on a GPU, this would be a device-side assert
        raise UserError(
            f"{source}: the token {tokenizer.decode([token])!r} has id {token:,}, but the model's "
            f"embedding has {vocab:,} rows. List it in model.add_tokens to give it one."
        )


def _prepare(key: str, sources: list[SourceFiles], preparer: Preparer, folder: Path, form: str) -> Examples:
    def finish(count: int) -> dict[str, Any]:
        if count == 0:
            raise UserError(f"{preparer.rows.first_reason} No example of {key} is left.")
        return {
            "form": form,
            "skipped": preparer.rows.rows_skipped,
            "rows": preparer.rows.rows_read,
            "source_sizes": preparer.source_sizes,
            "notes": preparer.notes.lines(),
            "misread": [preparer.notes.misread_count, preparer.notes.misread_places],
            "columns": sorted(preparer.rows.used_columns),
        }

    stream = progress(preparer.examples(sources), f"tokenising {key}", unit=" examples", delay=2)
    number_names = preparer.rows.numbers.wanted.names
    if form in OWN_NUMBERS:
        number_names = sorted({*number_names, OWN_NUMBERS[form]})
    try:
        return write_cache(folder, stream, number_names, finish)
    except OSError as error:
        raise RunError(
            f"{key} could not be prepared in {folder.parent} ({first_line(error)}). "
            "Free some space, or set MINITUNE_CACHE to another disk."
        ) from None


def _fingerprint(sources: list[SourceFiles], encoder: Encoder, numbers: NumericColumns) -> str:
    """Of all that decides the examples. That includes this folder's code, so a fork never meets a stale cache."""
    tokenizer = encoder.tokenizer
    template = encoder.template
    facts: list[object] = []
    for source in sources:
        facts.append([(file.name, file.version) for file in source.files])
        facts.append(source.limit)
        facts.append(source.form)
        facts.append(replace(source.config, weight=None))
        facts.append(source.borrowed)
    if numbers.names:
        facts.append(numbers)
    facts.append(sorted(tokenizer.files))
    facts.append(tokenizer.requested)
    if template is not None:
        facts.append(template.source)
        facts.append(template.sample)  # it has the date, if the template writes it
        if template.tool_use is not None and "strftime_now" in template.tool_use[0]:
            facts.append(template.now.date())
    facts.append(metadata.version("tokenizers"))
    facts.append(metadata.version("jinja2"))

    digest = hashlib.sha256(ascii(facts).encode())
    code = sorted(Path(__file__).parent.rglob("*.py"))
    for path in [*tokenizer.files.values(), *code]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:32]


def _check_weights(weight: str, train: Examples, held_out: Examples | None) -> None:
    """A weighted mean needs a weight above 0, in the type that the loss takes it in."""
    if not train.numbers(weight).astype(np.float32).any():
        raise UserError(
            f"data.weight: `{weight}` is 0 in every training example, so nothing would be learned. "
            "Give some a weight above 0, or remove data.weight."
        )
    if held_out is not None and not held_out.numbers(weight).astype(np.float32).any():
        raise UserError(
            f"data.weight: `{weight}` is 0 in every held-out example, so there would be no eval loss. "
            "Give some a weight above 0, or change data.eval."
        )


def _hash(examples: Examples) -> str:
    digest = hashlib.sha256(examples.column("hash").tobytes())
    for name in examples.number_names:
        digest.update(ascii(name).encode())
        digest.update(examples.numbers(name).tobytes())
    return digest.hexdigest()
