"""Lays base weights out in panels, once, in the form that this processor multiplies fastest."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorakeet.kernels.cpu.numerics import INTEGER_LENGTH, Form
from lorakeet.kernels.interface import Weight
from lorakeet.kernels.layout import PANEL, padded, write_panels

STORED_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int16, torch.int8)  # by Form
SLAB_BYTES = 256 << 20
CACHE_LINE = 64
ROWS_AT_ONCE = 256 * PANEL  # bounds the temporary copies of a large matrix


class Packer:
    def __init__(self) -> None:
        self._slab = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, form: Form) -> Weight:
        (outputs, inputs), dtype, paired = weight.shape, STORED_TYPES[form], form >= Form.INT16
        depth = inputs + inputs % 2 if paired else inputs
        values = self._allocate(padded(outputs) * depth * dtype.itemsize).view(dtype)
        scales = None if dtype.is_floating_point else torch.empty(outputs)
        for start in range(0, outputs, ROWS_AT_ONCE):
            part = weight[start : start + ROWS_AT_ONCE]
            target = values[start * depth : (start + padded(len(part))) * depth]
            if scales is not None:
                part, scales[start : start + len(part)] = _scale_to_integers(part.float(), dtype)
            if paired:  # a pair moves as one integer of twice the width
                pair = torch.int16 if dtype == torch.int8 else torch.int32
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


def _scale_to_integers(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = (weight.abs().amax(1) / torch.iinfo(dtype).max).clamp(min=1e-30)
    scales = scales.maximum(torch.linalg.vector_norm(weight, dim=1) / INTEGER_LENGTH)
    return (weight / scales[:, None]).round_(), scales
