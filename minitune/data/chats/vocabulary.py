"""The two kinds of tokenizer file, `tokenizer.json` and SentencePiece's `tokenizer.model`, behind one interface.

Both first find the added tokens in a text, whole, and then split the rest. Neither ever adds BOS or EOS.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Protocol

import tokenizers
from tokenizers import AddedToken

from minitune.errors import UserError, first_line
from minitune.io.files import read_start, read_text

Offsets = Sequence[tuple[int, int]]  # each token's first character, and the one after its last
Encode = Callable[[str], tuple[list[int], Offsets]]
GUARD = "\ufdd0guard\ufdd0"  # U+FDD0 is set aside for a program's own use, and is in no real text


class Vocabulary(Protocol):
    defaults: dict[str, str]  # bos_token and its like, where the file itself names them

    def __len__(self) -> int: ...
    def encode(self, text: str) -> tuple[list[int], Offsets]: ...
    def encode_many(self, texts: list[str]) -> Iterable[tuple[list[int], Offsets]]: ...
    def decode(self, ids: Sequence[int]) -> str: ...
    def token_to_id(self, token: str) -> int | None: ...
    def added(self) -> dict[int, AddedToken]: ...
    def add(self, token: AddedToken) -> None: ...
    def adds_bos(self, bos: int) -> bool: ...

    def guarded(self, tokens: Iterable[str]) -> Encode:
        """An `encode` in which these added tokens get their ids only when they are written after GUARD.

        This lets a message quote `<|im_end|>` as text while the template's own stays a token, in one call.
        Encoding the pieces apart would not do: many tokenizers put a space at the start of each.
        """


def any_of(texts: Iterable[str]) -> str:
    """A regular expression for the longest of `texts` that matches."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class JsonVocabulary:
    def __init__(self, path: Path) -> None:
        text = read_text(path)
        try:
            self.backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{path}: not a tokenizer ({first_line(error)}). Download the file again.") from None
        self.defaults: dict[str, str] = {}
        self.backend.no_truncation()  # a file saved after training may still have these on
        self.backend.no_padding()
        # Besides adding BOS, a post-processor may trim spaces out of the offsets.
        self.processor, self.backend.post_processor = self.backend.post_processor, None

    def __len__(self) -> int:
        return int(max(self.backend.get_vocab().values())) + 1

    def encode(self, text: str) -> tuple[list[int], Offsets]:
        encoding = self.backend.encode(text)
        return encoding.ids, encoding.offsets

    def encode_many(self, texts: list[str]) -> Iterable[tuple[list[int], Offsets]]:
        return ((encoding.ids, encoding.offsets) for encoding in self.backend.encode_batch(texts))  # on every core

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False))

    def token_to_id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def added(self) -> dict[int, AddedToken]:
        return self.backend.get_added_tokens_decoder()

    def add(self, token: AddedToken) -> None:
        self.backend.add_tokens([token])

    def adds_bos(self, bos: int) -> bool:
        return self.processor is not None and self.processor.process(self.backend.encode("")).ids[:1] == [bos]

    def guarded(self, tokens: Iterable[str]) -> Encode:
        description, guarded = json.loads(self.backend.to_str()), set(tokens)
        for token in description["added_tokens"]:
            if token["content"] in guarded:
                token.update(content=GUARD + token["content"], normalized=False)
        copy = tokenizers.Tokenizer.from_str(json.dumps(description))
        real_ids = {copy.token_to_id(token["content"]): token["id"] for token in description["added_tokens"]}

        def encode(text: str) -> tuple[list[int], Offsets]:
            encoding = copy.encode(text)
            return [real_ids.get(token, token) for token in encoding.ids], encoding.offsets

        return encode

    def save(self, path: Path) -> None:
        copy = tokenizers.Tokenizer.from_str(self.backend.to_str())
        copy.post_processor = self.processor
        copy.save(str(path))


class SentencePieceVocabulary:
    # Appended to a model file, these protobuf bytes set `normalizer_spec.add_dummy_prefix` to false.
    NO_LEADING_SPACE = b"\x1a\x02\x18\x00"

    def __init__(self, path: Path, legacy: bool, leading_space: bool) -> None:
        """SentencePiece puts a space before a text. If `legacy`, it also does so after each added token."""
        from sentencepiece import SentencePieceProcessor

        read_start(path)
        try:
            self.plain = SentencePieceProcessor(model_proto=path.read_bytes() + self.NO_LEADING_SPACE)
            self.first = SentencePieceProcessor(model_proto=path.read_bytes()) if leading_space else self.plain
        except (RuntimeError, OSError, ValueError):
            raise UserError(f"{path}: not a SentencePiece model. Download it again, or add tokenizer.json.") from None
        self.later = self.first if legacy else self.plain
        ids = {"bos_token": self.plain.bos_id(), "eos_token": self.plain.eos_id(), "unk_token": self.plain.unk_id()}
        self.defaults = {key: self.plain.id_to_piece(i) for key, i in ids.items() if i >= 0}
        self.ids = {self.plain.id_to_piece(i): i for i in range(len(self.plain))}
        controls = (piece for piece, i in self.ids.items() if self.plain.is_control(i))
        self.tokens = {piece: AddedToken(piece, special=True, normalized=False) for piece in controls}

    def __len__(self) -> int:
        return len(self.ids)

    def encode(self, text: str) -> tuple[list[int], Offsets]:
        return self._encode(text, self.tokens)

    def encode_many(self, texts: list[str]) -> Iterable[tuple[list[int], Offsets]]:
        return map(self.encode, texts)

    def _encode(self, text: str, spellings: dict[str, AddedToken]) -> tuple[list[int], Offsets]:
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        parts, at = re.split(f"({any_of(spellings)})", text), 0  # text, token, text, ...
        for i, part in enumerate(parts):
            if i % 2:
                ids.append(self.ids[spellings[part].content])
                offsets.append((at, at + len(part)))
            else:
                body = part.lstrip() if i and spellings[parts[i - 1]].rstrip else part
                start = at + len(part) - len(body)
                body = body.rstrip() if i + 1 < len(parts) and spellings[parts[i + 1]].lstrip else body
                found = (self.later if i else self.first).encode(body, return_type="offset_mapping")
                ids += found["ids"]
                # The leading space, and a character's first bytes, have no width. They go with what follows.
                offsets += [(start + a, start + max(b, a + 1)) for a, b in found["offsets"]]
            at += len(part)
        return ids, offsets

    def decode(self, ids: Sequence[int]) -> str:
        added, parts = self.added(), []
        for is_added, run in groupby((i for i in ids if i < len(self)), key=added.__contains__):
            tokens = list(run)
            parts += [added[i].content for i in tokens] if is_added else [self.plain.decode(tokens)]
        return "".join(parts)

    def token_to_id(self, token: str) -> int | None:
        return self.ids.get(token)

    def added(self) -> dict[int, AddedToken]:
        return {self.ids[content]: token for content, token in self.tokens.items()}

    def add(self, token: AddedToken) -> None:
        self.ids.setdefault(token.content, len(self.ids))
        self.tokens[token.content] = token

    def adds_bos(self, bos: int) -> bool:
        return True  # every Llama tokenizer does, unless its config says otherwise

    def guarded(self, tokens: Iterable[str]) -> Encode:
        guarded = set(tokens)
        spellings = {(GUARD if text in guarded else "") + text: token for text, token in self.tokens.items()}
        return lambda text: self._encode(text, spellings)
