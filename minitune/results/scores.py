"""How well a model predicts the supervised tokens of some examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from minitune.batch import Batch
from minitune.data.example import Example
from minitune.data.packing import Packing, pack
from minitune.data.preferences import judged_answers
from minitune.errors import UserError
from minitune.io.progress import progress
from minitune.models.decoder import Decoder
from minitune.objectives.judging import Answer, Mean, means_of
from minitune.ops.fused.loss import CHUNK_ROWS
from minitune.results.preference_scores import Ranking

GROUP = 64  # examples packed at once
MICRO_TOKENS = 2048


@dataclass(frozen=True)
class Scores:
    """One model's figures on one set of examples."""

    loss: float  # the mean over supervised tokens, as in metrics.jsonl
    perplexity: float
    accuracy: float  # the share of them that were the model's first choice
    tokens: int
    examples: tuple[tuple[str, float], ...] = field(repr=False)  # each one's file:line and mean loss, in order
    # What the scorers made of the model's own answers, if there are any scorers.
    metrics: dict[str, float] = field(default_factory=dict, hash=False)
    answers: tuple[Answer, ...] = field(default=(), repr=False, hash=False)
    # On preference data, the figures above are of the chosen answers, and these compare them with the rejected.
    preference: dict[str, float] = field(default_factory=dict, hash=False)
    ranking: Ranking | None = field(default=None, repr=False, hash=False)

    @property
    def token_accuracy(self) -> float:
        return self.accuracy

    @property
    def means(self) -> dict[str, Mean]:
        return means_of(self.answers)

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """Of each metric, at 95%."""
        return {name: (mean.low, mean.high) for name, mean in self.means.items()}


def score_preferences(model: Decoder, examples: Sequence[Example], form: str, micro_tokens: int | str) -> Scores:
    judged = list(judged_answers(examples, form))
    chosen = [answer for answer, is_wanted in judged if is_wanted]
    rejected = [answer for answer, is_wanted in judged if not is_wanted]
    if not chosen:
        raise UserError("every row to score is labelled bad, so there is no loss to give. Add some good ones.")

    def sums(answers: list[Example], scores: Scores) -> list[tuple[float, int]]:
        lengths = [answer.n_supervised for answer in answers]
        return [(-loss * length, length) for (_, loss), length in zip(scores.examples, lengths, strict=True)]

    scores = score(model, chosen, micro_tokens)
    of_rejected = sums(rejected, score(model, rejected, micro_tokens)) if rejected else []
    return replace(scores, ranking=Ranking(sums(chosen, scores), of_rejected, are_pairs=form == "pairs"))


@torch.no_grad()
def score(model: Decoder, examples: Sequence[Example], micro_tokens: int | str) -> Scores:
    size = micro_tokens if isinstance(micro_tokens, int) else MICRO_TOKENS
    packing = Packing(size, share=model.has_shortcuts, skip=model.has_shortcuts, long_after=model.spec.long_after)
    losses = torch.zeros(len(examples), dtype=torch.float64)  # each example's sum
    counts = torch.zeros(len(examples), dtype=torch.float64)
    n_right = 0
    for start in progress(range(0, len(examples), GROUP), "scoring"):
        for batch in pack(examples[start : start + GROUP], packing):
            token_losses, is_right = _score_tokens(model, batch.to(model.head.device))
            owners = start + batch.owners
            losses.index_add_(0, owners, token_losses.cpu().double())
            counts.index_add_(0, owners, torch.ones(len(owners), dtype=torch.float64))
            n_right += int(is_right.sum())

    tokens = int(counts.sum())
    loss = float(losses.sum()) / tokens
    sources = [example.source for example in examples]
    by_example = tuple(zip(sources, (losses / counts).tolist(), strict=True))
    return Scores(loss, math.exp(min(loss, 700)), n_right / tokens, tokens, by_example)


def _score_tokens(model: Decoder, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each supervised token's loss, and whether it was the model's first choice."""
    hidden = model.hidden_states(model.embed(batch.tokens), batch)
    first_choices = torch.cat([model.logits(rows).argmax(dim=1) for rows in hidden.split(CHUNK_ROWS)])
    return model.token_losses(hidden, batch.targets), first_choices == batch.targets
