"""Setting a model up, for training and for use alike: first its small files, then an empty model, and last the weights.

Whatever can go wrong without the weights goes wrong before they are downloaded.
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path

import torch

from minitune.checks.choose import checked_backend, choose_dtype
from minitune.config import Config, LoraConfig
from minitune.config.settings import BaseOfAdapter
from minitune.data.encoder import Encoder
from minitune.data.images.processors import PROCESSORS
from minitune.data.images.table import ImageTable
from minitune.data.reward_encoder import RewardEncoder
from minitune.data.templates.template import ChatTemplate
from minitune.data.tokenizer.files import find_vocabulary
from minitune.data.tokenizer.tokenizer import Tokenizer, stop_ids
from minitune.device import seeded
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, logger
from minitune.hardware import Hardware
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.io.process import paused_gc
from minitune.models.adapt import add_lora, set_storage
from minitune.models.decoder import Decoder
from minitune.models.families import make_decoder, read_spec
from minitune.models.fields import Fields
from minitune.models.reward_model import with_reward_head
from minitune.models.vision import can_see, read_vision
from minitune.ops.backend import Backend
from minitune.weights.adapter import Adapter
from minitune.weights.bundled import holds_both, report_which_is_used
from minitune.weights.checkpoint import Checkpoint
from minitune.weights.identity import BaseIdentity
from minitune.weights.image_features import ImageFeatures
from minitune.weights.image_settings import PROCESSOR_FILES, image_table, write_processor
from minitune.weights.key_mapping import HEAD
from minitune.weights.load import base_weights, load_weights
from minitune.weights.new_tokens import UsedTokens, prepare_token_rows, takes_new_rows
from minitune.weights.storage import Storage
from minitune.weights.trained import TrainedTensors


class ModelSource:
    """The `model` section of a config: a base model's files, its tokenizer, and perhaps an adapter to start from."""

    def __init__(self, config: Config, frozen: bool = False, adapter: Adapter | None = None) -> None:
        """A `frozen` model is only to be used as it is, so it gets no adapters and no fp32 weights.

        `adapter` is `model.adapter`, opened, if that names a run. See minitune/store/earlier.py.
        """
        self.config = config
        self.frozen = frozen
        self.files = ModelFiles(config.model.name, config.model.revision)
        self.spec = read_spec(self.files.config)
        self.storage = Storage.of(self.files)
        self.nf4 = self._is_quantized()
        self.mxfp4 = self._keeps_mxfp4()

        adapter_name = config.model.adapter if frozen else self.starting_adapter(config)
        report_which_is_used(self.files, adapter_name, is_for_training=not frozen)
        self.adapter = adapter or (Adapter(adapter_name) if adapter_name else None)
        is_reward_model = config.train.objective == "reward" or (self.adapter and self.adapter.is_reward_model)
        if is_reward_model and not self.spec.reward_head:
            fields = Fields(read_json(self.files.config), str(self.files.config))
            self.spec = with_reward_head(self.spec, fields, is_stored=False)
        if self.adapter:
            self.adapter.read_names(self.spec)
        self.spec = replace(self.spec, has_tower=self._has_tower())
        if self.adapter and self.adapter.unties(self.spec):
            logger.info(
                f"{adapter_name} changes the embedding and the head apart, so they are two matrices, and not one."
            )
            self.spec = replace(self.spec, tied=False, untied=True)
        self.trained: TrainedTensors | None = self.adapter.tensors(self.spec) if self.adapter else None
        self.replaced = self.adapter.frozen_tensors(self.spec) if self.adapter else None  # of the base's weights
        self.trained_on = self.adapter.trained_on if self.adapter else None
        self.base_is_named = not isinstance(config.model, BaseOfAdapter)
        self._identity: BaseIdentity | None = None

        # An adapter that comes with a tokenizer was trained with it, and may have tokens or a template of its own.
        self.tokenizer_files = self.files
        if self.adapter and find_vocabulary(self.adapter.files):
            self.tokenizer_files = self.adapter.files
        self.spec = replace(self.spec, extra_tokens=self._count_rows() - self.spec.vocab)

    @staticmethod
    def starting_adapter(config: Config) -> str | None:
        """The adapter that a run begins with: `model.adapter`, or else the one in the folder of `model.name`."""
        model = config.model
        if model.adapter is None and config.train.method == "lora" and holds_both(Path(model.name).expanduser()):
            return model.name
        return model.adapter

    def set_up(self, hardware: Hardware, ranks: Ranks | None, generates: bool = False) -> Decoder:
        """`build`, with the number type and the backend that suit this hardware. `generates`: whatever the config."""
        dtype = choose_dtype(self.config.model.dtype, hardware, self.config.train.kernels, self.spec.overflows_fp16)
        backend = checked_backend(self.config, hardware, ranks, dtype, self.spec, generates)
        return self.build(dtype, backend)

    @paused_gc()  # a mixture of experts is tens of thousands of modules, and none of them is garbage
    def build(self, dtype: torch.dtype, backend: Backend) -> Decoder:
        """The model with no weights in it yet: with its adapters, and each weight's place in the form it will have."""
        model = make_decoder(self.spec, dtype, backend)
        model.images = ImageFeatures(self) if can_see(self.spec.wrapper) else None
        if self.frozen:
            model.requires_grad_(False)
        elif self.config.train.method == "lora":
            with seeded(self.config.train.seed + 2):
                self._add_lora(model)
        set_storage(model, self.nf4, self.config.model.fp8, self.mxfp4)
        if self.adapter:
            self.adapter.check(model)
        return model

    def load(
        self,
        model: Decoder,
        device: torch.device,
        used: UsedTokens | None = None,
        on_loaded: Callable[[str], None] | None = None,
    ) -> None:
        """Fills the model. `used` are the special tokens that it will be trained on, if it is to be trained."""
        self._identity = load_weights(model, self.checkpoint, device, self.config.train.seed, on_loaded)

        # Fetch what the result or its export will need, while there is little to lose and the hub is in reach.
        if self.config.train.method == "full" and not self.frozen:
            for name in self._identity.stored.carried:
                self.checkpoint.shape(name)
        for name in PROCESSOR_FILES if self.spec.multimodal and not self.frozen else ():
            self.files.find(name)

        prepare_token_rows(model, self.tokenizer, self.new_tokens, self.trained, used)
        for tensors in (self.replaced, self.trained):
            if tensors:
                tensors.load_into(model)

        # What has just been changed on purpose is no fork's doing.
        weights = base_weights(model)
        for name in {model.names.embedding_weight, HEAD, *(self.trained.keys if self.trained else ())} & weights.keys():
            self._identity.remember(name, weights[name])

    def identity(self, model: Decoder) -> BaseIdentity:
        """Of the base, as the loaded model has it now."""
        assert self._identity is not None
        self._identity.find_changes(base_weights(model))
        return self._identity

    def check_base(self, identity: BaseIdentity) -> None:
        if self.trained_on:
            identity.check(self.trained_on, self.base_is_named)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The base model's stored weights. The first use of this starts their download."""
        checkpoint = Checkpoint(self.files)
        if checkpoint.storage != self.storage and self.config.model.quantize == "auto":
            raise UserError(
                f"model.name: config.json says that {self.files.name} is quantised, and its weights, which could not "
                "be looked at before the download, are dense. Run the same command again."
            )
        return checkpoint

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer(self.tokenizer_files, self.config.model.add_tokens)
        if self.spec.wrapper and can_see(self.spec.wrapper):
            tokenizer.image_token = tokenizer.added.get(PROCESSORS[self.spec.wrapper.values["model_type"]].token)
        return tokenizer

    @cached_property
    def images(self) -> ImageTable | None:
        """A model that reads another's examples is given that one's."""
        wrapper = self.spec.wrapper
        return image_table(self.files, wrapper, self.config.data) if wrapper and can_see(wrapper) else None

    def save_processor(self, folder: Path) -> None:
        if self.spec.multimodal:
            changes = self.images.processor.changes if self.images and self.images.has_settings else {}
            write_processor(folder, self.files, changes)

    def encoder(self, now: datetime | None = None) -> Encoder:
        """`now` is the date that a chat template may write."""
        arguments = self.config.data, self.tokenizer, now, self.vocab, self.spec.max_positions, self.images
        if self.spec.reward_head is None:
            return Encoder(*arguments)
        encoder = RewardEncoder(*arguments)
        encoder.pad_token = self.spec.reward_head.pad_token
        return encoder

    @cached_property
    def new_tokens(self) -> list[str]:
        """Those that the base model does not know."""
        return self.tokenizer.new

    def stop_tokens(self, template: ChatTemplate | None) -> list[int]:
        return stop_ids(self.tokenizer, template.stop_tokens if template else (), self.files)

    @property
    def vocab(self) -> int:
        """The rows that the embedding will have."""
        return self.spec.vocab + self.spec.extra_tokens

    @property
    def method(self) -> str:
        if self.config.train.method == "full":
            return "Full fine-tuning"
        return "QLoRA" if self.nf4 or self.mxfp4 else "LoRA"

    def _has_tower(self) -> bool:
        """As with its other layers, an adapter decides."""
        asked = self.config.model.train_vision
        if asked and not can_see(self.spec.wrapper):
            raise UserError(f"model.train_vision is set, and {self.files.name} has no tower that minitune knows.")
        if asked and self.adapter and not self.adapter.has_tower:
            raise UserError(
                "model.train_vision is set, and model.adapter has no layers in the tower. "
                "Merge it with `minitune export`, and name the result in model.name."
            )
        return self.adapter.has_tower if self.adapter else asked

    def _add_lora(self, model: Decoder) -> None:
        lora = self._lora_settings()
        sizes = self.adapter.sizes if self.adapter else None
        in_full = [*lora.also_train, "score"] if self.spec.reward_head else lora.also_train
        if self.spec.has_tower and self.adapter is None:
            in_full = [*in_full, *read_vision(self.spec.wrapper, self.spec.hidden).trained_in_full]
        try:
            add_lora(model, lora.rank, lora.alpha, lora.dropout, lora.targets, in_full, lora.rslora, lora.dora, sizes)
        except UserError as error:
            if self.adapter is None:
                raise
            raise UserError(f"model.adapter: its layers do not fit {self.files.name}. Taken as {error}") from None
        if self.config.model.add_tokens and not all(takes_new_rows(model, name) for name in model.token_matrices()):
            raise UserError(
                "model.add_tokens: the adapter changes the embedding or the head in a way that leaves no place for "
                "new rows. Merge it with `minitune export`, and name the result in model.name."
            )

    def _lora_settings(self) -> LoraConfig:
        asked = self.config.lora
        if self.adapter is None:
            return asked
        for key in self.adapter.overrules(asked):
            if self.config.model.adapter:
                raise UserError(f"lora.{key} differs from that of model.adapter, which decides it. Remove lora.{key}.")
            logger.warning(f"lora.{key} does not apply: the adapter in {self.files.name} decides it.")
        return self.adapter.settings(asked)

    def _is_quantized(self) -> bool:
        asked = self.config.model
        stored = self.storage
        nf4 = self._wants_nf4()
        if nf4 and self.config.train.method == "full":
            raise UserError(
                f"train.method is full, and {asked.name} is stored in 4 bits, which cannot be trained. "
                "Name the original model, or set model.quantize=none to start from the dequantised weights."
            )
        if stored.stale:
            fate = "are quantised to NF4 as they load" if nf4 else "stay so"
            logger.warning(f"{asked.name}: config.json says {stored.stale}, but the weights are dense. They {fate}.")
        if stored.kind == "fp8":
            logger.info(
                f"{asked.name} is stored in FP8. It is converted to {'NF4' if nf4 else 'model.dtype'} as it loads."
            )
        return nf4

    def _wants_nf4(self) -> bool:
        quantize = self.config.model.quantize
        return quantize == "nf4" or (quantize == "auto" and self.storage.kind == "nf4")

    def _keeps_mxfp4(self) -> bool:
        if self.storage.kind != "mxfp4":
            return False
        if self.config.train.method == "full":
            logger.info(
                f"{self.config.model.name} has its experts in MXFP4. They are dequantised, so that they can be trained."
            )
        return self.config.train.method != "full" and self.config.model.quantize != "none"

    def _count_rows(self) -> int:
        """Of the embedding and the head: as many as the adapter had, or else the base, and more if tokens need them."""
        rows = (self.adapter and self.adapter.vocab(self.spec)) or self.spec.vocab
        if rows != self.spec.vocab:
            logger.info(f"The adapter was trained with {rows:,} token rows, where the base has {self.spec.vocab:,}.")
        added = len(self.config.model.add_tokens)
        may_have_more = added or self.tokenizer_files is not self.files
        if not may_have_more or not find_vocabulary(self.tokenizer_files):  # a plan may have config.json alone
            return rows + added
        # Many embeddings are padded past their tokenizer's size. New tokens use that room first.
        return max(rows, len(self.tokenizer.vocabulary))
