"""Qwen3.5 and 3.6. Three layers in four have no attention. They have a state of fixed size instead: a gated DeltaNet.

    linear_attention    q, k, v = silu(convolution(in_qkv(n)))
                        out(rmsnorm(delta_rule(q, k, v)) * silu(in_z(n)))        see minitune/ops/delta_rule.py
    full_attention      o(attention(q, k, v) * sigmoid(gate))                    RoPE turns a quarter of each head

The larger models have experts in every layer, and a shared one with a gate of its own. All norms but the DeltaNet's
scale by 1 + weight. For images, RoPE has three kinds of position. For text the three are equal, and it is plain RoPE.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.batch import Segments
from minitune.layers.experts import RouterLinear
from minitune.layers.gate_up_mlp import GateUpMLP
from minitune.layers.linear import Linear, project
from minitune.layers.norm import OffsetRMSNorm, norm_heads
from minitune.models.block import MLP
from minitune.models.context import BlockOutput, Cache, Context
from minitune.models.families.llama import FULL, LlamaSpec
from minitune.models.families.routing import Routing, SoftmaxExperts
from minitune.models.fields import Fields
from minitune.models.rotary import Rotary
from minitune.ops.attention import attention
from minitune.ops.backend import Backend
from minitune.ops.convolution import causal_convolution, convolve
from minitune.ops.delta_rule import delta_step, gated_delta_rule
from minitune.ops.rmsnorm import RMSNorm, add_and_norm, rmsnorm
from minitune.ops.rope import partial_rope
from minitune.ops.swiglu import swiglu
from minitune.ops.token_tree import TokenTree

LINEAR = "linear_attention"
LENGTH_EPS = 1e-6  # under the root, where q and k are brought to a length of 1


@dataclass(frozen=True)
class DeltaSpec:
    """The sizes of a gated DeltaNet."""

    key_heads: int = 16
    heads: int = 32  # of the values
    key_dim: int = 128
    value_dim: int = 128
    taps: int = 4  # of the convolution

    @classmethod
    def read(cls, fields: Fields) -> Self:
        sizes = cls(
            key_heads=fields.size("linear_num_key_heads", cls.key_heads),
            heads=fields.size("linear_num_value_heads", cls.heads),
            key_dim=fields.size("linear_key_head_dim", cls.key_dim),
            value_dim=fields.size("linear_value_head_dim", cls.value_dim),
            taps=fields.size("linear_conv_kernel_dim", cls.taps),
        )
        if sizes.heads % sizes.key_heads:
            raise fields.refuse("linear_num_key_heads", f"a divisor of the {sizes.heads} value heads")
        return sizes


@dataclass(frozen=True, kw_only=True)
class Qwen35Spec(LlamaSpec):
    """A model that mixes gated DeltaNets with gated attention, and whose MLPs may be experts."""

    joins_gate_and_up = True
    delta: DeltaSpec = DeltaSpec()
    layer_types: tuple[str, ...] = ()
    routing: Routing | None = None  # if there are experts, `ffn` is the shared one's
    expert_ffn: int = 0

    @classmethod
    def read(cls, fields: Fields) -> Self:
        fields.require("attn_output_gate", True)
        fields.require("mlp_only_layers", [])
        fields = fields.with_defaults(head_dim=256, max_position_embeddings=32768)
        has_experts = fields.get("model_type", str) == "qwen3_5_moe_text"
        if has_experts:
            fields = fields.replacing(intermediate_size=fields.size("shared_expert_intermediate_size"))
        spec = super().read(fields.replacing(model_type="qwen3", use_sliding_window=False))

        interval = fields.size("full_attention_interval", 4)
        usual_types = [LINEAR if (i + 1) % interval else FULL for i in range(spec.layers)]
        layer_types = tuple(fields.per_layer("layer_types", usual_types, LINEAR, FULL))
        spec = replace(spec, delta=DeltaSpec.read(fields), layer_types=layer_types)
        if has_experts:
            spec = replace(spec, routing=Routing.read(fields), expert_ffn=fields.size("moe_intermediate_size"))
        return spec

    @classmethod
    def read_rotary(cls, fields: Fields, head_dim: int) -> Rotary:
        return Rotary.read_partial(fields, head_dim, usual_share=0.25)

    def make_block(self, index: int, backend: Backend) -> nn.Module:
        return HybridBlock(self, index, backend)

    def make_mlp(self, index: int, backend: Backend) -> nn.Module:
        if self.routing is None:
            return super().make_mlp(index, backend)
        return ExpertsWithShared(self, self.routing, self.layers if index == self.layers - 1 else 0, backend)

    def make_final_norm(self, backend: Backend) -> nn.Module:
        return OffsetRMSNorm(self.hidden, self.norm_eps, backend)

    def prepare(self, context: Context, x: Tensor, trunk: nn.Module) -> Context:
        segments = context.segments
        if context.kv_cache is not None:
            if context.kv_cache.is_decoding:
                return context
            segments = Segments.of(segments.query_lengths)  # what comes before each is in the cache, and not in x
        return replace(context, shared={"tree": TokenTree(segments, self.delta.taps, x.device)})

    @property
    def state_shape(self) -> tuple[int, int] | None:
        return self.delta.key_dim, self.delta.value_dim

    @property
    def attention_layers(self) -> int:
        return self.layer_types.count(FULL)

    @property
    def has_experts(self) -> bool:
        return self.routing is not None

    @property
    def balance_alpha(self) -> float:
        return self.routing.balance_alpha if self.routing else 0.0


class HybridBlock(nn.Module):
    """The standard block, in which tokens meet in a DeltaNet or in attention."""

    def __init__(self, spec: Qwen35Spec, index: int, backend: Backend) -> None:
        super().__init__()
        self.is_linear = spec.layer_types[index] == LINEAR
        self.input_layernorm = OffsetRMSNorm(spec.hidden, spec.norm_eps, backend)
        if self.is_linear:
            self.linear_attn = GatedDeltaNet(spec, backend)
        else:
            self.self_attn = GatedAttention(spec, backend)
        self.post_attention_layernorm = OffsetRMSNorm(spec.hidden, spec.norm_eps, backend)
        self.mlp = spec.make_mlp(index, backend)

    def forward(self, x: Tensor, context: Context) -> BlockOutput:
        mixer = self.linear_attn if self.is_linear else self.self_attn
        update = mixer(self.input_layernorm(x), context)
        x, normed = add_and_norm(context.query_rows(x), update, self.post_attention_layernorm)
        del update
        if isinstance(self.mlp, ExpertsWithShared):
            y, *rest = self.mlp(normed, context)
            return BlockOutput(x + y, *rest)
        return BlockOutput(x + context.chunked(self.mlp, normed))


class GatedDeltaNet(nn.Module):
    """A short convolution, the gated delta rule, and a gate on what that reads."""

    def __init__(self, spec: Qwen35Spec, backend: Backend) -> None:
        super().__init__()
        sizes = self.sizes = spec.delta
        self.backend = backend
        key_width = sizes.key_heads * sizes.key_dim
        value_width = sizes.heads * sizes.value_dim
        self.widths = [key_width, key_width, value_width]
        channels = sum(self.widths)
        self.in_proj_qkv = Linear(spec.hidden, channels, False, backend)
        self.in_proj_z = Linear(spec.hidden, value_width, False, backend)
        self.in_proj_b = Linear(spec.hidden, sizes.heads, False, backend)
        self.in_proj_a = Linear(spec.hidden, sizes.heads, False, backend)
        self.conv1d = nn.Conv1d(channels, channels, sizes.taps, groups=channels, bias=False)  # only for its weight
        self.A_log = nn.Parameter(torch.empty(sizes.heads))
        self.dt_bias = nn.Parameter(torch.empty(sizes.heads))
        self.norm = RMSNorm(sizes.value_dim, spec.norm_eps, backend)
        self.out_proj = Linear(value_width, spec.hidden, False, backend)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        qkv, z, b, a = project(x, [self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a])
        beta = b.float().sigmoid()  # how much each token writes,
        g = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)  # and the log of how much it keeps

        if context.kv_cache is None:
            tree = context.shared["tree"]
            q, k, v = self._heads(causal_convolution(qkv, self.conv1d.weight, tree, self.backend))
            read, _ = gated_delta_rule(q, k, v, g, beta, tree, self.backend)
        else:
            read = self._go_on(qkv, g, beta, context, context.kv_cache)

        normed = norm_heads(context.query_rows(read), self.norm).flatten(1)
        (output,) = project(swiglu(context.query_rows(z), normed, self.backend), [self.out_proj])
        return output

    def _go_on(self, qkv: Tensor, g: Tensor, beta: Tensor, context: Context, cache: Cache) -> Tensor:
        """While generating, all that is kept of a sequence is the convolution's last inputs, and the state."""
        sizes = self.sizes
        inputs = cache.read_state(self, "inputs", (sizes.taps, qkv.shape[1]), qkv.dtype)
        states = cache.read_state(self, "states", (sizes.heads, sizes.key_dim, sizes.value_dim), torch.float32)
        if cache.is_decoding:
            inputs = torch.cat([inputs[:, 1:], qkv[:, None]], dim=1)
            read, states = delta_step(states, *self._heads(convolve(inputs, self.conv1d.weight)), g, beta)
        else:
            pairs = zip(inputs, qkv.split(context.batch.segments.query_lengths), strict=True)
            texts = [torch.cat([earlier[1:], new]) for earlier, new in pairs]
            convolved = torch.cat([convolve(text.unfold(0, sizes.taps, 1).mT, self.conv1d.weight) for text in texts])
            inputs = torch.stack([text[-sizes.taps :] for text in texts])
            tree = context.shared["tree"]
            read, states = gated_delta_rule(*self._heads(convolved), g, beta, tree, self.backend, states)
        cache.write_state(self, "inputs", inputs)
        cache.write_state(self, "states", states)
        return read

    def _heads(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, each [tokens, heads, width]. A key has a length of 1, and a query of 1 / sqrt(width)."""
        q, k, v = F.silu(convolved).split(self.widths, dim=1)
        width = self.sizes.key_dim
        return self._to_length(q, width**-0.5), self._to_length(k, 1.0), v.unflatten(1, (self.sizes.heads, -1))

    def _to_length(self, x: Tensor, length: float) -> Tensor:
        """RMSNorm gives a head the length sqrt(width), times its weight."""
        width = self.sizes.key_dim
        weight = torch.full((width,), length / width**0.5, device=x.device)
        return rmsnorm(x.reshape(-1, width), weight, LENGTH_EPS / width, self.backend).view(len(x), -1, width)


class GatedAttention(nn.Module):
    """Qwen3's attention, with a gate on each head's output. `q_proj` gives each head's query, and then its gate."""

    def __init__(self, spec: Qwen35Spec, backend: Backend) -> None:
        super().__init__()
        self.head_dim = spec.head_dim
        self.backend = backend
        query_width = spec.heads * spec.head_dim
        key_width = spec.kv_heads * spec.head_dim
        self.q_proj = Linear(spec.hidden, 2 * query_width, spec.qkv_bias, backend)
        self.k_proj = Linear(spec.hidden, key_width, spec.qkv_bias, backend)
        self.v_proj = Linear(spec.hidden, key_width, spec.qkv_bias, backend)
        self.o_proj = Linear(query_width, spec.hidden, spec.output_bias, backend)
        self.q_norm = OffsetRMSNorm(spec.head_dim, spec.norm_eps, backend)
        self.k_norm = OffsetRMSNorm(spec.head_dim, spec.norm_eps, backend)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        projected = project(x, [self.q_proj, self.k_proj, self.v_proj])
        q_and_gate, k, v = (y.unflatten(1, (-1, self.head_dim)) for y in projected)
        q, gate = q_and_gate.unflatten(1, (-1, 2)).unbind(dim=2)

        cos, sin = context.angles
        q = partial_rope(norm_heads(q, self.q_norm), cos, sin, self.backend)
        k = partial_rope(norm_heads(k, self.k_norm), cos, sin, self.backend)
        k, v = context.update_kv_cache(self, k, v)

        heads = attention(q, k, v, context.segments, self.head_dim**-0.5, self.backend)
        gated = heads * context.query_rows(gate).sigmoid()
        (output,) = project(gated.flatten(1), [self.o_proj])
        return output


class ExpertsWithShared(SoftmaxExperts):
    """Routed experts, and one that every token gets as much of as its gate lets through."""

    def __init__(self, spec: Qwen35Spec, routing: Routing, closes: int, backend: Backend) -> None:
        experts = (GateUpMLP(spec.hidden, spec.expert_ffn, False, backend) for _ in range(routing.experts))
        super().__init__(spec.hidden, routing, experts, closes, backend)
        self.shared_expert = MLP(spec.hidden, spec.ffn, False, backend)
        self.shared_expert_gate = RouterLinear(spec.hidden, 1, False, backend)

    def forward(self, x: Tensor, context: Context) -> BlockOutput:
        routed = super().forward(x, context)
        shared = self.shared_expert(x) * self.shared_expert_gate(x).sigmoid().to(x.dtype)
        return routed._replace(hidden=routed.hidden + shared)
