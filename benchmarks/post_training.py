"""DPO, GRPO, reward models and on-policy distillation against TRL's trainers, with LoRA on SmolLM2-135M-Instruct.

    python benchmarks/post_training.py dpo --train gsm8k-train.jsonl      # github.com/openai/grade-school-math
    python benchmarks/post_training.py grpo --train gsm8k-train.jsonl --sizes 4 8 16

A pair's prompt is a problem after some solved ones, about 400 tokens that no other pair shares. Its answers are its own
solution and another problem's, about 100 tokens each. GRPO's reward differs within every group, so none is skipped.
In distillation, SmolLM2-360M-Instruct corrects one answer to each problem, by reverse KL.

The trainers take turns, each in a fresh process. TRL tries larger and larger passes until one is slower, and a static
cache if it samples, and keeps its fastest. On a CPU, it then runs with our allocator settings too.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from statistics import median
from typing import Any

from harness.markdown import end_of, table
from harness.shapes import GIB
from harness.trials import Trial, in_words, run_trial
from trainers import BATCH, SAMPLES, Job

import minitune
from minitune.checks.choose import choose_dtype
from minitune.hardware import DTYPE_NAMES, detect

WARM_UP = 1  # steps left out of the speed
PROMPT_TOKENS = range(380, 421)
ANSWER_TOKENS = range(85, 116)
Row = dict[str, Any]


def pairs(problems: list[Row], model: minitune.Model) -> Iterator[Row]:
    solutions = [row for row in problems if len(model.tokenizer.encode(row["answer"])) in ANSWER_TOKENS]
    for number, (own, other) in enumerate(pairwise(solutions)):
        prompt = own["question"]
        for solved in problems[number : number + 30]:
            longer = f"{solved['question']}\n{solved['answer']}\n\n{prompt}"
            length = len(model.prompts.encode(longer))
            if length < PROMPT_TOKENS.stop:
                prompt = longer
            if length in PROMPT_TOKENS:
                break
        prompt = f"{number}. {prompt}"
        answers = {"chosen": own["answer"], "rejected": other["answer"]}
        turns = {side: [{"role": "assistant", "content": text}] for side, text in answers.items()}
        yield {"prompt": [{"role": "user", "content": prompt}], **turns}


def measure(job: Job) -> Trial:
    trial = run_trial(job, deadline=time.monotonic() + 3600)
    if trial.finished.problem:
        sys.exit(f"A trainer {trial.finished.problem}:\n{end_of(trial.finished.output)}")
    name = f"TRL, {in_words(job)}" if "micro_batch" in job else "minitune"
    print(f"{name}: {seconds_a_step(trial):.1f} s a step, {trial.measured['peak'] / GIB:.2f} GiB", file=sys.stderr)
    return trial


def seconds_a_step(trial: Trial) -> float:
    if "began" in trial.measured:  # what comes before the first step counts too
        return float(trial.measured["times"][-1] - trial.measured["began"]) / len(trial.step_seconds)
    return sum(trial.step_seconds[WARM_UP:]) / len(trial.step_seconds[WARM_UP:])


def fastest_of_trl(job: Job, sizes: list[int]) -> tuple[Job, Trial]:
    best = None
    for size in sizes:
        way = job | {"micro_batch": size, "recompute": False}
        trial = measure(way)
        if best and seconds_a_step(trial) > seconds_a_step(best[1]):
            break
        best = way, trial
    assert best is not None
    if job["objective"] in ("grpo", "distill"):
        way = best[0] | {"cache": "static"}
        best = min(best, (way, measure(way)), key=lambda one: seconds_a_step(one[1]))
    return best


def compare(job: Job, rows: list[Row], unit: str, per_step: int, sizes: list[int], repeats: int) -> str:
    """A table of the trainers. A step has `per_step` of the `unit`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        job = job | {"rows": str(path), "nf4": False}
        way, first = fastest_of_trl(job, sizes)
        ways = {
            f"TRL, {in_words(way)}": way,
            "TRL, with our allocator settings": way | {"tuned": True},
            "minitune": job,
        }
        if job["device"] != "cpu":
            del ways["TRL, with our allocator settings"]
        trials: dict[str, list[Trial]] = {name: [] for name in ways}
        for repeat in range(repeats):
            for name, one in ways.items():
                trials[name].append(first if one is way and repeat == 0 else measure(one))

    speeds = [median(per_step / seconds_a_step(trial) for trial in own) for own in trials.values()]
    peaks = [median(trial.measured["peak"] for trial in own) / GIB for own in trials.values()]
    lines = [
        [name, f"{speed:.2f} ({speed / speeds[0]:.2f}x)", f"{peak:.2f} GiB ({peak / peaks[0]:.0%})"]
        for name, speed, peak in zip(trials, speeds, peaks, strict=True)
    ]
    return f"{detect().name}, {job['dtype']}\n\n{table(['', f'{unit}/s', 'Peak memory'], lines)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("objective", choices=["dpo", "grpo", "reward", "distill"])
    parser.add_argument("--train", type=Path, required=True, help="JSONL with a `question` and an `answer` in each row")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--batch-size", type=int, default=BATCH, help="pairs, or prompts")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4, 8], help="of TRL's passes")
    args = parser.parse_args()

    hardware = detect()
    dtype = DTYPE_NAMES[choose_dtype("auto", hardware, "auto")]
    problems = [json.loads(line) for line in args.train.read_text(encoding="utf-8").splitlines()]
    if args.objective in ("dpo", "reward"):
        unit, per_step = "Pairs", args.batch_size
        source = pairs(problems, minitune.load(args.model))
    else:
        unit, per_step = "Samples", args.batch_size * (SAMPLES if args.objective == "grpo" else 1)
        source = ({"prompt": [{"role": "user", "content": row["question"]}]} for row in problems)
    rows = list(islice(source, args.steps * args.batch_size))
    job = {"objective": args.objective, "model": args.model, "teacher": args.teacher, "batch_size": args.batch_size}
    job |= {"device": hardware.kind, "dtype": dtype}
    print(compare(job, rows, unit, per_step, args.sizes, args.repeats))


if __name__ == "__main__":
    main()
