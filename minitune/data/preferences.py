"""Preference data as tokens: where a pair's answers start, and which answers are the wanted ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from minitune.batch import Example
from minitune.data.chats.rows.labels import LABEL
from minitune.data.packing import common_length
from minitune.errors import UserError

BALANCED = (0.75, 2.0)  # good over bad. KTO's paper asks for 1 to 1.33, which few real files meet exactly.


def answer_start(branch: Example) -> int:
    return int(branch.supervised.argmax())


def with_one_start(chosen: Example, rejected: Example, is_plain: bool) -> list[Example]:
    """Both answers are scored from the same token on, or their likelihoods would not compare.

    A token may take in the prompt's end and one answer's start, as ` car` does in `The ca` + `r`. The other branch
    then has a token there too, which is all prompt. Two chats whose prompts really differ are left as they are.
    """
    start = min(answer_start(chosen), answer_start(rejected))
    n_common = common_length(chosen.tokens, rejected.tokens)
    if n_common < start and not is_plain:
        return [chosen, rejected]
    start = max(1, min(start, n_common))
    branches = []
    for branch in (chosen, rejected):
        supervised = branch.supervised.copy()
        supervised[start : answer_start(branch)] = True
        branches.append(replace(branch, supervised=supervised))
    return branches


def judged_answers(examples: Sequence[Example], form: str) -> Iterator[tuple[Example, bool]]:
    """Each answer with its prompt, and whether it is wanted. In SFT all are, and a chat stays whole."""
    for example in examples:
        if form == "pairs":
            yield from zip(example.branches, (True, False), strict=True)
        elif form == "labels":
            yield example, bool(example.columns[LABEL])
        else:
            yield example, True


def wanted_answers(examples: Sequence[Example], form: str) -> Iterator[Example]:
    return (answer for answer, is_wanted in judged_answers(examples, form) if is_wanted)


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
