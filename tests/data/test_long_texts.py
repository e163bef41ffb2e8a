"""A very long row gives the tokens that it would give whole, in bounded memory."""

import json
import math
import random
import shutil

import pytest

from minitune.data import pieces
from minitune.data.chat import Branch
from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.io.hub import ModelFiles
from tests.data.helpers import chat
from tests.support import real
from tests.support.capped import run_capped
from tests.support.tiny import LLAMA, write_config

WORDS = ["the ", "number", " ", "   ", "\n\n", "1234567", "日本語", "🙂", "é", "</s>", "it's ", "=" * 40, "\t"]
MIXED = "".join(random.Random(0).choices(WORDS, k=6000))
ENDLESS = ["a" * 20001, "x " + "1234567" * 3000, "x" + " " * 20000 + "y", "日本語の文章です。" * 3000]


@pytest.fixture(params=[None, "deepseek-coder", "falcon-7b", "mistral-v1"])
def tokenizer(request, tiny, tmp_path):
    folder = shutil.copytree(real(f"tokenizers/{request.param}") if request.param else tiny, tmp_path / "model")
    write_config(folder, LLAMA)
    return Tokenizer(ModelFiles(str(folder)))


def in_pieces(tokenizer, text, enough=math.inf):
    return pieces.PieceEncoder(tokenizer, None).encode(Branch(text, []), enough, may_join=True).ids


def test_the_pieces_join_into_the_whole_texts_tokens(tokenizer, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 100)
    for text in (MIXED, *ENDLESS):
        assert in_pieces(tokenizer, text) == tokenizer.encode(text)
    monkeypatch.setattr(pieces, "SPARE", 10)
    beginning = in_pieces(tokenizer, MIXED, enough=50)
    assert 50 < len(beginning) < 1000 and beginning[:50] == tokenizer.encode(MIXED)[:50]


def test_an_endless_word_is_cut_and_loses_nothing(tokenizer, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 100)
    monkeypatch.setattr(pieces, "LONGEST_PIECE", 1001)
    for text in ENDLESS:
        assert tokenizer.decode(in_pieces(tokenizer, text)) == tokenizer.decode(tokenizer.encode(text))


def test_examples_are_the_same(reader, monkeypatch, tmp_path):
    rows = [chat("Hi", MIXED), {"text": MIXED}, chat(MIXED, "4"), chat("Hi", "4")]
    hashes = reader.read(rows).column("hash").tolist()
    monkeypatch.setattr(pieces, "PIECE", 10**9)
    monkeypatch.setenv("MINITUNE_CACHE", str(tmp_path / "another"))
    assert reader.read(rows).column("hash").tolist() == hashes


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["sft", "grpo"])
@pytest.mark.parametrize("text", ["the number 12 ", "a"])
def test_thirty_million_characters_that_are_left_out(tiny, tmp_path, text, objective):
    rows = [chat(text * (3 * 10**7 // len(text)), "Yes"), chat("Hi", "Yes")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    code = (
        "from minitune.config import DataConfig\n"
        "from minitune.data.dataset import load_dataset\n"
        "from minitune.data.encoder import Encoder\n"
        "from minitune.data.tokenizer.tokenizer import Tokenizer\n"
        "from minitune.io.hub import ModelFiles\n"
        "config = DataConfig(sys.argv[1], max_length=2048)\n"
        f"load_dataset(config, Encoder(config, Tokenizer(ModelFiles(sys.argv[2]))), 0, '{objective}')"
    )
    assert "rows.jsonl:1: dropped" in run_capped(code, tmp_path / "rows.jsonl", tiny, megabytes=600)
