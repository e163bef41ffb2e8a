"""`teacher-states/`: the teacher's last hidden state for each supervised token, so that it need not stay in memory.

A file holds a block of examples: their `states` end to end, and each one's `key` and `end`. It gets its name, which is
its checksum, only once it is whole. So a kill loses one block, and a damaged file is only computed again.
Rank 0 alone touches the disk.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from minitune.batch import Example
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, logger
from minitune.io.atomic import discard, flush
from minitune.store.checkpoint import file_checksum

FORMAT = 1  # it is in the folder's name, so another's is never read


class StoredStates:
    """Those of one teacher. The folder loses any other's."""

    def __init__(self, parent: Path, teacher: str, ranks: Ranks) -> None:
        """`teacher` says all that decides the states of an example."""
        self.folder = parent / hashlib.sha256(f"{FORMAT} {teacher}".encode()).hexdigest()[:32]
        self.ranks = ranks
        self.places: dict[int, tuple[Path, slice]] = {}  # by key
        if ranks.is_main:
            self.folder.mkdir(parents=True, exist_ok=True)
            for other in set(parent.iterdir()) - {self.folder}:
                discard(other)
            for path in sorted(self.folder.iterdir()):
                self._open(path)
        self.keys = ranks.from_main(set(self.places))

    def _open(self, path: Path) -> None:
        if path.name != _name_of(path):
            if path.suffix == ".safetensors":
                logger.warning(f"{path} is damaged. The teacher reads its examples again.")
            path.unlink()
            return
        block = load_file(path)
        ends = block["end"].tolist()
        for key, start, end in zip(block["key"].tolist(), [0, *ends], ends, strict=False):
            self.places[key] = path, slice(start, end)

    def add(self, examples: Sequence[Example], states: Sequence[Tensor]) -> None:
        """`states` has a tensor for each example."""
        keys = [key_of(example) for example in examples]
        self.keys.update(keys)
        if not self.ranks.is_main:
            return
        ends = torch.tensor([len(own) for own in states]).cumsum(dim=0)
        partial = self.folder / "block.partial"
        partial.write_bytes(save({"states": torch.cat(list(states)), "key": torch.tensor(keys), "end": ends}))
        flush(partial)
        self._open(partial.rename(self.folder / _name_of(partial)))

    def read(self, examples: Sequence[Example], like: Tensor) -> list[Tensor]:
        """A tensor for each example, whose rows have the width and the type of those of `like`."""
        states = []
        blocks: dict[Path, Tensor] = {}  # they are mapped, and not read
        for example in examples:
            if key_of(example) not in self.keys:
                raise UserError(f"{example.source}: the teacher has not read this example. Set distill.on_policy=true.")
            if self.ranks.is_main:
                path, rows = self.places[key_of(example)]
                if path not in blocks:
                    blocks[path] = load_file(path)["states"]
                own = blocks[path][rows]
            else:
                own = torch.empty(example.n_supervised, like.shape[1], dtype=like.dtype)
            states.append(self.ranks.broadcast(own).cpu())
        return states


def key_of(example: Example) -> int:
    context = example.row and example.row.context
    told = (
        example.tokens.astype("<i4").tobytes() + example.supervised.tobytes() + ascii((example.cuts, context)).encode()
    )
    return int.from_bytes(hashlib.blake2b(told, digest_size=8).digest(), signed=True)


def _name_of(path: Path) -> str:
    checksum = file_checksum(path)
    return f"{checksum['crc32']:08x}-{checksum['bytes']}.safetensors"
