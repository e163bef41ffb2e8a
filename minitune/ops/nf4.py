"""NF4 stores a weight in 4 bits, as one of 16 levels times the scale of its block (Dettmers et al., 2023).

The matrix is flattened and cut into blocks of 64. A block's scale is its largest magnitude, and the levels
are quantiles of a normal distribution, which is how trained weights are spread. An fp32 scale for every 64
weights would cost another half bit each, so the scales are quantised too, to 8 bits in groups of 256.
That is double quantisation:

    scale[b]  = scale_levels[scale_codes[b]] * group_scales[b // 256] + offset
    weight[i] = levels[code[i]] * scale[i // 64]

Two codes share a byte, the first in its high half. That makes 4.13 bits a weight, in bitsandbytes' layout.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.ops.backend import Backend
from minitune.ops.edits import reference

BLOCK = 64  # weights that share a scale
GROUP = 256  # scales that share a scale of their own
CHUNK = BLOCK * 2**15  # weights quantised at once, so that no fp32 copy of a whole matrix is made

# fmt: off
LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)
# fmt: on


class NF4Parts(NamedTuple):
    """The six tensors that stand for one quantised matrix."""

    packed: Tensor  # [weights / 2] uint8
    levels: Tensor  # [16] fp32
    scale_codes: Tensor  # [weights / 64] uint8
    scale_levels: Tensor  # [256] fp32
    group_scales: Tensor  # [weights / 64 / 256] fp32
    offset: Tensor  # [1] fp32: the scales' mean, taken out so that they centre on zero

    @property
    def block(self) -> int:
        """The weights that share a scale. gpt-oss's own 4 bits fit these parts too, with half as many: see mxfp4.py."""
        has_more_scales = self.scale_codes.shape[-1] > math.ceil(2 * self.packed.shape[-1] / BLOCK)
        return BLOCK // 2 if has_more_scales else BLOCK

    @classmethod
    def with_plain_scales(cls, packed: Tensor, levels: Tensor, scales: Tensor) -> Self:
        """For a checkpoint whose scales are not quantised: groups of one block, each at a level of 1."""
        codes = torch.zeros_like(scales, dtype=torch.uint8)
        return cls(packed, levels, codes, scales.new_ones(256), scales, scales.new_zeros(1))


def quantize(weight: Tensor) -> NF4Parts:
    """This runs once for each matrix, as the model is loaded."""
    # The weights, to 4 bits.
    levels = torch.tensor(LEVELS, device=weight.device)
    packed_chunks = []
    scale_chunks = []
    for chunk in weight.detach().flatten().split(CHUNK):
        codes, chunk_scales = _quantize_blocks(chunk.float(), levels, BLOCK)
        packed_chunks.append(codes[0::2] * 16 + codes[1::2])
        scale_chunks.append(chunk_scales)
    n_bytes = (weight.numel() + 1) // 2
    packed = torch.cat(packed_chunks)[:n_bytes]
    scales = torch.cat(scale_chunks)

    # Their scales, to 8 bits.
    scale_levels = _scale_levels().to(weight.device)
    offset = scales.mean().reshape(1)
    scale_codes, group_scales = _quantize_blocks(scales - offset, scale_levels, GROUP)
    return NF4Parts(packed, levels, scale_codes[: len(scales)], scale_levels, group_scales, offset)


