"""llama.cpp's own tokenizers, given our files, beside the tokenizers and sentencepiece libraries."""

import json
import shutil

import gguf
import pytest
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split, Whitespace

import minitune
from minitune.export.gguf.llama_cpp import serving
from minitune.export.gguf.splitters import SPLITTERS, build, name_of
from tests.support import real
from tests.support.llama_cpp import (
    AWKWARD,
    MODELS,
    assert_same_ids,
    assert_same_probabilities,
    needs_llama_cpp,
    their_ids,
    write_byte_level,
    write_sentencepiece,
)
from tests.support.tiny import LLAMA, write_model, write_tokenizer

# As their tokenizer.json files spell them.
CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+END|"
CASED += r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*END|"
ENDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "llama-bpe": ENDS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES,
    "qwen2": ENDS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES,
    "qwen35": ENDS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES,
    "tekken": CASED.replace("END", "") + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES,
    "gpt-4o": CASED.replace("END", ENDS + "?") + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES,
}


def by_pattern(pattern):
    return Sequence([Split(Regex(pattern), "isolated"), ByteLevel(add_prefix_space=False, use_regex=False)])


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "model", vocab_size=700)


def exported(folder, *overrides):
    model = minitune.load(folder, *overrides)
    return model, model.export(folder.parent / "model.gguf", type="f32", check=False, overwrite=True)


def setting(file, key):
    return gguf.GGUFReader(file).fields[f"tokenizer.ggml.{key}"].contents()


def as_json_alone(folder):
    merged = minitune.load(folder).export(folder.with_name("merged"))
    (merged / "tokenizer.model").unlink()
    return merged


@pytest.mark.parametrize("name", PATTERNS)
def test_a_makers_pattern_gets_its_name(name):
    assert name_of(by_pattern(PATTERNS[name])) == name


@pytest.mark.parametrize("change", [("{1,3}", "{1,2}"), ("(?i:", "(?:"), (r"+[\r\n]*", "+"), (r"\s+(?!\S)|", "")])
def test_a_pattern_that_is_nearly_one_of_them_gets_none(change):
    assert name_of(by_pattern(PATTERNS["llama-bpe"].replace(*change))) is None


@needs_llama_cpp
@pytest.mark.parametrize("name", dict(SPLITTERS))
def test_each_way_of_cutting_words(name, folder, capsys):
    model, file = exported(write_byte_level(folder, build(dict(SPLITTERS[::-1])[name])))
    assert setting(file, "pre") == name
    is_said_to_differ = "cuts words at combining marks" in capsys.readouterr().err
    assert is_said_to_differ == (their_ids(file, " नमस्ते") != model.tokenizer.encode(" नमस्ते"))
    assert_same_ids(model, file, [text.replace("नमस्ते", "") for text in AWKWARD] if is_said_to_differ else AWKWARD)


@needs_llama_cpp
@pytest.mark.parametrize("whole_words", [True, False])
def test_a_word_that_no_merge_makes_is_whole_only_if_the_tokenizer_says_so(whole_words, folder):
    path = write_byte_level(folder, by_pattern(PATTERNS["llama-bpe"])) / "tokenizer.json"
    stored = json.loads(path.read_text())
    stored["model"] |= {"ignore_merges": whole_words, "merges": stored["model"]["merges"][:50]}
    path.write_text(json.dumps(stored))
    model, file = exported(folder)
    assert (len(model.tokenizer.encode("Hello")) == 1) == whole_words
    assert_same_ids(model, file)


@needs_llama_cpp
@pytest.mark.parametrize("only_json", [False, True])
@pytest.mark.parametrize("leading_space", [True, False])
def test_sentencepiece(only_json, leading_space, folder):
    write_sentencepiece(folder, add_prefix_space=leading_space)
    model, file = exported(as_json_alone(folder) if only_json else folder)
    assert (setting(file, "model"), setting(file, "add_space_prefix")) == ("llama", leading_space)
    assert_same_ids(model, file)


@needs_llama_cpp
@pytest.mark.parametrize("by_line", [True, False])
def test_gemma_4s_kind_is_for_a_vocabulary_in_which_newlines_stand_alone(by_line, tmp_path):
    folder = write_model(tmp_path / "model", MODELS["gemma4"], vocab_size=700, vocab_size_per_layer_input=700)
    folder = as_json_alone(write_sentencepiece(folder, by_line=by_line, add_prefix_space=False))
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.pre_tokenizer = Split(" ", "merged_with_previous")
    backend.add_special_tokens(["<|channel>"])
    backend.save(str(folder / "tokenizer.json"))
    model, file = exported(folder)
    assert setting(file, "model") == ("gemma4" if by_line else "llama")
    assert setting(file, "token_type")[model.tokenizer.id_of("<|channel>")] == TokenType.USER_DEFINED
    assert_same_ids(model, file)


