"""What a finished run says last: how it went, where its result is, and what to type next."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from minitune.errors import counted
from minitune.runs.best import Ending
from minitune.runs.folder import RunFolder
from minitune.runs.preference_summary import preference_lines
from minitune.runs.reward_summary import reward_lines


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
    elif steps:
        said.append(f"Training loss {_course(steps, 'loss', 1, total_steps)}.")
    said += preference_lines(steps, ending, folder.config.train.objective)
    said += _about_the_best(ending, is_chosen=folder.config.eval.best is not None)
    said += _scores(ending)

    program = _program()
    run = shlex.quote(str(folder.path))
    merged = shlex.quote(f"{folder.path}/merged")
    said += [
        f"Saved {folder.result}\n",
        "Next:",
        f"  {program} generate {run}",
        f"  {program} eval {run}",
        f"  {program} export {run} --to {merged}",
    ]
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
    peak = max(line["peak_memory_bytes"] for line in steps) / 2**30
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
