"""A reward model, by Bradley-Terry: the chance that the chosen answer is preferred is a sigmoid of the rewards' gap.

    reward = w . (the last token's hidden state)        loss = -log sigmoid(the chosen's reward - the rejected's)

Only the gap is learned, so a reward means something only beside another for the same prompt. A pair is one example
with two branches, so its prompt is computed once. And no logits are computed at all.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.batch import Batch, Example
from minitune.models.decoder import Decoder
from minitune.models.reward_model import RewardModel
from minitune.training.objective import Metrics, Objective
from minitune.training.objectives.weighted import total_weight

FIGURES = ("reward_accuracy", "reward_margin", "reward_chosen", "reward_rejected")


def reward_objective(weight: str | None) -> Objective:
    def bradley_terry(model: Decoder, batch: Batch) -> tuple[Tensor, Metrics]:
        rewards = branch_rewards(model, batch)  # chosen, rejected, chosen, rejected, ...
        chosen, rejected = rewards[0::2], rewards[1::2]
        losses = -F.logsigmoid(chosen - rejected)

        figures = dict(zip(FIGURES, (chosen > rejected, chosen - rejected, chosen, rejected), strict=True))
        weights = batch.branches.columns[weight][0::2] if weight else torch.ones_like(losses)
        return (weights * losses).sum(), {name: (weights * values).sum() for name, values in figures.items()}

    return Objective(bradley_terry, total_weight(weight), prepare=lambda policy, pairs: reading_last_tokens(pairs))


def reading_last_tokens(examples: Sequence[Example]) -> list[Example]:
    """A loss reads the tokens that predict a target. So each branch gets one after its end, and any will do."""

    def with_target(branch: Example) -> Example:
        return Example(np.append(branch.tokens, 0), np.arange(len(branch) + 1) == len(branch))

    return [example.with_branches([with_target(branch) for branch in example.branches]) for example in examples]


def branch_rewards(model: Decoder, batch: Batch) -> Tensor:
    """[branches], of examples that have been through `reading_last_tokens`."""
    assert isinstance(model, RewardModel)
    hidden = model.hidden_states(model.embed(batch.tokens), batch)
    return batch.branches.sum(model.rewards(hidden))
