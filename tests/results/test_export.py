"""Exports, as transformers sees them."""

import hashlib
import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import minitune
from minitune import RunError
from minitune.sampling.draw import Sampling
from minitune.weights import write
from tests.data.test_tokenizer_files import write_llama_2, write_vocab_and_merges
from tests.support import assert_all_close, distance, float64, real, reference, slow_but
from tests.support.checkpoints import edit_config, save_in_4_bits
from tests.support.families import FALCON, IN_TRANSFORMERS, VARIANTS
from tests.support.jobs import ROWS
from tests.support.tiny import LLAMA3_ROPE, TEMPLATE, all_logits, random_examples, write_model, write_tokenizer

QLORA = "model.quantize=nf4"
NEW_TOKENS = f"model.add_tokens=[follows, {', '.join(f'<{i}>' for i in range(30))}]"  # more than the padding holds


def read(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def hashes(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def assert_is_what_was_trained(job, to):
    """The run's last eval loss, our logits, and our greedy answer."""
    ours, transformers = minitune.load(job.output), pytest.importorskip("transformers")
    theirs = reference.load(ours.export(to))
    examples = job.examples(job.output / "config.yaml")
    assert reference.mean_loss(theirs, examples).item() == pytest.approx(job.metrics("eval_loss")[-1], rel=2e-5)
    assert job.metrics("eval_loss")[0] - job.metrics("eval_loss")[-1] > 0.05
    assert (
        distance(all_logits(ours.stages.trainer("tuned").model, examples), reference.all_logits(theirs, examples))
        < 2e-5
    )

    chat = [{"role": "user", "content": ROWS[2]["question"]}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(to)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert ours.prompts.encode(chat) == prompt
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)[0, len(prompt) :]
    assert [drawn.token for drawn in ours.write([prompt], Sampling(16), "tuned")] == expected.tolist()


@pytest.mark.parametrize("variant", slow_but(["qwen3", "falcon-7b", "v3"], IN_TRANSFORMERS))
def test_every_family(job, variant, tmp_path):
    job.train(f"model.name={write_model(tmp_path / 'base', VARIANTS[variant])}", QLORA, NEW_TOKENS)
    assert_is_what_was_trained(job, tmp_path / "merged")


@pytest.mark.parametrize("variant", ["deepseek-moe, balanced", "falcon-rw"])
def test_the_families_that_transformers_cannot_judge(job, variant, tmp_path):
    """The export in float64, and generation with a cache against a whole pass for each token."""
    job.train(f"model.name={write_model(tmp_path / 'base', VARIANTS[variant])}", QLORA)
    ours, examples = minitune.load(job.output), random_examples()
    merged = (
        minitune.load(ours.export(tmp_path / "merged"), "model.dtype=fp32", "train.device=cpu")
        .stages.trainer("tuned")
        .model
    )
    logits, _ = float64.run(merged.requires_grad_(), tmp_path / "merged", examples)
    assert distance(all_logits(ours.stages.trainer("tuned").model, examples), logits) < 2e-5
    prompt = examples[0].tokens.tolist()
    written = [drawn.token for drawn in ours.write([prompt], Sampling(8), "tuned")]
    (whole,) = random_examples([len(prompt) + len(written)])
    whole.tokens[:] = prompt + written
    assert float64.run(merged, tmp_path / "merged", [whole])[0][len(prompt) - 1 :].argmax(dim=1).tolist() == written


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize(
    "settings",
    [[NEW_TOKENS], [NEW_TOKENS, QLORA, "lora.also_train=[lm_head, k_proj, norm]"], [NEW_TOKENS, "train.method=full"]],
    ids=["rows", "also_train", "full"],
)
def test_added_tokens_and_weights_trained_in_full(job, settings, tied, tmp_path):
    job.train(f"model.name={write_model(tmp_path / 'base', tie_word_embeddings=tied)}", *settings)
    assert_is_what_was_trained(job, tmp_path / "merged")
    expected = load_file(tmp_path / "merged" / "model.safetensors")
    assert ("lm_head.weight" in expected) != tied and read(tmp_path / "merged")["vocab_size"] == 302 + 31

    at_the_start = pytest.approx(
        job.metrics("eval_loss")[0], rel=0.02 if QLORA in settings else 1e-5
    )  # k_proj was dense
    assert minitune.load(job.output).evaluate(base=True).loss == at_the_start

    for name in ("adapter", "model"):  # what is left is a run that was stopped after its last step
        shutil.rmtree(job.output / name, ignore_errors=True)
    stopped = minitune.load(job.output)
    assert stopped.evaluate().loss == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-5)
    assert stopped.evaluate(base=True).loss == at_the_start
    assert_all_close(load_file(stopped.export(tmp_path / "again") / "model.safetensors"), expected, 0)


def test_a_checkpoint_stored_in_4_bits_comes_out_dense(job, tiny, tmp_path, command):
    packed = save_in_4_bits(tiny, tmp_path / "packed", bnb_4bit_use_double_quant=True)
    job.train(f"model.name={packed}", "model.add_tokens=follows")
    assert_is_what_was_trained(job, tmp_path / "merged")
    shapes = [{k: x.shape for k, x in load_file(f / "model.safetensors").items()} for f in (tmp_path / "merged", tiny)]
    assert shapes[0] == shapes[1] and "quantization_config" not in read(tmp_path / "merged")
    original = "export", job.output, "--to", tmp_path / "other", "--base", "original"
    assert "no longer has the original" in command(*original, code=2).err
    command(*original, f"model.name={tiny}")


def test_the_original_base_is_pefts_merge_and_the_drift_is_reported(job, tiny, tmp_path, command):
    job.train(QLORA)
    said = command("export", job.output, "--to", tmp_path / "merged", "--base", "original").err
    assert "The 4-bit base is 9." in said and "scores otherwise" in said
    expected = reference.with_adapter(reference.load(tiny), job.output / "adapter").merge_and_unload().state_dict()
    assert_all_close(load_file(tmp_path / "merged" / "model.safetensors"), expected, 1e-6)


@pytest.mark.parametrize("old", ["falcon-7b-instruct-RW", "falcon-40b-RW"])
def test_falcons_old_config_comes_out_as_todays(job, old, tmp_path):
    small = {"vocab_size": 330, "hidden_size": 48, "n_layer": 2, "n_head": 6} | (
        {"n_head_kv": 2} if "40b" in old else {}
    )
    job.train(f"model.name={write_model(tmp_path / 'base', read(real(f'configs/{old}')) | small)}")
    assert_is_what_was_trained(job, tmp_path / "merged")
    assert read(tmp_path / "merged")["model_type"] == FALCON["model_type"] and "auto_map" not in read(
        tmp_path / "merged"
    )


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_template_the_stop_ids_and_both_rope_spellings_are_written(job, key, method, tmp_path):
    rope = {key: LLAMA3_ROPE | {"rope_type": "llama3"} | ({"rope_theta": 500.0} if key == "rope_parameters" else {})}
    base = write_model(tmp_path / "base", **rope, rope_theta=500.0, eos_token_id=1, pad_token_id=-1)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|turn|>{% endfor %}"
    (tmp_path / "t.jinja").write_text(template := template + "{% if add_generation_prompt %}assistant:{% endif %}")
    job.train(f"model.name={base}", f"data.chat_template={tmp_path / 't.jinja'}", f"train.method={method}")
    assert_is_what_was_trained(job, tmp_path / "merged")
    stops = [*map(minitune.load(base).tokenizer.id_of, ["<|turn|>", "</s>"])]
    for folder in [tmp_path / "merged", *job.output.glob("model")]:
        config = read(folder)
        assert read(folder, "generation_config.json")["eos_token_id"] == config["eos_token_id"] == stops
        assert (
            read(folder, "tokenizer_config.json")["chat_template"]
            == (folder / "chat_template.jinja").read_text()
            == template
        )
        assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 500 and config["pad_token_id"] is None
        assert config["rope_scaling"]["factor"] == config["rope_parameters"]["factor"] == 8


def test_a_template_that_training_did_not_use_is_not_exported(job, tmp_path):
    job.train("data.chat_template=none")
    merged = minitune.load(job.output).export(tmp_path / "merged")
    assert (
        "chat_template" not in read(merged, "tokenizer_config.json")
        and "no chat template" in (merged / "README.md").read_text()
    )


def test_nothing_is_overwritten_in_silence_and_the_base_never(job, tiny, tmp_path, command, monkeypatch):
    base = shutil.copytree(tiny, tmp_path / "models" / "base")
    job.train(f"model.name={base}")
    before, to = hashes(tmp_path), tmp_path / "merged-1.5"
    for folder in (base, base / "merged", base.parent, job.output, job.output / "adapter", job.data, tmp_path):
        assert "Choose another folder" in command("export", job.output, "--to", folder, "--overwrite", code=2).err
    with monkeypatch.context() as patch:
        patch.setattr(write, "SHARD_BYTES", 50_000)
        command("export", job.output, "--to", to)
    reference.load(to)
    assert "--overwrite" in command("export", job.output, "--to", to, code=2).err and len([*to.glob("model-*")]) > 2
    command("export", job.output, "--to", to, "--overwrite")
    assert [path.name for path in to.glob("model*")] == ["model.safetensors"] and before.items() <= hashes(
        tmp_path
    ).items()
    assert all((to / path.name).read_bytes() == path.read_bytes() for path in base.glob("tokenizer*"))
    assert str(tmp_path) not in (to / "README.md").read_text() and "by LoRA" in (to / "README.md").read_text()


def test_a_base_that_has_changed_is_refused(job, tmp_path, command):
    job.train(f"model.name={(base := write_model(tmp_path / 'base'))}")
    edit_config(base, rope_theta=5.0)
    assert "not those that" in command("export", job.output, "--to", tmp_path / "merged", code=2).err
    assert not [*tmp_path.glob("merged*")]


@pytest.mark.parametrize(
    ("variant", "setting", "warned"),
    [
        ("qwen3", "lora.also_train=lm_head", True),
        ("v2-lite", "lora.targets=kv_b_proj", True),
        ("qwen3", "lora.rank=2", False),
    ],
)
def test_what_vllm_cannot_serve_is_reported(job, variant, setting, warned, tmp_path, capsys):
    job.train(f"model.name={write_tokenizer(write_model(tmp_path / 'base', VARIANTS[variant]))}", setting)
    assert ("vLLM" in capsys.readouterr().err) == warned


@pytest.mark.slow
def test_a_merged_qlora_run_of_smollm2_scores_as_it_did_in_training(job, smol, tmp_path):
    data = [
        f"data.{key}={{path: {real(f'data/gsm8k-{name}.jsonl')}, limit: 24}}"
        for key, name in (("train", "train"), ("eval", "test"))
    ]
    job.train(
        f"model.name={smol}",
        QLORA,
        "model.dtype=auto",
        "lora.rank=16",
        "lora.alpha=32",
        "train.lr=5e-4",
        "train.steps=6",
        *data,
    )
    merged = reference.load(minitune.load(job.output).export(tmp_path / "merged"))
    with torch.no_grad():
        loss = reference.mean_loss(merged, job.examples(job.output / "config.yaml", "eval")).item()
    before, after = job.metrics("eval_loss")
    assert abs(loss - after) < 0.01 and before - after > 0.1


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_llama_2_with_its_own_end_of_turn_is_served_as_it_was_trained(job, method, tmp_path):
    base = write_model(tmp_path / "base", vocab_size=500)
    shutil.copytree(write_llama_2(tmp_path / "llama-2"), base, dirs_exist_ok=True, ignore=lambda *_: ["config.json"])
    template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}<stop>{% endfor %}"
    (base / "chat_template.jinja").write_text(template + "{% if add_generation_prompt %}[assistant]{% endif %}")
    job.train(f"model.name={base}", "model.add_tokens=<stop>", f"train.method={method}")
    (result,) = (folder for folder in (job.output / "adapter", job.output / "model") if folder.exists())
    (result / "tokenizer.model").unlink()  # the base still has it
    merged = minitune.load(job.output).export(tmp_path / "merged")
    assert (merged / "tokenizer.model").read_bytes() == (base / "tokenizer.model").read_bytes()

    chat = [{"role": "user", "content": ROWS[0]["question"]}, {"role": "assistant", "content": ROWS[0]["answer"]}]
    for folder in (result, merged):
        tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
        trained_on = job.examples(job.output / "config.yaml")[0].tokens.tolist()
        assert tokenizer.apply_chat_template(chat, return_dict=False) == trained_on and tokenizer.eos_token == "<stop>"
    assert read(merged, "generation_config.json")["eos_token_id"] == [500, 2]


