"""The two kinds of tokenizer file, `tokenizer.json` and SentencePiece's `tokenizer.model`, behind one interface.

Both first find the added tokens in a text, whole, and then split the rest. Neither ever adds BOS or EOS.

A message may quote an added token such as `<|im_end|>`, which must then stay ordinary text. So ESCAPE is put inside it.
The token is then not found, and ESCAPE is taken out again before the text is split.
"""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Protocol, Self

import tokenizers
from tokenizers import AddedToken, processors
from tokenizers.pre_tokenizers import Sequence as Sequential
from tokenizers.pre_tokenizers import Split

from minitune.errors import UserError, first_line
from minitune.io.files import read_start, read_text

SPACE = "▁"  # as SentencePiece writes one
ESCAPE = "\ufdd0"  # Unicode sets this character aside for a program's own use, so it is in no real text


class Vocabulary(Protocol):
    """What `Tokenizer` needs of a tokenizer file."""

    defaults: dict[str, str]  # bos_token and its like, where the file itself names them

    def __len__(self) -> int: ...
    def encode(self, text: str) -> list[int]: ...
    def encode_many(self, texts: list[str]) -> list[list[int]]: ...
    def decode(self, ids: Sequence[int]) -> str: ...
    def token_to_id(self, token: str) -> int | None: ...
    def tokens(self) -> dict[str, int]: ...
    def added(self) -> dict[int, AddedToken]: ...
    def add(self, token: AddedToken) -> None: ...
    def adds_bos(self, bos: int) -> bool: ...

    def spell(self, texts: list[str]) -> list[list[int]]:
        """Their ids if there were no added tokens."""


def any_of(texts: Iterable[str]) -> str:
    """A regular expression for the longest of `texts` that matches."""
    longest_first = sorted(texts, key=len, reverse=True)
    pattern = "|".join(re.escape(text) for text in longest_first)
    return pattern or "(?!)"  # which matches nowhere


class JsonVocabulary:
    """A `tokenizer.json`, run by the tokenizers library."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        self.is_changed = True  # no file has it as it is now
        self.is_from_sentencepiece = bool(getattr(backend.model, "byte_fallback", False))
        self.defaults: dict[str, str] = {}
        self.backend.no_truncation()  # a file saved after training may still have these on
        self.backend.no_padding()
        self.processor = self.backend.post_processor  # it would add BOS
        self.backend.post_processor = None

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_text(path)
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{path}: not a tokenizer ({first_line(error)}). Download the file again.") from None
        vocabulary = cls(backend)
        vocabulary.is_changed = False
        return vocabulary

    def __len__(self) -> int:
        return int(max(self.backend.get_vocab().values())) + 1

    def encode(self, text: str) -> list[int]:
        return self.encode_many([text])[0]

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        ids = [encoding.ids for encoding in self.backend.encode_batch_fast(texts)]  # on every core
        for i, text in enumerate(texts):
            if ESCAPE in text:
                ids[i] = self._unescaping.encode(text).ids
        return ids

    def spell(self, texts: list[str]) -> list[list[int]]:
        plain = tokenizers.Tokenizer.from_str(json.dumps(json.loads(self.backend.to_str()) | {"added_tokens": []}))
        return [encoding.ids for encoding in plain.encode_batch(texts)]

    @cached_property
    def _unescaping(self) -> tokenizers.Tokenizer:
        """A copy that finds the added tokens first, and then takes out each ESCAPE."""
        description = json.loads(self.backend.to_str())
        for token in description["added_tokens"]:
            token["normalized"] = False
        remove = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        own = [description["normalizer"]] if description["normalizer"] else []
        description["normalizer"] = {"type": "Sequence", "normalizers": [remove, *own]}
        return tokenizers.Tokenizer.from_str(json.dumps(description))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False))

    def token_to_id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def tokens(self) -> dict[str, int]:
        return dict(self.backend.get_vocab())

    def added(self) -> dict[int, AddedToken]:
        return self.backend.get_added_tokens_decoder()

    def add(self, token: AddedToken) -> None:
        self.backend.add_tokens([token])
        self.is_changed = True

    def set_word_pattern(self, pattern: str) -> None:
        """If it begins by cutting a text into words with a regular expression, that becomes this one."""
        splitter = self.backend.pre_tokenizer
        if not isinstance(splitter, Sequential) or not isinstance(splitter[0], Split):
            return
        if json.loads(splitter[0].__getstate__())["pattern"] != {"Regex": pattern}:
            splitter[0] = Split(tokenizers.Regex(pattern), "isolated")
            self.is_changed = True

    def adds_bos(self, bos: int) -> bool:
        return self._ids_around_a_text()[:1] == [bos]

    def adds_only(self, bos: str | None) -> bool:
        """Whether the file's post-processor puts this token before a text, and does nothing else."""
        return self._ids_around_a_text() == ([self.token_to_id(bos)] if bos else [])

    def _ids_around_a_text(self) -> list[int]:
        return self.processor.process(self.backend.encode("")).ids if self.processor else []

    def save(self, path: Path, bos: str | None) -> None:
        """With a post-processor that puts `bos` before a text, and nothing after it."""
        copy = tokenizers.Tokenizer.from_str(self.backend.to_str())
        if self.adds_only(bos):
            copy.post_processor = self.processor
        elif bos:
            special = [(bos, self.token_to_id(bos))]
            copy.post_processor = processors.TemplateProcessing([bos, "$A"], [bos, "$A", bos, "$B"], special)
        path.write_text(copy.to_str(pretty=True), encoding="utf-8")


