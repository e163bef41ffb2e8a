"""FSDP: each rank keeps 1/N of every block, and a block is whole only while it runs.

    forward    gather the block's weights from all ranks, run it on this rank's examples, drop the weights
    backward   gather them again, find the gradients, average those over the ranks, keep this rank's rows
    update     each rank's optimizer has state for its own rows alone

All of it is applied from outside: the model sees ordinary parameters whenever it runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from minitune.distributed.pinning import pin_in_place
from minitune.distributed.ranks import is_sharded, local_shard, shard
from minitune.layers.flat_nf4 import FlatNF4
from minitune.layers.linear import Linear
from minitune.models.decoder import Decoder
from minitune.ops.nf4 import NF4Weight


class ShardableNF4(FlatNF4):
    """FSDP shards only floating-point parameters. So the parts lie end to end in one, and travel packed.

    `words` is labelled fp32 and holds no number, so nothing may ever cast it. A 16-bit label would not do: CUDA copies
    a list of such tensors by way of fp32, which rewrites every pattern of bits that reads as a NaN.
    """

    def __init__(self, weight: NF4Weight) -> None:
        flat = FlatNF4.of(weight)
        super().__init__(flat.words, flat.places, flat.shape)
        self.words = nn.Parameter(flat.words.view(torch.float32), requires_grad=False)


class Sharder:
    """Shards a model while it loads, so that no rank ever holds all of it."""

    def __init__(self, root: nn.Module, model: Decoder, mesh: DeviceMesh, device: torch.device, offload: bool) -> None:
        """`root` is the module that is called, and holds `model`. With `offload`, the shards live on the host."""
        self.root = root
        self.model = model
        self.mesh = mesh
        self.offload = offload
        self.pins = offload and device.type == "cuda"
        self.home = torch.device("cpu") if offload else device
        self.trains_everything = all(parameter.requires_grad for parameter in model.parameters())
        self.shards: dict[str, Tensor] = {}

    def on_loaded(self, name: str) -> None:
        """Keeps this rank's rows of a big weight, and leaves only its shape in the model.

        What a loaded adapter or a new token may still change stays whole until `finish`.
        """
        owner, _, attribute = name.rpartition(".")
        module = self.model.get_submodule(owner)
        if not isinstance(module, Linear) or attribute != "weight":
            return
        if isinstance(module.weight, NF4Weight):
            module.weight = ShardableNF4(module.weight)
            module = module.weight
            attribute = "words"
            name = f"{name}.words"
        weight = getattr(module, attribute)
        if self.trains_everything or not weight.requires_grad:
            self.shards[name] = shard(weight, self.mesh, self.home)
            setattr(module, attribute, nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad))

    def finish(self) -> None:
        model = self.model
        # A cast before gathering halves the traffic, but it would be applied to 4-bit codes and adapters too.
        precision = MixedPrecisionPolicy(
            param_dtype=model.dtype if self.trains_everything else None,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,
        )
        offload = CPUOffloadPolicy(pin_memory=False) if self.offload else OffloadPolicy()
        # The head is needed whole at the step's peak, so shards of a frozen one would only add to that.
        tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
        not_sharded = {cast(nn.Parameter, matrix) for matrix in (*tables, model.head) if not matrix.requires_grad}

        # Each unit is gathered when it is called. The root takes what is left: the last norm, a trained head,
        # and the rows of new tokens.
        units = [*model.blocks, self.root]
        if model.embedding.weight.requires_grad and not model.spec.tied:
            units.insert(0, model.embedding)
        for unit in units:
            fully_shard(
                unit,
                mesh=self.mesh,
                reshard_after_forward=True,
                mp_policy=precision,
                offload_policy=offload,
                ignored_params=not_sharded,
            )

        # One at a time, since FSDP pads a copy of each shard that is shorter than the other ranks'.
        for name in list(self.shards):
            owner, _, attribute = name.rpartition(".")
            model.get_submodule(owner).load_state_dict({attribute: self.shards.pop(name)}, strict=False, assign=True)
        if self.pins:  # FSDP's own pinning would copy them to larger blocks
            pin_in_place(local_shard(parameter) for parameter in model.parameters() if is_sharded(parameter))


@contextmanager
def kept_whole(root: nn.Module) -> Iterator[None]:
    """In here, what a pass gathers stays gathered. So after a first pass, no rank needs another."""
    units = [module for module in root.modules() if isinstance(module, FSDPModule)]
    try:
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
        yield
    finally:
        for unit in units:
            unit.set_reshard_after_forward(True, recurse=False)
            unit.reshard()
