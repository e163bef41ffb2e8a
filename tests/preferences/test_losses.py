"""Whole runs against TRL's own losses, on transformers' model, with plain gradient descent."""

import math
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from minitune.config.objectives import PreferenceConfig
from minitune.training.objectives.preference import Answers, PairLoss
from tests.preferences.conftest import LABELLED, PAIRS
from tests.support import assert_all_close, reference

LR = 0.02
DESCENT = ["train.optimizer=sgd", f"train.lr={LR}", "train.max_grad_norm=null", "train.schedule=constant"]
DESCENT += ["train.warmup_steps=0", "train.shuffle=false", "data.eval=null", "data.chat_template=none"]
STEPS = [slice(0, 4), slice(4, 8), slice(8, 10)]


def in_trl(kind, model, start, folder, rows, tmp_path, **settings):
    """TRL's trainer, and the rows as it tokenises them."""
    trl = pytest.importorskip("trl")
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    data = pytest.importorskip("datasets").Dataset.from_list(rows)
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "per_device_train_batch_size": 4}
    config = getattr(trl, f"{kind}Config")(str(tmp_path / "trl"), report_to="none", **settings)
    trainer = getattr(trl, f"{kind}Trainer")(
        model, ref_model=start, args=config, train_dataset=data, eval_dataset=data, processing_class=tokenizer
    )
    return trainer, list(trainer.eval_dataset)


def descend(model, loss_of):
    losses = []
    for step in STEPS:
        model.zero_grad()
        loss = loss_of(step)
        loss.backward()
        losses.append(loss.item())
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data -= LR * parameter.grad
    return losses


def assert_same_run(job, settings, tiny, model, losses):
    """The change of each weight, which is the sum of its three gradients."""
    start = load_file(tiny / "model.safetensors")
    found = job.train(*DESCENT, "train.method=full", *settings)
    assert job.metrics("loss") == pytest.approx(losses, rel=1e-4)
    expected = {name: weight.detach() - start[name] for name, weight in model.named_parameters()}
    assert_all_close({name: found[name] - start[name] for name in found}, expected, 5e-4)


def mean_log_probabilities(model, batch):
    log_probabilities = model(batch["input_ids"]).logits[:, :-1].log_softmax(dim=2)
    of_tokens = log_probabilities.gather(2, batch["input_ids"][:, 1:, None])[..., 0]
    mask = batch["completion_mask"][:, 1:]
    return ((of_tokens * mask).sum(dim=1) / mask.sum(dim=1)).chunk(2)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], {}),
        (["preference.loss=ipo", "preference.beta=0.5"], {"loss_type": ["ipo"], "beta": 0.5}),
        (
            ["preference.loss=robust", "preference.label_smoothing=0.2"],
            {"loss_type": ["robust"], "label_smoothing": 0.2},
        ),
        (["preference.sft_weight=0.5"], {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
    ],
    ids=["sigmoid", "ipo", "robust", "sft"],
)
def test_dpo(job, tiny, tmp_path, ours, theirs):
    """TRL's SFT term is a mean over tokens and ours over pairs, so there its chosen answers are equally long."""
    rows = [row | {"chosen": "the next number"} for row in PAIRS] if "loss_weights" in theirs else PAIRS
    model = reference.load(tiny)
    trainer, tokens = in_trl("DPO", model, reference.load(tiny), tiny, rows, tmp_path, **theirs)
    losses = descend(model, lambda step: trainer._compute_loss(model, trainer.data_collator(tokens[step]), False))
    assert_same_run(job, [job.given("dpo", rows), *ours], tiny, model, losses)
    logged = trainer._metrics["eval"]
    assert job.metrics("reward_accuracy") == logged["rewards/accuracies"]
    assert job.metrics("reward_margin") == pytest.approx(logged["rewards/margins"], abs=1e-4)


