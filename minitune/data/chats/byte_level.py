"""A quicker way through a byte-level tokenizer, which nearly all models since Llama 3 have. It gives the same result.

Tokenising is most of the work of preparing data, and two parts of it can be left out:

- Tracking offsets. Each token stands for a known number of bytes, so its place is a running sum.
- The start that texts share, such as a system prompt. Nothing merges across an added token, so up to the last
  of those, it is tokenised once.
"""

import re
from collections.abc import Iterator, Sequence
from os.path import commonprefix

import numpy as np
import tokenizers
from numpy.typing import NDArray

Offsets = Sequence[tuple[int, int]] | NDArray[np.int64]  # each token's first character, and the one after its last


def is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    """With nothing that adds to a text or swallows a part of it."""
    parts = backend.pre_tokenizer, backend.normalizer
    splitter, normalizer = ("" if part is None else part.__getstate__().decode() for part in parts)  # as JSON
    strips = any(t.lstrip or t.rstrip or t.single_word for t in backend.get_added_tokens_decoder().values())
    mild = set(re.findall(r'"type":"(\w+)"', normalizer)) <= {"Sequence", "NFC"}
    return '"ByteLevel"' in splitter and '"add_prefix_space":true' not in splitter and mild and not strips


class ByteLevelEncoder:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend, vocabulary = backend, backend.get_vocab()
        self.widths = np.zeros(max(vocabulary.values()) + 1, dtype=np.int64)
        self.widths[list(vocabulary.values())] = list(map(len, vocabulary))  # it spells each byte as one character
        self.added = {i: token.content for i, token in backend.get_added_tokens_decoder().items()}
        self.widths[list(self.added)] = [len(token.encode()) for token in self.added.values()]

    def encode_many(self, texts: list[str]) -> Iterator[tuple[list[int], Offsets]]:
        shared, cut = self._shared_start(commonprefix(texts) if len(texts) > 1 else "")
        rests = self.backend.encode_batch_fast([text[cut:] for text in texts])  # on every core
        return (self._with_offsets(text, shared + rest.ids) for text, rest in zip(texts, rests, strict=True))

    def _with_offsets(self, text: str, ids: list[int]) -> tuple[list[int], Offsets]:
        data, offsets = text.encode(), np.zeros((len(ids), 2), dtype=np.int64)
        offsets[1:, 0] = self.widths.take(ids).cumsum(out=offsets[:, 1])[:-1]
        if not ids or offsets[-1, 1] != len(data):  # it was normalised, or has a byte with no token
            whole = self.backend.encode(text)
            return whole.ids, whole.offsets
        if len(data) > len(text):  # from bytes to characters. In UTF-8, a byte 10xxxxxx continues a character.
            started = np.cumsum(np.frombuffer(data, dtype=np.uint8) >> 6 != 2)
            offsets = np.stack([started[offsets[:, 0]] - 1, started[offsets[:, 1] - 1]], axis=1)
        return ids, offsets

    def _shared_start(self, start: str) -> tuple[list[int], int]:
        """Its ids and its length, up to the last added token that cannot be a part of a longer one."""
        encoding, added = self.backend.encode(start), self.added.values()
        ids, offsets = encoding.ids, encoding.offsets
        tails = (start[at:] for at in range(max(0, len(start) - max(map(len, added), default=0)), len(start)))
        unsure = next((len(tail) for tail in tails if any(token.startswith(tail) for token in added)), 0)
        for i in reversed(range(len(ids))):
            if ids[i] in self.added and offsets[i][1] <= len(start) - unsure:
                return ids[: i + 1], offsets[i][1]
        return [], 0
