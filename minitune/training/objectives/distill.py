"""Distillation: at each token of an answer, match the teacher's whole distribution, and not only the one right token.

    on fixed data    the answers are the data's. The teacher reads them all before training, and is then let go.
    on policy        the student writes them, so it is corrected on its own mistakes

Either way, `prepare` gives each supervised token the teacher's last hidden state. With the teacher's head, that is all
its logits, in a fraction of the memory. minitune/ops/divergence.py has the losses.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from minitune.batch import Batch, Example
from minitune.config.objectives import DistillConfig
from minitune.layers.head import adapter_on
from minitune.models.decoder import Decoder
from minitune.ops.divergence import Predictions, fused_divergences, reference_divergences
from minitune.ops.loss import CHUNK_TOKENS, soft_cap
from minitune.training.objective import Metrics, Objective
from minitune.training.objectives.weighted import weighted_tokens
from minitune.training.policy import Policy


class Distillation:
    """The stages of its objective."""

    def __init__(self, settings: DistillConfig, weight: str | None) -> None:
        self.settings = settings
        self.weight = weight  # data.weight
        self.teacher: Any = None  # the policy's: see minitune/frozen/teacher.py

    @property
    def objective(self) -> Objective:
        return Objective(self.loss, weighted_tokens(self.weight), prepare=self.prepare)

    def prepare(self, policy: Policy, examples: Sequence[Example]) -> list[Example]:
        if self.settings.on_policy:
            examples = policy.sample(examples)
        self.teacher = policy.teacher
        return list(self.teacher.with_states(examples, policy))

    def loss(self, model: Decoder, batch: Batch) -> tuple[Tensor, Metrics]:
        predictions = self.teacher.predictions(model, batch)
        hidden = model.hidden_states(model.embed(batch.tokens), batch)
        losses = divergences(model, hidden, predictions, self.settings.divergence, self.settings.temperature)
        weights = batch.columns[self.weight][batch.owners] if self.weight else 1.0
        return (weights * losses).sum(), {}


def divergences(model: Decoder, hidden: Tensor, teacher: Predictions, kind: str, temperature: float) -> Tensor:
    """[supervised], as `model.token_losses` is, with both models' logits divided by the temperature."""
    teacher = teacher.at(temperature)
    if model.can_fuse_head and model.backend.fuses("divergence") and not adapter_on(model.lm_head):
        student = Predictions(hidden, model.head, model.spec.logit_cap).at(temperature)
        new = model.new_head_rows
        new_ids, new_weights = (new.ids, new.rows) if new else (None, None)
        return fused_divergences(
            student.hidden, student.head, teacher, kind, model.backend, new_ids, new_weights, student.cap
        )

    def losses_of(own: Tensor, teachers: Tensor) -> Tensor:
        logits = model.logits(own)[:, : len(teacher.head)].float() / temperature
        return reference_divergences(logits, soft_cap(teachers @ teacher.head.T, teacher.cap), kind)

    chunks = zip(hidden.split(CHUNK_TOKENS), teacher.hidden.split(CHUNK_TOKENS), strict=True)
    return torch.cat([checkpoint(losses_of, *chunk, use_reentrant=False) for chunk in chunks])
