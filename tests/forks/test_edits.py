"""An edit to a reference takes effect, whether it is typed into the file or assigned, and so does a hook."""

import functools
import inspect
import json
import re
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn

import minitune
from minitune.checks.edits import edits_in_model
from minitune.checks.patches import find_patches
from minitune.cli import main
from minitune.layers import linear, lora
from minitune.ops import attention, loss, nf4, rmsnorm, rope, swiglu
from minitune.ops.edits import REFERENCES, checksum_of, edited_ops
from tests.support import ROOT, assert_all_close, reference, slow_but
from tests.support.jobs import ROWS
from tests.support.steps import take_step
from tests.support.tiny import write_model

LORA_OUTPUT = "self.scale * F.linear(low, self.B.to(x.dtype))"
# What is edited, the text before and after, the op that must fall back, and whether the trained model is another.
EDITS = {
    "lora, slightly": (lora.LoRA.forward, "self.scale *", "1.001 * self.scale *", "lora", True),
    "lora, a clamp": (lora.LoRA.forward, LORA_OUTPUT, f"({LORA_OUTPUT}).clamp(-500, 500)", "lora", True),
    "lora, its gradient": (lora.LoRA.forward, "self.A.to", "(2 * self.A - self.A.detach()).to", "lora", False),
    "lora, in training": (lora.LoRA.forward, "self.scale *", "(1 + self.training) * self.scale *", "lora", False),
    "lora, above rank 4": (lora.LoRA.forward, "F.linear(low,", "F.linear(low * (1 + (len(self.A) > 4)),", "lora", True),
    "lora, its scale": (lora.LoRA.__init__, "alpha / rank", "alpha / rank**0.5", "lora", True),
    "linear, its matrix": (
        linear.Linear.matrix,
        "self.weight.to(dtype)",
        "1.01 * self.weight.to(dtype)",
        "linear",
        True,
    ),
    "linear": (linear.Linear.forward, "return y", "return 1.01 * y", "linear", True),
    "linear, its adapter": (linear.Linear.forward, "y + self", "y + 2 * self", "linear", True),
    "nf4": (nf4.dequantize, "* scales", "* scales * 1.01", "nf4", True),
    "rmsnorm": (rmsnorm.rmsnorm, "+ eps", "+ 3000 * eps", "rmsnorm", True),
    "rmsnorm, its layer": (rmsnorm.RMSNorm.forward, "self.weight,", "1 + self.weight,", "rmsnorm", True),
    "rope": (rope.rope, "a * cos - b * sin", "a * cos + b * sin", "rope", True),
    "swiglu": (swiglu.swiglu, "F.silu", "F.gelu", "swiglu", True),
    "attention": (attention.reference_attention, "= scale *", "= 1.01 * scale *", "attention", True),
    "attention, a log line": (
        attention.reference_attention,
        "    outputs = []",
        "    outputs = []; str(q.shape)",
        "attention",
        False,
    ),
    "loss": (loss.reference_token_losses, '"none"', '"none", label_smoothing=0.1', "cross_entropy", False),
}


def edit(monkeypatch, function, before, after):
    """As if it were typed into the file: the function keeps its name and its place."""
    source, names = textwrap.dedent(inspect.getsource(function)), {}
    assert before in source
    source = source[source.index("def ") :].replace(before, after)
    if function.__closure__:  # `super()` needs a class around it
        source = f"class Around:\n{textwrap.indent(source, '    ')}"
    exec(source, function.__globals__, names)
    edited = vars(names["Around"]) if function.__closure__ else names
    monkeypatch.setattr(function, "__code__", edited[function.__name__].__code__)


def test_every_checksum_is_that_of_the_code_as_it_stands():
    """If this fails, change the fused form to match the reference, and then put in the checksum that is shown."""
    stale = [
        one.find(one.module) for references in REFERENCES.values() for one in references if not one.matches_checksum
    ]
    assert {function.__qualname__: checksum_of(function) for function in stale} == {}
    assert not edited_ops() and not find_patches()


def test_a_checksum_is_of_the_code_and_not_of_its_comments_or_layout():
    def stock(x, eps=1):
        return x + eps

    def reworded(x, eps=1):
        """A docstring."""
        return (x) + eps  # a comment

    def with_another_default(x, eps=2):
        return x + eps

    def with_a_print(x, eps=1):
        print(x)
        return x + eps

    assert checksum_of(stock) == checksum_of(reworded)
    assert checksum_of(stock) not in (checksum_of(with_another_default), checksum_of(with_a_print))


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_found_and_recorded_only_if_it_changes_the_model(name, monkeypatch):
    function, before, after, op, changes_the_model = EDITS[name]
    edit(monkeypatch, function, before, after)
    assert (edited_ops(), edits_in_model()) == ([op], [op] if changes_the_model else [])


