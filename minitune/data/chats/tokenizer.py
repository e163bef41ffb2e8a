"""A model's tokenizer: its vocabulary, and what its config files say about added tokens, BOS, EOS and chats.

`encode` never adds a token. BOS and EOS are placed by the caller, who alone knows whether a template did.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from minitune.data.chats.vocabulary import JsonVocabulary, Offsets, SentencePieceVocabulary, Vocabulary
from minitune.errors import UserError, notice
from minitune.io.atomic import write_json
from minitune.io.files import read_json, read_text
from minitune.io.hub import ModelFiles

CONFIG = "tokenizer_config.json"
OPTIONAL_FILES = ("special_tokens_map.json", CONFIG, "added_tokens.json", "chat_template.jinja")
NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")  # of an added token


def find_vocabulary(files: ModelFiles) -> Path | None:
    return files.find("tokenizer.json") or files.find("tokenizer.model")


class Tokenizer:
    """Text <-> token ids, as transformers would give them, with `model.add_tokens` added."""

    def __init__(self, files: ModelFiles, add_tokens: Sequence[str] = ()) -> None:
        vocabulary_path = find_vocabulary(files)
        if vocabulary_path is None:
            raise files.lacks("tokenizer.json or tokenizer.model")
        self.files = {vocabulary_path.name: vocabulary_path}
        for name in OPTIONAL_FILES:
            path = files.find(name)
            if path is not None:
                self.files[path.name] = path
        self.config = _read_config(self.files)
        self.vocabulary = _read_vocabulary(vocabulary_path, self.config)

        # The special tokens. Their ids in config.json are wrong in many old checkpoints, so only names are trusted.
        self.named = dict(self.vocabulary.defaults)  # such as {"eos_token": "</s>"}
        for key in NAMED_TOKENS:
            if key in self.config:
                self.named[key] = _text(self.config[key])
        try:
            self._add_declared_tokens()
            self._add_special_tokens()
        except (TypeError, ValueError, KeyError, AttributeError):
            where = self.files.get(CONFIG, vocabulary_path)
            raise UserError(f"{where}: its added or special tokens are malformed. Download it again.") from None
        self.bos = self._id_of_named("bos_token")
        self.eos = self._id_of_named("eos_token")
        self.adds_bos = False
        if self.bos is not None:
            self.adds_bos = bool(self.config.get("add_bos_token", self.vocabulary.adds_bos(self.bos)))

        # model.add_tokens
        self.requested = list(dict.fromkeys(add_tokens))
        self.new = [token for token in self.requested if self.vocabulary.token_to_id(token) is None]
        already_added = self._added_by_text()
        self.changed = any(token not in already_added for token in self.requested)
        for token in self.requested:
            if token not in already_added:
                self.vocabulary.add(AddedToken(token, normalized=False))
            if token not in self.new:
                notice(f"model.add_tokens: {token!r} already has the id {self.id_of(token):,}. Its row is trained.")

        # The tokens that are found in a text whole, before the rest is split.
        self.added = {token.content: token_id for token_id, token in self.vocabulary.added().items()}

    def encode(self, text: str) -> tuple[list[int], Offsets]:
        return self.vocabulary.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode(ids)

    def id_of(self, token: str) -> int:
        token_id = self.vocabulary.token_to_id(token)
        assert token_id is not None, token
        return token_id

    def _id_of_named(self, key: str) -> int | None:
        return self.id_of(self.named[key]) if key in self.named else None

    def _added_by_text(self) -> dict[str, AddedToken]:
        return {token.content: token for token in self.vocabulary.added().values()}

    def _add_declared_tokens(self) -> None:
        """Those that only the config files have, in the order in which transformers gives them ids."""
        declared = {int(token_id): token for token_id, token in self.config.get("added_tokens_decoder", {}).items()}
        if not declared and "added_tokens.json" in self.files:
            ids_by_text = read_json(self.files["added_tokens.json"])
            declared = {token_id: {"content": text} for text, token_id in ids_by_text.items()}

        # tokenizer.json has the flags of its own added tokens. A SentencePiece model has none, so it takes these.
        known = self._added_by_text() if isinstance(self.vocabulary, JsonVocabulary) else {}
        for token_id, token in sorted(declared.items()):
            text = token["content"]
            if text in known:
                continue
            flags = {flag: token[flag] for flag in FLAGS if flag in token}
            self.vocabulary.add(AddedToken(text, **flags))
            if self.id_of(text) != token_id:
                where = self.files.get(CONFIG) or self.files["added_tokens.json"]
                raise UserError(
                    f"{where}: {text!r} is given the id {token_id:,}, which does not fit the vocabulary. "
                    "Download the tokenizer's files again."
                )

    def _add_special_tokens(self) -> None:
        """Makes sure that BOS, EOS and the other special tokens are found whole wherever they stand."""
        others = self.config.get("additional_special_tokens") or self.config.get("extra_special_tokens") or []
        if isinstance(others, dict):
            others = others.values()
        texts = list(self.named.values()) + [_text(token) for token in others]

        added = self._added_by_text()
        for text in texts:
            token = added.get(text)
            if token is None:
                self.vocabulary.add(AddedToken(text, special=True, normalized=False))
            elif token.normalized:
                # Old Llama files normalise `</s>` into `▁</s>`, which is then missed unless a space comes before it.
                self.vocabulary.add(
                    AddedToken(text, special=True, normalized=False, lstrip=token.lstrip, rstrip=token.rstrip)
                )

    def chat_templates(self) -> dict[str, tuple[str, Path]]:
        """The model's own templates by name, each with the file that holds it. Most models have `default` alone."""
        path = self.files.get("chat_template.jinja")
        if path is not None:
            return {"default": (read_text(path), path)}
        stored = self.config.get("chat_template")
        if isinstance(stored, list):
            return {entry["name"]: (entry["template"], self.files[CONFIG]) for entry in stored}
        return {"default": (stored, self.files[CONFIG])} if stored else {}

    def save(self, folder: Path, template: str | None) -> None:
        """Byte for byte, unless tokens were added or `template`, the one used in training, is not the model's own."""
        for name, path in self.files.items():
            shutil.copyfile(path, folder / name)

        own = self.chat_templates().get("default")
        own_template = own[0] if own else None
        if template == own_template and not self.changed:
            return
        config = read_json(self.files[CONFIG]) if CONFIG in self.files else {}
        if template != own_template:
            config = _save_template(folder, config, template)
        if self.changed:
            config = self._save_added_tokens(folder, config)
        write_json(folder / CONFIG, config)

    def _save_added_tokens(self, folder: Path, config: dict[str, Any]) -> dict[str, Any]:
        """Returns the config that lists them."""
        tokenizer_class = "LlamaTokenizer"
        if isinstance(self.vocabulary, JsonVocabulary):
            tokenizer_class = "PreTrainedTokenizerFast"
            self.vocabulary.save(folder / "tokenizer.json")
        listed = {}
        for token_id, token in sorted(self.vocabulary.added().items()):
            listed[str(token_id)] = {key: getattr(token, key) for key in ("content", *FLAGS)}
        (folder / "added_tokens.json").unlink(missing_ok=True)  # the config has them all
        return {"tokenizer_class": tokenizer_class} | config | {"added_tokens_decoder": listed}


