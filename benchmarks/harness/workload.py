"""What the benchmarks need torch for, besides training. `trials.py` runs each in a process of its own.

    cd benchmarks && python -m harness.workload machine|prepare REQUEST.json ANSWER.json

So the process that starts the trainers never holds a CUDA context, nor any of the GPU's memory.
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from kernel_times import best_time
from trainers import BATCH, IGNORED, RANK, Job, settings_of

from harness.random_model import write_any_family, write_model, write_rows
from harness.shapes import Shape
from minitune.allocator import tune_for_cpu
from minitune.batch import Example
from minitune.config.reader import read_config
from minitune.data.dataset import load_dataset
from minitune.hardware import DTYPES, detect
from minitune.models.decoder import Decoder
from minitune.ops.backend import Backend
from minitune.weights.source import ModelSource


def machine(request: Job) -> dict[str, Any]:
    """A description of it, with a large matmul's best rate."""
    hardware = detect(request["device"])
    on_gpu = hardware.kind == "cuda"
    dtype = request.get("dtype") or ("bf16" if hardware.bf16 else "fp16" if on_gpu else "fp32")
    free, total = torch.cuda.mem_get_info() if on_gpu else (hardware.memory, hardware.memory)

    width = request.get("width") or (8192 if on_gpu else 2048)
    return {
        "device": hardware.kind,
        "name": hardware.name,
        "capability": hardware.capability,
        "torch": torch.__version__,
        "toolkit": f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}",
        "dtype": dtype,
        "free": free,
        "memory": total,
        "ram": hardware.host_memory or hardware.memory,
        "matmul_limit": matmul_limit(width, torch.device(hardware.kind), DTYPES[dtype]),
    }


def matmul_limit(width: int, device: torch.device, dtype: torch.dtype) -> float:
    """The most FLOP/s that PyTorch gets from a square matmul, in either layout.

    On a CPU, `@` in fp32 goes to MKL. On some of AMD's, oneDNN is faster, so it is tried too.
    """
    if device.type == "cpu":
        tune_for_cpu()  # so that no result is written to fresh pages
    a, b = torch.randn(2, width, width, device=device, dtype=dtype)
    ways = [partial(torch.mm, a, b), partial(torch.mm, a, b.T)]
    if device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        ways.append(partial(F.linear, a.to_mkldnn(), b.to_mkldnn()))
    return 2 * width**3 / min(best_time(way, device) for way in ways)


def prepare(job: Job) -> dict[str, Any]:
    """Writes the tokens for the peers, and first the random model and rows if the job has a `shape` or `qwen3_5`.

    Returns each step's tokens, and the least FLOPs that training on them takes.
    """
    dtype = DTYPES[job["dtype"]]
    if "shape" in job:
        write_model(Path(job["model"]), Shape(**job["shape"]), dtype, torch.device(job["device"]))
    if "qwen3_5" in job:
        write_any_family(Path(job["model"]), job["qwen3_5"], dtype)
    if "longest" in job:
        write_rows(Path(job["rows"]), job["steps"] * BATCH, job["longest"])

    config = read_config(None, settings_of(job | {"nf4": False}))
    source = ModelSource(config)
    examples = list(load_dataset(config.data, source.encoder(), 0).train)
    steps = [examples[start : start + BATCH] for start in range(0, len(examples), BATCH)]
    # Sorting a step's examples does not change its update, and the peers then pad less.
    by_length = [example for step in steps for example in sorted(step, key=len)]
    Path(job["tokens"]).write_text(json.dumps([_for_peers(example) for example in by_length]))

    model = source.build(dtype, Backend())
    return {
        "tokens": [sum(len(example) for example in step) for step in steps],
        "flops": [_least_flops(model, step) for step in steps],
    }


def _for_peers(example: Example) -> dict[str, list[int]]:
    tokens = example.tokens.tolist()
    labels = [token if supervised else IGNORED for token, supervised in zip(tokens, example.supervised, strict=True)]
    return {"input_ids": tokens, "labels": labels}


def _least_flops(model: Decoder, examples: list[Example]) -> int:
    """A frozen matrix is in two matmuls, and a trained one in three. Each takes 2 FLOPs a weight."""
    spec = model.spec
    frozen = sum(linear.inputs * linear.outputs for linear in model.linears().values())
    trained = sum(RANK * (linear.inputs + linear.outputs) for linear in model.linears().values())
    linears = (4 * frozen + 6 * trained) * sum(len(example) for example in examples)
    attention = 6 * spec.heads * spec.head_dim * spec.attention_layers * sum(len(example) ** 2 for example in examples)
    head = 4 * model.head.numel() * sum(example.n_supervised for example in examples)
    return int(linears + attention + head)


if __name__ == "__main__":
    task, request_path, answer_path = sys.argv[1:]
    answer = {"machine": machine, "prepare": prepare}[task](json.loads(Path(request_path).read_text()))
    Path(answer_path).write_text(json.dumps(answer))
