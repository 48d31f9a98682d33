"""LayerNorm and RMSNorm, and the kernel that adds a product to the residual stream and normalizes it."""

from typing import NamedTuple

import triton
import triton.language as tl

from lorakeet.kernels.gpu.arguments import Normalizer, Pool, Product
from lorakeet.kernels.gpu.hardware import fitting, threads, wait
from lorakeet.kernels.gpu.pool import BIAS, WEIGHT, load_vector, offset_of
from lorakeet.kernels.gpu.tiles import Tile, chunk_width, load_rows, run_tile, store_rows
from lorakeet.kernels.gpu.updates import begin, finish, prefetch_down, read


class Affine(NamedTuple):
    weight: tl.tensor
    bias: tl.tensor


class Moments(NamedTuple):
    mean: tl.tensor  # 0 for RMSNorm
    squares: tl.tensor  # the sum of squared distances from it


@triton.jit
def load_affine(tile: Tile, pool: Pool, norm: Normalizer, columns: tl.tensor) -> Affine:
    weight, bias = offset_of(tile, pool, norm.entries, WEIGHT), offset_of(tile, pool, norm.entries, BIAS)
    return Affine(
        load_vector(pool, weight, norm.weight, columns, norm.width, 0.0),
        load_vector(pool, bias, norm.bias, columns, norm.width, 0.0),
    )


@triton.jit
def measure(x: tl.tensor, norm: Normalizer, columns: tl.tensor, count: tl.tensor) -> Moments:
    """Of each row of x, which holds `count` of the norm's columns and zeros beside them."""
    mean = tl.zeros((x.shape[0], 1), tl.float32)
    if norm.centered:
        mean = tl.sum(x, 1, keep_dims=True) / count
        x = tl.where((columns < norm.width)[None, :], x - mean, 0.0)
    return Moments(mean, tl.sum(x * x, 1, keep_dims=True))


@triton.jit
def normalize(x: tl.tensor, norm: Normalizer, moments: Moments, affine: Affine) -> tl.tensor:
    return (x - moments.mean) * tl.rsqrt(moments.squares / norm.width + norm.epsilon) * affine.weight + affine.bias


@triton.jit(do_not_specialize_on_alignment=["tiles"])
def add_norm(
    tiles: tl.tensor,
    pool: Pool,
    source: Product,
    stream: tl.tensor,
    norm: Normalizer,
    target: Product,
    SINGLE: tl.constexpr,
    ADDS: tl.constexpr,
    BEGINS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """stream += result(source), if ADDS; target.x = norm(stream)

    Grid [tiles]: a norm needs its whole row. Overwrites the tile's rows of stream, target.x and target.update.
    """
    run_tile(_add_norm, tiles, SINGLE, (pool, source, stream, norm, target, ADDS, BEGINS, CHAINED))


@triton.jit
def _add_norm(
    tile: Tile,
    pool: Pool,
    source: Product,
    stream: tl.tensor,
    norm: Normalizer,
    target: Product,
    ADDS: tl.constexpr,
    BEGINS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = chunk_width(tile.rows.shape[0], norm.width, fitting(4 * threads(), target.x.dtype))
    columns = tl.arange(0, CHUNK)
    if norm.width <= CHUNK:
        affine = load_affine(tile, pool, norm, columns)
        x = _add(tile, pool, source, stream, target, 0, CHUNK, ADDS, BEGINS, CHAINED)
        x = normalize(x, norm, measure(x, norm, columns, norm.width), affine)
        store_rows(target.x, target.x_stride, tile, columns, norm.width, x)
    else:
        moments = Moments(tl.zeros(tile.rows.shape, tl.float32), tl.zeros(tile.rows.shape, tl.float32))
        for start in tl.range(0, norm.width, CHUNK, num_stages=1):
            count = tl.minimum(norm.width - start, CHUNK)
            x = _add(tile, pool, source, stream, target, start, CHUNK, ADDS, BEGINS, CHAINED)
            moments = _merge(moments, start, measure(x, norm, start + columns, count), count)
        tl.debug_barrier()  # other threads wrote this stream
        for start in range(0, norm.width, CHUNK):
            affine = load_affine(tile, pool, norm, start + columns)
            x = normalize(load_rows(stream, norm.width, tile, start + columns, norm.width), norm, moments, affine)
            store_rows(target.x, target.x_stride, tile, start + columns, norm.width, x)
    if BEGINS:
        begin(tile, pool, target, 0, 0, norm.width)


@triton.jit
def _add(
    tile: Tile,
    pool: Pool,
    source: Product,
    stream: tl.tensor,
    target: Product,
    start: tl.tensor,
    CHUNK: tl.constexpr,
    ADDS: tl.constexpr,
    BEGINS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> tl.tensor:
    """Brings a chunk of the stream up to date, and returns it."""
    columns = start + tl.arange(0, CHUNK)
    if ADDS:
        pieces = read(tile, pool, source, ((source.modules[0], columns),), CHAINED)
    else:
        wait(CHAINED)
    x = load_rows(stream, target.inputs, tile, columns, target.inputs)
    if BEGINS:
        prefetch_down(tile, pool, target, start, CHUNK)
    if ADDS:
        x += finish(pieces[0])
        tl.debug_barrier()  # several threads may hold one element: all have read it before one overwrites it
        store_rows(stream, target.inputs, tile, columns, target.inputs, x)
    return x


@triton.jit
def _merge(old: Moments, old_count: tl.tensor, new: Moments, new_count: tl.tensor) -> Moments:
    """Chan's formula, which unlike a sum of raw squares keeps its precision when the mean is large."""
    shift, share = new.mean - old.mean, new_count / (old_count + new_count)
    return Moments(old.mean + shift * share, old.squares + new.squares + shift * shift * old_count * share)
