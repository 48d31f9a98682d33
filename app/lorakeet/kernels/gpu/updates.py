"""The low-rank update, in two halves that ride in the kernels on either side of a product.

    begin:   update[row, span, part] = down[the part's inputs] x[row, the part's inputs]
    finish:  result = gain * (y + up sum(update[row, span], over parts)) + bias

Each program of the kernel that makes x owns one part of it, so no sum needs an atomic, and results repeat exactly.
These kernels are bound by the latency of memory: each asks for all that it needs before it uses any of it.
A column at or past its module's width is no column: nothing is read for it, and its result is 0.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lorakeet.kernels.gpu.arguments import Module, Pool, Product
from lorakeet.kernels.gpu.hardware import FETCH_BYTES, dot, fitting, power_of_two, prefetch, wait
from lorakeet.kernels.gpu.pool import (
    BIAS,
    DOWN,
    GAIN,
    MAX_RANK,
    PANEL,
    UP,
    column_starts,
    in_panels,
    load_vector,
    offset_of,
    rank_of,
)
from lorakeet.kernels.gpu.tiles import Tile, load_rows

LOADS_IN_FLIGHT = tl.constexpr(8)  # of 16 bytes, for each thread of a one-row product
DOT_BYTES = tl.constexpr(256)  # of each row of x, in one step of a tile's product


class Adaptation(NamedTuple):
    """What an adapter does to some columns of a module."""

    rank: tl.tensor
    up: tl.tensor  # [1, columns] pointers to row 0
    stored: tl.tensor  # [1, columns]
    first_up: tl.tensor  # [PANEL, columns]: most ranks need no more
    gain: tl.tensor
    bias: tl.tensor


class Unfinished(NamedTuple):
    adaptation: Adaptation
    y: tl.tensor
    partials: tl.tensor  # [height, parts, PANEL] pointers to the first PANEL ranks of `down x`
    present: tl.tensor  # their mask
    step: tl.tensor  # from there to the next PANEL ranks
    first_partials: tl.tensor


@triton.jit
def load_adaptation(
    tile: Tile, pool: Pool, entries: tl.tensor, bias: tl.tensor, columns: tl.tensor, width: tl.constexpr
) -> Adaptation:
    rank, up = rank_of(tile, pool, entries), offset_of(tile, pool, entries, UP)
    gain, own_bias = offset_of(tile, pool, entries, GAIN), offset_of(tile, pool, entries, BIAS)
    pointers, stored = (pool.matrices + up + column_starts(columns, rank))[None, :], in_panels(columns, width)[None, :]
    return Adaptation(
        rank,
        pointers,
        stored,
        _load_up(pointers, stored, 0, rank),
        load_vector(pool, gain, None, columns, width, 1.0),
        load_vector(pool, own_bias, bias, columns, width, 0.0),
    )


@triton.jit
def unfinished(
    adaptation: Adaptation, y: tl.tensor, partials: tl.tensor, present: tl.tensor, step: tl.tensor
) -> Unfinished:
    first = tl.load(partials, present & (adaptation.rank > 0), 0.0)
    return Unfinished(adaptation, y, partials, present, tl.full((), step, tl.int32), first)


@triton.jit
def read(
    tile: Tile, pool: Pool, source: Product, modules: tl.tuple, columns: tl.tuple, CHAINED: tl.constexpr
) -> tl.tuple:
    """Asks for all that `finish` needs, for columns[i] of modules[i]. It calls `wait` once the adapter is asked for."""
    adaptations = ()
    for i in tl.static_range(len(modules)):
        adaptations += (_adaptation_of(tile, pool, source, modules[i], columns[i]),)
    wait(CHAINED)
    pieces = ()
    for i in tl.static_range(len(modules)):
        pieces += (_read_module(tile, source, modules[i], columns[i], adaptations[i]),)
    return pieces


@triton.jit
def finish(piece: Unfinished) -> tl.tensor:
    """The module's result, float32 [height, columns]."""
    adaptation = piece.adaptation
    y = piece.y.to(tl.float32)
    if adaptation.rank > 0:
        y = _expand(piece.first_partials, adaptation.first_up, y)
        for first in tl.range(PANEL, adaptation.rank, PANEL, num_stages=1):
            partials = tl.load(piece.partials + first // PANEL * piece.step, piece.present, 0.0)
            y = _expand(partials, _load_up(adaptation.up, adaptation.stored, first, adaptation.rank), y)
    return y * adaptation.gain + adaptation.bias


@triton.jit
def prefetch_down(tile: Tile, pool: Pool, target: Product, start: tl.tensor, LENGTH: tl.constexpr) -> None:
    """Sends for the first PANEL ranks of what `begin` will read."""
    STEP: tl.constexpr = fitting(FETCH_BYTES, pool.matrices.dtype)
    elements = start * PANEL + tl.arange(0, power_of_two((LENGTH * PANEL + STEP - 1) // STEP)) * STEP
    wanted = elements < tl.minimum(start + LENGTH, target.inputs) * PANEL
    for span in tl.static_range(target.spans):
        down = offset_of(tile, pool, target.modules[span].entries, DOWN)
        prefetch(pool.matrices + down + elements, wanted & (down != 0))


@triton.jit
def begin(
    tile: Tile, pool: Pool, target: Product, part: tl.tensor, start: tl.tensor, stop: tl.tensor, WARPS: tl.constexpr
) -> None:
    """Writes one part of target.update from x[:, start:stop], which this program may just have stored.

    The modules' `down` matrices are taken side by side, PANEL ranks of each at a time.
    """
    lanes = tl.arange(0, power_of_two(target.spans) * PANEL)
    spans, ranks, downs, highest = lanes // PANEL, tl.zeros_like(lanes), tl.zeros_like(lanes).to(tl.int64), 0
    for span in tl.static_range(target.spans):
        rank = rank_of(tile, pool, target.modules[span].entries)
        downs += (spans == span).to(tl.int64) * offset_of(tile, pool, target.modules[span].entries, DOWN)
        ranks += (spans == span).to(tl.int32) * rank
        highest = tl.maximum(highest, rank)
    partials = _partials(target, tile.rows, spans[None, :], part) + (lanes % PANEL)[None, :]
    tl.debug_barrier()  # other threads wrote this x
    for first in range(0, highest, PANEL):
        matrix = pool.matrices + downs + first * target.inputs + lanes % PANEL
        total = contract(tile, target, start, stop, matrix, first < ranks, WARPS)
        tl.store(partials + first, total, tile.live & (first < ranks)[None, :])


@triton.jit
def contract(
    tile: Tile,
    product: Product,
    start: tl.tensor,
    stop: tl.tensor,
    matrix: tl.tensor,
    stored: tl.tensor,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """x[:, start:stop] times those rows of some columns in the pool, given by pointers to their row 0."""
    HEIGHT: tl.constexpr = tile.rows.shape[0]
    WIDTH: tl.constexpr = matrix.shape[0]
    if HEIGHT == 1:
        # Each thread keeps sums of its own, so that threads meet only once, at the end.
        STEP: tl.constexpr = fitting(WARPS * 32 * 16, matrix.dtype) // WIDTH
        sums = tl.zeros((STEP, WIDTH), tl.float32)
        for first in range(start, stop, STEP * LOADS_IN_FLIGHT):
            loaded = ()
            for i in tl.static_range(LOADS_IN_FLIGHT):
                inputs = first + i * STEP + tl.arange(0, STEP)[:, None]
                x = tl.load(product.x + tile.rows * product.x_stride + inputs, inputs < stop, 0.0)
                loaded += ((x, _load_matrix(matrix, stored, inputs, stop)),)
            for i in tl.static_range(LOADS_IN_FLIGHT):
                sums += loaded[i][0].to(tl.float32) * loaded[i][1].to(tl.float32)
        total = tl.sum(sums, 0, keep_dims=True)
    else:
        DEPTH: tl.constexpr = fitting(DOT_BYTES, matrix.dtype)
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for first in tl.range(start, stop, DEPTH, num_stages=3):
            inputs = first + tl.arange(0, DEPTH)
            x = load_rows(product.x, product.x_stride, tile, inputs, stop)
            total = dot(x, _load_matrix(matrix, stored, inputs[:, None], stop), total)
    return total


@triton.jit
def _load_matrix(matrix: tl.tensor, stored: tl.tensor, rows: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return tl.load(matrix[None, :] + rows * PANEL, stored[None, :] & (rows < stop), 0.0)


@triton.jit
def _load_up(up: tl.tensor, stored: tl.tensor, first: tl.tensor, rank: tl.tensor) -> tl.tensor:
    ranks = first + tl.arange(0, PANEL)[:, None]
    return tl.load(up + ranks * PANEL, stored & (ranks < rank), 0.0)


@triton.jit
def _expand(partials: tl.tensor, up: tl.tensor, y: tl.tensor) -> tl.tensor:
    low = tl.sum(partials.to(tl.float32), 1)
    if y.shape[0] == 1:
        y += tl.sum(tl.reshape(low, (PANEL, 1)) * up.to(tl.float32), 0, keep_dims=True)
    else:
        y = dot(low, up, y)
    return y


@triton.jit
def _partials(product: Product, rows: tl.tensor, spans: tl.tensor, parts: tl.tensor) -> tl.tensor:
    return product.update + ((rows * product.spans + spans) * product.parts + parts) * MAX_RANK


@triton.jit
def _adaptation_of(tile: Tile, pool: Pool, source: Product, module: Module, columns: tl.tensor) -> Adaptation:
    if source.bias is None:
        adaptation = load_adaptation(tile, pool, module.entries, None, columns, module.width)
    else:
        adaptation = load_adaptation(tile, pool, module.entries, source.bias + module.start, columns, module.width)
    return adaptation


@triton.jit
def _read_module(tile: Tile, source: Product, module: Module, columns: tl.tensor, adaptation: Adaptation) -> Unfinished:
    y = load_rows(source.y + module.start, source.y_stride, tile, columns, module.width)
    parts = tl.arange(0, power_of_two(source.parts))[None, :, None]
    partials = _partials(source, tile.rows[:, :, None], module.span, parts) + tl.arange(0, PANEL)[None, None, :]
    return unfinished(adaptation, y, partials, tile.live[:, :, None] & (parts < source.parts), PANEL)
