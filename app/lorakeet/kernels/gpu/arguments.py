"""The interface's data as kernels take it: tuples of pointers and of sizes that are fixed at compile time.

Whatever differs from block to block is a pointer, so that all blocks share one compiled kernel. A module is
therefore named by the address of its row of the adapter table, which like every row lies on 16 bytes.
"""

from functools import lru_cache
from typing import NamedTuple

import triton.language as tl

from lorakeet.kernels.interface import Embedding, Linear, Norm
from lorakeet.kernels.layout import PANEL, AdapterPool


class Pool(NamedTuple):
    matrices: tl.tensor
    vectors: tl.tensor
    slot_stride: tl.constexpr  # of the table


class Module(NamedTuple):
    entries: tl.tensor  # its row of the table, in slot 0
    span: tl.constexpr  # its place among the product's modules
    start: tl.constexpr
    width: tl.constexpr
    run: tl.constexpr  # kernels name its columns in aligned runs of this many, which divides PANEL


class Product(NamedTuple):
    x: tl.tensor
    y: tl.tensor
    update: tl.tensor  # float32 [rows, spans, parts, MAX_RANK]: `down x`, one partial sum for each part of x
    bias: tl.tensor  # or None
    modules: tl.tuple
    inputs: tl.constexpr
    x_stride: tl.constexpr
    y_stride: tl.constexpr
    spans: tl.constexpr
    parts: tl.constexpr


class Table(NamedTuple):
    """An embedding."""

    weight: tl.tensor
    entries: tl.tensor
    rows: tl.constexpr
    stride: tl.constexpr


class Normalizer(NamedTuple):
    weight: tl.tensor
    bias: tl.tensor  # or None
    entries: tl.tensor
    width: tl.constexpr
    epsilon: tl.constexpr
    centered: tl.constexpr


_constant = lru_cache(None, typed=True)(tl.constexpr)  # recording a model asks for the same few at every launch


def fixed(*values: float) -> list[tl.constexpr]:
    return [*map(_constant, values)]


def as_pool(pool: AdapterPool) -> Pool:
    return Pool(pool.matrices, pool.vectors, *fixed(pool.table.stride(0)))


def as_product(pool: AdapterPool, linear: Linear, run: int = PANEL) -> Product:
    x, y, update = linear.buffers.x, linear.buffers.y, linear.buffers.update
    modules = tuple(
        Module(pool.table[0, span.module], *fixed(index, span.start, span.width, run))
        for index, span in enumerate(linear.spans)
    )
    sizes = fixed(linear.weight.inputs, x.stride(0), y.stride(0), len(modules), update.shape[2])
    return Product(x, y, update, linear.bias, modules, *sizes)


def as_table(pool: AdapterPool, embedding: Embedding) -> Table:
    weight = embedding.weight
    return Table(weight.values, pool.table[0, embedding.module], *fixed(weight.outputs, weight.values.stride(0)))


def as_normalizer(pool: AdapterPool, norm: Norm) -> Normalizer:
    entries = pool.table[0, norm.module]
    return Normalizer(norm.weight, norm.bias, entries, *fixed(len(norm.weight), norm.epsilon, norm.centered))
