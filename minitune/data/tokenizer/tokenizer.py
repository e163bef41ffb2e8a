"""A model's tokenizer: its vocabulary, and what its config files say about added tokens, BOS, EOS and chats.

`encode` never adds a token. BOS and EOS are placed by the caller, who alone knows whether a template did.
"""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import AddedToken

from minitune.data.tokenizer.files import (
    ADDED_TOKENS,
    CLASS_TOKENS,
    CONFIG,
    FLAGS,
    JSON,
    SENTENCEPIECE,
    VOCAB,
    TokenizerFiles,
)
from minitune.data.tokenizer.saving import SavedTokenizer
from minitune.data.tokenizer.vocabulary import JsonVocabulary, SentencePieceVocabulary, Vocabulary
from minitune.data.tokenizer.vocabulary_formats import TEKKEN_WORDS, from_vocab_and_merges
from minitune.errors import UserError, logger
from minitune.image_ids import FIRST_IMAGE_ID
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles


class Tokenizer:
    """Text <-> token ids, as transformers would give them, with `model.add_tokens` added."""

    def __init__(self, files: ModelFiles, add_tokens: Sequence[str] = ()) -> None:
        self.stored = TokenizerFiles(files)
        self.files = self.stored.paths
        self.config = self.stored.config
        self.vocabulary = _read_vocabulary(self.stored)
        if self.lacks_sentencepiece or not files.on_hub:  # nothing is downloaded that no program would read
            self.keep_sentencepiece_of(files)

        # The special tokens. Their ids in config.json are wrong in many old checkpoints, so only names are trusted.
        try:
            self._add_declared_tokens()
            self.named = self.stored.named_tokens(self._default_tokens())  # such as {"eos_token": "</s>"}
            self._add_special_tokens()
        except (TypeError, ValueError, KeyError, AttributeError):
            where = self.files.get(CONFIG, self.stored.vocabulary)
            raise UserError(f"{where}: its added or special tokens are malformed. Download it again.") from None
        self.bos = self._id_of_named("bos_token")
        self.eos = self._id_of_named("eos_token")
        self.adds_bos = False
        if self.bos is not None:
            stated = self.config.get("add_bos_token")
            self.adds_bos = self.vocabulary.adds_bos(self.bos) if stated is None else bool(stated)

        # model.add_tokens
        self.requested = list(dict.fromkeys(add_tokens))
        self.new = [token for token in self.requested if self.vocabulary.token_to_id(token) is None]
        already_added = self._added_by_text()
        for token in self.requested:
            if token not in already_added:
                self.vocabulary.add(AddedToken(token, normalized=False))
            if token not in self.new:
                logger.warning(
                    f"model.add_tokens: {token!r} already has the id {self.id_of(token):,}. Its row is trained."
                )

        # The tokens that are found in a text whole, before the rest is split.
        self.added = {token.content: token_id for token_id, token in self.vocabulary.added().items()}
        self.special = {token_id for token_id, token in self.vocabulary.added().items() if token.special}
        self.image_token: int | None = None  # if the model sees

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode(self.with_placeholders(ids))

    def with_placeholders(self, ids: Sequence[int]) -> Sequence[int]:
        """As other programs have them: with one id for every token of every image."""
        if self.image_token is None:
            return ids
        return [self.image_token if token >= FIRST_IMAGE_ID else token for token in ids]

    def decode_after(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """Some decoders drop a leading space, so text that goes on from a prompt is decoded after its last token."""
        before = self.decode(prompt[-1:])
        text = self.decode([*prompt[-1:], *ids])
        return text[len(before) :] if text.startswith(before) else self.decode(ids)

    def id_of(self, token: str) -> int:
        token_id = self.vocabulary.token_to_id(token)
        assert token_id is not None, token
        return token_id

    def _id_of_named(self, key: str) -> int | None:
        return self.id_of(self.named[key]) if key in self.named else None

    def _added_by_text(self) -> dict[str, AddedToken]:
        return {token.content: token for token in self.vocabulary.added().values()}

    def _default_tokens(self) -> dict[str, str]:
        """The special tokens that need no config: the vocabulary's own, or else those of the tokenizer's class."""
        if self.vocabulary.defaults:
            return self.vocabulary.defaults
        usual = CLASS_TOKENS.get(self.stored.tokenizer_class, {})
        return {key: text for key, text in usual.items() if self.vocabulary.token_to_id(text) is not None}

    def _add_declared_tokens(self) -> None:
        """Those that only the config files have, in the order in which transformers gives them ids."""
        # tokenizer.json has the flags of its own added tokens. A SentencePiece model has none, so it takes these.
        known = self._added_by_text() if isinstance(self.vocabulary, JsonVocabulary) else {}
        for token_id, token in sorted(self.stored.declared_tokens().items()):
            text = token["content"]
            if text in known:
                continue
            flags = {flag: token[flag] for flag in FLAGS if flag in token}
            self.vocabulary.add(AddedToken(text, **flags))
            if self.id_of(text) != token_id:
                where = self.files.get(CONFIG) or self.files[ADDED_TOKENS]
                raise UserError(
                    f"{where}: {text!r} is given the id {token_id:,}, which does not fit the vocabulary. "
                    "Download the tokenizer's files again."
                )

    def _add_special_tokens(self) -> None:
        """Makes sure that BOS, EOS and the other special tokens are found whole wherever they stand."""
        added = self._added_by_text()
        for text in [*self.named.values(), *self.stored.unnamed_tokens()]:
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
        return self.stored.chat_templates()

    @property
    def lacks_sentencepiece(self) -> bool:
        """Whether tokenizer.json was made from a tokenizer.model that is not here. llama.cpp needs its scores."""
        is_converted = isinstance(self.vocabulary, JsonVocabulary) and self.vocabulary.is_from_sentencepiece
        return is_converted and SENTENCEPIECE not in self.files

    def keep_sentencepiece_of(self, model: ModelFiles) -> None:
        """That model's tokenizer.model, if it has one, is saved with this tokenizer."""
        path = model.find(SENTENCEPIECE)
        if path is not None:
            self.files[SENTENCEPIECE] = path

    def save(self, folder: Path, template: str | None, end_of_turn: str | None = None, preamble: str = "") -> None:
        """`template` was used in training, and ends an answer with `end_of_turn`. `preamble` goes before it."""
        saved = SavedTokenizer(self.stored, folder)
        saved.set_vocabulary(self.vocabulary, self.named["bos_token"] if self.adds_bos else None)
        saved.set_special_tokens(self.named, end_of_turn)
        saved.set_templates(template, preamble)
        saved.finish()


def stop_ids(tokenizer: Tokenizer, ends_of_turn: Sequence[str], model: ModelFiles) -> list[int]:
    """The tokens that end an answer: the template's, EOS, and any other special ones that the model's makers list."""
    stops = [tokenizer.id_of(token) for token in ends_of_turn]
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


def _read_vocabulary(files: TokenizerFiles) -> Vocabulary:
    path = files.vocabulary
    if path.name == JSON:
        vocabulary = JsonVocabulary.read(path)
        if _is_tekken(files, vocabulary):
            vocabulary.set_word_pattern(TEKKEN_WORDS)
        return vocabulary
    if path.name == VOCAB:
        return from_vocab_and_merges(files)
    # The config's `legacy` is transformers' word for a space after each added token. Null is as good as absent.
    space_after_token = files.config.get("legacy") is not False
    leading_space = files.config.get("add_prefix_space") is not False
    return SentencePieceVocabulary(path, space_after_token, leading_space)


def _is_tekken(files: TokenizerFiles, vocabulary: JsonVocabulary) -> bool:
    """Some of Mistral's were converted with another pattern for words than the model learned, as in Mistral Small 3.1.

    A model that minitune has saved keeps the one that it was trained with.
    """
    has_its_markers = files.model_type == "mistral" and vocabulary.token_to_id("[INST]") is not None
    is_mistrals = files.model_type in ("mistral3", "ministral3") or has_its_markers
    return is_mistrals and files.model.find("minitune.json") is None
