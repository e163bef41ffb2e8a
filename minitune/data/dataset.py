"""The `data` section of a config -> training and evaluation examples, from the token cache or into it."""

import hashlib
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from minitune.batch import Example
from minitune.config import Config, DataConfig, Source, as_sources
from minitune.config.row_forms import ROW_FORMS, check_mappings
from minitune.config.settings import USUAL_LENGTH, DataWithContext
from minitune.data.cache import Examples, Prepared, entry_folder, open_cache, write_cache
from minitune.data.encoder import Encoder
from minitune.data.files.in_memory import records_of
from minitune.data.files.sources import find_files
from minitune.data.held_out import split
from minitune.data.images.files import Image
from minitune.data.notes import Notes
from minitune.data.preferences import check_labels
from minitune.data.prepare import Preparer, SourceFiles
from minitune.data.questions import ROW_HASH, PromptFormat
from minitune.data.report import report
from minitune.data.rows.numbers import LABEL, NumericColumns
from minitune.errors import RunError, UserError, first_line, logger
from minitune.image_ids import text_ids
from minitune.io.progress import progress

OWN_NUMBERS = {"labels": [LABEL], "prompts": [ROW_HASH]}  # what a form of row adds to `Example.columns`


@dataclass(frozen=True)
class Dataset:
    """A run's examples, and what it must know about them."""

    train: Examples
    eval: Examples
    longest: int  # branch, in tokens
    hashes: dict[str, str]  # of the train and the eval examples, in order. A run resumes only on the same ones.
    report: str = ""

    @property
    def form(self) -> str:
        return self.train.form

    @property
    def parts(self) -> list[Examples]:
        """The training examples, and the held-out ones if there are any."""
        return [self.train, self.eval] if self.eval else [self.train]

    @property
    def images(self) -> list[Image]:
        """Each distinct one."""
        return list({image.key: image for part in self.parts if part.images for image in part.images.images}.values())


@dataclass(frozen=True)
class Wanted:
    """What the examples must have."""

    form: str  # one of `ROW_FORMS`
    numbers: NumericColumns
    with_rows: bool  # for scorers. They take as much room as the tokens.


def load_for(config: Config, encoder: Encoder, columns: Sequence[str] = ()) -> Dataset:
    """A run's data, as its objective and its evaluation need it."""
    asks_questions = bool(config.eval.metrics or config.train.samples)
    data = config.data_to_train_on
    all_with_rows = bool(config.eval.labels) or isinstance(data, DataWithContext)
    return load_dataset(data, encoder, config.train.seed, config.objective, columns, asks_questions, all_with_rows)


def load_dataset(
    config: DataConfig,
    encoder: Encoder,
    seed: int,
    objective: str = "sft",
    columns: Sequence[str] = (),
    with_rows: bool = False,
    all_with_rows: bool = False,
) -> Dataset:
    """`columns`, and `config.weight` if it is set, are read from each row as numbers, into `Example.columns`.

    The held-out examples have their rows if they are wanted `with_rows`, and the others too if `all_with_rows`.
    Prompts always have them.
    """
    check_mappings(config, objective)
    form = ROW_FORMS[objective]
    numbers = NumericColumns(tuple(columns), config.weight)
    is_split = isinstance(config.eval, float)

    train = _load("data.train", config, encoder, Wanted(form, numbers, all_with_rows or (with_rows and is_split)))
    held_out = None
    if isinstance(config.eval, float):  # before any is repeated, so that no copy of a held-out example is trained on
        train, held_out = map(train.at, split(train.prompt_groups(), config.eval, seed))
    elif config.eval:
        wanted = Wanted(form, replace(numbers, weight_is_optional=True), with_rows or all_with_rows)
        held_out = _load("data.eval", config, encoder, wanted)
    train = _repeated(train, [source.repeat for source in as_sources(config.train)], seed)
    if config.weight is not None:
        _check_weights(config.weight, train, held_out)
    if config.images and not train.images:
        raise UserError(f"data.images is {config.images}, and no row of data.train has an image there. Check its name.")
    if form == "labels":
        check_labels(train.numbers(LABEL))

    said = "\n".join(report(config, train, held_out))
    logger.info(said)
    longest = max(int(part.column("longest").max()) for part in (train, held_out) if part)
    hashes = {"train": _hash(train), "eval": _hash(held_out) if held_out else ""}
    return Dataset(train, held_out or train.at(np.zeros(0, dtype=np.int64)), longest, hashes, said)