class SentencePieceVocabulary:
    """A `tokenizer.model`. SentencePiece knows nothing of added tokens, so they are found here."""

    # Appended to a model file, these protobuf bytes set `normalizer_spec.add_dummy_prefix` to false.
    NO_LEADING_SPACE = b"\x1a\x02\x18\x00"

    def __init__(self, path: Path, space_after_token: bool, leading_space: bool) -> None:
        from sentencepiece import SentencePieceProcessor

        read_start(path)  # refuses a file that cannot be read, and a Git LFS pointer
        try:
            model = path.read_bytes()
            self.plain = SentencePieceProcessor(model_proto=model + self.NO_LEADING_SPACE)
            self.at_start = SentencePieceProcessor(model_proto=model) if leading_space else self.plain
        except (RuntimeError, OSError, ValueError):
            raise UserError(f"{path}: not a SentencePiece model. Download it again, or add tokenizer.json.") from None
        self.after_token = self.at_start if space_after_token else self.plain
        self.doubles_space = space_after_token  # whether a text that starts with a space gets another

        named = {"bos_token": self.plain.bos_id(), "eos_token": self.plain.eos_id(), "unk_token": self.plain.unk_id()}
        self.defaults = {key: self.plain.id_to_piece(token_id) for key, token_id in named.items() if token_id >= 0}
        self.ids = {self.plain.id_to_piece(token_id): token_id for token_id in range(len(self.plain))}
        self.added_tokens: dict[str, AddedToken] = {}
        for piece, token_id in self.ids.items():
            if self.plain.is_control(token_id):
                self.added_tokens[piece] = AddedToken(piece, special=True, normalized=False)

    def __len__(self) -> int:
        return len(self.ids)

    def encode(self, text: str) -> list[int]:
        parts = re.split(f"({any_of(self.added_tokens)})", text)  # text, added token, text, ..., text
        tokens = [self.added_tokens[part] for part in parts[1::2]]
        ids: list[int] = []
        for before, body, after in zip([None, *tokens], parts[0::2], [*tokens, None], strict=True):
            # An added token may swallow the whitespace beside it.
            if before and before.rstrip:
                body = body.lstrip()
            if after and after.lstrip:
                body = body.rstrip()
            processor = self.after_token if before else self.at_start
            if body.startswith((" ", SPACE)) and not self.doubles_space:
                processor = self.plain
            ids += processor.encode(body.replace(ESCAPE, ""))
            if after:
                ids.append(self.ids[after.content])
        return ids

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def spell(self, texts: list[str]) -> list[list[int]]:
        return [self.at_start.encode(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        added = self.added()
        known_ids = [token_id for token_id in ids if token_id < len(self)]  # an embedding may have spare rows
        text = ""
        for is_added, run in groupby(known_ids, key=lambda token_id: token_id in added):
            if is_added:
                text += "".join(added[token_id].content for token_id in run)
            else:
                text += self.plain.decode(list(run))
        return text

    def token_to_id(self, token: str) -> int | None:
        return self.ids.get(token)

    def tokens(self) -> dict[str, int]:
        return self.ids

    def added(self) -> dict[int, AddedToken]:
        return {self.ids[text]: token for text, token in self.added_tokens.items()}

    def add(self, token: AddedToken) -> None:
        self.ids.setdefault(token.content, len(self.ids))
        self.added_tokens[token.content] = token

    def adds_bos(self, bos: int) -> bool:
        return True  # every Llama tokenizer does, unless its config says otherwise
