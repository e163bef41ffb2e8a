"""Another objective: learn the answers, and pay for drifting from where the run began.

    python examples/stay_close.py quickstart [key=value ...]

With r = p_start / p_tuned for each supervised token, r - 1 - log r is never negative, and is zero where the two agree.
After `model.adapter`, the start includes that adapter. `model.adapters_off()` would be the raw base model.
"""

import sys

from torch import Tensor

import minitune
from minitune import Batch, Decoder

WEIGHT = 0.1


def token_losses(model: Decoder, batch: Batch) -> Tensor:
    return model.token_losses(model.hidden_states(model.embed(batch.tokens), batch), batch.targets)


def stay_close(model: Decoder, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """Sums, never means: they are divided for you, by the whole step's supervised tokens."""
    with model.as_started():
        start = token_losses(model, batch)
    tuned = token_losses(model, batch)
    log_r = tuned - start
    drift = (log_r.expm1() - log_r).sum()
    return tuned.sum() + WEIGHT * drift, {"drift": drift}  # `drift` is logged in metrics.jsonl


if __name__ == "__main__":
    minitune.train(sys.argv[1], "output=runs/stay-close", *sys.argv[2:], objective=minitune.Objective(stay_close))
