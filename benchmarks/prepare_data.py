"""Preparing chat examples in minitune and in TRL: examples a second, memory, and a second start.

    python benchmarks/prepare_data.py --train gsm8k-train.jsonl

The chats are GSM8K's rows, over and over, with new random numbers in each so that no two are alike. TRL is
timed on a slice, with one process and with one for each core, and the faster counts. Each run has a process
of its own. Its memory is the peak above what that process held with its imports and its tokenizer.
"""

import argparse
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from minitune.hardware import detect, peak_memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_chats(train: Path, count: int, path: Path) -> Path:
    rng, rows = random.Random(0), [json.loads(line) for line in train.read_text(encoding="utf-8").splitlines()]

    def vary(text: str) -> str:
        return re.sub("[0-9]+", lambda digits: str(rng.randrange(10 ** len(digits[0]))), text)

    with path.open("w", encoding="utf-8") as file:
        for row in itertools.islice(itertools.cycle(rows), count):
            turns = zip(("user", "assistant"), (row["question"], row["answer"]), strict=True)
            file.write(json.dumps({"messages": [{"role": role, "content": vary(text)} for role, text in turns]}) + "\n")
    return path


def ready_minitune(path: Path, processes: int) -> Callable[[], int]:
    from minitune.config import DataConfig
    from minitune.data.dataset import load_dataset
    from minitune.data.tokenizer import Tokenizer
    from minitune.hub import ModelFiles

    tokenizer = Tokenizer(ModelFiles(MODEL))
    return lambda: len(load_dataset(DataConfig(str(path)), tokenizer, 49152, seed=0).train)


def ready_trl(path: Path, processes: int) -> Callable[[], int]:
    """Its lightest job: the whole chat is supervised, so it finds no masks and tokenises each chat once."""
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    settings = SFTConfig(
        str(path.parent),
        use_cpu=True,
        max_length=2048,
        report_to="none",
        dataset_num_proc=processes if processes > 1 else None,
    )

    def prepare() -> int:
        rows = load_dataset("json", data_files=str(path), split="train", cache_dir=tempfile.mkdtemp(dir=path.parent))
        return len(SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer).train_dataset)

    return prepare


TOOLS = {"minitune": ready_minitune, "TRL": ready_trl}


def work(tool: str, path: Path, processes: int) -> None:
    prepare = TOOLS[tool](path, processes)
    bare, start = peak_memory(torch.device("cpu")), time.perf_counter()
    count = prepare()
    print(json.dumps([count, time.perf_counter() - start, peak_memory(torch.device("cpu")) - bare]))


def measure(label: str, tool: str, path: Path, processes: int = 1) -> float:
    command = [sys.executable, __file__, "--train", str(path), "--worker", tool, "--processes", str(processes)]
    output = subprocess.check_output(command, env=os.environ | {"MINITUNE_CACHE": str(path.parent)}, text=True)
    count, seconds, memory = json.loads(output.splitlines()[-1])
    shown = f"{memory / 1e6:,.0f} MB" if tool == "minitune" else ""  # TRL's is spread over its workers
    print(f"| {label} | {count:,} | {seconds:.1f} | {count / seconds:,.0f} | {shown} |", flush=True)
    return count / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--examples", type=int, default=1_000_000)
    parser.add_argument("--worker", choices=TOOLS, help=argparse.SUPPRESS)
    parser.add_argument("--processes", type=int, default=1, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args.worker, args.train, args.processes)

    with tempfile.TemporaryDirectory() as folder:
        tenth, whole = (write_chats(args.train, args.examples // n, Path(folder) / f"{n}.jsonl") for n in (10, 1))
        print(
            f"{detect('cpu').name}\n\n| | examples | seconds | examples/s | memory |\n| --- | --- | --- | --- | --- |"
        )
        theirs = max(measure(f"TRL, {n} process(es)", "TRL", tenth, n) for n in sorted({1, os.cpu_count() or 1}))
        small, large = (measure("minitune", "minitune", path) for path in (tenth, whole))
        measure("minitune, a second start", "minitune", whole)
    print(
        f"\nminitune is {large / theirs:.2f}x as fast as TRL. "
        f"Ten times the data took {10 * small / large:.1f}x as long."
    )


if __name__ == "__main__":
    main()
