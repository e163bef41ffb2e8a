"""A server that is given nothing but an export writes the prompts of training, and the answers that were scored."""

import json
import shutil

import pytest
import tokenizers
import torch
from huggingface_hub import constants

import minitune
from minitune.export.gguf.llama_cpp import serving
from minitune.export.gguf.splitters import SPLITTERS, build
from tests.data.templates import answer, user
from tests.support import newer, reference
from tests.support.jobs import ROWS, Job
from tests.support.llama_cpp import needs_llama_cpp, write_byte_level
from tests.support.tiny import TEMPLATE

transformers = pytest.importorskip("transformers")
# As the small Qwen3.5's, which thinks only if it is asked to.
SWITCHED = TEMPLATE.replace(
    "assistant\n{%", "assistant\n<think>\n{% if not enable_thinking %}\n</think>\n\n{% endif %}{%"
)
CHATS = "data.prompt=null", "data.response=null"


def train_thinking(job, n_with_reasoning):
    (job.folder / "t.jinja").write_text(SWITCHED)
    rows = [{"messages": [user(f"{i}?"), answer("So.", "Hm." * (i < n_with_reasoning))]} for i in range(4)]
    settings = *CHATS, f"data.chat_template={job.folder / 't.jinja'}", "eval.metrics=exact_match", "eval.max_tokens=1"
    return minitune.train(job.config, *settings, data=rows, eval_data=rows)


@pytest.mark.parametrize("n_with_reasoning", [1, 3])
def test_thinking_is_on_if_most_of_training_had_it(job, n_with_reasoning, tmp_path):
    model = minitune.load(train_thinking(job, n_with_reasoning))
    prompt = model.full_prompt("0?")
    assert prompt.endswith("assistant\n<think>\n") == (n_with_reasoning == 3)
    asked = model.judge(model.held_out(None, with_rows=True), model.scorers()).questions
    assert [model.tokenizer.decode(one.tokens).endswith("<think>\n") for one in asked].count(True) == n_with_reasoning

    merged = model.export(tmp_path / "merged")
    for name in (job.output / "adapter", job.output / "checkpoints" / "step-000000003", merged):
        assert minitune.load(name).full_prompt("0?") == prompt
        assert "</think>" in minitune.load(name, "data.template_vars.enable_thinking=false").full_prompt("0?")
    served = transformers.AutoTokenizer.from_pretrained(merged).apply_chat_template
    assert served([user("0?")], add_generation_prompt=True, tokenize=False) == prompt
    assert "</think>" in served([user("0?")], add_generation_prompt=True, tokenize=False, enable_thinking=False)


@needs_llama_cpp
@pytest.mark.parametrize("n_with_reasoning", [1, 3])
def test_and_so_it_is_in_a_gguf(job, n_with_reasoning, tmp_path):
    model = minitune.load(train_thinking(job, n_with_reasoning))
    with serving(model.export(tmp_path / "model.gguf", check=False), 256) as server:
        assert server.prompt_for([user("0?")]) == model.prompts.encode("0?")
    assert ("</think>" in (tmp_path / "Modelfile").read_text()) == (n_with_reasoning == 1)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_no_penalty_changes_the_answers_that_were_scored(method, tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    settings = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "do_sample": True, "temperature": 0.7}
    (base / "generation_config.json").write_text(json.dumps(settings))
    job = Job(base, tmp_path)
    job.train(f"train.method={method}", "train.steps=20")
    model = minitune.load(job.output)
    theirs = reference.load(job.output / "model" if method == "full" else model.export(tmp_path / "merged"))
    assert theirs.generation_config.temperature == 0.7
    prompt = model.prompts.encode(ROWS[3]["question"])
    written = theirs.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=20)[0, len(prompt) :].tolist()
    assert model.text_of(prompt, written) == model.generate(ROWS[3]["question"], max_tokens=20)


def test_a_multimodal_model_is_exported_whole_with_the_hub_out_of_reach(hub, job, tmp_path, monkeypatch):
    shutil.rmtree(hub.folder)
    newer.write(hub.folder, newer.MULTIMODAL["gemma-3 with a tower"])
    (hub.folder / "preprocessor_config.json").write_text('{"size": 7}')
    (hub.folder / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's own"}))
    job.train("model.name=owner/tiny", "train.steps=1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    merged = minitune.load(job.output).export(tmp_path / "merged")
    assert json.loads((merged / "preprocessor_config.json").read_text()) == {"size": 7}
    assert transformers.ProcessorMixin.get_processor_dict(merged)[0]["chat_template"] == TEMPLATE

    next((tmp_path / "cache").rglob("preprocessor_config.json")).unlink()
    with pytest.raises(minitune.UserError, match=r"no preprocessor_config\.json in the cache"):
        minitune.load(job.output).export(tmp_path / "again")


def test_mistrals_wrong_pattern_for_words_is_mended(tmp_path):
    folder = newer.write(tmp_path / "base", newer.MULTIMODAL["mistral-small"])
    write_byte_level(folder, build(dict(SPLITTERS)["llama-bpe"]))
    text = "'The' camelCase I'LL say 4444 55555"
    wrong = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    # transformers calls this only for a vocabulary of the real size.
    mend = transformers.PreTrainedTokenizerFast._patch_mistral_regex
    theirs = mend(
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), folder, is_local=True, fix_mistral_regex=True
    )
    ours = minitune.load(folder).tokenizer
    assert ours.encode(text) == theirs.encode(text).ids != wrong
    (tmp_path / "saved").mkdir()
    ours.save(tmp_path / "saved", None)
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "saved" / "tokenizer.json")).encode(text).ids == ours.encode(
        text
    )

    (folder / "tokenizer.json").rename(folder / "tekken.json")
    with pytest.raises(minitune.UserError, match=r"only as tekken\.json"):
        minitune.load(folder)


def test_a_run_keeps_only_the_columns_and_the_rows_that_it_uses(job):
    rows = [row | {"Email": "someone@example.com", "weight": 1 + i} for i, row in enumerate(ROWS)]
    minitune.train(job.config, "data.weight=weight", "train.max_time=0.001s", data=rows, eval_data=rows[:3])
    for path in (job.output / "rows").iterdir():
        assert list(json.loads(path.read_text().splitlines()[0])) == ["question", "answer", "weight"]
    minitune.train(job.output / "config.yaml", "train.max_time=null")
    assert job.metrics("step") == [0, 1, 2, 3, 3] and minitune.load(job.output).evaluate().tokens

    minitune.train(job.config, data=ROWS[:5], restart=True)
    assert len(list((job.output / "rows").iterdir())) == 1
    job.train()
    assert not (job.output / "rows").exists()
