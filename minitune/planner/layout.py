"""How a run is laid out: its number type, its fast paths, and where each tensor lives. None of it changes the maths."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import torch

from minitune.checks import selftest
from minitune.config import Config
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, notice
from minitune.hardware import DTYPES, Hardware
from minitune.models.spec import Spec
from minitune.ops.backend import FP8_CAPABILITY, Backend, choose_backend
from minitune.training.objective import Learner

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    micro_tokens: int
    recomputed: int  # blocks
    shard: bool
    offload: str  # none, activations or all

    def describe(self, layers: int) -> str:
        recompute = {0: "none", layers: "all"}.get(self.recomputed, f"{self.recomputed} of {layers} blocks")
        shard = "all" if self.shard else "none"
        return f"micro_tokens {self.micro_tokens:,}, recompute {recompute}, shard {shard}, offload {self.offload}"


def place(
    learner: Learner,
    layout: Layout,
    device: torch.device,
    mesh: "DeviceMesh | None",
    load: Callable[[Callable[[str], None]], T],
) -> T:
    """Calls `load`, and moves each weight to where `layout` keeps it as soon as it has arrived."""
    model, sharder = learner.model, None
    model.recomputed, model.offloaded = layout.recomputed, layout.offload != "none"
    model.embedding_on_host = model.offloaded and not (model.spec.tied or model.embedding.weight.requires_grad)
    if mesh is not None:
        from minitune.distributed.sharding import Sharder  # FSDP is slow to import

        sharder = Sharder(learner, mesh, device, layout.offload == "all")

    def take(name: str) -> None:
        if model.embedding_on_host and name == model.names.embedding_weight:
            # Not `embedding.cpu()`, which swaps tensors in place, and cannot do that to the planner's fake ones.
            model.embedding.weight = torch.nn.Parameter(model.embedding.weight.cpu(), requires_grad=False)
        elif sharder:
            sharder.take(name)

    loaded = load(take)
    if model.embedding_rows:
        model.embedding_rows.to(device)
    if sharder:
        sharder.finish()
    return loaded


def choose_dtype(setting: str, hardware: Hardware, kernels: str) -> torch.dtype:
    if setting == "bf16" and hardware.kind == "cuda" and not hardware.bf16:
        raise UserError(f"model.dtype is bf16, which a {hardware.name} can only emulate. Set model.dtype=fp16.")
    if setting != "auto":
        return DTYPES[setting]
    if hardware.kind == "cpu":  # Triton's interpreter rounds to bf16 wrongly
        return torch.bfloat16 if hardware.bf16 and kernels != "triton" else torch.float32
    return torch.bfloat16 if hardware.bf16 else torch.float16


def check_device(config: Config, hardware: Hardware) -> None:
    """What this hardware cannot do at all."""
    if hardware.kind == "mps" and "all" in (config.train.shard, config.train.offload):
        raise UserError("train.shard=all and train.offload=all need FSDP, which does not run on MPS. Remove them.")
    if config.model.fp8 and hardware.kind == "cpu":
        notice("model.fp8: a CPU has no FP8 units. It rounds as a GPU would, and is slower than without FP8.")
    elif config.model.fp8 and hardware.capability < FP8_CAPABILITY:
        raise UserError(
            f"model.fp8 needs a card of compute capability 8.9 or later (RTX 4090, L4, H100), and {hardware.name} "
            "has no FP8 units. Set model.fp8=false."
        )


def wanted_backend(config: Config, hardware: Hardware, dtype: torch.dtype, spec: Spec) -> Backend:
    backend = choose_backend(config.train.kernels, hardware, dtype, spec.head_dim, config.train.compile)
    return backend.without(spec.unused_paths | (set() if config.model.fp8 else {"fp8"}))


def checked_backend(config: Config, hardware: Hardware, ranks: Ranks, dtype: torch.dtype, spec: Spec) -> Backend:
    """The fast paths that this hardware should have, less any that disagree with their twins on any rank."""
    setting, backend = config.train.kernels, wanted_backend(config, hardware, dtype, spec)
    if setting == "auto" and hardware.kind == "cuda" and hardware.triton_problem:
        notice(f"{hardware.triton_problem}, so the kernels' PyTorch twins are used: same results, less speed.")
    rope = spec.rotary.width if spec.rotary else 0
    widths = selftest.Widths(spec.hidden, spec.ffn, spec.heads, spec.kv_heads, spec.head_dim, spec.vocab, rope)
    for path in sorted(backend.fast | backend.compiled):
        results = ranks.all_gather(selftest.check(path, widths, ranks.device, dtype, path in backend.compiled))
        worst = max(results, key=lambda result: result.problem is not None)
        backend = selftest.keep_working(backend, [worst], strict=setting == "triton")
    return backend
