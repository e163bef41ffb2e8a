"""A model's tokenizer: its vocabulary, and what its config files say about added tokens, BOS, EOS and chats.

`encode` never adds a token. BOS and EOS are placed by the caller, who alone knows whether a template did.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from minitune.data.chats.vocabulary import JsonVocabulary, SentencePieceVocabulary, Vocabulary
from minitune.errors import UserError, notice
from minitune.io.atomic import write_json
from minitune.io.files import read_json, read_text
from minitune.io.hub import ModelFiles

CONFIG = "tokenizer_config.json"
OPTIONAL_FILES = ("special_tokens_map.json", CONFIG, "added_tokens.json", "chat_template.jinja")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def find_vocabulary(files: ModelFiles) -> Path | None:
    return files.find("tokenizer.json") or files.find("tokenizer.model")


class Tokenizer:
    def __init__(self, files: ModelFiles, add_tokens: Sequence[str] = ()) -> None:
        if (path := find_vocabulary(files)) is None:
            raise files.lacks("tokenizer.json or tokenizer.model")
        self.files = {found.name: found for found in (path, *map(files.find, OPTIONAL_FILES)) if found}
        self.config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", CONFIG):
            if name in self.files:  # old files have "" for a token that they do not name
                self.config |= {
                    key: value for key, value in read_json(self.files[name]).items() if _text(value) not in (None, "")
                }

        self.vocabulary: Vocabulary
        if path.name == "tokenizer.json":
            self.vocabulary = JsonVocabulary(path)
        else:
            legacy, leading_space = (bool(self.config.get(key, True)) for key in ("legacy", "add_prefix_space"))
            self.vocabulary = SentencePieceVocabulary(path, legacy, leading_space)
        self.encode, self.decode = self.vocabulary.encode, self.vocabulary.decode

        # The ids in config.json are wrong in many old checkpoints, so only these names are trusted.
        keys = ("bos_token", "eos_token", "unk_token", "pad_token")
        self.named = self.vocabulary.defaults | {key: _text(self.config[key]) for key in keys if key in self.config}
        try:
            self._add_declared_tokens()
        except (TypeError, ValueError, KeyError, AttributeError):
            where = self.files.get(CONFIG, path)
            raise UserError(f"{where}: its added or special tokens are malformed. Download it again.") from None
        self.bos, self.eos = (self.id_of(self.named[key]) if key in self.named else None for key in keys[:2])
        self.adds_bos = self.bos is not None and bool(
            self.config.get("add_bos_token", self.vocabulary.adds_bos(self.bos))
        )

        self.requested = list(dict.fromkeys(add_tokens))  # model.add_tokens
        self.new = [token for token in self.requested if self.vocabulary.token_to_id(token) is None]
        known = {token.content for token in self.vocabulary.added().values()}
        self.changed = not known.issuperset(self.requested)
        for token in self.requested:
            if token not in known:
                self.vocabulary.add(AddedToken(token, normalized=False))
            if token not in self.new:
                notice(f"model.add_tokens: {token!r} already has the id {self.id_of(token):,}. Its row is trained.")
        # The tokens that are found in a text whole, before the rest is split.
        self.added = {token.content: i for i, token in self.vocabulary.added().items()}

    def id_of(self, token: str) -> int:
        token_id = self.vocabulary.token_to_id(token)
        assert token_id is not None, token
        return token_id

    def _add_declared_tokens(self) -> None:
        """Those that only the config files have, in the order in which transformers gives them ids."""
        declared = {int(i): token for i, token in self.config.get("added_tokens_decoder", {}).items()}
        if not declared and "added_tokens.json" in self.files:
            declared = {i: {"content": text} for text, i in read_json(self.files["added_tokens.json"]).items()}
        own_file = isinstance(self.vocabulary, JsonVocabulary)  # it has the flags of its own added tokens
        known = {token.content for token in self.vocabulary.added().values()} if own_file else set()
        for token_id, token in sorted(declared.items()):
            if token["content"] not in known:
                self.vocabulary.add(AddedToken(token["content"], **{k: token[k] for k in FLAGS if k in token}))
                if self.id_of(token["content"]) != token_id:
                    raise UserError(
                        f"{self.files.get(CONFIG) or self.files['added_tokens.json']}: {token['content']!r} is given "
                        f"the id {token_id:,}, which does not fit the vocabulary. Download the tokenizer's files again."
                    )

        further = self.config.get("additional_special_tokens") or self.config.get("extra_special_tokens") or []
        tokens = {token.content: token for token in self.vocabulary.added().values()}
        for text in (*self.named.values(), *map(_text, further.values() if isinstance(further, dict) else further)):
            # Old Llama files normalise `</s>` into `▁</s>`, which is then missed unless a space comes before it.
            if (token := tokens.get(text)) is None or token.normalized:
                strip = {"lstrip": token.lstrip, "rstrip": token.rstrip} if token else {}
                self.vocabulary.add(AddedToken(text, special=True, normalized=False, **strip))

    def chat_template(self) -> tuple[str, Path] | None:
        """The model's own template, and the file that holds it."""
        if path := self.files.get("chat_template.jinja"):
            return read_text(path), path
        template = self.config.get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry.get("name") == "default"), None)
        return (template, self.files[CONFIG]) if template else None

    def save(self, folder: Path, template: str | None) -> None:
        """Byte for byte, unless tokens were added or `template`, the one used in training, is not the model's own."""
        for name, path in self.files.items():
            shutil.copyfile(path, folder / name)
        other_template = template != (self.chat_template() or [None])[0]
        config = read_json(self.files[CONFIG]) if CONFIG in self.files else {}
        if other_template:  # transformers prefers the file, and llama.cpp the config
            config = {key: value for key, value in (config | {"chat_template": template}).items() if value is not None}
            (folder / "chat_template.jinja").unlink(missing_ok=True)
            if template:
                (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        if self.changed:
            kind = "LlamaTokenizer"
            if isinstance(self.vocabulary, JsonVocabulary):
                kind = "PreTrainedTokenizerFast"
                self.vocabulary.save(folder / "tokenizer.json")
            config = {"tokenizer_class": kind} | config
            config["added_tokens_decoder"] = {
                str(i): {key: getattr(token, key) for key in ("content", *FLAGS)}
                for i, token in sorted(self.vocabulary.added().items())
            }
            (folder / "added_tokens.json").unlink(missing_ok=True)  # the config now has them all
        if self.changed or other_template:
            write_json(folder / CONFIG, config)


def stop_ids(tokenizer: Tokenizer, end_of_turn: str | None, model: ModelFiles) -> list[int]:
    """The tokens that end an answer: the template's, EOS, and any other special ones that the model's makers list."""
    listed = read_json(path).get("eos_token_id") if (path := model.find("generation_config.json")) else None
    wrong = {tokenizer.bos, tokenizer.added.get(tokenizer.named.get("unk_token", ""))}  # as old files have them
    theirs = [
        i
        for i in (listed if isinstance(listed, list) else [listed])
        if i in tokenizer.added.values() and i not in wrong
    ]
    ours = [tokenizer.id_of(end_of_turn) if end_of_turn else None, tokenizer.eos]
    return [i for i in dict.fromkeys(ours + theirs) if i is not None]


def _text(token: Any) -> Any:
    """A token is written either as its text or as an object with flags."""
    return token["content"] if isinstance(token, dict) and "content" in token else token
