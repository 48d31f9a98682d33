"""Products with base weights and with adapters. Both kinds run in one phase, and `finish_tile` joins them."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from lorakeet.kernels.cpu.block import AHEAD_BYTES, BLOCK_ROWS, MOST_PANELS, STREAMS
from lorakeet.kernels.cpu.native import Bytes, Floats, as_pointer, call, is_null, kernel
from lorakeet.kernels.cpu.numerics import (
    INTEGER_LENGTH,
    ZERO,
    Form,
    add,
    copy,
    item_size,
    largest_magnitude,
    reciprocal,
    scale_by,
)
from lorakeet.kernels.cpu.structs import Batch, Product, entry_at, span_at, tile_at
from lorakeet.kernels.layout import MAX_RANK, PANEL

LINE_BYTES = 64
CACHED_BYTES = 96 << 10  # of a matrix, for all rows to meet before the next part: both fit a level 2 cache
POOL_AHEAD_BYTES = 2048
MANY_ROWS = 8  # with so many, a tile's update costs more to pass through memory than its `up` does


class Multiply(NamedTuple):
    batch: Batch
    product: Product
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


@kernel
def narrow_row(product: Product, row: int) -> None:
    """Makes the row's int16 copy, if the product wants one. Whatever writes a row of x calls this."""
    if is_null(product.narrow):
        return
    inputs, x = product.weight.inputs, product.x + row * product.x_stride
    peak, squares = max(largest_magnitude(x, inputs), float32(1e-30)), ZERO
    inverse_peak = reciprocal(peak)
    for index in range(inputs):
        squares += (x[index] * inverse_peak) ** 2
    scale = peak * max(np.sqrt(squares) / float32(INTEGER_LENGTH), float32(1 / 32767))
    target = product.narrow + row * product.narrow_stride
    target[inputs + 1 >> 1] = scale + squares * ZERO  # so that a NaN or an infinity lives on
    inverse, values = reciprocal(scale), as_pointer(target, np.int16)
    for index in range(inputs):
        values[index] = np.int32(np.rint(x[index] * inverse))


@kernel
def finish_tile(batch: Batch, product: Product, tile: int) -> None:
    """Turns its rows of y into gain * (y + update) + bias."""
    first, rows, slot, _, _ = tile_at(batch, tile)
    for span in range(product.span_count):
        module, start, width = span_at(product, span)
        rank, _, up, weight, gain, bias = entry_at(batch, slot, module)
        ys, y_stride = product.y + (first * product.y_stride + start), product.y_stride
        updates, stride = _update_at(product, first, span), product.update_stride
        postponed = _postpones_up(rows, weight)
        if rank and postponed:
            multiply_pooled(batch, ys, y_stride, updates, stride, rows, up, rank, width, 1)
        for row in range(rows):
            y = ys + row * y_stride
            if weight:
                copy(y, updates + row * stride, width)
            elif rank and not postponed:
                add(y, updates + row * stride, width)
            if gain:
                scale_by(y, batch.vectors + gain, width)
            if bias or not is_null(product.bias):
                add(y, batch.vectors + bias if bias else product.bias + start, width)


@kernel
def multiply_pooled(
    batch: Batch, out: Floats, out_stride: int, x: Floats, x_stride: int, rows: int,
    offset: int, depth: int, width: int, accumulate: int,
) -> None:  # fmt: skip
    """A tile's rows times one of an adapter's matrices."""
    step_bytes, panels = PANEL * item_size(batch.form), -(-width // PANEL)
    panel_bytes = depth * step_bytes
    group = max(1, CACHED_BYTES // (panel_bytes * MOST_PANELS)) * MOST_PANELS
    for first in range(0, panels, group):
        part = batch.matrices + (offset * item_size(batch.form) + first * panel_bytes)
        for row in range(0, rows, BLOCK_ROWS):
            call(
                batch.multiply_block,
                out + (row * out_stride + first * PANEL), out_stride, PANEL, x + row * x_stride, x_stride,
                min(BLOCK_ROWS, rows - row), part, step_bytes, depth, panel_bytes, min(group, panels - first),
                accumulate, part + POOL_AHEAD_BYTES, step_bytes, part, 0,
            )  # fmt: skip


@kernel
def _multiply_base(op: Multiply, task: int, updates: int) -> None:
    """y = W x, for all rows and this task's panels."""
    weight, rows, y_stride = op.product.weight, int(op.batch.counts[0]), op.product.y_stride
    streams, blocks = STREAMS[min(rows, BLOCK_ROWS) - 1], -(-rows // BLOCK_ROWS)
    joined = max(1, streams // op.task_panels)
    if task % joined:
        return  # with so few rows, an earlier task takes these panels too
    first, apart = task * op.task_panels, 1
    if streams == MOST_PANELS:  # long streams are read fastest, so each panel follows one of the last task's
        first, apart = task // joined, -(-op.tasks // joined)
    panels = min(joined * op.task_panels, -(-(-(-weight.outputs // PANEL) - first) // apart))
    paired = int(weight.form >= Form.INT16)
    steps, step_bytes = weight.inputs + paired >> paired, PANEL * item_size(weight.form) << paired
    x, x_stride = (op.product.narrow, op.product.narrow_stride) if paired else (op.product.x, op.product.x_stride)
    panel_bytes = weight.panel_bytes
    matrix, row = weight.values + first * panel_bytes, 0
    for block in range(blocks):
        # Only the first block of rows would wait for memory, so each fetches its share of the next task's panels.
        ahead = panel_bytes * (panels * blocks + block) // blocks if blocks > 1 else AHEAD_BYTES // streams
        aside, aside_bytes = _adapter_part(op, updates * (task * blocks + block), updates * joined, op.tasks * blocks)
        aside_step = min(-(-aside_bytes // (panels * steps)), LINE_BYTES)
        count, y = (rows - row) // (blocks - block), op.product.y + (row * y_stride + first * PANEL)
        call(
            weight.multiply_block,
            y, y_stride, apart * PANEL, x + row * x_stride, x_stride, count,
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
    """update = up (down x), plus W x if the adapter replaces W, for one span of one tile. Or only down x."""
    batch, product = op.batch, op.product
    row, rows, slot, _, _ = tile_at(batch, update // product.span_count)
    span = update % product.span_count
    module, _, width = span_at(product, span)
    rank, down, up, weight, _, _ = entry_at(batch, slot, module)
    x, x_stride, inputs = product.x + row * product.x_stride, product.x_stride, product.weight.inputs
    out, out_stride = _update_at(product, row, span), product.update_stride
    if weight:
        multiply_pooled(batch, out, out_stride, x, x_stride, rows, weight, inputs, width, 0)
    if rank and _postpones_up(rows, weight):
        multiply_pooled(batch, out, out_stride, x, x_stride, rows, down, inputs, rank, 0)
    elif rank:
        multiply_pooled(batch, scratch, MAX_RANK, x, x_stride, rows, down, inputs, rank, 0)
        multiply_pooled(batch, out, out_stride, scratch, MAX_RANK, rows, up, rank, width, weight)


@kernel
def _postpones_up(rows: int, replacement: int) -> bool:
    """Whether `finish_tile` applies `up`, straight into y."""
    return rows >= MANY_ROWS and replacement == 0


@kernel
def _update_at(product: Product, row: int, span: int) -> Floats:
    _, start, _ = span_at(product, span)
    return product.update + (row * product.update_stride + start + span * MAX_RANK)
