"""The model's answers and some scorers -> a score for each answer, and each scorer's mean with its interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from statistics import fmean, stdev
from typing import Any, Self

from minitune.data.encoder import Encoder
from minitune.data.messages import as_text
from minitune.data.questions import Question
from minitune.errors import UserError, counted, logger
from minitune.scorers.builtin import BUILT_IN, Scores, tool_call, valid_json
from minitune.scorers.calls import Call
from minitune.scorers.confusion import Confusion
from minitune.scorers.labels import Choice
from minitune.scorers.reply import THINK_TAGS, parse_reply, read_reply
from minitune.scorers.scorer import (
    ALWAYS_GIVEN,
    LABEL_ACCURACY,
    LARGEST,
    MACRO_F1,
    REWARD,
    Scorer,
    ScorerError,
    TrainerState,
)
from minitune.scorers.transcript import Transcript

Z = 1.959964  # 95% of a normal distribution lies within so many standard deviations
LEAST_MAX_TOKENS = 256
ROOM = 1.5  # a right answer may be longer than the expected one

Written = list[int] | Transcript  # an answer's tokens, or a whole episode


@dataclass(frozen=True)
class Mean:
    """One scorer's mean over the answers that it scored, and where the true mean lies with 95% confidence."""

    value: float
    count: int  # 0 for a figure of the whole set, which has no interval
    low: float
    high: float
    is_rate: bool  # every score was 0 or 1

    @classmethod
    def of(cls, scores: Sequence[float]) -> Self:
        n, mean = len(scores), fmean(scores)
        if not set(scores) <= {0, 1}:
            margin = Z * stdev(scores) / math.sqrt(n) if n > 1 else 0.0
            return cls(mean, n, mean - margin, mean + margin, is_rate=False)
        # Wilson's interval, which stays honest at 0 of 20 and at 20 of 20.
        centre = (n * mean + Z**2 / 2) / (n + Z**2)
        margin = Z * math.sqrt(n * mean * (1 - mean) + Z**2 / 4) / (n + Z**2)
        return cls(mean, n, max(0.0, centre - margin), min(1.0, centre + margin), is_rate=True)

    @classmethod
    def of_whole_set(cls, value: float) -> Self:
        return cls(value, 0, value, value, is_rate=False)

    def __str__(self) -> str:
        if self.is_rate:
            right = round(self.value * self.count)
            return f"{right:,} of {self.count:,}, {self.value:.0%} ({self.low:.0%} to {self.high:.0%})"
        return f"{self.value:.4g} ({self.low:.4g} to {self.high:.4g})" if self.count > 1 else f"{self.value:.4g}"


@dataclass(frozen=True)
class Answer:
    """What the model wrote for one question, and what the scorers made of it."""

    source: str
    prompt: str  # its last message
    expected: str | None
    got: str
    stopped: bool  # by itself, and not at the limit
    scores: dict[str, float]
    figures: dict[str, float] = field(default_factory=dict, repr=False)  # of the whole set that it was scored in
    dataset: str = ""  # as its question's
    confidence: float | None = None  # if it is the likeliest of eval.labels
    episode: dict[str, Any] = field(default_factory=dict, repr=False)  # an agent's `messages`, and its `ending`

    def as_json(self) -> dict[str, Any]:
        told = {key: getattr(self, key) for key in ("source", "prompt", "expected", "got", "stopped", "scores")}
        told |= self.episode
        return told if self.confidence is None else told | {"confidence": self.confidence}


