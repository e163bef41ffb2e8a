"""GRPO's reward: the weighted sum of some scorers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from minitune.data.chats.encoder import Encoder
from minitune.data.chats.messages import as_text
from minitune.data.questions import Question
from minitune.objectives.judging import Answer, Judge
from minitune.objectives.scorers import REWARD, Scorer, ScorerError


class RewardJudge(Judge):
    """Its answers have one more score, REWARD, unless no reward scored them. Other `metrics` are not in that sum."""

    def __init__(
        self,
        questions: list[Question],
        rewards: list[Scorer],
        weights: Sequence[float],
        metrics: list[Scorer],
        encoder: Encoder,
        stops: list[int],
    ) -> None:
        self.weights = dict(zip([scorer.name for scorer in rewards], weights or [1.0] * len(rewards), strict=True))
        others = [scorer for scorer in metrics if scorer.name not in self.weights]
        super().__init__(questions, rewards + others, encoder, stops)

    def judge(self, written: Sequence[list[int]], step: int = 0, asked: list[Question] | None = None) -> list[Answer]:
        try:
            answers = super().judge(written, step, asked)
        except ScorerError as error:
            raise self._with_its_row(error, written, step, asked or self.questions) from error.__cause__
        return [self._with_reward(answer) for answer in answers]

    def expected_of(self, question: Question) -> Any:
        """If it came from a column of that name, a reward gets the cell as it is, as it would from TRL."""
        cell = question.columns.get("expected")
        return cell if as_text(cell).strip() == question.expected else question.expected

    def _with_reward(self, answer: Answer) -> Answer:
        parts = [weight * answer.scores[name] for name, weight in self.weights.items() if name in answer.scores]
        return replace(answer, scores=answer.scores | {REWARD: sum(parts)}) if parts else answer

    def _with_its_row(
        self, error: ScorerError, written: Sequence[list[int]], step: int, asked: list[Question]
    ) -> ScorerError:
        """A scorer gets all the answers at once. To find the row that it fails on, it gets each row's alone."""
        sources = list(dict.fromkeys(question.source for question in asked))
        if str(error).startswith(tuple(sources)):
            return error
        for source, group in groupby(zip(asked, written, strict=True), key=lambda pair: pair[0].source):
            questions, answers = zip(*group, strict=True)
            try:
                super().judge(answers, step, list(questions))
            except ScorerError:
                return ScorerError(f"{source}: {error}")
        return ScorerError(f"{', '.join(sources[:10])}: {error}")
