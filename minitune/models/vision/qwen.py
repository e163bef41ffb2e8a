"""The tower of Qwen3-VL and Qwen3.5. It takes an image of any size, and each 2 x 2 patches become a token.

A patch's position comes in twice: from a learned grid, which is stretched to the image, and by RoPE, half of whose
pairs turn by its row and half by its column. Qwen3-VL also gives the decoder a few earlier blocks' states: deepstack.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.layers.linear import Linear
from minitune.models.fields import Fields
from minitune.models.rotary import Rotary, rope_key
from minitune.models.vision.block import (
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

NAMES = BlockNames(("norm1", "norm2"), "attn", ("qkv",), "proj", ("linear_fc1", "linear_fc2"))
EPS = 1e-6


class Merger(nn.Module):
    """Each square of patches -> a token. Its norm is over one patch, or in deepstack's over the whole square."""

    def __init__(self, normed: int, joined: int, width: int, backend: Backend) -> None:
        super().__init__()
        self.norm = LayerNorm(normed, EPS)
        self.linear_fc1 = Linear(joined, joined, True, backend)
        self.linear_fc2 = Linear(joined, width, True, backend)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x.view(-1, *self.norm.normalized_shape)).view(-1, self.linear_fc1.inputs)
        return linear(F.gelu(linear(x, self.linear_fc1)), self.linear_fc2)


class QwenVision(Vision):
    """Its patches are in the order of their squares, so a square's are neighbours."""

    def __init__(self, config: Fields, width: int) -> None:
        super().__init__(config, width)
        fields = self.fields
        fields.require("hidden_act", "gelu_pytorch_tanh")
        fields.require("in_channels", 3)
        self.is_vl = config.get("model_type", str).startswith("qwen3_vl")
        self.hidden = fields.size("hidden_size", 1152)
        self.heads = fields.size("num_heads", 16)
        self.eps = EPS
        self.patch = fields.size("patch_size", 16)
        self.frames = fields.size("temporal_patch_size", 2)  # an image is a video in which nothing moves
        self.square = fields.size("spatial_merge_size", 2)
        self.deepstack = fields.get("deepstack_visual_indexes", list, [8, 16, 24]) if self.is_vl else []
        self.n_deepstack = len(self.deepstack)

    def make_modules(self, backend: Backend) -> dict[str, nn.Module]:
        hidden = self.hidden
        joined = hidden * self.square**2
        sizes = hidden, self.fields.size("intermediate_size", 4304), self.heads, EPS
        tower = holding(
            patch_embed=holding(proj=nn.Conv3d(3, hidden, (self.frames, self.patch, self.patch))),
            pos_embed=nn.Embedding(self.fields.size("num_position_embeddings", 2304), hidden),
            blocks=nn.ModuleList(VisionBlock(NAMES, *sizes, backend) for _ in range(self.fields.size("depth", 27))),
            merger=Merger(hidden, joined, self.width, backend),
            deepstack_merger_list=nn.ModuleList(Merger(joined, joined, self.width, backend) for _ in self.deepstack),
        )
        return {"visual": tower}

    def features(self, modules: Any, pixels: Tensor) -> Tensor:
        tower = modules.visual
        patches = patches_of(pixels, self.patch)
        rows, columns = patches.shape[:2]
        frames = patches[:, :, :, None].expand(-1, -1, -1, self.frames, -1, -1)
        x = convolved(self._in_order(frames.flatten(2)), tower.patch_embed.proj)

        side = math.isqrt(len(tower.pos_embed.weight))
        learned = tower.pos_embed.weight.float().T.reshape(1, -1, side, side)
        stretched = F.interpolate(learned, (rows, columns), mode="bilinear", align_corners=True)
        x = x + self._in_order(stretched[0].permute(1, 2, 0)).to(x.dtype)

        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).view(rows, columns, 2).to(x.device)
        rotary = Rotary(self.hidden // self.heads // 2, theta=10000.0)
        by_row, by_column = map(rotary.tables, self._in_order(places).T)
        cos, sin = (torch.cat(both, dim=1) for both in zip(by_row, by_column, strict=True))

        earlier = []
        for number, block in enumerate(tower.blocks):
            x = run_block(block, x, (cos, sin))
            if number in self.deepstack:
                earlier.append(tower.deepstack_merger_list[self.deepstack.index(number)](x))
        return torch.cat([tower.merger(x), *earlier], dim=1)

    def _in_order(self, grid: Tensor) -> Tensor:
        return in_squares(grid, self.square).flatten(0, 1)

    def rope_axes(self, n_pairs: int) -> Tensor:
        """They take turns, until the rows and the columns have had their share."""
        text = self.config.section("text_config")
        usual = [24, 20, 20] if self.is_vl else [11, 11, 10]
        shares = text.section(rope_key(text)).get("mrope_section", list, usual)
        return torch.tensor([pair % 3 if pair < 3 * shares[pair % 3] else 0 for pair in range(n_pairs)])