class Judge:
    """Some questions, and the scorers for their answers."""

    def __init__(self, questions: list[Question], scorers: list[Scorer], encoder: Encoder, stops: list[int]) -> None:
        """Whatever can be refused is refused here, before any answer is written."""
        self.questions = questions
        self.scorers = scorers
        self.encoder = encoder
        self.stops = stops
        self.max_steps = 0  # of the run that it judges
        self.steps_per_epoch = 1
        self.said_to_score_none: set[str] = set()
        names = dict.fromkeys(name for question in questions for name in question.columns)
        self.columns = [name for name in names if name not in ALWAYS_GIVEN]
        for name in names.keys() & ALWAYS_GIVEN:
            if name != "expected" or any(
                as_text(one.columns.get(name)).strip() != (one.expected or "") for one in questions
            ):
                logger.warning(
                    f"Scorers get minitune's own `{name}`, and not the column of that name. Rename it to pass it."
                )
        for scorer in scorers:
            scorer.check_arguments(self.columns)
            needs_expected = scorer.function in BUILT_IN.values() and scorer.function is not valid_json
            if needs_expected and all(question.expected is None for question in questions):
                raise UserError(
                    f"{questions[0].source}: {scorer.name} compares an answer with the row's own, and no row has one. "
                    'Add a column `answer`, or map yours, as in data.prompt="{question}" data.response="{solution}".'
                )
        if any(scorer.function is tool_call for scorer in scorers):
            self._check_calls_can_be_read()

    def follow(self, max_steps: int, steps_per_epoch: int) -> None:
        """A run's schedule, which a scorer may ask for."""
        self.max_steps = max_steps
        self.steps_per_epoch = steps_per_epoch

    def judge(self, written: Sequence[Written], step: int = 0, asked: list[Question] | None = None) -> list[Answer]:
        """`written` has the answer to each of the questions, or to each of those that were `asked`."""
        questions = self.questions if asked is None else asked
        readings = [self._read(question, one) for question, one in zip(questions, written, strict=True)]
        names = dict.fromkeys([*self.columns, *(name for question in questions for name in question.columns)])
        lists: dict[str, list[Any]] = {name: [one.columns.get(name) for one in questions] for name in names}
        lists |= {name: [told[name] for told, _ in readings] for name in readings[0][0]}
        lists["expected"] = list(map(self.expected_of, questions))
        lists["expected_calls"] = list(map(self._expected_calls, questions))
        epochs = math.ceil(self.max_steps / self.steps_per_epoch)
        state = TrainerState(step, self.max_steps, step / self.steps_per_epoch, epochs)

        by_name: dict[str, Scores] = {}
        figures: dict[str, float] = {}
        for scorer in self.scorers:
            found = scorer(lists, [question.source for question in questions], state)
            by_name |= found.scores
            figures |= found.figures
            if all(score is None for score in by_name[scorer.name]) and scorer.name not in self.said_to_score_none:
                self.said_to_score_none.add(scorer.name)
                logger.warning(
                    f"{scorer.name} scored none of the {counted(len(written), 'answer')}. Check that it suits the data."
                )
        answers = []
        for i, (_, answer) in enumerate(readings):
            own = {name: scores[i] for name, scores in by_name.items()}
            scored = {name: score for name, score in own.items() if score is not None}
            answers.append(replace(answer, scores=scored, figures=figures))
        return answers

    def _read(self, question: Question, written: Written) -> tuple[dict[str, Any], Answer]:
        """What scorers are told of one answer, and that answer with no scores yet."""
        told: dict[str, Any]
        answer = partial(Answer, question.source, expected=question.expected, scores={}, dataset=question.dataset)
        if isinstance(written, Transcript):
            calls = [Call(**call["function"]) for turn in written.messages for call in turn.get("tool_calls", ())]
            told = {"prompts": written.prompt, "completions": written.messages, "completion_ids": written.tokens}
            told |= {"parsed_calls": calls, "environments": written.environment, "episodes": written}
            episode = {"messages": written.messages, "ending": written.ending}
            stopped = written.ending != "max_tokens"
            return told, answer(written.prompt[-1]["content"], got=written.answer, stopped=stopped, episode=episode)

        reply = read_reply(question.tokens, written, self.stops, self.encoder, question.tools, question.expected or "")
        completion = reply.content if isinstance(question.prompt, str) else [reply.message]
        told = {"prompts": question.prompt, "completions": completion, "completion_ids": written}
        told |= {"parsed_calls": reply.calls}
        return told, answer(question.prompt_text, got=reply.content, stopped=written[-1] in self.stops)

    def judge_labels(self, choices: Sequence[Choice], step: int = 0) -> list[Answer]:
        """The scorers see each label as if the model had written it."""
        answers = []
        for answer, choice in zip(self.judge([choice.tokens for choice in choices], step), choices, strict=True):
            is_right = choice.label == (answer.expected or "").strip()
            scores = {LABEL_ACCURACY: float(is_right)} | answer.scores
            answers.append(replace(answer, got=choice.label, stopped=True, scores=scores, confidence=choice.confidence))
        return answers

    def max_tokens(self, setting: int | str) -> int:
        """`setting` is eval.max_tokens. Left to itself, it has room for every expected answer."""
        if isinstance(setting, int):
            return setting
        longest = max(len(self.encoder.tokenizer.encode(question.expected or "")) for question in self.questions)
        return max(LEAST_MAX_TOKENS, math.ceil(ROOM * longest))

    def expected_of(self, question: Question) -> Any:
        return question.expected

    def _expected_calls(self, question: Question) -> list[Call]:
        tags = self.encoder.template.reasoning if self.encoder.template else THINK_TAGS
        return parse_reply(question.expected or "", tags, question.tools).calls

    def _check_calls_can_be_read(self) -> None:
        for question in self.questions:
            if len(self._expected_calls(question)) < question.n_calls:
                raise UserError(
                    f"{question.source}: tool_call cannot read calls as this template writes them: "
                    f"{question.expected!r:.80}. Use exact_match, or a scorer of your own."
                )


