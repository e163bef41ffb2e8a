"""What to tell someone whose job does not fit."""

from minitune.config import Config

LAYOUT_KEYS = ("shard", "offload", "micro_tokens", "recompute", "kernels")
LEANEST = {"shard": "all", "offload": "all", "recompute": "all", "kernels": "triton"}  # auto is no leaner than these


def what_to_lower(config: Config, nf4: bool, at_peak: dict[str, int]) -> str:
    """The settings that would shrink the largest part of the peak."""
    train = config.train
    total = sum(at_peak.values())
    for_trained_weights = sum(at_peak.get(part, 0) for part in ("optimizer", "gradients"))
    for_tokens = sum(at_peak.get(part, 0) for part in ("activations", "backward", "attention's scratch"))

    fixes = []
    for key in LAYOUT_KEYS:
        if getattr(train, key) not in ("auto", LEANEST.get(key)):
            fixes.append(f"leave train.{key} at auto")
    if for_tokens + at_peak.get("KV cache", 0) > total / 4:
        fixes.append("lower grpo.max_tokens or grpo.samples" if train.objective == "grpo" else "lower data.max_length")
    if train.method == "full":
        if train.optimizer == "adamw":
            fixes.append("set train.optimizer=adamw8bit")
        fixes.append("set train.method=lora")
    else:
        if not nf4:
            fixes.append("set model.quantize=nf4")
        if for_trained_weights > total / 10:
            fixes.append("lower lora.rank")
    fixes.append("use more or larger devices")
    return f"To fit, {', '.join(fixes)}, or choose a smaller model."
