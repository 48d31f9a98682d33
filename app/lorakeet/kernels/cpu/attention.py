"""Paged attention. For each head, a page of keys is a panel [head_dim, PAGE], and one of values [PAGE, head_dim]."""

from typing import NamedTuple

from lorakeet.kernels.cpu.block import BLOCK_ROWS
from lorakeet.kernels.cpu.linear import finish_tile
from lorakeet.kernels.cpu.native import Bytes, Float, Floats, call, is_null, kernel
from lorakeet.kernels.cpu.numerics import NEVER, copy, exponentiate, fill, item_size, largest, reciprocal, write
from lorakeet.kernels.cpu.rowwise import normalize
from lorakeet.kernels.cpu.structs import Batch, Normalization, Product, tile_at
from lorakeet.kernels.layout import PAGE, PANEL


class Attend(NamedTuple):
    batch: Batch
    source: Product
    target: Product
    heads: int
    kv_heads: int
    head_dim: int
    padded_dim: int
    scale: Float
    window: int
    rope: Floats
    query_norm: Normalization
    key_norm: Normalization
    keys: Bytes
    values: Bytes
    multiply_keys: int  # the addresses of their products
    multiply_values: int


def scratch_size(visible: int, padded_dim: int) -> int:
    return BLOCK_ROWS * (1 + 2 * padded_dim + visible + BLOCK_ROWS + 2 * PAGE) + PANEL


def write_cache(op: Attend, task: int, scratch: Floats) -> None:
    """For one tile: finishes q, k and v in source.y, and puts k and v into the cache."""
    batch, head_dim, size = op.batch, op.head_dim, item_size(op.batch.form)
    first, count, slot, start, pages = tile_at(batch, task)
    finish_tile(batch, op.source, task)
    for position in range(start, start + count):
        y = op.source.y + (first + position - start) * op.source.y_stride
        for head in range(op.heads + op.kv_heads):
            if not is_null(op.query_norm.weight):
                normalize(batch, op.query_norm if head < op.heads else op.key_norm, slot, y + head * head_dim, head_dim)
            if not is_null(op.rope):
                _rotate(y + head * head_dim, op.rope + position * head_dim, head_dim // 2)
        for head in range(op.kv_heads):
            page, place = _page_offset(op, pages + position // PAGE, head), position % PAGE
            key = y + (op.heads + head) * head_dim
            write(batch.form, op.keys + (page + place * size), PAGE, key, head_dim)
            write(
                batch.form, op.values + (page + place * op.padded_dim * size), 1, key + op.kv_heads * head_dim, head_dim
            )


def attend(op: Attend, task: int, scratch: Floats) -> None:
    """For one tile and one KV head, whose queries are taken a block at a time."""
    first, count, _, start, pages = tile_at(op.batch, task // op.kv_heads)
    kv_head, group, head_dim, width = task % op.kv_heads, op.heads // op.kv_heads, op.head_dim, op.padded_dim
    totals, queries = scratch, scratch + PANEL
    mixed, scores = queries + BLOCK_ROWS * width, queries + 2 * BLOCK_ROWS * width
    for block in range(0, count * group, BLOCK_ROWS):
        rows = min(BLOCK_ROWS, count * group - block)
        begin = max(0, start + block // group + 1 - op.window) // PAGE * PAGE
        end = start + (block + rows - 1) // group + 1
        stride = -(-(end - begin) // PAGE) * PAGE
        for row in range(rows):
            token, head = divmod(block + row, group)
            query = op.source.y + ((first + token) * op.source.y_stride + (kv_head * group + head) * head_dim)
            copy(queries + row * width, query, head_dim)
        _score(op, scores, stride, queries, rows, pages + begin // PAGE, kv_head)
        for row in range(rows):
            last = start + (block + row) // group + 1 - begin
            totals[row] = _weigh(scores + row * stride, max(0, last - op.window), last, stride, op.scale)
        _mix(op, mixed, scores, stride, rows, pages + begin // PAGE, kv_head, end - begin)
        for row in range(rows):
            token, head = divmod(block + row, group)
            out = op.target.x + ((first + token) * op.target.x_stride + (kv_head * group + head) * head_dim)
            share, source = reciprocal(totals[row]), mixed + row * width
            for index in range(head_dim):
                out[index] = source[index] * share


@kernel
def _score(op: Attend, scores: Floats, stride: int, queries: Floats, rows: int, pages: int, kv_head: int) -> None:
    head_bytes = _head_bytes(op)
    call(
        op.multiply_keys,
        scores, stride, queries, op.padded_dim, rows,
        op.keys + kv_head * head_bytes, PAGE * item_size(op.batch.form), op.head_dim, 0, stride // PAGE,
        op.batch.pages + pages, op.kv_heads * head_bytes, op.values + _page_offset(op, pages, kv_head),
    )  # fmt: skip


@kernel
def _weigh(scores: Floats, first: int, last: int, length: int, scale: Float) -> Float:
    """The softmax's numerators over [first, last), and zero elsewhere. Returns their sum."""
    fill(scores, NEVER, first)
    fill(scores + last, NEVER, length - last)
    return exponentiate(scores, length, largest(scores, length), scale)  # whole pages leave no lanes over


@kernel
def _mix(
    op: Attend, mixed: Floats, weights: Floats, stride: int, rows: int, pages: int, kv_head: int, length: int
) -> None:
    """Reads nothing past `length`: that may be another request's NaN, which no zero would hide."""
    size, head_bytes = item_size(op.batch.form), _head_bytes(op)
    call(
        op.multiply_values,
        mixed, op.padded_dim, weights, stride, rows,
        op.values + kv_head * head_bytes, op.padded_dim * size, length, PANEL * size, op.padded_dim // PANEL,
        op.batch.pages + pages, op.kv_heads * head_bytes, op.values + _page_offset(op, pages, kv_head),
    )  # fmt: skip


@kernel
def _page_offset(op: Attend, page_index: int, kv_head: int) -> int:
    page: int = op.batch.pages[page_index]
    return (page * op.kv_heads + kv_head) * _head_bytes(op)


@kernel
def _head_bytes(op: Attend) -> int:
    """Of one head's keys, or values, in a page."""
    return PAGE * op.padded_dim * item_size(op.batch.form)


@kernel
def _rotate(x: Floats, rope: Floats, half: int) -> None:
    for index in range(half):
        first, second, cos, sin = x[index], x[half + index], rope[index], rope[half + index]
        x[index], x[half + index] = first * cos - second * sin, second * cos + first * sin
