"""All that an earlier format needs, so that it opens and goes on as it began. Its files are never rewritten.

Two formats were released, 1 and 5. Format 1 has no checksums, and lacks the fields of `Manifest` from `columns` on.
"""

from dataclasses import replace

from minitune.config.settings import Config, LegacyDataConfig
from minitune.data.chats.rows.legacy_rows import REFUSED_TODAY
from minitune.data.dataset import Dataset
from minitune.errors import UserError, counted, logger
from minitune.store.changes import check_same_data, how_to_start_anew, listed
from minitune.store.checkpoint import Checkpoints, Progress
from minitune.store.files import Manifest, RunFiles
from minitune.store.metrics_file import read_lines
from minitune.training.custom_optimizer import CustomOptimizer
from minitune.training.optimizer import Optimizer
from minitune.weights.source import ModelSource


def with_its_rules(config: Config, manifest: Manifest) -> Config:
    """The config, with the rules for reading data that the run began under."""
    data = config.data
    if manifest.format < 5:  # each chat was one sequence
        data = replace(data, earlier_reasoning="drop")
    if manifest.format < 3:
        data = LegacyDataConfig(**vars(data))
    return replace(config, data=data)


def source_class(config: Config) -> type[ModelSource]:
    """For a config that has been through `with_its_rules`."""
    return Format1Source if config.data.legacy else ModelSource


class Format1Source(ModelSource):
    """Two kinds of model folder were read otherwise."""

    @staticmethod
    def starting_adapter(config: Config) -> str | None:
        """One beside the base's weights was passed over."""
        return config.model.adapter

    def _wants_nf4(self) -> bool:
        """Dense weights under a config.json that says NF4 were never quantised."""
        return self.storage.stale != "nf4" and super()._wants_nf4()


def data_hashes(manifest: Manifest, checkpoints: Checkpoints) -> dict[str, str]:
    """Of the examples that the run was trained on. In format 1, only its checkpoints have them."""
    if manifest.data is not None:
        return manifest.data
    progress = checkpoints.latest()
    if progress is None:
        raise UserError("it has no checkpoint to tell by.")
    return progress.data


def with_evaluations(progress: Progress, files: RunFiles) -> Progress:
    """In format 1, those so far are only in metrics.jsonl."""
    if progress.evaluations:
        return progress
    lines = [line for line in read_lines(files.metrics) if "eval_loss" in line and line["step"] <= progress.step]
    evaluations = [{"step": line["step"], "values": {"eval_loss": line["eval_loss"]}, "means": {}} for line in lines]
    return replace(progress, evaluations=evaluations)


def keep_its_rates(optimizer: Optimizer, manifest: Manifest) -> None:
    """In format 1, every group of an optimizer got the same learning rate, whatever rates it was made with."""
    if manifest.format == 1 and isinstance(optimizer, CustomOptimizer):
        optimizer.lr_ratios = {}


def check_resumable_data(data: Dataset, hashes: dict[str, str], files: RunFiles, config: Config) -> None:
    """`check_same_data`, for a run that is to go on. One in format 1 may have misread some rows."""
    misread = misread_rows(data) if config.data.legacy else None
    has_refused_rows = any(REFUSED_TODAY in note for note in data.train.about["notes"])
    if misread and (has_refused_rows or data.hashes["train"] != hashes["train"]):
        raise UserError(
            f"data.train: an earlier minitune began the run in {files.path}, and misread {misread}. Going on would "
            f"build on the wrong text. {how_to_start_anew(files, config)}"
        )
    if misread and data.hashes["eval"] != hashes["eval"]:  # held-out rows were never learned
        logger.warning(
            f"An earlier minitune misread {misread}, so the eval losses from here on do not compare with its own."
        )
    else:
        check_same_data(data, hashes, files, config)


def misread_rows(data: Dataset) -> str | None:
    """Those that gave other text in format 1, in words."""
    by_folder = {part.folder: part.about["misread"] for part in data.parts}  # a held-out fraction shares its folder
    count = sum(count for count, _ in by_folder.values())
    places = [place for _, places in by_folder.values() for place in places]
    return f"{counted(count, 'row')} ({listed(places, count)})" if count else None
