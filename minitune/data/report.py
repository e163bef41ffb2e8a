"""What is said about the data before training starts."""

import numpy as np

from minitune.data.cache import Examples
from minitune.errors import notice


def report(train: Examples, held_out: Examples | None) -> None:
    describe("train", train, with_notes=True)
    if held_out is None:
        return
    describe("eval", held_out, with_notes=held_out.folder != train.folder)
    if len(shared := np.flatnonzero(np.isin(held_out.column("hash"), train.column("hash")))):
        twin = int((train.column("hash") == held_out.column("hash")[shared[0]]).argmax())
        notice(
            f"  overlap: {len(shared):,} of the {len(held_out):,} eval examples are in train too, which flatters "
            f"the eval loss. The first, {held_out[int(shared[0])].source}, equals {train[twin].source}."
        )


def describe(name: str, examples: Examples, with_notes: bool) -> None:
    lengths, hashes = examples.column("length"), examples.column("hash")
    tokens, supervised = int(lengths.sum(dtype=np.int64)), int(examples.column("supervised").sum(dtype=np.int64))
    notice(
        f"{name}: {len(examples):,} examples, {tokens:,} tokens, {supervised:,} supervised ({supervised / tokens:.0%})"
    )
    percentiles = np.percentile(lengths, [0, 50, 90, 99, 100], method="inverted_cdf")
    notice("  lengths: shortest {:,}, p50 {:,}, p90 {:,}, p99 {:,}, longest {:,}".format(*map(int, percentiles)))

    order = hashes.argsort(kind="stable")
    if len(repeats := order[1:][hashes[order[1:]] == hashes[order[:-1]]]):
        first = int(repeats.min())
        original = examples[int((hashes == hashes[first]).argmax())].source
        notice(f"  duplicates: {len(repeats):,}, all kept. The first, {examples[first].source}, repeats {original}.")
    if with_notes and (skipped := examples.about["skipped"]):
        notice(f"  bad rows: {skipped:,} of {examples.about['rows']:,} skipped")
    for line in examples.about["notes"] if with_notes else []:
        notice(f"  {line}")
