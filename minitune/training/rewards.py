"""`grpo.rewards`: scoring the answers that a trainer has sampled, with the rows that their prompts came from."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from statistics import fmean, stdev

from minitune.agents.agent import Agent
from minitune.batch import Example
from minitune.config.settings import Config
from minitune.data.encoder import Encoder
from minitune.data.preferences import answer_start
from minitune.data.questions import Question
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, counted
from minitune.scorers.judge import Answer, Judge, RewardJudge, Written, means_of
from minitune.scorers.scorer import REWARD, Scorer, ScorerError, find_scorers
from minitune.scorers.user_code import Function, UserCode
from minitune.training.episodes import Played

FEW_UNSCORED = 8
MANY_UNSCORED = 64


class Rewards:
    """Every rank has one, and all get the same rewards."""

    def __init__(
        self, scorers: list[Scorer], weights: Sequence[float], encoder: Encoder, stops: list[int], ranks: Ranks
    ) -> None:
        self.make_judge = partial(
            RewardJudge, rewards=scorers, weights=weights, metrics=[], encoder=encoder, stops=stops
        )
        self.ranks = ranks
        self.judge: Judge | None = None
        self.unscored = 0  # the latest prompts in a row that no reward had anything to say of
        self.may_never_score = False  # no answer has had a reward since step 1
        self.on_group: Callable[[list[Answer], int], None] | None = None  # is shown one group of each step

    def check(self, prompts: Sequence[Example]) -> Judge:
        """Whatever the scorers cannot do with the first prompts' rows is refused now."""
        if self.judge is None:
            self.judge = self.make_judge(list(map(question_of, prompts)))
        return self.judge

    def score(self, groups: Sequence[Example], step: int) -> tuple[list[list[float | None]], dict[str, float]]:
        """Each answer's reward, and the figures to log."""
        asked_and_written = list(map(_to_judge, groups))
        asked = [question for own in asked_and_written for question, _ in own]
        written = [answer for own in asked_and_written for _, answer in own]
        assert self.judge is not None
        answers = judged_on_rank_0(partial(self.judge.judge, written, step - 1, asked), self.ranks)

        bounds = accumulate(map(len, asked_and_written), initial=0)
        by_group = [answers[start:end] for start, end in pairwise(bounds)]
        spreads = [_spread(group) for group in by_group]
        with_signal = [group for group, spread in zip(by_group, spreads, strict=True) if spread > 0]
        if self.on_group:
            self.on_group(with_signal[0] if with_signal else by_group[0], step)
        self._stop_if_nothing_is_scored(by_group, step)

        means = {name: mean.value for name, mean in means_of(answers).items()}
        figures = {REWARD: means.pop(REWARD, math.nan)} | {f"{REWARD}.{name}": mean for name, mean in means.items()}
        figures |= {"reward_std": fmean(spreads), "no_signal_share": fmean(spread == 0 for spread in spreads)}
        return [[answer.scores.get(REWARD) for answer in group] for group in by_group], figures

    def _stop_if_nothing_is_scored(self, groups: list[list[Answer]], step: int) -> None:
        """A reward may pass over some rows, so it takes several in a row, and many once it has been seen to work."""
        assert self.judge is not None
        self.may_never_score |= step == 1
        if any(REWARD in answer.scores for group in groups for answer in group):
            self.unscored = 0
            self.may_never_score = False
            return
        self.unscored += len(groups)
        never_will = self.may_never_score and (self.unscored >= FEW_UNSCORED or step == self.judge.max_steps)
        if never_will or self.unscored >= MANY_UNSCORED:
            raise ScorerError(
                f"{groups[0][0].source}: every reward returned None for the last {counted(self.unscored, 'prompt')}, "
                "so nothing can be learned. Check that grpo.rewards suit the data, and return a number for an answer."
            )


def _to_judge(group: Example) -> list[tuple[Question, Written]]:
    if isinstance(group, Played):
        return [(question_of(group.branches[0]), episode) for episode in group.episodes]
    return [(question_of(branch), branch.tokens[answer_start(branch) :].tolist()) for branch in group.branches]


def question_of(branch: Example) -> Question:
    if branch.row is None:
        raise UserError(f"{branch.source}: grpo.rewards need this prompt's row. Make it with trainer.encode.")
    prompt = branch.tokens[: answer_start(branch)] if branch.n_supervised else branch.tokens
    return Question.of(branch.row, branch.source, prompt.tolist())


def find_rewards(
    config: Config, code: UserCode, reward_models: Mapping[str, Function], agent: Agent | None
) -> list[Scorer]:
    """Those of grpo.rewards, and then an environment's own."""
    names = config.grpo.rewards if config.train.objective == "grpo" else ()
    scorers = find_scorers("grpo.rewards", names, reward_models, are_rewards=True, code=code)
    return scorers + agent.toolbox.scorers if agent else scorers


def judged_on_rank_0(judge: Callable[[], list[Answer]], ranks: Ranks) -> list[Answer]:
    """So a scorer sees the same on any number of ranks. All get its scores, or its error."""
    answers: list[Answer] = []
    failure = None
    if ranks.is_main:
        try:
            answers = judge()
        except ScorerError as error:
            failure = error
    answers, problem = ranks.from_main((answers, failure and str(failure)))
    if problem:
        raise failure or ScorerError(problem)
    return answers


def _spread(group: list[Answer]) -> float:
    rewards = [answer.scores[REWARD] for answer in group if REWARD in answer.scores]
    return stdev(rewards) if len(rewards) > 1 else 0.0
