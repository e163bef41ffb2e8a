"""Setting a model up, for training and for use alike: first its small files, then an empty model, and last the weights.

Whatever can go wrong without the weights goes wrong before they are downloaded.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch

from minitune.checks.choose import checked_backend, choose_dtype
from minitune.config import Config
from minitune.data.cache import Examples
from minitune.data.chats.tokenizer import Tokenizer, find_vocabulary
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, notice
from minitune.hardware import Hardware
from minitune.io.hub import ModelFiles
from minitune.models.adapt import add_lora, set_storage
from minitune.models.decoder import Decoder
from minitune.models.families import read_spec
from minitune.ops.backend import Backend
from minitune.weights.adapter import Adapter
from minitune.weights.checkpoint import Checkpoint, Storage
from minitune.weights.load import load_weights, seeded
from minitune.weights.new_tokens import prepare_token_rows
from minitune.weights.trained import TrainedTensors


class ModelSource:
    """The `model` section of a config: a base model's files, its tokenizer, and perhaps an adapter to start from."""

    def __init__(self, config: Config, frozen: bool = False) -> None:
        """A `frozen` model is only to be used as it is, so it gets no adapters and no fp32 weights."""
        self.config = config
        self.frozen = frozen
        self.files = ModelFiles(config.model.name, config.model.revision)
        self.spec = read_spec(self.files.config)
        self.nf4 = self._is_quantized()
        self.adapter = Adapter(config.model.adapter) if config.model.adapter else None
        self.trained: TrainedTensors | None = self.adapter.tensors(self.spec) if self.adapter else None

        # An adapter that comes with a tokenizer was trained with it, and may have tokens or a template of its own.
        self.tokenizer_files = self.files
        if self.adapter and find_vocabulary(self.adapter.files):
            self.tokenizer_files = self.adapter.files
        self.spec = replace(self.spec, extra_tokens=self._count_extra_tokens())

    def set_up(self, hardware: Hardware, ranks: Ranks | None) -> Decoder:
        """`build`, with the number type and the backend that suit this hardware."""
        dtype = choose_dtype(self.config.model.dtype, hardware, self.config.train.kernels)
        backend = checked_backend(self.config, hardware, ranks, dtype, self.spec)
        return self.build(dtype, backend)

    def build(self, dtype: torch.dtype, backend: Backend) -> Decoder:
        """The model with no weights in it yet: with its adapters, and each weight's place in the form it will have."""
        model = Decoder(self.spec, dtype, backend)
        if self.frozen:
            model.requires_grad_(False)
        elif self.config.train.method == "lora":
            with seeded(self.config.train.seed + 1):
                self._add_lora(model)
        set_storage(model, self.nf4, self.config.model.fp8)
        if self.adapter:
            self.adapter.check(model)
        return model

    def load(
        self,
        model: Decoder,
        device: torch.device,
        examples: Examples | None = None,
        on_loaded: Callable[[str], None] | None = None,
    ) -> None:
        """Fills the model. `examples` are those it will be trained on, which show the special tokens that it needs."""
        load_weights(model, self.checkpoint, device, self.config.train.seed, on_loaded)
        prepare_token_rows(model, self.tokenizer, self.new_tokens, self.trained, examples)
        if self.trained:
            self.trained.load_into(model)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The base model's stored weights. The first use of this starts their download."""
        return Checkpoint(self.files)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.tokenizer_files, self.config.model.add_tokens, self.config.data.legacy)

    @cached_property
    def new_tokens(self) -> list[str]:
        """Those that the base model does not know."""
        return self.tokenizer.new

    @property
    def vocab(self) -> int:
        """The rows that the embedding will have."""
        return self.spec.vocab + self.spec.extra_tokens

    @property
    def method(self) -> str:
        if self.config.train.method == "full":
            return "Full fine-tuning"
        return "QLoRA" if self.nf4 else "LoRA"

    def _add_lora(self, model: Decoder) -> None:
        lora = self.adapter.settings(self.config.lora) if self.adapter else self.config.lora
        try:
            add_lora(model, lora.rank, lora.alpha, lora.dropout, lora.targets, lora.also_train)
        except UserError as error:
            if self.adapter is None:
                raise
            raise UserError(f"model.adapter: its layers do not fit {self.files.name}. Taken as {error}") from None

    def _is_quantized(self) -> bool:
        asked = self.config.model
        stored = Storage.read(self.files.config).kind
        nf4 = asked.quantize == "nf4" or (asked.quantize == "auto" and stored == "nf4")
        if nf4 and self.config.train.method == "full":
            raise UserError(
                f"train.method is full, and {asked.name} is stored in 4 bits, which cannot be trained. "
                "Name the original model, or set model.quantize=none to start from the dequantised weights."
            )
        if stored == "fp8":
            notice(f"{asked.name} is stored in FP8. It is converted to {'NF4' if nf4 else 'model.dtype'} as it loads.")
        return nf4

    def _count_extra_tokens(self) -> int:
        added = len(self.config.model.add_tokens)
        may_have_more = added or self.tokenizer_files is not self.files
        if not may_have_more or not find_vocabulary(self.tokenizer_files):  # a plan may have config.json alone
            return added
        # Many embeddings are padded past their tokenizer's size. New tokens use that room first.
        return max(0, len(self.tokenizer.vocabulary) - self.spec.vocab)
