"""Runs a scenario on a backend and on the reference, with the same data and only through the kernels' protocol."""

import itertools
from dataclasses import dataclass
from functools import cache

import pytest
import torch

from lorakeet.kernels.cpu.backend import CpuKernels
from lorakeet.kernels.cpu.numerics import Form
from lorakeet.kernels.interface import Attention, Embedding, Linear, Norm, Span
from lorakeet.kernels.layout import PAGE, PANEL, AdapterPool, Entry, Rows, Shape, Tile, padded, write_panels
from lorakeet.kernels.reference import ReferenceKernels

CPU = torch.device("cpu")
NAN = float("nan")


def triton_kernels(dtype):
    pytest.importorskip("triton")
    from lorakeet.kernels.gpu.backend import TritonKernels

    kernels = TritonKernels(torch.device("cuda", 0) if torch.cuda.is_available() else CPU, dtype)
    kernels.can_chain |= kernels.device == CPU  # for the sanitizer to watch
    return kernels


def cpu_kernels(dtype, **options):
    return CpuKernels(dtype, threads=2, **options)


# Each with the error that its roundings allow, as a share of the largest value in a row.
BACKENDS = {
    "triton-float32": (lambda: triton_kernels(torch.float32), 2e-5),
    "triton-float16": (lambda: triton_kernels(torch.float16), 5e-3),
    "triton-bfloat16": (lambda: triton_kernels(torch.bfloat16), 5e-2),
    "cpu-float32": (lambda: cpu_kernels(torch.float32), 2e-5),
    "cpu-float16": (lambda: cpu_kernels(torch.float16), 2e-3),
    "cpu-bfloat16": (lambda: cpu_kernels(torch.bfloat16, bfloat16_form=Form.BFLOAT16), 2e-2),
    "cpu-bfloat16-as-int16": (lambda: cpu_kernels(torch.bfloat16, bfloat16_form=Form.INT16), 2e-2),
    "cpu-int8": (lambda: cpu_kernels(torch.float32, quantize=True), 6e-2),
}


@dataclass(frozen=True)
class Slot:
    ranks: tuple[int, ...] = (0,)  # module by module, in turn
    extras: bool = False  # gains, biases, norms and exact GELU
    replaces: bool = False


SLOTS = (Slot(), Slot((3, 16, 256, 8)), Slot((16, 0, 40), extras=True), Slot((256, 0, 17), extras=True, replaces=True))


