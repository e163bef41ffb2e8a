"""GRPO's update against TRL's, given the same samples and rewards."""

import pytest
import torch
from safetensors.torch import load_file

import minitune
from tests.grpo.conftest import PROMPTS, STOPS, with_stops
from tests.support import assert_all_close, newer, reference, slow_but
from tests.support.families import ONE_OF_EACH, VARIANTS
from tests.support.tiny import write_model

LR = 0.3
DESCENT = ["train.optimizer=sgd", f"train.lr={LR}", "train.max_grad_norm=null", "train.schedule=constant"]
DESCENT += ["train.warmup_steps=0", "train.shuffle=false", "train.batch_size=3", "train.steps=2"]


def evenness(completion_ids, level, **_):
    """The first prompt's group has no signal, and the second's has an answer with no score."""
    scores = [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
    return [
        None if (n, i % 4) == (1, 0) else score * bool(n)
        for i, (score, n) in enumerate(zip(scores, level, strict=True))
    ]


def first_token(completion_ids, level, **_):
    return [None if n < 2 else ids[0] / 300 for ids, n in zip(completion_ids, level, strict=True)]


@pytest.fixture
def drawn(monkeypatch):
    """Each step's prompts, and their groups of (tokens, log-probabilities)."""
    steps = []
    write = minitune.Trainer._write

    def recorded(trainer, prompts, *others):
        steps.append((prompts, write(trainer, prompts, *others)))
        return steps[-1][1]

    monkeypatch.setattr(minitune.Trainer, "_write", recorded)
    return steps


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], {}),
        (["grpo.beta=0.5", "grpo.temperature=0.7"], {"beta": 0.5, "temperature": 0.7}),
        (
            ["grpo.scale_rewards=false", "grpo.mask_truncated=true", "grpo.reward_weights=[2,-0.5]"],
            {"scale_rewards": "none", "mask_truncated_completions": True, "reward_weights": [2, -0.5]},
        ),
    ],
    ids=["dapo", "kl and temperature", "unscaled, masked and weighted"],
)
def test_two_steps_equal_trls(job, stopping, drawn, ours, theirs, tmp_path, monkeypatch):
    trl = pytest.importorskip("trl")
    settings = [*DESCENT, "train.method=full", "data.chat_template=none", "train.micro_tokens=96", *ours]
    minitune.train(job.config, *settings, rewards=[evenness, first_token])
    assert 0 < job.metrics("cut_off_share")[0] < 1 and job.metrics("no_signal_share")[0] == pytest.approx(1 / 3)

    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(stopping)
    tokenizer.pad_token = tokenizer.eos_token
    model = reference.load(stopping)
    model.generation_config.eos_token_id = [*STOPS, tokenizer.eos_token_id]
    theirs = theirs | {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = trl.GRPOConfig(str(tmp_path / "trl"), per_device_train_batch_size=12, num_generations=4, **theirs)
    data = pytest.importorskip("datasets").Dataset.from_list(PROMPTS)
    trainer = trl.GRPOTrainer(model, [evenness, first_token], config, data, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    for step, (prompts, groups) in enumerate(drawn):

        def generate(prompt_ids, *_, prompts=prompts, groups=groups, **__):
            assert prompt_ids[::4] == prompts
            return [tokens for group in groups for tokens, _ in group], None, None

        monkeypatch.setattr(trainer, "_generate_single_turn", generate)
        rows = [dict(row) for row in PROMPTS[3 * step : 3 * step + 3] for _ in range(4)]
        model.zero_grad()
        trainer._compute_loss(model, trainer._generate_and_score_completions(rows)).backward()
        for parameter in model.parameters():
            parameter.data -= LR * parameter.grad

    start = load_file(stopping / "model.safetensors")
    expected = {name: weight.detach() - start[name] for name, weight in model.named_parameters()}
    assert_all_close({name: weight - start[name] for name, weight in job.saved().items()}, expected, 1e-4)
    assert job.metrics("reward") == pytest.approx(trainer._metrics["train"]["reward"], rel=1e-5)


@pytest.mark.parametrize("family", slow_but(["gemma-4-e"], [*ONE_OF_EACH, "v3, balanced", *newer.ONE_OF_EACH]))
def test_the_samplers_log_probabilities_are_the_training_passs(job, family, drawn, tmp_path, monkeypatch):
    """With QLoRA, in the second step too, and at a temperature. Gemma caps its logits."""
    write, variants = (write_model, VARIANTS) if family in VARIANTS else (newer.write, newer.VARIANTS)
    base = with_stops(write(tmp_path / "base", variants[family]))
    found = []

    def loss(model, batch):
        hidden = model.hidden_states(model.embed(batch.tokens), batch)
        losses = model.token_losses(hidden, batch.targets, temperature=0.8)
        if drawn:  # and not the planner's
            found.append(dict(zip(batch.owners.unique_consecutive().tolist(), split(-losses, batch), strict=True)))
        return losses.sum(), {}

    def split(values, batch):
        return values.detach().split(torch.unique_consecutive(batch.owners, return_counts=True)[1].tolist())

    objective = minitune.Objective(loss, prepare=lambda policy, prompts: policy.sample(prompts))
    settings = f"model.name={base}", "model.quantize=nf4", "grpo.temperature=0.8", "train.micro_tokens=4096"
    minitune.train(job.config, *settings, "train.steps=2", objective=objective)
    assert len(found) == len(drawn) == 2
    for by_group, (_, groups) in zip(found, drawn, strict=True):
        for i, group in enumerate(groups):
            sampled = torch.tensor([value for _, own in group for value in own])
            torch.testing.assert_close(by_group[i], sampled, atol=1e-4, rtol=0)


def test_a_group_is_one_tree_and_one_with_no_signal_takes_no_pass(job, drawn):
    job.train("train.steps=1", "train.batch_size=1")
    ((prompt,), (group,)) = drawn[0]
    answers = sum(len(tokens) for tokens, _ in group)
    assert job.metrics("tokens") == [4 * len(prompt) + answers]
    assert job.metrics("computed_tokens")[0] < len(prompt) + answers + 16

    saved = job.train(f"grpo.rewards={job.rewards}:constant")
    assert job.metrics("computed_tokens") == job.metrics("loss") == job.metrics("grad_norm") == [0, 0, 0]
    assert not any(tensor.any() for name, tensor in saved.items() if "lora_B" in name)
    job.train(f"grpo.rewards={job.rewards}:constant", "grpo.beta=0.1", "train.debug=true", "train.steps=1")
    assert job.metrics("computed_tokens")[0] > 0 and job.metrics("kl") == [0]


def test_a_forks_advantages_get_only_real_scores(job, monkeypatch):
    seen = []
    rewards = minitune.Policy.rewards

    def recorded(policy, groups):
        seen.append(rewards(policy, groups))
        return seen[-1]

    monkeypatch.setattr(minitune.Policy, "rewards", recorded)
    given = []
    minitune.train(job.config, *DESCENT, rewards=[evenness], advantages=lambda own: given.append(own) or [0] * len(own))
    assert given == [[reward for reward in group if reward is not None] for step in seen for group in step]
    assert job.metrics("computed_tokens") == [0, 0]
    with pytest.raises(minitune.UserError, match="another advantages"):
        minitune.train(job.config, *DESCENT, rewards=[evenness])
    with pytest.raises(minitune.UserError, match="a finite number for each"):
        minitune.train(job.config, restart=True, advantages=lambda own: [1.0])