def load_held_out(
    config: DataConfig,
    encoder: Encoder,
    seed: int,
    objective: str = "sft",
    columns: Sequence[str] = (),
    with_rows: bool = False,
    split_by_rows: bool = False,
) -> Examples:
    """The evaluation examples alone, or if there are none, the training ones.

    A fraction is found again by the `columns` that training read. Before format 6, a run `split_by_rows`.
    """
    if not config.eval and not config.train:
        raise UserError("there is no data to score. Name a file with --data.")
    check_mappings(config, objective)
    wanted = Wanted(ROW_FORMS[objective], NumericColumns(), with_rows)
    if not isinstance(config.eval, float):
        return _load("data.eval" if config.eval else "data.train", config, encoder, wanted)

    try:  # a row that training skipped for a bad number must be skipped again, or the split would be another
        numbers = NumericColumns(tuple(columns), config.weight)
        whole = _load("data.train", config, encoder, replace(wanted, numbers=numbers))
    except UserError:  # training would have stopped here too, so this is other data
        whole = _load("data.train", config, encoder, wanted)
    groups = np.arange(len(whole), dtype=np.uint64) if split_by_rows else whole.prompt_groups()
    return whole.at(split(groups, config.eval, seed)[1])


class RowEncoder:
    """`trainer.encode`: rows in memory -> examples, by the way that all data takes, but with no cache."""

    def __init__(self, config: DataConfig, encoder: Encoder) -> None:
        self.config = config
        self.encoder = encoder
        self.prompt_format: PromptFormat | None = None  # it is saved with the model
        self.reported: set[str] = set()

    def encode(self, rows: Iterable[Mapping[str, Any]], form: str, columns: Sequence[str]) -> list[Example]:
        notes = Notes()
        preparer = Preparer(self.encoder, form, NumericColumns(tuple(columns), self.config.weight), notes)
        prepared = preparer.of_records("data", records_of(rows, "data"), SourceFiles([], None, self.config))
        examples = [example for example, _ in prepared]
        if not examples:
            raise UserError(f"{notes.first_left_out} No example is left.")
        for example in examples:
            self.encoder.check_in_vocabulary(int(text_ids(example.tokens).max()), example.source)
        self.prompt_format = self.prompt_format or preparer.prompt_format

        # Each note once, unless a row is left out: the examples are then out of step with the rows.
        for message, line in zip(notes.counts, notes.lines(), strict=True):
            if notes.first_left_out or message not in self.reported:
                logger.warning(line)
            self.reported.add(message)
        return examples


def find_sources(key: str, config: DataConfig) -> list[SourceFiles]:
    """`key` is data.train or data.eval. A held-out file with no mapping may have that of a training source."""
    setting = config.train if key == "data.train" else config.eval
    if not isinstance(setting, str | tuple):
        return []
    mapped = config.mappings_to_borrow() if key == "data.eval" else []
    is_mixed = key == "data.eval" or len(as_sources(setting)) > 1
    found = []
    for source in as_sources(setting):
        own = SourceFiles(find_files(key, source), source.limit, config.of_source(source))
        found.append(own if source.mapping else own._replace(borrowed=mapped, shares_mapping=is_mixed))
    return found


def _load(key: str, config: DataConfig, encoder: Encoder, wanted: Wanted) -> Examples:
    """All the examples of `key`, which is data.train or data.eval."""
    wanted = replace(wanted, with_rows=wanted.with_rows or wanted.form == "prompts")
    sources = find_sources(key, config)
    folder = entry_folder(_fingerprint(sources, encoder, wanted))
    examples = open_cache(folder, encoder.images) or _prepare(key, sources, encoder, wanted, folder)
    encoder.check_in_vocabulary(*examples.about["largest"])
    if key == "data.eval" and isinstance(config.eval, str | tuple) and len(sources) > 1:
        examples.source_names = _short_names(as_sources(config.eval))
    return examples


