"""Loops of one's own on `minitune.Trainer`, against the built-in run, transformers and PEFT."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import minitune
from minitune.cli import main
from minitune.training.objective import token_losses
from tests.grpo.conftest import GrpoJob, with_stops
from tests.preferences.conftest import PAIRS, PreferenceJob
from tests.support import ROOT, assert_all_close, reference
from tests.support.jobs import ROWS, write_jsonl
from tests.support.tiny import write_model


def gradients(trainer):
    return {name: p.grad.clone() for name, p in trainer.model.named_parameters() if p.requires_grad}


def weights(trainer):
    return {name: p.detach().clone() for name, p in trainer.model.named_parameters() if p.requires_grad}


def take_steps(trainer, examples, n):
    for _ in range(n):
        trainer.forward_backward(examples)
        trainer.optim_step()


def printed_losses(text):
    return [float(loss) for loss in re.findall(r"step \d+: loss (-?[\d.]+)", text)]


def their_log_probabilities(model, example):
    every = reference.all_logits(model, [example]).log_softmax(dim=1)
    own = every.gather(1, torch.from_numpy(example.tokens[1:]).long()[:, None])[:, 0]
    return own[torch.from_numpy(example.supervised[1:])]


@pytest.mark.unhurried
def test_the_sft_example_takes_the_built_in_runs_steps(job, run_example, capsys):
    settings = "model.quantize=nf4", "lora.dropout=0.1", "train.steps=5"
    expected, losses = job.train(*settings), job.metrics("loss")
    job.output = job.folder / "own"
    run_example("sft_loop", job.config, f"output={job.output}", *settings)
    assert printed_losses(capsys.readouterr().out) == pytest.approx(losses, abs=2e-6)
    assert_all_close(job.saved(), expected, 1e-5)


def test_the_grpo_example_takes_the_built_in_runs_steps(tmp_path, run_example, capsys):
    """A random model ends on a given digit now and then."""
    job = GrpoJob(with_stops(write_model(tmp_path / "model")), tmp_path)
    write_jsonl(job.data, [{"order": f"{i} lattes, please.", "total": str(i)} for i in range(10)])
    settings = "data.prompt={order}", "data.response={total}", "grpo.rewards=number"
    settings += "grpo.samples=16", "grpo.max_tokens=12", "train.optimizer=sgd", "train.lr=1"
    expected, losses = job.train(*settings), job.metrics("loss")
    assert sum(loss != 0 for loss in losses) >= 2

    job.output = job.folder / "own"
    run_example("grpo_loop", job.config, f"output={job.output}", *settings)
    assert printed_losses(capsys.readouterr().out) == pytest.approx(losses, abs=2e-6)
    assert_all_close(job.saved(), expected, 1e-4)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_dpo_loop_takes_the_built_in_runs_steps(tiny, tmp_path, method):
    job = PreferenceJob(tiny, tmp_path)
    settings = job.given("dpo"), f"train.method={method}", "train.lr=1e-3"
    job.train(*settings)
    trainer = minitune.Trainer(job.config, *settings)
    losses = []
    for step in minitune.Schedule(trainer.config.train, PAIRS).steps():
        losses.append(trainer.forward_backward(trainer.encode(step.examples))["loss"])
        trainer.optim_step(step.lr)
    assert losses == pytest.approx(job.metrics("loss"), rel=1e-4)


def test_it_needs_no_data_writes_nothing_and_leaves_the_random_state(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = torch.get_rng_state()
    trainer = minitune.Trainer({"model": {"name": str(tiny)}, "lora": {"dropout": 0.1}})
    take_steps(trainer, trainer.encode([{"prompt": "One?", "completion": "two"}]), 1)
    assert not list(tmp_path.iterdir()) and torch.equal(torch.get_rng_state(), state)


def test_each_call_adds_its_own_means_gradient_however_it_is_cut_up(job, tiny):
    trainer = minitune.Trainer(job.config, "train.method=full", "train.micro_tokens=64")
    examples, theirs = trainer.encode(ROWS), reference.load(tiny)
    parts = [reference.loss_and_gradients(theirs, part) for part in (examples[:7], examples[7:])]
    losses = [trainer.forward_backward(part)["loss"] for part in (examples[:7], examples[7:])]
    assert losses == pytest.approx([part.pop("loss").item() for part in parts], rel=1e-5)
    assert_all_close(gradients(trainer), {name: parts[0][name] + parts[1][name] for name in parts[0]}, 1e-4)


@pytest.mark.parametrize("make", [list, torch.tensor])
def test_an_example_made_by_hand_has_transformers_loss_for_its_labels(job, tiny, make):
    ids = [5, 9, 2, 7]
    expected = reference.load(tiny)(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    example = minitune.Example(make(ids), make([True] * 4))
    assert minitune.Trainer(job.config).evaluate([example])["loss"] == pytest.approx(expected, rel=1e-5)


def test_the_built_in_scorers_can_be_called():
    answers = {"completions": ['{"a": 1}', '{"a":2}', "2"], "expected": ['{"a": 2}'] * 3}
    expected = {"exact_match": [0, 0, 0], "number": [0, 1, 1], "valid_json": [1, 1, 1], "json_match": [0, 1, 0]}
    assert {name: minitune.scorer(name)(**answers) for name in expected} == expected


def test_optim_step_clips_updates_and_clears(job):
    trainer = minitune.Trainer(job.config, "train.method=full", "train.optimizer=sgd", "train.max_grad_norm=0.5")
    trainer.forward_backward(trainer.encode(ROWS))
    before, gradient = weights(trainer), gradients(trainer)
    norm = torch.cat([one.flatten() for one in gradient.values()]).norm().item()
    assert norm > 0.5 and trainer.optim_step(lr=0.25) == {"grad_norm": pytest.approx(norm, rel=1e-5), "lr": 0.25}
    assert_all_close(
        weights(trainer), {name: before[name] - 0.25 * 0.5 / norm * gradient[name] for name in before}, 1e-6
    )
    assert all(p.grad is None for p in trainer.model.parameters())


def test_an_overflow_in_fp16_runs_every_call_of_the_step_again(job):
    def change(dtype):
        trainer = minitune.Trainer(job.config, f"model.dtype={dtype}", "train.optimizer=sgd")
        if dtype == "fp16":
            trainer.optimizer.loss_scale.value = 2.0**24
        examples = trainer.encode(ROWS)
        trainer.forward_backward(examples[:2])
        trainer.forward_backward(examples[2:4])
        trainer.optim_step()
        assert trainer.optimizer.loss_scale.value < 2.0**24
        return {name: weight for name, weight in weights(trainer).items() if name.endswith("B")}

    assert_all_close(change("fp16"), change("fp32"), 2e-2)


def test_log_probabilities_are_pefts_now_and_the_bases_as_started(job, tiny):
    trainer = minitune.Trainer(job.config)
    examples = trainer.encode(ROWS[:4])
    take_steps(trainer, examples, 2)
    tuned = reference.with_adapter(reference.load(tiny), trainer.save(job.output) / "adapter")
    tree = examples[0].with_branches(examples)
    for as_started, model in ((False, tuned), (True, reference.load(tiny))):
        expected = [their_log_probabilities(model, example) for example in examples]
        (found,) = trainer.log_probabilities([tree], as_started, per_token=True)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        sums = [own for (own,) in trainer.log_probabilities(examples, as_started)]
        assert sums == pytest.approx([own.sum().item() for own in expected], rel=1e-5)


@pytest.mark.parametrize("micro_tokens", [64, 2048])
def test_a_column_of_tensors_is_in_step_with_the_targets(job, tiny, micro_tokens):
    """Distillation from a teacher's whole distribution, on trees whose branches packing puts in another order."""
    trainer = minitune.Trainer(job.config, f"train.micro_tokens={micro_tokens}")
    examples = trainer.encode(ROWS)
    teacher = [torch.randn(example.n_supervised, 330).softmax(dim=1) for example in examples]
    trees = [
        examples[i].with_branches([examples[i + 5], examples[i]]).with_columns(teacher=[teacher[i + 5], teacher[i]])
        for i in range(5)
    ]

    def distil(model, batch):
        logits = model.logits(model.hidden_states(model.embed(batch.tokens), batch))
        return F.cross_entropy(logits, batch.token_columns["teacher"], reduction="sum"), {}

    supervised = torch.cat([torch.from_numpy(example.supervised[1:]) for example in examples])
    expected = F.cross_entropy(reference.all_logits(reference.load(tiny), examples)[supervised], torch.cat(teacher))
    assert trainer.forward_backward(trees, minitune.Objective(distil))["loss"] == pytest.approx(expected.item(), 1e-5)


