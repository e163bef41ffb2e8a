"""A model on its devices, with its optimizer, behind the few calls that any training loop is made of.

    trainer = minitune.Trainer("quickstart")
    for rows in batches:
        metrics = trainer.forward_backward(trainer.encode(rows))
        trainer.optim_step(lr=1e-4)
    trainer.save("runs/mine")

A step is a set of examples. It is split among the ranks (one process for each GPU), and cut into micro-batches to fit
in memory: their gradients add up to the same update however that is done. Every rank makes the same calls with the same
examples, and gets the same results. LoRA, QLoRA and full fine-tuning differ only in which parameters have gradients.
"""

import math
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minitune.batch import Batch, Example
from minitune.config.row_forms import ROW_FORMS, check_mappings
from minitune.data.dataset import RowEncoder
from minitune.data.packing import pack
from minitune.data.questions import Question
from minitune.device import seeded
from minitune.distributed.context_parallel import ContextGroup
from minitune.distributed.group import mesh_of
from minitune.errors import RunError, UserError
from minitune.models.decoder import Decoder
from minitune.planner.planned_model import PlannedModel, plan_without_data
from minitune.sampling.draw import Sampling, random_streams
from minitune.scorers.transcript import Transcript
from minitune.store.checkpoint import Checkpoints, Progress
from minitune.store.files import Manifest
from minitune.store.trainer_folder import TrainerFolder
from minitune.store.training_state import TrainingState
from minitune.training import validate
from minitune.training.custom_optimizer import CustomOptimizer, check_make_optimizer
from minitune.training.episodes import as_played
from minitune.training.generation import Streams, Writer, Written, as_group, bytes_at_rest
from minitune.training.objective import Metrics, Objective, Root, checked_objective, supervised_tokens, token_losses
from minitune.training.optimizer import MakeOptimizer, Optimizer
from minitune.training.policy import Policy, run_prepare
from minitune.training.reference_scores import ReferenceScores
from minitune.training.rewards import question_of
from minitune.training.schedule import seed_from
from minitune.training.scoring import PACKED_AT_ONCE, score_branches
from minitune.weights.start import StartingWeights


class Pass(NamedTuple):
    """One call of `forward_backward`. It is kept until the update, in case it has to be run again."""

    examples: Sequence[Example]
    objective: Objective
    seed: int  # for dropout


