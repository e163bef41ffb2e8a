"""FSDP: each rank keeps 1/N of every block, and a block is whole only while it runs.

    forward    gather the block's weights from all ranks, run it on this rank's examples, drop the weights
    backward   gather them again, find the gradients, average those over the ranks, keep this rank's rows
    update     each rank's optimizer has state for its own rows alone

All of it is applied from outside: the model sees ordinary parameters whenever it runs.
"""

from itertools import accumulate
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)

from minitune.distributed.ranks import shard
from minitune.layers.linear import Linear
from minitune.layers.nf4 import NF4Weight
from minitune.ops.nf4 import NF4Parts
from minitune.training.objective import Learner


class ShardableNF4(NF4Weight):
    """FSDP shards only floating-point parameters. So the parts lie end to end in one, and travel packed.

    `words` is labelled bf16 and holds no bf16 number. Copies keep its bits, and nothing may ever cast it.
    """

    def __init__(self, weight: NF4Weight) -> None:
        nn.Module.__init__(self)
        self.shape = weight.shape
        padded = [F.pad(part.view(torch.uint8), (0, -part.nbytes % 16)) for part in weight.parts]  # for wide loads
        starts = accumulate(map(len, padded), initial=0)
        self.places = [(at, part.nbytes, part.dtype) for at, part in zip(starts, weight.parts, strict=False)]
        self.words = nn.Parameter(torch.cat(padded).view(torch.bfloat16), requires_grad=False)

    @property
    def parts(self) -> NF4Parts:
        data = self.words.view(torch.uint8)
        return NF4Parts(*(data[at : at + size].view(dtype) for at, size, dtype in self.places))


class Sharder:
    def __init__(self, learner: Learner, mesh: DeviceMesh, device: torch.device, offload: bool) -> None:
        """With `offload`, shards, their gradients and the optimizer live on the host."""
        self.learner, self.mesh, self.offload = learner, mesh, offload
        self.home = torch.device("cpu") if offload else device
        self.is_full = all(parameter.requires_grad for parameter in learner.parameters())
        self.pieces: dict[str, Tensor] = {}

    def take(self, name: str) -> None:
        """Called as each weight loads: keeps this rank's rows of a big one, and leaves only its shape in the model.

        What a loaded adapter or a new token may still change stays whole until `finish`.
        """
        owner, _, attribute = name.rpartition(".")
        holder = self.learner.model.get_submodule(owner)
        if not isinstance(holder, Linear) or attribute != "weight":
            return
        if isinstance(holder.weight, NF4Weight):
            holder.weight = ShardableNF4(holder.weight)
            holder, name, attribute = holder.weight, f"{name}.words", "words"
        weight = getattr(holder, attribute)
        if self.is_full or not weight.requires_grad:
            self.pieces[f"model.{name}"] = shard(weight, self.mesh, self.home)
            setattr(holder, attribute, nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad))

    def finish(self) -> None:
        model = self.learner.model
        # A cast before gathering halves the traffic, but it would be applied to 4-bit codes and adapters too.
        precision = MixedPrecisionPolicy(model.dtype if self.is_full else None, torch.float32, None, False)
        offload = CPUOffloadPolicy(pin_memory=self.mesh.device_type == "cuda") if self.offload else OffloadPolicy()
        # The head is needed whole at the step's peak, so shards of a frozen one would only add to that.
        kept_whole = {
            cast(nn.Parameter, matrix) for matrix, _ in model.token_matrices().values() if not matrix.requires_grad
        }
        own_embedding = model.embedding.weight.requires_grad and not model.spec.tied
        # The root takes what is left: the last norm, a trained head, and the rows of new tokens.
        for module in (*[model.embedding] * own_embedding, *model.blocks, self.learner):
            fully_shard(
                module,
                mesh=self.mesh,
                reshard_after_forward=True,
                mp_policy=precision,
                offload_policy=offload,
                ignored_params=kept_whole,
            )
        register_fsdp_forward_method(self.learner, "next_logits")
        self.learner.load_state_dict(self.pieces, strict=False, assign=True)
        self.pieces.clear()
