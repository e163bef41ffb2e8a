"""How a run went: the lines that it ends with."""

import math
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from minitune.config.objectives import GrpoConfig
from minitune.errors import counted
from minitune.hardware import GIB
from minitune.run.best import OF_SOURCE, Ending
from minitune.run.folder import RunFolder
from minitune.scorers.user_code import IN_PYTHON

COLLAPSE = 0.5  # nats a token. The chosen answers' tokens are then 40% less likely than they were.
EARLY = 2  # the step after which a run with no signal is told so
LOW_ENTROPY = 0.02  # nats a token


def summary(lines: list[dict[str, Any]], total_steps: int, folder: RunFolder, ending: Ending) -> str:
    """`lines` are those of metrics.jsonl, which may have lost some."""
    steps = [line for line in lines if "loss" in line]
    evaluations = [line for line in lines if "eval_loss" in line]
    said = []
    if steps:
        said.append(_speed(steps, ending.last_step))
    if ending.last_step < total_steps:
        said.append(
            f"Stopped early, at step {ending.last_step:,} of {total_steps:,}: {ending.criterion.name} had no new best "
            f"in {counted(folder.config.eval.patience or 0, 'evaluation')}."
        )
    if folder.config.train.objective == "grpo":
        said += reward_lines(steps, folder.config.grpo)
    elif evaluations:
        said.append(f"Eval loss {_course(evaluations, 'eval_loss', 0, total_steps)}.")
        for key in (key for key in evaluations[-1] if key.startswith(OF_SOURCE)):
            own = [line for line in evaluations if line.get(key) is not None]
            said.append(f"  On {key.removeprefix(OF_SOURCE)}, it {_course(own, key, 0, total_steps)}.")
    elif steps:
        said.append(f"Training loss {_course(steps, 'loss', 1, total_steps)}.")
    said += preference_lines(steps, ending, folder.config.train.objective)
    said += _about_the_best(ending, is_chosen=folder.config.eval.best is not None)
    said += _scores(ending)

    program = _program()
    run = shlex.quote(str(folder.path))
    merged = shlex.quote(f"{folder.path}/merged")
    config = folder.config
    tools = [one.replace(f'"{IN_PYTHON}:', '"FILE.py:') for one in config.grpo.agent_overrides.values()]
    with_tools = shlex.join([str(folder.path), *tools])
    commands = {"generate": with_tools, "eval": with_tools, "export": f"{run} --to {merged}"}
    if config.objective == "reward":
        del commands["generate"]
    if config.objective == "on-policy distill" and not (config.eval.metrics or config.eval.labels):
        del commands["eval"]  # prompts have no loss
    said += [f"Saved {folder.result}\n", "Next:", *(f"  {program} {name} {rest}" for name, rest in commands.items())]
    return "\n".join(said)


def loss_text(loss: float) -> str:
    """A run that diverges has losses of thirty digits."""
    return f"{loss:.4f}" if abs(loss) < 1e5 else f"{loss:.3e}"


def _about_the_best(ending: Ending, is_chosen: bool) -> list[str]:
    best, last = ending.best, ending.after(ending.last_step)
    if best is None:
        return []
    key, name = ending.criterion.key, ending.criterion.name
    said = f"The best {name} was {loss_text(best.values[key])}, at step {best.step:,}"
    if last and last is not best and key in last.values:
        said += f", against {loss_text(last.values[key])} at the end"

    if is_chosen:
        lines = [f"{said}. The result has the weights of step {ending.result_step:,}."]
    elif best is last:
        return []
    else:
        kept = f" Its weights are in {ending.best_path}." if ending.best_path else ""
        lines = [f"{said}.{kept} With eval.best={key}, the result is the best one."]
    if best.step == 0:
        lines.append(f"Step 0 is the model before training, so this run did not improve its {name}.")
    return lines


def _scores(ending: Ending) -> list[str]:
    """Each scorer's, before training and for the result."""
    before, result = ending.after(0), ending.after(ending.result_step)
    lines = []
    for name, mean in result.means.items() if result else ():
        earlier = f"{before.means[name]} before, and " if before and name in before.means else ""
        lines.append(f"{name}: {earlier}{mean} after.")
    return ["Held-out answers, with 95% intervals:", *(f"  {line}" for line in lines)] if lines else []


def _speed(steps: list[dict[str, Any]], total_steps: int) -> str:
    tokens = sum(line["tokens"] for line in steps)
    seconds = sum(line["seconds"] for line in steps)
    peak = max(line["peak_memory_bytes"] for line in steps) / GIB
    count = counted(total_steps, "step")
    if len(steps) < total_steps:
        count += f". The {len(steps):,} that metrics.jsonl holds ran"
    return (
        f"{count} in {tqdm.format_interval(seconds)}, at {tokens / seconds:,.0f} tokens/s and a peak of {peak:.2f} GiB."
    )


def _course(lines: list[dict[str, Any]], key: str, first_step: int, last_step: int) -> str:
    """The steps are named unless they are the run's first and last."""
    first, last = lines[0], lines[-1]
    start, end = loss_text(first[key]), loss_text(last[key])
    if first is last:
        return f"was {end} at step {last['step']:,}"
    if (first["step"], last["step"]) == (first_step, last_step):
        return f"went from {start} to {end}"
    return f"went from {start} at step {first['step']:,} to {end} at step {last['step']:,}"


def _program() -> str:
    """As it can be typed here, whether or not the environment is activated."""
    python = Path(sys.executable)
    on_path = shutil.which("minitune")
    if on_path and Path(on_path).parent == python.parent:
        return "minitune"
    if python.is_relative_to(Path.cwd()):
        python = python.relative_to(Path.cwd())
    return f"{shlex.quote(str(python))} -m minitune"


def headline_figures(values: Mapping[str, float]) -> dict[str, str]:
    """Of an evaluation, if it has them."""
    losses = {key.removeprefix("eval_"): loss_text(loss) for key, loss in values.items() if key.startswith(OF_SOURCE)}
    if "eval_reward_accuracy" not in values:
        return losses
    margin = values.get("eval_reward_margin", math.nan)
    return losses | {"reward accuracy": f"{values['eval_reward_accuracy']:.1%}", "margin": f"{margin:.4g}"}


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
        n_averaged = max(math.ceil(len(losses) / 10), min(5, len(losses) // 2))  # one batch may be harder than another
        first, last = (fmean(losses[:n_averaged]), fmean(losses[-n_averaged:])) if losses else (0, 0)
    if last - first > COLLAPSE:
        fix = "Lower train.lr" if objective in ("orpo", "kto") else "Lower train.lr, or set preference.sft_weight=1"
        lines.append(
            f"Warning: the chosen answers' likelihood collapsed. Their loss went from {first:.3g} to {last:.3g} a "
            f"token, so the model may now write worse than either answer. Read some of its answers. {fix}."
        )
    return lines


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
    if not rewards:  # `Rewards` stops such a run
        return None
    if fmean(line.get("cut_off_share", 0) for line in steps) > 0.9:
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