@needs_llama_cpp
@pytest.mark.parametrize("is_chat", [True, False])
def test_a_space_before_only_the_first_word_is_right_for_what_was_trained(is_chat, folder, capsys):
    model, file = exported(write_sentencepiece(folder, legacy=False), *["data.chat_template=none"] * (not is_chat))
    text = "<s>" + AWKWARD[-1] if is_chat else AWKWARD[1]
    assert their_ids(file, text) == model.tokenizer.encode(text)
    assert ("Begin any plain text" if is_chat else "after any added token") in capsys.readouterr().err


@needs_llama_cpp
@pytest.mark.parametrize("swallows", [True, False])
def test_phi_3s_tokens_swallow_spaces_and_a_folders_name_changes_nothing(swallows, tmp_path):
    folder = write_sentencepiece(write_model(tmp_path / ("plain" if swallows else "my-Phi-3"), vocab_size=700))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    listed = config["added_tokens_decoder"]
    listed["2"] = {"content": "</s>", "special": False, "normalized": False}
    config["added_tokens_decoder"] = {i: token | {"rstrip": swallows} for i, token in listed.items()}
    config["added_tokens_decoder"]["604"] = {"content": "<|endoftext|>", "special": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert_same_ids(*exported(folder))


@needs_llama_cpp
def test_tokens_that_a_run_added_and_its_own_end_of_turn(job, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text("{% for m in messages %}<{{ m.role }}>{{ m.content }}<fin>{% endfor %}")
    tokens = ["<fin>", "two words", *(f"<new{i}>" for i in range(30))]
    job.train(f"model.add_tokens={json.dumps(tokens)}", f"data.chat_template={template}")
    model, file = exported(job.output)
    assert len(setting(file, "tokens")) > LLAMA["vocab_size"]
    assert gguf.GGUFReader(file).fields["tokenizer.chat_template"].contents() == template.read_text()
    assert model.stops[0] == model.tokenizer.id_of("<fin>")  # at which the next line sees it stop
    assert_same_probabilities(job.output, file)
    assert_same_ids(model, file, ["a<fin> two words<new29>b"])


def test_the_kinds_of_token(folder):
    model, file = exported(folder)
    types = setting(file, "token_type")
    kinds = [types[model.tokenizer.id_of(token)] for token in ("a", "<|end|>", "<think>")]
    assert kinds == [TokenType.NORMAL, TokenType.CONTROL, TokenType.USER_DEFINED]
    assert types[-1] == TokenType.UNUSED and len(set(setting(file, "tokens"))) == 700


def with_swallowing_marker(folder):
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens([AddedToken("<|end|>", rstrip=True, special=True)])
    backend.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("cuts a text into words", lambda folder: write_byte_level(folder, Whitespace())),
        ("cuts a text into words", lambda folder: write_byte_level(folder, ByteLevel(add_prefix_space=True))),
        ("cuts a text into words", lambda folder: write_byte_level(folder, Sequence([Digits(), ByteLevel(False)]))),
        ("by Lowercase", lambda folder: write_byte_level(folder, ByteLevel(False), normalizers.Lowercase())),
        ("not a plain BPE", lambda folder: write_sentencepiece(folder, {"normalization_rule_name": "nmt_nfkc"})),
        ("more tokens than", lambda folder: write_byte_level(write_model(folder), ByteLevel(False))),
        ("beside <|end|>", with_swallowing_marker),
        ("no token that ends", lambda folder: write_tokenizer(folder, eos_token=None, chat_template=None)),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_run_otherwise_is_refused(reason, change, folder, command):
    change(folder)
    said = command("export", folder, "--to", folder.parent / "model.gguf", code=2).err
    assert f"error: {folder}/tokenizer." in said and reason in said
    assert [path.name for path in folder.parent.iterdir()] == ["model"]


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek-coder", "falcon-7b", "mistral-v1", "mistral-v1 as json", "smol"])
def test_real_tokenizers_on_real_text(name, tmp_path, request):
    source = request.getfixturevalue("smol") if name == "smol" else real(f"tokenizers/{name.split()[0]}")
    folder = write_model(tmp_path / "model", vocab_size=65024)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    for path in source.glob("*token*"):
        shutil.copyfile(path, folder / path.name)
    model, file = exported(as_json_alone(folder) if "json" in name else folder)
    texts = [real(f"data/{data}").read_text()[:20000] for data in ("guanaco-text.jsonl", "sharegpt.json")]
    with serving(file, 256) as server:
        for text in [*AWKWARD, *texts, "".join("x" + " " * n for n in range(70))]:
            assert server.tokenize(text) == model.tokenizer.encode(text)
