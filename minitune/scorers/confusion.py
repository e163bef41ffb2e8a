"""How a classifier's answers compare with the right ones.

precision    of the answers that were this label, the share that were right
recall       of the rows that have this label, the share that got it
F1           their harmonic mean. Macro F1 is its mean over the labels, so a rare one counts as much as a common one.
"""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple


class LabelScores(NamedTuple):
    """One label's. A share of nothing is 0, as in scikit-learn."""

    precision: float
    recall: float
    f1: float
    rows: int


class Confusion:
    """The confusion matrix, over the labels that were expected or given at least once."""

    def __init__(self, expected_and_given: Iterable[tuple[str, str]]) -> None:
        self.counts = Counter(expected_and_given)
        self.labels = sorted({label for pair in self.counts for label in pair})

    @property
    def matrix(self) -> list[list[int]]:
        """[expected, given]."""
        return [[self.counts[expected, given] for given in self.labels] for expected in self.labels]

    @property
    def by_label(self) -> dict[str, LabelScores]:
        n_expected: Counter[str] = Counter()
        n_given: Counter[str] = Counter()
        for (expected, given), count in self.counts.items():
            n_expected[expected] += count
            n_given[given] += count

        scores = {}
        for label in self.labels:
            n_right = self.counts[label, label]
            precision = n_right / max(1, n_given[label])
            recall = n_right / max(1, n_expected[label])
            f1 = 2 * n_right / (n_given[label] + n_expected[label])
            scores[label] = LabelScores(precision, recall, f1, n_expected[label])
        return scores

    @property
    def macro_f1(self) -> float:
        return fmean(scores.f1 for scores in self.by_label.values())
