"""Products with base weights and with adapters. Both kinds run in one phase, and `finish_row` joins them."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from lorakeet.kernels.cpu.block import BLOCK_ROWS, PANELS_AT_ONCE
from lorakeet.kernels.cpu.native import Bytes, Floats, as_pointer, call, is_null, kernel
from lorakeet.kernels.cpu.numerics import (
    INTEGER_LENGTH,
    ONE,
    ZERO,
    Form,
    add,
    copy,
    item_size,
    largest,
    scale_by,
)
from lorakeet.kernels.cpu.structs import Batch, Product, entry_at, span_at, tile_at
from lorakeet.kernels.layout import MAX_RANK, PANEL

GROUP_BYTES = 96 << 10  # of a matrix that all rows meet before the next part: it and the next fit a level 2 cache
STREAM_AHEAD_BYTES = 1024


class Multiply(NamedTuple):
    batch: Batch
    product: Product
    x: Floats  # product.x, or for the integer forms its narrow copy
    x_stride: int
    x_scales: Floats  # by row, for integers
    task_panels: int  # a power of two


def multiply_base(op: Multiply, task: int, scratch: Floats) -> None:
    """y = W x, for all rows and a few panels of columns."""
    weight, rows, y_stride = op.product.weight, int(op.batch.counts[0]), op.product.y_stride
    first, width = task * op.task_panels * PANEL, max(op.task_panels, _panels_at_once(rows)) * PANEL
    if first % width:
        return  # with so few rows, an earlier task takes these panels too
    width, y = min(width, weight.outputs - first), op.product.y + first
    depth = weight.inputs + (weight.inputs % 2 if weight.form >= Form.INT16 else 0)
    matrix = weight.values + first * depth * item_size(weight.form)
    _multiply(weight.multiply_block, weight.form, y, y_stride, op.x, op.x_stride, rows, matrix, depth, width, 0)
    if not is_null(weight.scales):
        scales = weight.scales + first
        for row in range(rows):
            out, row_scale = y + row * y_stride, op.x_scales[row]
            for column in range(width):
                out[column] *= row_scale * scales[column]


def multiply_adapter(op: Multiply, task: int, scratch: Floats) -> None:
    """update = up (down x), plus W x if the adapter replaces W, for one span of one tile."""
    batch, product = op.batch, op.product
    row, rows, slot, _, _ = tile_at(batch, task // product.span_count)
    span = task % product.span_count
    module, start, width = span_at(product, span)
    rank, down, up, weight, _, _ = entry_at(batch, slot, module)
    x, x_stride, inputs = product.x + row * product.x_stride, product.x_stride, product.weight.inputs
    out, out_stride = product.update + (row * product.update_stride + start + span * PANEL), product.update_stride
    if weight:
        multiply_pooled(batch, out, out_stride, x, x_stride, rows, weight, inputs, width, 0)
    if rank:
        multiply_pooled(batch, scratch, MAX_RANK, x, x_stride, rows, down, inputs, rank, 0)
        multiply_pooled(batch, out, out_stride, scratch, MAX_RANK, rows, up, rank, width, weight)


def narrow(op: Multiply, row: int, scratch: Floats) -> None:
    """One row of x as int16, for the integer forms."""
    inputs, x = op.product.weight.inputs, op.product.x + row * op.product.x_stride
    target = op.x + row * op.x_stride
    for index in range(inputs):
        scratch[index] = abs(x[index])
    peak, squares = max(largest(scratch, inputs), float32(1e-30)), ZERO
    inverse_peak = ONE / peak
    for index in range(inputs):
        squares += (x[index] * inverse_peak) ** 2
    scale = peak * max(np.sqrt(squares) / float32(INTEGER_LENGTH), float32(1 / 32767))
    op.x_scales[row] = scale + squares * ZERO  # so that a NaN or an infinity lives on
    inverse, values = ONE / scale, as_pointer(target, np.int16)
    for index in range(inputs):
        values[index] = np.int32(np.rint(x[index] * inverse))


@kernel
def finish_row(batch: Batch, product: Product, row: int, slot: int) -> Floats:
    """Turns one row of y into gain * (y + update) + bias, and returns it."""
    y = product.y + row * product.y_stride
    for span in range(product.span_count):
        module, start, width = span_at(product, span)
        rank, _, _, weight, gain, bias = entry_at(batch, slot, module)
        update = product.update + (row * product.update_stride + start + span * PANEL)
        if weight:
            copy(y + start, update, width)
        elif rank:
            add(y + start, update, width)
        if gain:
            scale_by(y + start, batch.vectors + gain, width)
        if bias or not is_null(product.bias):
            add(y + start, batch.vectors + bias if bias else product.bias + start, width)
    return y


@kernel
def multiply_pooled(
    batch: Batch, out: Floats, out_stride: int, x: Floats, x_stride: int, rows: int,
    offset: int, depth: int, width: int, accumulate: int,
) -> None:  # fmt: skip
    matrix = batch.matrices + offset * item_size(batch.form)
    _multiply(batch.multiply_block, batch.form, out, out_stride, x, x_stride, rows, matrix, depth, width, accumulate)


@kernel
def _multiply(
    multiply_block: int, form: int, out: Floats, out_stride: int, x: Floats, x_stride: int, rows: int,
    matrix: Bytes, depth: int, width: int, accumulate: int,
) -> None:  # fmt: skip
    """Any number of rows times a matrix in panels, read from memory once."""
    steps = depth // 2 if form >= Form.INT16 else depth
    panel_bytes, panels, blocks = depth * PANEL * item_size(form), -(-width // PANEL), -(-rows // BLOCK_ROWS)
    step_bytes = panel_bytes // steps
    streams = min(panels, _panels_at_once(rows))
    # Panels shorter than a memory page are one stream, however many are read at once.
    stream_ahead = STREAM_AHEAD_BYTES // streams if panel_bytes >= 4096 else STREAM_AHEAD_BYTES + streams * panel_bytes
    group = max(1, GROUP_BYTES // (panel_bytes * streams)) * streams
    for first in range(0, panels, group):
        count, part, row = min(group, panels - first), matrix + first * panel_bytes, 0
        for block in range(blocks):
            # Only the first block of rows would wait for memory. So each fetches its share of the next group.
            distance = stream_ahead if blocks == 1 else count * panel_bytes * (blocks + block) // blocks
            block_rows = (rows - row) // (blocks - block)
            call(
                multiply_block,
                out + (row * out_stride + first * PANEL), out_stride, x + row * x_stride, x_stride, block_rows,
                part, step_bytes, steps, panel_bytes, count, accumulate, part + distance, -(-step_bytes // blocks),
            )  # fmt: skip
            row += block_rows


@kernel
def _panels_at_once(rows: int) -> int:
    return PANELS_AT_ONCE[min(rows, BLOCK_ROWS) - 1]
