"""grpo.tools and grpo.environment: what an agent may call.

An environment is a class, as in TRL. Each episode has its own instance, whose public methods are tools, but for:

    reset(**row)        begins the episode. A text that it returns is added to the prompt.
    on_message(text)    optional: replies to a turn that calls no tool, or returns None to end the episode
    get_reward()        optional: scores the episode
"""

import inspect
from collections import Counter
from concurrent.futures import Future
from functools import cached_property
from typing import Any

from minitune.agents.runner import Runner
from minitune.agents.schema import tool_schema
from minitune.config.objectives import GrpoConfig
from minitune.errors import UserError, logger
from minitune.scorers.scorer import Scorer, ScorerError
from minitune.scorers.transcript import Transcript
from minitune.scorers.user_code import Function, UserCode, described, name_of

NOT_TOOLS = ("reset", "on_message", "get_reward")


class EndEpisode(Exception):
    """A tool raises this to end the episode. Its message is the tool's result."""


class Toolbox:
    """The user's functions and environment, and their schemas."""

    def __init__(self, settings: GrpoConfig, code: UserCode) -> None:
        self.settings = settings
        self.functions = [code.find("grpo.tools", name) for name in settings.tools]
        self.make_environment = code.find("grpo.environment", settings.environment) if settings.environment else None
        self.reported: set[tuple[str, type]] = set()

        sample = self._sample_environment()
        self.schemas = [tool_schema(tool) for tool in self._tools(sample)]
        for name, count in Counter(map(name_of, self._tools(sample))).items():
            if count > 1:
                raise UserError(f"grpo.tools: two tools are called {name}. Rename one, or list it once.")
        self.scorers = [Scorer(type(sample).__name__, _own_reward)] if hasattr(sample, "get_reward") else []

    @cached_property
    def runner(self) -> Runner:
        return Runner(self.settings.tool_seconds)

    def episode_tokens(self, max_tokens: int) -> int:
        """grpo.max_episode_tokens. An evaluation or a chat may allow longer turns than training, and so gets more."""
        return self.settings.longest_answer + self.settings.max_turns * max(0, max_tokens - self.settings.max_tokens)

    def by_name(self, environment: Any) -> dict[str, Function]:
        """Nothing else is ever called for the model."""
        return {name_of(tool): tool for tool in self._tools(environment)}

    def report(self, name: str, error: BaseException) -> None:
        """The model is told of every error. The first of each kind is shown too, in case the fault is the tool's."""
        if (name, type(error)) not in self.reported:
            self.reported.add((name, type(error)))
            logger.warning(f"The tool {name} raised {described(error)}. Such errors go back to the model.")

    def own_result(self, method: str, future: Future[Any], source: str) -> Any:
        """Of one of NOT_TOOLS. Its fault is not the model's, so it stops the run, as a scorer's does."""
        try:
            return self.runner.result(future)
        except ScorerError:
            raise
        except (Exception, SystemExit) as error:
            problem = f"the environment's {method} raised {described(error)}"
            raise ScorerError(f"{source}: {problem}. Mend it, and run again.") from error

    def _tools(self, environment: Any) -> list[Function]:
        methods = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        public = [name for name in methods if not name.startswith("_") and name not in NOT_TOOLS]
        return self.functions + [getattr(environment, name) for name in public]

    def _sample_environment(self) -> Any:
        if self.make_environment is None:
            return None
        name = self.settings.environment
        try:
            environment = self.make_environment()
        except Exception as error:
            problem = f"raised {described(error)}"
            raise UserError(f"grpo.environment: {name} {problem}. It is called with no arguments. Mend it.") from error
        if not callable(getattr(environment, "reset", None)):
            raise UserError(f"grpo.environment: {name} has no method `reset`. Add one: def reset(self, **row).")
        return environment


def _own_reward(episodes: list[Transcript]) -> list[Any]:
    return [episode.reward for episode in episodes]
