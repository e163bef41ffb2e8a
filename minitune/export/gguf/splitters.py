"""Where a byte-level tokenizer cuts a text into words, before it merges each word's bytes.

A GGUF file cannot describe that. It names one of the ways that are built into llama.cpp, and a wrong name gives other
tokens with no error. So each way is written out here as its makers define it, and a tokenizer gets the name of the one
that cuts a long and varied text just as it does. The patterns are a part of those models, as their merges are.
"""

import random
from functools import cache

from tokenizers import Regex
from tokenizers.pre_tokenizers import ByteLevel, Digits, PreTokenizer, Punctuation, Sequence, Split

from minitune.data.tokenizer.vocabulary_formats import CASED_WORD, LEAD, QWEN_WORDS, TEKKEN_WORDS

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
DEEPSEEK_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
DEEPSEEK_LLM = [r"[\r\n]", r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", DEEPSEEK_SIGNS, r"\s+$", ASIAN]
DEEPSEEK_V3_WORDS = (
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
)

GPT2 = ByteLevel(add_prefix_space=False)  # it has a pattern of its own
# Each step cuts the pieces of the one before.
SPLITTERS: list[tuple[str, list[str | PreTokenizer]]] = [
    ("gpt-2", [GPT2]),
    ("smollm", [Digits(individual_digits=True), GPT2]),
    ("falcon", [Punctuation("contiguous"), GPT2, Digits(), "[0-9][0-9][0-9]"]),
    ("llama-bpe", [rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{SPACES}"]),
    ("qwen2", [QWEN_WORDS]),
    ("qwen35", [rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"]),
    ("tekken", [TEKKEN_WORDS]),
    ("gpt-4o", [rf"(?:{CASED_WORD}){CONTRACTION}?|\p{{N}}{{1,3}}|{SIGNS}[\r\n/]*|{SPACES}"]),
    ("deepseek-coder", [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", ASIAN, Digits(individual_digits=True)]),
    ("deepseek-llm", [*DEEPSEEK_LLM, Digits(individual_digits=True)]),
    ("deepseek-llm", [*DEEPSEEK_LLM, Digits()]),
    ("deepseek-v3", [r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", DEEPSEEK_V3_WORDS]),
]
# With these, a word that is in the vocabulary is taken whole, whatever the merges would make of it.
TAKE_WHOLE_WORDS = ("llama-bpe", "tekken")
ARE_APPROXIMATED = ("tekken", "gpt-4o")  # llama.cpp has no exact form of CASED_WORD
FRAGMENTS = [
    *("a", "word", "Word", "WORD", "é", "Ж", "мир", "λ", "中文", "かな", "한글", "سلام", "कि", "\u0301", "\U0001f9a9"),
    *("'s", "'S", "'ll", "'", ".", "...", "!", "/", "_", "$", "+", "<", "|", "`", '"', "(", "。", "“"),
    *("1", "23", "4567", "²", "٣", " ", " ", " ", "   ", "\t", "\n", "\n\n", "\r\n", "\u00a0"),
]


def name_of(splitter: PreTokenizer | None) -> str | None:
    """llama.cpp's name for this way of cutting words, if it has one."""
    if splitter is None:
        return None
    words = _words(splitter)
    return next((name for name, steps in SPLITTERS if _words(build(steps)) == words), None)


def build(steps: list[str | PreTokenizer]) -> PreTokenizer:
    made = [Split(Regex(step), "isolated") if isinstance(step, str) else step for step in steps]
    to_bytes = [] if GPT2 in steps else [ByteLevel(add_prefix_space=False, use_regex=False)]
    return Sequence(made + to_bytes)


def _words(splitter: PreTokenizer) -> list[str]:
    return [word for word, _ in splitter.pre_tokenize_str(_varied_text())]


@cache
def _varied_text() -> str:
    """Long enough that nearly every fragment follows every other."""
    return "a" + "".join(random.Random(0).choices(FRAGMENTS, k=8000))
