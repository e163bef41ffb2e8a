"""The images that a process has met, and the token ids that it has given them. See minitune/image_ids.py."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minitune.data.images.files import Image, key_of, read_image
from minitune.data.images.processors import Processor
from minitune.errors import UserError
from minitune.image_ids import FIRST_IMAGE_ID, LAST_IMAGE_ID, Ids, as_ids, is_image, numbers_of

MOST_ASPECT = 200  # as Qwen's processor has it


class Run(NamedTuple):
    """Neighbouring tokens that are a stretch of one image."""

    image: Image
    start: int  # among the tokens
    first: int  # which of the image's own tokens that is
    length: int


class ImageTable:
    """Each image has a range of ids, from when its tokens are first asked for."""

    def __init__(self, read_processor: Callable[[], Processor], facts: object, has_settings: bool) -> None:
        """`facts` are all that the processor is made from."""
        self.facts = facts
        self.has_settings = has_settings
        self.read_processor = read_processor  # a run on text never calls it
        self.by_key: dict[str, Image] = {}
        self.by_file: dict[tuple[str, tuple[int, int] | None], Image] = {}
        self.versions: dict[str, tuple[int, int] | None] = {}  # of each file that was looked for
        self.first_numbers: dict[str, int] = {}  # of each image's tokens
        self.numbered: list[Image] = []
        self.n_numbers = 0

    @cached_property
    def processor(self) -> Processor:
        return self.read_processor()

    def read(self, origin: Path | bytes) -> Image:
        """An image is decoded only once, however many rows have it."""
        if isinstance(origin, bytes):
            image = self.by_key.get(key_of(origin)) or read_image(origin)
        else:
            file = str(origin), version_of(origin)
            self.versions.update([file])
            image = self.by_file[file] = self.by_file.get(file) or read_image(origin)
        if max(image.width, image.height) > MOST_ASPECT * min(image.width, image.height):
            raise UserError(f"its image is {image.width} x {image.height} pixels, too narrow to be seen. Crop it.")
        self.versions[image.path] = version_of(Path(image.path))
        self.by_key[image.key] = image
        return image

    def ids_of(self, image: Image) -> Ids:
        n_tokens = self.processor.n_tokens(image)
        if image.key not in self.first_numbers:
            if FIRST_IMAGE_ID + 2 * (self.n_numbers + n_tokens) > LAST_IMAGE_ID:
                raise UserError(f"the images have over {self.n_numbers:,} tokens in all. Lower data.max_image_tokens.")
            self.by_key[image.key] = image
            self.first_numbers[image.key] = self.n_numbers
            self.numbered.append(image)
            self.n_numbers += n_tokens
        own = np.arange(n_tokens)
        n_positions = max(self.processor.grid(image) or [n_tokens])
        return as_ids(self.first_numbers[image.key] + own, takes_position=own < n_positions)

    def runs_in(self, tokens: Ids) -> list[Run]:
        places = np.flatnonzero(is_image(tokens))
        numbers = numbers_of(tokens[places])
        breaks = 1 + np.flatnonzero((np.diff(places) != 1) | (np.diff(numbers) != 1))
        runs = []
        for start, end in pairwise([0, *breaks.tolist(), len(places)] if len(places) else []):
            number = int(numbers[start])  # two images never touch: each family writes a token between them
            place = bisect_right(self.numbered, number, key=lambda image: self.first_numbers[image.key]) - 1
            image = self.numbered[place]
            runs.append(Run(image, int(places[start]), number - self.first_numbers[image.key], end - start))
        return runs

    @contextmanager
    def numbering_for_a_while(self) -> Iterator[None]:
        """Ids that are given in here are taken back, so they do not depend on which process wrote a token cache."""
        before = dict(self.first_numbers), list(self.numbered), self.n_numbers
        try:
            yield
        finally:
            self.first_numbers, self.numbered, self.n_numbers = before


def version_of(path: Path) -> tuple[int, int] | None:
    """It changes when the file does."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_ctime_ns
