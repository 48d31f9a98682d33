"""Lays an adapter out as the kernels read it: one run of bytes, and a table of where things are in it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorakeet.adapters.canonical import ResolvedAdapter, Update
from lorakeet.kernels.layout import PANEL, Entry, padded, write_panels
from lorakeet.models.arrays import as_tensor
from lorakeet.spec import ModelSpec, Module

ALIGNMENT = 4 * PANEL  # bytes: a whole panel row in any type
VALUES_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class AdapterImage:
    data: Tensor  # uint8, on the host
    ranks: np.ndarray  # [modules]
    offsets: np.ndarray  # [modules, len(Entry)], in bytes from the start of `data`
    item_sizes: np.ndarray  # the same shape; 0 where there is nothing
    exact_gelu: bool
    replaces_linear: bool

    def __len__(self) -> int:
        return len(self.data)

    def table(self, offset: int) -> Tensor:
        """Its part of AdapterPool.table, when `data` lies at that byte of the pool."""
        table = np.where(self.item_sizes, (self.offsets + offset) // np.maximum(self.item_sizes, 1), 0)
        table[:, Entry.RANK] = self.ranks
        return torch.from_numpy(table)


class _Kind(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    scale: float

    @property
    def padded_size(self) -> int:
        return padded(self.shape[0]) * math.prod(self.shape[1:])


def make_image(adapter: ResolvedAdapter, spec: ModelSpec, dtype: torch.dtype) -> AdapterImage:
    ranks = np.zeros(len(spec.modules), np.int64)
    offsets, item_sizes = np.zeros((2, len(spec.modules), len(Entry)), np.int64)
    alike: dict[_Kind, list[tuple[int, np.ndarray]]] = {}
    size = 0
    for name, update in adapter.updates.items():
        module = spec.module_index[name]
        ranks[module] = 0 if update.down is None else len(update.down)
        for entry, values in _entries(spec.modules[name], update):
            item_size = dtype.itemsize if values.ndim == 2 else 4
            offsets[module, entry], item_sizes[module, entry] = size, item_size
            kind = _Kind(values.shape, values.dtype, update.scale if entry == Entry.UP else 1)
            alike.setdefault(kind, []).append((size, values))
            size += -(-kind.padded_size * item_size // ALIGNMENT) * ALIGNMENT
    data = torch.empty(max(size, ALIGNMENT), dtype=torch.uint8)
    for kind, placed in alike.items():
        at_once = max(1, VALUES_AT_ONCE // kind.padded_size)
        for first in range(0, len(placed), at_once):
            _write_alike(kind, placed[first : first + at_once], data, dtype if len(kind.shape) == 2 else torch.float32)
    replaces_linear = any(
        update.weight is not None and spec.modules[name].kind == "linear" for name, update in adapter.updates.items()
    )
    return AdapterImage(data, ranks, offsets, item_sizes, adapter.exact_gelu, replaces_linear)


def _write_alike(kind: _Kind, placed: list[tuple[int, np.ndarray]], data: Tensor, dtype: torch.dtype) -> None:
    """All in one go: every call into torch gives up the GIL, and must then win it back from a busy step loop."""
    if len(placed) == 1:  # it may be a whole head, which is not worth two more copies
        [(start, values)] = placed
        _lay_out(kind, values[None], data[start : start + kind.padded_size * dtype.itemsize].view(dtype))
        return
    stack = np.frombuffer(b"".join([values.tobytes() for _, values in placed]), kind.dtype).reshape(-1, *kind.shape)
    laid_out, target = torch.empty(len(placed), kind.padded_size, dtype=dtype), data.numpy().data
    _lay_out(kind, stack, laid_out)
    for (start, _), row in zip(placed, laid_out.view(torch.uint8).numpy(), strict=True):
        target[start : start + len(row)] = row.data


def _lay_out(kind: _Kind, stack: np.ndarray, target: Tensor) -> None:
    matrices = as_tensor(stack).view(len(stack), kind.shape[0], -1)  # a vector is a matrix of depth 1
    write_panels(matrices if kind.scale == 1 else matrices.float() * kind.scale, target)


def _entries(module: Module, update: Update) -> Iterator[tuple[Entry, np.ndarray]]:
    """Vectors, and matrices as [width, depth]."""
    weight = update.weight.T if update.weight is not None and module.kind == "embedding" else update.weight
    entries = {Entry.DOWN: update.down, Entry.UP: update.up, Entry.WEIGHT: weight}
    entries |= {Entry.GAIN: update.gain, Entry.BIAS: update.bias}
    return ((entry, values) for entry, values in entries.items() if values is not None)