@pytest.mark.parametrize("seed", [0, 1], ids=["own order", "reversed"])
def test_kto(job, tiny, tmp_path, seed):
    rows = LABELLED[::-1] if seed else LABELLED
    model = reference.load(tiny)
    weights = {"desirable_weight": 1.5, "undesirable_weight": 0.7}
    trainer, tokens = in_trl("KTO", model, reference.load(tiny), tiny, rows, tmp_path, **weights)
    losses = descend(model, lambda step: trainer._compute_loss(model, trainer.data_collator(tokens[step]), False))
    settings = [job.given("kto", rows), "preference.good_weight=1.5", "preference.bad_weight=0.7"]
    assert_same_run(job, settings, tiny, model, losses)
    assert job.metrics("kl") == pytest.approx(trainer._metrics["eval"]["kl"], abs=1e-3)
    assert max(job.metrics("kl")) > 0.1


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize("objective", ["orpo", "simpo"])
def test_the_methods_with_no_reference(job, tiny, tmp_path, objective):
    model = reference.load(tiny)
    trainer, tokens = in_trl("DPO", reference.load(tiny), reference.load(tiny), tiny, PAIRS, tmp_path)
    this = SimpleNamespace(accelerator=trainer.accelerator, loss_type="simpo", simpo_gamma=0.5, label_smoothing=0.1)
    this.beta, this.alpha = {"orpo": 0.1, "simpo": 2.0}[objective], 0.0

    def loss_of(step):
        chosen, rejected = mean_log_probabilities(model, trainer.data_collator(tokens[step]))
        if objective == "simpo":
            return pytest.importorskip("trl.experimental.cpo").CPOTrainer.cpo_loss(this, chosen, rejected)[0].mean()
        odds = pytest.importorskip("trl.experimental.orpo").ORPOTrainer.odds_ratio_loss(this, chosen, rejected)[0]
        return (-chosen - odds).mean()

    smoothing = ["preference.label_smoothing=0.1"] * (objective == "simpo")
    assert_same_run(job, [job.given(objective), *smoothing], tiny, model, descend(model, loss_of))


def test_after_an_adapter_the_reference_has_that_adapter(job, tiny, tmp_path):
    sft = job.output.with_name("sft")
    job.given("dpo")
    assert job.exit_code("data.prompt={prompt}", "data.response={chosen}", f"output={sft}") == 0
    model, start = (reference.with_adapter(reference.load(tiny), sft / "adapter") for _ in range(2))
    trainer, tokens = in_trl("DPO", model, start.merge_and_unload(), tiny, PAIRS, tmp_path)
    losses = descend(model, lambda step: trainer._compute_loss(model, trainer.data_collator(tokens[step]), False))

    found = job.train(*DESCENT, "train.objective=dpo", f"model.adapter={sft}")
    assert job.metrics("loss")[0] == pytest.approx(math.log(2), abs=1e-7)
    assert job.metrics("loss") == pytest.approx(losses, rel=1e-4)
    expected = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    assert_all_close(found, expected, 1e-4)


def test_orpo_is_finite_where_the_model_is_certain():
    certain = torch.zeros(2, requires_grad=True)
    chosen, rejected = (Answers(side, side, torch.ones(2)) for side in (certain, certain * torch.tensor([1.0, 0.0])))
    loss = PairLoss("orpo", 0.1, PreferenceConfig(), None).orpo(chosen, rejected).sum()
    loss.backward()
    assert loss.isfinite() and certain.grad.isfinite().all()


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_a_weight_of_two_is_the_row_twice(job, objective):
    rows = LABELLED[:3] if objective == "kto" else PAIRS[:3]
    settings = [*DESCENT, "train.steps=1"]
    twice = job.train(job.given(objective, [rows[0], *rows]), *settings)
    weighted = [row | {"w": 1 + (i == 0)} for i, row in enumerate(rows)]
    assert_all_close(job.train(job.given(objective, weighted), *settings, "data.weight=w"), twice, 1e-5)
