import math

import pytest
import torch

from minitune import Objective, RunError, Schedule, TrainConfig
from minitune.config.reader import read_config
from minitune.io.hub import ModelFiles
from minitune.run.fork import Fork
from minitune.run.loop import run
from minitune.training.objective import next_token_loss
from minitune.weights.save import save_adapter
from tests.support import FUSED, TRITON, assert_all_close, reference
from tests.support.memory import Watch
from tests.support.steps import Recorder, take_step, trainer_of
from tests.support.tiny import load_model, loss_and_gradients, random_examples, write_model

METHODS = ["train.method=lora", "model.quantize=nf4", "train.method=full"]


def trained(model):
    return {reference.our_name(name): p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def change(after, before):
    return {name: after[name] - before[name] for name in before}


@pytest.mark.parametrize(
    "backend",
    [FUSED, pytest.param(TRITON, marks=[pytest.mark.interpreter, pytest.mark.slow])],
    ids=["pytorch", "triton"],
)
@pytest.mark.parametrize(("method", "optimizer"), [("qlora", "adamw"), ("full", "sgd")])
def test_whole_steps_match_transformers_under_torchs_optimizer(backend, method, optimizer, tiny, tmp_path):
    ours, theirs = load_model(tiny, backend, method=method), reference.load(tiny)
    if method == "qlora":
        save_adapter(ours, ModelFiles(str(tiny)), tmp_path)
        theirs = reference.with_adapter(reference.base_of(ours, tiny), tmp_path)
    start, parameters = trained(ours), [p for p in theirs.parameters() if p.requires_grad]
    groups = [{"params": [p for p in parameters if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    their_optimizer = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[optimizer](groups, lr=0.02)
    trainer = trainer_of(ours, 48, optimizer=optimizer, weight_decay=0.1, max_grad_norm=0.5)
    for number in (1, 2):
        examples = random_examples(seed=number)
        numbers = take_step(trainer, examples, 0.02)
        loss = reference.loss_and_gradients(theirs, examples)["loss"]
        norm = torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        their_optimizer.step()
        assert norm > 0.5 and (numbers["loss"], numbers["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), rel=2e-5
        )
    assert_all_close(change(trained(ours), start), change(trained(theirs), start), 2e-3)


@pytest.mark.parametrize("method", METHODS)
def test_the_update_does_not_depend_on_the_layout(job, method):
    """Three steps of 4, 4 and 2 examples, whose answers differ in length."""
    settings = method, "train.optimizer=sgd", "train.lr=0.5"
    expected, losses = job.train(*settings), job.metrics("loss") + job.metrics("eval_loss")
    assert job.metrics("examples") == [4, 4, 2]
    for layout in ("train.micro_tokens=1", "train.micro_tokens=100", "train.recompute=all", "train.kernels=plain"):
        assert_all_close(job.train(*settings, layout), expected, 2e-5)
        assert job.metrics("loss") + job.metrics("eval_loss") == pytest.approx(losses, rel=1e-5)


def test_a_token_weighs_the_same_in_a_short_answer_and_a_long_one(tiny):
    examples = random_examples((2, 31))
    examples[1].supervised[1:] = True
    model = load_model(tiny)
    trainer_of(model, 1).forward_backward(examples)
    expected = reference.loss_and_gradients(reference.load(tiny), examples)
    del expected["loss"]
    assert_all_close({name: p.grad for name, p in model.named_parameters()}, expected, 2e-5)


def test_recomputation_repeats_dropout_and_saves_memory(tmp_path):
    model = load_model(write_model(tmp_path, num_hidden_layers=8), method="qlora", dropout=0.3)
    results, peaks = [], []
    for model.recomputed in (0, 99):
        torch.manual_seed(1)
        with Watch() as watch:
            results.append(loss_and_gradients(model, random_examples()))
        peaks.append(watch.peak)
    assert_all_close(*results, 1e-6)
    assert peaks[1] < peaks[0] / 2


def test_evaluation_fits_wherever_training_does(tiny):
    trainer, examples = trainer_of(load_model(tiny, method="qlora"), 64), random_examples([30] * 40)
    with Watch() as training:
        take_step(trainer, examples[:2], 0.0)
    with Watch() as evaluating:
        trainer.evaluate(examples)
    assert evaluating.peak < training.peak


def test_small_updates_add_up_in_bf16(tiny):
    model = load_model(tiny, dtype=torch.bfloat16)
    weight, trainer = model.get_parameter("model.norm.weight"), trainer_of(model)
    weight.data.fill_(1.0)
    for _ in range(100):
        take_step(trainer, random_examples([5]), 1e-5)
    assert (weight - 1).abs().median().item() == pytest.approx(100 * 1e-5, rel=0.2)


def scaled(factor):
    return Objective(lambda model, batch: (factor * next_token_loss(model, batch)[0], {}))


@pytest.mark.parametrize("factor", [1e-5, 300], ids=["would underflow", "overflows at first"])
@pytest.mark.parametrize("method", ["qlora", "full"])
def test_fp16_finds_fp32s_gradients(factor, method, tiny):
    results = []
    for dtype in (torch.float32, torch.float16):
        model = load_model(tiny, dtype=dtype, method=method)
        trainer = trainer_of(model, objective=scaled(factor), make=Recorder, max_grad_norm=None)
        take_step(trainer, random_examples(), 0.0)
        results.append(trainer.optimizer.inner.gradients)
    assert (trainer.optimizer.loss_scale.value < 2**16) == (factor > 1)
    assert_all_close(results[1], results[0], 0.015)


@pytest.mark.parametrize(
    ("dtype", "factor", "what"),
    [(torch.float16, 1e9, "gradient"), (torch.float16, math.inf, "loss"), (torch.float32, math.nan, "loss")],
)
def test_what_is_not_finite_never_reaches_the_weights(dtype, factor, what, tiny):
    model = load_model(tiny, dtype=dtype, method="lora")
    before = trained(model)
    with pytest.raises(RunError, match=f"step 1: the {what} is not finite.*row 0, row 1"):
        take_step(trainer_of(model, objective=scaled(factor)), random_examples(), 0.1)
    assert_all_close(trained(model), before, 0)


def test_a_fork_can_weight_examples_and_log_more(job, tiny):
    def per_example(model, batch):
        def losses():
            return model.token_losses(model.hidden_states(model.embed(batch.tokens), batch), batch.targets)

        with model.adapters_off():
            base = losses()
        weights = 1 / torch.bincount(batch.owners)[batch.owners]
        return (losses() * weights).sum(), {"base_loss": (base * weights).sum()}

    config = read_config(job.config, ["train.batch_size=10", "train.micro_tokens=100"])
    run(config, fork=Fork(Objective(per_example, denominator=len)))
    examples, theirs = job.examples(), reference.load(tiny)
    expected = sum(reference.mean_loss(theirs, [example]).item() for example in examples) / 10
    assert job.metrics("base_loss") + job.metrics("eval_base_loss") == pytest.approx([expected] * 5, rel=1e-5)
    assert job.metrics("loss")[0] == pytest.approx(expected, rel=1e-5) and job.metrics("loss")[2] < expected


def steps_of(n=10, **config):
    return list(Schedule(TrainConfig(**{"batch_size": 4, "lr": 1.0} | config), list(range(n))).steps())


def test_each_epoch_takes_every_example_once_in_an_order_of_its_own():
    taken = [step.examples for step in steps_of(epochs=2)]
    first, second = ([i for step in half for i in step] for half in (taken[:3], taken[3:]))
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert [step.examples for step in steps_of(steps=4, epochs=9)] == taken[:4]
    assert [step.examples for step in steps_of(epochs=2, seed=1)] != taken
    assert [step.examples for step in steps_of(epochs=0.5, shuffle=False)] == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_learning_rates(schedule, rates):
    for warmup in ({"warmup_ratio": 0.3}, {"warmup_steps": 2, "warmup_ratio": 1.0}):
        assert [s.lr for s in steps_of(steps=6, schedule=schedule, **warmup)] == pytest.approx(
            [0.5, 1, *rates], abs=1e-6
        )


@pytest.mark.parametrize(("steps", "warmup"), [(2, 2), (2, 5), (1, 0)])
def test_short_runs_have_finite_rates_and_move_the_weights(job, steps, warmup):
    tensors = job.train(f"train.steps={steps}", f"train.warmup_steps={warmup}")
    assert all(0 < lr <= 0.01 for lr in job.metrics("lr")) and all(tensor.any() for tensor in tensors.values())
