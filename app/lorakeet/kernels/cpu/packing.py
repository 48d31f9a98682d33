"""Lays base weights out in panels, once, in the form that this processor multiplies fastest."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorakeet.kernels.cpu.numerics import Form
from lorakeet.kernels.interface import Weight
from lorakeet.kernels.layout import PANEL, padded, write_panels

SLAB_BYTES = 256 << 20
CACHE_LINE = 64
ROWS_AT_ONCE = 256 * PANEL  # bounds the temporary copies of a large matrix


class Packer:
    def __init__(self) -> None:
        self._slab = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, form: Form, dtype: torch.dtype) -> Weight:
        (outputs, inputs), paired = weight.shape, form >= Form.BFLOAT16_PAIRS
        depth = inputs + inputs % 2 if paired else inputs
        values = self._allocate(padded(outputs) * depth * dtype.itemsize).view(dtype)
        scales = torch.empty(outputs) if form is Form.INT8_DOT else None
        for start in range(0, outputs, ROWS_AT_ONCE):
            part = weight[start : start + ROWS_AT_ONCE]
            target = values[start * depth : (start + padded(len(part))) * depth]
            if scales is not None:
                part, scales[start : start + len(part)] = _quantize(part.float())
            if paired:  # a pair moves as one integer of twice the width
                pair = torch.int16 if scales is not None else torch.int32
                part, target = F.pad(part.to(dtype), (0, inputs % 2)).contiguous().view(pair), target.view(pair)
            write_panels(part, target)
        return Weight(values, outputs, inputs, scales)

    def _allocate(self, size: int) -> Tensor:
        """From large NumPy arrays, for which NumPy asks for huge pages: a step reads every weight once, in order."""
        if size > len(self._slab):
            slab = torch.from_numpy(np.empty(max(size, SLAB_BYTES) + CACHE_LINE, np.uint8))
            self._slab = slab[-slab.data_ptr() % CACHE_LINE :]
        taken, self._slab = self._slab[:size], self._slab[size + -size % CACHE_LINE :]
        return taken


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    scales = weight.abs().amax(1).clamp(min=1e-30) / 127
    return (weight / scales[:, None]).round(), scales
