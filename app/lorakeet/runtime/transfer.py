"""Moves a step's small arrays between host and device without making either wait for the other.

The host's side is plain bytes. After a step has swept the caches, one call into NumPy or torch takes as long as all of
a small batch's Python.
"""

import math
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 64  # bytes; Triton compiles a kernel again for a pointer that is aligned differently


class _Side(NamedTuple):
    whole: Tensor | memoryview  # only a copy to or from a GPU needs torch
    arrays: dict[str, memoryview]


class Transfer:
    """Named int32 arrays that lie in one buffer, and so move in one copy.

    The host has two buffers, used in turn: the next step is prepared while the last may still be on its way.
    """

    def __init__(self, device: torch.device, **shapes: tuple[int, ...]) -> None:
        self._places: dict[str, slice] = {}
        size, on_gpu = 0, device.type == "cuda"
        for name, shape in shapes.items():
            self._places[name] = slice(size, size + 4 * math.prod(shape))
            size += math.ceil(4 * math.prod(shape) / ALIGNMENT) * ALIGNMENT
        buffer = torch.zeros(size, dtype=torch.uint8, device=device)
        self.device = {name: buffer[place].view(torch.int32).view(shapes[name]) for name, place in self._places.items()}
        self._on_device: Tensor | memoryview = buffer if on_gpu else buffer.numpy().data

        def host_side() -> _Side:
            buffer = torch.zeros(size, dtype=torch.uint8, pin_memory=on_gpu)
            view = buffer.numpy().data
            return _Side(buffer if on_gpu else view, {name: view[place] for name, place in self._places.items()})

        self._turns = cycle((host_side(), host_side()))
        self._host = next(self._turns)

    def next_host(self) -> dict[str, memoryview]:
        self._host = next(self._turns)
        return self._host.arrays

    def write(self, name: str, values: bytes) -> None:
        """At the start of the host's array."""
        self._host.arrays[name][: len(values)] = values

    def upload(self, last_array: str, used_bytes: int) -> None:
        """Copies everything up to the first bytes of `last_array`."""
        _copy(self._on_device, self._host.whole, self._places[last_array].start + used_bytes)

    def download(self, last_array: str, used_bytes: int) -> None:
        _copy(self._host.whole, self._on_device, self._places[last_array].start + used_bytes)


def _copy(target: Any, source: Any, size: int) -> None:
    if isinstance(target, memoryview):
        target[:size] = source[:size]
    else:
        target[:size].copy_(source[:size], non_blocking=True)


def send(values: np.ndarray, device: torch.device) -> Tensor:
    """For the occasional array of no fixed size. Only a copy from pinned memory leaves the host free."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
