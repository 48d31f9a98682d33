"""Every operation in plain torch, a tile at a time: the specification of the tuned forms, and their test oracle."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lorakeet.kernels.interface import Attention, Buffers, Embedding, Linear, Norm, Span, Weight
from lorakeet.kernels.layout import (
    FAILED,
    LOGIT_LIMIT,
    PAGE,
    PANEL,
    Activation,
    AdapterPool,
    Choice,
    Entry,
    Knob,
    Rows,
    SamplerRows,
    padded,
)

ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    Activation.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Activation.GELU: F.gelu,
    Activation.SILU: F.silu,
    Activation.RELU: F.relu,
}


class _Tile(NamedTuple):
    rows: slice
    slot: int
    positions: Tensor
    pages: Tensor


class ReferenceKernels:
    """Stores in `dtype` and computes in float32. Here `multiply` does all of an adapter's work."""

    tile_rows = 64
    fixed_shapes = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def pack(self, weight: Tensor, *, exact: bool = False) -> Weight:
        return Weight(weight.to(self.device, self.dtype), weight.shape[0], weight.shape[1])

    def buffers(self, rows: int, inputs: int, spans: tuple[Span, ...], *, logits: bool = False) -> Buffers:
        widths = (inputs, sum(span.width for span in spans), 0)
        return Buffers(*(torch.zeros(rows, width, device=self.device) for width in widths))

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        return operations

    def embed(
        self, rows: Rows, pool: AdapterPool, tokens: Embedding, positions: Embedding | None, stream: Tensor
    ) -> None:
        for tile in _tiles(rows):
            ids = rows.inputs[tile.rows]
            ids = torch.where(ids >= 0, ids, rows.last_tokens[(-1 - ids).clamp(min=0)])
            stream[tile.rows] = _look_up(pool, tile.slot, tokens, ids)
            if positions is not None:
                stream[tile.rows] += _look_up(pool, tile.slot, positions, tile.positions)

    def add_norm(
        self, rows: Rows, pool: AdapterPool, source: Linear | None, stream: Tensor, norm: Norm, target: Linear
    ) -> None:
        for tile in _tiles(rows):
            if source is not None:
                stream[tile.rows] += source.buffers.y[tile.rows]
            target.buffers.x[tile.rows] = _normalize(pool, tile.slot, norm, stream[tile.rows])

    def multiply(self, rows: Rows, pool: AdapterPool, linear: Linear) -> None:
        for tile in _tiles(rows):
            x = linear.buffers.x[tile.rows]
            for span in linear.spans:
                columns = slice(span.start, span.start + span.width)
                weight = _adapted(pool, tile.slot, span.module, linear.weight.values[columns].T)
                base_bias = None if linear.bias is None else linear.bias[columns]
                bias = _vector(pool, tile.slot, span.module, Entry.BIAS, span.width, base_bias)
                linear.buffers.y[tile.rows, columns] = x @ weight + bias

    def attend(self, rows: Rows, pool: AdapterPool, source: Linear, attention: Attention, target: Linear) -> None:
        heads, kv_heads, head_dim = attention.heads, attention.kv_heads, attention.head_dim
        keys, values = (_by_position(cache, head_dim) for cache in (attention.keys, attention.values))
        queries = []
        for tile in _tiles(rows):
            q, k, v = source.buffers.y[tile.rows].unflatten(1, (-1, head_dim)).split([heads, kv_heads, kv_heads], 1)
            if attention.qk_norms:
                q, k = (_normalize(pool, tile.slot, *pair) for pair in zip(attention.qk_norms, (q, k), strict=True))
            if attention.rope is not None:
                q, k = (_rotate(x, attention.rope[tile.positions]) for x in (q, k))
            place = tile.pages[tile.positions // PAGE], tile.positions % PAGE
            keys[place], values[place] = k.to(self.dtype), v.to(self.dtype)
            queries.append((tile, q))
        for tile, q in queries:
            past = torch.arange(int(tile.positions[-1]) + 1, device=self.device)
            place = tile.pages[past // PAGE], past % PAGE
            k, v = (cache[place].float().repeat_interleave(heads // kv_heads, 1) for cache in (keys, values))
            distance = tile.positions[:, None] - past
            scores = torch.einsum("qhd,khd->hqk", q, k) * attention.scale
            scores = scores.masked_fill((distance < 0) | (distance >= attention.window), -torch.inf)
            target.buffers.x[tile.rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)

    def activate(self, rows: Rows, pool: AdapterPool, source: Linear, activation: int, target: Linear) -> None:
        for tile in _tiles(rows):
            exact = activation == Activation.GELU_TANH and pool.exact_gelu[tile.slot]
            first, *second = source.buffers.y[tile.rows].chunk(len(source.spans), 1)
            x = ACTIVATIONS[Activation.GELU if exact else activation](first)
            target.buffers.x[tile.rows] = x * second[0] if second else x

    def select(
        self, rows: Rows, pool: AdapterPool, stream: Tensor, x: Tensor, kept_stream: Tensor, target: Linear
    ) -> None:
        kept = rows.inputs[: int(rows.counts[0])]
        kept_stream[: len(kept)], target.buffers.x[: len(kept)] = stream[kept], x[kept]

    def finish(self, rows: Rows, pool: AdapterPool, source: Linear) -> None:
        """`multiply` left nothing to do."""

    def sample(self, rows: SamplerRows, logits: Tensor) -> None:
        for row in range(int(rows.count)):
            raw, choice = logits[row, : rows.vocab_size], rows.choices[row].tolist()
            seat, token, alternatives = choice[Choice.SEAT], choice[Choice.FORCED], choice[Choice.ALTERNATIVES]
            if not raw.isfinite().all():
                token = FAILED
            elif token < 0:
                token = _draw(_adjust(rows, row, raw), choice, rows.knobs[row])
                if choice[Choice.PENALIZED]:
                    rows.counts[seat, token] += 2
            if choice[Choice.FORCED] < 0:
                rows.last_tokens[seat] = max(token, 0)
            rows.tokens[row, 0] = token
            if alternatives >= 0 and token != FAILED:
                rows.tokens[row, 1 : 1 + alternatives] = raw.argsort(descending=True, stable=True)[:alternatives]
                rows.logprobs[row, : 1 + alternatives] = raw.log_softmax(0)[rows.tokens[row, : 1 + alternatives]]


def _tiles(rows: Rows) -> Iterator[_Tile]:
    for row, count, slot, position, pages in rows.tiles[: int(rows.counts[1])].tolist():
        positions = torch.arange(position, position + count, device=rows.tiles.device)
        yield _Tile(slice(row, row + count), slot, positions, rows.pages[pages:])


def _matrix(pool: AdapterPool, offset: int, depth: int, width: int) -> Tensor:
    panels = pool.matrices[offset : offset + depth * padded(width)].view(-1, depth, PANEL)
    return panels.transpose(0, 1).flatten(1)[:, :width].float()


def _vector(pool: AdapterPool, slot: int, module: int, entry: Entry, width: int, base: Tensor | None) -> Tensor | int:
    offset = int(pool.table[slot, module, entry])
    return pool.vectors[offset : offset + width] if offset else 0 if base is None else base


def _adapted(pool: AdapterPool, slot: int, module: int, base: Tensor) -> Tensor:
    """The module's whole matrix [inputs, outputs] as this adapter has it."""
    rank, down, up, replacement, gain, _ = pool.table[slot, module].tolist()
    inputs, outputs = base.shape
    weight = _matrix(pool, replacement, inputs, outputs) if replacement else base.float()
    if rank:
        weight = weight + _matrix(pool, down, inputs, rank) @ _matrix(pool, up, rank, outputs)
    return weight * pool.vectors[gain : gain + outputs] if gain else weight


def _look_up(pool: AdapterPool, slot: int, embedding: Embedding, ids: Tensor) -> Tensor:
    return _adapted(pool, slot, embedding.module, embedding.weight.values)[ids]


def _normalize(pool: AdapterPool, slot: int, norm: Norm, x: Tensor) -> Tensor:
    weight = _vector(pool, slot, norm.module, Entry.WEIGHT, x.shape[-1], norm.weight)
    bias = _vector(pool, slot, norm.module, Entry.BIAS, x.shape[-1], norm.bias)
    x = x - x.mean(-1, keepdim=True) if norm.centered else x
    return x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * weight + bias


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    (cos, sin), (first, second) = rope[:, None].chunk(2, -1), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _by_position(cache: Tensor, head_dim: int) -> Tensor:
    """[pages, PAGE, kv_heads, head_dim]"""
    return cache.view(*cache.shape[:2], PAGE, -1).transpose(1, 2)[..., :head_dim]


def _adjust(rows: SamplerRows, row: int, logits: Tensor) -> Tensor:
    """Bias, then penalties, then the grammar's mask."""
    choice, knobs = rows.choices[row].tolist(), rows.knobs[row]
    if choice[Choice.BIASED]:
        logits = logits + rows.biases[choice[Choice.SEAT]]
    if choice[Choice.PENALIZED]:
        counts, repetition = rows.counts[choice[Choice.SEAT]], knobs[Knob.REPETITION]
        logits = torch.where(counts > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
        logits = logits - knobs[Knob.PRESENCE] * (counts > 1) - knobs[Knob.FREQUENCY] * (counts // 2)
    logits = logits.clamp(-LOGIT_LIMIT, LOGIT_LIMIT)
    if choice[Choice.MASKED]:
        ids = torch.arange(len(logits), device=logits.device)
        logits = logits.masked_fill((rows.masks[row, ids // 32] >> ids % 32) & 1 == 0, -torch.inf)
    return logits


def _draw(logits: Tensor, choice: list[int], knobs: Tensor) -> int:
    """Temperature, top-k, top-p and min-p in that order, each keeping ties; then a race among the survivors."""
    if knobs[Knob.INVERSE_TEMPERATURE] == 0:
        return int(logits.argmax())
    odds = ((logits - logits.max()) * knobs[Knob.INVERSE_TEMPERATURE]).exp()  # the likeliest token has 1
    if choice[Choice.TOP_K]:
        odds = odds * (logits >= logits.topk(choice[Choice.TOP_K]).values[-1])
    if knobs[Knob.TOP_P] < 1:
        ordered = odds.sort(descending=True).values
        short = ordered.double().cumsum(0) < knobs[Knob.TOP_P] * ordered.double().sum()
        odds = odds * (odds >= ordered[short.sum()])
    odds = odds * (odds >= knobs[Knob.MIN_P])
    # Each token's exponential wait runs at the speed of its odds, so the first to finish is drawn in proportion.
    return int((odds / _waits(len(logits), choice[Choice.KEY_LOW], choice[Choice.KEY_HIGH]).to(odds.device)).argmax())


def _waits(vocab_size: int, key_low: int, key_high: int) -> Tensor:
    bits = _scramble(_scramble(torch.arange(vocab_size) ^ key_low) + key_high)
    return -torch.log1p(-((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24))


def _scramble(bits: Tensor) -> Tensor:
    """MurmurHash3's finalizer, on the low 32 bits."""
    bits = bits & 0xFFFFFFFF
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return bits ^ bits >> 16