def test_a_model_with_vocab_and_merges_alone_trains_and_exports(job, tmp_path):
    base = write_model(tmp_path / "base", VARIANTS["qwen3"])
    (base / "tokenizer.json").unlink()
    write_vocab_and_merges(base, chat_template=TEMPLATE, additional_special_tokens=["<|turn|>", "<|end|>"])
    job.train(f"model.name={base}")
    assert_is_what_was_trained(job, tmp_path / "merged")


@pytest.mark.parametrize(("in_config", "expected"), [({}, "absent"), ({"pad_token_id": 3}, 3)])
def test_each_config_keeps_its_padding_id(in_config, expected, tmp_path):
    base = write_model(tmp_path / "base", **in_config)
    (base / "generation_config.json").write_text('{"pad_token_id": 7}')
    merged = minitune.load(base).export(tmp_path / "merged")
    assert read(merged, "generation_config.json")["pad_token_id"] == 7
    assert read(merged).get("pad_token_id", "absent") == expected


@pytest.mark.parametrize(("value", "dtype"), [(float("nan"), "fp32"), (1e5, "fp16")])
def test_weights_that_are_not_finite_are_refused(value, dtype, tmp_path, command):
    path = write_model(tmp_path / "base") / "model.safetensors"
    save_file(load_file(path) | {"model.norm.weight": torch.full([48], value)}, path)
    said = command("export", path.parent, "--to", tmp_path / "merged", f"model.dtype={dtype}", code=2).err
    assert "model.norm.weight is not finite" in said and not [*tmp_path.glob("merged*")]
    assert ("Add model.dtype=fp32" in said) == (dtype == "fp16")


