"""Images in the token cache. Ids belong to one process, so there a token has its image's place in the folder's list."""

import json
from pathlib import Path
from typing import Self

import numpy as np

from minitune.data.images.files import Image
from minitune.data.images.table import ImageTable, version_of
from minitune.image_ids import FIRST_IMAGE_ID, Ids, is_image


class StoredImages:
    """Those of one folder of the cache."""

    def __init__(self, table: ImageTable) -> None:
        self.table = table
        self.images: list[Image] = []
        self.places: dict[str, int] = {}

    def to_store(self, tokens: Ids) -> tuple[Ids, bytes]:
        """The tokens as they are stored, and the keys of their images."""
        stored = tokens.copy()
        keys = ""
        for image, start, _, length in self.table.runs_in(tokens):
            if image.key not in self.places:
                self.places[image.key] = len(self.images)
                self.images.append(image)
            stored[start : start + length] = FIRST_IMAGE_ID + self.places[image.key]
            keys += image.key
        return stored, keys.encode()

    def with_ids(self, branch: Ids) -> Ids:
        """The other way. An image may come twice, and the last one may be cut."""
        tokens = branch.copy()
        for stored in np.unique(branch[is_image(branch)]):
            own = branch == stored
            tokens[own] = np.resize(self.table.ids_of(self.images[stored - FIRST_IMAGE_ID]), own.sum())
        return tokens

    def as_json(self) -> bytes:
        """A row may name an image that is in no example's tokens, since its turn was cut off."""
        named = list(self.table.by_key.values())
        return json.dumps({"images": self.images, "named": named, "versions": self.table.versions}).encode()

    @classmethod
    def from_json(cls, text: bytes, table: ImageTable) -> Self:
        """Each image gets its ids now, so that all ranks give the same."""
        stored = cls(table)
        about = json.loads(text)
        stored.images = [Image(*image) for image in about["images"]]
        for image in (Image(*named) for named in about["named"]):
            table.by_key.setdefault(image.key, image)
        for image in stored.images:
            table.ids_of(image)
        return stored


def any_file_has_changed(text: bytes) -> bool:
    """`text` is from `as_json`. A file that was missing counts too."""
    versions = json.loads(text)["versions"] if text else {}
    return any(version_of(Path(path)) != (version and tuple(version)) for path, version in versions.items())
