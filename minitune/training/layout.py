"""Settling each `auto`: the number type, the fast paths, the micro-batch and recomputation."""

import torch

from minitune.config import Config, TrainConfig
from minitune.errors import UserError, notice
from minitune.hardware import DTYPES, Hardware
from minitune.models.decoder import Decoder
from minitune.models.spec import Spec
from minitune.ops import selftest
from minitune.ops.paths import FP8_CAPABILITY, Paths, choose_paths
from minitune.ranks import Ranks

AUTO_MICRO_TOKENS = {"cuda": 2048, "mps": 1024, "cpu": 1024}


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


def checked_paths(config: Config, hardware: Hardware, ranks: Ranks, dtype: torch.dtype, spec: Spec) -> Paths:
    """The fast paths that this hardware should have, less any that disagree with their twins on any rank."""
    setting = config.train.kernels
    paths = choose_paths(setting, hardware, dtype, spec.head_dim, config.train.compile)
    paths = paths.without(spec.unused_paths | (set() if config.model.fp8 else {"fp8"}))
    if setting == "auto" and hardware.kind == "cuda" and hardware.triton_problem:
        notice(f"{hardware.triton_problem}, so the kernels' PyTorch twins are used: same results, less speed.")
    rope = spec.rotary.width if spec.rotary else 0
    widths = selftest.Widths(spec.hidden, spec.ffn, spec.heads, spec.kv_heads, spec.head_dim, spec.vocab, rope)
    for path in sorted(paths.fast | paths.compiled):
        results = ranks.gather(selftest.check(path, widths, ranks.device, dtype, path in paths.compiled))
        worst = max(results, key=lambda result: result.problem is not None)
        paths = selftest.keep_working(paths, [worst], strict=setting == "triton")
    return paths


def choose_shard(config: TrainConfig, hardware: Hardware, model: Decoder, ranks: Ranks) -> bool:
    """Shard if the weights, with what training them brings, would take more than half of each device."""
    if config.shard != "auto" or config.offload == "all":
        return config.shard != "none"
    return ranks.size > 1 and _fixed_bytes(model) > hardware.memory / 2


def _fixed_bytes(model: Decoder) -> int:
    """A trained parameter brings a gradient and AdamW's two moments."""
    return sum(t.nbytes * (4 if t.requires_grad else 1) for t in (*model.parameters(), *model.buffers()))


def choose_micro_tokens(setting: int | str, hardware: Hardware, longest: int) -> int:
    if not isinstance(setting, int):
        return AUTO_MICRO_TOKENS[hardware.kind]
    if longest > setting:
        notice(
            f"train.micro_tokens is {setting:,} and the longest example has {longest:,} tokens. An example is "
            "never split, so longer ones run alone. Lower data.max_length to bound them."
        )
    return setting


def choose_recompute(setting: str, hardware: Hardware, model: Decoder, tokens: int) -> bool:
    """Recompute if one pass over `tokens` would keep more than half the memory that the weights leave free."""
    if setting != "auto":
        return setting == "all"
    spec = model.spec
    kept_per_token = spec.layers * (8 * spec.hidden + 3 * spec.ffn) * model.dtype.itemsize
    return tokens * kept_per_token > (hardware.memory - _fixed_bytes(model)) / 2