def test_an_edit_that_changes_no_number_is_never_recorded_in_any_mode(monkeypatch):
    for references in REFERENCES.values():
        for one in references:
            function = one.find(one.module)
            monkeypatch.setattr(function, "__code__", function.__code__.replace())
    state, precision = torch.get_rng_state(), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            assert edited_ops() == sorted(REFERENCES) and not edits_in_model()
    finally:
        torch.set_float32_matmul_precision(precision)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_log_line_in_attention_sees_the_real_data_and_the_run_opens_without_it(job, tmp_path, monkeypatch):
    expected, seen = job.train("train.optimizer=sgd"), []
    with monkeypatch.context() as patch:
        patch.setattr(attention, "seen", seen, raising=False)
        edit(patch, attention.reference_attention, "    outputs = []", "    outputs = []; seen.append(len(k))")
        assert_all_close(job.train("train.optimizer=sgd", "data.eval=null", "train.micro_tokens=4096"), expected, 1e-5)
    assert seen[:6] == [n for n in job.metrics("computed_tokens") for _ in range(2)]
    assert minitune.load(job.output).export(tmp_path / "merged").exists()


HOOKED = ["model.layers.0.mlp.up_proj", "model.layers.1.self_attn.k_proj.lora", "lm_head", "model.norm"]


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("name", HOOKED)
def test_a_hook_runs_in_training_scoring_and_sampling(job, name, tied, tmp_path):
    """It doubles the module's output. The reference code, which calls every module, says what that should give."""
    base = write_model(tmp_path / "base", tie_word_embeddings=tied)
    found = []
    for kernels in ("auto", "plain"):
        trainer = minitune.Trainer(
            job.config, f"model.name={base}", "model.quantize=nf4", f"train.kernels={kernels}", "train.optimizer=sgd"
        )
        examples, prompts = trainer.encode(ROWS), trainer.encode(ROWS[:2], prompts=True)
        take_step(trainer, examples, lr=1.0)  # so that the adapters have an output
        before = trainer.evaluate(examples)["loss"]
        with trainer.model.get_submodule(name).register_forward_hook(lambda module, inputs, output: 2 * output):
            sampled = [group.columns["log_probability"] for group in trainer.sample(prompts, n=2, max_tokens=3)]
            scores = trainer.log_probabilities(examples)
            step = take_step(trainer, examples, lr=0.0)
        assert abs(step["loss"] - before) > 1e-3 and trainer.evaluate(examples)["loss"] == before
        found.append({"sampled": sampled, "scores": scores, "step": [step["loss"], step["grad_norm"]]})
    assert_all_close(*({key: torch.tensor(values) for key, values in one.items()} for one in found), 1e-5)


def test_backward_hooks_hooks_on_every_module_and_late_assignments_run_too(job, monkeypatch):
    trainer, seen = minitune.Trainer(job.config), []
    examples = trainer.encode(ROWS[:2])
    with trainer.model.blocks[1].mlp.up_proj.register_full_backward_hook(lambda *_: seen.append("backward")):
        trainer.forward_backward(examples)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module).__name__)):
        trainer.forward_backward(examples)
    forward = lora.LoRA.forward
    monkeypatch.setattr(lora.LoRA, "forward", lambda self, x: seen.append("assigned") or forward(self, x))
    trainer.forward_backward(examples)
    assert [seen.count(name) for name in ("backward", "Linear", "LoRA", "Head", "assigned")] == [1, 14, 14, 1, 14]


@pytest.mark.parametrize("name", slow_but(["lora, slightly", "linear", "rmsnorm", "loss"], EDITS))
def test_an_edit_runs_in_training_and_in_eval(name, job, monkeypatch, capsys):
    function, before, after, op, _ = EDITS[name]
    settings = "train.optimizer=sgd", "train.lr=0.1", "train.steps=2", "lora.rank=6"
    settings += ("model.quantize=none" if "matrix" in name else "model.quantize=nf4",)
    usual = job.train(*settings)
    edit(monkeypatch, function, before, after)

    expected = job.train(*settings, "train.kernels=plain")
    capsys.readouterr()
    assert_all_close(job.train(*settings), expected, 1e-5)
    assert f"The reference code of {op} has been edited" in capsys.readouterr().err
    assert (
        name.endswith(("clamp", "log line"))
        or max((expected[key] - usual[key]).norm() / usual[key].norm() for key in usual) > 1e-4
    )
    assert minitune.load(job.output).evaluate().loss == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-5)


