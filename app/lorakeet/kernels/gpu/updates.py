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
from lorakeet.kernels.gpu.hardware import FETCH_BYTES, dot, fitting, power_of_two, prefetch, threads, wait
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

DOT_BYTES = tl.constexpr(256)  # of each row of x, in one step of a tile's product


class Adaptation(NamedTuple):
    """What an adapter does to some columns of a module."""

    rank: tl.tensor
    up: tl.tensor  # [1, columns] pointers to row 0
    stored: tl.tensor  # their mask
    first_up: tl.tensor  # [PANEL, columns]: most ranks need no more
    gain: tl.tensor  # [1, columns] pointers: few adapters have one, so it is read only when it is used
    has_gain: tl.tensor
    inside: tl.tensor  # [1, columns]: which are within the module
    bias: tl.tensor  # [1, columns]


class Located(NamedTuple):
    """Pointers to what the kernels before have left for those columns."""

    adaptation: Adaptation
    y: tl.tensor  # [height, columns]
    live: tl.tensor  # [height, 1]
    partials: tl.tuple  # for each part, [height, PANEL]: the first PANEL ranks of `down x`
    step: tl.tensor  # from there to the next PANEL ranks


class Unfinished(NamedTuple):
    located: Located
    y: tl.tensor
    first_low: tl.tensor  # the sum of those partials