def stop_ids(tokenizer: Tokenizer, end_of_turn: str | None, model: ModelFiles) -> list[int]:
    """The tokens that end an answer: the template's, EOS, and any other special ones that the model's makers list."""
    stops = []
    if end_of_turn:
        stops.append(tokenizer.id_of(end_of_turn))
    if tokenizer.eos is not None:
        stops.append(tokenizer.eos)

    path = model.find("generation_config.json")
    listed = read_json(path).get("eos_token_id") if path else None
    if not isinstance(listed, list):
        listed = [listed]
    unknown = tokenizer.added.get(tokenizer.named.get("unk_token", ""))
    for token_id in listed:
        is_mistake = token_id in (tokenizer.bos, unknown)  # old files list these
        if token_id in tokenizer.added.values() and not is_mistake:
            stops.append(token_id)
    return list(dict.fromkeys(stops))


def _read_config(files: dict[str, Path]) -> dict[str, Any]:
    config = {}
    for name in ("special_tokens_map.json", CONFIG):
        if name not in files:
            continue
        for key, value in read_json(files[name]).items():
            if _text(value) not in (None, ""):  # old files have "" for a token that they do not name
                config[key] = value
    return config


def _read_vocabulary(path: Path, config: dict[str, Any]) -> Vocabulary:
    if path.name == "tokenizer.json":
        return JsonVocabulary(path)
    legacy = bool(config.get("legacy", True))
    leading_space = bool(config.get("add_prefix_space", True))
    return SentencePieceVocabulary(path, legacy, leading_space)


def _save_template(folder: Path, config: dict[str, Any], template: str | None) -> dict[str, Any]:
    """Returns the config that has it too: transformers prefers the file, and llama.cpp the config."""
    path = folder / "chat_template.jinja"
    path.unlink(missing_ok=True)
    if template:
        path.write_text(template, encoding="utf-8")
    config = config | {"chat_template": template}
    return {key: value for key, value in config.items() if value is not None}


def _text(token: Any) -> Any:
    """A token is written either as its text or as an object with flags."""
    if isinstance(token, dict) and "content" in token:
        return token["content"]
    return token
