"""A run or a model, ready to use. This is what `minitune.load` returns, and what the commands call."""

import math
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from minitune.batch import Batch
from minitune.config import Source
from minitune.data.chats.encoder import Encoder
from minitune.data.chats.prompts import Prompt, Prompts
from minitune.data.chats.rows.mapping import ScoredAsTrained
from minitune.data.chats.templates.template import choose_template
from minitune.data.chats.tokens.tokenizer import stop_ids
from minitune.data.chats.typed_columns import Columns
from minitune.data.dataset import load_held_out
from minitune.data.example import Example
from minitune.data.files.in_memory import write_rows
from minitune.distributed.ranks import Ranks
from minitune.errors import RunError, UserError, notice
from minitune.hardware import detect, device_kind
from minitune.models.decoder import Decoder
from minitune.results.export import export
from minitune.results.origin import find_origin
from minitune.results.scores import Scores, score
from minitune.sampling.kv_cache import KVCache
from minitune.sampling.sampler import Sampling, generate
from minitune.weights.source import ModelSource

Data = str | Path | Iterable[Mapping[str, Any]]  # a file, or rows
# The raw model; that with the model.adapter which the run began from, if it had one; and the result.
Stage = Literal["base", "start", "tuned"]


class Model:
    """A trained run, an adapter or a plain model, to generate with, evaluate or export."""

    def __init__(self, name: str | Path, overrides: Sequence[str] = ()) -> None:
        """No weight is read until one is needed."""
        self.origin = find_origin(str(name), overrides)
        source = self.origin.source
        self.config = source.config
        self.tokenizer = source.tokenizer
        template = choose_template(self.config.data, self.tokenizer, self.origin.now)
        self.encoder = Encoder(self.tokenizer, template, self.config.data)
        self.prompts = Prompts(self.config.data, self.encoder, self.origin.prompts)
        self.stops = stop_ids(self.tokenizer, template.stop_tokens if template else None, source.files)

    def generate(self, prompt: Prompt, *, columns: Columns | None = None, base: bool = False, **sampling: Any) -> str:
        """The answer, without its stop token. `sampling` takes max_tokens, temperature, top_k, top_p and seed.

        `columns` are those of data.prompt and data.system, by name.
        """
        return "".join(self.stream(prompt, columns=columns, base=base, **sampling))

    def stream(
        self, prompt: Prompt, *, columns: Columns | None = None, base: bool = False, **sampling: Any
    ) -> Iterator[str]:
        """The same answer, in pieces as they are written."""
        tokens = self.prompts.encode(prompt, columns)
        return self.stream_from(tokens, Sampling(**sampling), "base" if base else "tuned")

    def full_prompt(self, prompt: Prompt, *, columns: Columns | None = None) -> str:
        """All that `generate` gives the model, turn markers included. No weight is read."""
        return self.tokenizer.decode(self.prompts.encode(prompt, columns))

    def evaluate(self, data: Data | None = None, *, base: bool = False, start: bool = False) -> Scores:
        """On the run's held-out examples, or on `data`. `base` is the raw model, and `start` that as the run began."""
        if base and start:
            raise UserError("evaluate: base and start are two models. Ask for one at a time.")
        stage: Stage = "tuned"
        if start and self.origin.start:
            stage = "start"
        elif base or start:
            stage = "base"
        return self.score(self.held_out(data), stage)

    def export(self, to: str | Path, *, base: str = "trained", overwrite: bool = False) -> Path:
        """A merged Hugging Face checkpoint. After QLoRA, `base` is the 4-bit one as `trained`, or its `original`."""
        return export(self.origin, self.encoder.template, self.stops, Path(to).expanduser(), base, overwrite)

    # What the commands call.

    def held_out(self, data: Data | None) -> Sequence[Example]:
        settings = self.config.data
        columns = self.origin.manifest.columns if self.origin.manifest else []
        with tempfile.TemporaryDirectory(prefix="minitune-") as folder:
            if data is not None and not isinstance(data, str | Path):
                data = write_rows(data, "data", Path(folder))
            if data:
                settings = replace(settings, eval=(Source(str(data)),))
            elif settings.legacy:
                settings = ScoredAsTrained(**vars(settings))
            if self.origin.settings:
                settings = self.origin.settings.for_scoring(settings)
            return load_held_out(settings, self.encoder, self.origin.source.vocab, self.config.train.seed, columns)

    def score(self, examples: Sequence[Example], stage: Stage) -> Scores:
        with self._decoder(stage) as model:
            scores = score(model, examples, self.config.train.micro_tokens)
        if not math.isfinite(scores.loss):
            source = next(source for source, loss in scores.examples if not math.isfinite(loss))
            raise self._not_finite(f"loss on {source} is", stage)
        return scores

    def write(self, prompts: Sequence[list[int]], sampling: Sampling, stage: Stage) -> Iterator[tuple[int, int]]:
        """(which prompt, its next token). Adapters are on again between tokens, so two answers may be interleaved."""
        spec = self.origin.source.spec
        longest = max(len(prompt) for prompt in prompts)
        if longest > spec.max_positions:
            notice(f"A prompt has {longest:,} tokens, and the model was made for {spec.max_positions:,}.")

        def next_logits(batch: Batch, kv_cache: KVCache) -> torch.Tensor:
            with self._decoder(stage) as model:
                logits = model.next_logits(batch, kv_cache)
            if not logits.amax(dim=1).isfinite().all():  # the maximum is NaN if any is
                raise self._not_finite("logits are", stage)
            return logits

        return generate(next_logits, prompts, self.stops, sampling, self._ranks.device, spec.long_after)

    def stream_from(self, prompt: list[int], sampling: Sampling, stage: Stage) -> Generator[str, None, bool]:
        """Returns whether the model stopped by itself."""
        ids = []
        shown = 0
        for _, token in self.write([prompt], sampling, stage):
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
        before = self.tokenizer.decode(prompt[-1:])
        text = self.tokenizer.decode(prompt[-1:] + ids)
        return text[len(before) :] if text.startswith(before) else self.tokenizer.decode(ids)

    def _not_finite(self, what_is: str, stage: Stage) -> RunError:
        whose = "model's" if self.origin.base is None else f"{stage} model's"
        return RunError(
            f"the {whose} {what_is} not finite. If it overflows in fp16, add model.dtype=fp32. "
            "If its training diverged, train it again with a lower train.lr."
        )

    # The weights.

    @contextmanager
    def _decoder(self, stage: Stage) -> Iterator[Decoder]:
        trained = self.origin.source.trained
        if stage == "tuned":
            yield self._tuned
        elif self.origin.base is None:
            raise UserError(f"{self.config.model.name} is not a run or an adapter, so it has no base to compare with.")
        elif stage == "start":  # it is not kept, since it is only ever scored
            yield self._load(self.origin.start_source())
        elif trained and trained.are_only_adapters:
            with self._tuned.adapters_off():
                yield self._tuned
        else:  # weights were trained in place, so the base is a second model
            yield self._base

    @cached_property
    def _ranks(self) -> Ranks:
        return Ranks(torch.device(device_kind(self.config.train.device)))

    @cached_property
    def _tuned(self) -> Decoder:
        self.origin.check_weights()
        return self._load(self.origin.source)

    @cached_property
    def _base(self) -> Decoder:
        return self._load(self.origin.base_source())

    def _load(self, source: ModelSource) -> Decoder:
        model = source.set_up(detect(self.config.train.device), self._ranks)
        source.load(model, self._ranks.device)
        return model.eval()
