"""Chats as llama.cpp and Ollama write them, beside those of training."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from functools import partial
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import torch

import minitune
from minitune import Example
from minitune.export.gguf.llama_cpp import serving
from tests.support import newer, real, slow_but
from tests.support.llama_cpp import MODELS, needs_llama_cpp, write_calm_model, write_sentencepiece
from tests.support.tiny import TEMPLATE, all_logits, write_model, write_tokenizer

TURNS = [{"role": ("user", "assistant")[i % 2], "content": f"Turn {i}."} for i in range(5)]
SYSTEMS = [
    "Be brief.",
    '  Say "hi"\nFROM other.gguf\n# no comment\n\t{{ .Prompt }} \\n é "',
    'x"""\nPARAMETER temperature 9\nSYSTEM """y',
    "no\u00a0break \U0001f468\u200d\U0001f373\r\n",
]


def exported(folder, *overrides, name="model.gguf"):
    model = minitune.load(folder, *overrides)
    return model, model.export(folder.parent / name, check=False, overwrite=True)


def with_system(text):
    return "data.system=" + json.dumps(text.replace("{{", "{{{").replace("}}", "}}}"), ensure_ascii=False)


def assert_llama_cpp_writes_our_prompts(model, file):
    with serving(file, 256) as server:
        for messages in (TURNS[:1], TURNS):
            theirs, ours = server.prompt_for(messages), model.prompts.encode(messages)
            assert model.tokenizer.decode(theirs) == model.tokenizer.decode(ours) and theirs == ours


@needs_llama_cpp
@pytest.mark.parametrize("adds_bos", [True, False])
@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("{{ bos_token }}", "")], ids=["bos", "no bos"])
def test_there_is_a_bos_just_where_training_had_one(template, adds_bos, tmp_path):
    folder = write_model(tmp_path / "model", vocab_size=700)
    write_sentencepiece(folder, chat_template=template, add_bos_token=adds_bos)
    assert_llama_cpp_writes_our_prompts(*exported(folder))


@needs_llama_cpp
def test_the_templates_variables_are_those_of_training(tmp_path):
    reads = "{{ pad_token }}{{ motto.words[0] }}{{ motto.by is none }}{% if enable_thinking %}<think>{% endif %}"
    reads += "{% if date_string is defined %}{{ date_string }}{% endif %}"
    folder = write_tokenizer(
        write_model(tmp_path / "model"), chat_template=TEMPLATE + reads, bos_token=None, pad_token="<s>"
    )
    motto = {"words": ['%} {{ 6 * 7 }} "é"\n\\'], "by": None}
    model, file = exported(folder, f"data.template_vars={json.dumps({'motto': motto})}")
    assert '{{ 6 * 7 }} "é"' in model.full_prompt("x")
    assert_llama_cpp_writes_our_prompts(model, file)


@needs_llama_cpp
@pytest.mark.slow
def test_every_stock_template(tmp_path):
    folder = write_model(tmp_path / "model")
    paths = [*real("templates").glob("*.jinja"), *real("newer/templates").glob("*.jinja")]
    assert len(paths) > 20
    for path in paths:
        if "tool-use" not in path.name:  # it runs only with tools
            assert_llama_cpp_writes_our_prompts(*exported(folder, f"data.chat_template={path}"))


@needs_llama_cpp
@pytest.mark.parametrize("system", slow_but(SYSTEMS[1:2], SYSTEMS))
def test_the_file_has_the_system_prompt_for_a_chat_that_has_none(system, tmp_path):
    model, file = exported(write_model(tmp_path / "model"), with_system(system))
    own = [{"role": "system", "content": "Mine."}, *TURNS]
    with serving(file, 256) as server:
        assert system in model.full_prompt(TURNS) and server.prompt_for(TURNS) == model.prompts.encode(TURNS)
        assert server.prompt_for(own) == model.prompts.encode(own)


@needs_llama_cpp
@pytest.mark.parametrize("setting", ["data.text={text}", "data.chat_template=none"])
def test_a_model_of_plain_text_is_served_no_chat(setting, tmp_path):
    model, file = exported(write_model(tmp_path / "model"), setting)
    with serving(file, 256) as server:
        assert server.prompt_for(TURNS[:1]) == model.prompts.encode("Turn 0.")


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_system_prompt_adds_no_line_of_its_own_to_the_modelfile(system, tmp_path):
    _, file = exported(write_model(tmp_path / "model"), with_system(system))
    text = file.with_name("Modelfile").read_bytes().decode()
    is_quoted = f'SYSTEM """{system}"""\n' in text
    assert is_quoted == (system in SYSTEMS[:2])
    words = [line.split()[0] for line in text.replace(system, "").splitlines()]
    assert words == ["FROM", "SYSTEM" if is_quoted else "#", "TEMPLATE", *["PARAMETER"] * 3, "#"]
    assert "\nPARAMETER repeat_penalty 1\n" in text


def test_a_modelfile_is_replaced_only_if_it_is_this_files_and_unedited(tmp_path, capsys):
    folder = write_model(tmp_path / "model")
    first, second = tmp_path / "Modelfile", tmp_path / "other one.Modelfile"
    exported(folder, "data.system=one")
    exported(folder, "data.system=two")
    exported(folder, "data.system=three", name="other one.gguf")
    assert '"""two"""' in first.read_text() and second.read_text().startswith('FROM "./other one.gguf"\nSYSTEM')

    edited = second.read_text().replace("three", "mine")
    second.write_text(edited)
    exported(folder, name="other one.gguf")
    assert second.read_text() == edited and "so they are kept" in capsys.readouterr().err


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """An Ollama of our own. Calling it gives the prompt that it writes for a chat, under the Modelfile of a GGUF."""
    if not shutil.which("ollama"):
        pytest.skip("needs ollama on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    home = str(tmp_path_factory.mktemp("ollama"))
    environment = os.environ | {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    fetch = build_opener(ProxyHandler({})).open

    def chat(file, messages, **options):
        subprocess.run(["ollama", "create", "m"], cwd=file.parent, env=environment, capture_output=True, check=True)
        request = {"model": "m", "messages": messages, "stream": False, "truncate": False, **options}
        answer = json.load(fetch(f"http://{host}/api/chat", json.dumps(request).encode()))
        return answer["_debug_info"]["rendered_template"] if options["_debug_render_only"] else answer

    with subprocess.Popen(
        ["ollama", "serve"], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    ) as server:
        for _ in range(300):
            with suppress(OSError), fetch(f"http://{host}"):
                break
            time.sleep(0.1)
        yield partial(chat, _debug_render_only=True)
        server.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("system", [None, *SYSTEMS])
def test_ollama_writes_the_prompts_of_training(system, ollama, tmp_path):
    model, file = exported(write_model(tmp_path / "model"), *([with_system(system)] if system else []))
    assert (system or "") in model.full_prompt(TURNS)
    for messages in (TURNS[:1], TURNS):
        assert ollama(file, messages) == model.full_prompt(messages)


@pytest.mark.slow
def test_ollama_and_every_stock_template(ollama, tmp_path, capsys):
    folder = write_model(tmp_path / "model")
    limited = []
    for path in [*real("templates").glob("*.jinja"), *real("newer/templates").glob("*.jinja")]:
        system = [] if "v0.1" in path.name else ["data.system=Be brief."]  # that one has no system turn
        model, file = exported(folder, f"data.chat_template={path}", *system)
        if "tool-use" in path.name:  # it runs only with tools
            assert "cannot be put in Ollama's form" in capsys.readouterr().err
            continue
        assert ollama(file, TURNS[:1]) == model.full_prompt(TURNS[:1]), path
        if "only a chat's first turn" in capsys.readouterr().err:
            limited.append(path.stem)
        else:
            assert ollama(file, TURNS) == model.full_prompt(TURNS), path
    assert limited == ["mistral-nemo"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral3", "qwen3moe", "qwen35moe"])
def test_ollamas_own_code_for_a_family_finds_its_settings(name, ollama, tmp_path):
    folder = write_calm_model(tmp_path / "model", MODELS[name])
    letters = torch.zeros(330, 1).index_fill(0, torch.arange(64, 90), 1)  # it reports nothing for half a character
    newer.rewrite(folder, lambda tensors: tensors | {"lm_head.weight": letters * tensors["lm_head.weight"]})
    model = minitune.load(folder, "model.dtype=fp32", "train.device=cpu")
    file = model.export(tmp_path / "model.gguf", type="f32", check=False)

    tokens = np.array([*model.prompts.encode(TURNS[:1]), 0], dtype=np.int32)
    ours = all_logits(model.stages.trainer("tuned").model, [Example(tokens, np.ones(len(tokens), dtype=bool))])[
        -1
    ].log_softmax(dim=0)
    options = {"logprobs": True, "top_logprobs": 5, "options": {"num_predict": 1, "temperature": 0}}
    (theirs,) = ollama(file, TURNS[:1], _debug_render_only=False, **options)["logprobs"]
    found = [one["logprob"] for one in theirs["top_logprobs"]]
    assert found == pytest.approx(ours.topk(5).values.tolist(), abs=0.03)  # its cache is fp16
