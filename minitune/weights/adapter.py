"""A LoRA adapter in PEFT's format: a finished run's result, or `model.adapter`, which training starts from."""

import hashlib
import json
import math
from dataclasses import replace
from functools import cached_property

import torch

from minitune.checks.edits import require_edits
from minitune.config import LoraConfig
from minitune.errors import UserError, counted, logger
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.models.adapt import AdapterSize, matches, with_joined_names
from minitune.models.decoder import Decoder
from minitune.models.fields import Fields
from minitune.models.reward_model import SCORE
from minitune.models.spec import Spec
from minitune.models.vision import TOWER, can_see
from minitune.weights.identity import NAME_THE_BASE, TrainedOn
from minitune.weights.key_mapping import HEAD, NEVER_LOADED, is_beside_text, text_name
from minitune.weights.peft_experts import AdapterShards, stacked_parameter
from minitune.weights.peft_format import (
    ADAPTER_CONFIG,
    BASE,
    EDITED,
    TOKEN_ROWS,
    LayerPatterns,
    keys_by_our_name,
    layer_of,
    our_name,
)
from minitune.weights.save import adapter_tensors
from minitune.weights.shards import read_metadata
from minitune.weights.trained import TrainedTensors

# Options that are read below, or that say nothing which the saved tensors do not. Any other must be off.
UNDERSTOOD = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"),
    *("trainable_token_indices", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    *("peft_type", "task_type", "bias", "init_lora_weights", "target_modules", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "base_model_name_or_path", "revision", "inference_mode"),
    *("auto_mapping", "peft_version", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    "target_parameters",
    EDITED,
}


class Adapter:
    """An adapter's folder: its settings, checked, and its tensors."""

    def __init__(self, name: str) -> None:
        self.files = ModelFiles(name, key="model.adapter", config=ADAPTER_CONFIG)
        fields = Fields(read_json(self.files.config), str(self.files.config))
        self.fields = fields
        _refuse_what_is_not_implemented(fields)
        require_edits(fields.get(EDITED, list, []), name)
        self.shards = AdapterShards(self.files)
        self.stored: dict[str, str] = {}  # our name for each tensor, and its own. `read_names` fills it.
        identity = read_metadata(self.shards.origin).get(BASE)
        self.trained_on = TrainedOn(identity, name, NAME_THE_BASE) if identity else None

    def read_names(self, spec: Spec) -> None:
        """For a model of this spec. It comes before all else."""
        if self._target_parameters and not spec.has_experts:
            raise self.fields.refuse("target_parameters", "none, in a model without experts")
        self.shards.unstack(self._target_parameters, lambda name: self._size_of(name).rank, spec.joins_gate_and_up)
        names = keys_by_our_name(self.shards.keys)
        is_left_out = NEVER_LOADED.match if can_see(spec.wrapper) else is_beside_text
        self.stored = {name: key for name, key in names.items() if not is_left_out(name)}
        if len(self.stored) < len(names):
            logger.warning(
                f"{self.files.name} has {counted(len(names) - len(self.stored), 'tensor')} for the model's towers. "
                "Text does not pass through those, so they are left out, here and in whatever is saved from this."
            )
        if spec.reward_head:  # it has no head for tokens
            self.stored = {name: key for name, key in self.stored.items() if not name.startswith("lm_head.")}

    @property
    def has_tower(self) -> bool:
        return any(map(TOWER.match, self.stored))

    @property
    def is_reward_model(self) -> bool:
        return self.fields.values.get("task_type") == "SEQ_CLS"

    # What the model must be like to take it.

    @cached_property
    def sizes(self) -> dict[str, AdapterSize]:
        """Of each layer that has an adapter."""
        sizes = {}
        for name, key in self.stored.items():
            if not name.endswith((".lora.A", ".lora.B")):
                continue
            sizes[name.rpartition(".lora.")[0]] = self._size_of_tensor(key)
        return sizes

    def _size_of_tensor(self, key: str) -> AdapterSize:
        if key in self.shards.cuts:
            return self._size_of(self.shards.cuts[key].parameter)
        layer = layer_of(key)
        parameter, parts = stacked_parameter(layer) or (f"{layer}.weight", 1)  # a router's may be a parameter too
        if not matches(parameter, *self._target_parameters):
            return self._size_of(layer)
        rank, alpha = self._size_of(parameter)
        return AdapterSize(rank // parts, alpha / parts)

    def _size_of(self, target: str) -> AdapterSize:
        """`target` is a layer or a parameter, as PEFT names it."""
        ranks, alphas = self._patterns
        rank, alpha = self._usual_size()
        rank_pattern = ranks.first_match(target)
        if rank_pattern is not None:
            rank = ranks.fields.size(rank_pattern)
        alpha_pattern = alphas.first_match(target)
        if alpha_pattern is not None:
            alpha = alphas.fields.positive(alpha_pattern)
        return AdapterSize(rank, alpha)

    @cached_property
    def _patterns(self) -> tuple[LayerPatterns, LayerPatterns]:
        return LayerPatterns(self.fields, "rank_pattern"), LayerPatterns(self.fields, "alpha_pattern")

    @cached_property
    def _target_parameters(self) -> list[str]:
        return [str(name) for name in self.fields.get("target_parameters", list, [])]

    def settings(self, asked: LoraConfig) -> LoraConfig:
        """`asked`, with the adapter's sizes, kind and targets. A module that it holds whole is trained in full."""
        rank, alpha = self._usual_size()
        whole = {name.rpartition(".")[0] for name in self.stored if not (".lora." in name or TOKEN_ROWS in name)}
        return replace(
            asked,
            rank=rank,
            alpha=alpha,
            targets=tuple(self.sizes),
            also_train=(*asked.also_train, *sorted(whole - self.sizes.keys())),
            rslora=self.fields.get("use_rslora", bool, False),
            dora=self.fields.get("use_dora", bool, False),
        )

    def overrules(self, asked: LoraConfig) -> list[str]:
        """The keys that are set in `asked`, and that the adapter has otherwise."""
        own = self.settings(asked)
        patterns = () if asked.targets == "all" else with_joined_names(asked.targets, own.targets)
        all_are_asked_for = all(matches(target, *patterns) for target in own.targets)
        all_are_there = all(any(matches(target, pattern) for target in own.targets) for pattern in patterns)
        root = math.sqrt(own.rank)
        same_scale = math.isclose(asked.alpha * root**asked.rslora, own.alpha * root**own.rslora)
        agrees = {
            "rank": asked.rank in (own.rank, *(size.rank for size in self.sizes.values())),
            "alpha": asked.alpha in (own.alpha, *(size.alpha for size in self.sizes.values())) or same_scale,
            "targets": all_are_asked_for and all_are_there,
            "rslora": own.rslora or same_scale,
            "dora": own.dora,
        }
        return [key for key, same in agrees.items() if not same and getattr(asked, key) != getattr(LoraConfig(), key)]

    def vocab(self, spec: Spec) -> int | None:
        """The rows that the embedding had in training, if a tensor shows it. It may have been grown or cut."""
        embedding = spec.names.embedding_module
        axes = {f"{embedding}.weight": 0, HEAD: 0, f"{embedding}.lora.A": 1, "lm_head.lora.B": 0}
        for name, axis in axes.items():
            shape = self.shards.shape(self.stored[name]) if name in self.stored else ()
            if len(shape) == 2:
                return shape[axis]
        return None

    def unties(self, spec: Spec) -> bool:
        """Whether it makes two matrices of a tied model's one. PEFT adapts or copies each of the two on its own."""
        if not spec.tied or spec.reward_head:
            return False
        embedding = spec.names.embedding_module
        if embedding in self.sizes or "lm_head" in self.sizes:
            return True
        if self.token_ids("lm_head") not in ([], self.token_ids(embedding)):
            return True

        whole = [name for name in (f"{embedding}.weight", HEAD) if name in self.stored]
        if len(whole) == 2:
            return not torch.equal(*(self.shards.read(self.stored[name]) for name in whole))
        copied = [text_name(str(name)) for name in self.fields.get("modules_to_save", list, [])]
        is_copy = any(matches(name.removesuffix(".weight"), *copied) for name in whole)
        return is_copy and not self.fields.values.get("ensure_weight_tying")

    def _usual_size(self) -> AdapterSize:
        return AdapterSize(self.fields.size("r"), self.fields.positive("lora_alpha", 8.0))

    # Its tensors.

    def tensors(self, spec: Spec) -> TrainedTensors:
        """Those that go on training."""
        frozen = self.frozen_tensors(spec).keys
        keys = {}
        token_ids = {}
        for name, key in self.stored.items():
            if name.endswith(TOKEN_ROWS):
                module = name.removesuffix(TOKEN_ROWS)
                attribute = "head_rows" if module == "lm_head" and not spec.tied else "embedding_rows"
                keys[f"{attribute}.rows"] = key
                token_ids[attribute] = self.token_ids(module)
            elif name == HEAD and spec.tied:  # it is the embedding, under a second name
                keys[spec.names.embedding_weight] = key
            elif name not in frozen:
                keys[name] = key
        return TrainedTensors(self.shards, keys, token_ids)

    def frozen_tensors(self, spec: Spec) -> TrainedTensors:
        """PEFT stores an embedding or a head that has a LoRA, as it may be resized. It replaces the base's."""
        matrices = (spec.names.embedding_weight, HEAD)
        stored = [name for name in matrices if name in self.stored]
        keys = {name: self.stored[name] for name in stored if name.removesuffix(".weight") in self.sizes}
        if spec.untied and len(keys) == len(stored) == 1:  # it is the base's one matrix
            keys = dict.fromkeys(matrices, self.stored[stored[0]])
        return TrainedTensors(self.shards, keys, {})

    def fingerprint(self) -> str:
        with self.shards.origin.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def token_ids(self, module: str) -> list[int]:
        """The rows of `module`, the embedding or the head, that the adapter holds."""
        if f"{module}{TOKEN_ROWS}" not in self.stored:
            return []
        indices = self.fields.values.get("trainable_token_indices")
        if isinstance(indices, dict):
            named = [
                ids
                for name, ids in indices.items()
                if matches(module, text_name(name), name.removeprefix("language_model."))
            ]
            indices = next(iter(named or indices.values()), None)  # a tied head has the rows of its embedding
        if not isinstance(indices, list) or not all(type(index) is int for index in indices):
            raise self.fields.refuse("trainable_token_indices", f"a list of ids for {module}")
        return indices

    def check(self, model: Decoder) -> None:
        """That every tensor has a place of its shape. The model may still be on the meta device."""
        tensors = adapter_tensors(model)
        places = {our_name(key): tuple(tensor.shape) for key, tensor in tensors.items()}
        for module in (model.names.embedding_module, "lm_head"):
            ids = self.token_ids(module)
            if not all(0 <= index < len(model.head) for index in ids):
                raise self._fault(
                    f"it trains tokens past the model's {len(model.head):,}, and has no tokenizer with them"
                )
            sharing_it = model.token_matrices() if model.spec.untied else [module]
            if ids and any(name in self.sizes for name in sharing_it):
                raise UserError(
                    f"{self.shards.origin}: it has both trained token rows and a LoRA for the matrix of {module}, "
                    "which minitune does not implement. Merge it with PEFT, and name the merged model in model.name."
                )
            places[f"{module}{TOKEN_ROWS}"] = (len(ids), model.spec.hidden)
            if f"{module}.weight" in places:  # model.add_tokens may add rows after those that are stored
                places[f"{module}.weight"] = (self.vocab(model.spec) or 0, model.spec.hidden)
        for name, key in self.stored.items():
            if self.shards.shape(key) != places.get(name):
                found = list(self.shards.shape(key))
                expected = list(places.get(name, [])) or "none"
                raise self._fault(f"{key} has the shape {found}, and the model takes {expected}")

        needed = (".lora.A", ".lora.B", ".lora.magnitude_vector")
        missing = [key for key in tensors if our_name(key).endswith(needed) and our_name(key) not in self.stored]
        if self.is_reward_model and SCORE not in self.stored:
            missing.append(SCORE)
        if missing:
            raise self._fault(f"{missing[0]} is missing")

    def _fault(self, problem: str) -> UserError:
        base = self.fields.values.get("base_model_name_or_path") or "another model"
        return UserError(
            f"{self.shards.origin}: {problem}. It was made for {base}: check model.name and model.adapter."
        )


def _refuse_what_is_not_implemented(fields: Fields) -> None:
    fields.require("peft_type", "LORA")
    fields.require("task_type", "CAUSAL_LM", "SEQ_CLS")
    fields.require("bias", "none")
    # The other ways to start an adapter (PiSSA, OLoRA, LoftQ, ...) change the base's weights too.
    fields.require("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    for option, value in fields.values.items():
        if value and option not in UNDERSTOOD:
            raise UserError(
                f"{fields.where}: {option} is {json.dumps(value)}, which minitune does not implement. "
                "Merge this adapter with PEFT, and name the merged model in model.name."
            )
