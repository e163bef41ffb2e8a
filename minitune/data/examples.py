"""A chat or a text -> an example: token ids, and which of them the model must learn to write.

The whole text is tokenised at once, as it will be when served, and a token is supervised if any of its
characters is in an answer. So in `Answer: ` + `Paris`, the token ` Paris` counts.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from minitune.data.notes import Notes
from minitune.data.rows import Chat, Text
from minitune.data.template import ChatTemplate, Piece
from minitune.data.tokenizer import Tokenizer
from minitune.data.vocabulary import GUARD, Encode, Offsets, any_of
from minitune.errors import UserError

QUOTED = "\ufdd0quoted\ufdd0"


@dataclass(frozen=True, eq=False)
class Example:
    tokens: NDArray[np.int32]
    supervised: NDArray[np.bool_]  # for each token, whether it is a target. The first never is.
    source: str = ""  # file:line

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def n_supervised(self) -> int:
        return int(self.supervised.sum())


class Encoder:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None, supervise: str) -> None:
        self.tokenizer, self.template, self.supervise = tokenizer, template, supervise
        self.markers = template.markers if template else set()
        self.marker = re.compile(f"({QUOTED})?({any_of(self.markers)})")

    def encode(self, row: Chat | Text, source: str, notes: Notes) -> Example:
        ids, supervised = self._chat(row, source, notes) if isinstance(row, Chat) else self._text(row, source)
        mask = np.array(supervised) | (self.supervise == "all")
        mask[0] = False  # nothing comes before it to predict it from
        return Example(np.array(ids, dtype=np.int32), mask, source)

    def _text(self, row: Text, source: str) -> tuple[list[int], list[bool]]:
        tokenizer = self.tokenizer
        if tokenizer.eos is None:
            raise UserError(
                f"{source}: the tokenizer names no EOS to end this text. Set eos_token in tokenizer_config.json."
            )
        answer = row.answer.rstrip() if row.answer.rstrip().endswith(tokenizer.named["eos_token"]) else row.answer
        ids, offsets = tokenizer.encode(row.prompt + answer)
        supervised = _in_answers([Piece(row.prompt, False), Piece(answer, True)], offsets)
        if tokenizer.adds_bos and tokenizer.bos is not None and ids[:1] != [tokenizer.bos]:
            ids, supervised = [tokenizer.bos, *ids], [False, *supervised]
        if len(ids) < 2 or ids[-1] != tokenizer.eos:
            ids, supervised = [*ids, tokenizer.eos], [*supervised, True]
        return ids, supervised

    def _chat(self, row: Chat, source: str, notes: Notes) -> tuple[list[int], list[bool]]:
        assert self.template is not None
        messages = [{**m, "content": self.marker.sub(rf"{QUOTED}\2", m["content"])} for m in row.messages]
        pieces = self.template.pieces(messages, source, notes)
        if self.supervise == "last_answer":
            last = max(i for i, piece in enumerate(pieces) if piece.is_answer)
            pieces = [Piece(piece.text, i == last) for i, piece in enumerate(pieces)]

        encode: Encode = self.tokenizer.encode
        if messages != row.messages:
            notes.add(source, "a message quotes one of the template's markers, which stays ordinary text.")
            encode = self._guarded
            pieces = [piece._replace(text=self.marker.sub(_guard_unless_quoted, piece.text)) for piece in pieces]
        ids, offsets = encode("".join(piece.text for piece in pieces))
        return ids, _in_answers(pieces, offsets)

    @cached_property
    def _guarded(self) -> Encode:
        return self.tokenizer.vocabulary.guarded(self.markers)


def _guard_unless_quoted(match: re.Match[str]) -> str:
    return match[2] if match[1] else GUARD + match[2]


def _in_answers(pieces: list[Piece], offsets: Offsets) -> list[bool]:
    starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
    inside = np.zeros(len(offsets), dtype=bool)
    for piece, piece_end in zip(pieces, accumulate(len(piece.text) for piece in pieces), strict=True):
        if piece.is_answer:
            inside |= (ends > piece_end - len(piece.text)) & (starts < piece_end)
    return list(inside.tolist())
