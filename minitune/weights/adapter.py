"""`model.adapter`: a LoRA adapter in PEFT's format, as the point that training starts from."""

import json
import re
from dataclasses import replace

import torch
from torch import Tensor

from minitune.config import LoraConfig
from minitune.errors import UserError
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.models.adapt import matches
from minitune.models.decoder import Decoder
from minitune.models.spec import Fields
from minitune.weights.load import HEAD
from minitune.weights.save import PEFT_PREFIX, TOKEN_ROWS, adapter_tensors
from minitune.weights.shards import Shards

# Options that are read below, or that say nothing which the saved tensors do not. Any other must be off.
UNDERSTOOD = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "trainable_token_indices", "ensure_weight_tying"),
    *("peft_type", "task_type", "bias", "init_lora_weights", "target_modules", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "base_model_name_or_path", "revision", "inference_mode"),
    *("auto_mapping", "peft_version", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
LORA_MATRIX = re.compile(r"(.*)\.lora_[AB]\.weight")


class Adapter:
    def __init__(self, name: str) -> None:
        self.files = ModelFiles(name, key="model.adapter", config="adapter_config.json")
        self.fields = fields = Fields(read_json(self.files.config), str(self.files.config))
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
        self.shards = Shards(self.files, ("adapter_model.safetensors", "adapter_model.bin"))
        # PEFT calls a weight `base_layer.weight` when it saves one that an adapter wraps.
        self.stored = {key.removeprefix(PEFT_PREFIX).replace(".base_layer", ""): key for key in self.shards.shard_of}

    def settings(self, asked: LoraConfig) -> LoraConfig:
        """`asked`, with the adapter's rank, alpha and targets. Whatever it holds in full is trained in full."""
        rank, alpha = self.fields.size("r"), self.fields.positive("lora_alpha", 8.0)
        if self.fields.get("use_rslora", bool, False):
            alpha *= rank**0.5  # it scales by alpha / sqrt(rank)
        targets = tuple(dict.fromkeys(match[1] for name in self.stored if (match := LORA_MATRIX.fullmatch(name))))
        whole = {name.rpartition(".")[0] for name in self.stored if not (".lora_" in name or TOKEN_ROWS in name)}

        patterns = () if asked.targets == "all" else asked.targets
        all_asked_for = all(matches(target, *patterns) for target in targets)
        same_targets = all_asked_for and all(any(matches(t, pattern) for t in targets) for pattern in patterns)
        for key, same in (("rank", asked.rank == rank), ("alpha", asked.alpha == alpha), ("targets", same_targets)):
            if not same and getattr(asked, key) != getattr(LoraConfig(), key):
                raise UserError(f"lora.{key} differs from that of model.adapter, which decides it. Remove lora.{key}.")
        return replace(asked, rank=rank, alpha=alpha, targets=targets, also_train=(*asked.also_train, *sorted(whole)))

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
                raise self._fault(
                    f"{key} has the shape {found}, and the model takes {list(places.get(name, [])) or 'none'}"
                )
        if missing := [name for name in places if LORA_MATRIX.fullmatch(name) and name not in self.stored]:
            raise self._fault(f"{missing[0]} is missing")

        if not model.spec.tied:
            return
        tied = [self._read(name) for name in (model.names.embedding_weight, HEAD) if name in self.stored]
        kept_tied = torch.equal(*tied) if len(tied) == 2 else self.fields.values.get("ensure_weight_tying")
        if tied and not kept_tied:
            raise self._fault(
                "modules_to_save parts the head from the embedding, and in this model they are one matrix"
            )

    @torch.no_grad()
    def load_into(self, model: Decoder) -> None:
        """The model must already have trained rows for this adapter's tokens, or train their whole matrix."""
        for name, tensor in adapter_tensors(model).items():
            if name in self.stored and not name.endswith(TOKEN_ROWS):
                tensor.copy_(self._read(name))
        for name, (matrix, trained) in model.token_matrices().items():
            if ids := self.token_ids(name):
                values = self._read(f"{name}{TOKEN_ROWS}").to(matrix.device)
                at = torch.tensor(ids, device=matrix.device)
                if trained is None:
                    matrix[at] = values.float()
                else:
                    trained.rows[torch.searchsorted(trained.ids, at)] = values.float()

    def _read(self, name: str) -> Tensor:
        tensor = self.shards.read(self.stored[name])
        if not tensor.isfinite().all():
            raise self._fault(f"{name} holds NaN or infinity")
        return tensor

    def _fault(self, problem: str) -> UserError:
        base = self.fields.values.get("base_model_name_or_path") or "another model"
        return UserError(
            f"{self.shards.origin}: {problem}. It was made for {base}: check model.name and model.adapter."
        )
