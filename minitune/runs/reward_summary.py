"""What is said of a GRPO run's rewards. `steps` are the training lines of metrics.jsonl."""

import math
from statistics import fmean
from typing import Any

from minitune.config.objectives import GrpoConfig
from minitune.errors import counted

EARLY = 2  # the step after which a run with no signal is told so
LOW_ENTROPY = 0.02  # nats a token


def reward_lines(steps: list[dict[str, Any]], settings: GrpoConfig) -> list[str]:
    rewards = [line["reward"] for line in steps if line.get("reward") is not None]
    lines = []
    if rewards:
        n = math.ceil(len(rewards) / 10)
        over = f", as means of {n:,} steps" if n > 1 else ""
        lines.append(f"The samples' reward went from {fmean(rewards[:n]):.4g} to {fmean(rewards[-n:]):.4g}{over}.")
    warning = no_signal_warning(steps, settings)
    return [*lines, warning] if warning else lines


def no_signal_warning(steps: list[dict[str, Any]], settings: GrpoConfig) -> str | None:
    if steps and settings.mask_truncated and all(line.get("cut_off_share") == 1 for line in steps):
        return f"Warning: no group has had any signal: grpo.mask_truncated left out every answer. {_cut(settings)}"
    if not steps or any(line.get("no_signal_share") != 1 for line in steps):
        return None

    rewards = [line["reward"] for line in steps if line["reward"] is not None]
    if not rewards:
        why = "Every reward returned None. Check that grpo.rewards suit the data."
    elif fmean(line.get("cut_off_share", 0) for line in steps) > 0.9:
        why = _cut(settings)
    elif fmean(line.get("entropy", 1) for line in steps) < LOW_ENTROPY:
        why = "A prompt's samples are all but the same. Raise grpo.temperature."
    else:
        why = (
            f"The mean reward is {fmean(rewards):.4g}, so the task is too hard or too easy, or the reward does not see "
            "what differs. Read rollouts.jsonl. Give partial credit, raise grpo.samples, or begin with SFT."
        )
    return (
        f"Warning: in {counted(len(steps), 'step')}, no group has had any signal. All of a prompt's samples got the "
        f"same reward, so nothing has been learned. {why}"
    )


def _cut(settings: GrpoConfig) -> str:
    return f"The answers are cut off at grpo.max_tokens ({settings.max_tokens:,}). Raise it, or ask for shorter ones."
