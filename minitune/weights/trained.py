"""What training has learned, on the disk: an adapter's tensors, or a stopped run's. Both are loaded here."""

from dataclasses import dataclass

import torch
from torch import Tensor

from minitune.errors import UserError
from minitune.models.decoder import Decoder
from minitune.weights.shards import Shards


@dataclass(frozen=True)
class TrainedTensors:
    """Stored tensors, under the names of our parameters."""

    shards: Shards
    keys: dict[str, str]  # our name -> the stored one
    token_ids: dict[str, list[int]]  # the tokens whose rows are stored for `embedding_rows` and for `head_rows`

    def read(self, name: str) -> Tensor:
        tensor = self.shards.read(self.keys[name])
        if not tensor.isfinite().all():
            raise UserError(f"{self.shards.origin}: {self.keys[name]} holds NaN or infinity. Train it again.")
        return tensor

    @property
    def are_only_adapters(self) -> bool:
        return all(".lora." in name or name.endswith("_rows.rows") for name in self.keys)

    @torch.no_grad()
    def load_into(self, model: Decoder) -> None:
        """The model must already have `TokenRows` for these tokens, or train their whole matrix."""
        tensors = model.state_dict(keep_vars=True)
        for name in self.keys:
            if name.removesuffix(".rows") not in self.token_ids:
                stored = self.read(name)
                is_token_matrix = name in (model.names.embedding_weight, "lm_head.weight")  # new tokens may follow
                place = tensors[name][: len(stored)] if is_token_matrix else tensors[name]
                place.copy_(stored)

        for attribute, token_ids in self.token_ids.items():
            matrix = model.head if attribute == "head_rows" else model.embedding.weight
            ids = torch.tensor(token_ids, device=matrix.device)
            rows = self.read(f"{attribute}.rows").to(matrix.device).float()
            token_rows = getattr(model, attribute)
            if token_rows is None:
                matrix[ids] = rows
            else:
                token_rows.rows[torch.searchsorted(token_rows.ids, ids)] = rows
