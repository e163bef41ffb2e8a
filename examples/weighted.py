"""A weighted objective, on rows in memory: each answer counts as much as its votes, however long it is.

    python examples/weighted.py [key=value ...]

For a plain weight on each token's loss, `data.weight` is enough.
"""

import sys
from collections.abc import Sequence

import torch

import minitune

CONFIG = {"model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "train": {"steps": 10}, "output": "runs/weighted"}
ROWS = [  # synthetic
    {"prompt": "Name a colour.", "completion": "Teal.", "votes": 9},
    {"prompt": "Name a colour.", "completion": "Well, there are many, and one of them is red.", "votes": 1},
    {"prompt": "Name a fruit.", "completion": "Quince.", "votes": 4},
]


def voted_loss(model: minitune.Decoder, batch: minitune.Batch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    hidden = model.hidden_states(model.embed(batch.tokens), batch)
    losses = model.token_losses(hidden, batch.targets)  # one for each supervised token
    votes = batch.columns["votes"][batch.owners]  # each token gets its example's votes,
    lengths = torch.bincount(batch.owners)[batch.owners]  # and its answer's length
    return (votes * losses / lengths).sum(), {}


def total_votes(examples: Sequence[minitune.Example]) -> float:
    return sum(example.columns["votes"] for example in examples)


def show(line: dict[str, float]) -> None:
    print(f"step {line['step']}: loss {line['loss']:.3f}")


if __name__ == "__main__":
    objective = minitune.Objective(voted_loss, total_votes, columns=["votes"])
    minitune.train(CONFIG, *sys.argv[1:], objective=objective, data=ROWS, on_step=show)
