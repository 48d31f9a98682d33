"""The operations of a step, and the data that they work on.

A block is four products with a kernel between each two. Every kernel names the product before it (`source`) and
the one after it (`target`), so that a backend can finish the adapters' update of the first and begin that of the
second without another launch. Whichever way it divides that work, for a row whose adapter is in slot s:

    result(linear) = gain_s * (W_s x + up_s down_s x) + bias_s        module by module

where W_s and bias_s are the base's unless the adapter replaces them. Adapters and the batch are data in fixed
tensors, so a step can be recorded once and replayed for any mix of requests.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lorakeet.kernels.layout import AdapterPool, Rows, SamplerRows


class Span(NamedTuple):
    """The output columns of a product that belong to one module."""

    module: int  # its row in the adapter table
    start: int
    width: int


@dataclass(frozen=True)
class Weight:
    """A base matrix, in the backend's own layout."""

    values: Tensor
    outputs: int
    inputs: int


@dataclass(frozen=True)
class Buffers:
    """Where a product's rows live. Blocks share them, as only one block runs at a time."""

    x: Tensor  # [rows, at least inputs]
    y: Tensor  # [rows, at least outputs]
    update: Tensor  # the adapters' unfinished work, in the backend's own layout


@dataclass(frozen=True)
class Linear:
    """One product: up to three modules that read the same input, side by side."""

    weight: Weight
    bias: Tensor | None  # float32 [outputs]
    spans: tuple[Span, ...]
    buffers: Buffers


@dataclass(frozen=True)
class Embedding:
    weight: Weight  # packed like a head, which may share it: outputs are the table's rows
    module: int


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # float32 [width]
    bias: Tensor | None
    module: int
    epsilon: float
    centered: bool  # LayerNorm subtracts the mean; RMSNorm does not


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int  # a position sees this many tokens, counting itself
    rope: Tensor | None  # float32 [positions, head_dim]: the cosines, then the sines
    qk_norms: tuple[Norm, ...]  # none, or RMS norms of each (query, key) head
    # Each [pages, kv_heads, PAGE * padded(head_dim)], with the last axis in the backend's own order. What no
    # sequence has written yet may hold anything, NaN included.
    keys: Tensor
    values: Tensor


class Kernels(Protocol):
    """`stream` is the residual stream, float32 [rows, width]. No row, whatever it holds, affects another sequence."""

    device: torch.device
    dtype: torch.dtype
    tile_rows: int  # the most rows that a tile may have
    fixed_shapes: bool  # whether a recording is bound to its Rows' shape; if not, the largest serves every step

    def pack(self, weight: Tensor, *, exact: bool = False) -> Weight:
        """Takes [outputs, inputs] on the host, in any float type and strides. An exact weight is never quantized."""

    def buffers(self, rows: int, inputs: int, spans: tuple[Span, ...], *, logits: bool = False) -> Buffers:
        """For logits, y is float32."""

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """A function that does what `operations` does, without its Python, and keeps their tensors alive.

        Recording may run them.
        """

    def embed(
        self, rows: Rows, pool: AdapterPool, tokens: Embedding, positions: Embedding | None, stream: Tensor
    ) -> None:
        """stream = result(tokens)[token id] + result(positions)[position]"""

    def add_norm(
        self, rows: Rows, pool: AdapterPool, source: Linear | None, stream: Tensor, norm: Norm, target: Linear
    ) -> None:
        """stream += result(source); target.x = norm(stream), with the adapter's norm where it has one."""

    def multiply(self, rows: Rows, pool: AdapterPool, linear: Linear) -> None:
        """The product itself. After it, result(linear) can be had by the one kernel that takes it as its source."""

    def attend(self, rows: Rows, pool: AdapterPool, source: Linear, attention: Attention, target: Linear) -> None:
        """q, k, v = result(source); q and k get their norms, then RoPE; k and v go into the cache;
        target.x = softmax(scale * q K^T) V over the sequence's visible positions.

        Unless `rows.shape.decoding`, a row may read cache entries that another sequence writes in this same call.
        """

    def activate(self, rows: Rows, pool: AdapterPool, source: Linear, activation: int, target: Linear) -> None:
        """target.x = f(result(source)); with two spans, f(the first) * the second. A slot's flag may change f."""

    def select(
        self, rows: Rows, pool: AdapterPool, stream: Tensor, x: Tensor, kept_stream: Tensor, target: Linear
    ) -> None:
        """kept_stream = stream[rows.inputs]; target.x = x[rows.inputs], where x is the x of another product."""

    def finish(self, rows: Rows, pool: AdapterPool, source: Linear) -> None:
        """source.y = result(source)"""

    def sample(self, rows: SamplerRows, logits: Tensor) -> None:
        """Draws or scores one token a row from logits[:, :vocab_size], which it may overwrite. See SamplerRows."""
