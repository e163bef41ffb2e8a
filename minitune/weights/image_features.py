"""From an image to the features that the decoder reads.

A frozen tower gives the same for an image in every epoch, in DPO's reference pass and in every sample. So it runs once
for each image, and the result is kept in the cache on disk. A run does that first, and then lets go of the tower.
"""

import hashlib
import inspect
import math
import os
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from minitune.data.images.files import Image
from minitune.data.images.table import ImageTable, Run
from minitune.device import is_traced, to_device
from minitune.errors import RunError, UserError, first_line
from minitune.hardware import DTYPE_NAMES
from minitune.image_ids import Ids
from minitune.io.files import cache_folder
from minitune.models import vision
from minitune.models.spec import Spec
from minitune.models.vision.block import NO_KERNELS, Vision
from minitune.weights.checkpoint import Checkpoint
from minitune.weights.key_mapping import StoredWeights, dense

RECENT = 4  # images whose features stay on the device, as for a chat about one


class Source(Protocol):
    """A `ModelSource`."""

    spec: Spec

    @property
    def images(self) -> ImageTable | None: ...

    @property
    def checkpoint(self) -> Checkpoint: ...


class ImageFeatures:
    """A decoder's `images`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.writes = False  # to the cache. What is only generated from would fill it for nothing.
        self._recent = lru_cache(RECENT)(self.of_frozen_tower)
        self._tower: nn.Module | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # the planner's copy of a model reads the same images

    @cached_property
    def vision(self) -> Vision:
        return vision.read_vision(self.source.spec.wrapper, self.source.spec.hidden)

    @property
    def table(self) -> ImageTable:
        assert self.source.images is not None
        return self.source.images

    def runs_in(self, tokens: Ids) -> list[Run]:
        return self.table.runs_in(tokens)

    def grid(self, image: Image) -> tuple[int, int] | None:
        return self.table.processor.grid(image)

    def shape_of(self, image: Image) -> tuple[int, int]:
        return self.table.processor.n_tokens(image), self.vision.width * (1 + self.vision.n_deepstack)

    def features(self, image: Image, trunk: nn.Module, like: Tensor) -> Tensor:
        """`trunk` has the tower if that is trained."""
        has_tower = self.source.spec.has_tower
        if is_traced(like) and has_tower:
            tiles = self.table.processor.tiles(image)
            return torch.cat([self.vision.features(trunk, like.new_empty(3, *size)) for size in tiles])
        if is_traced(like):
            return like.new_empty(self.shape_of(image))
        if has_tower:
            return self._run(trunk, image, like.dtype, like.device)
        return self._recent(image, like.dtype, like.device)

    def _run(self, modules: nn.Module, image: Image, dtype: torch.dtype, device: torch.device) -> Tensor:
        tiles = (to_device(torch.from_numpy(tile), device).to(dtype) for tile in self.table.processor.pixels(image))
        features = torch.cat([self.vision.features(modules, tile) for tile in tiles])
        if features.shape != self.shape_of(image):
            raise UserError("model.name: its image processor's sizes do not fit its config.json. Download it again.")
        return features

    # A frozen tower.

    def has(self, image: Image, dtype: torch.dtype) -> bool:
        return self._path_of(image, dtype).exists()

    def n_bytes(self, images: Iterable[Image], dtype: torch.dtype) -> int:
        return sum(math.prod(self.shape_of(image)) for image in images) * dtype.itemsize

    def unload(self) -> None:
        self._tower = None
        self._recent.cache_clear()
        torch.cuda.empty_cache()

    @torch.inference_mode(False)
    @torch.no_grad()
    def of_frozen_tower(self, image: Image, dtype: torch.dtype, device: torch.device) -> Tensor:
        path = self._path_of(image, dtype)
        try:
            return to_device(load_file(path)["features"].clone(), device)
        except (OSError, SafetensorError):  # it is not there yet, or is cut off
            pass
        self._tower = self._tower or self._load_tower(dtype, device)
        features = self._run(self._tower, image, dtype, device)
        if not features.isfinite().all():
            raise RunError(f"{image.path}: its features are not finite. If fp16 overflows, set model.dtype=fp32.")
        if self.writes:
            _write(features, path)
        return features

    def _load_tower(self, dtype: torch.dtype, device: torch.device) -> nn.Module:
        tower = self.empty_tower()
        weights = {}
        for name, slot in tower.state_dict().items():
            if self.stored.checkpoint.shape(self.stored.origin(name)) != slot.shape:
                raise self.stored.checkpoint.fault(
                    self.stored.origin(name), "has not the shape that config.json implies"
                )
            weights[name] = dense(self.stored.read(name, device)).to(dtype, copy=True)
        tower.load_state_dict(weights, assign=True)
        return tower.get_submodule("model").eval()

    def empty_tower(self) -> nn.Module:
        with torch.device("meta"):
            return nn.ModuleDict({"model": nn.ModuleDict(self.vision.make_modules(NO_KERNELS))})

    @cached_property
    def stored(self) -> StoredWeights:
        stored = StoredWeights(self.source.spec, self.empty_tower().state_dict(), self.source.checkpoint)
        if stored.missing:
            raise stored.checkpoint.fault(stored.missing[0], "is missing, and the vision tower needs it")
        return stored

    def _path_of(self, image: Image, dtype: torch.dtype) -> Path:
        return cache_folder() / "features" / f"{self._identity}-{DTYPE_NAMES[dtype]}" / f"{image.key}.safetensors"

    @cached_property
    def _identity(self) -> str:
        """Of all that decides an image's features. That includes the code, so a fork never meets stale ones."""
        names = [self.stored.origin(name) for name in self.stored.pieces]
        facts = self.stored.checkpoint.checksums(names), self.vision.fields.values, self.table.processor.settings
        digest = hashlib.sha256(ascii(facts).encode())
        for folder in (Path(vision.__file__).parent, Path(inspect.getfile(Image)).parent):
            for path in sorted(folder.glob("*.py")):
                digest.update(path.read_bytes())
        return digest.hexdigest()[:32]


def _write(features: Tensor, path: Path) -> None:
    partial = path.with_suffix(f".{os.getpid()}")  # another process may write it too
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        save_file({"features": features.cpu().contiguous()}, partial)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        partial.unlink(missing_ok=True)
        raise RunError(
            f"The images' features cannot be kept in {path.parent} ({first_line(error)}). "
            "Free some space, or set MINITUNE_CACHE to another disk."
        ) from None
