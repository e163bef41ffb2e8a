"""The command: its types, its file, and its check of its own work."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import minitune
from minitune.export.gguf import export, writer
from minitune.export.gguf.architectures import llama
from minitune.export.gguf.llama_cpp import serving
from minitune.export.gguf.streamed import log_probabilities
from minitune.export.merge import Merger
from tests.support import ROOT, newer
from tests.support.jobs import Job
from tests.support.llama_cpp import MODELS, assert_same_probabilities, needs_llama_cpp, write_calm_model
from tests.support.tiny import TEMPLATE, all_logits, random_examples, write_model, write_tokenizer


@pytest.fixture
def file(tmp_path):
    return tmp_path / "out" / "model.gguf"


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The PATH has nothing but the scripts that a test puts there."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))

    def add(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return add


def left_beside(file):
    return sorted(path.name for path in file.parent.glob("*"))


def divergences(said):
    return {kind: float(kl) for kind, kl in re.findall(r"(\w+) in llama.cpp, .* divergence of ([\d.]+)", said)}


@pytest.mark.parametrize(("kind", "error"), [("f32", 0), ("F16", 2**-11), ("bf16", 2**-8), (None, 2**-7)])
def test_each_type_that_needs_no_llama_cpp(kind, error, tmp_path, file, command, programs):
    folder = write_model(tmp_path / "model", hidden_size=96)  # the MLP's 88 are no whole blocks
    printed = command("export", folder, "--to", file, *(["--type", kind] if kind else []))
    assert printed.out == f"Saved {file}\n" and "will not be checked" in printed.err
    assert left_beside(file) == ["Modelfile", "model.gguf"] and str(tmp_path).encode() not in file.read_bytes()

    stored, found = load_file(folder / "model.safetensors"), {t.name: t for t in gguf.GGUFReader(file).tensors}
    wanted = (kind or "q8_0").upper()
    for theirs, ours, its_type in [
        ("ffn_up", "mlp.up_proj", wanted),
        ("ffn_down", "mlp.down_proj", wanted if kind else "F16"),
        ("attn_norm", "input_layernorm", "F32"),
    ]:
        tensor, original = found[f"blk.1.{theirs}.weight"], stored[f"model.layers.1.{ours}.weight"].numpy()
        assert tensor.tensor_type.name == its_type
        assert abs(gguf.dequantize(tensor.data, tensor.tensor_type) - original).max() <= error * abs(original).max()


@needs_llama_cpp
@pytest.mark.parametrize(
    "setting",
    [
        "model.quantize=nf4",
        *(pytest.param(one, marks=pytest.mark.slow) for one in ("lora.dora=true", "train.method=full")),
    ],
)
def test_a_run_predicts_in_llama_cpp_what_it_learned_and_the_check_says_so(setting, job, file, command):
    job.train(setting, "data.system=Count.")
    said = command("export", job.output, "--to", file, "--type", "f32").err
    assert divergences(said) == {"f32": 0} and "on 4 of the run's examples" in said
    assert "the same ids as training" in said and "warning" not in said
    assert_same_probabilities(job.output, file)


@needs_llama_cpp
def test_a_k_quant_is_made_by_llama_quantize_and_its_cost_is_reported(tmp_path, file, command):
    folder = write_model(tmp_path / "model", hidden_size=256, intermediate_size=256, num_attention_heads=4)
    found = divergences(command("export", folder, "--to", file, "--type", "q4_k_m").err)
    assert found["f16"] < 1e-4 < 1e-3 < found["q4_k_m"] < 1
    assert "Q4_K" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert left_beside(file) == ["Modelfile", "model.gguf"]


@needs_llama_cpp
def test_the_check_catches_a_wrong_table_and_saves_nothing(tiny, file, command, monkeypatch):
    monkeypatch.setattr(llama, "paired_rows", lambda heads, head_dim: torch.arange(heads * head_dim))
    assert "nothing was saved" in command("export", tiny, "--to", file, "--type", "f16", code=1).err
    assert left_beside(file) == []
    assert "warning: that is enough to change some answers" in command("export", tiny, "--to", file).err


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["q8_0", "bf16"])
@pytest.mark.parametrize("factor", [-3, math.nan])
def test_a_file_that_is_another_model_replaces_nothing(kind, factor, tiny, file, command, monkeypatch):
    command("export", tiny, "--to", file, "--no-check")
    before, bytes_of = file.read_bytes(), writer._bytes_of

    def spoilt(tensor, kind):
        data = bytes_of(tensor, kind)
        return (factor * data.view(np.float32)).view(np.uint8) if tensor.name == "output_norm.weight" else data

    monkeypatch.setattr(writer, "_bytes_of", spoilt)
    assert "nothing was saved" in command("export", tiny, "--to", file, "--overwrite", "--type", kind, code=1).err
    assert file.read_bytes() == before and left_beside(file) == ["Modelfile", "model.gguf"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_during_the_check_leaves_no_server_and_no_file(number, tiny, file, command, programs, tmp_path):
    sleep = shutil.which("sleep", path=os.defpath)
    programs("llama-server", f"echo $$ > {tmp_path}/pid; {sleep} 0.2; kill -{number.value} $PPID; exec {sleep} 30")
    previous = signal.signal(number, lambda *_: pytest.fail("the signal would have ended the process"))
    try:
        command("export", tiny, "--to", file, code=128 + number)
    finally:
        signal.signal(number, previous)
    assert left_beside(file) == []
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


@needs_llama_cpp
def test_the_check_catches_other_ids_and_a_missed_stop(tiny, file, command, monkeypatch):
    write = export.write_gguf

    def spoilt(path, architecture, settings, *rest):
        wrong = {"tokenizer.ggml.merges": ["x y"], "tokenizer.ggml.eot_token_id": 5}
        write(path, architecture, settings | wrong, *rest)

    monkeypatch.setattr(export, "write_gguf", spoilt)
    monkeypatch.setattr(
        "minitune.weights.source.stop_ids", lambda tokenizer, *_: [tokenizer.eos, tokenizer.id_of("<|turn|>")]
    )
    said = command("export", tiny, "--to", file).err
    assert "warning: a made-up chat: llama.cpp's token ids are not training's" in said
    assert "does not stop at ['<|turn|>']" in said


@needs_llama_cpp
def test_a_run_whose_data_is_gone_is_checked_on_a_made_up_text(job, file, command):
    job.train("data.chat_template=none")
    job.data.unlink()
    said = command("export", job.output, "--to", file).err
    assert "examples cannot be read" in said and "on a made-up text" in said and "warning" not in said


@needs_llama_cpp
def test_a_template_that_the_check_cannot_use_leaves_the_rest_of_it(tmp_path, file, command):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('no system turn') }}{% endif %}" + TEMPLATE
    folder = write_tokenizer(write_model(tmp_path / "model"), chat_template=template)
    said = command("export", folder, "data.system=Count.", "--to", file, "--type", "f32").err
    assert "template takes no chat as plain" in said and divergences(said) == {"f32": 0}


def test_a_llama_cpp_that_cannot_run_the_file_is_reported_and_costs_nothing(tiny, file, command, programs):
    programs("llama-server", "echo loading; echo 'error: unknown model architecture'; echo bye; exit 1")
    said = command("export", tiny, "--to", file).err
    assert "NOT checked" in said and "(error: unknown model architecture)" in said and file.exists()
    assert "The old file stays" in command("export", tiny, "--to", file, "--overwrite", code=1).err
    assert "checked" not in command("export", tiny, "--to", file, "--overwrite", "--no-check").err


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4", "deepseek2", "falcon"])
def test_the_checks_own_side_is_the_model(name, tmp_path):
    model = minitune.load(write_calm_model(tmp_path / "model", MODELS[name]), "model.dtype=fp32", "train.device=cpu")
    examples = random_examples()
    wanted = torch.from_numpy(np.concatenate([example.supervised[1:] for example in examples]))
    found = log_probabilities(Merger(model.origin.source, torch.float32, True), examples)
    expected = all_logits(model.stages.trainer("tuned").model, examples)[wanted].log_softmax(dim=1)
    torch.testing.assert_close(torch.cat(found), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--type", "q4_k_m"], "needs llama-quantize, which was not found. Install llama.cpp"),
        (["--type", "q4km"], "--type is q4km. Choose from: f32, f16, bf16, q8_0, q2_k"),
        (["--type", "q4_k_m", "--adapter"], "not for an adapter"),
        (["--type", "f16", "--to", "folder"], "Name a file that ends in .gguf"),
        (["--to", "a\nFROM b.gguf"], "no quote or control character"),
        (["--to", "model/config.json/a.gguf"], "config.json is not a folder"),
    ],
)
def test_a_mistake_is_refused_before_any_weight_is_read(
    arguments, said, tiny, tmp_path, command, programs, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    assert said in command("export", "model", "--to", "model.gguf", *arguments, code=2).err
    assert sorted(os.listdir()) == ["bin", "model"]


def test_without_the_gguf_package_it_says_what_to_install(tiny, file, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install gguf" in command("export", tiny, "--to", file, code=2).err


@pytest.mark.parametrize("fault", ["disk", "ctrl-c", "llama-quantize", "lock"])
def test_an_old_file_stays_until_the_new_one_is_whole(fault, tiny, file, command, programs, monkeypatch):
    command("export", tiny, "--to", file)
    before = file.read_bytes()
    assert "--overwrite" in command("export", tiny, "--to", file, code=2).err

    def fail(*_):
        raise OSError(28, "No space left on device") if fault == "disk" else KeyboardInterrupt

    programs("llama-quantize", "echo half > \"$2\"; echo 'failed to quantize: no room'; exit 1")
    if fault in ("disk", "ctrl-c"):
        monkeypatch.setattr(writer, "_bytes_of", fail)
    code, said = {"disk": (1, "Free some"), "ctrl-c": (130, ""), "lock": (2, "another process")}.get(
        fault, (1, "no room")
    )
    with FileLock((file.with_name("model.gguf.minitune.partial") if fault == "lock" else file.parents[1]) / "lock"):
        assert said in command("export", tiny, "--to", file, "--overwrite", "--type", "q6_k", code=code).err
    assert file.read_bytes() == before and (fault == "lock" or left_beside(file) == ["Modelfile", "model.gguf"])


def test_a_weight_too_large_for_the_type_is_refused(tmp_path, file, command, programs):
    folder = write_model(tmp_path / "model")
    newer.rewrite(folder, lambda tensors: tensors | {"lm_head.weight": 1e6 * tensors["lm_head.weight"]})
    assert "Pass --type bf16" in command("export", folder, "--to", file, "--type", "f16", code=2).err
    assert left_beside(file) == []


def test_a_folder_that_is_called_gguf_is_still_a_folder(tiny, file, command):
    file.mkdir(parents=True)
    command("export", tiny, "--to", file)
    assert (file / "model.safetensors").exists()
    assert "is a folder" in command("export", tiny, "--to", file, "--type", "f16", "--overwrite", code=2).err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_number_of_layers(tmp_path):
    """With llama.cpp installed, that includes the check's pass through our own model."""
    script = "import sys, minitune; minitune.load(sys.argv[1]).export(sys.argv[1] + '.gguf'); "
    script += "print(next(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"
    peaks = {}
    for layers in (2, 40):
        sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": layers}
        folder = write_model(tmp_path / str(layers), **sizes)
        peaks[layers] = 1024 * int(subprocess.check_output([sys.executable, "-c", script, folder]))
    assert peaks[40] - peaks[2] < 0.1 * (folder / "model.safetensors").stat().st_size


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "kto", "grpo"])
def test_each_objectives_examples_serve_the_check(objective, tiny, tmp_path, file, command):
    job = Job(tiny, tmp_path)
    rows = [{"prompt": f"Is it {i}?", "completion": "Yes.", "label": i % 2 == 0} for i in range(8)]
    if objective != "kto":
        rows = [{"prompt": row["prompt"], "chosen": "Yes.", "rejected": "No."} for row in rows]
    settings = ["data.prompt=null", "data.response=null", "data.eval=null", f"train.objective={objective}"]
    rewards = {"rewards": [lambda completions, **_: list(map(len, completions))]} if objective == "grpo" else {}
    if rewards:
        rows, settings = [{"prompt": row["prompt"]} for row in rows], [*settings, "grpo.max_tokens=4"]
    minitune.train(job.config, *settings, data=rows, **rewards)
    said = command("export", job.output, "--to", file, "--type", "f32").err
    assert divergences(said) == {"f32": 0} and "on 4 of the run's examples" in said and "warning" not in said


@needs_llama_cpp
@pytest.mark.slow
def test_the_quickstarts_files_write_right_tickets_in_llama_cpp_and_stop(smol, tmp_path):
    run = minitune.train("quickstart", "train.eval_every=null", "train.samples=0", f"output={tmp_path / 'run'}")
    rows = [json.loads(line) for line in (ROOT / "configs/quickstart/eval.jsonl").read_text().splitlines()]
    for kind in ("q8_0", "q4_k_m"):
        right = 0
        with serving(minitune.load(run).export(tmp_path / f"{kind}.gguf", type=kind), 256) as server:
            for row in rows:
                chat = [("system", "Write the kitchen ticket."), ("user", row["order"])]
                messages = [{"role": role, "content": content} for role, content in chat]
                (choice,) = server.ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=40)[
                    "choices"
                ]
                assert choice["finish_reason"] == "stop"
                right += choice["message"]["content"] == row["ticket"]
        print(kind, right, "of", len(rows))
        assert right >= 0.9 * len(rows)
