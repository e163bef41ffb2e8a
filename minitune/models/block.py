"""The transformer block of Llama, which most families share: attention, then an MLP, each added to the residual.

    x = x + o(attention(rope(q(n)), rope(k(n)), v(n)))        n = rmsnorm(x)
    x = x + down(silu(gate(n)) * up(n))                       n = rmsnorm(x)

x is [tokens, hidden]. Attention is the only place where tokens meet: all the rest treats each one alone.
Every attribute has the name that it has in Hugging Face checkpoints.

The `context` has the batch's segments and RoPE's angles.
"""

from torch import Tensor, nn

from minitune.layers.linear import Linear, project
from minitune.layers.norm import norm_heads
from minitune.models.context import Context
from minitune.models.spec import Spec
from minitune.ops.attention import attention
from minitune.ops.backend import Backend
from minitune.ops.edits import reference
from minitune.ops.rmsnorm import RMSNorm, add_and_norm
from minitune.ops.rope import rope
from minitune.ops.swiglu import swiglu


class Block(nn.Module):
    """One layer of the model. A family chooses its attention and its MLP."""

    def __init__(self, spec: Spec, self_attn: nn.Module, mlp: nn.Module, backend: Backend) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(spec.hidden, spec.norm_eps, backend)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(spec.hidden, spec.norm_eps, backend)
        self.mlp = mlp

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x, normed = add_and_norm(x, None, self.input_layernorm)  # nothing to add yet: x, and its norm
        update = self.self_attn(normed, context)
        x = context.query_rows(x)  # in the last block, attention gives only the tokens that a loss reads
        x, normed = add_and_norm(x, update, self.post_attention_layernorm)  # x + update, and its norm
        del update  # or a long example's would stay in memory while the MLP runs
        return x + context.chunked(self.mlp, normed)  # self.mlp(normed)


class Attention(nn.Module):
    """Grouped-query attention: there are fewer key and value heads than query heads, and each serves a group."""

    def __init__(
        self,
        spec: Spec,
        backend: Backend,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        window: int | None = None,
    ) -> None:
        super().__init__()
        self.head_dim = spec.head_dim
        self.window = window
        self.backend = backend
        query_width = spec.heads * spec.head_dim
        key_width = spec.kv_heads * spec.head_dim
        self.q_proj = Linear(spec.hidden, query_width, qkv_bias, backend)
        self.k_proj = Linear(spec.hidden, key_width, qkv_bias, backend)
        self.v_proj = Linear(spec.hidden, key_width, qkv_bias, backend)
        self.o_proj = Linear(query_width, spec.hidden, output_bias, backend)
        self.q_norm = RMSNorm(spec.head_dim, spec.norm_eps, backend) if qk_norm else None
        self.k_norm = RMSNorm(spec.head_dim, spec.norm_eps, backend) if qk_norm else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        projected = project(x, [self.q_proj, self.k_proj, self.v_proj])  # [q_proj(x), k_proj(x), v_proj(x)]
        q, k, v = (y.unflatten(1, (-1, self.head_dim)) for y in projected)  # [tokens, heads, head_dim]
        if self.q_norm and self.k_norm:
            q = norm_heads(q, self.q_norm)
            k = norm_heads(k, self.k_norm)

        q, k = self.add_positions(q, k, context)
        k, v = context.update_kv_cache(self, k, v)  # only while generating

        heads = attention(q, k, v, context.segments, self.score_scale(), self.backend, self.window)
        if context.images:
            heads = context.images.attend_both_ways(heads, q, k, v, context.segments, self.score_scale(), self.window)
        (output,) = project(heads.flatten(1), [self.o_proj])
        return output

    def score_scale(self) -> float:
        return float(self.head_dim**-0.5)

    def add_positions(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        cos, sin = context.angles
        return rope(q, cos, sin, self.backend), rope(k, cos, sin, self.backend)


class MLP(nn.Module):
    """The gated MLP: it widens each hidden state to `ffn`, applies SwiGLU, and narrows it again."""

    def __init__(self, hidden: int, ffn: int, bias: bool, backend: Backend) -> None:
        super().__init__()
        self.backend = backend
        self.gate_proj = Linear(hidden, ffn, bias, backend)
        self.up_proj = Linear(hidden, ffn, bias, backend)
        self.down_proj = Linear(ffn, hidden, bias, backend)

    @reference("mlp", checksum="ae8c77ae")
    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, [self.gate_proj, self.up_proj])  # [tokens, ffn]
        (output,) = project(self.activate(gate, up), [self.down_proj])
        return output

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return swiglu(gate, up, self.backend)
