"""What a teacher and reward models take, beside the model that is trained or before it.

    a teacher that runs first    a phase of its own, and then only its head
    any other, a reward model    its weights and a pass, all the time

A pass with no backward keeps nothing from one block to the next, so a few blocks show its peak.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from minitune.batch import Batch, Example
from minitune.config.settings import Config
from minitune.data.context import with_context
from minitune.data.packing import Packing, pack
from minitune.errors import logger
from minitune.frozen.model import PASS_TOKENS, FrozenModel
from minitune.frozen.models import FrozenModels
from minitune.frozen.prefix_reader import SLOTS
from minitune.frozen.teacher import Teacher, head_matrix
from minitune.models.decoder import Decoder
from minitune.ops.divergence import Predictions
from minitune.planner.depth import stand_ins
from minitune.planner.trace import Tracer
from minitune.planner.workload import DataSample, stand_in
from minitune.training.objective import Objective

TEACHER = "teacher"


@dataclass(frozen=True)
class FrozenMemory:
    """In bytes."""

    beside: Counter[str] = field(default_factory=Counter)  # on each device, during training
    teachers_phase: int = 0  # the peak, if it runs first
    on_disk: int | None = None  # its stored states, if the data is known


def plan_frozen(frozen: FrozenModels, student: Decoder, sample: DataSample, config: Config) -> FrozenMemory:
    examples = [*sample.longest, *sample.held_out]
    longest = max(len(branch) for example in examples for branch in example.branches)
    beside: Counter[str] = Counter()
    longest_answer = config.grpo.longest_answer
    if config.eval.max_tokens != "auto":
        longest_answer = max(longest_answer, config.eval.max_tokens)
    for model in frozen.reward_models.values():  # only rank 0 has them, and all ranks take one layout
        beside["reward models"] += _in_use(model, longest + longest_answer, config)

    teacher = frozen.teacher
    if teacher is None:
        return FrozenMemory(beside)
    longest += config.sampled.max_tokens if config.sampled else 0
    n_bytes = _in_use(teacher.frozen, longest, config) if teacher.frozen else 0
    n_context = 0
    if teacher.context is not None:
        n_context = _context_tokens(teacher, sample)
        reader = teacher.frozen.model if teacher.frozen else student
        row_bytes, state_bytes = _tracer(reader, config).cache_sizes()
        n_bytes += (n_context + max(PASS_TOKENS, longest)) * row_bytes + (SLOTS + 2) * state_bytes
    if n_context + longest > teacher.spec.max_positions and not sample.is_assumed:
        logger.warning(
            f"The teacher reads up to {n_context + longest:,} tokens, and was made for {teacher.spec.max_positions:,}."
        )
    if not teacher.runs_first or teacher.frozen is None:
        return FrozenMemory(beside + Counter({TEACHER: n_bytes}))

    head = teacher.frozen.model.head
    on_disk = sample.supervised_tokens and sample.supervised_tokens * head[0].nbytes
    return FrozenMemory(beside + Counter({"teacher's head": head.nbytes}), n_bytes, on_disk)


def _in_use(frozen: FrozenModel, longest: int, config: Config) -> int:
    (batch,) = pack([stand_in(max(PASS_TOKENS, longest), 0, {})], Packing())
    return frozen.n_bytes + _tracer(frozen.model, config).forward_bytes(batch)


def _tracer(model: Decoder, config: Config) -> Tracer:
    return Tracer(model, stand_ins(model), Objective(), config.train, "none", None, keeps_start=False)


def _context_tokens(teacher: Teacher, sample: DataSample) -> int:
    """The most that it adds to any of the sample. This also refuses rows that it has no place in."""
    assert teacher.context is not None
    if teacher.encoder is None or sample.is_assumed:
        return len(teacher.context) // 3
    examples = [example for step in (sample.longest, *sample.steps) for example in step]
    return max(with_context(example, teacher.context, teacher.encoder).opening for example in examples)


class StandInTeacher:
    """For a trace. Its predictions take the memory that the real one's do, but for a head that is counted already."""

    def __init__(self, teacher: Teacher) -> None:
        self.is_student = teacher.frozen is None
        self.spec = teacher.spec
        self.vocab = teacher.vocab

    def with_states(self, examples: Sequence[Example], policy: object) -> list[Example]:
        return list(examples)

    def predictions(self, student: Decoder, batch: Batch) -> Predictions:
        hidden = torch.empty(len(batch.targets), self.spec.hidden, dtype=student.dtype)
        head = hidden.new_empty(1, self.spec.hidden).expand(self.vocab, -1)
        if self.is_student:
            with student.as_started():
                head = head_matrix(student)
        return Predictions(hidden, head, self.spec.logit_cap)
