"""Paged attention, a block of positions at a time with a running softmax.

A program takes one tile and several query heads that share a key head, as the rows of one matrix, so that it reads
each key once for all of them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lorakeet.kernels.gpu.arguments import Pool, Product
from lorakeet.kernels.gpu.hardware import FETCH_BYTES, dot, fitting, power_of_two, prefetch
from lorakeet.kernels.gpu.heads import (
    Heads,
    cache_rows,
    dimensions,
    finish_heads,
    head_columns,
    load_turn,
    own_cache_rows,
    read_heads,
    store_cache,
)
from lorakeet.kernels.gpu.tiles import Tile, run_tile, store_rows
from lorakeet.kernels.gpu.updates import begin, prefetch_down

LOG2_E = tl.constexpr(1.4426950408889634)
SHARE = tl.constexpr(256)  # a context is divided among programs in multiples of this many positions


class Division(NamedTuple):
    """How the work is divided. With few rows, long contexts are split among several programs to fill the chip."""

    outputs: tl.tensor  # float32 [tiles, groups, splits, a group's heads, lanes]; None for a single split
    weights: tl.tensor  # the same with 1 for lanes: log2 of the split's softmax denominator
    arrivals: tl.tensor  # int32 [tiles, groups]: zeros before and after
    splits: tl.constexpr
    group: tl.constexpr  # query heads in a program, a power of two
    block: tl.constexpr  # positions in a step


@triton.jit(do_not_specialize_on_alignment=["tiles", "pages"])
def attend(
    tiles: tl.tensor,
    pages: tl.tensor,
    pool: Pool,
    source: Product,
    heads: Heads,
    target: Product,
    division: Division,
    DECODING: tl.constexpr,
    BEGINS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """target.x = softmax(scale * RoPE(norm(q)) K^T) V, where q, k, v = result(source)

    Grid [tiles, groups of query heads, splits]. Overwrites the tile's rows of target.x and target.update.
    When DECODING it also puts k and v in the cache; otherwise `fill_cache` has.
    """
    run_tile(_attend, tiles, DECODING, (pages, pool, source, heads, target, division, DECODING, BEGINS, CHAINED))


@triton.jit
def _attend(
    tile: Tile,
    pages: tl.tensor,
    pool: Pool,
    source: Product,
    heads: Heads,
    target: Product,
    division: Division,
    DECODING: tl.constexpr,
    BEGINS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = tile.rows.shape[0]
    SHARING: tl.constexpr = heads.heads // heads.kv_heads
    GROUPS: tl.constexpr = (SHARING + division.group - 1) // division.group  # for each key head
    GROUP: tl.constexpr = _matrix_heads(HEIGHT, division.group)
    kv_head = tl.program_id(1) // GROUPS
    head = kv_head * SHARING + tl.program_id(1) % GROUPS * division.group
    count = tl.minimum((kv_head + 1) * SHARING - head, division.group)
    start, stop = tl.maximum(tile.position + 1 - heads.window, 0), tile.position + tile.count
    splits = 1
    if division.splits > 1:
        share = tl.cdiv(stop - start, division.splits * SHARE) * SHARE
        splits = tl.cdiv(stop - start, share)
        start += tl.program_id(2) * share
        stop = tl.minimum(start + share, stop)
    if start < stop:
        columns = head_columns(heads, source.modules[0], head, count, GROUP)
        turn, own_rows = load_turn(tile, heads), own_cache_rows(tile, pages, heads, kv_head)
        if CHAINED:
            _prefetch_cache(tile, pages, heads, kv_head, start, stop)
        query, key, value = read_heads(tile, pool, source, heads, kv_head, columns, CHAINED)
        if not CHAINED and HEIGHT == 1:
            _prefetch_cache(tile, pages, heads, kv_head, start, stop)
        if BEGINS:
            prefetch_down(tile, pool, target, head * heads.size, min(SHARING, division.group) * heads.size)
        if DECODING and stop > tile.position:  # each program that will read them writes them, all alike
            store_cache(tile, pool, heads, key, value, turn, own_rows)
        queries = finish_heads(tile, pool, heads, query, heads.query_norm, turn).to(target.x.dtype.element_ty)
        tl.debug_barrier()  # other threads wrote this key and value
        x, weight = _weigh_values(tile, pages, heads, kv_head, queries, start, stop, division.block)
        complete = splits == 1
        if division.splits > 1 and splits > 1:
            x, complete = _join_splits(division, splits, x, weight)
        if complete:
            by_row = tl.reshape(x, (HEIGHT, GROUP * heads.lanes))
            store_rows(target.x, target.x_stride, tile, columns, target.inputs, by_row)
            if BEGINS:
                begin(tile, pool, target, tl.program_id(1), head * heads.size, (head + count) * heads.size)


@triton.constexpr_function
def _matrix_heads(height: int, group: int) -> int:
    """Empty heads fill a lone row's matrix up to four rows, which the tensor cores do at no cost."""
    return max(group, 4 // height)


@triton.jit
def _prefetch_cache(
    tile: Tile, pages: tl.tensor, heads: Heads, kv_head: tl.tensor, start: tl.tensor, stop: tl.tensor
) -> None:
    STEP: tl.constexpr = fitting(FETCH_BYTES, heads.key_cache.dtype)
    positions = start + tl.arange(0, SHARE)
    rows = cache_rows(tile, pages, heads, kv_head, positions, positions < stop)
    for column in tl.static_range(0, heads.size, STEP):
        prefetch(heads.key_cache + rows + column, positions < stop)
        prefetch(heads.value_cache + rows + column, positions < stop)


@triton.jit
def _weigh_values(
    tile: Tile,
    pages: tl.tensor,
    heads: Heads,
    kv_head: tl.tensor,
    queries: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Attention over the positions from start to stop, and log2 of its denominator. No other position is read."""
    ROWS: tl.constexpr = queries.shape[0]
    own = tile.position + tl.minimum(tl.arange(0, ROWS)[:, None] // (ROWS // tile.rows.shape[0]), tile.count - 1)
    columns = dimensions(heads, tl.arange(0, heads.lanes))[None, :]
    top = tl.full((ROWS, 1), -1e38, tl.float32)  # finite, so that a block with nothing visible gives no NaN
    total, x = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, heads.lanes), tl.float32)
    for first in range(start, stop, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        offsets = cache_rows(tile, pages, heads, kv_head, positions, positions < stop)[:, None] + columns
        wanted = (positions < stop)[:, None] & (columns < heads.size)
        keys, values = (
            tl.load(heads.key_cache + offsets, wanted, 0.0),
            tl.load(heads.value_cache + offsets, wanted, 0.0),
        )
        scores = dot(queries, tl.trans(keys), tl.zeros((ROWS, BLOCK), tl.float32)) * (heads.scale * LOG2_E)
        visible = (positions[None, :] <= tl.minimum(own, stop - 1)) & (positions[None, :] > own - heads.window)
        scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        odds, fading = tl.exp2(scores - new_top), tl.exp2(top - new_top)
        x = dot(odds, values, x * fading)
        top, total = new_top, total * fading + tl.sum(odds, 1, keep_dims=True)
    return x / total, top + tl.log2(total)


@triton.jit
def _join_splits(division: Division, splits: tl.tensor, x: tl.tensor, weight: tl.tensor) -> tl.tuple:
    """Leaves this split's result. The last to arrive gets the whole, summed in a fixed order, and True."""
    HEADS: tl.constexpr = x.shape[0]
    LANES: tl.constexpr = x.shape[1]
    team = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    heads, lanes = team * division.splits * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, LANES)[None, :]
    tl.store(division.outputs + (heads + tl.program_id(2) * HEADS) * LANES + lanes, x)
    tl.store(division.weights + heads + tl.program_id(2) * HEADS, weight)
    tl.debug_barrier()  # every thread's stores come before the one thread's count
    last = tl.atomic_add(division.arrivals + team, 1, sem="acq_rel", scope="gpu") == splits - 1
    if last:
        tl.store(division.arrivals + team, 0)
        split = tl.arange(0, power_of_two(division.splits))[:, None, None]
        rows = heads[None, :, :] + split * HEADS
        weights = tl.load(division.weights + rows, split < splits, -float("inf"), cache_modifier=".cg")
        outputs = tl.load(
            division.outputs + rows * LANES + lanes[None, :, :], split < splits, 0.0, cache_modifier=".cg"
        )
        odds = tl.exp2(weights - tl.max(weights, 0, keep_dims=True))
        x = tl.sum(outputs * odds, 0) / tl.sum(odds, 0)
    return x, last
