"""The text models of Qwen3-VL: Qwen3, dense or with experts. All that they do for images is in ../vision/."""

from dataclasses import dataclass
from typing import Self

from torch import nn

from minitune.layers.gate_up_mlp import GateUpMLP
from minitune.models.families.llama import LlamaSpec
from minitune.models.families.qwen3_moe import Qwen3MoeSpec
from minitune.models.fields import Fields
from minitune.ops.backend import Backend

DEFAULTS = {"rope_theta": 500000.0, "max_position_embeddings": 128000}


@dataclass(frozen=True, kw_only=True)
class Qwen3VLSpec(LlamaSpec):
    """The dense ones."""

    @classmethod
    def read(cls, fields: Fields) -> Self:
        return super().read(fields.with_defaults(**DEFAULTS).replacing(model_type="qwen3", use_sliding_window=False))


@dataclass(frozen=True, kw_only=True)
class Qwen3VLMoeSpec(Qwen3MoeSpec):
    """Its files have a layer's experts in two tensors, as gpt-oss's have."""

    joins_gate_and_up = True
    stacks_inputs_first = True

    @classmethod
    def read(cls, fields: Fields) -> Self:
        return super().read(fields.with_defaults(**DEFAULTS).replacing(norm_topk_prob=True, use_sliding_window=False))

    def make_expert(self, backend: Backend) -> nn.Module:
        return GateUpMLP(self.hidden, self.expert_ffn, False, backend)
