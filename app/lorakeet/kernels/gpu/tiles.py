"""How a program finds its rows. The grid's first axis is always the tile.

Values are [height, columns]. Each kernel's body is written for any height and compiled for two: 1, where products
are plain multiply-adds, and TILE_ROWS, where they go to the tensor cores.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lorakeet.kernels import layout

TILE_ROWS = tl.constexpr(16)
FIELDS = tl.constexpr(len(layout.Tile))
ROW, COUNT, SLOT, POSITION, PAGES = (tl.constexpr(int(field)) for field in layout.Tile)


class Tile(NamedTuple):
    rows: tl.tensor  # int64 [height, 1]
    live: tl.tensor  # [height, 1]
    count: tl.tensor
    slot: tl.tensor
    position: tl.tensor  # of the first row
    pages: tl.tensor  # where its page numbers begin


@triton.jit
def open_tile(tiles: tl.tensor, HEIGHT: tl.constexpr) -> Tile:
    fields = tiles + tl.program_id(0) * FIELDS
    count, offsets = tl.load(fields + COUNT), tl.arange(0, HEIGHT)[:, None]
    rows = (tl.load(fields + ROW) + offsets).to(tl.int64)
    return Tile(
        rows, offsets < count, count, tl.load(fields + SLOT), tl.load(fields + POSITION), tl.load(fields + PAGES)
    )


@triton.jit
def run_tile(body: tl.constexpr, tiles: tl.tensor, SINGLE: tl.constexpr, arguments: tl.tuple) -> None:
    """body(tile, *arguments), unless the tile is padding. SINGLE promises that no tile has two rows."""
    tile = open_tile(tiles, 1)
    if tile.count == 1:
        body(tile, *arguments)
    if not SINGLE and tile.count > 1:
        body(open_tile(tiles, TILE_ROWS), *arguments)


@triton.jit
def load_rows(matrix: tl.tensor, STRIDE: tl.constexpr, tile: Tile, columns: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """matrix[the tile's rows, columns], with zeros in dead rows and from column `stop` on."""
    return tl.load(matrix + tile.rows * STRIDE + columns[None, :], tile.live & (columns < stop)[None, :], 0.0)


@triton.jit
def store_rows(
    matrix: tl.tensor, STRIDE: tl.constexpr, tile: Tile, columns: tl.tensor, stop: tl.tensor, values: tl.tensor
) -> None:
    tl.store(matrix + tile.rows * STRIDE + columns[None, :], values, tile.live & (columns < stop)[None, :])


@triton.constexpr_function
def chunk_width(height: int, width: int, most: int) -> int:
    """How many of `width` columns to hold at once: a whole tile takes `most`, and one row four times as many."""
    return max(16, min(1 << (width - 1).bit_length(), most if height > 1 else 4 * most))
