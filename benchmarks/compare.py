"""minitune against TRL with PEFT, and against Liger and Unsloth where they run: speed, memory and start-up.

    python benchmarks/compare.py --train gsm8k-train.jsonl    # SmolLM2-135M on github.com/openai/grade-school-math
    python benchmarks/compare.py                              # nothing is fetched: random weights at 8B's shapes

The trainers take turns, each in a fresh process, on the same examples in the same order. A peer's settings are
tried once each, and its fastest is kept. With no --train, the kernels are timed too. Exits with 1 if the
first step's losses differ by over 0.02, or if minitune's are on average over 0.02 above another trainer's.
"""

import argparse
import importlib.util
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from kernel_times import best_time, print_kernel_times
from trainers import BATCH, settings_of

from minitune.config.reader import read_config
from minitune.data.dataset import load_dataset
from minitune.hardware import DTYPES, detect
from minitune.models.decoder import Decoder
from minitune.models.families import read_spec
from minitune.ops.backend import Backend
from minitune.weights.source import ModelSource
from minitune.weights.write import write_files
from tests.support.tiny import LLAMA_8B, write_config, write_tokenizer

WARM_UP = 2  # steps left out of the speed: they pay for compiling, and for first touches of memory
HARDWARE = detect()
DEVICE = torch.device(HARDWARE.kind)
DTYPE = "bf16" if HARDWARE.bf16 else "fp16" if HARDWARE.kind == "cuda" else "fp32"
Job = dict[str, Any]


class Result(NamedTuple):
    speed: float
    peak: int
    first_step: float
    losses: list[float]


def contenders() -> dict[str, list[Job]]:
    """Each with the settings to try."""
    has = {name: importlib.util.find_spec(name) is not None for name in ("trl", "liger_kernel", "unsloth")}
    ours = {"minitune": [{}], "minitune, compiled": [{"settings": ["train.compile=true"]}]}
    if HARDWARE.kind != "cuda":
        trl = [{"micro_batch": size, "recompute": False} for size in (1, 2)]  # its defaults are half as fast
        tuned = [trl[0] | {"tuned": True}]
        return ({"TRL": trl, "TRL, our allocator settings": tuned} if has["trl"] else {}) | ours
    ways = [{"micro_batch": size, "recompute": again} for size, again in ((8, False), (2, False), (8, True), (2, True))]
    peers = {
        "TRL": ("trl", {}),
        "TRL with Liger": ("liger_kernel", {"liger": True}),
        "Unsloth": ("unsloth", {"unsloth": True}),
    }
    present = {name: [way | flags for way in ways] for name, (package, flags) in peers.items() if has[package]}
    return present | {"minitune, plain": [{"settings": ["train.kernels=plain"]}]} | ours


def write_random_job(folder: Path, rows: int, layers: int) -> tuple[str, list[str]]:
    """Speed does not depend on the weights' values. The synthetic rows have 300 to 1,100 tokens."""
    spec = read_spec(write_config(folder, LLAMA_8B | {"num_hidden_layers": layers}))
    slots = Decoder(spec, DTYPES[DTYPE], Backend()).to(DTYPES[DTYPE]).state_dict()
    write_files(
        folder, slots, lambda name: torch.randn(slots[name].shape, device=DEVICE) * 0.02 + (slots[name].ndim == 1)
    )
    rng = random.Random(0)
    texts = ("".join(rng.choices("0123456789", k=rng.randrange(150, 550))) for _ in range(2 * rows))
    return str(write_tokenizer(folder, pad_token="</s>")), [
        json.dumps({"question": q, "answer": next(texts)}) + "\n" for q in texts
    ]


def describe(job: Job) -> tuple[int, int]:
    """Writes the tokens for the peers. Returns the timed tokens, and the least FLOPs that training on them takes."""
    source = ModelSource(config := read_config(None, settings_of(job)))
    examples = load_dataset(config.data, source.tokenizer, source.spec.vocab, 0).train
    rows = [
        {
            "input_ids": e.tokens.tolist(),
            "labels": [int(t) if s else -100 for t, s in zip(e.tokens, e.supervised, strict=True)],
        }
        for e in examples
    ]
    Path(job["tokens"]).write_text(json.dumps(rows))
    model, timed = source.build(DTYPES[DTYPE], Backend()), examples[WARM_UP * BATCH :]
    spec, tokens = source.spec, sum(map(len, timed))
    per_token = sum(
        4 * x.inputs * x.outputs + 6 * (x.lora.A.numel() + x.lora.B.numel()) for x in model.linears().values()
    )
    attention = sum(6 * len(e) ** 2 for e in timed) * spec.heads * spec.head_dim * spec.layers
    return tokens, tokens * per_token + attention + 4 * model.head.numel() * sum(e.n_supervised for e in timed)


