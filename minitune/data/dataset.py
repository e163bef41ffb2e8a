"""The `data` section of a config -> training and evaluation examples, from the token cache or into it."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from minitune.config import DataConfig, Source, as_sources
from minitune.data.cache import Examples, open_cache, write_cache
from minitune.data.chats.encoder import Encoder
from minitune.data.chats.template import ChatTemplate
from minitune.data.chats.tokenizer import Tokenizer
from minitune.data.example import Example
from minitune.data.files.sources import find_files
from minitune.data.prepare import Preparer
from minitune.data.report import describe, report
from minitune.errors import RunError, UserError, first_line, notice
from minitune.io.files import cache_folder, read_text


@dataclass(frozen=True)
class Dataset:
    train: Examples
    eval: Sequence[Example]
    template: ChatTemplate | None
    longest: int
    hashes: dict[str, str]  # of the train and the eval examples, in order


def load_dataset(
    config: DataConfig, tokenizer: Tokenizer, vocab: int, seed: int, now: datetime | None = None
) -> Dataset:
    """`vocab` is the number of rows in the model's embedding, and `now` the date that a template may write."""
    encoder = Encoder(
        tokenizer, choose_template(config.chat_template, tokenizer, now or datetime.now()), config.supervise
    )
    train, held_out = _examples("data.train", as_sources(config.train), config, encoder, vocab), None
    if isinstance(config.eval, float):
        train, held_out = _split(train, config.eval, seed)
    elif config.eval:
        held_out = _examples("data.eval", as_sources(config.eval), config, encoder, vocab)
    report(train, held_out)
    longest = max(int(part.column("length").max()) for part in (train, held_out) if part)
    parts = {"train": train, "eval": held_out}
    hashes = {
        name: hashlib.sha256(part.column("hash").tobytes()).hexdigest() if part else "" for name, part in parts.items()
    }
    return Dataset(train, held_out or [], encoder.template, longest, hashes)


def load_held_out(config: DataConfig, encoder: Encoder, vocab: int, seed: int) -> Examples:
    """The evaluation examples alone, or if there are none, the training ones."""
    if not config.eval and not config.train:
        raise UserError("there is no data to score. Name a file with --data.")
    if isinstance(config.eval, str | tuple):
        examples = _examples("data.eval", as_sources(config.eval), config, encoder, vocab)
    else:
        examples = _examples("data.train", as_sources(config.train), config, encoder, vocab)
        if config.eval is None:
            notice("No data was held out, so these scores are on the training data. Name a file with --data.")
        else:
            examples = _split(examples, config.eval, seed)[1]
    describe("eval", examples, with_notes=True)
    return examples


def choose_template(setting: str, tokenizer: Tokenizer, now: datetime) -> ChatTemplate | None:
    if setting == "none":
        return None
    if setting == "auto":
        own = tokenizer.chat_template()
        return ChatTemplate(own[0], f"the model's {own[1].name}", tokenizer, now) if own else None
    if not (path := Path(setting).expanduser()).is_file():
        raise UserError(f"data.chat_template: there is no file {setting}. Set it to auto, none or a .jinja file.")
    return ChatTemplate(read_text(path), setting, tokenizer, now)


def _examples(key: str, sources: Sequence[Source], config: DataConfig, encoder: Encoder, vocab: int) -> Examples:
    found = [(find_files(key, source), source.limit) for source in sources]
    versions = [([(file.name, file.version) for file in files], limit) for files, limit in found]
    folder = _cache_root() / _fingerprint(versions, config, encoder)
    if (examples := open_cache(folder)) is None:
        preparer = Preparer(config, encoder)

        def finish(count: int) -> dict[str, Any]:
            if count == 0:
                raise UserError(f"{preparer.first_loss} No example of {key} is left.")
            counts = {"skipped": preparer.notes.skipped, "rows": preparer.rows_read}
            return counts | {"notes": preparer.notes.lines(), "columns": sorted(preparer.rows.taken)}

        stream = tqdm(
            preparer.examples(found), f"tokenising {key}", unit=" examples", leave=False, delay=2, disable=None
        )
        try:
            examples = write_cache(folder, stream, finish)
        except OSError as error:
            raise RunError(
                f"{key} could not be prepared in {folder.parent} ({first_line(error)}). "
                "Free some space, or set MINITUNE_CACHE to another disk."
            ) from None

    token, source = examples.about["largest"]
    if token >= vocab:  # on a GPU, this would be a device-side assert
        raise UserError(
            f"{source}: the token {encoder.tokenizer.decode([token])!r} has id {token:,}, but the model's "
            f"embedding has {vocab:,} rows. List it in model.add_tokens to give it one."
        )
    return examples


def _cache_root() -> Path:
    root = cache_folder() / "tokens"
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    if os.access(root, os.W_OK):
        return root
    notice(f"{root} cannot be written, so the tokens are not kept for the next run. Set MINITUNE_CACHE to keep them.")
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp(prefix="minitune-"), ignore_errors=True)
    return Path(scratch)


def _fingerprint(versions: object, config: DataConfig, encoder: Encoder) -> str:
    """Of all that decides the tokens. That includes this folder's code, so a fork never meets a stale cache."""
    tokenizer, template = encoder.tokenizer, encoder.template
    settings = replace(config, train="", eval=None), sorted(tokenizer.files), tokenizer.requested
    rendering = template and (template.source, template.sample)  # the sample has the date, if the template writes it
    libraries = [metadata.version(name) for name in ("tokenizers", "jinja2")]
    digest = hashlib.sha256(ascii((versions, settings, rendering, libraries)).encode())
    for path in (*tokenizer.files.values(), *sorted(Path(__file__).parent.rglob("*.py"))):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:32]


def _split(examples: Examples, fraction: float, seed: int) -> tuple[Examples, Examples]:
    count = max(1, round(fraction * len(examples)))
    if count >= len(examples):
        raise UserError(f"data.eval: {fraction} of {len(examples)} examples leaves none to train on. Lower it.")
    order = np.random.RandomState(seed).permutation(len(examples))
    return Examples(examples.folder, np.sort(order[count:])), Examples(examples.folder, np.sort(order[:count]))
