"""Preparing chat examples in minitune and in TRL: examples a second, memory, and a second start.

    python benchmarks/prepare_data.py --train gsm8k-train.jsonl

The chats are GSM8K's rows, over and over, with new random numbers in each so that no two are alike. TRL is
timed on a tenth of them, with a process for each core, which is its fastest. It does the same job, with only the
answers supervised, and also its lightest, in which it finds no masks. Each run has a process of its own.
Its memory is the peak above what that process held with its imports and its tokenizer.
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
from minitune.allocator import peak_memory
from minitune.hardware import detect

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_chats(train: Path, count: int, path: Path) -> Path:
    rng = random.Random(0)
    rows = [json.loads(line) for line in train.read_text(encoding="utf-8").splitlines()]

    def vary(text: str) -> str:
        return re.sub("[0-9]+", lambda digits: str(rng.randrange(10 ** len(digits[0]))), text)

    with path.open("w", encoding="utf-8") as file:
        for row in itertools.islice(itertools.cycle(rows), count):
            question = {"role": "user", "content": vary(row["question"])}
            answer = {"role": "assistant", "content": vary(row["answer"])}
            file.write(json.dumps({"messages": [question, answer]}) + "\n")
    return path


def as_prompts_and_completions(chats: Path) -> Path:
    path = chats.with_stem("pairs")
    with chats.open(encoding="utf-8") as source, path.open("w") as target:
        for line in source:
            turns = json.loads(line)["messages"]
            target.write(json.dumps({"prompt": turns[:-1], "completion": turns[-1:]}) + "\n")
    return path


def ready_minitune(path: Path) -> Callable[[], int]:
    from minitune.config import DataConfig
    from minitune.data.dataset import load_dataset
    from minitune.data.encoder import Encoder
    from minitune.data.tokenizer.tokenizer import Tokenizer
    from minitune.io.hub import ModelFiles

    tokenizer = Tokenizer(ModelFiles(MODEL))
    config = DataConfig(str(path))
    return lambda: len(load_dataset(config, Encoder(config, tokenizer), seed=0).train)


def ready_trl(path: Path) -> Callable[[], int]:
    """It supervises only the answer if a row is a prompt and a completion, and everything if it is `messages`."""
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    settings = SFTConfig(
        str(path.parent), use_cpu=True, max_length=2048, report_to="none", dataset_num_proc=os.cpu_count()
    )

    def prepare() -> int:
        rows = load_dataset("json", data_files=str(path), split="train", cache_dir=tempfile.mkdtemp(dir=path.parent))
        return len(SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer).train_dataset)

    return prepare


TOOLS = {"minitune": ready_minitune, "TRL": ready_trl}


def work(tool: str, path: Path) -> None:
    prepare = TOOLS[tool](path)
    memory_before = peak_memory(torch.device("cpu"))
    start = time.perf_counter()
    count = prepare()
    seconds = time.perf_counter() - start
    memory = peak_memory(torch.device("cpu")) - memory_before
    print(json.dumps([count, seconds, memory]))


def measure(label: str, tool: str, path: Path) -> float:
    command = [sys.executable, __file__, "--train", str(path), "--worker", tool]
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
    args = parser.parse_args()
    if args.worker:
        return work(args.worker, args.train)

    with tempfile.TemporaryDirectory() as folder:
        tenth = write_chats(args.train, args.examples // 10, Path(folder) / "tenth.jsonl")
        whole = write_chats(args.train, args.examples, Path(folder) / "whole.jsonl")
        print(f"{detect('cpu').name}\n")
        print("| | examples | seconds | examples/s | memory |")
        print("| --- | --- | --- | --- | --- |")
        same_job = measure("TRL, answers supervised", "TRL", as_prompts_and_completions(tenth))
        no_masks = measure("TRL, no masks", "TRL", tenth)
        small = measure("minitune", "minitune", tenth)
        large = measure("minitune", "minitune", whole)
        measure("minitune, a second start", "minitune", whole)
    print(f"\nminitune is {large / same_job:.2f}x as fast as TRL, or {large / no_masks:.2f}x if TRL finds no masks.")
    print(f"Ten times the data took {10 * small / large:.1f}x as long.")


if __name__ == "__main__":
    main()
