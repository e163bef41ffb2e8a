"""Qwen3-MoE: Qwen3's attention, with experts for its MLP. A softmax scores them, and each token gets the best few."""

from dataclasses import dataclass
from typing import Self

from torch import nn

from minitune.models.block import MLP
from minitune.models.families.llama import LlamaSpec
from minitune.models.families.routing import ExpertBlock, Routing, SoftmaxExperts
from minitune.models.fields import Fields
from minitune.ops.backend import Backend


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeSpec(LlamaSpec):
    """A Qwen3 in which some or all of the layers have experts."""

    routing: Routing
    expert_ffn: int
    expert_layers: tuple[int, ...]

    @classmethod
    def read(cls, fields: Fields) -> Self:
        head_dim = fields.size("head_dim", fields.size("hidden_size") // fields.size("num_attention_heads"))
        fields = fields.with_defaults(num_key_value_heads=4, max_position_embeddings=32768)
        layers = range(fields.size("num_hidden_layers"))
        dense_layers = fields.get("mlp_only_layers", list, [])
        step = fields.size("decoder_sparse_step", 1)
        return cls.read_with(
            fields.replacing(model_type="qwen3", head_dim=head_dim, max_window_layers=0),  # a window is in every layer
            routing=Routing.read(fields, normalize=fields.get("norm_topk_prob", bool, False)),
            expert_ffn=fields.size("moe_intermediate_size"),
            expert_layers=tuple(i for i in layers if i not in dense_layers and (i + 1) % step == 0),
        )

    def make_block(self, index: int, backend: Backend) -> nn.Module:
        if index not in self.expert_layers:
            return super().make_block(index, backend)
        experts = (self.make_expert(backend) for _ in range(self.routing.experts))
        closes = len(self.expert_layers) if index == self.expert_layers[-1] else 0
        mlp = SoftmaxExperts(self.hidden, self.routing, experts, closes, backend)
        return ExpertBlock(self, self.make_attention(index, backend), mlp, backend)

    def make_expert(self, backend: Backend) -> nn.Module:
        return MLP(self.hidden, self.expert_ffn, False, backend)

    @property
    def has_experts(self) -> bool:
        return bool(self.expert_layers)

    @property
    def balance_alpha(self) -> float:
        return self.routing.balance_alpha if self.expert_layers else 0.0