class Trainer:
    """`config` and `overrides` are as for `minitune.train`. docs/python.md describes each call."""

    def __init__(
        self,
        config: str | Path | Mapping[str, Any] | PlannedModel,
        *overrides: str,
        optimizer: MakeOptimizer | None = None,
    ) -> None:
        if optimizer is not None:
            check_make_optimizer(optimizer)

        # Build the model with its adapters but no weights, and plan its memory. A run does that itself, with its data.
        self.planned = config if isinstance(config, PlannedModel) else plan_without_data(config, overrides)
        self.config = self.planned.source.config
        self.model = self.planned.model
        self.ranks = self.planned.ranks
        self.stop_tokens = self.planned.source.stop_tokens(self.planned.encoder.template)
        self.steps_done = 0
        self._group = ContextGroup.of(self.ranks, self.planned.plan.packing.context_parallel)

        # Load the weights, each into its place. The mesh is the ranks that FSDP shards over, or None.
        self.root = Root(self.model)
        resources = ExitStack()
        self.close = weakref.finalize(self, resources.close)
        mesh = resources.enter_context(mesh_of(self.ranks, self.planned.plan.layout.shard))
        self.planned.load(self.root, mesh, stacks_adapters=optimizer is None)  # an optimizer of yours sees each matrix
        if self.planned.used_tokens is None:  # it is only to be scored and sampled from
            return

        # The model as it is now is the reference model of DPO or a KL penalty.
        self._start = StartingWeights(self.model)
        self.reference_scores: ReferenceScores | None = None  # if a run has found them in advance
        self._held_out_scores = ReferenceScores()
        if self.planned.plan.keeps_start:
            self.keep_start()

        self._make_optimizer = optimizer
        self._start_optimizer()

    # A step.

    def encode(
        self, rows: Iterable[Mapping[str, Any]], prompts: bool = False, columns: Sequence[str] = ()
    ) -> list[Example]:
        """Rows -> examples, as the config's `data` and `train.objective` read them. `columns` are read as numbers."""
        form = "prompts" if prompts else ROW_FORMS[self.config.objective]
        if form != "prompts":
            check_mappings(self._rows.config, self.config.objective)
        examples = self._rows.encode(rows, form, columns)
        if form == "prompts" and self.planned.rewards:
            self.planned.rewards.check(examples)
        return examples

    def forward_backward(self, examples: Sequence[Example], objective: Objective | None = None) -> dict[str, float]:
        """Adds the gradient of these examples' loss to each parameter's `.grad`. Returns it, and other figures.

        It is the mean over this call's supervised tokens, or whatever else the objective counts. So a step is usually
        one call: two would add two means.
        """
        validate.check_examples(examples, may_be_empty=False)
        objective = checked_objective(objective or self.planned.objective)
        seed = seed_from(self.config.train.seed, self.steps_done, len(self._passes))

        logged: dict[str, float] = {}
        if objective.prepare is not None:  # DPO scores its reference model here, and GRPO samples. SFT has no need.
            policy = Policy(self, self.steps_done + 1, self.reference_scores)
            examples, logged = run_prepare(objective.prepare, policy, examples, seed)

        this_pass = Pass(examples, objective, seed)
        metrics = self._run(this_pass)
        self._passes.append(this_pass)
        self._loss += metrics["loss"]
        return metrics | logged

    def _run(self, one: Pass) -> dict[str, float]:
        examples, objective, seed = one
        batches = self._pack(examples)
        denominator, n_branches = objective.divisors(examples)  # in SFT, the supervised tokens on all the ranks

        # Forward and backward, a micro-batch at a time. Their figures stay on the device, so the host never waits.
        self._set_training(True)
        sums: Metrics = {}
        with seeded(seed + self.ranks.rank, self.ranks.device), torch.enable_grad():
            for batch in batches:
                # This is objective.batch_loss(model, batch, ...): the forward pass.
                loss, metrics = self.root(objective.batch_loss, batch.to(self.ranks.device), denominator, n_branches)
                (loss * self.optimizer.loss_scale.value).backward()  # the scale is 1, except in fp16
                _add_to(sums, metrics)
                del loss  # and with it the graph, whose small nodes would fragment a CPU's heap

        own_tokens = sum(len(batch.tokens) for batch in batches) // self._group.size
        counts = {
            "examples": len(examples),
            "tokens": sum(len(example) for example in examples),  # every branch in full
            "supervised_tokens": supervised_tokens(examples),
            "computed_tokens": sum(self.ranks.all_gather(own_tokens)),
        }
        return {"loss": 0.0} | self.ranks.add_up(sums) | counts

    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Clips the gradients, updates the weights, and clears the gradients. With no `lr`, it is train.lr."""
        lr = validate.checked_lr(self.config.train.peak_lr if lr is None else lr)
        has_gradients = any(parameter.grad is not None for parameter in self.optimizer.parameters)
        if not self._passes and (not has_gradients or self.model.dtype == torch.float16):  # yours lack the loss scale
            raise UserError("optim_step has no gradients to apply. Call forward_backward before each one.")
        metrics: dict[str, float] = {}
        try:
            self._stop_unless_finite("loss", self._loss)
            grad_norm = self._update(lr)
            for _ in range(1, max((one.objective.updates for one in self._passes), default=1)):  # only in GRPO
                metrics = self._run_again()
                grad_norm = self._update(lr)
        finally:
            self._clear()
        self.steps_done += 1
        return metrics | {"grad_norm": grad_norm, "lr": lr}

    def _update(self, lr: float) -> float:
        grad_norm = self.optimizer.step(lr, lambda: self._run_again()["loss"])
        self._stop_unless_finite("gradient", grad_norm)
        self._start.is_past = True
        return grad_norm

    def _pack(self, examples: Sequence[Example]) -> list[Batch]:
        """This rank's micro-batches."""
        if any(example.columns for example in examples):
            validate.check_columns(examples)
        self._check_same_on_every_rank(array for one in examples for array in (one.tokens, one.supervised))
        batches = pack(examples, self.planned.plan.packing, self.ranks.rank, self.ranks.world_size)
        return [self._group.split(batch) for batch in batches]  # which changes nothing, without context parallelism

    def _set_training(self, mode: bool) -> None:
        if self.model.training != mode:  # a mixture of experts has some 60,000 modules to tell
            self.root.train(mode)

    def _clear(self) -> None:
        self.optimizer.zero_grad()
        self._passes: list[Pass] = []
        self._loss = 0.0
        self._n_sample_calls = 0

    def _run_again(self) -> dict[str, float]:
        self.optimizer.zero_grad()
        metrics: dict[str, float] = {"loss": 0.0}
        for one in self._passes:
            _add_to(metrics, self._run(one))
        self._stop_unless_finite("loss", metrics["loss"])
        return metrics

    def _stop_unless_finite(self, what: str, value: float) -> None:
        if math.isfinite(value):
            return
        sources = ", ".join(example.source for one in self._passes for example in one.examples)
        raise RunError(
            f"step {self.steps_done + 1}: the {what} is not finite, so training stopped before it reached the weights. "
            f"{self.optimizer.loss_scale.remedy}. The step's examples: {sources}."
        )

    # That is a whole step, and a first reading can skim the rest. Next comes scoring, with no gradients or dropout.

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Example], objective: Objective | None = None) -> dict[str, float]:
        """`forward_backward` with no backward. It takes the same micro-batches, so what trains in memory evaluates."""
        validate.check_examples(examples, may_be_empty=False)
        objective = checked_objective(objective or self.planned.objective)

        logged: dict[str, float] = {}
        if objective.prepare is not None:
            known = self._held_out_scores if self.reference_scores is None else self.reference_scores
            policy = Policy(self, self.steps_done, known)
            examples, logged = run_prepare(objective.prepare, policy, examples, self.config.train.seed)

        denominator, n_branches = objective.divisors(examples)
        self._set_training(False)
        sums: Metrics = {}
        for start in range(0, len(examples), PACKED_AT_ONCE):
            for batch in self._pack(examples[start : start + PACKED_AT_ONCE]):
                _, metrics = self.root(objective.batch_loss, batch.to(self.ranks.device), denominator, n_branches)
                _add_to(sums, metrics)
        return {"loss": 0.0} | self.ranks.add_up(sums) | logged

    def log_probabilities(
        self, examples: Sequence[Example], as_started: bool = False, per_token: bool = False, temperature: float = 1.0
    ) -> list[list[Any]]:
        """For each example, for each branch: the sum over its supervised tokens, or a tensor with each token's."""

        def of_branches(model: Decoder, batch: Batch) -> Iterable[Tensor]:
            with model.as_started() if as_started else nullcontext():
                values = -token_losses(model, batch, temperature)
            # Summed as a loss sums them, so that at the first step the model and its reference agree to the last bit.
            return values.split(batch.branches.sizes) if per_token else batch.branches.sum(values)

        scores = self.score(examples, of_branches)
        return scores if per_token else [[float(score.sum()) for score in own] for own in scores]

    def score(
        self, examples: Sequence[Example], function: Callable[[Decoder, Batch], Iterable[Tensor]]
    ) -> list[list[Tensor]]:
        """For each example, for each branch: what `function` gives for it, on the host.

        `function(model, batch)` gives a tensor for each of `batch.branches`. A branch with no target gets an empty one.
        """
        validate.check_examples(examples, may_be_empty=True)
        self._set_training(False)
        return score_branches(examples, self._pack, partial(self.root, function), self.ranks)

    def keep_start(self) -> None:
        """Copies the trained weights, for `as_started`. It comes before the first update, or not at all."""
        self._start.keep()

    # Sampling.

    def sample(
        self,
        prompts: Sequence[Example],
        n: int | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> list[Example]:
        """Each prompt with a branch for each of `n` answers. What is not given is as the config's `grpo` has it."""
        validate.check_prompts(prompts, n)
        settings = self.config.sampled or self.config.grpo
        n = n or settings.samples
        max_tokens = settings.max_tokens if max_tokens is None else max_tokens
        temperature = settings.temperature if temperature is None else temperature
        all_ids = [prompt.tokens.tolist() for prompt in prompts]

        if seed is None:  # every call draws anew, and so does a prompt that comes twice. It is the same after a resume.
            seed = seed_from(self.config.train.seed, self.steps_done + 1, self._n_sample_calls)
            self._n_sample_calls += 1
            streams = list(random_streams([ids for ids in all_ids for _ in range(n)], seed))
        else:  # a prompt's answers follow from it and the seed alone
            streams = [stream for ids in all_ids for stream in random_streams([ids] * n, seed)]

        sampling = Sampling(max_tokens, temperature, seed=seed)
        if self.planned.agent:  # each answer is a whole episode
            episodes = self._play([question_of(prompt) for prompt in prompts], n, sampling, streams)
            return [as_played(prompt, own) for prompt, own in zip(prompts, episodes, strict=True)]
        answers = self._write(all_ids, n, sampling, streams)
        return [as_group(prompt, own, self.stop_tokens) for prompt, own in zip(prompts, answers, strict=True)]

    def generate(self, prompts: Sequence[list[int]], sampling: Sampling) -> list[Written]:
        """An answer to each prompt, as token ids."""
        streams = list(random_streams(prompts, sampling.seed))
        return [answer for (answer,) in self._write(prompts, 1, sampling, streams)]

    def play(self, questions: Sequence[Question], sampling: Sampling) -> list[Transcript]:
        """An agent's episode for each."""
        streams = list(random_streams([question.tokens for question in questions], sampling.seed))
        return [episode for (episode,) in self._play(questions, 1, sampling, streams)]

    def _play(
        self, questions: Sequence[Question], n: int, sampling: Sampling, streams: Streams
    ) -> list[list[Transcript]]:
        assert self.planned.agent is not None
        self._check_same_on_every_rank(np.array(question.tokens) for question in questions)
        self._set_training(False)
        return self._writer.episodes(self.planned.agent, questions, n, sampling, streams)

    def _write(self, prompts: Sequence[list[int]], n: int, sampling: Sampling, streams: Streams) -> list[list[Written]]:
        self._check_same_on_every_rank(map(np.array, prompts))
        self._set_training(False)
        return self._writer.answers(prompts, n, self.stop_tokens, sampling, streams)

    @cached_property
    def _writer(self) -> Writer:
        plan = self.planned.plan
        memory = plan.sampling_memory(bytes_at_rest(self.model, self.ranks.device) + plan.frozen_bytes)
        return Writer(self.root, self.ranks, plan.layout.shard, memory, plan.prefill_tokens)

    def decode(self, tokens: Iterable[int], skip_stop_tokens: bool = False) -> str:
        ids = [int(token) for token in tokens]
        if skip_stop_tokens:
            ids = [token for token in ids if token not in self.stop_tokens]
        return self.planned.source.tokenizer.decode(ids)

    # Saving, and going on.

    def save(self, folder: str | Path) -> Path:
        """The weights and the optimizer's state. `trainer.load` goes on from there, and `minitune.load` opens it."""
        path = Path(folder).expanduser()
        self._folder.save(path, self.state, self.steps_done, self._rows.prompt_format)
        return path

    def load(self, folder: str | Path) -> None:
        """Goes on from what `save` wrote, or from a run's last checkpoint."""
        self.restore(*self._folder.find_latest(Path(folder).expanduser(), self.model))

    def restore(self, checkpoints: Checkpoints, progress: Progress, manifest: Manifest) -> None:
        if self.steps_done:  # the optimizer has a state of its own by now
            self._start_optimizer()
        self._clear()
        self._start.is_past = True
        self.state.restore(checkpoints, progress, manifest)
        self.steps_done = progress.step

    def _start_optimizer(self) -> None:
        if self._make_optimizer is None:
            self.optimizer = Optimizer(self.model, self.config.train, self.ranks)
        else:
            self.optimizer = CustomOptimizer(self.model, self.config.train, self.ranks, self._make_optimizer)
        self.state = TrainingState(self.model, self.optimizer)
        self._clear()

    @cached_property
    def _rows(self) -> RowEncoder:
        data = self.config.data_to_train_on
        return RowEncoder(data.shared_mapping() or data, self.planned.encoder)

    @cached_property
    def _folder(self) -> TrainerFolder:
        return TrainerFolder(self.planned.source, self.planned.encoder.template, self.ranks, self._make_optimizer)

    def _check_same_on_every_rank(self, arrays: Iterable[np.ndarray]) -> None:
        if self.ranks.world_size == 1:
            return
        fix = "Give every rank the whole step, in the same order: the trainer shares it out."
        self.ranks.check_same([zlib.crc32(array.tobytes()) for array in arrays], "the step's examples", fix)


def _add_to(sums: dict[str, Any], metrics: Mapping[str, Any]) -> None:
    for name, value in metrics.items():
        sums[name] = sums.get(name, 0.0) + value
