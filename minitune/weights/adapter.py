"""A LoRA adapter in PEFT's format: a finished run's result, or `model.adapter`, which training starts from."""

import hashlib
import json
import re
from dataclasses import replace

import torch

from minitune.checks.edits import require_edits
from minitune.config import LoraConfig
from minitune.errors import UserError
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.models.adapt import matches
from minitune.models.decoder import Decoder
from minitune.models.fields import Fields
from minitune.models.spec import Spec
from minitune.weights.load import HEAD
from minitune.weights.save import EDITED, PEFT_PREFIX, TOKEN_ROWS, adapter_tensors
from minitune.weights.shards import Shards
from minitune.weights.trained import TrainedTensors

# Options that are read below, or that say nothing which the saved tensors do not. Any other must be off.
UNDERSTOOD = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "trainable_token_indices", "ensure_weight_tying"),
    *("peft_type", "task_type", "bias", "init_lora_weights", "target_modules", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "base_model_name_or_path", "revision", "inference_mode"),
    *("auto_mapping", "peft_version", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    EDITED,
}
LORA_MATRIX = re.compile(r"(.*)\.lora_([AB])\.weight")


class Adapter:
    """An adapter's folder: its settings, checked, and its tensors."""

    def __init__(self, name: str) -> None:
        self.files = ModelFiles(name, key="model.adapter", config="adapter_config.json")
        fields = Fields(read_json(self.files.config), str(self.files.config))
        self.fields = fields
        fields.require("peft_type", "LORA")
        fields.require("task_type", "CAUSAL_LM")
        fields.require("bias", "none")
        # The other ways to start an adapter (PiSSA, OLoRA, LoftQ, ...) change the base's weights too.
        fields.require("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
        for option, value in fields.values.items():
            if value and option not in UNDERSTOOD:
                raise UserError(
                    f"{fields.where}: {option} is {json.dumps(value)}, which minitune does not implement. "
                    "Merge this adapter with PEFT, and name the merged model in model.name."
                )
        require_edits(fields.get(EDITED, list, []), name)
        self.shards = Shards(self.files, ("adapter_model.safetensors", "adapter_model.bin"))
        # PEFT calls a weight `base_layer.weight` when it saves one that an adapter wraps.
        self.stored = {key.removeprefix(PEFT_PREFIX).replace(".base_layer", ""): key for key in self.shards.shard_of}

    def settings(self, asked: LoraConfig) -> LoraConfig:
        """`asked`, with the adapter's rank, alpha and targets. Whatever it holds in full is trained in full."""
        rank = self.fields.size("r")
        alpha = self.fields.positive("lora_alpha", 8.0)
        if self.fields.get("use_rslora", bool, False):
            alpha *= rank**0.5  # it scales by alpha / sqrt(rank)
        matrices = [LORA_MATRIX.fullmatch(name) for name in self.stored]
        targets = tuple(dict.fromkeys(match[1] for match in matrices if match))
        whole = {name.rpartition(".")[0] for name in self.stored if not (".lora_" in name or TOKEN_ROWS in name)}

        patterns = () if asked.targets == "all" else asked.targets
        all_are_asked_for = all(matches(target, *patterns) for target in targets)
        all_are_there = all(any(matches(target, pattern) for target in targets) for pattern in patterns)
        agrees = {
            "rank": asked.rank == rank,
            "alpha": asked.alpha == alpha,
            "targets": all_are_asked_for and all_are_there,
        }
        for key, same in agrees.items():
            if not same and getattr(asked, key) != getattr(LoraConfig(), key):
                raise UserError(f"lora.{key} differs from that of model.adapter, which decides it. Remove lora.{key}.")
        return replace(asked, rank=rank, alpha=alpha, targets=targets, also_train=(*asked.also_train, *sorted(whole)))

    def tensors(self, spec: Spec) -> TrainedTensors:
        """From PEFT's names to ours."""
        keys = {}
        token_ids = {}
        for name, key in self.stored.items():
            if name.endswith(TOKEN_ROWS):
                module = name.removesuffix(TOKEN_ROWS)
                is_head = module == "lm_head"
                if is_head and spec.tied and f"{spec.names.embedding_module}{TOKEN_ROWS}" in self.stored:
                    continue
                attribute = "head_rows" if is_head and not spec.tied else "embedding_rows"
                keys[f"{attribute}.rows"] = key
                token_ids[attribute] = self.token_ids(module)
            elif name == HEAD and spec.tied:  # it is the embedding, under a second name
                keys[spec.names.embedding_weight] = key
            else:
                name = LORA_MATRIX.sub(r"\1.lora_\2", name)
                keys[name.replace(".lora_", ".lora.", 1)] = key
        return TrainedTensors(self.shards, keys, token_ids)

    def fingerprint(self) -> str:
        with self.shards.origin.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def token_ids(self, module: str) -> list[int]:
        """The rows of `module`, the embedding or the head, that the adapter holds."""
        if f"{module}{TOKEN_ROWS}" not in self.stored:
            return []
        indices = self.fields.values.get("trainable_token_indices")
        if isinstance(indices, dict):
            indices = next((ids for name, ids in indices.items() if matches(module, name)), None)
        if not isinstance(indices, list) or not all(type(index) is int for index in indices):
            raise self.fields.refuse("trainable_token_indices", f"a list of ids for {module}")
        return indices

    def check(self, model: Decoder) -> None:
        """That every tensor has a place of its shape. The model may still be on the meta device."""
        places = {name: tuple(tensor.shape) for name, tensor in adapter_tensors(model).items()}
        for module in (model.names.embedding_module, "lm_head"):
            ids = self.token_ids(module)
            if not all(0 <= index < len(model.head) for index in ids):
                raise self._fault(
                    f"it trains tokens past the model's {len(model.head):,}, and has no tokenizer with them"
                )
            places[f"{module}{TOKEN_ROWS}"] = (len(ids), model.spec.hidden)
        for name, key in self.stored.items():
            if self.shards.shape(key) != places.get(name):
                found = list(self.shards.shape(key))
                expected = list(places.get(name, [])) or "none"
                raise self._fault(f"{key} has the shape {found}, and the model takes {expected}")
        missing = [name for name in places if LORA_MATRIX.fullmatch(name) and name not in self.stored]
        if missing:
            raise self._fault(f"{missing[0]} is missing")
        if model.spec.tied and not self._keeps_head_tied(model.names.embedding_weight):
            raise self._fault(
                "modules_to_save parts the head from the embedding, and in this model they are one matrix"
            )

    def _keeps_head_tied(self, embedding: str) -> bool:
        stored = [self.shards.read(self.stored[name]) for name in (embedding, HEAD) if name in self.stored]
        if len(stored) == 2:
            return torch.equal(*stored)
        return not stored or bool(self.fields.values.get("ensure_weight_tying"))

    def _fault(self, problem: str) -> UserError:
        base = self.fields.values.get("base_model_name_or_path") or "another model"
        return UserError(
            f"{self.shards.origin}: {problem}. It was made for {base}: check model.name and model.adapter."
        )
