"""A very long row gives the tokens that it would give whole, in bounded memory."""

import json
import random
import shutil

import pytest

from minitune import UserError
from minitune.data.chats.tokens import long_texts
from minitune.data.chats.tokens.tokenizer import Tokenizer
from minitune.io.hub import ModelFiles
from tests.data.helpers import chat
from tests.support import real
from tests.support.capped import run_capped
from tests.support.tiny import LLAMA, write_config

WORDS = ["the ", "number", " ", "   ", "\n\n", "1234567", "日本語", "🙂", "é", "</s>", "it's ", "=" * 40, "\t"]
TEXTS = {
    "mixed": "".join(random.Random(0).choices(WORDS, k=6000)),
    "one word": "a" * 20001,
    "digits": "x " + "1234567" * 3000,
    "spaces": "x" + " " * 20000 + "y",
}


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(long_texts, "PART", 3000)
    monkeypatch.setattr(long_texts, "OVERLAP", 1000)


@pytest.mark.parametrize("name", [None, "deepseek-coder", "falcon-7b", "mistral-v1"])
def test_the_parts_join_into_the_whole_texts_tokens(name, tiny, small_parts, tmp_path):
    folder = shutil.copytree(real(f"tokenizers/{name}") if name else tiny, tmp_path / "model")
    write_config(folder, LLAMA)
    encode = Tokenizer(ModelFiles(str(folder))).encode
    for text in TEXTS.values():
        ids, offsets = encode(text)
        expected = [[token, *span] for token, span in zip(ids, offsets, strict=True)]
        assert long_texts.encode_in_parts(encode, text).table.tolist() == expected
        beginning = long_texts.encode_in_parts(encode, text, enough=50).table.tolist()
        assert len(beginning) > 50 and beginning == expected[: len(beginning)]


@pytest.mark.parametrize("max_length", [64, 10**6])
def test_examples_are_the_same(reader, monkeypatch, max_length, request, tmp_path):
    rows = [chat("Hi", TEXTS["mixed"]), {"text": TEXTS["mixed"]}, chat(TEXTS["mixed"], "4"), chat("Hi", "4")]
    whole = reader.read(rows, max_length=max_length)
    request.getfixturevalue("small_parts")
    monkeypatch.setenv("MINITUNE_CACHE", str(tmp_path / "another"))
    assert reader.read(rows, max_length=max_length).column("hash").tolist() == whole.column("hash").tolist()


def test_no_false_count_is_given_of_a_row_that_was_not_read_to_its_end(reader, small_parts):
    with pytest.raises(UserError, match=r"this example has more tokens than data.max_length \(64\)"):
        reader.one(chat("Hi", TEXTS["mixed"]), max_length=64, too_long="error")
    with pytest.raises(UserError, match=r"the answer starts past data.max_length \(64\)"):
        reader.one(chat(TEXTS["mixed"], "4"), max_length=64)


@pytest.mark.parametrize("text", ["the number 12 ", "a"])
def test_ten_million_characters_of_which_few_are_kept(tiny, tmp_path, text):
    (tmp_path / "rows.jsonl").write_text(json.dumps(chat("Hi", text * (10**7 // len(text)))))
    code = (
        "from minitune.config import DataConfig\n"
        "from minitune.data.chats.tokens.tokenizer import Tokenizer\n"
        "from minitune.data.dataset import load_dataset\n"
        "from minitune.io.hub import ModelFiles\n"
        "load_dataset(DataConfig(sys.argv[1]), Tokenizer(ModelFiles(sys.argv[2])), 10**6, 0)"
    )
    assert "1 example, 2,048 tokens" in run_capped(code, tmp_path / "rows.jsonl", tiny, megabytes=600)
