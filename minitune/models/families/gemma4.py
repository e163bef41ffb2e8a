"""Gemma 4: Gemma 3's block (gemma3.py), with plain norms and unscaled scores. Its logits are soft-capped.

full layers     have heads of 512, of which RoPE turns a quarter. In the 26B and 31B, v comes from k's matrix.
26B-A4B         has experts beside each dense MLP
E2B and E4B     the last layers have no keys or values of their own: they read those of an earlier layer.
                And each layer has a small embedding of each token, which it adds after its MLP.
"""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.errors import UserError
from minitune.layers.experts import RoutedExperts, RouterLinear
from minitune.layers.gate_up_mlp import GateUpMLP
from minitune.layers.linear import Linear, project
from minitune.layers.norm import norm_heads
from minitune.models.context import BlockOutput, Context
from minitune.models.families.gemma3 import GeluMLP, GemmaSpec, angles_for, geglu, rope_of, rounded
from minitune.models.families.llama import FULL
from minitune.models.families.routing import Routing
from minitune.models.fields import Fields
from minitune.models.rotary import Rotary
from minitune.ops.attention import attention
from minitune.ops.backend import Backend
from minitune.ops.rmsnorm import RMSNorm, rmsnorm
from minitune.ops.rope import rope

USUAL_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


@dataclass(frozen=True, kw_only=True)
class ProportionalRotary(Rotary):
    """RoPE with the frequencies of the whole head, of which all but the fastest are zero."""

    turning_pairs: int

    def frequencies(self, device: torch.device) -> Tensor:
        turns = torch.arange(self.width // 2, device=device) < self.turning_pairs
        return super().frequencies(device) * turns


class Heads(NamedTuple):
    """Of the keys and values in one type of layer."""

    number: int
    width: int


@dataclass(frozen=True, kw_only=True)
class Gemma4Spec(GemmaSpec):
    """Any Gemma 4. `kv_heads` and `head_dim` are those of the layers with a window."""

    joins_gate_and_up = True
    full_heads: tuple[int, int] = (0, 0)  # their `Heads`
    values_are_keys: bool = False  # in the full layers
    first_borrower: int = 0  # this layer and those after it read an earlier one's keys and values
    borrower_ffn: int = 0
    per_layer_width: int = 0  # of each layer's own embedding, or 0
    per_layer_vocab: int = 0
    pad_token: int = 0  # what is looked up there for an image
    routing: Routing | None = None
    expert_ffn: int = 0

    @classmethod
    def read(cls, fields: Fields) -> Self:
        if fields.get("model_type", str) == "gemma4_unified_text":  # the 12B
            fields = fields.with_defaults(sliding_window=1024).replacing(hidden_size_per_layer_input=0)
        fields = fields.with_defaults(vocab_size=262144, sliding_window=512, hidden_size_per_layer_input=256)
        spec = super().read(fields)
        spec = replace(spec, windows=(*spec.windows[:-1], None))  # the last layer is full, whatever the config says

        first_borrower = spec.layers - fields.count("num_kv_shared_layers")
        if first_borrower < 1 or set(spec.windows[:first_borrower]) != set(spec.windows):
            raise fields.refuse("num_kv_shared_layers", "a layer of each type before those that share")
        full_heads = _read_full_heads(fields, spec)
        spec = replace(
            spec,
            full_heads=full_heads,
            full_rotary=_read_full_rotary(fields, full_heads.width),
            values_are_keys=fields.get("attention_k_eq_v", bool, False),
            first_borrower=first_borrower,
            borrower_ffn=2 * spec.ffn if fields.get("use_double_wide_mlp", bool, False) else spec.ffn,
            per_layer_width=fields.count("hidden_size_per_layer_input"),
            per_layer_vocab=fields.size("vocab_size_per_layer_input", 262144),
            pad_token=fields.get("pad_token_id", int, 0),
        )
        if spec.per_layer_width and spec.per_layer_vocab < spec.vocab:
            raise fields.refuse("vocab_size_per_layer_input", f"a row for each of the {spec.vocab:,} tokens")
        if fields.get("enable_moe_block", bool, False):
            routing = Routing.read(fields.replacing(output_router_logits=False), "top_k_experts")
            spec = replace(spec, routing=routing, expert_ffn=fields.size("moe_intermediate_size"))
        return spec

    def make_block(self, index: int, backend: Backend) -> nn.Module:
        return Gemma4Block(self, index, backend)

    def make_other_modules(self, backend: Backend) -> dict[str, nn.Module]:
        if not self.per_layer_width:
            return {}
        if self.vocab + self.extra_tokens > self.per_layer_vocab:
            raise UserError(
                "model.add_tokens: this Gemma has an embedding of each token in every layer, and minitune cannot grow "
                "those. Use the tokenizer's spare tokens, such as <unused0>, and name them in model.add_tokens."
            )
        width = self.layers * self.per_layer_width
        table = torch.empty(self.per_layer_vocab, width)
        return {
            "embed_tokens_per_layer": nn.Embedding(self.per_layer_vocab, width, self.pad_token, _weight=table),
            "per_layer_model_projection": Linear(self.hidden, width, False, backend),
            "per_layer_projection_norm": RMSNorm(self.per_layer_width, self.norm_eps, backend),
        }

    def prepare(self, context: Context, x: Tensor, trunk: nn.Module) -> Context:
        context = super().prepare(context, x, trunk)
        if not self.per_layer_width:
            return context
        # Each layer's input is half looked up, and half made from the ordinary embedding.
        shape = (len(x), self.layers, self.per_layer_width)
        parts: dict[str, Any] = dict(trunk.named_children())
        tokens = context.batch.tokens
        if context.images:
            tokens = tokens.index_fill(0, context.images.rows, self.pad_token)
        looked_up = parts["embed_tokens_per_layer"](tokens).to(x.dtype).view(shape)
        (projected,) = project(x, [parts["per_layer_model_projection"]])
        normed = norm_heads((projected * self.hidden**-0.5).view(shape), parts["per_layer_projection_norm"])
        inputs = (looked_up * rounded(self.per_layer_width**0.5, x.dtype) + normed) * 2**-0.5
        return replace(context, shared={**context.shared, "layer inputs": inputs.unbind(dim=1)})

    def lends(self, index: int) -> bool:
        """Whether later layers read this one's keys and values: it is the last of its type that has its own."""
        owners = [i for i in range(self.first_borrower) if self.windows[i] == self.windows[index]]
        return index == owners[-1] and self.windows[index] in self.windows[self.first_borrower :]

    @property
    def has_experts(self) -> bool:
        return self.routing is not None

    def is_carried(self, name: str) -> bool:
        """The files have keys and values for the layers that borrow theirs."""
        unused = re.match(r"model\.layers\.([0-9]+)\.self_attn\.[kv]_(proj|norm)\.", name)
        return bool(unused and self.first_borrower <= int(unused[1]) < self.layers)


def _read_full_heads(fields: Fields, spec: GemmaSpec) -> Heads:
    """The released configs have `global_` keys. One that transformers has saved lists each layer that differs."""
    usual = Heads(spec.kv_heads, spec.head_dim)
    if "per_layer_config" not in fields.values:
        has_own_count = fields.get("attention_k_eq_v", bool, False)
        count = fields.size("num_global_key_value_heads", usual.number) if has_own_count else usual.number
        heads, key = Heads(count, fields.size("global_head_dim", 512)), "num_global_key_value_heads"
    else:
        listed = fields.section("per_layer_config")
        by_index = {index.lstrip("0") or "0": listed.section(index) for index in listed.values}
        layers = [by_index.get(str(i), Fields({}, listed.where)) for i in range(spec.layers)]
        found = [Heads(x.size("num_key_value_heads", usual.number), x.size("head_dim", usual.width)) for x in layers]
        heads, key = found[-1], "per_layer_config"
        sets_others = any(layer.values.keys() - {"num_key_value_heads", "head_dim"} for layer in layers)
        if sets_others or found != [usual if window else heads for window in spec.windows]:
            raise fields.refuse(key, "only one head_dim and num_key_value_heads, for all the full layers")
    if spec.heads % heads.number:
        raise fields.refuse(key, f"a number of key heads that divides the {spec.heads} attention heads")
    return heads


def _read_full_rotary(fields: Fields, width: int) -> Rotary:
    fields = rope_of(fields, FULL)
    rope = fields.section("rope_parameters")
    if not rope.values:
        rope = rope.replacing(**USUAL_FULL_ROPE)
    if rope.values.get("rope_type") != "proportional":
        return Rotary.read(fields, width)
    pairs = int(rope.positive("partial_rotary_factor", 1.0) * width // 2)
    return ProportionalRotary(
        width, rope.positive("rope_theta"), factor=rope.positive("factor", 1.0), turning_pairs=pairs
    )


class Gemma4Block(nn.Module):
    """One layer, with whichever of the parts above its model has."""

    layer_scalar: Tensor

    def __init__(self, spec: Gemma4Spec, index: int, backend: Backend) -> None:
        super().__init__()
        self.spec = spec
        self.index = index
        norm = partial(RMSNorm, spec.hidden, spec.norm_eps, backend)
        self.input_layernorm = norm()
        self.self_attn = Gemma4Attention(spec, index, backend)
        self.post_attention_layernorm = norm()
        self.pre_feedforward_layernorm = norm()
        self.mlp = GeluMLP(spec.hidden, spec.ffn if index < spec.first_borrower else spec.borrower_ffn, False, backend)
        self.post_feedforward_layernorm = norm()
        self.register_buffer("layer_scalar", torch.empty(1))
        if spec.routing:
            self.router = Router(spec, spec.routing, backend)
            expert = partial(GateUpMLP, spec.hidden, spec.expert_ffn, False, backend, geglu_of_halves)
            self.experts = RoutedExperts(expert() for _ in range(spec.routing.experts))
            self.post_feedforward_layernorm_1 = norm()
            self.pre_feedforward_layernorm_2 = norm()
            self.post_feedforward_layernorm_2 = norm()
        if spec.per_layer_width:
            self.per_layer_input_gate = Linear(spec.hidden, spec.per_layer_width, False, backend)
            self.per_layer_projection = Linear(spec.per_layer_width, spec.hidden, False, backend)
            self.post_per_layer_input_norm = norm()

    def forward(self, x: Tensor, context: Context) -> BlockOutput:
        attended, lent = self.self_attn(self.input_layernorm(x), context)
        x = context.query_rows(x) + self.post_attention_layernorm(attended)

        y = context.chunked(self.mlp, self.pre_feedforward_layernorm(x))
        if self.spec.routing:
            y = self.post_feedforward_layernorm_1(y) + self._experts(x, context)
        x = x + self.post_feedforward_layernorm(y)

        if self.spec.per_layer_width:
            (gate,) = project(x, [self.per_layer_input_gate])
            own_input = context.query_rows(context.shared["layer inputs"][self.index])
            (y,) = project(geglu(gate, own_input), [self.per_layer_projection])
            x = x + self.post_per_layer_input_norm(y)
        return BlockOutput(x * self.layer_scalar.to(x.dtype), shared=lent)

    def _experts(self, x: Tensor, context: Context) -> Tensor:
        chosen, weights = self.router(x)
        y = self.experts(self.pre_feedforward_layernorm_2(x), chosen, weights, context.group_sizes.setdefault(self, []))
        return self.post_feedforward_layernorm_2(y)


class Gemma4Attention(nn.Module):
    """Attention with normalised q, k and v. It returns its output, and the keys and values that it lends."""

    def __init__(self, spec: Gemma4Spec, index: int, backend: Backend) -> None:
        super().__init__()
        self.window = spec.windows[index]
        self.borrows = index >= spec.first_borrower
        self.lends = spec.lends(index)
        self.eps = spec.norm_eps
        self.backend = backend
        kv_heads, self.head_dim = (spec.kv_heads, spec.head_dim) if self.window else spec.full_heads
        self.q_proj = Linear(spec.hidden, spec.heads * self.head_dim, spec.qkv_bias, backend)
        self.q_norm = RMSNorm(self.head_dim, spec.norm_eps, backend)
        self.k_proj = self.v_proj = None
        if not self.borrows:
            self.k_proj = Linear(spec.hidden, kv_heads * self.head_dim, spec.qkv_bias, backend)
            self.k_norm = RMSNorm(self.head_dim, spec.norm_eps, backend)
            if self.window or not spec.values_are_keys:
                self.v_proj = Linear(spec.hidden, kv_heads * self.head_dim, spec.qkv_bias, backend)
        self.o_proj = Linear(spec.heads * self.head_dim, spec.hidden, spec.output_bias, backend)

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        linears = [linear for linear in (self.q_proj, self.k_proj, self.v_proj) if linear is not None]
        q, *own = (y.unflatten(1, (-1, self.head_dim)) for y in project(x, linears))
        cos, sin = angles_for(self.window, context)
        q = rope(norm_heads(q, self.q_norm), cos, sin, self.backend)

        names = ("window keys", "window values") if self.window else ("full keys", "full values")
        if self.borrows:
            k, v = (context.shared[name] for name in names)
        else:
            k = rope(norm_heads(own[0], self.k_norm), cos, sin, self.backend)
            v = norm_heads(own[-1], partial(unit_rms, eps=self.eps, backend=self.backend))
            k, v = context.update_kv_cache(self, k, v)

        heads = attention(q, k, v, context.segments, 1.0, self.backend, self.window)
        if context.images:
            heads = context.images.attend_both_ways(heads, q, k, v, context.segments, 1.0, self.window)
        (output,) = project(heads.flatten(1), [self.o_proj])
        return output, dict(zip(names, (k, v), strict=True)) if self.lends else {}


class Router(nn.Module):
    """Chooses each token's experts from the residual itself, and weights each by a learned factor."""

    def __init__(self, spec: Gemma4Spec, routing: Routing, backend: Backend) -> None:
        super().__init__()
        self.routing = routing
        self.eps = spec.norm_eps
        self.backend = backend
        self.scale = nn.Parameter(torch.empty(spec.hidden))
        self.proj = RouterLinear(spec.hidden, routing.experts, False, backend)
        self.per_expert_scale = nn.Parameter(torch.empty(routing.experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        normed = rmsnorm(x, self.scale.float() * x.shape[1] ** -0.5, self.eps, self.backend)
        chosen, weights, _ = self.routing.choose(self.proj(normed))
        return chosen, weights * F.embedding(chosen, self.per_expert_scale.float()[:, None])[..., 0]


def unit_rms(x: Tensor, eps: float, backend: Backend) -> Tensor:
    """RMSNorm with no weight."""
    return rmsnorm(x, x.new_ones(x.shape[1]), eps, backend)


def geglu_of_halves(gate_up: Tensor, backend: Backend) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return geglu(gate, up)
