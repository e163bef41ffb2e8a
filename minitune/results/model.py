"""A run or a model, ready to use. This is what `minitune.load` returns, and what the commands call."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from minitune.config import Source
from minitune.data.chats.encoder import Encoder
from minitune.data.chats.prompts import Prompts
from minitune.data.chats.tokenizer import stop_ids
from minitune.data.dataset import choose_template, load_held_out
from minitune.data.example import Example
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, notice
from minitune.hardware import detect, device_kind
from minitune.models.decoder import Decoder
from minitune.planner import layout
from minitune.results.export import export
from minitune.results.origin import Origin, find_origin
from minitune.results.scores import Scores, score
from minitune.sampling.sampler import Sampling, generate
from minitune.weights.source import ModelSource

Prompt = str | list[dict[str, Any]]  # a text, or a chat's messages


class Model:
    def __init__(self, name: str | Path, overrides: Sequence[str] = ()) -> None:
        """No weight is read until one is needed."""
        self.origin = find_origin(str(name), overrides)
        self.config, self.tokenizer = self.origin.source.config, self.origin.source.tokenizer
        template = choose_template(self.config.data.chat_template, self.tokenizer, self.origin.now)
        self.encoder = Encoder(self.tokenizer, template, self.config.data.supervise)
        self.prompts = Prompts(
            self.config.data, self.encoder, self.origin.manifest.prompts if self.origin.manifest else None
        )
        self.stops = stop_ids(self.tokenizer, template.stop_token if template else None, self.origin.source.files)

    def generate(self, prompt: Prompt, *, base: bool = False, **sampling: Any) -> str:
        """The answer, without its stop token. `sampling` takes max_tokens, temperature, top_k, top_p and seed."""
        return "".join(self.stream(prompt, base=base, **sampling))

    def stream(self, prompt: Prompt, *, base: bool = False, **sampling: Any) -> Iterator[str]:
        """The same answer, in pieces as they are written."""
        return self.stream_from(self.prompts.encode(prompt), checked(Sampling(**sampling)), base)

    def evaluate(self, data: str | Path | None = None, *, base: bool = False) -> Scores:
        """On the run's held-out examples, or on the file `data`."""
        return self.score(self.held_out(data), base)

    def export(self, to: str | Path, *, base: str = "trained", overwrite: bool = False) -> Path:
        """A merged Hugging Face checkpoint. After QLoRA, `base` is the 4-bit one as `trained`, or its `original`."""
        return export(self.origin, self.encoder.template, self.stops, Path(to).expanduser(), base, overwrite)

    def held_out(self, data: str | Path | None) -> Sequence[Example]:
        settings, spec = self.config.data, self.origin.source.spec
        settings = replace(settings, eval=(Source(str(data)),)) if data else settings
        return load_held_out(settings, self.encoder, spec.vocab + spec.extra_tokens, self.config.train.seed)

    def score(self, examples: Sequence[Example], base: bool) -> Scores:
        with self._decoder(base) as model:
            return score(model, examples, self.config.train.micro_tokens)

    def write(self, prompts: Sequence[list[int]], sampling: Sampling, base: bool) -> Iterator[tuple[int, int]]:
        """(which prompt, its next token). Adapters are on again between tokens, so two answers may be interleaved."""
        limit = self.origin.source.spec.max_positions
        if (longest := max(map(len, prompts))) > limit:
            notice(f"A prompt has {longest:,} tokens, and the model was made for {limit:,}.")

        def next_logits(*inputs: Any) -> torch.Tensor:
            with self._decoder(base) as model:
                return model.next_logits(*inputs)

        return generate(next_logits, prompts, self.stops, sampling, self._ranks.device)

    def stream_from(self, prompt: list[int], sampling: Sampling, base: bool) -> Generator[str, None, bool]:
        """Returns whether the model stopped by itself."""
        ids, shown = [], 0
        for _, token in self.write([prompt], sampling, base):
            ids.append(token)
            text = self.text_of(prompt, ids)
            if not text.endswith("\ufffd"):  # half a character waits for its other bytes
                yield text[shown:]
                shown = len(text)
        yield self.text_of(prompt, ids)[shown:]
        return ids[-1] in self.stops

    def text_of(self, prompt: list[int], ids: list[int]) -> str:
        """Some decoders drop a leading space, so text that goes on from a prompt is decoded after its last token."""
        ids = [token for token in ids if token not in self.stops]
        before, text = self.tokenizer.decode(prompt[-1:]), self.tokenizer.decode(prompt[-1:] + ids)
        return text[len(before) :] if text.startswith(before) else self.tokenizer.decode(ids)

    @contextmanager
    def _decoder(self, base: bool) -> Iterator[Decoder]:
        if base and self.origin.base is None:
            raise UserError(f"{self.config.model.name} is not a run or an adapter, so it has no base to compare with.")
        learned = self.origin.learned
        if not base:
            yield self._tuned
        elif learned and all(".lora." in name or name.endswith("_rows.rows") for name in learned.keys):
            with self._tuned.adapters_off():
                yield self._tuned
        else:  # weights were trained in place, so the base is a second model
            yield self._base

    @cached_property
    def _ranks(self) -> Ranks:
        return Ranks(torch.device(device_kind(self.config.train.device)))

    @cached_property
    def _tuned(self) -> Decoder:
        return self._load(self.origin)

    @cached_property
    def _base(self) -> Decoder:
        assert self.origin.base is not None
        source = ModelSource(self.origin.base)
        source.spec = replace(source.spec, extra_tokens=len(self._tuned.head) - source.spec.vocab)
        return self._load(Origin(source))

    def _load(self, origin: Origin) -> Decoder:
        config, hardware = self.config, detect(self.config.train.device)
        dtype = layout.choose_dtype(config.model.dtype, hardware, config.train.kernels)
        backend = layout.checked_backend(config, hardware, self._ranks, dtype, origin.source.spec)
        return origin.load(origin.build(dtype, backend), self._ranks.device)


def checked(sampling: Sampling) -> Sampling:
    rules = {
        "max_tokens": (sampling.max_tokens >= 1, "from 1 up"),
        "temperature": (0 <= sampling.temperature < float("inf"), "from 0 up"),
        "top_k": (sampling.top_k is None or sampling.top_k >= 1, "from 1 up"),
        "top_p": (0 < sampling.top_p <= 1, "above 0, up to 1"),
        "seed": (0 <= sampling.seed < 2**32, "from 0 to 4294967295"),
    }
    for name, (holds, words) in rules.items():
        if not holds:
            raise UserError(f"{name} is {getattr(sampling, name)}. Set it to a number {words}.")
    if sampling.temperature == 0 and (sampling.top_k or sampling.top_p < 1):
        raise UserError(
            "top_k and top_p limit sampling, and at a temperature of 0 there is none. Set a temperature, such as 0.7."
        )
    return sampling
