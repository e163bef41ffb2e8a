"""DoRA and rsLoRA, against PEFT's."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

import minitune
from minitune import LoRA, Objective
from minitune.cli import main
from minitune.io.hub import ModelFiles
from minitune.layers.dora import gains
from minitune.training.objective import next_token_loss
from minitune.weights.checkpoint import Checkpoint
from minitune.weights.load import load_weights
from minitune.weights.save import save_adapter
from tests.support import EACH_KERNEL, FUSED, PLAIN, assert_all_close, distance, reference, slow_but
from tests.support.families import VARIANTS
from tests.support.tiny import all_logits, load_model, loss_and_gradients, meta_model, random_examples, write_model

KINDS = {"dora": {"dora": True}, "rslora": {"rslora": True}, "both": {"dora": True, "rslora": True}}
SGD = "train.optimizer=sgd", "train.lr=0.1", "train.max_grad_norm=null"
BOTH = "lora.dora=true", "lora.rslora=true", "model.quantize=nf4"


def trained_model(folder, backend=FUSED, **settings):
    """With gains that are far from 1."""
    model = load_model(folder, backend, **settings)
    for name, parameter in model.named_parameters():
        if name.endswith("magnitude_vector"):
            parameter.data *= 0.5 + torch.rand_like(parameter)
    return model


def in_peft(model, base, folder):
    folder.mkdir()
    save_adapter(model, ModelFiles(str(base)), folder)
    return reference.with_adapter(reference.base_of(model, base), folder)


def pefts_gradients(theirs, examples):
    found = reference.loss_and_gradients(theirs, examples)
    return {
        name.replace("lora_magnitude_vector.default.weight", "lora.magnitude_vector"): found[name] for name in found
    }


@pytest.mark.parametrize(
    ("kind", "method", "family", "backend"),
    [
        ("dora", "lora", "qwen3, tied, with biases", PLAIN),
        ("rslora", "qlora", "mistral", FUSED),
        ("both", "qlora", "falcon-rw with rope", FUSED),
        ("dora", "qlora", "falcon-7b", PLAIN),
    ],
    ids=str,
)
def test_the_loss_and_every_gradient_are_pefts(kind, method, family, backend, tmp_path):
    base, examples = write_model(tmp_path / "base", VARIANTS[family]), random_examples()
    model = trained_model(base, backend, method=method, **KINDS[kind])
    theirs = in_peft(model, base, tmp_path / "adapter")
    saved = theirs.peft_config["default"]
    assert (saved.lora_alpha, saved.use_rslora, saved.use_dora) == (12, kind != "dora", kind != "rslora")
    assert distance(all_logits(model, examples), reference.all_logits(theirs, examples)) < 1e-5
    assert_all_close(loss_and_gradients(model, examples), pefts_gradients(theirs, examples), 2e-5)


@pytest.mark.filterwarnings("ignore:.*minitune_edited")
@pytest.mark.parametrize("backend", [PLAIN, FUSED], ids=["plain", "fused"])
def test_dropout_reaches_what_it_does_in_peft(backend, tmp_path, monkeypatch):
    """Both drop every third column, since their random numbers cannot be made to agree."""

    def keep(x):
        return (torch.arange(x.shape[-1]) % 3 > 0).expand(x.shape)

    monkeypatch.setattr(LoRA, "keep_mask", lambda self, x: keep(x))
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, x: x * keep(x) / (1 - self.p))
    base, examples = write_model(tmp_path / "base", attention_bias=True, mlp_bias=True), random_examples()
    model = trained_model(base, backend, method="qlora", dora=True, dropout=0.25)
    theirs = in_peft(model, base, tmp_path / "adapter").train()
    assert_all_close(loss_and_gradients(model, examples), pefts_gradients(theirs, examples), 2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_starts_as_the_quantised_base_exactly(dtype, tiny):
    model = meta_model(tiny / "config.json", dtype=dtype, method="qlora", dora=True)
    load_weights(model, Checkpoint(ModelFiles(str(tiny))), torch.device("cpu"), seed=0)
    for linear in model.linears().values():
        lengths = reference.bitsandbytes_dequantize(linear.weight).to(dtype).double().norm(dim=1)
        assert linear.lora.magnitude_vector.dtype == torch.float32
        assert distance(linear.lora.magnitude_vector, lengths) < 1e-6
        assert (gains(linear.lora, linear.lora.magnitude_vector, linear.matrix(dtype)) == 1).all()


@pytest.mark.slow
@EACH_KERNEL
def test_through_the_kernels(backend, device, tiny):
    found = []
    for path, where in ((PLAIN, "cpu"), (backend, device)):
        model = load_model(tiny, path, where, method="qlora", dora=True)
        found.append(loss_and_gradients(model, random_examples((9, 5))))
    assert_all_close(*found, 2e-5)


def test_a_row_of_zeros_gives_no_nan(tiny):
    model = load_model(tiny, method="lora", dora=True)
    linear = next(iter(model.linears().values()))
    for parameter in (linear.weight, linear.lora.B, linear.lora.magnitude_vector):
        parameter.data[3] = 0
    assert all(x.isfinite().all() for x in loss_and_gradients(model, random_examples()).values())


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_no_dense_weight_is_kept_for_backward(dropout, tiny):
    model = load_model(tiny, method="qlora", dora=True, dropout=dropout)
    shapes = []

    def note(tensor):
        shapes.append(sorted(tensor.shape))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss_and_gradients(model, random_examples((170,)))
    assert shapes and not [x for x in model.linears().values() if sorted(x.weight.shape) in shapes]


@pytest.mark.parametrize("kind", slow_but(["rslora"], ["rslora", "both"]))
def test_experts_and_latent_attention(kind, job, tmp_path, capsys):
    """PEFT has no DoRA for routed experts, so there the judge is transformers, on the export."""
    base = write_model(tmp_path / "base", VARIANTS["v3"])
    job.train(f"model.name={base}", *(f"lora.{key}=true" for key in KINDS[kind]))
    assert ("must be merged" in capsys.readouterr().err) == (kind == "both")
    models = [reference.load(minitune.load(job.output).export(tmp_path / "merged"))]
    if kind == "rslora":
        models.append(reference.with_adapter(reference.load(base), job.output / "adapter"))
    for model in models:
        assert reference.mean_loss(model, job.examples()).item() == pytest.approx(
            job.metrics("eval_loss")[-1], rel=1e-5
        )


def test_a_run_resumes_bit_for_bit_and_is_used_as_it_was_trained(job, tmp_path):
    settings = *BOTH, "lora.dropout=0.1", "train.eval_every=1"
    expected = job.train(*settings, "train.recompute=none")
    losses = job.metrics("eval_loss")
    assert job.exit_code("--restart", *settings, "train.max_time=0.000001s", "train.recompute=all") == 0
    assert minitune.load(job.output).evaluate().loss == pytest.approx(losses[1], rel=1e-6)
    assert job.exit_code(*settings, "train.recompute=all") == 0
    assert_all_close(job.saved(), expected, 0)

    model = minitune.load(job.output)
    merged = model.export(tmp_path / "merged")
    found = model.evaluate(base=True).loss, reference.mean_loss(reference.load(merged), job.examples()).item()
    assert found == pytest.approx((losses[0], losses[-1]), rel=1e-5)
    assert model.generate("Hi", max_tokens=8) == minitune.load(merged, "model.dtype=fp32").generate("Hi", max_tokens=8)


def test_magnitudes_do_not_decay(job):
    decayed = job.train("lora.dora=true", "train.steps=1", "train.weight_decay=10")
    plain = job.train("lora.dora=true", "train.steps=1")
    same = {re.search("lora_[a-zA-Z]+", name)[0] for name in plain if torch.equal(plain[name], decayed[name])}
    assert "lora_magnitude" in same and "lora_A" not in same


def against_the_start(model, batch):
    with model.as_started():
        started, _ = next_token_loss(model, batch)
    with model.adapters_off():
        base, _ = next_token_loss(model, batch)
    return next_token_loss(model, batch)[0], {"started": started, "base": base}


@pytest.mark.slow
@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize("family", ["v3", "falcon-rw"])
def test_two_ranks_with_fsdp_agree_with_one(family, job, tmp_path):
    settings = f"model.name={write_model(tmp_path / 'base', VARIANTS[family])}", *BOTH, *SGD
    settings += ("train.lr=0.02",)  # each larger step multiplies the rounding of the one before
    expected = job.train(*settings)
    layout = "train.devices=2", "train.shard=all", "train.recompute=all"
    minitune.train(job.config, *settings, *layout, restart=True, objective=Objective(against_the_start))
    assert_all_close(load_file(job.output / "adapter" / "adapter_model.safetensors"), expected, 2e-5)
    assert job.metrics("started") == pytest.approx(job.metrics("base"), rel=1e-6)
    assert job.metrics("started")[-1] != pytest.approx(job.metrics("loss")[-1], rel=1e-4)


@pytest.mark.unhurried
def test_the_plan_traces_it(job, capsys):
    peaks = []
    for dora in ("false", "true"):
        assert main(["plan", "--config", str(job.config), "--json", "model.quantize=nf4", f"lora.dora={dora}"]) == 0
        peaks.append(json.loads(capsys.readouterr().out)["peak_bytes"])
    assert peaks[0] < peaks[1]


def test_an_edit_to_lora_that_dora_would_miss_is_refused(job, capsys, monkeypatch):
    forward = LoRA.forward
    monkeypatch.setattr(LoRA, "forward", lambda self, x: 2 * forward(self, x))
    assert "has no effect on DoRA" in job.refusal(capsys, "lora.dora=true")
