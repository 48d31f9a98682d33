"""Lays base weights out in panels, once, in the form that this processor multiplies fastest."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorakeet.kernels.cpu.numerics import INTEGER_LENGTH, SCALES_BYTES, Form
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
        panel_bytes = (inputs + paired * (inputs % 2)) * PANEL * dtype.itemsize + paired * SCALES_BYTES
        panels = self._allocate(padded(outputs) // PANEL * panel_bytes).view(-1, panel_bytes)
        for part, target in zip(weight.split(ROWS_AT_ONCE), panels.split(ROWS_AT_ONCE // PANEL), strict=True):
            if paired:
                _write_integers(part.float(), target, dtype)
            else:
                write_panels(part, target.view(dtype))
        return Weight(panels.view(dtype), outputs, inputs)

    def _allocate(self, size: int) -> Tensor:
        """From large NumPy arrays, for which NumPy asks for huge pages: a step reads every weight once, in order."""
        if size > len(self._slab):
            slab = torch.from_numpy(np.empty(max(size, SLAB_BYTES) + CACHE_LINE, np.uint8))
            self._slab = slab[-slab.data_ptr() % CACHE_LINE :]
        taken, self._slab = self._slab[:size], self._slab[size + -size % CACHE_LINE :]
        return taken


def _write_integers(weight: Tensor, panels: Tensor, dtype: torch.dtype) -> None:
    scales = (weight.abs().amax(1) / torch.iinfo(dtype).max).clamp(min=1e-30)
    scales = scales.maximum(torch.linalg.vector_norm(weight, dim=1) / INTEGER_LENGTH)[:, None]
    integers = F.pad((weight / scales).round_().to(dtype), (0, weight.shape[1] % 2)).contiguous()
    pair = torch.int16 if dtype == torch.int8 else torch.int32  # it moves as one integer of twice the width
    write_panels(integers.view(pair), panels[:, :-SCALES_BYTES].view(pair))
    write_panels(scales, panels[:, -SCALES_BYTES:].view(torch.float32))
