"""A run's scorers, from eval.metrics and grpo.rewards, and the judges that call them."""

from dataclasses import replace

from minitune.config import Config
from minitune.data.chats.encoder import Encoder
from minitune.data.dataset import Dataset
from minitune.data.questions import PromptRows, Question, find_questions
from minitune.errors import UserError
from minitune.objectives.judging import Judge
from minitune.objectives.preference import FIGURES
from minitune.objectives.rewards import RewardJudge
from minitune.objectives.scorers import REWARD, find_scorers
from minitune.runs.best import LOSS, Criterion
from minitune.runs.fork import Fork


class RunScorers:
    """It is made before any data is read, so that a slip in a name is refused at once."""

    def __init__(self, config: Config, fork: Fork) -> None:
        config.check_eval()
        self.config = config
        self.is_grpo = config.train.objective == "grpo"
        if self.is_grpo and not config.grpo.rewards:
            raise UserError(
                "train.objective is grpo, and grpo.rewards is empty. "
                "Name a built-in scorer, such as number or exact_match, or your own, as file.py:function."
            )
        self.metrics = find_scorers("eval.metrics", config.eval.metrics, fork.scorers, self.is_grpo)
        rewards = config.grpo.rewards if self.is_grpo else ()
        self.rewards = find_scorers("grpo.rewards", rewards, fork.rewards, are_rewards=True)
        if fork.objective is None:  # which may log figures of its own
            self._check_criterion()

    def judges(
        self, data: Dataset, encoder: Encoder, stops: list[int], total_steps: int
    ) -> tuple[Judge | None, tuple[PromptRows, Judge] | None]:
        """That of the held-out answers; and that of GRPO's samples, with the rows that it needs."""
        held_out = self._for_held_out(data, encoder, stops)
        if held_out is not None:
            held_out.max_steps = total_steps
        if not self.is_grpo:
            return held_out, None

        rows = PromptRows("data.train", self.config.data, encoder)
        source = data.train[0].source
        questions = [Question(source, [], *row) for row in rows.by_hash.values()]  # only their columns are looked at
        rewards = RewardJudge(questions, self.rewards, self.config.grpo.reward_weights, [], encoder, stops)
        rewards.max_steps = total_steps
        return held_out, (rows, rewards)

    def _for_held_out(self, data: Dataset, encoder: Encoder, stops: list[int]) -> Judge | None:
        if not data.eval or not (self.metrics or self.rewards):
            return None
        questions = find_questions(self.config.data, encoder, data.eval, data.form)
        if self.is_grpo:
            return RewardJudge(questions, self.rewards, self.config.grpo.reward_weights, self.metrics, encoder, stops)
        return Judge(questions, self.metrics, encoder, stops)

    def _check_criterion(self) -> None:
        """A scorer's parts show only when it runs."""
        own_figures = {"sft": (), "grpo": (REWARD,)}.get(self.config.train.objective, FIGURES)
        names = [*own_figures, *(scorer.name for scorer in (*self.rewards, *self.metrics))]
        criterion = Criterion.of(self.config.eval.best)
        replace(criterion, key=criterion.key.partition(".")[0]).check([LOSS, *(f"eval_{name}" for name in names)])
