"""Real tokenizers against their own libraries."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from minitune import UserError
from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.io.hub import ModelFiles
from tests.data.helpers import Reader, chat
from tests.support import real
from tests.support.tiny import LLAMA, write_config, write_tokenizer

BITS = [
    "def f(x):\n",
    "    ",
    " ",
    "\t",
    "\n\n",
    "\r\n",
    "return",
    "1234",
    "é",
    "e\u0301",
    "🙂",
    "🦩",
    "👩‍🔬",
    "中文",
    "Paris",
]
BITS += ["<", "|", "s>", "▁", "ö", "\x00"]
FILES = {
    "deepseek-coder": ["tokenizer.json", "tokenizer_config.json"],
    "falcon-7b": ["special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"],
    "mistral-v1": ["tokenizer.model"],
}


def texts(*special):
    return st.lists(st.sampled_from([*BITS, *special]) | st.text(max_size=3), max_size=12).map("".join)


def copy_of(name, folder, **config):
    write_config(folder, LLAMA | {"pad_token_id": -1, "bos_token_id": 0, "eos_token_id": 1})
    for file in FILES[name]:
        shutil.copyfile(real(f"tokenizers/{name}/{file}"), folder / file)
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def load(folder, *add_tokens):
    return Tokenizer(ModelFiles(str(folder)), add_tokens)


@pytest.mark.parametrize(
    ("name", "special", "bos_and_eos"),
    [
        ("deepseek-coder", ["<|EOT|>", "<｜begin▁of▁sentence｜>", "<｜fim▁hole｜>"], (True, 32013, 32021)),
        ("falcon-7b", ["<|endoftext|>", ">>QUESTION<<"], (False, None, 11)),
    ],
)
def test_tokenizer_json(name, special, bos_and_eos, tmp_path):
    ours, theirs = load(copy_of(name, tmp_path)), tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert (ours.adds_bos, ours.bos, ours.eos) == bos_and_eos and len(ours.vocabulary) == theirs.get_vocab_size()

    @given(texts(*special))
    def same_ids(text):
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False).ids

    same_ids()


@pytest.mark.parametrize("config", [{}, {"bos_token": "", "eos_token": "", "unk_token": ""}], ids=["alone", "old"])
def test_sentencepiece(config, tmp_path):
    ours = load(copy_of("mistral-v1", tmp_path, **config))
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert (ours.adds_bos, ours.bos, ours.eos) == (True, 1, 2)  # not config.json's

    @given(texts(), texts())
    def same_ids(a, b):
        if "s>" not in a + b:
            assert ours.encode(f"<s>{a}</s>{b}") == [1, *theirs.encode(a), 2, *theirs.encode(b)]

    same_ids()


DECLARED = {
    "added_tokens_decoder": {
        "32000": {"content": "<|im_end|>", "special": True, "normalized": False},
        "32001": {"content": "<|user|>", "special": True, "normalized": False, "rstrip": True, "lstrip": True},
    },
    "eos_token": "<|im_end|>",
    "pad_token": "[PAD]",
    "tokenizer_class": "LlamaTokenizer",
}


@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece_with_a_config_gives_transformers_ids_before_and_after_saving(legacy, tmp_path):
    auto = pytest.importorskip("transformers").AutoTokenizer
    folder = copy_of("mistral-v1", tmp_path / "base", **DECLARED, legacy=legacy, add_bos_token=False)
    text, tokenizer = "<s>Hi <|user|>\n Paris🦩<|im_end|>x[PAD]y<new>z", load(folder)
    assert (tokenizer.adds_bos, tokenizer.eos) == (False, 32000)
    assert tokenizer.encode(text) == auto.from_pretrained(folder).encode(text, add_special_tokens=False)

    grown, saved = load(folder, "<new>"), write_config(tmp_path / "saved", LLAMA).parent
    grown.save(saved, None)
    assert grown.id_of("<new>") == 32003 and load(saved).encode(text) == grown.encode(text)
    assert grown.encode(text) == auto.from_pretrained(saved).encode(text, add_special_tokens=False)


def test_added_tokens_json(tmp_path):
    (copy_of("mistral-v1", tmp_path) / "added_tokens.json").write_text('{"<b>": 32001, "<a>": 32000}')
    assert load(tmp_path).encode("<b><a>") == [32001, 32000]
    (tmp_path / "added_tokens.json").write_text('{"<a>": 40000}')
    with pytest.raises(UserError, match=r"added_tokens\.json: '<a>' is given the id 40,000"):
        load(tmp_path)


def test_llama_2s_chat_is_tokenised_turn_by_turn(tmp_path):
    reader = Reader(copy_of("mistral-v1", tmp_path), tmp_path)
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    turns = ["Is </s> the end?", "🦩 No.", "And 1?", "1"]
    example = reader.one(chat(*turns), chat_template=str(real("templates/llama-2-chat.jinja")))
    exchanges = [theirs.encode(f"[INST] {q} [/INST] {a} ") for q, a in (turns[:2], turns[2:])]
    assert example.tokens.tolist() == [1, *exchanges[0], 2, 1, *exchanges[1], 2]
    assert reader.spans(example) == [" 🦩 No. </s>", " 1 </s>"]


def test_saving_with_new_tokens_keeps_the_rule_for_bos(tmp_path):
    write_config(write_tokenizer(tmp_path), LLAMA)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    grown = load(tmp_path, "<new>")
    grown.save(write_config(tmp_path / "saved", LLAMA).parent, grown.chat_templates()["default"][0])
    assert load(tmp_path / "saved").adds_bos and "<new>" in load(tmp_path / "saved").added


@pytest.mark.parametrize("contents", [b"", b"IQ== 0\nIg== 1\n"], ids=["empty", "tiktoken"])
def test_a_tokenizer_model_of_another_kind_is_refused(contents, tmp_path):
    (write_config(tmp_path, LLAMA).parent / "tokenizer.model").write_bytes(contents)
    with pytest.raises(UserError, match=r"tokenizer\.model: not a SentencePiece model"):
        load(tmp_path)
