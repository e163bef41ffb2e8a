"""Which settings differ between a stored run and the command that would resume it."""

from pathlib import Path

from minitune.config import Config
from minitune.data.files.in_memory import is_written_rows

# These may change on resuming: they leave the steps already taken as they would have been.
LAYOUT_KEYS = {"device", "devices", "shard", "offload", "micro_tokens", "recompute", "memory", "share_prefix"}
BACKEND_KEYS = {"kernels", "compile", "debug"}
REPORTING_KEYS = {"save_every", "keep", "max_time", "eval_every", "samples", "report_to"}
FREE_KEYS = {f"train.{key}" for key in LAYOUT_KEYS | BACKEND_KEYS | REPORTING_KEYS}
FREE_KEYS |= {"eval.metrics", "eval.max_tokens"}
# And these change where the run ends, or what it ends with. So they open a finished run again.
LENGTH_KEYS = {"train.steps", "train.epochs", "eval.best", "eval.patience"}

OR_RESTART = "Change output, or pass --restart to replace that run."


def changed_keys(stored: Config, asked: Config) -> list[str]:
    """The keys that would change the result."""
    changed = []
    for section in ("model", "lora", "data", "train", "eval", "preference", "grpo"):
        stored_values = vars(getattr(stored, section))
        for name, value in vars(getattr(asked, section)).items():
            key = f"{section}.{name}"
            is_free = key in FREE_KEYS or (key == "model.revision" and value is None)
            if not is_free and _comparable(value) != _comparable(stored_values[name]):
                changed.append(key)
    return changed


def _comparable(value: object) -> object:
    """A file of rows from memory is named after its contents, so its folder does not matter."""
    return Path(value).name if isinstance(value, str) and is_written_rows(value) else value
