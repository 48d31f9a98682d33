"""Queries, keys and values on their way from the product into attention and into the cache.

A head lies in a power of two of lanes, with each half of it at the start of a half of the lanes. So RoPE's pairs are
half the lanes apart, whatever the head's size.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lorakeet.kernels import layout
from lorakeet.kernels.gpu.arguments import Module, Pool, Product
from lorakeet.kernels.gpu.norms import load_affine, measure, normalize
from lorakeet.kernels.gpu.tiles import Tile, run_tile
from lorakeet.kernels.gpu.updates import Unfinished, finish, read

PAGE = tl.constexpr(layout.PAGE)
NOWHERE = tl.constexpr(1 << 24)  # added to the index of an empty lane, to put it past every width


class Heads(NamedTuple):
    """`interface.Attention`, for a kernel."""

    key_cache: tl.tensor  # [pages, kv_heads, PAGE, stride]
    value_cache: tl.tensor
    rope: tl.tensor  # or None
    query_norm: tl.tuple  # a Normalizer, if `normed`
    key_norm: tl.tuple
    scale: tl.tensor
    heads: tl.constexpr
    kv_heads: tl.constexpr
    size: tl.constexpr
    stride: tl.constexpr
    lanes: tl.constexpr
    window: tl.constexpr
    normed: tl.constexpr


class Turn(NamedTuple):
    cos: tl.tensor  # [height, 1, lanes / 2]
    sin: tl.tensor


@triton.jit
def dimensions(heads: Heads, lanes: tl.tensor) -> tl.tensor:
    """Which of a head's values each lane holds."""
    HALF: tl.constexpr = (heads.size + 1) // 2
    within = lanes % (heads.lanes // 2)
    dimension = lanes // (heads.lanes // 2) * HALF + within
    return dimension + ((within >= HALF) | (dimension >= heads.size)).to(tl.int32) * NOWHERE


@triton.jit
def head_columns(heads: Heads, module: Module, first: tl.tensor, count: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """[COUNT * lanes] columns of a module, for `count` heads from `first`, counted over all of q, k and v."""
    lanes = tl.arange(0, COUNT * heads.lanes)
    head = lanes // heads.lanes
    starts = (first + head) * heads.size - module.start + (head >= count).to(tl.int32) * NOWHERE
    columns = starts + dimensions(heads, lanes % heads.lanes)
    return tl.max_contiguous(tl.multiple_of(columns, module.run), module.run)


@triton.jit
def read_heads(
    tile: Tile, pool: Pool, source: Product, heads: Heads, kv_head: tl.tensor, queries: tl.tensor, CHAINED: tl.constexpr
) -> tl.tuple:
    """The unfinished queries in these columns, key and value. The compiler drops the loads of any that go unused."""
    key = head_columns(heads, source.modules[1], kv_head + heads.heads, 1, 1)
    value = head_columns(heads, source.modules[2], kv_head + heads.heads + heads.kv_heads, 1, 1)
    return read(
        tile,
        pool,
        source,
        ((source.modules[0], queries), (source.modules[1], key), (source.modules[2], value)),
        CHAINED,
    )


@triton.jit
def cache_rows(
    tile: Tile, pages: tl.tensor, heads: Heads, kv_head: tl.tensor, positions: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Where these positions of the tile's sequence begin, in the keys or the values."""
    page = tl.load(pages + tile.pages + positions // PAGE, wanted, 0).to(tl.int64)
    return ((page * heads.kv_heads + kv_head) * PAGE + positions % PAGE) * heads.stride


@triton.jit
def own_cache_rows(tile: Tile, pages: tl.tensor, heads: Heads, kv_head: tl.tensor) -> tl.tensor:
    return cache_rows(tile, pages, heads, kv_head, tile.position + tl.arange(0, tile.rows.shape[0])[:, None], tile.live)


@triton.jit
def load_turn(tile: Tile, heads: Heads) -> Turn:
    """The rotation at the tile's positions; zeros, and unused, if the model has no RoPE."""
    HEIGHT: tl.constexpr = tile.rows.shape[0]
    if heads.rope is None:
        cos = tl.zeros((HEIGHT, 1, heads.lanes // 2), tl.float32)
        sin = cos
    else:
        pairs = tl.arange(0, heads.lanes // 2)[None, None, :]
        angles = heads.rope + (tile.position + tl.arange(0, HEIGHT)[:, None, None]) * heads.size + pairs
        wanted = tile.live[:, :, None] & (pairs < heads.size // 2)
        cos, sin = tl.load(angles, wanted, 0.0), tl.load(angles + heads.size // 2, wanted, 0.0)
    return Turn(cos, sin)


@triton.jit
def finish_heads(tile: Tile, pool: Pool, heads: Heads, piece: Unfinished, norm: tl.tuple, turn: Turn) -> tl.tensor:
    """RoPE(norm(result)) for queries or keys, as [height * heads, lanes]."""
    HEIGHT: tl.constexpr = piece.y.shape[0]
    COUNT: tl.constexpr = piece.y.shape[1] // heads.lanes
    x = tl.reshape(finish(piece), (HEIGHT * COUNT, heads.lanes))
    if heads.normed:
        columns = dimensions(heads, tl.arange(0, heads.lanes))
        x = normalize(x, norm, measure(x, norm, columns, heads.size), load_affine(tile, pool, norm, columns))
    if heads.rope is not None:
        first, second = tl.split(tl.permute(tl.reshape(x, (HEIGHT, COUNT, 2, heads.lanes // 2)), (0, 1, 3, 2)))
        pairs = tl.join(first * turn.cos - second * turn.sin, second * turn.cos + first * turn.sin)
        x = tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), (HEIGHT * COUNT, heads.lanes))
    return x


@triton.jit
def store_cache(
    tile: Tile, pool: Pool, heads: Heads, key: Unfinished, value: Unfinished, turn: Turn, rows: tl.tensor
) -> None:
    columns = dimensions(heads, tl.arange(0, heads.lanes))[None, :]
    wanted = tile.live & (columns < heads.size)
    tl.store(heads.key_cache + rows + columns, finish_heads(tile, pool, heads, key, heads.key_norm, turn), wanted)
    tl.store(heads.value_cache + rows + columns, finish(value), wanted)


@triton.jit(do_not_specialize_on_alignment=["tiles", "pages"])
def fill_cache(tiles: tl.tensor, pages: tl.tensor, pool: Pool, source: Product, heads: Heads) -> None:
    """keys[position] = RoPE(norm(k)); values[position] = v, where q, k, v = result(source)

    Grid [tiles, kv_heads]. Overwrites the cache at the tile's positions.
    """
    run_tile(_fill_cache, tiles, False, (pages, pool, source, heads))


@triton.jit
def _fill_cache(tile: Tile, pages: tl.tensor, pool: Pool, source: Product, heads: Heads) -> None:
    kv_head = tl.program_id(1)
    turn, rows = load_turn(tile, heads), own_cache_rows(tile, pages, heads, kv_head)
    _, key, value = read_heads(tile, pool, source, heads, kv_head, tl.arange(0, heads.lanes), False)
    store_cache(tile, pool, heads, key, value, turn, rows)
