"""Uploads often carry copies of the base model's tensors. Those are recognised, dropped and remembered by a hash."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from lorakeet.checkpoint.weights import Checkpoint


def base_tensor(checkpoint: Checkpoint, key: str) -> np.ndarray | None:
    """`module.weight` or `module.bias`, in the layout of the base's file."""
    name, _, parameter = key.rpartition(".")
    module = checkpoint.spec.modules.get(name)
    if module is None:
        return None
    if parameter == "bias":
        return checkpoint.bias(module)
    return checkpoint.weight(module).T if module.transposed else checkpoint.weight(module)


@lru_cache(maxsize=4096)
def fingerprint(checkpoint: Checkpoint, key: str) -> str | None:
    tensor = base_tensor(checkpoint, key)
    return None if tensor is None else hashlib.sha256(tensor.view(np.uint8).data).hexdigest()[:16]


def is_copy(blocks: Iterable[np.ndarray], base: np.ndarray) -> bool:
    """Whether `blocks`, consecutive runs of rows, equal `base` once one side is rounded to the other's type."""
    ours_rounded = base_rounded = True
    start = 0
    for block in blocks:
        expected = base[start : start + len(block)]
        start += len(block)
        with np.errstate(all="ignore"):
            ours_rounded = ours_rounded and np.array_equal(block.astype(base.dtype, copy=False), expected)
            base_rounded = base_rounded and np.array_equal(block, expected.astype(block.dtype, copy=False))
        if not (ours_rounded or base_rounded):
            return False
    return True
