"""A reward model: a decoder whose head gives one number. It is transformers' ...ForSequenceClassification."""

from dataclasses import replace
from typing import NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.errors import UserError
from minitune.models.decoder import Decoder
from minitune.models.fields import Fields
from minitune.models.spec import RewardHead, Spec
from minitune.ops.backend import Backend

ARCHITECTURE = "ForSequenceClassification"
SCORE = "score.weight"
WRITES_NO_TEXT = (
    "this is a reward model, which scores answers and writes none. "
    "Name it in grpo.rewards or eval.metrics, or train it further with train.objective=reward."
)


class RewardModel(Decoder):
    """Its spec says that it is tied, so it has no matrix for logits."""

    def __init__(self, spec: Spec, dtype: torch.dtype, backend: Backend) -> None:
        super().__init__(spec, dtype, backend)
        self.score = nn.Linear(spec.hidden, 1, bias=False, device="meta")

    def rewards(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens]. In fp32, since a loss takes the difference of two."""
        return F.linear(hidden.float(), self.score.weight.float())[:, 0]

    def logits(self, hidden: Tensor) -> NoReturn:
        raise UserError(WRITES_NO_TEXT)

    def token_losses(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> NoReturn:
        raise UserError(WRITES_NO_TEXT)


def with_reward_head(spec: Spec, config: Fields, is_stored: bool) -> Spec:
    """`config` is the whole of config.json."""
    n_outputs = len(config.get("id2label", dict, {})) or config.size("num_labels", 2)
    if is_stored and n_outputs != 1:
        raise UserError(
            f"{config.where}: this is a classifier with {n_outputs} outputs, and a reward model has one. "
            "Choose another model."
        )
    pad_token = (config.section("text_config") if spec.multimodal else config).values.get("pad_token_id")
    return replace(spec, tied=True, reward_head=RewardHead(is_stored, pad_token))