class Rig:
    """Makes modules, their adapters and batches for one backend. Memory that nothing should read holds NaN."""

    ROWS, MODULES, POOL_BYTES, SEATS = 96, 8, 1 << 24, 4

    def __init__(self, kernels, first_byte=4 * PANEL):
        self.kernels, self.device = kernels, kernels.device
        self._generator, self._modules, self._free = torch.Generator().manual_seed(0), itertools.count(), first_byte
        self._bytes = torch.empty(first_byte + self.POOL_BYTES, dtype=torch.uint8, device=self.device)
        self._bytes[:4096] = self._bytes[first_byte:] = 0xFF
        self.pool = AdapterPool(
            self._bytes.view(kernels.dtype),
            self._bytes.view(torch.float32),
            torch.zeros(len(SLOTS), self.MODULES, len(Entry), dtype=torch.int64, device=self.device),
            self.integers([slot.extras for slot in SLOTS]),
        )

    def random(self, *shape):
        return torch.randn(shape, generator=self._generator).to(self.device)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def run(self, *operations, state=()):
        """Recording may run the operations too, so the tensors that they add to are put back before the replay."""
        before = [tensor.clone() for tensor in state]
        replay = self.kernels.record(lambda: [operation() for operation in operations])
        for tensor, values in zip(state, before, strict=True):
            tensor.copy_(values)
        replay()

    def linear(self, inputs, *widths, bias=False, logits=False):
        starts = itertools.accumulate(widths, initial=0)
        spans = tuple(Span(self._adapt(inputs, width, inputs**-0.5), next(starts), width) for width in widths)
        weight = self._weight(sum(widths), inputs, inputs**-0.5)
        buffers = self.kernels.buffers(self.ROWS, inputs, spans, logits=logits)
        buffers.x[:, :inputs] = buffers.y[:] = NAN
        return Linear(weight, self.random(sum(widths)) if bias else None, spans, buffers)

    def embedding(self, rows, width):
        return Embedding(self._weight(rows, width, 1), self._adapt(rows, width, 1, bias=False))

    def norm(self, width, centered=False):
        module = next(self._modules)
        for index, slot in enumerate(SLOTS):
            if slot.extras:
                self._put(index, module, Entry.WEIGHT, 1 + self.random(width) / 4)
            if slot.replaces and centered:
                self._put(index, module, Entry.BIAS, self.random(width))
        return Norm(1 + self.random(width) / 4, self.random(width) if centered else None, module, 1e-5, centered)

    def attention(self, heads, kv_heads, head_dim, *, window=1024, rope=True, norms=False, pages=range(64)):
        caches = [
            torch.empty(pages.stop, kv_heads, PAGE * padded(head_dim), dtype=self.kernels.dtype, device=self.device)
            for _ in range(2)
        ]
        for each in caches:
            each[0] = each[pages.start :] = NAN
        angles = self.random(1024, head_dim // 2)
        table = torch.cat([angles.cos(), angles.sin()], 1) if rope else None
        qk_norms = (self.norm(head_dim), self.norm(head_dim)) if norms else ()
        return Attention(heads, kv_heads, head_dim, head_dim**-0.5, window, table, qk_norms, *caches)

    def rows(self, runs, *, inputs=None, pages=(0,), padding=1):
        """`runs` are (rows, slot), or (rows, slot, first position, index of the first page)."""
        tiles, live, most = [], 0, self.kernels.tile_rows
        for count, slot, position, page in ((*run, 0, 0)[:4] for run in runs):
            tiles += [(live + i, min(most, count - i), slot, position + i, page) for i in range(0, count, most)]
            live += count
        replacements = any(SLOTS[run[1]].replaces for run in runs)
        return Rows(
            Shape(live + padding, len(tiles) + padding, len(tiles) == live, replacements),
            self.integers([live, len(tiles)]),
            self.integers(tiles + [(0,) * len(Tile)] * padding),
            self.integers([*(inputs or range(live)), *[1 << 30] * padding]),
            self.integers(pages),
            self.integers([5 + seat for seat in range(self.SEATS)]),
        )

    def feed(self, rows, linear, x):
        """Makes `x` the product's input, as only a kernel can, and multiplies."""
        given = torch.zeros_like(linear.buffers.x)
        given[: len(x), : x.shape[1]] = x.to(self.kernels.dtype)
        streams = torch.zeros(2, self.ROWS, PANEL, device=self.device)

        def operations():
            self.kernels.select(rows, self.pool, streams[0], given, streams[1], linear)
            self.kernels.multiply(rows, self.pool, linear)

        return operations

    def drain(self, rows, linear):
        """Multiplies and finishes, so that y shows the update that the last kernel began."""

        def operations():
            self.kernels.multiply(rows, self.pool, linear)
            self.kernels.finish(rows, self.pool, linear)

        return operations

    def seen(self, rows, linear, **others):
        x, y = linear.buffers.x[:, : linear.weight.inputs], linear.buffers.y[:, : linear.weight.outputs]
        live = int(rows.counts[0])
        return {name: each[:live].to(CPU, torch.float32, copy=True) for name, each in dict(x=x, y=y, **others).items()}

    def _weight(self, outputs, inputs, scale):
        """Exact in 8 bits too."""
        steps = (self.random(outputs, inputs) * 40).round().clamp(-127, 127)
        steps[:, 0] = 127
        return self.kernels.pack((steps * scale / 40).cpu())

    def _adapt(self, inputs, outputs, scale, bias=True):
        module = next(self._modules)
        for index, slot in enumerate(SLOTS):
            if rank := slot.ranks[module % len(slot.ranks)]:
                self.pool.table[index, module, Entry.RANK] = rank
                self._put(index, module, Entry.DOWN, self.random(rank, inputs) * scale)
                self._put(index, module, Entry.UP, self.random(outputs, rank) * rank**-0.5)
            if slot.extras:
                self._put(index, module, Entry.GAIN, 1 + self.random(outputs) / 4)
            if slot.extras and bias:
                self._put(index, module, Entry.BIAS, self.random(outputs))
            if slot.replaces and module % 3 != 2:
                self._put(index, module, Entry.WEIGHT, self.random(outputs, inputs) * scale)
        return module

    def _put(self, slot, module, entry, values):
        flat = self.pool.vectors if values.dim() == 1 else self.pool.matrices
        start, size = self._free // flat.itemsize, padded(len(values)) * values[0].numel()
        if values.dim() == 1:
            flat[start : start + len(values)] = values
        else:
            write_panels(values, flat[start : start + size])
        self.pool.table[slot, module, entry] = start
        self._free += (size + 2 * PANEL) * flat.itemsize // (4 * PANEL) * 4 * PANEL + 4 * PANEL


@dataclass(frozen=True)
class Backend:
    kernels: object
    tolerance: float

    def compare(self, scenario, **options):
        """A scenario takes a Rig and returns named [rows, columns] tensors. NaN must be in the same rows."""
        expected = scenario(Rig(ReferenceKernels(CPU, self.kernels.dtype), **options))
        actual = scenario(Rig(self.kernels, **options))
        for name, wanted in expected.items():
            sound = wanted.isfinite().all(1)
            assert sound.any()
            assert actual[name].isfinite().all(1).tolist() == sound.tolist(), name
            errors = (actual[name] - wanted).abs().amax(1) / wanted.abs().amax(1)
            assert errors[sound].max() <= self.tolerance, f"{name}, by row: {errors}"


@cache
def make_backend(name):
    make, tolerance = BACKENDS[name]
    return Backend(make(), tolerance)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return make_backend(request.param)


@pytest.fixture(params=["triton-float32", "cpu-float32"])
def exact_backend(request):
    """For what does not depend on the type."""
    return make_backend(request.param)
