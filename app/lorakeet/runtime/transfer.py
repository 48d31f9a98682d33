"""Moves a step's small arrays between host and device without making either wait for the other."""

import math
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 16  # elements; Triton compiles a kernel again for a pointer that is aligned differently


class Transfer:
    """Named int32 arrays that lie in one buffer, and so move in one copy.

    The host has two buffers, used in turn: the next step is prepared while the last may still be on its way.
    """

    def __init__(self, device: torch.device, **shapes: tuple[int, ...]) -> None:
        self._places: dict[str, slice] = {}
        self._shapes = shapes
        size = 0
        for name, shape in shapes.items():
            self._places[name] = slice(size, size + math.prod(shape))
            size += math.ceil(math.prod(shape) / ALIGNMENT) * ALIGNMENT
        self._device_buffer = torch.zeros(size, dtype=torch.int32, device=device)
        self.device = self._views(self._device_buffer)
        buffers = [torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda") for _ in range(2)]
        arrays = [{name: view.numpy() for name, view in self._views(buffer).items()} for buffer in buffers]
        self._turns = cycle(zip(buffers, arrays, strict=True))
        self._host_buffer = buffers[0]

    def next_host(self) -> dict[str, np.ndarray]:
        self._host_buffer, arrays = next(self._turns)
        return arrays

    def upload(self, last_array: str, used: int) -> None:
        """Copies everything up to the first `used` elements of `last_array`."""
        end = self._places[last_array].start + used
        self._device_buffer[:end].copy_(self._host_buffer[:end], non_blocking=True)

    def download(self) -> None:
        self._host_buffer.copy_(self._device_buffer, non_blocking=True)

    def _views(self, buffer: Tensor) -> dict[str, Tensor]:
        return {name: buffer[place].view(self._shapes[name]) for name, place in self._places.items()}


def send(values: np.ndarray, device: torch.device) -> Tensor:
    """For the occasional array of no fixed size. Only a copy from pinned memory leaves the host free."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
