"""Checking a GGUF file by running it: llama.cpp's token ids, prompts, stops and probabilities, beside ours.

Probabilities are compared by the KL divergence of llama.cpp's from ours, in nats a token: how much higher its loss
would be on text that our model wrote. In an unquantised file that is nearly 0, and the rest is what quantising cost.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from os.path import commonprefix
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from minitune.batch import Example
from minitune.data.messages import Message
from minitune.data.templates.template import Refusal
from minitune.errors import RunError, counted, logger
from minitune.export.gguf.chat import ServedChat
from minitune.export.gguf.llama_cpp import Server, ServerError, serving
from minitune.export.gguf.streamed import log_probabilities
from minitune.export.merge import Merger

AWKWARD_TEXT = "It's 12345.67 —  naïve   café, Привет, 你好, سلام 🦩\n\n\tdef f(x):\n    return x+1"
N_EXAMPLES = 4
CONTEXT = 512  # a longer example is cut
N_POSITIONS = 24  # of each example
N_LIKELIEST = 64  # the other tokens count as one
NEARLY_EXACT = ("f32", "f16")  # bf16 has so few bits that it can tip a router's choices
MOST_DIVERGENCE = 0.05
ANOTHER_MODEL = 1.0  # in any type


@dataclass(frozen=True)
class Agreement:
    """How near llama.cpp's predictions are to ours."""

    positions: int
    same_first_choice: int
    divergence: float

    def __str__(self) -> str:
        return (
            f"the same first choice as ours at {self.same_first_choice} of {self.positions} tokens, "
            f"and a KL divergence of {self.divergence:.5f} nats a token"
        )


