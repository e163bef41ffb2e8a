"""Moving what is trained, and the optimizer's state, between memory and a checkpoint. Every rank takes part."""

from typing import Any

import torch
from torch import Tensor

from minitune.distributed.ranks import local_shard, shard_like
from minitune.errors import UserError
from minitune.layers.head import TokenRows
from minitune.models.decoder import Decoder
from minitune.store import migrate
from minitune.store.checkpoint import Checkpoints, Progress
from minitune.store.files import Manifest
from minitune.store.optimizer_state import OptimizerState
from minitune.training.optimizer import Optimizer
from minitune.weights.stacked_names import StackedNames
from minitune.weights.write import LazyTensors


class TrainingState:
    """Make it as soon as the optimizer is made, so that it sees what that changes later."""

    def __init__(self, model: Decoder, optimizer: Optimizer) -> None:
        self.model = model
        self.optimizer = optimizer
        self.optimizer_state = OptimizerState(optimizer)
        self.names = StackedNames(model)

    def save(self, checkpoints: Checkpoints, step: int, with_optimizer: bool = True, **about_the_run: Any) -> None:
        """`about_the_run` are the other fields of `Progress`."""
        optimizer_tensors, optimizer_values = self.optimizer_state.save() if with_optimizer else ({}, {})
        loss_scale = self.optimizer.loss_scale
        children = self.model.named_children()
        progress = Progress(
            step=step,
            loss_scale=loss_scale.value if loss_scale.active else None,
            calm_steps=loss_scale.calm_steps,
            token_ids={name: rows.ids.tolist() for name, rows in children if isinstance(rows, TokenRows)},
            optimizer=optimizer_values,
            **about_the_run,
        )
        checkpoints.save(progress, self._as_stored(self._model_tensors() | optimizer_tensors))

    def restore(self, checkpoints: Checkpoints, progress: Progress, manifest: Manifest) -> None:
        self.read_tensors(checkpoints, progress.step)
        try:
            self.optimizer_state.restore_values(progress.optimizer)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise UserError(
                f"{checkpoints.folder}: the optimizer's state after step {progress.step:,} is malformed, or "
                "is another optimizer's. Move that checkpoint away to use the one before, or pass --restart."
            ) from None
        migrate.keep_its_rates(self.optimizer, manifest)

        loss_scale = self.optimizer.loss_scale
        if loss_scale.active and progress.loss_scale:  # `dtype: auto` may have meant bf16 on another machine
            loss_scale.value = progress.loss_scale
        loss_scale.calm_steps = progress.calm_steps

    @torch.no_grad()
    def read_tensors(self, checkpoints: Checkpoints, step: int) -> None:
        tensors = self._model_tensors()
        shapes = {name: tensor.shape for name, tensor in self._as_stored(tensors).slots.items()}
        required = self._as_stored(dict(self.optimizer.parameters.named)).slots
        for key, value in self.names.join(checkpoints.read(step, shapes, required)):
            if key in tensors:
                tensors[key].copy_(shard_like(tensors[key], value))
            else:
                self.optimizer_state.restore_tensor(key, value)

    def first_not_finite(self) -> str | None:
        """The name of a trained weight that is not, on any rank. Such weights are never saved."""
        found = []
        for name, parameter in self.optimizer.parameters.named.items():
            values = local_shard(parameter).detach()
            # They are trained in fp32, but used in the model's type. A NaN anywhere shows in the extremes.
            if values.numel() and not torch.stack(values.aminmax()).to(self.model.dtype).isfinite().all():
                found.append(name)
        return next((names[0] for names in self.optimizer.ranks.all_gather(found) if names), None)

    def _as_stored(self, tensors: dict[str, Tensor]) -> LazyTensors:
        return self.names.split(LazyTensors.of(tensors, torch.float32))

    def _model_tensors(self) -> dict[str, Tensor]:
        """What is trained, and the rest of each adapter: an edited one may have buffers, or a frozen A."""
        tensors: dict[str, Tensor] = dict(self.optimizer.parameters.named)
        for name, linear in self.model.linears().items():
            if linear.lora is not None:
                tensors |= {f"{name}.lora.{part}": tensor for part, tensor in linear.lora.own_tensors().items()}
        return tensors
