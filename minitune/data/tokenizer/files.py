"""A tokenizer's files, and what they say beside the vocabulary: its special tokens and its chat templates.

Several files may say the same thing differently. The one that transformers believes is believed here.
"""

import hashlib
from pathlib import Path, PurePosixPath
from typing import Any

from minitune.errors import UserError
from minitune.io.files import read_json, read_text
from minitune.io.hub import ModelFiles

JSON = "tokenizer.json"
SENTENCEPIECE = "tokenizer.model"
VOCAB = "vocab.json"
MERGES = "merges.txt"
CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"  # a folder of NAME.jinja
PROCESSOR_FILES = ("chat_template.json", "processor_config.json")  # a multimodal model may have its template only here
OPTIONAL_FILES = (SPECIAL_TOKENS, CONFIG, ADDED_TOKENS, TEMPLATE)

# In the order in which they get ids, if the vocabulary lacks them.
NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# What each of transformers' classes names, unless the config says otherwise.
CLASS_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
}
# In a config that we saved: {the end of turn that is given there as eos_token: the EOS of training}.
REPLACED_EOS = "minitune_replaced_eos"
# In a config that we saved: the hash of the tokenizer.json that was made from tokenizer.model, for other programs.
CONVERTED = "minitune_converted"
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")  # of an added token


def find_vocabulary(files: ModelFiles) -> Path | None:
    return files.find(JSON) or files.find(SENTENCEPIECE) or (files.find(MERGES) and files.find(VOCAB))


def hash_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def text_of(token: Any) -> Any:
    """A token is written either as its text or as an object with flags."""
    if isinstance(token, dict) and "content" in token:
        return token["content"]
    return token