@pytest.mark.slow
def test_an_edit_typed_into_a_copy_of_the_package(job, tiny, tmp_path):
    """Twice the adapter's output is what twice `lora.alpha` gives."""
    expected = job.train("lora.alpha=16")
    answer = minitune.load(job.output).generate("Hello", max_tokens=8)
    shutil.copytree(ROOT / "minitune", tmp_path / "fork" / "minitune")
    path = tmp_path / "fork" / "minitune" / "layers" / "lora.py"
    path.write_text(path.read_text().replace(LORA_OUTPUT, f"2 * {LORA_OUTPUT}"))
    script = (
        f"import json, minitune; model = minitune.load(minitune.train({str(job.config)!r}, restart=True))\n"
        "model.export('merged'); print(json.dumps(model.generate('Hello', max_tokens=8)))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "fork", capture_output=True, text=True)
    assert done.returncode == 0 and "plain lora" in done.stderr, done.stderr
    assert_all_close(job.saved(), expected, 1e-3)
    assert json.loads(done.stdout.splitlines()[-1]) == answer
    merged = reference.mean_loss(reference.load(tmp_path / "fork" / "merged"), job.examples())
    assert merged.item() == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-5)


def test_a_patch_that_no_trial_would_show_runs_all_the_same(job, monkeypatch):
    original = lora.LoRA.forward
    monkeypatch.setattr(lora.LoRA, "forward", lambda self, x: original(self, x) * (len(self.B) != 88))
    moved = {name.split(".")[-3] for name, x in job.train().items() if "lora_B" in name and x.any()}
    assert moved == {"q_proj", "k_proj", "v_proj", "o_proj", "down_proj"}


def test_so_does_a_patch_to_the_norm(job, monkeypatch):
    original, callers = rmsnorm.RMSNorm.forward, set()
    monkeypatch.setattr(rmsnorm.RMSNorm, "forward", lambda self, x: callers.add(self) or original(self, x))
    job.train("train.steps=1")
    assert len([caller for caller in callers if len(caller.weight) == 48]) == 2 * 2 + 1


def with_gain(self, x, power):
    return getattr(self, "gain", 1) ** power * (x @ self.A.T @ self.B.T)


def test_a_replacement_that_importers_would_not_see_is_refused(job, monkeypatch, capsys):
    monkeypatch.setattr(swiglu, "swiglu", lambda gate, up, backend: up)
    assert re.search(r"no effect where it was imported before: .*minitune\.models\.block\.swiglu", job.refusal(capsys))


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.slow
def test_an_adapters_own_state_is_seeded_alike_on_every_rank_and_survives_a_stop(job, monkeypatch):
    init, forward = lora.LoRA.__init__, lora.LoRA.forward

    def with_state(self, inputs, outputs, *rest):
        init(self, inputs, outputs, *rest)
        self.gain = nn.Parameter(torch.randn(outputs))
        self.register_buffer("passes", torch.ones(()))

    def counting(self, x):
        self.passes += self.training
        return forward(self, x) * self.gain * self.passes.clone()

    monkeypatch.setattr(lora.LoRA, "__init__", with_state)
    monkeypatch.setattr(lora.LoRA, "forward", counting)
    settings = "train.optimizer=sgd", "train.eval_every=1", "train.micro_tokens=1024"
    expected = job.train(*settings)
    torch.manual_seed(99)
    assert job.exit_code(*settings, "--restart", "train.max_time=0.000001s") == 0
    assert minitune.load(job.output).evaluate().loss == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-5)
    assert job.exit_code(*settings) == 0
    assert_all_close(job.saved(), expected, 0)
    assert_all_close(job.train(*settings, "train.devices=2"), expected, 1e-4)


@pytest.mark.usefixtures("quick_ranks")
def test_patches_reach_every_rank_even_under_our_names(job, monkeypatch):
    original = rmsnorm.RMSNorm.forward

    @functools.wraps(original)
    def doubled(self, x):
        return 2 * original(self, x)

    usual = job.train("train.optimizer=sgd")
    monkeypatch.setattr(rmsnorm.RMSNorm, "forward", doubled)
    monkeypatch.setattr(lora.LoRA, "gain", 3.0, raising=False)
    monkeypatch.setattr(lora.LoRA, "forward", functools.partialmethod(with_gain, power=2))
    monkeypatch.setattr("minitune.models.block.swiglu", lambda gate, up, backend: gate.relu() * up)
    expected = job.train("train.optimizer=sgd")
    assert_all_close(job.train("train.optimizer=sgd", "train.devices=2"), expected, 1e-4)
    assert not any(torch.allclose(expected[name], usual[name]) for name in usual if "lora_B" in name)