def run(job: Job, tokens: int) -> Result | None:
    """None if it failed, as a setting that runs out of memory does."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "job.json")).write_text(json.dumps(job | {"output": f"{folder}/run"}))
        caches = {"MINITUNE_CACHE": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}  # so every start is cold
        command, started = [sys.executable, Path(__file__).with_name("trainers.py"), path], time.time()
        if subprocess.run(command, stdout=sys.stderr, env=os.environ | caches).returncode:
            return None
        measured = json.loads(path.read_text())
    times, losses = zip(*measured["steps"], strict=True)
    return Result(tokens / (times[-1] - times[WARM_UP - 1]), measured["peak"], times[0] - started, list(losses))


def try_each(job: Job, ways: list[Job], tokens: int) -> list[tuple[Result, Job]]:
    """Recomputing only adds work, so a setting that ran without it is not tried with it."""
    tried: list[tuple[Result, Job]] = []
    for way in ways:
        if way.get("recompute") and any(earlier == way | {"recompute": False} for _, earlier in tried):
            continue
        result = run(job | way, tokens)
        if result:
            tried.append((result, way))
    return tried


def matmul_limit() -> float:
    a = torch.randn([8192 if HARDWARE.kind == "cuda" else 2048] * 2, device=DEVICE, dtype=DTYPES[DTYPE])
    return 2 * len(a) ** 3 / best_time(lambda: a @ a.T, DEVICE)


def _in_words(way: Job) -> str:
    return f" ({way['micro_batch']} a pass{', recomputed' * way['recompute']})" if "micro_batch" in way else ""


def compare(job: Job, ways: dict[str, list[Job]], repeats: int) -> bool:
    (tokens, flops), limits = describe(job), []
    results: dict[str, list[Result]] = {name: [] for name in ways}
    for _ in range(repeats):
        for name in ways:
            limits.append(matmul_limit())
            tried = try_each(job, ways[name], tokens)
            if tried:
                result, way = max(tried, key=lambda pair: pair[0].speed)
                results[name].append(result)
                ways[name] = [way]
    if not results["minitune"]:
        return False

    print(
        f"\n{'QLoRA' if job['nf4'] else 'LoRA'}, median of {repeats}. Matmul limit: {max(limits) / 1e9:,.0f} GFLOP/s\n"
    )
    print(
        "| | Tokens/s (range) | Of the limit | Peak memory | To the first step | Loss less ours: first, mean |\n|"
        + " --- |" * 6
    )
    first, agree = None, True
    for name, runs in results.items():
        if not runs:
            print(f"| {name} | failed | | | | |")
            continue
        speeds, peaks, starts, _ = zip(*runs, strict=True)
        speed, peak, start = figures = [statistics.median(column) for column in (speeds, peaks, starts)]
        first = first or figures
        gaps = [a - b for a, b in zip(runs[0].losses, results["minitune"][0].losses, strict=True)]
        agree &= abs(gaps[0]) <= 0.02 and statistics.mean(gaps) >= -0.02
        print(
            f"| {name}{_in_words(ways[name][0])} "
            f"| {speed:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f}), {speed / first[0]:.2f}x "
            f"| {speed * flops / tokens / max(limits):.0%} | {peak / 2**30:.2f} GiB, {peak / first[1]:.0%} "
            f"| {start:.1f} s, {start / first[2]:.0%} | {gaps[0]:+.3f}, {statistics.mean(gaps):+.3f} |",
            flush=True,
        )
    return agree


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", type=Path)
    parser.add_argument("--methods", nargs="+", choices=["lora", "qlora"], default=["lora", "qlora"])
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="WORD", help="leave out trainers with it in their name"
    )
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, default=32, help="of the random model")
    args = parser.parse_args()
    if args.steps <= WARM_UP:
        parser.error(f"--steps must be over {WARM_UP}")
    print(f"{HARDWARE.name}, {DTYPE}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        if args.train:
            with args.train.open(encoding="utf-8") as file:
                model, lines = "HuggingFaceTB/SmolLM2-135M-Instruct", list(islice(file, args.steps * BATCH))
        else:
            model, lines = write_random_job(Path(folder, "model"), args.steps * BATCH, args.layers)
        Path(folder, "rows.jsonl").write_text("".join(lines), encoding="utf-8")
        job = {
            "model": model,
            "dtype": DTYPE,
            "rows": f"{folder}/rows.jsonl",
            "tokens": f"{folder}/tokens.json",
            "output": folder,
        }
        ways = {name: some for name, some in contenders().items() if not any(word in name for word in args.skip)}
        agree = [compare(job | {"nf4": method == "qlora"}, dict(ways), args.repeats) for method in args.methods]
    if not args.train:
        print_kernel_times(HARDWARE, DTYPES[DTYPE])
    return 0 if all(agree) else 1


if __name__ == "__main__":
    sys.exit(main())
