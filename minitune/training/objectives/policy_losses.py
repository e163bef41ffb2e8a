"""GRPO's three losses. Each gives every sampled token's loss, and whether it was clipped.

    A = the advantage of the token's episode        r = p / p_old, where p_old is from the model that sampled it

In a step's first update r is 1, and each has the gradient of -A log p. They differ in how they hold back later updates,
as the model moves away from the one that sampled.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from minitune.batch import Branches


class Sampled(NamedTuple):
    """A micro-batch's sampled tokens. Each tensor is [supervised]."""

    log_p: Tensor
    log_r: Tensor
    advantages: Tensor
    branches: Branches


def dapo(tokens: Sampled) -> tuple[Tensor, Tensor]:
    """-min(r A, clip(r, 0.8, 1.28) A): PPO's, with more room for an unlikely token to rise."""
    return _clipped(tokens.log_r.exp(), tokens.advantages, 0.2, 0.28)


def gspo(tokens: Sampled) -> tuple[Tensor, Tensor]:
    """The same, with one ratio for a whole episode: r = exp(the mean of its tokens' log r), in a narrow range."""
    branches = tokens.branches
    same_episode = branches.columns["episode"][:, None] == branches.columns["episode"]  # [branches, branches]
    sums = (same_episode * branches.sum(tokens.log_r)).sum(dim=1)
    lengths = (same_episode * branches.lengths).sum(dim=1)
    return _clipped((sums / lengths).exp()[branches.index], tokens.advantages, 0.0003, 0.0004)


def cispo(tokens: Sampled) -> tuple[Tensor, Tensor]:
    """-min(r, 5) A log p, with no gradient through r. A clipped token is still learned from."""
    ratios = tokens.log_r.detach().exp()
    return -ratios.clamp(max=5.0) * tokens.advantages * tokens.log_p, (ratios > 5.0) & (tokens.advantages > 0)


def _clipped(ratios: Tensor, advantages: Tensor, below: float, above: float) -> tuple[Tensor, Tensor]:
    free = ratios * advantages
    clipped = ratios.clamp(1 - below, 1 + above) * advantages
    return -torch.minimum(free, clipped), clipped < free


LOSSES = {"dapo": dapo, "gspo": gspo, "cispo": cispo}
