"""The interface's data as the structs that compiled kernels read."""

from typing import NamedTuple

from lorakeet.kernels.cpu.native import Bytes, Float, Floats, Ints, Longs, kernel
from lorakeet.kernels.layout import Entry, Tile

TILE_COLUMNS, ENTRY_COLUMNS = len(Tile), len(Entry)


class Batch(NamedTuple):
    """Rows and AdapterPool."""

    counts: Ints
    tiles: Ints
    inputs: Ints
    pages: Ints
    last_tokens: Ints
    form: int  # of the adapters' matrices and the KV cache
    multiply_block: int  # the address of that form's product
    matrices: Bytes
    vectors: Floats
    table: Longs
    modules: int
    exact_gelu: Ints


class Matrix(NamedTuple):
    values: Bytes
    panel_bytes: int
    form: int
    multiply_block: int
    outputs: int
    inputs: int


class Product(NamedTuple):
    """A Linear. With no spans, it stands for None."""

    weight: Matrix
    bias: Floats
    spans: Longs  # [span_count, 3]
    span_count: int
    x: Floats
    x_stride: int
    narrow: Floats  # x as the integer forms take it, or None
    narrow_stride: int
    y: Floats
    y_stride: int
    update: Floats  # as y, but with MAX_RANK spare columns after each span: it may hold `down x` instead
    update_stride: int


class Normalization(NamedTuple):
    weight: Floats
    bias: Floats
    module: int
    epsilon: Float
    centered: bool


@kernel
def tile_at(batch: Batch, index: int) -> tuple[int, int, int, int, int]:
    """Its first row, row count, slot, position and first page."""
    tile = batch.tiles + index * TILE_COLUMNS
    return int(tile[0]), int(tile[1]), int(tile[2]), int(tile[3]), int(tile[4])


@kernel
def entry_at(batch: Batch, slot: int, module: int) -> tuple[int, int, int, int, int, int]:
    """The adapter's rank, and the offsets of its down, up, weight, gain and bias."""
    entry = batch.table + (slot * batch.modules + module) * ENTRY_COLUMNS
    return entry[0], entry[1], entry[2], entry[3], entry[4], entry[5]


@kernel
def span_at(product: Product, index: int) -> tuple[int, int, int]:
    """Its module, start and width."""
    span = product.spans + 3 * index
    return span[0], span[1], span[2]
