"""From gradients to an update: adding them up over the ranks, clipping, the learning rate, and AdamW or another."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from minitune.checks import validate
from minitune.config import TrainConfig
from minitune.distributed.ranks import Ranks, is_sharded, local_shard
from minitune.models.decoder import Decoder
from minitune.training.adamw8bit import AdamW8bit
from minitune.training.loss_scale import LossScale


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
    """Any `torch.optim.Optimizer`, with all that happens between backward and its update."""

    def __init__(self, model: Decoder, config: TrainConfig, ranks: Ranks, make: MakeOptimizer = make_optimizer) -> None:
        config = replace(config, lr=config.peak_lr)
        self.parameters = Parameters(model)
        self.inner = validate.checked_optimizer(make(Parameters(model), config))
        self.loss_scale = LossScale(model.dtype)
        self.max_grad_norm = config.max_grad_norm
        self.ranks = ranks
        # Each group's learning rate, as a multiple of the schedule's. LoRA+ gives B a higher one than A.
        self.lr_ratios = validate.checked_lr_ratios(self.inner.param_groups)
        closure = inspect.signature(self.inner.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        self._is_forked = make is not make_optimizer
        self._is_paused = False

    def zero_grad(self) -> None:
        self.inner.zero_grad()
        for parameter in self.parameters:  # a fork's optimizer may leave some out
            parameter.grad = None

    @torch.no_grad()
    def reduce_and_clip_gradients(self) -> Tensor:
        """Sums them over the ranks, takes the loss scale out, and clips. Returns their norm before clipping."""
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
        return norm.to(self.ranks.device)

    def step(self, lr: float, closure: Callable[[], float]) -> None:
        if self._is_paused:
            return
        for index, group in enumerate(self.inner.param_groups):
            group["lr"] = lr * self.lr_ratios.get(index, 1.0)
        with validate.explaining_sharded_step(self._is_forked and is_sharded(self.parameters[0])):
            if self._needs_closure:
                self.inner.step(closure)
            else:
                self.inner.step()
        self.loss_scale.count_calm_step()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """In here, `step` changes nothing."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
