"""From gradients to an update: the optimizer, clipping, and the loss scale that fp16 needs."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from minitune.config import TrainConfig
from minitune.distributed.ranks import Ranks, is_sharded, local_shard
from minitune.training.adamw8bit import AdamW8bit

MakeOptimizer = Callable[[list[nn.Parameter], TrainConfig], torch.optim.Optimizer]


def make_optimizer(parameters: list[nn.Parameter], config: TrainConfig) -> torch.optim.Optimizer:
    """The loop sets the learning rate at each step. Norms and biases do not decay."""
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups)
    if config.optimizer == "adamw8bit":
        return AdamW8bit(groups)
    return torch.optim.AdamW(groups, fused=parameters[0].device.type in ("cuda", "cpu"))


@torch.no_grad()
def finish_gradients(parameters: list[nn.Parameter], ranks: Ranks, loss_scale: float, max_norm: float | None) -> Tensor:
    """Adds them up over the ranks, takes the loss scale out and clips. Returns their true norm, before clipping."""
    gradients, sharded = [local_shard(p.grad) for p in parameters if p.grad is not None], is_sharded(parameters[0])
    if not sharded:  # FSDP has done this during backward
        ranks.average(gradients)
    factor = (
        ranks.world_size / loss_scale
    )  # each rank's loss was a share of the step's, so the sum is wanted, not the mean
    norm = nn.utils.get_total_norm(gradients) * factor
    norm = ranks.all_reduce(norm.square()).sqrt() if sharded else norm
    shrink = torch.ones_like(norm) if max_norm is None else (max_norm / (norm + 1e-6)).clamp(max=1.0)
    torch._foreach_mul_(gradients, (shrink * factor).to(gradients[0].device))
    return norm.to(ranks.device)


class LossScale:
    """fp16 flushes numbers under 6e-8 to zero, and many gradients are smaller than that.

    So the loss is multiplied by a large number before backward, and the fp32 gradients are divided by it
    after. The best scale is the largest that does not overflow, and is found by trying. A step that
    overflows is run again rather than skipped, so no example is lost. In bf16 and fp32 the scale is 1.
    """

    START, CALM_STEPS = 2.0**16, 1000

    def __init__(self, dtype: torch.dtype) -> None:
        self.active = dtype == torch.float16
        self.value = self.START if self.active else 1.0
        self.calm = 0

    def lower(self) -> bool:
        """After an overflow. False if it can go no lower, so that the scale was not the cause."""
        self.calm = 0
        if self.value <= 1:
            return False
        self.value /= 2
        return True

    def count_calm_step(self) -> None:
        self.calm += 1
        if self.active and self.calm % self.CALM_STEPS == 0:
            self.value *= 2
