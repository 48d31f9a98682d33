"""The kernels' interface on a GPU: which kernel an operation launches, and how its work is divided.

Sizes depend on the model and on a few classes of step, never on a count of rows, so that few kernels are compiled.
"""

import gc
import math
from collections.abc import Callable
from functools import cache

import torch
import triton
from torch import Tensor

from lorakeet.kernels.gpu import activation as activations
from lorakeet.kernels.gpu import attention as attentions
from lorakeet.kernels.gpu import ends, norms, products, sampler
from lorakeet.kernels.gpu.arguments import Product, as_normalizer, as_pool, as_product, as_table, fixed
from lorakeet.kernels.gpu.heads import Heads, fill_cache
from lorakeet.kernels.gpu.tiles import TILE_ROWS
from lorakeet.kernels.interface import Attention, Buffers, Embedding, Linear, Norm, Span, Weight
from lorakeet.kernels.layout import MAX_RANK, PANEL, AdapterPool, Rows, SamplerRows, padded

WARPS = 4
ALIGNMENT = 64  # a product's outputs are padded to a multiple of this, for cuBLAS
PARTS = 16  # x is divided into at most this many parts
SPLITS = 8  # programs that share a long context
SPLIT_BELOW = 64  # if attention would otherwise have no more programs than this
PROGRAMS = 2048  # enough to fill the chip, for kernels that usually have nothing to do


