"""The decoder: which operation follows which. It is run once to be recorded, so nothing here is on a hot path."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lorakeet.kernels.interface import Attention, Embedding, Kernels, Linear, Norm
from lorakeet.kernels.layout import Activation, AdapterPool, Rows


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    output: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Decoder:
    """Past the last attention no row affects another, so from there on only the rows that need logits are computed."""

    kernels: Kernels
    pool: AdapterPool
    tokens: Embedding
    positions: Embedding | None
    blocks: Sequence[Block]
    activation: Activation
    final_norm: Norm
    head: Linear
    stream: Tensor
    kept_stream: Tensor
    kept_output: Linear  # the last block's `output`, with buffers of its own

    def read(self, rows: Rows) -> None:
        """Takes every token of the step as far as the last attention, and so into the KV cache."""
        self.kernels.embed(rows, self.pool, self.tokens, self.positions, self.stream)
        previous = None
        for block in self.blocks[:-1]:
            self._attend(rows, previous, block)
            self._feed_forward(rows, self.stream, block.output, block)
            previous = block.down
        self._attend(rows, previous, self.blocks[-1])

    def predict(self, rows: Rows) -> None:
        """Takes the rows that `rows.inputs` names from there to `logits`."""
        kernels, pool, last = self.kernels, self.pool, self.blocks[-1]
        kernels.select(rows, pool, self.stream, last.output.buffers.x, self.kept_stream, self.kept_output)
        self._feed_forward(rows, self.kept_stream, self.kept_output, last)
        kernels.add_norm(rows, pool, last.down, self.kept_stream, self.final_norm, self.head)
        kernels.multiply(rows, pool, self.head)
        kernels.finish(rows, pool, self.head)

    @property
    def logits(self) -> Tensor:
        return self.head.buffers.y

    def _attend(self, rows: Rows, previous: Linear | None, block: Block) -> None:
        kernels, pool = self.kernels, self.pool
        kernels.add_norm(rows, pool, previous, self.stream, block.attention_norm, block.qkv)
        kernels.multiply(rows, pool, block.qkv)
        kernels.attend(rows, pool, block.qkv, block.attention, block.output)

    def _feed_forward(self, rows: Rows, stream: Tensor, output: Linear, block: Block) -> None:
        kernels, pool = self.kernels, self.pool
        kernels.multiply(rows, pool, output)
        kernels.add_norm(rows, pool, output, stream, block.mlp_norm, block.up)
        kernels.multiply(rows, pool, block.up)
        kernels.activate(rows, pool, block.up, self.activation, block.down)
        kernels.multiply(rows, pool, block.down)
