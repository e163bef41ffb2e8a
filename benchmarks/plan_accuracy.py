"""The plan's peak against what PyTorch's allocator really held, over whole runs of random models on the CPU.

python benchmarks/plan_accuracy.py
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from minitune.cli import main as minitune
from minitune.config.reader import read_config
from minitune.distributed.ranks import Ranks
from tests.support.allocator import run_peaks
from tests.support.families import FALCON_40B, V2
from tests.support.jobs import Job, write_jsonl
from tests.support.tiny import LLAMA, write_model

SIZE = {"hidden_size": 512, "num_hidden_layers": 12, "num_attention_heads": 8, "vocab_size": 16000}
SIZE |= {"max_position_embeddings": 1024}
LATENT = {"kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
CASES = {
    "Llama, QLoRA": (LLAMA | SIZE | {"intermediate_size": 1792}, ["model.quantize=nf4"]),
    "Llama, LoRA, recomputed": (LLAMA | SIZE | {"intermediate_size": 1792}, ["train.recompute=all"]),
    "Falcon, full": (FALCON_40B | SIZE, ["train.method=full"]),
    "DeepSeek-V2, LoRA": (V2 | SIZE | LATENT | {"intermediate_size": 1792, "moe_intermediate_size": 256}, []),
}


def compare(shape: dict[str, object], settings: list[str], folder: Path) -> tuple[int, int]:
    job = Job(write_model(folder / "model", shape, torch.bfloat16), folder)
    write_jsonl(job.data, [{"question": f"{i}? " * (40 + 9 * i), "answer": f"{i}. " * 70} for i in range(8)])
    settings = ["model.dtype=auto", "train.steps=2", "train.micro_tokens=1024", *settings]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        minitune(["plan", "--json", "--config", str(job.config), *settings])
        measured = max(run_peaks(read_config(job.config, settings), Ranks(torch.device("cpu"))))
    return json.loads(printed.getvalue().splitlines()[0])["peak_bytes"], measured


if __name__ == "__main__":
    lines = ["| | Planned, MiB | Measured, MiB | Error |", "|" + " --- |" * 4]
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            planned, measured = compare(*case, Path(folder))
        lines.append(f"| {name} | {planned / 2**20:.1f} | {measured / 2**20:.1f} | {planned / measured - 1:+.1%} |")
    print("\n".join(lines))
