"""A tokenizer's files are read as transformers reads them, and saved so that other programs agree with training."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings

from minitune import UserError
from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.io.hub import ModelFiles
from tests.data.test_tokenizer import DECLARED, copy_of, load, texts
from tests.support import ROOT
from tests.support.checkpoints import edit_config
from tests.support.tiny import LLAMA, TEMPLATE, write_config, write_tokenizer

CONFIG = "tokenizer_config.json"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Paris"}]
TOOL_USE = "tools! " + TEMPLATE


def theirs(folder):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)


def read(folder, name=CONFIG):
    return json.loads((folder / name).read_text())


def write(folder, name, value):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(value if isinstance(value, str) else json.dumps(value))


def saved(tokenizer, folder, template="its own", end_of_turn=None):
    if template == "its own":
        template = sources(tokenizer).get("default")
    tokenizer.save(write_config(folder, LLAMA).parent, template, end_of_turn)
    return folder


def sources(tokenizer):
    return {name: source for name, (source, _) in tokenizer.chat_templates().items()}


@pytest.fixture
def base(tmp_path):
    return write_tokenizer(write_config(tmp_path / "base", LLAMA).parent)


# Special tokens.

NEWER = {"added_tokens_decoder": {}}
SPECIAL = {
    "the map wins": ({}, {"eos_token": "<|end|>", "pad_token": {"content": "[PAD]"}}),
    "a newer config wins": (NEWER, {"eos_token": "<|end|>", "pad_token": "[PAD]"}),
    "null": ({"pad_token": None}, {"bos_token": None}),
    "all seven": ({f"{name}_token": f"[{name}]" for name in ("mask", "cls", "pad", "sep", "unk")}, {}),
    "its own": ({"image_token": "<img>", "extra_special_tokens": {"eot_token": "<|end|>"}, "add_bos_token": False}, {}),
    "listed": ({"additional_special_tokens": ["<a>"]}, {"additional_special_tokens": ["<b>"], "sep_token": "<sep>"}),
}


@pytest.mark.parametrize("case", SPECIAL)
def test_special_tokens_are_transformers_before_and_after_saving(case, base, tmp_path):
    config, special = SPECIAL[case]
    edit_config(base, CONFIG, **config)
    write(base, "special_tokens_map.json", special)
    text, ours = "[PAD][mask][cls][pad][sep][unk]<img><a><b><sep><|end|>", load(base)
    copy = saved(ours, tmp_path / "saved")
    for reference in (theirs(base), theirs(copy)):
        assert ours.named == load(copy).named == reference.special_tokens_map
        assert ours.encode(text) == load(copy).encode(text) == reference.encode(text)


# Templates.

LISTED = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": TOOL_USE}]
FILES = {"chat_template.jinja": TEMPLATE, "additional_chat_templates/tool_use.jinja": TOOL_USE}
STORED = {"listed": (LISTED, {}), "files": (None, FILES), "files win": ("stale", FILES)}


@pytest.mark.parametrize("case", STORED)
def test_named_templates_are_read_and_saved(case, base, tmp_path):
    in_config, files = STORED[case]
    edit_config(base, CONFIG, chat_template=in_config)
    for name, source in files.items():
        write(base, name, source)
    ours, expected = load(base), {"default": TEMPLATE, "tool_use": TOOL_USE}
    copy = saved(ours, tmp_path / "saved")
    assert sources(ours) == sources(load(copy)) == theirs(base).chat_template == theirs(copy).chat_template == expected
    assert read(copy)["chat_template"] == LISTED  # which llama.cpp reads first
    assert files.keys() <= ours.files.keys()

    assert theirs(saved(ours, tmp_path / "other", "another")).chat_template == "another"
    assert theirs(saved(ours, tmp_path / "none", None)).chat_template is None


def test_named_templates_come_from_the_hub(hub):
    for name, source in FILES.items():
        write(hub.folder, name, source)
    write(hub.folder, "additional_chat_templates/deeper/other.jinja", "not one of them")
    assert sources(Tokenizer(ModelFiles("owner/tiny"))) == {"default": TEMPLATE, "tool_use": TOOL_USE}


def test_a_templates_name_is_never_a_path(base, tmp_path):
    edit_config(base, CONFIG, chat_template=[LISTED[0], {"name": "../../out", "template": "{{ eos_token }}"}])
    copy = saved(load(base), tmp_path / "saved", end_of_turn="<|turn|>")
    assert sources(load(copy)).keys() == {"default", "../../out"} and not [*tmp_path.parent.rglob("out.jinja")]


@pytest.mark.parametrize("stored", [5, ["text"], [{"name": "default"}], {"default": None}])
def test_a_malformed_template_is_refused(stored, base):
    edit_config(base, CONFIG, chat_template=stored)
    with pytest.raises(UserError, match=r"tokenizer_config\.json: chat_template is neither"):
        load(base).chat_templates()


def test_an_end_of_turn_that_llama_cpp_does_not_know_becomes_eos_and_no_text_changes(base, tmp_path):
    template = "\n{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}{{ eos_token }}"
    write(base, "special_tokens_map.json", {"eos_token": "</s>"})
    copy = saved(load(base), tmp_path / "saved", template, "<|turn|>")
    again = saved(load(copy), tmp_path / "again", end_of_turn="<|turn|>")
    for folder in (copy, again):
        assert read(folder)["eos_token"] == theirs(folder).eos_token == "<|turn|>"
        assert theirs(folder).apply_chat_template(CHAT, tokenize=False) == "\nHi<|turn|>Paris<|turn|></s>"
        assert load(folder).named == load(base).named
    assert read(again) == read(copy)
    assert read(saved(load(copy), tmp_path / "known", TEMPLATE, "<|end|>"))["eos_token"] == "</s>"


# Vocabularies.


def write_sentencepiece(folder, **options):
    """By default, of Llama's kind."""
    llama = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    lines = (ROOT / "LICENSE").read_text().splitlines()
    with (write_config(folder, LLAMA).parent / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, vocab_size=500, byte_fallback=True, minloglevel=2,
            **llama | options,
        )  # fmt: skip
    return folder


