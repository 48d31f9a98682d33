"""The products that cuBLAS does not do: those of a single row, and those with an adapter's own weight."""

import triton
import triton.language as tl

from lorakeet.kernels.gpu.arguments import Module, Pool, Product
from lorakeet.kernels.gpu.hardware import fitting, wait
from lorakeet.kernels.gpu.pool import WEIGHT, column_starts, in_panels, offset_of
from lorakeet.kernels.gpu.tiles import TILE_ROWS, Tile, open_tile, store_rows
from lorakeet.kernels.gpu.updates import begin, contract, prefetch_down

REPLACED_COLUMNS = tl.constexpr(64)


@triton.jit(do_not_specialize_on_alignment=["tiles"])
def multiply_row(
    tiles: tl.tensor,
    pool: Pool,
    weight: tl.tensor,
    product: Product,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """y[0] = weight x[0], where weight is [y_stride, x_stride], padded with zeros

    Grid [1, parts + y_stride / OUTPUTS]. Overwrites row 0 of y and of update: the first programs begin the update
    beside the product, which takes that work off the path of the kernel before.
    """
    if tl.program_id(1) < product.parts:
        tile, start = open_tile(tiles, 1), tl.program_id(1) * PART
        prefetch_down(tile, pool, product, start, PART)
        wait(CHAINED)
        begin(tile, pool, product, tl.program_id(1), start, tl.minimum(start + PART, product.inputs))
    else:
        outputs = (tl.program_id(1) - product.parts) * OUTPUTS + tl.arange(0, OUTPUTS)
        rows = weight + outputs.to(tl.int64)[:, None] * product.x_stride
        RUN: tl.constexpr = fitting(16, weight.dtype)  # what one thread loads at once, and so can sum alone
        sums = tl.zeros((OUTPUTS, DEPTH // RUN), tl.float32)
        for first in tl.static_range(0, product.x_stride, DEPTH):
            inputs = first + tl.arange(0, DEPTH)[None, :]
            values = tl.load(rows + inputs, inputs < product.x_stride, 0.0, eviction_policy="evict_first")
            if first == 0:
                wait(CHAINED)
            x = tl.load(product.x + inputs, inputs < product.x_stride, 0.0)
            sums += tl.sum(tl.reshape(values.to(tl.float32) * x.to(tl.float32), (OUTPUTS, DEPTH // RUN, RUN)), 2)
        tl.store(product.y + outputs, tl.sum(sums, 1))


@triton.jit(do_not_specialize_on_alignment=["tiles"])
def multiply_replaced(tiles: tl.tensor, pool: Pool, product: Product) -> None:
    """y = W_s x, overwriting the base's y, for the modules whose weight the tile's adapter replaces

    Grid [tiles, any]: the programs of a tile take chunks of columns in turn.
    """
    tile = open_tile(tiles, TILE_ROWS)
    for span in tl.static_range(product.spans):
        _replace(tile, pool, product, product.modules[span])


@triton.jit
def _replace(tile: Tile, pool: Pool, product: Product, module: Module) -> None:
    weight = offset_of(tile, pool, module.entries, WEIGHT)
    if weight != 0:  # never in a padding tile, whose slot is the base's
        for first in range(tl.program_id(1) * REPLACED_COLUMNS, module.width, tl.num_programs(1) * REPLACED_COLUMNS):
            columns = first + tl.arange(0, REPLACED_COLUMNS)
            matrix = pool.matrices + weight + column_starts(columns, product.inputs)
            y = contract(tile, product, 0, product.inputs, matrix, in_panels(columns, module.width))
            store_rows(product.y + module.start, product.y_stride, tile, columns, module.width, y)
