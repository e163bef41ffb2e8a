"""Gemma 4's tower. It takes an image of any shape, and the mean of each 3 x 3 patches becomes a token.

Its block is like its decoder's: four RMSNorms, a gated MLP, and q, k and v normalised. RoPE turns half of a head by
the patch's column, and half by its row. The 12B has no tower at all: it projects 48 x 48 pixels as they are.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.layers.linear import Linear
from minitune.layers.norm import norm_heads
from minitune.models.fields import Fields
from minitune.models.rotary import Rotary
from minitune.models.vision.block import (
    NO_KERNELS,
    Angles,
    LayerNorm,
    Vision,
    attend_to_all,
    holding,
    in_squares,
    linear,
    patches_of,
    run_block,
)
from minitune.ops.backend import Backend
from minitune.ops.rmsnorm import RMSNorm
from minitune.ops.rope import rope

BOUNDS = ("input_min", "input_max", "output_min", "output_max")


class Clamped(nn.Module):
    """A linear layer. In the small models, what goes in and what comes out is kept within stored bounds."""

    def __init__(self, inputs: int, outputs: int, has_bounds: bool, backend: Backend) -> None:
        super().__init__()
        self.linear = Linear(inputs, outputs, False, backend)
        self.bounds = BOUNDS if has_bounds else ()
        for name in self.bounds:
            self.register_buffer(name, torch.empty(()))

    def forward(self, x: Tensor) -> Tensor:
        bounds = [getattr(self, name).to(x.dtype) for name in self.bounds]
        if not bounds:
            return linear(x, self.linear)
        return linear(x.clamp(*bounds[:2]), self.linear).clamp(*bounds[2:])


class Gemma4VisionBlock(nn.Module):
    """One layer of the tower."""

    def __init__(self, fields: Fields, backend: Backend) -> None:
        super().__init__()
        hidden, ffn = fields.size("hidden_size"), fields.size("intermediate_size")
        self.head_dim = fields.size("head_dim")
        self.eps = fields.positive("rms_norm_eps")
        query_width = fields.size("num_attention_heads") * self.head_dim
        key_width = fields.size("num_key_value_heads") * self.head_dim
        layer = partial(Clamped, has_bounds=fields.get("use_clipped_linears", bool, False), backend=backend)
        norm = partial(RMSNorm, eps=self.eps, backend=NO_KERNELS)
        self.self_attn: Any = holding(
            q_proj=layer(hidden, query_width),
            k_proj=layer(hidden, key_width),
            v_proj=layer(hidden, key_width),
            o_proj=layer(query_width, hidden),
            q_norm=norm(self.head_dim),
            k_norm=norm(self.head_dim),
        )
        self.mlp: Any = holding(gate_proj=layer(hidden, ffn), up_proj=layer(hidden, ffn), down_proj=layer(ffn, hidden))
        self.input_layernorm = norm(hidden)
        self.post_attention_layernorm = norm(hidden)
        self.pre_feedforward_layernorm = norm(hidden)
        self.post_feedforward_layernorm = norm(hidden)

    def forward(self, x: Tensor, by_column: Angles, by_row: Angles) -> Tensor:
        def turned(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, dim=2)
            return torch.cat([rope(first, *by_column, NO_KERNELS), rope(second, *by_row, NO_KERNELS)], dim=2)

        parts, mlp = self.self_attn, self.mlp
        n = self.input_layernorm(x)
        q, k, v = (layer(n).unflatten(1, (-1, self.head_dim)) for layer in (parts.q_proj, parts.k_proj, parts.v_proj))
        q = turned(norm_heads(q, parts.q_norm))
        k = turned(norm_heads(k, parts.k_norm))
        heads = attend_to_all(q, k, _unit_rms(v, self.eps), scale=1.0)
        x = x + self.post_attention_layernorm(parts.o_proj(heads.flatten(1)))

        n = self.pre_feedforward_layernorm(x)
        y = mlp.down_proj(F.gelu(mlp.gate_proj(n), approximate="tanh") * mlp.up_proj(n))
        updated: Tensor = x + self.post_feedforward_layernorm(y)
        return updated


class Gemma4Vision(Vision):
    """That of every Gemma 4 but the 12B."""

    usual_mask: str | None = None  # where config.json has no use_bidirectional_attention

    def __init__(self, config: Fields, width: int) -> None:
        super().__init__(config, width)
        self.fields.require("hidden_activation", "gelu_pytorch_tanh")
        self.fields = self.fields.with_defaults(head_dim=64, rms_norm_eps=1e-6, position_embedding_size=10240)
        self.patch = self.fields.size("patch_size", 16)
        self.heads = self.fields.size("num_attention_heads", 12)
        self.square = self.fields.size("pooling_kernel_size", 3)
        self.eps = self.fields.positive("rms_norm_eps")

    def make_modules(self, backend: Backend) -> dict[str, nn.Module]:
        fields = self.fields
        hidden = fields.size("hidden_size")
        embedder = holding(input_proj=Linear(3 * self.patch**2, hidden, False, backend))
        embedder.position_embedding_table = nn.Parameter(torch.empty(2, fields.size("position_embedding_size"), hidden))
        blocks = nn.ModuleList(Gemma4VisionBlock(fields, backend) for _ in range(fields.size("num_hidden_layers")))
        tower = holding(patch_embedder=embedder, encoder=holding(layers=blocks))
        for name in ("std_bias", "std_scale") if fields.get("standardize", bool, False) else ():
            tower.register_buffer(name, torch.empty(hidden))
        projector = holding(embedding_projection=Linear(hidden, self.width, False, backend))
        return {"vision_tower": tower, "embed_vision": projector}

    def features(self, modules: Any, pixels: Tensor) -> Tensor:
        tower = modules.vision_tower
        patches, column, row = _patches(2 * (pixels - 0.5), self.patch)
        column_table, row_table = tower.patch_embedder.position_embedding_table
        positions = F.embedding(column, column_table) + F.embedding(row, row_table)
        x = linear(patches, tower.patch_embedder.input_proj) + positions.to(patches.dtype)

        theta = self.fields.section("rope_parameters").positive("rope_theta", 100.0)
        rotary = Rotary(self.fields.size("head_dim") // 2, theta)
        by_column, by_row = rotary.tables(column), rotary.tables(row)
        for block in tower.encoder.layers:
            x = run_block(block, x, by_column, by_row)

        grid = x.unflatten(0, (pixels.shape[1] // self.patch, -1))
        means = in_squares(grid.float(), self.square).mean(dim=1) * x.shape[1] ** 0.5
        if hasattr(tower, "std_bias"):
            means = (means - tower.std_bias) * tower.std_scale
        return linear(_unit_rms(means, self.eps).to(x.dtype), modules.embed_vision.embedding_projection)

    def sees_whole_image(self, window: int | None) -> bool:
        setting = self.config.section("text_config").values.get("use_bidirectional_attention", self.usual_mask)
        return window is not None and setting == "vision"


class UnifiedVision(Gemma4Vision):
    """The 12B's. Its mask is Google's. transformers 5.27's `forward` lets full layers see a whole image too."""

    usual_mask = "vision"

    def make_modules(self, backend: Backend) -> dict[str, nn.Module]:
        n_values = 3 * (self.patch * self.square) ** 2
        hidden = self.fields.size("mm_embed_dim", 3840)
        embedder = holding(
            patch_ln1=LayerNorm(n_values),
            patch_dense=Linear(n_values, hidden, True, backend),
            patch_ln2=LayerNorm(hidden),
            pos_norm=LayerNorm(hidden),
            multimodal_embedder=holding(embedding_projection=Linear(hidden, self.width, False, backend)),
        )
        embedder.pos_embedding = nn.Parameter(torch.empty(self.fields.size("mm_posemb_size", 1120), 2, hidden))
        return {"embed_vision": embedder}

    def features(self, modules: Any, pixels: Tensor) -> Tensor:
        parts = modules.embed_vision
        patches, column, row = _patches(pixels, self.patch * self.square)
        x = parts.patch_ln2(linear(parts.patch_ln1(patches), parts.patch_dense))
        positions = F.embedding(column, parts.pos_embedding[:, 0]) + F.embedding(row, parts.pos_embedding[:, 1])
        x = parts.pos_norm(x + positions.to(x.dtype))
        return linear(_unit_rms(x, self.eps), parts.multimodal_embedder.embedding_projection)


def _patches(pixels: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """[patches, size x size x 3], and each one's column and row."""
    patches = patches_of(pixels, size).permute(0, 1, 3, 4, 2).flatten(2)
    numbers = torch.arange(patches.shape[0] * patches.shape[1], device=pixels.device)
    return patches.flatten(0, 1), numbers % patches.shape[1], numbers // patches.shape[1]


def _unit_rms(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype)
