"""Reading a tile's adapter out of the pool. See `layout.AdapterPool`."""

import triton
import triton.language as tl

from lorakeet.kernels import layout
from lorakeet.kernels.gpu.arguments import Pool
from lorakeet.kernels.gpu.tiles import Tile

PANEL = tl.constexpr(layout.PANEL)
MAX_RANK = tl.constexpr(layout.MAX_RANK)
RANK, DOWN, UP, WEIGHT, GAIN, BIAS = (tl.constexpr(int(entry)) for entry in layout.Entry)


@triton.jit
def rank_of(tile: Tile, pool: Pool, entries: tl.tensor) -> tl.tensor:
    return tl.load(entries + tile.slot * pool.slot_stride + RANK).to(tl.int32)


@triton.jit
def offset_of(tile: Tile, pool: Pool, entries: tl.tensor, ENTRY: tl.constexpr) -> tl.tensor:
    # Dividing and multiplying changes nothing, but proves the alignment that 16-byte loads need.
    return tl.load(entries + tile.slot * pool.slot_stride + ENTRY) // PANEL * PANEL


@triton.jit
def column_starts(columns: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """Where row 0 of these columns lies in a matrix of this depth. Each further row is PANEL elements on."""
    return (columns // PANEL).to(tl.int64) * depth * PANEL + columns % PANEL


@triton.jit
def in_panels(columns: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Which columns a matrix stores. A mask that follows whole panels keeps loads wide, whatever the width."""
    return columns < (width + PANEL - 1) // PANEL * PANEL


@triton.jit
def load_vector(
    pool: Pool, offset: tl.tensor, base: tl.tensor, columns: tl.tensor, width: tl.constexpr, default: tl.constexpr
) -> tl.tensor:
    """[1, columns] of the adapter's vector if it has one, else of `base` if that is not None, else `default`."""
    columns = columns[None, :]
    if base is None:
        values = tl.load(pool.vectors + offset + columns, (columns < width) & (offset != 0), default)
    else:
        values = tl.load(tl.where(offset != 0, pool.vectors + offset, base) + columns, columns < width, default)
    return values
