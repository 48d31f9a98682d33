"""From the NumPy arrays in which files are read to tensors."""

import warnings

import numpy as np
import torch


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Shares the array's memory, and is only ever read."""
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and says so
        if array.dtype.name == "bfloat16":  # not one of NumPy's own types, so torch takes only its bits
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
