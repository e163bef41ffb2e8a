"""Which base an adapter or a checkpoint belongs to. On any other, even another fine-tune, it is another model.

An identity is a hash of config.json and of every tensor that a run loads. Each is hashed as it is read anyway.
A fork may change the frozen weights once they are read, as PiSSA does. That is a part of the identity too.
"""

import hashlib
import json
import math
from typing import NamedTuple

import torch

from minitune.distributed.ranks import is_sharded, local_shard
from minitune.errors import UserError, logger
from minitune.io.files import read_json
from minitune.layers.flat_nf4 import FlatNF4
from minitune.ops.nf4 import NF4Weight
from minitune.weights.key_mapping import StoredWeights, Weight

PREFIX = "2:"  # an identity from before format 6 has none
CHANGED = "+"  # parts the files' hash from that of a fork's changes
SAMPLE_BYTES = 256
NAME_THE_BASE = "Or add model.name=..., to say which model to use all the same."


class TrainedOn(NamedTuple):
    """The base that some trained weights need."""

    identity: str
    whose: str
    remedy: str


class Sample(NamedTuple):
    """What shows, at little cost on any device, that a weight has changed."""

    start: bytes
    total: int | None  # of all its 32-bit words, unless it is sharded

    def fits(self, whole: "Sample") -> bool:
        return whole.start.startswith(self.start) and (None in (self.total, whole.total) or self.total == whole.total)


class BaseIdentity:
    """Of one loaded model. Under FSDP only rank 0, which has the first rows of each weight, can tell of changes."""

    def __init__(self, stored: StoredWeights) -> None:
        self.stored = stored
        self.as_read: dict[str, Sample] = {}  # of each frozen weight
        self.changed: dict[str, Sample] = {}

    def remember(self, name: str, weight: Weight) -> None:
        if isinstance(weight, NF4Weight) or not weight.requires_grad:
            self.as_read[name] = _sample(weight)

    def find_changes(self, weights: dict[str, Weight]) -> None:
        now = {name: _sample(weights[name]) for name in self.as_read if name in weights}
        self.changed = {name: sample for name, sample in now.items() if not sample.fits(self.as_read[name])}

    @property
    def of_files(self) -> str:
        checksums = self.stored.checkpoint.checksums(self.stored.loaded)
        return PREFIX + self._hash_with_config(json.dumps(checksums, sort_keys=True).encode())

    @property
    def value(self) -> str:
        if not self.changed:
            return self.of_files
        starts = {name: sample.start[:16] for name, sample in self.changed.items()}  # which even a shard has
        return self.of_files + CHANGED + hashlib.sha256(repr(starts).encode()).hexdigest()

    def check(self, trained_on: TrainedOn, is_named: bool = False) -> None:
        """A base that `is_named` by the user is taken on purpose."""
        identity, whose, remedy = trained_on
        if identity == (self.value if identity.startswith(PREFIX) else self._sampled()):
            return
        name = self.stored.checkpoint.shards.files.name
        if CHANGED in identity or self.changed:
            raise UserError(
                f"{whose} was trained on other frozen weights than are loaded here: a fork's code has changed those of "
                f"{name}, in training or now. Load it with the code that trained it. It cannot be exported."
            )
        problem = f"model.name: the weights or config.json of {name} are not those that {whose} was trained on."
        if not is_named:
            raise UserError(f"{problem} Put them back. {remedy}")
        logger.warning(problem)

    def _sampled(self) -> str:
        """The identity of formats 1 to 5: the first values of up to 64 tensors."""
        checkpoint = self.stored.checkpoint
        names = sorted(checkpoint.names)[:: math.ceil(len(checkpoint.names) / 64)]
        starts = [checkpoint.shards.read(name).flatten()[:1024].contiguous() for name in names]
        return self._hash_with_config(b"".join(start.view(torch.uint8).numpy().tobytes() for start in starts))

    def _hash_with_config(self, about_tensors: bytes) -> str:
        settings = json.dumps(read_json(self.stored.checkpoint.shards.files.config), sort_keys=True)
        return hashlib.sha256(settings.encode() + about_tensors).hexdigest()


def _sample(weight: Weight) -> Sample:
    """A 4-bit weight's codes come first in any of its forms."""
    if isinstance(weight, NF4Weight):
        tensor = weight.words if isinstance(weight, FlatNF4) else weight.parts.packed
        n_bytes = weight.shape.numel() // 2
    else:
        tensor = weight
        n_bytes = weight.nbytes
    data = local_shard(tensor).detach().flatten().view(torch.uint8)[:n_bytes]
    words = data[: len(data) // 4 * 4].view(torch.int32)
    total = None if is_sharded(tensor) else int(words.sum(dtype=torch.int32))
    return Sample(data[:SAMPLE_BYTES].cpu().numpy().tobytes(), total)
