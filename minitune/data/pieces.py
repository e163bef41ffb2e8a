"""Tokenising a text in pieces, so that each answer follows the very tokens that a server sends for its prompt.

Taken whole, a text may join a prompt's end and an answer's start in one token, which no server ever sends:

    served     <think> \\n
    whole      <think> \\n\\n </think>
    trained    <think> \\n \\n </think>

A piece is tokenised together with the few characters before it, which shows whether the two join. Long texts are cut
into pieces too: that bounds the memory, and branches that begin alike are then tokenised once.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from itertools import pairwise
from os.path import commonprefix
from typing import NamedTuple

from minitune.data.chat import Branch, Span
from minitune.data.tokenizer.tokenizer import Tokenizer

CONTEXT = 64  # characters
PIECE = 2**13  # characters, and then on to the next space
LONGEST_PIECE = 2**18  # where there is no space
BETWEEN_WORDS = re.compile(r"(?<=\S) \S")
SPARE = 2**14  # tokens past a limit, so that a message can give most rows' true length
MOST_REMEMBERED = 2**22  # characters


class Tokens(NamedTuple):
    """A branch as tokens."""

    ids: list[int]
    answers: list[Span]
    first_joined: int | None  # the first answer that is not last, and that joins its prompt


class PieceEncoder:
    """It remembers the tokens of recent pieces."""

    def __init__(self, tokenizer: Tokenizer, any_marker: re.Pattern[str] | None) -> None:
        self.tokenizer = tokenizer
        self.last_marker = any_marker and re.compile(f"(?s:.*)({any_marker.pattern})")
        self._known: dict[str, list[int]] = {}
        self._n_known = 0

    def encode_ahead(self, branches: Iterable[Branch], worker: Executor) -> Callable[[], None]:
        """Starts on many pieces at once, on every core. The call that it returns waits for them, and remembers them."""
        texts: dict[str, None] = {}
        for branch in branches:
            for start, end in pairwise(_cuts(branch) if len(branch.text) < LONGEST_PIECE else ()):
                context = self._context(branch.text, start)
                texts[context] = None
                texts[context + branch.text[start:end]] = None
        job = worker.submit(self.tokenizer.vocabulary.encode_many, list(texts))
        return lambda: self._remember(dict(zip(texts, job.result(), strict=True)))

    def _remember(self, known: dict[str, list[int]]) -> None:
        self._known = known
        self._n_known = 0

    def encode(self, branch: Branch, enough: float, may_join: bool) -> Tokens:
        """It stops once it is well past `enough` tokens, or at an answer that joins its prompt and may not."""
        starts = {start: number for number, (start, _) in enumerate(branch.answers)}
        ends = {end for _, end in branch.answers}
        ids: list[int] = []
        answers: list[Span] = []
        is_in_answer = False
        for start, end in pairwise(_cuts(branch)):
            piece = branch.text[start:end]
            changed, new = self.after(self._context(branch.text, start), piece)
            is_last_answer = starts.get(start) == len(starts) - 1
            if changed and start in starts and not is_last_answer and not may_join:
                return Tokens(ids, answers, starts[start])
            if changed and (is_last_answer or ids[-len(changed) :] != changed):
                changed, new = [], self._alone(piece)
            del ids[len(ids) - len(changed) :]

            if start in starts:
                answers.append((len(ids), len(ids)))
                is_in_answer = True
            ids += new
            if is_in_answer:
                answers[-1] = (answers[-1][0], len(ids))
                is_in_answer = end not in ends
            if len(ids) > enough + SPARE:
                break
        return Tokens(ids, answers, None)

    def after(self, context: str, piece: str) -> tuple[list[int], list[int]]:
        """The last tokens of the context that the piece changes, and the tokens from there on."""
        before = self._encode(context[-CONTEXT:])
        together = self._encode(context[-CONTEXT:] + piece)
        n_same = len(before) if together[: len(before)] == before else len(commonprefix([before, together]))
        return before[n_same:], together[n_same:]

    def _alone(self, piece: str) -> list[int]:
        """Some tokenizers put a space before a text, and none does after a line break."""
        changed, new = self.after("\n", piece)
        return self._encode(piece) if changed else new

    def _context(self, text: str, position: int) -> str:
        """Nothing joins across a marker. So it starts at the last one, and is then the same in most rows."""
        context = text[max(0, position - CONTEXT) : position]
        marker = self.last_marker and self.last_marker.match(context)
        return context[marker.start(1) :] if marker else context

    def _encode(self, text: str) -> list[int]:
        if text not in self._known:
            if self._n_known > MOST_REMEMBERED:
                self._remember({})
            self._known[text] = self.tokenizer.encode(text)
            self._n_known += len(text)
        return self._known[text]


def _cuts(branch: Branch) -> Iterator[int]:
    """Where each piece starts, and the text's end."""
    position = 0
    yield position
    for edge in (*(edge for span in branch.answers for edge in span), len(branch.text)):
        while edge - position > PIECE:
            space = BETWEEN_WORDS.search(branch.text, position + PIECE, min(edge, position + LONGEST_PIECE))
            position = space.start() if space else min(edge, position + LONGEST_PIECE)
            yield position
        if edge > position:
            position = edge
            yield position
