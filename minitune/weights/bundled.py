"""A model's folder may hold an adapter beside its weights. transformers loads both, and so does minitune.

On the hub, transformers puts such an adapter on the base that it names, since the weights beside it are mostly
the merged ones. There, minitune takes the weights alone, and says so.
"""

from pathlib import Path

from minitune.errors import logger
from minitune.io.hub import ModelFiles
from minitune.weights.peft_format import ADAPTER_CONFIG, ADAPTER_FILES
from minitune.weights.shards import MODEL_FILES


def holds_both(folder: Path) -> bool:
    return folder.is_dir() and _has_both({path.name for path in folder.iterdir()})


def report_which_is_used(files: ModelFiles, adapter: str | None, is_for_training: bool) -> None:
    """`adapter` is the one that goes on the model in `files`."""
    has_both = _has_both(files.listing or {path.name for path in files.folder.iterdir()})
    if not has_both:
        return
    both = f"{files.name} holds both a model and an adapter."
    if adapter is not None and Path(adapter).expanduser().resolve() == Path(files.name).expanduser().resolve():
        logger.warning(
            f"{both} The adapter goes on top, as transformers does for a folder. If those weights have it merged "
            f"in already, move {ADAPTER_CONFIG} away."
        )
    elif adapter is not None:
        logger.warning(f"{both} That adapter is not used: {adapter} takes its place.")
    elif files.on_hub:
        logger.warning(
            f"{both} Only the model is used. If it lacks what the adapter learned, set model.adapter={files.name}."
        )
    elif is_for_training:
        logger.warning(
            f"{both} This run does not use the adapter. To train on from both, merge them with `minitune export`."
        )


def _has_both(filenames: set[str]) -> bool:
    has_model = "config.json" in filenames and not filenames.isdisjoint(MODEL_FILES)
    return has_model and ADAPTER_CONFIG in filenames and not filenames.isdisjoint(ADAPTER_FILES)
