"""The kernels that take each row by itself. A task is a tile."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from lorakeet.kernels.cpu.linear import finish_tile, multiply_pooled, narrow_row
from lorakeet.kernels.cpu.native import Floats, as_pointer, is_null, kernel
from lorakeet.kernels.cpu.numerics import ONE, ZERO, Form, add, copy, exp, fill, normal_cdf, read, reciprocal, scale_by
from lorakeet.kernels.cpu.structs import Batch, Matrix, Normalization, Product, entry_at, span_at, tile_at
from lorakeet.kernels.layout import MAX_RANK, PANEL, Activation


class Embed(NamedTuple):
    batch: Batch
    table: Matrix
    module: int
    by_position: bool  # adds to the stream, which the tokens' table has set
    stream: Floats


def embed(op: Embed, task: int, scratch: Floats) -> None:
    batch, width, entries = op.batch, op.table.inputs, op.table.outputs
    first, count, slot, position, _ = tile_at(batch, task)
    rank, down, up, weight, gain, _ = entry_at(batch, slot, op.module)
    low, vector = scratch, scratch + MAX_RANK
    for row in range(first, first + count):
        index = position + row - first if op.by_position else batch.inputs[row]
        index = index if index >= 0 else batch.last_tokens[-1 - index]
        if weight:
            _read_pooled_row(batch, vector, weight, entries, index, width)
        else:
            _read_column(op.table, vector, index)
        if rank:
            _read_pooled_row(batch, low, down, entries, index, rank)
            multiply_pooled(batch, vector, 0, low, 0, 1, up, rank, width, 1)
        if gain:
            scale_by(vector, batch.vectors + gain, width)
        if op.by_position:
            add(op.stream + row * width, vector, width)
        else:
            copy(op.stream + row * width, vector, width)


class AddNorm(NamedTuple):
    batch: Batch
    source: Product
    stream: Floats
    norm: Normalization
    target: Product


def add_norm(op: AddNorm, task: int, scratch: Floats) -> None:
    first, count, slot, _, _ = tile_at(op.batch, task)
    width = op.target.weight.inputs
    finish_tile(op.batch, op.source, task)
    for row in range(first, first + count):
        stream, x = op.stream + row * width, op.target.x + row * op.target.x_stride
        if op.source.span_count:
            add(stream, op.source.y + row * op.source.y_stride, width)
        copy(x, stream, width)
        normalize(op.batch, op.norm, slot, x, width)
        narrow_row(op.target, row)


class Activate(NamedTuple):
    batch: Batch
    source: Product
    activation: int
    target: Product


def activate(op: Activate, task: int, scratch: Floats) -> None:
    first, count, slot, _, _ = tile_at(op.batch, task)
    _, _, width = span_at(op.source, 0)
    finish_tile(op.batch, op.source, task)
    for row in range(first, first + count):
        y, x = op.source.y + row * op.source.y_stride, op.target.x + row * op.target.x_stride
        if op.activation == Activation.SILU:
            for index in range(width):
                x[index] = y[index] / (ONE + exp(-y[index]))
        elif op.activation == Activation.RELU:
            for index in range(width):
                x[index] = ZERO if y[index] < ZERO else y[index]
        elif op.activation == Activation.GELU or op.batch.exact_gelu[slot]:
            for index in range(width):
                x[index] = y[index] * normal_cdf(y[index])
        else:  # (1 + tanh(z)) / 2 is the logistic function of 2z
            for index in range(width):
                z = float32((8 / np.pi) ** 0.5) * y[index] * (ONE + float32(0.044715) * y[index] * y[index])
                x[index] = y[index] / (ONE + exp(-z))
        if op.source.span_count == 2:
            scale_by(x, y + width, width)
        narrow_row(op.target, row)


class Select(NamedTuple):
    batch: Batch
    source: Floats
    source_stride: int
    target: Floats
    target_stride: int
    width: int


def select(op: Select, row: int, scratch: Floats) -> None:
    copy(op.target + row * op.target_stride, op.source + op.batch.inputs[row] * op.source_stride, op.width)


class OnProduct(NamedTuple):
    batch: Batch
    product: Product


def finish(op: OnProduct, task: int, scratch: Floats) -> None:
    finish_tile(op.batch, op.product, task)


def narrow(op: OnProduct, task: int, scratch: Floats) -> None:
    first, count, _, _, _ = tile_at(op.batch, task)
    for row in range(first, first + count):
        narrow_row(op.product, row)


@kernel
def normalize(batch: Batch, norm: Normalization, slot: int, x: Floats, width: int) -> None:
    """In place."""
    _, _, _, own_weight, _, own_bias = entry_at(batch, slot, norm.module)
    weight = batch.vectors + own_weight if own_weight else norm.weight
    mean = squares = ZERO
    if norm.centered:
        for index in range(width):
            mean += x[index]
        mean /= float32(width)
    for index in range(width):
        x[index] -= mean
        squares += x[index] * x[index]
    scale = reciprocal(np.sqrt(squares / float32(width) + norm.epsilon))
    for index in range(width):
        x[index] *= scale * weight[index]
    if own_bias or not is_null(norm.bias):
        add(x, batch.vectors + own_bias if own_bias else norm.bias, width)


@kernel
def _read_pooled_row(batch: Batch, target: Floats, offset: int, depth: int, row: int, width: int) -> None:
    fill(target, ZERO, -(-width // PANEL) * PANEL)
    for column in range(width):
        target[column] = read(
            batch.form, batch.matrices, offset + (column // PANEL * depth + row) * PANEL + column % PANEL
        )


@kernel
def _read_column(matrix: Matrix, target: Floats, column: int) -> None:
    """A table is packed as the head that may share it, so that its rows are columns."""
    paired = int(matrix.form >= Form.INT16)
    panel, lane = matrix.values + column // PANEL * matrix.panel_bytes, column % PANEL
    scale = as_pointer(panel + matrix.panel_bytes, float32)[lane - PANEL] if paired else ONE
    for depth in range(matrix.inputs):
        place = (depth >> paired) * PANEL + lane
        target[depth] = scale * read(matrix.form, panel, (place << paired) + (depth & paired))
