"""Writing what a run was for: the adapter, or the whole model. A full disk must not cost all the training."""

import shutil
import tempfile
from pathlib import Path

from minitune.data.chats.templates.template import save_tokenizer
from minitune.errors import RunError, first_line, notice
from minitune.io.atomic import atomic_folder, atomic_write
from minitune.planner.plan import GIB
from minitune.runs.folder import RunFolder
from minitune.runs.job import Job
from minitune.runs.prompt_settings import write_prompt_settings
from minitune.runs.result_checksums import checksums_of
from minitune.weights.save import save_adapter, save_model


def say_if_there_is_no_room(job: Job, folder: RunFolder) -> None:
    """Not a refusal, since some network file systems do not know their free space."""
    if not folder.ranks.is_main:
        return
    itemsize = 4 if job.config.train.method == "lora" else job.model.dtype.itemsize
    needed = itemsize * sum(p.numel() for p in job.model.parameters() if p.requires_grad)
    free = shutil.disk_usage(folder.path).free
    if free < needed:
        notice(
            f"output: {folder.path} has {free / GIB:.3g} GiB free, and the result needs {needed / GIB:.3g}. "
            "Free some disk space before the run ends."
        )


def save_result(job: Job, folder: RunFolder, has_checkpoint: bool) -> None:
    """Without a checkpoint of the last step, the weights are only in memory, so another disk is tried if need be."""
    try:
        with atomic_folder(folder.result, folder.ranks.is_main) as result:  # other ranks get None, and help to gather
            _write(job, folder, result)
    except RunError as error:
        if has_checkpoint or not is_written_alone(job, folder):
            raise
        elsewhere = _save_elsewhere(job, folder)
        if elsewhere is None:
            raise
        raise RunError(
            f"{folder.result} cannot be written ({first_line(error.__context__ or error)}), so the result is in "
            f"{elsewhere}. Free some disk space, and move that folder into {folder.path}: the run is then finished."
        ) from None
    folder.ranks.barrier()


def is_written_alone(job: Job, folder: RunFolder) -> bool:
    """Whether rank 0 can go on after a failed write. Under FSDP, the others are then in the middle of a gather."""
    return folder.ranks.world_size == 1 or not job.plan.layout.shard


def _save_elsewhere(job: Job, folder: RunFolder) -> Path | None:
    try:
        path = Path(tempfile.mkdtemp(prefix="minitune-result-")) / folder.result.name
    except OSError:
        return None
    try:
        with atomic_write(path) as partial:
            partial.mkdir()
            _write(job, folder, partial)
    except OSError:
        path.parent.rmdir()
        return None
    return path


def _write(job: Job, folder: RunFolder, result: Path | None) -> None:
    source = job.source
    if job.config.train.method == "lora":
        save_adapter(job.model, source.files, result)
    else:
        save_model(job.model, source.files, result, source.tokenizer.bos, job.stop_tokens)
    if result:
        save_tokenizer(result, source.tokenizer, job.data.template)
        data = job.config.data
        checksums = checksums_of(result)
        write_prompt_settings(result, data.shared_mapping() or data, folder.manifest.prompts, weights=checksums)
