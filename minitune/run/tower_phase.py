"""Before a run loads its model: a frozen vision tower sees each image once, and is then let go."""

import shutil

from minitune.data.images.files import Image
from minitune.errors import UserError
from minitune.io.files import cache_folder
from minitune.io.progress import progress
from minitune.models.decoder import Decoder
from minitune.planner.plan import GIB
from minitune.run.folder import RunFolder
from minitune.run.job import Job, examples_to_come
from minitune.weights.image_features import ImageFeatures


def run_towers(job: Job, folder: RunFolder) -> None:
    table = job.planned.encoder.images
    if table is None or not job.data.images:
        return
    examples = examples_to_come(job, folder, "finding the images")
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
    _check_room(ranks_on_a_machine * features.n_bytes(missing, model.dtype))

    features.writes = True
    for image in progress(missing, "the tower sees", unit="image", delay=1):
        features.of_frozen_tower(image, model.dtype, ranks.device)
    features.unload()
    ranks.barrier()


def _check_room(needed: int) -> None:
    free = shutil.disk_usage(cache_folder()).free
    if 0 < free < needed:  # some network file systems say 0
        raise UserError(
            f"{cache_folder()} has {free / GIB:.3g} GiB free, and the images' features need {needed / GIB:.3g}. "
            "Free some space, set MINITUNE_CACHE to another disk, or lower data.max_image_tokens."
        )