def test_samples_come_from_the_model_under_any_objective(job, tiny):
    trainer = minitune.Trainer(job.config)
    prompts = trainer.encode(ROWS[:3], prompts=True)
    assert trainer.decode(prompts[0].tokens).endswith("What follows 0? <|end|>\n<|turn|>assistant\n")
    first, second = (trainer.sample(prompts, n=4, max_tokens=6) for _ in range(2))
    assert [group.n_branches for group in first] == [4, 4, 4] and first[0].tokens.tolist() != second[0].tokens.tolist()
    for seed, count in ((None, 2), (7, 1)):
        twice = trainer.sample(prompts[:1] * 2, n=1, max_tokens=6, seed=seed)
        assert len({group.tokens.tobytes() for group in twice}) == count

    theirs = reference.load(tiny)
    for answer in first[2].branches:
        assert answer.tokens[~answer.supervised].tolist() == prompts[2].tokens.tolist()
        expected = their_log_probabilities(theirs, answer).sum().item()
        assert answer.columns["log_probability"] == pytest.approx(expected, rel=1e-4)

    (greedy,) = trainer.sample(prompts[:1], n=1, max_tokens=6, temperature=0)
    likeliest = reference.all_logits(theirs, [greedy]).argmax(dim=1)[len(prompts[0]) - 1 :]
    assert greedy.tokens[greedy.supervised].tolist() == likeliest.tolist()


