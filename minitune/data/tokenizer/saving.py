"""A tokenizer -> files from which transformers and llama.cpp get the ids of training, and stop where it did.

The model's files are copied. One is rewritten only where such a program would read something else from it.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from minitune.data.tokenizer.files import (
    ADDED_TOKENS,
    CONFIG,
    CONVERTED,
    FLAGS,
    JSON,
    NAMED_TEMPLATES,
    NAMED_TOKENS,
    REPLACED_EOS,
    SENTENCEPIECE,
    SPECIAL_TOKENS,
    TEMPLATE,
    TokenizerFiles,
    hash_of,
    text_of,
)
from minitune.data.tokenizer.vocabulary import JsonVocabulary, SentencePieceVocabulary, Vocabulary
from minitune.data.tokenizer.vocabulary_formats import from_sentencepiece
from minitune.errors import logger
from minitune.io.atomic import write_json

# transformers runs tokenizer.json as it is only under these classes. The others build a tokenizer of their own.
PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
# llama.cpp's converter passes on one stop token, eos_token. Beside that, llama.cpp knows these by their spelling.
KNOWN_ENDS_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|end|>", "<|endoftext|>", "<end_of_turn>")


class SavedTokenizer:
    """A copy of a tokenizer's files in `folder`. The `set_` methods correct it, and `finish` writes its config."""

    def __init__(self, files: TokenizerFiles, folder: Path) -> None:
        self.files = files
        self.folder = folder
        self.config = files.read(CONFIG)
        for name, path in files.paths.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)

    def set_vocabulary(self, vocabulary: Vocabulary, bos: str | None) -> None:
        """`bos` is the token that is put before a text, if any is."""
        if isinstance(vocabulary, SentencePieceVocabulary):
            # transformers has other defaults for these two.
            self.config["legacy"] = self.files.config.get("legacy") is not False
            self.config["add_bos_token"] = bos is not None
            vocabulary = from_sentencepiece(vocabulary) or vocabulary
        if not isinstance(vocabulary, JsonVocabulary):
            logger.warning(
                f"No {JSON} can be made from this {SENTENCEPIECE}. Check the ids that your server gives a prompt."
            )
            self.config.setdefault("tokenizer_class", "LlamaTokenizer")
            self._list_added_tokens(vocabulary)
            return

        has_sentencepiece = SENTENCEPIECE in self.files.paths
        if vocabulary.is_from_sentencepiece and not has_sentencepiece:
            logger.warning(
                f"The model has no {SENTENCEPIECE}, without which llama.cpp splits texts otherwise than training."
            )

        # transformers 5 takes BOS from tokenizer.json alone. Earlier versions and llama.cpp also read the config.
        is_rewritten = vocabulary.is_changed or not vocabulary.adds_only(bos)
        if is_rewritten:
            vocabulary.save(self.folder / JSON, bos)
        if self.files.vocabulary.name == SENTENCEPIECE:
            self.config[CONVERTED] = hash_of(self.folder / JSON)
        if self.config.get("add_eos_token"):  # a prompt must not end with one
            self.config["add_eos_token"] = False

        has_own_class = self.config.get("tokenizer_class") not in PLAIN_CLASSES
        if has_own_class:
            self._use_plain_class()
        # llama.cpp adds to a tokenizer.model only the tokens that the config lists.
        if is_rewritten or has_own_class or has_sentencepiece or "added_tokens_decoder" in self.config:
            self._list_added_tokens(vocabulary)
        if is_rewritten or has_own_class or has_sentencepiece:
            self.config["add_bos_token"] = bos is not None

    def _use_plain_class(self) -> None:
        self.config["tokenizer_class"] = PLAIN_CLASSES[0]
        self.config.pop("auto_map", None)
        self.config.setdefault("model_input_names", ["input_ids", "attention_mask"])  # and no token_type_ids
        if self.files.tokenizer_class == "LlamaTokenizer":
            self.config.setdefault("padding_side", "left")  # as that class does

    def _list_added_tokens(self, vocabulary: Vocabulary) -> None:
        listed = {}
        for token_id, token in sorted(vocabulary.added().items()):
            listed[str(token_id)] = {key: getattr(token, key) for key in ("content", *FLAGS)}
        self.config["added_tokens_decoder"] = listed
        (self.folder / ADDED_TOKENS).unlink(missing_ok=True)  # the config has them all

    def set_special_tokens(self, named: dict[str, str], end_of_turn: str | None) -> None:
        """An end of turn that llama.cpp would not stop at is given as `eos_token`."""
        self.config.pop(REPLACED_EOS, None)
        eos = named.get("eos_token")
        if end_of_turn not in (None, eos, *KNOWN_ENDS_OF_TURN):
            self.config[REPLACED_EOS] = {end_of_turn: eos}
            named = named | {"eos_token": str(end_of_turn)}

        special = self.files.read(SPECIAL_TOKENS)
        for key in dict.fromkeys([*NAMED_TOKENS, *named]):
            is_listed_by_name = key not in self.config and key not in special and key not in NAMED_TOKENS
            if text_of(self.config.get(key)) != named.get(key) and not is_listed_by_name:
                self.config[key] = named.get(key)
            if key in special and text_of(special[key]) != named.get(key):
                del special[key]  # so that the config alone says
        self._write_if_changed(SPECIAL_TOKENS, special)

    def set_templates(self, trained_with: str | None, preamble: str) -> None:
        """The model's named templates stay beside its own default. Any other template was used for every chat."""
        own = {name: source for name, (source, _) in self.files.chat_templates().items()}
        is_own = trained_with == own.get("default") or ("default" not in own and trained_with in own.values())
        templates = own
        if not is_own:
            templates = {"default": trained_with} if trained_with else {}
        templates = {name: preamble + self._with_trained_eos(source) for name, source in templates.items()}
        self._write_templates(templates, own)

        # A multimodal model's processor reads no template from the tokenizer's config.
        if any(self.folder.glob("*processor_config.json")) and not (self.folder / TEMPLATE).exists():
            for name, source in templates.items():
                path = self.folder / (TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}/{Path(name).name}.jinja")
                path.parent.mkdir(exist_ok=True)
                path.write_text(source, encoding="utf-8")

    def _write_templates(self, templates: dict[str, str], own: dict[str, str]) -> None:
        """transformers prefers the files, and llama.cpp the config, so the two must agree."""
        in_files = self.files.template_files()
        is_from_processor = bool(own) and not self.files.templates_of_tokenizer()  # its files are not copied
        if templates == own and not is_from_processor and not (in_files and "chat_template" in self.config):
            return
        self.config.pop("chat_template", None)
        if list(templates) == ["default"]:
            self.config["chat_template"] = templates["default"]
            in_files = {"default": self.folder / TEMPLATE} | in_files
        elif templates:
            self.config["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]

        for name, path in in_files.items():
            copy = self.folder / (TEMPLATE if path.name == TEMPLATE else f"{path.parent.name}/{path.name}")
            copy.unlink(missing_ok=True)
            if name in templates and templates.keys() <= in_files.keys():
                copy.write_text(templates[name], encoding="utf-8")

    def _with_trained_eos(self, template: str) -> str:
        """Where `eos_token` has become the end of turn, a template must still write the EOS that it did."""
        if REPLACED_EOS not in self.config or "eos_token" not in template:
            return template
        (eos,) = self.config[REPLACED_EOS].values()
        line = f"{{% set eos_token = {json.dumps(eos or '', ensure_ascii=False)} %}}\n"
        return line + template.removeprefix(line)

    def finish(self) -> None:
        self._write_if_changed(CONFIG, self.config)

    def _write_if_changed(self, name: str, settings: dict[str, Any]) -> None:
        if settings != self.files.read(name):
            write_json(self.folder / name, settings)
