"""`run.json`: what a run needs to be resumed or used later, beyond its settings."""

from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Self

from minitune import __version__
from minitune.config.settings import Config, LegacyDataConfig
from minitune.data.chats.prompts import PromptFormat
from minitune.errors import UserError
from minitune.io.atomic import write_json
from minitune.io.files import read_json

FORMAT = 5
# Format 1 lacks the fields from `columns` on, and format 2 those from `data` on. Format 4 added config.yaml's `eval`,
# and format 5 its objectives and `data.earlier_reasoning`.
READABLE_FORMATS = (1, 2, 3, 4, 5)


@dataclass(frozen=True)
class Manifest:
    """When and where a run began, and what it began from. A run keeps the format that it began in."""

    started: str  # some chat templates write the date, and a resumed run must see the same
    directory: str  # where its relative paths begin
    base: str = ""  # a hash of the base model
    prompts: PromptFormat | None = None
    replaced: dict[str, str] = field(default_factory=dict)  # a fork's objective and optimizer, by name
    columns: list[str] = field(default_factory=list)  # those that a fork's objective reads
    adapter: str | None = None  # a hash of model.adapter
    edited: list[str] | None = None  # the ops whose plain code was changed, or None if that is not known
    data: dict[str, str] | None = None  # a hash of the train and of the eval examples
    revision: str | None = None  # model.revision as it was asked for. config.yaml has the commit that it led to.
    in_use: int = 0  # bytes of the card that something else held, which the layout was planned around
    minitune: str = __version__
    format: int = FORMAT

    @classmethod
    def read(cls, path: Path) -> Self:
        values = read_json(path)
        stored_format = values.get("format")
        if isinstance(stored_format, int) and stored_format > FORMAT:
            raise UserError(f"{path}: this run is in a later format. Upgrade minitune, or change output.")
        try:
            manifest = cls(**values)
            datetime.fromisoformat(manifest.started)
        except (TypeError, ValueError):
            manifest = None
        if manifest is None or stored_format not in READABLE_FORMATS:
            raise UserError(f"{path}: a field is missing or malformed. Restore the file, or pass --restart.")
        return manifest

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))

    def with_its_rules(self, config: Config) -> Config:
        """The config, with the rules for reading data that this run began under."""
        data = config.data if self.format >= 5 else replace(config.data, earlier_reasoning="drop")
        return replace(config, data=data if self.format >= 3 else LegacyDataConfig(**vars(data)))

    @property
    def has_one_lr(self) -> bool:
        """In format 1, every group of an optimizer gets the same learning rate, whatever rates it was made with."""
        return self.format == 1
