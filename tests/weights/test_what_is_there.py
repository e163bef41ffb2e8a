"""Folders whose files disagree with each other. The tensors decide."""

import shutil
from dataclasses import replace

import pytest
import torch

import minitune
from minitune.config.reader import read_config
from minitune.models.families import read_spec
from minitune.store.earlier import open_source
from minitune.store.migrate import Format1Model
from minitune.weights.source import ModelSource
from tests.support import assert_all_close, reference
from tests.support.checkpoints import edit, edit_config
from tests.support.families import FALCON, YARN
from tests.support.tiny import LLAMA, write_config, write_model
from tests.weights.test_adapter import peft_adapter

NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FP4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
MAPPING = "model.dtype=fp32", "data.prompt={question}", "data.response={answer}"


def loss_of(model, job):
    return pytest.approx(reference.mean_loss(model, job.examples()).item(), rel=1e-5)


def old_source(job, *settings):
    config = read_config(job.config, settings)
    return open_source(replace(config, model=Format1Model(**vars(config.model))))


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.mark.parametrize(
    ("claim", "setting", "method"),
    [
        (NF4, "model.quantize=nf4", "QLoRA"),
        (NF4, "model.quantize=auto", "LoRA"),
        (NF4, "train.method=full", "Full fine-tuning"),
        (FP4, "model.quantize=none", "LoRA"),
        (FP8, "model.quantize=nf4", "QLoRA"),
    ],
)
def test_dense_weights_train_as_if_their_config_did_not_say_quantised(claim, setting, method, job, copy, capsys):
    expected = job.train(setting)
    edit_config(copy, quantization_config=claim)
    capsys.readouterr()
    assert_all_close(job.train(f"model.name={copy}", setting), expected, 0)
    said = capsys.readouterr().err
    assert f"\n{method} of" in said and "the weights are dense" in said and "is stored in" not in said
    merged = minitune.load(job.output).export(job.folder / "merged")
    assert job.metrics("eval_loss")[-1] == loss_of(reference.load(merged), job)


def test_an_old_run_on_such_weights_stays_dense(job, copy):
    edit_config(copy, quantization_config=NF4)
    assert old_source(job, f"model.name={copy}", "model.quantize=nf4").method == "LoRA"
    assert old_source(job, "model.quantize=nf4").method == "QLoRA"


def test_on_the_hub_the_files_header_tells(job, hub):
    edit_config(hub.folder, quantization_config=NF4)
    source = ModelSource(read_config(job.config, ["model.name=owner/tiny"]))
    assert source.method == "LoRA" and not (source.files.folder / "model.safetensors").exists()


def test_if_the_header_cannot_be_read_the_run_does_not_go_on_as_qlora(job, hub, monkeypatch, capsys):
    edit_config(hub.folder, quantization_config=NF4)
    monkeypatch.setattr("minitune.weights.storage._names_in_header", lambda files: None)
    assert "Run the same command again" in job.refusal(capsys, "model.name=owner/tiny")
    assert job.exit_code("model.name=owner/tiny") == 0 and "\nLoRA of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "embedding"), [(LLAMA, "model.embed_tokens.weight"), (FALCON, "transformer.word_embeddings.weight")]
)
def test_a_tied_matrix_may_be_stored_as_the_head(config, embedding, job, tmp_path):
    base = write_model(tmp_path / "base", config, tie_word_embeddings=True)
    edit(base, lambda tensors: tensors.update({"lm_head.weight": tensors.pop(embedding)}))
    job.train(f"model.name={base}")
    merged = minitune.load(job.output).export(tmp_path / "merged")
    assert job.metrics("eval_loss") == [loss_of(reference.load(folder), job) for folder in (base, merged)]


@pytest.fixture
def both(copy, tiny, tmp_path):
    """The adapter names a base that is not there, so only the weights beside it can serve."""
    peft_adapter(tiny, copy, r=2)
    edit_config(copy, "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    return copy


def test_an_adapter_beside_the_weights_goes_on_top_as_in_transformers(both, job, tiny, tmp_path, capsys):
    expected = loss_of(pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(both), job)
    model = minitune.load(both, *MAPPING)
    assert model.evaluate(job.data).loss == expected
    assert model.evaluate(job.data, base=True).loss == loss_of(reference.load(tiny), job) != expected
    merged = reference.load(model.export(tmp_path / "merged"))
    assert reference.mean_loss(merged, job.examples()).item() == expected

    capsys.readouterr()
    job.train(f"model.name={both}")
    said = capsys.readouterr().err
    assert "The adapter goes on top" in said and "lora.rank does not apply" in said
    run = minitune.load(job.output)
    assert job.metrics("eval_loss")[0] == expected and run.evaluate(start=True).loss == expected
    assert run.evaluate().loss == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-6)


def test_where_that_adapter_is_not_used_it_is_reported(both, job, tiny, tmp_path, hub, capsys):
    peft_adapter(tiny, tmp_path / "other")
    other = ModelSource(read_config(job.config, [f"model.name={both}", f"model.adapter={tmp_path / 'other'}"]))
    assert other.adapter.files.folder.name == "other" and "takes its place" in capsys.readouterr().err
    assert old_source(job, f"model.name={both}").adapter is None
    assert "does not use the adapter" in capsys.readouterr().err
    assert ModelSource(read_config(job.config, [f"model.name={both}", "train.method=full"])).adapter is None
    assert "does not use the adapter" in capsys.readouterr().err
    peft_adapter(tiny, hub.folder)
    assert ModelSource(read_config(job.config, ["model.name=owner/tiny"])).adapter is None
    assert "set model.adapter=owner/tiny" in capsys.readouterr().err


def test_an_adapter_beside_a_config_with_no_weights_is_an_adapter(job, tiny, copy):
    theirs = peft_adapter(tiny, copy)
    (copy / "model.safetensors").unlink()
    assert minitune.load(copy, *MAPPING).evaluate(job.data).loss == loss_of(theirs, job)


def test_yarns_attn_factor_is_passed_over_as_in_transformers_and_said(tmp_path, capsys):
    plain = read_spec(write_config(tmp_path, LLAMA | {"rope_scaling": YARN}))
    assert not capsys.readouterr().err
    spec = read_spec(write_config(tmp_path, LLAMA | {"rope_scaling": YARN | {"attn_factor": 0.878}}))
    assert "attn_factor is not applied. transformers ignores it" in capsys.readouterr().err
    assert torch.equal(*(x.rotary.tables(torch.arange(9))[0] for x in (spec, plain)))
