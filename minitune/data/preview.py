"""`minitune preview`: examples as the model will see them, from their tokens, with what it learns marked."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice, pairwise
from typing import Any

from minitune.batch import Example, common_length
from minitune.data.preferences import answer_start
from minitune.data.rows.numbers import LABEL
from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.errors import logger, printable

GREEN = ("\x1b[1;32m", "\x1b[0m")
BRACKETS = ("[[", "]]")
MEANINGS = {"pairs": "The model learns to prefer the chosen answer, by", "labels": "A label is about"}
SHOWN = 3  # without --limit or --json


def preview(
    examples: Sequence[Example], tokenizer: Tokenizer, limit: int | None, as_json: bool, form: str = "answers"
) -> None:
    if form == "prompts":
        _preview_prompts(islice(examples, limit or (None if as_json else SHOWN)), tokenizer, as_json)
        return
    if as_json:
        for example in islice(examples, limit):
            print(json.dumps(_as_json(example, tokenizer, form)))
        return

    meaning = MEANINGS.get(form, "The model learns to write")
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        opening, closing = GREEN
        logger.info(f"{meaning} what is in green.")
    else:
        opening, closing = BRACKETS
        logger.info(f"{meaning} what is between [[ and ]].")
    for example in islice(examples, limit or SHOWN):
        heading = f"--- {example.source}: {len(example):,} tokens, {example.n_supervised:,} supervised"
        for name, number in example.columns.items():
            heading += f", {name} = {number:g}"
        if form == "labels":
            heading += ", a good answer" if example.columns[LABEL] else ", a bad answer"
        print(f"\n{printable(heading)}")

        for label, branch, start, end in _parts(example, form):
            if label:
                print(f"--- {label}")
            shown = ""
            for text, is_supervised in spans(branch, tokenizer, start, end):
                shown += f"{opening}{printable(text)}{closing}" if is_supervised else printable(text)
            print(shown)


def _preview_prompts(prompts: Iterable[Example], tokenizer: Tokenizer, as_json: bool) -> None:
    """For GRPO, whose examples have nothing supervised until their answers are sampled."""
    if not as_json:
        logger.info("The model writes its own answers to these prompts, and learns from their rewards.")
    for prompt in prompts:
        line = {"source": prompt.source} | _branch_as_json(prompt, tokenizer) | {"expected": prompt.row.expected}
        if as_json:
            print(json.dumps(line))
            continue
        print(printable(f"\n--- {prompt.source}: {len(prompt):,} tokens\n{line['text']}"))
        if prompt.row.expected is not None:
            print(printable(f"--- expected\n{prompt.row.expected}"))


def _parts(example: Example, form: str) -> Iterator[tuple[str, Example, int, int]]:
    """What to show, so that shared tokens come once: a label, a branch, and from where to where in it."""
    branches = example.branches
    first = branches[0]
    if form == "pairs":
        start = min(common_length(first.tokens, branches[1].tokens), answer_start(first))
        yield "", first, 0, start
        for label, branch in zip(("chosen", "rejected"), branches, strict=True):
            yield label, branch, start, len(branch)
        return
    yield "", first, 0, len(first)
    for number, (before, branch) in enumerate(pairwise(branches), start=2):
        start = min(common_length(before.tokens, branch.tokens), answer_start(branch))
        yield f"branch {number}, after the first {start:,} tokens of branch {number - 1}", branch, start, len(branch)


def _as_json(example: Example, tokenizer: Tokenizer, form: str) -> dict[str, Any]:
    """The `text` and `tokens` of a tree are those of a pair's chosen answer, or of a chat's last."""
    branches = [_branch_as_json(branch, tokenizer) for branch in example.branches]
    line = {"source": example.source} | branches[0 if form == "pairs" else -1]
    if len(branches) > 1:
        line["supervised"] = [text for branch in branches for text in branch["supervised"]]
        line["branches"] = branches
    if example.columns:
        line["columns"] = dict(example.columns)
    return line


def _branch_as_json(branch: Example, tokenizer: Tokenizer) -> dict[str, Any]:
    tokens = tokenizer.with_placeholders(branch.tokens.tolist())
    supervised = [text for text, is_supervised in spans(branch, tokenizer) if is_supervised]
    return {"text": tokenizer.decode(tokens), "tokens": tokens, "supervised": supervised}


def spans(
    example: Example, tokenizer: Tokenizer, start: int = 0, stop: int | None = None
) -> Iterator[tuple[str, bool]]:
    """The example's text, a run of supervised or unsupervised tokens at a time."""
    tokens = example.tokens.tolist()
    for is_supervised, run in groupby(example.supervised[start:stop].tolist()):
        end = start + len(list(run))
        yield tokenizer.decode_after(tokens[max(0, start - 1) : start], tokens[start:end]), is_supervised
        start = end
