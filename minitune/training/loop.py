"""The training loop. LoRA, QLoRA and full fine-tuning differ only in which parameters have gradients.

A step is a set of examples. It is dealt to the ranks, and cut into micro-batches to fit in memory: their gradients
add up to the same update however that is done. The host waits for the device once in a step, to read the loss.
"""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from minitune.batch import Batch
from minitune.config import TrainConfig
from minitune.data.example import Example
from minitune.data.packing import Packing, pack
from minitune.distributed.ranks import Ranks
from minitune.errors import RunError
from minitune.hardware import peak_memory, to_host
from minitune.runs.metrics import MetricsLog
from minitune.runs.saver import Saver
from minitune.training.objective import Learner, supervised_tokens
from minitune.training.optimizer import LossScale, MakeOptimizer, finish_gradients, make_optimizer
from minitune.training.schedule import Schedule, Step, prefetch


class Trainer:
    def __init__(
        self,
        learner: Learner,
        config: TrainConfig,
        packing: Packing,
        ranks: Ranks,
        optimizer: MakeOptimizer = make_optimizer,
    ) -> None:
        self.learner, self.config, self.packing, self.ranks = learner, config, packing, ranks
        self.parameters = [p for p in learner.parameters() if p.requires_grad]
        self.optimizer = optimizer(self.parameters, config)
        self.loss_scale = LossScale(learner.model.dtype)

    def fit(self, schedule: Schedule, held_out: Sequence[Example], log: MetricsLog, saver: Saver) -> int:
        """Returns the last step taken, which is short of the end if the run was asked to stop."""
        done = saver.restore(self.learner.model, self.optimizer, self.loss_scale)
        if held_out and done == 0:
            log.evaluation(0, self.evaluate(held_out))
        clock = time.perf_counter()
        for step, batches in prefetch((step, self.pack(step.examples)) for step in schedule.steps(after=done)):
            numbers, is_last = self.take_step(step, batches), step.number == schedule.total
            peak = max(self.ranks.all_gather(peak_memory(self.ranks.device)))
            numbers |= {"seconds": time.perf_counter() - clock, "peak_memory_bytes": peak}
            log.step(step.number, numbers)
            if held_out and (is_last or step.number % (self.config.eval_every or math.inf) == 0):
                log.evaluation(step.number, self.evaluate(held_out))
            saving, stopping = saver.decide(step.number, is_last)
            if saving:
                saver.save(step.number, self.learner.model, self.optimizer, self.loss_scale)
            if stopping:
                return step.number
            clock = time.perf_counter()
        return schedule.total

    def pack(self, examples: Sequence[Example]) -> list[Batch]:
        return pack(examples, self.packing, self.ranks.rank, self.ranks.world_size)

    def take_step(self, step: Step, batches: Sequence[Batch] | None = None) -> dict[str, float]:
        batches = batches or self.pack(step.examples)
        denominator = self.learner.objective.denominator(step.examples)
        while True:  # once, unless fp16 overflows
            torch.manual_seed(step.seed + self.ranks.rank)
            numbers = self._read(self.find_gradients(batches, denominator, len(step.examples)))
            if math.isfinite(numbers["loss"]) and math.isfinite(numbers["grad_norm"]):
                break
            if not (math.isfinite(numbers["loss"]) and self.loss_scale.lower()):
                raise RunError(self._not_finite(step, "gradient" if math.isfinite(numbers["loss"]) else "loss"))
        self.loss_scale.count_calm_step()

        for group in self.optimizer.param_groups:
            group["lr"] = step.lr
        self.optimizer.step()
        return numbers | {
            "lr": step.lr,
            "examples": len(step.examples),
            "tokens": sum(map(len, step.examples)),
            "supervised_tokens": supervised_tokens(step.examples),
            "computed_tokens": sum(self.ranks.all_gather(sum(len(batch.tokens) for batch in batches))),
        }

    def find_gradients(self, batches: Sequence[Batch], denominator: float, n_examples: int) -> dict[str, Tensor]:
        self.learner.train()
        self.optimizer.zero_grad()
        totals: dict[str, Tensor] = {}
        for batch in batches:
            loss, metrics = self.learner(batch.to(self.ranks.device), denominator, n_examples)
            (loss * self.loss_scale.value).backward()
            _add(totals, metrics)
        grad_norm = finish_gradients(self.parameters, self.ranks, self.loss_scale.value, self.config.max_grad_norm)
        return totals | {"grad_norm": grad_norm}

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Example]) -> dict[str, float]:
        """The same micro-batches and the same chunked loss, so whatever trains in memory evaluates in it."""
        self.learner.eval()
        denominator = self.learner.objective.denominator(examples)
        totals: dict[str, Tensor] = {}
        for start in range(0, len(examples), 256):  # packing is quadratic in the number of examples
            for batch in self.pack(examples[start : start + 256]):
                _add(totals, self.learner(batch.to(self.ranks.device), denominator, len(examples))[1])
        return {f"eval_{name}": value for name, value in self._read(totals).items()}

    def _read(self, totals: dict[str, Tensor]) -> dict[str, float]:
        """Every rank's shares, added up. All get the same numbers, so all decide alike what to do about them."""
        each = self.ranks.all_gather(to_host(totals))
        return {name: each[0][name] if name == "grad_norm" else sum(one[name] for one in each) for name in each[0]}

    def _not_finite(self, step: Step, what: str) -> str:
        fix = "Lower train.lr" + (", or set model.dtype to bf16 or fp32" if self.loss_scale.active else "")
        return (
            f"step {step.number}: the {what} is not finite, so training stopped before it reached the weights. "
            f"{fix}. The step's examples: {', '.join(example.source for example in step.examples)}."
        )


def _add(totals: dict[str, Tensor], shares: dict[str, Tensor]) -> None:
    for name, share in shares.items():
        totals[name] = totals.get(name, 0.0) + share
