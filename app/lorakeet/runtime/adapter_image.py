"""Lays an adapter out as the kernels read it: one run of bytes, and a table of where things are in it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lorakeet.adapters.canonical import ResolvedAdapter, Update
from lorakeet.kernels.layout import PANEL, Entry, padded, write_panels
from lorakeet.models.arrays import as_tensor
from lorakeet.spec import ModelSpec, Module

ALIGNMENT = 4 * PANEL  # bytes: a whole panel row in any type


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


def make_image(adapter: ResolvedAdapter, spec: ModelSpec, dtype: torch.dtype) -> AdapterImage:
    ranks = np.zeros(len(spec.modules), np.int64)
    offsets, item_sizes = np.zeros((2, len(spec.modules), len(Entry)), np.int64)
    placed: list[tuple[slice, Tensor, float]] = []
    size = 0
    for name, update in adapter.updates.items():
        module = spec.module_index[name]
        ranks[module] = 0 if update.down is None else len(update.down)
        for entry, values in _entries(spec.modules[name], update):
            item_size = dtype.itemsize if values.dim() == 2 else 4
            end = size + padded(len(values)) * values[0].numel() * item_size
            offsets[module, entry], item_sizes[module, entry] = size, item_size
            placed.append((slice(size, end), values, update.scale if entry == Entry.UP else 1))
            size = -(-end // ALIGNMENT) * ALIGNMENT
    data = torch.empty(max(size, ALIGNMENT), dtype=torch.uint8)
    for place, values, scale in placed:
        if values.dim() == 1:
            data[place].view(torch.float32)[: len(values)] = values
        else:
            write_panels(values if scale == 1 else values.float() * scale, data[place].view(dtype))
    replaces_linear = any(
        update.weight is not None and spec.modules[name].kind == "linear" for name, update in adapter.updates.items()
    )
    return AdapterImage(data, ranks, offsets, item_sizes, adapter.exact_gelu, replaces_linear)


def _entries(module: Module, update: Update) -> Iterator[tuple[Entry, Tensor]]:
    """Vectors, and matrices as [width, depth]."""
    weight = update.weight.T if update.weight is not None and module.kind == "embedding" else update.weight
    entries = {Entry.DOWN: update.down, Entry.UP: update.up, Entry.WEIGHT: weight}
    entries |= {Entry.GAIN: update.gain, Entry.BIAS: update.bias}
    return ((entry, as_tensor(values)) for entry, values in entries.items() if values is not None)
