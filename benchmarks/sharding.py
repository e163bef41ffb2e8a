"""Tensor bytes on each rank under FSDP, while loading and while training, for 1, 2 and 4 ranks.

    python benchmarks/sharding.py

A random Llama with a sixteenth of a 70B's width and half its depth takes two real steps on the CPU.
"""

import json
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from minitune.config import Config
from minitune.config.reader import read_config
from minitune.distributed.launch import on_every_rank
from minitune.distributed.ranks import Ranks
from minitune.planner.memory_tracker import MemoryTracker
from minitune.run.fork import Fork
from minitune.run.loop import run_rank
from minitune.run.saver import Saver
from tests.support.jobs import ROWS, write_jsonl
from tests.support.tiny import write_model

SHAPE = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 40, "vocab_size": 4008}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 1}
METHODS = {"QLoRA": "model.quantize=nf4", "LoRA": "model.quantize=none", "full": "train.method=full"}


def measure(config: Config, ranks: Ranks) -> list[tuple[int, int]]:
    """Each rank's peak up to the first step, and from there to the saved result."""
    loading = []

    def note_the_peak(saver: Saver) -> None:
        loading.append(tracker.next_part().total())

    with patch.object(Saver, "restore", note_the_peak), MemoryTracker("cpu") as tracker, redirect_stdout(sys.stderr):
        run_rank(config, True, Fork(), ranks)
    return ranks.all_gather((loading[0], tracker.at_peak.total()))


def main() -> None:
    lines = ["| Method | Ranks | Loading, MiB | of one rank's | Training, MiB | of one rank's |", "|" + " --- |" * 6]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write_model(folder / "model", dtype=torch.bfloat16, **SHAPE)
        settings = {
            "model": {"name": str(model), "dtype": "bf16"},
            "lora": {"rank": 4},
            "data": {"train": str(write_jsonl(folder / "train.jsonl", ROWS[:1] * 8))},
            "train": {"batch_size": 4, "device": "cpu", "shard": "all", "recompute": "all", "micro_tokens": 48},
            "output": str(folder / "run"),
        }
        settings["data"] |= {"prompt": "{question}", "response": "{answer}"}
        (folder / "job.yaml").write_text(json.dumps(settings))
        for method, setting in METHODS.items():
            peaks = {}
            for size in (1, 2, 4):
                config = read_config(folder / "job.yaml", [setting, f"train.devices={size}"])
                peaks[size] = [*map(max, zip(*on_every_rank(config.train, partial(measure, config)), strict=True))]
                cells = (f"{x / 2**20:,.0f} | {x / alone:.0%}" for x, alone in zip(peaks[size], peaks[1], strict=True))
                lines.append(f"| {method} | {size} | {' | '.join(cells)} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
