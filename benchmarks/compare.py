"""minitune against TRL with PEFT, and against Liger and Unsloth where they run: speed, memory and start-up.

    python benchmarks/compare.py --train gsm8k-train.jsonl    # SmolLM2-135M on github.com/openai/grade-school-math
    python benchmarks/compare.py                              # nothing is fetched: random weights at 8B's shapes
    python benchmarks/compare.py --qwen3.5 --methods lora     # nor here: a mid-sized random Qwen3.5

The trainers take turns, each in a fresh process, on the same examples in each step. A peer tries larger and larger
passes until one is slower, and keeps its fastest. At 8B's shapes, the kernels are timed too. Exits with 1 if a trainer
fails, if the first step's losses differ by over 0.02, or if minitune's are on average over 0.02 above another's.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import mean, median
from typing import Any

from harness.markdown import table
from harness.shapes import GIB, LLAMA_8B, MID_QWEN3_5
from harness.trials import (
    BENCHMARKS,
    LOSS_LIMIT,
    PEERS,
    PLAIN_LOOP,
    ask,
    flags_of,
    in_words,
    is_installed,
    job_in,
    run_trial,
)
from trainers import BATCH, Job

WARM_UP = 2  # steps left out of the speed: they pay for compiling, and for first touches of memory
METHODS = {"lora": "LoRA", "qlora": "QLoRA"}
MICRO_BATCHES = (1, 2, 4, 8)
COLUMNS = ["", "Tokens/s (range)", "Of the limit", "Peak memory", "To the first step", "Loss less ours: first, mean"]


@dataclass(frozen=True)
class Result:
    """One whole run of one trainer."""

    way: Job  # its settings
    speed: float
    peak: int
    first_step: float
    losses: list[float]


Results = dict[str, list[Result]]  # each trainer's, one for each repeat
Series = list[Job]  # settings to try in turn, for as long as each is faster than the last


def peers_on(machine: dict[str, Any], plain_loop: bool) -> dict[str, list[Series]]:
    """Those that are installed, the plainest first."""
    installed = [name for name, peer in reversed(PEERS.items()) if is_installed(*peer.packages)]
    if machine["device"] != "cuda":
        if "TRL" not in installed:
            return {}
        if plain_loop:
            return {PLAIN_LOOP: [series(PEERS[PLAIN_LOOP].flags, False)], "TRL": [series({}, False)]}
        return {"TRL": [series({}, False)], "TRL, our allocator settings": [series({"tuned": True}, False)]}

    if "TRL" in installed:
        installed.remove(PLAIN_LOOP)
    dense = {} if is_installed("bitsandbytes") else {"nf4": False}
    peers = {}
    for name in installed:
        peers[name] = [series(flags_of(name, machine) | dense, recompute) for recompute in (False, True)]
    return peers


def series(flags: Job, recompute: bool) -> Series:
    return [flags | {"micro_batch": size, "recompute": recompute} for size in MICRO_BATCHES]


def ours_on(machine: dict[str, Any]) -> dict[str, list[Series]]:
    settings = {"minitune": [], "minitune, compiled": ["train.compile=true"]}
    if machine["device"] == "cuda":
        settings["minitune, plain"] = ["train.kernels=plain"]
    return {name: [[{"settings": its_settings}]] for name, its_settings in settings.items()}


def answer(task: str, request: Job) -> dict[str, Any]:
    finished, found = ask(task, request)
    if finished.problem:
        sys.exit(f"harness/workload.py {task} {finished.problem}. Its error is above.")
    return found


def measure(job: Job, way: Job, tokens: int) -> Result | None:
    """None if it failed, as a setting that runs out of memory does."""
    trial = run_trial(job | way)
    if trial.finished.problem:
        return None
    seconds = trial.step_seconds
    result = Result(way, tokens / sum(seconds[WARM_UP:]), trial.measured["peak"], seconds[0], trial.losses)
    print(f"{result.speed:,.0f} tokens/s with {way}", file=sys.stderr, flush=True)
    return result


def fastest(job: Job, all_series: list[Series], tokens: int) -> Result | None:
    """None if every way failed."""
    tops = []
    for ways in all_series:
        best = None
        for way in ways:
            result = measure(job, way, tokens)
            if result is None or (best and result.speed < best.speed):
                break
            best = result
        if best:
            tops.append(best)
    return max(tops, key=lambda result: result.speed, default=None)


def take_turns(
    job: Job, contenders: dict[str, dict[str, list[Series]]], tokens: int, repeats: int
) -> tuple[dict[str, Results], float]:
    """`contenders` and the results are by method, and then by trainer. Also returns the best matmul limit seen."""
    results: dict[str, Results] = {method: {name: [] for name in names} for method, names in contenders.items()}
    limit = 0.0
    for _ in range(repeats):
        for method, by_name in results.items():
            for name, runs in by_name.items():
                all_series = [[runs[0].way]] if runs else contenders[method][name]
                result = fastest(job | {"nf4": method == "qlora"}, all_series, tokens)
                if result:
                    runs.append(result)
            limit = max(limit, answer("machine", job)["matmul_limit"])
    return results, limit


def loss_gaps(runs: list[Result], results: Results) -> list[float]:
    """At each step, this trainer's loss less minitune's."""
    return [theirs - ours for theirs, ours in zip(runs[0].losses, results["minitune"][0].losses, strict=True)]


def all_ran_and_agree(results: Results) -> bool:
    if not all(results.values()):
        return False
    all_gaps = [loss_gaps(runs, results) for runs in results.values()]
    return all(abs(gaps[0]) <= LOSS_LIMIT and mean(gaps) >= -LOSS_LIMIT for gaps in all_gaps)


def typical(runs: list[Result]) -> Result:
    """The median of each figure."""
    return replace(
        runs[0],
        speed=median(run.speed for run in runs),
        peak=median(run.peak for run in runs),
        first_step=median(run.first_step for run in runs),
    )


def results_table(results: Results, speed_limit: float) -> str:
    """Ratios are to the first trainer that ran. `speed_limit` is the tokens/s that the matmul limit would give."""
    first = next(typical(runs) for runs in results.values() if runs)
    rows = []
    for name, runs in results.items():
        if not runs:
            rows.append([name, "failed", "", "", "", ""])
            continue
        result = typical(runs)
        speeds = [run.speed for run in runs]
        gaps = loss_gaps(runs, results)
        dense = ", not quantised" if result.way.get("nf4") is False else ""
        rows.append(
            [
                f"{name} ({in_words(result.way)}{dense})" if "micro_batch" in result.way else name,
                f"{result.speed:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f}), {result.speed / first.speed:.2f}x",
                f"{result.speed / speed_limit:.0%}",
                f"{result.peak / GIB:.2f} GiB, {result.peak / first.peak:.0%}",
                f"{result.first_step:.1f} s, {result.first_step / first.first_step:.0%}",
                f"{gaps[0]:+.3f}, {mean(gaps):+.3f}",
            ]
        )
    return table(COLUMNS, rows)


def qlora_shares(lora: Results, qlora: Results) -> str:
    rows = []
    for name in lora:
        if lora[name] and qlora.get(name) and qlora[name][0].way.get("nf4", True):
            rows.append([name, f"{typical(qlora[name]).speed / typical(lora[name]).speed:.0%}"])
    return table(["", "QLoRA's speed as a share of LoRA's"], rows)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    workload = parser.add_mutually_exclusive_group()
    workload.add_argument("--train", type=Path)
    workload.add_argument("--qwen3.5", dest="qwen3_5", action="store_true")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    peers_help = "the methods that the peers run too; with none named, minitune runs alone"
    parser.add_argument("--peers-in", nargs="*", choices=list(METHODS), default=list(METHODS), help=peers_help)
    skip_help = "leave out trainers with it in their name"
    parser.add_argument("--skip", nargs="+", default=[], metavar="WORD", help=skip_help)
    parser.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], help="by default, what `model.dtype: auto` gives")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, default=32, help="of the random model")
    args = parser.parse_args()
    if args.steps <= WARM_UP:
        parser.error(f"--steps must be over {WARM_UP}")
    if args.repeats < 1 or args.layers < 1:
        parser.error("--repeats and --layers must be at least 1")
    if any(word in "minitune" for word in args.skip):
        parser.error("--skip would leave out minitune, which the others are compared with")
    if args.train and not args.train.is_file():
        parser.error(f"--train: {args.train} is not a file")
    return args


def make_job(args: argparse.Namespace, folder: Path, machine: dict[str, Any]) -> Job:
    job = job_in(folder, machine)
    if args.qwen3_5:
        return job | {"qwen3_5": MID_QWEN3_5, "steps": args.steps, "longest": 400}
    if not args.train:
        return job | {"shape": asdict(replace(LLAMA_8B, layers=args.layers)), "steps": args.steps, "longest": 1100}
    with args.train.open(encoding="utf-8") as file:
        rows = list(islice(file, args.steps * BATCH))
    if len(rows) < args.steps * BATCH:
        sys.exit(f"{args.train} has {len(rows)} rows, and a step takes {BATCH}. Lower --steps.")
    Path(job["rows"]).write_text("".join(rows), encoding="utf-8")
    return job | {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def main() -> int:
    args = parse_arguments()
    machine = answer("machine", {"device": "auto", "dtype": args.dtype})
    print(f"{machine['name']}, {machine['dtype']}, torch {machine['torch']}", flush=True)
    peers = peers_on(machine, plain_loop=args.qwen3_5)
    if args.peers_in and not peers:
        print("No peer is installed. `bash scripts/setup.sh benchmark` installs TRL.", flush=True)
    contenders = {}
    for method in args.methods:
        everyone = (peers if method in args.peers_in else {}) | ours_on(machine)
        contenders[method] = {name: everyone[name] for name in everyone if not any(word in name for word in args.skip)}

    with tempfile.TemporaryDirectory() as folder:
        job = make_job(args, Path(folder), machine)
        steps = answer("prepare", job)
        tokens = sum(steps["tokens"][WARM_UP:])
        flops = sum(steps["flops"][WARM_UP:])
        by_method, limit = take_turns(job, contenders, tokens, args.repeats)
    limit = max(limit, machine["matmul_limit"])

    for method, results in by_method.items():
        if results["minitune"]:
            print(f"\n{METHODS[method]}, median of {args.repeats}. Matmul limit: {limit / 1e9:,.0f} GFLOP/s\n")
            print(results_table(results, limit * tokens / flops), flush=True)
        else:
            print(f"\n{METHODS[method]}: minitune failed. Its error is above.", flush=True)
    if by_method.keys() == METHODS.keys():
        print(f"\n{qlora_shares(by_method['lora'], by_method['qlora'])}", flush=True)

    passed = all(all_ran_and_agree(results) for results in by_method.values())
    if not args.train and not args.qwen3_5:
        passed &= subprocess.run([sys.executable, BENCHMARKS / "kernel_times.py"]).returncode == 0
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
