"""A checkpoint's settings for images, in the files that transformers' processors read."""

from pathlib import Path
from typing import Any

from minitune.config import DataConfig
from minitune.data.images.processors import PROCESSORS, Processor
from minitune.data.images.table import ImageTable
from minitune.errors import UserError
from minitune.io.atomic import write_json
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.models.fields import Fields

OWN_FILE = "preprocessor_config.json"
JOINT_FILE = "processor_config.json"  # newer checkpoints have them in here, under SECTION
SECTION = "image_processor"
PROCESSOR_FILES = (OWN_FILE, JOINT_FILE, "video_preprocessor_config.json")


def image_table(files: ModelFiles, config: Fields, data: DataConfig) -> ImageTable:
    """`config` is config.json."""
    joint, own = (read_json(path) if path else {} for path in map(files.find, (JOINT_FILE, OWN_FILE)))
    settings = joint.get(SECTION) or own
    most_tokens = None if data.max_image_tokens == "auto" else data.max_image_tokens

    def read_processor() -> Processor:
        if not settings:
            raise UserError(f"{files.name} has no {OWN_FILE}, which says how it takes images. Copy its base's there.")
        return PROCESSORS[config.values["model_type"]](settings, config.values, most_tokens)

    return ImageTable(read_processor, facts=(settings, config.values, most_tokens), has_settings=bool(settings))


def fetch_processor(base: ModelFiles) -> None:
    """For an export, which must not go without."""
    paths = list(map(base.find, PROCESSOR_FILES))
    if not any(paths) and base.on_hub and base.listing is None:  # the hub is out of reach, and may well have some
        raise base.lacks(OWN_FILE)


def write_processor(folder: Path, base: ModelFiles, changes: dict[str, Any]) -> None:
    """With the sizes that were trained at, and less any template, which would stand in for training's."""
    for path in filter(None, map(base.find, PROCESSOR_FILES)):
        settings = read_json(path)
        settings.pop("chat_template", None)
        settings.get(SECTION, settings if path.name == OWN_FILE else {}).update(changes)
        write_json(folder / path.name, settings)