def write_llama_2(folder, **config):
    """As on the hub: tokenizer.json puts a space after every added token, whatever the config says."""
    converted = saved(load(write_sentencepiece(folder)), folder.with_name("converted"))
    shutil.copy(converted / "tokenizer.json", folder)
    write(folder, CONFIG, {"tokenizer_class": "LlamaTokenizer", "legacy": False} | config)
    return folder


def assert_transformers_gives_the_ids_of_training(ours, folder, *special):
    reference, again = theirs(folder), load(folder)
    assert (again.named, again.adds_bos) == (ours.named, ours.adds_bos)

    @settings(max_examples=100)
    @given(texts("<s>", "</s>", "[INST]", "the License", " " * 19, *special))
    def same_ids(text):
        ids = ours.encode(text)
        assert reference.encode(text) == [ours.bos] * ours.adds_bos + ids and again.encode(text) == ours.encode(text)

    same_ids()


@pytest.mark.parametrize(
    "config", [{}, {"legacy": False}, {"legacy": False, "add_prefix_space": False, "add_bos_token": False}], ids=str
)
def test_a_sentencepiece_model_alone_is_saved_with_a_tokenizer_json(config, tmp_path):
    write(write_sentencepiece(tmp_path / "base"), CONFIG, {"tokenizer_class": "LlamaTokenizer"} | config)
    ours = load(tmp_path / "base", "<new>")
    assert_transformers_gives_the_ids_of_training(ours, saved(ours, tmp_path / "saved"), "<new>")


@pytest.mark.slow
@pytest.mark.parametrize("legacy", [True, False])
def test_so_is_mistrals(legacy, tmp_path):
    ours = load(copy_of("mistral-v1", tmp_path / "base", **DECLARED, legacy=legacy))
    assert_transformers_gives_the_ids_of_training(ours, saved(ours, tmp_path / "saved"), "<|im_end|>", "[PAD]")


def test_a_leading_space_is_not_doubled_without_legacy(tmp_path):
    write(write_sentencepiece(tmp_path), CONFIG, {"tokenizer_class": "LlamaTokenizer", "legacy": False})
    assert load(tmp_path).encode(" the") == theirs(tmp_path).encode(" the", add_special_tokens=False)


@pytest.mark.parametrize("options", [{"model_type": "unigram"}, {"normalization_rule_name": "nmt_nfkc"}], ids=str)
def test_a_sentencepiece_model_of_another_kind_gets_a_warning_and_no_wrong_file(options, tmp_path, capsys):
    ours = load(write_sentencepiece(tmp_path / "base", **options), "<new>")
    copy = saved(ours, tmp_path / "saved")
    assert "No tokenizer.json can be made" in capsys.readouterr().err and not (copy / "tokenizer.json").exists()
    assert load(copy).encode("the<new>License") == ours.encode("the<new>License")


