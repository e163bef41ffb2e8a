"""SigLIP, the tower of SmolVLM and Gemma 3. It takes a square of one size, and has a learned position for each patch.

SmolVLM    lays each 4 x 4 patches side by side, and projects that
Gemma 3    takes their mean, normalises it, and projects that
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from minitune.layers.linear import Linear
from minitune.layers.norm import OffsetRMSNorm
from minitune.models.fields import Fields
from minitune.models.vision.block import (
    NO_KERNELS,
    BlockNames,
    LayerNorm,
    Vision,
    VisionBlock,
    convolved,
    holding,
    in_squares,
    linear,
    patches_of,
    run_block,
)
from minitune.ops.backend import Backend

NAMES = BlockNames(
    ("layer_norm1", "layer_norm2"), "self_attn", ("q_proj", "k_proj", "v_proj"), "out_proj", ("fc1", "fc2")
)


class Siglip(nn.Module):
    """[3, side, side] -> [rows, columns, hidden]."""

    def __init__(self, vision: Vision, backend: Backend) -> None:
        super().__init__()
        fields = vision.fields
        fields.require("hidden_act", "gelu_pytorch_tanh")
        fields.require("num_channels", 3)
        self.hidden = hidden = fields.size("hidden_size")
        self.patch = fields.size("patch_size")
        self.side = fields.size("image_size") // self.patch
        sizes = hidden, fields.size("intermediate_size"), vision.heads, vision.eps
        self.embeddings: Any = holding(
            patch_embedding=nn.Conv2d(3, hidden, self.patch), position_embedding=nn.Embedding(self.side**2, hidden)
        )
        blocks = (VisionBlock(NAMES, *sizes, backend) for _ in range(fields.size("num_hidden_layers")))
        self.encoder: Any = holding(layers=nn.ModuleList(blocks))
        self.post_layernorm = LayerNorm(hidden, vision.eps)

    def forward(self, pixels: Tensor) -> Tensor:
        x = convolved(patches_of(pixels, self.patch).flatten(2).flatten(0, 1), self.embeddings.patch_embedding)
        x = x + self.embeddings.position_embedding.weight.to(x.dtype)
        for block in self.encoder.layers:
            x = run_block(block, x)
        normed: Tensor = self.post_layernorm(x)
        return normed.view(self.side, self.side, -1)


class Idefics3Vision(Vision):
    """SmolVLM's."""

    def __init__(self, config: Fields, width: int) -> None:
        super().__init__(config, width)
        self.fields = self.fields.with_defaults(hidden_size=1152, intermediate_size=3072, num_hidden_layers=12)
        self.heads = self.fields.size("num_attention_heads", 16)
        self.eps = self.fields.positive("layer_norm_eps", 1e-6)
        self.square = config.size("scale_factor", 2)

    def make_modules(self, backend: Backend) -> dict[str, nn.Module]:
        tower = Siglip(self, backend)
        projection = Linear(tower.hidden * self.square**2, self.width, False, backend)
        return {"vision_model": tower, "connector": holding(modality_projection=holding(proj=projection))}

    def features(self, modules: Any, pixels: Tensor) -> Tensor:
        squares = in_squares(modules.vision_model(pixels), self.square)
        return linear(squares.flatten(1), modules.connector.modality_projection.proj)


class Gemma3Vision(Vision):
    """Gemma 3's."""

    trained_in_full = ("multi_modal_projector",)

    def __init__(self, config: Fields, width: int) -> None:
        super().__init__(config, width)
        self.heads = self.fields.size("num_attention_heads")
        self.eps = self.fields.positive("layer_norm_eps", 1e-6)
        side = self.fields.size("image_size") // self.fields.size("patch_size")
        self.square = side // math.isqrt(config.size("mm_tokens_per_image", 256))

    def make_modules(self, backend: Backend) -> dict[str, nn.Module]:
        tower = Siglip(self, backend)
        projector = holding(mm_soft_emb_norm=OffsetRMSNorm(tower.hidden, self.eps, NO_KERNELS))
        projector.mm_input_projection_weight = nn.Parameter(torch.empty(tower.hidden, self.width))
        return {"vision_tower": tower, "multi_modal_projector": projector}

    def features(self, modules: Any, pixels: Tensor) -> Tensor:
        means = in_squares(modules.vision_tower(pixels), self.square).mean(dim=1)
        projector = modules.multi_modal_projector
        normed: Tensor = projector.mm_soft_emb_norm(means)
        projected: Tensor = normed @ projector.mm_input_projection_weight.to(normed.dtype)
        return projected

    def sees_whole_image(self, window: int | None) -> bool:
        return True
