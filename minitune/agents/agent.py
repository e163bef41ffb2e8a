"""Playing many episodes at once, on one sampler."""

import inspect
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from minitune.agents.episode import Episode
from minitune.agents.toolbox import Toolbox
from minitune.agents.turns import TurnWriter
from minitune.config.objectives import GrpoConfig
from minitune.data.encoder import Encoder
from minitune.data.questions import Question
from minitune.io.progress import ProgressBar
from minitune.sampling.draw import Sampling
from minitune.sampling.sampler import Sampler, Turns
from minitune.scorers.transcript import Transcript
from minitune.scorers.user_code import UserCode


class Agent:
    """A model's tools and template."""

    def __init__(self, settings: GrpoConfig, code: UserCode, encoder: Encoder, stops: list[int]) -> None:
        """From here on, the encoder's prompts list the tools."""
        self.toolbox = Toolbox(settings, code)
        self.writer = TurnWriter(encoder, stops, self.toolbox.schemas)
        encoder.tools = self.toolbox.schemas

    def play(
        self,
        sampler: Sampler,
        questions: Sequence[Question],
        sampling: Sampling,
        streams: Iterable[np.random.Generator] | None = None,
        environment: Any = None,
    ) -> list[Transcript]:
        """An episode for each question. In a chat, one goes on in the `environment` that the last one had."""
        if not questions:
            return []
        starts = self._new_environments(questions) if environment is None else [(environment, None)]
        episodes = []
        prompts = []
        for question, (own, observation) in zip(questions, starts, strict=True):
            episodes.append(Episode(question, self.toolbox, self.writer, sampling.max_tokens, own))
            prompts.append(episodes[-1].begin(observation))

        with ProgressBar("playing", len(episodes), "episode", delay=1) as bar:

            def next_prompt(number: int) -> list[int] | None:
                prompt = episodes[number].next_prompt()
                bar.update(prompt is None)
                return prompt

            turns = Turns(next_prompt, self.toolbox.episode_tokens(sampling.max_tokens))
            for drawn in sampler.generate(prompts, self.writer.stops, sampling, streams, turns):
                episodes[drawn.sequence].add(drawn)
        return [episode.finish() for episode in episodes]

    def _new_environments(self, questions: Sequence[Question]) -> list[tuple[Any, str | None]]:
        """For each question: an environment, and what it adds to the prompt. They are made on the tools' thread."""
        toolbox = self.toolbox
        if toolbox.make_environment is None:
            return [(None, None)] * len(questions)

        environments = []
        resets = []
        for question in questions:
            made = toolbox.runner.start(toolbox.make_environment)
            environments.append(toolbox.own_result("__init__", made, question.source))
            resets.append(self._reset(environments[-1], question))
        seen = [toolbox.own_result("reset", reset, one.source) for reset, one in zip(resets, questions, strict=True)]
        return list(zip(environments, seen, strict=True))

    def _reset(self, environment: Any, question: Question) -> Future[Any]:
        """With a copy of the row's columns: all of them, or those that it names."""
        row = deepcopy({"prompt": question.prompt} | question.columns)
        parameters = inspect.signature(environment.reset).parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
            row = {name: cell for name, cell in row.items() if name in parameters}
        return self.toolbox.runner.start(partial(environment.reset, **row), as_text=True)


def find_agent(settings: GrpoConfig | None, code: UserCode, encoder: Encoder, stops: list[int]) -> Agent | None:
    """None, unless the settings name tools or an environment."""
    return Agent(settings, code, encoder, stops) if settings and settings.is_agent else None
