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

LINE_BYTES = 64
CACHED_BYTES = 96 << 10  # of a matrix, for all rows to meet before the next part: both fit a level 2 cache
STREAM_AHEAD_BYTES = 1024


class Multiply(NamedTuple):
    batch: Batch
    product: Product
    x: Floats  # product.x, or for the integer forms its narrow copy
    x_stride: int
    task_panels: int  # a power of two
    tasks: int


def multiply(op: Multiply, task: int, scratch: Floats) -> None:
    """A few panels of the base product, then an even share of the adapters' products.

    With many rows the first is bound by arithmetic and the second by memory, so the first prefetches for the second.
    """
    updates = int(op.batch.counts[1]) * op.product.span_count
    _multiply_base(op, task, updates)
    for update in range(task * updates // op.tasks, (task + 1) * updates // op.tasks):
        _multiply_adapter(op, update, scratch)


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
    target[inputs + 1 >> 1] = scale + squares * ZERO  # so that a NaN or an infinity lives on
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
    """A tile's rows times one of an adapter's matrices."""
    step_bytes, panels = PANEL * item_size(batch.form), -(-width // PANEL)
    panel_bytes = depth * step_bytes
    group = max(1, CACHED_BYTES // (panel_bytes * PANELS_AT_ONCE[0])) * PANELS_AT_ONCE[0]
    for first in range(0, panels, group):
        part = batch.matrices + (offset * item_size(batch.form) + first * panel_bytes)
        for row in range(0, rows, BLOCK_ROWS):
            call(
                batch.multiply_block,
                out + (row * out_stride + first * PANEL), out_stride, PANEL, x + row * x_stride, x_stride,
                min(BLOCK_ROWS, rows - row), part, step_bytes, depth, panel_bytes, min(group, panels - first),
                accumulate, part + 2 * STREAM_AHEAD_BYTES, step_bytes, part, 0,
            )  # fmt: skip


@kernel
def _multiply_base(op: Multiply, task: int, updates: int) -> None:
    """y = W x, for all rows and this task's panels."""
    weight, rows, y_stride = op.product.weight, int(op.batch.counts[0]), op.product.y_stride
    streams, blocks = PANELS_AT_ONCE[min(rows, BLOCK_ROWS) - 1], -(-rows // BLOCK_ROWS)
    joined = max(1, streams // op.task_panels)
    if task % joined:
        return  # with so few rows, an earlier task takes these panels too
    first, apart = task * op.task_panels, 1
    if streams == PANELS_AT_ONCE[0]:  # long streams are read fastest, so each panel follows one of the last task's
        first, apart = task // joined, -(-op.tasks // joined)
    panels = min(joined * op.task_panels, -(-(-(-weight.outputs // PANEL) - first) // apart))
    paired = int(weight.form >= Form.INT16)
    steps, step_bytes = weight.inputs + paired >> paired, PANEL * item_size(weight.form) << paired
    panel_bytes = weight.panel_bytes
    matrix, row = weight.values + first * panel_bytes, 0
    for block in range(blocks):
        # Only the first block of rows would wait for memory, so each fetches its share of the next task's panels.
        ahead = panel_bytes * (panels * blocks + block) // blocks if blocks > 1 else STREAM_AHEAD_BYTES // streams
        aside, aside_bytes = _adapter_part(op, updates * (task * blocks + block), updates * joined, op.tasks * blocks)
        aside_step = min(-(-aside_bytes // (panels * steps)), LINE_BYTES)
        count, y = (rows - row) // (blocks - block), op.product.y + (row * y_stride + first * PANEL)
        call(
            weight.multiply_block,
            y, y_stride, apart * PANEL, op.x + row * op.x_stride, op.x_stride, count,
            matrix, step_bytes, steps, apart * panel_bytes, panels, 0,
            matrix + ahead, -(-step_bytes // blocks), aside if aside_bytes else matrix, aside_step,
        )  # fmt: skip
        row += count


@kernel
def _adapter_part(op: Multiply, start: int, length: int, unit: int) -> tuple[Bytes, int]:
    """The address and size of a stretch of all the updates' factors, laid end to end with each counting `unit`."""
    update, size = start // unit, item_size(op.batch.form)
    _, _, slot, _, _ = tile_at(op.batch, update // op.product.span_count)
    module, _, width = span_at(op.product, update % op.product.span_count)
    rank, down, up, _, _, _ = entry_at(op.batch, slot, module)
    factor_bytes = (up - down + rank * width) * size  # `up` lies just after `down`
    return op.batch.matrices + (down * size + factor_bytes * (start % unit) // unit), factor_bytes * length // unit


@kernel
def _multiply_adapter(op: Multiply, update: int, scratch: Floats) -> None:
    """update = up (down x), plus W x if the adapter replaces W, for one span of one tile."""
    batch, product = op.batch, op.product
    row, rows, slot, _, _ = tile_at(batch, update // product.span_count)
    span = update % product.span_count
    module, start, width = span_at(product, span)
    rank, down, up, weight, _, _ = entry_at(batch, slot, module)
    x, x_stride, inputs = product.x + row * product.x_stride, product.x_stride, product.weight.inputs
    out, out_stride = product.update + (row * product.update_stride + start + span * PANEL), product.update_stride
    if weight:
        multiply_pooled(batch, out, out_stride, x, x_stride, rows, weight, inputs, width, 0)
    if rank:
        multiply_pooled(batch, scratch, MAX_RANK, x, x_stride, rows, down, inputs, rank, 0)
        multiply_pooled(batch, out, out_stride, scratch, MAX_RANK, rows, up, rank, width, weight)
