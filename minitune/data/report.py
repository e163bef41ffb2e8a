"""What is reported about the data before training starts: its size, its lengths, its duplicates, and the notes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from minitune.config import DataConfig, Source, as_sources
from minitune.data.cache import Examples
from minitune.data.rows.numbers import LABEL
from minitune.errors import counted


def report(config: DataConfig, train: Examples, held_out: Examples | None) -> Iterator[str]:
    yield from describe("train", train, with_notes=True, sources=as_sources(config.train))
    if held_out is None:
        return
    is_split_of_train = held_out.folder == train.folder  # then its notes have just been said
    sources = as_sources(config.eval if isinstance(config.eval, str | tuple) else config.train)
    yield from describe(
        "eval", held_out, with_notes=not is_split_of_train, sources=[replace(one, repeat=1) for one in sources]
    )
    yield from _report_overlap(train, held_out)


def describe(name: str, examples: Examples, with_notes: bool, sources: Sequence[Source] = ()) -> Iterator[str]:
    lengths = examples.column("longest")
    yield f"{name}: {_size(examples)}"
    if len(sources) > 1 or any(source.repeat != 1 for source in sources):
        yield from _report_sources(examples, sources)
    percentiles = np.percentile(lengths, [0, 50, 90, 99, 100], method="inverted_cdf")
    shortest, p50, p90, p99, longest = percentiles.astype(int).tolist()
    yield f"  lengths: shortest {shortest:,}, p50 {p50:,}, p90 {p90:,}, p99 {p99:,}, longest {longest:,}"
    yield from _report_branches(examples)
    if with_notes and examples.images and examples.images.images:
        sizes = list(map(examples.images.table.processor.n_tokens, examples.images.images))
        yield f"  images: {len(sizes):,} different, of up to {max(sizes):,} tokens (see data.max_image_tokens)"
    unrepeated = examples.at(np.unique(examples.places()))  # without those that `repeat` made
    yield from _report_duplicates(unrepeated)

    if not with_notes:
        return
    about = examples.about
    if about["skipped"]:
        yield f"  bad rows: {about['skipped']:,} of {about['rows']:,} skipped"
    for line in about["notes"]:
        yield f"  {line}"


def _size(examples: Examples) -> str:
    if not examples:
        return "no examples"
    tokens = int(examples.column("length").sum(dtype=np.int64))
    if examples.form == "prompts":
        return f"{counted(len(examples), 'prompt')}, {tokens:,} tokens"
    supervised = int(examples.column("supervised").sum(dtype=np.int64))
    return (
        f"{counted(len(examples), 'example')}, {tokens:,} tokens, {supervised:,} supervised ({supervised / tokens:.0%})"
    )


def _report_branches(examples: Examples) -> Iterator[str]:
    if examples.form == "labels":
        n_good = int(examples.numbers(LABEL).sum())
        yield f"  labels: {n_good:,} good, {len(examples) - n_good:,} bad"
    lengths = examples.column("length")
    is_tree = examples.column("longest") < lengths
    if not is_tree.any():
        return
    trees = counted(int(is_tree.sum()), "pair" if examples.form == "pairs" else "chat")
    distinct = examples.column("distinct")[is_tree].sum(dtype=np.int64) / lengths[is_tree].sum(dtype=np.int64)
    yield f"  branches: in {trees}, {1 - distinct:.0%} of the tokens are shared. The lengths are of the longest branch."


def _report_sources(examples: Examples, sources: Sequence[Source]) -> Iterator[str]:
    numbers = examples.source_numbers()
    for number, source in enumerate(sources):
        own = examples.at(examples.places()[numbers == number])
        name = "/".join(part for part in (source.path, source.subset, source.split) if part)
        line = f"  {name}: {_size(own)}"
        if source.repeat != 1:
            line += f", with repeat {source.repeat:g} ({len(np.unique(own.places())):,} different)"
        yield line


def _report_duplicates(examples: Examples) -> Iterator[str]:
    # A stable sort puts each example's repeats right after it.
    hashes = examples.column("hash")
    order = hashes.argsort(kind="stable")
    sorted_hashes = hashes[order]
    equals_previous = sorted_hashes[1:] == sorted_hashes[:-1]
    repeats = order[1:][equals_previous]
    if len(repeats) == 0:
        return
    first = int(repeats.min())
    original = _source_of(hashes[first], examples)
    yield f"  duplicates: {len(repeats):,}, all kept. The first, {examples[first].source}, repeats {original}."


def _report_overlap(train: Examples, held_out: Examples) -> Iterator[str]:
    hashes = held_out.column("hash")
    shared = np.flatnonzero(np.isin(hashes, train.column("hash")))
    if len(shared) == 0:
        return
    first = int(shared[0])
    yield (
        f"  overlap: train also has {len(shared):,} of the {counted(len(held_out), 'eval example')}, which flatters "
        f"the eval loss. The first, {held_out[first].source}, equals {_source_of(hashes[first], train)}."
    )


def _source_of(example_hash: np.uint64, examples: Examples) -> str:
    """The file:line of the first example that has this hash."""
    matches = examples.column("hash") == example_hash
    return examples[int(matches.argmax())].source