def means_of(answers: Sequence[Answer]) -> dict[str, Mean]:
    """Of all the answers, and under NAME@SOURCE of each source's, if they come from several."""
    figures = answers[0].figures if answers else {}
    means = _means(answers) | {name: Mean.of_whole_set(value) for name, value in figures.items()}
    datasets = dict.fromkeys(answer.dataset for answer in answers)
    for dataset in datasets if len(datasets) > 1 else ():
        own = _means([answer for answer in answers if answer.dataset == dataset])
        means |= {f"{name}@{dataset}": mean for name, mean in own.items() if "." not in name}
    return means


def _means(answers: Sequence[Answer]) -> dict[str, Mean]:
    names = dict.fromkeys(name for answer in answers for name in answer.scores)
    means = {name: Mean.of([one.scores[name] for one in answers if name in one.scores]) for name in names}
    confusion = confusion_of(answers)
    return means | {MACRO_F1: Mean.of_whole_set(confusion.macro_f1)} if confusion else means


def confusion_of(answers: Sequence[Answer]) -> Confusion | None:
    """None, unless they are labels."""
    if not answers or answers[0].confidence is None:
        return None
    return Confusion(((answer.expected or "").strip(), answer.got) for answer in answers)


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
        names = [scorer.name for scorer in rewards]  # the last may be an environment's own, which is given no weight
        self.weights = dict.fromkeys(names, 1.0) | dict(zip(names, weights, strict=False))
        others = [scorer for scorer in metrics if scorer.name not in self.weights]
        super().__init__(questions, rewards + others, encoder, stops)

    def judge(self, written: Sequence[Written], step: int = 0, asked: list[Question] | None = None) -> list[Answer]:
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
        if not math.fabs(sum(parts)) <= LARGEST:
            raise ScorerError(f"{answer.source}: its reward is {sum(parts):g}. Lower grpo.reward_weights.")
        return replace(answer, scores=answer.scores | {REWARD: sum(parts)}) if parts else answer

    def _with_its_row(
        self, error: ScorerError, written: Sequence[Written], step: int, asked: list[Question]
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
