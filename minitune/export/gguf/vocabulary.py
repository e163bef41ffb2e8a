"""A tokenizer -> the settings from which llama.cpp builds its own. It has two kinds that matter here.

byte-level       a text is cut into words (splitters.py), and pairs of bytes are merged in the order of a list
SentencePiece    a space is written ▁, and the two neighbours that make the piece with the best score are merged

In both, added tokens are first found whole. A CONTROL one is never shown, and a USER_DEFINED one is.
"""

import json
import re
from functools import cached_property
from typing import Any, NoReturn

import tokenizers
from gguf import TokenType

from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.data.tokenizer.vocabulary import SPACE, JsonVocabulary, SentencePieceVocabulary
from minitune.data.tokenizer.vocabulary_formats import from_sentencepiece
from minitune.errors import UserError, counted, logger
from minitune.export.gguf.architectures.base import Settings
from minitune.export.gguf.splitters import ARE_APPROXIMATED, TAKE_WHOLE_WORDS, name_of

BYTES = {f"<0x{byte:02X}>" for byte in range(256)}
# Gemma 4's are special, and yet a server must see them to find the reasoning and the tool calls.
SHOWN = re.compile(r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>')
# llama.cpp stops at three tokens that the file names, and at some that it knows by their spelling.
KNOWN_STOPS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<turn|>"}
KNOWN_STOPS |= {"<|tool_response>", "<|return|>", "<|call|>"}
PHI3_KEEPS_SPACE_AFTER = {"<unk>", "<s>", "<|endoftext|>"}


class GgufVocabulary:
    """Making one refuses a tokenizer that llama.cpp would run otherwise than we do."""

    def __init__(self, tokenizer: Tokenizer, rows: int, sample: str | None) -> None:
        """`rows` are the embedding's. `sample` is a chat as training wrote it, or None after plain text."""
        self.tokenizer = tokenizer
        self.sample = sample
        self.added = tokenizer.vocabulary.added()
        self.backend = self._as_json().backend
        self.description = json.loads(self.backend.to_str())
        self.bpe = self.description["model"]
        if self.bpe["type"] != "BPE":
            self._refuse(f"is a {self.bpe['type']}, and not a BPE")
        for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if self.bpe.get(key):
                self._refuse(f"has a {key}")
        self.is_sentencepiece = bool(self.bpe.get("byte_fallback"))

        # There must be a token for each row, and no two may be spelt alike.
        by_id = {token_id: token for token, token_id in self.backend.get_vocab().items()}
        if any(token_id >= rows and token_id not in self.added for token_id in by_id):
            self._refuse(f"has more tokens than the embedding's {rows:,} rows")
        self.tokens = [by_id.get(token_id, f"[UNUSED_ROW_{token_id}]") for token_id in range(rows)]
        self.types = [self._type_of(i, by_id[i]) if i in by_id else TokenType.UNUSED for i in range(rows)]
        self._check_added_tokens()

    @property
    def adds_bos(self) -> bool:
        """Whether training's texts began with it. A template writes its own, which llama.cpp does not double."""
        if not self.tokenizer.adds_bos or self.sample is None:
            return self.tokenizer.adds_bos
        return self.sample.startswith(self.tokenizer.named["bos_token"])

    @cached_property
    def is_phi3(self) -> bool:
        """Its added tokens swallow the whitespace after them. llama.cpp does that if the model's name says Phi-3."""
        keep_space = {token.content for token in self.added.values() if not token.rstrip}
        has_its_tokens = {"</s>", *PHI3_KEEPS_SPACE_AFTER} <= self.tokenizer.added.keys()
        return has_its_tokens and keep_space - set(self.tokenizer.requested) == PHI3_KEEPS_SPACE_AFTER

    def settings(self, architecture: str, stops: list[int]) -> Settings:
        own = self._sentencepiece(architecture) if self.is_sentencepiece else self._byte_level()
        settings: Settings = {
            **own,
            "tokens": self.tokens,
            "token_type": [int(kind) for kind in self.types],
            "add_bos_token": self.adds_bos,
            "add_eos_token": False,
            **self._special_ids(stops),
        }
        return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}

    # The two kinds.

    def _byte_level(self) -> Settings:
        for step in _steps(self.description["normalizer"]):
            if step["type"] != "NFC":  # which changes no text that a keyboard writes
                self._refuse(f"normalises text by {step['type']}")
        name = name_of(self.backend.pre_tokenizer)
        if name is None:
            self._refuse("cuts a text into words in a way of its own")
        if name in ARE_APPROXIMATED:
            logger.warning(
                f"llama.cpp's form of this tokenizer, {name}, cuts words at combining marks, as in Hindi or Thai, and "
                "knows only ASCII's capitals. Such text may get other tokens than in training, as with the base model."
            )

        takes_whole_words = bool(self.bpe.get("ignore_merges"))
        n_differing = 0 if takes_whole_words == (name in TAKE_WHOLE_WORDS) else self._count_unmergeable()
        if n_differing and name == "llama-bpe":
            name = "dbrx"  # the same words, which are always merged
        elif n_differing:
            logger.warning(
                f"llama.cpp splits {counted(n_differing, 'word')} of the vocabulary otherwise than training did."
            )
        return {"model": "gpt2", "pre": name, "merges": self._merges()}

    def _sentencepiece(self, architecture: str) -> Settings:
        if not self.bpe["vocab"].keys() >= BYTES:
            self._refuse("has no piece for some bytes")
        steps = _steps(self.description["normalizer"]) + _steps(self.description["pre_tokenizer"])
        for step in steps:
            if not self._only_writes_spaces(step):
                self._refuse(f"changes or cuts text by {step['type']}")
        pieces = self._split("a b")
        if not pieces[-1].startswith(SPACE) and SPACE not in pieces:
            self._refuse(f"does not write a space as {SPACE}")

        adds_space = self._adds_space()
        # llama.cpp has a kind for Gemma 4, which goes by the merges. It always adds BOS, and first cuts at newlines.
        spans_a_newline = any("\n" in piece and piece.strip("\n") for piece in self.bpe["vocab"])
        if architecture == "gemma4" and self.adds_bos and not adds_space and not spans_a_newline:
            return {"model": "gemma4", "merges": self._merges(), "add_space_prefix": False}
        return {"model": "llama", "pre": "default", "scores": self._scores(), "add_space_prefix": adds_space}

    def _only_writes_spaces(self, step: dict[str, Any]) -> bool:
        kind = step["type"]
        if kind == "Metaspace":  # a cut before each space matters only if some piece would have spanned it
            return not step["split"] or not any(SPACE in piece[1:] for piece in self.bpe["vocab"])
        if kind in ("Replace", "Split"):  # Gemma cuts at spaces once there are none left
            return bool(step["pattern"] == {"String": " "} and step.get("content", SPACE) == SPACE)
        return kind == "Prepend" and step["prepend"] == SPACE

    def _adds_space(self) -> bool:
        """llama.cpp puts a space before every stretch of text, or before none. Some tokenizers mean only the first."""
        at_start = self._split("a")[0].startswith(SPACE)
        marker = next((token.content for token in self.added.values() if token.special), "")
        after_marker = self._split(f"{marker}a")[1].startswith(SPACE) if marker else at_start
        if at_start == after_marker:
            return at_start
        if self.sample is not None and self.sample.startswith(tuple(self.tokenizer.added)):
            logger.warning(
                "llama.cpp will split chats as training did. Begin any plain text that you give it with a space."
            )
            return after_marker
        if self.sample is not None:
            self._refuse("puts a space before a chat's first word, and none after its markers")
        logger.warning("llama.cpp puts a space after any added token in a text, where training put none.")
        return at_start

    def _scores(self) -> list[float]:
        vocabulary = self.tokenizer.vocabulary
        if isinstance(vocabulary, SentencePieceVocabulary):
            model = vocabulary.plain
            return [model.get_score(i) if i < len(model) else 0.0 for i in range(len(self.tokens))]
        # tokenizer.json has no scores. The sooner a piece is merged, the better its score was.
        ranks: dict[str, int] = {}
        for rank, (left, right) in enumerate(self.bpe["merges"]):
            ranks.setdefault(left + right, rank)
        return [-float(ranks.get(token, len(self.bpe["merges"]))) for token in self.tokens]

    def _merges(self) -> list[str]:
        if not self.bpe["merges"]:  # llama.cpp needs the list, and no piece has a space in it
            return ["no merges at all"]
        return [f"{left} {right}" for left, right in self.bpe["merges"]]

    def _count_unmergeable(self) -> int:
        """The words of the vocabulary that its merges do not put together."""
        merging = tokenizers.models.BPE(self.bpe["vocab"], [tuple(pair) for pair in self.bpe["merges"]])
        words = self.bpe["vocab"].keys() - self.tokenizer.added.keys()
        return sum(len(merging.tokenize(word)) > 1 for word in words)

    # Special tokens.

    def _type_of(self, token_id: int, text: str) -> TokenType:
        if self.is_sentencepiece and text in BYTES:
            return TokenType.BYTE
        if self.is_sentencepiece and text == self.bpe.get("unk_token"):
            return TokenType.UNKNOWN
        is_spaces = self.is_sentencepiece and not text.strip(SPACE)  # Gemma adds those. They must be shown as spaces.
        if token_id not in self.added or is_spaces:
            return TokenType.NORMAL
        is_hidden = self.added[token_id].special and not SHOWN.fullmatch(text)
        return TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED

    def _check_added_tokens(self) -> None:
        """A token may swallow the whitespace beside it, or count only as a whole word. The file cannot say so."""
        differing = []
        for token in self.added.values():
            swallows_after = self.is_phi3 and token.content not in PHI3_KEEPS_SPACE_AFTER
            text = re.escape(token.content)
            places = []  # patterns of the texts that llama.cpp would split otherwise
            if token.lstrip:
                places.append(rf"\s{text}")
            if token.rstrip != swallows_after:
                places.append(rf"{text}\s")
            if token.single_word:
                places.append(rf"\w{text}|{text}\w")
            if any(re.search(place, self.sample or "") for place in places):
                self._refuse(f"treats the text beside {token.content} in a way that changes every chat")
            if places:
                differing.append(token.content)
        if differing:
            logger.warning(
                f"llama.cpp treats the text beside {counted(len(differing), 'added token')}, such as {differing[0]}, "
                "otherwise than training did. That matters only where one stands by whitespace or in a word."
            )

    def _special_ids(self, stops: list[int]) -> dict[str, int]:
        """Those that are left out get llama.cpp's defaults, which are other models' ids."""
        tokenizer = self.tokenizer
        if not stops:
            self._refuse("has no token that ends a text")
        eos = tokenizer.eos if tokenizer.eos is not None and tokenizer.eos in stops else stops[0]
        ids = {"eos_token_id": eos, "bos_token_id": eos if tokenizer.bos is None else tokenizer.bos}
        for ours, theirs in (("unk_token", "unknown_token_id"), ("pad_token", "padding_token_id")):
            if ours in tokenizer.named and tokenizer.id_of(tokenizer.named[ours]) < len(self.tokens):
                ids[theirs] = tokenizer.id_of(tokenizer.named[ours])

        unknown_first = sorted((i for i in stops if i != eos), key=lambda i: self.tokens[i] in KNOWN_STOPS)
        ids |= dict(zip(("eot_token_id", "eom_token_id"), unknown_first, strict=False))
        for token in (self.tokens[i] for i in unknown_first[2:]):
            if token not in KNOWN_STOPS:
                logger.warning(f"A GGUF file has room for three stop tokens, so llama.cpp may not stop at {token}.")
        return ids

    # Helpers.

    def _as_json(self) -> JsonVocabulary:
        vocabulary = self.tokenizer.vocabulary
        converted = from_sentencepiece(vocabulary) if isinstance(vocabulary, SentencePieceVocabulary) else vocabulary
        if not isinstance(converted, JsonVocabulary):
            self._refuse("is not a plain BPE with a piece for each byte")
        return converted

    def _split(self, text: str) -> list[str]:
        return [str(self.backend.id_to_token(token_id)) for token_id in self.tokenizer.encode(text)]

    def _refuse(self, it: str) -> NoReturn:
        raise UserError(
            f"{self.tokenizer.stored.vocabulary}: this tokenizer {it}, so llama.cpp would give a GGUF of it other "
            "tokens than training did. Export the model to a folder, and serve that with transformers or vLLM."
        )


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Of a normaliser or a pre-tokenizer, which may be a sequence of others."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    inner = part.get("normalizers") or part.get("pretokenizers") or []
    return [step for one in inner for step in _steps(one)]
