"""From a config and a description of the hardware to a number type and a backend that are known to work."""

import torch

from minitune.checks import selftest
from minitune.checks.edits import find_edits
from minitune.checks.experts import mlp_is_edited
from minitune.config import Config
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, notice
from minitune.hardware import DTYPES, Hardware
from minitune.models.spec import Spec
from minitune.ops.backend import FP8_CAPABILITY, GROUPED, Backend, choose_backend
from minitune.ops.fused.chunked_attention import LONG


def check_device(config: Config, hardware: Hardware) -> None:
    """Refuses training that this hardware cannot do at all."""
    if hardware.kind == "mps" and "all" in (config.train.shard, config.train.offload):
        raise UserError("train.shard=all and train.offload=all need FSDP, which does not run on MPS. Remove them.")
    if config.model.fp8 and hardware.kind == "cpu":
        notice("model.fp8: a CPU has no FP8 units. It rounds as a GPU would, and is slower than without FP8.")
    elif config.model.fp8 and hardware.capability < FP8_CAPABILITY:
        raise UserError(
            f"model.fp8 needs a card of compute capability 8.9 or later (RTX 4090, L4, H100), and {hardware.name} "
            "has no FP8 units. Set model.fp8=false."
        )


def choose_dtype(setting: str, hardware: Hardware, kernels: str) -> torch.dtype:
    if setting == "bf16" and hardware.kind == "cuda" and not hardware.bf16:
        raise UserError(f"model.dtype is bf16, which a {hardware.name} can only emulate. Set model.dtype=fp16.")
    if setting != "auto":
        return DTYPES[setting]
    if hardware.kind == "cpu":  # Triton's interpreter rounds to bf16 wrongly
        return torch.bfloat16 if hardware.bf16 and kernels != "triton" else torch.float32
    return torch.bfloat16 if hardware.bf16 else torch.float16


def checked_backend(config: Config, hardware: Hardware, ranks: Ranks | None, dtype: torch.dtype, spec: Spec) -> Backend:
    """The fastest ways that this hardware should have, less any that disagree with the plain code.

    With no `ranks`, the hardware is only a description, and its kernels are taken on trust.
    """
    if config.train.debug:
        backend = Backend(plain=True)
        may_be_chunked = config.data.max_length > LONG  # which an edited attention must not be
        return _give_way_to_edits(backend, config) if may_be_chunked else backend
    backend = choose_backend(config.train.kernels, hardware, dtype, spec.head_dim, config.train.compile)
    backend = backend.without(spec.unused_paths)
    if not config.model.fp8:
        backend = backend.without({"fp8"})
    if config.train.optimizer != "adamw8bit":
        backend = backend.without({"adamw8bit"})
    if not spec.has_experts:
        backend = backend.without({GROUPED})
    backend = _give_way_to_edits(backend, config)
    if GROUPED in backend.fast and mlp_is_edited(backend):
        notice("MLP has been edited, so the experts run one at a time, in place of their grouped form. That is slower.")
        backend = backend.without({GROUPED})
    return backend if ranks is None else _keep_working_kernels(backend, config, hardware, ranks, dtype, spec)


def _give_way_to_edits(backend: Backend, config: Config) -> Backend:
    edited = find_edits().ops
    if "linear" in edited and config.model.fp8:
        raise UserError("model.fp8 runs only the fused linear layer, and Linear is edited. Set model.fp8=false.")
    if edited and not backend.plain:
        notice(
            f"The plain code of {', '.join(sorted(edited))} has been edited, so it runs in place of its fused form. "
            "That takes more time and memory."
        )
    return backend.with_edited(edited)


def _keep_working_kernels(
    backend: Backend, config: Config, hardware: Hardware, ranks: Ranks, dtype: torch.dtype, spec: Spec
) -> Backend:
    """All ranks must choose alike, so a kernel that fails on one is off on all."""
    if config.train.kernels == "auto" and hardware.kind == "cuda" and hardware.triton_problem:
        notice(f"{hardware.triton_problem}, so the kernels' PyTorch twins are used: same results, less speed.")
    rope = spec.rotary.width if spec.rotary else 0
    widths = selftest.Widths(
        spec.hidden, spec.ffn, spec.heads, spec.kv_heads, spec.head_dim, spec.vocab, rope, spec.has_experts
    )
    for path in sorted(backend.fast | backend.compiled):
        results = ranks.all_gather(selftest.check(path, widths, ranks.device, dtype, path in backend.compiled))
        problems = [result.problem for result in results if result.problem]
        if not problems:
            continue
        failed = f"the fast path for {path} failed its check ({problems[0]})."
        if config.train.kernels == "triton":
            raise UserError(f"train.kernels is triton, but {failed} Set train.kernels=auto to use its twin.")
        notice(f"On this device, {failed} Using its twin: same results, less speed. See `minitune selftest`.")
        backend = backend.without({path})
    return backend
