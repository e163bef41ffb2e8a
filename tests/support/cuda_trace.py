"""Runs whole steps on the meta device, down the CUDA path, compiling every launch for a named GPU.

    python -m tests.support.cuda_trace T4 FOLDER      # FOLDER holds a config.json; prints JSON

It needs a process of its own, without TRITON_INTERPRET. Any host sync raises, as the meta device has no values.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from minitune.checks.choose import choose_dtype
from minitune.checks.fast_paths import choose_backend
from minitune.layers.experts import RoutedExperts
from minitune.layers.flat_nf4 import FlatNF4
from minitune.layers.linear import Linear, project
from minitune.layers.lora import LoRA
from minitune.models.block import MLP
from minitune.models.families import read_spec
from minitune.ops.backend import GROUPED, kernel_file
from minitune.sampling.kv_cache import KVCache
from minitune.sampling.passes import Running, Span, decode, prefill
from minitune.sampling.prefixes import Prefix
from minitune.training.adamw8bit import AdamW8bit
from tests import support
from tests.support.memory import Watch
from tests.support.steps import step_on_meta
from tests.support.tiny import meta_model, random_examples


def compile_instead_of_launching(hardware):
    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", 10 * hardware.capability[0] + hardware.capability[1], 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    compiled, run = {}, JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:]), "past CUDA's limits on a grid"
        compiled[kernel.hash] = (f"{self.fn.__module__.rpartition('.')[2]}.{self.fn.__name__}", kernel)

    triton.runtime.driver.set_active(Driver())
    JITFunction.run = compile_only
    return compiled


def resources(name, kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK"))
    return {"name": name, "shared": kernel.metadata.shared, "registers": registers, "spilled": stack}


def launch_the_rest(backend, dtype):
    """What those steps leave out: joined adapters over two passes, 8-bit AdamW, distillation and experts."""
    with torch.device("meta"):
        linears = [Linear(4096, outputs, False, backend).requires_grad_(False) for outputs in (4096, 1024, 1024)]
        for linear, rank in zip(linears, (16, 8, 1), strict=True):
            linear.lora = LoRA(4096, linear.outputs, rank, 16, 0.0)
        for _ in range(2):
            sum(y.sum() for y in project(torch.empty(64, 4096, dtype=dtype), linears)).backward()
        weights = [torch.nn.Parameter(torch.empty(shape)) for shape in ((16, 4096), (4096, 16), (4096,), (8, 4544))]
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    AdamW8bit([{"params": weights}], backend).step()
    logits = torch.empty(256, 128256, dtype=dtype, device="meta")
    for kind, cap in (("forward_kl", None), ("reverse_kl", None), ("jsd", 30.0)):
        kernel_file("divergence").divergence(logits, logits, logits.new_empty(256, dtype=torch.float32), kind, cap, cap)
    if GROUPED in backend.fast:
        launch_experts(backend, dtype)


def launch_experts(backend, dtype):
    """With few rows for each, and with many."""
    with torch.device("meta"):
        experts = RoutedExperts(MLP(2048, 768, False, backend) for _ in range(8)).to(dtype).requires_grad_(False)
        for expert in experts:
            del expert.up_proj.weight
            expert.up_proj.weight = FlatNF4.placeholder(torch.Size([768, 2048]))
            expert.up_proj.lora = LoRA(2048, 768, 16, 16, 0.0)
            expert.down_proj.float().requires_grad_()
        for n_tokens in (16, 4096):
            x = torch.empty(n_tokens, 2048, dtype=dtype, requires_grad=True)
            experts(x, torch.empty(n_tokens, 2, dtype=torch.long), torch.empty(n_tokens, 2)).sum().backward()


@torch.no_grad()
def generate(model):
    """A prefill behind a prefix, and a decoding step."""
    prefix = Prefix(np.arange(20), None)
    cache = KVCache(2, 64, [prefix], torch.device("meta"))
    prefill(model.next_logits, [Span(np.arange(29), 20, cache.assign(0, prefix)[:29], 2, 0)], cache, 1024)
    decode(model.next_logits, [Running(0, prefix, 0, token=1, position=29)], cache)


def main(card, folder):
    hardware, config = getattr(support, card), Path(folder) / "config.json"
    compiled = compile_instead_of_launching(hardware)
    spec = read_spec(config)
    dtype = choose_dtype("auto", hardware, "auto", spec.overflows_fp16)
    backend = choose_backend("auto", hardware, dtype, spec.head_dim)
    report = {}
    for method in ("qlora", "full"):
        model = meta_model(config, backend, dtype, method, rank=16, dropout=0.05)
        model.recomputed = len(model.blocks)
        for linear in model.linears().values():
            linear.fp8 = method == "full" and "fp8" in backend.fast
        weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        with Watch() as watch:
            step_on_meta(model, random_examples((2048, 1500, 501, 2)), 2048, evaluate=True)
        report[method] = {"weights": weights, "peak": weights + watch.peak, "ops": watch.ops}
    launch_the_rest(backend, dtype)
    generate(meta_model(config, backend, dtype, "qlora", rank=16).eval())
    print(json.dumps(report | {"kernels": [resources(*entry) for entry in compiled.values()]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
