"""What happened in one episode. minitune/agents/ plays it, and scorers and the trainer read this record."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import cloudpickle

from minitune.batch import Example
from minitune.data.messages import Message
from minitune.errors import first_line
from minitune.scorers.builtin import last_answer

# The model gave an answer that nothing replied to; a tool ended it; it reached one of three limits; or the chat
# template could not write it.
ENDINGS = ("answer", "tool", "max_tokens", "max_turns", "max_episode_tokens", "template")


@dataclass
class Transcript:
    """An episode, as messages and as tokens."""

    prompt: list[Message]  # with what the environment's `reset` added
    messages: list[Message] = field(default_factory=list)  # every turn after that, the tools' too
    history: list[Message] = field(default_factory=list)  # both of those, as the chat template is given them
    branches: list[Example] = field(default_factory=list)  # each sampled token is supervised in one of them
    log_probability: list[float] = field(default_factory=list)  # of those tokens, in each branch
    ending: str = ""  # one of ENDINGS
    n_calls: int = 0
    n_errors: int = 0  # among those calls
    environment: Any = None
    reward: Any = None  # what its `get_reward` returned

    @property
    def tokens(self) -> list[int]:
        """Those that were sampled."""
        return [token for branch in self.branches for token in branch.tokens[branch.supervised].tolist()]

    @property
    def n_turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def answer(self) -> str:
        return last_answer(self.messages)

    def __getstate__(self) -> dict[str, Any]:
        """For the other ranks. An environment may hold a connection, which matters only if a scorer asks for it."""
        try:
            environment = cloudpickle.dumps(self.environment)
        except Exception as error:
            environment = cloudpickle.dumps(Unsent(first_line(error)))
        return vars(self) | {"environment": environment}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, environment=cloudpickle.loads(state["environment"]))


class Unsent(str):
    """In place of an environment: why it could not be pickled."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"the environment cannot be sent to rank 0, which scores: {self}. Score it in its own get_reward()"
        )
