"""The teacher in distillation: another model with the same tokens, or else the student as its run began.

An objective makes two calls. `with_states` gives a step's examples the teacher's last hidden states, as a column. And
`predictions` pairs a micro-batch's with the teacher's head.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from minitune.batch import Batch, Example
from minitune.data.context import with_context
from minitune.data.encoder import Encoder
from minitune.distributed.ranks import Ranks
from minitune.errors import RunError, UserError, logger
from minitune.frozen.model import PASS_TOKENS, FrozenModel
from minitune.frozen.prefix_reader import PrefixReader
from minitune.frozen.stored_states import StoredStates, key_of
from minitune.image_ids import is_image
from minitune.layers.head import adapter_on
from minitune.models.context import Cache
from minitune.models.decoder import Decoder
from minitune.ops.divergence import Predictions
from minitune.training.policy import Policy
from minitune.weights.source import ModelSource

COLUMN = "teacher_states"
BLOCK_TOKENS = 2**15  # in a file of stored states, and so the most that a kill can lose


class Teacher:
    """Whatever makes it unfit to teach this student is refused when it is made, before any weight is fetched."""

    def __init__(self, student: ModelSource, encoder: Encoder | None, has_schedule: bool) -> None:
        """Only a run that `has_schedule` knows its examples in advance. A plan from config.json has no `encoder`."""
        settings = student.config.distill
        self.context = settings.context
        self.encoder = encoder
        self.frozen = None
        self.student = student
        if settings.teacher is not None:
            quantize = [] if settings.quantize == "auto" else [f"model.quantize={settings.quantize}"]
            sizes = f"data.max_image_tokens={student.config.data.max_image_tokens}"
            self.frozen = FrozenModel("distill.teacher", settings.teacher, student.config, [*quantize, sizes])
            self._own_images = self.frozen.source.images
            self.frozen.source.images = student.images  # which gives the examples their ids
            if encoder:
                _check_suits(self.frozen, student, encoder, settings.on_policy)
        elif self.context is None:
            logger.warning("Neither distill.teacher nor distill.context is set, so the student has nothing to learn.")
        self.runs_first = has_schedule and self.frozen is not None and not settings.on_policy

        # Embeddings are padded to different sizes. Where they are, only the real tokens are compared.
        source = self.frozen.source if self.frozen else student
        self.spec = source.spec
        self.vocab = min(source.vocab, student.vocab)
        if source.vocab != student.vocab and encoder:
            self.vocab = min(self.vocab, len(student.tokenizer.vocabulary))

        self.head: Tensor | None = None  # of another model, from when it is loaded
        self.stored: StoredStates | None = None
        self._reader: PrefixReader | None = None

    # For an objective.

    def with_states(self, examples: Sequence[Example], policy: Policy) -> list[Example]:
        if self.stored and self.head is not None:
            states = self.stored.read(examples, like=self.head)
        else:
            states = self._states(examples, policy)
        return [
            example.with_columns(**{COLUMN: list(own.split([branch.n_supervised for branch in example.branches]))})
            for example, own in zip(examples, states, strict=True)
        ]

    def predictions(self, student: Decoder, batch: Batch) -> Predictions:
        head = self.head
        if head is None:
            with student.as_started():
                head = head_matrix(student)
        hidden = batch.token_columns[COLUMN]
        return Predictions(hidden.to(student.dtype), head[: self.vocab].to(student.dtype), self.spec.logit_cap)

    # For a run.

    def check_sees_as_student(self) -> None:
        if self.frozen is None or self.student.images is None:
            return
        if not (self._own_images and self._own_images.processor.is_like(self.student.images.processor)):
            raise UserError(
                f"distill.teacher: the data has images, and {self.frozen.name} does not take them as the student does. "
                f"To distil it offline, run `minitune generate {self.frozen.name} --file ... --to ...`, and then SFT."
            )

    def load(self, ranks: Ranks) -> None:
        if self.frozen and self.head is None:
            self.frozen.load(ranks)
            self.head = head_matrix(self.frozen.model)

    def read_first(self, examples: Iterable[Example], stored: StoredStates) -> None:
        """Stores the states of those that have none, and then lets go of all but the head."""
        assert self.frozen is not None
        for block in _blocks(example for example in examples if key_of(example) not in stored.keys):
            stored.add(block, self._states(block, None))
        self.stored = stored
        self._reader = None
        self.frozen.unload()

    def _states(self, examples: Sequence[Example], policy: Policy | None) -> list[Tensor]:
        """For each example, those of all its branches. A teacher that is the student needs its `policy`."""
        scorer = self.frozen or policy
        assert scorer is not None and scorer.ranks is not None
        if any(is_image(example.tokens).any() for example in examples):
            self.check_sees_as_student()
        if self.context is None:
            found = scorer.score([self._in_vocabulary(example) for example in examples], self._of_branches)
        else:
            found = self._after_context(examples, scorer.ranks, policy)

        states = [torch.cat([one for one in own if len(one)]) for own in found]
        for example, own in zip(examples, states, strict=True):
            if not own.isfinite().all():
                raise RunError(f"{example.source}: the teacher's states are not finite. In fp16, set model.dtype=fp32.")
        return states

    def _after_context(self, examples: Sequence[Example], ranks: Ranks, policy: Policy | None) -> list[list[Tensor]]:
        assert self.context is not None and self.encoder is not None
        if self.frozen:
            forward = partial(self._hidden_states, self.frozen.model)
        else:
            assert policy is not None
            forward = partial(policy.root, self._hidden_states)
        self._reader = self._reader or PrefixReader(ranks, PASS_TOKENS, self.spec.long_after)
        longer = [with_context(self._in_vocabulary(example), self.context, self.encoder) for example in examples]
        branches = [one.example.supervised_branches for one in longer]
        most_shared = min(one.opening for one in longer)
        states = iter(self._reader.read(forward, [branch for own in branches for branch in own], most_shared))
        return [[next(states) for _ in own] for own in branches]

    def _of_branches(self, model: Decoder, batch: Batch) -> Sequence[Tensor]:
        return self._hidden_states(model, batch).split(batch.branches.sizes)

    def _hidden_states(self, model: Decoder, batch: Batch, kv_cache: Cache | None = None) -> Tensor:
        if self.frozen:
            return model.hidden_states(model.embed(batch.tokens), batch, kv_cache)
        with model.as_started():
            return model.hidden_states(model.embed(batch.tokens), batch, kv_cache)

    def _in_vocabulary(self, example: Example) -> Example:
        """A student can draw a row of its padding, which the teacher may lack."""
        known = np.minimum(example.tokens, self.spec.vocab + self.spec.extra_tokens - 1)
        return replace(example, tokens=np.where(is_image(example.tokens), example.tokens, known))


def _blocks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    block: dict[int, Example] = {}  # by key, so that none comes twice
    n_tokens = 0
    for example in examples:
        block[key_of(example)] = example
        n_tokens += len(example)
        if n_tokens >= BLOCK_TOKENS:
            yield list(block.values())
            block, n_tokens = {}, 0
    if block:
        yield list(block.values())


@torch.no_grad()
def head_matrix(model: Decoder) -> Tensor:
    """With any new tokens' rows and any adapter in it. Usually it is the model's own, and no copy."""
    head = model.head.detach()
    if model.new_head_rows:
        head = head.index_copy(0, model.new_head_rows.ids, model.new_head_rows.rows.to(head.dtype))
    lora = adapter_on(model.lm_head)
    if lora is not None:
        head = lora.adapt(head.T, torch.eye(head.shape[1], dtype=head.dtype, device=head.device), model.head).T
    return head.to(model.dtype)


def _check_suits(teacher: FrozenModel, student: ModelSource, encoder: Encoder, is_on_policy: bool) -> None:
    if teacher.source.spec.reward_head:
        raise UserError(f"distill.teacher: {teacher.name} is a reward model, which predicts no tokens. Name another.")

    ours, theirs = student.tokenizer.vocabulary.tokens(), teacher.source.tokenizer.vocabulary.tokens()
    differing = set(ours.items()) ^ set(theirs.items())
    if differing:
        token, _ = min(differing, key=lambda item: item[1])
        raise UserError(
            f"distill.teacher: {teacher.name} has other tokens than the student. {token!r} is "
            f"{theirs.get(token, 'missing')} there, and {ours.get(token, 'missing')} here. To distil it offline, run "
            f"`minitune generate {teacher.name} --file prompts.jsonl --to answers.jsonl`, and train on that with SFT."
        )

    template = teacher.encoder.template
    stop = template and template.stop_token
    if is_on_policy and stop and student.tokenizer.id_of(stop) not in student.stop_tokens(encoder.template):
        raise UserError(
            f"distill.teacher: {teacher.name} ends an answer with {stop}, at which the student does not stop, so its "
            "answers would grow without end. Give it the teacher's template in data.chat_template, and run SFT first."
        )
