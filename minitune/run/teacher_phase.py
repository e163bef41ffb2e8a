"""Before a run loads its student: the teacher, which on fixed data reads every example now, and is then let go."""

import shutil
from dataclasses import replace

from minitune.errors import UserError
from minitune.frozen.stored_states import StoredStates
from minitune.planner.plan import GIB
from minitune.planner.planned_model import SAME_FILES
from minitune.run.folder import RunFolder
from minitune.run.job import Job, examples_to_come
from minitune.store.changes import OR_RESTART
from minitune.store.files import tokenizer_hash


def run_teacher(job: Job, folder: RunFolder) -> None:
    teacher = job.planned.frozen.teacher
    if teacher is None or teacher.frozen is None:
        return
    ranks = folder.ranks
    if ranks.is_main:
        _check_room(job.planned.plan.frozen.on_disk or 0, folder)

    teacher.load(ranks)
    identity = teacher.frozen.identity()
    ranks.check_same(identity, "distill.teacher", SAME_FILES)
    if folder.progress and folder.manifest.teacher != identity:
        raise UserError(
            f"distill.teacher: {teacher.frozen.name} is not the teacher that the run in {folder.path} began with. "
            f"Put it back. {OR_RESTART}"
        )
    folder.manifest = replace(folder.manifest, teacher=identity)

    if teacher.runs_first:
        model = teacher.frozen
        in_context = teacher.context and (
            teacher.context,
            tokenizer_hash(job.planned.encoder),
            job.config.data.template_vars,
        )
        facts = (
            identity,
            model.model.dtype,
            model.source.nf4,
            model.source.mxfp4,
            in_context,
            [image.key for image in job.data.images],
        )
        teacher.read_first(
            examples_to_come(job, folder, "the teacher reads"),
            StoredStates(folder.files.teacher_states, ascii(facts), ranks),
        )


def _check_room(needed: int, folder: RunFolder) -> None:
    stored = sum(path.stat().st_size for path in folder.files.teacher_states.glob("*/*"))
    free = shutil.disk_usage(folder.path).free
    if 0 < free < needed - stored:  # some network file systems say 0
        raise UserError(
            f"output: {folder.path} has {free / GIB:.3g} GiB free, and the teacher's states need {needed / GIB:.3g}. "
            "Free some disk space, choose a folder on another disk, or train on fewer rows."
        )
