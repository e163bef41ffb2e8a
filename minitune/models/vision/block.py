"""What the towers share. An image is cut into square patches, each of which is a token that attends to all the others.

    x = x + out(attention(qkv(layernorm(x))))
    x = x + fc2(gelu(fc1(layernorm(x))))

Neighbouring patches are then joined, and projected to the decoder's width. Modules have their checkpoints' names.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minitune.layers.linear import Linear, project
from minitune.models.fields import Fields
from minitune.ops.backend import Backend
from minitune.ops.rope import rope

NO_KERNELS = Backend()  # they are checked only at the decoder's widths
Angles = tuple[Tensor, Tensor]


class Vision(ABC):
    """One family's tower and projector, as config.json describes them. It holds no weights."""

    heads: int
    eps: float  # of its norms
    square: int  # patches on a side, that become one token
    n_deepstack = 0  # further features, which are added after the decoder's first blocks
    trained_in_full: tuple[str, ...] = ()  # under LoRA, since they have no linear layer

    def __init__(self, config: Fields, width: int) -> None:
        self.config = config
        self.fields = config.section("vision_config")
        self.width = width

    @abstractmethod
    def make_modules(self, backend: Backend) -> dict[str, nn.Module]:
        """By the names that they have beside the text model."""

    @abstractmethod
    def features(self, modules: Any, pixels: Tensor) -> Tensor:
        """One tile, [3, height, width] -> [its tokens, width x (1 + n_deepstack)]."""

    def sees_whole_image(self, window: int | None) -> bool:
        """Whether, in a decoder's layer with this window, an image's tokens attend to its later ones too."""
        return False

    def rope_axes(self, n_pairs: int) -> Tensor | None:
        """For M-RoPE: whether each of the decoder's pairs turns by the time (0), the row (1) or the column (2)."""
        return None


def holding(**parts: nn.Module) -> nn.Module:
    """A module that only gives its parts their names."""
    return nn.ModuleDict(parts)


def linear(x: Tensor, layer: Any) -> Tensor:
    (y,) = project(x, [layer])
    return y


def patches_of(pixels: Tensor, size: int) -> Tensor:
    """[3, height, width] -> [rows, columns, 3, size, size]."""
    return pixels.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4)


def in_squares(grid: Tensor, side: int) -> Tensor:
    """[rows, columns, width] -> [squares, side x side, width], with the squares in reading order."""
    squares = grid.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2)
    return squares.flatten(2, 3).flatten(0, 1)


def convolved(patches: Tensor, convolution: Any) -> Tensor:
    """Its stride is its size, so it is a matmul, which is often far quicker. patches: [n, all of a patch's values]."""
    return F.linear(patches, convolution.weight.flatten(1).to(patches.dtype), convolution.bias.to(patches.dtype))


def attend_to_all(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, mask: Tensor | None = None) -> Tensor:
    """[queries, heads, width], and [keys, kv_heads, width] twice -> [queries, heads, width]."""
    if k.shape[1] < q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)[0].transpose(0, 1)


def run_block(block: nn.Module, x: Tensor, *angles: Angles) -> Tensor:
    """A tower that is trained always has gradient checkpointing: it has many times the tokens that it gives."""
    y: Tensor = checkpoint(block, x, *angles, use_reentrant=False) if torch.is_grad_enabled() else block(x, *angles)
    return y


class LayerNorm(nn.LayerNorm):
    """Its weights are fp32 while they are trained, and x may not be."""

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class BlockNames(NamedTuple):
    """What a family's checkpoints call the parts."""

    norms: tuple[str, str]
    attention: str
    qkv: tuple[str, ...]  # three matrices, or one
    out: str
    mlp: tuple[str, str]


class VisionBlock(nn.Module):
    """The block at the top of this file."""

    def __init__(self, names: BlockNames, hidden: int, ffn: int, heads: int, eps: float, backend: Backend) -> None:
        super().__init__()
        self.names = names
        self.heads = heads
        attention = {name: Linear(hidden, 3 * hidden // len(names.qkv), True, backend) for name in names.qkv}
        attention[names.out] = Linear(hidden, hidden, True, backend)
        up, down = names.mlp
        self.add_module(names.attention, holding(**attention))
        self.mlp = holding(**{up: Linear(hidden, ffn, True, backend), down: Linear(ffn, hidden, True, backend)})
        for name in names.norms:
            self.add_module(name, LayerNorm(hidden, eps))

    def forward(self, x: Tensor, angles: Angles | None = None) -> Tensor:
        first_norm, second_norm = map(self.get_submodule, self.names.norms)
        qkv: Any
        *qkv, out = self.get_submodule(self.names.attention).children()
        up, down = self.mlp.children()

        projected = project(first_norm(x), qkv)
        q, k, v = (y.unflatten(1, (self.heads, -1)) for y in (projected if len(qkv) == 3 else projected[0].chunk(3, 1)))
        if angles:
            q, k = (rope(y, *angles, NO_KERNELS) for y in (q, k))
        x = x + linear(attend_to_all(q, k, v).flatten(1), out)
        return x + linear(F.gelu(linear(second_norm(x), up), approximate="tanh"), down)
