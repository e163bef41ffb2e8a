"""All that an earlier format needs, so that it opens and goes on as it began. Its files are never rewritten.

Formats 1 and 5 were released. Format 1 has no checksums, and lacks the fields of `Manifest` from `columns` on.
Rows are read by today's rules alone. A stopped run goes on if those give it the same examples, which its hashes tell.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from minitune.checks.edits import PROBES, edits_in_model
from minitune.config.settings import Config, ModelConfig
from minitune.data.questions import PromptFormat
from minitune.data.rows.braces import find_braces
from minitune.data.rows.mapping import KEYS, as_literal
from minitune.errors import UserError
from minitune.store.checkpoint import Checkpoints, Progress
from minitune.store.files import Manifest, RunFiles
from minitune.store.metrics_file import read_lines
from minitune.training.custom_optimizer import CustomOptimizer
from minitune.training.optimizer import Optimizer
from minitune.weights.source import ModelSource


def had_other_rules(manifest: Manifest) -> bool:
    """For reading rows, some of which have been corrected since."""
    return manifest.format < 6


def with_its_defaults(asked: Config, stored: Config, manifest: Manifest) -> Config:
    """A config that says nothing of long examples meant 2,048 and `truncate` when the run began."""
    data = asked.data
    if had_other_rules(manifest) and (data.max_length, stored.data.max_length) == ("auto", 2048):
        data = replace(data, max_length=2048)
    if had_other_rules(manifest) and (data.too_long, stored.data.too_long) == ("drop", "truncate"):
        data = replace(data, too_long="truncate")
    return replace(asked, data=data)


def with_its_rules(config: Config, manifest: Manifest) -> Config:
    """The config, with the settings that mean today what the run's own meant when it began."""
    if manifest.format < 5:  # each chat was one sequence
        config = replace(config, data=replace(config.data, earlier_reasoning="drop"))
    if manifest.format < 3:
        data = replace(config.data, **format_1_braces(vars(config.data), manifest.prompts))
        config = replace(config, data=data, model=Format1Model(**vars(config.model)))
    return config


def format_1_braces(settings: Mapping[str, Any], prompts: PromptFormat | None) -> dict[str, Any]:
    """Those that named no column stayed as they were written."""
    changed = {}
    for key in filter(settings.get, KEYS if prompts else ()):
        text = settings[key]
        for braces in reversed(find_braces(text)):
            if prompts and braces.may_be_meant_as_column and braces.column not in prompts["columns"]:
                text = text[: braces.start] + as_literal(braces) + text[braces.end :]
        changed[key] = text
    return changed


@dataclass(frozen=True)
class Format1Model(ModelConfig):
    """It is opened by `Format1Source`."""


def source_class(config: Config) -> type[ModelSource]:
    """For a config that has been through `with_its_rules`."""
    return Format1Source if isinstance(config.model, Format1Model) else ModelSource


class Format1Source(ModelSource):
    """Two kinds of model folder were read otherwise."""

    @staticmethod
    def starting_adapter(config: Config) -> str | None:
        """One beside the base's weights was passed over."""
        return config.model.adapter

    def _wants_nf4(self) -> bool:
        """Dense weights under a config.json that says NF4 were never quantised."""
        return self.storage.stale != "nf4" and super()._wants_nf4()


def other_edits(manifest: Manifest) -> set[str]:
    """Those that the run and this process do not share. Before format 6, only an op's were recorded."""
    if manifest.edited is None:
        return set()
    now = {name for name in edits_in_model() if manifest.format >= 6 or name in PROBES.keys() - {"mlp"}}
    return now ^ set(manifest.edited)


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