@pytest.mark.parametrize("settings", [["model.quantize=nf4"], ["train.method=full"]], ids=["qlora", "full"])
def test_load_goes_on_from_save_bit_for_bit(job, settings):
    unbroken = minitune.Trainer(job.config, "lora.dropout=0.1", *settings)
    examples = unbroken.encode(ROWS[:3])
    take_steps(unbroken, examples, 2)
    unbroken.save(job.output)
    take_steps(unbroken, examples, 2)
    expected = weights(unbroken)

    for trainer in (minitune.Trainer(job.config, "lora.dropout=0.1", *settings), unbroken):
        trainer.load(job.output)
        take_steps(trainer, examples, 2)
        assert trainer.steps_done == 4
        assert_all_close(weights(trainer), expected, 0)


def test_every_command_opens_what_save_wrote(job, tiny, capsys):
    trainer = minitune.Trainer(job.config, "data.system=Be brief.")
    examples = trainer.encode(ROWS)
    take_steps(trainer, examples, 2)
    trainer.save(job.output)
    expected = trainer.evaluate(examples)["loss"]

    model = minitune.load(job.output)
    assert model.evaluate().loss == pytest.approx(expected, rel=1e-5) and "Be brief." in model.full_prompt("Hi")
    assert main(["export", str(job.output), "--to", str(job.folder / "merged")]) == 0
    merged = reference.load(job.folder / "merged")
    assert reference.mean_loss(merged, examples).item() == pytest.approx(expected, rel=1e-4)
    assert main(["compare", str(job.output), "--plot", str(job.folder / "compare.png")]) == 0
    assert "Change output" in job.refusal(capsys)


def test_load_goes_on_from_a_run_and_save_leaves_that_alone(job):
    before = job.train()
    trainer = minitune.Trainer(job.config)
    trainer.load(job.output)
    assert trainer.evaluate(trainer.encode(ROWS))["loss"] == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-6)
    with pytest.raises(minitune.UserError, match="Choose another folder"):
        trainer.save(job.output)
    assert_all_close(job.saved(), before, 0)
    with pytest.raises(minitune.UserError, match=r"another lora\.rank"):
        minitune.Trainer(job.config, "lora.rank=2").load(job.output)


def test_a_loss_that_is_not_finite_never_reaches_the_weights(job):
    trainer = minitune.Trainer(job.config)
    examples, before = trainer.encode(ROWS[:2]), weights(trainer)
    trainer.forward_backward(examples, minitune.Objective(lambda *both: (token_losses(*both).sum() * torch.inf, {})))
    with pytest.raises(minitune.RunError, match="step 1: the loss is not finite"):
        trainer.optim_step()
    assert_all_close(weights(trainer), before, 0)
    take_steps(trainer, examples, 1)
    assert all(weight.isfinite().all() for weight in weights(trainer).values())


def with_column(trainer, examples, value):
    trainer.forward_backward([examples[0].with_columns(w=value)])


