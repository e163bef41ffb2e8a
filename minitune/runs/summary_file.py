"""`summary.json`: a run at a glance, for programs and for `minitune compare`. docs/runs.md describes it."""

from dataclasses import asdict
from typing import Any

from minitune import __version__
from minitune.errors import first_line, notice
from minitune.hardware import DTYPE_NAMES
from minitune.io.atomic import write_json
from minitune.runs.best import Ending, Evaluation
from minitune.runs.folder import RunFolder
from minitune.runs.job import Job

FORMAT = 1


def write_summary(job: Job, folder: RunFolder, lines: list[dict[str, Any]], ending: Ending | None = None) -> None:
    """`lines` are those of metrics.jsonl. A run that has not finished has no `ending`."""
    if not folder.ranks.is_main:
        return
    steps = [line for line in lines if "loss" in line]
    summary: dict[str, Any] = {
        "format": FORMAT,
        "minitune": __version__,
        "finished": ending is not None,
        "steps": ending.last_step if ending else max((line["step"] for line in steps), default=0),
        "planned_steps": job.schedule.total,
        "tokens": sum(line["tokens"] for line in steps),
        "seconds": sum(line["seconds"] for line in steps),
        "peak_memory_bytes": max((line["peak_memory_bytes"] for line in steps), default=0),
        "hardware": job.hardware.name,
        "ranks": folder.ranks.world_size,
        "auto": _what_auto_became(job),
    }
    if ending:
        summary["result_step"] = ending.result_step
        summary["before"] = _as_json(ending.after(0))
        summary["result"] = _as_json(ending.after(ending.result_step))
        summary["last"] = _as_json(ending.after(ending.last_step))
        summary["best"] = _as_json(ending.best)
        summary["best_by"] = ending.criterion.key
        summary["best_checkpoint"] = ending.best_path and ending.best_path.relative_to(folder.path).as_posix()
    try:
        write_json(folder.files.summary, summary)
    except OSError as error:  # it is not worth a run
        notice(f"{folder.files.summary} cannot be written ({first_line(error)}).")


def _as_json(evaluation: Evaluation | None) -> dict[str, Any] | None:
    """Its line of metrics.jsonl, and more about each scorer."""
    if evaluation is None:
        return None
    return {"step": evaluation.step, **evaluation.values, "scores": asdict(evaluation)["means"]}


def _what_auto_became(job: Job) -> dict[str, Any]:
    layout = job.plan.layout
    settled = {
        "model.dtype": DTYPE_NAMES[job.model.dtype],
        "model.quantize": "nf4" if job.source.nf4 else "mxfp4" if job.source.mxfp4 else "none",
        "data.chat_template": job.data.template.name if job.data.template else "none",
        "train.lr": job.schedule.peak_lr,
        "train.device": job.hardware.kind,
        "train.shard": "all" if layout.shard else "none",
        "train.offload": layout.offload,
        "train.micro_tokens": layout.micro_tokens,
        "train.recompute": {0: "none", job.model.spec.layers: "all"}.get(layout.recomputed, layout.recomputed),
        "train.memory": f"{job.plan.budget / 2**30:.2f}GiB",
        "train.kernels": str(job.model.backend),
    }
    if job.data.form in ("pairs", "labels"):
        settled["preference.beta"] = job.config.preference.beta_for(job.config.train.objective)
    settings = asdict(job.config)
    return {key: value for key, value in settled.items() if settings[key.split(".")[0]][key.split(".")[1]] == "auto"}
