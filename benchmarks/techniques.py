"""What each technique contributes: LoRA of SmolLM2-135M on GSM8K, with one of them off at a time.

    python benchmarks/techniques.py --train gsm8k-train.jsonl

The last three rows give every example the same system prompt of 1,000 tokens. Work is traced, and speed is measured.
"""

import argparse
import contextlib
import io
import json
import statistics
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from unittest.mock import patch

from trainers import BATCH, settings_of

from minitune.checks.fast_paths import why_not
from minitune.cli import main as minitune
from minitune.data.packing import Packing
from minitune.hardware import detect
from minitune.ops.backend import BF16_SCORES

SYSTEM = "data.system=" + "Work in small steps, and check each sum. " * 100  # ten tokens each time
NO_BF16_SCORES = ("minitune.checks.fast_paths.why_not", lambda path, *rest: path == BF16_SCORES or why_not(path, *rest))
PATCHES = {
    "scores in fp32": NO_BF16_SCORES,
    "system prompt, shared, scores in fp32": NO_BF16_SCORES,
    "the allocator as it comes": ("minitune.planner.planned_model.tune_for_cpu", lambda: None),
    "no token skipped": ("minitune.planner.plan.Packing", lambda share, **others: Packing(share=share)),
}
SETTINGS = {  # for each row
    "all on": [],
    "scores in fp32": [],
    "the allocator as it comes": [],
    "no token skipped": [],
    "micro_tokens: 512": ["train.micro_tokens=512"],
    "share_prefix: false": ["train.share_prefix=false"],
    "system prompt, share_prefix: false": [SYSTEM, "train.share_prefix=false", "train.steps=2"],
    "system prompt, shared": [SYSTEM, "train.steps=2"],
    "system prompt, shared, scores in fp32": [SYSTEM, "train.steps=2"],
}


def measure(name: str, folder: Path, dtype: str) -> None:
    job = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "nf4": False, "dtype": dtype}
    settings = [*settings_of(job | {"rows": folder / "rows.jsonl", "output": folder / "run"}), *SETTINGS[name]]
    with patch(*PATCHES[name]) if name in PATCHES else contextlib.nullcontext():
        assert minitune(["train", "--restart", *settings]) == 0
        with contextlib.redirect_stdout(io.StringIO()) as plan:
            minitune(["plan", "--json", *settings])
    steps = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()][1:]
    speed = BATCH * len(steps) / sum(step["seconds"] for step in steps)
    figures = speed, steps[-1]["peak_memory_bytes"], json.loads(plan.getvalue())["flops_per_token"]
    (folder / "measured.json").write_text(json.dumps(figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=6, help="the first is not timed")
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16" if detect().bf16 else "fp32")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only", default="", metavar="WORD", help="the rows with it in their name")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return measure(args.worker, args.train, args.dtype)
    results: dict[str, list[list[float]]] = {name: [] for name in SETTINGS if args.only in name}
    with tempfile.TemporaryDirectory() as folder, args.train.open(encoding="utf-8") as file:
        Path(folder, "rows.jsonl").write_text("".join(islice(file, args.steps * BATCH)), encoding="utf-8")
        for name in [*results] * args.repeats:
            command = [sys.executable, __file__, "--train", folder, "--dtype", args.dtype, "--worker", name]
            subprocess.run(command, check=True, stdout=sys.stderr)
            results[name].append(json.loads(Path(folder, "measured.json").read_text()))
    print("| | Examples/s | Peak memory, GiB | GFLOP a token |\n|" + " --- |" * 4)
    for name, runs in results.items():
        speed, peak, flops = map(statistics.median, zip(*runs, strict=True))
        print(f"| {name} | {speed:.2f} | {peak / 2**30:.2f} | {flops / 1e9:.3f} |")


if __name__ == "__main__":
    main()
