"""Which base an adapter or a checkpoint belongs to. On any other, even another fine-tune, it is another model.

An identity is a hash of config.json and of every tensor that a run loads. Each is hashed as it is read anyway.
A fork may change the frozen weights once they are read, as PiSSA does. That is a part of the identity too.
"""

import hashlib
import json
import math
from typing import NamedTuple

import torch
from torch import Tensor

from minitune.distributed.ranks import local_shard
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


class BaseIdentity:
    """Of one loaded model. Under FSDP only rank 0, which has the first rows of each weight, can tell of changes."""

    def __init__(self, stored: StoredWeights) -> None:
        self.stored = stored
        self.as_read: dict[str, bytes] = {}  # the start of each frozen weight
        self.changed: dict[str, bytes] = {}

    def remember(self, name: str, weight: Weight) -> None:
        self.as_read[name] = _sample(weight)

    def find_changes(self, weights: dict[str, Weight]) -> None:
        now = {name: _sample(weights[name]) for name in self.as_read if name in weights}
        self.changed = {name: sample for name, sample in now.items() if not self.as_read[name].startswith(sample)}

    @property
    def of_files(self) -> str:
        checksums = self.stored.checkpoint.checksums(self.stored.loaded)
        return PREFIX + self._hash_with_config(json.dumps(checksums, sort_keys=True).encode())

    @property
    def value(self) -> str:
        changes = hashlib.sha256(b"".join(self.changed.values())).hexdigest()
        return f"{self.of_files}{CHANGED}{changes}" if self.changed else self.of_files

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


def _sample(weight: Weight) -> bytes:
    """A 4-bit weight's codes come first in any of its forms."""
    if isinstance(weight, NF4Weight):
        codes = weight.words if isinstance(weight, FlatNF4) else weight.parts.packed
        return _first_bytes(codes)[: weight.shape.numel() // 2]
    return _first_bytes(weight)


def _first_bytes(tensor: Tensor) -> bytes:
    start = local_shard(tensor).detach().flatten()[: SAMPLE_BYTES // tensor.itemsize]
    return start.cpu().contiguous().view(torch.uint8).numpy().tobytes()
