"""What becomes of an example that is longer than `data.max_length`. No answer is cut unless the user asks.

    data.too_long    a chat                            a pair, or a labelled answer    plain text
    drop             keeps its whole turns that fit    is left out                     is split into windows
    truncate         is cut                            is cut                          is split into windows
    error            stops the run                     stops the run                   stops the run

With `max_length: auto`, the limit is the model's own, and to pass it is an error.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from minitune.batch import Example
from minitune.config.settings import USUAL_LENGTH
from minitune.data.encoder import Encoder
from minitune.data.messages import Text
from minitune.data.notes import Notes
from minitune.data.pieces import SPARE
from minitune.errors import UserError
from minitune.image_ids import is_image


class Lengths:
    """Fits examples to the limit, and counts what that cuts and leaves out."""

    def __init__(self, encoder: Encoder, notes: Notes) -> None:
        self.tokenizer = encoder.tokenizer
        self.notes = notes
        self.limit = encoder.max_length
        self.is_auto = encoder.config.max_length == "auto"
        self.action = encoder.config.too_long
        self.learns_all = encoder.config.supervise == "all"
        self._last_token = np.zeros(0, dtype=np.int32)  # of the previous part of a text file

    def fit(self, branches: list[Example], is_judged: bool) -> list[Example]:
        """The limit bounds each branch. Those that `is_judged` are scored whole, so all are kept or none is."""
        too_long = next((branch for branch in branches if len(branch) > self.limit), None)
        if too_long is None:
            return list(map(self._as_learned, branches))
        if self.action == "error" or (self.is_auto and self.action == "drop"):
            raise UserError(self._too_long(too_long))

        # No EOS is put at a cut: it would teach the model to stop in mid-answer.
        if self.action == "truncate":
            cut = [_start_of(self._as_learned(branch), self.limit) for branch in branches]
        else:
            cut = [_start_of(branch, self._length_of_whole_turns(branch)) for branch in branches]
        kept = [branch for branch in cut if branch.n_supervised]
        is_whole = [branch.n_supervised for branch in cut] == [branch.n_supervised for branch in branches]
        limit = f"data.max_length ({self.limit:,})"
        if not kept or (is_judged and (len(kept) < len(cut) or (self.action == "drop" and not is_whole))):
            why = "the answer starts past" if self.action == "truncate" else "it is longer than"
            self.notes.left_out(too_long.source, f"dropped, because {why} {limit}.", self._too_long(too_long))
            return []
        if self.action == "truncate":
            self.notes.add(too_long.source, f"cut to {limit}. The rest is not learned.")
        elif not is_whole:
            self.notes.add(too_long.source, f"its last turns are left out, because they end past {limit}.")
        return list(map(self._as_learned, kept))

    def windows(self, example: Example, text: Text) -> Iterator[Example]:
        """Each window starts with the last token of the one before, so every token is a target exactly once."""
        size = min(self.limit, USUAL_LENGTH) if self.is_auto else self.limit
        if len(example) <= size and text.starts and text.ends:
            yield example
            return
        if self.action == "error" and not self.is_auto:
            raise UserError(self._too_long(example))

        if text.starts:
            self.notes.add(example.source, f"split into windows of {size:,} tokens. None of it is lost.")
        tokens = example.tokens if text.starts else np.concatenate([self._last_token, example.tokens])
        self._last_token = tokens[-1:]
        adds_bos = self.tokenizer.adds_bos and size > 2  # a window of two has no room for BOS
        start = 0
        while start < len(tokens) - 1:
            has_bos_already = text.starts and start == 0
            bos = [self.tokenizer.bos] if adds_bos and not has_bos_already else []
            body = tokens[start : start + size - len(bos)]
            window = np.concatenate([np.array(bos, dtype=np.int32), body])
            supervised = np.arange(len(window)) > len(bos)  # all but the body's first token
            yield replace(example, tokens=window, supervised=supervised)
            start += len(body) - 1

    def _as_learned(self, branch: Example) -> Example:
        return replace(branch, supervised=~is_image(branch.tokens)) if self.learns_all else branch

    def _length_of_whole_turns(self, branch: Example) -> int:
        if len(branch) <= self.limit:
            return len(branch)
        supervised = branch.supervised[: self.limit + 1]
        answer_ends = np.flatnonzero(supervised[:-1] & ~supervised[1:]) + 1
        return int(answer_ends.max(initial=0))

    def _too_long(self, example: Example) -> str:
        """One that is far too long was not tokenised to its end."""
        length = (
            f"{len(example):,} tokens" if len(example) <= self.limit + SPARE else f"over {self.limit + SPARE:,} tokens"
        )
        if self.is_auto:
            return (
                f"{example.source}: this example has {length}, and the model was made for {self.limit:,}. "
                f"Set data.max_length={self.limit} to leave out what does not fit, or more to train on it anyway."
            )
        if example.n_supervised and not example.supervised[: self.limit].any():
            return (
                f"{example.source}: the answer starts at token {int(example.supervised.argmax()) + 1:,}, past "
                f"data.max_length ({self.limit:,}), so nothing would be learned from it. "
                "Raise data.max_length, or shorten the prompt."
            )
        return (
            f"{example.source}: this example has {length}, more than data.max_length ({self.limit:,}). "
            "Raise data.max_length, or shorten it."
        )


def _start_of(example: Example, length: int) -> Example:
    return replace(example, tokens=example.tokens[:length], supervised=example.supervised[:length])