def test_a_full_fine_tune_is_not_saved_where_fp16_overflows(tmp_path):
    with pytest.raises(RunError, match="a is not finite in fp16"):
        write.write_files(
            tmp_path, *write.LazyTensors.of({"a": torch.tensor([1e5], requires_grad=True)}, torch.float16)
        )


@pytest.mark.parametrize("text", ["`a` <script>b</script> ``` *c*", "`\n---\nlicense: mit\n\n# <img src=x> \x1b[0m`"])
def test_what_users_wrote_stays_text_in_the_card(text, tmp_path):
    markdown = pytest.importorskip("markdown_it").MarkdownIt()
    base = write_tokenizer(write_model(tmp_path / text.replace("/", "")), eos_token=text)
    settings = [f"data.{key}={json.dumps(text)}" for key in ("system", "prompt", "response")]
    card = (minitune.load(base, *settings).export(tmp_path / "merged") / "README.md").read_text()
    _, front, body = card.split("---\n", 2)
    assert yaml.safe_load(front).keys() == {"library_name", "pipeline_tag"} and "\x1b" not in card

    parts = [part for block in markdown.parse(body) for part in block.children or []]
    spans = [part.content for part in parts if part.type == "code_inline"]
    assert {part.type for part in parts} == {"text", "code_inline"}
    assert spans == [repr(base.name)[1:-1]] * 2 + [repr(text)] * 2 + [spans[-2], repr(text)[1:-1]]
