"""How long the host takes to send one block's forward and backward to a GPU. It needs Triton, and no GPU.

    python benchmarks/host_time.py                                  # this checkout
    python benchmarks/host_time.py --against ../other-checkout      # and another, in turns

A very narrow model runs on the CPU, down an H100's path. Triton's kernels are compiled and go through its real
launcher, to a driver that does nothing. Flash attention does nothing too. So what is timed is Python, autograd and
PyTorch's dispatch, with the CPU's tiny matmuls in place of cuBLAS's launches. A figure is the fastest pass's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import triton
from harness.markdown import table
from harness.shapes import MINIATURE
from torch import Tensor
from triton.backends.compiler import GPUTarget

import minitune
import minitune.weights.source

LAYERS = 24
PASSES = 40
PATHS = {"rmsnorm", "rope", "swiglu", "nf4", "lora", "flash_attention", "grouped_experts"}
DENSE = replace(MINIATURE, layers=LAYERS).config()
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 16}
JOBS = {
    "Llama, QLoRA": (DENSE, "model.quantize=nf4"),
    "Llama, LoRA": (DENSE, "model.quantize=none"),
    "Qwen3, in full": (DENSE | {"model_type": "qwen3", "head_dim": 16}, "train.method=full"),
    "128 experts, QLoRA": (DENSE | EXPERTS | {"num_hidden_layers": 4}, "model.quantize=nf4"),
}


class IdleDriver:
    """As much of an H100's driver as Triton asks for."""

    def __init__(self) -> None:
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": 2**18}

    def load_binary(self, *arguments: Any) -> tuple[int, ...]:
        return 1, 1, 0, 0, 1024  # a module, a function, its registers, its spills, and the most threads

    def unload_module(self, module: int) -> None:
        pass

    def launcher_cls(self, *arguments: Any) -> Callable[..., None]:
        return lambda *arguments: None


def idle_flash(q: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    return torch.empty_like(q), lse, torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def idle_flash_backward(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


def measure(folder: Path, setting: str) -> None:
    """Prints a block's seconds. The timing is done inside an objective, which any version of minitune can be given."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # what the kernels leave unwritten may be any bits
    triton.runtime.driver.set_active(IdleDriver())
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", idle_flash, "CPU")
    library.impl("_flash_attention_backward", idle_flash_backward, "CPU")

    def time_passes(model: Any, batch: Any) -> Any:
        embedded = model.embed(batch.tokens)
        if type(embedded) is not Tensor:  # the planner's trace
            return model.hidden_states(embedded, batch).sum(), {}
        seconds = []
        for _ in range(PASSES):
            started = time.perf_counter()
            model.hidden_states(model.embed(batch.tokens), batch).sum().backward()
            seconds.append(time.perf_counter() - started)
        print(min(seconds) / len(model.blocks), flush=True)
        os._exit(0)

    minitune.weights.source.checked_backend = lambda *_: minitune.Backend(frozenset(PATHS))  # type: ignore[attr-defined]
    config = {
        "model": {"name": str(folder), "dtype": "bf16"},
        "train": {"device": "cpu", "recompute": "none"},
        "output": str(folder / "run"),
    }
    minitune.train(
        config, setting, data=[{"text": "0123456789"}], objective=minitune.Objective(time_passes), restart=True
    )


def seconds_in(checkout: Path, folder: Path, setting: str) -> float:
    command = [sys.executable, __file__, "--measure", str(folder), setting]
    env = os.environ | {"PYTHONPATH": str(checkout), "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, help="another checkout")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(Path(args.measure[0]), args.measure[1])

    from harness.random_model import write_any_family  # which needs this checkout's minitune

    checkouts = [Path(__file__).resolve().parents[1], *filter(None, [args.against])]
    rows = []
    for name, (config, setting) in JOBS.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary) / "model"
            write_any_family(folder, config, torch.bfloat16)
            turns = [[seconds_in(checkout, folder, setting) for checkout in checkouts] for _ in range(args.repeats)]
        ours, *others = (min(seconds) for seconds in zip(*turns, strict=True))
        rows.append([name, f"{1000 * ours:.2f}", "".join(f"{1000 * one:.2f}: {ours / one:.2f}x" for one in others)])
    print(table(["A block of", "ms", "The other checkout's, and ours against it"], rows))


if __name__ == "__main__":
    main()
