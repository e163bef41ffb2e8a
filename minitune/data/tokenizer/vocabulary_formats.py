"""Older kinds of vocabulary -> the kind in `tokenizer.json`, which alone says in full how a text is split."""

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from minitune.data.tokenizer.files import CONFIG, MERGES, VOCAB, TokenizerFiles
from minitune.data.tokenizer.vocabulary import SPACE, JsonVocabulary, SentencePieceVocabulary
from minitune.errors import UserError, first_line
from minitune.io.files import read_start

# Where Qwen cuts a text before it merges bytes. The pattern is a part of the model, as its merges are.
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or sign before a word
CASED_WORD = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*"  # so that camelCase is two
TEKKEN_WORDS = CASED_WORD + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN_WORDS = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",  # the end of an English contraction
        r"[^\r\n\p{L}\p{N}]?\p{L}+",  # a word, and the sign or space before it
        r"\p{N}",  # one digit
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",  # punctuation
        r"\s*[\r\n]+",  # the ends of lines
        r"\s+(?!\S)",  # whitespace, less the last space before a word
        r"\s+",
    ]
)
# Texts that a SentencePiece model may normalise, or have no piece for.
AWKWARD_TEXTS = ["a  b ", "   a\n\n\tb\r\n", "\uff21\ufb01e\u0301\u00a0", "\U0001f9a9\x00"]


def from_vocab_and_merges(files: TokenizerFiles) -> JsonVocabulary:
    """Byte-level BPE. The two files do not say where a text is cut into words: the tokenizer's class does."""
    vocab = files.paths[VOCAB]
    merges = files.paths[MERGES]
    if files.tokenizer_class not in ("Qwen2Tokenizer", "GPT2Tokenizer"):
        raise UserError(
            f"{vocab}: with no tokenizer.json, tokenizer_class in {CONFIG} must be Qwen2Tokenizer or GPT2Tokenizer, "
            f"and it is {files.tokenizer_class or 'not set'}. Add the model's tokenizer.json."
        )
    read_start(vocab)  # refuses a file that cannot be read, and a Git LFS pointer
    read_start(merges)
    try:
        backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(
            f"{vocab}: it and {MERGES} are not a tokenizer ({first_line(error)}). Download both again."
        ) from None

    leading_space = bool(files.config.get("add_prefix_space"))
    if files.tokenizer_class == "Qwen2Tokenizer":
        backend.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(tokenizers.Regex(QWEN_WORDS), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=leading_space, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=leading_space)  # it has GPT-2's pattern
    backend.decoder = decoders.ByteLevel()
    return JsonVocabulary(backend)


def from_sentencepiece(vocabulary: SentencePieceVocabulary) -> JsonVocabulary | None:
    """The same tokenizer, with its added tokens, if it is a plain BPE like Llama's. None if it splits otherwise."""
    model = vocabulary.plain
    ids = {model.id_to_piece(token_id): token_id for token_id in range(len(model))}
    scores = {}
    for piece, token_id in ids.items():
        if not any(is_kind(token_id) for is_kind in (model.is_control, model.is_unknown, model.is_byte)):
            scores[piece] = model.get_score(token_id)
    unknown = model.id_to_piece(model.unk_id())
    backend = tokenizers.Tokenizer(
        models.BPE(ids, _merges(scores), unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )

    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.normalizer = normalizers.Replace(" ", SPACE)
    if vocabulary.after_token is not model:  # each stretch between added tokens gets a leading space
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    elif vocabulary.at_start is not model:  # only the first does
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    if vocabulary.at_start is not model:
        decoding.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(decoding)

    converted = JsonVocabulary(backend)
    for _, token in sorted(vocabulary.added().items()):
        flags = {"special": token.special, "lstrip": token.lstrip, "rstrip": token.rstrip}
        converted.add(AddedToken(token.content, normalized=False, **flags))

    # The library does not tell a model's kind or its normaliser, so the two are compared, on every piece.
    pieces = [piece.replace(SPACE, " ") for piece in [*scores, *vocabulary.added_tokens]]
    texts = [f"x{text}" for text in AWKWARD_TEXTS]
    texts += ["x" + "".join(pieces[start : start + 64]) for start in range(0, len(pieces), 64)]
    agree = all(converted.encode(text) == vocabulary.encode(text) for text in texts)
    return converted if agree else None


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece with the best score."""
    pairs = []
    for piece in scores:
        for cut in range(1, len(piece)):
            if piece[:cut] in scores and piece[cut:] in scores:
                pairs.append((piece[:cut], piece[cut:]))
    # Runs of spaces all have one score, and then it takes the leftmost pair: the run that has begun to grow.
    return sorted(pairs, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