class TokenizerFiles:
    """The paths of a model's tokenizer files, by their names in its folder, and the settings in them."""

    def __init__(self, model: ModelFiles) -> None:
        vocabulary = find_vocabulary(model)
        if vocabulary is None and model.find("tekken.json"):
            raise UserError(
                f"{model.key}: {model.name} has its tokenizer only as tekken.json, which minitune does not read. "
                f"Name a copy of the model that has a {JSON} and a chat template."
            )
        if vocabulary is None:
            raise model.lacks(f"{JSON} or {SENTENCEPIECE}, nor {VOCAB} with {MERGES}")
        self.model = model
        self.paths: dict[str, Path] = {}
        merges = [MERGES] if vocabulary.name == VOCAB else []
        for name in (*merges, *OPTIONAL_FILES, *_named_template_files(model)):
            path = model.find(name)
            if path is not None:
                self.paths[name] = path
        self.config = self._read_config()
        self.tokenizer_class = _class_of(self.config, read_json(model.config))
        self.model_type = str(read_json(model.config).get("model_type"))

        if CONVERTED in self.config and self.config[CONVERTED] == hash_of(vocabulary):  # and nobody has edited it
            vocabulary = model.find(SENTENCEPIECE) or vocabulary
        self.vocabulary = vocabulary
        self.paths[vocabulary.name] = vocabulary

    def read(self, name: str) -> dict[str, Any]:
        """One of the JSON files as it is stored, or nothing if the model lacks it."""
        return read_json(self.paths[name]) if name in self.paths else {}

    def _read_config(self) -> dict[str, Any]:
        config = _without_empty(self.read(CONFIG))
        special = _without_empty(self.read(SPECIAL_TOKENS))
        if "added_tokens_decoder" in config:  # it is newer than special_tokens_map.json, which is then passed over
            return {key: special[key] for key in special.keys() & {"eos_token"}} | config  # but texts need an EOS
        if config.get("additional_special_tokens"):
            special.pop("additional_special_tokens", None)
        return config | special

    def named_tokens(self, defaults: dict[str, str]) -> dict[str, str]:
        """Such as {"eos_token": "</s>"}. These are the variables that a chat template gets."""
        stated = {key: text_of(value) for key, value in self.config.items()}
        named = {key: stated.get(key, defaults.get(key)) for key in NAMED_TOKENS}
        # A model may have names of its own, such as image_token.
        named |= {key: text for key, text in stated.items() if key.endswith("_token") and isinstance(text, str)}
        if isinstance(stated.get("extra_special_tokens"), dict):
            named |= {key: text_of(token) for key, token in stated["extra_special_tokens"].items()}
        named["eos_token"] = stated.get(REPLACED_EOS, {}).get(named["eos_token"], named["eos_token"])
        return {key: text for key, text in named.items() if text is not None}

    def unnamed_tokens(self) -> list[str]:
        """The special tokens that are only listed."""
        tokens = self.config.get("additional_special_tokens") or self.config.get("extra_special_tokens") or []
        if isinstance(tokens, dict):
            tokens = tokens.values()
        return [text_of(token) for token in tokens]

    def declared_tokens(self) -> dict[int, dict[str, Any]]:
        """The added tokens that the config files list, by id."""
        listed = self.config.get("added_tokens_decoder")
        if listed:
            return {int(token_id): token for token_id, token in listed.items()}
        return {token_id: {"content": text} for text, token_id in self.read(ADDED_TOKENS).items()}

    def template_files(self) -> dict[str, Path]:
        """By the template's name."""
        files = {"default": self.paths[TEMPLATE]} if TEMPLATE in self.paths else {}
        for name, path in self.paths.items():
            if name.startswith(f"{NAMED_TEMPLATES}/"):
                files[path.name.removesuffix(".jinja")] = path
        return files

    def chat_templates(self) -> dict[str, tuple[str, Path]]:
        """The tokenizer's, or else those of the model's processor."""
        templates = self.templates_of_tokenizer()
        if templates:
            return templates
        for name in PROCESSOR_FILES:
            path = self.model.find(name)
            stored = read_json(path).get("chat_template") if path else None
            if path and stored:
                return _by_name(stored, path)
        return {}

    def templates_of_tokenizer(self) -> dict[str, tuple[str, Path]]:
        """If any template has a file of its own, those in the config do not count."""
        in_files = {name: (read_text(path), path) for name, path in self.template_files().items()}
        return in_files or self._templates_in_config()

    def _templates_in_config(self) -> dict[str, tuple[str, Path]]:
        stored = self.config.get("chat_template")
        if not stored:
            return {}
        return _by_name(stored, self.paths.get(CONFIG) or self.paths[SPECIAL_TOKENS])


def _by_name(stored: Any, path: Path) -> dict[str, tuple[str, Path]]:
    """The templates in the `chat_template` of the JSON file at `path`."""
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        pairs = [(entry.get("name"), entry.get("template")) for entry in stored]
    elif isinstance(stored, dict):
        pairs = list(stored.items())
    else:
        pairs = [("default", stored)]

    templates = {}
    for name, source in pairs:
        if not isinstance(name, str) or not isinstance(source, str):
            raise UserError(
                f"{path}: chat_template is neither a text nor a list of names with templates. "
                "Mend the file, or download it again."
            )
        templates[name] = (source, path)
    return templates


def _named_template_files(model: ModelFiles) -> list[str]:
    here = {f"{NAMED_TEMPLATES}/{path.name}" for path in (model.folder / NAMED_TEMPLATES).glob("*.jinja")}
    on_hub = {name for name in model.listing or () if str(PurePosixPath(name).parent) == NAMED_TEMPLATES}
    return sorted(name for name in here | on_hub if name.endswith(".jinja"))


def _class_of(config: dict[str, Any], model_config: dict[str, Any]) -> str:
    """The class that transformers would choose, or "" if nothing says."""
    named = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if not named and str(model_config.get("model_type")).startswith("qwen"):
        return "Qwen2Tokenizer"
    return str(named or "").removesuffix("Fast")


def _without_empty(settings: dict[str, Any]) -> dict[str, Any]:
    """Old files have "" for a token that they do not name."""
    return {key: value for key, value in settings.items() if text_of(value) != ""}
