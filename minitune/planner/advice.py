"""What to change when a job does not fit."""

from minitune.config.settings import Config
from minitune.planner.frozen_memory import TEACHER
from minitune.planner.plan import Plan
from minitune.planner.workload import DataSample

LAYOUT_KEYS = ("shard", "offload", "micro_tokens", "recompute", "kernels")
LEANEST = {"shard": "all", "offload": "all", "recompute": "all", "kernels": "triton"}  # auto is no leaner than these


def what_to_lower(config: Config, nf4: bool, plan: Plan, sample: DataSample) -> str:
    """The settings that would shrink the largest part of the peak."""
    smaller_teacher = "choose a smaller teacher" if config.distill.quantize == "nf4" else "set distill.quantize=nf4"
    if plan.frozen.teachers_phase > plan.budget:
        return f"Every device holds all of it. To fit, {smaller_teacher}, or lower data.max_length."

    train = config.train
    at_peak = plan.at_peak
    total = sum(at_peak.values())
    for_trained_weights = sum(at_peak.get(part, 0) for part in ("optimizer", "gradients"))
    for_tokens = sum(at_peak.get(part, 0) for part in ("activations", "backward", "attention's scratch"))

    fixes = []
    for key in LAYOUT_KEYS:
        if getattr(train, key) not in ("auto", LEANEST.get(key)):
            fixes.append(f"leave train.{key} at auto")
    if for_tokens + at_peak.get("KV cache", 0) > total / 4:
        lengths = {"grpo": "grpo.max_tokens or grpo.samples", "on-policy distill": "distill.max_tokens"}
        is_agent = config.sampled and config.sampled.is_agent
        fixes.append(
            f"lower {'grpo.max_episode_tokens' if is_agent else lengths.get(config.objective, 'data.max_length')}"
        )
    if at_peak[TEACHER] > total / 4 and config.distill.teacher:
        fixes.append(smaller_teacher)
    if train.method == "full":
        if train.optimizer == "adamw":
            fixes.append("set train.optimizer=adamw8bit")
        fixes.append("set train.method=lora")
    else:
        if not nf4:
            fixes.append("set model.quantize=nf4")
        if for_trained_weights > total / 10:
            fixes.append("lower lora.rank")
            if train.optimizer == "adamw":
                fixes.append("set train.optimizer=adamw8bit")
    fixes.append("use more or larger devices")
    advice = f"To fit, {', '.join(fixes)}, or choose a smaller model."
    return advice if sample.is_assumed else f"{advice} {sample.about_the_longest}"
