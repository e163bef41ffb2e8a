"""gpt-oss: experts in every layer, and attention with sinks, whose window is off and on in turn.

Everything has a bias. An expert's gate and up alternate column by column, and both are clamped:

    down((clamp(up) + 1) * gate * sigmoid(1.702 gate))

The experts are released in MXFP4 (minitune/ops/mxfp4.py), and stay so unless they are trained in full.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minitune.layers.gate_up_mlp import GateUpMLP
from minitune.layers.linear import project
from minitune.models.block import Attention
from minitune.models.context import Context
from minitune.models.families.llama import LlamaSpec, read_layer_windows
from minitune.models.families.routing import ExpertBlock, Routing, SoftmaxExperts
from minitune.models.fields import Fields
from minitune.models.rotary import rope_key
from minitune.ops.attention import attention
from minitune.ops.backend import BF16_SCORES, FLASH, Backend

USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


@dataclass(frozen=True)
class ClampedSwiGLU:
    """The experts' activation. With a `slope` of 1.702, gate * sigmoid(slope gate) is close to GELU."""

    slope: float
    limit: float

    def __call__(self, gate_up: Tensor, backend: Backend) -> Tensor:
        if backend.plain:
            return self._plain(gate_up)
        # Autograd would keep five tensors as wide as the result. This keeps only its input.
        return checkpoint(self._plain, gate_up, use_reentrant=False, preserve_rng_state=False)

    def _plain(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.unflatten(1, (-1, 2)).unbind(dim=2)
        gate = gate.clamp(max=self.limit)
        up = up.clamp(-self.limit, self.limit)
        return (up + 1) * (gate * torch.sigmoid(self.slope * gate))


@dataclass(frozen=True, kw_only=True)
class GptOssSpec(LlamaSpec):
    """gpt-oss-20b or -120b. `ffn` is one expert's."""

    has_sinks = True
    joins_gate_and_up = True
    stacks_inputs_first = True
    routing: Routing
    activation: ClampedSwiGLU

    @classmethod
    def read(cls, fields: Fields) -> Self:
        fields = fields.with_defaults(
            head_dim=64,
            num_key_value_heads=8,
            attention_bias=True,
            rms_norm_eps=1e-5,
            sliding_window=128,
            rope_theta=150000.0,
            max_position_embeddings=131072,
            num_experts_per_tok=4,
        )
        if fields.values.get(rope_key(fields)) is None:
            fields = fields.replacing(rope_parameters=USUAL_ROPE)
        activation = ClampedSwiGLU(fields.positive("swiglu_alpha", 1.702), fields.positive("swiglu_limit", 7.0))
        spec = cls.read_with(fields, routing=Routing.read(fields), activation=activation)
        return replace(spec, windows=read_layer_windows(fields, [i % 2 == 0 for i in range(spec.layers)]))

    def make_block(self, index: int, backend: Backend) -> nn.Module:
        experts = (
            GateUpMLP(self.hidden, self.ffn, True, backend, self.activation) for _ in range(self.routing.experts)
        )
        closes = self.layers if index == self.layers - 1 else 0
        mlp = SoftmaxExperts(self.hidden, self.routing, experts, closes, backend, router="router", bias=True)
        return ExpertBlock(self, SinkAttention(self, self.windows[index], backend), mlp, backend)

    @property
    def unused_paths(self) -> set[str]:
        return {"swiglu", FLASH, BF16_SCORES}

    @property
    def has_experts(self) -> bool:
        return True

    @property
    def balance_alpha(self) -> float:
        return self.routing.balance_alpha


class SinkAttention(Attention):
    """Grouped-query attention with a sink for each head."""

    def __init__(self, spec: GptOssSpec, window: int | None, backend: Backend) -> None:
        super().__init__(spec, backend, spec.qkv_bias, spec.output_bias, window=window)
        self.sinks = nn.Parameter(torch.empty(spec.heads))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        projected = project(x, [self.q_proj, self.k_proj, self.v_proj])
        q, k, v = (y.unflatten(1, (-1, self.head_dim)) for y in projected)
        q, k = self.add_positions(q, k, context)
        k, v = context.update_kv_cache(self, k, v)

        heads = attention(q, k, v, context.segments, self.score_scale(), self.backend, self.window, sinks=self.sinks)
        (output,) = project(heads.flatten(1), [self.o_proj])
        return output
