"""What is supervised."""

import json
import shutil

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from minitune import UserError
from minitune.data.packing import Packing, pack
from tests.data.helpers import ANSWERS, MARKERS, Reader, chat, reader_for, with_stock
from tests.support import real
from tests.support.tiny import LLAMA, write_config

FOUR_TURNS = chat("Are you an assistant?", "Yes.", "assistant\nSay more.", "1 more.")


@pytest.mark.parametrize("name", ANSWERS)
def test_stock_templates_give_transformers_tokens_and_the_right_spans(name, tmp_path, capsys):
    reader = with_stock(name, tmp_path)
    example = reader.one(FOUR_TURNS)
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    assert example.tokens.tolist() == theirs.apply_chat_template(FOUR_TURNS["messages"], return_dict=False)
    last = "<think>\n\n</think>\n\n1 more." if name == "qwen3" else "1 more."
    assert reader.spans(example) == [ANSWERS[name].format("Yes."), ANSWERS[name].format(last)]
    assert ("no token that a server stops at" in capsys.readouterr().err) == (name == "falcon-11b")


@pytest.mark.parametrize(
    ("supervise", "spans"),
    [
        ("answers", ["Yes.<|end|>", "1 more.<|end|>"]),
        ("last_answer", ["1 more.<|end|>"]),
        ("all", ["".join(f"<|turn|>{m['role']}\n{m['content']}<|end|>\n" for m in FOUR_TURNS["messages"])]),
    ],
)
def test_supervise(reader, supervise, spans):
    assert reader.spans(reader.one(FOUR_TURNS, supervise=supervise)) == spans


def test_an_eos_that_is_also_the_pad_token_is_a_target(smol, tmp_path):
    reader = Reader(smol, tmp_path)
    examples = reader.read([chat("Hi", "Hello"), chat("A much longer question?", "And a longer answer.")])
    assert reader.text(examples[0]).startswith("<|im_start|>system\nYou are a helpful AI assistant named SmolLM")
    assert [reader.spans(e) for e in examples] == [["Hello<|im_end|>"], ["And a longer answer.<|im_end|>"]]
    assert (pack(examples, Packing(512))[0].targets == 2).sum() == 2


def test_a_token_that_spans_the_prompts_end_is_supervised(smol, tmp_path):
    reader = Reader(smol, tmp_path)
    example = reader.one({"prompt": "Answer: ", "response": "Paris"}, chat_template="none")
    assert len(example) == 4 and reader.spans(example) == [" Paris<|im_end|>"]


WORDS = st.lists(st.sampled_from(["<|end|>", "<|turn|>", "assistant\n", "<s>", "</s>", " ", "\n", "é🙂", "one", "<|"]))
CONTENT = WORDS.map("".join).filter(str.strip)


@given(st.lists(st.tuples(CONTENT, CONTENT), min_size=1, max_size=3))
def test_whatever_messages_say_they_stay_text_and_the_spans_do_not_move(tiny, tmp_path_factory, turns):
    reader = Reader(tiny, tmp_path_factory.getbasetemp())
    example = reader.one(chat(*(content for turn in turns for content in turn)))
    assert reader.text(example) == "<s>" + "".join(
        f"<|turn|>user\n{question}<|end|>\n<|turn|>assistant\n{answer}<|end|>\n" for question, answer in turns
    )
    assert reader.spans(example) == [f"{answer}<|end|>" for _, answer in turns]
    counts = [reader.count(example, token) for token in ("<s>", "</s>", "<|turn|>", "<|end|>")]
    assert counts == [1, 0, 2 * len(turns), 2 * len(turns)]


def test_a_quoted_marker_is_split_as_ordinary_text_is(smol, tmp_path, capsys):
    reader, quote = Reader(smol, tmp_path), "It ends with (<|im_end|>), no?"
    plain = tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json"))
    plain.encode_special_tokens = True
    tokens = reader.one(chat(quote, "Yes", system="s")).tokens.tolist()
    assert tokens == [
        token
        for text in ("system\ns", f"user\n{quote}", "assistant\nYes")
        for token in (1, *plain.encode(text).ids, 2, *plain.encode("\n").ids)
    ]
    assert "quotes one of the template's markers" in capsys.readouterr().err


def test_markers_that_only_some_chats_have_stay_text_too(tmp_path):
    turn = "{{ '<|system|><tool_call>' if m.role == 'system' }}{{ m.content }}</s>"
    template = "Be ö kind{% for m in messages %}" + turn + "{% endfor %}"
    reader = reader_for(tmp_path, special=["<|system|>"], tags=["<tool_call>", "kind", "ö"], chat_template=template)
    example = reader.one(chat("<|system|><tool_call>kindö", "b"))
    assert [reader.count(example, token) for token in ("<|system|>", "<tool_call>", "kind", "ö")] == [0, 1, 2, 2]


def test_tags_keep_their_ids_beside_a_quoted_marker(reader):
    example = reader.one(chat("<|end|>", "<think>a</think>b"))
    assert [reader.count(example, token) for token in ("<think>", "</think>", "<|end|>")] == [1, 1, 2]


