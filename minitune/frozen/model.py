"""A model or a run that is only scored with. Each rank that uses it has all of it."""

import gc
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor

from minitune.batch import Batch, Example
from minitune.config.settings import Config
from minitune.data.encoder import Encoder
from minitune.data.packing import Packing, pack
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError
from minitune.hardware import Hardware
from minitune.layers.experts import stack_adapters
from minitune.models.decoder import Decoder
from minitune.store.origin import find_origin
from minitune.training.scoring import score_branches

PASS_TOKENS = 2048


class FrozenModel:
    """Its small files are read when it is made, and its weights by `load`."""

    model: Decoder  # from `set_up` on

    def __init__(self, key: str, name: str, run: Config | None, overrides: Sequence[str] = ()) -> None:
        """`key` is the setting that names it. It takes the number type and the kernels of the `run` that uses it."""
        self.key = key
        self.name = name
        if run:
            how = {"model.dtype": run.model.dtype, "train.kernels": run.train.kernels, "train.debug": run.train.debug}
            overrides = [*overrides, *(f"{key}={value}" for key, value in how.items())]
        with self._naming_its_key():
            origin = find_origin(name, overrides)
            self.source = origin.source
            self.now = origin.now
            if origin.damage:
                raise UserError(origin.damage)
        self.ranks: Ranks | None = None  # while it is loaded

    @cached_property
    def encoder(self) -> Encoder:
        with self._naming_its_key():
            return self.source.encoder(self.now)

    def set_up(self, hardware: Hardware, ranks: Ranks | None) -> None:
        with self._naming_its_key():
            self.model = self.source.set_up(hardware, ranks).eval()

    def load(self, ranks: Ranks) -> None:
        with self._naming_its_key():
            self.source.load(self.model, ranks.device)
            self.source.check_base(self.source.identity(self.model))
        stack_adapters(self.model)
        self.model.requires_grad_(False)
        self.ranks = ranks

    def unload(self) -> None:
        del self.model
        self.ranks = None
        gc.collect()
        torch.cuda.empty_cache()

    def score(
        self, examples: Sequence[Example], function: Callable[[Decoder, Batch], Iterable[Tensor]]
    ) -> list[list[Tensor]]:
        """As the trainer's `score`."""
        model, ranks = self.model, self.ranks
        assert ranks is not None
        packing = Packing(PASS_TOKENS, model.has_shortcuts, model.has_shortcuts, model.spec.long_after)
        own_batches = partial(pack, packing=packing, rank=ranks.rank, world_size=ranks.world_size)
        return score_branches(examples, own_batches, partial(function, model), ranks)

    @property
    def n_bytes(self) -> int:
        return sum(x.nbytes for x in (*self.model.parameters(), *self.model.buffers()))

    def identity(self) -> str:
        """Of its weights, once they are loaded."""
        checksum = 0
        for name in self.source.trained.keys if self.source.trained else ():
            assert self.source.trained is not None
            checksum = zlib.crc32(self.source.trained.read(name).float().numpy().tobytes(), checksum)
        return f"{self.source.identity(self.model).value}-{checksum:08x}"

    @contextmanager
    def _naming_its_key(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.key}: {str(error).removeprefix('model.name: ')}") from None