def test_a_new_parameter_is_trained_saved_and_merged(job, monkeypatch, tmp_path):
    init, forward = lora.LoRA.__init__, lora.LoRA.forward

    def with_gain(self, inputs, outputs, *rest):
        init(self, inputs, outputs, *rest)
        self.gain = nn.Parameter(torch.ones(outputs))

    monkeypatch.setattr(lora.LoRA, "__init__", with_gain)
    monkeypatch.setattr(lora.LoRA, "forward", lambda self, x: forward(self, x) * self.gain)
    gains = [x for name, x in job.train().items() if name.endswith("lora_gain")]
    assert len(gains) == 14 and all((gain != 1).any() for gain in gains)
    model, expected = minitune.load(job.output), job.metrics("eval_loss")[-1]
    merged = reference.mean_loss(reference.load(model.export(tmp_path / "merged")), job.examples()).item()
    assert [model.evaluate().loss, merged] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.parametrize(
    ("function", "before", "after", "message"),
    [
        (lora.LoRA.forward, "F.linear(low,", "F.linear(low.tanh(),", "no longer linear"),
        (lora.LoRA.forward, "F.linear(low,", "F.linear(low + 0.01,", "no longer linear"),
        (swiglu.swiglu, "F.silu", "F.gelu", "swiglu has been edited, and an export holds only weights"),
    ],
)
def test_what_no_weights_can_express_is_not_exported(job, function, before, after, message, monkeypatch, tmp_path):
    edit(monkeypatch, function, before, after)
    job.train()
    with pytest.raises(minitune.UserError, match=message):
        minitune.load(job.output).export(tmp_path / "merged")
    assert not list(tmp_path.glob("merged*"))


@pytest.mark.parametrize("debug", ["false", "true"])
def test_without_its_edit_a_run_is_neither_used_nor_resumed(job, debug, monkeypatch, capsys, tmp_path):
    with monkeypatch.context() as patch:
        edit(patch, lora.LoRA.forward, "F.linear(low,", "F.linear(low.tanh(),")
        expected = job.train(f"train.debug={debug}")
    for command in (["eval", job.output], ["export", job.output / "adapter", "--to", tmp_path / "merged"]):
        assert main(list(map(str, command))) == 2 and "trained with an edited lora" in capsys.readouterr().err
    assert "began with other code for lora" in job.refusal(capsys, "train.steps=4")
    assert_all_close(job.saved(), expected, 0)


def test_fp8_refuses_an_edited_linear_and_keeps_an_edited_lora(job, monkeypatch, capsys):
    edit(monkeypatch, lora.LoRA.forward, "self.scale *", "0 *")
    assert not any(x.any() for name, x in job.train("model.fp8=true").items() if "lora_B" in name)
    edit(monkeypatch, linear.Linear.forward, "return y", "return 2 * y")
    assert "Set model.fp8=false" in job.refusal(capsys, "model.fp8=true", "--restart")


@pytest.mark.unhurried
def test_under_debug_the_first_pass_is_the_runs_own(job, tiny, monkeypatch):
    expected, inputs, original = job.train("train.optimizer=sgd"), [], lora.LoRA.forward
    monkeypatch.setattr(lora.LoRA, "forward", lambda self, x: inputs.append(x) or original(self, x))
    assert_all_close(job.train("train.optimizer=sgd", "train.debug=true", "data.eval=null"), expected, 1e-5)
    theirs = reference.load(tiny).model
    bos = theirs.layers[0].input_layernorm(theirs.embed_tokens.weight[job.examples()[0].tokens[0]])
    assert type(inputs[0]) is torch.Tensor
    torch.testing.assert_close(inputs[0][0], bos)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["lora, slightly", "nf4", "swiglu", "attention", "loss"])
def test_an_edit_falls_back_on_a_gpu(name, job, monkeypatch, capsys):
    function, before, after, op, _ = EDITS[name]
    edit(monkeypatch, function, before, after)
    settings = "model.quantize=nf4", "train.optimizer=sgd", "train.lr=0.5", "train.steps=2"
    expected = job.train(*settings, "train.kernels=plain")
    assert_all_close(job.train(*settings, "train.device=cuda"), expected, 1e-4)
    capsys.readouterr()
    job.train(*settings, "train.device=cuda", "model.dtype=fp16")
    (ways,) = (line.split(", ") for line in capsys.readouterr().err.splitlines() if line.startswith("On "))
    assert f"plain {op}" in ways and "rope" in ways and {"attention": "flash_attention"}.get(op, op) not in ways
