"""How well a model predicts the supervised tokens of some examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.batch import Batch, Example
from minitune.config.settings import Config
from minitune.data.cache import Examples
from minitune.data.preferences import judged_answers
from minitune.errors import UserError
from minitune.io.progress import progress
from minitune.models.decoder import Decoder
from minitune.ops.loss import CHUNK_TOKENS
from minitune.scorers.confusion import Confusion
from minitune.scorers.judge import Answer, Mean, confusion_of, means_of
from minitune.trainer import Trainer
from minitune.training.objectives.reward import branch_rewards, reading_last_tokens

SCORED_AT_ONCE = 64  # examples, between two updates of the progress bar


@dataclass(frozen=True)
class Ranking:
    """The log-probability and the length of each wanted answer, and of each unwanted one. Pairs are in step."""

    chosen: Sequence[tuple[float, int]] = field(repr=False)
    rejected: Sequence[tuple[float, int]] = field(repr=False)
    are_pairs: bool

    def figures(self, config: Config, reference: "Ranking | None") -> dict[str, float]:
        """Rewards are as in metrics.jsonl, but KTO's are compared with 0. DPO's and KTO's need a `reference`."""
        figures = {}
        if self.are_pairs:
            pairs = zip(self.chosen, self.rejected, strict=True)
            figures["chosen_is_likelier"] = fmean(chosen[0] > rejected[0] for chosen, rejected in pairs)

        objective = config.train.objective
        beta = config.preference.beta_for(objective)
        if objective in ("orpo", "simpo"):
            chosen, rejected = ([beta * score / n for score, n in side] for side in (self.chosen, self.rejected))
        elif reference is not None:
            chosen = _rewards(self.chosen, reference.chosen, beta)
            rejected = _rewards(self.rejected, reference.rejected, beta)
        else:
            return figures

        if self.are_pairs:
            figures["reward_accuracy"] = fmean(one > other for one, other in zip(chosen, rejected, strict=True))
        else:
            figures["reward_accuracy"] = fmean([*(one > 0 for one in chosen), *(one < 0 for one in rejected)])
        if rejected:
            figures["reward_margin"] = fmean(chosen) - fmean(rejected)
        return figures


def _rewards(side: Sequence[tuple[float, int]], reference: Sequence[tuple[float, int]], beta: float) -> list[float]:
    return [beta * (score - at_start) for (score, _), (at_start, _) in zip(side, reference, strict=True)]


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
    sources: dict[str, "Scores"] = field(
        default_factory=dict, repr=False, hash=False
    )  # each one's, if there are several

    @property
    def token_accuracy(self) -> float:
        return self.accuracy

    @property
    def means(self) -> dict[str, Mean]:
        return means_of(self.answers)

    @property
    def confusion(self) -> Confusion | None:
        """With eval.labels."""
        return confusion_of(self.answers)

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """Of each metric, at 95%."""
        return {name: (mean.low, mean.high) for name, mean in self.means.items() if mean.count}


def score(trainer: Trainer, examples: Examples) -> Scores:
    if examples.form == "prompts":
        return Scores(math.nan, math.nan, math.nan, tokens=0, examples=())

    def scores_of(part: Examples) -> Scores:
        if trainer.model.spec.reward_head:
            return _score_reward_model(trainer, part)
        return _score_answers(trainer, part) if part.form == "answers" else _score_preferences(trainer, part, part.form)

    return replace(scores_of(examples), sources={name: scores_of(part) for name, part in examples.by_source().items()})


def _score_reward_model(trainer: Trainer, pairs: Sequence[Example]) -> Scores:
    """Its loss is a mean over pairs, and it has no figure of tokens."""
    margins = []
    for start in progress(range(0, len(pairs), SCORED_AT_ONCE), "scoring"):
        rewards = trainer.score(reading_last_tokens(pairs[start : start + SCORED_AT_ONCE]), branch_rewards)
        margins += [float(chosen - rejected) for chosen, rejected in rewards]
    losses = (-F.logsigmoid(torch.tensor(margins))).tolist()
    by_pair = tuple((pair.source, loss) for pair, loss in zip(pairs, losses, strict=True))
    figures = {"reward_accuracy": fmean(margin > 0 for margin in margins), "reward_margin": fmean(margins)}
    return Scores(fmean(losses), math.nan, math.nan, tokens=0, examples=by_pair, preference=figures)


def _score_preferences(trainer: Trainer, examples: Sequence[Example], form: str) -> Scores:
    judged = list(judged_answers(examples, form))
    chosen = [answer for answer, is_wanted in judged if is_wanted]
    rejected = [answer for answer, is_wanted in judged if not is_wanted]
    if not chosen:
        raise UserError("every row to score is labelled bad, so there is no loss to give. Add some good ones.")

    def sums(answers: list[Example], scores: Scores) -> list[tuple[float, int]]:
        lengths = [answer.n_supervised for answer in answers]
        return [(-loss * length, length) for (_, loss), length in zip(scores.examples, lengths, strict=True)]

    scores = _score_answers(trainer, chosen)
    of_rejected = sums(rejected, _score_answers(trainer, rejected)) if rejected else []
    return replace(scores, ranking=Ranking(sums(chosen, scores), of_rejected, are_pairs=form == "pairs"))


def _score_answers(trainer: Trainer, examples: Sequence[Example]) -> Scores:
    by_example = []
    total = 0.0
    n_right = 0
    n_tokens = 0
    for start in progress(range(0, len(examples), SCORED_AT_ONCE), "scoring"):
        group = examples[start : start + SCORED_AT_ONCE]
        for example, branches in zip(group, trainer.score(group, _losses_and_hits), strict=True):
            losses, hits = torch.cat(branches).double().unbind(dim=1)
            by_example.append((example.source, float(losses.mean())))
            total += float(losses.sum())
            n_right += int(hits.sum())
            n_tokens += len(losses)
    loss = total / n_tokens
    return Scores(loss, math.exp(min(loss, 700)), n_right / n_tokens, n_tokens, tuple(by_example))


def _losses_and_hits(model: Decoder, batch: Batch) -> Sequence[Tensor]:
    """For each branch, [supervised, 2]: each token's loss, and whether it was the model's first choice."""
    hidden = model.hidden_states(model.embed(batch.tokens), batch)
    first_choices = torch.cat([model.logits(chunk).argmax(dim=1) for chunk in hidden.split(CHUNK_TOKENS)])
    hits = (first_choices == batch.targets).float()
    return torch.stack([model.token_losses(hidden, batch.targets), hits], dim=1).split(batch.branches.sizes)