MISTAKES = {
    r"Call trainer.encode\(rows\) first": lambda trainer, examples: trainer.forward_backward(ROWS),
    "no examples": lambda trainer, examples: trainer.forward_backward([]),
    "Wrap the loss function": lambda trainer, examples: trainer.forward_backward(examples, token_losses),
    "prompts=True": lambda trainer, examples: trainer.sample(examples),
    "n=0": lambda trainer, examples: trainer.sample(trainer.encode(ROWS, prompts=True), n=0),
    "max_tokens": lambda trainer, examples: trainer.sample(trainer.encode(ROWS, prompts=True), max_tokens=0),
    "temperature": lambda trainer, examples: trainer.sample(trainer.encode(ROWS, prompts=True), temperature=-1),
    "lr=-1": lambda trainer, examples: trainer.optim_step(-1),
    "forward_backward": lambda trainer, examples: trainer.optim_step(),
    "a row for each of those tokens": lambda trainer, examples: with_column(trainer, examples, [torch.ones(99)]),
    "Give a list": lambda trainer, examples: with_column(trainer, examples, torch.ones(3)),
    "of type str": lambda trainer, examples: with_column(trainer, examples, "high"),
    "Make them alike": lambda trainer, examples: trainer.evaluate(
        [examples[0].with_columns(w=1.0), examples[1].with_columns(w=[1.0])]
    ),
    "no answers": lambda trainer, examples: trainer.forward_backward(trainer.encode(ROWS, prompts=True)),
    r"shape \[3\], and supervised \[2\]": lambda trainer, examples: minitune.Example([1, 2, 3], [False, True]),
    "is a file": lambda trainer, examples: trainer.save(trainer.config.data.train),
    "2 values": lambda trainer, examples: with_column(trainer, examples, [1.0, 2.0]),
    "answer": lambda trainer, examples: trainer.encode([{"question": "Why?"}]),
    "holds no checkpoint": lambda trainer, examples: trainer.load("nowhere"),
    "torchrun": lambda trainer, examples: minitune.Trainer({"model": {"name": "any"}}, "train.devices=2"),
}


def test_a_mistake_gets_a_message_and_changes_nothing(job):
    trainer = minitune.Trainer(job.config)
    examples = trainer.encode(ROWS)
    before = weights(trainer)
    for message, mistake in MISTAKES.items():
        with pytest.raises(minitune.UserError, match=message):
            mistake(trainer, examples)
    assert trainer.steps_done == 0
    assert_all_close(weights(trainer), before, 0)


def under_torchrun(script, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *torchrun, script, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize("shard", ["all", "none"])
def test_the_sft_example_under_torchrun(job, shard):
    settings = "model.quantize=nf4", "train.optimizer=sgd"
    expected, losses = job.train(*settings), job.metrics("loss")
    job.output = job.folder / "own"
    script = ROOT / "examples" / "sft_loop.py"
    done = under_torchrun(script, job.config, f"output={job.output}", f"train.shard={shard}", *settings)
    assert done.returncode == 0 and "2 ranks" in done.stderr, done.stderr
    assert printed_losses(done.stdout) == pytest.approx(losses, abs=1e-5)
    assert_all_close(job.saved(), expected, 1e-4)


EVERY_CALL = """
import json, sys, minitune
trainer = minitune.Trainer(sys.argv[1], "train.shard=all" if len(sys.argv) > 2 else "train.shard=none")
rows = [json.loads(line) for line in open(trainer.config.data.train)]
groups = trainer.sample(trainer.encode(rows[:3], prompts=True), n=2, max_tokens=5)
scores = trainer.log_probabilities(groups, per_token=True)
loss = trainer.forward_backward([group.with_columns(old=own) for group, own in zip(groups, scores)])["loss"]
if trainer.ranks.is_main:
    print(json.dumps([loss, *(x for own in scores for branch in own for x in branch.tolist())]), flush=True)
trainer.forward_backward(trainer.encode(rows[trainer.ranks.rank :: 2]))
"""


@pytest.mark.slow
def test_ranks_agree_with_one_process_and_must_be_given_the_same_examples(job):
    script = job.folder / "loop.py"
    script.write_text(EVERY_CALL)
    alone = subprocess.run([sys.executable, script, job.config], capture_output=True, text=True, check=True)
    done = under_torchrun(script, job.config, "sharded")
    assert json.loads(done.stdout) == pytest.approx(json.loads(alone.stdout), abs=1e-4)
    assert done.returncode != 0 and "Give every rank the whole step" in done.stderr


def test_in_fp16_gradients_that_lack_the_loss_scale_are_refused(job):
    trainer = minitune.Trainer(job.config, "model.dtype=fp16")
    sum(parameter.sum() for parameter in trainer.optimizer.parameters).backward()
    with pytest.raises(minitune.UserError, match="Call forward_backward"):
        trainer.optim_step()