@triton.jit
def load_adaptation(
    tile: Tile,
    pool: Pool,
    entries: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    width: tl.constexpr,
    run: tl.constexpr,
) -> Adaptation:
    rank, up = rank_of(tile, pool, entries), offset_of(tile, pool, entries, UP)
    gain, own_bias = offset_of(tile, pool, entries, GAIN), offset_of(tile, pool, entries, BIAS)
    # With one row, loads no wider than a thread's share of the columns give it all their ranks, to sum on its own.
    WIDEST: tl.constexpr = min(run, max(columns.shape[0] // threads(), 2)) if tile.rows.shape[0] == 1 else run
    starts = tl.max_contiguous(tl.multiple_of(up + column_starts(columns, rank), WIDEST), WIDEST)
    pointers, stored = pool.matrices + starts[None, :], in_panels(columns, width)[None, :]
    return Adaptation(
        rank,
        pointers,
        stored,
        _load_up(pointers, stored, 0, rank),
        pool.vectors + gain + columns[None, :],
        gain != 0,
        (columns < width)[None, :],
        load_vector(pool, own_bias, bias, columns, width, 0.0),
    )


@triton.jit
def read(tile: Tile, pool: Pool, source: Product, wanted: tl.tuple, CHAINED: tl.constexpr) -> tl.tuple:
    """An Unfinished for each (module, columns) that is wanted. It calls `wait`, once the adapter is asked for."""
    places = [_locate(tile, pool, source, pair[0], pair[1]) for pair in wanted]
    wait(CHAINED)
    return [load_unfinished(place) for place in places]


@triton.jit
def load_unfinished(located: Located) -> Unfinished:
    y = tl.load(located.y, located.live & located.adaptation.inside, 0.0)
    return Unfinished(located, y, _sum_partials(located, 0))


@triton.jit
def finish(piece: Unfinished) -> tl.tensor:
    """The module's result, float32 [height, columns]."""
    located, adaptation, y = piece.located, piece.located.adaptation, piece.y.to(tl.float32)
    if adaptation.rank > 0:
        y = _expand(piece.first_low, adaptation.first_up, y)
        for first in tl.range(PANEL, adaptation.rank, PANEL, num_stages=1):
            up = _load_up(adaptation.up, adaptation.stored, first, adaptation.rank)
            y = _expand(_sum_partials(located, first), up, y)
    if adaptation.has_gain:
        y *= tl.load(adaptation.gain, adaptation.inside, 0.0)
    return y + adaptation.bias


@triton.jit
def prefetch_down(tile: Tile, pool: Pool, target: Product, start: tl.tensor, LENGTH: tl.constexpr) -> None:
    """Sends for the first PANEL ranks of what `begin` will read. It waits for the table, so it goes after `read`."""
    STEP: tl.constexpr = fitting(FETCH_BYTES, pool.matrices.dtype)
    elements = start * PANEL + tl.arange(0, power_of_two((LENGTH * PANEL + STEP - 1) // STEP)) * STEP
    wanted = elements < tl.minimum(start + LENGTH, target.inputs) * PANEL
    for span in tl.static_range(target.spans):
        down = offset_of(tile, pool, target.modules[span].entries, DOWN)
        prefetch(pool.matrices + down + elements, wanted & (down != 0))


@triton.jit
def begin(tile: Tile, pool: Pool, target: Product, part: tl.tensor, start: tl.tensor, stop: tl.tensor) -> None:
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
        total = contract(tile, target, start, stop, matrix, first < ranks)
        tl.store(partials + first, total, tile.live & (first < ranks)[None, :])


@triton.jit
def contract(
    tile: Tile,
    product: Product,
    start: tl.tensor,
    stop: tl.tensor,
    matrix: tl.tensor,
    stored: tl.tensor,
) -> tl.tensor:
    """x[:, start:stop] times those rows of some columns in the pool, given by pointers to their row 0."""
    HEIGHT: tl.constexpr = tile.rows.shape[0]
    WIDTH: tl.constexpr = matrix.shape[0]
    if HEIGHT == 1:
        # Each thread keeps sums of its own, so that threads meet only once, at the end.
        STEP: tl.constexpr = fitting(16 * threads(), matrix.dtype) // WIDTH
        LOADS: tl.constexpr = _loads_in_flight(product.inputs, product.parts * STEP)
        sums = tl.zeros((STEP, WIDTH), tl.float32)
        for first in range(start, stop, STEP * LOADS):
            loaded = ()
            for i in tl.static_range(LOADS):
                inputs = first + i * STEP + tl.arange(0, STEP)[:, None]
                x = tl.load(product.x + tile.rows * product.x_stride + inputs, inputs < stop, 0.0)
                loaded += ((x, _load_matrix(matrix, stored, inputs, stop)),)  # type: ignore[assignment]
            for i in tl.static_range(LOADS):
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


@triton.constexpr_function
def _loads_in_flight(inputs: int, step: int) -> int:
    """Of 16 bytes, for each thread: up to 12, in rounds of equal size."""
    loads = -(-inputs // step)
    rounds = -(-loads // 12)
    return -(-loads // rounds)


@triton.jit
def _load_matrix(matrix: tl.tensor, stored: tl.tensor, rows: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return tl.load(matrix[None, :] + rows * PANEL, stored[None, :] & (rows < stop), 0.0)


@triton.jit
def _load_up(up: tl.tensor, stored: tl.tensor, first: tl.tensor, rank: tl.tensor) -> tl.tensor:
    ranks = first + tl.arange(0, PANEL)[:, None]
    return tl.load(up + ranks * PANEL, stored & (ranks < rank), 0.0)


@triton.jit
def _sum_partials(located: Located, first: tl.tensor) -> tl.tensor:
    """[height, 1, PANEL]

    Its form keeps Triton from two ruinous layouts. Given one large load, it would spread `up` over threads as it
    does that load. Without the spare axis for `_expand` to sum over, every thread would repeat all of these loads.
    """
    wanted = (located.live & (first < located.adaptation.rank))[:, None, :]
    partials = [tl.load((part + first // PANEL * located.step)[:, None, :], wanted, 0.0) for part in located.partials]
    low = partials[0].to(tl.float32)
    for part in tl.static_range(1, len(partials)):
        low += partials[part]
    return low


@triton.jit
def _expand(low: tl.tensor, up: tl.tensor, y: tl.tensor) -> tl.tensor:
    low = tl.sum(low, 1)
    if y.shape[0] == 1:
        y += tl.sum(tl.reshape(low, (PANEL, 1)) * up.to(tl.float32), 0, keep_dims=True)
    else:
        y = dot(low, up, y)
    return y


@triton.jit
def _partials(product: Product, rows: tl.tensor, spans: tl.tensor, parts: tl.tensor) -> tl.tensor:
    return product.update + ((rows * product.spans + spans) * product.parts + parts) * MAX_RANK


@triton.jit
def _locate(tile: Tile, pool: Pool, source: Product, module: Module, columns: tl.tensor) -> Located:
    bias = None if source.bias is None else source.bias + module.start
    adaptation = load_adaptation(tile, pool, module.entries, bias, columns, module.width, module.run)
    y = source.y + module.start + tile.rows * source.y_stride + columns[None, :]
    partials = ()
    for part in tl.static_range(source.parts):
        first = _partials(source, tile.rows, module.span, part)
        partials += (first + tl.arange(0, PANEL)[None, :],)  # type: ignore[assignment]
    return Located(adaptation, y, tile.live, partials, PANEL)
