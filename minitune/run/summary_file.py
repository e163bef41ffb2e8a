"""`summary.json`: a run at a glance, for programs and `minitune compare`."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

from minitune import __version__
from minitune.errors import UserError, first_line, logger
from minitune.hardware import DTYPE_NAMES, GIB
from minitune.io.atomic import discard, write_json
from minitune.io.files import read_json
from minitune.run.best import Criterion, Ending, Evaluation
from minitune.run.folder import RunFolder
from minitune.run.job import Job
from minitune.store.metrics_file import read_lines

FORMAT = 1


def write_summary(job: Job, folder: RunFolder, lines: list[dict[str, Any]], ending: Ending | None = None) -> None:
    """`lines` are those of metrics.jsonl. A run that has not finished has no `ending`."""
    if folder.ranks.is_main:
        about = {"format": FORMAT, "minitune": __version__, "planned_steps": job.schedule.total}
        about |= {"hardware": job.planned.hardware.name, "ranks": folder.ranks.world_size}
        _write(about | {"auto": _what_auto_became(job)}, folder, lines, ending)


def mend_ending(folder: RunFolder) -> None:
    """For a run that has its result. If it was killed just after writing that, this does what was left."""
    discard(folder.files.teacher_states)
    try:
        about = read_json(folder.files.summary)
    except (UserError, OSError):
        return
    lines = read_lines(folder.files.metrics)
    if about.get("finished") is not False or not lines:
        return

    # Only a checkpoint has the scores' intervals, and there may be none.
    evaluations = {}
    for line in lines:
        if "eval_loss" in line:
            values = {key: value for key, value in line.items() if key != "step" and value is not None}
            evaluations[line["step"]] = Evaluation(line["step"], values)
    with suppress(UserError):
        progress = folder.checkpoints.latest()
        evaluations |= {one["step"]: Evaluation.from_json(one) for one in progress.evaluations} if progress else {}

    last_step = max(line["step"] for line in lines)
    criterion = Criterion.of_run(folder.config)
    kept = folder.best.whole_steps()
    at_hand = criterion.best_of([one for step, one in evaluations.items() if step in (last_step, *kept)])
    kept &= {at_hand.step} if at_hand else kept
    folder.best.keep_only(kept)
    result_step = at_hand.step if folder.config.eval.best and at_hand else last_step
    best = criterion.best_of(list(evaluations.values()))
    best_path = folder.best.path(best.step) if best and best.step in kept else None
    _write(about, folder, lines, Ending(last_step, result_step, list(evaluations.values()), criterion, best_path))


def _write(about: dict[str, Any], folder: RunFolder, lines: list[dict[str, Any]], ending: Ending | None) -> None:
    steps = [line for line in lines if "loss" in line]
    summary = about | {
        "finished": ending is not None,
        "steps": ending.last_step if ending else max((line["step"] for line in steps), default=0),
        "tokens": sum(line["tokens"] for line in steps),
        "seconds": sum(line["seconds"] for line in steps),
        "peak_memory_bytes": max((line["peak_memory_bytes"] for line in steps), default=0),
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
        logger.warning(f"{folder.files.summary} cannot be written ({first_line(error)}).")


def _as_json(evaluation: Evaluation | None) -> dict[str, Any] | None:
    """Its line of metrics.jsonl, and more about each scorer."""
    if evaluation is None:
        return None
    scores = {name: asdict(mean) for name, mean in evaluation.means.items() if mean.count}
    return {"step": evaluation.step, **evaluation.values, "scores": scores}


def _what_auto_became(job: Job) -> dict[str, Any]:
    source = job.planned.source
    layout = job.planned.plan.layout
    settled = {
        "model.dtype": DTYPE_NAMES[job.planned.model.dtype],
        "model.quantize": "nf4" if source.nf4 else "mxfp4" if source.mxfp4 else "none",
        "data.chat_template": job.planned.encoder.template.name if job.planned.encoder.template else "none",
        "train.lr": job.schedule.peak_lr,
        "train.device": job.planned.hardware.kind,
        "train.shard": "all" if layout.shard else "none",
        "train.offload": layout.offload,
        "train.micro_tokens": layout.micro_tokens,
        "train.recompute": {0: "none", job.planned.model.spec.layers: "all"}.get(layout.recomputed, layout.recomputed),
        "train.memory": f"{job.planned.plan.budget / GIB:.2f}GiB",
        "train.kernels": str(job.planned.model.backend),
    }
    if job.data.form in ("pairs", "labels") and job.config.objective != "reward":
        settled["preference.beta"] = job.config.preference.beta_for(job.config.train.objective)
    settings = asdict(job.config)
    return {key: value for key, value in settled.items() if settings[key.split(".")[0]][key.split(".")[1]] == "auto"}