class TritonKernels:
    tile_rows: int = TILE_ROWS.value
    fixed_shapes = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.can_chain = False
        if device.type == "cuda":
            if device.index is not None:
                torch.cuda.set_device(device)  # Triton launches on the thread's current device
            self.can_chain = torch.cuda.get_device_capability(device) >= (9, 0)
            self._graph_memory, self._recording_stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._arrivals = torch.zeros(SPLIT_BELOW, dtype=torch.int32, device=device)
        self._survey = cache(sampler.make_survey)

    def pack(self, weight: Tensor, *, exact: bool = False) -> Weight:
        outputs, inputs = weight.shape
        values = torch.zeros(_aligned(outputs), padded(inputs), dtype=self.dtype, device=self.device)
        values[:outputs, :inputs] = weight.to(self.device)
        return Weight(values, outputs, inputs)

    def buffers(self, rows: int, inputs: int, spans: tuple[Span, ...], *, logits: bool = False) -> Buffers:
        outputs = _aligned(sum(span.width for span in spans))
        x = torch.zeros(rows, padded(inputs), dtype=self.dtype, device=self.device)
        y = torch.zeros(rows, outputs, dtype=torch.float32 if logits else self.dtype, device=self.device)
        return Buffers(x, y, self._scratch(1, len(spans), 1, MAX_RANK))

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        if self.device.type != "cuda":
            return operations
        stream, graph = self._recording_stream, torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(stream):
            operations()  # compiling and cuBLAS's set-up cannot be captured
            stream.synchronize()
            gc.disable()  # a graph that is destroyed meanwhile would spoil the capture
            # Not `torch.cuda.graph`, which empties the allocator's cache for every graph.
            graph.capture_begin(self._graph_memory, capture_error_mode="thread_local")
            try:
                operations()
            finally:
                gc.enable()
                graph.capture_end()
        self._graphs.append(graph)  # with one of them, torch would free the cuBLAS workspace that they share

        def replay(_keep_alive: object = operations) -> None:  # a graph holds its tensors' addresses, not the tensors
            graph.replay()

        return replay

    def embed(
        self, rows: Rows, pool: AdapterPool, tokens: Embedding, positions: Embedding | None, stream: Tensor
    ) -> None:
        width, tables = stream.shape[1], (as_table(pool, tokens), positions and as_table(pool, positions))
        ends.embed[rows.shape.tiles, triton.cdiv(width, ends.CHUNK.value)](
            rows.tiles, rows.inputs, rows.last_tokens, as_pool(pool), *tables, stream, width, _single(rows)
        )

    def add_norm(
        self, rows: Rows, pool: AdapterPool, source: Linear | None, stream: Tensor, norm: Norm, target: Linear
    ) -> None:
        warps = 16 if _single(rows) and stream.shape[1] > 2048 else 8  # 16 have too few registers for a tile
        norms.add_norm[(rows.shape.tiles,)](
            rows.tiles,
            as_pool(pool),
            source and as_product(pool, source),
            stream,
            as_normalizer(pool, norm),
            self._divided(rows, pool, target, 1),
            _single(rows),
            source is not None,
            not _alone(rows),
            **self._launch(rows, warps),
        )

    def multiply(self, rows: Rows, pool: AdapterPool, linear: Linear) -> None:
        weight, x, y = linear.weight.values, linear.buffers.x[: rows.shape.rows], linear.buffers.y[: rows.shape.rows]
        if _alone(rows):
            self._multiply_row(rows, pool, linear)
        elif x.dtype == y.dtype:
            torch.mm(x, weight.T, out=y)
        elif x.is_cuda:
            torch.mm(x, weight.T, out_dtype=y.dtype, out=y)
        else:  # under the interpreter: torch has no such product for the CPU
            torch.mm(x.float(), weight.T.float(), out=y)
        if rows.shape.replacements:
            product = as_product(pool, linear)._replace(parts=None)  # unused, and would only make more variants
            grid = _turns(rows, linear, products.REPLACED_COLUMNS.value)
            products.multiply_replaced[grid](rows.tiles, as_pool(pool), product)

    def attend(self, rows: Rows, pool: AdapterPool, source: Linear, attention: Attention, target: Linear) -> None:
        heads, decoding = _as_heads(pool, attention), rows.shape.decoding
        qkv = as_product(pool, source, run=math.gcd(attention.head_dim, 2 * PANEL) // 2 or 1)  # within half a head
        if len(source.spans) == 1:
            qkv = qkv._replace(modules=qkv.modules * 3)
        if not decoding:
            fill_cache[rows.shape.tiles, attention.kv_heads](rows.tiles, rows.pages, as_pool(pool), qkv, heads)
        groups, division = self._divide_attention(rows, attention, heads.lanes.value)
        attentions.attend[rows.shape.tiles, groups, division.splits.value](
            rows.tiles,
            rows.pages,
            as_pool(pool),
            qkv,
            heads,
            self._divided(rows, pool, target, groups),
            division,
            decoding,
            not _alone(rows),
            # Page numbers are read a stage ahead of their keys, so five stages hold two blocks and three hold one.
            num_stages=5 if division.block.value * heads.lanes.value * self.dtype.itemsize <= 8192 else 3,
            **self._launch(rows, WARPS),
        )

    def activate(self, rows: Rows, pool: AdapterPool, source: Linear, activation: int, target: Linear) -> None:
        part, parts = _parts(target, 256)
        activations.activate[rows.shape.tiles, parts](
            rows.tiles,
            as_pool(pool),
            pool.exact_gelu,
            as_product(pool, source),
            self._divided(rows, pool, target, parts),
            int(activation),
            part,
            _single(rows),
            not _alone(rows),
            **self._launch(rows, WARPS),
        )

    def select(
        self, rows: Rows, pool: AdapterPool, stream: Tensor, x: Tensor, kept_stream: Tensor, target: Linear
    ) -> None:
        part, parts = _parts(target, 256)
        tensors = (as_pool(pool), stream, x, kept_stream, self._divided(rows, pool, target, parts))
        sizes = (stream.shape[1], x.stride(0), part, _single(rows), not _alone(rows))
        ends.select[rows.shape.tiles, parts](rows.tiles, rows.inputs, *tensors, *sizes)

    def finish(self, rows: Rows, pool: AdapterPool, source: Linear) -> None:
        ends.finish[_turns(rows, source, ends.CHUNK.value)](
            rows.tiles, as_pool(pool), as_product(pool, source), _single(rows)
        )

    def sample(self, rows: SamplerRows, logits: Tensor) -> None:
        sampler.sample(rows, self._survey(logits, rows.vocab_size))

    def _multiply_row(self, rows: Rows, pool: AdapterPool, linear: Linear) -> None:
        weight = linear.weight.values
        depth = min(triton.next_power_of_2(weight.shape[1]), 4096 // self.dtype.itemsize)
        outputs = 8 if len(weight) > (8192 if depth <= 1024 else 260_000) else 4  # a grid's axis ends at 65,535
        part, parts = _parts(linear, 512 // triton.next_power_of_2(len(linear.spans)))
        product = self._divided(rows, pool, linear, parts)
        products.multiply_row[1, parts + len(weight) // outputs](
            rows.tiles, as_pool(pool), weight, product, outputs, depth, part, **self._launch(rows, WARPS)
        )

    def _divide_attention(self, rows: Rows, attention: Attention, lanes: int) -> tuple[int, attentions.Division]:
        """The number of groups of query heads, and the rest of the division."""
        sharing, head_bytes = attention.heads // attention.kv_heads, lanes * self.dtype.itemsize
        most = 8 if rows.shape.decoding else min(4, max(1, 1024 // head_bytes))
        group = min(triton.next_power_of_2(sharing), most)
        groups = attention.kv_heads * triton.cdiv(sharing, group)
        few = rows.shape.decoding and rows.shape.tiles * groups <= SPLIT_BELOW
        block = min(128 if few else 64, max(16, 16384 // head_bytes))
        if not few:
            return groups, attentions.Division(None, None, None, *fixed(1, group, block))
        outputs, weights = (self._scratch(SPLIT_BELOW, SPLITS, max(group, 4), width) for width in (lanes, 1))
        return groups, attentions.Division(outputs, weights, self._arrivals, *fixed(SPLITS, group, block))

    def _divided(self, rows: Rows, pool: AdapterPool, target: Linear, parts: int) -> Product:
        """Gives the target's update room for this many partial sums. The kernel that finishes it sees how many."""
        update = self._scratch(rows.shape.rows, len(target.spans), parts, MAX_RANK)
        target.buffers.update.data = update
        return as_product(pool, target)

    def _scratch(self, *shape: int) -> Tensor:
        """While recording, this comes from the memory that all graphs share. It outlives no graph's run."""
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def _launch(self, rows: Rows, warps: int) -> dict[str, int]:
        """Only our own product can be chained to the kernels around it, and so only a step of one row is."""
        chained = self.can_chain and _alone(rows)
        return {"CHAINED": chained, "launch_pdl": chained, "num_warps": warps}


def _alone(rows: Rows) -> bool:
    return rows.shape.rows == 1


def _single(rows: Rows) -> bool:
    return rows.shape.decoding or _alone(rows)


def _aligned(outputs: int) -> int:
    return -(-outputs // ALIGNMENT) * ALIGNMENT


def _parts(linear: Linear, least: int) -> tuple[int, int]:
    """The columns in a part of the product's x, and the number of parts."""
    part = max(least, triton.next_power_of_2(triton.cdiv(linear.weight.inputs, PARTS)))
    return part, triton.cdiv(linear.weight.inputs, part)


def _turns(rows: Rows, linear: Linear, chunk: int) -> tuple[int, int]:
    """The grid of a kernel whose programs take chunks of the outputs in turn."""
    chunks = triton.cdiv(max(span.width for span in linear.spans), chunk)
    return rows.shape.tiles, min(chunks, max(8, PROGRAMS // rows.shape.tiles))


def _as_heads(pool: AdapterPool, attention: Attention) -> Heads:
    size = attention.head_dim
    query_norm, key_norm = (norm and as_normalizer(pool, norm) for norm in attention.qk_norms or (None, None))
    lanes, window = triton.next_power_of_2(padded(size)), min(attention.window, 1 << 30)
    sizes = fixed(attention.heads, attention.kv_heads, size, padded(size), lanes, window, bool(attention.qk_norms))
    return Heads(attention.keys, attention.values, attention.rope, query_norm, key_norm, float(attention.scale), *sizes)
