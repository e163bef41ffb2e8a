"""What the kernels share: how a matrix is cut into tiles, one tile for each program.

Every kernel here keeps three rules.

- Row numbers are int64. Rows x columns passes 2^31 in real runs, and an int32 offset wraps in silence.
- Values become fp32 as they are loaded, and are rounded once, as they are stored.
- Rows may lie any distance apart, so a slice of a fused projection needs no copy. Columns are adjacent.

Block sizes are fixed: most of these kernels wait on memory, so tuning gains little and costs start-up time.
"""

import triton
import triton.language as tl
from torch import Tensor

TILE = 4096  # elements for one program, where a row is not longer than that
LEAST_DOT = 16  # rows or columns that `tl.dot` takes
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


# Triton has these two as well, but for use inside kernels, and from Python each call takes microseconds.


def cdiv(size: int, step: int) -> int:
    return (size + step - 1) // step


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def adjacent_columns(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def tile_shape(columns: int) -> tuple[int, int]:
    """The rows and columns of a tile that covers `columns`. Triton needs powers of two."""
    block = next_power_of_2(columns)
    return max(1, TILE // block), block


def warps_for(elements: int) -> int:
    return min(16, max(4, elements // 512))


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The row numbers of a tile, as a column: [ROWS, 1]."""
    return tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a b, added up in fp32. Only here are values left in 16 bits, which is what tensor cores take."""
    if IS_INTERPRETED:  # which multiplies bf16 wrongly
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")