def _short_names(sources: Sequence[Source]) -> list[str]:
    """`general` for data/general.jsonl. If two would be alike, all are numbered."""
    names = [source.subset or Path(source.path).name.partition(".")[0] for source in sources]
    names = [re.sub(r"[^\w-]", "", name) or "data" for name in names]
    if len(set(names)) == len(names):
        return names
    return [f"{name}-{number}" for number, name in enumerate(names, start=1)]


def _prepare(key: str, sources: list[SourceFiles], encoder: Encoder, wanted: Wanted, folder: Path) -> Examples:
    notes = Notes()
    preparer = Preparer(encoder, wanted.form, wanted.numbers, notes)
    sizes = [0] * len(sources)
    contexts = 0  # a checksum of them, since they are in no example's tokens

    def examples() -> Iterator[Prepared]:
        nonlocal contexts
        for number, source in enumerate(sources):
            for example, prompts in preparer.of_source(source):
                sizes[number] += 1
                if example.row and example.row.context is not None:
                    contexts = zlib.crc32(ascii(example.row.context).encode(), contexts)
                yield example if wanted.with_rows else replace(example, row=None), prompts

    def finish(count: int) -> dict[str, Any]:
        if count == 0:
            raise UserError(f"{notes.first_left_out} No example of {key} is left.")
        return {
            "form": wanted.form,
            "skipped": preparer.n_skipped,
            "rows": preparer.n_rows,
            "source_sizes": sizes,
            "contexts": str(contexts or ""),
            "notes": notes.lines(),
            "prompts": preparer.prompt_format,
            "taken_columns": sorted(preparer.taken_columns),
        }

    number_names = sorted({*wanted.numbers.names, *OWN_NUMBERS.get(wanted.form, ())})
    stream = progress(examples(), f"tokenising {key}", unit=" examples", delay=2)
    try:
        return write_cache(folder, stream, number_names, finish, encoder.images)
    except OSError as error:
        raise RunError(
            f"{key} could not be prepared in {folder.parent} ({first_line(error)}). "
            "Free some space, or set MINITUNE_CACHE to another disk."
        ) from None


def _fingerprint(sources: list[SourceFiles], encoder: Encoder, wanted: Wanted) -> str:
    """Of all that decides the examples. That includes this folder's code, so a fork never meets a stale cache."""
    tokenizer = encoder.tokenizer
    template = encoder.template
    facts: list[object] = [wanted.form, wanted.with_rows, wanted.numbers.names and wanted.numbers]
    facts += [encoder.facts, USUAL_LENGTH]
    for source in sources:
        facts.append([(file.name, file.version) for file in source.files])
        facts += [source.limit, replace(source.config, weight=None), source.borrowed]
    facts += [sorted(tokenizer.files), tokenizer.requested, metadata.version("tokenizers")]
    if encoder.images:  # a path in rows from memory starts at the working folder
        facts += [encoder.images.facts, Path.cwd()]
    if template is not None:
        facts += [template.source, template.sample, metadata.version("minijinja")]  # the sample has any date
        if template.tool_use is not None and "strftime_now" in template.tool_use[0]:
            facts.append(template.now.date())

    digest = hashlib.sha256(ascii(facts).encode())
    code = sorted(Path(__file__).parent.rglob("*.py"))
    for path in [*tokenizer.files.values(), *code]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:32]


def _repeated(examples: Examples, repeats: Sequence[float], seed: int) -> Examples:
    """A `repeat` of 2.3 takes all of a source twice, and then 30% of it, chosen by the seed."""
    if all(repeat == 1 for repeat in repeats):
        return examples
    parts = []
    for number, repeat in enumerate(repeats):
        own = examples.places()[examples.source_numbers() == number]
        copies = math.floor(repeat)
        wanted = max(1, round(repeat * len(own)))  # a small source never vanishes
        shuffled = np.random.RandomState([seed, number, 1]).permutation(own)
        parts.append(np.tile(own, copies))
        parts.append(np.sort(shuffled[: wanted - copies * len(own)]))
    return examples.at(np.concatenate(parts))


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
    digest.update(examples.about["contexts"].encode())
    for name in examples.number_names:
        digest.update(ascii(name).encode())
        digest.update(examples.numbers(name).tobytes())
    return digest.hexdigest()
