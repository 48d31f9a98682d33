"""The kernel between the two products of a feed-forward layer."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.arguments import Pool, Product
from lorakeet.kernels.gpu.hardware import fitting, threads
from lorakeet.kernels.gpu.tiles import Tile, chunk_width, run_tile, store_rows
from lorakeet.kernels.gpu.updates import begin, finish, prefetch_down, read
from lorakeet.kernels.layout import Activation

GELU_TANH, GELU, SILU, RELU = (tl.constexpr(int(activation)) for activation in Activation)


@triton.jit(do_not_specialize_on_alignment=["tiles", "exact_gelu"])
def activate(
    tiles: tl.tensor,
    pool: Pool,
    exact_gelu: tl.tensor,
    source: Product,
    target: Product,
    ACTIVATION: tl.constexpr,
    PART: tl.constexpr,
    SINGLE: tl.constexpr,
    BEGINS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """target.x = f(result(source)); with two modules, f(the first) * the second

    Grid [tiles, parts of PART columns]. Overwrites the tile's rows of target.x and target.update.
    """
    run_tile(_activate, tiles, SINGLE, (pool, exact_gelu, source, target, ACTIVATION, PART, BEGINS, CHAINED))


@triton.jit
def _activate(
    tile: Tile,
    pool: Pool,
    exact_gelu: tl.tensor,
    source: Product,
    target: Product,
    ACTIVATION: tl.constexpr,
    PART: tl.constexpr,
    BEGINS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = chunk_width(tile.rows.shape[0], PART, fitting(2 * threads(), target.x.dtype))
    start = tl.program_id(1) * PART
    exact = tl.load(exact_gelu + tile.slot) != 0
    for offset in tl.range(0, PART, CHUNK, num_stages=1):
        columns = start + offset + tl.arange(0, CHUNK)
        pieces = read(tile, pool, source, [(module, columns) for module in source.modules], CHAINED)
        if BEGINS:
            prefetch_down(tile, pool, target, start + offset, CHUNK)
        x = _apply(finish(pieces[0]), ACTIVATION, exact)
        if source.spans == 2:
            x *= finish(pieces[1])
        store_rows(target.x, target.x_stride, tile, columns, target.inputs, x)
    if BEGINS:
        begin(tile, pool, target, tl.program_id(1), start, tl.minimum(start + PART, target.inputs))


@triton.jit
def _apply(x: tl.tensor, ACTIVATION: tl.constexpr, exact: tl.tensor) -> tl.tensor:
    if ACTIVATION == RELU:
        x = tl.where(x < 0, 0.0, x)  # a maximum would hide a NaN
    elif ACTIVATION == SILU:
        x *= tl.sigmoid(x)
    elif ACTIVATION == GELU or exact:
        x *= 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
    else:
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(z)) / 2 = sigmoid(2 z)
    return x
