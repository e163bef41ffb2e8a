"""From gradients to an update: adding them up over the GPUs, clipping them, and AdamW."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from minitune.config.settings import TrainConfig
from minitune.device import to_host
from minitune.distributed.ranks import Ranks, is_sharded, local_shard
from minitune.models.decoder import Decoder
from minitune.training.adamw8bit import AdamW8bit


class Parameters(list[nn.Parameter]):
    """The trained parameters, as a list. `named` has the same by name, such as `model.layers.0.mlp.up_proj.lora.A`."""

    def __init__(self, model: nn.Module) -> None:
        self.backend = model.backend if isinstance(model, Decoder) else None
        self.named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        super().__init__(self.named.values())


MakeOptimizer = Callable[[Parameters, TrainConfig], torch.optim.Optimizer]


def make_optimizer(parameters: Parameters, config: TrainConfig) -> torch.optim.Optimizer:
    """The one that `train.optimizer` names. Norms and biases do not decay."""
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups)
    if config.optimizer == "adamw8bit":
        return AdamW8bit(groups, parameters.backend)
    return torch.optim.AdamW(groups, fused=parameters[0].device.type in ("cuda", "cpu"))


class Optimizer:
    """A `torch.optim.Optimizer`, with all that happens between backward and its update."""

    def __init__(self, model: Decoder, config: TrainConfig, ranks: Ranks, make: MakeOptimizer = make_optimizer) -> None:
        self.parameters = Parameters(model)
        self.inner = make(Parameters(model), replace(config, lr=config.peak_lr))  # its own list, which it may change
        self.loss_scale = LossScale(model.dtype)
        self.max_grad_norm = config.max_grad_norm
        self.ranks = ranks

    def step(self, lr: float, run_again: Callable[[], float]) -> float:
        """Updates the weights, unless the gradient's norm is not finite, and returns that norm.

        `run_again` repeats the step's forward and backward, and gives its loss. In bf16 and fp32 it is not needed.
        """
        norm = self.finish_gradients(run_again)
        if math.isfinite(norm):
            self.update(lr, run_again)
            self.loss_scale.count_calm_step()
        return norm

    def finish_gradients(self, run_again: Callable[[], float]) -> float:
        norm = self._reduce_and_clip()
        while not math.isfinite(norm) and self.loss_scale.halve():  # they have overflowed in fp16
            run_again()
            norm = self._reduce_and_clip()
        return norm

    def update(self, lr: float, run_again: Callable[[], float]) -> None:
        """Only a custom optimizer, such as L-BFGS, uses `run_again` here: see custom_optimizer.py."""
        for group in self.inner.param_groups:
            group["lr"] = lr
        self.inner.step()

    def zero_grad(self) -> None:
        self.inner.zero_grad()
        for parameter in self.parameters:  # a custom optimizer may leave some out
            parameter.grad = None

    @torch.no_grad()
    def _reduce_and_clip(self) -> float:
        """Sums the gradients over the ranks, takes the loss scale out, and clips. Returns the norm before clipping."""
        if all(parameter.grad is None for parameter in self.parameters):  # a step of GRPO may have had no pass
            for parameter in self.parameters:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [local_shard(p.grad) for p in self.parameters if p.grad is not None]

        # Average them over the ranks. If the parameters are sharded, FSDP has already done so in backward.
        sharded = is_sharded(self.parameters[0])
        if not sharded:
            self.ranks.average(gradients)
        # Each rank's loss was a part of the step's, so the sum is wanted: the mean times the number of ranks.
        to_unscaled_sum = self.ranks.world_size / self.loss_scale.value

        norm = nn.utils.get_total_norm(gradients) * to_unscaled_sum
        if sharded:  # each rank has seen only its own shards
            norm = self.ranks.all_reduce(norm.square()).sqrt()
        if self.max_grad_norm is None:
            clip = torch.ones_like(norm)
        else:
            clip = (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
        torch._foreach_mul_(gradients, (clip * to_unscaled_sum).to(gradients[0].device))
        return to_host({"norm": norm})["norm"]


class LossScale:
    """The number that the loss is multiplied by before backward. In bf16 and fp32 it is always 1.

    fp16 flushes numbers under 6e-8 to zero, and many gradients are smaller. The best scale is the largest that does not
    overflow, and is found by trying. A step that overflows is run again rather than skipped, so no example is lost.
    """

    START = 2.0**16
    CALM_STEPS = 1000  # with no overflow, after which a larger scale is tried

    def __init__(self, dtype: torch.dtype) -> None:
        self.active = dtype == torch.float16
        self.value = self.START if self.active else 1.0
        self.calm_steps = 0

    @property
    def remedy(self) -> str:
        """For a loss or a gradient that is not finite."""
        return "Lower train.lr, or set model.dtype to bf16 or fp32" if self.active else "Lower train.lr"

    def halve(self) -> bool:
        """False if it is down to 1 already."""
        if self.value <= 1:
            return False
        self.calm_steps = 0
        self.value /= 2
        return True

    def count_calm_step(self) -> None:
        self.calm_steps += 1
        if self.active and self.calm_steps % self.CALM_STEPS == 0:
            self.value *= 2
