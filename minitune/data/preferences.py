"""Preference data: what a label is about, where a pair's answers start, and which answers are the wanted ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from minitune.batch import Example, common_length
from minitune.data.messages import Chat, Text
from minitune.data.rows.cells import Cells
from minitune.data.rows.joining import with_context
from minitune.data.rows.numbers import LABEL
from minitune.data.rows.shapes import pair_columns
from minitune.data.rows.spellings import LABEL_COLUMNS
from minitune.errors import UserError

BALANCED = (0.75, 2.0)  # good over bad. KTO's paper asks for 1 to 1.33, which few real files meet exactly.


def answer_start(branch: Example) -> int:
    return int(branch.supervised.argmax())


def with_one_start(pair: list[Example], has_prompt: bool) -> list[Example]:
    """Two texts with no template are scored from the same token on, or their likelihoods would not compare."""
    start = common_length(pair[0].tokens, pair[1].tokens)
    if has_prompt:  # its last space may be a part of one answer's first token, and not of the other's
        start = min(start, *map(answer_start, pair))
    return [replace(answer, supervised=np.arange(len(answer)) >= start) for answer in pair]


def as_labelled(conversation: Chat | Text, cells: Cells) -> Chat | Text:
    """A chat's label is about the reply to its last question."""
    if isinstance(conversation, Chat):
        turns = conversation.messages[: conversation.answers[-1]]
        return with_context(conversation, max((i for i, turn in enumerate(turns) if turn["role"] == "user"), default=0))
    if not conversation.prompt:
        raise cells.error("KTO needs a prompt and an answer, not plain text. Add `prompt` and `completion`.")
    return conversation


def objective_hint(cells: Cells) -> str | None:
    """For a row that SFT reads with no mapping, and that seems meant for another objective."""
    columns = pair_columns(cells)
    if columns is not None:
        return (
            f"`{columns[0]}` and `{columns[1]}` are a preference pair, which train.objective=sft does not compare. "
            "To learn from them, set train.objective to dpo, orpo or simpo."
        )
    for column in LABEL_COLUMNS:
        if cells.record.columns.get(column) is False:
            return f"`{column}` is false, and train.objective=sft learns every answer. For such labels, set it to kto."
    return None


def judged_answers(examples: Sequence[Example], form: str) -> Iterator[tuple[Example, bool]]:
    """Each answer with its prompt, and whether it is wanted. In SFT all are, and a chat stays whole."""
    for example in examples:
        if form == "pairs":
            yield from zip(example.branches, (True, False), strict=True)
        elif form == "labels":
            yield example, bool(example.columns[LABEL])
        else:
            yield example, True


def check_labels(labels: NDArray[np.float64]) -> None:
    if labels.all():
        raise UserError(
            "data.train: every row is labelled good, and KTO needs both kinds. "
            "Check data.label, and add bad answers, or set train.objective=sft."
        )
    if not labels.any():
        raise UserError(
            "data.train: every row is labelled bad, and KTO needs both kinds. "
            "Check data.label, and add good answers, which KTO learns from."
        )


def advice_on_balance(labels: NDArray[np.float64], good_weight: float, bad_weight: float) -> str | None:
    n_good = int(labels.sum())
    n_bad = len(labels) - n_good
    ratio = good_weight * n_good / (bad_weight * n_bad)
    if BALANCED[0] <= ratio <= BALANCED[1]:
        return None
    if ratio < 1:
        setting = f"preference.good_weight={bad_weight * n_bad / n_good:.3g}"
    else:
        setting = f"preference.bad_weight={good_weight * n_good / n_bad:.3g}"
    return f"The good rows weigh {ratio:.3g} times as much as the bad ones. KTO works best near 1: consider {setting}."