def _quantize_blocks(values: Tensor, levels: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Scales each block into [-1, 1]. Returns the number of each value's nearest level, and each block's scale."""
    blocks = F.pad(values, (0, -len(values) % block)).view(-1, block)
    scales = blocks.abs().amax(dim=1)
    scaled = blocks * scales.clamp(min=1e-37).reciprocal()[:, None]

    # The nearest level's number is how many midpoints lie below the value.
    midpoints = (levels[:-1] + levels[1:]) / 2
    if len(levels) > 16:
        codes = torch.bucketize(scaled, midpoints)
    else:  # on a CPU, counting is seven times as fast as searching so short a list
        codes = torch.zeros_like(scaled)
        is_above = torch.empty_like(scaled)
        for midpoint in midpoints:
            codes += torch.gt(scaled, midpoint, out=is_above)
    return codes.to(torch.uint8).flatten(), scales


@reference("nf4", checksum="615fb386")
def dequantize(parts: NF4Parts, n_weights: int) -> Tensor:
    """The reference: the weights, flat and in fp32."""
    high_halves = parts.packed >> 4
    low_halves = parts.packed & 15
    codes = torch.stack([high_halves, low_halves], dim=1).flatten()[:n_weights]
    scales = block_scales(parts).repeat_interleave(parts.block)[:n_weights]
    return parts.levels[codes.int()] * scales


@reference("nf4", checksum="4918fa36")
def block_scales(parts: NF4Parts) -> Tensor:
    n_blocks = len(parts.scale_codes)
    group = 1 if len(parts.group_scales) == n_blocks else GROUP  # see `with_plain_scales`
    levels = parts.scale_levels[parts.scale_codes.int()]
    return levels * parts.group_scales.repeat_interleave(group)[:n_blocks] + parts.offset


class NF4Weight(nn.Module):
    """A frozen matrix in 4 bits: its packed codes, their scales, and its true shape.

    It is a module, not a tensor, on purpose. Packed bytes that pass for a tensor can be copied somewhere without their
    scales and multiplied as a [1, n] matrix. This cannot be multiplied at all until it is dequantised.
    """

    def __init__(self, parts: NF4Parts, shape: torch.Size) -> None:
        super().__init__()
        self.shape = shape
        for name, part in parts._asdict().items():
            self.register_buffer(name, part.contiguous())

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        return cls(quantize(weight), weight.shape)

    @classmethod
    def placeholder(cls, shape: torch.Size, block: int = BLOCK) -> Self:
        """The sizes of a quantised matrix, on the meta device."""
        n_blocks = math.ceil(shape.numel() / block)
        with torch.device("meta"):
            parts = NF4Parts(
                packed=torch.empty(math.ceil(shape.numel() / 2), dtype=torch.uint8),
                levels=torch.empty(16, dtype=torch.float32),
                scale_codes=torch.empty(n_blocks, dtype=torch.uint8),
                scale_levels=torch.empty(256, dtype=torch.float32),
                group_scales=torch.empty(math.ceil(n_blocks / GROUP), dtype=torch.float32),
                offset=torch.empty(1, dtype=torch.float32),
            )
        return cls(parts, shape)

    @property
    def parts(self) -> NF4Parts:
        return NF4Parts._make(map(self._buffers.get, NF4Parts._fields))  # `getattr` is slow on a module

    @reference("nf4", checksum="fbf1814c")
    def dequantize(self, dtype: torch.dtype, backend: Backend) -> Tensor:
        if backend.fuses("nf4"):
            return dequantize_together([self], dtype, backend)
        return dequantize(self.parts, self.shape.numel()).view(self.shape).to(dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `.to(dtype)` and `.half()` come through here, and would round the scales. They cast only floats, so each
        # part passes as bytes.
        return super()._apply(lambda part: fn(part.view(torch.uint8)).view(part.dtype), recurse)

    def extra_repr(self) -> str:
        return f"shape={tuple(self.shape)}"


def dequantize_together(weights: Sequence[NF4Weight], dtype: torch.dtype, backend: Backend) -> Tensor:
    """The fused form: matrices of one width, dense and one below the other. On a GPU it is one launch."""
    matrices = [weight.parts for weight in weights]
    sizes = [weight.shape.numel() for weight in weights]
    width = weights[0].shape[1]
    out = matrices[0].packed.new_empty((sum(sizes) // width, width), dtype=dtype)
    backend.pick("nf4", dequantize_into)(matrices, sizes, out)
    return out


def dequantize_into(matrices: Sequence[NF4Parts], sizes: Sequence[int], out: Tensor) -> None:
    """The PyTorch fallback of kernels/nf4.py. `sizes` are how many weights each has."""
    for parts, own in zip(matrices, out.view(-1).split_with_sizes(sizes), strict=True):
        _look_up(parts, own)


def _look_up(parts: NF4Parts, out: Tensor) -> None:
    """It takes one look-up for each byte, and a few MB of scratch."""
    scales = block_scales(parts)
    block = parts.block
    # The two weights that each of the 256 bytes stands for, viewed as one int64 so that one look-up gets both.
    pairs = torch.cartesian_prod(parts.levels, parts.levels).view(torch.int64).flatten()
    chunks = zip(parts.packed.split(CHUNK // 2), scales.split(CHUNK // block), out.split(CHUNK), strict=True)
    for chunk, chunk_scales, chunk_out in chunks:
        blocks = chunk_out
        if not _can_hold_blocks(chunk_out, block):
            blocks = chunk_scales.new_empty(len(chunk_scales) * block)
        torch.index_select(pairs, 0, chunk.int(), out=blocks.view(torch.int64)[: len(chunk)])
        blocks.view(-1, block).mul_(chunk_scales[:, None])
        if blocks is not chunk_out:
            chunk_out.copy_(blocks[: len(chunk_out)])


def _can_hold_blocks(out: Tensor, block: int) -> bool:
    """The work can be done in `out` itself: it is whole blocks of fp32, and can be viewed as pairs."""
    return out.dtype == torch.float32 and len(out) % block == 0 and out.storage_offset() % 2 == 0


def _scale_levels() -> Tensor:
    """bitsandbytes' 256 levels: 0, 1, and for each sign seven powers of ten, the larger with twice as many levels."""
    decades = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1, device="cpu")
        centres = (edges[:-1] + edges[1:]) / 2
        decades.append(10 ** (decade - 6) * centres)
    positive = torch.cat(decades)
    return torch.cat([-positive.flip(0), positive.new_zeros(1), positive, positive.new_ones(1)])