class Check:
    """A few examples, and what our model predicts for them."""

    def __init__(
        self,
        merger: Merger,
        chat: ServedChat | None,
        stops: list[int],
        examples: Iterable[Example],
        longest: int,
        replaces: bool,
    ) -> None:
        """`replaces`: whether the file is to take another's place."""
        self.replaces = replaces
        self.merger = merger
        self.tokenizer = merger.source.tokenizer
        self.chat = chat
        self.stops = stops
        self.context = min(CONTEXT, longest)
        self.examples = list(islice((example for example in examples if len(example) > 1), N_EXAMPLES))
        self.what = f"{len(self.examples)} of the run's examples" if self.examples else "a made-up text"
        if not self.examples:
            bos = [self.tokenizer.bos] if self.tokenizer.adds_bos else []
            tokens = np.array(bos + self.tokenizer.encode(AWKWARD_TEXT), dtype=np.int32)
            self.examples = [Example(tokens, np.zeros(len(tokens), dtype=bool), "a made-up text")]
        self.probes = [_probe(example, self.context - 2) for example in self.examples]  # the server keeps some room

    @cached_property
    def ours(self) -> list[Tensor]:
        return log_probabilities(self.merger, self.probes)

    def run(self, path: Path, file_type: str, with_tokenizer: bool) -> None:
        """Says what it finds. A file that predicts otherwise than its type explains is an error."""
        try:
            with serving(path, self.context) as server:
                if with_tokenizer:
                    self._compare_tokens(server)
                theirs = self._their_predictions(server)
        except (ServerError, KeyError) as error:
            problem = (
                f"the {file_type} file is NOT checked, because llama-server could not run it ({error}). "
                "If your llama.cpp is older than this model's architecture, install a newer one."
            )
            if self.replaces:
                raise RunError(f"{problem} The old file stays. --no-check replaces it all the same.") from None
            logger.warning(f"warning: {problem}")
            return

        found = agreement(torch.cat(self.ours), theirs)
        logger.info(f"{file_type} in llama.cpp, on {self.what}: {found}.")
        if found.divergence <= MOST_DIVERGENCE:
            return
        advice = "Try --type f32, to see if rounding is the cause" if with_tokenizer else "Try a type with more bits"
        if file_type == "f16":
            advice = "Try --type bf16, since activations may overflow in f16"
        elif file_type == "f32":
            advice = "Try a newer llama.cpp"
        if file_type in NEARLY_EXACT or found.divergence >= ANOTHER_MODEL:
            raise RunError(
                f"llama.cpp predicts otherwise from the {file_type} file than this model does, by more than a "
                f"type's usual loss, so nothing was saved. {advice}. --no-check saves it as it is."
            )
        logger.warning(f"warning: that is enough to change some answers. {advice}.")

    def _compare_tokens(self, server: Server) -> None:
        tokenised = []
        for example in self.examples:
            text = self.tokenizer.decode(example.tokens.tolist())
            if self.chat is None:  # BOS, and a SentencePiece model's first space, were not part of the text
                text = text.removeprefix(self.tokenizer.named.get("bos_token", "")).lstrip(" ")
            tokenised.append((example.source, self.tokenizer.encode(text), server.tokenize(text)))
        prompts = self._prompts(self.chat, server) if self.chat else None
        if prompts:
            tokenised.append(("a made-up chat", *prompts))

        differing = {source: (ours, theirs) for source, ours, theirs in tokenised if ours != theirs}
        for source, (ours, theirs) in differing.items():
            first = len(commonprefix([ours, theirs]))
            logger.warning(
                f"warning: {source}: llama.cpp's token ids are not training's. From token {first + 1:,}, it has "
                f"{self._shown(theirs[first:])} for {self._shown(ours[first:])}. Answers to such text may be worse."
            )
        if not differing:
            n_tokens = sum(len(ours) for _, ours, _ in tokenised)
            through = ", its chat template's included" if prompts else ""
            logger.info(
                f"llama.cpp gives the same ids as training for all {counted(n_tokens, 'token')} tried{through}."
            )

    def _prompts(self, chat: ServedChat, server: Server) -> tuple[list[int], list[int]] | None:
        messages: list[Message] = [{"role": "system", "content": chat.system}] if chat.system else []
        messages.append({"role": "user", "content": AWKWARD_TEXT})
        try:
            return self.tokenizer.encode(chat.prompt(messages)), server.prompt_for(messages)
        except Refusal:
            logger.warning("The chat template takes no chat as plain as the check's, so it is not checked.")
        except ServerError as error:
            logger.warning(
                f"warning: llama.cpp cannot run the chat template ({error}). Give it whole prompts, as text."
            )
        return None

    def _shown(self, ids: list[int]) -> str:
        return str([self.tokenizer.decode([token_id]) for token_id in ids[:4]])

    def _their_predictions(self, server: Server) -> list[dict[int, float]]:
        """Each request also makes it write one of the stop tokens, to see that it does stop."""
        predictions = []
        stops = cycle(self.stops)
        passed_over = set()
        for probe in self.probes:
            for position in np.flatnonzero(probe.supervised):
                stop = next(stops)
                likeliest, has_stopped = server.likeliest(probe.tokens[:position].tolist(), N_LIKELIEST, stop)
                predictions.append(likeliest)
                if not has_stopped:
                    passed_over.add(stop)
        if passed_over:
            logger.warning(
                f"warning: llama.cpp does not stop at {self._shown(sorted(passed_over))}. Pass those as stop words."
            )
        return predictions


def _probe(example: Example, longest: int) -> Example:
    """The example, with the positions to compare as its supervised ones: its answer's first, or else its last."""
    tokens = example.tokens[:longest]
    positions = np.flatnonzero(example.supervised[:longest])[:N_POSITIONS]
    if not len(positions):
        positions = np.arange(1, len(tokens))[-N_POSITIONS:]
    length = positions[-1] + 1
    return Example(tokens[:length], np.isin(np.arange(length), positions), example.source)


def agreement(ours: Tensor, theirs: list[dict[int, float]]) -> Agreement:
    """ours: [positions, vocab], as log-probabilities."""
    same = 0
    divergence = 0.0
    for row, likeliest in zip(ours, theirs, strict=True):
        same += int(row.argmax()) == max(likeliest, key=likeliest.__getitem__)
        p = _with_the_rest(row[list(likeliest)].double().exp())
        q = _with_the_rest(torch.tensor(list(likeliest.values()), dtype=torch.float64).exp())
        divergence += float((p * (p / q).log()).sum())
    mean = divergence / len(theirs)
    return Agreement(len(theirs), same, math.inf if math.isnan(mean) else max(mean, 0.0))


def _with_the_rest(probabilities: Tensor) -> Tensor:
    rest = 1 - probabilities.sum(dim=0, keepdim=True)
    return torch.cat([probabilities, rest]).clamp(min=1e-7)  # which is all that fp32 leaves of a sum near 1
