"""What is said of a run on preference data, beside its loss."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from minitune.runs.best import Ending

COLLAPSE = 0.5  # nats a token. The chosen answers' tokens are then 40% less likely than they were.


def headline_figures(values: Mapping[str, float]) -> dict[str, str]:
    """Of an evaluation, if it has them."""
    if "eval_reward_accuracy" not in values:
        return {}
    margin = values.get("eval_reward_margin", math.nan)
    return {"reward accuracy": f"{values['eval_reward_accuracy']:.1%}", "margin": f"{margin:.4g}"}


def preference_lines(steps: list[dict[str, Any]], ending: Ending, objective: str) -> list[str]:
    """`steps` are the training lines of metrics.jsonl."""
    before, result = ending.after(0), ending.after(ending.result_step)
    lines = []
    if result and "eval_reward_accuracy" in result.values:
        figures = headline_figures(result.values)
        line = f"Held-out reward accuracy is {figures['reward accuracy']}, with a margin of {figures['margin']}"
        if before and objective in ("orpo", "simpo"):  # with a reference, every reward starts at 0
            line += f", against {headline_figures(before.values).get('reward accuracy')} before"
        lines.append(f"{line}.")

    if before and result and "eval_chosen_loss" in before.values.keys() & result.values.keys():
        first, last = before.values["eval_chosen_loss"], result.values["eval_chosen_loss"]
    else:
        losses = [line["chosen_loss"] for line in steps if line.get("chosen_loss") is not None]
        n_averaged = math.ceil(len(losses) / 10)
        first, last = (fmean(losses[:n_averaged]), fmean(losses[-n_averaged:])) if losses else (0, 0)
    if last - first > COLLAPSE:
        fix = "Lower train.lr" if objective in ("orpo", "kto") else "Lower train.lr, or set preference.sft_weight=1"
        lines.append(
            f"Warning: the chosen answers' likelihood collapsed. Their loss went from {first:.3g} to {last:.3g} a "
            f"token, so the model may now write worse than either answer. Read some of its answers. {fix}."
        )
    return lines
