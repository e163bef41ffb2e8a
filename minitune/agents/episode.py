"""One episode: the model writes a turn, tools or an environment reply, and it writes the next.

Tokens in, tokens out. Training gets the very ids that were sampled, after the very ids that they were sampled after.
Text is decoded only for tools and scorers, since tokenising it again would not always give those ids back.

Each turn's prompt is the template's rendering of the chat so far, which is what a server sends. Mostly that goes on
from the last prompt and its answer, and only what is new is tokenised. But a template may rewrite an earlier turn, most
often to drop its reasoning. The episode then forks, and what the branches share is still computed once:

    Q [R1 call] result [R2 A]                   what is in brackets is learned, each token exactly once
    Q     call  result     A   Q2 [R3 A2]
"""

import math
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from minitune.agents.toolbox import EndEpisode, Toolbox
from minitune.agents.turns import TurnWriter
from minitune.batch import Example, common_length
from minitune.data.messages import Chat, Message
from minitune.data.questions import Question, as_told
from minitune.errors import UserError, logger
from minitune.sampling.sampler import Drawn
from minitune.scorers.calls import begins_a_call
from minitune.scorers.scorer import ScorerError
from minitune.scorers.transcript import Transcript

UNREADABLE = "The tool call could not be read."


class Episode:
    """`begin`, and then `add` each token. After a turn's last, `next_prompt`. At the end, `finish`."""

    def __init__(
        self, question: Question, toolbox: Toolbox, writer: TurnWriter, max_tokens: int, environment: Any
    ) -> None:
        """`max_tokens` bounds a turn."""
        if not isinstance(question.conversation, Chat):
            raise UserError(f"{question.source}: an agent needs a chat, and this is plain text. Give it as messages.")
        self.source = question.source
        self.toolbox = toolbox
        self.runner = toolbox.runner
        self.writer = writer
        self.settings = toolbox.settings
        self.max_tokens = max_tokens
        self.environment = environment
        self.tools = toolbox.by_name(environment)

        self.chat = replace(question.conversation, messages=list(question.conversation.messages))  # for the template
        self.transcript = Transcript([], history=self.chat.messages, environment=environment)
        self.so_far = np.array(question.tokens)  # the latest prompt and its answer
        self.n_tokens = 0  # that have been added to the question's, in all the branches
        self.answer: list[Drawn] = []
        self.pending: list[Future[Any]] = []

    def begin(self, observation: str | None) -> list[int]:
        """The first prompt. `observation` is what the environment's `reset` returned."""
        *earlier, last = self.chat.messages
        observed = last | {"content": last["content"] + (observation or "")}
        self.transcript.prompt = [as_told(turn) for turn in [*earlier, observed]]
        self.chat.messages[-1] = last | {"content": last["content"] + self.writer.as_text(observation or "")}
        self.text, self.prompt = self.writer.prompt(self.chat, self.source)
        if not self._has_room():
            raise ScorerError(
                f"{self.source}: what `reset` adds to the prompt leaves no room for a turn. "
                "Raise grpo.max_episode_tokens."
            )
        return self.prompt

    def add(self, drawn: Drawn) -> None:
        """A turn's tools start as soon as it ends, and run while the other episodes decode."""
        self.answer.append(drawn)
        if not drawn.is_last:
            return
        tokens = [one.token for one in self.answer]
        self._record(tokens, math.fsum(one.log_probability for one in self.answer))
        self.answer = []

        message, answer = self.writer.read(self.prompt, tokens, self.chat.tools)
        self.text += self.writer.tokenizer.decode_after(self.prompt, tokens)
        self.transcript.messages.append(message)
        self.chat.messages.append(self.writer.as_served(message))
        self.calls = [call["function"] for call in message.get("tool_calls", ())]
        self.is_unreadable = bool(self.tools and not self.calls and begins_a_call(answer, self.tools))

        if tokens[-1] not in self.writer.stops:
            self._end("max_tokens")
        elif self.calls:
            self.pending = [self._start_call(**call) for call in self.calls]
        elif self.is_unreadable:
            self.pending = []
        elif hasattr(self.environment, "on_message"):
            self.pending = [self.runner.start(partial(self.environment.on_message, answer), as_text=True)]
        else:
            self._end("answer")

    def next_prompt(self) -> list[int] | None:
        """Waits for the replies to the last turn. None if the episode is over."""
        if not self.transcript.ending:
            self._take_replies()
        if not self.transcript.ending and self.transcript.n_turns == self.settings.max_turns:
            self._end("max_turns")
        if self.transcript.ending:
            return None

        try:
            self.text, self.prompt = self.writer.prompt(self.chat, self.source, self.text, self.so_far.tolist())
        except UserError as error:  # a model may write anything
            logger.warning(f"An episode ends early. {error}")
            self._end("template")
            return None
        if not self._has_room():
            self._end("max_episode_tokens")
            return None
        return self.prompt

    def finish(self) -> Transcript:
        if hasattr(self.environment, "get_reward"):
            self.transcript.reward = self.toolbox.own_result("get_reward", self.reward, self.source)
        return self.transcript

    def _end(self, ending: str) -> None:
        self.transcript.ending = ending
        if hasattr(self.environment, "get_reward"):
            self.reward = self.runner.start(self.environment.get_reward)

    # Tokens.

    def _record(self, answer: list[int], log_probability: float) -> None:
        """The turn extends the last branch if its prompt begins with that, and is otherwise a new one."""
        branches = self.transcript.branches
        tokens = np.array(self.prompt + answer)
        supervised = np.arange(len(tokens)) >= len(self.prompt)
        if branches and self._n_shared == len(self.so_far):
            supervised[: len(self.so_far)] = branches.pop().supervised
            log_probability += self.transcript.log_probability.pop()
        branches.append(Example(tokens, supervised))
        self.transcript.log_probability.append(log_probability)
        self.n_tokens += len(tokens) - self._n_shared
        self.so_far = tokens

    @property
    def _n_shared(self) -> int:
        return common_length(np.array(self.prompt), self.so_far)

    def _has_room(self) -> bool:
        """For this prompt and a whole turn. The memory was planned for no more."""
        n_new = len(self.prompt) - self._n_shared + self.max_tokens
        return self.n_tokens + n_new <= self.toolbox.episode_tokens(self.max_tokens)

    # Replies.

    def _start_call(self, name: str, arguments: dict[str, Any]) -> Future[Any]:
        if name in self.tools:
            return self.runner.start(partial(self.tools[name], **deepcopy(arguments)), as_text=True)
        unknown: Future[Any] = Future()
        unknown.set_result(_error(f"Tool {name} not found."))
        self.transcript.n_errors += 1
        return unknown

    def _take_replies(self) -> None:
        self.transcript.n_calls += len(self.calls) + self.is_unreadable
        if self.calls:
            self._take_results()
        elif self.is_unreadable:  # most templates take a tool's turn only after a call
            self.transcript.n_errors += 1
            self._reply({"role": "user"}, _error(UNREADABLE))
        else:
            reply = self.toolbox.own_result("on_message", self.pending[0], self.source)
            if reply is None:
                self._end("answer")
            else:
                self._reply({"role": "user"}, reply)

    def _take_results(self) -> None:
        is_ended = False
        for call, future in zip(self.calls, self.pending, strict=True):
            try:
                result = str(self.runner.result(future))
            except EndEpisode as end:
                result = str(end)
                is_ended = True
            except ScorerError:
                raise
            except (Exception, SystemExit) as error:
                result = _error(str(error))
                self.transcript.n_errors += 1
                self.toolbox.report(call["name"], error)
            self._reply({"role": "tool", "name": call["name"]}, result)
        if is_ended:
            self._end("tool")

    def _reply(self, message: Message, content: str) -> None:
        text = self.writer.shortened(content, self.settings.max_result_tokens)
        self.transcript.messages.append(message | {"content": text})
        self.chat.messages.append(message | {"content": self.writer.as_text(text)})


def _error(message: str) -> str:
    """As TRL writes it."""
    return str({"error": message})
