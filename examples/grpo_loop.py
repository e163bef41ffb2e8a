"""GRPO as a loop of your own: sample, score, and make the answers that beat their group likelier.

    python examples/grpo_loop.py quickstart-grpo [key=value ...]

It takes the same steps as `python train.py` does on that recipe, whose rows have the right answer in `total`.
Of the `grpo` keys, it reads only `samples` and `max_tokens`. Watch the reward: this loss shows no progress.
"""

import json
import sys
from pathlib import Path
from statistics import fmean, stdev

from torch import Tensor

import minitune


def policy_gradient(model: minitune.Decoder, batch: minitune.Batch) -> tuple[Tensor, dict[str, Tensor]]:
    hidden = model.hidden_states(model.embed(batch.tokens), batch)
    log_p = -model.token_losses(hidden, batch.targets)  # one for each sampled token
    ratios = (log_p - log_p.detach()).exp()  # p / p_sampling: it is 1, and its gradient is that of log p
    advantages = batch.branches.columns["advantage"][batch.branches.index]
    return -(ratios * advantages).sum(), {}


def rewards_of(trainer: minitune.Trainer, group: minitune.Example, right_answer: str) -> list[float]:
    """A group is one example: a prompt, with a branch for each answer."""
    answers = [trainer.decode(branch.tokens[branch.supervised], skip_stop_tokens=True) for branch in group.branches]
    return minitune.scorer("number")(completions=answers, expected=[right_answer] * len(answers))


def advantages_of(rewards: list[float]) -> list[float]:
    return [(reward - fmean(rewards)) / (stdev(rewards) + 1e-4) for reward in rewards]


def main(config: str, *overrides: str) -> None:
    trainer = minitune.Trainer(config, "output=runs/grpo-loop", "data.too_long=error", *overrides)
    with Path(trainer.config.data.train).open(encoding="utf-8") as lines:  # JSONL
        rows = [json.loads(line) for line in lines if line.strip()]
    objective = minitune.Objective(policy_gradient)  # its sum is divided by the step's sampled tokens

    for step in minitune.Schedule(trainer.config.train, rows).steps():
        groups = trainer.sample(trainer.encode(step.examples, prompts=True), temperature=1.0)
        rewards = [rewards_of(trainer, group, row["total"]) for group, row in zip(groups, step.examples, strict=True)]
        groups = [group.with_columns(advantage=advantages_of(own)) for group, own in zip(groups, rewards, strict=True)]
        metrics = trainer.forward_backward(groups, objective)
        trainer.optim_step(step.lr)
        if trainer.ranks.is_main:
            print(f"step {step.number}: loss {metrics['loss']:.6f}, reward {fmean(map(fmean, rewards)):.3f}")

    trainer.save(trainer.config.output)


if __name__ == "__main__":
    main(*sys.argv[1:])
