"""Settling each `auto`: the number type, the fast paths, the micro-batch and recomputation."""

from dataclasses import replace

import torch

from minitune.errors import UserError, notice
from minitune.hardware import DTYPES, Hardware
from minitune.models.decoder import Decoder
from minitune.models.spec import Spec
from minitune.ops import selftest
from minitune.ops.paths import Paths, choose_paths

AUTO_MICRO_TOKENS = {"cuda": 2048, "mps": 1024, "cpu": 1024}


def choose_dtype(setting: str, hardware: Hardware, kernels: str) -> torch.dtype:
    if setting == "bf16" and hardware.kind == "cuda" and not hardware.bf16:
        raise UserError(f"model.dtype is bf16, which a {hardware.name} can only emulate. Set model.dtype=fp16.")
    if setting != "auto":
        return DTYPES[setting]
    if hardware.kind == "cpu":  # Triton's interpreter rounds to bf16 wrongly
        return torch.bfloat16 if hardware.bf16 and kernels != "triton" else torch.float32
    return torch.bfloat16 if hardware.bf16 else torch.float16


def checked_paths(setting: str, hardware: Hardware, device: torch.device, dtype: torch.dtype, spec: Spec) -> Paths:
    """The fast paths that this hardware should have, less any that disagree with their twins on it."""
    paths = choose_paths(setting, hardware, dtype, spec.head_dim)
    paths = replace(paths, fast=paths.fast - spec.unused_paths)
    if setting == "auto" and hardware.kind == "cuda" and hardware.triton_problem:
        notice(f"{hardware.triton_problem}, so the kernels' PyTorch twins are used: same results, less speed.")
    rope = spec.rotary.width if spec.rotary else 0
    widths = selftest.Widths(spec.hidden, spec.ffn, spec.heads, spec.kv_heads, spec.head_dim, spec.vocab, rope)
    results = (selftest.check(path, widths, device, dtype) for path in sorted(paths.fast))
    return selftest.keep_working(paths, results, strict=setting == "triton")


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
    # A trained parameter brings a gradient and AdamW's two moments.
    fixed = sum(t.nbytes * (4 if t.requires_grad else 1) for t in (*model.parameters(), *model.buffers()))
    spec = model.spec
    kept_per_token = spec.layers * (8 * spec.hidden + 3 * spec.ffn) * model.dtype.itemsize
    return tokens * kept_per_token > (hardware.memory - fixed) / 2
