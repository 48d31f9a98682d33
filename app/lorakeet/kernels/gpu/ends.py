"""The kernels at the ends of a recording: `embed` and `select` open one, and `finish` closes one."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu import updates
from lorakeet.kernels.gpu.arguments import Module, Pool, Product, Table
from lorakeet.kernels.gpu.pool import (
    BIAS,
    DOWN,
    GAIN,
    PANEL,
    WEIGHT,
    column_starts,
    offset_of,
    rank_of,
)
from lorakeet.kernels.gpu.tiles import Tile, load_rows, run_tile, store_rows

CHUNK = tl.constexpr(256)


@triton.jit(do_not_specialize_on_alignment=["tiles", "inputs", "last_tokens"])
def embed(
    tiles: tl.tensor,
    inputs: tl.tensor,
    last_tokens: tl.tensor,
    pool: Pool,
    tokens: Table,
    positions: Table,
    stream: tl.tensor,
    WIDTH: tl.constexpr,
    SINGLE: tl.constexpr,
) -> None:
    """stream = result(tokens)[token id] + result(positions)[position], unless positions is None

    Grid [tiles, chunks of the width]. Overwrites the tile's rows of stream.
    """
    run_tile(_embed, tiles, SINGLE, (inputs, last_tokens, pool, tokens, positions, stream, WIDTH))


@triton.jit
def _embed(
    tile: Tile,
    inputs: tl.tensor,
    last_tokens: tl.tensor,
    pool: Pool,
    tokens: Table,
    positions: Table,
    stream: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    ids = tl.load(inputs + tile.rows, tile.live, 0)
    ids = tl.where(ids < 0, tl.load(last_tokens - 1 - ids, ids < 0, 0), ids)
    x = _look_up(tile, pool, tokens, ids, columns, WIDTH)
    if positions is not None:
        x += _look_up(tile, pool, positions, tile.position + tl.arange(0, ids.shape[0])[:, None], columns, WIDTH)
    store_rows(stream, WIDTH, tile, columns, WIDTH, x)


@triton.jit
def _look_up(
    tile: Tile, pool: Pool, table: Table, ids: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """An embedding is a product whose x is one-hot, so y is a row of its weight and `down x` a row of down."""
    ids = ids.to(tl.int64)
    replaced, down = offset_of(tile, pool, table.entries, WEIGHT), offset_of(tile, pool, table.entries, DOWN)
    adaptation = updates.load_adaptation(tile, pool, table.entries, None, columns, WIDTH, PANEL)
    own_y = pool.matrices + replaced + column_starts(columns, table.rows)[None, :] + ids * PANEL
    y = tl.where(replaced != 0, own_y, table.weight + ids * table.stride + columns[None, :])
    partials = pool.matrices + down + ids * PANEL + tl.arange(0, PANEL)[None, :]
    located = updates.Located(adaptation, y, tile.live, (partials,), table.rows * PANEL)
    return updates.finish(updates.load_unfinished(located))


@triton.jit(do_not_specialize_on_alignment=["tiles", "inputs"])
def select(
    tiles: tl.tensor,
    inputs: tl.tensor,
    pool: Pool,
    stream: tl.tensor,
    x: tl.tensor,
    kept_stream: tl.tensor,
    target: Product,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    PART: tl.constexpr,
    SINGLE: tl.constexpr,
    BEGINS: tl.constexpr,
) -> None:
    """kept_stream = stream[inputs]; target.x = x[inputs]

    Grid [tiles, parts of PART columns of x]. Overwrites the tile's rows of kept_stream, target.x and target.update.
    """
    run_tile(_select, tiles, SINGLE, (inputs, pool, stream, x, kept_stream, target, WIDTH, X_STRIDE, PART, BEGINS))


@triton.jit
def _select(
    tile: Tile,
    inputs: tl.tensor,
    pool: Pool,
    stream: tl.tensor,
    x: tl.tensor,
    kept_stream: tl.tensor,
    target: Product,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    PART: tl.constexpr,
    BEGINS: tl.constexpr,
) -> None:
    rows = tl.load(inputs + tile.rows, tile.live, 0).to(tl.int64)
    kept = Tile(rows, tile.live, tile.count, tile.slot, tile.position, tile.pages)
    for first in range(tl.program_id(1) * CHUNK, WIDTH, tl.num_programs(1) * CHUNK):
        columns = first + tl.arange(0, CHUNK)
        store_rows(kept_stream, WIDTH, tile, columns, WIDTH, load_rows(stream, WIDTH, kept, columns, WIDTH))
    start = tl.program_id(1) * PART
    stop = tl.minimum(start + PART, target.inputs)
    for first in range(start, stop, CHUNK):
        columns = first + tl.arange(0, CHUNK)
        store_rows(target.x, target.x_stride, tile, columns, stop, load_rows(x, X_STRIDE, kept, columns, stop))
    if BEGINS:
        updates.begin(tile, pool, target, tl.program_id(1), start, stop)


@triton.jit(do_not_specialize_on_alignment=["tiles"])
def finish(tiles: tl.tensor, pool: Pool, source: Product, SINGLE: tl.constexpr) -> None:
    """source.y = result(source), for the modules where the two differ

    Grid [tiles, any]: the programs of a tile take chunks of columns in turn.
    """
    run_tile(_finish, tiles, SINGLE, (pool, source))


@triton.jit
def _finish(tile: Tile, pool: Pool, source: Product) -> None:
    for span in tl.static_range(source.spans):
        _finish_module(tile, pool, source, source.modules[span])


@triton.jit
def _finish_module(tile: Tile, pool: Pool, source: Product, module: Module) -> None:
    extras = offset_of(tile, pool, module.entries, GAIN) | offset_of(tile, pool, module.entries, BIAS)
    if source.bias is not None or (rank_of(tile, pool, module.entries) | extras) != 0:
        for first in tl.range(tl.program_id(1) * CHUNK, module.width, tl.num_programs(1) * CHUNK, num_stages=1):
            columns = first + tl.arange(0, CHUNK)
            y = updates.finish(updates.read(tile, pool, source, ((module, columns),), False)[0])
            tl.debug_barrier()  # several threads may hold one element: all have read it before one overwrites it
            store_rows(source.y + module.start, source.y_stride, tile, columns, module.width, y)
