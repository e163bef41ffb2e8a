"""The stages of gpu_report.py that train: the random model, minitune's speed, plan and profile, and its peers'."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any

from harness.markdown import end_of, table
from harness.shapes import GIB, Shape
from harness.trials import LOSS_LIMIT, PEERS, Trial, ask, in_words, is_installed, job_in, run_trial
from trainers import ALPHA, BATCH, RANK, Job

from report.peer_search import Attempt, Search, ways_to_try
from report.stages import FAILED, NOT_RUN, PASSED, SKIPPED, Outcome, failure

WARM_UP = 3  # steps that pay for compiling, and for the allocator's growth
TIMED = 10
FEWEST_TIMED = 4  # that give a speed, in a run that was cut short
PROFILED = WARM_UP + TIMED + 1  # the last step's number
FAST_CARD = 60e12  # FLOP/s. A slower one gets shorter rows, so that its steps fit in the time.
PLAN_LIMIT = 0.05
COLUMNS = ["Trainer", "Settings", "Tokens/s (range)", "Of the limit", "Peak, GiB", "First step, s", "Loss: first, last"]


class Training:
    """What these stages hand on to each other. Each public method is one of them."""

    def __init__(self, folder: Path, env: dict[str, str], peers: list[str], shape: Shape) -> None:
        self.folder = folder
        self.env = env
        self.peer_names = peers
        self.machine: dict[str, Any] = {}
        self.shape = shape
        self.job: Job = {}
        self.steps: dict[str, list[int]] = {}  # each one's tokens and FLOPs
        self.ours: Trial | None = None

    def write_model(self, machine: dict[str, Any], deadline: float) -> Outcome:
        self.machine = machine
        longest = 44  # the most tokens in a row
        if machine["device"] == "cuda":
            longest = 1100 if machine["matmul_limit"] >= FAST_CARD else 275
        self.job = job_in(self.folder, machine) | {"shape": asdict(self.shape), "steps": PROFILED, "longest": longest}
        finished, steps = ask("prepare", self.job, deadline, self.env)
        if finished.problem:
            return failure(finished)
        self.steps = steps
        details = (
            f"Random weights in {machine['dtype']}. Every trainer has adapters of rank {RANK} and alpha {ALPHA} on "
            f"all linears, and the same steps: {BATCH} examples, and {median(steps['tokens']):,.0f} tokens in the "
            f"median one. A speed is the median of {TIMED} steps, after {WARM_UP} that are not timed. The limit is "
            "a large matmul's best rate, over a step's least FLOPs."
        )
        return Outcome(PASSED, f"The shapes of {self.shape.name}, with {self.shape.layers} blocks.", details)

    def minitune(self, deadline: float) -> Outcome:
        if not self.steps:
            return Outcome(NOT_RUN, "There is no model.")
        self.ours = run_trial(self.job | {"nf4": True, "profile": PROFILED}, deadline, self.env)
        figures = table(COLUMNS, [self._our_row(self.ours)])
        if self.ours.finished.problem:
            failed = failure(self.ours.finished)
            return replace(failed, details=f"{figures}\n\n{failed.details}")
        warnings = end_of(self.ours.finished.output)  # they name any fast path that fell back
        return Outcome(PASSED, f"QLoRA at {self._speed(self.ours):,.0f} tokens/s.", f"{figures}\n\n{warnings}")

    def plan(self, deadline: float) -> Outcome:
        if self.ours is None:
            return Outcome(NOT_RUN, "minitune did not run.")
        if len(self.ours.losses) < WARM_UP + TIMED:  # the heaviest step may be any of them
            return Outcome(NOT_RUN, "minitune did not take all its steps.")
        planned = self.ours.measured["planned"]
        peak = self.ours.measured["peak"]
        if self.machine["device"] != "cuda":
            return Outcome(SKIPPED, f"Planned {planned / 2**20:.1f} MiB. A CPU's allocator keeps no peak.")
        error = planned / peak - 1
        summary = (
            f"Planned {planned / GIB:.2f} GiB, measured {peak / GIB:.2f}: {error:+.1%}, of ±{PLAN_LIMIT:.0%} allowed."
        )
        return Outcome(PASSED if abs(error) <= PLAN_LIMIT else FAILED, summary)

    def profile(self, deadline: float) -> Outcome:
        measured = self.ours.measured if self.ours else {}
        if "profile_error" in measured:
            return Outcome(FAILED, "PyTorch's profiler failed.", end_of(measured["profile_error"]))
        if self.ours is None or "profile" not in measured:
            return Outcome(NOT_RUN, "minitune did not finish the step that is profiled.")

        profile = measured["profile"]
        busy = profile["busy"]
        tokens = self.steps["tokens"][PROFILED - 1]
        usual_seconds = tokens / self._speed(self.ours)
        rows = []
        for name, launches, seconds in profile["top"]:
            rows.append([f"`{_shortened(name)}`", f"{launches:,}", f"{1000 * seconds:.1f}", f"{seconds / busy:.1%}"])
        details = (
            f"One more step of minitune's, of {tokens:,} tokens. Its kernels and copies ran for {1000 * busy:,.0f} ms "
            f"of {1000 * profile['seconds']:,.0f}. The profiler slows the host: at the timed steps' speed, this one "
            f"would take {1000 * usual_seconds:,.0f} ms.\n\n"
        ) + table(["Kernel", "Launches", "ms", "Of the busy time"], rows)
        summary = f"{profile['launches']:,} launches in a step. Busy for {busy / profile['seconds']:.0%} of it."
        return Outcome(PASSED, summary, details)

    def peers(self, deadline: float) -> Outcome:
        if not self.steps:
            return Outcome(NOT_RUN, "There is no model.")
        ways, notes = self._peers_to_try()
        if not any(is_installed(*PEERS[name].packages) for name in self.peer_names):
            return Outcome(SKIPPED, "No peer is installed, so minitune ran alone.", "\n\n".join(notes))
        if not ways:
            return Outcome(NOT_RUN, "No peer that is installed fits on the GPU.", "\n\n".join(notes))

        search = Search(lambda way, until: run_trial(self.job | way, until, self.env), self._speed, deadline)
        attempts = search.through(ways)
        tried = {attempt.name for attempt in attempts}
        notes += [f"{name}: no time was left." for name in ways if name not in tried]
        for attempt in attempts:
            finished = attempt.trial.finished
            if finished.problem and (not attempt.trial.ran_out_of_memory or attempt is attempts[-1]):
                notes.append(f"{attempt.name} ({in_words(attempt.way)}) {finished.problem}:")
                notes.append(end_of(finished.output))
        rows = [self._row(attempt.name, self._settings(attempt.way), attempt.trial) for attempt in attempts]
        if self.ours:
            rows.insert(0, self._our_row(self.ours))
        return replace(self._verdict(attempts), details="\n\n".join([table(COLUMNS, rows), *notes]))

    def _peers_to_try(self) -> tuple[dict[str, list[Job]], list[str]]:
        """Each one's ways, and why the others are left out."""
        ways = {}
        notes = []
        for name in self.peer_names:
            missing = [package for package in PEERS[name].packages if not is_installed(package)]
            its_ways = ways_to_try(name, self.shape, self.job["longest"], self.machine)
            if missing:
                notes.append(f"{name}: {missing[0]} is not installed.")
            elif not its_ways:
                notes.append(f"{name}: the dense model does not fit. Install bitsandbytes, or pass fewer --layers.")
            elif self.machine["device"] == "cuda":
                ways[name] = its_ways
            else:
                ways[name] = its_ways[1:2]  # one way, which has several passes in a step
        return ways, notes

    def _verdict(self, attempts: list[Attempt]) -> Outcome:
        """Against the fastest. Before the first update every trainer has the same model, so those losses must agree."""
        timed = [attempt for attempt in attempts if self._speed(attempt.trial)]
        if not timed:
            return Outcome(FAILED, "No peer ran for long enough to be timed.")
        best = max(timed, key=lambda attempt: self._speed(attempt.trial))
        speed = self._speed(best.trial)
        summary = f"The fastest is {best.name} ({self._settings(best.way)}), at {speed:,.0f} tokens/s."
        if self.ours is None or not self._speed(self.ours):
            return Outcome(PASSED, summary)

        gap = abs(best.trial.losses[0] - self.ours.losses[0])
        summary += (
            f" minitune runs at {self._speed(self.ours) / speed:.2f}x that."
            f" The first losses differ by {gap:.4f}, of {LOSS_LIMIT} allowed."
        )
        if not all(math.isfinite(loss) for loss in best.trial.losses):
            return Outcome(FAILED, f"{summary} The peer's loss did not stay finite.")
        return Outcome(PASSED if gap <= LOSS_LIMIT else FAILED, summary)

    def _step_speeds(self, trial: Trial) -> list[float]:
        steps = list(zip(self.steps["tokens"], trial.step_seconds, strict=False))
        return [tokens / seconds for tokens, seconds in steps[WARM_UP : WARM_UP + TIMED]]

    def _speed(self, trial: Trial) -> float:
        """0 if too few steps were timed. The median is not moved by a kernel that compiles late."""
        speeds = self._step_speeds(trial)
        return median(speeds) if len(speeds) >= FEWEST_TIMED else 0

    def _settings(self, way: Job) -> str:
        return f"{'QLoRA' if way['nf4'] else 'LoRA, not quantised'}, {self.job['dtype']}, {in_words(way)}"

    def _our_row(self, ours: Trial) -> list[str]:
        return self._row("minitune", f"QLoRA, {self.job['dtype']}, {ours.measured.get('settings', 'no plan')}", ours)

    def _row(self, name: str, settings: str, trial: Trial) -> list[str]:
        speed = self._speed(trial)
        if not speed:
            problem = "ran out of memory" if trial.ran_out_of_memory else trial.finished.problem
            return [name, settings, f"{problem} after {len(trial.losses)} steps", "", "", "", ""]
        speeds = self._step_speeds(trial)
        cut_short = f", in only {len(speeds)} steps" if len(speeds) < TIMED else ""
        flops_a_token = sum(self.steps["flops"]) / sum(self.steps["tokens"])
        return [
            name,
            settings,
            f"{speed:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f}){cut_short}",
            f"{speed * flops_a_token / self.machine['matmul_limit']:.0%}",
            f"{trial.measured['peak'] / GIB:.2f}",
            f"{trial.step_seconds[0]:.0f}",
            f"{trial.losses[0]:.4f}, {trial.losses[-1]:.4f}",
        ]


def _shortened(kernel: str) -> str:
    """PyTorch's kernels are templates, whose names say what they do only after a long start."""
    for noise in ("void ", "at::native::", "(anonymous namespace)::", "c10::"):
        kernel = kernel.replace(noise, "")
    return kernel[:140]
