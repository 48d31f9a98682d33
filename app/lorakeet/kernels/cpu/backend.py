"""The Kernels of a CPU. An operation only notes its phases; they run when their recording is replayed."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lorakeet.kernels.cpu import attention as attention_kernels
from lorakeet.kernels.cpu import linear as linear_kernels
from lorakeet.kernels.cpu import rowwise, sampler
from lorakeet.kernels.cpu.block import (
    BLOCK_ROWS,
    FASTEST_BFLOAT16,
    MOST_PANELS,
    PAGE_A_PANEL,
    PAGES_OF_DEPTHS,
    STREAMS,
    block_function,
    paged_function,
)
from lorakeet.kernels.cpu.numerics import Form
from lorakeet.kernels.cpu.packing import STORED_TYPES, Packer
from lorakeet.kernels.cpu.structs import Batch, Matrix, Normalization, Product
from lorakeet.kernels.cpu.team import Per, Phase, Team
from lorakeet.kernels.interface import Attention, Buffers, Embedding, Linear, Norm, Span, Weight
from lorakeet.kernels.layout import MAX_RANK, PAGE, PANEL, AdapterPool, Rows, SamplerRows, padded

NO_PRODUCT = Product(Matrix(None, 0, 0, 0, 0, 0), None, None, 0, None, 0, None, 0, None, 0, None, 0)
NO_NORM = Normalization(None, None, 0, 0, False)


class CpuKernels:
    """Weights, adapters and the KV cache are stored in `dtype`. Everything between them is float32."""

    device = torch.device("cpu")
    tile_rows = 2 * BLOCK_ROWS  # small, so that a short prompt still has a task for each of several threads
    fixed_shapes = False

    def __init__(
        self, dtype: torch.dtype, threads: int, quantize: bool = False, bfloat16_form: Form = FASTEST_BFLOAT16
    ) -> None:
        self.dtype, self._quantize = dtype, quantize
        self._form = Form(STORED_TYPES.index(dtype))
        self._weight_form = bfloat16_form if dtype == torch.bfloat16 else self._form
        self._packer, self._team, self._threads = Packer(), Team(threads), threads
        self._narrow_buffers = cache(lambda rows, inputs: torch.zeros(rows, padded(inputs) // 2 + PANEL))
        self._phases: list[Phase] = []
        self._counts = torch.zeros(2, dtype=torch.int32)

    def pack(self, weight: Tensor, *, exact: bool = False) -> Weight:
        return self._packer.pack(weight, Form.INT8 if self._quantize and not exact else self._weight_form)

    def buffers(self, rows: int, inputs: int, spans: tuple[Span, ...], *, logits: bool = False) -> Buffers:
        # The spare panel keeps rows from lying a power of two apart, where they would crowd the same cache sets.
        width = padded(sum(span.width for span in spans)) + PANEL
        x = torch.zeros(rows, padded(inputs) + PANEL)
        return Buffers(x, torch.empty(rows, width), torch.empty(rows, width + len(spans) * MAX_RANK))

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        self._phases = []
        operations()
        return self._team.record(self._phases, self._counts)

    def embed(
        self, rows: Rows, pool: AdapterPool, tokens: Embedding, positions: Embedding | None, stream: Tensor
    ) -> None:
        for table in (tokens, positions) if positions else (tokens,):
            op = rowwise.Embed(
                self._batch(rows, pool), self._matrix(table.weight), table.module, table is positions, stream
            )
            self._phases.append(Phase(rowwise.embed, op, Per.TILE, scratch=MAX_RANK + padded(table.weight.inputs)))

    def add_norm(
        self, rows: Rows, pool: AdapterPool, source: Linear | None, stream: Tensor, norm: Norm, target: Linear
    ) -> None:
        before = self._product(source) if source else NO_PRODUCT
        op = rowwise.AddNorm(self._batch(rows, pool), before, stream, _normalization(norm), self._product(target))
        self._phases.append(Phase(rowwise.add_norm, op, Per.TILE))

    def multiply(self, rows: Rows, pool: AdapterPool, linear: Linear) -> None:
        panels, panel_bytes = len(linear.weight.values), linear.weight.values[0].nbytes
        # Small tasks even out the threads' ends; larger ones read x less often, while they fit the cache.
        plenty = panels >= 32 * self._threads and panel_bytes <= linear_kernels.CACHED_BYTES // 2
        task_panels = MOST_PANELS if plenty else STREAMS[-1]
        tasks = -(-panels // task_panels)
        op = linear_kernels.Multiply(self._batch(rows, pool), self._product(linear), task_panels, tasks)
        self._phases.append(Phase(linear_kernels.multiply, op, Per.STEP, tasks, self.tile_rows * MAX_RANK))

    def attend(self, rows: Rows, pool: AdapterPool, source: Linear, attention: Attention, target: Linear) -> None:
        query_norm, key_norm = map(_normalization, attention.qk_norms) if attention.qk_norms else (NO_NORM, NO_NORM)
        op = attention_kernels.Attend(
            batch=self._batch(rows, pool),
            source=self._product(source),
            target=self._product(target),
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_dim=attention.head_dim,
            padded_dim=padded(attention.head_dim),
            scale=attention.scale,
            window=attention.window,
            rope=attention.rope,
            query_norm=query_norm,
            key_norm=key_norm,
            keys=attention.keys,
            values=attention.values,
            multiply_keys=paged_function(self._form, PAGE_A_PANEL).address,
            multiply_values=paged_function(self._form, PAGES_OF_DEPTHS).address,
        )
        scratch = attention_kernels.scratch_size(min(attention.window, len(attention.keys) * PAGE), op.padded_dim)
        self._phases += (
            Phase(attention_kernels.write_cache, op, Per.TILE),
            Phase(attention_kernels.attend, op, Per.TILE, attention.kv_heads, scratch),
        )
        self._narrow(rows, pool, target)

    def activate(self, rows: Rows, pool: AdapterPool, source: Linear, activation: int, target: Linear) -> None:
        op = rowwise.Activate(self._batch(rows, pool), self._product(source), activation, self._product(target))
        self._phases.append(Phase(rowwise.activate, op, Per.TILE))

    def select(
        self, rows: Rows, pool: AdapterPool, stream: Tensor, x: Tensor, kept_stream: Tensor, target: Linear
    ) -> None:
        for source, kept, width in (stream, kept_stream, stream.shape[1]), (x, target.buffers.x, target.weight.inputs):
            op = rowwise.Select(self._batch(rows, pool), source, source.stride(0), kept, kept.stride(0), width)
            self._phases.append(Phase(rowwise.select, op, Per.ROW))
        self._narrow(rows, pool, target)

    def finish(self, rows: Rows, pool: AdapterPool, source: Linear) -> None:
        op = rowwise.OnProduct(self._batch(rows, pool), self._product(source))
        self._phases.append(Phase(rowwise.finish, op, Per.TILE))

    def sample(self, rows: SamplerRows, logits: Tensor) -> None:
        op = sampler.Sample(logits=logits, logits_stride=logits.stride(0), **_shared_fields(rows, sampler.Sample))
        self._counts = rows.count
        self._phases.append(Phase(sampler.sample, op, Per.ROW, scratch=sampler.SCRATCH_ROWS * rows.vocab_size))

    def _narrow(self, rows: Rows, pool: AdapterPool, target: Linear) -> None:
        """After a kernel whose tasks do not see whole rows of x."""
        op = rowwise.OnProduct(self._batch(rows, pool), self._product(target))
        if op.product.narrow is not None:
            self._phases.append(Phase(rowwise.narrow, op, Per.TILE))

    def _batch(self, rows: Rows, pool: AdapterPool) -> Batch:
        self._counts = rows.counts
        return Batch(
            **_shared_fields(rows, Batch),
            **_shared_fields(pool, Batch),
            form=self._form,
            multiply_block=block_function(self._form).address,
            modules=pool.table.shape[1],
        )

    def _matrix(self, weight: Weight) -> Matrix:
        form = Form.INT8 if weight.values.dtype == torch.int8 else self._weight_form
        values, multiply_block = weight.values, block_function(form).address
        return Matrix(values, values[0].nbytes, form, multiply_block, weight.outputs, weight.inputs)

    def _product(self, linear: Linear) -> Product:
        x, y, update = linear.buffers.x, linear.buffers.y, linear.buffers.update
        matrix = self._matrix(linear.weight)
        narrow = self._narrow_buffers(len(x), matrix.inputs) if matrix.form >= Form.INT16 else None
        return Product(
            *(matrix, linear.bias, torch.tensor(linear.spans), len(linear.spans), x, x.stride(0)),
            *(narrow, 0 if narrow is None else narrow.stride(0), y, y.stride(0), update, update.stride(0)),
        )


def _normalization(norm: Norm) -> Normalization:
    return Normalization(**vars(norm))


def _shared_fields(source: object, struct: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(source).items() if name in struct._fields}