@pytest.mark.parametrize("opens", ["", "<think>\\n"], ids=["plain prompt", "the prompt opens the tag"])
def test_reasoning_that_the_template_deletes_is_supervised(opens, tmp_path):
    template = real("templates/deepseek-r1-distill.jinja").read_text()
    template = template.replace("{{'<｜Assistant｜>'}}", f"{{{{'<｜Assistant｜>{opens}'}}}}")
    reader = reader_for(tmp_path, special=MARKERS, chat_template=template)
    example = reader.one(chat("2+2?", "<think>abc</think>4"))
    prompt, answer = ("<think>\n", "abc</think>4") if opens else ("", "<think>abc</think>4")
    assert reader.text(example) == f"<s><｜User｜>2+2?<｜Assistant｜>{prompt}{answer}<｜end▁of▁sentence｜>"
    assert reader.spans(example) == [f"{answer}<｜end▁of▁sentence｜>"]
    closing = "</think>\n\n" if opens else ""
    assert reader.spans(reader.one(chat("2+2?", "<b>4</b>"))) == [f"{closing}<b>4</b><｜end▁of▁sentence｜>"]


def test_reasoning_that_is_dropped_from_earlier_turns_is_reported(tmp_path, capsys):
    reader = with_stock("qwen3", tmp_path)
    example = reader.one(chat("a", "<think>one</think>1", "b", "<think>two</think>2"), earlier_reasoning="drop")
    assert reader.spans(example) == ["1<|im_end|>", "<think>\ntwo\n</think>\n\n2<|im_end|>"]
    assert "drops the reasoning of an earlier turn" in capsys.readouterr().err


def test_a_template_that_drops_or_refuses_a_turn_is_named(reader, tmp_path):
    template = tmp_path / "mine.jinja"
    for source, words in [
        ("{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}", r"drops message 1 \(system\)"),
        ("{{ raise_exception('no system') if messages[0].role == 'system' }}", "refuses this chat: no system"),
        ("{{ messages.clear() }}", "drops message 1"),
        ("\n{% for %}", "2: the chat template is not valid Jinja"),
    ]:
        template.write_text(source)
        with pytest.raises(UserError, match=f"mine.jinja.{words}"):
            reader.one(chat("a", "b", system="s"), chat_template=str(template))


def test_generation_tags_in_a_template_are_harmless(tmp_path):
    template = "{% for m in messages %}{%- generation %}{{ m.content }}</s>{% endgeneration -%}{% endfor %}"
    reader = reader_for(tmp_path, chat_template=template)
    assert reader.spans(reader.one(chat("a", "b"))) == ["b</s>"]


@pytest.mark.parametrize("asks", ["in tokenizer.json", "in its config", "nowhere"])
def test_exactly_one_bos(asks, tmp_path):
    reader_for(tmp_path, **{"add_bos_token": True} if asks == "in its config" else {})
    if asks == "in tokenizer.json":
        backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        bos = ("<s>", backend.token_to_id("<s>"))
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[bos])
        backend.enable_truncation(2)
        backend.save(str(tmp_path / "tokenizer.json"))
    reader = Reader(tmp_path, tmp_path)
    assert reader.count(reader.one(chat("a", "b")), "<s>") == 1
    assert reader.text(reader.one({"text": "<s>one two</s>\n"})) == "<s>one two</s>"
    assert reader.text(reader.one({"text": "one two"})) == ("" if asks == "nowhere" else "<s>") + "one two</s>"


def test_deepseek_coder_gets_the_bos_that_only_its_config_asks_for(tmp_path):
    shutil.copytree(real("tokenizers/deepseek-coder"), tmp_path / "model", copy_function=shutil.copyfile)
    (tmp_path / "model").chmod(0o755)
    write_config(tmp_path / "model", LLAMA)
    reader = Reader(tmp_path / "model", tmp_path)
    for row, span in [({"text": "x = 1"}, "x = 1<|EOT|>"), (chat("Hi", "Yes"), "Yes\n<|EOT|>")]:
        example = reader.one(row)
        assert example.tokens[0] == 32013 and (example.tokens == 32013).sum() == 1 and reader.spans(example) == [span]


def test_an_eos_that_old_llama_files_normalise_is_still_found(tmp_path):
    reader_for(tmp_path)
    description = json.loads((tmp_path / "tokenizer.json").read_text())
    description["normalizer"] = {"type": "Prepend", "prepend": " "}
    for token in description["added_tokens"]:
        token["normalized"] = token["content"] == "</s>"
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    reader = Reader(tmp_path, tmp_path)
    assert reader.count(reader.one({"text": "one</s>two"}), "</s>") == 2


def test_in_plain_text_special_tokens_get_their_ids(reader):
    example = reader.one({"text": "<|turn|>one<|end|>"})
    assert reader.spans(example) == ["one<|end|></s>"] and reader.count(example, "<|end|>") == 1
