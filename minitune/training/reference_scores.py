"""`reference.npz`: each answer's log-probability under the model as the run began, by a hash of its tokens.

Full fine-tuning overwrites that model, and a copy would take 4 bytes a parameter. These take 16 bytes an answer.
If the file is lost, it is made again from model.name, so that costs only time.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np

from minitune.batch import Example
from minitune.distributed.ranks import Ranks
from minitune.errors import first_line, logger
from minitune.io.atomic import atomic_write

FORMAT = 1


class ReferenceScores(dict[int, float]):
    """A branch's hash -> its score."""

    def missing(self, examples: Sequence[Example]) -> list[Example]:
        return [example for example in examples if any(_hash(branch) not in self for branch in example.branches)]

    def add(self, examples: Sequence[Example], scores: list[list[float]]) -> None:
        for example, own in zip(examples, scores, strict=True):
            for branch, score in zip(example.branches, own, strict=True):
                self.setdefault(_hash(branch), score)

    def of(self, example: Example) -> list[float]:
        return [self[_hash(branch)] for branch in example.branches]

    @classmethod
    def read(cls, path: Path, ranks: Ranks) -> Self:
        """Rank 0's file, on every rank."""
        scores = cls()
        if ranks.is_main and path.exists():
            try:
                with np.load(path) as stored:  # a zip file, whose checksums are checked
                    if stored["format"] != FORMAT:
                        raise ValueError("it is in a later format")
                    scores.update(zip(stored["hashes"].tolist(), stored["scores"].tolist(), strict=True))
            except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
                logger.warning(f"{path} cannot be read ({first_line(error)}). The reference is scored again.")
        return ranks.from_main(scores)

    def write(self, path: Path) -> None:
        hashes = np.fromiter(self.keys(), np.uint64)
        try:
            with atomic_write(path) as partial, partial.open("wb") as file:
                np.savez(file, format=FORMAT, hashes=hashes, scores=np.fromiter(self.values(), np.float64))
        except OSError as error:
            logger.warning(
                f"{path} cannot be written ({first_line(error)}). If this run is resumed, it will score them again."
            )


def _hash(branch: Example) -> int:
    stored = branch.tokens.astype("<i4").tobytes() + branch.supervised.tobytes()
    return int.from_bytes(hashlib.blake2b(stored, digest_size=8).digest())
