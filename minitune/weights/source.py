"""What a run starts from: a model's small files, perhaps an adapter, and last of all the weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch

from minitune.config import Config
from minitune.data.cache import Examples
from minitune.data.chats.tokenizer import Tokenizer, find_vocabulary
from minitune.errors import UserError, notice
from minitune.io.hub import ModelFiles
from minitune.models.adapt import add_lora, set_storage
from minitune.models.decoder import Decoder
from minitune.models.families import read_spec
from minitune.ops.backend import Backend
from minitune.weights.adapter import Adapter
from minitune.weights.checkpoint import Checkpoint, Storage
from minitune.weights.load import load_weights
from minitune.weights.new_tokens import prepare_token_rows


class ModelSource:
    def __init__(self, config: Config) -> None:
        """Fetches none of the model's weights."""
        self.config, asked = config, config.model
        self.files = ModelFiles(asked.name, asked.revision)
        self.spec, stored = read_spec(self.files.config), Storage.read(self.files.config).kind
        self.nf4 = asked.quantize == "nf4" or (asked.quantize == "auto" and stored == "nf4")
        if self.nf4 and config.train.method == "full":
            raise UserError(
                f"train.method is full, and {asked.name} is stored in 4 bits, which cannot be trained. "
                "Name the original model, or set model.quantize=none to start from the dequantised weights."
            )
        if stored == "fp8":
            notice(
                f"{asked.name} is stored in FP8. It is converted to {'NF4' if self.nf4 else 'model.dtype'} as it loads."
            )

        self.adapter = Adapter(asked.adapter) if asked.adapter else None
        # An adapter that comes with a tokenizer was trained with it, and may have tokens or a template of its own.
        self.words = self.adapter.files if self.adapter and find_vocabulary(self.adapter.files) else self.files
        added = len(asked.add_tokens)
        if (added or self.words is not self.files) and find_vocabulary(self.words):  # a plan may have config.json alone
            # Many embeddings are padded past their tokenizer's size. New tokens use that room first.
            added = max(0, len(self.tokenizer.vocabulary) - self.spec.vocab)
        self.spec = replace(self.spec, extra_tokens=added)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.words, self.config.model.add_tokens)

    @property
    def method(self) -> str:
        return "Full fine-tuning" if self.config.train.method == "full" else "QLoRA" if self.nf4 else "LoRA"

    def build(self, dtype: torch.dtype, backend: Backend) -> Decoder:
        """On the meta device, with its adapters, and with each weight in the form that it will be kept in."""
        model = self.spec.build(dtype, backend)
        if self.config.train.method == "lora":
            lora = self.adapter.settings(self.config.lora) if self.adapter else self.config.lora
            try:
                add_lora(model, lora.rank, lora.alpha, lora.dropout, lora.targets, lora.also_train)
            except UserError as error:
                if self.adapter is None:
                    raise
                raise UserError(f"model.adapter: its layers do not fit {self.files.name}. Taken as {error}") from None
        set_storage(model, self.nf4, self.config.model.fp8)
        if self.adapter:
            self.adapter.check(model)
        return model

    def load(
        self, model: Decoder, device: torch.device, examples: Examples, take: Callable[[str], None] | None = None
    ) -> str:
        """`examples` show which of the special tokens the run will use. Returns a hash of the base model."""
        if self.adapter:
            lora = self.adapter.settings(self.config.lora)
            in_full = f". Trained in full: {', '.join(lora.also_train)}" if lora.also_train else ""
            notice(
                f"Starting from {self.adapter.files.name}: rank {lora.rank}, alpha {lora.alpha:g}, "
                f"{len(lora.targets):,} layers, and lora.dropout {lora.dropout:g}{in_full}"
            )
        load_weights(model, checkpoint := Checkpoint(self.files), device, self.config.train.seed, take)
        prepare_token_rows(model, self.tokenizer, examples, self.adapter)
        if self.adapter:
            self.adapter.load_into(model)
        return checkpoint.fingerprint()
