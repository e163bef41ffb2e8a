"""What a model that is not trained computes for all the examples, before the first step. It is then let go."""

from collections.abc import Iterator
from dataclasses import replace

from minitune.batch import Example
from minitune.data.images.files import Image
from minitune.errors import UserError
from minitune.frozen.stored_states import StoredStates
from minitune.hardware import lack_of_room
from minitune.io.files import cache_folder
from minitune.io.progress import progress
from minitune.models.decoder import Decoder
from minitune.planner.planned_model import SAME_FILES
from minitune.run.folder import RunFolder
from minitune.run.job import Job
from minitune.store.changes import OR_RESTART
from minitune.store.files import tokenizer_hash
from minitune.trainer import Trainer
from minitune.training import validate
from minitune.training.reference_scores import ReferenceScores
from minitune.weights.image_features import ImageFeatures


def score_reference_in_advance(trainer: Trainer, job: Job, folder: RunFolder) -> None:
    """For full fine-tuning: all that the run will ask of the reference model, which then needs no copy of the weights.

    With LoRA, the reference is only a swap of adapters away.
    """
    wanted = job.planned.objective.reference
    if wanted is None or job.config.train.method != "full":
        return
    known = ReferenceScores.read(folder.files.reference, folder.ranks)
    n_read = len(known)

    def score(examples: list[Example]) -> None:
        missing = known.missing(validate.checked_examples(wanted(examples), "reference"))
        known.add(missing, trainer.log_probabilities(missing))

    if job.data.eval:
        score(list(job.data.eval))
    steps = job.schedule.steps()
    for _ in progress(range(job.schedule.total), "scoring the reference", unit="step", delay=1):
        score(next(steps).examples)
    if len(known) > n_read and folder.ranks.is_main:
        known.write(folder.files.reference)
    trainer.reference_scores = known


def run_teacher(job: Job, folder: RunFolder) -> None:
    """Loads it before the student. On fixed data it reads every example now, and only its head stays."""
    teacher = job.planned.frozen.teacher
    if teacher is None or teacher.frozen is None:
        return
    ranks = folder.ranks
    if ranks.is_main:
        stored = sum(path.stat().st_size for path in folder.files.teacher_states.glob("*/*"))
        lack = lack_of_room(folder.path, (job.planned.plan.frozen.on_disk or 0) - stored, "the teacher's states")
        if lack:
            raise UserError(f"output: {lack} Free some, choose a folder on another disk, or train on fewer rows.")

    teacher.load(ranks)
    identity = teacher.frozen.identity()
    ranks.check_same(identity, "distill.teacher", SAME_FILES)
    if folder.progress and folder.manifest.teacher != identity:
        raise UserError(
            f"distill.teacher: {teacher.frozen.name} is not the teacher that the run in {folder.path} began with. "
            f"Put it back. {OR_RESTART}"
        )
    folder.manifest = replace(folder.manifest, teacher=identity)
    if not teacher.runs_first:
        return

    # All that decides its states, besides an example's tokens.
    source = teacher.frozen.source
    facts: list[object] = [identity, teacher.frozen.model.dtype, source.nf4, source.mxfp4]
    facts += [image.key for image in job.data.images]
    if teacher.context:
        facts += [teacher.context, tokenizer_hash(job.planned.encoder), job.config.data.template_vars]
    store = StoredStates(folder.files.teacher_states, ascii(facts), ranks)
    teacher.read_first(_examples_to_come(job, folder, "the teacher reads"), store)


def run_towers(job: Job, folder: RunFolder) -> None:
    """A frozen vision tower sees each image once."""
    table = job.planned.encoder.images
    if table is None or not job.data.images:
        return
    examples = _examples_to_come(job, folder, "finding the images")
    images = list(dict.fromkeys(run.image for example in examples for run in table.runs_in(example.tokens)))

    teacher = job.planned.frozen.teacher
    if teacher and teacher.frozen:
        _store_features(teacher.frozen.model, images, folder)
    _store_features(job.planned.model, images, folder)


def _store_features(model: Decoder, images: list[Image], folder: RunFolder) -> None:
    """Each machine has a cache of its own, and its ranks share the work."""
    features = model.images
    assert isinstance(features, ImageFeatures)
    if model.spec.has_tower:
        return
    ranks = folder.ranks
    ranks_on_a_machine = 1 + max(ranks.all_gather(ranks.local_rank))
    missing = [one for one in images[ranks.local_rank :: ranks_on_a_machine] if not features.has(one, model.dtype)]
    needed = ranks_on_a_machine * features.n_bytes(missing, model.dtype)
    lack = lack_of_room(cache_folder(), needed, "the images' features")
    if lack:
        raise UserError(f"{lack} Free some, set MINITUNE_CACHE to another disk, or lower data.max_image_tokens.")

    features.writes = True
    for image in progress(missing, "the tower sees", unit="image", delay=1):
        features.of_frozen_tower(image, model.dtype, ranks.device)
    features.unload()
    ranks.barrier()


def _examples_to_come(job: Job, folder: RunFolder, doing: str) -> Iterator[Example]:
    """With a progress bar."""
    yield from job.data.eval
    done = folder.progress.step if folder.progress else 0
    steps = job.schedule.steps(after=done)
    for _ in progress(range(done, job.schedule.total), doing, unit="step", delay=1):
        yield from next(steps).examples
