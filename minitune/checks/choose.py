"""From a config and a description of the hardware to a number type and a backend that are known to work."""

import torch

from minitune.checks import selftest
from minitune.checks.fast_paths import choose_backend
from minitune.checks.patches import find_patches
from minitune.checks.selftest_cases import Widths
from minitune.config import Config
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, logger
from minitune.hardware import DTYPES, GIB, Hardware
from minitune.models.spec import Spec
from minitune.ops.backend import ATTENTION_PATHS, CACHED, CASCADE, GROUPED, ONEDNN, SINKS, Backend
from minitune.ops.edits import edited_ops


def check_device(config: Config, hardware: Hardware) -> None:
    """Refuses training that this hardware cannot do at all, and says what will hold it back."""
    if hardware.kind == "mps" and "all" in (config.train.shard, config.train.offload):
        raise UserError("train.shard=all and train.offload=all need FSDP, which does not run on MPS. Remove them.")
    if config.model.fp8 and hardware.kind == "cpu":
        logger.warning("model.fp8: a CPU has no FP8 units. It rounds as a GPU would, and is slower than without FP8.")
    elif config.model.fp8 and not hardware.fp8:
        gpus = "an AMD GPU with FP8 units for e4m3fn and e5m2 (MI350, RX 9070)"
        if not hardware.amd_arch:
            gpus = "a GPU of compute capability 8.9 or later (RTX 4090, L4, H100)"
        raise UserError(f"model.fp8 needs {gpus}, and {hardware.name} has no FP8 units for it. Set model.fp8=false.")
    if config.train.memory == "auto" and hardware.in_use >= GIB:
        logger.warning(
            f"{hardware.in_use / GIB:.1f} GiB of the {hardware.name} is in use already, so train.memory=auto counts on "
            f"the other {hardware.memory / GIB:.1f} GiB. Close what holds it to plan for the whole GPU."
        )


def choose_dtype(setting: str, hardware: Hardware, kernels: str, overflows_fp16: bool = False) -> torch.dtype:
    if overflows_fp16 and setting == "fp16":
        fix = "bf16" if hardware.bf16 else "fp32"
        raise UserError(
            f"model.dtype is fp16, and this model's activations are too large for it. Set model.dtype={fix}."
        )
    if overflows_fp16 and hardware.kind == "cuda" and not hardware.bf16 and setting != "fp32":
        why = f"This model's activations are too large for fp16, and a {hardware.name} has no bf16"
        if setting == "bf16":
            raise UserError(f"model.dtype is bf16. {why}. Set model.dtype=fp32.")
        logger.warning(f"{why}. So it runs in fp32, which takes more time and memory.")
        return torch.float32
    if setting == "bf16" and hardware.kind == "cuda" and not hardware.bf16:
        raise UserError(f"model.dtype is bf16, which a {hardware.name} can only emulate. Set model.dtype=fp16.")
    if setting != "auto":
        return DTYPES[setting]
    if hardware.kind == "cpu":  # Triton's interpreter rounds to bf16 wrongly
        return torch.bfloat16 if hardware.bf16 and kernels != "triton" else torch.float32
    return torch.bfloat16 if hardware.bf16 else torch.float16


def checked_backend(
    config: Config, hardware: Hardware, ranks: Ranks | None, dtype: torch.dtype, spec: Spec, generates: bool = False
) -> Backend:
    """The fast paths that this hardware should have, less any that fail their check.

    With no `ranks`, the hardware is only a description, and its kernels are taken on trust.
    """
    find_patches()  # it refuses an assignment that would have no effect
    if config.train.debug:
        return Backend(plain=True)
    backend = choose_backend(config.train.kernels, hardware, dtype, spec.head_dim, config.train.compile)
    backend = backend.without(spec.unused_paths)
    if not config.model.fp8:
        backend = backend.without({"fp8"})
    if config.train.optimizer != "adamw8bit":
        backend = backend.without({"adamw8bit"})
    if config.train.objective != "distill":
        backend = backend.without({"divergence"})
    if not (generates or config.train.samples or config.eval.metrics or config.sampled):
        backend = backend.without({CACHED, CASCADE, ONEDNN})
    if not spec.has_experts:
        backend = backend.without({GROUPED})
    if not spec.has_sinks:
        backend = backend.without({SINKS})
    if spec.state_shape is None:
        backend = backend.without({"delta_rule"})
    backend = _without_edited(backend)
    return backend if ranks is None else _keep_working_kernels(backend, config, hardware, ranks, dtype, spec)


def _without_edited(backend: Backend) -> Backend:
    """An edited op never reaches its kernels, so they need no check."""
    edited = edited_ops()
    if edited and not backend.plain:
        logger.warning(
            f"The reference code of {', '.join(edited)} has been edited, so it runs in place of its fused form. "
            "That takes more time and memory."
        )
    if "attention" in edited:
        backend = backend.without(ATTENTION_PATHS)
    if {"mlp", "linear", "lora"} & set(edited):
        backend = backend.without({GROUPED})
    return backend.without(edited)


def _keep_working_kernels(
    backend: Backend, config: Config, hardware: Hardware, ranks: Ranks, dtype: torch.dtype, spec: Spec
) -> Backend:
    """All ranks must choose alike, so a kernel that fails on one is off on all."""
    if config.train.kernels == "auto" and hardware.kind == "cuda" and hardware.triton_problem:
        logger.warning(
            f"{hardware.triton_problem}, so the kernels' PyTorch fallbacks are used: same results, less speed."
        )
    rope = spec.rotary.width if spec.rotary else 0
    sizes = (spec.hidden, spec.ffn, spec.heads, spec.kv_heads, spec.head_dim, spec.vocab, rope)
    widths = Widths(*sizes, spec.logit_cap, spec.state_shape or Widths.state_shape)
    for path in sorted(backend.fast | backend.compiled):
        results = ranks.all_gather(selftest.check(path, widths, ranks.device, dtype, path in backend.compiled))
        problems = [result.problem for result in results if result.problem]
        if not problems:
            continue
        failed = f"the fast path for {path} failed its check ({problems[0]})."
        if config.train.kernels == "triton":
            raise UserError(
                f"train.kernels is triton, but {failed} Set train.kernels=auto to use its PyTorch fallback."
            )
        logger.warning(
            f"On this device, {failed} It falls back to PyTorch: same results, less speed. See `minitune selftest`."
        )
        backend = backend.without({path})
    return backend