@pytest.mark.parametrize("adds_bos", [True, False])
def test_llama_2_keeps_its_ids_its_bos_and_its_tokenizer_model(adds_bos, tmp_path):
    base = write_llama_2(tmp_path / "base", add_bos_token=adds_bos, add_eos_token=True)
    ours = load(base, "<new>")
    copy = saved(ours, tmp_path / "saved")
    assert_transformers_gives_the_ids_of_training(ours, copy, "<new>")

    # What llama.cpp's converter reads.
    config = read(copy)
    assert (copy / "tokenizer.model").read_bytes() == (base / "tokenizer.model").read_bytes()
    assert config["added_tokens_decoder"]["500"]["content"] == "<new>"
    assert (config["add_bos_token"], config["add_eos_token"]) == (adds_bos, False)


def test_the_hubs_tokenizer_model_is_fetched_where_it_is_needed(hub, tmp_path, capsys):
    shutil.copytree(write_llama_2(tmp_path / "base"), hub.folder, dirs_exist_ok=True)
    assert "tokenizer.model" in Tokenizer(ModelFiles("owner/tiny")).files
    (tmp_path / "base" / "tokenizer.model").unlink()
    saved(load(tmp_path / "base"), tmp_path / "saved")
    assert "without which llama.cpp splits texts otherwise" in capsys.readouterr().err


def test_deepseek_coder_whose_class_is_wrong_and_whose_config_alone_adds_bos(tmp_path):
    ours = load(copy_of("deepseek-coder", tmp_path / "base"))
    assert_transformers_gives_the_ids_of_training(ours, saved(ours, tmp_path / "saved"), "<|EOT|>")


def write_vocab_and_merges(folder, **config):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"], show_progress=False
    )
    backend.train_from_iterator(["def f(x):\n    return 1234\n\n Paris'S é"] * 4, trainer)  # merges cross words
    backend.model.save(str(folder))
    write(folder, CONFIG, config)
    return folder


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("qwen2", {}),
        ("qwen3", {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "unk_token": None}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer"}),
        ("llama", {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True, "add_bos_token": True}),
    ],
)
def test_vocab_and_merges_alone(model_type, config, tmp_path):
    base = write_vocab_and_merges(write_config(tmp_path / "base", LLAMA | {"model_type": model_type}).parent, **config)
    ours, special = load(base), ["<|endoftext|>", "<|im_end|>", "'S"]
    assert ours.named == theirs(base).special_tokens_map
    assert_transformers_gives_the_ids_of_training(ours, base, *special)
    grown = load(base, "<new>")
    assert_transformers_gives_the_ids_of_training(grown, saved(grown, tmp_path / "saved"), *special, "<new>")


def test_vocab_and_merges_that_cannot_be_used(tmp_path):
    write_vocab_and_merges(write_config(tmp_path, LLAMA).parent, tokenizer_class="CLIPTokenizer")
    with pytest.raises(UserError, match="must be Qwen2Tokenizer or GPT2Tokenizer, and it is CLIPTokenizer"):
        load(tmp_path)
    edit_config(tmp_path, CONFIG, tokenizer_class="GPT2Tokenizer")
    write(tmp_path, "merges.txt", "no such pieces\n")
    with pytest.raises(UserError, match=r"vocab\.json: it and merges\.txt are not a tokenizer"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_template_that_only_the_processor_has_is_found_and_saved_for_the_tokenizer(name, base, tmp_path):
    write(base, name, {"chat_template": TOOL_USE})
    assert sources(load(base)) == {"default": TEMPLATE}

    write_tokenizer(base, chat_template=None)
    assert load(base).chat_templates() == {"default": (TOOL_USE, base / name)}
    copy = saved(load(base), tmp_path / "saved")
    assert sources(load(copy)) == {"default": TOOL_USE} and theirs(copy).chat_template == TOOL_USE
    assert sources(load(saved(load(base), tmp_path / "none", template=None))) == {}

    write(base, "chat_template.jinja", TEMPLATE)
    assert sources(load(base)) == {"default": TEMPLATE}
