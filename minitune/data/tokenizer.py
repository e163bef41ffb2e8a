"""A model's tokenizer: text to ids, and what its files say about BOS, EOS and chats.

`encode` never adds a token. BOS and EOS are placed by the caller, who alone knows whether a template did.
"""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from minitune.errors import UserError, first_line
from minitune.files import read_json, read_text
from minitune.hub import ModelFiles

OPTIONAL_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
Offsets = list[tuple[int, int]]  # each token's characters in the text


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        found = {name: files.find(name) for name in OPTIONAL_FILES}
        self.files = {name: path for name, path in found.items() if path}
        self.files["tokenizer.json"] = files.get("tokenizer.json")
        self.backend = _read_backend(self.files["tokenizer.json"])
        self.config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if name in self.files:
                self.config |= {k: v for k, v in read_json(self.files[name]).items() if v is not None}

        # The ids in config.json are wrong in many old checkpoints, so only these names are trusted.
        named = {key: self.config.get(key) for key in ("bos_token", "eos_token", "pad_token", "unk_token")}
        self.named: dict[str, str] = {
            key: text
            for key, token in named.items()
            if (text := token.get("content") if isinstance(token, dict) else token)
        }
        self.bos, self.eos = (self._id_of(key, files.name) for key in ("bos_token", "eos_token"))
        self._match_as_written(token for token in self.named.values() if self.backend.token_to_id(token) is not None)

        with_extras, without = (self.backend.encode("a", add_special_tokens=add).ids for add in (True, False))
        processor_adds_bos = with_extras[:1] == [self.bos] != without[:1]
        self.adds_bos = self.bos is not None and bool(self.config.get("add_bos_token", processor_adds_bos))
        self.backend.post_processor = None  # it would also trim spaces out of the offsets

    def _id_of(self, key: str, model: str) -> int | None:
        if key not in self.named:
            return None
        if (token_id := self.backend.token_to_id(self.named[key])) is None:
            raise UserError(
                f"{model}: the {key} {self.named[key]!r} is not in the vocabulary. Mend tokenizer_config.json."
            )
        return int(token_id)

    def _match_as_written(self, special: Iterable[str]) -> None:
        """Old Llama files normalise `</s>` into `▁</s>`, which is then missed unless a space comes before it."""
        known = {token.content: token for token in self.backend.get_added_tokens_decoder().values()}
        for text in special:
            if (token := known.get(text)) is None or token.normalized:
                strip = {"lstrip": token.lstrip, "rstrip": token.rstrip} if token else {}
                self.backend.add_special_tokens([tokenizers.AddedToken(text, normalized=False, **strip)])

    @cached_property
    def added(self) -> list[str]:
        """The tokens that are found in a text whole, before the rest is split."""
        return [token.content for token in self.backend.get_added_tokens_decoder().values()]

    def chat_template(self) -> tuple[str, Path] | None:
        """The model's own template, and the file that holds it."""
        if path := self.files.get("chat_template.jinja"):
            return read_text(path), path
        template = self.config.get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry.get("name") == "default"), None)
        return (template, self.files["tokenizer_config.json"]) if template else None

    def encode(self, text: str) -> tuple[list[int], Offsets]:
        encoding = self.backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False))


class GuardedTokenizer:
    """A copy of a tokenizer in which some added tokens get their ids only when written after `GUARD`.

    This lets a message quote `<|im_end|>` as text while the template's own `<|im_end|>` stays a token, in
    one call. Encoding the pieces apart would not do: many tokenizers put a space at the start of each.
    """

    GUARD = "\ufdd0guard\ufdd0"  # U+FDD0 is set aside for a program's own use, and is in no real text

    def __init__(self, tokenizer: Tokenizer, guarded: Iterable[str]) -> None:
        description, guarded = json.loads(tokenizer.backend.to_str()), set(guarded)
        for token in description["added_tokens"]:
            if token["content"] in guarded:
                token.update(content=self.GUARD + token["content"], normalized=False)
        self.backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        self.real_ids = {self.backend.token_to_id(t["content"]): t["id"] for t in description["added_tokens"]}

    def encode(self, text: str) -> tuple[list[int], Offsets]:
        encoding = self.backend.encode(text, add_special_tokens=False)
        return [self.real_ids.get(token, token) for token in encoding.ids], encoding.offsets


def any_of(texts: Iterable[str]) -> str:
    """A regular expression for the longest of `texts` that matches."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path}: not a tokenizer ({first_line(error)}). Download the file again.") from None
    backend.no_truncation()  # a file saved after training may still have these on
    backend.no_padding()
    return backend
